//! Assigns the numbers in a text to the fields of a date and a time.

use super::tokens::{self, ClockReading, fraction_micros, split_integer};
use super::words::{self, Word};
use super::{DateOrder, Fault};
use crate::calendar::{DAY_MICROS, JULIAN_DAY_OF_2000, LocalTime};
use crate::number::split_digits;

/// The fields that have been parsed so far. Setting a field twice is a syntax error.
#[derive(Default)]
pub(super) struct Fields {
    order: DateOrder,
    year: Option<Year>,
    month: Option<i32>,
    day: Option<i32>,
    /// Whether `day` is a day of the year, as in `2024.085`. The month is then set to January.
    day_is_of_year: bool,
    /// Whether the month was given by name as a separate token, so that no number can be the month.
    month_is_named: bool,
    pub clock: Option<ClockReading>,
    /// The fraction of a second, which any number may carry.
    micros: i64,
}

#[derive(Clone, Copy)]
enum Year {
    /// One or two digits, which mean a year from 1970 to 2069.
    Short(i32),
    Full(i32),
    /// A year computed from a Julian day. Year 0 is 1 BC.
    Astronomical(i64),
}

/// Sets a field, and fails if it was already set.
pub(super) fn set_once<T>(field: &mut Option<T>, value: T) -> Result<(), Fault> {
    match field.replace(value) {
        None => Ok(()),
        Some(_) => Err(Fault::Syntax),
    }
}

impl Fields {
    pub fn new(order: DateOrder) -> Fields {
        Fields { order, ..Fields::default() }
    }

    pub fn has_month_and_day(&self) -> bool {
        self.month.is_some() && self.day.is_some()
    }

    pub fn has_whole_date(&self) -> bool {
        self.year.is_some() && self.has_month_and_day()
    }

    pub fn has_part_of_date(&self) -> bool {
        self.year.is_some() || self.month.is_some() || self.day.is_some()
    }

    /// Sets the month from its name. If an earlier number was taken for the month, it becomes the
    /// day, as in `5 Mar`.
    pub fn name_month(&mut self, month: i32) -> Result<(), Fault> {
        if !self.month_is_named && self.day.is_none() {
            self.day = self.month.take_if(|number| (1..=31).contains(number));
        }
        self.month_is_named = true;
        set_once(&mut self.month, month)
    }

    /// Parses a whole date whose parts are joined by punctuation, such as `25-mar-2024`.
    pub fn joined_date(&mut self, text: &str) -> Result<(), Fault> {
        let mut month_is_named = false;
        for part in parts(text) {
            match part? {
                part if part.starts_with(|c: char| c.is_ascii_digit()) => {}
                name => {
                    let Some(Word::Month(month)) = words::find(name) else {
                        return Err(Fault::Syntax);
                    };
                    set_once(&mut self.month, month)?;
                    month_is_named = true;
                }
            }
        }
        for digits in parts(text).flatten().filter(|it| it.as_bytes()[0].is_ascii_digit()) {
            self.place_number(digits, month_is_named)?;
        }
        if self.has_whole_date() && self.clock.is_none() { Ok(()) } else { Err(Fault::Syntax) }
    }

    /// Parses a number that is a separate token of a date or a timestamp.
    pub fn number(&mut self, text: &str) -> Result<(), Fault> {
        let (whole, fraction) = split_digits(text);
        let is_complete = self.has_part_of_date() && self.clock.is_some();
        if !fraction.is_empty() && whole.len() > 2 {
            self.run_together_clock(text)
        } else if text.len() >= 6 && !is_complete {
            self.run_together(text)
        } else {
            self.place_number(text, self.month_is_named)
        }
    }

    /// Assigns a number to a missing field. The choice depends on the fields that are already set,
    /// the number's length and the date order.
    fn place_number(&mut self, text: &str, month_is_named: bool) -> Result<(), Fault> {
        let (number, fraction) = split_integer::<i32>(text)?;
        if fraction.len() == text.len() {
            return Err(Fault::Syntax);
        }
        if !fraction.is_empty() {
            self.micros = fraction_micros(fraction)?;
        }
        let is_long = text.len() > 2;
        let year = if is_long { Year::Full(number) } else { Year::Short(number) };
        let leads_as_year = is_long || self.order == DateOrder::Ymd;
        match (self.year, self.month, self.day) {
            (Some(_), None, None) if text.len() == 3 && (1..=366).contains(&number) => {
                self.month = Some(1);
                self.day = Some(number);
                self.day_is_of_year = true;
            }
            (None, None, None) if leads_as_year => self.year = Some(year),
            (None, None, None) if self.order == DateOrder::Dmy => self.day = Some(number),
            (_, None, None) | (None, None, Some(_)) => self.month = Some(number),
            (None, Some(_), None) if month_is_named && leads_as_year => self.year = Some(year),
            // In YMD order, the 5 of `5 Mar 2024` was taken for the year. The long number shows
            // that it was the day.
            (Some(Year::Short(day)), Some(_), None) if month_is_named && is_long => {
                self.day = Some(day);
                self.year = Some(year);
            }
            (_, Some(_), None) => self.day = Some(number),
            (None, Some(_), Some(_)) => self.year = Some(year),
            (Some(_), Some(_), Some(_)) => return self.run_together_clock(text),
            (Some(_), None, Some(_)) => return Err(Fault::Syntax),
        }
        Ok(())
    }

