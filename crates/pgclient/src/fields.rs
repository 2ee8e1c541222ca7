//! Reads the parts of one message from the server.

use std::borrow::Cow;

use postgres_protocol::message::backend::{
    ERROR_RESPONSE_TAG, NOTICE_RESPONSE_TAG, NOTIFICATION_RESPONSE_TAG, PARAMETER_STATUS_TAG,
};
use wakeline_types::{Error, Result, Severity, SqlState};

use crate::Caller;

/// One message, borrowed from the socket's buffer.
pub(crate) struct Frame<'a> {
    pub tag: u8,
    pub body: Fields<'a>,
    /// The message with its tag and length.
    pub whole: &'a [u8],
}

impl Frame<'_> {
    /// Deals with a message that the reader did not expect. Only those that a server may send at
    /// any time are not errors.
    pub fn pass_over<C: Caller>(self) -> Result<()> {
        match self.tag {
            ERROR_RESPONSE_TAG => Err(C::on_error(self.report()?)),
            NOTICE_RESPONSE_TAG => self.report().map(C::on_notice),
            PARAMETER_STATUS_TAG | NOTIFICATION_RESPONSE_TAG => Ok(()),
            tag => Err(malformed(format!("an unexpected message of type {:?}", char::from(tag)))),
        }
    }

    /// Reads an ErrorResponse or a NoticeResponse.
    pub fn report(mut self) -> Result<Error> {
        let mut parts = Vec::new();
        while let kind @ 1.. = self.body.u8()? {
            parts.push((kind, self.body.lossy_string()?));
        }
        let part = |kind| parts.iter().find(|part| part.0 == kind).map(|part| &*part.1);
        let code = part(b'C').and_then(SqlState::parse).unwrap_or(SqlState::PROTOCOL_VIOLATION);
        let severity = match part(b'V').or(part(b'S')) {
            Some("FATAL" | "PANIC") => Severity::Fatal,
            Some("ERROR") => Severity::Error,
            Some("WARNING") => Severity::Warning,
            _ => Severity::Notice,
        };
        let mut error = Error::new(code, part(b'M').unwrap_or_default()).severity(severity);
        if let Some(detail) = part(b'D') {
            error = error.detail(detail);
        }
        if let Some(hint) = part(b'H') {
            error = error.hint(hint);
        }
        if let Some(position) = part(b'P').and_then(|text| text.parse().ok()) {
            error = error.position(position);
        }
        Ok(error)
    }
}

/// The error for a server that breaks the protocol. `what` completes "the server sent ...".
pub fn malformed(what: impl std::fmt::Display) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, format!("the server sent {what}"))
}

/// Reads the parts of one message. A short one is an error, never a panic.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(cut_short)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or_else(cut_short)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// Reads up to a zero byte, and drops that byte.
    pub fn terminated(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|byte| *byte == 0).ok_or_else(cut_short)?;
        self.bytes(length + 1).map(|bytes| &bytes[..length])
    }

    pub(crate) fn lossy_string(&mut self) -> Result<Cow<'a, str>> {
        self.terminated().map(String::from_utf8_lossy)
    }

    pub fn string(&mut self) -> Result<&'a str> {
        text(self.terminated()?)
    }
}

#[cold]
fn cut_short() -> Error {
    malformed("a message that is cut short")
}

/// Checks that bytes from the server are UTF-8, and hold no zero byte.
#[inline]
pub fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).ok().filter(|_| memchr::memchr(0, bytes).is_none()).ok_or_else(|| {
        let message = "invalid byte sequence for encoding \"UTF8\"";
        Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
    })
}
