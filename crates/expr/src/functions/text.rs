//! Functions of text. Positions count characters from 1.

use std::ops::Range;

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Value, check_value_size, quote_identifier, quote_literal};

use super::{Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const TEXT: Section = &[
    ("||(text, text) -> text; ||(text, anynonarray) -> text; ||(anynonarray, text) -> text",
     |v, call| {
        // The `||` operator casts its operands to text, whereas `concat` uses their output forms.
        // The two differ for booleans, `char(n)` and `inet`.
        let cast = |value: &Value| match value {
            Value::Bool(truth) => truth.to_string().into(),
            Value::Padded(text) => text.trim_end_matches(' ').into(),
            Value::Network(network) => network.with_prefix().into(),
            other => other.clone(),
        };
        join(&[cast(&v[0]), cast(&v[1])], "", call.style)
    }),
    ("concat(any, variadic any) -> text, takes nulls", |v, call| join(v, "", call.style)),
    ("concat_ws(text, any, variadic any) -> text, takes nulls", |v, call| match &v[0] {
        Value::Null => Ok(Value::Null),
        separator => join(&v[1..], separator.as_text()?, call.style),
    }),
    ("length(text) -> int4; char_length(text) -> int4; character_length(text) -> int4",
     |v, _| ok(length(v[0].as_text()?))),
    ("octet_length(text) -> int4; octet_length(bpchar) -> int4",
     |v, _| ok(v[0].as_text()?.len() as i64)),
    ("lower(text) -> text",
     |v, call| ok(v[0].as_text()?.chars().map(|it| call.casing().lower(it)).collect::<String>())),
    ("upper(text) -> text",
     |v, call| ok(v[0].as_text()?.chars().map(|it| call.casing().upper(it)).collect::<String>())),
    ("reverse(text) -> text", |v, _| ok(v[0].as_text()?.chars().rev().collect::<String>())),
    ("repeat(text, int4) -> text", |v, _| {
        let text = v[0].as_text()?;
        let times = count(v[1].as_int()?);
        check_value_size(text.len().saturating_mul(times))?;
        ok(text.repeat(times))
    }),
    ("substr(text, int4) -> text; substr(text, int4, int4) -> text;
      substring(text, int4) -> text; substring(text, int4, int4) -> text",
     |v, _| ok(slice(v[0].as_text()?, substring_range(&v[1..])?))),
    ("left(text, int4) -> text", |v, _| {
        let text = v[0].as_text()?;
        let n = v[1].as_int()?;
        ok(slice(text, 0..count(if n < 0 { length(text) + n } else { n })))
    }),
    ("right(text, int4) -> text", |v, _| {
        let text = v[0].as_text()?;
        let n = v[1].as_int()?;
        ok(slice(text, count(if n < 0 { -n } else { length(text) - n })..usize::MAX))
    }),
    ("strpos(text, text) -> int4; position(text, text) -> int4", |v, _| {
        let text = v[0].as_text()?;
        ok(text.find(v[1].as_text()?).map_or(0, |at| length(&text[..at]) + 1))
    }),
    ("starts_with(text, text) -> bool", |v, _| ok(v[0].as_text()?.starts_with(v[1].as_text()?))),
    ("replace(text, text, text) -> text", |v, _| replace(v)),
    ("split_part(text, text, int4) -> text", |v, _| split_part(v)),
    ("btrim(text) -> text; btrim(text, text) -> text",
     |v, _| ok(v[0].as_text()?.trim_matches(trimmed(v)?))),
    ("ltrim(text) -> text; ltrim(text, text) -> text",
     |v, _| ok(v[0].as_text()?.trim_start_matches(trimmed(v)?))),
    ("rtrim(text) -> text; rtrim(text, text) -> text",
     |v, _| ok(v[0].as_text()?.trim_end_matches(trimmed(v)?))),
    ("lpad(text, int4) -> text; lpad(text, int4, text) -> text",
     |v, _| pad(v).map(|(text, padding)| (padding + text).into())),
    ("rpad(text, int4) -> text; rpad(text, int4, text) -> text",
     |v, _| pad(v).map(|(text, padding)| [text, &padding].concat().into())),
    ("ascii(text) -> int4",
     |v, _| ok(i64::from(v[0].as_text()?.chars().next().map_or(0, u32::from)))),
    ("chr(int4) -> text", |v, _| character(v[0].as_int()?)),
    ("quote_ident(text) -> text", |v, _| sized(&quote_identifier(v[0].as_text()?))),
    ("quote_literal(text) -> text; quote_literal(anynonarray) -> text; quote_literal(anyarray) -> text",
     |v, call| sized(&quote_literal(&v[0].to_text(call.style)))),
    ("quote_nullable(any) -> text, takes nulls", |v, call| match &v[0] {
        Value::Null => ok("NULL"),
        value => sized(&quote_literal(&value.to_text(call.style))),
    }),
    ("overlay(text, text, int4) -> text; overlay(text, text, int4, int4) -> text", |v, _| {
        let text = v[0].as_text()?;
        let new = v[1].as_text()?;
        let kept = v[2].as_int()? - 1;
        let replaced = v.get(3).map_or(Ok(length(new)), Value::as_int)?;
        let before = slice(text, substring_range(&[Value::Int(1), Value::Int(kept)])?);
        sized(&[before, new, slice(text, count(kept + replaced)..usize::MAX)].concat())
    }),
    ("initcap(text) -> text", |v, call| {
        let casing = call.casing();
        let words = v[0].as_text()?.split_inclusive(|c| !casing.is_alphanumeric(c));
        ok(words.flat_map(|word| word.char_indices()).map(|(at, c)| match at {
            0 => casing.upper(c),
            _ => casing.lower(c),
        }).collect::<String>())
    }),
    ("translate(text, text, text) -> text", |v, _| {
        let mut map = std::collections::BTreeMap::new();
        let mut to = v[2].as_text()?.chars();
        for from in v[1].as_text()?.chars() {
            map.entry(from).or_insert(to.next());
        }
        let mapped = v[0].as_text()?.chars().filter_map(|c| map.get(&c).copied().unwrap_or(Some(c)));
        sized(&mapped.collect::<String>())
    }),
];

fn sized(text: &str) -> Result<Value> {
    check_value_size(text.len())?;
    ok(text)
}

fn length(text: &str) -> i64 {
    text.chars().count() as i64
}

/// Converts a count to `usize`, treating a negative count as zero.
fn count(number: i64) -> usize {
    usize::try_from(number).unwrap_or(0)
}

fn slice(text: &str, characters: Range<usize>) -> &str {
    let offset = |text: &str, n| text.char_indices().nth(n).map_or(text.len(), |(at, _)| at);
    let rest = &text[offset(text, characters.start)..];
    &rest[..offset(rest, characters.len())]
}

/// The zero-based range that a one-based start and an optional length select.
pub(super) fn substring_range(bounds: &[Value]) -> Result<Range<usize>> {
    let start = bounds[0].as_int()? - 1;
    match bounds.get(1).map(Value::as_int).transpose()? {
        None => Ok(count(start)..usize::MAX),
        Some(length @ 0..) => Ok(count(start)..count(start + length)),
        _ => Err(Error::new(SqlState::SUBSTRING_ERROR, "negative substring length not allowed")),
    }
}

fn join(values: &[Value], separator: &str, style: &Style) -> Result<Value> {
    let mut joined = String::new();
    for (index, value) in values.iter().filter(|value| !value.is_null()).enumerate() {
        let printed;
        let text = match value {
            Value::Text(text) => text,
            other => {
                printed = other.to_text(style);
                printed.as_str()
            }
        };
        let separator = if index > 0 { separator } else { "" };
        check_value_size(joined.len() + separator.len() + text.len())?;
        joined.extend([separator, text]);
    }
    ok(joined)
}

fn replace(v: &[Value]) -> Result<Value> {
    let text = v[0].as_text()?;
    let from = v[1].as_text()?;
    let to = v[2].as_text()?;
    if from.is_empty() {
        return Ok(v[0].clone());
    }
    let growth = to.len().saturating_sub(from.len());
    check_value_size(text.len() + text.matches(from).count() * growth)?;
    ok(text.replace(from, to))
}

fn split_part(v: &[Value]) -> Result<Value> {
    let text = v[0].as_text()?;
    let separator = v[1].as_text()?;
    let place = v[2].as_int()?;
    let part = match place {
        0 => return Err(invalid_parameter("field position must not be zero")),
        _ if separator.is_empty() => (place.abs() == 1).then_some(text),
        1.. => text.split(separator).nth(count(place - 1)),
        _ => {
            let index = text.split(separator).count().checked_sub(count(-place));
            index.and_then(|index| text.split(separator).nth(index))
        }
    };
    ok(part.unwrap_or_default())
}

/// The text of an optional argument that defaults to a space.
fn or_space(argument: Option<&Value>) -> Result<&str> {
    argument.map_or(Ok(" "), Value::as_text)
}

fn trimmed(v: &[Value]) -> Result<impl Fn(char) -> bool> {
    let mut set = std::collections::BTreeSet::new();
    set.extend(or_space(v.get(1))?.chars());
    Ok(move |character| set.contains(&character))
}

/// For `lpad` and `rpad`, returns the text truncated to the width, and the padding that fills the
/// rest.
fn pad(v: &[Value]) -> Result<(&str, String)> {
    let width = count(v[1].as_int()?);
    let fill = or_space(v.get(2))?;
    check_value_size(width.saturating_mul(char::MAX.len_utf8()))?;
    let text = slice(v[0].as_text()?, 0..width);
    Ok((text, fill.chars().cycle().take(width - text.chars().count()).collect()))
}

fn character(code: i64) -> Result<Value> {
    let code =
        u32::try_from(code).map_err(|_| invalid_parameter("character number is negative"))?;
    match char::from_u32(code).filter(|character| *character != '\0') {
        Some(character) => ok(character.to_string()),
        None => Err(Error::new(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            format!("text cannot hold the character number {code}"),
        )),
    }
}
