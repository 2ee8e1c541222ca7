//! Writes SQL values as JSON, in the form that both the change stream and the file of lost
//! transactions use.

use std::io::{Result, Write};

pub fn string(out: &mut impl Write, text: &str) -> Result<()> {
    Ok(serde_json::to_writer(out, text)?)
}

/// Writes a `numeric` or a float from its text form, keeping every digit. NaN and the infinities
/// are not JSON numbers, and become strings.
pub fn number(out: &mut impl Write, text: &str) -> Result<()> {
    let (digits, exponent) =
        text.split_once("e+").or_else(|| text.split_once("e-")).unwrap_or((text, "0"));
    let mut parts = digits.strip_prefix('-').unwrap_or(digits).splitn(2, '.').chain([exponent]);
    match parts.all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())) {
        true => out.write_all(text.as_bytes()),
        false => string(out, text),
    }
}

/// Writes a `timestamptz` from its text form, as an RFC 3339 string.
pub fn instant(out: &mut impl Write, text: &str) -> Result<()> {
    match text.parse::<jiff::Timestamp>() {
        Ok(time) => write!(out, "\"{time}\""),
        // RFC 3339 has no infinity, no BC and no year after 9999.
        Err(_) => string(out, text),
    }
}

pub fn bytes(out: &mut impl Write, bytes: &[u8]) -> Result<()> {
    let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    out.write_all(br#""\\x"#)?;
    for byte in bytes {
        out.write_all(&[digit(byte >> 4), digit(byte & 15)])?;
    }
    out.write_all(b"\"")
}
