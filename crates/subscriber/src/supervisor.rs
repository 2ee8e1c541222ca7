//! Starts one subscription's workers, restarts them when they fail, and stops them when the
//! subscription changes.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use wakeline_catalog::{Object, SubscribedTable, Subscription, SyncState, TwoPhaseState};
use wakeline_engine::{Connection, LockMode, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_types::{Backend, Backoff, Error, Oid, Result, RetryClass, SqlState, WaitEvent};

use crate::catalog::{
    change_subscribed_table, change_subscription, needs_no_restart, subscribed_tables_of,
};
use crate::commands::add_missing_tables;
use crate::publisher::explain;
use crate::shared_state::Task;
use crate::worker::{Job, Worker, WorkerEnv, WorkerKind};
use crate::{apply, relay, sync};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), 2.0);
const IDLE: WaitEvent = WaitEvent::new("Activity", "LogicalLauncherMain");

/// When something that has failed may be tried again.
#[derive(Clone, Copy)]
struct Retry {
    due: Instant,
    backoff: Backoff,
}

impl Retry {
    fn now() -> Retry {
        Retry { due: Instant::now(), backoff: BACKOFF }
    }

    /// Schedules the next attempt. The pause doubles up to `longest`, and is reset after an attempt
    /// that ran for that long.
    fn later(self, longest: Duration) -> Retry {
        let lasted = self.due.elapsed() > longest;
        let mut backoff = if lasted { BACKOFF } else { self.backoff };
        let due = Instant::now() + backoff.next_pause(longest);
        Retry { due, backoff }
    }

    fn is_due(&self) -> bool {
        self.due <= Instant::now()
    }
}

/// The workers of one version of a subscription.
struct Supervisor {
    job: Job,
    apply: (Option<Worker>, Retry),
    /// The running sync workers, by the id of the table's entry.
    syncing: BTreeMap<Oid, (Worker, Arc<SubscribedTable>, Retry)>,
    queued: VecDeque<(Arc<SubscribedTable>, Retry)>,
    /// Tables that are copied, and are waiting for the apply worker to reach their position.
    ahead: Vec<Arc<SubscribedTable>>,
    refresh: Retry,
}

pub(crate) fn run(env: WorkerEnv, id: Oid, backend: &Arc<Backend>) {
    let engine = &env.subscriber.engine;
    let notifiers = [&env.shared.changed, engine.config().changed()];
    let _subscriptions = notifiers.map(|each| each.subscribe(backend.latch()));
    loop {
        if let Err(error) = supervise(&env, id, backend)
            && backend.check().is_ok()
            && !engine.in_recovery()
        {
            tracing::warn!("could not run subscription {id}: {error}");
            let due = Instant::now() + engine.config().current().wal_retrieve_retry_interval;
            while Instant::now() < due && backend.sleep(IDLE, Some(due)).is_ok() {}
            env.shared.set_flag(&env.shared.stale);
        }
        if env.subscriber.unregister_supervisor(id, backend, &env.shared) {
            return;
        }
    }
}

/// Returns when there is nothing to run.
fn supervise(env: &WorkerEnv, id: Oid, backend: &Arc<Backend>) -> Result<()> {
    let engine = &env.subscriber.engine;
    let mut current = None::<Supervisor>;
    loop {
        let change_count = env.shared.change_count();
        let settings = engine.config().current();
        let stale = env.shared.stale.swap(false, Ordering::AcqRel);
        if engine.in_recovery() {
            return Ok(());
        }
        if stale {
            let Some(subscription) = read_settled(env, id, backend)? else { return Ok(()) };
            if relay::needs_upgrade(&subscription) {
                relay::upgrade(&Job::new(env.clone(), subscription, backend)?)?;
                env.shared.set_flag(&env.shared.stale);
                continue;
            }
            // A relay keeps history by default, and from before its first change.
            engine.history().review();
            current.take_if(|running| !needs_no_restart(&running.job.subscription, &subscription));
            if current.is_none() {
                env.shared.forget_publisher();
                current = Some(Supervisor::new(Job::new(env.clone(), subscription, backend)?));
            }
            current.iter_mut().for_each(Supervisor::read_tables);
        }
        let Some(supervisor) = &mut current else { return Ok(()) };
        let due = supervisor.step()?;
        let has_changed = env.shared.change_count() != change_count
            || !Arc::ptr_eq(&settings, &engine.config().current());
        if has_changed { backend.check()? } else { backend.sleep(IDLE, due)? }
    }
}

/// Waits for any command that has the subscription locked, and then returns it if it is enabled.
fn read_settled(
    env: &WorkerEnv,
    id: Oid,
    backend: &Arc<Backend>,
) -> Result<Option<Arc<Subscription>>> {
    let connection = Connection::new(env.subscriber.engine.clone(), backend.clone(), None)?;
    let found = connection.await_object(id)?.and_then(Object::into_subscription);
    Ok(found.filter(|subscription| subscription.enabled))
}

