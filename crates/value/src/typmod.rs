//! Type modifiers, such as the length of `varchar(n)` and the precision and scale of
//! `numeric(p, s)`.

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Result, SqlState, Timestamp};

use crate::{Numeric, Rounding, Type, Value, calendar};

const LENGTH_MAX: i32 = 10 << 20;
const DIGITS_MAX: i32 = 1000;
const SECOND_DECIMALS_MAX: i32 = 6;
/// PostgreSQL adds this to the modifiers of `varchar`, `char` and `numeric`, and clients expect it.
const BIAS: i32 = 4;

/// A type modifier, encoded as in `pg_attribute.atttypmod`. An array's modifier applies to its
/// elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Typmod(pub i32);

impl Default for Typmod {
    fn default() -> Typmod {
        Typmod::NONE
    }
}

impl Typmod {
    pub const NONE: Typmod = Typmod(-1);

    pub fn is_none(&self) -> bool {
        self.0 < 0
    }

    /// Builds a modifier from the numbers in parentheses after the name of `ty`.
    pub fn new(ty: Type, numbers: &[i32]) -> Result<Typmod> {
        let invalid = |message| Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        match (ty, numbers) {
            (_, []) => Ok(Typmod::NONE),
            (Type::Varchar | Type::Bpchar, [length @ 1..=LENGTH_MAX]) => Ok(Typmod(length + BIAS)),
            (Type::Varchar | Type::Bpchar, _) => {
                invalid(format!("length for type {ty} must be from 1 to {LENGTH_MAX}"))
            }
            (Type::Numeric, [precision]) => Typmod::new(ty, &[*precision, 0]),
            (Type::Numeric, [precision @ 1..=DIGITS_MAX, scale @ -1000..=DIGITS_MAX]) => {
                Ok(Typmod((precision << 16 | scale & 0x7ff) + BIAS))
            }
            (Type::Numeric, _) => invalid(format!(
                "numeric takes a precision from 1 to {DIGITS_MAX} and a scale within ±{DIGITS_MAX}"
            )),
            (Type::Time | Type::Timestamp | Type::Timestamptz, [decimals @ 0..=i32::MAX]) => {
                Ok(Typmod(SECOND_DECIMALS_MAX.min(*decimals)))
            }
            (Type::Time | Type::Timestamp | Type::Timestamptz, _) => {
                invalid(format!("invalid precision for type {ty}"))
            }
            _ => {
                let message = format!("type modifier is not allowed for type \"{}\"", ty.name());
                Err(Error::new(SqlState::SYNTAX_ERROR, message))
            }
        }
    }

    /// The precision and the scale in the modifier of a `numeric`.
    pub fn precision_and_scale(self) -> (i32, i32) {
        let bits = self.0 - BIAS;
        (bits >> 16, ((bits & 0x7ff) ^ 0x400) - 0x400)
    }

    /// Whether every value of `ty` that has this modifier also has `other`, unchanged.
    pub fn fits_in(self, other: Typmod, ty: Type) -> bool {
        match ty {
            _ if self == other => true,
            Type::Varchar | Type::Numeric | Type::Time | Type::Timestamp | Type::Timestamptz
                if other.is_none() =>
            {
                true
            }
            _ if self.is_none() => false,
            Type::Varchar | Type::Time | Type::Timestamp | Type::Timestamptz => self.0 <= other.0,
            Type::Numeric => {
                let [(precision, scale), wanted] = [self, other].map(Typmod::precision_and_scale);
                precision <= wanted.0 && scale == wanted.1
            }
            _ => false,
        }
    }

    /// What `format_type` gives, such as `character varying(5)[]`.
    pub fn format(self, ty: Type) -> String {
        if let Some(element) = ty.element() {
            return self.format(element) + "[]";
        }
        match (ty, ty.sql_name().split_once(' ')) {
            (Type::Bpchar, _) if self.is_none() => ty.name().into(),
            _ if self.is_none() => ty.to_string(),
            (Type::Varchar | Type::Bpchar, _) => format!("{ty}({})", self.0 - BIAS),
            (Type::Numeric, _) => {
                let (precision, scale) = self.precision_and_scale();
                format!("{ty}({precision},{scale})")
            }
            (Type::Time | Type::Timestamp | Type::Timestamptz, Some((first, zone))) => {
                format!("{first}({}) {zone}", self.0)
            }
            (Type::Interval, _) => {
                let decimals = self.interval_decimals().map(|count| format!("({count})"));
                format!("{ty}{}{}", self.interval_fields(), decimals.unwrap_or_default())
            }
            _ => ty.to_string(),
        }
    }

