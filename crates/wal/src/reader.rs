//! Reads bytes and records from memory-mapped segments, and from the archive where those have been
//! removed. Callers must not read past the flushed position.

use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;
use wakeline_types::codec::Decoder;
use wakeline_types::{Backend, Error, Lsn, Result};

use crate::{
    ArchiveReader, ArchivedBlock, Chunk, ChunkRef, HEADER_BYTES, Header, Record, Segments,
};

/// The buffer shrinks back to this size after a very large record.
const KEPT_BUFFER_BYTES: usize = 4 << 20;

pub struct Reader {
    segments: Arc<Segments>,
    window: Window,
    /// Holds a record that crosses from one window to the next.
    joined: Vec<u8>,
    may_use_archive: bool,
    archive: Option<Box<dyn ArchiveReader>>,
    backend: Option<Arc<Backend>>,
}

/// The stretch of the log that is at hand.
#[derive(Default)]
struct Window {
    span: Range<Lsn>,
    /// The log's generation when it was opened. After a fork or a cut, another file may hold this span.
    generation: u32,
    contents: Contents,
}

#[derive(Default)]
enum Contents {
    #[default]
    Nothing,
    Segment(Arc<Mmap>),
    Archived(Arc<Vec<u8>>),
}

impl Reader {
    pub fn new(segments: Arc<Segments>) -> Reader {
        Reader {
            segments,
            window: Window::default(),
            joined: Vec::new(),
            may_use_archive: true,
            archive: None,
            backend: None,
        }
    }

    /// Makes log that has left the disk an error, for a caller that must not wait for the archive.
    pub fn without_archive(self) -> Reader {
        Reader { may_use_archive: false, ..self }
    }

    /// Ends a wait for the archive when `backend` is cancelled or terminated.
    pub fn on_behalf_of(self, backend: &Arc<Backend>) -> Reader {
        Reader { backend: Some(backend.clone()), ..self }
    }

    /// The bytes from `start` to `end`, or fewer where a segment or an archived block ends first.
    #[inline]
    pub fn bytes(&mut self, start: Lsn, end: Lsn) -> Result<&[u8]> {
        let generation = self.segments.generation();
        if self.window.generation != generation || !self.window.span.contains(&start) {
            self.move_window(start, generation)?;
        }
        let Window { span, contents, .. } = &self.window;
        let all: &[u8] = match contents {
            Contents::Nothing => &[],
            Contents::Segment(map) => map,
            Contents::Archived(bytes) => bytes,
        };
        let length = end.min(span.end).bytes_since(start);
        Ok(&all[start.bytes_since(span.start) as usize..][..length as usize])
    }

    #[cold]
    fn move_window(&mut self, position: Lsn, generation: u32) -> Result<()> {
        let was_on_disk = matches!(std::mem::take(&mut self.window).contents, Contents::Segment(_));
        let size = self.segments.size();
        let (start, length, contents) = match self.segments.map(size.segment_of(position)) {
            Ok(map) => {
                // A reader that goes from one segment to another has left the archive behind.
                self.archive.take_if(|_| was_on_disk);
                (size.round_down(position), map.len(), Contents::Segment(map))
            }
            Err(removed) => {
                let ArchivedBlock { start, bytes } = self.fetch(position)?.ok_or(removed)?;
                (start, bytes.len(), Contents::Archived(bytes))
            }
        };
        self.window = Window { span: start..start + length as u64, generation, contents };
        Ok(())
    }

    fn fetch(&mut self, position: Lsn) -> Result<Option<ArchivedBlock>> {
        let has_left_disk = self.may_use_archive && position < self.segments.oldest();
        let Some(archive) = self.segments.archive.get().filter(|_| has_left_disk) else {
            return Ok(None);
        };
        self.archive
            .get_or_insert_with(|| archive.reader())
            .block(position, self.backend.as_deref())
    }

    fn exactly(&mut self, start: Lsn, length: usize) -> Result<&[u8]> {
        let end = start + length as u64;
        self.joined.clear();
        self.joined.shrink_to(KEPT_BUFFER_BYTES);
        if self.bytes(start, end)?.len() == length {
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

    /// The start of the first record at or after `position`, or `end` if none starts before that.
    pub fn record_from(&mut self, mut position: Lsn, end: Lsn) -> Result<Lsn> {
        while position + HEADER_BYTES as u64 <= end {
            if self.try_header(position)?.is_some() {
                return Ok(position);
            }
            position = position + 1;
        }
        Ok(end)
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
