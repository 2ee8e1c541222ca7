//! One connection or worker, as other threads see it: what it is doing, and how to interrupt it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use crate::{Error, Latch, Notifier, Oid, Result, SqlState, Timestamp, Xid, random_u64, world};

/// A backend's number in system views, cancel requests and `pg_terminate_backend`. It is not the id
/// of an operating system process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pid(pub i32);

impl std::fmt::Display for Pid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    Client,
    /// A replication connection, of either protocol.
    Walsender,
    /// One of the server's own threads, with the name that `backend_type` shows.
    Worker(&'static str),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendState {
    #[default]
    Active,
    Idle,
    IdleInTransaction,
    IdleInFailedTransaction,
}

/// `wait_event_type` and `wait_event`, under PostgreSQL's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitEvent {
    pub class: &'static str,
    pub name: &'static str,
}

impl WaitEvent {
    pub const fn new(class: &'static str, name: &'static str) -> WaitEvent {
        WaitEvent { class, name }
    }
}

/// A row of `pg_stat_activity`. Only the thread that runs the backend writes it.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub database: Option<Oid>,
    pub user: String,
    /// The id of the role that logged in.
    pub role: Option<Oid>,
    /// The version and cipher suite, if the connection has TLS.
    pub tls: Option<(&'static str, &'static str)>,
    pub application_name: String,
    pub client: Option<SocketAddr>,
    pub state: BackendState,
    pub state_change: Option<Timestamp>,
    pub transaction_start: Option<Timestamp>,
    pub query_start: Option<Timestamp>,
    pub query: String,
    pub xid: Option<Xid>,
    pub waiting: Option<WaitEvent>,
    /// The schema that holds the session's temporary objects.
    pub temporary_schema: Option<Oid>,
}

#[derive(Default)]
struct Interrupts {
    cancel: bool,
    /// A recovery conflict. It stays set until the snapshot that caused it is released.
    conflict: Option<Error>,
    terminate: Option<Error>,
    /// When the running statement times out.
    statement_deadline: Option<Instant>,
    /// When the open transaction times out, which ends the connection.
    transaction_deadline: Option<Instant>,
    idle: bool,
}

impl Interrupts {
    fn any(&self) -> bool {
        self.cancel
            || self.conflict.is_some()
            || self.terminate.is_some()
            || self.statement_deadline.is_some()
            || self.transaction_deadline.is_some()
    }

    /// Ends the connection if its transaction has lasted too long.
    fn watch_transaction(&mut self) {
        if self.transaction_deadline.take_if(|at| *at <= world::now()).is_some() {
            let message = "terminating connection due to transaction timeout";
            let error = Error::new(SqlState::TRANSACTION_TIMEOUT, message)
                .hint("The transaction lasted longer than transaction_timeout.");
            self.terminate.get_or_insert(error.fatal());
        }
    }
}

type Callback = Box<dyn Fn() + Send + Sync>;

pub struct Backend {
    pub pid: Pid,
    pub kind: BackendKind,
    /// Proves that a cancel request comes from this backend's client.
    pub secret: u32,
    pub started: Timestamp,
    latch: Arc<Latch>,
    /// A copy of `interrupts.any()`, so that [`check`](Self::check) usually costs one atomic load.
    interrupted: AtomicBool,
    interrupts: Mutex<Interrupts>,
    hang_up: Mutex<Option<Callback>>,
    before_wait: Mutex<Option<Callback>>,
    activity: Mutex<Activity>,
}

impl Backend {
    pub fn new(pid: Pid, kind: BackendKind) -> Arc<Backend> {
        Arc::new(Backend {
            pid,
            kind,
            secret: random_u64() as u32,
            started: Timestamp::now(),
            latch: Arc::default(),
            interrupted: AtomicBool::new(false),
            interrupts: Mutex::default(),
            hang_up: Mutex::default(),
            before_wait: Mutex::default(),
            activity: Mutex::default(),
        })
    }

    pub fn latch(&self) -> &Arc<Latch> {
        &self.latch
    }

