//! Keeps a supervisor for each enabled subscription, for as long as this node is a primary.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::Builder;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use wakeline_engine::{Connection, Engine, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_types::{
    Backend, BackendKind, Error, Latch, Notifier, Oid, Pid, Result, Thread, Timestamp,
};

use crate::board::{Board, CopyProgress, Statistics, WorkerStatus, dismiss};
use crate::members::change_subscription;
use crate::worker::{Team, spawn};
use crate::{Language, subscriptions, supervisor};

/// The longest that stopping the node waits for workers, which never wait without looking up.
const STOPPING_TIME: Duration = Duration::from_secs(5);

pub struct Subscriber {
    pub(crate) engine: Arc<Engine>,
    registry: Mutex<Registry>,
    /// Fires when a supervisor has ended.
    retired: Notifier,
    /// Who is using each origin.
    pub(crate) origin_users: Mutex<HashMap<Oid, Pid>>,
}

#[derive(Default)]
struct Registry {
    /// From the node's start to its stop.
    language: Option<Arc<dyn Language>>,
    launcher: Option<(Arc<Backend>, Thread)>,
    supervisors: HashMap<Oid, Arc<Backend>>,
    boards: HashMap<Oid, Arc<Board>>,
    /// No supervisor starts while this is set.
    is_suspended: bool,
}

fn unlisted_backend() -> Arc<Backend> {
    Backend::new(Pid(0), BackendKind::Worker("logical replication launcher"))
}

/// The language holds the node, which holds the subscriber. The launcher's end breaks that ring.
struct Launching(Arc<Subscriber>);

impl Drop for Launching {
    fn drop(&mut self) {
        self.0.registry.lock().language = None;
    }
}

impl Subscriber {
    /// It runs nothing until it is [started](Self::start).
    pub fn new(engine: Arc<Engine>) -> Arc<Subscriber> {
        let (registry, retired, origin_users) = Default::default();
        Arc::new(Subscriber { engine, registry, retired, origin_users })
    }

    /// From now on subscriptions run whenever the node is a primary.
    pub fn start(self: &Arc<Self>, language: Arc<dyn Language>) -> Result<()> {
        self.registry.lock().language = Some(language);
        let (this, backend) = (Launching(self.clone()), unlisted_backend());
        let its_own = backend.clone();
        let thread = Thread::spawn("launcher", move || this.0.launch(&its_own))?;
        self.registry.lock().launcher = Some((backend, thread));
        Ok(())
    }

    pub fn stop(&self) {
        let mut registry = self.registry.lock();
        registry.language = None;
        let launcher = registry.launcher.take();
        registry.supervisors.values().for_each(|backend| dismiss(backend));
        drop(registry);
        if let Some((backend, thread)) = launcher {
            dismiss(&backend);
            thread.join();
        }
        let (latch, deadline) = (Arc::<Latch>::default(), Instant::now() + STOPPING_TIME);
        let _subscription = self.retired.subscribe(&latch);
        while !self.registry.lock().supervisors.is_empty() && Instant::now() < deadline {
            latch.wait(Some(deadline));
        }
    }

    /// Runs `promote`, and then disables every subscription before any of them has started. Returns
    /// the names of those that were enabled.
    pub fn disable_all_after<T>(&self, promote: impl FnOnce() -> Result<T>) -> Result<Vec<String>> {
        self.registry.lock().is_suspended = true;
        let disabled = promote().and_then(|_| self.disable_all());
        self.registry.lock().is_suspended = false;
        self.engine.config().changed().notify();
        disabled
    }

    fn disable_all(&self) -> Result<Vec<String>> {
        let backend = unlisted_backend();
        let mut enabled = subscriptions(self.engine.current_catalog());
        enabled.retain(|subscription| subscription.enabled);
        for subscription in &enabled {
            let database = Some(subscription.database);
            let connection = Connection::new(self.engine.clone(), backend.clone(), database)?;
            let transaction = connection.begin(TransactionOptions::default())?;
            change_subscription(&transaction, subscription.id, |now| now.enabled = false)?;
            transaction.commit(SynchronousCommit::Local)?;
        }
        Ok(enabled.iter().map(|subscription| subscription.name.to_string()).collect())
    }

