//! Becoming a primary, and ceasing to be one, without a restart.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use wakeline_settings::WalLevel;
use wakeline_slots::SlotLog;
use wakeline_timeline::{ForkKind, History};
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId, Timestamp, random_u64, world};
use wakeline_wal::{Payload, Record};

use crate::Engine;
use crate::engine::halt;
use crate::replay::Replayer;

/// Counts the changes of role, and is odd on a primary. A transaction belongs to the term that it
/// began in, since the start-up record of any later one has aborted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Term(u64);

impl Term {
    pub fn is_primary(self) -> bool {
        self.0 % 2 == 1
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Promotion {
    /// Makes this promotion's line of history unlike any other's.
    pub id: u64,
    pub kind: ForkKind,
    /// The newest timeline known to be taken, here or elsewhere.
    pub newest_known: TimelineId,
}

/// How far a node has got as a standby.
#[derive(Clone, Copy, Debug)]
pub struct Recovered {
    pub received: Lsn,
    pub replayed: Lsn,
    pub last_commit_time: Option<Timestamp>,
}

impl Engine {
    /// A promoted node keeps its last answer. One that started as a primary has none.
    pub fn recovered(&self) -> Option<Recovered> {
        let now = Recovered {
            received: self.wal.flushed(),
            replayed: self.replayed(),
            last_commit_time: self.last_commit_time(),
        };
        if self.in_recovery() { Some(now) } else { *self.replay.at_promotion.lock() }
    }

    pub(crate) fn term(&self) -> Term {
        Term(self.term.load(Ordering::Acquire))
    }

    pub(crate) fn require_term(&self, term: Term) -> Result<()> {
        if term.is_primary() && term == self.term() {
            return Ok(());
        }
        Err(Error::new(SqlState::READ_ONLY_SQL_TRANSACTION, "this server is no longer the primary")
            .hint("Connect with target_session_attrs=read-write, and run the transaction again."))
    }

    /// Replays what has been received, forks a new timeline there, and takes writes. Nothing may
    /// be appending to the log. `committed` runs once no crash can undo the promotion; if anything
    /// fails from the fork on, the process stops, and the next start finishes or forgets it.
    pub fn promote(
        self: &Arc<Self>,
        promotion: Promotion,
        committed: impl FnOnce() -> Result<()>,
    ) -> Result<Arc<History>> {
        let _changing = self.changing_role.lock();
        self.require_standby()?;
        self.wal.wait_for_flush(self.wal.tip().end)?;
        self.finish_replay();
        *self.replay.at_promotion.lock() = self.recovered();
        let end = self.journal.lock().end;
        self.siblings.wait_for_reconnections(end);
        let forked =
            self.fork(promotion).and_then(|()| committed()).and_then(|()| self.begin_writing());
        forked.unwrap_or_else(|cause| halt(&cause));
        Ok(self.wal.segments().history())
    }

    /// Begins a new timeline at the end of the log that has been applied.
    pub(crate) fn fork(&self, promotion: Promotion) -> Result<()> {
        let tip = self.journal.lock().tip();
        let ours = self.wal.segments().history();
        let timeline = TimelineId(ours.timeline().max(promotion.newest_known).0 + 1);
        // A recovery target can lie before a fork that the log has already followed.
        let parent = ours.ancestor(ours.timeline_at(tip.end));
        let reason = promotion.kind.reason(promotion.id);
        let history = parent.as_ref().unwrap_or(&ours).forked(timeline, tip.end, reason);
        self.release.cut_back(tip.end);
        self.wal.fork(history, tip)
    }

    /// Follows the upstream onto the next timeline, whose fork must be the end of this log.
    pub fn follow_timeline(&self, history: History) -> Result<()> {
        let (tip, ours) = (self.wal.tip(), self.wal.segments().history());
        let continues = history.forks().last().is_some_and(|fork| {
            fork.position == tip.end && history.ancestor(fork.parent).as_ref() == Some(&ours)
        });
        if !continues {
            let message = format!(
                "timeline {} does not begin at the end of this node's log",
                history.timeline()
            );
            return Err(Error::new(SqlState::PROTOCOL_VIOLATION, message));
        }
        self.require_wanted(history.timeline())?;
        // After a failure the history file may or may not be there, and only a restart can tell.
        self.wal.fork(history, tip).unwrap_or_else(|cause| halt(&cause));
        self.replay.progress.notify();
        Ok(())
    }

    /// Ends recovery. The record is flushed before any commit, so no standby can miss a `wal_level`.
    pub(crate) fn begin_writing(self: &Arc<Self>) -> Result<()> {
        let logical = self.config.current().wal_level == WalLevel::Logical;
        let mut journal = self.journal.lock();
        self.append(
            &mut journal,
            &Record::Startup { id: random_u64(), logical },
            Payload::new(&[]),
        );
        self.log_roster(&mut journal);
        self.log_guards(&mut journal);
        self.log_end_of_archiving(&mut journal);
        self.goal.end();
        drop(journal);
        self.wal.wait_for_flush(self.wal.tip().end)?;
        self.slots.keep_failover_slots_in(Some(Arc::downgrade(self) as Weak<dyn SlotLog>));
        self.finish_startup()?;
        self.park_prepared()?;

        let journal = self.journal.lock();
        self.term.fetch_add(1, Ordering::AcqRel);
        self.in_recovery.store(false, Ordering::Release);
        drop(journal);
        self.announce_role();
        // A reload may have come since the guards were logged.
        self.apply_settings();
        Ok(())
    }

    /// Stops taking writes, and becomes a standby whose log is final until something appends to it.
    /// Open transactions can no longer write or commit.
    /// Commits that wait for a synchronous standby get `patience` more, and are then unresolved.
    pub fn demote(self: &Arc<Self>, patience: Duration) -> Result<()> {
        let _changing = self.changing_role.lock();
        self.require_primary()?;
        if let Err(cause) = self.slots.save_exactly() {
            tracing::warn!("could not save the replication slots: {cause}");
        }
        self.slots.keep_failover_slots_in(None);
        let mut journal = self.lock_journal();
        self.term.fetch_add(1, Ordering::AcqRel);
        let (end, last_commit) = (journal.end, journal.last_commit);
        // They can never commit, and the next primary's start-up record says so in the log.
        journal.abort_open();
        drop(journal);
        self.release_prepared();
        self.wal.wait_for_flush(end)?;
        self.settle_waiting_commits(world::now() + patience);
        self.visible.store(last_commit.0, Ordering::Release);
        let replayer = Replayer::at_end(self, end);
        self.in_recovery.store(true, Ordering::Release);
        self.announce_role();
        self.start_replay(replayer)
    }

    /// Undoes a [`demote`](Self::demote), on the same timeline. No other node may have been promoted.
    pub fn resume_writing(self: &Arc<Self>) -> Result<()> {
        let _changing = self.changing_role.lock();
        self.require_standby()?;
        self.finish_replay();
        self.begin_writing()
    }

    /// Wakes all whose waits depend on the role.
    pub(crate) fn announce_role(&self) {
        self.config.set_internal("in_hot_standby", if self.in_recovery() { "on" } else { "off" });
        [
            &self.reservations_changed,
            &self.replay.progress,
            &self.release.moved,
            self.config.changed(),
        ]
        .iter()
        .for_each(|each| each.notify());
    }
}
