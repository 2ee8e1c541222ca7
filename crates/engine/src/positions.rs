//! The positions that threads publish to each other, and the notifiers that announce them.
//!
//! Always `redo <= checkpoint_end <= applied <= flushed`, and `released <= applied`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use wakeline_feedback::{Confirmed, Release, SyncConfig, SyncWait};
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::world::Safeguard;
use wakeline_types::{CommitNo, Lsn, Notifier};
use wakeline_wal::Wal;

use crate::role::RoleState;

pub struct LogPositions {
    role: Arc<RoleState>,
    wal: Arc<Wal>,
    replayed: AtomicU64,
    visible: AtomicU64,
    redo: AtomicU64,
    checkpoint_end: AtomicU64,
    release: RankedMutex<Release>,
    notifiers: Notifiers,
}

/// A waiter subscribes to a notifier before it reads the position, so that it misses no change.
#[derive(Default)]
pub struct Notifiers {
    /// The applied or the released position may have moved.
    pub release: Notifier,
    /// The replayed position has moved, or the timeline or the role has changed.
    pub replay: Notifier,
    /// A checkpoint has finished.
    pub checkpoint: Notifier,
    /// A segment has been filled, or old segments have been freed.
    pub segments: Notifier,
    /// A primary has made commits visible.
    pub(crate) visible: Notifier,
    /// A standby has replayed a horizon.
    pub(crate) horizon: Notifier,
    /// About another megabyte of log has been flushed.
    pub(crate) growth: Notifier,
}

impl LogPositions {
    /// The positions begin at zero, until the last checkpoint has been noted.
    pub(crate) fn new(role: Arc<RoleState>, wal: Arc<Wal>, release: Release) -> LogPositions {
        LogPositions {
            role,
            wal,
            replayed: 0.into(),
            visible: 0.into(),
            redo: 0.into(),
            checkpoint_end: 0.into(),
            release: RankedMutex::new(LockRank::Release, release),
            notifiers: Notifiers::default(),
        }
    }

    pub fn notifiers(&self) -> &Notifiers {
        &self.notifiers
    }

    /// The end of the last record that replay has applied.
    pub fn replayed(&self) -> Lsn {
        Lsn(self.replayed.load(Ordering::Acquire))
    }

    pub(crate) fn set_replayed(&self, position: Lsn) {
        self.replayed.store(position.0, Ordering::Release);
    }

    /// How far the log can be decoded. On a standby the log must be replayed as well as flushed,
    /// because decoding needs the catalog that replay builds.
    pub fn applied(&self) -> Lsn {
        if self.role.in_recovery() { self.replayed() } else { self.wal.flushed() }
    }

    /// The last commit that a new snapshot sees.
    pub fn visible(&self) -> CommitNo {
        CommitNo(self.visible.load(Ordering::Acquire))
    }

    /// Lets new snapshots see `commit` and all before it.
    pub(crate) fn make_visible(&self, commit: CommitNo) {
        self.visible.fetch_max(commit.0, Ordering::AcqRel);
    }

    /// Where recovery would begin to read the log.
    pub fn redo(&self) -> Lsn {
        Lsn(self.redo.load(Ordering::Acquire))
    }

    /// The end of the log that the last checkpoint covers.
    pub(crate) fn checkpoint_end(&self) -> Lsn {
        Lsn(self.checkpoint_end.load(Ordering::Acquire))
    }

    pub(crate) fn note_checkpoint(&self, redo: Lsn, end: Lsn) {
        assert!(self.redo() <= redo && redo <= end, "the redo position never moves back");
        self.redo.store(redo.0, Ordering::Release);
        self.checkpoint_end.store(end.0, Ordering::Release);
    }

    /// How far a consumer may read, if it waits for the standbys that `wait` names.
    pub fn released(&self, wait: SyncWait) -> Lsn {
        // The applied position is read first. A new wait is in force before any log after its
        // record counts as applied, so this order cannot release that log too early.
        let applied = self.applied();
        if !Safeguard::ReleaseCheck.stands() {
            return applied;
        }
        self.release.lock().released(applied, wait)
    }

    /// Which standbys the primary waits for, according to the log that is applied here.
    pub fn sync_waits(&self) -> SyncWait {
        self.release.lock().config().in_force()
    }

    pub(crate) fn set_sync_config(&self, config: SyncConfig) {
        self.release.lock().set_config(config);
    }

    pub fn confirmed(&self) -> Confirmed {
        self.release.lock().confirmed()
    }

    /// Notes how far the awaited standbys have flushed. The positions must be in this node's log.
    pub fn confirm(&self, confirmed: Confirmed) {
        let has_moved = self.release.lock().confirm(confirmed);
        if has_moved {
            self.notifiers.release.notify();
        }
    }

    pub(crate) fn fork_at(&self, fork: Lsn) {
        self.release.lock().fork_at(fork);
    }
}
