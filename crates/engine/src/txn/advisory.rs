//! Advisory locks: locks on numbers whose meaning is the application's.
//!
//! They are kept in the table of all locks, under an owner that stands for the session, so they
//! queue, time out and take part in deadlocks as the others do. They are local to a node.

use std::collections::HashMap;
use std::sync::Arc;

use wakeline_types::{Error, Pid, Result, SqlState};

use super::manager::TransactionManager;
use super::transaction::Transaction;
use crate::lock::{AdvisoryKey, LockMode, Owner, Target, WaitPolicy};

const ADVISORY_LOCKS_MAX: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AdvisoryLock {
    pub key: AdvisoryKey,
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdvisoryScope {
    /// Until it has been unlocked as often as it was locked.
    Session,
    Transaction,
}

type Lock = (Target, LockMode);

#[derive(Default)]
struct Holds {
    for_session: u64,
    for_transaction: bool,
}

/// The advisory locks of one session. Dropping this releases them all.
pub struct AdvisoryLocks {
    manager: Arc<TransactionManager>,
    owner: Owner,
    held: HashMap<Lock, Holds>,
    /// The locks that are held for the transaction, oldest first.
    in_order: Vec<Lock>,
}

impl AdvisoryLock {
    fn within(self, transaction: &Transaction) -> Lock {
        let mode = if self.shared { LockMode::Share } else { LockMode::Exclusive };
        (Target::Advisory(transaction.database, self.key), mode)
    }
}

impl AdvisoryLocks {
    pub fn new(manager: Arc<TransactionManager>, pid: Pid) -> AdvisoryLocks {
        let owner = manager.locks.table.new_owner(Some(pid));
        AdvisoryLocks { manager, owner, held: HashMap::new(), in_order: Vec::new() }
    }

    /// Call it for each new transaction: whoever waits for these locks waits for that too.
    pub fn follow(&self, transaction: &Transaction) {
        if !self.held.is_empty() {
            self.manager.locks.table.pair(self.owner, Some(transaction.work.borrow().locks.owner));
        }
    }

    /// Returns false if the lock is taken and this may not `wait`.
    pub fn lock(
        &mut self,
        transaction: &Transaction,
        lock: AdvisoryLock,
        scope: AdvisoryScope,
        wait: bool,
    ) -> Result<bool> {
        let lock = lock.within(transaction);
        if !self.held.contains_key(&lock) {
            if self.held.len() == ADVISORY_LOCKS_MAX {
                let message =
                    format!("a session can hold at most {ADVISORY_LOCKS_MAX} advisory locks");
                return Err(Error::new(SqlState::OUT_OF_MEMORY, message));
            }
            let locks = &self.manager.locks.table;
            locks.pair(self.owner, Some(transaction.work.borrow().locks.owner));
            let policy = if wait { transaction.wait_policy() } else { WaitPolicy::NoWait };
            match locks.acquire(self.owner, &transaction.backend, &lock.0, lock.1, policy) {
                Err(_) if !wait => return Ok(false),
                outcome => outcome?,
            }
        }
        let holds = self.held.entry(lock.clone()).or_default();
        if scope == AdvisoryScope::Session {
            holds.for_session += 1;
        } else if !std::mem::replace(&mut holds.for_transaction, true) {
            self.in_order.push(lock);
        }
        Ok(true)
    }

    /// Returns whether it was held for the session.
    pub fn unlock(&mut self, transaction: &Transaction, lock: AdvisoryLock) -> bool {
        let lock = lock.within(transaction);
        let was_held = self.held.get(&lock).is_some_and(|holds| holds.for_session > 0);
        if was_held {
            self.loosen([lock], |holds| holds.for_session -= 1);
        }
        was_held
    }

    /// Lets go of all that is held for the session.
    pub fn unlock_all(&mut self) {
        let all: Vec<_> = self.held.keys().cloned().collect();
        self.loosen(all, |holds| holds.for_session = 0);
    }

    /// Gives `transaction`, which is about to be prepared, its own hold on those held for it.
    pub fn hand_over(&self, transaction: &Transaction) -> Result<()> {
        if self.in_order.iter().any(|lock| self.held[lock].for_session > 0) {
            let message = "cannot PREPARE while holding both session-level and \
                           transaction-level locks on the same object";
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let held = &mut transaction.work.borrow_mut().locks;
        for (target, mode) in &self.in_order {
            held.adopt(&self.manager.locks, target.clone(), *mode);
        }
        Ok(())
    }

    /// How many are held for the transaction, for [`release_after`](Self::release_after).
    pub fn mark(&self) -> usize {
        self.in_order.len()
    }

    /// Lets go of those held for the transaction, but the first `kept`.
    pub fn release_after(&mut self, kept: usize) {
        let later = self.in_order.split_off(kept);
        self.loosen(later, |holds| holds.for_transaction = false);
    }

    fn loosen(&mut self, locks: impl IntoIterator<Item = Lock>, change: impl Fn(&mut Holds)) {
        for lock in locks {
            let Some(holds) = self.held.get_mut(&lock) else { continue };
            change(holds);
            if holds.for_session == 0 && !holds.for_transaction {
                self.held.remove(&lock);
                self.manager.locks.table.release(self.owner, [lock].into_iter());
            }
        }
    }
}

impl Drop for AdvisoryLocks {
    fn drop(&mut self) {
        self.manager.locks.table.release(self.owner, self.held.drain().map(|(lock, _)| lock));
        self.manager.locks.table.pair(self.owner, None);
    }
}
