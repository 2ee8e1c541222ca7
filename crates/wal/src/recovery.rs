//! Finds the end of the log after a restart, and distinguishes a torn tail from damage.

use std::sync::Arc;

use wakeline_types::checksum::crc32c;
use wakeline_types::{Lsn, Result, SqlState};

use crate::reader::damaged;
use crate::{Header, Reader, Segments, Tip};

const REWRITTEN_AT_ONCE: u64 = 1 << 20;

/// Who appended the end of this log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    ThisNode,
    /// The log was received from an upstream. Its headers record what the primary had flushed,
    /// which proves nothing about this node's disk. Any log that recovery cuts off is fetched
    /// again.
    Upstream,
}

/// Computes a checksum of up to 64 bytes before `end`, within the same segment.
///
/// A checkpoint stores this value to detect a lost or zeroed file. Replay reads nothing before the
/// checkpoint, so it would otherwise mistake such a file for a log with no newer records.
pub fn anchor(segments: &Arc<Segments>, end: Lsn) -> Result<u32> {
    let start = end.back(64).max(segments.size().round_down(end));
    if start == end {
        return Ok(0);
    }
    Reader::new(segments.clone()).bytes(start, end).map(crc32c)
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
        end = header.end();
        checksum = Some(header.checksum);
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
    // The log just read may exist only in the page cache. Sync it now, because the node is about to
    // treat it as durable.
    let size = segments.size();
    let last_segment_start = size.round_down(end.back(1));
    write_again(segments, &mut reader, known.end.max(last_segment_start), end)?;
    let read = size.segment_of(start)..=size.segment_of(end);
    for segment in segments.present()?.into_iter().filter(|segment| read.contains(segment)) {
        segments.disk.sync(&segments.disk.open(&segments.path(segment))?)?;
    }
    segments.disk.sync_directory(segments.directory())?;
    Ok(Tip { end, checksum: checksum.unwrap_or(known.checksum) })
}

/// Rewrites the log from `start` to `end`, so that the next sync writes it to disk.
///
/// A failed sync leaves its pages in the page cache marked clean, and no later sync writes them.
/// The flusher stops at its first failure, so only the last segment can have such pages.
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

/// Turns a missing file into the default value, because a log can also end at a segment that was
/// never created.
fn unless_missing<T: Default>(outcome: Result<T>) -> Result<T> {
    match outcome {
        Err(error) if error.code == SqlState::UNDEFINED_FILE => Ok(T::default()),
        outcome => outcome,
    }
}

/// Searches beyond `end` for a header that says the log was flushed past `end`. Such a header
/// proves that the invalid record at `end` is damage and not a torn write.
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

/// Finds the first header that `wanted` accepts, between `from` and the end of its segment.
pub(crate) fn find_header(
    segments: &Segments,
    reader: &mut Reader,
    from: Lsn,
    wanted: impl Fn(&Header) -> bool,
) -> Result<Option<Header>> {
    let size = segments.size();
    let base = size.round_down(from);
    let map = segments.map(size.segment_of(from))?;
    // A header begins with the low byte of its position. Within an aligned block of 256 bytes, a
    // header can therefore start only at a byte that equals its own offset.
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
