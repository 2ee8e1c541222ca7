//! Fills a directory with a backup and the log after it, so that it starts as a primary of that moment.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use wakeline_settings::ArchiveUrl;
use wakeline_slots::SlotChange;
use wakeline_timeline::{History, SegmentNo, SegmentSize, history_file_name};
use wakeline_types::disk::{self, Disk, OpenFile, OsDisk};
use wakeline_types::{Error, IoContext, Lsn, Result, SqlState, Timestamp};
use wakeline_value::{Style, Value};
use wakeline_wal::{Record, STAGING_PREFIX, Scanner};

use crate::job::Job;
use crate::layout::BackupDescription;
use crate::log_stream::{LogStream, open_existing};
use crate::repository::{Repository, wrong_archive};

/// Hears which part is being fetched, and its bytes: done, and in all.
type Progress<'a> = &'a mut dyn FnMut(&'static str, u64, u64);

#[derive(Debug)]
pub struct Restored {
    /// The end of the log that was restored.
    pub end: Lsn,
    pub last_commit_time: Timestamp,
    /// What the operator should know.
    pub warnings: Vec<Error>,
}

pub(crate) fn show(time: Timestamp) -> String {
    Value::from(time).to_text(&Style::default()).to_string()
}

/// Restores every commit up to the first that is later than `target`, or else all of them. The directory
/// becomes a data directory only with [`wakeline_backup::finish`].
pub fn restore(
    url: &ArchiveUrl,
    directory: &Path,
    target: Option<Timestamp>,
    progress: Progress<'_>,
) -> Result<Restored> {
    let repository = open_existing(url)?;
    let mut warnings = Vec::new();
    let mut backups = repository.backups(|damage| warnings.push(damage))?;
    let mut log = LogStream::open(repository.clone())?;
    backups.retain(|backup| backup.lies_on(&log.history));
    let own_files = disk::list_directory(directory)?;
    let backup = loop {
        let backup = choose(&backups, target, url)?;
        let mut reader = BackupReader::new(&repository, backup, progress);
        let Err(failure) = wakeline_backup::unpack(&mut reader, directory) else { break backup };
        backups.retain(|other| other.id != backup.id);
        if !reader.is_damaged || choose(&backups, target, url).is_err() {
            return Err(failure);
        }
        warnings.push(failure.hint("An older backup was used instead."));
        remove_all_but(&own_files, directory)?;
    };

    let mut files = SegmentFiles::new(directory, log.segment_size);
    let ending = fetch_log(&mut log, &mut files, backup, target, progress)?;
    let first = log.segment_size.round_down(backup.start);
    if !fetch_older_log(&mut log, &mut files, ending.slots_from..first, progress)? {
        let message = "the archive no longer has all the log that the slots needed at that time, so the \
                       first start will invalidate some, and name them";
        warnings.push(Error::new(SqlState::WARNING, message));
    }
    let timeline = log.history.timeline_at(ending.end.back(1));
    files.finish(log.history.ancestor(timeline).as_ref().unwrap_or(&log.history), ending.end)?;
    Ok(Restored { end: ending.end, last_commit_time: ending.last_commit_time, warnings })
}

fn remove_all_but(kept: &[String], directory: &Path) -> Result<()> {
    for name in disk::list_directory(directory)?.iter().filter(|name| !kept.contains(name)) {
        let path = directory.join(name);
        let removed =
            if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
        removed.on("remove", &path)?;
    }
    Ok(())
}

fn choose(
    backups: &[BackupDescription],
    target: Option<Timestamp>,
    url: &ArchiveUrl,
) -> Result<BackupDescription> {
    let Some(oldest) = backups.first() else {
        return Err(wrong_archive(format!("the archive at {url} has no finished backup")).hint(
            "The primary takes one when archive_url is set. Its status says what is wrong.",
        ));
    };
    let Some(target) = target else { return Ok(backups[backups.len() - 1]) };
    backups.iter().rfind(|backup| backup.latest_commit <= target).copied().ok_or_else(|| {
        let (target, oldest) = (show(target), show(oldest.latest_commit));
        wrong_archive(format!("{target} is before the oldest time that can be restored, {oldest}"))
            .hint("Choose a later time. archive_retention says how far back the archive reaches.")
    })
}

/// A backup's tar archive. It fetches the next part while one is being read.
pub(crate) struct BackupReader<'a> {
    repository: &'a Repository,
    backup: BackupDescription,
    progress: Progress<'a>,
    part: io::Cursor<Vec<u8>>,
    next_number: u32,
    next: Option<Job<Vec<u8>>>,
    done_bytes: u64,
    /// Whether a part has turned out to be missing or damaged.
    is_damaged: bool,
}

