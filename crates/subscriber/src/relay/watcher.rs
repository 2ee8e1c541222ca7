//! The watcher: surveys the source every few seconds and on request, and starts the copies that are due.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use wakeline_catalog::Table;
use wakeline_engine::Ticket;
use wakeline_sql::ApplySession;
use wakeline_types::{Backoff, CommitNo, Error, Lsn, Oid, Result, SqlState, WaitEvent};

use super::copier::{self, OVERTAKEN};
use super::editor::Editor;
use super::session::{Session, SurveyNumber, Surveyor};
use super::shape::mirror;
use super::status::SourceLag;
use super::survey::Survey;
use crate::publisher::explain;
use crate::shared_state::Task;
use crate::supervisor::is_transient;
use crate::worker::{Job, Worker, WorkerKind, into_owned};

const IDLE: WaitEvent = WaitEvent::new("Activity", "RelayWatcherMain");
const DRIFTED: &str = "its publications leave out a kind of change, and a consumer has begun";
const SURVEY_EVERY: Duration = Duration::from_secs(2);
/// With a large catalog, surveys are spaced so that they take the source this fraction of its time.
const SURVEY_SPACING: u32 = 50;
const SURVEY_PATIENCE: Duration = Duration::from_secs(60);
/// A failure that may pass by itself shows in the status when it has come this often in a row.
const FAILURES_TOLERATED: u32 = 3;
/// A table that keeps going stale is not copied more often than this, nor for over half of the time.
const COPY_PAUSE_MIN: Duration = Duration::from_millis(200);
const COPY_PAUSE_MAX: Duration = Duration::from_secs(60);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), 2.0);
/// The most positions of the source that are remembered to measure the lag by.
const SAMPLES_MAX: usize = 10_000;

/// A survey that waits for the stream to reach it.
struct Pending {
    number: SurveyNumber,
    survey: Rc<Survey>,
    /// The last request that was made before the survey began.
    ticket: Ticket,
    /// Whether it is known to call for a change.
    differs: bool,
}

struct Attempts {
    worker: Option<(Worker, Instant)>,
    due: Instant,
    backoff: Backoff,
    failures: u32,
}

struct Watcher<'a> {
    job: &'a Job,
    session: &'a Arc<Session>,
    sql: Box<dyn ApplySession>,
    surveyor: Surveyor,
    next_survey: Instant,
    survey_failures: u32,
    /// The oldest and the newest survey that have not been followed. The oldest is kept so that a
    /// stream that always lags still reaches one.
    pending: VecDeque<Pending>,
    latest: Option<Rc<Survey>>,
    /// The last survey that was followed in full, and the catalog's version after that.
    followed: Option<(Rc<Survey>, CommitNo)>,
    taken: Ticket,
    answered: Ticket,
    /// The source's positions that the stream has not reached, and when each was seen.
    samples: VecDeque<(Lsn, Instant)>,
    copies: BTreeMap<Oid, Attempts>,
}

pub(super) fn run(job: &Job, session: &Arc<Session>) -> Result<()> {
    let (engine, shared) = (job.engine(), job.shared());
    let notifiers = [&shared.changed, &engine.comparisons().changed];
    let _subscriptions = notifiers.map(|each| each.subscribe(job.backend().latch()));
    let answered = engine.comparisons().last_answered();
    let mut watcher = Watcher {
        job,
        session,
        sql: job.open_session()?,
        surveyor: Surveyor::default(),
        next_survey: Instant::now(),
        survey_failures: 0,
        pending: VecDeque::new(),
        latest: None,
        followed: None,
        taken: answered,
        answered,
        samples: VecDeque::new(),
        copies: BTreeMap::new(),
    };
    loop {
        let change_count = shared.change_count();
        if let Err(error) = watcher.compare() {
            job.backend().check()?;
            watcher.report(&error);
        }
        let due = watcher.tend_copies().into_iter().fold(watcher.next_survey, Instant::min);
        let has_news = shared.change_count() != change_count
            || engine.comparisons().last_asked() > watcher.taken;
        if has_news { job.backend().check()? } else { job.backend().sleep(IDLE, Some(due))? }
    }
}

