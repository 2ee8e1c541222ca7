//! Spans of time.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use wakeline_types::{Error, Result, SqlState};

use crate::Type;
use crate::calendar::{DAY_MICROS, HOUR_MICROS, MINUTE_MICROS, SECOND_MICROS};
use crate::number::split_sign;
use crate::timestamptz::Clock;

/// What a month counts for where no calendar says.
const MONTH_DAYS: i64 = 30;

/// Months and days are kept apart from the rest, since their lengths vary.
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
        let (a, b) = (self.fields(), other.fields());
        Interval::fitted(a[0] + b[0], a[1] + b[1], a[2] + b[2])
    }

    pub fn negate(self) -> Result<Interval> {
        self.times(-1)
    }

    fn times(self, factor: i64) -> Result<Interval> {
        let [months, days, micros] = self.fields().map(|field| field * i128::from(factor));
        Interval::fitted(months, days, micros)
    }

    /// Applies `scale` to each field. A fraction of a month becomes days, and one of a day, time.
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
        // After a negative part, a positive one says that it is.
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

fn unit(word: &str) -> Option<Interval> {
    let (months, days, micros) = match word {
        "us" | "usec" | "usecs" | "microsecond" | "microseconds" => (0, 0, 1),
        "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => (0, 0, 1000),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => (0, 0, SECOND_MICROS),
        "m" | "min" | "mins" | "minute" | "minutes" => (0, 0, MINUTE_MICROS),
        "h" | "hr" | "hrs" | "hour" | "hours" => (0, 0, HOUR_MICROS),
        "d" | "day" | "days" => (0, 1, 0),
        "w" | "week" | "weeks" => (0, 7, 0),
        "mon" | "mons" | "month" | "months" => (1, 0, 0),
        "y" | "yr" | "yrs" | "year" | "years" => (12, 0, 0),
        "decade" | "decades" => (120, 0, 0),
        "century" | "centuries" => (1200, 0, 0),
        "millennium" | "millennia" => (12_000, 0, 0),
        _ => return None,
    };
    Some(Interval { months, days, micros })
}

/// Takes the longest prefix of characters that are `wanted`, and the white space after it.
fn take<'a>(rest: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
    *rest = after.trim_ascii_start();
    taken
}

/// Rewrites what follows the `P` of an ISO 8601 duration as quantities with units.
fn spell_out(duration: &str) -> Option<String> {
    let (date, time) = duration.split_once('t').unwrap_or((duration, ""));
    let is_plain = |part: &str, units: &str| {
        part.chars().all(|c| c.is_ascii_digit() || ".-".contains(c) || units.contains(c))
    };
    (is_plain(date, "ymwd") && is_plain(time, "hms")).then(|| date.replace('m', "mon") + time)
}

/// Reads quantities with units and a clock, such as `1 day 2.5 hours` or `-3 days 04:05 ago`.
impl FromStr for Interval {
    type Err = Error;

    fn from_str(text: &str) -> Result<Interval> {
        let invalid = || Type::Interval.invalid_input(text);
        let overflow = |_| {
            let message = format!("interval field value out of range: \"{text}\"");
            Error::new(SqlState::INTERVAL_FIELD_OVERFLOW, message)
        };
        let lower = text.trim_ascii().to_ascii_lowercase();
        if split_sign(&lower).1 == "infinity" {
            return Err(Error::unsupported("an infinite interval"));
        }
        let lower = lower.strip_prefix('p').and_then(spell_out).unwrap_or(lower);
        let body = lower.strip_prefix('@').unwrap_or(&lower).trim_ascii_start();
        let ago = body.strip_suffix(" ago");
        let mut rest = ago.unwrap_or(body);
        let (mut total, mut units_seen) = (Interval::default(), Vec::new());
        loop {
            let quantity = take(&mut rest, |c| matches!(c, '0'..='9' | '.' | ':' | '+' | '-'));
            let (negative, quantity) = split_sign(quantity);
            // It is applied before any range is checked, since each field's least value has no opposite.
            let sign = if negative { -1 } else { 1 };
            let (per, part) = if let Some((hours, minutes, micros)) = Clock::split(quantity) {
                let minutes_total = i128::from(hours * 60 + minutes);
                let total = minutes_total * i128::from(MINUTE_MICROS) + i128::from(micros);
                let total = total * i128::from(sign);
                let in_range = minutes < 60 && micros < 61 * SECOND_MICROS;
                let part = Interval::fitted(0, 0, if in_range { total } else { i128::MAX });
                (Interval::from_micros(SECOND_MICROS), part)
            } else {
                let word = take(&mut rest, |c| c.is_ascii_lowercase());
                // A bare number is days before a clock, and otherwise seconds.
                let word = if word.is_empty() && rest.contains(':') { "day" } else { word };
                let per = unit(word).ok_or_else(invalid)?;
                (per, multiple(per, sign, quantity).ok_or_else(invalid)?)
            };
            if units_seen.contains(&per) {
                return Err(invalid());
            }
            units_seen.push(per);
            total = part.and_then(|part| total.plus(part)).map_err(overflow)?;
            if rest.is_empty() {
                return if ago.is_some() { total.negate() } else { Ok(total) };
            }
        }
    }
}

/// `quantity` times `unit` and `sign`, or nothing if it is not an unsigned decimal number.
fn multiple(unit: Interval, sign: i64, quantity: &str) -> Option<Result<Interval>> {
    quantity.parse::<f64>().ok().filter(|_| !quantity.contains(['+', '-']))?;
    let (whole, fraction) = quantity.split_once('.').unwrap_or((quantity, ""));
    let fraction: f64 = format!("0.{fraction}").parse().ok()?;
    let part = match unit.months {
        // A fraction of a year counts in whole months.
        12.. => unit.scaled(|field| (field * fraction).round_ties_even()),
        _ => unit.scaled(|field| field * fraction),
    };
    let whole = format!("0{whole}").parse().map_err(|_| Type::Interval.out_of_range());
    Some(whole.and_then(|whole| unit.times(sign)?.times(whole)?.plus(part?.times(sign)?)))
}
