//! Recovery targets: where replay stops for good, however much more log there is. This module only
//! judges records, and does no I/O.

use wakeline_settings::{RecoveryTarget, Settings};
use wakeline_types::{Error, Lsn, Result};
use wakeline_wal::{Header, Record};

use crate::log::LogState;
use crate::role::wrong_state;

/// What the settings ask of the recovery that began at start-up.
pub(super) struct Target {
    pub point: RecoveryTarget,
    is_inclusive: bool,
    /// The store is consistent once replay has reached this position.
    consistent: Lsn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Apply,
    StopBefore,
    StopAfter,
}

impl Target {
    pub fn of(settings: &Settings, consistent: Lsn) -> Result<Option<Target>> {
        let is_inclusive = settings.recovery_target_inclusive;
        Ok(settings.target()?.map(|point| Target { point, is_inclusive, consistent }))
    }

    pub fn judge(&self, header: &Header, record: &Record, body: &[u8]) -> Verdict {
        use RecoveryTarget::*;
        let at_target = if self.is_inclusive { Verdict::StopAfter } else { Verdict::StopBefore };
        match (&self.point, record) {
            (Immediate, _) if header.end() >= self.consistent => Verdict::StopAfter,
            // One record can be a whole transaction, so a position between two takes only the first.
            (Position(position), _) if header.end() == *position => Verdict::StopAfter,
            (Position(position), _) if header.end() > *position => at_target,
            (Time(time), Record::Commit(commit))
                if commit.time > *time || commit.time == *time && !self.is_inclusive =>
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

    /// How a checkpoint names this target. A checkpoint that is taken at the stop begins after the
    /// target's record, so without the name a restart would replay past the target.
    pub fn name(&self) -> String {
        let sense = if self.is_inclusive { "inclusive" } else { "exclusive" };
        format!("{}, {sense}", self.point)
    }

    /// Whether the checkpoint that recovery starts from is at the target. It must not be past it.
    pub fn is_at(&self, checkpoint: &LogState) -> Result<bool> {
        if checkpoint.stopped_at == Some((self.name(), checkpoint.end)) {
            return Ok(true);
        }
        match self.point {
            RecoveryTarget::Immediate => Ok(checkpoint.end >= self.consistent),
            RecoveryTarget::Position(position) if checkpoint.end > position => {
                Err(self.too_early())
            }
            RecoveryTarget::Position(position) => Ok(checkpoint.end == position),
            RecoveryTarget::Time(time) => {
                let is_unwanted = |last| last > time || last == time && !self.is_inclusive;
                match checkpoint.last_commit_time.is_some_and(is_unwanted) {
                    true => Err(self.too_early()),
                    false => Ok(false),
                }
            }
            RecoveryTarget::Transaction(_) | RecoveryTarget::Name(_) => Ok(false),
        }
    }

    /// Refuses to stop where the store would hold parts of commits.
    pub fn require_consistent_at(&self, position: Lsn) -> Result<()> {
        if position < self.consistent { Err(self.too_early()) } else { Ok(()) }
    }

    fn too_early(&self) -> Error {
        wrong_state(format!(
            "the recovery target is before this data is consistent: {}",
            self.point
        ))
        .detail(format!("The data directory already holds the log up to {}.", self.consistent))
        .hint("Choose a later target, or restore an earlier base backup.")
    }
}
