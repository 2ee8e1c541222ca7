//! A commit whose wait is left to the caller, so that one thread can have many of them under way.

use std::sync::Arc;

use wakeline_types::{Activity, Backend, BackendState, Result, Timestamp, Xid};

use crate::commit::{Commits, Queued};

/// A commit that is logged, but may be neither durable nor visible. Until it has its outcome, its client
/// must be told nothing, and must run no other statement. Any error that it gives is fatal.
#[must_use]
pub struct PendingCommit {
    commits: Arc<Commits>,
    queued: Queued,
    backend: Arc<Backend>,
    /// What `pg_stat_activity` shows while the commit waits, although the session has ended its transaction.
    committing: Shown,
    /// What it shows once the wait is over. The first `poll` or `wait` saves this.
    afterwards: Option<Shown>,
}

/// The part of a backend's activity that the end of a transaction changes.
#[derive(Clone, Copy)]
struct Shown {
    state: BackendState,
    xid: Option<Xid>,
    transaction_start: Option<Timestamp>,
}

impl Shown {
    fn of(&Activity { state, xid, transaction_start, .. }: &Activity) -> Shown {
        Shown { state, xid, transaction_start }
    }
}

impl PendingCommit {
    pub(crate) fn new(commits: Arc<Commits>, queued: Queued, backend: Arc<Backend>) -> Self {
        let committing = Shown { state: BackendState::Active, ..Shown::of(&backend.activity()) };
        PendingCommit { commits, queued, backend, committing, afterwards: None }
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
        let afterwards = *self.afterwards.get_or_insert_with(|| Shown::of(&activity));
        let shown = if is_waiting { self.committing } else { afterwards };
        activity.state = shown.state;
        activity.xid = shown.xid;
        activity.transaction_start = shown.transaction_start;
        activity.waiting = is_waiting.then(|| self.queued.event());
    }
}
