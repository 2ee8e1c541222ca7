//! Keeps a supervisor for each enabled subscription, for as long as this node is a primary.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::Builder;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use wakeline_engine::{Connection, Engine, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_sql::origins::ActiveOrigins;
use wakeline_sql::subscriptions::{
    Command, CommandSession, CopyProgress, Statistics, Subscriptions, WorkerStatus,
};
use wakeline_sql::{STACK_BYTES, SessionFactory};
use wakeline_types::{
    Backend, BackendKind, Error, Latch, Notifier, Oid, Pid, Result, Thread, Timestamp,
};

use crate::catalog::change_subscription;
use crate::commands::Caller;
use crate::shared_state::{SharedState, terminate_worker};
use crate::supervisor;
use crate::worker::{WorkerEnv, spawn};

/// The longest that shutdown waits for workers. They should end sooner, since all their waits check
/// for termination.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Subscriber {
    pub(crate) engine: Arc<Engine>,
    registry: Mutex<Registry>,
    /// Fires when a supervisor has ended.
    supervisor_ended: Notifier,
    pub(crate) active_origins: ActiveOrigins,
}

#[derive(Default)]
struct Registry {
    /// Set from the node's start until it stops.
    sessions: Option<Arc<dyn SessionFactory>>,
    launcher: Option<(Arc<Backend>, Thread)>,
    supervisors: HashMap<Oid, Arc<Backend>>,
    shared_states: HashMap<Oid, Arc<SharedState>>,
    /// No supervisor starts while this is set.
    is_suspended: bool,
}

fn unlisted_backend() -> Arc<Backend> {
    Backend::new(Pid(0), BackendKind::Worker("logical replication launcher"))
}

/// Clears the session factory when the launcher ends. That breaks a reference cycle: the factory
/// holds the node, which holds the subscriber.
struct LauncherGuard(Arc<Subscriber>);

impl Drop for LauncherGuard {
    fn drop(&mut self) {
        self.0.registry.lock().sessions = None;
    }
}

impl Subscriber {
    /// The subscriber runs nothing until it is [started](Self::start).
    pub fn new(engine: Arc<Engine>) -> Arc<Subscriber> {
        Arc::new(Subscriber {
            engine,
            registry: Mutex::default(),
            supervisor_ended: Notifier::default(),
            active_origins: ActiveOrigins::default(),
        })
    }

    /// From now on subscriptions run whenever the node is a primary.
    pub fn start(self: &Arc<Self>, sessions: Arc<dyn SessionFactory>) -> Result<()> {
        self.registry.lock().sessions = Some(sessions);
        let this = LauncherGuard(self.clone());
        let backend = unlisted_backend();
        let thread_backend = backend.clone();
        let thread = Thread::spawn("launcher", move || this.0.launch(&thread_backend))?;
        self.registry.lock().launcher = Some((backend, thread));
        Ok(())
    }

    pub fn stop(&self) {
        let mut registry = self.registry.lock();
        registry.sessions = None;
        let launcher = registry.launcher.take();
        registry.supervisors.values().for_each(|backend| terminate_worker(backend));
        drop(registry);
        if let Some((backend, thread)) = launcher {
            terminate_worker(&backend);
            thread.join();
        }
        let latch = Arc::<Latch>::default();
        let deadline = Instant::now() + STOP_TIMEOUT;
        let _subscription = self.supervisor_ended.subscribe(&latch);
        while !self.registry.lock().supervisors.is_empty() && Instant::now() < deadline {
            latch.wait(Some(deadline));
        }
    }

    /// Runs `promote`, and then disables every subscription before any can start. Returns the names
    /// of the subscriptions that were enabled.
    pub fn disable_all_after<T>(&self, promote: impl FnOnce() -> Result<T>) -> Result<Vec<String>> {
        self.registry.lock().is_suspended = true;
        let disabled = promote().and_then(|_| self.disable_all());
        self.registry.lock().is_suspended = false;
        self.engine.config().changed().notify();
        disabled
    }

    /// Returns the names of the subscriptions that were enabled.
    pub fn disable_all(&self) -> Result<Vec<String>> {
        let backend = unlisted_backend();
        let mut enabled = self.engine.current_catalog().subscriptions();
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
        // This notifier also fires at each change of role.
        let _subscription = self.engine.config().changed().subscribe(backend.latch());
        while backend.check().is_ok() {
            if !self.engine.in_recovery() {
                let all = self.engine.current_catalog().subscriptions();
                all.iter()
                    .filter(|each| each.enabled)
                    .for_each(|each| self.wake_supervisor(each.id));
            }
            backend.latch().wait(None);
        }
    }

