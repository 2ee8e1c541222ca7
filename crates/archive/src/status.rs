//! Finds the finished log files, and keeps the marks in `pg_wal/archive_status/` that say which are
//! archived.

use std::path::{Path, PathBuf};

use wakeline_timeline::{History, SegmentSize, history_file_name};
use wakeline_types::disk::{self, Disk, OsDisk};
use wakeline_types::{Lsn, Result, TimelineId};
use wakeline_wal::{PARTIAL_SUFFIX, Segments};

const DIRECTORY: &str = "archive_status";
const DONE_SUFFIX: &str = ".done";
/// The content of a mark. An empty file does not count, because `pg_basebackup` leaves one for each
/// segment that it streams, archived or not.
const MARK: &[u8] = b"archived\n";

/// A file of `pg_wal/` that will not change again.
pub(crate) struct Finished {
    pub name: String,
    pub timeline: TimelineId,
    /// The position of the file's last byte. For a history or `.partial` file, the position of its
    /// fork.
    pub last: Lsn,
}

fn mark_of(log_directory: &Path, name: &str) -> PathBuf {
    log_directory.join(DIRECTORY).join(format!("{name}{DONE_SUFFIX}"))
}

pub(crate) fn mark_done(log_directory: &Path, name: &str) -> Result<()> {
    let directory = log_directory.join(DIRECTORY);
    if !directory.exists() {
        disk::create_directory(&directory)?;
        OsDisk.sync_directory(log_directory)?;
    }
    OsDisk.replace(&mark_of(log_directory, name), MARK)
}

/// The finished files that are not marked as archived, in a log that ends at `end`. Segments before
/// `from` are left out. History files come first, because they keep other nodes from choosing the
/// same timeline. The rest are in log order.
pub(crate) fn unmarked(segments: &Segments, from: Lsn, end: Lsn) -> Result<Vec<Finished>> {
    let history = segments.history();
    let size = segments.size();
    let mut files = Vec::new();
    for name in disk::list_directory(segments.directory())? {
        let partial = name.strip_suffix(PARTIAL_SUFFIX);
        let Some(file) = size.parse_file_name(partial.unwrap_or(&name)) else { continue };
        let next = size.start_of(file.segment.next());
        let last = match partial {
            Some(_) => history.end_of(file.timeline).map(|fork| fork.position),
            None => {
                (next <= end && file == history.file_of(file.segment, size)).then(|| next.back(1))
            }
        };
        let last = last.filter(|_| next > from);
        files.extend(last.map(|last| Finished { name, timeline: file.timeline, last }));
    }
    files.sort_by_key(|file| (file.last, file.timeline));
    let histories = history.forks().iter().filter_map(|fork| {
        let timeline = history.successor(fork.parent)?.timeline();
        let name = history_file_name(timeline);
        let present = segments.directory().join(&name).exists();
        present.then_some(Finished { name, timeline, last: fork.position })
    });
    let is_unmarked = |file: &Finished| {
        !std::fs::read(mark_of(segments.directory(), &file.name)).is_ok_and(|mark| mark == MARK)
    };
    Ok(histories.chain(files).filter(is_unmarked).collect())
}

/// Removes the marks of the files that are discarded when the log is cut at `end` on `timeline`.
/// New files will reuse those names, and must be archived.
pub fn unmark_from(
    log_directory: &Path,
    size: SegmentSize,
    timeline: TimelineId,
    end: Lsn,
) -> Result<()> {
    let directory = log_directory.join(DIRECTORY);
    if !directory.exists() {
        return Ok(());
    }
    for mark in disk::list_directory(&directory)? {
        let name = mark.trim_end_matches(DONE_SUFFIX).trim_end_matches(PARTIAL_SUFFIX);
        let given_up = match size.parse_file_name(name) {
            Some(file) => (file.timeline, file.segment) >= (timeline, size.segment_of(end)),
            None => History::timeline_of_file(name) > Some(timeline),
        };
        if given_up {
            OsDisk.remove(&directory.join(mark))?;
        }
    }
    OsDisk.sync_directory(&directory)
}

/// Removes the marks of segments that have been freed.
pub(crate) fn remove_stale_marks(segments: &Segments) -> Result<()> {
    let directory = segments.directory().join(DIRECTORY);
    let size = segments.size();
    if !directory.exists() {
        return Ok(());
    }
    for mark in disk::list_directory(&directory)? {
        let Some(name) = mark.strip_suffix(DONE_SUFFIX) else { continue };
        let file = size.parse_file_name(name.trim_end_matches(PARTIAL_SUFFIX));
        if file.is_some_and(|file| size.start_of(file.segment) < segments.oldest())
            && !segments.directory().join(name).exists()
        {
            OsDisk.remove(&directory.join(mark))?;
        }
    }
    Ok(())
}
