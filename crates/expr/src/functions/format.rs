//! Text made from a template: `format`, and `to_char` of a timestamp.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::calendar::{self, HOUR_MICROS, LocalTime, MINUTE_MICROS, SECOND_MICROS};
use wakeline_value::{Value, check_value_size, quote_identifier, quote_literal};

use super::date_fields::calendar_field;
use super::{Call, Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const FORMATS: Section = &[
    ("format(text, variadic any) -> text, takes nulls", format),
    ("to_char(timestamp, text) -> text; to_char(timestamptz, text) -> text", to_char),
    ("to_char(numeric, text) -> text; to_char(float8, text) -> text; to_char(interval, text) -> text",
     |_, _| Err(Error::unsupported("to_char of a number or an interval"))),
];

/// Takes a number, and the `suffix` that must follow it.
fn take_number(rest: &mut &str, suffix: &str) -> Option<usize> {
    let (digits, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    let (number, after) = (digits.parse().ok()?, after.strip_prefix(suffix)?);
    *rest = after;
    Some(number)
}

/// Each specifier is `%[position$][-][width]` and one of `s`, `I` and `L`.
fn format(v: &[Value], call: &Call) -> Result<Value> {
    let Value::Text(template) = &v[0] else { return Ok(Value::Null) };
    let (mut out, mut rest, mut place) = (String::new(), &**template, 0);
    while let Some((plain, specifier)) = rest.split_once('%') {
        out += plain;
        if let Some(after) = specifier.strip_prefix('%') {
            (out, rest) = (out + "%", after);
            continue;
        }
        rest = specifier;
        place = take_number(&mut rest, "$").unwrap_or(place + 1);
        let to_the_left = rest.starts_with('-');
        rest = rest.trim_start_matches('-');
        let width = take_number(&mut rest, "").unwrap_or(0);
        let argument = v.get(place).filter(|_| place > 0);
        let argument =
            argument.ok_or_else(|| invalid_parameter("too few arguments for format()"))?;
        let text = argument.to_text(call.style);
        let text = match (rest.chars().next(), argument.is_null()) {
            (Some('s'), _) => text,
            (Some('L'), true) => "NULL".into(),
            (Some('L'), false) => quote_literal(&text),
            (Some('I'), false) => quote_identifier(&text).to_string(),
            (Some('I'), true) => {
                let message = "a null cannot be formatted as an identifier";
                return Err(Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, message));
            }
            (Some('*'), _) => return Err(Error::unsupported("an argument as a width in format()")),
            _ => return Err(invalid_parameter("unrecognized format() type specifier")),
        };
        check_value_size(width.saturating_add(out.len() + text.len() + rest.len()))?;
        let padding = " ".repeat(width.saturating_sub(text.chars().count()));
        out.extend(if to_the_left { [text, padding] } else { [padding, text] });
        rest = &rest[1..];
    }
    ok(out + rest)
}

const MONTHS: &str =
    "January February March April May June July August September October November December";
const WEEKDAYS: &str = "Sunday Monday Tuesday Wednesday Thursday Friday Saturday";

/// Each comes before any that it begins with.
const PATTERNS: &[&str] = &[
    "HH24", "HH12", "HH", "MI", "SSSSS", "SSSS", "SS", "MS", "US", "AM", "PM", "BC", "AD", "YYYY",
    "YYY", "Y,YYY", "YY", "Y", "IYYY", "IYY", "IY", "IDDD", "ID", "IW", "I", "MONTH", "MON", "MM",
    "DAY", "DY", "DDD", "DD", "D", "Q", "WW", "W", "TZH", "TZM", "OF", "TZ", "TH", "TM", "FF",
    "FX", "CC", "J", "RM", "A.M.", "P.M.", "A.D.", "B.C.",
];

fn to_char(v: &[Value], call: &Call) -> Result<Value> {
    let (at, mut rest) = (v[0].as_timestamp()?, v[1].as_text()?);
    if !calendar::is_finite(at) || rest.is_empty() {
        return Ok(Value::Null);
    }
    let offset = if matches!(v[0], Value::Timestamptz(_)) { call.style.offset_at(at) } else { 0 };
    let local = LocalTime::from_micros(at.0 + i64::from(offset) * SECOND_MICROS);
    let mut out = String::new();
    loop {
        call.backend.check()?;
        check_value_size(out.len())?;
        let unpadded = rest.strip_prefix("FM").or(rest.strip_prefix("fm"));
        rest = unpadded.unwrap_or(rest);
        let found = PATTERNS.iter().find_map(|pattern| {
            let written = rest.get(..pattern.len())?;
            written.eq_ignore_ascii_case(pattern).then_some((*pattern, written))
        });
        let mut characters = rest.chars();
        rest = match (found, characters.next()) {
            (_, None) => return ok(out),
            (Some((pattern, written)), _) => {
                out += &fill(pattern, written, unpadded.is_none(), local, offset.into())?;
                &rest[pattern.len()..]
            }
            (None, Some('"')) => {
                let (quoted, after) = rest[1..].split_once('"').unwrap_or((&rest[1..], ""));
                out += quoted;
                after
            }
            (None, Some(character)) => {
                out.push(character);
                characters.as_str()
            }
        };
    }
}

fn fill(
    pattern: &str,
    written: &str,
    padded: bool,
    local: LocalTime,
    offset: i64,
) -> Result<String> {
    let field = |unit| calendar_field(unit, local).map(|field| field.unwrap_or(0).abs());
    let number =
        |number: i64, width: usize| format!("{number:00$}", if padded { width } else { 0 });
    // A word takes the case of its pattern.
    let word = |word: &str| match written.as_bytes() {
        [b'a'..=b'z', ..] => word.to_ascii_lowercase(),
        [_, b'A'..=b'Z', ..] => word.to_ascii_uppercase(),
        _ => word.to_owned(),
    };
    let month = MONTHS.split(' ').nth(local.month as usize - 1).unwrap_or_default();
    let weekday = WEEKDAYS.split(' ').nth(field("dow")? as usize).unwrap_or_default();
    let (clock, name_width) = (local.micros_of_day, if padded { 9 } else { 0 });
    let sign = if offset < 0 { '-' } else { '+' };
    Ok(match pattern {
        "HH24" => number(clock / HOUR_MICROS, 2),
        "HH12" | "HH" => number((clock / HOUR_MICROS + 11) % 12 + 1, 2),
        "MI" => number(clock / MINUTE_MICROS % 60, 2),
        "SS" => number(clock / SECOND_MICROS % 60, 2),
        "SSSS" | "SSSSS" => number(clock / SECOND_MICROS, 0),
        "MS" => format!("{:03}", clock / 1000 % 1000),
        "US" => format!("{:06}", clock % SECOND_MICROS),
        "AM" | "PM" => word(if clock < 12 * HOUR_MICROS { "AM" } else { "PM" }),
        "BC" | "AD" => word(if local.year > 0 { "AD" } else { "BC" }),
        "YYYY" => number(field("year")?, 4),
        "YYY" | "YY" | "Y" => {
            number(field("year")? % 10i64.pow(pattern.len() as u32), pattern.len())
        }
        "IYYY" => number(field("isoyear")?, 4),
        "IW" => number(field("week")?, 2),
        "ID" => number(field("isodow")?, 1),
        "MONTH" => word(&format!("{month:name_width$}")),
        "MON" => word(&month[..3]),
        "MM" => number(local.month.into(), 2),
        "DAY" => word(&format!("{weekday:name_width$}")),
        "DY" => word(&weekday[..3]),
        "DDD" => number(field("doy")?, 3),
        "DD" => number(local.day.into(), 2),
        "D" => number(field("dow")? + 1, 1),
        "Q" => number(field("quarter")?, 1),
        "WW" => number((field("doy")? + 6) / 7, 2),
        "W" => number((i64::from(local.day) + 6) / 7, 1),
        "OF" if offset % 3600 != 0 => {
            format!("{sign}{:02}:{:02}", offset.abs() / 3600, offset.abs() / 60 % 60)
        }
        "OF" | "TZH" => format!("{sign}{:02}", offset.abs() / 3600),
        "TZM" => format!("{:02}", offset.abs() / 60 % 60),
        _ => return Err(Error::unsupported(format_args!("the pattern {pattern} in to_char"))),
    })
}