    /// Makes the subscription's supervisor read it again once its lock is free. Starts a supervisor
    /// if there is none.
    pub(crate) fn wake_supervisor(self: &Arc<Self>, id: Oid) {
        let mut registry = self.registry.lock();
        let Some(sessions) = registry.sessions.clone().filter(|_| !registry.is_suspended) else {
            return;
        };
        let shared = registry.shared_states.entry(id).or_default().clone();
        shared.set_flag(&shared.stale);
        if registry.supervisors.contains_key(&id) {
            return;
        }
        let builder = Builder::new().name("subscription".into()).stack_size(STACK_BYTES);
        let env = WorkerEnv { subscriber: self.clone(), sessions, shared };
        let backend = unlisted_backend();
        let thread_backend = backend.clone();
        match spawn(builder, move || supervisor::run(env, id, &thread_backend)) {
            Ok(_) => drop(registry.supervisors.insert(id, backend)),
            Err(cause) => tracing::error!("could not start subscription {id}: {cause}"),
        }
    }

    /// Called by a supervisor that has no workers. Returns `false` if the subscription has changed
    /// meanwhile, in which case the supervisor must keep running.
    pub(crate) fn unregister_supervisor(
        &self,
        id: Oid,
        backend: &Backend,
        shared: &SharedState,
    ) -> bool {
        let mut registry = self.registry.lock();
        if shared.stale.load(Ordering::Acquire) && backend.check().is_ok() {
            return false;
        }
        registry.supervisors.remove(&id);
        if self.engine.current_catalog().object(id).is_none() {
            registry.shared_states.remove(&id);
        }
        drop(registry);
        self.supervisor_ended.notify();
        true
    }

    /// Terminates the workers of a subscription that the caller has locked, and waits for them.
    pub(crate) fn stop_workers(&self, id: Oid, waiting: &Backend) -> Result<()> {
        let Some(supervisor) = self.registry.lock().supervisors.get(&id).cloned() else {
            return Ok(());
        };
        terminate_worker(&supervisor);
        // This wait cannot be cancelled, or the next `wake_supervisor` could find a supervisor that
        // is about to end.
        let _subscription = self.supervisor_ended.subscribe(waiting.latch());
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

    /// The shared state that the subscription's workers use. It is created if none has run yet.
    pub(crate) fn shared_state(&self, subscription: Oid) -> Arc<SharedState> {
        self.registry.lock().shared_states.entry(subscription).or_default().clone()
    }

    fn existing_state(&self, subscription: Oid) -> Arc<SharedState> {
        self.registry.lock().shared_states.get(&subscription).cloned().unwrap_or_default()
    }

    /// The error that keeps the subscription from applying or from copying a table, if there is
    /// one.
    pub fn failure(&self, subscription: Oid) -> Option<Error> {
        let shared = self.existing_state(subscription);
        let state = shared.lock();
        state.failures.values().next().map(|failure| failure.error.clone())
    }
}

impl Subscriptions for Subscriber {
    fn run(self: Arc<Self>, session: CommandSession<'_>, command: Command<'_>) -> Result<bool> {
        let CommandSession { backend, transaction, in_block, sql } = session;
        let mut caller = Caller { subscriber: self, backend, transaction, in_block, sql };
        match command {
            Command::Create(new) => caller.create(&new).map(|()| true),
            Command::Alter { name, alteration } => caller.alter(name, &alteration),
            Command::Drop { name } => caller.drop(name),
        }
    }

    fn active_origins(&self) -> ActiveOrigins {
        self.active_origins.clone()
    }

    fn workers(&self, subscription: Oid) -> Vec<WorkerStatus> {
        self.existing_state(subscription).workers()
    }

    fn statistics(&self, subscription: Oid) -> Statistics {
        self.existing_state(subscription).lock().statistics.clone()
    }

    fn reset_statistics(&self, subscription: Oid) {
        self.shared_state(subscription).lock().statistics =
            Statistics { reset: Some(Timestamp::now()), ..Default::default() };
    }

    fn copies(&self, subscription: Oid) -> BTreeMap<Oid, CopyProgress> {
        self.existing_state(subscription).lock().copies.clone()
    }
}
