//! What one transaction has locked: tables, names and rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;
use wakeline_types::{Backend, Oid, Result};

use crate::locks::{Owner, Patience, Target};
use crate::row_locks::Writer;
use crate::staged::Staged;
use crate::{Engine, LockMode};

/// The locks of a transaction. A commit hands them on, to be released when it is visible.
pub(crate) struct Held {
    pub owner: Owner,
    in_order: Vec<(Target, LockMode)>,
    locks: HashSet<(Target, LockMode)>,
    /// Its rows' locks, and the spaces where others can find them.
    writer: Option<(Arc<Writer>, BTreeSet<Oid>)>,
}

impl Held {
    pub fn new(engine: &Engine) -> Held {
        Held {
            owner: engine.locks.new_owner(),
            in_order: Vec::new(),
            locks: HashSet::default(),
            writer: None,
        }
    }

    pub fn lock(
        &mut self,
        engine: &Engine,
        backend: &Arc<Backend>,
        target: Target,
        mode: LockMode,
        patience: Patience,
    ) -> Result<()> {
        let lock = (target, mode);
        if !self.locks.contains(&lock) {
            engine.locks.acquire(self.owner, backend, &lock.0, mode, patience)?;
            self.in_order.push(lock.clone());
            self.locks.insert(lock);
        }
        Ok(())
    }

    /// Takes a lock that is this transaction's by right, whoever else seems to hold it.
    pub fn adopt(&mut self, engine: &Engine, target: Target, mode: LockMode) {
        let lock = (target, mode);
        if self.locks.insert(lock.clone()) {
            engine.locks.grant(self.owner, &lock.0, mode);
            self.in_order.push(lock);
        }
    }

    pub fn named(&self) -> &[(Target, LockMode)] {
        &self.in_order
    }

    /// Where it has written or locked rows.
    pub fn spaces(&self) -> impl Iterator<Item = Oid> + '_ {
        self.writer.iter().flat_map(|(_, spaces)| spaces).copied()
    }

    /// Lets others find the rows that it has in `space` without having claimed them.
    pub fn write_unclaimed_in(&mut self, engine: &Engine, space: Oid, staged: &Staged) {
        self.write_in(engine, space, staged);
        self.writer.iter().for_each(|(writer, _)| writer.enter_all_stripes());
    }

    /// Comes before it claims a row of `space`.
    pub fn write_in(&mut self, engine: &Engine, space: Oid, staged: &Staged) {
        let (writer, spaces) = self.writer.get_or_insert_with(|| {
            (
                Writer::new(self.owner, [staged.writes.clone(), staged.locked.clone()]),
                BTreeSet::new(),
            )
        });
        if spaces.insert(space) {
            engine.row_locks.join(space, writer);
        }
    }

    pub fn release_after(&mut self, engine: &Engine, kept: usize) {
        self.writer.iter().for_each(|(writer, _)| writer.note_release());
        for lock in &self.in_order[kept..] {
            self.locks.remove(lock);
        }
        engine.locks.release(self.owner, self.in_order.drain(kept..));
    }

    pub fn release(mut self, engine: &Engine) {
        if let Some((writer, spaces)) = &self.writer {
            engine.row_locks.leave(spaces.iter().copied(), writer);
        }
        if self.writer.is_some() || !self.in_order.is_empty() {
            self.release_after(engine, 0);
        }
    }
}