impl Watcher<'_> {
    fn compare(&mut self) -> Result<()> {
        let ticket = self.job.engine().comparisons().last_asked();
        let is_wanted = self.session.wants_survey.swap(false, Ordering::AcqRel);
        let began = Instant::now();
        if is_wanted || ticket > self.taken || began >= self.next_survey {
            (self.taken, self.next_survey) = (ticket, began + SURVEY_EVERY);
            let (number, survey) = self.surveyor.survey(self.job, self.session, SURVEY_PATIENCE)?;
            self.next_survey = self.next_survey.max(began + began.elapsed() * SURVEY_SPACING);
            self.measure_lag(&survey, began);
            let survey = self.latest.insert(Rc::new(survey)).clone();
            self.pending.truncate(1);
            self.pending.push_back(Pending { number, survey, ticket, differs: false });
        }
        for place in (0..self.pending.len()).rev() {
            if self.follow(place)? {
                self.pending.drain(..=place);
                break;
            }
        }
        Ok(())
    }

    /// Follows a pending survey if the stream has reached it, or if it calls for no change. Returns
    /// whether it did.
    fn follow(&mut self, place: usize) -> Result<bool> {
        let (job, session) = (self.job, self.session);
        let Pending { number, ref survey, ticket, differs } = self.pending[place];
        let survey = survey.clone();
        let is_reached = job.shared().has_applied(survey.position);
        if differs && !is_reached {
            return Ok(false);
        }
        let is_asked = ticket > self.answered;
        let version = job.engine().catalog().last_change();
        let is_known = |(last, then): &(Rc<Survey>, CommitNo)| {
            *then == version && last.catalog == survey.catalog
        };
        let drifts = || survey.catalog.tables.values().any(|table| table.drifts());
        if !self.followed.as_ref().is_some_and(is_known) || is_asked && drifts() {
            let _turn = session.turn(job.backend())?;
            let transaction = Rc::new(job.begin()?);
            let editor = &mut Editor {
                sql: &mut *self.sql,
                transaction: &transaction,
                subscription: &job.subscription,
            };
            let is_whole = editor.follow_survey(&survey, |id| session.is_newer_than(id, number))?;
            let has_edited = transaction.settled_catalog().is_none();
            if has_edited && !is_reached {
                self.pending[place].differs = true;
                return Ok(false);
            }
            if is_asked {
                editor.make_stale(DRIFTED, |mirror| mirror.drifts)?;
            }
            let conflicts = editor.conflicts(&survey);
            into_owned(transaction).commit(job.level)?;
            self.followed = is_whole.then(|| (survey, job.engine().catalog().last_change()));
            self.show_conflicts(conflicts);
        }
        session.forget_before(number);
        self.survey_failures = 0;
        job.shared().clear_failure(Task::AddTables);
        self.answered = self.answered.max(ticket);
        job.engine().comparisons().answer(ticket);
        Ok(true)
    }

    fn show_conflicts(&self, conflicts: Vec<String>) {
        let mut state = self.job.shared().lock();
        let new = conflicts.iter().filter(|it| !state.relay.conflicts.contains(it));
        new.for_each(|conflict| tracing::warn!("{conflict}"));
        state.relay.conflicts = conflicts;
    }

    /// Requests stay unanswered until a survey succeeds again.
    fn report(&mut self, error: &Error) {
        self.pending.clear();
        self.survey_failures += 1;
        tracing::warn!("the relay could not compare its tables with the source: {error}");
        if self.survey_failures >= FAILURES_TOLERATED {
            let failure =
                explain(error.code, "its tables cannot be compared with the source", error);
            self.job.shared().record_failure(Task::AddTables, failure, false);
        }
    }

    fn measure_lag(&mut self, survey: &Survey, began: Instant) {
        let applied = self.job.shared().applied();
        self.samples.retain(|(position, _)| *position > applied);
        let delay = Duration::from_micros(self.session.delay_micros.swap(0, Ordering::Relaxed));
        let is_behind = survey.position > applied;
        if is_behind && self.samples.len() < SAMPLES_MAX {
            self.samples.push_back((survey.position, began));
        }
        self.job.shared().lock().relay.lag = Some(SourceLag {
            oldest_unreached: self.samples.front().copied(),
            bytes: survey.position.max(applied).bytes_since(applied),
            time: if is_behind { delay } else { Duration::ZERO },
            held_bytes: survey
                .slot_restart
                .map(|restart| survey.position.max(restart).bytes_since(restart)),
        });
    }

    /// Collects the copies that have ended, and starts those that are due. Returns when more will be.
    fn tend_copies(&mut self) -> Option<Instant> {
        let job = self.job;
        let mut stale = job.engine().current_catalog().mirrors(job.subscription.id);
        stale.retain(|table| mirror(table).state.is_stale());
        let ended =
            self.copies.iter().filter_map(|(id, it)| Some((*id, it.worker.as_ref()?.0.outcome()?)));
        for (id, outcome) in ended.collect::<Vec<_>>() {
            self.collect(id, stale.iter().find(|table| table.id == id), outcome);
        }
        let now = Instant::now();
        let is_over = |id: &Oid, it: &mut Attempts| {
            let is_stale = stale.binary_search_by_key(id, |table| table.id).is_ok();
            !is_stale && it.worker.is_none() && (it.due <= now || it.failures > 0)
        };
        for (id, _) in self.copies.extract_if(.., is_over) {
            job.shared().clear_failure(Task::Sync(id));
            job.engine().comparisons().set_failing(id, false);
        }

        let workers_max = job.engine().config().current().max_sync_workers_per_subscription;
        let mut next = None;
        for table in stale {
            // A table that the source has dropped goes when the stream reaches that.
            let is_published =
                |id: &Oid| self.latest.as_ref().is_some_and(|it| it.published(*id).is_some());
            let Some(source_id) = mirror(&table).source_id.filter(is_published) else { continue };
            if self.running() >= workers_max {
                return None;
            }
            let id = table.id;
            let new = || Attempts { worker: None, due: now, backoff: BACKOFF, failures: 0 };
            let attempts = self.copies.entry(id).or_insert_with(new);
            if attempts.worker.is_none() && attempts.due <= now {
                let (session, stale) = (self.session.clone(), table.clone());
                let work = move |job: &Job| copier::run(job, &session, &stale, source_id);
                match Worker::start(&job.env, &job.subscription, WorkerKind::Sync(id), work) {
                    Ok(worker) => attempts.worker = Some((worker, now)),
                    Err(error) => self.collect(id, Some(&table), Err(error)),
                }
            }
            let waiting = self.copies.get(&id).filter(|it| it.worker.is_none());
            next = next.into_iter().chain(waiting.map(|it| it.due)).min();
        }
        next
    }

    fn running(&self) -> usize {
        self.copies.values().filter(|attempts| attempts.worker.is_some()).count()
    }

    fn collect(&mut self, id: Oid, table: Option<&Arc<Table>>, outcome: Result<()>) {
        let (job, has_company) = (self.job, self.running() > 1);
        let Some(attempts) = self.copies.get_mut(&id) else { return };
        let took = attempts.worker.take().map_or(Duration::ZERO, |(_, began)| began.elapsed());
        attempts.due = Instant::now() + took.clamp(COPY_PAUSE_MIN, COPY_PAUSE_MAX);
        let (Err(error), Some(table)) = (outcome, table) else {
            (attempts.failures, attempts.backoff) = (0, BACKOFF);
            job.shared().clear_failure(Task::Sync(id));
            return job.engine().comparisons().set_failing(id, false);
        };
        attempts.due += attempts
            .backoff
            .next_pause(job.engine().config().current().wal_retrieve_retry_interval);
        // The source may have slots and senders for only one copy at a time.
        if has_company
            && matches!(
                error.code,
                SqlState::CONFIGURATION_LIMIT_EXCEEDED | SqlState::TOO_MANY_CONNECTIONS
            )
        {
            return;
        }
        attempts.failures += 1;
        let what = format!("the copy of table \"{}\" failed", table.name.escape_debug());
        tracing::warn!("{what}: {error}");
        if attempts.failures >= FAILURES_TOLERATED
            || !is_transient(&error) && error.code != OVERTAKEN
        {
            job.shared().lock().statistics.sync_errors += 1;
            job.shared().record_failure(Task::Sync(id), explain(error.code, &what, &error), false);
            job.engine().comparisons().set_failing(id, true);
        }
    }
}