impl<'a> BackupReader<'a> {
    pub fn new(
        repository: &'a Repository,
        backup: BackupDescription,
        progress: Progress<'a>,
    ) -> BackupReader<'a> {
        let part = io::Cursor::default();
        BackupReader {
            repository,
            backup,
            progress,
            part,
            next_number: 0,
            next: None,
            done_bytes: 0,
            is_damaged: false,
        }
    }

    fn start_fetch(&mut self) -> Result<Option<Job<Vec<u8>>>> {
        let (repository, id, number) = (self.repository.clone(), self.backup.id, self.next_number);
        if number == self.backup.parts {
            return Ok(None);
        }
        self.next_number += 1;
        Job::start(move || repository.read_part(id, number)).map(Some)
    }

    /// Returns `None` after the last part.
    pub fn next_part(&mut self) -> Result<Option<Vec<u8>>> {
        if self.next_number == 0 {
            self.next = self.start_fetch()?;
        }
        let following = self.start_fetch()?;
        let Some(fetch) = std::mem::replace(&mut self.next, following) else { return Ok(None) };
        let part = fetch.wait(None).inspect_err(|cause| {
            self.is_damaged =
                [SqlState::UNDEFINED_FILE, SqlState::DATA_CORRUPTED].contains(&cause.code);
        })?;
        self.done_bytes += part.len() as u64;
        (self.progress)("base backup", self.done_bytes, self.backup.bytes);
        Ok(Some(part))
    }
}

impl Read for BackupReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.part.position() == self.part.get_ref().len() as u64 {
            self.part =
                io::Cursor::new(self.next_part().map_err(io::Error::other)?.unwrap_or_default());
        }
        self.part.read(buffer)
    }
}

struct Ending {
    end: Lsn,
    last_commit_time: Timestamp,
    /// No failover slot needs log from before this.
    slots_from: Lsn,
}

/// Fetches the log from the backup's first segment on, until the target or the end.
fn fetch_log(
    log: &mut LogStream,
    files: &mut SegmentFiles,
    backup: BackupDescription,
    target: Option<Timestamp>,
    progress: Progress<'_>,
) -> Result<Ending> {
    let first = log.segment_size.round_down(backup.start);
    let mut ending = Ending {
        end: backup.start,
        last_commit_time: backup.latest_commit,
        slots_from: backup.slots_from,
    };
    let mut scanner = Scanner::new(log.system, backup.start);
    let mut position = first;
    let mut last_commit_end = backup.end;
    while let Some(bytes) = log.read(position)? {
        files.write(position, &bytes)?;
        let before_start = backup.start.bytes_since(position) as usize;
        scanner.push(bytes.get(before_start..).unwrap_or_default());
        position = position + bytes.len() as u64;
        progress("log", position.bytes_since(first), log.listed_end().bytes_since(first));
        while let Some((header, record, body)) = scanner.next_record()? {
            match record {
                Record::Commit(commit) if target.is_some_and(|target| commit.time > target) => {
                    // Only commits have a time, so whatever follows the last may be later than the target.
                    return Ok(Ending { end: last_commit_end, ..ending });
                }
                Record::Commit(commit) => {
                    ending.last_commit_time = commit.time;
                    last_commit_end = last_commit_end.max(header.end());
                }
                Record::Slots => ending.slots_from = ending.slots_from.min(oldest_restart(body)?),
                _ => {}
            }
            ending.end = header.end();
        }
    }
    let url = &log.repository.url;
    if ending.end < backup.end {
        let message =
            format!("the archive at {url} lacks the log from {position}, which its backup needs");
        return Err(Error::new(SqlState::UNDEFINED_FILE, message)
            .hint("Check that nothing else removes objects from the archive."));
    }
    match target {
        Some(target) => {
            let (target, last) = (show(target), show(ending.last_commit_time));
            let message =
                format!("the archive has no commit after {target}: its last is of {last}");
            Err(wrong_archive(message)
                .detail("Commits between those times may not have been archived.")
                .hint("Leave the time out, to restore all that the archive has."))
        }
        None => Ok(ending),
    }
}

