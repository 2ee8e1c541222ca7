//! A subscription's threads, and what each of them has to hand.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use wakeline_catalog::Subscription;
use wakeline_engine::{Connection, Engine, Transaction, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_types::{Backend, BackendKind, Error, Lsn, Oid, Origin, Result, SqlState, Timestamp};

use crate::board::{Board, dismiss};
use crate::origins::origin_name;
use crate::{Interpreter, Language, Subscriber};

/// What all of one subscription's threads share.
#[derive(Clone)]
pub(crate) struct Team {
    pub subscriber: Arc<Subscriber>,
    pub language: Arc<dyn Language>,
    pub board: Arc<Board>,
}

pub(crate) struct Job {
    pub team: Team,
    pub subscription: Arc<Subscription>,
    pub connection: Connection,
    /// What its commits wait for.
    pub level: SynchronousCommit,
    origin_name: Arc<str>,
}

impl Job {
    pub fn new(team: Team, subscription: Arc<Subscription>, backend: &Arc<Backend>) -> Result<Job> {
        let (engine, database) = (team.subscriber.engine.clone(), Some(subscription.database));
        let level = subscription.options.synchronous_commit.as_deref();
        Ok(Job {
            connection: Connection::new(engine, backend.clone(), database)?,
            level: level.map_or(Ok(SynchronousCommit::Off), str::parse)?,
            origin_name: origin_name(subscription.id).into(),
            team,
            subscription,
        })
    }

    pub fn engine(&self) -> &Arc<Engine> {
        self.connection.engine()
    }

    pub fn backend(&self) -> &Arc<Backend> {
        self.connection.backend()
    }

    pub fn board(&self) -> &Board {
        &self.team.board
    }

    pub fn interpreter(&self) -> Result<Box<dyn Interpreter>> {
        self.team.language.open(self.backend(), &self.subscription)
    }

    pub fn origin(&self, position: Option<Lsn>, time: Option<Timestamp>) -> Origin {
        Origin { id: self.subscription.origin, name: self.origin_name.clone(), position, time }
    }

    /// A transaction whose changes will be known as the publisher's.
    pub fn begin(&self) -> Result<Transaction> {
        let transaction = self.connection.begin(TransactionOptions::default())?;
        transaction.set_origin(Some(self.origin(None, None)))?;
        Ok(transaction)
    }

    /// Changes the catalog in a transaction of its own.
    pub fn record<T>(&self, change: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        let transaction = self.connection.begin(TransactionOptions::default())?;
        let outcome = change(&transaction)?;
        transaction.commit(SynchronousCommit::Off).map(|()| outcome)
    }
}

/// Dropping it ends the thread, and waits for that.
pub(crate) struct Worker {
    backend: Arc<Backend>,
    thread: Option<JoinHandle<()>>,
    outcome: mpsc::Receiver<Result<()>>,
}

impl Worker {
    /// A sync worker of `table`, or else the apply worker. The board tells when it has ended.
    pub fn start(
        team: &Team,
        subscription: &Arc<Subscription>,
        table: Option<Oid>,
        work: impl FnOnce(&Job) -> Result<()> + Send + 'static,
    ) -> Result<Worker> {
        let (name, kind) = match table {
            Some(_) => ("table sync", "logical replication tablesync worker"),
            None => ("apply", "logical replication apply worker"),
        };
        let registered = team.subscriber.engine.backends().register(BackendKind::Worker(kind))?;
        let (backend, (sender, outcome)) = (Arc::clone(&registered), mpsc::channel());
        let builder = Builder::new().name(name.into()).stack_size(team.language.stack_bytes());
        let (team, subscription) = (team.clone(), subscription.clone());
        let run = move || {
            let board = team.board.clone();
            board.enter(table, &registered);
            let work = || work(&Job::new(team, subscription, &registered)?);
            let outcome = catch_unwind(AssertUnwindSafe(work))
                .unwrap_or_else(|_| Err(Error::new(SqlState::INTERNAL_ERROR, "a worker panicked")));
            board.leave(table);
            // Whatever a worker met as it was being ended is no fault.
            let outcome = outcome.map_err(|error| registered.check().err().unwrap_or(error));
            drop(registered);
            drop(sender.send(outcome));
            board.announce();
        };
        Ok(Worker { backend, thread: Some(spawn(builder, run)?), outcome })
    }

    /// How it ended, if it has. This is told once.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.outcome.try_recv().ok()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        dismiss(&self.backend);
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

/// A transaction is shared only within a call.
pub(crate) fn sole(transaction: std::rc::Rc<Transaction>) -> Transaction {
    std::rc::Rc::into_inner(transaction).expect("nothing keeps the transaction past a call")
}
