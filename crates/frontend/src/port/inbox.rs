//! Splits the bytes from a client into messages. A header is validated as soon as it has arrived.

use wakeline_types::{Error, Result, memory};

use super::violation;

/// The longest query, or other message that carries data.
pub(super) const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// The longest start-up packet, or message that carries no data.
pub(super) const MAX_CONTROL_BYTES: usize = 10_000;

/// An estimate of how many copies of a message are in memory between its arrival and its answer.
const COPIES: usize = 8;

/// The buffer's usual size. It grows while a longer message arrives.
const USUAL_BYTES: usize = 8 << 10;

/// The size of a length field. A length includes these bytes, but not the type byte before them.
const LENGTH_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Query,
    Parse,
    Bind,
    Describe,
    Execute,
    Close,
    Flush,
    Sync,
    FunctionCall,
    CopyData,
    CopyDone,
    CopyFail,
    Terminate,
}

impl Kind {
    fn from_byte(byte: u8) -> Result<Kind> {
        Ok(match byte {
            b'Q' => Kind::Query,
            b'P' => Kind::Parse,
            b'B' => Kind::Bind,
            b'D' => Kind::Describe,
            b'E' => Kind::Execute,
            b'C' => Kind::Close,
            b'H' => Kind::Flush,
            b'S' => Kind::Sync,
            b'F' => Kind::FunctionCall,
            b'd' => Kind::CopyData,
            b'c' => Kind::CopyDone,
            b'f' => Kind::CopyFail,
            b'X' => Kind::Terminate,
            _ => return Err(violation(format!("invalid frontend message type {byte}")).fatal()),
        })
    }

    fn carries_data(self) -> bool {
        matches!(self, Kind::Query | Kind::Parse | Kind::Bind | Kind::FunctionCall | Kind::CopyData)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub kind: Kind,
    pub body: Vec<u8>,
}

/// The buffer of a client's input. Framing errors are fatal, because after a bad header the start
/// of the next message is unknown.
#[derive(Default)]
pub(crate) struct Inbox {
    buffer: Vec<u8>,
    /// The part of the buffer that has arrived and is not yet taken.
    start: usize,
    end: usize,
    /// Whether the message that is arriving has been found to fit in memory.
    fits: bool,
}

impl Inbox {
    /// The free space for the next bytes. The buffer grows only when received bytes have filled it.
    pub fn room(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(self.end + (self.end / 4).max(USUAL_BYTES), 0);
        }
        &mut self.buffer[self.end..]
    }

    pub fn mark_received(&mut self, count: usize) {
        self.end += count;
    }

    pub fn take_first_packet(&mut self) -> Result<Option<Vec<u8>>> {
        self.take_body(0, MAX_CONTROL_BYTES)
    }

    /// The answer to a step of authentication.
    pub fn take_password(&mut self) -> Result<Option<Vec<u8>>> {
        match self.waiting().first() {
            None | Some(b'p') => self.take_body(1, MAX_CONTROL_BYTES),
            // The client has no password, and disconnects to ask its user for one.
            Some(b'X') => Err(super::client_left()),
            Some(other) => {
                Err(violation(format!("expected SASL response, got message type {other}")))
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting().is_empty()
    }

    /// Takes the next message, if it is complete. `data_limit` bounds the kinds that carry data.
    pub fn take_message(&mut self, data_limit: usize) -> Result<Option<Message>> {
        let Some(&first) = self.waiting().first() else { return Ok(None) };
        let kind = Kind::from_byte(first)?;
        let limit = if kind.carries_data() { data_limit } else { MAX_CONTROL_BYTES };
        Ok(self.take_body(1, limit)?.map(|body| Message { kind, body }))
    }

    pub fn has_message(&self) -> bool {
        self.length_at(1).is_some_and(|length| length < self.waiting().len())
    }

    fn waiting(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    fn length_at(&self, offset: usize) -> Option<usize> {
        Some(u32::from_be_bytes(*self.waiting().get(offset..)?.first_chunk()?) as usize)
    }

    /// Takes a frame whose length is at `offset`, if it is whole.
    fn take_body(&mut self, offset: usize, limit: usize) -> Result<Option<Vec<u8>>> {
        let Some(length) = self.length_at(offset) else { return Ok(None) };
        if !(LENGTH_BYTES..=limit).contains(&length) {
            return Err(invalid_length(length, limit));
        }
        if !std::mem::replace(&mut self.fits, true) {
            memory::require_room(COPIES * length).map_err(Error::fatal)?;
        }
        let Some(body) = self.waiting().get(offset + LENGTH_BYTES..offset + length) else {
            return Ok(None);
        };
        let body = body.to_vec();
        self.start += offset + length;
        self.fits = false;
        if body.len() > 8 * USUAL_BYTES {
            let buffer = self.waiting().to_vec();
            *self = Inbox { start: 0, end: buffer.len(), buffer, fits: false };
        }
        Ok(Some(body))
    }
}

fn invalid_length(length: usize, limit: usize) -> Error {
    violation("invalid message length")
        .detail(format!("It claims {length} bytes, and may have from {LENGTH_BYTES} to {limit}."))
        .hint("Send less in one message, and follow version 3.0 of the PostgreSQL protocol.")
        .fatal()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(inbox: &mut Inbox, bytes: &[u8]) {
        for &byte in bytes {
            inbox.room()[0] = byte;
            inbox.mark_received(1);
        }
    }

    #[test]
    fn messages_are_whole_however_they_arrive() {
        let long = vec![7; 100_000];
        let bytes = [b"d", &100_004u32.to_be_bytes()[..], &long, b"S\0\0\0\x04"].concat();
        for piece_bytes in [1, 4096, bytes.len()] {
            let mut inbox = Inbox::default();
            let mut messages = Vec::new();
            for piece in bytes.chunks(piece_bytes) {
                feed(&mut inbox, piece);
                while inbox.has_message() {
                    messages.push(inbox.take_message(MAX_MESSAGE_BYTES).unwrap().unwrap());
                }
            }
            let data = Message { kind: Kind::CopyData, body: long.clone() };
            assert_eq!(messages, [data, Message { kind: Kind::Sync, body: Vec::new() }]);
            assert!(inbox.buffer.len() <= 2 * USUAL_BYTES);
        }
    }

    #[test]
    fn a_claimed_length_costs_no_memory() {
        let mut inbox = Inbox::default();
        feed(&mut inbox, b"Q\x0f\xff\xff\xffSELECT");
        assert_eq!(inbox.take_message(MAX_MESSAGE_BYTES), Ok(None));
        assert!(inbox.room().len() < USUAL_BYTES);
    }

    #[test]
    fn a_bad_header_is_refused_without_waiting_for_its_body() {
        for header in [&b"?"[..], b"Q\0\0\0\x02", b"Q\x7f\xff\xff\xff", b"S\0\x01\0\0"] {
            let mut inbox = Inbox::default();
            feed(&mut inbox, header);
            assert!(inbox.take_message(MAX_MESSAGE_BYTES).unwrap_err().is_fatal());
        }
    }
}
