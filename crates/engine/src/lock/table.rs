//! Table locks, and the graph of who waits for whom, rows included.
//!
//! Waiters queue, so that readers cannot starve DDL. A wait that would close a cycle fails at
//! once, unless only the queue's order makes the cycle: then those in it may jump the queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{Backend, Error, Oid, Pid, Result, SqlState, WaitEvent, world};

/// PostgreSQL's eight modes, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum LockMode {
    AccessShare,
    RowShare,
    RowExclusive,
    ShareUpdateExclusive,
    Share,
    ShareRowExclusive,
    Exclusive,
    AccessExclusive,
}

impl LockMode {
    fn conflicts_with(self, other: LockMode) -> bool {
        use LockMode::*;
        let (weaker, stronger) = (self.min(other), self.max(other));
        match weaker {
            AccessShare => stronger == AccessExclusive,
            RowShare => stronger >= Exclusive,
            RowExclusive => stronger >= Share,
            Share => stronger > Share,
            ShareUpdateExclusive | ShareRowExclusive | Exclusive | AccessExclusive => true,
        }
    }
}

/// An advisory lock is named by one number or by two. The two kinds never name the same lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AdvisoryKey {
    One(i64),
    Two(i32, i32),
}

/// What can be locked. A Prepare record stores these as JSON, so renaming a variant is a change of format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Target {
    Object(Oid),
    /// An advisory lock, within a database.
    Advisory(Oid, AdvisoryKey),
    /// A name, which is locked by whoever is about to give it to an object.
    Name(wakeline_catalog::Handle),
}

/// One transaction, or a session that has advisory locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    serial: u64,
    /// `None` for a prepared transaction that has been restored.
    pid: Option<Pid>,
}

/// A lock that is held or awaited, as `pg_locks` shows it.
pub struct LockEntry {
    pub locked: Locked,
    pub mode: LockMode,
    pub pid: Option<Pid>,
    pub is_granted: bool,
}

pub enum Locked {
    Object(Oid),
    Advisory(Oid, AdvisoryKey),
    Name,
    /// The end of the transaction of this backend, which holds a row.
    Transaction(Option<Pid>),
}

/// How long to wait for a lock that another owner holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WaitPolicy {
    Forever,
    Until(Instant),
    NoWait,
}

#[derive(Default)]
struct Lock {
    held: Vec<(Owner, LockMode)>,
    queue: Vec<(Owner, LockMode)>,
}

enum Awaited {
    Lock {
        target: Target,
        mode: LockMode,
        may_jump: bool,
    },
    /// The writer of a row.
    Owner(Owner, Option<RowQueue>),
    /// The waiter who was woken from a row's queue, and may have taken the row since.
    Turn(Owner, RowQueue),
}

/// Stands for a row whose waiters all exclude each other, so that only one need be woken at a time.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct RowQueue(pub Box<[u8]>);

struct Waiter {
    backend: Arc<Backend>,
    awaited: Awaited,
}

#[derive(Default)]
struct State {
    locks: HashMap<Target, Lock>,
    waiters: HashMap<Owner, Waiter>,
    /// Maps a session to its latest transaction, and that back to the session. While either of
    /// the two waits, the other counts as waiting too.
    partners: HashMap<Owner, Owner>,
}

impl Lock {
    fn blockers(
        &self,
        owner: Owner,
        mode: LockMode,
        may_jump: bool,
    ) -> impl Iterator<Item = Owner> + '_ {
        // Queueing behind someone who waits for a lock that we hold would be a deadlock.
        let jumps = may_jump
            || !self.queue.is_empty() && self.held.iter().any(|(holder, _)| *holder == owner);
        let ahead = self.queue.iter().take_while(move |(waiter, _)| !jumps && *waiter != owner);
        let conflicting =
            move |(other, held): &&(Owner, LockMode)| *other != owner && held.conflicts_with(mode);
        self.held.iter().chain(ahead).filter(conflicting).map(|(other, _)| *other)
    }
}

impl State {
    fn blockers(&self, owner: Owner, ignore_queues: bool) -> Vec<Owner> {
        match self.waiters.get(&owner).map(|waiter| &waiter.awaited) {
            Some(Awaited::Owner(writer, _)) => vec![*writer],
            Some(Awaited::Turn(head, _)) => Vec::from_iter((!ignore_queues).then_some(*head)),
            Some(Awaited::Lock { target, mode, may_jump }) => {
                self.locks[target].blockers(owner, *mode, *may_jump || ignore_queues).collect()
            }
            None => {
                let partner = self.partners.get(&owner).copied();
                partner.filter(|partner| self.waiters.contains_key(partner)).into_iter().collect()
            }
        }
    }

    /// Everyone that `owner` waits for, however indirectly.
    fn awaited_by(&self, owner: Owner, ignore_queues: bool) -> HashSet<Owner> {
        let (mut found, mut frontier) = (HashSet::default(), vec![owner]);
        while let Some(next) = frontier.pop() {
            frontier.extend(
                self.blockers(next, ignore_queues)
                    .into_iter()
                    .filter(|blocker| found.insert(*blocker)),
            );
        }
        found
    }

