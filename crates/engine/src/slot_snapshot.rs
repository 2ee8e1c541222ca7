//! The snapshot that a change stream begins with: a commit and the position that matches it.
//!
//! Commit numbers and storage keys are the same on every node, so the snapshot can be taken again
//! anywhere, at any later time, unless a logged horizon has passed it. That test alone makes a
//! resumed copy exact. The slot's hold on the rows only makes it likely to pass.

use std::sync::Arc;

use wakeline_catalog::{Sequence, Table, View};
use wakeline_conflict::Snapshot;
use wakeline_feedback::Holds;
use wakeline_store::{Class, Direction, KeyRange, Scan, Scope};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState};

use crate::cursor::space_of;
use crate::{Connection, Engine, SlotUse};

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
        let (engine, database) = (self.engine().clone(), self.require_logical_decoding()?);
        let journal = engine.lock_journal();
        let snapshot = engine.readers.take(self.backend(), database, || journal.last_commit);
        let position = journal.end;
        drop(journal);
        Ok(SlotSnapshot { engine, snapshot, database, position })
    }

    /// A snapshot that was taken earlier, on any node. This one must have applied `position`.
    pub fn retake_slot_snapshot(&self, commit: CommitNo, position: Lsn) -> Result<SlotSnapshot> {
        let (engine, database) = (self.engine().clone(), self.require_logical_decoding()?);
        // A horizon that was computed without this reader is in the ledger before it is read.
        let proposing = engine.proposing.lock();
        let journal = engine.journal.lock();
        let snapshot = engine.readers.take(self.backend(), database, || commit);
        let passed = |class| journal.ledger.logged(Scope { database, class }) > commit;
        let (too_old, unknown) =
            (passed(Class::Rows) || passed(Class::Catalog), commit > journal.last_commit);
        drop((journal, proposing));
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
        self.engine.catalog.view(self.commit(), None)
    }

    /// The rows whose storage keys come after `key`, or all if that is empty.
    pub fn rows_after(&self, table: &Table, key: &[u8]) -> StoredRows {
        let within = |prefix| KeyRange::with_prefix(space_of(table), prefix);
        let range = if key.is_empty() { within(&[]) } else { within(&[]).from(within(key), false) };
        StoredRows(Scan::new(range, Direction::Forward))
    }

    /// How far `sequence` has been reserved by now, if at all: sequences are outside snapshots.
    pub fn reserved(&self, sequence: &Sequence) -> Option<i64> {
        self.engine.sequences.reserved_of(sequence.counter)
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
            self.0.read_batch(&snapshot.engine.store, view)?;
        }
        while let Some(row) = self.0.next_row() {
            if !take(row.key, row.value)? {
                return Ok(false);
            }
        }
        Ok(!self.0.needs_batch())
    }
}
