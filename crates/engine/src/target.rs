//! Recovery targets: where replay stops for good, however much more log there is.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use wakeline_settings::{RecoveryTarget, Settings, TargetAction, TargetTimeline};
use wakeline_store::Store;
use wakeline_timeline::SegmentSize;
use wakeline_types::{Error, Lsn, Notifier, Result, SqlState, SystemId, TimelineId};
use wakeline_wal::{Header, Record};

use crate::checkpoint::Checkpoint;
use crate::control::Control;
use crate::journal::Journal;
use crate::{Engine, Role};

/// What the settings asked of the recovery that began at start-up.
pub(crate) struct Goal {
    target: Option<RecoveryTarget>,
    inclusive: bool,
    /// The store is consistent from here on.
    consistent: Lsn,
    reached: AtomicBool,
    /// The settings mean nothing to a primary, nor to one that later becomes a standby again.
    over: AtomicBool,
}

/// What the target makes of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Apply,
    StopBefore,
    StopAfter,
}

impl Goal {
    pub fn new(settings: &Settings, role: Role, consistent: Lsn) -> Result<Goal> {
        Ok(Goal {
            target: settings.target()?,
            inclusive: settings.recovery_target_inclusive,
            consistent,
            reached: false.into(),
            over: (role == Role::Primary).into(),
        })
    }

    fn target(&self) -> Option<&RecoveryTarget> {
        self.target.as_ref().filter(|_| !self.over.load(Ordering::Acquire))
    }

    pub fn end(&self) {
        self.over.store(true, Ordering::Release);
        self.reached.store(false, Ordering::Release);
    }

    pub fn judge(&self, header: &Header, record: &Record, body: &[u8]) -> Verdict {
        use RecoveryTarget::*;
        let Some(target) = self.target() else { return Verdict::Apply };
        let at_target = if self.inclusive { Verdict::StopAfter } else { Verdict::StopBefore };
        match (target, record) {
            (Immediate, _) if header.end() >= self.consistent => Verdict::StopAfter,
            // A record can be a whole transaction, so a position between two takes only the first.
            (Position(position), _) if header.end() == *position => Verdict::StopAfter,
            (Position(position), _) if header.end() > *position => at_target,
            (Time(time), Record::Commit(commit))
                if commit.time > *time || commit.time == *time && !self.inclusive =>
            {
                Verdict::StopBefore
            }
            (Transaction(wanted), Record::Commit(commit)) if commit.xid.0 as u32 == *wanted => {
                at_target
            }
            (Transaction(wanted), Record::Abort { xid } | Record::RollbackPrepared { xid, .. })
                if xid.0 as u32 == *wanted =>
            {
                at_target
            }
            (Name(name), Record::RestorePoint) if name.as_bytes() == body => Verdict::StopAfter,
            _ => Verdict::Apply,
        }
    }

    /// A checkpoint taken here begins after the target's record, so it must remember the target.
    pub fn note_stop(&self, journal: &mut Journal) {
        journal.stopped_at = self.mark(journal.end);
    }

    fn mark(&self, position: Lsn) -> Option<(String, Lsn)> {
        let sense = if self.inclusive { "inclusive" } else { "exclusive" };
        self.target().map(|target| (format!("{target}, {sense}"), position))
    }

    fn too_early(&self, target: &RecoveryTarget) -> Error {
        let message = format!("the recovery target is before this data is consistent: {target}");
        Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail(format!("The data directory already holds the log up to {}.", self.consistent))
            .hint("Choose a later target, or restore an earlier base backup.")
    }
}

/// The log that a data directory must have before [`Engine::open`] can recover it.
#[derive(Clone, Copy, Debug)]
pub struct NeededLog {
    pub system: SystemId,
    pub size: SegmentSize,
    /// Where the log that failover slots need begins. They are invalidated without it.
    pub slots_from: Lsn,
    pub from: Lsn,
    pub to: Lsn,
}

impl Engine {
    /// For a directory that no engine has open.
    pub fn needed_log(directory: &Path) -> Result<NeededLog> {
        let (control, store) = (Control::read(directory)?, Store::open(directory)?);
        let journal = Checkpoint::of(&store)?.journal;
        let restarts = journal.failover_slots.values().filter_map(|slot| slot.restart_lsn);
        Ok(NeededLog {
            system: control.system,
            size: control.segment_size()?,
            slots_from: restarts.fold(journal.restart(), Lsn::min),
            from: journal.restart(),
            to: journal.end.max(store.high_water()?),
        })
    }

    /// Where this recovery is to stop.
    pub fn recovery_target(&self) -> Option<&RecoveryTarget> {
        self.goal.target()
    }

    /// Once this is true, nothing more is replayed. [`replay_notifier`](Self::replay_notifier) fires.
    pub fn at_recovery_target(&self) -> bool {
        self.goal.reached.load(Ordering::Acquire)
    }

    /// Which timeline a standby makes for.
    pub fn target_timeline(&self) -> TargetTimeline {
        match self.goal.over.load(Ordering::Acquire) {
            true => TargetTimeline::Latest,
            false => self.config.current().target_timeline(),
        }
    }

    pub(crate) fn require_wanted(&self, timeline: TimelineId) -> Result<()> {
        match self.target_timeline() {
            TargetTimeline::Latest => Ok(()),
            TargetTimeline::Numbered(wanted) if timeline <= wanted => Ok(()),
            _ => Err(Error::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!("the log goes on in timeline {timeline}, which is not this node's target"),
            )
            .hint("Set recovery_target_timeline to 'latest', and restart.")),
        }
    }

    /// Where a restart would begin to read, and what fires after each checkpoint.
    pub fn restart_point(&self) -> (Lsn, &Notifier) {
        (self.checkpoints.redo(), &self.checkpoints.finished)
    }

    /// Before any replay: the checkpoint itself may be at the target, or past it.
    pub(crate) fn compare_checkpoint_with_target(&self) -> Result<()> {
        let Some(target) = self.goal.target() else { return Ok(()) };
        let journal = self.journal.lock().clone();
        let (at, past) = match *target {
            _ if journal.stopped_at == self.goal.mark(journal.end) => (true, false),
            RecoveryTarget::Immediate => (journal.end >= self.goal.consistent, false),
            RecoveryTarget::Position(position) => (journal.end == position, journal.end > position),
            RecoveryTarget::Time(time) => {
                let unwanted = |last| last > time || last == time && !self.goal.inclusive;
                (false, journal.last_commit_time.is_some_and(unwanted))
            }
            RecoveryTarget::Transaction(_) | RecoveryTarget::Name(_) => (false, false),
        };
        match (at, past) {
            (true, _) => self.reach_target(journal.end),
            (_, true) => Err(self.goal.too_early(target)),
            _ => Ok(()),
        }
    }

    pub(crate) fn reach_target(&self, position: Lsn) -> Result<()> {
        let Some(target) = self.goal.target() else { return Ok(()) };
        if position < self.goal.consistent {
            return Err(self.goal.too_early(target));
        }
        tracing::info!("recovery has stopped at {position}, for {target}");
        let pause = self.config.current().recovery_target_action == TargetAction::Pause;
        self.replay.stand_at(position, pause, &self.goal.reached);
        self.replay.progress.notify();
        Ok(())
    }
}
