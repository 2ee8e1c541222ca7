//! What a subscription's threads tell each other, and the views.
//!
//! A copied table is handed over at a position: the copy has what finishes before it, and the apply
//! worker gives the table the rest. So that the position can be fixed, a sync worker takes a
//! [`Hold`], under which the apply worker begins no transaction.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use wakeline_types::sync::{Mutex, MutexGuard};
use wakeline_types::{Backend, Error, Lsn, Notifier, Oid, Pid, Result, Timestamp, WaitEvent};

use crate::Conflict;

const STATE_CHANGE: WaitEvent = WaitEvent::new("IPC", "LogicalSyncStateChange");

/// A row of `pg_stat_subscription`.
#[derive(Clone, Copy, Debug)]
pub struct WorkerStatus {
    pub pid: Pid,
    /// What a sync worker copies.
    pub table: Option<Oid>,
    pub received: Option<Lsn>,
    pub last_message_sent: Option<Timestamp>,
    pub last_message_received: Option<Timestamp>,
}

/// A row of `pg_stat_subscription_stats`. It is not kept across a restart.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    pub apply_errors: u64,
    pub sync_errors: u64,
    pub conflicts: HashMap<Conflict, u64>,
    pub reset: Option<Timestamp>,
}

/// The last attempt to copy a table, since the server started.
#[derive(Clone, Copy, Debug, Default)]
pub struct CopyProgress {
    pub rows: u64,
    /// Of the rows as text.
    pub bytes: u64,
    /// The publisher's estimate of all the rows, if it has one.
    pub expected_rows: Option<u64>,
    /// The changes to the table that were made meanwhile, and applied after the copy.
    pub caught_up: u64,
    pub started: Timestamp,
    pub finished: Option<Timestamp>,
}

/// A part of a subscription's work that fails, and is tried again, on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Task {
    Apply,
    AddTables,
    /// Copying this table.
    Sync(Oid),
}

pub(crate) struct Failure {
    pub error: Error,
    /// It says only that a server was away or busy.
    is_passing: bool,
    /// How far the apply worker had begun. Its own failure is over once it has applied as far.
    position: Lsn,
}

struct Present {
    backend: Arc<Backend>,
    status: WorkerStatus,
}

#[derive(Default)]
pub(crate) struct State {
    /// The apply worker has begun or passed every transaction that finishes before this, and no
    /// other. Never ahead of the publisher's log.
    begun: Lsn,
    /// It has committed every transaction that finishes before this.
    applied: Lsn,
    /// The least position that someone waits for `applied` to reach.
    awaited: Option<Lsn>,
    holds: usize,
    /// Whether the apply worker has streamed, and has not lost the publisher since.
    is_connected: bool,
    /// By table, with the apply worker first.
    workers: BTreeMap<Option<Oid>, Present>,
    pub statistics: Statistics,
    pub failures: BTreeMap<Task, Failure>,
    pub copies: BTreeMap<Oid, CopyProgress>,
}

#[derive(Default)]
pub(crate) struct Board {
    state: Mutex<State>,
    /// For the supervisor, and for those who wait for a position or for a hold to end.
    pub changed: Notifier,
    /// How often `changed` has fired.
    announcements: AtomicU64,
    /// The catalog may have something new for the supervisor.
    pub stale: AtomicBool,
    /// The stream has shown a table that `create_tables` should make.
    pub lacks_table: AtomicBool,
    /// The stream has had a binary value that cannot be read here.
    pub needs_text: AtomicBool,
    /// The publisher has streamed changes that it might not take back if they are rolled back.
    pub needs_whole_transactions: AtomicBool,
}

pub(crate) struct Hold<'a> {
    board: &'a Board,
    /// The apply worker has passed over the table in the transactions that finish before this.
    pub position: Lsn,
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.board.lock().holds -= 1;
        self.board.announce();
    }
}

impl Board {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn announce(&self) {
        self.announcements.fetch_add(1, Ordering::AcqRel);
        self.changed.notify();
    }

    /// A thread's latch also ends its waits for locks and commits, and those use the signal up. So
    /// a thread that has waited for one since it last looked compares this count before it sleeps.
    pub fn announcements(&self) -> u64 {
        self.announcements.load(Ordering::Acquire)
    }

    /// Sets one of this board's flags for the supervisor.
    pub fn raise(&self, flag: &AtomicBool) {
        if !flag.swap(true, Ordering::AcqRel) {
            self.announce();
        }
    }

    /// With no worker running: the next may have another publisher.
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

