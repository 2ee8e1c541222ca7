//! `to_char`, which formats a timestamp according to a template.

use wakeline_types::{Error, Result};
use wakeline_value::calendar::{
    self, HOUR_MICROS, JULIAN_DAY_OF_2000, LocalTime, MINUTE_MICROS, MONTHS, SECOND_MICROS,
    WEEKDAYS,
};
use wakeline_value::{Value, check_value_size};

use super::date_fields::calendar_field;
use super::{Call, Section, ok};

#[rustfmt::skip]
pub(super) const TEMPLATES: Section = &[
    ("to_char(timestamp, text) -> text; to_char(timestamptz, text) -> text", to_char),
    ("to_char(numeric, text) -> text; to_char(float8, text) -> text; to_char(interval, text) -> text",
     |_, _| Err(Error::unsupported("to_char of a number or an interval"))),
];

/// The patterns of a template, which may be written in upper case or in lower case. Each is listed
/// before any shorter pattern that is a prefix of it.
const PATTERNS: &[&str] = &[
    "HH24", "HH12", "HH", "MI", "SSSSS", "SSSS", "SS", "MS", "US", "FF1", "FF2", "FF3", "FF4",
    "FF5", "FF6", "AM", "PM", "A.M.", "P.M.", "BC", "AD", "B.C.", "A.D.", "CC", "Y,YYY", "YYYY",
    "YYY", "YY", "Y", "IYYY", "IYY", "IY", "IDDD", "ID", "IW", "I", "MONTH", "MON", "MM", "RM",
    "DAY", "DY", "DDD", "DD", "D", "J", "Q", "WW", "W", "TZH", "TZM", "TZ", "OF", "FX",
];

/// The patterns that may also have only their first letter in upper case.
const CAPITALISED: &[&str] = &["Month", "Mon", "Day", "Dy"];

const ROMAN_MONTHS: [&str; 12] =
    ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII"];

/// A pattern of a template, with the modifiers around it.
struct Pattern<'a> {
    /// The pattern's name in upper case.
    name: &'static str,
    written: &'a str,
    /// `FM`, which drops all padding, or `TM`, which drops only the padding of names.
    prefix: &'a str,
    /// `TH` or `th`, which make a number an ordinal, or `SP`, which does nothing.
    suffix: &'a str,
}

/// The timestamp to format. A timestamp without time zone has a zero offset and an empty
/// abbreviation.
struct Moment {
    local: LocalTime,
    offset: i64,
    abbreviation: String,
}

fn to_char(v: &[Value], call: &Call) -> Result<Value> {
    let at = v[0].as_timestamp()?;
    let mut rest = v[1].as_text()?;
    if !calendar::is_finite(at) || rest.is_empty() {
        return Ok(Value::Null);
    }
    let zone = matches!(v[0], Value::Timestamptz(_)).then_some(&call.style.zone);
    let offset = zone.map_or(0, |zone| zone.offset_at(at).into());
    let moment = Moment {
        local: LocalTime::from_micros(at.0 + offset * SECOND_MICROS),
        offset,
        abbreviation: zone.map(|zone| zone.abbreviation_at(at)).unwrap_or_default(),
    };
    let mut out = String::new();
    while !rest.is_empty() {
        call.backend.check()?;
        check_value_size(out.len())?;
        let prefix = take_any(&mut rest, &["FM", "fm", "TM", "tm"]);
        match take_pattern(&mut rest) {
            Some((name, written)) => {
                let suffix = take_any(&mut rest, &["TH", "th", "SP"]);
                out += &Pattern { name, written, prefix, suffix }.fill(&moment)?;
            }
            None => copy_text(&mut rest, &mut out),
        }
    }
    ok(out)
}

