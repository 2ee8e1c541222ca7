//! Cutting the text of a date, a time or an interval into tokens, and reading their numbers.

use std::borrow::Cow;
use std::str::FromStr;

use super::{Fault, words};
use crate::calendar::{HOUR_MICROS, MINUTE_MICROS, SECOND_MICROS};
use crate::number::{split_digits, split_sign};

const TOKENS_MAX: usize = 25;
/// The maximum total length of the tokens, not counting separators.
const BYTES_MAX: usize = 256;
const OFFSET_HOURS_MAX: i32 = 15;

/// The lexical class of a token. Its meaning is decided later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Digits with at most one point: `5`, `20240305`, `1.5`.
    Number,
    /// Digits with colons: `14:00:00.5`.
    Clock,
    /// Parts joined by punctuation: `3/25/2024`, `5-mar-24`, `europe/paris`, `utc+3`.
    Compound,
    /// A sign and a digit, with what follows them: `+01`, `-05:30`.
    Signed,
    /// Letters, perhaps with a sign: `march`, `-infinity`.
    Word,
}

pub(crate) struct Token<'a> {
    pub shape: Shape,
    pub text: Cow<'a, str>,
}

/// Splits a lower-case text into tokens. White space and stray punctuation act only as separators.
pub(crate) fn split(text: &str) -> Result<Vec<Token<'_>>, Fault> {
    let mut tokens = Vec::with_capacity(4);
    let mut bytes = 0;
    let mut rest = text;
    while let Some(first) = rest.bytes().next() {
        let (shape, length) = match first {
            b'0'..=b'9' => measure_numeric(rest),
            b'.' => (Shape::Number, end_of_run(rest, 1, |byte| byte.is_ascii_digit())),
            b'a'..=b'z' => measure_word(rest),
            b'+' | b'-' => measure_signed(rest)?,
            _ if is_space(first) || first.is_ascii_punctuation() => {
                rest = &rest[1..];
                continue;
            }
            _ => return Err(Fault::Syntax),
        };
        let (written, after) = rest.split_at(length);
        // The only white space within a token is after a leading sign. Remove it.
        let text: Cow<str> = match written.as_bytes().get(1).copied().is_some_and(is_space) {
            true => written.replace(|c| is_space(c as u8), "").into(),
            false => written.into(),
        };
        bytes += text.len();
        if tokens.len() == TOKENS_MAX || bytes > BYTES_MAX {
            return Err(Fault::Syntax);
        }
        tokens.push(Token { shape, text });
        rest = after;
    }
    Ok(tokens)
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

/// Where the run of `wanted` bytes that begins at `start` ends.
fn end_of_run(text: &str, start: usize, wanted: impl Fn(u8) -> bool) -> usize {
    start + text.as_bytes()[start..].iter().take_while(|byte| wanted(**byte)).count()
}

fn measure_numeric(text: &str) -> (Shape, usize) {
    let byte_at = |place: usize| text.as_bytes().get(place).copied();
    let digits_end = |start| end_of_run(text, start, |byte| byte.is_ascii_digit());
    let first_end = digits_end(0);
    match byte_at(first_end) {
        Some(b':') => {
            (Shape::Clock, end_of_run(text, 0, |byte| matches!(byte, b'0'..=b':' | b'.')))
        }
        Some(separator @ (b'-' | b'/' | b'.')) => {
            let second_end = digits_end(first_end + 1);
            if second_end == first_end + 1 {
                let is_part = |byte: u8| byte.is_ascii_alphanumeric() || byte == separator;
                (Shape::Compound, end_of_run(text, second_end, is_part))
            } else if byte_at(second_end) == Some(separator) {
                let is_part = |byte: u8| byte.is_ascii_digit() || byte == separator;
                (Shape::Compound, end_of_run(text, second_end, is_part))
            } else if separator == b'.' {
                (Shape::Number, second_end)
            } else {
                (Shape::Compound, second_end)
            }
        }
        _ => (Shape::Number, first_end),
    }
}

fn measure_word(text: &str) -> (Shape, usize) {
    let end = end_of_run(text, 0, |byte| byte.is_ascii_lowercase());
    let goes_on = match text.as_bytes().get(end) {
        Some(b'-' | b'/' | b'.') => true,
        // The `t` of `t14:00` is a word, whereas `utc+3` and `est5edt` name zones.
        Some(b'+' | b'0'..=b'9') => words::find(&text[..end]).is_none(),
        _ => false,
    };
    if !goes_on {
        return (Shape::Word, end);
    }
    let is_part = |byte: u8| byte.is_ascii_alphanumeric() || b"+-/_.:".contains(&byte);
    (Shape::Compound, end_of_run(text, end, is_part))
}

