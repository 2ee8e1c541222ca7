//! Receives log from another node, in pieces that may end in the middle of a record. Only complete,
//! verified records are appended.

use wakeline_types::{Error, Lsn, Result, SqlState};

use crate::{HEADER_BYTES, Header, Tip, Wal};

const KEPT_BUFFER_BYTES: usize = 4 << 20;

/// The log being received on one connection. Dropping it discards any incomplete record.
pub struct Incoming {
    tip: Tip,
    /// The bytes received after `tip`. Between calls they are an incomplete record.
    partial: Vec<u8>,
}

impl Incoming {
    pub fn new(wal: &Wal) -> Incoming {
        Incoming { tip: wal.tip(), partial: Vec::new() }
    }

    /// The end of this node's log, which is where the upstream must start sending.
    pub fn tip(&self) -> Tip {
        self.tip
    }

    /// Takes the `bytes` that begin at `start`, and appends the records that are now complete. If a
    /// record is invalid, the records before it are still appended, and an error is returned.
    pub fn accept(&mut self, wal: &Wal, start: Lsn, bytes: &[u8]) -> Result<()> {
        let expected = self.tip.end + self.partial.len() as u64;
        if start != expected {
            let message = format!("received log at {start} when {expected} was due");
            return Err(Error::new(SqlState::PROTOCOL_VIOLATION, message));
        }
        // Only a record that lies across two pieces is copied before it is appended.
        let mut bytes = bytes;
        while !self.partial.is_empty() && !bytes.is_empty() {
            let (more, later) = bytes.split_at(self.missing_bytes(wal).min(bytes.len()));
            let mut partial = std::mem::take(&mut self.partial);
            partial.extend_from_slice(more);
            if self.append_whole_records(wal, &partial)?.is_empty() {
                partial.clear();
                partial.shrink_to(KEPT_BUFFER_BYTES);
            }
            (self.partial, bytes) = (partial, later);
        }
        let rest = self.append_whole_records(wal, bytes)?;
        self.partial.extend_from_slice(rest);
        Ok(())
    }

    /// How much the incomplete record lacks, or its header if that is incomplete.
    fn missing_bytes(&self, wal: &Wal) -> usize {
        let header = (self.partial.len() >= HEADER_BYTES)
            .then(|| Header::parse(wal.segments().system(), self.tip.end, &self.partial))
            .flatten();
        HEADER_BYTES + header.map_or(0, |it| it.payload_bytes as usize) - self.partial.len()
    }

    /// Appends the records at the start of `bytes`, and returns the incomplete one that follows.
    fn append_whole_records<'a>(&mut self, wal: &Wal, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let mut tip = self.tip;
        let mut rest = bytes;
        let outcome = loop {
            if rest.len() < HEADER_BYTES {
                break Ok(());
            }
            let header = Header::parse(wal.segments().system(), tip.end, rest);
            let Some(header) = header.filter(|header| header.follows(tip.checksum)) else {
                break Err(invalid(tip.end));
            };
            let length = header.payload_bytes as usize;
            let Some((payload, later)) = rest[HEADER_BYTES..].split_at_checked(length) else {
                break Ok(());
            };
            if !header.matches(payload) {
                break Err(invalid(tip.end));
            }
            tip = header.tip();
            rest = later;
        };
        let whole = bytes.len() - rest.len();
        if whole > 0 {
            wal.wait_for_room()?;
            wal.append_verified(self.tip, tip, &bytes[..whole]);
            self.tip = tip;
        }
        outcome.map(|()| rest)
    }
}

fn invalid(position: Lsn) -> Error {
    Error::corrupt(format!("the log received at {position} does not continue this node's log"))
        .detail("The upstream's log is damaged, or the two histories have parted.")
        .hint("If they have parted, make this standby again from a new base backup.")
}
