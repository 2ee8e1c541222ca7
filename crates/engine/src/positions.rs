//! The positions that threads publish to each other, and the notifiers that announce them.
//!
//! Always `redo <= checkpoint_end <= applied <= flushed`, and `released <= applied`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use wakeline_feedback::{Confirmed, Release, SyncConfig, SyncWait};
use wakeline_timeline::History;
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::world::Safeguard;
use wakeline_types::{
    Backend, CommitNo, Error, Latch, Lsn, Notifier, Result, SqlState, WaitEvent, world,
};
use wakeline_wal::Wal;

use crate::role::RoleState;

/// How often a wait for the majority looks whether its backend has been interrupted.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

pub struct LogPositions {
    role: Arc<RoleState>,
    wal: Arc<Wal>,
    replayed: AtomicU64,
    visible: AtomicU64,
    redo: AtomicU64,
    checkpoint_end: AtomicU64,
    release: RankedMutex<Release>,
    /// This mirrors the release's `needs_majority`, so that a node outside a group takes no lock.
    needs_majority: AtomicBool,
    /// The end of this node's first record as a group's leader, or zero while it is none.
    leading_from: AtomicU64,
    flushed_at_start: Lsn,
    notifiers: Notifiers,
}

/// A waiter subscribes to a notifier before it reads the position, so that it misses no change.
#[derive(Default)]
pub struct Notifiers {
    /// The applied or the released position may have moved.
    pub release: Notifier,
    /// The replayed position has moved, or the timeline or the role has changed.
    pub replay: Notifier,
    /// The committed position has moved, or this node has stopped leading its group.
    pub committed: Notifier,
    /// A checkpoint has finished.
    pub checkpoint: Notifier,
    /// A segment has been filled, or old segments have been freed.
    pub segments: Notifier,
    /// A primary has made commits visible.
    pub(crate) visible: Notifier,
    /// A standby has replayed a horizon.
    pub(crate) horizon: Notifier,
    /// About another megabyte of log has been flushed.
    pub(crate) growth: Notifier,
}

impl LogPositions {
    /// The positions begin at zero, until the last checkpoint has been noted.
    pub(crate) fn new(role: Arc<RoleState>, wal: Arc<Wal>, release: Release) -> LogPositions {
        LogPositions {
            role,
            flushed_at_start: wal.flushed(),
            wal,
            replayed: 0.into(),
            visible: 0.into(),
            redo: 0.into(),
            checkpoint_end: 0.into(),
            needs_majority: release.config().needs_majority().into(),
            leading_from: 0.into(),
            release: RankedMutex::new(LockRank::Release, release),
            notifiers: Notifiers::default(),
        }
    }

    pub fn notifiers(&self) -> &Notifiers {
        &self.notifiers
    }

    /// The end of the last record that replay has applied.
    pub fn replayed(&self) -> Lsn {
        Lsn(self.replayed.load(Ordering::Acquire))
    }

    pub(crate) fn set_replayed(&self, position: Lsn) {
        self.replayed.store(position.0, Ordering::Release);
    }

    /// How far the log can be decoded. On a standby the log must be replayed as well as flushed,
    /// because decoding needs the catalog that replay builds.
    pub fn applied(&self) -> Lsn {
        if self.role.in_recovery() { self.replayed() } else { self.wal.flushed() }
    }

    /// The last commit that a new snapshot sees.
    pub fn visible(&self) -> CommitNo {
        CommitNo(self.visible.load(Ordering::Acquire))
    }

    /// Lets new snapshots see `commit` and all before it.
    pub(crate) fn make_visible(&self, commit: CommitNo) {
        self.visible.fetch_max(commit.0, Ordering::AcqRel);
    }

    /// Where recovery would begin to read the log.
    pub fn redo(&self) -> Lsn {
        Lsn(self.redo.load(Ordering::Acquire))
    }

    /// The end of the log that the last checkpoint covers.
    pub(crate) fn checkpoint_end(&self) -> Lsn {
        Lsn(self.checkpoint_end.load(Ordering::Acquire))
    }

    pub(crate) fn note_checkpoint(&self, redo: Lsn, end: Lsn) {
        assert!(self.redo() <= redo && redo <= end, "the redo position never moves back");
        self.redo.store(redo.0, Ordering::Release);
        self.checkpoint_end.store(end.0, Ordering::Release);
    }

    /// How far a consumer may read, if it waits for the standbys that `wait` names.
    pub fn released(&self, wait: SyncWait) -> Lsn {
        // The applied position is read first. A new wait is in force before any log after its
        // record counts as applied, so this order cannot release that log too early.
        let applied = self.applied();
        if !Safeguard::ReleaseCheck.stands() {
            return applied;
        }
        self.release.lock().released(applied, wait)
    }

