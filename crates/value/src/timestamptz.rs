//! The text forms of dates, times and timestamps: ISO 8601, as PostgreSQL writes it.

use std::fmt;

use wakeline_types::{Error, Result, SqlState, Timestamp};

use crate::calendar::{
    DAY_MICROS, HOUR_MICROS, INFINITY, LocalTime, MINUTE_MICROS, NEGATIVE_INFINITY, SECOND_MICROS,
    is_finite,
};
use crate::style::parse_offset;
use crate::value::append;
use crate::{Style, Type};

const OFFSET_SECONDS_MAX: i32 = 16 * 3600 - 1;

/// Microseconds as `HH:MM:SS`, with only the decimals that they need.
pub(crate) struct Clock(pub u64);

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, mut fraction) = (self.0 / 1_000_000, self.0 % 1_000_000);
        write!(f, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
        if fraction == 0 {
            return Ok(());
        }
        let mut width = 6;
        while fraction % 10 == 0 {
            (fraction, width) = (fraction / 10, width - 1);
        }
        write!(f, ".{fraction:0width$}")
    }
}

impl Clock {
    /// The hours, minutes and microseconds of `H:M[:S[.fraction]]`, whatever their ranges.
    pub(crate) fn split(text: &str) -> Option<(i64, i64, i64)> {
        let (hours, rest) = text.split_once(':')?;
        let (minutes, seconds) = rest.split_once(':').unwrap_or((rest, "0"));
        let (seconds, fraction) = seconds.split_once('.').unwrap_or((seconds, ""));
        if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let fraction = (format!("0.{fraction}").parse::<f64>().ok()? * 1e6).round_ties_even();
        Some((field(hours)?, field(minutes)?, field(seconds)? * SECOND_MICROS + fraction as i64))
    }
}

fn field(digits: &str) -> Option<i64> {
    digits.parse::<u32>().ok().filter(|_| !digits.starts_with('+')).map(i64::from)
}

pub(crate) fn write(ty: Type, at: Timestamp, style: &Style, out: &mut Vec<u8>) {
    if !is_finite(at) {
        return append(out, if at.0 < 0 { "-infinity" } else { "infinity" });
    }
    let offset = if ty == Type::Timestamptz { style.offset_at(at) } else { 0 };
    let local = LocalTime::from_micros(at.0 + i64::from(offset) * SECOND_MICROS);
    let (year, era) = if local.year > 0 { (local.year, "") } else { (1 - local.year, " BC") };
    let clock = Clock(local.micros_of_day as u64);
    append(out, format_args!("{year:04}-{:02}-{:02}", local.month, local.day));
    if ty != Type::Date {
        append(out, format_args!(" {clock}"));
    }
    if ty == Type::Timestamptz {
        write_offset(offset, out);
    }
    append(out, era);
}

fn write_offset(offset: i32, out: &mut Vec<u8>) {
    let (sign, offset) = (if offset < 0 { '-' } else { '+' }, offset.abs());
    append(out, format_args!("{sign}{:02}", offset / 3600));
    if offset % 3600 != 0 {
        append(out, format_args!(":{:02}", offset / 60 % 60));
    }
    if offset % 60 != 0 {
        append(out, format_args!(":{:02}", offset % 60));
    }
}

fn field_overflow(text: &str) -> Error {
    let message = format!("date/time field value out of range: \"{text}\"");
    Error::new(SqlState::DATETIME_FIELD_OVERFLOW, message)
}

/// Reads a time of day. A date before it and a zone after it are checked, and then ignored.
pub(crate) fn parse_time(text: &str) -> Result<i64> {
    let lower = text.trim_ascii().to_ascii_lowercase();
    let dated = format!("2000-01-01 {lower}");
    let parts = split(&lower).or_else(|| split(&dated)).filter(|(_, zone)| {
        let is_zone = parse_offset(zone).is_some() || Style::named(zone).is_some();
        lower.contains(':') && (is_zone || matches!(*zone, "" | "z"))
    });
    let (local, _) = parts.ok_or_else(|| Type::Time.invalid_input(text))?;
    local.map(|local| local.micros_of_day).ok_or_else(|| field_overflow(text))
}

