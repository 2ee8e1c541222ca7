//! The text forms of integers and floating-point numbers.

use std::fmt::{Display, LowerExp};
use std::str::FromStr;

use wakeline_types::{Error, Result, SqlState};

use crate::value::append;
use crate::{Style, Type};

#[inline]
pub(crate) fn write_integer(integer: i64, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(integer).as_bytes());
}

/// Whether there is a minus sign, and what follows the sign.
pub(crate) fn split_sign(text: &str) -> (bool, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (true, rest),
        None => (false, text.strip_prefix('+').unwrap_or(text)),
    }
}

/// The radix that a `0x`, `0o` or `0b` prefix names, and what follows the prefix.
pub(crate) fn split_radix(text: &str) -> (u32, &str) {
    let radix = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => 16,
        [b'0', b'o' | b'O', ..] => 8,
        [b'0', b'b' | b'B', ..] => 2,
        _ => return (10, text),
    };
    (radix, text[2..].strip_prefix('_').unwrap_or(&text[2..]))
}

/// Whether `text` is digits, with single underscores between them at most.
pub(crate) fn is_digit_groups(text: &str, radix: u32) -> bool {
    text.split('_').all(|group| !group.is_empty() && group.chars().all(|c| c.is_digit(radix)))
}

#[inline]
pub(crate) fn parse_integer(ty: Type, text: &str) -> Result<i64> {
    let plain = text.parse().ok().filter(|integer| ty.integer_range().contains(integer));
    plain.map_or_else(|| parse_any_integer(ty, text), Ok)
}

fn parse_any_integer(ty: Type, text: &str) -> Result<i64> {
    let (negative, unsigned) = split_sign(text.trim_ascii());
    let (radix, digits) = split_radix(unsigned);
    if !is_digit_groups(digits, radix) {
        return Err(ty.invalid_input(text));
    }
    let magnitude = digits
        .chars()
        .filter_map(|digit| digit.to_digit(radix))
        .try_fold(0i128, |sum, digit| sum.checked_mul(radix.into())?.checked_add(digit.into()));
    magnitude
        .and_then(|magnitude| i64::try_from(if negative { -magnitude } else { magnitude }).ok())
        .filter(|integer| ty.integer_range().contains(integer))
        .ok_or_else(|| {
            let message = format!("value \"{text}\" is out of range for type {ty}");
            Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
        })
}

/// Writes a float of a type that always keeps `digits`, rounded if `style` says so.
pub(crate) fn write_float<F>(number: F, digits: u32, style: &Style, out: &mut Vec<u8>)
where
    F: Copy + Display + LowerExp + Into<f64>,
{
    let float: f64 = number.into();
    let Some(dropped) = style.forms.float_digits_dropped.filter(|_| float.is_finite()) else {
        return write_shortest(number, digits, out);
    };
    let (kept, start) = (digits.saturating_sub(dropped).max(1) as i32, out.len());
    append(out, format_args!("{float:.*e}", kept as usize - 1));
    let mark = out.iter().rposition(|byte| *byte == b'e').expect("it has an exponent");
    let exponent: i32 = String::from_utf8_lossy(&out[mark + 1..]).parse().expect("it is a number");
    let is_plain = (-4..kept).contains(&exponent);
    out.truncate(if is_plain { start } else { mark });
    if is_plain {
        append(out, format_args!("{float:.*}", (kept - 1 - exponent) as usize));
    }
    if out[start..].contains(&b'.') {
        while out.pop_if(|byte| *byte == b'0').is_some() {}
        out.pop_if(|byte| *byte == b'.');
    }
    if !is_plain {
        append(out, format_args!("e{exponent:+03}"));
    }
}

/// Writes the fewest digits that read back as the same number. An exponent is shown if the whole
/// part has more than `digits`.
fn write_shortest<F>(number: F, digits: u32, out: &mut Vec<u8>)
where
    F: Copy + Display + LowerExp + Into<f64>,
{
    let float: f64 = number.into();
    // The `real` nearest to 0.0001 is a little below it.
    let smallest = if digits == f32::DIGITS { 1e-4f32.into() } else { 1e-4 };
    if float.is_nan() {
        append(out, "NaN");
    } else if float.is_infinite() {
        append(out, if float < 0.0 { "-Infinity" } else { "Infinity" });
    } else if float == 0.0 || (smallest..10u64.pow(digits) as f64).contains(&float.abs()) {
        append(out, number);
    } else {
        append(out, format_args!("{number:e}"));
        // The exponent has a sign, and two digits at least.
        let digits = out.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let start = out.len() - digits;
        if digits == 1 {
            out.insert(start, b'0');
        }
        if out[start - 1] != b'-' {
            out.insert(start, b'+');
        }
    }
}

pub(crate) fn parse_float<F: Copy + FromStr + Into<f64>>(ty: Type, text: &str) -> Result<F> {
    let number: F = text.trim_ascii().parse().map_err(|_| ty.invalid_input(text))?;
    let float: f64 = number.into();
    let mut mantissa = text.bytes().take_while(|byte| !matches!(byte, b'e' | b'E'));
    if (float.is_infinite() || float == 0.0) && mantissa.any(|byte| matches!(byte, b'1'..=b'9')) {
        let message = format!("\"{text}\" is out of range for type {ty}");
        return Err(Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
    }
    Ok(number)
}
