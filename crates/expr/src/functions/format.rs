//! Text made from a template: `format`.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Value, check_value_size, quote_identifier, quote_literal};

use super::{Call, Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const FORMATS: Section = &[
    ("format(text, variadic any) -> text, takes nulls", format),
];

/// Consumes a number and the `suffix` that must follow it.
fn take_number(rest: &mut &str, suffix: &str) -> Option<usize> {
    let (digits, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    let number = digits.parse().ok()?;
    let after = after.strip_prefix(suffix)?;
    *rest = after;
    Some(number)
}

/// Each specifier is `%[position$][-][width]` and one of `s`, `I` and `L`.
fn format(v: &[Value], call: &Call) -> Result<Value> {
    let Value::Text(template) = &v[0] else { return Ok(Value::Null) };
    let mut out = String::new();
    let mut rest = &**template;
    let mut place = 0;
    while let Some((plain, specifier)) = rest.split_once('%') {
        out += plain;
        if let Some(after) = specifier.strip_prefix('%') {
            out.push('%');
            rest = after;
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
