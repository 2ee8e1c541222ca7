//! Numbers, sizes and times: `64MB`, `1.5min`, `0x100`.

use std::ops::RangeInclusive;
use std::time::Duration;

use wakeline_types::{Error, Result, SqlState};

use crate::kind::{Kind, Shape, invalid_value};

/// The usual upper limit of a numeric setting, in the setting's own unit.
pub(crate) const MAX: i64 = i32::MAX as i64;

/// Suffixes with their sizes in bytes or microseconds, smallest first.
type Scale = &'static [(&'static str, i64)];

const SIZES: Scale =
    &[("B", 1), ("kB", 1 << 10), ("MB", 1 << 20), ("GB", 1 << 30), ("TB", 1 << 40)];
const TIMES: Scale = &[
    ("us", 1),
    ("ms", 1_000),
    ("s", 1_000_000),
    ("min", 60_000_000),
    ("h", 3_600_000_000),
    ("d", 86_400_000_000),
];

/// The unit of a number that has no suffix. Integer values are rounded to whole units.
#[derive(Clone, Copy)]
pub(crate) enum Unit {
    Count,
    Bytes,
    Kilobytes,
    /// PostgreSQL's pages, of 8 kB.
    Pages,
    Megabytes,
    Milliseconds,
    Seconds,
    Minutes,
}

impl Unit {
    /// The `unit` column of `pg_settings`.
    fn name(self) -> Option<&'static str> {
        let (_, (suffix, _)) = self.scale();
        Some(suffix).filter(|suffix| !suffix.is_empty())
    }

    /// The suffixes allowed, and this unit's own suffix and size among them.
    fn scale(self) -> (Scale, (&'static str, i64)) {
        match self {
            Unit::Count => (&[], ("", 1)),
            Unit::Bytes => (SIZES, SIZES[0]),
            Unit::Kilobytes => (SIZES, SIZES[1]),
            Unit::Pages => (SIZES, ("8kB", 8 << 10)),
            Unit::Megabytes => (SIZES, SIZES[2]),
            Unit::Milliseconds => (TIMES, TIMES[1]),
            Unit::Seconds => (TIMES, TIMES[2]),
            Unit::Minutes => (TIMES, TIMES[3]),
        }
    }
}

/// A type that holds a count, bytes or microseconds. The ranges in the table of settings keep the
/// conversions from overflowing.
pub(crate) trait Amount {
    fn from_smallest(amount: i64) -> Self;
    fn to_smallest(&self) -> i64;
}

macro_rules! integer_amounts {
    ($($integer:ty),*) => {$(
        impl Amount for $integer {
            fn from_smallest(amount: i64) -> Self {
                amount as Self
            }

            fn to_smallest(&self) -> i64 {
                *self as i64
            }
        }
    )*};
}

integer_amounts!(u16, i32, u32, i64, u64, usize);

impl Amount for Duration {
    fn from_smallest(amount: i64) -> Self {
        Duration::from_micros(amount as u64)
    }

    fn to_smallest(&self) -> i64 {
        i64::try_from(self.as_micros()).unwrap_or(i64::MAX)
    }
}

pub(crate) struct Number(pub Unit, pub RangeInclusive<i64>);

/// A number whose lowest value (0 or -1) means "off" or "no limit", and becomes `None`.
pub(crate) struct Optional(pub Unit, pub RangeInclusive<i64>);

impl<T: Amount> Kind<T> for Number {
    fn parse(&self, name: &str, text: &str) -> Result<T> {
        parse_units(self.0, &self.1, name, text).map(|units| amount(self.0, units))
    }

    fn show(&self, value: &T) -> String {
        show_units(self.0, units(self.0, value))
    }

    fn show_bare(&self, value: &T) -> String {
        units(self.0, value).to_string()
    }

    fn shape(&self) -> Shape {
        shape(self.0, &self.1)
    }
}

impl Optional {
    fn units(&self, value: &Option<impl Amount>) -> i64 {
        value.as_ref().map_or(*self.1.start(), |value| units(self.0, value))
    }
}