    /// Records a wait, unless it is a deadlock. Returns the waiters that may now jump their queues.
    fn enter(&mut self, owner: Owner, waiter: Waiter) -> Result<Vec<Arc<Backend>>> {
        let pid = waiter.backend.pid;
        self.waiters.insert(owner, waiter);
        let awaited = self.awaited_by(owner, false);
        if !awaited.contains(&owner) {
            return Ok(Vec::new());
        }
        if self.awaited_by(owner, true).contains(&owner) {
            return Err(Error::new(SqlState::DEADLOCK_DETECTED, "deadlock detected")
                .detail(format!("Process {pid} waits for a transaction that in turn waits for it."))
                .hint("Run the transaction again."));
        }
        // Those who wait for their turn look at the row again, and then wait for whoever really has it.
        let is_queued = |each: &Owner, waiter: &mut Waiter| {
            awaited.contains(each) && matches!(waiter.awaited, Awaited::Turn(..))
        };
        let mut jumpers: Vec<_> =
            self.waiters.extract_if(is_queued).map(|(_, it)| it.backend).collect();
        for (_, waiter) in self.waiters.iter_mut().filter(|(each, _)| awaited.contains(each)) {
            if let Awaited::Lock { may_jump, .. } = &mut waiter.awaited {
                *may_jump = true;
                jumpers.push(waiter.backend.clone());
            }
        }
        Ok(jumpers)
    }

    /// Ends the waits for the rows of `writer`, and returns whom to wake. Of those in one row's queue, only
    /// the oldest transaction is woken, and the others now wait for it.
    fn end_row_waits(&mut self, writer: Owner) -> Vec<Arc<Backend>> {
        let mut heads = HashMap::<RowQueue, Owner>::default();
        for (owner, waiter) in &self.waiters {
            if let Awaited::Owner(awaited, Some(queue)) | Awaited::Turn(awaited, queue) =
                &waiter.awaited
                && *awaited == writer
            {
                match heads.get_mut(queue) {
                    Some(head) if owner.serial < head.serial => *head = *owner,
                    Some(_) => {}
                    None => drop(heads.insert(queue.clone(), *owner)),
                }
            }
        }
        let is_woken = |owner: &Owner, waiter: &mut Waiter| match &mut waiter.awaited {
            Awaited::Owner(awaited, None) => *awaited == writer,
            Awaited::Owner(awaited, Some(queue)) | Awaited::Turn(awaited, queue)
                if *awaited == writer =>
            {
                let head = heads[queue];
                waiter.awaited = Awaited::Turn(head, RowQueue(std::mem::take(&mut queue.0)));
                head == *owner
            }
            _ => false,
        };
        self.waiters.extract_if(is_woken).map(|(_, waiter)| waiter.backend).collect()
    }

    /// Call it after a change to a lock. It forgets an unused lock, and returns its waiters.
    fn review(&mut self, target: &Target) -> Vec<Arc<Backend>> {
        let Some(lock) = self.locks.get(target) else { return Vec::new() };
        let queued = lock.queue.iter().filter_map(|(owner, _)| self.waiters.get(owner));
        let queued = queued.map(|waiter| waiter.backend.clone()).collect();
        if lock.held.is_empty() && lock.queue.is_empty() {
            self.locks.remove(target);
        }
        queued
    }
}

fn wake(backends: Vec<Arc<Backend>>) {
    backends.iter().for_each(|backend| backend.latch().set());
}

pub(crate) struct LockTable {
    table: RankedMutex<State>,
    last_owner: AtomicU64,
}

impl Default for LockTable {
    fn default() -> LockTable {
        let table = RankedMutex::new(LockRank::LockTable, State::default());
        LockTable { table, last_owner: 0.into() }
    }
}

impl LockTable {
    pub fn new_owner(&self, pid: Option<Pid>) -> Owner {
        Owner { serial: self.last_owner.fetch_add(1, Ordering::Relaxed), pid }
    }

    pub fn entries(&self) -> Vec<LockEntry> {
        let table = self.table.lock();
        let mut entries = Vec::new();
        for (target, lock) in &table.locks {
            let held = lock.held.iter().map(|it| (it, true));
            for ((owner, mode), is_granted) in held.chain(lock.queue.iter().map(|it| (it, false))) {
                let locked = match target {
                    Target::Object(id) => Locked::Object(*id),
                    Target::Advisory(database, key) => Locked::Advisory(*database, *key),
                    Target::Name(_) => Locked::Name,
                };
                entries.push(LockEntry { locked, mode: *mode, pid: owner.pid, is_granted });
            }
        }
        for (owner, waiter) in &table.waiters {
            if let Awaited::Owner(holder, _) | Awaited::Turn(holder, _) = waiter.awaited {
                let locked = Locked::Transaction(holder.pid);
                let mode = LockMode::Share;
                entries.push(LockEntry { locked, mode, pid: owner.pid, is_granted: false });
            }
        }
        entries
    }

