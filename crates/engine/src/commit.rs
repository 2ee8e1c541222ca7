//! Committing on a primary: append, publish, wait for the flush and the standbys, become visible,
//! let go.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use wakeline_settings::SynchronousCommit;
use wakeline_types::sync::MutexGuard;
use wakeline_types::{Backend, CommitNo, Error, Latch, Lsn, Result, SqlState, WaitEvent, world};
use wakeline_wal::{Commit, Payload, Record, Turn};

use crate::Engine;
use crate::held::Held;
use crate::journal::Journal;
use crate::role_change::Term;
use crate::staged::Staged;
use crate::waiting::{Ended, Outcome, Waiting};

const FLUSHING: WaitEvent = WaitEvent::new("IO", "WalSync");
const AWAITING_STANDBYS: WaitEvent = WaitEvent::new("IPC", "SyncRep");

/// What a failover could take back from a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// It has only an id, so it waits for no standby.
    Nothing,
    /// Its answers rest on log that is no part of it, such as a sequence's reservation.
    EarlierLog,
    /// It has changes that become visible.
    Changes,
}

/// What a transaction hands over to be committed.
pub(crate) struct Committing<'a> {
    pub commit: Commit,
    /// Those that are in no chunk.
    pub changes: &'a [u8],
    pub staged: &'a Staged,
    pub held: Held,
    pub term: Term,
    pub level: SynchronousCommit,
    pub effect: Effect,
}

/// A record that has been appended and applied.
struct Awaited<'a> {
    end: Lsn,
    level: SynchronousCommit,
    effect: Effect,
    /// The locks of a commit, and the rows that stand for some of them.
    locks: Option<(Held, &'a Staged)>,
    turn: Option<Turn<'a>>,
}

fn answer(outcome: Outcome) -> Result<()> {
    match outcome {
        Outcome::Met => Ok(()),
        Outcome::Abandoned => Err(unresolved("this server is no longer the primary")),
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
        let Committing { mut commit, changes, staged, held, term, level, effect } = committing;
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
            Awaited { end, level, effect, locks: Some((held, staged)), turn },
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

    /// Back-pressure, for one who is about to commit changes at `level`. Nothing has been logged
    /// yet, so a wait that is cancelled here is an ordinary rollback.
    pub(crate) fn wait_for_room_to_commit(
        &self,
        level: SynchronousCommit,
        backend: &Backend,
    ) -> Result<()> {
        let has_room = || self.waiting.lock().has_room(level);
        if level > SynchronousCommit::Local && !has_room() {
            let notifiers = [&self.release.revealed];
            backend.wait_for(AWAITING_STANDBYS, &notifiers, || Ok(has_room().then_some(())))?;
        }
        Ok(())
    }

    pub fn may_await_replay(&self) -> bool {
        self.waiting.lock().has_awaited_replay
    }

    /// Waits as a commit would, and at least for the flush, for the log up to `end`. That is the
    /// end of the journal, and the last record there need not be a commit.
    pub(crate) fn await_record(
        &self,
        journal: MutexGuard<'_, Journal>,
        end: Lsn,
        level: SynchronousCommit,
        backend: &Backend,
    ) -> Result<()> {
        let level = level.max(SynchronousCommit::Local);
        let awaited = Awaited { end, level, effect: Effect::EarlierLog, locks: None, turn: None };
        self.await_durable(journal, awaited, backend)
    }

    /// It joins the queue under the lock that it was appended under, which keeps the queue in order.
    fn await_durable(
        &self,
        journal: MutexGuard<'_, Journal>,
        awaited: Awaited<'_>,
        backend: &Backend,
    ) -> Result<()> {
        let Awaited { end, level, effect, locks, turn } = awaited;
        let (held, staged) = locks.unzip();
        let awaits_standbys = journal.guards.quorum_since.is_some()
            && level > SynchronousCommit::Local
            && effect != Effect::Nothing;
        let mut queue = self.waiting.lock();
        let ticket = queue.join(Waiting {
            number: journal.last_commit,
            end,
            level,
            has_changes: effect == Effect::Changes,
            awaits_standbys,
            held,
            latch: backend.latch().clone(),
        });
        let is_first_to_await_replay = level == SynchronousCommit::RemoteApply
            && !std::mem::replace(&mut queue.has_awaited_replay, true);
        drop(queue);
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
            if let Some(outcome) = self.waiting.lock().outcome(ticket) {
                return answer(outcome);
            }
            if !awaits_standbys {
                // Not interruptible: the flush will come, so the client must not be told otherwise.
                backend.showing(FLUSHING, || backend.latch().wait(None));
            } else if let Err(interrupt) = backend.sleep(AWAITING_STANDBYS, None) {
                self.wal.wait_for_flush(end)?;
                let memory_bytes = staged.map_or(0, Staged::memory_bytes);
                let outcome = self.waiting.lock().cancel(ticket, memory_bytes);
                // A cancelled wait leaves the queue at once, unless it has changes to hide.
                self.reveal();
                return outcome.map_or_else(|| Err(unresolved(&interrupt.message)), answer);
            }
        }
    }

    /// Makes visible each commit whose level is met, and all before it, and releases their locks.
    pub(crate) fn reveal(&self) {
        let mut queue = self.waiting.lock();
        let Ended { visible, locks, clients } = queue.advance(self.wal.flushed());
        if let Some(visible) = visible {
            self.visible.fetch_max(visible.0, Ordering::AcqRel);
        }
        // Before any client can be answered, or its next statement could meet its own locks.
        locks.into_iter().for_each(|held| held.release(self));
        drop(queue);
        clients.iter().for_each(|latch| latch.set());
        self.release.revealed.notify();
        if !clients.is_empty() && !self.term().is_primary() {
            self.release.moved.notify();
        }
    }

    /// Once nothing more can commit and all is flushed: ends the waits that outlast `deadline`.
    pub(crate) fn settle_waiting_commits(&self, deadline: std::time::Instant) {
        let latch = Arc::<Latch>::default();
        let _subscription = self.release.moved.subscribe(&latch);
        self.reveal();
        while !self.waiting.lock().is_empty() && world::now() < deadline {
            latch.wait(Some(deadline));
        }
        let Ended { locks, clients, .. } = self.waiting.lock().abandon();
        locks.into_iter().for_each(|held| held.release(self));
        clients.iter().for_each(|latch| latch.set());
        // This wakes those who were waiting for room to commit.
        self.release.revealed.notify();
    }
}
