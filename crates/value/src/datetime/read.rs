//! Reading dates, times and timestamps, in all the forms that PostgreSQL reads.

use wakeline_types::{Result, Timestamp};

use super::Fault;
use super::fields::{Fields, set_once};
use super::tokens::{self, ClockReading, Shape, Token, split_integer};
use super::words::{self, Label, Special, Word};
use crate::calendar::{DAY_MICROS, INFINITY, LocalTime, NEGATIVE_INFINITY};
use crate::zone::{Abbreviation, ZoneName};
use crate::{Style, Type, Zone};

/// Parses a date or a timestamp. A time zone in the text is used only for a `timestamptz`.
pub(crate) fn parse(ty: Type, text: &str, style: &Style) -> Result<Timestamp> {
    let mut reader = Reader::new(style);
    let reading = reader.timestamp(&text.to_ascii_lowercase());
    let local = match reading.map_err(|fault| fault.into_error(ty, text))? {
        Reading::Special(Special::Infinity) => return Ok(INFINITY),
        Reading::Special(Special::NegativeInfinity) => return Ok(NEGATIVE_INFINITY),
        Reading::Special(Special::Epoch) => return Ok(Timestamp(-Timestamp::UNIX_OFFSET_MICROS)),
        Reading::Local(local) => local,
    };
    let at = match (ty, &reader.zone) {
        (Type::Date, _) => LocalTime { micros_of_day: 0, ..local }.at_offset(0),
        (Type::Timestamp, _) => local.at_offset(0),
        (_, Some(zone)) => zone.instant(local),
        (_, None) => style.zone.instant(local),
    };
    at.map_err(|_| ty.out_of_range().detail(format!("The value is \"{text}\".")))
}

/// Reads a time of day. A date before it and a zone after it are checked, and then ignored.
pub(crate) fn parse_time(text: &str, style: &Style) -> Result<i64> {
    let micros = Reader::new(style).time(&text.to_ascii_lowercase());
    micros.map_err(|fault| fault.into_error(Type::Time, text))
}

enum Reading {
    Special(Special),
    Local(LocalTime),
}

/// The state of parsing, with what the tokens so far have set. Setting anything twice is a syntax
/// error.
struct Reader<'a> {
    session_zone: &'a Zone,
    fields: Fields,
    zone: Option<ZoneName>,
    /// A label such as `T` or `J`, which says what the next token must be.
    label: Option<Label>,
    special: Option<Special>,
    /// `AM` or `PM`.
    half: Option<Word>,
    era: Option<Word>,
    weekday: Option<Word>,
    /// `DST`.
    summer_time: Option<Word>,
}

