//! The apply worker: reads the subscription's slot, and commits what the publisher committed.

mod start;
mod streams;

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use wakeline_catalog::Object;
use wakeline_engine::Transaction;
use wakeline_pgclient::malformed;
use wakeline_types::{CommitNo, Lsn, Result, world};

pub(crate) use self::start::{run, slot_name};
use self::streams::Trial;
use crate::acknowledge::{Acknowledgements, Synchrony, safe_log};
use crate::applier::{Applier, Scope};
use crate::members::{change_subscription, is_same_work};
use crate::message::{Finish, Message, RemoteXid};
use crate::publisher::Manners;
use crate::spool::Spool;
use crate::stream::{Feed, Received, Status};
use crate::worker::{Job, sole};
use crate::{SystemIdentity, resume};

/// Progress over nothing that is published is logged in steps of this much, or after this long.
const QUIET_BYTES: u64 = 1 << 20;
const QUIET_TIME: Duration = Duration::from_secs(1);
/// Less than this from Wakeline may be only its own logging of such progress. It is left to add up,
/// so that two nodes that subscribe to each other fall quiet.
const ECHO_BYTES: u64 = 1 << 10;
/// How often an idle publisher is asked for its position, while a table waits for one.
const ASK_EVERY: Duration = Duration::from_millis(20);

enum Inside {
    Nothing,
    Transaction(Rc<Transaction>),
    /// A block of a stream.
    Stream(RemoteXid, Spool),
}

pub(crate) struct Apply<'a> {
    job: &'a Job,
    applier: Applier<'a>,
    inside: Inside,
    spools: HashMap<RemoteXid, Spool>,
    trial: Option<Trial>,
    /// The transaction that `SKIP` names, as of the commit beside it.
    skip: (Option<Lsn>, CommitNo),
    /// Every transaction that finishes before `applied` is committed here, and the log says so
    /// for `logged`.
    applied: Lsn,
    logged: Lsn,
    acknowledgements: Acknowledgements,
    synchrony: Synchrony,
    manners: Manners,
}

