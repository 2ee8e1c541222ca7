//! Reads the fields of a client's message.

use std::borrow::Cow;

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{TextEncoding, utf8_text};

pub(crate) fn violation(message: impl Into<String>) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, message)
        .hint("The client does not follow version 3.0 of the PostgreSQL protocol.")
}

fn cut_short() -> Error {
    violation("insufficient data left in message")
}

pub(crate) struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    pub fn new(body: &'a [u8]) -> Fields<'a> {
        Fields(body)
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// A string in the client's encoding.
    pub fn text(&mut self, encoding: TextEncoding) -> Result<Cow<'a, str>> {
        encoding.decode(self.string_bytes()?)
    }

    /// A string of the start-up, which comes before the client's encoding is known.
    pub fn string(&mut self) -> Result<&'a str> {
        utf8_text(self.string_bytes()?)
    }

    /// The bytes up to a zero byte.
    pub fn string_bytes(&mut self) -> Result<&'a [u8]> {
        let string = std::ffi::CStr::from_bytes_until_nul(self.0)
            .map_err(|_| violation("invalid string in message"))?;
        let bytes = string.to_bytes();
        self.0 = &self.0[bytes.len() + 1..];
        Ok(bytes)
    }

    /// Reads a value that is prefixed by its length. Returns `None` for a null.
    pub fn value(&mut self) -> Result<Option<&'a [u8]>> {
        let length = self.u32()?;
        if length == u32::MAX {
            return Ok(None);
        }
        let (value, rest) = self.0.split_at_checked(length as usize).ok_or_else(cut_short)?;
        self.0 = rest;
        Ok(Some(value))
    }

    /// Reads a list that is prefixed by its count.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.u16()?).map(|_| item(self)).collect()
    }

    /// Fails if anything is left over.
    pub fn end(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(violation("invalid message format")) }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk().ok_or_else(cut_short)?;
        self.0 = rest;
        Ok(*field)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_must_end_and_be_utf8() {
        let code = |body| Fields::new(body).string().unwrap_err().code;
        assert_eq!(code(b"SELECT 1"), SqlState::PROTOCOL_VIOLATION);
        assert_eq!(code(b"SELECT '\xff'\0"), SqlState::CHARACTER_NOT_IN_REPERTOIRE);
        let mut fields = Fields::new(b"a\0b");
        assert_eq!(fields.string(), Ok("a"));
        assert!(fields.u16().is_err() && fields.end().is_err());
    }
}
