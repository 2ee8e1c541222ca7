//! The queue of commits that are logged, but are not yet as durable as they asked to be.
//!
//! It decides which commits become visible, and whose clients are answered. It does no I/O, and
//! knows nothing of the `Locks` and `Client` that it holds for each commit and hands back.

use std::collections::VecDeque;

use wakeline_feedback::Reached;
use wakeline_settings::SynchronousCommit;
use wakeline_types::{CommitNo, Lsn, world};

/// A cancelled commit keeps its rows in memory, as their locks, until it is visible. No client is
/// left to bound their number, so new commits wait before they are logged once there are this many.
const CANCELLED_COMMITS_MAX: usize = 1000;
/// New commits also wait once the rows of the cancelled ones take this much memory.
const CANCELLED_BYTES_MAX: usize = 64 << 20;

/// Names one wait. Tickets ascend in the order of the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

/// How many waits are in the queue.
#[derive(Clone, Copy)]
pub(super) struct Counts {
    pub waiting: usize,
    /// Those of them that the next flush is to take.
    pub unflushed: usize,
}

/// A commit, or another record that a client is waiting for.
pub(super) struct Waiter<Locks, Client> {
    /// The last commit that becomes visible together with this record.
    pub number: CommitNo,
    pub end: Lsn,
    pub level: SynchronousCommit,
    /// Only a commit with changes for readers to see makes earlier commits visible with it.
    pub has_changes: bool,
    /// This is fixed when the record is logged. Only a wait for standbys can be cancelled.
    pub awaits_standbys: bool,
    /// A commit keeps its locks until it is visible.
    pub locks: Option<Locks>,
    pub client: Client,
}

struct Entry<Locks, Client> {
    ticket: Ticket,
    waiter: Waiter<Locks, Client>,
    /// Once the client has given up, this is the memory that the commit's locks keep.
    cancelled_bytes: Option<usize>,
}

impl<Locks, Client> Entry<Locks, Client> {
    fn is_met(&self, flushed: Lsn, standbys: Standbys) -> bool {
        let Waiter { end, level, awaits_standbys, has_changes, .. } = self.waiter;
        // Nobody needs a cancelled wait that has no changes to keep out of sight.
        let is_needless = self.cancelled_bytes.is_some() && !has_changes;
        let awaited = if awaits_standbys { standbys } else { Standbys::default() };
        is_needless || end <= awaited.durable_end(level, flushed)
    }
}

/// How far the standbys that commits wait for have got. `None` means that there are none such.
#[derive(Clone, Copy, Default)]
struct Standbys {
    /// Those of `synchronous_standby_names`.
    quorum: Option<Reached>,
    /// A majority of a group's voters.
    majority: Option<Reached>,
}