/// Consumes and returns whichever of `choices` comes next, or returns the empty string.
fn take_any(rest: &mut &str, choices: &[&'static str]) -> &'static str {
    let taken = choices.iter().find(|choice| rest.starts_with(**choice)).unwrap_or(&"");
    *rest = &rest[taken.len()..];
    taken
}

/// Consumes a pattern, and returns its name and its text as written.
fn take_pattern<'a>(rest: &mut &'a str) -> Option<(&'static str, &'a str)> {
    let (name, written) = PATTERNS.iter().find_map(|name| {
        let written = rest.get(..name.len()).filter(|it| it.eq_ignore_ascii_case(name))?;
        let is_lower = !written.contains(|c: char| c.is_ascii_uppercase());
        (is_lower || written == *name || CAPITALISED.contains(&written)).then_some((*name, written))
    })?;
    *rest = &rest[name.len()..];
    Some((name, written))
}

/// Copies one character, or a text in double quotes. Within the quotes a backslash escapes any
/// character; outside them, only a double quote.
fn copy_text(rest: &mut &str, out: &mut String) {
    let mut characters = rest.chars();
    match characters.next() {
        Some('"') => {
            while let Some(character) = characters.next().filter(|it| *it != '"') {
                let escaped = if character == '\\' { characters.next() } else { None };
                out.push(escaped.unwrap_or(character));
            }
        }
        Some('\\') if rest.starts_with("\\\"") => out.extend(characters.next()),
        character => out.extend(character),
    }
    *rest = characters.as_str();
}

impl Pattern<'_> {
    fn fill(&self, Moment { local, offset, abbreviation }: &Moment) -> Result<String> {
        let signed_field = |unit| calendar_field(unit, *local).map(|field| field.unwrap_or(0));
        let field = |unit| signed_field(unit).map(i64::abs);
        let last_digits =
            |year: i64, count: usize| self.number(year % 10i64.pow(count as u32), count);
        let month = local.month as usize - 1;
        let clock = local.micros_of_day;
        let is_morning = clock < 12 * HOUR_MICROS;
        let sign = if *offset < 0 { '-' } else { '+' };
        let offset_hours = offset.abs() / 3600;
        let offset_minutes = offset.abs() / 60 % 60;
        Ok(match self.name {
            "HH24" => self.number(clock / HOUR_MICROS, 2),
            "HH12" | "HH" => self.number((clock / HOUR_MICROS + 11) % 12 + 1, 2),
            "MI" => self.number(clock / MINUTE_MICROS % 60, 2),
            "SS" => self.number(clock / SECOND_MICROS % 60, 2),
            "SSSS" | "SSSSS" => self.number(clock / SECOND_MICROS, 0),
            "MS" => self.decimals(clock, 3),
            "US" => self.decimals(clock, 6),
            name if name.starts_with("FF") => self.decimals(clock, name[2..].parse().unwrap_or(6)),
            "AM" | "PM" => self.word(if is_morning { "AM" } else { "PM" }),
            "A.M." | "P.M." => self.word(if is_morning { "A.M." } else { "P.M." }),
            "BC" | "AD" => self.word(if local.year > 0 { "AD" } else { "BC" }),
            "B.C." | "A.D." => self.word(if local.year > 0 { "A.D." } else { "B.C." }),
            "CC" => self.number(signed_field("century")?, if local.year > 0 { 2 } else { 3 }),
            "Y,YYY" => {
                self.ordinal(format!("{},{:03}", field("year")? / 1000, field("year")? % 1000))
            }
            "YYYY" => self.number(field("year")?, 4),
            "YYY" | "YY" | "Y" => last_digits(field("year")?, self.name.len()),
            "IYYY" => self.number(field("isoyear")?, 4),
            "IYY" | "IY" | "I" => last_digits(field("isoyear")?, self.name.len()),
            "IDDD" => self.number((field("week")? - 1) * 7 + field("isodow")?, 3),
            "IW" => self.number(field("week")?, 2),
            "ID" => self.number(field("isodow")?, 1),
            "MONTH" => self.padded_name(MONTHS[month]),
            "MON" => self.word(&MONTHS[month][..3]),
            "MM" => self.number(local.month.into(), 2),
            "RM" => self.word(&format!("{:1$}", ROMAN_MONTHS[month], self.width(4))),
            "DAY" => self.padded_name(WEEKDAYS[field("dow")? as usize]),
            "DY" => self.word(&WEEKDAYS[field("dow")? as usize][..3]),
            "DDD" => self.number(field("doy")?, 3),
            "DD" => self.number(local.day.into(), 2),
            "D" => self.number(field("dow")? + 1, 1),
            "J" => self.number(local.day_number()? + JULIAN_DAY_OF_2000, 0),
            "Q" => self.number(field("quarter")?, 1),
            "WW" => self.number((field("doy")? + 6) / 7, 2),
            "W" => self.number((i64::from(local.day) + 6) / 7, 1),
            "TZ" if self.written == "tz" => abbreviation.to_ascii_lowercase(),
            "TZ" => abbreviation.clone(),
            "TZH" => format!("{sign}{offset_hours:02}"),
            "TZM" => format!("{offset_minutes:02}"),
            "OF" if offset % 3600 == 0 => format!("{sign}{offset_hours:00$}", self.width(2)),
            "OF" => format!("{sign}{offset_hours:00$}:{offset_minutes:02}", self.width(2)),
            // `FX` affects only parsing, so it writes nothing.
            _ => String::new(),
        })
    }

    fn width(&self, padded: usize) -> usize {
        if self.prefix.eq_ignore_ascii_case("FM") { 0 } else { padded }
    }

    fn number(&self, number: i64, width: usize) -> String {
        self.ordinal(format!("{number:00$}", self.width(width)))
    }

    /// The first `count` decimals of the second.
    fn decimals(&self, micros: i64, count: usize) -> String {
        let mut digits = format!("{:06}", micros % SECOND_MICROS);
        digits.truncate(count);
        self.ordinal(digits)
    }

    fn ordinal(&self, digits: String) -> String {
        let ending = match digits.as_bytes() {
            [.., b'1', _] => "th",
            [.., b'1'] => "st",
            [.., b'2'] => "nd",
            [.., b'3'] => "rd",
            _ => "th",
        };
        match self.suffix {
            "th" => digits + ending,
            "TH" => digits + &ending.to_ascii_uppercase(),
            _ => digits,
        }
    }

    /// The name of a month or a weekday, padded to the length of the longest.
    fn padded_name(&self, name: &str) -> String {
        let width = if self.prefix.is_empty() { "September".len() } else { 0 };
        self.word(&format!("{name:width$}"))
    }

    /// Converts a word to the case in which the pattern was written.
    fn word(&self, word: &str) -> String {
        match self.written {
            written if written == self.name => word.to_ascii_uppercase(),
            written if CAPITALISED.contains(&written) => word.to_owned(),
            _ => word.to_ascii_lowercase(),
        }
    }
}