    /// Locks the backend's activity. Hold the guard briefly, and take no other lock while holding
    /// it.
    pub fn activity(&self) -> MutexGuard<'_, Activity> {
        self.activity.lock()
    }

    /// Registers a function that interrupts the blocking read of an idle connection. Setting the
    /// latch cannot interrupt that read.
    pub fn on_hang_up(&self, hang_up: impl Fn() + Send + Sync + 'static) {
        *self.hang_up.lock() = Some(Box::new(hang_up));
    }

    /// Registers a function that is called before each wait of a statement, or with `None` removes it.
    /// A thread that serves other connections too uses this to hand them over.
    pub fn before_each_wait(&self, callback: Option<Callback>) {
        *self.before_wait.lock() = callback;
    }

    /// Ends the running statement, if there is one.
    pub fn cancel(&self) {
        self.interrupt(|interrupts| interrupts.cancel = true);
    }

    /// Ends the connection with `reason`.
    pub fn terminate(&self, reason: Error) {
        self.interrupt(|interrupts| {
            interrupts.terminate.get_or_insert(reason.fatal());
        });
    }

    /// The reason for a shutdown or a `pg_terminate_backend`.
    pub fn administrator_command() -> Error {
        Error::new(SqlState::ADMIN_SHUTDOWN, "terminating connection due to administrator command")
    }

    /// Marks a recovery conflict. The running statement fails with `error`. If the backend is idle,
    /// or becomes idle before [`clear_conflict`](Self::clear_conflict), its connection ends
    /// instead.
    ///
    /// Call [`wake`](Self::wake) afterwards. The two steps are separate so that this one can run
    /// under the lock which guarantees that the snapshot is still held.
    pub fn mark_conflict(&self, error: Error) {
        self.update(|interrupts| interrupts.conflict = Some(error));
    }

    pub fn clear_conflict(&self) {
        self.update(|interrupts| interrupts.conflict = None);
    }

    /// Makes [`check`](Self::check) and every wait fail with a statement timeout (57014) once
    /// `deadline` has passed.
    pub fn set_statement_deadline(&self, deadline: Option<Instant>) {
        self.update(|interrupts| interrupts.statement_deadline = deadline);
    }

    /// Makes [`check`](Self::check), every wait and [`idle`](Self::idle) end the connection with a
    /// transaction timeout (25P04) once `deadline` has passed.
    pub fn set_transaction_deadline(&self, deadline: Option<Instant>) {
        self.update(|interrupts| interrupts.transaction_deadline = deadline);
    }

    /// The time by which a wait must end: the earliest of `deadline`, the statement's deadline and
    /// the transaction's deadline.
    pub fn wake_by(&self, deadline: Option<Instant>) -> Option<Instant> {
        let Interrupts { statement_deadline, transaction_deadline, .. } = *self.interrupts.lock();
        [deadline, statement_deadline, transaction_deadline].into_iter().flatten().min()
    }

    /// Wakes the backend so that it checks its interrupts. If it is idle and must terminate, this
    /// also interrupts its read from the client.
    pub fn wake(&self) {
        let must_end =
            self.update(|interrupts| interrupts.idle && idle_error(interrupts).is_some());
        if must_end && let Some(hang_up) = &*self.hang_up.lock() {
            hang_up();
        }
        self.latch.set();
    }

    fn interrupt(&self, change: impl FnOnce(&mut Interrupts)) {
        self.update(change);
        self.wake();
    }

    fn update<T>(&self, change: impl FnOnce(&mut Interrupts) -> T) -> T {
        let mut interrupts = self.interrupts.lock();
        let outcome = change(&mut interrupts);
        self.interrupted.store(interrupts.any(), Ordering::Release);
        outcome
    }

    /// Fails if the current work must stop. This is cheap enough to call for each row.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.interrupted.load(Ordering::Acquire) { self.take_interrupt() } else { Ok(()) }
    }

    #[cold]
    fn take_interrupt(&self) -> Result<()> {
        let canceled = |why| {
            Err(Error::new(SqlState::QUERY_CANCELED, format!("canceling statement due to {why}")))
        };
        self.update(|interrupts| {
            interrupts.watch_transaction();
            if let Some(error) = interrupts.terminate.as_ref().or(interrupts.conflict.as_ref()) {
                Err(error.clone())
            } else if std::mem::take(&mut interrupts.cancel) {
                canceled("user request")
            } else if interrupts.statement_deadline.take_if(|at| *at <= world::now()).is_some() {
                canceled("statement timeout")
            } else {
                Ok(())
            }
        })
    }

    /// Runs `read`, a blocking read of the client's next command. Fails if the connection must be
    /// terminated. A cancel request that arrives while the backend is idle is ignored.
    pub fn idle<T>(&self, read: impl FnOnce() -> T) -> Result<T> {
        self.set_idle(true)?;
        let command = read();
        self.set_idle(false).map(|()| command)
    }

    /// Begins or ends what [`idle`](Self::idle) does, for a thread that reads several clients.
    pub fn set_idle(&self, idle: bool) -> Result<()> {
        self.activity().waiting = idle.then_some(WaitEvent::new("Client", "ClientRead"));
        self.update(|interrupts| {
            interrupts.idle = idle;
            interrupts.cancel = false;
            interrupts.watch_transaction();
            idle_error(interrupts).map_or(Ok(()), Err)
        })
    }

    /// Runs `wait` with `event` shown in `pg_stat_activity`.
    pub fn showing<T>(&self, event: WaitEvent, wait: impl FnOnce() -> T) -> T {
        self.before_wait.lock().iter().for_each(|callback| callback());
        let outer = self.activity().waiting.replace(event);
        let outcome = wait();
        self.activity().waiting = outer;
        outcome
    }

    /// Sleeps until woken or until `deadline`, unless interrupted. It may return early.
    pub fn sleep(&self, event: WaitEvent, deadline: Option<Instant>) -> Result<()> {
        self.check()?;
        let deadline = self.wake_by(deadline);
        self.showing(event, || self.latch.wait(deadline));
        self.check()
    }

    /// Waits until `ready` returns a value. `ready` is called again whenever one of `notifiers`
    /// fires.
    pub fn wait_for<T>(
        &self,
        event: WaitEvent,
        notifiers: &[&Notifier],
        mut ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let _subscriptions: Vec<_> =
            notifiers.iter().map(|each| each.subscribe(&self.latch)).collect();
        loop {
            if let Some(value) = ready()? {
                return Ok(value);
            }
            self.sleep(event, None)?;
        }
    }
}

