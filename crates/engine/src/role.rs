//! The engine's role, and the permit without which nothing can be appended to the log.

use std::sync::atomic::{AtomicU64, Ordering};

use wakeline_types::sync::{LockRank, RankedGuard, RankedMutex};
use wakeline_types::{Error, Result, SqlState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Primary,
    Standby,
}

/// The phases that an engine passes through, always in this order and round again. Every engine
/// begins as a standby, since recovery is replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The engine replays the log and appends nothing.
    Standby,
    /// The engine logs the records that a primary begins with. Clients still see a standby.
    Promoting,
    Primary,
    /// Nothing more can be appended, but commits that were logged may still be acknowledged.
    Demoting,
}

const PHASES: [Phase; 4] = [Phase::Standby, Phase::Promoting, Phase::Primary, Phase::Demoting];

/// Counts the times that this process has been a primary. It is not saved, and is no Raft term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RoleEpoch(u64);

/// The right to append to the log, for one epoch. A standby cannot get a permit.
///
/// A transaction keeps the permit that it began with. The start-up record of any later epoch aborts
/// that transaction, so a demotion need not wait for any client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WritePermit(RoleEpoch);

/// The one record of the engine's role.
pub struct RoleState {
    /// The number of phases that have ended, which gives both the epoch and the phase.
    steps: AtomicU64,
    changing: RankedMutex<()>,
}

impl RoleState {
    pub(crate) fn new() -> RoleState {
        RoleState { steps: 0.into(), changing: RankedMutex::new(LockRank::EngineRole, ()) }
    }

    fn read(&self) -> (RoleEpoch, Phase) {
        let steps = self.steps.load(Ordering::Acquire);
        let cycle = PHASES.len() as u64;
        (RoleEpoch(steps / cycle), PHASES[(steps % cycle) as usize])
    }

    /// Moves on to `next`. The caller holds the WAL insert lock, so that no append races with this.
    pub(crate) fn enter(&self, next: Phase) {
        self.steps.fetch_add(1, Ordering::AcqRel);
        assert_eq!(self.read().1, next, "the phases of a role come in order");
    }

    /// Keeps the role from changing for as long as the guard lives.
    pub(crate) fn hold(&self) -> RankedGuard<'_, ()> {
        self.changing.lock()
    }

    /// Returns a permit if clients may write now.
    pub(crate) fn permit(&self) -> Option<WritePermit> {
        let (epoch, phase) = self.read();
        (phase == Phase::Primary).then_some(WritePermit(epoch))
    }

    /// Returns the permit of the epoch that is beginning, ahead of any client.
    pub(crate) fn early_permit(&self) -> WritePermit {
        let (epoch, phase) = self.read();
        assert_eq!(phase, Phase::Promoting, "only a promotion writes ahead of the clients");
        WritePermit(epoch)
    }

    pub(crate) fn is_valid(&self, permit: WritePermit) -> bool {
        let (epoch, phase) = self.read();
        permit == WritePermit(epoch) && matches!(phase, Phase::Promoting | Phase::Primary)
    }

    /// True on a standby, and on a primary until it has recovered.
    pub fn in_recovery(&self) -> bool {
        matches!(self.read().1, Phase::Standby | Phase::Promoting)
    }

    /// Refuses what only a primary can do with its log.
    pub fn require_primary(&self) -> Result<()> {
        if self.in_recovery() {
            return Err(wrong_state("recovery is in progress")
                .hint("WAL control functions cannot be executed during recovery."));
        }
        Ok(())
    }

    /// Refuses what only a standby can do with its replay.
    pub fn require_standby(&self) -> Result<()> {
        if !self.in_recovery() {
            return Err(wrong_state("recovery is not in progress")
                .hint("Recovery control functions can only be executed during recovery."));
        }
        Ok(())
    }
}

pub(crate) fn wrong_state(message: impl Into<String>) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

/// The error for a write whose permit has expired, or that never had one.
pub(crate) fn no_longer_primary() -> Error {
    Error::new(SqlState::READ_ONLY_SQL_TRANSACTION, "this server is no longer the primary")
        .hint("Connect with target_session_attrs=read-write, and run the transaction again.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_ends_with_its_epoch_even_if_the_node_is_promoted_again() {
        let role = RoleState::new();
        role.enter(Phase::Promoting);
        let first = role.early_permit();
        assert!(role.is_valid(first) && role.in_recovery() && role.permit().is_none());

        role.enter(Phase::Primary);
        assert_eq!(role.permit(), Some(first));

        role.enter(Phase::Demoting);
        assert!(!role.is_valid(first) && !role.in_recovery() && role.permit().is_none());

        for phase in [Phase::Standby, Phase::Promoting, Phase::Primary] {
            role.enter(phase);
        }
        assert!(!role.is_valid(first) && role.is_valid(role.permit().unwrap()));
    }
}