impl<T: Amount> Kind<Option<T>> for Optional {
    fn parse(&self, name: &str, text: &str) -> Result<Option<T>> {
        let units = parse_units(self.0, &self.1, name, text)?;
        Ok((units != *self.1.start()).then(|| amount(self.0, units)))
    }

    fn show(&self, value: &Option<T>) -> String {
        show_units(self.0, self.units(value))
    }

    fn show_bare(&self, value: &Option<T>) -> String {
        self.units(value).to_string()
    }

    fn shape(&self) -> Shape {
        shape(self.0, &self.1)
    }
}

/// A number that may have a fraction. It is kept as a number of its unit.
pub(crate) struct Real(pub Unit, pub RangeInclusive<f64>);

impl Kind<f64> for Real {
    fn parse(&self, name: &str, text: &str) -> Result<f64> {
        let Real(unit, range) = self;
        let units = read_units(*unit, name, text)?;
        if !range.contains(&units) {
            let shown = [units, *range.start(), *range.end()].map(six_digits);
            return Err(out_of_range(*unit, name, shown));
        }
        Ok(units)
    }

    fn show(&self, value: &f64) -> String {
        let (scale, (_, own_size)) = self.0.scale();
        let amount = value * own_size as f64;
        let whole = scale.iter().rev().find(|(_, size)| (amount / *size as f64).fract() == 0.0);
        match whole.or(scale.first()).filter(|_| amount > 0.0) {
            Some((suffix, size)) => format!("{}{suffix}", six_digits(amount / *size as f64)),
            None => six_digits(*value),
        }
    }

    fn show_bare(&self, value: &f64) -> String {
        six_digits(*value)
    }

    fn shape(&self) -> Shape {
        let Real(unit, range) = self;
        Shape::Real {
            unit: unit.name(),
            min: six_digits(*range.start()),
            max: six_digits(*range.end()),
        }
    }
}

/// Writes a number as C's `%g` does.
fn six_digits(number: f64) -> String {
    let scientific = format!("{number:.5e}");
    let Some((digits, exponent)) = scientific.split_once('e') else { return scientific };
    match exponent.parse().unwrap_or(0) {
        -4..=5 => scientific.parse().unwrap_or(number).to_string(),
        exponent => {
            format!("{}e{exponent:+03}", digits.trim_end_matches('0').trim_end_matches('.'))
        }
    }
}

/// Parses a time as the timeout settings do. The default unit is milliseconds, and 0 means no
/// timeout.
pub fn parse_timeout(text: &str) -> Result<Option<Duration>> {
    Optional(Unit::Milliseconds, 0..=MAX).parse("timeout", text)
}

/// Parses a size as settings do. The default unit is bytes.
pub fn parse_size(name: &str, text: &str) -> Result<u64> {
    Number(Unit::Bytes, 0..=1 << 50).parse(name, text)
}

fn amount<T: Amount>(unit: Unit, units: i64) -> T {
    let (_, (_, size)) = unit.scale();
    T::from_smallest(units * size)
}

fn units(unit: Unit, value: &impl Amount) -> i64 {
    let (_, (_, size)) = unit.scale();
    value.to_smallest() / size
}

fn shape(unit: Unit, range: &RangeInclusive<i64>) -> Shape {
    Shape::Integer { unit: unit.name(), min: *range.start(), max: *range.end() }
}

/// Formats a quantity with the largest suffix that gives a whole number.
fn show_units(unit: Unit, units: i64) -> String {
    let (scale, (_, own_size)) = unit.scale();
    let amount = units * own_size;
    match scale.iter().rev().find(|(_, size)| units > 0 && amount % size == 0) {
        Some((suffix, size)) => format!("{}{suffix}", amount / size),
        None => units.to_string(),
    }
}

