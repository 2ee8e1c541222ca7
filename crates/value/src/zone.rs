//! Time zones: their offsets from UTC, their names and their abbreviations.

mod abbreviations;

use std::sync::{Arc, OnceLock};

use jiff::tz::TimeZone;
use wakeline_types::{Error, Result, SqlState, Timestamp};

use self::abbreviations::Definition;
use crate::calendar::{DAY_MICROS, DAYS_IN_400_YEARS, LocalTime, SECOND_MICROS};
use crate::number::{split_digits, split_sign};

/// The period in which a zone's history is searched. Every zone's first transition is after 1800,
/// and from 2040 on every zone only repeats its rule.
const HISTORY_START: jiff::Timestamp = jiff::Timestamp::constant(-5_364_662_400, 0);
const HISTORY_END: jiff::Timestamp = jiff::Timestamp::constant(2_208_988_800, 0);

/// The start and the end of daylight saving time, for a POSIX rule that does not give them.
const DEFAULT_SUMMER_DATES: &str = "M3.2.0,M11.1.0";
const POSIX_HOURS_MAX: i32 = 167;

#[derive(Clone, Debug)]
pub struct Zone {
    rules: Rules,
    /// The zone's periods, computed on first use.
    history: OnceLock<Arc<[Period]>>,
}

#[derive(Clone, Debug)]
enum Rules {
    /// The offset is in seconds ahead of UTC.
    Fixed {
        offset: i32,
        abbreviation: Option<Arc<str>>,
    },
    Changing(TimeZone),
}

/// The time from one change of a zone's offset to the next.
#[derive(Debug)]
struct Period {
    start: jiff::Timestamp,
    abbreviation: Box<str>,
    offset: i32,
    is_summer: bool,
}

/// What the abbreviation of a time zone stands for.
#[derive(Clone, Debug)]
pub enum Abbreviation {
    /// The offset is in seconds ahead of UTC.
    Fixed { offset: i32, is_summer: bool },
    /// The zone has used the name for different offsets over the years.
    Historical { zone: Zone, name: String },
}

impl From<TimeZone> for Zone {
    fn from(rules: TimeZone) -> Zone {
        Zone::new(Rules::Changing(rules))
    }
}

impl Zone {
    fn new(rules: Rules) -> Zone {
        Zone { rules, history: OnceLock::new() }
    }

    pub fn utc() -> Zone {
        TimeZone::UTC.into()
    }

    /// A zone whose clocks are always `offset` seconds ahead of UTC.
    pub fn fixed(offset: i32) -> Zone {
        Zone::new(Rules::Fixed { offset, abbreviation: None })
    }

    /// Finds a zone by its IANA name, or by a POSIX rule such as `UTC+3`, `<-03>+03` or `+02:00`,
    /// whose offset counts westward.
    pub fn named(name: &str) -> Option<Zone> {
        match TimeZone::get(name) {
            Ok(rules) if !rules.is_unknown() => Some(rules.into()),
            _ => Zone::from_posix_rule(&name.to_ascii_uppercase()),
        }
    }

    fn from_posix_rule(rule: &str) -> Option<Zone> {
        let (standard_name, rest) = split_posix_name(rule)?;
        let (west, summer) = split_posix_offset(rest)?;
        if summer.is_empty() {
            let abbreviation = Some(standard_name.into());
            return Some(Zone::new(Rules::Fixed { offset: -west, abbreviation }));
        }
        let rules = match summer.contains(',') {
            true => TimeZone::posix(rule),
            false => TimeZone::posix(&format!("{rule},{DEFAULT_SUMMER_DATES}")),
        };
        rules.ok().map(Zone::from)
    }

    /// The seconds by which local clocks are ahead of UTC at a finite time.
    pub fn offset_at(&self, at: Timestamp) -> i32 {
        match &self.rules {
            Rules::Fixed { offset, .. } => *offset,
            Rules::Changing(rules) => rules.to_offset(within_zone_database(at)).seconds(),
        }
    }

