//! What a record leaves to do once the WAL insert lock is released. It is the same on the primary
//! that wrote the record and on every standby.

use std::sync::Arc;

use wakeline_catalog::{Catalog, Object};
use wakeline_conflict::Readers;
use wakeline_slots::{Invalidation, SlotState, Slots};
use wakeline_types::{CommitNo, Error, Result, SqlState};

use crate::backends::Backends;
use crate::log::{Log, PostCommit};
use crate::parts::Parts;
use crate::sequences::Sequences;

pub(crate) struct PostApply {
    log: Arc<Log>,
    catalog: Arc<Catalog>,
    slots: Arc<Slots>,
    readers: Arc<Readers>,
    backends: Arc<Backends>,
    sequences: Arc<Sequences>,
}

impl PostApply {
    pub fn new(parts: &Parts, sequences: Arc<Sequences>) -> PostApply {
        PostApply {
            log: parts.log.clone(),
            catalog: parts.catalog.clone(),
            slots: parts.slots.clone(),
            readers: parts.readers.clone(),
            backends: parts.backends.clone(),
            sequences,
        }
    }

    /// Drops the counters of dropped sequences, and the sessions and slots of dropped databases.
    pub fn after_commit(&self, post_commit: PostCommit) -> Result<()> {
        self.sequences.forget(&post_commit.dropped_counters);
        for database in post_commit.dropped_databases {
            let message = "terminating connection due to conflict with recovery";
            let reason = Error::new(SqlState::DATABASE_DROPPED, message)
                .detail("User was connected to a database that must be dropped.")
                .hint("Trying again cannot help.");
            for backend in self.backends.in_database(database) {
                backend.terminate(reason.clone());
            }
            self.slots.drop_in_databases(|each| each == database)?;
        }
        Ok(())
    }

    /// A start-up record aborts the open transactions, and may lower `wal_level`.
    pub fn after_startup(&self) -> Result<()> {
        let objects = self.catalog.view(CommitNo::MAX, None).objects();
        let committed = objects.into_iter().filter_map(Object::into_sequence).map(|it| it.counter);
        let prepared = self.log.prepared_transactions().into_iter().flat_map(|it| it.counters);
        self.sequences.keep_only(committed.chain(prepared).collect());
        self.invalidate_below_logical()
    }

    /// Invalidates the logical slots that would have to decode log of a lower `wal_level`.
    pub fn invalidate_below_logical(&self) -> Result<()> {
        // Positions are compared because recovery may replay a start-up that is older than a slot.
        let lowered_at = self.log.state().last_start_below_logical;
        self.invalidate_in_conflict(Invalidation::WalLevelInsufficient, |slot| {
            slot.logical.as_ref().is_some_and(|logical| logical.confirmed_flush <= lowered_at)
        })
    }

    /// Invalidates slots, and counts those in use in `pg_stat_database_conflicts`.
    pub fn invalidate_in_conflict(
        &self,
        reason: Invalidation,
        is_victim: impl Fn(&SlotState) -> bool,
    ) -> Result<()> {
        for victim in self.slots.invalidate(reason, |slot| is_victim(&slot.state))? {
            if let (Some(database), Some(_)) = (victim.state.database(), victim.active_pid) {
                self.readers.count_slot_conflict(database);
            }
        }
        Ok(())
    }
}
