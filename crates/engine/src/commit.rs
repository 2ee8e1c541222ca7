//! Committing on a primary: append, publish, wait for the flush and the standbys, become visible,
//! let go.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use wakeline_feedback::Reached;
use wakeline_settings::SynchronousCommit;
use wakeline_types::sync::{Mutex, MutexGuard};
use wakeline_types::{Backend, CommitNo, Error, Latch, Lsn, Result, SqlState, WaitEvent, world};
use wakeline_wal::{Commit, Payload, Record, Turn};

use crate::Engine;
use crate::held::Held;
use crate::journal::Journal;
use crate::role_change::Term;
use crate::staged::Staged;

const FLUSHING: WaitEvent = WaitEvent::new("IO", "WalSync");

/// What a transaction hands over to be committed.
pub(crate) struct Committing<'a> {
    pub commit: Commit,
    /// Those that are in no chunk.
    pub changes: &'a [u8],
    pub staged: &'a Staged,
    pub held: Held,
    pub term: Term,
    pub level: SynchronousCommit,
    pub was_prepared: bool,
}

/// A record that has just been appended and applied.
struct Awaited<'a> {
    end: Lsn,
    level: SynchronousCommit,
    empty: bool,
    held: Option<Held>,
    turn: Option<Turn<'a>>,
}

/// A commit that is in the log and the store, but is not yet as durable as it asked to be.
struct Waiting {
    /// For a record that is no commit, the last one before it.
    number: CommitNo,
    end: Lsn,
    level: SynchronousCommit,
    /// It changed nothing, so it neither waits for standbys nor makes earlier commits visible.
    empty: bool,
    /// Fixed when it is logged: only a wait that began as one for standbys can be interrupted.
    awaits_standbys: bool,
    /// Until it is visible.
    held: Option<Held>,
    latch: Arc<Latch>,
}

impl Waiting {
    fn is_met(&self, flushed: Lsn, quorum: Option<Reached>) -> bool {
        let reached = match (self.level, quorum.filter(|_| self.awaits_standbys)) {
            (SynchronousCommit::Off, _) => Lsn::MAX,
            (SynchronousCommit::Local, _) | (_, None) => flushed,
            (SynchronousCommit::RemoteWrite, Some(quorum)) => flushed.min(quorum.written),
            (SynchronousCommit::On, Some(quorum)) => flushed.min(quorum.flushed),
            (SynchronousCommit::RemoteApply, Some(quorum)) => flushed.min(quorum.replayed),
        };
        self.end <= reached
    }
}

#[derive(Default)]
struct Queue {
    /// In commit order.
    commits: VecDeque<Waiting>,
    /// `None` if there are no synchronous standbys.
    quorum: Option<Reached>,
    /// The end of the last commit that was still waiting when this node stopped being a primary.
    abandoned: Lsn,
    /// Whether any commit has been made with `remote_apply`.
    has_awaited_replay: bool,
}

#[derive(Default)]
pub(crate) struct WaitingCommits(Mutex<Queue>);

impl WaitingCommits {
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

    /// `None` while the commit waits.
    fn outcome(&self, end: Lsn) -> Option<Result<()>> {
        let queue = self.0.lock();
        if queue.commits.binary_search_by_key(&end, |commit| commit.end).is_ok() {
            return None;
        }
        Some(if end <= queue.abandoned {
            Err(unresolved("this server is no longer the primary"))
        } else {
            Ok(())
        })
    }
}

/// Never a success, and never a plain error, which a client would take for a rollback.
fn unresolved(why: &str) -> Error {
    Error::new(
        SqlState::TRANSACTION_RESOLUTION_UNKNOWN,
        "the wait for a synchronous standby was ended",
    )
    .detail(format!(
        "The transaction has committed here, but a failover could take it back. The cause: {why}."
    ))
    .hint("Connect again, and look whether it took effect before repeating it.")
    .fatal()
}

impl Engine {
    /// Numbers the commit, and returns once it is as durable as it asks, and visible.
    pub(crate) fn commit(&self, committing: Committing<'_>, backend: &Backend) -> Result<()> {
        let Committing { mut commit, changes, staged, held, term, level, was_prepared } =
            committing;
        let moves_origin = commit.origin.as_ref().is_some_and(|origin| origin.position.is_some());
        let empty =
            changes.is_empty() && commit.chunks.is_empty() && !moves_origin && !was_prepared;
        let body = Payload::new(changes);
        let mut journal = self.journal.lock();
        if let Err(error) = self.require_term(term) {
            drop(journal);
            held.release(self);
            return Err(error);
        }
        let number = CommitNo(self.next_number.fetch_add(1, Ordering::AcqRel));
        commit.number = number;
        let record = Record::Commit(commit);
        let turn = (level > SynchronousCommit::Off).then(|| self.wal.take_turn()).flatten();
        let header = self.wal.append_with(&record, body);
        let aftermath = self.apply(&mut journal, &header, &record, Some(staged));
        let end = header.end();
        let outcome = self.await_durable(
            journal,
            Awaited { end, level, empty, held: Some(held), turn },
            backend,
        );
        // What follows a commit cannot be undone, so a crash must not undo the commit.
        if !aftermath.is_empty() {
            self.wal.wait_for_flush(end)?;
        }
        // The commit stands whatever becomes of this, and the next start repeats it.
        if let Err(cause) = self.finish_commit(aftermath) {
            tracing::warn!("could not drop the slots of a dropped database: {cause}");
        }
        outcome
    }

