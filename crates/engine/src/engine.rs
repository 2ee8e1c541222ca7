//! The engine's parts, and the positions that others read.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use wakeline_catalog::{Catalog, View};
use wakeline_conflict::Readers;
use wakeline_feedback::{Reservations, Senders};
use wakeline_settings::Config;
use wakeline_slots::Slots;
use wakeline_store::Store;
use wakeline_types::sync::Mutex;
use wakeline_types::{
    CommitNo, Error, Lsn, Notifier, Oid, Result, SqlState, Timestamp, Xid, world,
};
use wakeline_wal::Wal;

use crate::archiving::Archiving;
use crate::checkpoint::Checkpoints;
use crate::journal::Journal;
use crate::lifecycle::Threads;
use crate::locks::Locks;
use crate::prepared::Parking;
use crate::release::Release;
use crate::replay::ReplayControl;
use crate::retention::Siblings;
use crate::roster::RosterKeeping;
use crate::row_locks::RowLocks;
use crate::sequences::Sequences;
use crate::target::Goal;
use crate::waiting::WaitingCommits;
use crate::{Backends, Upstream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Primary,
    Standby,
}

pub struct Engine {
    pub(crate) directory: PathBuf,
    pub(crate) config: Arc<Config>,
    pub(crate) wal: Wal,
    pub(crate) store: Store,
    pub(crate) catalog: Catalog,
    pub(crate) slots: Arc<Slots>,
    pub(crate) readers: Arc<Readers>,
    pub(crate) senders: Arc<Senders>,
    pub(crate) backends: Arc<Backends>,
    pub(crate) locks: Locks,
    pub(crate) row_locks: RowLocks,
    pub(crate) sequences: Sequences,

    /// The commit lock: records are appended and applied under it.
    pub(crate) journal: Mutex<Journal>,
    pub(crate) waiting: WaitingCommits,
    pub(crate) parked: Mutex<Parking>,
    /// The next transaction id or commit number.
    pub(crate) next_number: AtomicU64,
    pub(crate) next_id: AtomicU32,
    /// See [`copies_begun`](Self::copies_begun).
    pub(crate) copies_begun: AtomicU64,
    pub(crate) visible: AtomicU64,
    /// True on a standby, and on a primary until it has recovered.
    pub(crate) in_recovery: AtomicBool,
    pub(crate) replay: ReplayControl,
    /// Changed under the journal's lock. See [`Term`](crate::role_change::Term).
    pub(crate) term: AtomicU64,
    pub(crate) changing_role: Mutex<()>,
    pub(crate) release: Release,
    pub(crate) roster_keeping: RosterKeeping,
    pub(crate) upstream: OnceLock<Box<dyn Upstream>>,
    pub(crate) siblings: Siblings,
    pub(crate) archiving: Archiving,
    pub(crate) goal: Goal,

    /// Held from reading the holds to appending the horizon, so that a grant can come after both.
    pub(crate) proposing: Mutex<()>,
    pub(crate) horizon_moved: Notifier,
    pub(crate) reservations: Mutex<Reservations>,
    pub(crate) reservations_changed: Notifier,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) threads: Threads,
}

impl Engine {
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    pub fn wal(&self) -> &Wal {
        &self.wal
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The catalog as a statement that began now would see it.
    pub fn current_catalog(&self) -> View<'_> {
        self.catalog.view(self.visible(), None)
    }

    pub fn slots(&self) -> &Arc<Slots> {
        &self.slots
    }

    pub fn readers(&self) -> &Arc<Readers> {
        &self.readers
    }

    pub fn senders(&self) -> &Arc<Senders> {
        &self.senders
    }

    pub fn backends(&self) -> &Arc<Backends> {
        &self.backends
    }

    pub fn in_recovery(&self) -> bool {
        self.in_recovery.load(Ordering::Acquire)
    }

    /// The last commit that a new snapshot sees.
    pub fn visible(&self) -> CommitNo {
        CommitNo(self.visible.load(Ordering::Acquire))
    }

    /// What `age()` measures from.
    pub fn next_xid(&self) -> Xid {
        Xid(self.next_number.load(Ordering::Acquire))
    }

    /// When the primary made the last commit that this node has.
    pub fn last_commit_time(&self) -> Option<Timestamp> {
        self.journal.lock().last_commit_time
    }

    /// How far the log can be decoded: what is flushed, and on a standby also replayed, since
    /// decoding needs the catalog that replay builds.
    pub fn applied(&self) -> Lsn {
        if self.in_recovery() { self.replayed() } else { self.wal.flushed() }
    }

    /// Refuses what only a primary can do with its log.
    pub fn require_primary(&self) -> Result<()> {
        if self.in_recovery() {
            return Err(Error::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                "recovery is in progress",
            )
            .hint("WAL control functions cannot be executed during recovery."));
        }
        Ok(())
    }

    /// `pg_switch_wal()`: fills the current segment, and returns where its records end.
    pub fn switch_segment(&self) -> Result<Lsn> {
        let _no_demotion = self.changing_role.lock();
        self.require_primary()?;
        self.wal.finish_segment()
    }

    /// For each table of `database` that has any, its superseded versions that are not yet removed.
    pub fn dead_versions(&self, database: Oid) -> Result<std::collections::HashMap<Oid, u64>> {
        let catalog = self.current_catalog();
        let counts = self.store.dead_versions(database)?.into_iter();
        Ok(counts
            .filter_map(|(space, count)| Some((catalog.table_in_space(space.id)?.id, count)))
            .collect())
    }
}

/// Stops the process: memory and disk may no longer agree, and only recovery can tell.
pub(crate) fn halt(cause: &Error) -> ! {
    tracing::error!("stopping at once: {cause}");
    world::halt(cause)
}

/// Turns a panic into a halt, where it would leave shared state half changed.
pub(crate) struct HaltOnPanic;

impl Drop for HaltOnPanic {
    fn drop(&mut self) {
        // The simulator ends a process by unwinding its threads, and hears of any panic itself.
        if std::thread::panicking() && world::simulated().is_none() {
            halt(&Error::new(
                SqlState::INTERNAL_ERROR,
                "a thread panicked while changing shared state",
            ));
        }
    }
}
