//! What one transaction has locked: tables, names and rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;
use wakeline_types::{Backend, Oid, Pid, Result};

use super::rows::{RowLocks, Writer};
use super::table::{LockMode, LockTable, Owner, Target, WaitPolicy};
use crate::staged::Staged;

/// Every lock on this node.
#[derive(Default)]
pub(crate) struct LockManager {
    pub table: LockTable,
    pub rows: RowLocks,
}

/// The locks of one transaction. A commit hands them on, to be released when it is visible.
pub(crate) struct HeldLocks {
    pub owner: Owner,
    /// The oldest comes first, so that a rollback to a savepoint can release the later ones.
    in_order: Vec<(Target, LockMode)>,
    locks: HashSet<(Target, LockMode)>,
    /// The transaction's row locks, and the spaces in which it is listed as a writer.
    writer: Option<(Arc<Writer>, BTreeSet<Oid>)>,
}

impl HeldLocks {
    pub fn new(manager: &LockManager, pid: Option<Pid>) -> HeldLocks {
        HeldLocks {
            owner: manager.table.new_owner(pid),
            in_order: Vec::new(),
            locks: HashSet::default(),
            writer: None,
        }
    }

    pub fn lock(
        &mut self,
        manager: &LockManager,
        backend: &Arc<Backend>,
        target: Target,
        mode: LockMode,
        wait: WaitPolicy,
    ) -> Result<()> {
        let lock = (target, mode);
        if !self.locks.contains(&lock) {
            manager.table.acquire(self.owner, backend, &lock.0, mode, wait)?;
            self.in_order.push(lock.clone());
            self.locks.insert(lock);
        }
        Ok(())
    }

    /// Takes a lock without checking for conflicts. It is for a prepared transaction, which has
    /// held the lock before, or whose session holds it.
    pub fn adopt(&mut self, manager: &LockManager, target: Target, mode: LockMode) {
        let lock = (target, mode);
        if self.locks.insert(lock.clone()) {
            manager.table.grant(self.owner, &lock.0, mode);
            self.in_order.push(lock);
        }
    }

    /// The locks other than those on rows, oldest first.
    pub fn named(&self) -> &[(Target, LockMode)] {
        &self.in_order
    }

    /// The spaces in which the transaction has written or locked rows.
    pub fn spaces(&self) -> impl Iterator<Item = Oid> + '_ {
        self.writer.iter().flat_map(|(_, spaces)| spaces).copied()
    }

    /// Lists the transaction as a writer of `space`. Call it before claiming a row there.
    pub fn write_in(&mut self, manager: &LockManager, space: Oid, staged: &Staged) -> &Writer {
        let (writer, spaces) =
            self.writer.get_or_insert_with(|| (Writer::new(self.owner, staged), BTreeSet::new()));
        if spaces.insert(space) {
            manager.rows.join(space, writer);
        }
        writer
    }

    /// Lets others find the rows that the transaction has in `space`, though it has claimed none.
    pub fn write_unclaimed_in(&mut self, manager: &LockManager, space: Oid, staged: &Staged) {
        self.write_in(manager, space, staged).enter_all_stripes();
    }

    /// Releases all but the first `kept` named locks, and wakes whoever waits for one of the rows.
    pub fn release_after(&mut self, manager: &LockManager, kept: usize) {
        if let Some((writer, _)) = &self.writer {
            writer.note_release();
        }
        for lock in &self.in_order[kept..] {
            self.locks.remove(lock);
        }
        manager.table.release(self.owner, self.in_order.drain(kept..));
    }

    pub fn release(mut self, manager: &LockManager) {
        if let Some((writer, spaces)) = &self.writer {
            manager.rows.leave(spaces.iter().copied(), writer);
        }
        if self.writer.is_some() || !self.in_order.is_empty() {
            self.release_after(manager, 0);
        }
    }
}