    /// How many decimals the seconds of an interval have, if that is limited. Only the columns of a
    /// relay's source have intervals with a modifier.
    pub fn interval_decimals(self) -> Option<i32> {
        Some(self.0 & 0xFFFF).filter(|count| *count != 0xFFFF)
    }

    /// The fields that an interval is limited to, such as ` day to second`. Each has a bit in the high half.
    fn interval_fields(self) -> String {
        const FIELDS: [(u32, &str); 6] =
            [(2, "year"), (1, "month"), (3, "day"), (10, "hour"), (11, "minute"), (12, "second")];
        let fields: Vec<_> =
            FIELDS.iter().filter(|(bit, _)| self.0 >> (16 + bit) & 1 != 0).collect();
        match fields[..] {
            [(_, only)] => format!(" {only}"),
            [(_, first), .., (_, last)] if fields.len() < FIELDS.len() => {
                format!(" {first} to {last}")
            }
            _ => String::new(),
        }
    }

    /// Rounds, pads or truncates a value to fit the modifier. Only an `explicit` cast may remove
    /// characters other than spaces.
    pub fn apply(self, value: Value, explicit: bool) -> Result<Value> {
        Ok(match value {
            _ if self.is_none() => value,
            Value::Text(text) => self.cut(&text, Type::Varchar, explicit)?.into(),
            Value::Padded(text) => {
                let kept = self.cut(&text, Type::Bpchar, explicit)?;
                let padding = " ".repeat(self.length() - kept.chars().count());
                Value::Padded([kept, &padding].concat().into())
            }
            Value::Numeric(numeric) => self.round(&numeric)?.into(),
            Value::Time(micros) => Value::Time(self.round_micros(micros)),
            Value::Timestamp(at) => Value::Timestamp(self.round_timestamp(at)?),
            Value::Timestamptz(at) => Value::Timestamptz(self.round_timestamp(at)?),
            Value::Array(array) => {
                array.map(|element| self.apply(element.clone(), explicit))?.into()
            }
            _ => value,
        })
    }

    /// The length, in characters, in the modifier of a `varchar` or a `char`.
    pub fn length(self) -> usize {
        usize::try_from(self.0 - BIAS).unwrap_or(0)
    }

    fn cut(self, text: &str, ty: Type, explicit: bool) -> Result<&str> {
        let end = text.char_indices().nth(self.length()).map_or(text.len(), |(at, _)| at);
        if !explicit && text[end..].bytes().any(|byte| byte != b' ') {
            let message = format!("value too long for type {}", self.format(ty));
            return Err(Error::new(SqlState::STRING_DATA_RIGHT_TRUNCATION, message));
        }
        Ok(&text[..end])
    }

    fn round(self, numeric: &Numeric) -> Result<Numeric> {
        let (precision, scale) = self.precision_and_scale();
        let rounded = numeric.round(scale.into(), Rounding::Nearest)?;
        let fits = match rounded.decimal() {
            _ if rounded.stand_in() == 0.0 => true,
            Some(decimal) => {
                let whole_digits = decimal.digits() as i64 - decimal.fractional_digit_count();
                whole_digits <= i64::from(precision - scale)
            }
            None => rounded.stand_in().is_nan(),
        };
        if !fits {
            let ty = self.format(Type::Numeric);
            let power = precision - scale;
            return Err(Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "numeric field overflow")
                .detail(format!("A {ty} holds magnitudes below 10^{power}.")));
        }
        Ok(rounded)
    }

    fn round_micros(self, micros: i64) -> i64 {
        let unit = 10i64.pow((SECOND_DECIMALS_MAX - self.0).max(0) as u32);
        (micros + micros.signum() * (unit / 2)) / unit * unit
    }

    fn round_timestamp(self, at: Timestamp) -> Result<Timestamp> {
        match calendar::is_finite(at) {
            true => calendar::timestamp(self.round_micros(at.0).into()),
            false => Ok(at),
        }
    }
}