    pub fn may_await_replay(&self) -> bool {
        self.waiting.0.lock().has_awaited_replay
    }

    /// Waits as a commit would, and at least for the flush, for a record that is no commit.
    pub(crate) fn await_record(
        &self,
        journal: MutexGuard<'_, Journal>,
        end: Lsn,
        level: SynchronousCommit,
        backend: &Backend,
    ) -> Result<()> {
        let level = level.max(SynchronousCommit::Local);
        self.await_durable(
            journal,
            Awaited { end, level, empty: false, held: None, turn: None },
            backend,
        )
    }

    /// It joins the queue under the lock that it was appended under, which keeps the queue in order.
    fn await_durable(
        &self,
        journal: MutexGuard<'_, Journal>,
        awaited: Awaited<'_>,
        backend: &Backend,
    ) -> Result<()> {
        let Awaited { end, level, empty, held, turn } = awaited;
        let (number, latch) = (journal.last_commit, backend.latch().clone());
        let awaits_standbys =
            journal.guards.quorum_since.is_some() && level > SynchronousCommit::Local && !empty;
        let waiting = Waiting { number, end, level, empty, awaits_standbys, held, latch };
        let is_first_to_await_replay = {
            let queue = &mut *self.waiting.0.lock();
            queue.commits.push_back(waiting);
            level == SynchronousCommit::RemoteApply
                && !std::mem::replace(&mut queue.has_awaited_replay, true)
        };
        drop(journal);
        if is_first_to_await_replay {
            // The senders pass that on.
            self.release.moved.notify();
        }

        if let Some(turn) = turn {
            backend.showing(FLUSHING, || self.flush_in_turn(turn));
        } else if level == SynchronousCommit::Off || self.wal.flushed() >= end {
            // The flusher may have passed `end` before this commit was in the queue.
            self.reveal();
        }
        self.request_checkpoint_if_due();
        loop {
            if let Some(outcome) = self.waiting.outcome(end) {
                return outcome;
            }
            if !awaits_standbys {
                // Not interruptible: the flush will come, so the client must not be told otherwise.
                backend.showing(FLUSHING, || backend.latch().wait(None));
            } else if let Err(interrupt) = backend.sleep(WaitEvent::new("IPC", "SyncRep"), None) {
                self.wal.wait_for_flush(end)?;
                let outcome = self.waiting.outcome(end);
                return outcome.unwrap_or_else(|| Err(unresolved(&interrupt.message)));
            }
        }
    }

    /// Makes visible each commit whose level is met, and all before it, and releases their locks.
    /// A client is answered only when its own level is met.
    pub(crate) fn reveal(&self) {
        let mut guard = self.waiting.0.lock();
        let (flushed, quorum, commits) = (self.wal.flushed(), guard.quorum, &mut guard.commits);
        let met = |commit: &Waiting| commit.is_met(flushed, quorum);
        let mut count = commits
            .iter()
            .rposition(|commit| !commit.empty && met(commit))
            .map_or(0, |index| index + 1);
        count += commits
            .range(count..)
            .take_while(|commit| met(commit) || commit.held.is_none())
            .count();
        if let Some(last) = count.checked_sub(1) {
            self.visible.fetch_max(commits[last].number.0, Ordering::AcqRel);
        }
        let (mut locks, mut answered, mut index) = (Vec::new(), Vec::new(), 0);
        commits.retain_mut(|commit| {
            locks.extend(commit.held.take_if(|_| index < count));
            index += 1;
            if met(commit) {
                locks.extend(commit.held.take());
                answered.push(commit.latch.clone());
            }
            !met(commit)
        });
        // Before any client can be answered, or its next statement could meet its own locks.
        locks.into_iter().for_each(|held| held.release(self));
        drop(guard);
        answered.iter().for_each(|latch| latch.set());
        self.release.revealed.notify();
        if !answered.is_empty() && !self.term().is_primary() {
            self.release.moved.notify();
        }
    }

    /// Once nothing more can commit and all is flushed: ends the waits that outlast `deadline`.
    pub(crate) fn settle_waiting_commits(&self, deadline: std::time::Instant) {
        let latch = Arc::<Latch>::default();
        let _subscription = self.release.moved.subscribe(&latch);
        self.reveal();
        while !self.waiting.0.lock().commits.is_empty() && world::now() < deadline {
            latch.wait(Some(deadline));
        }
        let mut queue = self.waiting.0.lock();
        let abandoned = std::mem::take(&mut queue.commits);
        (queue.quorum, queue.abandoned) =
            (None, abandoned.back().map_or(queue.abandoned, |last| last.end));
        drop(queue);
        for commit in abandoned {
            commit.held.into_iter().for_each(|held| held.release(self));
            commit.latch.set();
        }
    }
}
