//! A sync worker: copies one table, catches up with the apply worker, and hands the table over.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_catalog::{Object, SubscribedTable, SyncState, Table};
use wakeline_engine::{LockMode, Transaction};
use wakeline_pgclient::malformed;
use wakeline_types::{Error, Lsn, Oid, Result, SqlState, TimelineId, Timestamp, random_u64};

use crate::applier::{Applier, Scope};
use crate::board::CopyProgress;
use crate::client::Client;
use crate::follow::follow;
use crate::members::change_member;
use crate::message::Message;
use crate::publisher::{Publisher, Reader, RemoteTable, identify};
use crate::stream::{ChangeStream, Feed, Received, Status};
use crate::target::Target;
use crate::worker::{Job, sole};
use crate::{copy, create_tables, resume};

/// How long a copy waits for the apply worker to get as far, before it is committed ahead. It
/// cannot wait for ever, as the apply worker may be waiting for someone who waits for the table.
const PATIENCE: Duration = Duration::from_secs(5);
/// Progress is shown each time that this much has been copied.
const PROGRESS_BYTES: u64 = 64 << 10;

/// If it returns without having copied the table, it is started again.
pub(crate) fn run(job: &Job, member: &SubscribedTable) -> Result<()> {
    let (subscription, board) = (&job.subscription, job.board());
    let copying = |member: &mut SubscribedTable| member.state = SyncState::Copying;
    if !job.record(|transaction| change_member(transaction, member.id, copying))? {
        return Ok(());
    }
    let mut progress = CopyProgress { started: Timestamp::now(), ..Default::default() };
    board.lock().copies.insert(member.table, progress);

    // Another attempt's slot may last a moment longer than its connection.
    let slot = format!("pg_{}_sync_{}_{}", subscription.id, member.table, random_u64() as u32);
    let same_log = |client: &mut Client| {
        let (lineage, _) = identify(client)?;
        resume::require_same_log(job, &lineage).map(|()| lineage)
    };
    let (mut publisher, lineage) =
        Publisher::connect_where(subscription, &slot, job.backend(), same_log)?;
    board.sync_connected(member.table);
    let snapshot = publisher.begin_with_snapshot(&slot)?;
    if subscription.options.ddl {
        // So that the table here has the shape that the snapshot sees.
        board.await_applied(snapshot, job.backend(), None)?;
    }
    let named = job.record(|transaction| open(transaction, member.table))?;
    let remote = publisher.table(&named.schema, &named.name)?;
    progress.expected_rows = remote.expected_rows;

    let mut applier = Applier::new(job, publisher.manners())?;
    if subscription.options.makes_tables() {
        // On its own, so that readers are not locked out for the whole copy.
        let transaction = Rc::new(job.begin()?);
        let (sql, table) = (&mut *applier.sql, &open(&transaction, member.table)?);
        follow(job, sql, &transaction, table, &remote.relation)?;
        if member.created {
            let numbers = remote.column_numbers.clone();
            change_member(&transaction, member.id, |now| now.column_numbers = numbers)?;
        }
        sole(transaction).commit(job.level)?;
    }
    let transaction = Rc::new(job.begin()?);
    let table = open(&transaction, member.table)?;
    let target = Target::new(table, &remote.relation, publisher.manners(), &*applier.sql)?;
    if let Err(error) = copy_rows(job, &mut publisher, &remote, target, &transaction, &mut progress)
    {
        drop((transaction, publisher));
        let transaction = Rc::new(job.begin()?);
        let relaxed = member.created
            && create_tables::relax(&mut *applier.sql, &transaction, &named, &error)?;
        return if relaxed { sole(transaction).commit(job.level) } else { Err(error) };
    }
    publisher.require_unrewritten(&remote)?;
    publisher.client.query("COMMIT")?;
    // A standby may have changed its timeline before the snapshot was taken.
    same_log(&mut publisher.client)?;
    board.await_applied(snapshot, job.backend(), Some(Instant::now() + PATIENCE))?;

    let mut catch_up = CatchUp {
        job,
        applier,
        table: member.table,
        slot,
        timeline: lineage.timeline(),
        publisher: Some(publisher),
        stream: None,
        is_inside: false,
        position: snapshot,
    };
    // Most of the way while the other tables go on, and then the rest while they wait.
    catch_up.reach(board.begun(), &transaction)?;
    let hold = board.hold();
    catch_up.reach(hold.position, &transaction)?;
    // The lock keeps the apply worker from changing to another timeline until this has committed.
    transaction.lock_id(subscription.origin, LockMode::AccessShare)?;
    resume::require_same_log(job, &lineage)?;
    let position = snapshot.max(hold.position);
    let state =
        if board.has_applied(position) { SyncState::Ready } else { SyncState::Synchronized };
    let hand_over =
        |member: &mut SubscribedTable| (member.state, member.position) = (state, Some(position));
    if !change_member(&transaction, member.id, hand_over)? {
        return Ok(());
    }
    job.backend().check()?;
    (progress.caught_up, progress.finished) = (catch_up.applier.applied, Some(Timestamp::now()));
    board.lock().copies.insert(member.table, progress);
    sole(transaction).commit(job.level)?;
    drop(hold);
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
    let (table, mut scratch, mut shown) = (target.table.id, Vec::new(), 0);
    let copied = publisher.client.copy_out(&remote.copy_statement, |line| {
        let width = target.width();
        let count = copy::read_line(line, width, &mut scratch, |at, datum| target.set(at, datum))?;
        target.check_width(count)?;
        target.insert(transaction)?;
        progress.rows += 1;
        progress.bytes += line.len() as u64;
        if progress.bytes >= shown + PROGRESS_BYTES {
            shown = progress.bytes;
            job.board().lock().copies.insert(table, *progress);
        }
        Ok(())
    });
    job.board().lock().copies.insert(table, *progress);
    copied.map_err(|mut error| {
        if error.code == SqlState::INSUFFICIENT_PRIVILEGE && error.hint.is_none() {
            error = error.hint(
                "The publisher's role needs SELECT on the table, and BYPASSRLS if the table has row security.",
            );
        }
        let column = error.column.as_ref().map(|[.., name]| format!(", column {name}"));
        let (name, line) = (&remote.relation.name, progress.rows + 1);
        error.context(format!("COPY {name}, line {line}{}", column.unwrap_or_default()))
    })
}