    /// What local time is called at a finite time, such as `CEST`.
    pub fn abbreviation_at(&self, at: Timestamp) -> String {
        match &self.rules {
            Rules::Fixed { abbreviation, .. } => abbreviation.as_deref().unwrap_or("").to_owned(),
            Rules::Changing(rules) => {
                rules.to_offset_info(within_zone_database(at)).abbreviation().to_owned()
            }
        }
    }

    /// The local date and time at a finite instant.
    pub fn local_time(&self, at: Timestamp) -> LocalTime {
        LocalTime::from_micros(at.0 + i64::from(self.offset_at(at)) * SECOND_MICROS)
    }

    /// Converts a local time to an instant. A time that a transition skips uses the offset from
    /// before the transition. A time that occurs twice uses the offset from after it.
    pub fn instant(&self, local: LocalTime) -> Result<Timestamp> {
        if let Rules::Fixed { offset, .. } = self.rules {
            return local.at_offset(offset);
        }
        let wall = local.at_offset(0)?.0;
        let before = self.offset_at(Timestamp(wall - DAY_MICROS));
        let after = self.offset_at(Timestamp(wall + DAY_MICROS));
        let later_reading = Timestamp(wall - i64::from(after) * SECOND_MICROS);
        local.at_offset(if self.offset_at(later_reading) == after { after } else { before })
    }

    /// Whether the zone has only ever had one offset, so that a time of day in it needs no date.
    pub(crate) fn is_fixed(&self) -> bool {
        self.history().windows(2).all(|pair| pair[0].offset == pair[1].offset)
    }

    fn history(&self) -> &[Period] {
        self.history.get_or_init(|| match &self.rules {
            Rules::Fixed { offset, abbreviation } => Arc::new([Period {
                start: HISTORY_START,
                abbreviation: abbreviation.as_deref().unwrap_or("").into(),
                offset: *offset,
                is_summer: false,
            }]),
            Rules::Changing(rules) => {
                let changes = rules.following(HISTORY_START).map(|change| change.timestamp());
                let starts = std::iter::once(HISTORY_START).chain(changes);
                let period = |start| {
                    let clocks = rules.to_offset_info(start);
                    Period {
                        start,
                        abbreviation: clocks.abbreviation().into(),
                        offset: clocks.offset().seconds(),
                        is_summer: clocks.dst().is_dst(),
                    }
                };
                starts.take_while(|start| *start < HISTORY_END).map(period).collect()
            }
        })
    }

    fn periods_called<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Period> {
        self.history().iter().filter(|period| period.abbreviation.eq_ignore_ascii_case(name))
    }

    /// Looks up a lower-case abbreviation for a session in this zone. The zone's own abbreviations
    /// take precedence over the default list: `IST` is India's time in Kolkata, and Israel's
    /// elsewhere.
    pub(crate) fn abbreviation(&self, name: &str) -> Option<Abbreviation> {
        let historical = |zone| Abbreviation::Historical { zone, name: name.to_owned() };
        let mut meanings = self.periods_called(name).map(|it| (it.offset, it.is_summer));
        if let Some((offset, is_summer)) = meanings.next().filter(|_| !name.is_empty()) {
            return Some(match meanings.all(|meaning| meaning == (offset, is_summer)) {
                true => Abbreviation::Fixed { offset, is_summer },
                false => historical(self.clone()),
            });
        }
        Some(match abbreviations::find(name)? {
            Definition::Standard(offset) => Abbreviation::Fixed { offset, is_summer: false },
            Definition::Summer(offset) => Abbreviation::Fixed { offset, is_summer: true },
            Definition::Place(place) => historical(Zone::named(place)?),
        })
    }

    /// Resolves a zone name, such as the argument of `AT TIME ZONE`, for a session in this zone. An
    /// abbreviation takes precedence over a zone of the same name, so `CET` has no daylight saving
    /// time.
    pub fn resolve(&self, name: &str) -> Result<ZoneName> {
        match self.abbreviation(&name.to_ascii_lowercase()) {
            Some(abbreviation) => Ok(ZoneName::Abbreviation(abbreviation)),
            None => Zone::named(name).map(ZoneName::Zone).ok_or_else(|| unknown_zone(name)),
        }
    }
}

