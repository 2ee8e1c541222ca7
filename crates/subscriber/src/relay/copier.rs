//! Copies one table at a temporary slot's consistent point, and puts the copy in the place of a stale one.
//!
//! The stream goes on meanwhile, and keeps the table's later changes in a backlog. The rows, those
//! changes and the new definition are one commit, of which consumers are told nothing.

use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;
use wakeline_catalog::{CopyState, Mirror, Object, Table};
use wakeline_engine::{Mismatch, RowAction, Transaction};
use wakeline_sql::subscriptions::CopyProgress;
use wakeline_types::temporary::Purpose;
use wakeline_types::{Error, Lsn, Oid, Result, SqlState, Timestamp, random_u64};

use super::backlog::Backlog;
use super::editor::Editor;
use super::rows::{RowReader, unreadable_column};
use super::session::Session;
use super::shape::{as_surveyed, is_as_described, mirror, mirror_mut};
use super::survey::{SourceTable, Survey};
use crate::client::Client;
use crate::message::Change;
use crate::publisher::{Publisher, identify};
use crate::resume;
use crate::worker::{Job, into_owned};

/// The progress view is updated each time that this many bytes have been copied.
const PROGRESS_BYTES: u64 = 64 << 10;
/// The stream pauses for the rest of the backlog once that is this short, or after this many rounds.
const SHORT_BACKLOG: u64 = 1000;
const ROUNDS_MAX: usize = 20;
/// Marks the error for a primary key that is too long to be a row's key here.
const LONG_KEY: &str = "long_key";

/// The error of a copy that may well succeed when it is tried again.
pub(super) const OVERTAKEN: SqlState = SqlState::OBJECT_IN_USE;

fn overtaken() -> Error {
    Error::new(OVERTAKEN, "the source changed the table while it was being copied")
}

struct Copier<'a> {
    job: &'a Job,
    session: &'a Session,
    source_id: Oid,
    transaction: Rc<Transaction>,
    /// The definition of the new copy, which is in no catalog yet.
    table: Table,
    reader: RowReader,
    progress: CopyProgress,
}

/// Has the stream keep a table's changes until it is dropped.
struct Tap<'a> {
    session: &'a Session,
    source_id: Oid,
    backlog: Arc<Mutex<Backlog>>,
}

impl Drop for Tap<'_> {
    fn drop(&mut self) {
        self.session.backlogs.lock().remove(&self.source_id);
    }
}

/// Makes one attempt at a copy. It also returns `Ok` if it has only learnt how the next must keep a value.
pub(super) fn run(job: &Job, session: &Session, stale: &Table, source_id: Oid) -> Result<()> {
    let error = match copy(job, session, stale, source_id) {
        Err(error) => error,
        copied => return copied,
    };
    // A value that cannot be kept as usual is noted, and the next attempt keeps it in another way.
    let note = |own: &mut Mirror| match unreadable_column(&error) {
        Some(column) => own.text_columns.push(column.to_owned()),
        None => own.has_long_keys = true,
    };
    if unreadable_column(&error).is_none() && error.routine != Some(LONG_KEY) {
        return Err(error);
    }
    let _turn = session.turn(job.backend())?;
    let transaction = Rc::new(job.begin()?);
    let editor = &mut Editor {
        sql: &mut *job.open_session()?,
        transaction: &transaction,
        subscription: &job.subscription,
    };
    if let Some(mut table) = editor.table(stale.id).map(Arc::unwrap_or_clone) {
        note(mirror_mut(&mut table));
        editor.save(table)?;
    }
    into_owned(transaction).commit(job.level)
}

fn copy(job: &Job, session: &Session, stale: &Table, source_id: Oid) -> Result<()> {
    let progress = CopyProgress { started: Timestamp::now(), ..Default::default() };
    job.shared().lock().copies.insert(stale.id, progress);
    // The tap comes before the snapshot, so every later transaction is in the backlog.
    let tap = Tap {
        session,
        source_id,
        backlog: Arc::new(Mutex::new(Backlog::new(
            job.engine().temporary_space(Purpose::Ordinary),
        ))),
    };
    let turn = session.turn(job.backend())?;
    session.backlogs.lock().insert(source_id, tap.backlog.clone());
    drop(turn);

    // The name is random because an earlier attempt's slot may briefly outlive its connection.
    let slot = format!("pg_{}_sync_{}_{}", job.subscription.id, stale.id, random_u64() as u32);
    let same_log = |client: &mut Client| resume::require_same_log(job, &identify(client)?.0);
    let (mut publisher, ()) =
        Publisher::connect_where(&job.subscription, &slot, job.backend(), same_log)?;
    let snapshot = publisher.begin_with_snapshot(&slot)?;
    let client = &mut publisher.client;
    let survey = Survey::within_transaction(client, &job.subscription, Some(source_id))?;
    let source = survey.published(source_id).ok_or_else(overtaken)?;

    let transaction = Rc::new(job.begin()?);
    let table =
        Table { space: transaction.new_id()?, ..as_surveyed(stale, source, &survey.catalog.types) };
    let progress = CopyProgress { expected_rows: source.expected_rows, ..progress };
    let mut copier = Copier {
        job,
        session,
        source_id,
        transaction,
        table,
        reader: RowReader::default(),
        progress,
    };
    let copied = copier.copy_rows(client, source);
    let is_misnamed = |error: &Error| {
        matches!(error.code, SqlState::UNDEFINED_TABLE | SqlState::UNDEFINED_COLUMN)
    };
    copied.map_err(|error| if is_misnamed(&error) { overtaken() } else { error })?;
    client.query("COMMIT")?;
    // `COPY` goes by the present names, and the survey by those of the snapshot.
    let after = Survey::take(client, &job.subscription, Some(source_id))?;
    if after.published(source_id).map(SourceTable::copy_statement) != Some(source.copy_statement())
    {
        return Err(overtaken());
    }
    same_log(client)?;
    drop(publisher);

    job.shared().await_applied(snapshot.max(survey.position), job.backend(), None)?;
    for _ in 0..ROUNDS_MAX {
        let backlog = tap.backlog.lock().take();
        let is_short = backlog.count <= SHORT_BACKLOG;
        copier.catch_up(backlog, snapshot)?;
        if is_short {
            break;
        }
    }
    let _turn = session.turn(job.backend())?;
    let rest = tap.backlog.lock().take();
    copier.catch_up(rest, snapshot)?;
    copier.hand_over(&survey, source)
}