impl Standbys {
    /// How far the log is as durable as `level` asks.
    ///
    /// In a group, every level but `off` waits for the majority's flush. An election could take back
    /// a commit that is flushed on the primary alone, which no crash of a lone server does.
    fn durable_end(self, level: SynchronousCommit, flushed: Lsn) -> Lsn {
        let of = |standbys: Option<Reached>, position: fn(Reached) -> Lsn| {
            standbys.map_or(Lsn::MAX, position)
        };
        let committed = flushed.min(of(self.majority, |it| it.flushed));
        match level {
            SynchronousCommit::Off => Lsn::MAX,
            SynchronousCommit::Local => committed,
            SynchronousCommit::RemoteWrite => committed.min(of(self.quorum, |it| it.written)),
            SynchronousCommit::On => committed.min(of(self.quorum, |it| it.flushed)),
            SynchronousCommit::RemoteApply => committed
                .min(of(self.quorum, |it| it.replayed))
                .min(of(self.majority, |it| it.replayed)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// The record is as durable as its level asks.
    Met,
    /// This node stopped being a primary first.
    Abandoned,
}

/// What the caller must do for the waits that have ended, in the order of these fields.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Ended<Locks, Client> {
    /// The commit to make visible, with all before it.
    pub visible: Option<CommitNo>,
    /// The locks to release.
    pub locks: Vec<Locks>,
    /// The clients to wake.
    pub clients: Vec<Client>,
}

impl<Locks, Client> Ended<Locks, Client> {
    const NONE: Self = Ended { visible: None, locks: Vec::new(), clients: Vec::new() };
}

pub(super) struct CommitQueue<Locks, Client> {
    /// The entries are in the order of their tickets.
    entries: VecDeque<Entry<Locks, Client>>,
    last_ticket: Ticket,
    standbys: Standbys,
    /// The last wait that had not ended when this node stopped being a primary.
    abandoned: Ticket,
}

impl<Locks, Client> CommitQueue<Locks, Client> {
    pub fn new() -> Self {
        let first = Ticket::default();
        CommitQueue {
            entries: VecDeque::new(),
            last_ticket: first,
            standbys: Standbys::default(),
            abandoned: first,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn last_ticket(&self) -> Ticket {
        self.last_ticket
    }

    pub fn oldest_ticket(&self) -> Option<Ticket> {
        self.entries.front().map(|entry| entry.ticket)
    }

    /// Returns `None` unless the last commit waits for standbys.
    pub fn counts(&self, flushed: Lsn) -> Option<Counts> {
        self.entries.back().filter(|last| last.waiter.awaits_standbys)?;
        let waiting = self.entries.len();
        let unflushed = waiting - self.entries.partition_point(|entry| entry.waiter.end <= flushed);
        Some(Counts { waiting, unflushed })
    }

    /// Says whether there are synchronous standbys. If not, waits for them end at the local flush.
    pub fn await_quorum(&mut self, is_awaited: bool) {
        self.standbys.quorum = is_awaited.then(|| self.standbys.quorum.unwrap_or_default());
    }

    /// Notes how far the synchronous standbys have got. Returns whether that is further than before.
    pub fn note_quorum(&mut self, reached: Reached) -> bool {
        let Some(before) = self.standbys.quorum else { return false };
        self.standbys.quorum = Some(Reached {
            written: before.written.max(reached.written),
            flushed: before.flushed.max(reached.flushed),
            replayed: before.replayed.max(reached.replayed),
        });
        self.standbys.quorum != Some(before)
    }

    /// Notes how far a majority has got, or with `None` that commits wait for none.
    pub fn note_majority(&mut self, reached: Option<Reached>) {
        self.standbys.majority = reached;
    }

    pub fn join(&mut self, waiter: Waiter<Locks, Client>) -> Ticket {
        let is_in_order = self.entries.back().is_none_or(|last| last.waiter.end <= waiter.end);
        assert!(is_in_order, "waits join the queue in the order of the log");
        self.last_ticket.0 += 1;
        let ticket = self.last_ticket;
        self.entries.push_back(Entry { ticket, waiter, cancelled_bytes: None });
        ticket
    }

    fn place_of(&self, ticket: Ticket) -> Option<usize> {
        self.entries.binary_search_by_key(&ticket, |entry| entry.ticket).ok()
    }

    /// Returns `None` while the wait goes on.
    pub fn outcome(&self, ticket: Ticket) -> Option<Outcome> {
        match self.place_of(ticket) {
            Some(_) => None,
            None if ticket <= self.abandoned => Some(Outcome::Abandoned),
            None => Some(Outcome::Met),
        }
    }

    /// Notes that a client has given up. If its wait has just ended, this returns the outcome.
    pub fn cancel(&mut self, ticket: Ticket, memory_bytes: usize) -> Option<Outcome> {
        if let Some(place) = self.place_of(ticket) {
            self.entries[place].cancelled_bytes = Some(memory_bytes);
        }
        self.outcome(ticket)
    }

    /// Whether a commit at `level` may be logged now. The cancelled commits that have reached that
    /// level are not counted, because the new one may well be met, and then makes them visible.
    pub fn has_room(&self, level: SynchronousCommit) -> bool {
        let reached = self.standbys.durable_end(level, Lsn::MAX);
        let ahead = self.entries.iter().rev().take_while(|entry| entry.waiter.end > reached);
        let cancelled = ahead.filter_map(|entry| entry.cancelled_bytes);
        cancelled.clone().count() < world::threshold(CANCELLED_COMMITS_MAX)
            && cancelled.sum::<usize>() < world::threshold(CANCELLED_BYTES_MAX)
    }

    /// Makes visible each commit whose level is met, and all before it. A client is answered only
    /// when its own level is met.
    pub fn step(&mut self, flushed: Lsn) -> Ended<Locks, Client> {
        let standbys = self.standbys;
        let is_met = |entry: &Entry<_, _>| entry.is_met(flushed, standbys);
        let last_met_change =
            self.entries.iter().rposition(|entry| entry.waiter.has_changes && is_met(entry));
        let mut visible_count = last_met_change.map_or(0, |place| place + 1);
        let hides_nothing = |entry: &&Entry<_, _>| is_met(entry) || entry.waiter.locks.is_none();
        visible_count += self.entries.range(visible_count..).take_while(hides_nothing).count();

        let mut ended = Ended::NONE;
        // Each entry is taken from the front, and put at the back if it stays.
        for place in 0..self.entries.len() {
            let mut entry = self.entries.pop_front().expect("the entries were counted");
            let is_visible = place < visible_count;
            let leaves = is_met(&entry) || is_visible && entry.cancelled_bytes.is_some();
            if is_visible {
                ended.visible = ended.visible.max(Some(entry.waiter.number));
            } else if leaves && let Some(passed) = self.entries.back_mut() {
                // An empty commit has passed one that waits, and must become visible with it.
                passed.waiter.number = entry.waiter.number;
            }
            if is_visible || leaves {
                ended.locks.extend(entry.waiter.locks.take());
            }
            if leaves {
                ended.clients.push(entry.waiter.client);
            } else {
                self.entries.push_back(entry);
            }
        }
        ended
    }

    /// Ends every wait without success, because this node is no longer a primary.
    pub fn abandon(&mut self) -> Ended<Locks, Client> {
        self.standbys = Standbys::default();
        let mut ended = Ended::NONE;
        for entry in self.entries.drain(..) {
            self.abandoned = entry.ticket;
            ended.locks.extend(entry.waiter.locks);
            ended.clients.push(entry.waiter.client);
        }
        ended
    }
}

#[cfg(test)]
mod tests {
    use wakeline_settings::SynchronousCommit::{Local, On, RemoteApply};

    use super::*;

    /// Commit `n` ends at position `n`, and its locks and its client are both called `n`.
    type Queue = CommitQueue<u64, u64>;

    fn synchronous() -> Queue {
        let mut queue = Queue::new();
        queue.await_quorum(true);
        queue
    }

    fn commit(n: u64, level: SynchronousCommit) -> Waiter<u64, u64> {
        Waiter {
            number: CommitNo(n),
            end: Lsn(n),
            level,
            has_changes: true,
            awaits_standbys: level > Local,
            locks: Some(n),
            client: n,
        }
    }

    fn flushed_on_standby(n: u64) -> Reached {
        Reached { written: Lsn(n), flushed: Lsn(n), replayed: Lsn::ZERO }
    }

    fn ended(visible: u64, locks: &[u64], clients: &[u64]) -> Ended<u64, u64> {
        Ended { visible: Some(CommitNo(visible)), locks: locks.into(), clients: clients.into() }
    }

    #[test]
    fn a_commit_is_hidden_and_keeps_its_locks_until_it_is_flushed_here_and_on_the_quorum() {
        let mut queue = synchronous();
        let ticket = queue.join(commit(1, On));
        assert_eq!(queue.step(Lsn(1)), Ended::NONE);
        assert!(queue.note_quorum(flushed_on_standby(1)));
        assert_eq!(queue.step(Lsn::ZERO), Ended::NONE);
        assert_eq!(queue.outcome(ticket), None);
        assert_eq!(queue.step(Lsn(1)), ended(1, &[1], &[1]));
        assert_eq!(queue.outcome(ticket), Some(Outcome::Met));
    }

    #[test]
    fn a_later_commit_makes_an_earlier_one_visible_but_does_not_answer_its_client() {
        let mut queue = synchronous();
        let slow = queue.join(commit(1, RemoteApply));
        queue.join(commit(2, Local));
        assert_eq!(queue.step(Lsn(2)), ended(2, &[1, 2], &[2]));
        assert_eq!(queue.outcome(slow), None);
    }

    #[test]
    fn an_empty_commit_passes_a_waiting_one_and_becomes_visible_with_it() {
        let mut queue = synchronous();
        queue.join(commit(1, On));
        queue.join(Waiter { has_changes: false, ..commit(2, Local) });
        assert_eq!(queue.step(Lsn(2)), Ended { visible: None, ..ended(0, &[2], &[2]) });
        queue.note_quorum(flushed_on_standby(1));
        assert_eq!(queue.step(Lsn(2)), ended(2, &[1], &[1]));
    }

    #[test]
    fn cancelled_commits_stay_hidden_and_hold_back_new_ones_once_they_are_large() {
        let mut queue = synchronous();
        let ticket = queue.join(commit(1, On));
        assert_eq!(queue.cancel(ticket, CANCELLED_BYTES_MAX), None);
        assert_eq!(queue.step(Lsn(1)), Ended::NONE);
        assert!(!queue.has_room(On));
        queue.note_quorum(flushed_on_standby(1));
        assert!(queue.has_room(On));
    }

    #[test]
    fn waits_end_when_no_standby_is_synchronous_any_more() {
        let mut queue = synchronous();
        queue.join(commit(1, On));
        queue.await_quorum(false);
        assert_eq!(queue.step(Lsn(1)), ended(1, &[1], &[1]));
    }

    #[test]
    fn a_demotion_never_lets_a_waiting_commit_succeed() {
        let mut queue = synchronous();
        let ticket = queue.join(commit(1, On));
        assert_eq!(queue.abandon(), Ended { visible: None, ..ended(0, &[1], &[1]) });
        assert_eq!(queue.outcome(ticket), Some(Outcome::Abandoned));
    }
}
