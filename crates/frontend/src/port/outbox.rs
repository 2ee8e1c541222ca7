//! The queue of messages for a client.

use wakeline_value::TextEncoding;

/// Once this much is queued, sending is worth a system call.
const FULL_BYTES: usize = 64 << 10;

/// The buffer shrinks back to this size after a very large row.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Outbox {
    buffer: Vec<u8>,
    sent: usize,
    /// The end of the last complete message. Bytes beyond it are from a message that an error or a
    /// panic cut short.
    whole: usize,
    /// The encoding in which the messages' text is written.
    pub(super) encoding: TextEncoding,
}

impl Outbox {
    pub fn is_full(&self) -> bool {
        self.whole >= FULL_BYTES
    }

    pub fn backlog(&self) -> usize {
        self.whole - self.sent
    }

    pub(super) fn unsent(&self) -> &[u8] {
        &self.buffer[self.sent..self.whole]
    }

    pub(super) fn mark_sent(&mut self, count: usize) {
        self.sent += count;
        if self.sent == self.whole {
            self.sent = 0;
            self.whole = 0;
            self.buffer.clear();
            self.buffer.shrink_to(KEPT_BYTES);
        }
    }

    /// Drops the messages that were queued after the backlog was `length` bytes.
    pub(super) fn cut_back(&mut self, length: usize) {
        self.whole = self.sent + length;
    }

    /// Answers an SSLRequest or a GSSENCRequest. The answer is a single byte, and not a message.
    pub fn answer_encryption(&mut self, agreed: bool) {
        self.buffer.push(if agreed { b'S' } else { b'N' });
        self.whole = self.buffer.len();
    }

    /// A CopyData that carries log or a plugin's message. It is queued for each row, so its header
    /// is put together first and appended in one step.
    #[inline]
    pub fn stream_data(&mut self, kind: u8, fields: [[u8; 8]; 3], bytes: &[u8]) {
        let mut header = [b'd'; 30];
        let length = (header.len() - 1 + bytes.len()) as u32;
        header[1..5].copy_from_slice(&length.to_be_bytes());
        header[5] = kind;
        header[6..].copy_from_slice(fields.as_flattened());
        self.buffer.truncate(self.whole);
        self.buffer.extend_from_slice(&header);
        self.buffer.extend_from_slice(bytes);
        self.whole = self.buffer.len();
    }

    pub(super) fn message(&mut self, kind: u8, write_body: impl FnOnce(&mut Vec<u8>)) {
        write_body(self.begin(kind));
        self.end();
    }

    /// Returns the buffer to append the body to. Without [`end`](Self::end), nothing is queued.
    pub(super) fn begin(&mut self, kind: u8) -> &mut Vec<u8> {
        self.buffer.truncate(self.whole);
        self.buffer.extend([kind, 0, 0, 0, 0]);
        &mut self.buffer
    }

    pub(super) fn end(&mut self) {
        let counted = &mut self.buffer[self.whole + 1..];
        let length = counted.len() as u32;
        counted[..4].copy_from_slice(&length.to_be_bytes());
        self.whole = self.buffer.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_message_is_never_sent() {
        let mut outbox = Outbox::default();
        outbox.message(b'C', |body| body.push(0));
        outbox.mark_sent(2);
        outbox.begin(b'D').extend(b"half a row");
        assert_eq!(outbox.unsent(), b"\0\0\x05\0");
        outbox.message(b'I', |_| {});
        assert_eq!(outbox.unsent(), b"\0\0\x05\0I\0\0\0\x04");
    }
}
