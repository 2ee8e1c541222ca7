//! The queue of commits that are logged, but are not yet as durable as they asked to be. It decides
//! which of them become visible, and whose clients are answered.

use std::collections::VecDeque;
use std::sync::Arc;

use wakeline_feedback::Reached;
use wakeline_settings::SynchronousCommit;
use wakeline_types::sync::{Mutex, MutexGuard};
use wakeline_types::{CommitNo, Latch, Lsn, world};

use crate::held::Held;

/// A cancelled commit keeps its rows in memory, as their locks, until it is visible. No client is
/// left to bound their number, so new commits wait before they are logged once there are this many.
const CANCELLED_COMMITS_MAX: usize = 1000;
/// New commits also wait once the rows of the cancelled ones take this much memory.
const CANCELLED_BYTES_MAX: usize = 64 << 20;

/// Names one wait. Tickets ascend in the order of the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// A commit, or another record that a client is waiting for.
pub(crate) struct Waiting {
    /// The last commit that becomes visible together with this one.
    pub number: CommitNo,
    pub end: Lsn,
    pub level: SynchronousCommit,
    /// Whether it has changes for readers to see. Only then does it make earlier commits visible.
    pub has_changes: bool,
    /// This is fixed when it is logged: only a wait that began as one for standbys can be cancelled.
    pub awaits_standbys: bool,
    /// A commit keeps its locks until it is visible.
    pub held: Option<Held>,
    pub latch: Arc<Latch>,
}

struct Entry {
    ticket: Ticket,
    waiting: Waiting,
    /// Once its client has given up, this is the memory that its locks keep.
    cancelled_bytes: Option<usize>,
}

impl Entry {
    fn is_met(&self, flushed: Lsn, quorum: Option<Reached>) -> bool {
        let Waiting { end, level, awaits_standbys, .. } = self.waiting;
        // Nobody needs a cancelled wait that has no changes to keep out of sight.
        let is_needless = self.cancelled_bytes.is_some() && !self.waiting.has_changes;
        is_needless || end <= reached(level, flushed, quorum.filter(|_| awaits_standbys))
    }
}

/// How far the log is as durable as `level` asks.
fn reached(level: SynchronousCommit, flushed: Lsn, quorum: Option<Reached>) -> Lsn {
    match (level, quorum) {
        (SynchronousCommit::Off, _) => Lsn::MAX,
        (SynchronousCommit::Local, _) | (_, None) => flushed,
        (SynchronousCommit::RemoteWrite, Some(quorum)) => flushed.min(quorum.written),
        (SynchronousCommit::On, Some(quorum)) => flushed.min(quorum.flushed),
        (SynchronousCommit::RemoteApply, Some(quorum)) => flushed.min(quorum.replayed),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Met,
    /// This node stopped being a primary first.
    Abandoned,
}

/// What the caller must do, in this order, for the waits that have ended.
#[derive(Default)]
pub(crate) struct Ended {
    pub visible: Option<CommitNo>,
    pub locks: Vec<Held>,
    pub clients: Vec<Arc<Latch>>,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// These are in the order of their tickets.
    entries: VecDeque<Entry>,
    last_ticket: Ticket,
    /// This is `None` if there are no synchronous standbys.
    quorum: Option<Reached>,
    /// The last wait that had not ended when this node stopped being a primary.
    abandoned: Ticket,
    /// Whether any commit has been made with `remote_apply`.
    pub has_awaited_replay: bool,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn join(&mut self, waiting: Waiting) -> Ticket {
        self.last_ticket.0 += 1;
        let ticket = self.last_ticket;
        self.entries.push_back(Entry { ticket, waiting, cancelled_bytes: None });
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

    /// Notes that a client has given up, unless its wait has just ended. Returns that outcome.
    pub fn cancel(&mut self, ticket: Ticket, memory_bytes: usize) -> Option<Outcome> {
        if let Some(place) = self.place_of(ticket) {
            self.entries[place].cancelled_bytes = Some(memory_bytes);
        }
        self.outcome(ticket)
    }

    /// Whether a commit at `level` may be logged now. The cancelled commits that have reached that
    /// level are not counted, because the new one may well be met, and then makes them visible.
    pub fn has_room(&self, level: SynchronousCommit) -> bool {
        let reached = reached(level, Lsn::MAX, self.quorum);
        let ahead = self.entries.iter().rev().take_while(|entry| entry.waiting.end > reached);
        let cancelled = ahead.filter_map(|entry| entry.cancelled_bytes);
        cancelled.clone().count() < world::threshold(CANCELLED_COMMITS_MAX)
            && cancelled.sum::<usize>() < world::threshold(CANCELLED_BYTES_MAX)
    }

    /// Makes visible each commit whose level is met, and all before it. A client is answered only
    /// when its own level is met.
    pub fn advance(&mut self, flushed: Lsn) -> Ended {
        let quorum = self.quorum;
        let is_met = |entry: &Entry| entry.is_met(flushed, quorum);
        let last_revealing =
            self.entries.iter().rposition(|entry| entry.waiting.has_changes && is_met(entry));
        let mut visible_count = last_revealing.map_or(0, |place| place + 1);
        let hides_nothing = |entry: &&Entry| is_met(entry) || entry.waiting.held.is_none();
        visible_count += self.entries.range(visible_count..).take_while(hides_nothing).count();

        let mut ended = Ended::default();
        // Each entry is taken from the front, and put at the back if it stays.
        for place in 0..self.entries.len() {
            let mut entry = self.entries.pop_front().expect("the entries were counted");
            let is_visible = place < visible_count;
            let leaves = is_met(&entry) || is_visible && entry.cancelled_bytes.is_some();
            if is_visible {
                ended.visible = ended.visible.max(Some(entry.waiting.number));
            } else if leaves && let Some(passed) = self.entries.back_mut() {
                // An empty commit has passed one that waits, and must become visible with it.
                passed.waiting.number = entry.waiting.number;
            }
            if is_visible || leaves {
                ended.locks.extend(entry.waiting.held.take());
            }
            if leaves {
                ended.clients.push(entry.waiting.latch);
            } else {
                self.entries.push_back(entry);
            }
        }
        ended
    }

    /// Ends every wait without an answer, because this node is no longer a primary.
    pub fn abandon(&mut self) -> Ended {
        self.quorum = None;
        let mut ended = Ended::default();
        for entry in self.entries.drain(..) {
            self.abandoned = entry.ticket;
            ended.locks.extend(entry.waiting.held);
            ended.clients.push(entry.waiting.latch);
        }
        ended
    }
}

#[derive(Default)]
pub(crate) struct WaitingCommits(Mutex<Queue>);

impl WaitingCommits {
    pub fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.lock()
    }

    pub fn await_quorum(&self, awaited: bool) {
        let quorum = &mut self.0.lock().quorum;
        *quorum = awaited.then(|| quorum.unwrap_or_default());
    }

    /// Returns whether the quorum has moved.
    pub fn reach(&self, now: Reached) -> bool {
        let Some(quorum) = &mut self.0.lock().quorum else { return false };
        let before = *quorum;
        *quorum = Reached {
            written: before.written.max(now.written),
            flushed: before.flushed.max(now.flushed),
            replayed: before.replayed.max(now.replayed),
        };
        *quorum != before
    }
}
