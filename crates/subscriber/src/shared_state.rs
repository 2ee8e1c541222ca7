//! The state that a subscription's threads share with each other and with the system views.
//!
//! A copied table is handed over at a position. The copy has the transactions that finish before
//! it, and the apply worker applies the rest. To fix that position, a sync worker takes an
//! [`ApplyPause`], during which the apply worker begins no transaction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use wakeline_sql::subscriptions::{Conflict, CopyProgress, Statistics, WorkerStatus};
use wakeline_types::sync::{Mutex, MutexGuard};
use wakeline_types::{Backend, Error, Lsn, Notifier, Oid, Result, Timestamp, WaitEvent};

const STATE_CHANGE: WaitEvent = WaitEvent::new("IPC", "LogicalSyncStateChange");

/// A part of a subscription's work that fails and is retried independently of the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Task {
    Apply,
    /// Finding the published tables that are new.
    AddTables,
    /// Copying this table.
    Sync(Oid),
}

pub(crate) struct Failure {
    pub error: Error,
    /// Whether the error means only that a server was unreachable or busy.
    is_transient: bool,
    /// The value of `begun` at the failure. An apply failure is cleared when `applied` reaches it.
    position: Lsn,
}

struct RunningWorker {
    backend: Arc<Backend>,
    status: WorkerStatus,
}

#[derive(Default)]
pub(crate) struct State {
    /// The apply worker has begun or skipped exactly the transactions that finish before this. It
    /// is never ahead of the publisher's log.
    begun: Lsn,
    /// The apply worker has committed every transaction that finishes before this.
    applied: Lsn,
    /// The lowest position that a thread is waiting for `applied` to reach.
    awaited: Option<Lsn>,
    pauses: usize,
    /// Whether the apply worker has streamed, and has not lost the publisher since.
    is_connected: bool,
    /// The running workers by table. The apply worker has no table, so it sorts first.
    workers: BTreeMap<Option<Oid>, RunningWorker>,
    pub statistics: Statistics,
    pub failures: BTreeMap<Task, Failure>,
    pub copies: BTreeMap<Oid, CopyProgress>,
    pub relay: crate::relay::Findings,
}

#[derive(Default)]
pub(crate) struct SharedState {
    state: Mutex<State>,
    /// Wakes the supervisor, and the threads that wait for a position or for a pause to end.
    pub changed: Notifier,
    /// The number of times that `changed` has fired.
    change_count: AtomicU64,
    /// The subscription may have changed in the catalog, so the supervisor must read it again.
    pub stale: AtomicBool,
    /// The stream has mentioned a missing table that `create_tables` should create.
    pub lacks_table: AtomicBool,
    /// The stream had a binary value that cannot be read here, so the worker must ask for text.
    pub needs_text: AtomicBool,
    /// The worker must turn streaming off: the publisher streamed changes whose rollback it might not
    /// report, or the disk had no room for them.
    pub needs_whole_transactions: AtomicBool,
}

/// Keeps the apply worker from beginning a transaction until it is dropped.
pub(crate) struct ApplyPause<'a> {
    shared: &'a SharedState,
    /// The apply worker has skipped the table in the transactions that finish before this.
    pub position: Lsn,
}

impl Drop for ApplyPause<'_> {
    fn drop(&mut self) {
        self.shared.lock().pauses -= 1;
        self.shared.notify_changed();
    }
}

impl SharedState {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn notify_changed(&self) {
        self.change_count.fetch_add(1, Ordering::AcqRel);
        self.changed.notify();
    }

    /// Waits for locks and commits use the same latch, and can consume a wake-up. A thread that may
    /// have had such a wait must check that this count is unchanged before it sleeps.
    pub fn change_count(&self) -> u64 {
        self.change_count.load(Ordering::Acquire)
    }

    /// Sets one of this struct's flags, and wakes the supervisor if it was clear.
    pub fn set_flag(&self, flag: &AtomicBool) {
        if !flag.swap(true, Ordering::AcqRel) {
            self.notify_changed();
        }
    }

    /// Clears what is known of the publisher, since the next workers may have another. No worker
    /// may be running.
    pub fn forget_publisher(&self) {
        let mut state = self.lock();
        state.begun = Lsn::ZERO;
        state.applied = Lsn::ZERO;
        state.awaited = None;
        state.is_connected = false;
        state.failures.clear();
        self.needs_whole_transactions.store(false, Ordering::Release);
        self.needs_text.store(false, Ordering::Release);
    }

    pub fn register_worker(&self, table: Option<Oid>, backend: &Arc<Backend>) {
        let status = WorkerStatus {
            pid: backend.pid,
            table,
            received: None,
            last_message_sent: None,
            last_message_received: None,
        };
        let worker = RunningWorker { backend: backend.clone(), status };
        self.lock().workers.insert(table, worker);
    }

    pub fn unregister_worker(&self, table: Option<Oid>) {
        self.lock().workers.remove(&table);
    }

