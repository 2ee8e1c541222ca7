//! The apply worker: reads the subscription's slot, and commits what the publisher committed.

mod progress;
mod start;
mod streams;

use std::collections::HashMap;
use std::rc::Rc;

use wakeline_catalog::Object;
use wakeline_engine::Transaction;
use wakeline_pgclient::malformed;
use wakeline_types::temporary::{Purpose, TemporarySpace};
use wakeline_types::{CommitNo, Lsn, Result};

pub(crate) use self::progress::{Destination, Progress};
pub(crate) use self::start::{run, slot_name};
use self::streams::Speculative;
use crate::SystemIdentity;
use crate::applier::{Applier, Scope};
use crate::catalog::{change_subscription, needs_no_restart};
use crate::message::{Finish, Message, RemoteXid};
use crate::publisher::Quirks;
use crate::spool::Spool;
use crate::stream::ReplicationStream;
use crate::worker::{Job, into_owned};

enum ApplyState {
    Idle,
    Transaction(Rc<Transaction>),
    /// Between the start and stop messages of a streamed transaction.
    Stream(RemoteXid, Spool),
}

pub(crate) struct Apply<'a> {
    job: &'a Job,
    applier: Applier<'a>,
    state: ApplyState,
    spools: HashMap<RemoteXid, Spool>,
    spool_space: TemporarySpace,
    speculative: Option<Speculative>,
    /// The finish position from `ALTER SUBSCRIPTION ... SKIP`, and the commit as of which it was
    /// read.
    skip: (Option<Lsn>, CommitNo),
    quirks: Quirks,
}

impl<'a> Apply<'a> {
    pub fn new(job: &'a Job, quirks: Quirks) -> Result<Apply<'a>> {
        Ok(Apply {
            job,
            applier: Applier::new(job, quirks)?,
            state: ApplyState::Idle,
            spools: HashMap::new(),
            spool_space: job.engine().temporary_space(Purpose::Ordinary),
            speculative: None,
            skip: (None, CommitNo::default()),
            quirks,
        })
    }

    /// Applies a stream from the publisher with this `identity`. Returns `Ok` only if the worker
    /// should be restarted.
    pub fn follow(
        &mut self,
        mut progress: Progress<'_>,
        identity: &SystemIdentity,
        stream: &mut impl ReplicationStream,
    ) -> Result<()> {
        progress.start(identity)?;
        progress.follow(self, stream)
    }
}

impl Destination for Apply<'_> {
    fn is_idle(&self) -> bool {
        matches!(self.state, ApplyState::Idle)
    }

    #[inline]
    fn handle(&mut self, message: Message<'_>, progress: &mut Progress<'_>) -> Result<bool> {
        match (&mut self.state, &message) {
            (ApplyState::Transaction(open), Message::Content(content)) => {
                self.applier.apply(open, *content)?
            }
            (ApplyState::Stream(xid, spool), Message::Content(content)) => {
                let xid = *xid;
                spool.push(*content)?;
                if let Some(reason) = self.obstacle_to_streaming(xid, *content)? {
                    self.stop_streaming(reason);
                    return Ok(false);
                }
                self.apply_speculatively(xid, *content)?;
            }
            _ => return self.handle_control(message, progress),
        }
        Ok(true)
    }
}