impl Supervisor {
    fn new(job: Job) -> Supervisor {
        Supervisor {
            job,
            apply: (None, Retry::now()),
            syncing: BTreeMap::new(),
            queued: VecDeque::new(),
            ahead: Vec::new(),
            refresh: Retry::now(),
        }
    }

    fn read_tables(&mut self) {
        // A relay's watcher looks after its tables.
        if self.job.subscription.options.relay {
            return;
        }
        let catalog = self.job.engine().current_catalog();
        let mut entries = subscribed_tables_of(catalog, self.job.subscription.id);
        entries.retain(|entry| catalog.object(entry.table).is_some());
        self.syncing.retain(|id, _| entries.binary_search_by_key(id, |entry| entry.id).is_ok());
        let is_unfinished =
            |table| entries.iter().any(|it| it.table == table && !it.state.is_copied());
        self.job.shared().lock().failures.retain(|task, _| match task {
            Task::Sync(table) => is_unfinished(*table),
            Task::Apply | Task::AddTables => true,
        });
        let retries: BTreeMap<_, _> =
            self.queued.drain(..).map(|(it, retry)| (it.id, retry)).collect();
        self.ahead.clear();
        for entry in entries.into_iter().filter(|entry| !self.syncing.contains_key(&entry.id)) {
            let retry = retries.get(&entry.id).copied().unwrap_or_else(Retry::now);
            match entry.state {
                SyncState::Initial | SyncState::Copying => self.queued.push_back((entry, retry)),
                SyncState::Synchronized => self.ahead.push(entry),
                SyncState::Ready => {}
            }
        }
    }

    /// Does the work that is due, and returns when more will be. The shared state may wake the
    /// supervisor sooner.
    fn step(&mut self) -> Result<Option<Instant>> {
        self.collect_workers()?;
        let env = &self.job.env.clone();
        let subscription = &self.job.subscription.clone();
        // A worker that sees the subscription change sets this flag before it ends.
        if env.shared.stale.load(Ordering::Acquire) {
            return Ok(Some(Instant::now()));
        }
        if self.apply.0.is_none() && self.apply.1.is_due() {
            self.apply.0 = Some(Worker::start(env, subscription, WorkerKind::Apply, apply::run)?);
        }
        if self.refresh.is_due() && env.shared.lacks_table.swap(false, Ordering::AcqRel) {
            self.add_tables()?;
        }
        let max_workers = self.job.engine().config().current().max_sync_workers_per_subscription;
        let has_room = |syncing: usize| syncing < max_workers && env.shared.is_connected();
        while has_room(self.syncing.len())
            && let Some(place) = self.queued.iter().position(|(_, retry)| retry.is_due())
            && let Some((entry, retry)) = self.queued.remove(place)
        {
            let worker_entry = entry.clone();
            let work = move |job: &Job| sync::run(job, &worker_entry);
            let worker = Worker::start(env, subscription, WorkerKind::Sync(entry.table), work)?;
            self.syncing.insert(entry.id, (worker, entry, retry));
        }
        self.mark_ready()?;

        let apply = self.apply.0.is_none().then_some(&self.apply.1);
        let refresh = env.shared.lacks_table.load(Ordering::Acquire).then_some(&self.refresh);
        let queued = self.queued.iter().map(|(_, retry)| retry);
        let queued = has_room(self.syncing.len()).then_some(queued).into_iter().flatten();
        Ok(apply.into_iter().chain(refresh).chain(queued).map(|retry| retry.due).min())
    }

    fn longest_pause(&self) -> Duration {
        self.job.engine().config().current().wal_retrieve_retry_interval
    }

