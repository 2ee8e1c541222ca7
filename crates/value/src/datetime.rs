//! The text forms of dates, times and timestamps.
//!
//! Input is split into [`tokens`], each of which supplies some of the [`fields`] of a date and a
//! time. The meaning of a token depends on the fields that are already set, and on the
//! [`DateStyle`].

mod date_style;
mod fields;
mod read;
pub(crate) mod tokens;
pub(crate) mod words;
mod write;

use wakeline_types::{Error, SqlState};

pub use self::date_style::{DateForm, DateOrder, DateStyle};
pub(crate) use self::read::{parse, parse_time};
pub(crate) use self::write::{Clock, write};
use crate::Type;

/// The reason why a text is not a valid date, time or interval.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Syntax,
    FieldOverflow,
    /// The month is not from 1 to 12, or the day is not from 1 to 31. This suggests that the two
    /// are in the wrong order.
    MonthOrDayOverflow,
    OffsetOverflow,
    UnknownZone(String),
    /// A word such as `today`, whose meaning depends on when it is read.
    Relative(String),
}

impl Fault {
    #[cold]
    pub(crate) fn into_error(self, ty: Type, text: &str) -> Error {
        let field_overflow = || {
            let message = format!("date/time field value out of range: \"{text}\"");
            Error::new(SqlState::DATETIME_FIELD_OVERFLOW, message)
        };
        match self {
            Fault::Syntax if matches!(ty, Type::Time | Type::Interval) => ty.invalid_input(text),
            Fault::Syntax => ty
                .invalid_input(text)
                .hint("ISO 8601 is always understood, as in 2030-12-31 23:59:59+00."),
            Fault::FieldOverflow if ty == Type::Interval => {
                let message = format!("interval field value out of range: \"{text}\"");
                Error::new(SqlState::INTERVAL_FIELD_OVERFLOW, message)
            }
            Fault::FieldOverflow => field_overflow(),
            Fault::MonthOrDayOverflow => field_overflow()
                .hint("If day and month are in another order, say so with the setting DateStyle."),
            Fault::OffsetOverflow => Error::new(
                SqlState::INVALID_TIME_ZONE_DISPLACEMENT_VALUE,
                format!("time zone displacement out of range: \"{text}\""),
            ),
            Fault::UnknownZone(name) => crate::zone::unknown_zone(&name),
            Fault::Relative(word) => Error::unsupported(format_args!("the timestamp '{word}'"))
                .hint("Use now() or CURRENT_DATE instead."),
        }
    }
}

#[cfg(test)]
mod tests {
    use wakeline_types::Timestamp;

    use super::*;
    use crate::{Interval, IntervalForm, Style, Value};

    /// Stored expressions and subscriptions rely on this property.
    #[test]
    fn what_the_default_style_writes_is_read_alike_under_every_other() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut style = Style::new("America/St_Johns").unwrap();
        style.forms.interval = IntervalForm::SqlStandard;
        for order in [DateOrder::Mdy, DateOrder::Dmy, DateOrder::Ymd].repeat(1000) {
            style.dates = DateStyle { form: DateForm::German, order };
            let at = Timestamp(rng.i64(-200_000_000_000_000_000..1 << 62) >> rng.u32(0..16));
            let interval = Interval {
                months: rng.i32(-14..14),
                days: rng.i32(-2..2),
                micros: at.0 * rng.i64(-1..=1),
            };
            for (ty, value) in
                [(Type::Timestamptz, at.into()), (Type::Interval, Value::from(interval))]
            {
                let text = value.to_text(&Style::default());
                assert_eq!(Value::parse(ty, &text, &style), Ok(value), "{text}");
            }
        }
    }
}
