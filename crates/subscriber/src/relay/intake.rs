//! The relay's apply worker: logs what the source sends, as it was sent, and updates the copies.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use wakeline_catalog::{CopyState, Object, Table};
use wakeline_engine::{LockMode, Mismatch, Transaction};
use wakeline_pgclient::malformed;
use wakeline_sql::ApplySession;
use wakeline_types::{CommitNo, Lsn, Oid, Origin, Result, SourceOrigin, Timestamp};

use super::backlog::Backlog;
use super::comparison::Description;
use super::editor::{Editor, mark_stale};
use super::rows::{RowReader, unreadable_column};
use super::session::{Session, Surveyor, Turn};
use super::shape::{as_described, is_as_described, mirror, mirror_mut};
use super::survey::{SourceTypes, Survey};
use super::watcher;
use crate::apply::{Destination, Progress};
use crate::catalog::change_subscription;
use crate::message::{Change, Content, Finish, Message, RemoteRelation, RemoteXid, RowChange};
use crate::publisher::{Publisher, Reader};
use crate::resume;
use crate::system_identity::SystemIdentity;
use crate::worker::{Job, Worker, WorkerKind, into_owned};

/// How long the stream waits for one survey, and for a commit to become visible on the source.
const SURVEY_PATIENCE: Duration = Duration::from_secs(5);
const VISIBILITY_PATIENCE: Duration = Duration::from_millis(200);
/// After a survey has failed, the stream does not wait for another for this long.
const SURVEY_RESPITE: Duration = Duration::from_secs(5);
/// Marks the error for a description that only a new connection will replace.
const OUTDATED: &str = "outdated_description";

/// Relays the stream of `slot` until it fails.
pub(crate) fn run(
    job: &Job,
    publisher: Publisher,
    slot: &str,
    identity: &SystemIdentity,
    mut progress: Progress<'_>,
) -> Result<()> {
    let session = Arc::new(Session::new(publisher.client.server().clone()));
    let settings = job.engine().config().current();
    let from = (identity.timeline(), progress.applied);
    let mut stream = publisher.stream(Reader::Relay, slot, from, &settings)?;
    if resume::is_overridden(job) {
        distrust_copies(job)?;
    }
    progress.start(identity)?;
    job.engine().comparisons().set_source_down(false);
    let shared = session.clone();
    let _watcher = Worker::start(&job.env, &job.subscription, WorkerKind::Watcher, move |job| {
        watcher::run(job, &shared)
    })?;
    let now = job
        .engine()
        .current_catalog()
        .object(job.subscription.id)
        .and_then(Object::into_subscription);
    let mut intake = Intake {
        job,
        session: &session,
        sql: job.open_session()?,
        open: None,
        skip: now.and_then(|subscription| subscription.skip),
        relations: HashMap::default(),
        last_described: None,
        announced: HashMap::default(),
        reader: RowReader::default(),
        surveyor: Surveyor::default(),
        survey: None,
        respite_end: Instant::now(),
    };
    progress.follow(&mut intake, &mut stream)
}

/// Has every table copied again, because the stream may have passed over some of its changes.
fn distrust_copies(job: &Job) -> Result<()> {
    let transaction = Rc::new(job.begin()?);
    let (sql, subscription) = (&mut *job.open_session()?, &job.subscription);
    Editor { sql, transaction: &transaction, subscription }
        .make_stale("the relay's position was set by hand", |_| true)?;
    into_owned(transaction).commit(job.level)
}

/// The source's transaction that is being relayed.
struct Open<'a> {
    transaction: Rc<Transaction>,
    xid: RemoteXid,
    finish: Lsn,
    origin: SourceOrigin,
    backlogs: Vec<(Oid, Arc<Mutex<Backlog>>)>,
    /// Whether a survey that sees this transaction has been waited for in vain.
    is_unseen: bool,
    /// Whether the watcher has work once this commits.
    needs_watcher: bool,
    /// It is the last field, so that it is released after a rollback.
    _turn: Turn<'a>,
}

struct Described {
    relation: Arc<RemoteRelation>,
    /// The mirror, and the catalog's version when it was looked up. `None` until a change follows the
    /// description, since the source also describes partitions whose changes it sends under their root.
    table: Option<(Arc<Table>, Option<CommitNo>)>,
}

