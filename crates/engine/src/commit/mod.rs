//! Committing on a primary: appending the record, flushing it with those of other commits, waiting
//! for the synchronous standbys, and then making the commit visible and releasing its locks.

mod gathering;
mod queue;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use wakeline_feedback::Reached;
use wakeline_settings::SynchronousCommit;
use wakeline_types::sync::{LockRank, Mutex, RankedMutex};
use wakeline_types::{Backend, Error, Latch, Lsn, Result, SqlState, WaitEvent, world};
use wakeline_wal::{Commit, FlushLeader, Payload, Wal};

use self::gathering::{Gathering, is_crowd};
use self::queue::{CommitQueue, Ended, Outcome, Ticket, Waiter};
use crate::backlog::Load;
use crate::checkpoint_trigger::CheckpointTrigger;
use crate::early_standbys::EarlyStandbys;
use crate::halt::{HaltOnPanic, halt};
use crate::lock::{HeldLocks, LockManager};
use crate::log::{Appender, Log};
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::post_apply::PostApply;
use crate::role::{RoleState, WritePermit};
use crate::staged::Staged;

const FLUSHING: WaitEvent = WaitEvent::new("IO", "WalSync");
pub(crate) const AWAITING_STANDBYS: WaitEvent = WaitEvent::new("IPC", "SyncRep");
/// Each time the flushed log has grown by this much, the disk and the backlog are looked at.
const GROWTH_STEP_BYTES: u64 = 1 << 20;

/// What a failover could take back from a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// The transaction has only an id, so it waits for no standby.
    Nothing,
    /// Its answers rest on log that is no part of it, such as a sequence's reservation.
    EarlierLog,
    /// It has changes that become visible.
    Changes,
}

/// Whether a commit may return before it is durable, as a [`PendingCommit`](crate::PendingCommit).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CommitWait {
    #[default]
    Blocking,
    /// On an idle log the caller flushes and waits, which is quicker than waking the flusher.
    DeferredIfBusy,
    Deferred,
}

/// What a transaction hands over to be committed.
pub(crate) struct CommitRequest<'a> {
    pub commit: Commit,
    /// The encoded changes that are in no chunk.
    pub changes: &'a [u8],
    pub staged: &'a Staged,
    pub locks: HeldLocks,
    pub permit: WritePermit,
    pub level: SynchronousCommit,
    pub effect: Effect,
    pub wait: CommitWait,
}

/// A record that has been appended and applied, and that its client waits for.
struct Appended<'a> {
    end: Lsn,
    level: SynchronousCommit,
    effect: Effect,
    /// A commit's locks, and its rows, which are their own locks.
    locks: Option<(HeldLocks, &'a Staged)>,
    /// Present if the log was idle, so that this client flushes it and wakes no other thread.
    leader: Option<FlushLeader<'a>>,
}

/// A place in the queue.
#[derive(Clone, Copy)]
pub(crate) struct Queued {
    ticket: Ticket,
    end: Lsn,
    awaits_standbys: bool,
    /// What the commit's rows go on taking if its client gives up.
    memory_bytes: usize,
}

impl Queued {
    pub fn event(self) -> WaitEvent {
        if self.awaits_standbys { AWAITING_STANDBYS } else { FLUSHING }
    }
}

pub struct Commits {
    role: Arc<RoleState>,
    wal: Arc<Wal>,
    log: Arc<Log>,
    positions: Arc<LogPositions>,
    early_standbys: Arc<EarlyStandbys>,
    locks: Arc<LockManager>,
    checkpoint_trigger: Arc<CheckpointTrigger>,
    post_apply: Arc<PostApply>,
    queue: RankedMutex<CommitQueue<HeldLocks, Arc<Latch>>>,
    /// No other lock is taken while this is held.
    gathering: Mutex<Gathering>,
    /// Wakes the flusher when it has gathered enough commits.
    gathered: Latch,
    last_crowded: AtomicU64,
    has_seen_remote_apply: AtomicBool,
    replayed_by_majority: AtomicU64,
}