impl Apply<'_> {
    fn handle_control(
        &mut self,
        message: Message<'_>,
        progress: &mut Progress<'_>,
    ) -> Result<bool> {
        let local_only = self.job.subscription.options.local_only;
        self.state = match (std::mem::replace(&mut self.state, ApplyState::Idle), message) {
            (ApplyState::Idle, Message::Begin { xid, finish, prepared }) => {
                self.abort_speculative();
                let Some(scope) = self.begin(xid, finish, prepared)? else { return Ok(false) };
                self.applier.begin(scope, xid, Some(finish));
                ApplyState::Transaction(Rc::new(self.job.begin()?))
            }
            // PostgreSQL 15 cannot filter by origin, so `origin = none` is enforced here too.
            (state @ ApplyState::Transaction(_), Message::Origin { .. }) => {
                if local_only {
                    self.applier.scope = Scope::Nothing;
                }
                state
            }
            (ApplyState::Stream(xid, mut spool), Message::Origin { .. }) => {
                spool.has_origin = true;
                ApplyState::Stream(xid, spool)
            }
            (ApplyState::Transaction(open), Message::Commit(finish)) => {
                self.end(open, finish, None, progress)?
            }
            (ApplyState::Transaction(open), Message::Prepare(xid, finish)) => {
                self.end(open, finish, Some(xid), progress)?
            }
            (ApplyState::Idle, Message::FinishPrepared { xid, finish, commit }) => {
                self.abort_speculative();
                self.finish_prepared(xid, finish, commit, progress)?
            }
            (ApplyState::Idle, Message::Content(content)) if content.is_notice() => {
                self.abort_speculative();
                let transaction = Rc::new(self.job.begin()?);
                self.applier.begin(Scope::CopiedBefore(Lsn::MAX), RemoteXid::default(), None);
                self.applier.apply(&transaction, content)?;
                into_owned(transaction).commit(self.job.level).map(|()| ApplyState::Idle)?
            }
            (ApplyState::Idle, Message::StreamStart { xid, first }) => {
                self.start_block(xid, first)?
            }
            (ApplyState::Stream(xid, spool), Message::StreamStop) => {
                self.spools.insert(xid, spool);
                ApplyState::Idle
            }
            (ApplyState::Idle, Message::StreamAbort { xid, subxid }) => {
                if self.speculative.as_ref().is_some_and(|speculative| speculative.xid == xid) {
                    self.abort_speculative();
                }
                if subxid == xid {
                    self.spools.remove(&xid);
                } else if let Some(spool) = self.spools.get_mut(&xid) {
                    spool.undo(subxid);
                }
                ApplyState::Idle
            }
            (ApplyState::Idle, Message::StreamFinish { xid, finish, prepared }) => {
                let Some(scope) = self.begin(xid, finish.start, prepared)? else {
                    return Ok(false);
                };
                let transaction = self.apply_stream(xid, finish.start, scope)?;
                self.end(transaction, finish, prepared.then_some(xid), progress)?
            }
            _ => return Err(malformed("a message of the stream out of its turn")),
        };
        Ok(true)
    }

    /// Returns the tables that a transaction is applied to, or `None` if the subscription has
    /// changed and this worker must end.
    fn begin(&mut self, xid: RemoteXid, finish: Lsn, prepared: bool) -> Result<Option<Scope>> {
        let job = self.job;
        let engine = self.job.engine();
        job.shared().begin(finish, job.backend())?;
        if self.skip.1 < engine.catalog().last_change() {
            let as_of = engine.positions().visible();
            let now = engine.current_catalog().object(job.subscription.id);
            match now.and_then(Object::into_subscription) {
                Some(now) if needs_no_restart(&now, &job.subscription) => {
                    self.skip = (now.skip, as_of)
                }
                _ => {
                    job.shared().set_flag(&job.shared().stale);
                    return Ok(None);
                }
            }
        }
        Ok(Some(match prepared {
            _ if self.skip.0 == Some(finish) => Scope::Nothing,
            // A transaction prepared before `two_phase` was enabled is resent until it commits.
            true if self.is_prepared(xid) => Scope::Nothing,
            // Every table is ready, and no copy includes the transaction, however long ago it was
            // prepared.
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

    /// Commits the transaction, or prepares it if `prepared` has the publisher's id for it.
    fn end(
        &mut self,
        open: Rc<Transaction>,
        finish: Finish,
        prepared: Option<RemoteXid>,
        progress: &mut Progress<'_>,
    ) -> Result<ApplyState> {
        let job = self.job;
        let transaction = into_owned(open);
        let skip = self.skip.0;
        let position = progress.applied.max(finish.end);
        let clear_skip = |transaction: &Transaction| {
            change_subscription(transaction, job.subscription.id, |now| {
                _ = now.skip.take_if(|it| Some(*it) == skip)
            })
        };
        transaction.set_origin(Some(job.origin(Some(position), Some(finish.time))))?;
        match prepared.filter(|xid| !self.is_prepared(*xid)) {
            Some(xid) => {
                transaction.prepare(&self.gid(xid), job.subscription.owner, job.level)?;
                skip.map_or(Ok(()), |_| job.update_catalog(clear_skip))?;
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
        progress.reached(position);
        Ok(ApplyState::Idle)
    }

    fn finish_prepared(
        &mut self,
        xid: RemoteXid,
        finish: Finish,
        commit: bool,
        progress: &mut Progress<'_>,
    ) -> Result<ApplyState> {
        let job = self.job;
        let position = progress.applied.max(finish.end);
        let transaction = job.begin()?;
        transaction.set_origin(Some(job.origin(Some(position), Some(finish.time))))?;
        // A rollback may arrive for a transaction that was prepared before `two_phase` was enabled,
        // and so was never prepared here.
        match commit || self.is_prepared(xid) {
            true => transaction.finish_prepared(&self.gid(xid), commit, job.level)?,
            false => transaction.commit(job.level)?,
        }
        progress.reached(position);
        Ok(ApplyState::Idle)
    }
}

/// The prefix of the names of a subscription's prepared transactions.
pub(crate) fn gid_prefix(subscription: wakeline_types::Oid) -> String {
    format!("pg_gid_{subscription}_")
}
