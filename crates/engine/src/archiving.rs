//! The engine's side of archiving. Log is kept until the archiver lets it go. The log itself tells
//! the standbys how far the archive has got, so that a promoted standby carries on from there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use wakeline_settings::{ArchiveMode, Config};
use wakeline_types::sync::{Mutex, MutexGuard};
use wakeline_types::{Backend, Lsn, Notifier, Result, Timestamp, WaitEvent, world};
use wakeline_wal::{Record, Wal};

use crate::log::{Appender, Log};
use crate::parts::Parts;
use crate::role::RoleState;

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

pub struct Archiving {
    config: Arc<Config>,
    role: Arc<RoleState>,
    wal: Arc<Wal>,
    log: Arc<Log>,
    /// This is zero until the archiver has first looked, so that no log is freed before then.
    kept_from: AtomicU64,
    kept_from_moved: Notifier,
    statistics: Mutex<ArchiverStatistics>,
}

impl Archiving {
    pub(crate) fn new(parts: &Parts) -> Archiving {
        Archiving {
            config: parts.config.clone(),
            role: parts.role.clone(),
            wal: parts.wal.clone(),
            log: parts.log.clone(),
            kept_from: 0.into(),
            kept_from_moved: Notifier::default(),
            statistics: Mutex::new(ArchiverStatistics {
                archived: Tally::default(),
                failed: Tally::default(),
                since: Timestamp::now(),
            }),
        }
    }

    /// Whether this node runs `archive_command` in its present role.
    pub fn is_active(&self) -> bool {
        match self.config.current().archive_mode {
            ArchiveMode::Off => false,
            ArchiveMode::On => !self.role.in_recovery(),
            ArchiveMode::Always => true,
        }
    }

    /// Where the log that is kept for the archive begins.
    pub fn kept_from(&self) -> Lsn {
        match self.config.current().archive_mode {
            ArchiveMode::Off => Lsn::MAX,
            _ => Lsn(self.kept_from.load(Ordering::Acquire)),
        }
    }

    /// Lets go of the segments before the one that holds `position`.
    pub fn release_before(&self, position: Lsn) {
        let start = self.wal.segments().size().round_down(position);
        self.kept_from.fetch_max(start.0, Ordering::AcqRel);
        self.kept_from_moved.notify();
    }

    /// Returns whether the log up to `end` was archived before `deadline`.
    pub fn wait_for(&self, backend: &Backend, end: Lsn, deadline: Instant) -> Result<bool> {
        let _subscription = self.kept_from_moved.subscribe(backend.latch());
        while self.kept_from() < end && world::now() < deadline {
            backend.sleep(WaitEvent::new("IPC", "BackupWaitWalArchive"), Some(deadline))?;
        }
        Ok(self.kept_from() >= end)
    }

    pub fn statistics(&self) -> MutexGuard<'_, ArchiverStatistics> {
        self.statistics.lock()
    }

    /// If the primary archives, it has archived every file that was finished before this position.
    pub fn archived_by_primary(&self) -> Option<Lsn> {
        self.log.state().archived
    }

    /// On a primary, tells the standbys how far the archive has got.
    pub fn log_progress(&self, before: Lsn) {
        if let Some(mut appender) = self.log.appender_if_primary() {
            appender.append(&Record::Archived { before: Some(before) });
        }
    }

    /// Tells the standbys if archiving has been switched off. They would otherwise keep log for it.
    pub(crate) fn log_if_switched_off(&self, appender: &mut Appender<'_>) {
        if appender.archived.is_some() && self.config.current().archive_mode == ArchiveMode::Off {
            appender.append(&Record::Archived { before: None });
        }
    }
}
