//! A sync worker: copies one table, catches up with the apply worker, and hands the table over.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_catalog::{Object, SubscribedTable, SyncState, Table};
use wakeline_engine::{LockMode, Transaction};
use wakeline_pgclient::malformed;
use wakeline_sql::subscriptions::CopyProgress;
use wakeline_types::{Error, Lsn, Oid, Result, SqlState, TimelineId, Timestamp, random_u64};

use crate::applier::{Applier, Scope};
use crate::catalog::change_subscribed_table;
use crate::client::Client;
use crate::follow::follow;
use crate::message::Message;
use crate::publisher::{Publisher, Reader, RemoteTable, identify};
use crate::stream::{ChangeStream, Received, ReplicationStream, Status};
use crate::target::Target;
use crate::worker::{Job, into_owned};
use crate::{copy, create_tables, resume};

/// How long a finished copy waits for the apply worker to reach its snapshot, before it commits
/// anyway. The limit avoids a deadlock: the apply worker may be waiting for a session that waits
/// for this table.
const APPLY_WAIT_TIMEOUT: Duration = Duration::from_secs(5);
/// The progress view is updated each time that this many bytes have been copied.
const PROGRESS_BYTES: u64 = 64 << 10;

/// Runs a sync worker. If it returns without having copied the table, the supervisor restarts it.
pub(crate) fn run(job: &Job, entry: &SubscribedTable) -> Result<()> {
    let subscription = &job.subscription;
    let shared = job.shared();
    let copying = |entry: &mut SubscribedTable| entry.state = SyncState::Copying;
    if !job.update_catalog(|transaction| change_subscribed_table(transaction, entry.id, copying))? {
        return Ok(());
    }
    let mut progress = CopyProgress { started: Timestamp::now(), ..Default::default() };
    shared.lock().copies.insert(entry.table, progress);

    // The name is random because an earlier attempt's slot may briefly outlive its connection.
    let slot = format!("pg_{}_sync_{}_{}", subscription.id, entry.table, random_u64() as u32);
    let same_log = |client: &mut Client| {
        let (identity, _) = identify(client)?;
        resume::require_same_log(job, &identity).map(|()| identity)
    };
    let (mut publisher, identity) =
        Publisher::connect_where(subscription, &slot, job.backend(), same_log)?;
    shared.sync_connected(entry.table);
    let snapshot = publisher.begin_with_snapshot(&slot)?;
    if subscription.options.ddl {
        // Wait for earlier DDL, so that the local table has the definition that the snapshot sees.
        shared.await_applied(snapshot, job.backend(), None)?;
    }
    let named = job.update_catalog(|transaction| open(transaction, entry.table))?;
    let remote = publisher.table(&named.schema, &named.name)?;
    progress.expected_rows = remote.expected_rows;

    let mut applier = Applier::new(job, publisher.quirks())?;
    if subscription.options.makes_tables() {
        // Alter the table in a separate transaction, so that readers are not locked out for the
        // whole copy.
        let transaction = Rc::new(job.begin()?);
        let sql = &mut *applier.sql;
        let table = &open(&transaction, entry.table)?;
        follow(job, sql, &transaction, table, &remote.relation)?;
        if entry.created {
            let numbers = remote.column_numbers.clone();
            change_subscribed_table(&transaction, entry.id, |now| now.column_numbers = numbers)?;
        }
        into_owned(transaction).commit(job.level)?;
    }
    let transaction = Rc::new(job.begin()?);
    let table = open(&transaction, entry.table)?;
    let target =
        Target::new(&transaction, table, &remote.relation, publisher.quirks(), &*applier.sql)?;
    if let Err(error) = copy_rows(job, &mut publisher, &remote, target, &transaction, &mut progress)
    {
        drop((transaction, publisher));
        let transaction = Rc::new(job.begin()?);
        let relaxed =
            entry.created && create_tables::relax(&mut *applier.sql, &transaction, &named, &error)?;
        return if relaxed { into_owned(transaction).commit(job.level) } else { Err(error) };
    }
    publisher.require_unrewritten(&remote)?;
    publisher.client.query("COMMIT")?;
    // A standby may have changed its timeline before the snapshot was taken.
    same_log(&mut publisher.client)?;
    shared.await_applied(snapshot, job.backend(), Some(Instant::now() + APPLY_WAIT_TIMEOUT))?;

    let mut catch_up = CatchUp {
        job,
        applier,
        table: entry.table,
        slot,
        timeline: identity.timeline(),
        publisher: Some(publisher),
        stream: None,
        in_transaction: false,
        position: snapshot,
    };
    // Catch up most of the way while the apply worker runs, and then pause it for the rest.
    catch_up.reach(shared.begun(), &transaction)?;
    let pause = shared.pause_apply();
    catch_up.reach(pause.position, &transaction)?;
    // The lock keeps the apply worker from changing to another timeline until this has committed.
    transaction.lock_id(subscription.origin, LockMode::AccessShare)?;
    resume::require_same_log(job, &identity)?;
    let position = snapshot.max(pause.position);
    let state =
        if shared.has_applied(position) { SyncState::Ready } else { SyncState::Synchronized };
    let hand_over = |entry: &mut SubscribedTable| {
        entry.state = state;
        entry.position = Some(position);
    };
    if !change_subscribed_table(&transaction, entry.id, hand_over)? {
        return Ok(());
    }
    job.backend().check()?;
    progress.caught_up = catch_up.applier.applied;
    progress.finished = Some(Timestamp::now());
    shared.lock().copies.insert(entry.table, progress);
    into_owned(transaction).commit(job.level)?;
    drop(pause);
    tracing::info!(
        "subscription \"{}\" has copied {} rows of table \"{}\", and caught up on {} changes",
        subscription.name.escape_debug(),
        progress.rows,
        named.name.escape_debug(),
        progress.caught_up
    );
    Ok(())
}