/// A time zone as a user named it: either a whole zone or an abbreviation.
#[derive(Clone, Debug)]
pub enum ZoneName {
    Zone(Zone),
    Abbreviation(Abbreviation),
}

impl ZoneName {
    /// The offset in seconds ahead of UTC at a finite instant. A historical abbreviation uses the
    /// last offset that it had by that instant, or else its first offset.
    pub fn offset_at(&self, at: Timestamp) -> i32 {
        match self {
            ZoneName::Zone(zone) => zone.offset_at(at),
            ZoneName::Abbreviation(Abbreviation::Fixed { offset, .. }) => *offset,
            ZoneName::Abbreviation(Abbreviation::Historical { zone, name }) => {
                let instant = within_zone_database(at);
                let latest = zone.periods_called(name).filter(|it| it.start <= instant).last();
                let period = latest.or_else(|| zone.periods_called(name).next());
                period.map_or_else(|| zone.offset_at(at), |period| period.offset)
            }
        }
    }

    /// Converts a local time in this zone to an instant.
    pub fn instant(&self, local: LocalTime) -> Result<Timestamp> {
        match self {
            ZoneName::Zone(zone) => zone.instant(local),
            ZoneName::Abbreviation(Abbreviation::Fixed { offset, .. }) => local.at_offset(*offset),
            ZoneName::Abbreviation(Abbreviation::Historical { zone, name }) => {
                let in_zone = zone.instant(local)?;
                match zone.periods_called(name).next() {
                    Some(_) => local.at_offset(self.offset_at(in_zone)),
                    None => Ok(in_zone),
                }
            }
        }
    }

    /// Converts this to a whole zone, for arithmetic that may cross a change of offset.
    pub fn into_zone(self) -> Zone {
        match self {
            ZoneName::Abbreviation(Abbreviation::Fixed { offset, .. }) => Zone::fixed(offset),
            ZoneName::Abbreviation(Abbreviation::Historical { zone, .. })
            | ZoneName::Zone(zone) => zone,
        }
    }
}

pub(crate) fn unknown_zone(name: &str) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, format!("time zone \"{name}\" not recognized"))
}

/// Maps an instant into the range that the zone database covers. The database ends in the year
/// 9999, but its rules repeat with the calendar every 400 years.
fn within_zone_database(at: Timestamp) -> jiff::Timestamp {
    const CYCLE_MICROS: i64 = DAYS_IN_400_YEARS * DAY_MICROS;
    let micros = if at.0 > 2 * CYCLE_MICROS { CYCLE_MICROS + at.0 % CYCLE_MICROS } else { at.0 };
    let unix_seconds = Timestamp(micros).unix_micros().div_euclid(SECOND_MICROS);
    jiff::Timestamp::from_second(unix_seconds).unwrap_or(jiff::Timestamp::MIN)
}

/// Splits off the abbreviation that begins a POSIX rule. It may be empty, or in angle brackets.
fn split_posix_name(rule: &str) -> Option<(&str, &str)> {
    match rule.strip_prefix('<') {
        Some(quoted) => quoted.split_once('>'),
        None => Some(rule.split_at(rule.find(|c| matches!(c, '0'..='9' | ',' | '+' | '-'))?)),
    }
}

/// Splits off `[+-]hours[:minutes[:seconds]]`, as seconds.
fn split_posix_offset(text: &str) -> Option<(i32, &str)> {
    let (negative, mut rest) = split_sign(text);
    let mut total = 0;
    for (unit_seconds, most) in [(3600, POSIX_HOURS_MAX), (60, 59), (1, 60)] {
        let (digits, after) = split_digits(rest);
        total += unit_seconds * digits.parse::<i32>().ok().filter(|count| *count <= most)?;
        rest = after;
        match rest.strip_prefix(':') {
            Some(after) if unit_seconds > 1 => rest = after,
            _ => break,
        }
    }
    Some((if negative { -total } else { total }, rest))
}
