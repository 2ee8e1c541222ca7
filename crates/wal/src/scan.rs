//! Splits a stream of log bytes into records, for tools that have no log of their own. The stream
//! may begin and end in the middle of a record.

use wakeline_types::{Error, Lsn, Result, SystemId};

use crate::{HEADER_BYTES, Header, Record};

pub struct Scanner {
    system: SystemId,
    /// The bytes received. The first `taken` of them have been consumed.
    buffer: Vec<u8>,
    taken: usize,
    /// The log position of the first byte that has not been consumed.
    position: Lsn,
    /// The checksum of the last header read. While this is `None`, the scanner skips bytes until it
    /// finds a valid header.
    previous: Option<u32>,
}

impl Scanner {
    pub fn new(system: SystemId, start: Lsn) -> Scanner {
        Scanner { system, buffer: Vec::new(), taken: 0, position: start, previous: None }
    }

    /// The position up to which the input has been consumed. Later records begin at or after it.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// The position at which the next bytes to be pushed must begin.
    pub fn received(&self) -> Lsn {
        self.position + (self.buffer.len() - self.taken) as u64
    }

    /// Discards the incomplete record at the end of the input, because a new timeline may replace
    /// it.
    pub fn rewind(&mut self) {
        self.buffer.truncate(self.taken);
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        self.buffer.extend_from_slice(bytes);
    }

    /// Verifies and returns the next record with its body, or `None` if the record is incomplete.
    pub fn next_record(&mut self) -> Result<Option<(Header, Record, &[u8])>> {
        let header = loop {
            let rest = &self.buffer[self.taken..];
            if rest.len() < HEADER_BYTES {
                return Ok(None);
            }
            match (Header::parse(self.system, self.position, rest), self.previous) {
                (Some(header), last) if last.is_none_or(|last| header.follows(last)) => {
                    break header;
                }
                (_, Some(_)) => return Err(self.invalid()),
                (_, None) => {
                    self.taken += 1;
                    self.position = self.position + 1;
                }
            }
        };
        let start = self.taken + HEADER_BYTES;
        let end = start + header.payload_bytes as usize;
        let Some(payload) = self.buffer.get(start..end) else { return Ok(None) };
        if !header.matches(payload) {
            return Err(self.invalid());
        }
        self.taken = end;
        self.position = header.end();
        self.previous = Some(header.checksum);
        Record::decode(&header, payload).map(|(record, body)| Some((header, record, body)))
    }

    fn invalid(&self) -> Error {
        Error::corrupt(format!("the log at {} does not continue what came before", self.position))
            .detail("It is damaged there, or a failover has taken back the records before it.")
    }
}
