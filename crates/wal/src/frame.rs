//! The header in front of every record. `docs/formats.md` gives the layout.

use wakeline_types::checksum::crc32c;
use wakeline_types::{Lsn, SystemId};

pub const HEADER_BYTES: usize = 24;
/// The limit leaves room for a full chunk followed by an update that logs two rows of the maximum
/// size.
pub const MAX_PAYLOAD_BYTES: usize = 320 << 20;

const CHECKED_BYTES: usize = HEADER_BYTES - 4;

/// The end position of a log, and the checksum that the next record's header must refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tip {
    pub end: Lsn,
    /// The last record's header checksum; 0 in an empty log.
    pub checksum: u32,
}

/// A record's body with its checksum. A caller builds it before taking any lock, so that no lock is
/// held while the checksum is computed.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) checksum: u32,
}

impl<'a> Payload<'a> {
    pub fn new(bytes: &'a [u8]) -> Payload<'a> {
        Payload { bytes, checksum: crc32c(bytes) }
    }
}

/// A record header whose own checksum is valid. The payload may not have been verified yet.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub start: Lsn,
    pub(crate) kind: u8,
    pub(crate) payload_bytes: u32,
    /// The log was flushed at least to here when the record was appended.
    pub(crate) flushed: Lsn,
    pub(crate) payload_checksum: u32,
    pub(crate) previous_checksum: u32,
    pub(crate) checksum: u32,
}

impl Header {
    pub fn payload_start(&self) -> Lsn {
        self.start + HEADER_BYTES as u64
    }

    pub fn end(&self) -> Lsn {
        self.payload_start() + u64::from(self.payload_bytes)
    }

    /// Whether this record directly follows the record whose header checksum is `checksum`.
    pub fn follows(&self, checksum: u32) -> bool {
        self.previous_checksum == checksum
    }

    pub fn tip(&self) -> Tip {
        Tip { end: self.end(), checksum: self.checksum }
    }

    /// Fills in the checksum, and returns the header's bytes.
    pub(crate) fn seal(&mut self, system: SystemId) -> [u8; HEADER_BYTES] {
        let unflushed = u32::try_from(self.start.bytes_since(self.flushed)).unwrap_or(u32::MAX);
        let words = [
            position_tag(self.start) | u32::from(self.kind) << 24,
            self.payload_bytes,
            unflushed,
            self.payload_checksum,
            self.previous_checksum,
        ];
        let mut bytes = [0; HEADER_BYTES];
        for (slot, word) in bytes.chunks_exact_mut(4).zip(words) {
            slot.copy_from_slice(&word.to_le_bytes());
        }
        self.checksum = checksum(system, self.start, &bytes);
        bytes[CHECKED_BYTES..].copy_from_slice(&self.checksum.to_le_bytes());
        bytes
    }

    /// Parses the header at the start of `bytes`. Returns `None` unless this cluster wrote it at
    /// position `start`.
    pub(crate) fn parse(system: SystemId, start: Lsn, bytes: &[u8]) -> Option<Header> {
        let bytes: &[u8; HEADER_BYTES] = bytes.first_chunk()?;
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let header = Header {
            start,
            kind: bytes[3],
            payload_bytes: word(1),
            flushed: if word(2) == u32::MAX { Lsn::ZERO } else { start.back(word(2).into()) },
            payload_checksum: word(3),
            previous_checksum: word(4),
            checksum: word(5),
        };
        let valid = header.kind != 0
            && word(0) & 0xFF_FFFF == position_tag(start)
            && header.payload_bytes as usize <= MAX_PAYLOAD_BYTES
            && header.checksum == checksum(system, start, bytes);
        valid.then_some(header)
    }

    pub(crate) fn matches(&self, payload: &[u8]) -> bool {
        crc32c(payload) == self.payload_checksum
    }
}

/// The low 24 bits of a record's position. Every header begins with them, so recovery can search
/// for a header without computing a checksum at every byte.
fn position_tag(start: Lsn) -> u32 {
    start.0 as u32 & 0xFF_FFFF
}

/// Computes a header's checksum. It also covers the system id and the position, so the records in a
/// recycled segment, or in another cluster's segment, are never valid.
fn checksum(system: SystemId, start: Lsn, header: &[u8; HEADER_BYTES]) -> u32 {
    let mut covered = [0; 16 + CHECKED_BYTES];
    covered[..8].copy_from_slice(&system.0.to_le_bytes());
    covered[8..16].copy_from_slice(&start.0.to_le_bytes());
    covered[16..].copy_from_slice(&header[..CHECKED_BYTES]);
    crc32c(&covered)
}