impl Commits {
    pub(crate) fn new(
        parts: &Parts,
        locks: Arc<LockManager>,
        checkpoint_trigger: Arc<CheckpointTrigger>,
        post_apply: Arc<PostApply>,
    ) -> Commits {
        Commits {
            role: parts.role.clone(),
            wal: parts.wal.clone(),
            log: parts.log.clone(),
            positions: parts.positions.clone(),
            early_standbys: parts.early_standbys.clone(),
            locks,
            checkpoint_trigger,
            post_apply,
            queue: RankedMutex::new(LockRank::CommitQueue, CommitQueue::new()),
            gathering: Mutex::default(),
            gathered: Latch::default(),
            last_crowded: 0.into(),
            has_seen_remote_apply: false.into(),
            replayed_by_majority: 0.into(),
        }
    }

    /// Whether any commit has asked for `remote_apply`. Until then, standbys need not report their
    /// replay promptly.
    pub fn may_await_replay(&self) -> bool {
        self.has_seen_remote_apply.load(Ordering::Acquire)
    }

    /// The end of the last commit that found many others waiting for standbys.
    pub fn last_crowded(&self) -> Lsn {
        Lsn(self.last_crowded.load(Ordering::Relaxed))
    }

    /// Back-pressure, for a client that is about to commit. Nothing has been logged yet, so a wait
    /// that is cancelled here is an ordinary rollback.
    pub(crate) fn wait_for_room(
        &self,
        effect: Effect,
        level: SynchronousCommit,
        load: impl FnOnce() -> Load,
        backend: &Backend,
    ) -> Result<()> {
        let has_room = || self.queue.lock().has_room(level);
        if effect == Effect::Changes && level > SynchronousCommit::Local && !has_room() {
            let notifiers = [&self.positions.notifiers().visible];
            backend.wait_for(AWAITING_STANDBYS, &notifiers, || Ok(has_room().then_some(())))?;
        }
        self.checkpoint_trigger.admit(load, backend)?;
        self.wal.wait_for_room()
    }

    /// Returns once the commit is as durable as it asks, and visible, unless it leaves that wait to
    /// the caller.
    pub(crate) fn commit(
        &self,
        request: CommitRequest<'_>,
        backend: &Backend,
    ) -> Result<Option<Queued>> {
        let CommitRequest { commit, changes, staged, locks, permit, level, effect, wait } = request;
        let body = Payload::new(changes);
        let mut appender = match self.log.appender(permit) {
            Ok(appender) => appender,
            Err(error) => {
                locks.release(&self.locks);
                return Err(error);
            }
        };
        // While other commits wait for standbys the node is busy, even if its own log is idle.
        let may_lead = level > SynchronousCommit::Off
            && wait != CommitWait::Deferred
            && self.queue.lock().is_empty();
        let leader = may_lead.then(|| self.wal.try_lead_flush()).flatten();
        let (header, post_commit) = appender.append_commit(commit, body, staged);
        let end = header.end();
        let is_deferred =
            wait != CommitWait::Blocking && leader.is_none() && post_commit.is_empty();
        let appended = Appended { end, level, effect, locks: Some((locks, staged)), leader };
        let queued = self.join_queue(appender, appended, backend);
        if is_deferred {
            return Ok(Some(queued));
        }
        let outcome = self.await_outcome(queued, backend);

        // Flush the commit before dropping its slots and sequence counters. A crash could otherwise
        // lose the commit and keep those drops.
        if !post_commit.is_empty() {
            self.wal.wait_for_flush(end)?;
        }
        // The commit stands even if this fails, and the next start repeats the drops.
        if let Err(cause) = self.post_apply.after_commit(post_commit) {
            tracing::warn!("could not drop the slots of a dropped database: {cause}");
        }
        outcome.map(|()| None)
    }

    /// Waits as a commit would for all the log so far, and at least for its flush. The last record
    /// need not be a commit.
    pub(crate) fn await_log(
        &self,
        appender: Appender<'_>,
        level: SynchronousCommit,
        backend: &Backend,
    ) -> Result<()> {
        let appended = Appended {
            end: appender.end_of_log(),
            level: level.max(SynchronousCommit::Local),
            effect: Effect::EarlierLog,
            locks: None,
            leader: None,
        };
        self.await_outcome(self.join_queue(appender, appended, backend), backend)
    }

