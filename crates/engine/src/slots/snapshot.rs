//! The snapshot that a change stream begins with: a commit and the position that matches it.
//!
//! Commit numbers and storage keys are the same on every node, so the snapshot can be taken again
//! anywhere, at any later time, unless a logged horizon has passed it. That test alone makes a
//! resumed copy exact. The slot's hold on the rows only makes it likely to pass.

use std::sync::Arc;

use wakeline_catalog::{Sequence, Table, View};
use wakeline_conflict::{Exporter, Snapshot};
use wakeline_feedback::{Holds, SyncWait};
use wakeline_slots::SlotState;
use wakeline_store::{Class, Direction, KeyRange, Scan, Scope};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState, WaitEvent};

use super::usage::SlotUse;
use crate::connection::Connection;
use crate::engine::Engine;
use crate::txn::{ExportedSnapshot, space_of};

/// Sees every transaction that ends at or before its position, and no other. Some of them may not
/// be released yet.
pub struct SlotSnapshot {
    engine: Arc<Engine>,
    snapshot: Snapshot,
    database: Oid,
    position: Lsn,
}

/// A table's rows as they are stored, in the order of their storage keys.
pub struct StoredRows(Scan);

impl Connection {
    /// A snapshot at the end of this node's log.
    pub fn take_slot_snapshot(&self) -> Result<SlotSnapshot> {
        let engine = self.engine().clone();
        let database = self.require_logical_decoding()?;
        let log = engine.log().state();
        let snapshot = engine.readers().take(self.backend(), database, || log.last_commit);
        let position = log.end;
        drop(log);
        Ok(SlotSnapshot { engine, snapshot, database, position })
    }

    /// A snapshot that was taken earlier, on any node. This one must have applied `position`.
    pub fn retake_slot_snapshot(&self, commit: CommitNo, position: Lsn) -> Result<SlotSnapshot> {
        let engine = self.engine().clone();
        let database = self.require_logical_decoding()?;
        // A horizon that was computed without this reader is in the ledger before that is read.
        let (snapshot, too_old, unknown) = engine.horizons().settled(|log| {
            let snapshot = engine.readers().take(self.backend(), database, || commit);
            let has_passed = |class| log.ledger.logged(Scope { database, class }) > commit;
            let too_old = has_passed(Class::Rows) || has_passed(Class::Catalog);
            (snapshot, too_old, commit > log.last_commit)
        });
        if unknown {
            let message = format!("the snapshot at {position} is of another cluster");
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
        }
        if too_old {
            let message = format!("the snapshot at {position} is too old to be resumed");
            return Err(Error::new(SqlState::SNAPSHOT_TOO_OLD, message)
                .detail("Clean-up has passed it. A slot keeps a snapshot's rows until it moves on, or has been unused for idle_snapshot_timeout.")
                .hint("Trying again cannot help. Discard its rows, and ask for a new snapshot."));
        }
        Ok(SlotSnapshot { engine, snapshot, database, position })
    }
}

impl SlotUse {
    /// Makes the slot keep the rows as of `commit`, on every node that has it, or keep none.
    pub fn hold_rows(&self, commit: Option<CommitNo>) -> Result<()> {
        let holds = self.slot().state()?.holds;
        if holds.xmin == commit {
            return Ok(());
        }
        self.advance(|slot| slot.set_holds(Holds { xmin: commit, ..holds }))?;
        self.slot().save()
    }
}

impl SlotSnapshot {
    pub fn commit(&self) -> CommitNo {
        self.snapshot.commit()
    }

    pub fn position(&self) -> Lsn {
        self.position
    }

    pub fn database(&self) -> Oid {
        self.database
    }

    pub fn catalog(&self) -> View<'_> {
        self.engine.catalog().view(self.commit(), None)
    }

    /// The rows whose storage keys come after `key`, or all if that is empty.
    pub fn rows_after(&self, table: &Table, key: &[u8]) -> StoredRows {
        let within = |prefix| KeyRange::with_prefix(space_of(table), prefix);
        let range = if key.is_empty() { within(&[]) } else { within(&[]).from(within(key), false) };
        StoredRows(Scan::new(range, Direction::Forward))
    }

    /// How far `sequence` has been reserved by now, if at all: sequences are outside snapshots.
    pub fn reserved(&self, sequence: &Sequence) -> Option<i64> {
        self.engine.sequences.reserved(sequence)
    }
}

impl StoredRows {
    /// Gives `take` the key and the bytes of the next rows, until it answers false or a bounded
    /// amount of work is done. Returns whether the table has ended.
    pub fn read_some(
        &mut self,
        snapshot: &SlotSnapshot,
        mut take: impl FnMut(&[u8], &[u8]) -> Result<bool>,
    ) -> Result<bool> {
        if self.0.needs_batch() {
            let view = wakeline_store::View { snapshot: snapshot.commit(), own: None };
            self.0.read_batch(&snapshot.engine.parts.store, view)?;
        }
        while let Some(row) = self.0.next_row() {
            if !take(row.key, row.value)? {
                return Ok(false);
            }
        }
        Ok(!self.0.needs_batch())
    }
}

impl Connection {
    /// Lets `create` make a logical slot, and gives the snapshot that sees exactly the transactions
    /// which the slot will not send. Returns once no failover could take any of those back.
    pub fn create_slot_with_snapshot(
        &self,
        create: impl FnOnce() -> Result<SlotState>,
    ) -> Result<(SlotState, ExportedSnapshot)> {
        let (engine, database) = (self.engine(), self.require_logical_decoding()?);
        self.await_copies()?;
        // The slot holds only the catalog. This keeps the rows, whichever commit it starts after.
        let _rows =
            engine.readers().take(self.backend(), database, || engine.positions().visible());
        let slot = create()?;
        match self.snapshot_of(&slot, database) {
            Ok(snapshot) => Ok((slot, snapshot)),
            Err(error) => {
                // Nobody has been told of it, so nobody else would drop it.
                drop(self.drop_slot(slot.name.as_str(), false));
                Err(error)
            }
        }
    }

    fn snapshot_of(&self, slot: &SlotState, database: Oid) -> Result<ExportedSnapshot> {
        let (engine, backend) = (self.engine(), self.backend());
        // A new slot holds the catalog of the last commit before its consistent point.
        let Some((logical, commit)) = slot.logical.as_ref().zip(slot.holds.catalog_xmin) else {
            return Err(Error::new(SqlState::INTERNAL_ERROR, "the new slot has no snapshot"));
        };
        let wait = SyncWait { quorum: true, slots: logical.failover };
        let log = engine.positions().notifiers();
        let notifiers = [&log.release, &log.replay, &log.visible];
        backend.wait_for(
            WaitEvent::new("Client", "WaitForStandbyConfirmation"),
            &notifiers,
            || {
                let is_released = engine.positions().released(wait) >= logical.confirmed_flush;
                // Its readers see the visible catalog, which must not be older than their rows.
                Ok((is_released && engine.positions().visible() >= commit).then_some(()))
            },
        )?;
        let snapshot = engine.readers().take(backend, database, || commit);
        Ok(ExportedSnapshot::new(snapshot, Exporter { serializable: false, read_only: true }))
    }
}
