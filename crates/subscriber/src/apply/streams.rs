//! Transactions that are streamed before they commit.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use wakeline_catalog::Streaming;
use wakeline_engine::Transaction;
use wakeline_pgclient::malformed;
use wakeline_types::{Error, Lsn, Result, SqlState};

use super::{Apply, Inside};
use crate::applier::{Descriptions, Scope};
use crate::message::{Content, RemoteXid};
use crate::spool::Spool;

/// Each has a file. A publisher cannot have more open than it has connections.
const STREAMS_MAX: usize = 10_000;

/// A streamed transaction that is applied as it arrives, for as long as nothing else does. It is
/// spooled too, so it can be given up at any time.
pub(super) struct Trial {
    pub xid: RemoteXid,
    transaction: Rc<Transaction>,
    before: Descriptions,
}

impl Apply<'_> {
    pub(super) fn start_block(&mut self, xid: RemoteXid, first: bool) -> Result<Inside> {
        let known = self.spools.remove(&xid);
        if !first {
            let spool = known.ok_or_else(|| malformed("a stream without its beginning"))?;
            return Ok(Inside::Stream(xid, spool));
        }
        if self.spools.len() >= STREAMS_MAX {
            let message = format!("more than {STREAMS_MAX} transactions are being streamed");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Set the subscription's streaming to off."));
        }
        if known.is_some() {
            self.give_up_trial();
        }
        if self.trial.is_none() && self.job.subscription.options.streaming == Streaming::Parallel {
            let (transaction, before) = (Rc::new(self.job.begin()?), self.applier.descriptions());
            self.applier.begin(Scope::Trial, xid, None);
            self.trial = Some(Trial { xid, transaction, before });
        }
        Ok(Inside::Stream(xid, Spool::new(self.job.engine().directory())?))
    }

    pub(super) fn try_early(&mut self, xid: RemoteXid, mut content: Content<'_>) -> Result<()> {
        if let Some(trial) = self.trial.as_ref().filter(|trial| trial.xid == xid) {
            let _subtransaction = content.fields.u32()?;
            // If it matters, it will happen again once the transaction has committed.
            if self.applier.apply(&trial.transaction, content).is_err() {
                self.give_up_trial();
            }
        }
        Ok(())
    }

    /// For a publisher that may never say that a savepoint was rolled back. What it sends of a
    /// transaction after the commit is right, so the worker starts again and asks only for that.
    pub(super) fn stop_streaming(&self) {
        tracing::info!(
            "subscription \"{}\" goes on with streaming off, since a large transaction uses savepoints",
            self.job.subscription.name.escape_debug()
        );
        self.job.board().needs_whole_transactions.store(true, Ordering::Release);
    }

    /// Before any other transaction, which might wait for its locks for ever.
    pub(super) fn give_up_trial(&mut self) {
        if let Some(trial) = self.trial.take() {
            self.applier.restore(trial.before);
        }
    }

    pub(super) fn apply_stream(
        &mut self,
        xid: RemoteXid,
        finish: Lsn,
        scope: Scope,
    ) -> Result<Rc<Transaction>> {
        let spool =
            self.spools.remove(&xid).ok_or_else(|| malformed("the end of an unknown stream"))?;
        let is_foreign = spool.has_origin && self.job.subscription.options.local_only;
        let scope = if is_foreign { Scope::Nothing } else { scope };
        if let Some(trial) = self.trial.take_if(|trial| trial.xid == xid && scope != Scope::Nothing)
        {
            return Ok(trial.transaction);
        }
        self.give_up_trial();
        let transaction = Rc::new(self.job.begin()?);
        self.applier.begin(scope, xid, Some(finish));
        spool.replay(|content| {
            self.job.backend().check()?;
            self.applier.apply(&transaction, content)
        })?;
        Ok(transaction)
    }
}