impl Copier<'_> {
    fn copy_rows(&mut self, client: &mut Client, source: &SourceTable) -> Result<()> {
        let width = self.table.live_columns().count();
        let mut shown = 0;
        let copied = client.copy_out(&source.copy_statement(), |line| {
            self.reader.read_line(&self.table, width, line)?;
            self.write()?;
            self.progress.rows += 1;
            self.progress.bytes += line.len() as u64;
            if self.progress.bytes >= shown + PROGRESS_BYTES {
                shown = self.progress.bytes;
                self.show_progress();
            }
            Ok(())
        });
        self.show_progress();
        copied.map_err(|error| match error.code {
            SqlState::INSUFFICIENT_PRIVILEGE if error.hint.is_none() => error.hint(
                "The source's role needs SELECT on the table, and BYPASSRLS if the table has row security.",
            ),
            _ => error,
        })
    }

    fn show_progress(&self) {
        self.job.shared().lock().copies.insert(self.table.id, self.progress);
    }

    #[inline]
    fn write(&mut self) -> Result<()> {
        let row = &mut self.reader.row;
        let mut mismatch = self.transaction.copy_row(&self.table, row)?;
        // A copy that drifts is right only as of its snapshot, and takes what it can of later changes.
        if mismatch.is_some_and(|it| it != Mismatch::LongKey) && mirror(&self.table).drifts {
            if (mismatch, row.action) == (Some(Mismatch::TakenKey), RowAction::Insert) {
                row.action = RowAction::Update;
                self.transaction.copy_row(&self.table, row)?;
            }
            mismatch = None;
        }
        match mismatch {
            None => Ok(()),
            Some(Mismatch::LongKey) => Err(overtaken().routine(LONG_KEY)),
            Some(Mismatch::MissingRow) if mirror(&self.table).identity.is_empty() => {
                let message = "the table has no replica identity, by which to find a changed row";
                Err(Error::new(OVERTAKEN, message)
                    .hint("Give the partitioned table the key that its partitions have."))
            }
            Some(_) => Err(overtaken()),
        }
    }

    fn catch_up(&mut self, backlog: Backlog, snapshot: Lsn) -> Result<()> {
        if backlog.has_stray_rows {
            return Err(overtaken());
        }
        backlog.replay(snapshot, |relation, content| {
            self.job.backend().check()?;
            match content.parse()? {
                Change::Row(_, change) if is_as_described(&self.table, relation) => {
                    self.reader.read_change(&self.table, change)?;
                    self.progress.caught_up += 1;
                    self.write()
                }
                _ => Err(overtaken()),
            }
        })
    }

    /// Commits the copy. It stays unconfirmed until a survey has shown that no migration overtook it.
    fn hand_over(mut self, survey: &Survey, source: &SourceTable) -> Result<()> {
        let job = self.job;
        let mut sql = job.open_session()?;
        let editor = &mut Editor {
            sql: &mut *sql,
            transaction: &self.transaction,
            subscription: &job.subscription,
        };
        let found =
            editor.catalog(|catalog| catalog.object(self.table.id)).and_then(Object::into_table);
        let Some(now) = found.filter(|now| mirror(now).state.is_stale()) else { return Ok(()) };
        let mut table =
            Table { space: self.table.space, ..as_surveyed(&now, source, &survey.catalog.types) };
        if table.columns != self.table.columns
            || mirror(&table).placement != mirror(&self.table).placement
        {
            return Err(overtaken());
        }
        // The filters must be bound to the columns of the copy. The stream has judged the rest.
        let mut places = mirror(&now).publications.clone();
        let rebound = editor.places_of(&table, source);
        for place in places.iter_mut().filter(|place| !place.takes_all) {
            let is_same = |it: &&wakeline_catalog::PublishedIn| it.fingerprint == place.fingerprint;
            *place = rebound
                .iter()
                .find(is_same)
                .cloned()
                .unwrap_or_else(|| wakeline_catalog::PublishedIn::unsure(&place.publication));
        }
        let own = mirror_mut(&mut table);
        (own.state, own.publications) = (CopyState::Unconfirmed, places);
        editor.save(table)?;
        self.progress.finished = Some(Timestamp::now());
        self.show_progress();
        into_owned(self.transaction).commit(job.level)?;
        self.session.outdate_surveys(self.source_id);
        self.session.ask_for_survey(job);
        tracing::info!(
            "the relay has copied {} rows of table \"{}\", and caught up on {} changes",
            self.progress.rows,
            now.name.escape_debug(),
            self.progress.caught_up
        );
        Ok(())
    }
}