    fn launch(self: &Arc<Self>, backend: &Backend) {
        // It fires at each change of role, too.
        let _subscription = self.engine.config().changed().subscribe(backend.latch());
        while backend.check().is_ok() {
            if !self.engine.in_recovery() {
                let all = subscriptions(self.engine.current_catalog());
                all.iter().filter(|each| each.enabled).for_each(|each| self.watch(each.id));
            }
            backend.latch().wait(None);
        }
    }

    /// Has the subscription's supervisor read it again, once whoever has it locked has finished.
    pub(crate) fn watch(self: &Arc<Self>, id: Oid) {
        let mut registry = self.registry.lock();
        let Some(language) = registry.language.clone().filter(|_| !registry.is_suspended) else {
            return;
        };
        let board = registry.boards.entry(id).or_default().clone();
        board.raise(&board.stale);
        if registry.supervisors.contains_key(&id) {
            return;
        }
        let builder = Builder::new().name("subscription".into()).stack_size(language.stack_bytes());
        let (team, backend) =
            (Team { subscriber: self.clone(), language, board }, unlisted_backend());
        let its_own = backend.clone();
        match spawn(builder, move || supervisor::run(team, id, &its_own)) {
            Ok(_) => drop(registry.supervisors.insert(id, backend)),
            Err(cause) => tracing::error!("could not start subscription {id}: {cause}"),
        }
    }

    /// For a supervisor with no workers. It must go on if it has been given news meanwhile.
    pub(crate) fn retire(&self, id: Oid, backend: &Backend, board: &Board) -> bool {
        let mut registry = self.registry.lock();
        if board.stale.load(Ordering::Acquire) && backend.check().is_ok() {
            return false;
        }
        registry.supervisors.remove(&id);
        if self.engine.current_catalog().object(id).is_none() {
            registry.boards.remove(&id);
        }
        drop(registry);
        self.retired.notify();
        true
    }

    /// Ends the workers of a subscription that the caller has locked, and waits for that.
    pub(crate) fn halt(&self, id: Oid, waiting: &Backend) -> Result<()> {
        let Some(supervisor) = self.registry.lock().supervisors.get(&id).cloned() else {
            return Ok(());
        };
        dismiss(&supervisor);
        // Not interruptible, or the next `watch` could find a supervisor that is about to end.
        let _subscription = self.retired.subscribe(waiting.latch());
        while self
            .registry
            .lock()
            .supervisors
            .get(&id)
            .is_some_and(|now| Arc::ptr_eq(now, &supervisor))
        {
            waiting.latch().wait(None);
        }
        waiting.check()
    }

    /// The one that its workers use, or will.
    pub(crate) fn board_of(&self, subscription: Oid) -> Arc<Board> {
        self.registry.lock().boards.entry(subscription).or_default().clone()
    }

    fn board(&self, subscription: Oid) -> Arc<Board> {
        self.registry.lock().boards.get(&subscription).cloned().unwrap_or_default()
    }

    /// The apply worker, if it is running, and then the sync workers.
    pub fn workers(&self, subscription: Oid) -> Vec<WorkerStatus> {
        self.board(subscription).workers()
    }

    pub fn statistics(&self, subscription: Oid) -> Statistics {
        self.board(subscription).lock().statistics.clone()
    }

    /// Why the subscription cannot apply or cannot copy a table, until it has got past that.
    pub fn failure(&self, subscription: Oid) -> Option<Error> {
        let board = self.board(subscription);
        let state = board.lock();
        state.failures.values().next().map(|failure| failure.error.clone())
    }

    pub fn reset_statistics(&self, subscription: Oid) {
        self.board_of(subscription).lock().statistics =
            Statistics { reset: Some(Timestamp::now()), ..Default::default() };
    }

    /// By table.
    pub fn copies(&self, subscription: Oid) -> BTreeMap<Oid, CopyProgress> {
        self.board(subscription).lock().copies.clone()
    }
}