    pub fn enter(&self, table: Option<Oid>, backend: &Arc<Backend>) {
        let status = WorkerStatus {
            pid: backend.pid,
            table,
            received: None,
            last_message_sent: None,
            last_message_received: None,
        };
        let present = Present { backend: backend.clone(), status };
        self.lock().workers.insert(table, present);
    }

    pub fn leave(&self, table: Option<Oid>) {
        self.lock().workers.remove(&table);
    }

    pub fn workers(&self) -> Vec<WorkerStatus> {
        self.lock().workers.values().map(|present| present.status).collect()
    }

    pub fn heard(&self, table: Option<Oid>, position: Lsn, sent: Timestamp) {
        if let Some(Present { status, .. }) = self.lock().workers.get_mut(&table) {
            status.received = Some(position);
            status.last_message_sent = Some(sent);
            status.last_message_received = Some(Timestamp::now());
        }
    }

    /// For the apply worker, whose positions are from now on in another log. A copy in progress
    /// may hold what a failover took back, so it is ended.
    pub fn change_log(&self) {
        let mut state = self.lock();
        state.begun = Lsn::ZERO;
        state.applied = Lsn::ZERO;
        state.failures.remove(&Task::Apply);
        let syncing = state.workers.values().filter(|present| present.status.table.is_some());
        syncing.for_each(|present| dismiss(&present.backend));
    }

    /// Notes why a task has failed, for as long as it has not got past that.
    pub fn fail(&self, task: Task, error: Error, is_passing: bool) {
        let mut state = self.lock();
        let position = state.begun;
        state.failures.insert(task, Failure { error, is_passing, position });
    }

    pub fn succeed(&self, task: Task) {
        self.lock().failures.remove(&task);
    }

    pub fn sync_connected(&self, table: Oid) {
        let is_over =
            |task: &Task, failure: &Failure| *task == Task::Sync(table) && failure.is_passing;
        self.lock().failures.retain(|task, failure| !is_over(task, failure));
    }

    pub fn dismiss_sync(&self, table: Oid) {
        self.lock().workers.get(&Some(table)).iter().for_each(|sync| dismiss(&sync.backend));
    }

    pub fn disconnected(&self) {
        self.lock().is_connected = false;
    }

    /// Whether a sync worker is likely to find the publisher.
    pub fn is_connected(&self) -> bool {
        self.lock().is_connected
    }

    /// For the apply worker: waits out any hold, and begins the transaction that ends at `finish`.
    pub fn begin(&self, finish: Lsn, backend: &Backend) -> Result<()> {
        let begin = || {
            let mut state = self.lock();
            (state.holds == 0).then(|| state.begun = state.begun.max(finish + 1))
        };
        match begin() {
            Some(()) => Ok(()),
            None => backend.wait_for(STATE_CHANGE, &[&self.changed], || Ok(begin())),
        }
    }

    /// For the apply worker, whose stream starts at `position`.
    pub fn start_at(&self, position: Lsn) {
        let mut state = self.lock();
        state.begun = state.begun.max(position);
        state.is_connected = true;
        drop(state);
        self.advance(position);
        self.announce();
    }

    pub fn advance(&self, applied: Lsn) {
        let mut state = self.lock();
        state.applied = state.applied.max(applied);
        let is_over = |failure: &Failure| failure.is_passing || failure.position <= state.applied;
        if state.failures.get(&Task::Apply).is_some_and(is_over) {
            state.failures.remove(&Task::Apply);
        }
        if state.awaited.take_if(|awaited| *awaited <= applied).is_some() {
            drop(state);
            self.announce();
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.lock().awaited.is_some()
    }

    pub fn begun(&self) -> Lsn {
        self.lock().begun
    }

    /// If the answer is no, `changed` will fire when it may be yes.
    pub fn has_applied(&self, position: Lsn) -> bool {
        let mut state = self.lock();
        if state.applied >= position {
            return true;
        }
        if state.awaited.is_none_or(|awaited| position < awaited) {
            state.awaited = Some(position);
            // On an idle publisher, it must ask how far the log has got.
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

    pub fn hold(&self) -> Hold<'_> {
        let mut state = self.lock();
        state.holds += 1;
        Hold { board: self, position: state.begun }
    }

    pub fn count(&self, conflict: Conflict) {
        *self.lock().statistics.conflicts.entry(conflict).or_default() += 1;
    }
}

/// Ends a worker, through no fault of its own.
pub(crate) fn dismiss(backend: &Backend) {
    backend.terminate(Backend::administrator_command());
}
