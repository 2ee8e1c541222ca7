//! Finds the end of the log after a restart, and tells a torn tail from damage.

use std::sync::Arc;

use wakeline_types::{Lsn, Result, SqlState};

use crate::reader::damaged;
use crate::{Header, Reader, Segments, Tip};

const REWRITTEN_AT_ONCE: u64 = 1 << 20;

/// Who appended the end of this log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    ThisNode,
    /// Headers then tell what the primary had flushed, which proves nothing about this disk.
    /// Whatever is cut off is fetched again.
    Upstream,
}

/// A checksum of the last bytes before `end` in its segment. A checkpoint keeps it, since replay
/// from there reads nothing earlier, and would take a lost or blanked file for an idle log.
pub fn anchor(segments: &Arc<Segments>, end: Lsn) -> Result<u32> {
    let start = end.back(64).max(segments.size().round_down(end));
    if start == end {
        return Ok(0);
    }
    Reader::new(segments.clone()).bytes(start, end).map(crc32c::crc32c)
}

/// Verifies the log from the record at `start`, syncs it, and returns its end. `known` is a point
/// at or after `start` that the log is known to have reached.
pub fn recover(segments: &Arc<Segments>, start: Lsn, known: Tip, author: Author) -> Result<Tip> {
    let mut reader = Reader::new(segments.clone());
    let mut end = start;
    let mut checksum = None;
    loop {
        if end == known.end {
            checksum = checksum.or(Some(known.checksum));
        }
        let chained = |header: &Header| checksum.is_none_or(|last| header.follows(last));
        let Some(header) = whole_record(&mut reader, end)?.filter(chained) else { break };
        (end, checksum) = (header.end(), Some(header.checksum));
    }
    if end < known.end {
        return Err(damaged(segments, end).detail(format!(
            "The log is unreadable or missing from there, but a checkpoint saw it reach {}.",
            known.end
        )));
    }
    if author == Author::ThisNode
        && let Some(witness) = find_witness(segments, &mut reader, end)?
    {
        let detail =
            format!("The record at {witness} was written after that one had been flushed.");
        return Err(damaged(segments, end).detail(detail));
    }
    segments.begin_no_later_than(end)?;
    // What was read may be in the page cache alone, and is about to be served as durable.
    let size = segments.size();
    write_again(segments, &mut reader, known.end.max(size.round_down(end.back(1))), end)?;
    let read = size.segment_of(start)..=size.segment_of(end);
    for segment in segments.present()?.into_iter().filter(|segment| read.contains(segment)) {
        segments.disk.sync(&segments.disk.open(&segments.path(segment))?)?;
    }
    segments.disk.sync_directory(segments.directory())?;
    Ok(Tip { end, checksum: checksum.unwrap_or(known.checksum) })
}

/// A sync that failed leaves its pages in the cache marked clean, and no later sync writes them. The
/// flusher stops at its first failure, so only the last segment can have any.
fn write_again(segments: &Segments, reader: &mut Reader, start: Lsn, end: Lsn) -> Result<()> {
    let size = segments.size();
    for from in (start.0..end.0).step_by(REWRITTEN_AT_ONCE as usize).map(Lsn) {
        let bytes = reader.bytes(from, end.min(from + REWRITTEN_AT_ONCE))?.to_vec();
        let file = segments.disk.open(&segments.path(size.segment_of(from)))?;
        segments.disk.write(&file, size.offset_of(from), &bytes)?;
    }
    Ok(())
}

pub(crate) fn whole_record(reader: &mut Reader, start: Lsn) -> Result<Option<Header>> {
    let Some(header) = unless_missing(reader.try_header(start))? else { return Ok(None) };
    Ok(unless_missing(reader.payload_is_whole(&header))?.then_some(header))
}

/// A segment that was never made is one more way for the log to end.
fn unless_missing<T: Default>(outcome: Result<T>) -> Result<T> {
    match outcome {
        Err(error) if error.code == SqlState::UNDEFINED_FILE => Ok(T::default()),
        outcome => outcome,
    }
}

/// Searches beyond `end` for a header that says the log was flushed past `end`.
fn find_witness(segments: &Segments, reader: &mut Reader, end: Lsn) -> Result<Option<Lsn>> {
    let size = segments.size();
    for segment in segments.present()?.into_iter().filter(|each| *each >= size.segment_of(end)) {
        let from = end.max(size.start_of(segment));
        if let Some(header) = find_header(segments, reader, from, |header| header.flushed > end)? {
            return Ok(Some(header.start));
        }
    }
    Ok(None)
}

/// The first `wanted` header from `from` to the end of its segment.
pub(crate) fn find_header(
    segments: &Segments,
    reader: &mut Reader,
    from: Lsn,
    wanted: impl Fn(&Header) -> bool,
) -> Result<Option<Header>> {
    let size = segments.size();
    let (base, map) = (size.round_down(from), segments.map(size.segment_of(from))?);
    // A header begins with the low byte of its position, so blocks of 256 share one pattern.
    let blocks = map.as_chunks::<256>().0.iter().enumerate();
    for (index, block) in blocks.skip(from.bytes_since(base) as usize / 256) {
        if *block == [0; 256] {
            continue;
        }
        let tagged = (0..256).filter(|&at| block[at] == at as u8);
        for start in tagged.map(|at| base + (index * 256 + at) as u64).filter(|at| *at >= from) {
            if let Some(header) = unless_missing(reader.try_header(start))?.filter(&wanted) {
                return Ok(Some(header));
            }
        }
    }
    Ok(None)
}
