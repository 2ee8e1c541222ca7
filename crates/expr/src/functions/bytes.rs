//! Functions of `bytea`, and digests.

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use sha2::{Sha256, Sha512};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{TextEncoding, Type, Value, check_value_size, parse_hex, write_hex};

use super::text::substring_range;
use super::{Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const BYTES: Section = &[
    ("||(bytea, bytea) -> bytea", |v, _| {
        let parts = [v[0].as_bytea()?, v[1].as_bytea()?];
        check_value_size(parts[0].len() + parts[1].len())?;
        ok(parts.concat())
    }),
    ("length(bytea) -> int4; octet_length(bytea) -> int4", |v, _| ok(v[0].as_bytea()?.len() as i64)),
    ("substr(bytea, int4) -> bytea; substr(bytea, int4, int4) -> bytea;
      substring(bytea, int4) -> bytea; substring(bytea, int4, int4) -> bytea", |v, _| {
        let bytes = v[0].as_bytea()?;
        let range = substring_range(&v[1..])?;
        ok(bytes[range.start.min(bytes.len())..range.end.min(bytes.len())].to_vec())
    }),
    ("md5(text) -> text", |v, _| hex(&Md5::digest(v[0].as_text()?))),
    ("md5(bytea) -> text", |v, _| hex(&Md5::digest(v[0].as_bytea()?))),
    ("sha256(bytea) -> bytea", |v, _| ok(Sha256::digest(v[0].as_bytea()?).to_vec())),
    ("sha512(bytea) -> bytea", |v, _| ok(Sha512::digest(v[0].as_bytea()?).to_vec())),
    ("encode(bytea, text) -> text", |v, _| match format(&v[1])? {
        Format::Hex => hex(v[0].as_bytea()?),
        Format::Base64 => base64(v[0].as_bytea()?),
        Format::Escape => escape(v[0].as_bytea()?),
    }),
    ("decode(text, text) -> bytea", |v, call| match (format(&v[1])?, v[0].as_text()?) {
        (Format::Hex, digits) => ok(parse_hex(digits)?),
        (Format::Base64, text) => ok(BASE64_STANDARD
            .decode(text.split_ascii_whitespace().collect::<String>())
            .map_err(|error| invalid_parameter(format!("invalid base64: {error}")))?),
        (Format::Escape, text) if text.starts_with("\\x") => Err(Error::new(
            SqlState::INVALID_TEXT_REPRESENTATION,
            "invalid input syntax for type bytea",
        )),
        (Format::Escape, text) => Value::parse(Type::Bytea, text, call.style),
    }),
    ("convert_to(text, name) -> bytea", |v, _| {
        ok(encoding(&v[1], "destination")?.encode(v[0].as_text()?)?.into_owned())
    }),
    ("convert_from(bytea, name) -> text", |v, _| {
        let text = encoding(&v[1], "source")?.decode(v[0].as_bytea()?)?;
        check_value_size(text.len())?;
        ok(text.as_ref())
    }),
];

enum Format {
    Hex,
    Base64,
    Escape,
}

fn format(name: &Value) -> Result<Format> {
    match name.as_text()?.to_ascii_lowercase().as_str() {
        "hex" => Ok(Format::Hex),
        "escape" => Ok(Format::Escape),
        "base64" => Ok(Format::Base64),
        other => Err(invalid_parameter(format!("unrecognized encoding: \"{other}\""))),
    }
}

/// Looks up an encoding. `role` is "source" or "destination", for the error message.
fn encoding(name: &Value, role: &str) -> Result<TextEncoding> {
    let name = name.as_text()?;
    TextEncoding::named(name)?
        .ok_or_else(|| invalid_parameter(format!("invalid {role} encoding name \"{name}\"")))
}

fn hex(bytes: &[u8]) -> Result<Value> {
    check_value_size(bytes.len() * 2)?;
    let mut digits = Vec::new();
    write_hex(bytes, &mut digits);
    ok(String::from_utf8_lossy(&digits).as_ref())
}

/// Each full line of 76 characters ends with a line feed.
fn base64(bytes: &[u8]) -> Result<Value> {
    const LINE_BYTES: usize = 57;
    check_value_size(bytes.len() / LINE_BYTES * 77)?;
    let line = |line: &[u8]| {
        BASE64_STANDARD.encode(line) + if line.len() == LINE_BYTES { "\n" } else { "" }
    };
    ok(bytes.chunks(LINE_BYTES).map(line).collect::<String>())
}

fn escape(bytes: &[u8]) -> Result<Value> {
    let mut text = String::with_capacity(bytes.len());
    for &byte in bytes {
        match byte {
            b'\\' => text.push_str("\\\\"),
            1..0x80 => text.push(byte.into()),
            _ => text.push_str(&format!("\\{byte:03o}")),
        }
        check_value_size(text.len())?;
    }
    ok(text)
}