    /// Parses digits without separators: `[YY]YYMMDD` if the date is still incomplete, and
    /// otherwise a time.
    pub fn run_together(&mut self, text: &str) -> Result<(), Fault> {
        let is_date = text.len() >= 6 && text.bytes().all(|byte| byte.is_ascii_digit());
        if self.has_whole_date() || !is_date {
            return self.run_together_clock(text);
        }
        let (year, month_and_day) = text.split_at(text.len() - 4);
        let (number, _) = split_integer(year)?;
        set_once(
            &mut self.year,
            if year.len() == 2 { Year::Short(number) } else { Year::Full(number) },
        )?;
        set_once(&mut self.month, split_integer(&month_and_day[..2])?.0)?;
        set_once(&mut self.day, split_integer(&month_and_day[2..])?.0)
    }

    /// Parses `HHMM` or `HHMMSS`, with an optional fraction of a second.
    pub fn run_together_clock(&mut self, text: &str) -> Result<(), Fault> {
        let (digits, fraction) = split_digits(text);
        if !fraction.is_empty() {
            self.micros = fraction_micros(fraction)?;
        }
        let (number, _) = match digits.len() {
            4 | 6 => split_integer::<i64>(digits)?,
            _ => return Err(Fault::Syntax),
        };
        let number = if digits.len() == 4 { number * 100 } else { number };
        let reading = ClockReading {
            hours: number / 10_000,
            minutes: number / 100 % 100,
            seconds: number % 100,
            micros: 0,
        };
        set_once(&mut self.clock, reading)
    }

    pub fn set_clock(&mut self, reading: ClockReading) -> Result<(), Fault> {
        self.micros = reading.micros;
        set_once(&mut self.clock, ClockReading { micros: 0, ..reading })
    }

    /// Sets the date from a Julian day. Its fraction, if any, sets the time since midnight.
    pub fn julian_day(&mut self, day: i32, fraction: &str) -> Result<(), Fault> {
        let micros = (i64::from(day) - JULIAN_DAY_OF_2000).checked_mul(DAY_MICROS);
        let date = LocalTime::from_micros(micros.ok_or(Fault::FieldOverflow)?);
        set_once(&mut self.year, Year::Astronomical(date.year))?;
        set_once(&mut self.month, date.month.into())?;
        set_once(&mut self.day, date.day.into())?;
        if fraction.is_empty() {
            return Ok(());
        }
        let micros = (tokens::fraction(fraction)? * DAY_MICROS as f64) as i64;
        let seconds = micros / 1_000_000;
        self.set_clock(ClockReading {
            hours: seconds / 3600,
            minutes: seconds / 60 % 60,
            seconds: seconds % 60,
            micros: micros % 1_000_000,
        })
    }

    /// Validates the date, and returns its midnight. Returns `None` if a field is missing.
    pub fn date(&self, before_christ: bool) -> Result<Option<LocalTime>, Fault> {
        let year = self.year.map(|year| match year {
            Year::Astronomical(year) => Ok(year),
            Year::Short(year @ 1..) | Year::Full(year @ 1..) if before_christ => {
                Ok(1 - i64::from(year))
            }
            Year::Short(year @ ..70) if !before_christ => Ok(2000 + i64::from(year)),
            Year::Short(year @ 70..) => Ok(1900 + i64::from(year)),
            Year::Full(year @ 1..) => Ok(year.into()),
            _ => Err(Fault::FieldOverflow),
        });
        let year = year.transpose()?;
        if let (true, Some(year), Some(day)) = (self.day_is_of_year, year, self.day) {
            // The 366th day of a common year is the first of the next.
            let in_cycle = LocalTime { year: year % 400, month: 1, day: 1, micros_of_day: 0 };
            let days =
                in_cycle.day_number().map_err(|_| Fault::FieldOverflow)? + i64::from(day - 1);
            let date = LocalTime::from_micros(days * DAY_MICROS);
            return Ok(Some(LocalTime { year: date.year + year - in_cycle.year, ..date }));
        }
        let exceeds = |field: Option<i32>, most| field.is_some_and(|it| !(1..=most).contains(&it));
        if exceeds(self.month, 12) || exceeds(self.day, 31) {
            return Err(Fault::MonthOrDayOverflow);
        }
        let (Some(year), Some(month), Some(day)) = (year, self.month, self.day) else {
            return Ok(None);
        };
        let date = LocalTime { year, month: month as i8, day: day as i8, micros_of_day: 0 };
        date.date_in_cycle().map(|_| Some(date)).ok_or(Fault::FieldOverflow)
    }

    /// The time of day, which is midnight if none was given. `half` is `AM` or `PM`, if given.
    pub fn time_of_day(&self, half: Option<Word>) -> Result<ClockReading, Fault> {
        let reading = self.clock.unwrap_or_default();
        let hours = match half {
            None => reading.hours,
            Some(_) if reading.hours > 12 => return Err(Fault::FieldOverflow),
            Some(Word::Afternoon) => reading.hours % 12 + 12,
            Some(_) => reading.hours % 12,
        };
        Ok(ClockReading { hours, micros: self.micros, ..reading })
    }
}

/// Splits a joined date into runs of digits and runs of letters. The character after a run is
/// always skipped as a separator.
fn parts(text: &str) -> impl Iterator<Item = Result<&str, Fault>> {
    let mut rest = text;
    std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        rest = rest.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
        let Some(first) = rest.bytes().next() else { return Some(Err(Fault::Syntax)) };
        let is_alike = |byte: &u8| {
            byte.is_ascii_alphanumeric() && byte.is_ascii_digit() == first.is_ascii_digit()
        };
        let (part, after) = rest.split_at(rest.bytes().take_while(is_alike).count());
        rest = after.get(1..).unwrap_or("");
        Some(Ok(part))
    })
}