/// The error that ends an idle connection, if there is one. An idle client has no statement to
/// cancel, so a recovery conflict must end its connection.
fn idle_error(interrupts: &Interrupts) -> Option<Error> {
    interrupts.terminate.clone().or_else(|| {
        let conflict: &crate::error::Report = interrupts.conflict.as_ref()?;
        let error = Error::new(
            conflict.code,
            "terminating connection due to conflict with recovery",
        )
        .detail(conflict.detail.clone().unwrap_or_default())
        .hint(
            "In a moment you should be able to reconnect to the database and repeat your command.",
        );
        Some(error.fatal())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backend() -> Arc<Backend> {
        Backend::new(Pid(1), BackendKind::Client)
    }

    #[test]
    fn a_cancel_ends_one_statement_and_is_dropped_when_idle() {
        let backend = backend();
        backend.cancel();
        assert_eq!(backend.check().unwrap_err().code, SqlState::QUERY_CANCELED);
        assert!(backend.check().is_ok());
        backend.idle(|| backend.cancel()).unwrap();
        assert!(backend.check().is_ok());
    }

    #[test]
    fn a_conflict_that_outlives_its_statement_ends_the_connection() {
        let backend = backend();
        backend.mark_conflict(Error::new(SqlState::SERIALIZATION_FAILURE, "conflict"));
        assert!(!backend.check().unwrap_err().is_fatal());
        assert!(backend.idle(|| ()).unwrap_err().is_fatal());
    }
}
