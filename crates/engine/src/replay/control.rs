//! What other threads can ask of replay: to pause, to stop at a target, or to follow a timeline.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use wakeline_settings::{Config, RecoveryTarget, TargetAction, TargetTimeline};
use wakeline_slots::Slots;
use wakeline_timeline::History;
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Lsn, Notifier, Result, SqlState, TimelineId, Timestamp};
use wakeline_wal::{Tip, Wal};

use super::target::Target;
use crate::halt::halt;
use crate::log::Log;
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::role::{Role, RoleState, wrong_state};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PauseState {
    #[default]
    Running,
    Requested,
    Paused,
}

/// How far a node has got as a standby.
#[derive(Clone, Copy, Debug)]
pub struct Recovered {
    pub received: Lsn,
    pub replayed: Lsn,
    pub last_commit_time: Option<Timestamp>,
}

pub struct ReplayControl {
    config: Arc<Config>,
    role: Arc<RoleState>,
    wal: Arc<Wal>,
    log: Arc<Log>,
    slots: Arc<Slots>,
    positions: Arc<LogPositions>,
    pause: Mutex<PauseState>,
    /// This mirrors `pause != Running`, so that the test before each record takes no lock.
    is_pausing: AtomicBool,
    pause_changed: Notifier,
    /// Tells the replayer to apply all that there is, despite any pause or delay, and then to end.
    is_finishing: AtomicBool,
    target: Option<Target>,
    is_at_target: AtomicBool,
    /// The recovery settings mean nothing to a primary, even once it has become a standby again.
    has_been_primary: AtomicBool,
    at_promotion: Mutex<Option<Recovered>>,
}

impl ReplayControl {
    /// The log must still be at the last checkpoint. `role` is the one that the engine opens in.
    pub(crate) fn new(parts: &Parts, role: Role) -> Result<ReplayControl> {
        let checkpoint_end = parts.log.state().end;
        let consistent = checkpoint_end.max(parts.store.high_water());
        Ok(ReplayControl {
            config: parts.config.clone(),
            role: parts.role.clone(),
            wal: parts.wal.clone(),
            log: parts.log.clone(),
            slots: parts.slots.clone(),
            positions: parts.positions.clone(),
            pause: Mutex::default(),
            is_pausing: false.into(),
            pause_changed: Notifier::default(),
            is_finishing: false.into(),
            target: Target::of(&parts.config.current(), consistent)?,
            is_at_target: false.into(),
            has_been_primary: (role == Role::Primary).into(),
            at_promotion: Mutex::default(),
        })
    }

    /// A promoted node keeps its last answer. A node that started as a primary has none.
    pub fn recovered(&self) -> Option<Recovered> {
        if !self.role.in_recovery() {
            return *self.at_promotion.lock();
        }
        Some(Recovered {
            received: self.wal.flushed(),
            replayed: self.positions.replayed(),
            last_commit_time: self.log.last_commit_time(),
        })
    }

    pub(crate) fn note_promotion(&self) {
        let recovered = self.recovered();
        *self.at_promotion.lock() = recovered;
    }

    /// Pauses or resumes replay. The log is still received.
    pub fn pause(&self, pause: bool) -> Result<()> {
        self.role.require_standby()?;
        self.set_pause(pause);
        Ok(())
    }

    fn set_pause(&self, pause: bool) {
        let mut state = self.pause.lock();
        *state = match *state {
            _ if !pause => PauseState::Running,
            PauseState::Running => PauseState::Requested,
            pausing => pausing,
        };
        self.is_pausing.store(pause, Ordering::Release);
        drop(state);
        self.pause_changed.notify();
    }

    pub fn pause_state(&self) -> Result<PauseState> {
        self.role.require_standby()?;
        Ok(*self.pause.lock())
    }

    /// Fires after replay is paused or resumed.
    pub fn pause_changed(&self) -> &Notifier {
        &self.pause_changed
    }

    /// The replayer asks this between records. A pause that was requested then counts as begun.
    pub(super) fn must_stand_still(&self) -> bool {
        if self.is_pausing.load(Ordering::Acquire) && !self.is_finishing() {
            let mut state = self.pause.lock();
            if *state != PauseState::Running {
                *state = PauseState::Paused;
                return true;
            }
        }
        self.is_at_target()
    }

