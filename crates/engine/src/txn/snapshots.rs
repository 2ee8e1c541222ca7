//! Snapshots that pass from one transaction to another.
//!
//! A snapshot is one commit number on every node, so a standby does all of this as a primary does.

use std::sync::Arc;

use wakeline_conflict::{Exporter, Snapshot};
use wakeline_settings::Isolation;
use wakeline_types::{CommitNo, Error, Result, SqlState};

use super::transaction::Transaction;

/// Until this is dropped, others can import the snapshot by its name, and it holds back clean-up.
pub struct ExportedSnapshot {
    snapshot: Snapshot,
    name: String,
}

impl ExportedSnapshot {
    pub(crate) fn new(snapshot: Snapshot, exporter: Exporter) -> ExportedSnapshot {
        // Ids start again with the server, but a stale name then finds the same data or nothing.
        let name = format!("{:08X}-{:016X}-1", snapshot.export(exporter), snapshot.commit().0);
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
        let own = self.read_snapshot();
        let options = self.options();
        let copy = self.manager.readers.take(&self.backend, self.database, || own.commit());
        let serializable = options.isolation == Isolation::Serializable;
        ExportedSnapshot::new(copy, Exporter { serializable, read_only: options.read_only })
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
            .and_then(|(id, commit)| self.manager.readers.import(&self.backend, id, commit));
        let Some((snapshot, database, exporter)) = found else {
            let message = format!("snapshot \"{name}\" does not exist");
            return Err(Error::new(SqlState::UNDEFINED_OBJECT, message).hint(
                "A snapshot lasts until the transaction that exported it ends, or until the \
                 connection that made its slot sends another command.",
            ));
        };
        match self.options() {
            options if options.isolation != Isolation::Serializable => {}
            _ if !exporter.serializable => {
                return refuse(
                    "a serializable transaction cannot import a snapshot from a non-serializable \
                     transaction",
                );
            }
            options if exporter.read_only && !options.read_only => {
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
