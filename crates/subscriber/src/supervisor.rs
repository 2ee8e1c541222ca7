//! Starts one subscription's workers, starts them again when they fail, and ends them when the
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

use crate::board::Task;
use crate::commands::add_missing_tables;
use crate::members::{change_member, change_subscription, is_same_work, members_of};
use crate::publisher::explain;
use crate::worker::{Job, Team, Worker};
use crate::{apply, sync};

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

    /// The pause doubles up to `longest`, and starts afresh after a try that lasted that long.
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
    /// By the id of the table's entry.
    syncing: BTreeMap<Oid, (Worker, Arc<SubscribedTable>, Retry)>,
    queued: VecDeque<(Arc<SubscribedTable>, Retry)>,
    /// Copied, and waiting for the apply worker to get as far.
    ahead: Vec<Arc<SubscribedTable>>,
    refresh: Retry,
}

pub(crate) fn run(team: Team, id: Oid, backend: &Arc<Backend>) {
    let engine = &team.subscriber.engine;
    let notifiers = [&team.board.changed, engine.config().changed()];
    let _subscriptions = notifiers.map(|each| each.subscribe(backend.latch()));
    loop {
        if let Err(error) = supervise(&team, id, backend)
            && backend.check().is_ok()
            && !engine.in_recovery()
        {
            tracing::warn!("could not run subscription {id}: {error}");
            let due = Instant::now() + engine.config().current().wal_retrieve_retry_interval;
            while Instant::now() < due && backend.sleep(IDLE, Some(due)).is_ok() {}
            team.board.raise(&team.board.stale);
        }
        if team.subscriber.retire(id, backend, &team.board) {
            return;
        }
    }
}

/// Returns when there is nothing to run.
fn supervise(team: &Team, id: Oid, backend: &Arc<Backend>) -> Result<()> {
    let (engine, mut current) = (&team.subscriber.engine, None::<Supervisor>);
    loop {
        let (announcements, settings) = (team.board.announcements(), engine.config().current());
        let stale = team.board.stale.swap(false, Ordering::AcqRel);
        if engine.in_recovery() {
            return Ok(());
        }
        if stale {
            let Some(subscription) = read_settled(team, id, backend)? else { return Ok(()) };
            current.take_if(|running| !is_same_work(&running.job.subscription, &subscription));
            if current.is_none() {
                team.board.forget_publisher();
                current = Some(Supervisor::new(Job::new(team.clone(), subscription, backend)?));
            }
            current.iter_mut().for_each(Supervisor::read_tables);
        }
        let Some(supervisor) = &mut current else { return Ok(()) };
        let due = supervisor.step()?;
        let has_news = team.board.announcements() != announcements
            || !Arc::ptr_eq(&settings, &engine.config().current());
        if has_news { backend.check()? } else { backend.sleep(IDLE, due)? }
    }
}

/// The subscription if it is enabled, once the command that has it locked has ended.
fn read_settled(team: &Team, id: Oid, backend: &Arc<Backend>) -> Result<Option<Arc<Subscription>>> {
    let connection = Connection::new(team.subscriber.engine.clone(), backend.clone(), None)?;
    let found = connection.await_object(id)?.and_then(Object::into_subscription);
    Ok(found.filter(|subscription| subscription.enabled))
}

impl Supervisor {
    fn new(job: Job) -> Supervisor {
        let (syncing, queued, ahead) = Default::default();
        Supervisor {
            job,
            apply: (None, Retry::now()),
            syncing,
            queued,
            ahead,
            refresh: Retry::now(),
        }
    }

    fn read_tables(&mut self) {
        let catalog = self.job.engine().current_catalog();
        let mut members = members_of(catalog, self.job.subscription.id);
        members.retain(|member| catalog.object(member.table).is_some());
        self.syncing.retain(|id, _| members.binary_search_by_key(id, |member| member.id).is_ok());
        let is_unfinished =
            |table| members.iter().any(|it| it.table == table && !it.state.is_copied());
        self.job.board().lock().failures.retain(|task, _| match task {
            Task::Sync(table) => is_unfinished(*table),
            Task::Apply | Task::AddTables => true,
        });
        let retries: BTreeMap<_, _> =
            self.queued.drain(..).map(|(it, retry)| (it.id, retry)).collect();
        self.ahead.clear();
        for member in members.into_iter().filter(|member| !self.syncing.contains_key(&member.id)) {
            let retry = retries.get(&member.id).copied().unwrap_or_else(Retry::now);
            match member.state {
                SyncState::Initial | SyncState::Copying => self.queued.push_back((member, retry)),
                SyncState::Synchronized => self.ahead.push(member),
                SyncState::Ready => {}
            }
        }
    }