impl<'a> Apply<'a> {
    pub fn new(job: &'a Job, manners: Manners, start: Lsn) -> Result<Apply<'a>> {
        Ok(Apply {
            job,
            applier: Applier::new(job, manners)?,
            inside: Inside::Nothing,
            spools: HashMap::new(),
            trial: None,
            skip: (None, CommitNo::default()),
            applied: start,
            logged: resume::logged_position(job).unwrap_or_default(),
            acknowledgements: Acknowledgements::default(),
            synchrony: Synchrony::new(),
            manners,
        })
    }

    /// Applies a stream of the log `lineage`. It returns without an error only if the worker should
    /// be started afresh.
    pub fn follow(&mut self, lineage: &SystemIdentity, stream: &mut impl Feed) -> Result<()> {
        resume::adopt(self.job, lineage, self.applied)?;
        self.job.board().start_at(self.applied);
        let least_step = if self.manners.logs_acknowledgements { ECHO_BYTES } else { 1 };
        let (engine, board, latch) =
            (self.job.engine(), self.job.board(), self.job.backend().latch());
        let (mut next_question, mut has_heard, mut next_step) = (world::now(), false, None);
        loop {
            let mut must_reply = false;
            while stream.has_message() {
                has_heard = true;
                match stream.take()? {
                    Received::Data(bytes) if !self.handle(Message::parse(bytes)?)? => return Ok(()),
                    Received::Keepalive { position, wants_reply } => {
                        self.pass_to(position, wants_reply)?;
                        must_reply |= wants_reply;
                    }
                    _ => {}
                }
            }
            if std::mem::take(&mut has_heard) {
                board.heard(None, self.applied, stream.last_sent());
            }
            engine.log().origin_progress(self.job.subscription.origin).into_iter().for_each(
                |progress| {
                    self.acknowledgements.logged(progress);
                },
            );
            let has_more = stream.fill()?;
            // Before looking, so that no flush is missed. They fire too often to listen always.
            let _subscriptions = (!has_more && self.acknowledgements.is_waiting()).then(|| {
                [&engine.positions().notifiers().release, engine.senders().flushes_changed()]
                    .map(|it| it.subscribe(latch))
            });
            let flushed = self.acknowledgements.safe(|| safe_log(engine));
            stream.report(Status { applied: self.applied, flushed }, must_reply)?;
            if has_more {
                continue;
            }
            let is_behind = matches!(self.inside, Inside::Nothing)
                && self.applied.bytes_since(self.logged) >= least_step;
            next_step = is_behind.then(|| next_step.unwrap_or_else(|| world::now() + QUIET_TIME));
            if next_step.take_if(|due| *due <= world::now()).is_some() {
                self.pass_to(self.applied, true)?;
                continue;
            }
            let is_awaited = board.is_awaited();
            if is_awaited && next_question <= world::now() {
                stream.ask_for_position()?;
                next_question = world::now() + ASK_EVERY;
            }
            let unlogged = (self.applied > self.logged).then_some(self.applied);
            match self.synchrony.next_look(unlogged) {
                Some(due) if due <= world::now() => {
                    self.synchrony.look(stream, self.applied);
                    self.pass_to(self.applied, false)?;
                }
                due => {
                    let times = [due, next_step, is_awaited.then_some(next_question)];
                    stream.wait(times.into_iter().flatten().min())?
                }
            }
        }
    }

    /// It `is_due` also when the publisher wants a reply: its shutdown waits for the acknowledgement.
    fn pass_to(&mut self, position: Lsn, is_due: bool) -> Result<()> {
        if !matches!(self.inside, Inside::Nothing) {
            return Ok(());
        }
        self.applied = self.applied.max(position);
        self.job.board().advance(self.applied);
        let step = if is_due || self.synchrony.is_awaited { 1 } else { QUIET_BYTES };
        if self.applied.bytes_since(self.logged) >= step {
            let transaction = self.job.begin()?;
            transaction.set_origin(Some(self.job.origin(Some(self.applied), None)))?;
            transaction.commit(wakeline_settings::SynchronousCommit::Off)?;
            self.logged = self.applied;
        }
        Ok(())
    }

    /// Returns whether to go on.
    #[inline]
    fn handle(&mut self, message: Message<'_>) -> Result<bool> {
        match (&mut self.inside, &message) {
            (Inside::Transaction(open), Message::Content(content)) => {
                self.applier.apply(open, *content)?
            }
            (Inside::Stream(xid, spool), Message::Content(content)) => {
                let xid = *xid;
                if !self.manners.reports_every_rollback && content.subtransaction()? != xid {
                    self.stop_streaming();
                    return Ok(false);
                }
                spool.push(*content)?;
                self.try_early(xid, *content)?;
            }
            _ => return self.steer(message),
        }
        Ok(true)
    }

    fn steer(&mut self, message: Message<'_>) -> Result<bool> {
        let local_only = self.job.subscription.options.local_only;
        self.inside = match (std::mem::replace(&mut self.inside, Inside::Nothing), message) {
            (Inside::Nothing, Message::Begin { xid, finish, prepared }) => {
                self.give_up_trial();
                let Some(scope) = self.begin(xid, finish, prepared)? else { return Ok(false) };
                self.applier.begin(scope, xid, Some(finish));
                Inside::Transaction(Rc::new(self.job.begin()?))
            }
            // PostgreSQL 15 cannot leave these out itself.
            (inside @ Inside::Transaction(_), Message::Origin) => {
                self.applier.scope = if local_only { Scope::Nothing } else { self.applier.scope };
                inside
            }
            (Inside::Stream(xid, mut spool), Message::Origin) => {
                spool.has_origin = true;
                Inside::Stream(xid, spool)
            }
            (Inside::Transaction(open), Message::Commit(finish)) => self.end(open, finish, None)?,
            (Inside::Transaction(open), Message::Prepare(xid, finish)) => {
                self.end(open, finish, Some(xid))?
            }
            (Inside::Nothing, Message::FinishPrepared { xid, finish, commit }) => {
                self.give_up_trial();
                self.finish_prepared(xid, finish, commit)?
            }
            (Inside::Nothing, Message::Content(content)) if content.is_notice() => {
                self.give_up_trial();
                let transaction = Rc::new(self.job.begin()?);
                self.applier.begin(Scope::CopiedBefore(Lsn::MAX), RemoteXid::default(), None);
                self.applier.apply(&transaction, content)?;
                sole(transaction).commit(self.job.level).map(|()| Inside::Nothing)?
            }
            (Inside::Nothing, Message::StreamStart { xid, first }) => {
                self.start_block(xid, first)?
            }
            (Inside::Stream(xid, spool), Message::StreamStop) => {
                self.spools.insert(xid, spool);
                Inside::Nothing
            }
            (Inside::Nothing, Message::StreamAbort { xid, part }) => {
                if self.trial.as_ref().is_some_and(|trial| trial.xid == xid) {
                    self.give_up_trial();
                }
                match part == xid {
                    true => drop(self.spools.remove(&xid)),
                    false => drop(self.spools.entry(xid).and_modify(|spool| spool.undo(part))),
                }
                Inside::Nothing
            }
            (Inside::Nothing, Message::StreamFinish { xid, finish, prepared }) => {
                let Some(scope) = self.begin(xid, finish.start, prepared)? else {
                    return Ok(false);
                };
                let transaction = self.apply_stream(xid, finish.start, scope)?;
                self.end(transaction, finish, prepared.then_some(xid))?
            }
            _ => return Err(malformed("a message of the stream out of its turn")),
        };
        Ok(true)
    }

    /// Which tables a transaction is for, or nothing if this worker must end instead.
    fn begin(&mut self, xid: RemoteXid, finish: Lsn, prepared: bool) -> Result<Option<Scope>> {
        let (job, engine) = (self.job, self.job.engine());
        job.board().begin(finish, job.backend())?;
        if self.skip.1 < engine.catalog().last_change() {
            let as_of = engine.positions().visible();
            let now = engine.current_catalog().object(job.subscription.id);
            match now.and_then(Object::into_subscription) {
                Some(now) if is_same_work(&now, &job.subscription) => self.skip = (now.skip, as_of),
                _ => {
                    job.board().raise(&job.board().stale);
                    return Ok(None);
                }
            }
        }
        Ok(Some(match prepared {
            _ if self.skip.0 == Some(finish) => Scope::Nothing,
            // One that was prepared before `two_phase` began comes again, until it is committed.
            true if self.is_prepared(xid) => Scope::Nothing,
            // Every table is ready, and no copy holds it, however long ago it was prepared.
            true => Scope::CopiedBefore(Lsn::MAX),
            false => Scope::CopiedBefore(finish),
        }))
    }

    fn gid(&self, xid: RemoteXid) -> String {
        format!("{}{xid}", gid_prefix(self.job.subscription.id))
    }

    fn is_prepared(&self, xid: RemoteXid) -> bool {
        let gid = self.gid(xid);
        self.job.engine().log().prepared_transactions().iter().any(|each| *each.gid == *gid)
    }

    /// Commits the transaction, or prepares it as the publisher's `prepared`.
    fn end(
        &mut self,
        open: Rc<Transaction>,
        finish: Finish,
        prepared: Option<RemoteXid>,
    ) -> Result<Inside> {
        let (job, transaction) = (self.job, sole(open));
        let (skip, position) = (self.skip.0, self.applied.max(finish.end));
        let clear_skip = |transaction: &Transaction| {
            change_subscription(transaction, job.subscription.id, |now| {
                _ = now.skip.take_if(|it| Some(*it) == skip)
            })
        };
        transaction.set_origin(Some(job.origin(Some(position), Some(finish.time))))?;
        match prepared.filter(|xid| !self.is_prepared(*xid)) {
            Some(xid) => {
                transaction.prepare(&self.gid(xid), job.subscription.owner, job.level)?;
                skip.map_or(Ok(()), |_| job.record(clear_skip))?;
            }
            None => {
                skip.map_or(Ok(()), |_| clear_skip(&transaction))?;
                transaction.commit(job.level)?;
            }
        }
        let name = job.subscription.name.escape_debug();
        match skip {
            Some(skip) if skip == finish.start => {
                tracing::info!(
                    "subscription \"{name}\" has skipped the transaction that finished at {skip}"
                );
            }
            Some(skip) => tracing::warn!(
                "subscription \"{name}\" no longer skips {skip}: its next transaction finished at {}",
                finish.start
            ),
            None => {}
        }
        self.skip.0 = None;
        Ok(self.reached(position))
    }

    fn finish_prepared(&mut self, xid: RemoteXid, finish: Finish, commit: bool) -> Result<Inside> {
        let (job, position) = (self.job, self.applied.max(finish.end));
        let transaction = job.begin()?;
        transaction.set_origin(Some(job.origin(Some(position), Some(finish.time))))?;
        // A rollback may come for what was prepared before `two_phase` began.
        match commit || self.is_prepared(xid) {
            true => transaction.finish_prepared(&self.gid(xid), commit, job.level)?,
            false => transaction.commit(job.level)?,
        }
        Ok(self.reached(position))
    }

    fn reached(&mut self, position: Lsn) -> Inside {
        (self.applied, self.logged) = (position, position);
        self.job.board().advance(position);
        Inside::Nothing
    }
}

/// How the names of a subscription's prepared transactions begin.
pub(crate) fn gid_prefix(subscription: wakeline_types::Oid) -> String {
    format!("pg_gid_{subscription}_")
}
