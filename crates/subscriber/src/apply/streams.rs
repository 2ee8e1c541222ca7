//! Transactions that are streamed before they commit.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use wakeline_catalog::Streaming;
use wakeline_engine::Transaction;
use wakeline_pgclient::malformed;
use wakeline_types::temporary::Purpose;
use wakeline_types::{Error, Lsn, Result, SqlState};

use super::{Apply, ApplyState};
use crate::applier::{Descriptions, Scope};
use crate::message::{Content, RemoteXid};
use crate::spool::Spool;

/// The limit on open streamed transactions, each of which has a spool file. A publisher cannot have
/// more open than it has connections.
const STREAMS_MAX: usize = 10_000;

/// A streamed transaction that is applied as it arrives, until another transaction arrives. It is
/// also spooled, so the attempt can be abandoned at any time.
pub(super) struct Speculative {
    pub xid: RemoteXid,
    transaction: Rc<Transaction>,
    before: Descriptions,
}

impl Apply<'_> {
    pub(super) fn start_block(&mut self, xid: RemoteXid, first: bool) -> Result<ApplyState> {
        let known = self.spools.remove(&xid);
        if !first {
            let spool = known.ok_or_else(|| malformed("a stream without its beginning"))?;
            return Ok(ApplyState::Stream(xid, spool));
        }
        if self.spools.len() >= STREAMS_MAX {
            let message = format!("more than {STREAMS_MAX} transactions are being streamed");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Set the subscription's streaming to off."));
        }
        if known.is_some() {
            self.abort_speculative();
        }
        if self.speculative.is_none()
            && self.job.subscription.options.streaming == Streaming::Parallel
        {
            let transaction = Rc::new(self.job.begin()?);
            let before = self.applier.descriptions();
            self.applier.begin(Scope::Speculative, xid, None);
            self.speculative = Some(Speculative { xid, transaction, before });
        }
        // The worker can outlive a change of `slot_disk_reserve`.
        self.spool_space = self.job.engine().temporary_space(Purpose::Ordinary);
        Ok(ApplyState::Stream(xid, Spool::new(&self.spool_space)?))
    }

    pub(super) fn apply_speculatively(
        &mut self,
        xid: RemoteXid,
        mut content: Content<'_>,
    ) -> Result<()> {
        if let Some(speculative) =
            self.speculative.as_ref().filter(|speculative| speculative.xid == xid)
        {
            let _subtransaction = content.fields.u32()?;
            // Ignore the error. A real one recurs when the spool is applied after the commit.
            if self.applier.apply(&speculative.transaction, content).is_err() {
                self.abort_speculative();
            }
        }
        Ok(())
    }

    /// Why the transaction `xid` cannot be streamed any further, if `content` shows that.
    pub(super) fn obstacle_to_streaming(
        &mut self,
        xid: RemoteXid,
        content: Content<'_>,
    ) -> Result<Option<&'static str>> {
        // Such a publisher may not report the rollback to a savepoint.
        if !self.quirks.reports_every_rollback && content.subtransaction()? != xid {
            return Ok(Some("a large transaction uses savepoints"));
        }
        match self.spool_space.take(content.fields.0.len(), "Free some disk space.") {
            Err(error) if error.code == SqlState::DISK_FULL => {
                Ok(Some("the disk has no room for a transaction that has not committed"))
            }
            outcome => outcome.map(|()| None),
        }
    }

    /// Has the worker, when it restarts, ask only for transactions that have committed. The publisher then
    /// keeps the others.
    pub(super) fn stop_streaming(&self, reason: &str) {
        tracing::info!(
            "subscription \"{}\" goes on with streaming off, since {reason}",
            self.job.subscription.name.escape_debug()
        );
        self.job.shared().needs_whole_transactions.store(true, Ordering::Release);
    }

    /// Rolls back the speculative apply. Call this before starting any other transaction, which
    /// could otherwise wait for ever for its locks.
    pub(super) fn abort_speculative(&mut self) {
        if let Some(speculative) = self.speculative.take() {
            self.applier.restore(speculative.before);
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
        if let Some(speculative) = self
            .speculative
            .take_if(|speculative| speculative.xid == xid && scope != Scope::Nothing)
        {
            return Ok(speculative.transaction);
        }
        self.abort_speculative();
        let transaction = Rc::new(self.job.begin()?);
        self.applier.begin(scope, xid, Some(finish));
        spool.replay(|content| {
            self.job.backend().check()?;
            self.applier.apply(&transaction, content)
        })?;
        Ok(transaction)
    }
}
