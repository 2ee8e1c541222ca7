//! The Gregorian calendar over the whole range of a timestamp, 4714 BC to AD 294276, and the
//! arithmetic of timestamps and intervals.

use jiff::civil::Date;
use jiff::{SignedDuration, ToSpan};
use wakeline_types::{Error, Result, SqlState, Timestamp};

use crate::{Interval, Style, Type};

pub const SECOND_MICROS: i64 = 1_000_000;
pub const MINUTE_MICROS: i64 = 60 * SECOND_MICROS;
pub const HOUR_MICROS: i64 = 60 * MINUTE_MICROS;
pub const DAY_MICROS: i64 = 24 * HOUR_MICROS;

#[rustfmt::skip]
pub const MONTHS: [&str; 12] = [
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
];
pub const WEEKDAYS: [&str; 7] =
    ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];

/// The Julian day of 1 January 2000.
pub const JULIAN_DAY_OF_2000: i64 = 2_451_545;

/// The Gregorian calendar repeats every 400 years. `jiff` supports only four-digit years, so dates
/// are shifted into the cycle that begins in 2000 before it is called.
pub(crate) const DAYS_IN_400_YEARS: i64 = 146_097;
const EPOCH: Date = Date::constant(2000, 1, 1);

pub const INFINITY: Timestamp = Timestamp(i64::MAX);
pub const NEGATIVE_INFINITY: Timestamp = Timestamp(i64::MIN);

/// From 24 November 4714 BC to the start of 294277.
const FINITE_MICROS: std::ops::Range<i64> =
    -JULIAN_DAY_OF_2000 * DAY_MICROS..106_751_983 * DAY_MICROS;

pub fn is_finite(at: Timestamp) -> bool {
    FINITE_MICROS.contains(&at.0)
}

/// The timestamp `micros` after the start of 2000, if that is in range.
pub fn timestamp(micros: i128) -> Result<Timestamp> {
    let at = i64::try_from(micros).ok().map(Timestamp).filter(|at| is_finite(*at));
    at.ok_or_else(|| Type::Timestamptz.out_of_range())
}

/// The number of days from the start of 2000 to `date`. The infinities map to `i32::MIN` and
/// `i32::MAX`.
pub fn to_days(date: Timestamp) -> i32 {
    match date {
        INFINITY => i32::MAX,
        NEGATIVE_INFINITY => i32::MIN,
        _ => date.0.div_euclid(DAY_MICROS) as i32,
    }
}

pub fn from_days(days: i32) -> Result<Timestamp> {
    match days {
        i32::MAX => Ok(INFINITY),
        i32::MIN => Ok(NEGATIVE_INFINITY),
        _ => timestamp(i128::from(days) * i128::from(DAY_MICROS)),
    }
}

/// Converts a `timestamptz` to a `timestamp` in the session's time zone.
pub fn to_local(at: Timestamp, style: &Style) -> Result<Timestamp> {
    if is_finite(at) { style.zone.local_time(at).at_offset(0) } else { Ok(at) }
}

/// Converts a `timestamp` in the session's time zone to a `timestamptz`.
pub fn from_local(local: Timestamp, style: &Style) -> Result<Timestamp> {
    if is_finite(local) { style.zone.instant(LocalTime::from_micros(local.0)) } else { Ok(local) }
}

/// A date and a time of day, without a time zone. Year 0 is 1 BC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalTime {
    pub year: i64,
    pub month: i8,
    pub day: i8,
    pub micros_of_day: i64,
}

impl LocalTime {
    pub fn from_micros(micros: i64) -> LocalTime {
        let days = micros.div_euclid(DAY_MICROS);
        let date = EPOCH.saturating_add(days.rem_euclid(DAYS_IN_400_YEARS).days());
        LocalTime {
            year: i64::from(date.year()) + days.div_euclid(DAYS_IN_400_YEARS) * 400,
            month: date.month(),
            day: date.day(),
            micros_of_day: micros.rem_euclid(DAY_MICROS),
        }
    }

    /// The same date in the 400-year cycle that begins in 2000, or `None` if the date does not
    /// exist.
    pub(crate) fn date_in_cycle(self) -> Option<Date> {
        Date::new(2000 + self.year.rem_euclid(400) as i16, self.month, self.day).ok()
    }

    /// The days since 1 January 2000, which was a Saturday.
    pub fn day_number(self) -> Result<i64> {
        let date = self.date_in_cycle().ok_or_else(|| Type::Timestamptz.out_of_range())?;
        let in_cycle: SignedDuration = date.duration_since(EPOCH);
        Ok(in_cycle.as_hours() / 24 + (self.year - 2000).div_euclid(400) * DAYS_IN_400_YEARS)
    }

    /// The instant of this local time in a zone that is `offset_seconds` ahead of UTC.
    pub fn at_offset(self, offset_seconds: i32) -> Result<Timestamp> {
        let within_day = self.micros_of_day - i64::from(offset_seconds) * SECOND_MICROS;
        timestamp(i128::from(self.day_number()?) * i128::from(DAY_MICROS) + i128::from(within_day))
    }

    /// Adds months. If the resulting month is too short for the day, its last day is used.
    fn add_months(self, months: i32) -> LocalTime {
        let total = self.year * 12 + i64::from(self.month - 1) + i64::from(months);
        let year = total.div_euclid(12);
        let month = total.rem_euclid(12) as i8 + 1;
        let first = LocalTime { year, month, day: 1, ..self };
        LocalTime { day: self.day.min(first.days_in_month()), ..first }
    }

    pub fn days_in_month(self) -> i8 {
        self.date_in_cycle().map_or(1, Date::days_in_month)
    }
}

/// Adds an interval to a timestamp. Months and days are added in local time, so the time of day
/// stays the same across a daylight saving change.
pub fn add(mut at: Timestamp, interval: Interval, style: &Style) -> Result<Timestamp> {
    if !is_finite(at) {
        return Ok(at);
    }
    if interval.months != 0 {
        at = style.zone.instant(style.zone.local_time(at).add_months(interval.months))?;
    }
    if interval.days != 0 {
        let wall = i128::from(style.zone.local_time(at).at_offset(0)?.0);
        let moved = timestamp(wall + i128::from(interval.days) * i128::from(DAY_MICROS))?;
        at = style.zone.instant(LocalTime::from_micros(moved.0))?;
    }
    timestamp(i128::from(at.0) + i128::from(interval.micros))
}

/// The time from `earlier` to `later`, in days of 24 hours and a remainder.
pub fn difference(later: Timestamp, earlier: Timestamp) -> Result<Interval> {
    if !is_finite(later) || !is_finite(earlier) {
        let message = "cannot subtract infinite timestamps";
        return Err(Error::new(SqlState::DATETIME_FIELD_OVERFLOW, message));
    }
    let micros = later.0.checked_sub(earlier.0).ok_or_else(|| Type::Interval.out_of_range())?;
    Ok(Interval { months: 0, days: (micros / DAY_MICROS) as i32, micros: micros % DAY_MICROS })
}
