//! What all the transactions of a node share.

use std::collections::BTreeMap;
use std::sync::Arc;

use wakeline_catalog::Catalog;
use wakeline_conflict::Readers;
use wakeline_settings::Config;
use wakeline_slots::Slots;
use wakeline_store::{Space, Store, Usage};
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{Oid, Pid, Result, Xid};
use wakeline_wal::{ChunkRef, Wal};

use crate::backends::Backends;
use crate::channels::Channels;
use crate::commit::Commits;
use crate::lock::{HeldLocks, LockEntry, LockManager};
use crate::log::Log;
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::role::RoleState;
use crate::sequences::Sequences;
use crate::staged::Staged;
use crate::statistics::Statistics;

pub struct TransactionManager {
    pub(super) config: Arc<Config>,
    pub(super) role: Arc<RoleState>,
    pub(super) wal: Arc<Wal>,
    pub(super) store: Arc<Store>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) log: Arc<Log>,
    pub(super) positions: Arc<LogPositions>,
    pub(super) readers: Arc<Readers>,
    /// Only `DROP DATABASE` looks at the slots and the backends.
    pub(super) slots: Arc<Slots>,
    pub(super) backends: Arc<Backends>,
    pub(super) locks: Arc<LockManager>,
    pub(super) sequences: Arc<Sequences>,
    pub(super) commits: Arc<Commits>,
    pub(super) prepared: RankedMutex<BTreeMap<Xid, PreparedWork>>,
    pub statistics: Statistics,
    pub channels: Channels,
}

/// What a primary holds for a prepared transaction, until that is committed or rolled back.
pub(super) struct PreparedWork {
    pub staged: Staged,
    pub locks: HeldLocks,
    pub chunks: Vec<ChunkRef>,
    /// Whether its `PREPARE` has yet to return.
    pub is_busy: bool,
}

impl TransactionManager {
    pub(crate) fn new(
        parts: &Parts,
        locks: Arc<LockManager>,
        sequences: Arc<Sequences>,
        commits: Arc<Commits>,
    ) -> TransactionManager {
        TransactionManager {
            config: parts.config.clone(),
            role: parts.role.clone(),
            wal: parts.wal.clone(),
            store: parts.store.clone(),
            catalog: parts.catalog.clone(),
            log: parts.log.clone(),
            positions: parts.positions.clone(),
            readers: parts.readers.clone(),
            slots: parts.slots.clone(),
            backends: parts.backends.clone(),
            locks,
            sequences,
            commits,
            prepared: RankedMutex::new(LockRank::Prepared, BTreeMap::new()),
            statistics: Statistics::default(),
            channels: Channels::default(),
        }
    }

    /// The locks on objects and names, and the waits for rows.
    pub fn lock_entries(&self) -> Vec<LockEntry> {
        self.locks.table.entries()
    }

    /// The backends that `pid` waits for. `None` stands for a prepared transaction.
    pub fn blockers_of(&self, pid: Pid) -> Vec<Option<Pid>> {
        self.locks.table.blockers_of(pid)
    }

    /// What the committed rows of a table, or the entries of an index, take.
    pub fn usage(&self, database: Oid, space: Oid) -> Result<Usage> {
        self.store.usage(Space { database, id: space })
    }

    /// An empty grant of the node's memory, for an operator of a query.
    pub fn grant(&self) -> wakeline_store::Grant {
        self.store.grant()
    }

    pub(crate) fn locks(&self) -> &LockManager {
        &self.locks
    }
}
