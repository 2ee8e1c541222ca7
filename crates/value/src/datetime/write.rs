//! Writing dates, times and timestamps.

use std::fmt;

use wakeline_types::Timestamp;

use super::{DateForm, DateOrder};
use crate::calendar::{DAY_MICROS, LocalTime, MONTHS, SECOND_MICROS, WEEKDAYS, is_finite};
use crate::value::append;
use crate::{Style, Type};

/// Formats microseconds as `HH:MM:SS`, with a fraction that has no trailing zeros.
pub(crate) struct Clock(pub u64);

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0 / 1_000_000;
        write!(f, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
        let mut fraction = self.0 % 1_000_000;
        if fraction == 0 {
            return Ok(());
        }
        let mut width = 6;
        while fraction.is_multiple_of(10) {
            fraction /= 10;
            width -= 1;
        }
        write!(f, ".{fraction:0width$}")
    }
}

/// Writes a `date`, a `timestamp` or a `timestamptz`.
pub(crate) fn write(ty: Type, at: Timestamp, style: &Style, out: &mut Vec<u8>) {
    if !is_finite(at) {
        return append(out, if at.0 < 0 { "-infinity" } else { "infinity" });
    }
    let offset = if ty == Type::Timestamptz { style.zone.offset_at(at) } else { 0 };
    let wall = at.0 + i64::from(offset) * SECOND_MICROS;
    let LocalTime { year, month, day, micros_of_day } = LocalTime::from_micros(wall);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    let clock = Clock(micros_of_day as u64);
    let day_is_first = style.dates.order == DateOrder::Dmy;
    let (first, second) = if day_is_first { (day, month) } else { (month, day) };
    match style.dates.form {
        DateForm::Iso => append(out, format_args!("{year:04}-{month:02}-{day:02}")),
        DateForm::Sql => append(out, format_args!("{first:02}/{second:02}/{year:04}")),
        DateForm::German => append(out, format_args!("{day:02}.{month:02}.{year:04}")),
        DateForm::Postgres if ty == Type::Date => {
            append(out, format_args!("{first:02}-{second:02}-{year:04}"));
        }
        DateForm::Postgres => {
            // Day 0 is 1 January 2000, which was a Saturday.
            let weekday = &WEEKDAYS[(wall.div_euclid(DAY_MICROS) + 6).rem_euclid(7) as usize][..3];
            let month = &MONTHS[month as usize - 1][..3];
            match day_is_first {
                true => append(out, format_args!("{weekday} {day:02} {month} {clock} {year:04}")),
                false => append(out, format_args!("{weekday} {month} {day:02} {clock} {year:04}")),
            }
        }
    }
    if ty != Type::Date && style.dates.form != DateForm::Postgres {
        append(out, format_args!(" {clock}"));
    }
    match (ty, style.dates.form) {
        (Type::Timestamptz, DateForm::Iso) => write_offset(offset, out),
        (Type::Timestamptz, _) => append(out, format_args!(" {}", style.zone.abbreviation_at(at))),
        _ => {}
    }
    append(out, era);
}

fn write_offset(offset: i32, out: &mut Vec<u8>) {
    let sign = if offset < 0 { '-' } else { '+' };
    let seconds = offset.abs();
    append(out, format_args!("{sign}{:02}", seconds / 3600));
    if seconds % 3600 != 0 {
        append(out, format_args!(":{:02}", seconds / 60 % 60));
    }
    if seconds % 60 != 0 {
        append(out, format_args!(":{:02}", seconds % 60));
    }
}