    fn collect_workers(&mut self) -> Result<()> {
        if let Some(outcome) = self.apply.0.as_ref().and_then(Worker::outcome) {
            self.apply = (None, self.apply.1.later(self.longest_pause()));
            if let Err(error) = outcome {
                if is_transient(&error) {
                    self.job.shared().disconnected();
                }
                self.report(Task::Apply, error)?;
            }
        }
        let ended =
            self.syncing.iter().filter_map(|(id, (worker, ..))| Some((*id, worker.outcome()?)));
        for (id, outcome) in ended.collect::<Vec<_>>() {
            let Some((_, entry, retry)) = self.syncing.remove(&id) else { continue };
            if let Err(error) = outcome {
                self.report(Task::Sync(entry.table), error)?;
            }
            let catalog = self.job.engine().current_catalog();
            let now = catalog.object(id).and_then(Object::into_subscribed_table);
            let now = now.filter(|now| catalog.object(now.table).is_some());
            if now.as_ref().is_none_or(|now| now.state.is_copied()) {
                self.job.shared().clear_failure(Task::Sync(entry.table));
            }
            match now {
                Some(now) if now.state == SyncState::Synchronized => self.ahead.push(now),
                Some(now) if !now.state.is_copied() => {
                    self.queued.push_back((now, retry.later(self.longest_pause())));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Logs and counts a failure, and keeps it for the node's status.
    fn report(&self, task: Task, error: Error) -> Result<()> {
        let table = if let Task::Sync(table) = task { Some(table) } else { None };
        let subscription = &self.job.subscription;
        let shared = self.job.shared();
        let name = subscription.name.escape_debug();
        let catalog = self.job.engine().current_catalog();
        let worker = match table.and_then(|table| catalog.object(table)) {
            Some(table) => format!("the sync of table \"{}\"", table.name().escape_debug()),
            None => "the apply worker".to_owned(),
        };
        let context = error.context.as_ref().map(|text| format!(" CONTEXT: {}", one_line(text)));
        let line = format!(
            "subscription \"{name}\": {worker} failed: {error}{}",
            context.unwrap_or_default()
        );
        let transient = is_transient(&error);
        // A worker that was told to end has not failed.
        if !matches!(error.code, SqlState::ADMIN_SHUTDOWN | SqlState::QUERY_CANCELED) {
            shared.record_failure(
                task,
                explain(error.code, &format!("{worker} failed"), &error),
                transient,
            );
        }
        if transient {
            tracing::warn!("{line}");
            return Ok(());
        }
        let mut state = shared.lock();
        match table {
            Some(_) => state.statistics.sync_errors += 1,
            None => state.statistics.apply_errors += 1,
        }
        drop(state);
        tracing::error!("{line}");
        if subscription.options.disable_on_error && self.disable()? {
            tracing::warn!("subscription \"{name}\" has been disabled because of an error");
        }
        Ok(())
    }

    /// Disables the subscription, and returns whether it did. A subscription that has been altered
    /// since the failure stays enabled, because the change may have fixed it.
    fn disable(&self) -> Result<bool> {
        let failed = &self.job.subscription;
        let mut is_unchanged = false;
        self.job.update_catalog(|transaction| {
            change_subscription(transaction, failed.id, |now| {
                is_unchanged = needs_no_restart(now, failed);
                now.enabled &= !is_unchanged;
            })
        })?;
        self.job.shared().set_flag(&self.job.shared().stale);
        Ok(is_unchanged)
    }

    fn mark_ready(&mut self) -> Result<()> {
        let job = &self.job;
        let shared = self.job.shared();
        let is_reached = |entry: &mut Arc<SubscribedTable>| {
            shared.has_applied(entry.position.unwrap_or_default())
        };
        for entry in self.ahead.extract_if(.., is_reached).collect::<Vec<_>>() {
            let ready = |now: &mut SubscribedTable| {
                if (now.state, now.position) == (entry.state, entry.position) {
                    now.state = SyncState::Ready;
                }
            };
            job.update_catalog(|transaction| {
                change_subscribed_table(transaction, entry.id, ready)
            })?;
        }
        let all_ready = self.ahead.is_empty() && self.queued.is_empty() && self.syncing.is_empty();
        if all_ready && job.subscription.options.two_phase == TwoPhaseState::Pending {
            job.update_catalog(|transaction| {
                // Check again under the lock, since a refresh may have added a table.
                let id = job.subscription.id;
                transaction.lock_object(id, LockMode::AccessExclusive)?;
                let entries = transaction.catalog(|catalog| catalog.subscribed_tables());
                let mut own =
                    entries.iter().filter(|(entry, _)| entry.subscription == id).peekable();
                let ready = own.peek().is_some() && own.all(|(it, _)| it.state == SyncState::Ready);
                change_subscription(transaction, id, |now| {
                    if ready && now.options.two_phase == TwoPhaseState::Pending {
                        now.options.two_phase = TwoPhaseState::Enabled;
                        shared.set_flag(&shared.stale);
                    }
                })
            })?;
        }
        Ok(())
    }

    /// For `create_tables`: creates the published tables that are missing here, and subscribes to
    /// them.
    fn add_tables(&mut self) -> Result<()> {
        let job = &self.job;
        let shared = self.job.shared();
        let add = || {
            let transaction = Rc::new(job.connection.begin(TransactionOptions::default())?);
            let found = transaction.lock_object(job.subscription.id, LockMode::AccessExclusive)?;
            if let Some(subscription) = found.and_then(Object::into_subscription) {
                add_missing_tables(
                    job.backend(),
                    &transaction,
                    &mut *job.open_session()?,
                    &subscription,
                )?;
            }
            crate::worker::into_owned(transaction).commit(SynchronousCommit::Off)
        };
        self.refresh = self.refresh.later(self.longest_pause());
        match add() {
            Ok(()) => {
                shared.clear_failure(Task::AddTables);
                shared.set_flag(&shared.stale);
            }
            Err(error) => {
                job.backend().check()?;
                shared.set_flag(&shared.lacks_table);
                self.report(Task::AddTables, error)?;
            }
        }
        Ok(())
    }
}

/// Whether the error means only that a server is unreachable, busy, or changing its role. Such a
/// failure is not counted in the statistics, and does not trigger `disable_on_error`.
pub(crate) fn is_transient(error: &Error) -> bool {
    use RetryClass::{InUse, Interrupted, OutcomeUnknown, Unavailable};
    matches!(error.code.retry_class(), Unavailable | InUse | Interrupted | OutcomeUnknown)
}

fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
