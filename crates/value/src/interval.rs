//! Spans of time.

mod iso_8601;
mod read;
mod sum;

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use wakeline_types::{Error, Result};

use crate::calendar::DAY_MICROS;
use crate::datetime::Clock;
use crate::{IntervalForm, Type};

/// The number of days in a month, for calculations that have no calendar date.
const MONTH_DAYS: i64 = 30;

/// An `interval`. Months and days are stored separately from the time, because their lengths vary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub micros: i64,
}

impl Interval {
    pub const fn from_micros(micros: i64) -> Interval {
        Interval { months: 0, days: 0, micros }
    }

    /// The length by which intervals are compared.
    pub fn span_micros(self) -> i128 {
        let days = i64::from(self.months) * MONTH_DAYS + i64::from(self.days);
        i128::from(days) * i128::from(DAY_MICROS) + i128::from(self.micros)
    }

    pub fn fitted(months: i128, days: i128, micros: i128) -> Result<Interval> {
        match (months.try_into(), days.try_into(), micros.try_into()) {
            (Ok(months), Ok(days), Ok(micros)) => Ok(Interval { months, days, micros }),
            _ => Err(Type::Interval.out_of_range()),
        }
    }

    fn fields(self) -> [i128; 3] {
        [self.months.into(), self.days.into(), self.micros.into()]
    }

    pub fn plus(self, other: Interval) -> Result<Interval> {
        let [months, days, micros] = self.fields();
        let [more_months, more_days, more_micros] = other.fields();
        Interval::fitted(months + more_months, days + more_days, micros + more_micros)
    }

    pub fn negate(self) -> Result<Interval> {
        let [months, days, micros] = self.fields();
        Interval::fitted(-months, -days, -micros)
    }

    /// Applies `scale` to each field. A fraction of a month becomes days, and a fraction of a day
    /// becomes time.
    pub fn scaled(self, scale: impl Fn(f64) -> f64) -> Result<Interval> {
        let tidy = |number: f64| (number * 1e6).round_ties_even() / 1e6;
        let [months, days, micros] = self.fields().map(|field| scale(field as f64));
        let spilled_days = tidy(months.fract() * MONTH_DAYS as f64);
        let spilled_seconds = tidy((days.fract() + spilled_days.fract()) * 86_400.0);
        let days = days.trunc() + spilled_days.trunc() + (spilled_seconds / 86_400.0).trunc();
        let micros = (micros + spilled_seconds % 86_400.0 * 1e6).round_ties_even();
        if !micros.is_finite() {
            return Err(Type::Interval.out_of_range());
        }
        Interval::fitted(months as i128, days as i128, micros as i128)
    }
}

impl From<Duration> for Interval {
    fn from(duration: Duration) -> Interval {
        Interval::from_micros(duration.as_micros().try_into().unwrap_or(i64::MAX))
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A positive part that follows a negative part gets an explicit plus sign.
        let mut lead = "";
        let counts = [(self.months / 12, "year"), (self.months % 12, "mon"), (self.days, "day")];
        for (count, unit) in counts.into_iter().filter(|(count, _)| *count != 0) {
            let before = if count < 0 { lead.trim_end_matches('+') } else { lead };
            write!(f, "{before}{count} {unit}{}", if count == 1 { "" } else { "s" })?;
            lead = if count < 0 { " +" } else { " " };
        }
        let clock = Clock(self.micros.unsigned_abs());
        match self.micros {
            0 if !lead.is_empty() => Ok(()),
            ..0 => write!(f, "{}-{clock}", lead.trim_end_matches('+')),
            _ => write!(f, "{lead}{clock}"),
        }
    }
}

impl FromStr for Interval {
    type Err = Error;

    fn from_str(text: &str) -> Result<Interval> {
        Interval::parse(text, IntervalForm::default())
    }
}
