//! Exporting and importing snapshots, and the rules for when a transaction may do so.

use wakeline_engine::ExportedSnapshot;
use wakeline_settings::Isolation;
use wakeline_types::{Error, Result, SqlState};

use super::{Session, TransactionStatus};
use crate::context::Context;

/// Exports are limited because every horizon computation examines each exported snapshot.
const EXPORTS_MAX: usize = 1000;

impl Context {
    /// `pg_export_snapshot()`. The returned name is valid until the transaction ends.
    pub fn export_snapshot(&mut self) -> Result<String> {
        if self.has_savepoint {
            let message = "cannot export a snapshot from a subtransaction";
            return Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, message));
        }
        if self.exported_snapshots.len() == EXPORTS_MAX {
            let message = format!("a transaction can export at most {EXPORTS_MAX} snapshots");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Any number of transactions can import the same one."));
        }
        let exported = self.transaction()?.export_snapshot();
        let name = exported.name().to_owned();
        self.exported_snapshots.push(exported);
        Ok(name)
    }

    pub(super) fn import_snapshot(&self, name: &str) -> Result<()> {
        let transaction = self.transaction()?;
        if self.has_savepoint || !transaction.is_fresh() {
            let message = "SET TRANSACTION SNAPSHOT must be called before any query";
            return Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, message));
        }
        transaction.import_snapshot(name)
    }
}

/// The error for a `SNAPSHOT` option in the wrong transaction state. PostgreSQL reports these as
/// internal errors too.
fn misplaced(action: &str, rule: &str) -> Error {
    let message = format!("CREATE_REPLICATION_SLOT ... (SNAPSHOT '{action}') {rule}");
    Error::new(SqlState::INTERNAL_ERROR, message)
}

impl Session {
    /// Fails unless a new slot's snapshot may be exported now.
    pub fn check_may_export_slot_snapshot(&self) -> Result<()> {
        match self.status() {
            TransactionStatus::Idle => Ok(()),
            _ => Err(misplaced("export", "must not be called inside a transaction")
                .hint("End the transaction first, or use SNAPSHOT 'nothing' or 'use'.")),
        }
    }

    /// Checks that the open transaction can take a new slot's snapshot. Then calls `create` to
    /// create the slot, and makes the transaction use its snapshot.
    pub fn use_slot_snapshot<T>(
        &self,
        create: impl FnOnce() -> Result<(T, ExportedSnapshot)>,
    ) -> Result<T> {
        let refuse = |rule| {
            Err(misplaced("use", rule)
                .hint("Send it straight after BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ."))
        };
        let Some(transaction) = &self.context.transaction else {
            return refuse("must be called inside a transaction");
        };
        if transaction.options().isolation != Isolation::RepeatableRead {
            return refuse("must be called in REPEATABLE READ isolation mode transaction");
        }
        if !transaction.options().read_only {
            return refuse("must be called in a read-only transaction");
        }
        if !transaction.is_fresh() {
            return refuse("must be called before any query");
        }
        if self.block.has_savepoint() {
            return refuse("must not be called in a subtransaction");
        }
        let (slot, snapshot) = create()?;
        transaction.use_snapshot(snapshot);
        Ok(slot)
    }
}
