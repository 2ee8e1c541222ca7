//! A commit whose wait is left to the caller, so that one thread can have many of them under way.

use std::sync::Arc;

use wakeline_types::{Backend, BackendState, Result};

use crate::commit::{Commits, Queued};

/// A commit that is logged, but may be neither durable nor visible. Until it has its outcome, its client
/// must be told nothing, and must run no other statement. Any error that it gives is fatal.
#[must_use]
pub struct PendingCommit {
    commits: Arc<Commits>,
    queued: Queued,
    backend: Arc<Backend>,
    /// The session has finished its statement, but shows as active while the commit waits. This is the
    /// state to show afterwards.
    later_state: Option<BackendState>,
}

impl PendingCommit {
    pub(crate) fn new(commits: Arc<Commits>, queued: Queued, backend: Arc<Backend>) -> Self {
        PendingCommit { commits, queued, backend, later_state: None }
    }

    /// Returns `None` while the wait goes on. The backend's latch is set when that may have changed.
    pub fn poll(&mut self) -> Option<Result<()>> {
        let outcome = self.commits.outcome(self.queued, &self.backend);
        self.show_waiting(outcome.is_none());
        outcome
    }

    pub fn wait(&mut self) -> Result<()> {
        self.show_waiting(true);
        let outcome = self.commits.await_outcome(self.queued, &self.backend);
        self.show_waiting(false);
        outcome
    }

    fn show_waiting(&mut self, is_waiting: bool) {
        let mut activity = self.backend.activity();
        let later_state = *self.later_state.get_or_insert(activity.state);
        activity.state = if is_waiting { BackendState::Active } else { later_state };
        activity.waiting = is_waiting.then(|| self.queued.event());
    }
}
