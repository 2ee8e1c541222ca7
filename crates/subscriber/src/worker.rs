//! A subscription's worker threads, and the context that each one runs in.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use crossbeam_channel::Receiver;
use wakeline_catalog::Subscription;
use wakeline_engine::{Connection, Engine, Transaction, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_sql::{ApplySession, STACK_BYTES, SessionFactory};
use wakeline_types::{
    Backend, BackendKind, Error, Lsn, Oid, Origin, Result, SourceOrigin, SqlState, Timestamp,
};

use crate::Subscriber;
use crate::catalog::origin_name;
use crate::shared_state::{SharedState, terminate_worker};

/// What all of one subscription's threads share.
#[derive(Clone)]
pub(crate) struct WorkerEnv {
    pub subscriber: Arc<Subscriber>,
    pub sessions: Arc<dyn SessionFactory>,
    pub shared: Arc<SharedState>,
}

/// The context of one worker or supervisor: its version of the subscription, and its connection.
pub(crate) struct Job {
    pub env: WorkerEnv,
    pub subscription: Arc<Subscription>,
    pub connection: Connection,
    /// The `synchronous_commit` level of the applied transactions.
    pub level: SynchronousCommit,
    origin_name: Arc<str>,
}

impl Job {
    pub fn new(
        env: WorkerEnv,
        subscription: Arc<Subscription>,
        backend: &Arc<Backend>,
    ) -> Result<Job> {
        let engine = env.subscriber.engine.clone();
        let database = Some(subscription.database);
        let level = subscription.options.synchronous_commit.as_deref();
        Ok(Job {
            connection: Connection::new(engine, backend.clone(), database)?,
            level: level.map_or(Ok(SynchronousCommit::Off), str::parse)?,
            origin_name: origin_name(subscription.id).into(),
            env,
            subscription,
        })
    }

    pub fn engine(&self) -> &Arc<Engine> {
        self.connection.engine()
    }

    pub fn backend(&self) -> &Arc<Backend> {
        self.connection.backend()
    }

    pub fn shared(&self) -> &SharedState {
        &self.env.shared
    }

    pub fn open_session(&self) -> Result<Box<dyn ApplySession>> {
        self.env.sessions.open(self.backend(), &self.subscription)
    }

    pub fn origin(&self, position: Option<Lsn>, time: Option<Timestamp>) -> Origin {
        let relayed = self.subscription.options.relay.then_some(SourceOrigin::Local);
        Origin {
            id: self.subscription.origin,
            name: self.origin_name.clone(),
            position,
            time,
            relayed,
        }
    }

    /// Begins a transaction whose changes are marked with the subscription's origin.
    pub fn begin(&self) -> Result<Transaction> {
        let transaction = self.connection.begin(TransactionOptions::default())?;
        transaction.set_origin(Some(self.origin(None, None)))?;
        Ok(transaction)
    }

    /// Changes the catalog in a transaction of its own.
    pub fn update_catalog<T>(&self, change: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        let transaction = self.connection.begin(TransactionOptions::default())?;
        let outcome = change(&transaction)?;
        transaction.commit(SynchronousCommit::Off).map(|()| outcome)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkerKind {
    Apply,
    /// It copies this table.
    Sync(Oid),
    /// It compares a relay's tables with the source's catalog.
    Watcher,
}

/// A running worker. Dropping it terminates the thread and joins it.
pub(crate) struct Worker {
    backend: Arc<Backend>,
    thread: Option<JoinHandle<()>>,
    outcome: Receiver<Result<()>>,
}

impl Worker {
    /// The shared state's notifier fires when the worker ends.
    pub fn start(
        env: &WorkerEnv,
        subscription: &Arc<Subscription>,
        kind: WorkerKind,
        work: impl FnOnce(&Job) -> Result<()> + Send + 'static,
    ) -> Result<Worker> {
        // The last is the worker's entry in `pg_stat_subscription`, with its table if it has one.
        let (name, kind, entry) = match kind {
            WorkerKind::Sync(table) => {
                ("table sync", "logical replication tablesync worker", Some(Some(table)))
            }
            WorkerKind::Apply => ("apply", "logical replication apply worker", Some(None)),
            WorkerKind::Watcher => ("relay watcher", "relay watcher", None),
        };
        let registered = env.subscriber.engine.backends().register(BackendKind::Worker(kind))?;
        let backend = Arc::clone(&registered);
        let (sender, outcome) = crossbeam_channel::bounded(1);
        let builder = Builder::new().name(name.into()).stack_size(STACK_BYTES);
        let env = env.clone();
        let subscription = subscription.clone();
        let run = move || {
            let shared = env.shared.clone();
            entry.into_iter().for_each(|table| shared.register_worker(table, &registered));
            let work = || work(&Job::new(env, subscription, &registered)?);
            let outcome = catch_unwind(AssertUnwindSafe(work))
                .unwrap_or_else(|_| Err(Error::new(SqlState::INTERNAL_ERROR, "a worker panicked")));
            entry.into_iter().for_each(|table| shared.unregister_worker(table));
            // If the worker was being terminated, report that instead of the error that it caused.
            let outcome = outcome.map_err(|error| registered.check().err().unwrap_or(error));
            drop(registered);
            drop(sender.send(outcome));
            shared.notify_changed();
        };
        Ok(Worker { backend, thread: Some(spawn(builder, run)?), outcome })
    }

    /// The worker's result, if it has ended. The result is returned only once.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.outcome.try_recv().ok()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        terminate_worker(&self.backend);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

pub(crate) fn spawn<T: Send + 'static>(
    builder: Builder,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    builder.spawn(work).map_err(|cause| {
        Error::new(SqlState::INSUFFICIENT_RESOURCES, format!("could not start a thread: {cause}"))
    })
}

/// Takes a transaction out of its `Rc` to commit it. Clones of the `Rc` last only for a call.
pub(crate) fn into_owned(transaction: std::rc::Rc<Transaction>) -> Transaction {
    std::rc::Rc::into_inner(transaction).expect("nothing keeps the transaction past a call")
}