    /// The wait joins the queue before the WAL insert lock is released, so the queue is in the
    /// order of the log.
    fn join_queue(
        &self,
        appender: Appender<'_>,
        appended: Appended<'_>,
        backend: &Backend,
    ) -> Queued {
        let Appended { end, level, effect, locks, leader } = appended;
        let (locks, staged) = locks.unzip();
        let config = appender.sync_config;
        let awaits_standbys = effect != Effect::Nothing
            && (config.in_force().quorum && level > SynchronousCommit::Local
                || config.needs_majority() && level > SynchronousCommit::Off);
        let mut queue = self.queue.lock();
        let ticket = queue.join(Waiter {
            number: appender.last_commit,
            end,
            level,
            has_changes: effect == Effect::Changes,
            awaits_standbys,
            locks,
            client: backend.latch().clone(),
        });
        let counts = queue.counts(self.wal.flushed());
        let has_gathered = counts.is_some_and(|counts| self.gathering.lock().note_commit(counts));
        if counts.is_some_and(|counts| is_crowd(counts.waiting)) {
            self.last_crowded.store(end.0, Ordering::Relaxed);
        }
        drop((queue, appender));
        if has_gathered {
            self.gathered.set();
        }
        if level == SynchronousCommit::RemoteApply
            && !self.has_seen_remote_apply.swap(true, Ordering::AcqRel)
        {
            // This wakes the senders, which tell their standbys to report replay from now on.
            self.positions.notifiers().release.notify();
        }

        if let Some(leader) = leader {
            backend.showing(FLUSHING, || self.flush_as(leader));
        } else if level == SynchronousCommit::Off || self.wal.flushed() >= end {
            // The flusher may have passed `end` before this commit was in the queue.
            self.release_waiters();
        }
        self.checkpoint_trigger.request_if_due();
        let memory_bytes = staged.filter(|_| awaits_standbys).map_or(0, Staged::memory_bytes);
        Queued { ticket, end, awaits_standbys, memory_bytes }
    }

    pub(crate) fn await_outcome(&self, queued: Queued, backend: &Backend) -> Result<()> {
        loop {
            if let Some(outcome) = self.outcome(queued, backend) {
                return outcome;
            }
            let deadline = queued.awaits_standbys.then(|| backend.wake_by(None)).flatten();
            backend.showing(queued.event(), || backend.latch().wait(deadline));
        }
    }

    /// Returns `None` while the wait goes on. The backend's latch is set when that may have changed.
    pub(crate) fn outcome(&self, queued: Queued, backend: &Backend) -> Option<Result<()>> {
        if let Some(outcome) = self.queue.lock().outcome(queued.ticket) {
            return Some(answer(outcome));
        }
        // A wait for the local flush alone cannot be cancelled: the flush will come, and the commit
        // with it.
        let interrupt = queued.awaits_standbys.then(|| backend.check())?.err()?;
        Some(self.give_up(queued, &interrupt))
    }

    fn give_up(&self, queued: Queued, interrupt: &Error) -> Result<()> {
        self.wal.wait_for_flush(queued.end)?;
        let outcome = self.queue.lock().cancel(queued.ticket, queued.memory_bytes);
        // A cancelled wait leaves the queue at once, unless it has changes to hide.
        self.release_waiters();
        outcome.map_or_else(|| Err(unresolved(&interrupt.message)), answer)
    }

    /// Makes visible each commit whose level is met, and all before it, and wakes their clients.
    pub(crate) fn release_waiters(&self) {
        let mut queue = self.queue.lock();
        queue.note_majority(self.majority());
        let Ended { visible, locks, clients } = queue.step(self.wal.flushed());
        if let Some(visible) = visible {
            self.positions.make_visible(visible);
        }
        self.gathering.lock().note_answers(queue.oldest_ticket(), world::now);
        // The locks go while the queue is still locked. A client that saw its outcome earlier
        // could find its next statement blocked by its own last transaction.
        for held in locks {
            held.release(&self.locks);
        }
        drop(queue);
        clients.iter().for_each(|client| client.set());
        self.positions.notifiers().visible.notify();
        if !clients.is_empty() && self.role.permit().is_none() {
            // A demotion is waiting in `drain`.
            self.positions.notifiers().release.notify();
        }
    }