fn open(transaction: &Transaction, table: Oid) -> Result<Arc<Table>> {
    let found =
        transaction.lock_object(table, LockMode::RowExclusive)?.and_then(Object::into_table);
    found.ok_or_else(|| Error::new(SqlState::QUERY_CANCELED, "the table has been dropped"))
}

fn copy_rows(
    job: &Job,
    publisher: &mut Publisher,
    remote: &RemoteTable,
    mut target: Target,
    transaction: &Rc<Transaction>,
    progress: &mut CopyProgress,
) -> Result<()> {
    let table = target.table.id;
    let mut scratch = Vec::new();
    let mut shown = 0;
    let copied = publisher.client.copy_out(&remote.copy_statement, |line| {
        let width = target.width();
        let count = copy::read_line(line, width, &mut scratch, |at, datum| target.set(at, datum))?;
        target.check_width(count)?;
        target.insert(transaction)?;
        progress.rows += 1;
        progress.bytes += line.len() as u64;
        if progress.bytes >= shown + PROGRESS_BYTES {
            shown = progress.bytes;
            job.shared().lock().copies.insert(table, *progress);
        }
        Ok(())
    });
    job.shared().lock().copies.insert(table, *progress);
    copied.map_err(|mut error| {
        if error.code == SqlState::INSUFFICIENT_PRIVILEGE && error.hint.is_none() {
            error = error.hint(
                "The publisher's role needs SELECT on the table, and BYPASSRLS if the table has row security.",
            );
        }
        let column = error.column.as_ref().map(|[.., name]| format!(", column {name}"));
        let name = &remote.relation.name;
        let line = progress.rows + 1;
        error.context(format!("COPY {name}, line {line}{}", column.unwrap_or_default()))
    })
}

struct CatchUp<'a> {
    job: &'a Job,
    applier: Applier<'a>,
    table: Oid,
    slot: String,
    timeline: TimelineId,
    /// The connection becomes `stream` if the apply worker has skipped anything since the snapshot.
    publisher: Option<Publisher>,
    stream: Option<ChangeStream>,
    /// Whether the stream is between the begin and commit messages of a transaction.
    in_transaction: bool,
    /// The table has every transaction that finishes before this, and none that finishes later.
    /// Within a transaction, this is where that transaction finishes.
    position: Lsn,
}

impl CatchUp<'_> {
    /// Applies the transactions that finish before `goal`.
    fn reach(&mut self, goal: Lsn, transaction: &Rc<Transaction>) -> Result<()> {
        let job = self.job;
        if let Some(publisher) = self.publisher.take_if(|_| self.position < goal) {
            let from = (self.timeline, self.position);
            let settings = job.engine().config().current();
            self.stream = Some(publisher.stream(Reader::Sync, &self.slot, from, &settings)?);
        }
        let Some(mut stream) = self.stream.take() else { return Ok(()) };
        while self.position < goal {
            if !stream.has_message() {
                job.shared().record_message(Some(self.table), self.position, stream.last_sent());
                stream.report(Status { applied: self.position, flushed: Lsn::ZERO }, false)?;
                if !stream.fill()? {
                    stream.wait(None)?;
                }
                continue;
            }
            match stream.take()? {
                Received::Data(bytes) => self.handle(Message::parse(bytes)?, transaction)?,
                Received::Keepalive { position, .. } if !self.in_transaction => {
                    self.position = self.position.max(position);
                }
                _ => {}
            }
        }
        stream.verify_timeline(self.position)?;
        self.stream = Some(stream);
        Ok(())
    }

    fn handle(&mut self, message: Message<'_>, transaction: &Rc<Transaction>) -> Result<()> {
        match (self.in_transaction, message) {
            (false, Message::Begin { xid, finish, prepared: false }) => {
                self.applier.begin(Scope::Table(self.table), xid, Some(finish));
                self.position = finish;
                self.in_transaction = true;
            }
            (true, Message::Origin { .. }) if self.job.subscription.options.local_only => {
                self.applier.scope = Scope::Nothing;
            }
            (true, Message::Origin { .. }) => {}
            (true, Message::Content(content)) => self.applier.apply(transaction, content)?,
            (true, Message::Commit(finish)) => {
                self.position = finish.end;
                self.in_transaction = false;
            }
            _ => return Err(malformed("a message of the stream out of its turn")),
        }
        Ok(())
    }
}