/// Parses a number with an optional suffix, and converts it to `unit`.
fn read_units(unit: Unit, name: &str, text: &str) -> Result<f64> {
    let (scale, (_, own_size)) = unit.scale();
    let malformed = || {
        let suffixes: Vec<_> = scale.iter().map(|(suffix, _)| *suffix).collect();
        invalid_value(name, text).hint(match suffixes.is_empty() {
            true => "Write a number.".to_owned(),
            false => format!("Write a number and one of the units {}.", suffixes.join(", ")),
        })
    };
    let (number, suffix) = split_number(text.trim()).ok_or_else(malformed)?;
    let size = match suffix.trim_start() {
        "" => own_size,
        suffix => scale.iter().find(|(known, _)| *known == suffix).ok_or_else(malformed)?.1,
    };
    Ok(number * size as f64 / own_size as f64)
}

fn parse_units(unit: Unit, range: &RangeInclusive<i64>, name: &str, text: &str) -> Result<i64> {
    let units = read_units(unit, name, text)?.round_ties_even();
    if units.abs() > MAX.max(*range.end()) as f64 {
        return Err(invalid_value(name, text).hint("Value exceeds integer range."));
    }
    let units = units as i64;
    if !range.contains(&units) {
        let shown = [units, *range.start(), *range.end()].map(|units| units.to_string());
        return Err(out_of_range(unit, name, shown));
    }
    Ok(units)
}

/// The error for a value that is out of range. `numbers` holds the value, the minimum and the
/// maximum.
fn out_of_range(unit: Unit, name: &str, numbers: [String; 3]) -> Error {
    let suffix = unit.name().map(|name| format!(" {name}")).unwrap_or_default();
    let [value, min, max] = numbers.map(|number| number + &suffix);
    let message =
        format!("{value} is outside the valid range for parameter \"{name}\" ({min} .. {max})");
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

/// Splits off a leading number: decimal, or a whole one in hexadecimal (`0x10`) or octal (`010`).
fn split_number(text: &str) -> Option<(f64, &str)> {
    let sign = if text.starts_with('-') { -1.0 } else { 1.0 };
    let text = text.strip_prefix(['-', '+']).unwrap_or(text);
    let whole = |digits, radix| Some(sign * u64::from_str_radix(digits, radix).ok()? as f64);
    if let Some(hex) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        let (digits, rest) = split_while(hex, |character| character.is_ascii_hexdigit());
        return Some((whole(digits, 16)?, rest));
    }
    let (digits, rest) =
        split_while(text, |character| matches!(character, '0'..='9' | '.' | 'e' | 'E' | '+' | '-'));
    if digits.starts_with(['-', '+']) {
        return None;
    }
    match digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        true => Some((whole(digits, 8)?, rest)),
        false => Some((sign * digits.parse::<f64>().ok()?, rest)),
    }
}

/// Splits `text` after its longest prefix whose characters all satisfy `passes`.
pub(crate) fn split_while(text: &str, passes: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|character| !passes(character)).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(unit: Unit, text: &str) -> Result<String> {
        parse_units(unit, &(-1..=MAX), "s", text).map(|units| show_units(unit, units))
    }

    #[test]
    fn values_are_rounded_to_their_unit_and_shown_in_the_largest_whole_one() {
        for (unit, text, expected) in [
            (Unit::Kilobytes, "1.5MB", "1536kB"),
            (Unit::Kilobytes, "0x100", "256kB"),
            (Unit::Kilobytes, "0100", "64kB"),
            (Unit::Kilobytes, " 1000000 B ", "977kB"),
            (Unit::Megabytes, "2048 MB", "2GB"),
            (Unit::Milliseconds, "1.5min", "90s"),
            (Unit::Milliseconds, "100us", "0"),
            (Unit::Milliseconds, "1e3", "1s"),
            (Unit::Milliseconds, "-1", "-1"),
            (Unit::Seconds, "24h", "1d"),
            (Unit::Count, "+1024", "1024"),
        ] {
            assert_eq!(shown(unit, text).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn nonsense_and_excess_are_invalid_values() {
        for text in ["", "MB", "64mb", "1s", "3TB", "-2", "1,5MB", "--1", "08", "1e999", "NaN", "é"]
        {
            let error = shown(Unit::Kilobytes, text).unwrap_err();
            assert_eq!(error.code, SqlState::INVALID_PARAMETER_VALUE, "{text}");
        }
    }
}