/// Reads a date or a timestamp. Only a `timestamptz` heeds the zone.
pub(crate) fn parse(ty: Type, text: &str, style: &Style) -> Result<Timestamp> {
    let lower = text.trim_ascii().to_ascii_lowercase();
    match lower.as_str() {
        "infinity" | "+infinity" => return Ok(INFINITY),
        "-infinity" => return Ok(NEGATIVE_INFINITY),
        "epoch" => return Ok(Timestamp(-Timestamp::UNIX_OFFSET_MICROS)),
        "now" | "today" | "tomorrow" | "yesterday" => {
            let feature = format!("the timestamp '{lower}'");
            return Err(Error::unsupported(feature).hint("Use now() instead."));
        }
        _ => {}
    }
    let invalid = || {
        let hint = "Write a timestamp as in ISO 8601, such as 2030-12-31 23:59:59+00.";
        ty.invalid_input(text).hint(hint)
    };
    let (local, zone) = split(&lower).ok_or_else(invalid)?;
    let local = local.ok_or_else(|| field_overflow(text))?;
    let instant = match zone {
        "" => style.instant(local),
        "z" => local.at_offset(0),
        _ if zone.starts_with(['+', '-']) => match parse_offset(zone).ok_or_else(invalid)? {
            offset if offset.abs() <= OFFSET_SECONDS_MAX => local.at_offset(offset),
            _ => Err(Error::new(
                SqlState::INVALID_TIME_ZONE_DISPLACEMENT_VALUE,
                format!("time zone displacement out of range: \"{text}\""),
            )),
        },
        _ => Style::named(zone).ok_or_else(invalid)?.instant(local),
    }?;
    match ty {
        Type::Date => LocalTime { micros_of_day: 0, ..local }.at_offset(0),
        Type::Timestamp => local.at_offset(0),
        _ => Ok(instant),
    }
}

/// The local time, which is nothing if a field is out of range, and the zone's text.
fn split(text: &str) -> Option<(Option<LocalTime>, &str)> {
    let before_christ = text.strip_suffix(" bc");
    let text = before_christ.or(text.strip_suffix(" ad")).unwrap_or(text);
    let (date, rest) = text.split_once([' ', 't']).unwrap_or((text, ""));
    let rest = rest.trim_ascii();
    let clock_end = rest.find(|c| !matches!(c, '0'..='9' | ':' | '.')).unwrap_or(rest.len());
    let (clock, zone) = rest.split_at(clock_end);

    let (year, month, day) = match date.split_once(['-', '/']) {
        Some((year, rest)) if year.len() >= 3 => {
            rest.split_once(['-', '/']).map(|(month, day)| (year, month, day))?
        }
        None if date.len() == 8 => (date.get(..4)?, date.get(4..6)?, date.get(6..)?),
        _ => return None,
    };
    let (year, month, day) = (field(year)?, field(month)?, field(day)?);
    let (hours, minutes, micros) = if clock.is_empty() { (0, 0, 0) } else { Clock::split(clock)? };
    let (hours, zone) = match zone.trim_ascii().split_at_checked(2) {
        Some((half @ ("am" | "pm"), after)) if !after.starts_with(char::is_alphabetic) => {
            (if hours > 12 { i64::MAX } else { hours % 12 + i64::from(half == "pm") * 12 }, after)
        }
        _ => (hours, zone),
    };
    let local = LocalTime {
        year: if before_christ.is_some() { 1 - year } else { year },
        month: month.min(99) as i8,
        day: day.min(99) as i8,
        micros_of_day: hours.min(99) * HOUR_MICROS + minutes * MINUTE_MICROS + micros,
    };
    let valid = year > 0
        && local.date_in_cycle().is_some()
        && minutes < 60
        && micros < 61 * SECOND_MICROS
        && local.micros_of_day <= DAY_MICROS;
    Some((valid.then_some(local), zone.trim_ascii()))
}