fn measure_signed(text: &str) -> Result<(Shape, usize), Fault> {
    let start = end_of_run(text, 1, is_space);
    match text.as_bytes().get(start) {
        Some(b'0'..=b'9') => {
            let is_part = |byte| matches!(byte, b'0'..=b':' | b'.' | b'-');
            Ok((Shape::Signed, end_of_run(text, start, is_part)))
        }
        Some(b'a'..=b'z') => {
            Ok((Shape::Word, end_of_run(text, start, |byte| byte.is_ascii_lowercase())))
        }
        _ => Err(Fault::Syntax),
    }
}

/// Splits off a leading integer, which may have a sign. A missing integer counts as 0.
pub(crate) fn split_integer<T: FromStr + Default>(text: &str) -> Result<(T, &str), Fault> {
    let (digits, rest) = split_digits(split_sign(text).1);
    if digits.is_empty() {
        return Ok((T::default(), text));
    }
    let integer = text[..text.len() - rest.len()].parse().map_err(|_| Fault::FieldOverflow)?;
    Ok((integer, rest))
}

/// Reads what follows the whole part of a number: nothing, or a point and any digits.
pub(crate) fn fraction(text: &str) -> Result<f64, Fault> {
    match text.strip_prefix('.').map(split_digits) {
        None if text.is_empty() => Ok(0.0),
        Some(("", "")) => Ok(0.0),
        Some((_, "")) => text.parse().map_err(|_| Fault::Syntax),
        _ => Err(Fault::Syntax),
    }
}

/// Reads the [`fraction`] of a second as microseconds.
pub(crate) fn fraction_micros(text: &str) -> Result<i64, Fault> {
    Ok((fraction(text)? * 1e6).round_ties_even() as i64)
}

/// The fields of a time such as `14:05:30.5`. In an interval, the hours may exceed 24.
#[derive(Clone, Copy, Default)]
pub(crate) struct ClockReading {
    pub hours: i64,
    pub minutes: i64,
    pub seconds: i64,
    pub micros: i64,
}

impl ClockReading {
    /// Reads `H:M`, `H:M:S[.fraction]` or `M:S.fraction`.
    pub(crate) fn parse(text: &str) -> Result<ClockReading, Fault> {
        let (first, rest) = split_integer::<i64>(text)?;
        let (second, rest) = split_integer::<i32>(rest.strip_prefix(':').ok_or(Fault::Syntax)?)?;
        let second = i64::from(second);
        let reading = match rest.strip_prefix(':') {
            Some(rest) => {
                let (third, rest) = split_integer::<i32>(rest)?;
                let micros = fraction_micros(rest)?;
                ClockReading { hours: first, minutes: second, seconds: third.into(), micros }
            }
            None if rest.is_empty() => {
                ClockReading { hours: first, minutes: second, seconds: 0, micros: 0 }
            }
            None => {
                let micros = fraction_micros(rest)?;
                ClockReading { hours: 0, minutes: first, seconds: second, micros }
            }
        };
        match reading.has_valid_fields() {
            true => Ok(reading),
            false => Err(Fault::FieldOverflow),
        }
    }

    /// Whether the minutes and the seconds are in range. Second 60 is allowed, as a leap second.
    pub(crate) fn has_valid_fields(self) -> bool {
        (0..60).contains(&self.minutes) && (0..=60).contains(&self.seconds)
    }

    pub(crate) fn total_micros(self) -> i128 {
        let rest = self.minutes * MINUTE_MICROS + self.seconds * SECOND_MICROS + self.micros;
        i128::from(self.hours) * i128::from(HOUR_MICROS) + i128::from(rest)
    }
}

/// Reads `+H`, `+HHMM`, `+H:M` or `+H:M:S` as seconds ahead of UTC.
pub(crate) fn offset(text: &str) -> Result<i32, Fault> {
    let number = |text| split_integer::<i32>(text).map_err(|_| Fault::OffsetOverflow);
    let (mut hours, mut rest) = number(text.strip_prefix(['+', '-']).ok_or(Fault::Syntax)?)?;
    let mut minutes = 0;
    let mut seconds = 0;
    if let Some(after) = rest.strip_prefix(':') {
        (minutes, rest) = number(after)?;
        if let Some(after) = rest.strip_prefix(':') {
            (seconds, rest) = number(after)?;
        }
    } else if rest.is_empty() && text.len() > "+HH".len() {
        minutes = hours % 100;
        hours /= 100;
    }
    let is_sixtieth = |count| (0..60).contains(&count);
    if !(0..=OFFSET_HOURS_MAX).contains(&hours) || !is_sixtieth(minutes) || !is_sixtieth(seconds) {
        return Err(Fault::OffsetOverflow);
    }
    if !rest.is_empty() {
        return Err(Fault::Syntax);
    }
    let total = hours * 3600 + minutes * 60 + seconds;
    Ok(if text.starts_with('-') { -total } else { total })
}
