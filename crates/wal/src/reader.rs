//! Reads bytes and records from memory-mapped segments. Callers must not read past the flushed
//! position.

use std::sync::Arc;

use memmap2::Mmap;
use wakeline_timeline::SegmentNo;
use wakeline_types::codec::Decoder;
use wakeline_types::{Error, Lsn, Result};

use crate::{Chunk, ChunkRef, HEADER_BYTES, Header, Record, Segments};

/// The buffer shrinks back to this size after a very large record.
const KEPT_BUFFER_BYTES: usize = 4 << 20;

pub struct Reader {
    segments: Arc<Segments>,
    /// The segment that is currently mapped, and the log's generation when its file was chosen.
    /// After a fork or a cut, a different file may hold the same segment.
    mapped: Option<((SegmentNo, u32), Arc<Mmap>)>,
    /// Holds a record that crosses from one segment to the next.
    joined: Vec<u8>,
}

impl Reader {
    pub fn new(segments: Arc<Segments>) -> Reader {
        Reader { segments, mapped: None, joined: Vec::new() }
    }

    /// The bytes from `start` to `end` or to the end of `start`'s segment, whichever is first.
    pub fn bytes(&mut self, start: Lsn, end: Lsn) -> Result<&[u8]> {
        let size = self.segments.size();
        let segment = size.segment_of(start);
        let choice = (segment, self.segments.generation());
        let (_, map) = match self.mapped.take().filter(|(mapped, _)| *mapped == choice) {
            Some(mapped) => self.mapped.insert(mapped),
            None => self.mapped.insert((choice, self.segments.map(segment)?)),
        };
        let length = end.bytes_since(start).min(size.room_after(start));
        Ok(&map[size.offset_of(start) as usize..][..length as usize])
    }

    fn exactly(&mut self, start: Lsn, length: usize) -> Result<&[u8]> {
        let end = start + length as u64;
        self.joined.clear();
        self.joined.shrink_to(KEPT_BUFFER_BYTES);
        if length as u64 <= self.segments.size().room_after(start) {
            return self.bytes(start, end);
        }
        let mut joined = std::mem::take(&mut self.joined);
        joined.reserve_exact(length);
        while joined.len() < length {
            joined.extend_from_slice(self.bytes(start + joined.len() as u64, end)?);
        }
        self.joined = joined;
        Ok(&self.joined)
    }

    pub(crate) fn try_header(&mut self, start: Lsn) -> Result<Option<Header>> {
        let system = self.segments.system();
        Ok(Header::parse(system, start, self.exactly(start, HEADER_BYTES)?))
    }

    pub(crate) fn payload_is_whole(&mut self, header: &Header) -> Result<bool> {
        Ok(header.matches(self.exactly(header.payload_start(), header.payload_bytes as usize)?))
    }

    /// The header of the record that starts at `start`.
    pub fn header(&mut self, start: Lsn) -> Result<Header> {
        self.try_header(start)?.ok_or_else(|| damaged(&self.segments, start))
    }

    /// Verifies a record's payload, and returns its trailer and its body.
    pub fn record(&mut self, header: &Header) -> Result<(Record, &[u8])> {
        let segments = self.segments.clone();
        let payload = self.exactly(header.payload_start(), header.payload_bytes as usize)?;
        if !header.matches(payload) {
            return Err(damaged(&segments, header.start));
        }
        Record::decode(header, payload)
    }

    /// Returns a chunk's trailer and the length of its body. The body is not read if the trailer
    /// has a valid checksum of its own.
    pub fn chunk(&mut self, header: &Header) -> Result<(Chunk, u32)> {
        if let Some(trailer) = self.unverified_trailer(header)?
            && let Some(chunk) = Chunk::decode_unverified(trailer)
        {
            return Ok((chunk, header.payload_bytes - 4 - trailer.len() as u32));
        }
        match self.record(header)? {
            (Record::Chunk(chunk), body) => Ok((chunk, body.len() as u32)),
            _ => Err(Error::corrupt(format!("the record at {} is not a chunk", header.start))),
        }
    }

    fn unverified_trailer(&mut self, header: &Header) -> Result<Option<&[u8]>> {
        let Some(room) = header.payload_bytes.checked_sub(4) else { return Ok(None) };
        let end = header.end().back(4);
        let length = u32::from_le_bytes(Decoder(self.exactly(end, 4)?).array()?);
        if length > room {
            return Ok(None);
        }
        self.exactly(end.back(length.into()), length as usize).map(Some)
    }

    /// Verifies a chunk, and returns the position and the bytes of the changes that no savepoint
    /// rollback undid.
    pub fn live_changes(&mut self, chunk: ChunkRef) -> Result<(Lsn, &[u8])> {
        let header = self.header(chunk.start)?;
        let live = self.record(&header)?.1.get(..chunk.live_bytes as usize).ok_or_else(|| {
            Error::corrupt(format!("the chunk at {} is shorter than its commit says", chunk.start))
        })?;
        Ok((header.payload_start(), live))
    }
}

pub(crate) fn damaged(segments: &Segments, position: Lsn) -> Error {
    let file = segments.file_name(position);
    Error::corrupt(format!("the log is damaged in the record at {position}, in file \"{file}\""))
        .hint("Copy the file from a standby or a backup. Nothing has been cut off.")
}