/// The oldest log that a record of changes to failover slots asks for. A rewind can ask for any.
fn oldest_restart(body: &[u8]) -> Result<Lsn> {
    let restarts =
        wakeline_engine::decode_slot_changes(body)?.into_iter().filter_map(|it| match it {
            SlotChange::Put(slot) => slot.restart_lsn,
            SlotChange::Drop(_) => None,
        });
    Ok(restarts.min().unwrap_or(Lsn::MAX))
}

/// Fetches the `wanted` log, or as much of its end as the archive has. Returns whether that is all of it.
fn fetch_older_log(
    log: &mut LogStream,
    files: &mut SegmentFiles,
    wanted: std::ops::Range<Lsn>,
    progress: Progress<'_>,
) -> Result<bool> {
    let size = log.segment_size;
    let mut first = wanted.end;
    while first > wanted.start && log.has_all(first.back(size.bytes())..first) {
        first = first.back(size.bytes());
    }
    let mut position = first;
    while position < wanted.end
        && let Some(bytes) = log.read(position)?
    {
        files.write(position, &bytes)?;
        position = position + bytes.len() as u64;
        progress("slots' log", position.bytes_since(first), wanted.end.bytes_since(first));
    }
    Ok(first <= wanted.start)
}

/// The restored segments. They get their names last, when it is known on which timeline the log ends.
struct SegmentFiles {
    directory: PathBuf,
    size: SegmentSize,
    written: Vec<SegmentNo>,
    open: Option<OpenFile>,
}

impl SegmentFiles {
    fn new(data_directory: &Path, size: SegmentSize) -> SegmentFiles {
        let directory = data_directory.join(wakeline_wal::DIRECTORY);
        SegmentFiles { directory, size, written: Vec::new(), open: None }
    }

    fn staged(&self, segment: SegmentNo) -> PathBuf {
        self.directory.join(format!("{STAGING_PREFIX}{}", segment.0))
    }

    /// The writes to a segment must follow each other.
    fn write(&mut self, position: Lsn, bytes: &[u8]) -> Result<()> {
        let segment = self.size.segment_of(position);
        let file = match self.open.take().filter(|_| self.written.last() == Some(&segment)) {
            Some(file) => file,
            None => {
                self.written.push(segment);
                OsDisk.create(&self.staged(segment))?
            }
        };
        OsDisk.write(self.open.insert(file), self.size.offset_of(position), bytes)
    }

    /// Ends the log at `end`, and makes it durable as the log of `history`.
    fn finish(mut self, history: &History, end: Lsn) -> Result<()> {
        if !self.written.contains(&self.size.segment_of(end)) {
            self.write(end, &[])?;
        }
        for &segment in &self.written {
            let (path, start) = (self.staged(segment), self.size.start_of(segment));
            if start > end {
                OsDisk.remove(&path)?;
                continue;
            }
            let file = OsDisk.open(&path)?;
            for length in [end.bytes_since(start).min(self.size.bytes()), self.size.bytes()] {
                file.file.set_len(length).on("resize file", &path)?;
            }
            OsDisk.sync(&file)?;
            let name = self.size.file_name(history.file_of(segment, self.size));
            OsDisk.rename(&path, &self.directory.join(name))?;
        }
        for later in history.forks().iter().filter_map(|fork| history.successor(fork.parent)) {
            let path = self.directory.join(history_file_name(later.timeline()));
            OsDisk.replace(&path, later.to_string().as_bytes())?;
        }
        OsDisk.sync_directory(&self.directory)
    }
}
