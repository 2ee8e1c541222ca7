//! The errors and warnings about timeline forks that a slot has not passed yet.
//!
//! A reader gives a position without its timeline. If the slot has sent nothing from beyond a fork,
//! it cannot have given the reader a position there. Such a position must be from the lost branch.

use wakeline_timeline::{Fork, ForkKind, History};
use wakeline_types::{Error, Lsn, Result, Severity, SqlState, TimelineId};

use crate::SLACK_BYTES;

/// How far a slot has got along the history.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reached {
    /// The newest timeline that the slot has sent anything from.
    pub timeline: TimelineId,
    pub confirmed: Lsn,
}

impl Reached {
    pub fn next_fork(self, history: &History) -> Option<&Fork> {
        history.forks_ahead(self.timeline, self.confirmed).next()
    }

    /// The first fork ahead that may have lost commits that a consumer received.
    pub fn next_lossy_fork(self, history: &History) -> Option<&Fork> {
        let mut ahead = history.forks_ahead(self.timeline, self.confirmed);
        ahead.find(|fork| fork.kind() != ForkKind::Lossless)
    }
}

/// Refuses a reader's `position` if it lies beyond `fork`.
pub(crate) fn require_before(fork: Option<&Fork>, position: Lsn) -> Result<()> {
    match fork.filter(|fork| position > fork.position + SLACK_BYTES) {
        Some(fork) => Err(lost_branch(fork, position)),
        None => Ok(()),
    }
}

/// The error for a consumer that has commits which this server lacks.
pub fn lost_branch(fork: &Fork, start: Lsn) -> Error {
    let Fork { parent, position, .. } = fork;
    let message = format!(
        "requested starting point {start} is on a lost branch: timeline {parent} ended at {position}"
    );
    let detail = match fork.kind() {
        ForkKind::Copy => "This server is a copy, and lacks the transactions after that position.",
        _ => "A failover took back the transactions that were received after that position.",
    };
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).detail(detail).hint(format!(
        "Trying again cannot help. Undo those transactions and start at {position}, or copy the data anew."
    ))
}

/// The warning for a consumer that gave no position, and so cannot be checked.
pub(crate) fn may_have_lost(fork: &Fork) -> Error {
    let Fork { parent, position, .. } = fork;
    let cause = if fork.kind() == ForkKind::Copy { "a restore" } else { "a failover" };
    let message = format!(
        "{cause} ended timeline {parent} at {position}, and may have taken back later transactions"
    );
    Error::new(SqlState::WARNING, message)
        .hint("If this consumer received anything after that position, undo it or copy the data anew.")
        .severity(Severity::Warning)
}