impl Reader<'_> {
    fn new(style: &Style) -> Reader<'_> {
        Reader {
            session_zone: &style.zone,
            fields: Fields::new(style.dates.order),
            zone: None,
            label: None,
            special: None,
            half: None,
            era: None,
            weekday: None,
            summer_time: None,
        }
    }

    fn timestamp(&mut self, text: &str) -> Result<Reading, Fault> {
        for Token { shape, text } in &tokens::split(text)? {
            match shape {
                Shape::Compound => self.compound_in_timestamp(text)?,
                Shape::Clock => self.clock(within_day(ClockReading::parse(text)?)?)?,
                Shape::Signed => self.offset(tokens::offset(text)?)?,
                Shape::Number if self.label.is_some() => self.labelled_number(text)?,
                Shape::Number if text.contains('.') && !self.fields.has_part_of_date() => {
                    self.joined_date(text)?;
                }
                Shape::Number => self.fields.number(text)?,
                Shape::Word => match self.zone_or_word(text)? {
                    Some(Word::Label(Label::Time)) if !self.fields.has_whole_date() => {
                        return Err(Fault::Syntax);
                    }
                    Some(word) => self.word(word, text)?,
                    None => {}
                },
            }
        }
        if self.label.is_some() {
            return Err(Fault::Syntax);
        }
        if let Some(special) = self.special {
            return Ok(Reading::Special(special));
        }
        let date = self.fields.date(self.era == Some(Word::BeforeChrist))?;
        let micros_of_day = self.fields.time_of_day(self.half)?.total_micros() as i64;
        self.apply_summer_time()?;
        Ok(Reading::Local(LocalTime { micros_of_day, ..date.ok_or(Fault::Syntax)? }))
    }

    fn time(&mut self, text: &str) -> Result<i64, Fault> {
        let tokens = tokens::split(text)?;
        let ends_with_compound =
            matches!(&tokens[..], [_, .., last] if last.shape == Shape::Compound);
        let clock_is_second = tokens.get(1).is_some_and(|token| token.shape == Shape::Clock);
        for (place, Token { shape, text }) in tokens.iter().enumerate() {
            match shape {
                Shape::Compound if place == 0 && (ends_with_compound || clock_is_second) => {
                    self.joined_date(text)?;
                }
                Shape::Compound if starts_with_digit(text) => {
                    let clock = self.take_offset_from(text)?;
                    self.fields.run_together_clock(clock)?;
                }
                Shape::Compound => self.zone_name(text)?,
                Shape::Clock => self.clock(ClockReading::parse(text)?)?,
                Shape::Signed => self.offset(tokens::offset(text)?)?,
                Shape::Number if self.label.is_some() => self.labelled_number(text)?,
                Shape::Number if place == 0 && ends_with_compound && text.contains('.') => {
                    self.joined_date(text)?;
                }
                Shape::Number => self.fields.run_together_clock(text)?,
                Shape::Word => match self.zone_or_word(text)? {
                    Some(Word::Month(_) | Word::Weekday | Word::Special(_)) => {
                        return Err(Fault::Syntax);
                    }
                    Some(Word::Relative) if text != "now" => return Err(Fault::Syntax),
                    Some(word) => self.word(word, text)?,
                    None => {}
                },
            }
        }
        if self.label.is_some() {
            return Err(Fault::Syntax);
        }
        let date = self.fields.date(self.era == Some(Word::BeforeChrist))?;
        let reading = within_day(self.fields.time_of_day(self.half)?)?;
        self.apply_summer_time()?;
        let needs_date = matches!(&self.zone, Some(ZoneName::Zone(zone)) if !zone.is_fixed());
        if self.fields.clock.is_none() || (needs_date && date.is_none()) {
            return Err(Fault::Syntax);
        }
        Ok(reading.total_micros() as i64)
    }

    /// Handles a [`Shape::Compound`] token. The first such token is the date. A later one is a
    /// zone, or a time with an offset.
    fn compound_in_timestamp(&mut self, text: &str) -> Result<(), Fault> {
        match self.label.take() {
            Some(Label::JulianDay) => {
                let (day, offset) = split_integer(text)?;
                self.offset(tokens::offset(offset)?)?;
                self.fields.julian_day(day, ".")
            }
            Some(Label::Unit) => Err(Fault::Syntax),
            None if !self.fields.has_month_and_day() => self.joined_date(text),
            None if !starts_with_digit(text) => self.zone_name(text),
            None | Some(Label::Time) => {
                let digits = self.take_offset_from(text)?;
                self.fields.run_together(digits)
            }
        }
    }

    /// Parses a date that is joined by punctuation. Only a zone may precede such a date.
    fn joined_date(&mut self, text: &str) -> Result<(), Fault> {
        self.fields.joined_date(text)?;
        let has_other_words =
            self.half.or(self.era).or(self.weekday).or(self.summer_time).is_some();
        let has_other_zone = matches!(
            self.zone,
            Some(ZoneName::Abbreviation(
                Abbreviation::Historical { .. } | Abbreviation::Fixed { is_summer: true, .. }
            ))
        );
        if has_other_words || has_other_zone { Err(Fault::Syntax) } else { Ok(()) }
    }

    /// Splits a token such as `140000-05`. Sets the zone from the offset, and returns the time
    /// part.
    fn take_offset_from<'t>(&mut self, text: &'t str) -> Result<&'t str, Fault> {
        let sign = text.find('-').filter(|_| self.fields.clock.is_none()).ok_or(Fault::Syntax)?;
        self.offset(tokens::offset(&text[sign..])?)?;
        Ok(&text[..sign])
    }

    fn clock(&mut self, reading: ClockReading) -> Result<(), Fault> {
        match self.label.take() {
            None | Some(Label::Time) => self.fields.set_clock(reading),
            Some(_) => Err(Fault::Syntax),
        }
    }

    fn offset(&mut self, offset: i32) -> Result<(), Fault> {
        let fixed = Abbreviation::Fixed { offset, is_summer: false };
        set_once(&mut self.zone, ZoneName::Abbreviation(fixed))
    }

    fn zone_name(&mut self, name: &str) -> Result<(), Fault> {
        let zone = Zone::named(name).ok_or_else(|| Fault::UnknownZone(name.to_owned()))?;
        set_once(&mut self.zone, ZoneName::Zone(zone))
    }

    fn labelled_number(&mut self, text: &str) -> Result<(), Fault> {
        let (number, fraction) = split_integer(text)?;
        match self.label.take() {
            Some(Label::JulianDay) => self.fields.julian_day(number, fraction),
            Some(Label::Time) => self.fields.run_together_clock(text),
            _ => Err(Fault::Syntax),
        }
    }

    /// If `text` is a keyword, returns it. Otherwise sets the zone that `text` names, and returns
    /// `None`.
    fn zone_or_word(&mut self, text: &str) -> Result<Option<Word>, Fault> {
        if let Some(word) = words::find(text) {
            return Ok(Some(word));
        }
        let zone = self.session_zone.resolve(text).map_err(|_| Fault::Syntax)?;
        set_once(&mut self.zone, zone).map(|()| None)
    }

    fn word(&mut self, word: Word, text: &str) -> Result<(), Fault> {
        match word {
            Word::Month(month) => self.fields.name_month(month),
            Word::Weekday => set_once(&mut self.weekday, word),
            Word::Morning | Word::Afternoon => set_once(&mut self.half, word),
            Word::BeforeChrist | Word::AnnoDomini => set_once(&mut self.era, word),
            Word::SummerTime => set_once(&mut self.summer_time, word),
            Word::Label(label) => set_once(&mut self.label, label),
            Word::Special(special) => {
                // Set every field, so that any other date or time token is a syntax error.
                self.special = Some(special);
                self.fields.julian_day(0, ".")?;
                self.offset(0)
            }
            Word::Midnight => {
                self.fields.set_clock(ClockReading::default())?;
                self.offset(0)
            }
            Word::Relative => Err(Fault::Relative(text.to_owned())),
            Word::Filler => Ok(()),
        }
    }

    /// Applies `DST`, which is valid only together with a fixed standard-time offset.
    fn apply_summer_time(&mut self) -> Result<(), Fault> {
        match &mut self.zone {
            _ if self.summer_time.is_none() => {}
            Some(ZoneName::Abbreviation(Abbreviation::Fixed { offset, is_summer: false })) => {
                *offset += 3600;
            }
            _ => return Err(Fault::Syntax),
        }
        Ok(())
    }
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit())
}

/// Checks that a time is within a day. 24:00:00 is allowed.
fn within_day(reading: ClockReading) -> Result<ClockReading, Fault> {
    match reading.has_valid_fields() && reading.total_micros() <= DAY_MICROS.into() {
        true => Ok(reading),
        false => Err(Fault::FieldOverflow),
    }
}