struct Intake<'a> {
    job: &'a Job,
    session: &'a Session,
    sql: Box<dyn ApplySession>,
    open: Option<Open<'a>>,
    /// The position from `ALTER SUBSCRIPTION ... SKIP`.
    skip: Option<Lsn>,
    relations: HashMap<Oid, Described>,
    /// The relation that has been described since the last change. If the next change is of another,
    /// this is the partition in which that change was made.
    last_described: Option<Oid>,
    /// The schema and the name in each Type message.
    announced: HashMap<Oid, [String; 2]>,
    reader: RowReader,
    surveyor: Surveyor,
    survey: Option<Survey>,
    respite_end: Instant,
}

fn origin(
    job: &Job,
    position: Option<Lsn>,
    time: Option<Timestamp>,
    of_source: SourceOrigin,
) -> Option<Origin> {
    Some(Origin { relayed: Some(of_source), ..job.origin(position, time) })
}

impl Destination for Intake<'_> {
    fn is_idle(&self) -> bool {
        self.open.is_none()
    }

    #[inline]
    fn handle(&mut self, message: Message<'_>, progress: &mut Progress<'_>) -> Result<bool> {
        let job = self.job;
        match (self.open.take(), message) {
            (Some(mut open), Message::Content(content)) => {
                match self.take(&mut open, content) {
                    Ok(()) => {}
                    Err(error) if error.routine == Some(OUTDATED) => return Ok(false),
                    Err(error) => {
                        let Open { xid, finish, .. } = open;
                        return Err(error
                            .context(format!("relaying transaction {xid}, finished at {finish}")));
                    }
                }
                self.open = Some(open);
            }
            (None, Message::Begin { xid, finish, prepared: false }) => {
                self.open = Some(self.begin(xid, finish)?)
            }
            (Some(mut open), Message::Origin { name, position }) => {
                open.origin = SourceOrigin::Replicated { name: name.into(), position };
                open.transaction.set_origin(origin(job, None, None, open.origin.clone()))?;
                self.open = Some(open);
            }
            (Some(open), Message::Commit(finish)) => self.commit(open, finish, progress)?,
            (None, Message::Content(content))
                if let Change::Message { position, prefix, content } = content.parse()? =>
            {
                // The record carries the position, so the transaction needs no commit.
                let (transaction, position) = (job.begin()?, position.max(progress.applied));
                transaction.set_origin(origin(job, Some(position), None, SourceOrigin::Local))?;
                transaction.emit_message(false, prefix, content)?;
                progress.reached(position);
            }
            _ => return Err(malformed("a message of the stream out of its turn")),
        }
        Ok(true)
    }
}