    /// Which standbys the primary waits for, according to the log that is applied here.
    pub fn sync_waits(&self) -> SyncWait {
        self.release.lock().config().in_force()
    }

    pub(crate) fn set_sync_config(&self, config: SyncConfig) {
        let mut release = self.release.lock();
        release.set_config(config);
        self.needs_majority.store(config.needs_majority(), Ordering::Release);
        drop(release);
        self.notifiers.committed.notify();
    }

    /// Whether the log that is applied here belongs to a group with more than one voter.
    pub fn needs_majority(&self) -> bool {
        self.needs_majority.load(Ordering::Acquire)
    }

    /// How far a majority of the group is known to have the log, so that no election can cut it.
    /// Outside a group this is [`Lsn::MAX`].
    pub fn committed(&self) -> Lsn {
        if self.needs_majority() { self.release.lock().committed() } else { Lsn::MAX }
    }

    /// How far replay and checkpoints may go. The store never holds what an election could cut, so
    /// a member that loses one needs no base backup.
    pub(crate) fn may_apply_up_to(&self) -> Lsn {
        if Safeguard::ApplyCommitted.stands() { self.committed() } else { Lsn::MAX }
    }

    /// Whether this is a member that has yet to replay log which it had before its last start. It
    /// replays that only when a primary has said that it is committed.
    pub fn is_replaying_old_log(&self) -> bool {
        self.needs_majority() && self.applied() < self.flushed_at_start.min(self.wal.flushed())
    }

    /// Passes on a `refusal` that rests on `history`, or tells the client to try again if an election
    /// could still undo its last fork. The refused position may then be on the surviving branch.
    pub fn unless_fork_is_provisional(&self, history: &History, refusal: Error) -> Error {
        let is_uncommitted =
            history.forks().last().is_some_and(|it| it.position >= self.committed());
        let is_outdated = *self.wal.segments().history() != *history;
        if !(self.role.in_recovery() && self.needs_majority() && (is_uncommitted || is_outdated)) {
            return refusal;
        }
        let message = format!("no majority has confirmed timeline {} yet", history.timeline());
        Error::new(SqlState::CANNOT_CONNECT_NOW, message).hint("Try again, or try another server.")
    }

    /// Takes the log up to `end` as committed, on other evidence than a majority's reports.
    pub fn assume_committed(&self, end: Lsn) {
        self.confirm(Confirmed { by_majority: end, ..Confirmed::default() });
    }

    /// The end of the first record that this node wrote as the leader of its group, if it is that.
    pub fn leading_from(&self) -> Option<Lsn> {
        Lsn(self.leading_from.load(Ordering::Acquire)).nonzero()
    }

    pub(crate) fn start_leading(&self, first_record: Lsn) {
        self.leading_from.store(first_record.0, Ordering::Release);
    }

    /// Stops counting what the members confirm, and ends every wait for them. It never blocks.
    pub fn stop_leading(&self) {
        self.leading_from.store(0, Ordering::Release);
        self.notifiers.committed.notify();
    }

    /// Waits until the log up to `end` is committed. It fails unless this node leads until then.
    pub(crate) fn await_majority(&self, end: Lsn, backend: Option<&Backend>) -> Result<()> {
        // The backend's own latch is left alone, since the checkpointer needs its wake-ups.
        let latch = Arc::<Latch>::default();
        let _subscription = self.notifiers.committed.subscribe(&latch);
        while self.committed() < end {
            if self.leading_from().is_none() {
                let message = "a majority of the members has not confirmed the log";
                return Err(Error::new(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, message)
                    .hint("Try again when the group has elected a primary."));
            }
            let wait = || latch.wait(Some(world::now() + INTERRUPT_INTERVAL));
            match backend {
                None => wait(),
                Some(backend) => {
                    backend.check()?;
                    backend.showing(WaitEvent::new("IPC", "SyncRep"), wait);
                }
            }
        }
        Ok(())
    }

    pub fn confirmed(&self) -> Confirmed {
        self.release.lock().confirmed()
    }

    /// Notes how far the awaited standbys have flushed. The positions must be in this node's log.
    pub fn confirm(&self, confirmed: Confirmed) {
        let mut release = self.release.lock();
        let before = release.confirmed().by_majority;
        let has_moved = release.confirm(confirmed);
        drop(release);
        if has_moved {
            self.notifiers.release.notify();
        }
        if confirmed.by_majority > before {
            self.notifiers.committed.notify();
            let size = self.wal.segments().size();
            if size.segment_of(before) != size.segment_of(confirmed.by_majority) {
                // The archiver takes only committed segments.
                self.notifiers.segments.notify();
            }
        }
    }

    pub(crate) fn fork_at(&self, fork: Lsn) {
        self.release.lock().fork_at(fork);
    }
}