    /// Does what is due, and says when more will be, unless the board tells first.
    fn step(&mut self) -> Result<Option<Instant>> {
        self.collect_workers()?;
        let (team, subscription) = (&self.job.team.clone(), &self.job.subscription.clone());
        // A worker that has seen the subscription change says so before it ends.
        if team.board.stale.load(Ordering::Acquire) {
            return Ok(Some(Instant::now()));
        }
        if self.apply.0.is_none() && self.apply.1.is_due() {
            self.apply.0 = Some(Worker::start(team, subscription, None, apply::run)?);
        }
        if self.refresh.is_due() && team.board.lacks_table.swap(false, Ordering::AcqRel) {
            self.add_tables()?;
        }
        let most = self.job.engine().config().current().max_sync_workers_per_subscription;
        let has_room = |syncing: usize| syncing < most && team.board.is_connected();
        while has_room(self.syncing.len())
            && let Some(place) = self.queued.iter().position(|(_, retry)| retry.is_due())
            && let Some((member, retry)) = self.queued.remove(place)
        {
            let its_own = member.clone();
            let work = move |job: &Job| sync::run(job, &its_own);
            let worker = Worker::start(team, subscription, Some(member.table), work)?;
            self.syncing.insert(member.id, (worker, member, retry));
        }
        self.mark_ready()?;

        let apply = self.apply.0.is_none().then_some(&self.apply.1);
        let refresh = team.board.lacks_table.load(Ordering::Acquire).then_some(&self.refresh);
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
                    self.job.board().disconnected();
                }
                self.report(Task::Apply, error)?;
            }
        }
        let ended =
            self.syncing.iter().filter_map(|(id, (worker, ..))| Some((*id, worker.outcome()?)));
        for (id, outcome) in ended.collect::<Vec<_>>() {
            let Some((_, member, retry)) = self.syncing.remove(&id) else { continue };
            if let Err(error) = outcome {
                self.report(Task::Sync(member.table), error)?;
            }
            let catalog = self.job.engine().current_catalog();
            let now = catalog.object(id).and_then(Object::into_subscribed_table);
            let now = now.filter(|now| catalog.object(now.table).is_some());
            if now.as_ref().is_none_or(|now| now.state.is_copied()) {
                self.job.board().succeed(Task::Sync(member.table));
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
        let (subscription, board) = (&self.job.subscription, self.job.board());
        let (name, catalog) =
            (subscription.name.escape_debug(), self.job.engine().current_catalog());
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
            board.fail(task, explain(error.code, &format!("{worker} failed"), &error), transient);
        }
        if transient {
            tracing::warn!("{line}");
            return Ok(());
        }
        let mut state = board.lock();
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

    /// Returns whether it did. A subscription that has been altered since the failure is left on,
    /// because that may have mended it.
    fn disable(&self) -> Result<bool> {
        let (failed, mut is_unchanged) = (&self.job.subscription, false);
        self.job.record(|transaction| {
            change_subscription(transaction, failed.id, |now| {
                is_unchanged = is_same_work(now, failed);
                now.enabled &= !is_unchanged;
            })
        })?;
        self.job.board().raise(&self.job.board().stale);
        Ok(is_unchanged)
    }

    fn mark_ready(&mut self) -> Result<()> {
        let (job, board) = (&self.job, self.job.board());
        let is_reached = |member: &mut Arc<SubscribedTable>| {
            board.has_applied(member.position.unwrap_or_default())
        };
        for member in self.ahead.extract_if(.., is_reached).collect::<Vec<_>>() {
            let ready = |now: &mut SubscribedTable| {
                if (now.state, now.position) == (member.state, member.position) {
                    now.state = SyncState::Ready;
                }
            };
            job.record(|transaction| change_member(transaction, member.id, ready))?;
        }
        let all_ready = self.ahead.is_empty() && self.queued.is_empty() && self.syncing.is_empty();
        if all_ready && job.subscription.options.two_phase == TwoPhaseState::Pending {
            job.record(|transaction| {
                // Under the lock, since a refresh may have added a table.
                let id = job.subscription.id;
                transaction.lock_object(id, LockMode::AccessExclusive)?;
                let members = transaction.catalog(crate::members);
                let mut own =
                    members.iter().filter(|(member, _)| member.subscription == id).peekable();
                let ready = own.peek().is_some() && own.all(|(it, _)| it.state == SyncState::Ready);
                change_subscription(transaction, id, |now| {
                    if ready && now.options.two_phase == TwoPhaseState::Pending {
                        now.options.two_phase = TwoPhaseState::Enabled;
                        board.raise(&board.stale);
                    }
                })
            })?;
        }
        Ok(())
    }

    /// For `create_tables`: subscribes to the published tables that are not here.
    fn add_tables(&mut self) -> Result<()> {
        let (job, board) = (&self.job, self.job.board());
        let add = || {
            let transaction = Rc::new(job.connection.begin(TransactionOptions::default())?);
            let found = transaction.lock_object(job.subscription.id, LockMode::AccessExclusive)?;
            if let Some(subscription) = found.and_then(Object::into_subscription) {
                add_missing_tables(
                    job.backend(),
                    &transaction,
                    &mut *job.interpreter()?,
                    &subscription,
                )?;
            }
            crate::worker::sole(transaction).commit(SynchronousCommit::Off)
        };
        self.refresh = self.refresh.later(self.longest_pause());
        match add() {
            Ok(()) => {
                board.succeed(Task::AddTables);
                board.raise(&board.stale);
            }
            Err(error) => {
                job.backend().check()?;
                board.raise(&board.lacks_table);
                self.report(Task::AddTables, error)?;
            }
        }
        Ok(())
    }
}

/// Whether the error says only that a server is away, busy, or changing its role. Such a failure is
/// not counted in the statistics, and does not trigger `disable_on_error`.
fn is_transient(error: &Error) -> bool {
    use RetryClass::{InUse, Interrupted, OutcomeUnknown, Unavailable};
    matches!(error.code.retry_class(), Unavailable | InUse | Interrupted | OutcomeUnknown)
}

fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