struct CatchUp<'a> {
    job: &'a Job,
    applier: Applier<'a>,
    table: Oid,
    slot: String,
    timeline: TimelineId,
    /// It becomes the stream, if the apply worker has passed over anything since the snapshot.
    publisher: Option<Publisher>,
    stream: Option<ChangeStream>,
    /// Whether a transaction has begun.
    is_inside: bool,
    /// The table has every transaction that finishes before this, and none that finishes later.
    /// If one has begun, it finishes here.
    position: Lsn,
}

impl CatchUp<'_> {
    /// Applies the transactions that finish before `goal`.
    fn reach(&mut self, goal: Lsn, transaction: &Rc<Transaction>) -> Result<()> {
        let job = self.job;
        if let Some(publisher) = self.publisher.take_if(|_| self.position < goal) {
            let (from, settings) =
                ((self.timeline, self.position), job.engine().config().current());
            self.stream = Some(publisher.stream(Reader::Sync, &self.slot, from, &settings)?);
        }
        let Some(mut stream) = self.stream.take() else { return Ok(()) };
        while self.position < goal {
            if !stream.has_message() {
                job.board().heard(Some(self.table), self.position, stream.last_sent());
                stream.report(Status { applied: self.position, flushed: Lsn::ZERO }, false)?;
                if !stream.fill()? {
                    stream.wait(None)?;
                }
                continue;
            }
            match stream.take()? {
                Received::Data(bytes) => self.handle(Message::parse(bytes)?, transaction)?,
                Received::Keepalive { position, .. } if !self.is_inside => {
                    self.position = self.position.max(position);
                }
                _ => {}
            }
        }
        stream.vouch_for(self.position)?;
        self.stream = Some(stream);
        Ok(())
    }

    fn handle(&mut self, message: Message<'_>, transaction: &Rc<Transaction>) -> Result<()> {
        match (self.is_inside, message) {
            (false, Message::Begin { xid, finish, prepared: false }) => {
                self.applier.begin(Scope::Table(self.table), xid, Some(finish));
                (self.position, self.is_inside) = (finish, true);
            }
            (true, Message::Origin) if self.job.subscription.options.local_only => {
                self.applier.scope = Scope::Nothing;
            }
            (true, Message::Origin) => {}
            (true, Message::Content(content)) => self.applier.apply(transaction, content)?,
            (true, Message::Commit(finish)) => {
                (self.position, self.is_inside) = (finish.end, false)
            }
            _ => return Err(malformed("a message of the stream out of its turn")),
        }
        Ok(())
    }
}
