//! Reading an interval as quantities with units, such as `1 day 2.5 hours` or `-3 04:05 ago`.

use wakeline_types::{Error, Result};

use super::sum::{Quantity, Sum, Unit};
use super::{Interval, iso_8601};
use crate::datetime::Fault;
use crate::datetime::tokens::{self, ClockReading, Shape, Token, split_integer};
use crate::number::split_sign;
use crate::{IntervalForm, Type};

const SECOND_UNITS: &[Unit] = &[Unit::SECOND, Unit::MILLISECOND, Unit::MICROSECOND];

impl Interval {
    /// Parses any text form. `form` only decides which fields a leading minus sign applies to.
    pub fn parse(text: &str, form: IntervalForm) -> Result<Interval> {
        let lower = text.to_ascii_lowercase();
        if split_sign(lower.trim_ascii()).1 == "infinity" {
            return Err(Error::unsupported("an infinite interval"));
        }
        let sum = match text.strip_prefix('P') {
            Some(duration) => iso_8601::read(duration),
            None => tokens::split(&lower).and_then(|tokens| read(&tokens, form)),
        };
        sum.map_err(|fault| fault.into_error(Type::Interval, text))?.to_interval()
    }
}

/// Parses the tokens from last to first, so that each quantity's unit is known before the quantity
/// is reached.
fn read(tokens: &[Token], form: IntervalForm) -> Result<Sum, Fault> {
    let is_signed = |token: &Token| token.text.starts_with(['+', '-']);
    let mut reader = Reader {
        sum: Sum::default(),
        units_given: Vec::new(),
        unit: Some(Unit::SECOND),
        all_negative: form == IntervalForm::SqlStandard
            && matches!(tokens, [first, rest @ ..]
                if first.text.starts_with('-') && !rest.iter().any(is_signed)),
    };
    let (tokens, ago) = match tokens {
        [before @ .., last] if last.text == "ago" => (before, true),
        _ => (tokens, false),
    };
    if ago {
        reader.unit = None;
    }
    let mut unit_lacks_quantity = false;
    for Token { shape, text } in tokens.iter().rev() {
        match shape {
            Shape::Word if unit_lacks_quantity => return Err(Fault::Syntax),
            Shape::Word if text == "at" || text == "on" => continue,
            Shape::Word => reader.unit = Some(unit(text).ok_or(Fault::Syntax)?),
            Shape::Clock => reader.clock(ClockReading::parse(text)?, false)?,
            Shape::Signed if let Ok(reading) = ClockReading::parse(&text[1..]) => {
                reader.clock(reading, text.starts_with('-'))?;
            }
            _ => reader.quantity(text)?,
        }
        unit_lacks_quantity = *shape == Shape::Word;
    }
    if unit_lacks_quantity || reader.units_given.is_empty() {
        return Err(Fault::Syntax);
    }
    if ago { reader.sum.negated() } else { Ok(reader.sum) }
}

struct Reader {
    sum: Sum,
    /// The units seen so far. Giving a unit twice is a syntax error.
    units_given: Vec<Unit>,
    /// The unit of the next quantity. A number without a unit means days if it precedes a time, and
    /// seconds if it is last.
    unit: Option<Unit>,
    /// Whether a leading minus sign applies to every field. The SQL standard says so if no other
    /// field has a sign.
    all_negative: bool,
}

impl Reader {
    fn mark_units_seen(&mut self, units: &[Unit]) -> Result<(), Fault> {
        if units.iter().any(|unit| self.units_given.contains(unit)) {
            return Err(Fault::Syntax);
        }
        self.units_given.extend(units);
        Ok(())
    }

    /// Handles a time such as `04:05`. As in PostgreSQL, it overwrites any microseconds that came
    /// from a fraction later in the text.
    fn clock(&mut self, reading: ClockReading, negative: bool) -> Result<(), Fault> {
        let sign = if negative || self.all_negative { -1 } else { 1 };
        let micros = sign * reading.total_micros();
        self.sum.micros = micros.try_into().map_err(|_| Fault::FieldOverflow)?;
        self.unit = Some(Unit::DAY);
        self.mark_units_seen(&[Unit::HOUR, Unit::MINUTE])?;
        self.mark_units_seen(SECOND_UNITS)
    }

    /// Parses a decimal number, or the SQL standard's `years-months`.
    fn quantity(&mut self, text: &str) -> Result<(), Fault> {
        let (whole, rest) = split_integer::<i64>(text)?;
        let sign = if text.starts_with('-') { -1 } else { 1 };
        let mut quantity = match rest.strip_prefix('-').map(split_integer::<i32>).transpose()? {
            Some((months @ 0..12, "")) => {
                self.unit = Some(Unit::Month);
                let total = i128::from(whole) * 12 + i128::from(sign * months);
                Quantity::whole(total.try_into().map_err(|_| Fault::FieldOverflow)?)
            }
            Some((0..12, _)) => return Err(Fault::Syntax),
            Some(_) => return Err(Fault::FieldOverflow),
            None => Quantity { whole, fraction: f64::from(sign) * tokens::fraction(rest)? },
        };
        if self.all_negative && sign > 0 {
            quantity = Quantity { whole: -quantity.whole, fraction: -quantity.fraction };
        }
        let unit = self.unit.ok_or(Fault::Syntax)?;
        self.sum.add(quantity, unit)?;
        if unit == Unit::HOUR {
            self.unit = Some(Unit::DAY);
        }
        match unit == Unit::SECOND && quantity.fraction != 0.0 {
            true => self.mark_units_seen(SECOND_UNITS),
            false => self.mark_units_seen(&[unit]),
        }
    }
}

/// Looks up a unit. As in PostgreSQL, only its first ten letters are compared.
fn unit(word: &str) -> Option<Unit> {
    Some(match word.get(..10).unwrap_or(word) {
        "us" | "usec" | "usecs" | "usecond" | "useconds" | "microsecon" => Unit::MICROSECOND,
        "ms" | "msec" | "msecs" | "msecond" | "mseconds" | "millisecon" => Unit::MILLISECOND,
        "s" | "sec" | "secs" | "second" | "seconds" => Unit::SECOND,
        "m" | "mm" | "min" | "mins" | "minute" | "minutes" => Unit::MINUTE,
        "h" | "hr" | "hrs" | "hour" | "hours" => Unit::HOUR,
        "d" | "day" | "days" => Unit::DAY,
        "w" | "week" | "weeks" => Unit::WEEK,
        "mon" | "mons" | "month" | "months" => Unit::Month,
        "y" | "yr" | "yrs" | "year" | "years" => Unit::YEAR,
        "dec" | "decs" | "decade" | "decades" => Unit::Years(10),
        "c" | "cent" | "century" | "centuries" => Unit::Years(100),
        "mil" | "mils" | "millennium" | "millennia" => Unit::Years(1000),
        _ => return None,
    })
}
