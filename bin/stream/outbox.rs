//! Gathers lines into the requests of `--post`. This module does no I/O.

use std::collections::VecDeque;

use sha2::{Digest, Sha256};
use wakeline_types::Lsn;

/// A request holds as many whole transactions as fit in this. A larger transaction is split between lines.
pub const REQUEST_BYTES: usize = 1 << 20;

/// The lines of one batch from the server.
#[derive(Default)]
pub struct Lines {
    pub bytes: Vec<u8>,
    /// Where each line ends, and whether a later run could go on after it, as after a commit.
    pub ends: Vec<(usize, bool)>,
    /// What may be acknowledged once these lines and all before them are delivered.
    pub position: Lsn,
}

#[derive(Debug)]
pub struct Request {
    pub body: Vec<u8>,
    pub key: String,
}

pub struct Outbox {
    /// Names the stream, so that two streams with the same lines have different keys.
    source: String,
    bytes: Vec<u8>,
    /// How many bytes have been taken. The offsets below count from the stream's first byte.
    taken: usize,
    ends: VecDeque<(usize, bool)>,
    positions: VecDeque<(usize, Lsn)>,
    /// The key of the last request, if that ended within a transaction. The parts of a transaction can
    /// have the same lines, and must still have different keys.
    unfinished: Option<String>,
}

impl Outbox {
    pub fn new(source: String) -> Outbox {
        let (ends, positions) = Default::default();
        Outbox { source, bytes: Vec::new(), taken: 0, ends, positions, unfinished: None }
    }

    pub fn add(&mut self, lines: Lines) {
        let start = self.taken + self.bytes.len();
        self.ends.extend(lines.ends.iter().map(|(end, can_resume)| (start + end, *can_resume)));
        self.bytes.extend(lines.bytes);
        self.positions.push_back((self.taken + self.bytes.len(), lines.position));
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= REQUEST_BYTES
    }

    /// Returns `None` while there is only the beginning of a transaction that may yet fit.
    pub fn take_request(&mut self) -> Option<Request> {
        let limit = self.taken + REQUEST_BYTES;
        let fitting = self.ends.partition_point(|(end, _)| *end <= limit);
        let count = match self.ends.range(..fitting).rposition(|(_, can_resume)| *can_resume) {
            Some(last) => last + 1,
            None if self.is_full() => fitting.max(1),
            None => return None,
        };
        let (end, can_resume) = self.ends.drain(..count).next_back()?;
        let body: Vec<u8> = self.bytes.drain(..end - self.taken).collect();
        self.taken = end;
        let context = self.unfinished.as_ref().unwrap_or(&self.source);
        let digest =
            Sha256::new().chain_update(context).chain_update([0]).chain_update(&body).finalize();
        let key: String = digest[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        self.unfinished = (!can_resume).then(|| key.clone());
        Some(Request { body, key })
    }

    /// The newest position that needs no line beyond the requests taken so far, if there is a new one.
    pub fn take_position(&mut self) -> Option<Lsn> {
        let passed = self.positions.partition_point(|(end, _)| *end <= self.taken);
        self.positions.drain(..passed).map(|(_, position)| position).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lines of `length` bytes, one for each flag.
    fn lines(length: usize, can_resume: &[bool], position: u64) -> Lines {
        let ends = can_resume.iter().enumerate().map(|(line, flag)| ((line + 1) * length, *flag));
        Lines {
            bytes: vec![b'x'; length * can_resume.len()],
            ends: ends.collect(),
            position: Lsn(position),
        }
    }

    #[test]
    fn a_request_ends_with_a_commit_and_a_position_waits_for_all_the_lines_of_its_batch() {
        let mut outbox = Outbox::new("slot".into());
        outbox.add(lines(10, &[false, true, false], 100));
        assert_eq!(outbox.take_request().unwrap().body.len(), 20);
        assert!(outbox.take_request().is_none() && outbox.take_position().is_none());
        outbox.add(lines(10, &[true], 200));
        assert_eq!(outbox.take_request().unwrap().body.len(), 20);
        assert_eq!(outbox.take_position(), Some(Lsn(200)));
    }

    #[test]
    fn equal_parts_of_a_large_transaction_have_different_keys() {
        let mut outbox = Outbox::new("slot".into());
        outbox.add(lines(REQUEST_BYTES / 2, &[false; 4], 0));
        outbox.add(lines(3 * REQUEST_BYTES, &[true], 100));
        let requests: Vec<_> = std::iter::from_fn(|| outbox.take_request()).collect();
        let sizes: Vec<_> = requests.iter().map(|it| it.body.len() / REQUEST_BYTES).collect();
        assert_eq!(sizes, [1, 1, 3]);
        assert_ne!(requests[0].key, requests[1].key);
    }
}
