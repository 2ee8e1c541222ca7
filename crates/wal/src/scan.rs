//! Finds the records in log bytes that begin and end anywhere, for a tool that has no log of its own.

use wakeline_types::{Error, Lsn, Result, SystemId};

use crate::{HEADER_BYTES, Header, Record};

pub struct Scanner {
    system: SystemId,
    /// Less than one record, after the first `taken` bytes.
    buffer: Vec<u8>,
    taken: usize,
    /// That of the first byte not yet taken.
    position: Lsn,
    /// The checksum of the last header. Until there is one, bytes that begin no record are skipped.
    previous: Option<u32>,
}

impl Scanner {
    pub fn new(system: SystemId, start: Lsn) -> Scanner {
        Scanner { system, buffer: Vec::new(), taken: 0, position: start, previous: None }
    }

    /// No record that is yet to come begins before this.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// Where the next bytes must begin.
    pub fn received(&self) -> Lsn {
        self.position + (self.buffer.len() - self.taken) as u64
    }

    /// Forgets half a record, which a new timeline may replace.
    pub fn rewind(&mut self) {
        self.buffer.truncate(self.taken);
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole record, verified, with its body.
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
                (_, None) => (self.taken, self.position) = (self.taken + 1, self.position + 1),
            }
        };
        let start = self.taken + HEADER_BYTES;
        let end = start + header.payload_bytes as usize;
        let Some(payload) = self.buffer.get(start..end) else { return Ok(None) };
        if !header.matches(payload) {
            return Err(self.invalid());
        }
        (self.taken, self.position, self.previous) = (end, header.end(), Some(header.checksum));
        Record::decode(&header, payload).map(|(record, body)| Some((header, record, body)))
    }

    fn invalid(&self) -> Error {
        Error::corrupt(format!("the log at {} does not continue what came before", self.position))
            .detail("It is damaged there, or a failover has taken back the records before it.")
    }
}
