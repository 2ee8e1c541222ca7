//! Writes values in the JSON form that `wal2json` uses.

use wakeline_catalog::Column;
use wakeline_types::{Result, Timestamp};
use wakeline_value::{Category, Type, Value, row, write_hex};

use super::options::Options;

pub(super) fn write_string(text: impl AsRef<[u8]>, out: &mut Vec<u8>) {
    out.push(b'"');
    let start = out.len();
    out.extend_from_slice(text.as_ref());
    end_string(start, out);
}

/// Escapes what `out` has from `start` on, and adds the closing quote.
fn end_string(start: usize, out: &mut Vec<u8>) {
    let is_special = |byte: &u8| matches!(byte, ..b' ' | b'"' | b'\\');
    if let Some(plain) = out[start..].iter().position(is_special) {
        let raw = start + plain..out.len();
        for at in raw.clone() {
            match out[at] {
                byte @ (b'"' | b'\\') => out.extend([b'\\', byte]),
                b'\x08' => out.extend(b"\\b"),
                b'\x0c' => out.extend(b"\\f"),
                b'\n' => out.extend(b"\\n"),
                b'\r' => out.extend(b"\\r"),
                b'\t' => out.extend(b"\\t"),
                byte @ ..b' ' => {
                    out.extend(b"\\u00");
                    write_hex(&[byte], out);
                }
                byte => out.push(byte),
            }
        }
        out.drain(raw);
    }
    out.push(b'"');
}

pub(super) fn write_time(time: Timestamp, options: &Options, out: &mut Vec<u8>) {
    out.push(b'"');
    Value::Timestamptz(time).write_text(&options.style.with_iso_dates(), out);
    out.push(b'"');
}

/// The plugin goes by the declared type, so a value of a domain is a string whatever its base type.
pub(super) fn write_value(
    column: &Column,
    field: Option<&[u8]>,
    options: &Options,
    out: &mut Vec<u8>,
) -> Result<()> {
    let (start, ty) = (out.len(), column.ty);
    let declared = if column.type_id() == ty.oid() { ty } else { Type::Text };
    match (declared, field) {
        (_, None) => out.extend(b"null"),
        (Type::Bool, Some(bytes)) => {
            out.extend(
                if row::decode_field(ty, bytes)?.as_bool()? { "true" } else { "false" }.bytes(),
            );
        }
        (Type::Bytea, Some(bytes)) => {
            out.push(b'"');
            write_hex(bytes, out);
            out.push(b'"');
        }
        (_, Some(bytes))
            if declared.category() == Category::Number && !options.numbers_as_strings =>
        {
            row::write_field_text(ty, bytes, &options.style, out)?;
            // JSON has no number for NaN or the infinities.
            if !out.last().is_some_and(u8::is_ascii_digit) {
                out.truncate(start);
                out.extend(b"null");
            }
        }
        (_, Some(bytes)) => {
            out.push(b'"');
            row::write_field_text(ty, bytes, &options.style, out)?;
            end_string(start + 1, out);
        }
    }
    Ok(())
}
