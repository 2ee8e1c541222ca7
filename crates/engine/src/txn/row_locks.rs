//! Locking a row without writing it: `FOR UPDATE` and its weaker kin.

use wakeline_catalog::Table;
use wakeline_store::{Op, View};
use wakeline_types::{CommitNo, Error, Result, SqlState};
use wakeline_value::Value;

use super::cursor::RowId;
use super::rows::{Obstacle, changes_a_key, concurrent_update};
use super::transaction::{Transaction, Work};
use crate::lock::{Rivals, RowStrength};

/// What a statement does about a row that another transaction has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowWait {
    Block,
    Skip,
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLock {
    pub strength: RowStrength,
    pub wait: RowWait,
}

impl RowLock {
    /// The lock that keeps a row's key from changing while a foreign key refers to it.
    pub const KEY_SHARE: RowLock =
        RowLock { strength: RowStrength::KeyShare, wait: RowWait::Block };
}

impl Transaction {
    /// Locks the row that a cursor read as `values`, and changes nothing. If another transaction
    /// changed it first, `still_matches` is asked about the newer values. Returns the row's values,
    /// unless it is gone or is skipped.
    pub fn lock_row(
        &self,
        table: &Table,
        id: RowId,
        values: Vec<Value>,
        RowLock { strength, wait }: RowLock,
        mut still_matches: impl FnMut(&[Value]) -> Result<bool>,
    ) -> Result<Option<Vec<Value>>> {
        self.require_writable(strength.statement())?;
        // A lock on the key alone survives updates of the other columns, even after a kept snapshot.
        let is_of_key = strength == RowStrength::KeyShare;
        let first_seen = (is_of_key && self.keeps_snapshot()).then(|| values.clone());
        let mut is_skipped = false;
        let locked = self.modify(table, id, values, is_of_key, |id, row, again| {
            match &first_seen {
                Some(seen) if changes_a_key(table, seen, row) => return Err(concurrent_update()),
                None if again && !still_matches(row)? => return Ok(None),
                _ => {}
            }
            if wait != RowWait::Block && self.is_taken(table, id, strength)? {
                let message =
                    format!("could not obtain lock on row in relation \"{}\"", table.name);
                is_skipped = wait == RowWait::Skip;
                let busy = Error::new(SqlState::LOCK_NOT_AVAILABLE, message);
                return if is_skipped { Ok(None) } else { Err(busy) };
            }
            let obstacle = self.take_row_lock(table, id, strength)?;
            is_skipped = matches!(obstacle, Some(Obstacle::Written));
            Ok(Some(obstacle.map_or_else(|| Ok(row.to_vec()), Err)))
        })?;
        match (locked, first_seen) {
            (None, Some(_)) if !is_skipped => Err(concurrent_update()),
            (locked, seen) => Ok(locked.map(|newest| seen.unwrap_or(newest))),
        }
    }

    fn is_taken(&self, table: &Table, id: &RowId, strength: RowStrength) -> Result<bool> {
        let work = &mut *self.work.borrow_mut();
        work.locks.write_in(&self.manager.locks, table.space, &work.staged);
        let rows = &self.manager.locks.rows;
        Ok(rows.claim(table.space, &id.key, work.locks.owner, Rivals::Of(strength))?.is_err())
    }

    /// Waits for the lock, and takes it unless the row is no longer the version `id`.
    pub(super) fn take_row_lock(
        &self,
        table: &Table,
        id: &RowId,
        strength: RowStrength,
    ) -> Result<Option<Obstacle>> {
        let work = &mut *self.work.borrow_mut();
        work.locks.write_in(&self.manager.locks, table.space, &work.staged);
        let stripe = self.await_key(work, table.space, &id.key, Rivals::Of(strength))?;
        let obstacle = match strength {
            RowStrength::KeyShare => self.obstacle_to_sharing(work, id)?,
            _ => self.obstacle_to(work, &id.key, Some(id.commit))?,
        };
        let entry = strength.entry_key(&id.key);
        if obstacle.is_some() || work.staged.locked.read().holds(&entry)? {
            return Ok(obstacle);
        }
        work.staged.locked.write().put(&entry, work.next_stamp, Op::Insert, &[]);
        drop(stripe);
        work.next_stamp.0 += 1;
        self.manager.store.spill_if_large(&work.staged.locked).map(|()| None)
    }

    /// A commit that is not visible yet still holds its locks. As they did not stand in the way, it
    /// has left the key alone, and only visible versions count.
    fn obstacle_to_sharing(&self, work: &Work, id: &RowId) -> Result<Option<Obstacle>> {
        let own = Some((&work.staged.writes, work.next_stamp));
        let view = View { snapshot: self.manager.positions.visible(), own };
        match self.manager.store.get(&id.key, view)?.map(|newest| newest.commit) {
            Some(CommitNo::MAX) => self.obstacle_to(work, &id.key, Some(id.commit)),
            newest => Ok((newest != Some(id.commit)).then_some(Obstacle::Changed)),
        }
    }
}