    fn majority(&self) -> Option<Reached> {
        let flushed = Some(self.positions.committed()).filter(|end| *end != Lsn::MAX)?;
        let replayed = Lsn(self.replayed_by_majority.load(Ordering::Acquire));
        Some(Reached { written: flushed, flushed, replayed })
    }

    /// Ends the waits that a majority has now satisfied.
    pub(crate) fn note_majority(&self, replayed: Lsn) {
        self.replayed_by_majority.fetch_max(replayed.0, Ordering::AcqRel);
        if !self.queue.lock().is_empty() {
            self.release_waiters();
        }
    }

    /// Says whether there are synchronous standbys to wait for.
    pub(crate) fn await_quorum(&self, is_awaited: bool) {
        self.queue.lock().await_quorum(is_awaited);
    }

    /// Ends the waits that the synchronous standbys have now satisfied.
    pub(crate) fn note_quorum(&self, reached: Reached) {
        let has_moved = self.queue.lock().note_quorum(reached);
        if has_moved {
            self.release_waiters();
        }
    }

    /// For a demotion, once all is flushed: lets the waiting commits hear from their standbys until
    /// `deadline`, and then tells their clients that the outcome is unknown.
    pub(crate) fn drain(&self, deadline: Instant) {
        let latch = Arc::<Latch>::default();
        let _subscription = self.positions.notifiers().release.subscribe(&latch);
        self.release_waiters();
        while !self.queue.lock().is_empty() && world::now() < deadline {
            latch.wait(Some(deadline));
        }
        let Ended { locks, clients, .. } = self.queue.lock().abandon();
        for held in locks {
            held.release(&self.locks);
        }
        clients.iter().for_each(|client| client.set());
        // This wakes the clients in `wait_for_room`.
        self.positions.notifiers().visible.notify();
    }

    /// The flusher's thread. It flushes whatever no group commit leader does.
    pub(crate) fn run_flusher(&self) {
        while self.wal.wait_for_appends() {
            self.gather();
            self.flush();
        }
    }

    /// Waits for more commits, if [`Gathering`] expects some.
    fn gather(&self) {
        let mut queue = self.queue.lock();
        let Some(counts) = queue.counts(self.wal.flushed()) else { return };
        let patience = self.gathering.lock().plan(counts);
        if let Some(deadline) = patience.map(|patience| world::now() + patience) {
            drop(queue);
            while self.gathering.lock().is_waiting() && world::now() < deadline {
                self.gathered.wait(Some(deadline));
            }
            queue = self.queue.lock();
        }
        self.gathering.lock().note_flush(queue.last_ticket(), world::now());
    }

    /// Flushes the log on the thread of the group commit leader.
    pub fn flush_as(&self, _leader: FlushLeader<'_>) {
        let _all_or_halt = HaltOnPanic;
        self.flush();
    }

    fn flush(&self) {
        if let Err(cause) = self.wal.flush(|flushed| self.announce(flushed)) {
            self.early_standbys.note_failed_sync();
            halt(&cause);
        }
    }

    fn announce(&self, Range { start, end }: Range<Lsn>) {
        let notifiers = self.positions.notifiers();
        self.release_waiters();
        if !self.role.in_recovery() {
            notifiers.release.notify();
        }
        let size = self.wal.segments().size();
        if size.segment_of(start) != size.segment_of(end) {
            notifiers.segments.notify();
        }
        if start.0 / GROWTH_STEP_BYTES != end.0 / GROWTH_STEP_BYTES {
            notifiers.growth.notify();
            self.checkpoint_trigger.request_if_due();
        }
    }
}

fn answer(outcome: Outcome) -> Result<()> {
    match outcome {
        Outcome::Met => Ok(()),
        Outcome::Abandoned => Err(unresolved("this server is no longer the primary")),
    }
}

/// The error ends the connection, because a client would take an ordinary error for a rollback.
fn unresolved(cause: &str) -> Error {
    let message = "the wait for a synchronous standby was ended";
    Error::new(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, message)
        .detail(format!(
            "The transaction has committed here, but a failover could take it back. The cause: {cause}."
        ))
        .hint("Connect again, and look whether it took effect before repeating it.")
        .fatal()
}
