//! The engine's side of archiving: log stays until the archiver lets it go, and the log itself
//! tells standbys how far the archive has got, so that a promoted one carries on from there.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use wakeline_settings::{ArchiveMode, RESTORE_POINT_BYTES_MAX};
use wakeline_types::sync::{Mutex, MutexGuard};
use wakeline_types::{
    Backend, Error, Lsn, Notifier, Result, SqlState, Timestamp, WaitEvent, world,
};
use wakeline_wal::{Payload, Record};

use crate::Engine;
use crate::journal::Journal;

/// How often something has happened to a file since start-up, and the last file and time.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub count: u64,
    pub last: Option<(String, Timestamp)>,
}

impl Tally {
    pub fn add(&mut self, file: &str) {
        *self = Tally { count: self.count + 1, last: Some((file.to_owned(), Timestamp::now())) };
    }
}

/// The row of `pg_stat_archiver`.
#[derive(Clone, Debug)]
pub struct ArchiverStatistics {
    pub archived: Tally,
    pub failed: Tally,
    pub since: Timestamp,
}

pub(crate) struct Archiving {
    /// Zero until the archiver has looked, so nothing is freed before that.
    kept_from: AtomicU64,
    released: Notifier,
    pub files_changed: Notifier,
    statistics: Mutex<ArchiverStatistics>,
}

impl Default for Archiving {
    fn default() -> Archiving {
        let (kept_from, released, files_changed, archived, failed) = Default::default();
        let statistics = ArchiverStatistics { archived, failed, since: Timestamp::now() };
        Archiving { kept_from, released, files_changed, statistics: Mutex::new(statistics) }
    }
}

impl Engine {
    /// Where the log that is kept for the archive begins.
    pub fn kept_for_archive(&self) -> Lsn {
        match self.config.current().archive_mode {
            ArchiveMode::Off => Lsn::MAX,
            _ => Lsn(self.archiving.kept_from.load(Ordering::Acquire)),
        }
    }

    /// Lets the segments before the one that holds `position` go.
    pub fn release_archived(&self, position: Lsn) {
        let start = self.wal.segments().size().round_down(position);
        self.archiving.kept_from.fetch_max(start.0, Ordering::AcqRel);
        self.archiving.released.notify();
    }

    /// Fires after a segment is filled, and after old ones are freed.
    pub fn segments_notifier(&self) -> &Notifier {
        &self.archiving.files_changed
    }

    pub fn archiver_statistics(&self) -> MutexGuard<'_, ArchiverStatistics> {
        self.archiving.statistics.lock()
    }

    /// If the primary archives, it has archived every file that was finished before this.
    pub fn archived_by_primary(&self) -> Option<Lsn> {
        self.journal.lock().archived
    }

    /// Tells the standbys, if this is a primary.
    pub fn log_archived(&self, before: Lsn) {
        let mut journal = self.journal.lock();
        if self.term().is_primary() {
            self.append(
                &mut journal,
                &Record::Archived { before: Some(before) },
                Payload::new(&[]),
            );
        }
    }

    /// Without this, standbys would keep log for an archiver that has been switched off.
    pub(crate) fn log_end_of_archiving(&self, journal: &mut Journal) {
        if journal.archived.is_some() && self.config.current().archive_mode == ArchiveMode::Off {
            self.append(journal, &Record::Archived { before: None }, Payload::new(&[]));
        }
    }

    /// Fills the current segment if this is a primary, and a commit or a restore point is in it.
    /// Bookkeeping does not count, as archiving causes some, and would never come to rest.
    pub fn switch_segment_if_used(&self) -> Result<()> {
        let last_work = self.journal.lock().last_work;
        self.switch_segment_holding(last_work)
    }

    /// Fills the segment in which the log up to `end` ends, if this is a primary and it is not full.
    pub fn switch_segment_holding(&self, end: Lsn) -> Result<()> {
        let _no_demotion = self.changing_role.lock();
        if !self.in_recovery() && end > self.wal.segments().size().round_down(self.wal.tip().end) {
            self.wal.finish_segment()?;
        }
        Ok(())
    }

    /// Whether this node runs `archive_command` in its present role.
    pub fn archives(&self) -> bool {
        match self.config.current().archive_mode {
            ArchiveMode::Off => false,
            ArchiveMode::On => !self.in_recovery(),
            ArchiveMode::Always => true,
        }
    }

    /// Whether the log up to `end` was archived before `deadline`.
    pub fn wait_for_archive(&self, backend: &Backend, end: Lsn, deadline: Instant) -> Result<bool> {
        let _subscription = self.archiving.released.subscribe(backend.latch());
        while self.kept_for_archive() < end && world::now() < deadline {
            backend.sleep(WaitEvent::new("IPC", "BackupWaitWalArchive"), Some(deadline))?;
        }
        Ok(self.kept_for_archive() >= end)
    }

    /// `pg_create_restore_point()`. Returns the end of its record, which is flushed.
    pub fn create_restore_point(&self, name: &str) -> Result<Lsn> {
        self.require_primary()?;
        if name.len() > RESTORE_POINT_BYTES_MAX {
            let message = "the name of the restore point is too long";
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint(format!("The limit is {RESTORE_POINT_BYTES_MAX} bytes.")));
        }
        let end = self.log(self.term(), &Record::RestorePoint, name.as_bytes())?.end();
        self.wal.wait_for_flush(end).map(|()| end)
    }
}