    /// The backends that `pid` waits for. `None` stands for a prepared transaction.
    pub fn blockers_of(&self, pid: Pid) -> Vec<Option<Pid>> {
        let table = self.table.lock();
        let waiting = table.waiters.keys().filter(|owner| owner.pid == Some(pid));
        waiting.flat_map(|owner| table.blockers(*owner, false)).map(|it| it.pid).collect()
    }

    /// Says which transaction `session` is in.
    pub fn pair(&self, session: Owner, transaction: Option<Owner>) {
        let partners = &mut self.table.lock().partners;
        if let Some(earlier) = partners.remove(&session) {
            partners.remove(&earlier);
        }
        partners.extend(transaction.into_iter().flat_map(|now| [(session, now), (now, session)]));
    }

    /// Gives `owner` a lock without a look at who else has it.
    pub fn grant(&self, owner: Owner, target: &Target, mode: LockMode) {
        self.table.lock().locks.entry(target.clone()).or_default().held.push((owner, mode));
    }

    pub fn acquire(
        &self,
        owner: Owner,
        backend: &Arc<Backend>,
        target: &Target,
        mode: LockMode,
        wait: WaitPolicy,
    ) -> Result<()> {
        let mut table = self.table.lock();
        let lock = table.locks.entry(target.clone()).or_default();
        if lock.blockers(owner, mode, false).next().is_none() {
            lock.held.push((owner, mode));
            return Ok(());
        }
        if matches!(wait, WaitPolicy::NoWait) {
            return Err(Error::new(SqlState::LOCK_NOT_AVAILABLE, "could not obtain lock"));
        }
        lock.queue.push((owner, mode));
        let awaited = Awaited::Lock { target: target.clone(), mode, may_jump: false };
        let entered = table.enter(owner, Waiter { backend: backend.clone(), awaited });
        drop(table);
        let kind = if matches!(target, Target::Advisory(..)) { "advisory" } else { "relation" };
        let outcome = entered.map(wake).and_then(|()| {
            self.wait(backend, WaitEvent::new("Lock", kind), wait, |table| {
                let free = table.blockers(owner, false).is_empty();
                if let (true, Some(lock)) = (free, table.locks.get_mut(target)) {
                    lock.held.push((owner, mode));
                }
                free
            })
        });
        let mut table = self.table.lock();
        table.waiters.remove(&owner);
        if let Some(lock) = table.locks.get_mut(target) {
            lock.queue.retain(|(waiter, _)| *waiter != owner);
        }
        let behind = table.review(target);
        drop(table);
        wake(behind);
        outcome
    }

    fn wait(
        &self,
        backend: &Backend,
        event: WaitEvent,
        wait: WaitPolicy,
        mut done: impl FnMut(&mut State) -> bool,
    ) -> Result<()> {
        let deadline = if let WaitPolicy::Until(deadline) = wait { Some(deadline) } else { None };
        while !done(&mut self.table.lock()) {
            if deadline.is_some_and(|deadline| deadline <= world::now()) {
                return Err(Error::new(
                    SqlState::LOCK_NOT_AVAILABLE,
                    "canceling statement due to lock timeout",
                ));
            }
            backend.sleep(event, deadline)?;
        }
        Ok(())
    }

    /// Waits until `writer` next lets go of anything. `has_let_go` tells whether that has already
    /// happened, since the caller found the row taken.
    ///
    /// After a wait in a `queue`, others may be waiting for `owner`. If it does not then take the row, it
    /// must [pass its turn](Self::pass_turn).
    pub fn wait_for_writer(
        &self,
        owner: Owner,
        backend: &Arc<Backend>,
        (writer, queue): (Owner, Option<RowQueue>),
        has_let_go: impl Fn() -> bool,
        wait: WaitPolicy,
    ) -> Result<()> {
        let mut table = self.table.lock();
        if has_let_go() {
            return Ok(());
        }
        let entered = table.enter(
            owner,
            Waiter { backend: backend.clone(), awaited: Awaited::Owner(writer, queue) },
        );
        drop(table);
        let event = WaitEvent::new("Lock", "transactionid");
        let outcome = entered.map(wake).and_then(|()| {
            self.wait(backend, event, wait, |table| !table.waiters.contains_key(&owner))
        });
        self.table.lock().waiters.remove(&owner);
        outcome
    }

    /// Wakes whoever is next after `owner` in a row's queue.
    pub fn pass_turn(&self, owner: Owner) {
        self.release(owner, std::iter::empty());
    }

    /// Lets go of `locks`, and ends every wait for a row of `owner`.
    pub fn release(&self, owner: Owner, locks: impl Iterator<Item = (Target, LockMode)>) {
        let mut table = self.table.lock();
        let mut woken = table.end_row_waits(owner);
        for (target, mode) in locks {
            if let Some(lock) = table.locks.get_mut(&target) {
                lock.held.retain(|held| *held != (owner, mode));
            }
            woken.extend(table.review(&target));
        }
        drop(table);
        wake(woken);
    }
}