    pub fn workers(&self) -> Vec<WorkerStatus> {
        self.lock().workers.values().map(|worker| worker.status).collect()
    }

    pub fn record_message(&self, table: Option<Oid>, position: Lsn, sent: Timestamp) {
        if let Some(RunningWorker { status, .. }) = self.lock().workers.get_mut(&table) {
            status.received = Some(position);
            status.last_message_sent = Some(sent);
            status.last_message_received = Some(Timestamp::now());
        }
    }

    /// Resets the positions when the apply worker moves to another timeline or cluster. It also
    /// terminates the sync workers, because their copies may hold rows that a failover lost.
    pub fn switch_timeline(&self) {
        let mut state = self.lock();
        state.begun = Lsn::ZERO;
        state.applied = Lsn::ZERO;
        state.failures.remove(&Task::Apply);
        let syncing = state.workers.values().filter(|worker| worker.status.table.is_some());
        syncing.for_each(|worker| terminate_worker(&worker.backend));
    }

    /// Records why a task failed. The failure is reported until the task gets past it.
    pub fn record_failure(&self, task: Task, error: Error, is_transient: bool) {
        let mut state = self.lock();
        let position = state.begun;
        state.failures.insert(task, Failure { error, is_transient, position });
    }

    pub fn clear_failure(&self, task: Task) {
        self.lock().failures.remove(&task);
    }

    pub fn sync_connected(&self, table: Oid) {
        let is_over =
            |task: &Task, failure: &Failure| *task == Task::Sync(table) && failure.is_transient;
        self.lock().failures.retain(|task, failure| !is_over(task, failure));
    }

    pub fn terminate_sync_worker(&self, table: Oid) {
        self.lock()
            .workers
            .get(&Some(table))
            .iter()
            .for_each(|sync| terminate_worker(&sync.backend));
    }

    pub fn disconnected(&self) {
        self.lock().is_connected = false;
    }

    /// Whether a sync worker is likely to find the publisher.
    pub fn is_connected(&self) -> bool {
        self.lock().is_connected
    }

    /// Called by the apply worker. Waits for any pause to end, and then records that the
    /// transaction that ends at `finish` has begun.
    pub fn begin(&self, finish: Lsn, backend: &Backend) -> Result<()> {
        let begin = || {
            let mut state = self.lock();
            (state.pauses == 0).then(|| state.begun = state.begun.max(finish + 1))
        };
        match begin() {
            Some(()) => Ok(()),
            None => backend.wait_for(STATE_CHANGE, &[&self.changed], || Ok(begin())),
        }
    }

    /// Called by the apply worker when its stream starts at `position`.
    pub fn start_at(&self, position: Lsn) {
        let mut state = self.lock();
        state.begun = state.begun.max(position);
        state.is_connected = true;
        drop(state);
        self.advance(position);
        self.notify_changed();
    }

    pub fn advance(&self, applied: Lsn) {
        let mut state = self.lock();
        state.applied = state.applied.max(applied);
        let is_over = |failure: &Failure| failure.is_transient || failure.position <= state.applied;
        if state.failures.get(&Task::Apply).is_some_and(is_over) {
            state.failures.remove(&Task::Apply);
        }
        if state.awaited.take_if(|awaited| *awaited <= applied).is_some() {
            drop(state);
            self.notify_changed();
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.lock().awaited.is_some()
    }

    pub fn applied(&self) -> Lsn {
        self.lock().applied
    }

    pub fn begun(&self) -> Lsn {
        self.lock().begun
    }

    /// If this returns `false`, `changed` will fire when the position may have been reached.
    pub fn has_applied(&self, position: Lsn) -> bool {
        let mut state = self.lock();
        if state.applied >= position {
            return true;
        }
        if state.awaited.is_none_or(|awaited| position < awaited) {
            state.awaited = Some(position);
            // Wake the apply worker, which must ask an idle publisher for its position.
            state.workers.get(&None).iter().for_each(|apply| apply.backend.latch().set());
        }
        false
    }

    pub fn await_applied(
        &self,
        position: Lsn,
        backend: &Backend,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let _subscription = self.changed.subscribe(backend.latch());
        while !self.has_applied(position) && deadline.is_none_or(|at| Instant::now() < at) {
            backend.sleep(STATE_CHANGE, deadline)?;
        }
        Ok(())
    }

    pub fn pause_apply(&self) -> ApplyPause<'_> {
        let mut state = self.lock();
        state.pauses += 1;
        ApplyPause { shared: self, position: state.begun }
    }

    pub fn count_conflict(&self, conflict: Conflict) {
        *self.lock().statistics.conflicts.entry(conflict).or_default() += 1;
    }
}

/// Terminates a worker as an administrator would, so that its exit does not count as a failure.
pub(crate) fn terminate_worker(backend: &Backend) {
    backend.terminate(Backend::administrator_command());
}
