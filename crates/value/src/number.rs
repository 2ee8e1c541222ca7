//! The text forms of integers.

use wakeline_types::{Error, Result, SqlState};

use crate::Type;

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

/// The decimal digits that begin `text`, and what follows them.
pub(crate) fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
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

/// Whether `text` consists of digits, optionally separated by single underscores.
pub(crate) fn is_digit_groups(text: &str, radix: u32) -> bool {
    text.split('_').all(|group| !group.is_empty() && group.chars().all(|c| c.is_digit(radix)))
}

/// Reads an integer of type `ty` that is written as digits alone, as most are. Returns `None` for any
/// other text, and any other type.
#[inline]
pub(crate) fn plain_integer(ty: Type, text: &[u8]) -> Option<i64> {
    /// This many digits cannot overflow.
    const DIGITS_MAX: usize = 18;
    if !crate::key::is_integer(ty) || !(1..=DIGITS_MAX).contains(&text.len()) {
        return None;
    }
    let append = |sum: i64, byte: &u8| Some(sum * 10 + i64::from(char::from(*byte).to_digit(10)?));
    text.iter().try_fold(0, append).filter(|integer| ty.integer_range().contains(integer))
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
