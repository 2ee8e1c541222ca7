//! Converts the text inside binary forms. Like all other text, it is sent in the client's encoding.

use std::borrow::Cow;

use wakeline_types::{Oid, Result};

use super::{TextEncoding, utf8_text};
use crate::Type;
use crate::row::write_counted;

/// Appends a piece of text in the other encoding.
type Convert<'a> = &'a dyn Fn(&[u8], &mut Vec<u8>) -> Result<()>;

/// Counts, lengths and type ids each take one word.
const WORD_BYTES: usize = 4;

impl TextEncoding {
    /// Converts the text in the binary form that has been written to `out` from `start` on.
    #[inline]
    pub fn encode_written_binary(self, ty: Type, out: &mut Vec<u8>, start: usize) -> Result<()> {
        if self.is_utf8() {
            return Ok(());
        }
        let written = out.split_off(start);
        convert_value(ty, &written, out, &|text, out| {
            self.encode(utf8_text(text)?).map(|encoded| out.extend_from_slice(&encoded))
        })
    }

    /// Converts the text in a client's binary form to UTF-8.
    #[inline]
    pub fn decode_binary(self, ty: Type, bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
        // Leave records unconverted. The parser refuses them anyway, and they could be nested
        // without limit.
        if self.is_utf8() || ty.element().unwrap_or(ty) == Type::Record {
            return Ok(Cow::Borrowed(bytes));
        }
        let mut decoded = Vec::with_capacity(bytes.len());
        convert_value(ty, bytes, &mut decoded, &|text, out| {
            self.decode(text).map(|text| out.extend_from_slice(text.as_bytes()))
        })?;
        Ok(Cow::Owned(decoded))
    }
}

/// Copies a binary value to `out`, converting its text. Malformed input is copied unchanged, so
/// that the type's parser can report the error.
fn convert_value(ty: Type, mut rest: &[u8], out: &mut Vec<u8>, convert: Convert) -> Result<()> {
    use Type::{Bpchar, Json, Jsonb, Name, Record, Text, Unknown, Varchar};
    match (ty, ty.element()) {
        // The version number that begins a `jsonb` is an ASCII byte, which no conversion changes.
        (Text | Varchar | Bpchar | Name | Unknown | Json | Jsonb, _) => return convert(rest, out),
        (Record, _) => {
            let _field_count = copy_word(&mut rest, out);
            while let Some(ty) = copy_word(&mut rest, out).map(Oid).and_then(Type::from_oid)
                && convert_member(ty, &mut rest, out, convert)?
            {}
        }
        (_, Some(element)) => {
            // The flags and the element type follow, and then each dimension's length and bound.
            let dimensions = copy_word(&mut rest, out).unwrap_or_default() as usize;
            let header_bytes = (2 + 2 * dimensions) * WORD_BYTES;
            if let Some(header) = rest.split_off(..header_bytes) {
                out.extend_from_slice(header);
                while convert_member(element, &mut rest, out, convert)? {}
            }
        }
        _ => {}
    }
    out.extend_from_slice(rest);
    Ok(())
}

/// Converts one length-prefixed element of an array or a record. Returns false if `rest` does not
/// begin with one.
fn convert_member(ty: Type, rest: &mut &[u8], out: &mut Vec<u8>, convert: Convert) -> Result<bool> {
    const NULL: u32 = u32::MAX;
    let Some((length, after)) = rest.split_first_chunk() else { return Ok(false) };
    let length = u32::from_be_bytes(*length);
    if length == NULL {
        return Ok(copy_word(rest, out).is_some());
    }
    let Some((member, after)) = after.split_at_checked(length as usize) else { return Ok(false) };
    *rest = after;
    write_counted(out, |out| convert_value(ty, member, out, convert)).map(|()| true)
}

fn copy_word(rest: &mut &[u8], out: &mut Vec<u8>) -> Option<u32> {
    let (word, after) = rest.split_first_chunk::<WORD_BYTES>()?;
    *rest = after;
    out.extend_from_slice(word);
    Some(u32::from_be_bytes(*word))
}
