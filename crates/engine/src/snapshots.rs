//! Snapshots that pass from one transaction to another, and those that match a new slot.
//!
//! A snapshot is one commit number on every node, so a standby does all of this as a primary does.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use wakeline_conflict::{Origin, Snapshot};
use wakeline_settings::Isolation;
use wakeline_slots::SlotState;
use wakeline_types::{CommitNo, Error, Oid, Result, SqlState, WaitEvent};

use crate::{Connection, Engine, Guard, Transaction};

/// Others can import it by its name until it is dropped. So long, it holds back clean-up.
pub struct ExportedSnapshot {
    snapshot: Snapshot,
    name: String,
}

impl ExportedSnapshot {
    fn new(snapshot: Snapshot, origin: Origin) -> ExportedSnapshot {
        // Ids start again with the server, but a stale name then finds the same data or nothing.
        let name = format!("{:08X}-{:016X}-1", snapshot.export(origin), snapshot.commit().0);
        ExportedSnapshot { snapshot, name }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

/// The id and the commit in a snapshot's name, if they are there.
fn parse_name(name: &str) -> Option<(u64, CommitNo)> {
    let (id, commit) = name.strip_suffix("-1")?.split_once('-')?;
    let number = |digits| u64::from_str_radix(digits, 16).ok();
    Some((number(id)?, CommitNo(number(commit)?)))
}

impl Transaction {
    /// Shares the statement's snapshot, without this transaction's own writes.
    pub fn export_snapshot(&self) -> ExportedSnapshot {
        let (own, options) = (self.read_snapshot(), self.options());
        let copy = self.engine.readers.take(&self.backend, self.database, || own.commit());
        let serializable = options.isolation == Isolation::Serializable;
        ExportedSnapshot::new(copy, Origin { serializable, read_only: options.read_only })
    }

    /// Whether nothing has yet been read or written.
    pub fn is_fresh(&self) -> bool {
        !self.has_run_a_statement.get() && self.assigned_xid().is_none()
    }

    /// `SET TRANSACTION SNAPSHOT`, in a transaction that [is fresh](Self::is_fresh).
    pub fn import_snapshot(&self, name: &str) -> Result<()> {
        let refuse = |message: &str| Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        if !self.keeps_snapshot() {
            return refuse(
                "a snapshot-importing transaction must have isolation level SERIALIZABLE or \
                 REPEATABLE READ",
            );
        }
        if !name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'A'..=b'F' | b'-')) {
            let message = format!("invalid snapshot identifier: \"{name}\"");
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        }
        let found = parse_name(name)
            .and_then(|(id, commit)| self.engine.readers.import(&self.backend, id, commit));
        let Some((snapshot, database, origin)) = found else {
            let message = format!("snapshot \"{name}\" does not exist");
            return Err(Error::new(SqlState::UNDEFINED_OBJECT, message).hint(
                "A snapshot lasts until the transaction that exported it ends, or until the \
                 connection that made its slot sends another command.",
            ));
        };
        match self.options() {
            options if options.isolation != Isolation::Serializable => {}
            _ if !origin.serializable => {
                return refuse(
                    "a serializable transaction cannot import a snapshot from a non-serializable \
                     transaction",
                );
            }
            options if origin.read_only && !options.read_only => {
                return refuse(
                    "a non-read-only serializable transaction cannot import a snapshot from a \
                     read-only transaction",
                );
            }
            _ => {}
        }
        if database != self.database {
            return refuse("cannot import a snapshot from a different database");
        }
        self.adopt(snapshot);
        Ok(())
    }

    /// Makes a slot's snapshot that of this transaction, which is fresh and keeps its snapshot.
    pub fn use_snapshot(&self, exported: ExportedSnapshot) {
        exported.snapshot.withdraw();
        self.adopt(exported.snapshot);
    }

    fn adopt(&self, snapshot: Snapshot) {
        self.snapshot.replace(Some(Arc::new(snapshot)));
        self.has_run_a_statement.set(true);
    }
}

impl Engine {
    /// Comes before a subscriber's slot for copying a table is made.
    pub fn begin_copy(&self) {
        self.copies_begun.fetch_add(1, Ordering::SeqCst);
    }

    /// If this has not moved by the time that a commit is decoded, every later copy has its rows.
    pub fn copies_begun(&self) -> u64 {
        self.copies_begun.load(Ordering::SeqCst)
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
        // The slot holds only the catalog. This keeps the rows, whichever commit it starts after.
        let _rows = engine.readers.take(self.backend(), database, || engine.visible());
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
        let guard = Guard { quorum: true, slots: logical.failover };
        let notifiers =
            [engine.release_notifier(), engine.replay_notifier(), &engine.release.revealed];
        backend.wait_for(
            WaitEvent::new("Client", "WaitForStandbyConfirmation"),
            &notifiers,
            || {
                let is_released = engine.released(guard) >= logical.confirmed_flush;
                // Its readers see the visible catalog, which must not be older than their rows.
                Ok((is_released && engine.visible() >= commit).then_some(()))
            },
        )?;
        let snapshot = engine.readers.take(backend, database, || commit);
        Ok(ExportedSnapshot::new(snapshot, Origin { serializable: false, read_only: true }))
    }
}