    pub(super) fn is_finishing(&self) -> bool {
        self.is_finishing.load(Ordering::Acquire)
    }

    /// Tells the replayer to apply all that is flushed, and to end.
    pub(crate) fn finish(&self) {
        self.is_finishing.store(true, Ordering::Release);
        self.set_pause(false);
    }

    /// Prepares for a new replayer, which runs until [`finish`](Self::finish) is called.
    pub(crate) fn begin(&self) {
        self.is_finishing.store(false, Ordering::Release);
    }

    pub(super) fn target(&self) -> Option<&Target> {
        self.target.as_ref().filter(|_| !self.has_been_primary.load(Ordering::Acquire))
    }

    /// Where this recovery is to stop.
    pub fn recovery_target(&self) -> Option<&RecoveryTarget> {
        self.target().map(|target| &target.point)
    }

    /// Once this is true, nothing more is replayed. The replay notifier fires when it becomes so.
    pub fn is_at_target(&self) -> bool {
        self.is_at_target.load(Ordering::Acquire)
    }

    pub(super) fn stop_at_target(&self, target: &Target, position: Lsn) -> Result<()> {
        target.require_consistent_at(position)?;
        tracing::info!("recovery has stopped at {position}, for {}", target.point);
        let pauses = self.config.current().recovery_target_action == TargetAction::Pause;
        // In this order, and under this lock, whoever sees the position replayed also sees that the
        // target is reached, and whoever sees that also sees the pause.
        let mut state = self.pause.lock();
        self.is_at_target.store(true, Ordering::Release);
        self.positions.set_replayed(position);
        if pauses && !self.is_finishing() {
            *state = PauseState::Paused;
            self.is_pausing.store(true, Ordering::Release);
        }
        drop(state);
        self.positions.notifiers().replay.notify();
        Ok(())
    }

    /// Puts the recovery settings out of force, because the node is becoming a primary.
    pub(crate) fn end_recovery(&self) {
        self.has_been_primary.store(true, Ordering::Release);
        self.is_at_target.store(false, Ordering::Release);
    }

    /// Which timeline a standby makes for.
    pub fn target_timeline(&self) -> TargetTimeline {
        match self.has_been_primary.load(Ordering::Acquire) {
            true => TargetTimeline::Latest,
            false => self.config.current().target_timeline(),
        }
    }

    /// Follows the upstream onto the next timeline, whose fork must be the end of this node's log.
    pub fn follow_timeline(&self, history: History) -> Result<()> {
        let tip = self.wal.tip();
        let ours = self.wal.segments().history();
        let timeline = history.timeline();
        let continues = history.forks().last().is_some_and(|fork| {
            fork.position == tip.end && history.ancestor(fork.parent).as_ref() == Some(&ours)
        });
        if !continues {
            let message =
                format!("timeline {timeline} does not begin at the end of this node's log");
            return Err(Error::new(SqlState::PROTOCOL_VIOLATION, message));
        }
        self.require_wanted(timeline)?;
        // After a failure the history file may or may not be there, and only a restart can tell.
        self.wal.fork(history, tip).unwrap_or_else(|cause| halt(&cause));
        self.positions.notifiers().replay.notify();
        Ok(())
    }

    /// Finds the record that ends at `position`, if the log can be cut there while the engine runs.
    /// That is so in a group, unless this node applied the later log itself, as a primary.
    pub fn cuttable_at(&self, position: Lsn) -> Result<Option<Tip>> {
        let _hold = self.slots.hold_log();
        let mut tip = self.log.state().tip();
        if self.positions.may_apply_up_to() > position {
            return Ok(None);
        }
        let mut reader = self.wal.reader();
        while tip.end < position {
            tip = reader.header(tip.end)?.tip();
        }
        Ok((tip.end == position).then_some(tip))
    }

    fn require_wanted(&self, timeline: TimelineId) -> Result<()> {
        match self.target_timeline() {
            TargetTimeline::Latest => Ok(()),
            TargetTimeline::Numbered(wanted) if timeline <= wanted => Ok(()),
            _ => Err(wrong_state(format!(
                "the log goes on in timeline {timeline}, which is not this node's target"
            ))
            .hint("Set recovery_target_timeline to 'latest', and restart.")),
        }
    }
}