impl<'a> Intake<'a> {
    fn begin(&mut self, xid: RemoteXid, finish: Lsn) -> Result<Open<'a>> {
        let _turn = self.session.turn_for_stream(self.job.backend())?;
        self.job.shared().begin(finish, self.job.backend())?;
        let backlogs =
            self.session.backlogs.lock().iter().map(|(id, it)| (*id, it.clone())).collect();
        let transaction = Rc::new(self.job.begin()?);
        let origin = SourceOrigin::Local;
        Ok(Open {
            transaction,
            xid,
            finish,
            origin,
            backlogs,
            is_unseen: false,
            needs_watcher: false,
            _turn,
        })
    }

    fn commit(
        &mut self,
        open: Open<'_>,
        finish: Finish,
        progress: &mut Progress<'_>,
    ) -> Result<()> {
        let job = self.job;
        let (transaction, position) =
            (into_owned(open.transaction), finish.end.max(progress.applied));
        if self.skip.take().is_some() {
            change_subscription(&transaction, job.subscription.id, |now| now.skip = None)?;
        }
        transaction.set_origin(origin(job, Some(position), Some(finish.time), open.origin))?;
        transaction.commit(job.level)?;
        progress.reached(position);
        let delay = Timestamp::now().0.saturating_sub(finish.time.0);
        self.session.delay_micros.store(delay.try_into().unwrap_or(0), Ordering::Relaxed);
        if open.needs_watcher {
            self.session.ask_for_survey(job);
        }
        Ok(())
    }

    #[inline]
    fn take(&mut self, open: &mut Open<'_>, content: Content<'_>) -> Result<()> {
        let is_skipped = self.skip == Some(open.finish);
        match content.parse()? {
            Change::Row(id, _) if is_skipped => self.skip_change(open, id)?,
            Change::Truncate { relations, .. } if is_skipped => {
                relations.into_iter().try_for_each(|id| self.skip_change(open, id))?;
            }
            Change::Row(id, change) => {
                if let Some(partition) = self.last_described.take().filter(|last| *last != id) {
                    self.check_partition(open, id, partition)?;
                }
                self.relay_row(open, id, change)?;
                self.keep_for_copy(open, id, content);
            }
            Change::Truncate { relations, restart_identity, cascade } => {
                self.last_described = None;
                self.truncate(open, &relations, restart_identity, cascade)?;
                relations.into_iter().for_each(|id| self.keep_for_copy(open, id, content));
            }
            Change::Relation(id, relation) => {
                self.last_described = Some(id);
                self.relations.insert(id, Described { relation: Arc::new(relation), table: None });
            }
            Change::Type { id, schema, name } => {
                self.announced.insert(id, [schema, name].map(str::to_owned));
            }
            Change::Message { prefix, content, .. } if !is_skipped => {
                open.transaction.relay_message(prefix, content)?;
            }
            Change::Message { .. } | Change::Notice(_) => {}
        }
        Ok(())
    }

    #[inline]
    fn keep_for_copy(&self, open: &Open<'_>, id: Oid, content: Content<'_>) {
        for (_, backlog) in open.backlogs.iter().filter(|(copied, _)| *copied == id) {
            backlog.lock().push(open.finish, &self.relations[&id].relation, content);
        }
    }

    #[inline]
    fn relay_row(&mut self, open: &mut Open<'_>, id: Oid, change: RowChange<'_>) -> Result<()> {
        let mut table = self.table_for(open, id)?;
        while let Err(error) = self.reader.read_change(&table, change) {
            let column = unreadable_column(&error).ok_or_else(|| error.clone())?;
            let mut edited = Table::clone(&table);
            mirror_mut(&mut edited).text_columns.push(column.to_owned());
            let edited = as_described(&edited, &self.relations[&id].relation, &self.types());
            let reason = format!("column \"{column}\" has a value that must be kept as text");
            table = self.invalidate(open, edited, &reason)?;
        }
        let Some(mismatch) = open.transaction.relay_row(&table, &mut self.reader.row)? else {
            return Ok(());
        };
        let mut table = Table::clone(&table);
        mirror_mut(&mut table).has_long_keys |= mismatch == Mismatch::LongKey;
        let reason = match mismatch {
            Mismatch::MissingRow => "a change did not find its row",
            Mismatch::TakenKey => "a change met a row with its key",
            Mismatch::MissingValue => "a change left out a value that the copy lacks",
            Mismatch::LongKey => "a key is too long to be kept in order",
        };
        self.invalidate(open, table, reason).map(drop)
    }

    /// Gives up the copy of `root` if no survey shows `partition` in it. A partition that has come and
    /// gone leaves no trace in the source's catalog, and its rows would stay in the copy.
    #[cold]
    fn check_partition(&mut self, open: &mut Open<'_>, root: Oid, partition: Oid) -> Result<()> {
        let table = self.table_for(open, root)?;
        let source = self.survey.as_ref().and_then(|survey| survey.published(root));
        if !source.is_some_and(|source| source.leaves.contains(&partition)) {
            self.invalidate(open, Table::clone(&table), "it had a partition that is gone")?;
            let backlogs = open.backlogs.iter().filter(|(copied, _)| *copied == root);
            backlogs.for_each(|(_, backlog)| backlog.lock().has_stray_rows = true);
        }
        Ok(())
    }

    fn skip_change(&mut self, open: &mut Open<'_>, id: Oid) -> Result<()> {
        self.last_described = None;
        let table = self.table_for(open, id)?;
        self.invalidate(open, Table::clone(&table), "a transaction was skipped").map(drop)
    }

    #[cold]
    fn invalidate(
        &mut self,
        open: &mut Open<'_>,
        mut table: Table,
        reason: &str,
    ) -> Result<Arc<Table>> {
        mark_stale(&mut table, reason);
        open.needs_watcher = true;
        let subscription = &self.job.subscription;
        Editor { sql: &mut *self.sql, transaction: &open.transaction, subscription }.save(table)
    }

    fn truncate(
        &mut self,
        open: &mut Open<'_>,
        ids: &[Oid],
        restart_identity: bool,
        cascade: bool,
    ) -> Result<()> {
        let described = ids.iter().map(|id| Ok(self.table_for(open, *id)?.id));
        let mut tables = Vec::new();
        for id in described.collect::<Result<Vec<_>>>()? {
            let locked = open.transaction.lock_object(id, LockMode::AccessExclusive)?;
            tables.extend(locked.and_then(Object::into_table));
        }
        open.transaction.truncate_for_relay(&tables, restart_identity, cascade)
    }

    /// The mirror of the source's table `id`, with the definition that was last described.
    #[inline]
    fn table_for(&mut self, open: &mut Open<'_>, id: Oid) -> Result<Arc<Table>> {
        let Some(Described { relation, table }) = self.relations.get_mut(&id) else {
            return Err(malformed(format_args!("a change to relation {id} before describing it")));
        };
        let version = open.transaction.settled_catalog();
        if let Some((known, as_of)) = table {
            if version.is_some() && version == *as_of {
                return Ok(known.clone());
            }
            // A survey or a copy may have brought a definition that the stream has not come to.
            let now =
                open.transaction.catalog(|catalog| catalog.mirror_of(self.job.subscription.id, id));
            let fits = |now: &Arc<Table>| {
                Arc::ptr_eq(now, known)
                    || (&now.schema, &now.name) == (&relation.schema, &relation.name)
                        && is_as_described(now, relation)
                        && !now.is_mirrored_parent()
            };
            if let Some(now) = now.filter(fits) {
                return Ok(table.insert((now, version)).0.clone());
            }
            // PostgreSQL describes a root again when a partition changes, but not when only the root does.
            let source = self.survey.as_ref().and_then(|survey| survey.published(id));
            if source.is_some_and(|source| source.is_partitioned) {
                return Err(malformed("an outdated description").routine(OUTDATED));
            }
        }
        let relation = relation.clone();
        let now = self.follow_description(open, id, &relation)?;
        self.relations.insert(id, Described { relation, table: Some((now.clone(), None)) });
        Ok(now)
    }

    #[cold]
    fn follow_description(
        &mut self,
        open: &mut Open<'_>,
        source_id: Oid,
        relation: &RemoteRelation,
    ) -> Result<Arc<Table>> {
        self.await_survey(open)?;
        let (xid, types) = (open.xid, self.types());
        let survey = self.survey.as_ref().filter(|survey| survey.sees(xid));
        let subscription = &self.job.subscription;
        let editor =
            &mut Editor { sql: &mut *self.sql, transaction: &open.transaction, subscription };
        let before = editor.catalog(|catalog| catalog.mirror_of(subscription.id, source_id));
        let table = editor.follow_description(&Description {
            source_id,
            relation,
            xid,
            survey,
            types: &types,
        })?;
        self.session.outdate_surveys(source_id);
        if before
            .as_ref()
            .is_none_or(|before| (&before.name, &before.columns) != (&table.name, &table.columns))
        {
            editor
                .unconfirm_parents(xid)?
                .into_iter()
                .for_each(|id| self.session.outdate_surveys(id));
        }
        open.needs_watcher |=
            before.as_ref() != Some(&table) || mirror(&table).state == CopyState::Unconfirmed;
        Ok(table)
    }

    fn types(&self) -> SourceTypes {
        let mut types = self.survey.as_ref().map(|it| it.catalog.types.clone()).unwrap_or_default();
        self.announced.iter().for_each(|(id, [schema, name])| types.announce(*id, schema, name));
        types
    }

    /// Waits briefly for a survey that sees the open transaction. Its commit may itself be waiting for
    /// this relay, as a synchronous standby of the source, so the stream then goes on without one.
    fn await_survey(&mut self, open: &mut Open<'_>) -> Result<()> {
        let deadline = Instant::now() + VISIBILITY_PATIENCE;
        while !open.is_unseen && !self.survey.as_ref().is_some_and(|survey| survey.sees(open.xid)) {
            if Instant::now() < self.respite_end {
                break;
            }
            match self.surveyor.survey(self.job, self.session, SURVEY_PATIENCE) {
                Ok((_, survey)) => self.survey = Some(survey),
                Err(error) => {
                    self.job.backend().check()?;
                    tracing::warn!("the relay could not compare a table with the source: {error}");
                    self.respite_end = Instant::now() + SURVEY_RESPITE;
                }
            }
            open.is_unseen = Instant::now() >= deadline;
        }
        Ok(())
    }
}
