//! Truncates a closed log at the position where it diverged from another node's log.

use std::fs;
use std::path::Path;

use wakeline_timeline::{History, SegmentName, SegmentSize, history_file_name};
use wakeline_types::disk::{self, Disk};
use wakeline_types::{IoContext, Lsn, Result, TimelineId};

use crate::{DIRECTORY, PARTIAL_SUFFIX, Reader};

const BLANKED_AT_ONCE: usize = 1 << 20;

/// Truncates the log at `position` and puts it on the timeline of `kept`, which must be the log's
/// current timeline or an ancestor of it.
///
/// If a crash interrupts this function, call it again before opening the log. The files do not form
/// a valid log until it has finished.
pub fn cut(
    disk: &dyn Disk,
    data_directory: &Path,
    size: SegmentSize,
    kept: &History,
    position: Lsn,
) -> Result<()> {
    let directory = data_directory.join(DIRECTORY);
    let path_of = |name: SegmentName| directory.join(size.file_name(name));
    let last = kept.file_of(size.segment_of(position), size);
    let abandoned: Vec<TimelineId> = disk::list_directory(&directory)?
        .iter()
        .filter_map(|name| History::timeline_of_file(name))
        .filter(|timeline| *timeline > kept.timeline())
        .collect();

    // If the log forked within the last segment that is kept, restore that segment from the copy
    // that the fork made. The `.partial` file has the same bytes, but a node made from a backup
    // taken after the fork does not have that file.
    if let Some(&newest) = abandoned.last() {
        let path = directory.join(history_file_name(newest));
        let history = History::parse(newest, &fs::read_to_string(&path).on("read file", &path)?)?;
        let copy = history.file_of(last.segment, size);
        if copy != last && path_of(copy).exists() {
            disk.rename(&path_of(copy), &path_of(last))?;
            disk.sync_directory(&directory)?;
        }
    }
    for file in disk::list_directory(&directory)? {
        let partial = file.strip_suffix(PARTIAL_SUFFIX);
        let Some(name) = size.parse_file_name(partial.unwrap_or(&file)) else { continue };
        let reopened = partial.is_some() && name.timeline == kept.timeline();
        if reopened || name.timeline > kept.timeline() || name.segment > last.segment {
            disk.remove(&directory.join(file))?;
        }
    }
    if path_of(last).exists() {
        let file = disk.open(&path_of(last))?;
        let zeros = vec![0; BLANKED_AT_ONCE];
        for offset in (size.offset_of(position)..size.bytes()).step_by(zeros.len()) {
            let length = zeros.len().min((size.bytes() - offset) as usize);
            disk.write(&file, offset, &zeros[..length])?;
        }
        disk.sync(&file)?;
    }
    disk.sync_directory(&directory)?;

    // The history files change last, because a retry after a crash needs them to find the fork's
    // copy of the last segment.
    if kept.timeline() != TimelineId::FIRST {
        let path = directory.join(history_file_name(kept.timeline()));
        disk.replace(&path, kept.to_string().as_bytes())?;
    }
    for timeline in abandoned {
        disk.remove(&directory.join(history_file_name(timeline)))?;
    }
    disk.sync_directory(&directory)
}

impl Reader {
    /// Finds the first record that starts at or after `from`, which may be inside a record. `known`
    /// must be a record boundary, and is returned if no record starts earlier.
    pub fn first_record(&mut self, from: Lsn, known: Lsn) -> Lsn {
        let mut headers = (from.0..known.0).filter_map(|at| self.try_header(Lsn(at)).ok()?);
        headers.find(|header| header.end() <= known).map_or(known, |header| header.start)
    }
}
