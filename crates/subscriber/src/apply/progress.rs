//! The loop of an apply worker: reads the stream, and logs and acknowledges how far it has got.

use std::time::Duration;

use wakeline_types::{Lsn, Result, world};

use crate::acknowledge::{Acknowledgements, SyncRepProbe, safe_log};
use crate::message::Message;
use crate::publisher::Quirks;
use crate::stream::{Received, ReplicationStream, Status};
use crate::worker::Job;
use crate::{SystemIdentity, resume};

/// While the publisher sends no changes, its position is logged after this many bytes or this long.
const QUIET_BYTES: u64 = 1 << 20;
const QUIET_TIME: Duration = Duration::from_secs(1);
/// A smaller advance by a Wakeline publisher may be only its own record of such progress. It is not
/// logged until it adds up, so that two nodes that subscribe to each other become idle.
const ECHO_BYTES: u64 = 1 << 10;
/// How often an idle publisher is asked for its position, while a table sync waits for that.
const ASK_EVERY: Duration = Duration::from_millis(20);

/// What becomes of a stream's messages: a subscription applies them, and a relay logs them.
pub(crate) trait Destination {
    /// Whether it is between transactions.
    fn is_idle(&self) -> bool;

    /// Returns `false` if the worker must restart.
    fn handle(&mut self, message: Message<'_>, progress: &mut Progress<'_>) -> Result<bool>;
}

pub(crate) struct Progress<'a> {
    job: &'a Job,
    /// Every transaction that finishes before `applied` is committed here. `logged` is the part of
    /// that progress which the origin has recorded.
    pub applied: Lsn,
    logged: Lsn,
    acknowledgements: Acknowledgements,
    pub(super) sync_rep: SyncRepProbe,
    logs_acknowledgements: bool,
}

impl<'a> Progress<'a> {
    pub fn new(job: &'a Job, quirks: Quirks, start: Lsn) -> Progress<'a> {
        Progress {
            job,
            applied: start,
            logged: resume::logged_position(job).unwrap_or_default(),
            acknowledgements: Acknowledgements::default(),
            sync_rep: SyncRepProbe::new(),
            logs_acknowledgements: quirks.logs_acknowledgements,
        }
    }

    /// Records that the stream comes from the publisher with this `identity`.
    pub fn start(&self, identity: &SystemIdentity) -> Result<()> {
        resume::adopt(self.job, identity, self.applied)?;
        self.job.shared().start_at(self.applied);
        Ok(())
    }

    /// Notes a position that has been logged with the origin.
    #[inline]
    pub fn reached(&mut self, position: Lsn) {
        self.applied = position;
        self.logged = position;
        self.job.shared().advance(position);
    }

    /// Returns `Ok` only if the worker should be restarted.
    pub fn follow(
        &mut self,
        destination: &mut impl Destination,
        stream: &mut impl ReplicationStream,
    ) -> Result<()> {
        let least_step = if self.logs_acknowledgements { ECHO_BYTES } else { 1 };
        let engine = self.job.engine();
        let shared = self.job.shared();
        let latch = self.job.backend().latch();
        let mut next_request = world::now();
        let mut has_received = false;
        let mut next_step = None;
        loop {
            let mut must_reply = false;
            while stream.has_message() {
                has_received = true;
                match stream.take()? {
                    Received::Data(bytes)
                        if !destination.handle(Message::parse(bytes)?, self)? =>
                    {
                        return Ok(());
                    }
                    Received::Keepalive { position, wants_reply } => {
                        if destination.is_idle() {
                            self.advance_to(position, wants_reply)?;
                        }
                        must_reply |= wants_reply;
                    }
                    _ => {}
                }
            }
            if std::mem::take(&mut has_received) {
                shared.record_message(None, self.applied, stream.last_sent());
            }
            if let Some(progress) = engine.log().origin_progress(self.job.subscription.origin) {
                self.acknowledgements.logged(progress);
            }
            let has_more = stream.fill()?;
            // Subscribe before reading the safe position, so that no flush is missed. These
            // notifiers fire too often to stay subscribed all the time.
            let _subscriptions = (!has_more && self.acknowledgements.is_waiting()).then(|| {
                [&engine.positions().notifiers().release, engine.senders().flushes_changed()]
                    .map(|it| it.subscribe(latch))
            });
            let flushed = self.acknowledgements.safe(|| safe_log(engine));
            stream.report(Status { applied: self.applied, flushed }, must_reply)?;
            if has_more {
                continue;
            }
            let is_behind =
                destination.is_idle() && self.applied.bytes_since(self.logged) >= least_step;
            next_step = is_behind.then(|| next_step.unwrap_or_else(|| world::now() + QUIET_TIME));
            if next_step.take_if(|due| *due <= world::now()).is_some() {
                self.advance_to(self.applied, true)?;
                continue;
            }
            let is_awaited = shared.is_awaited();
            if is_awaited && next_request <= world::now() {
                stream.ask_for_position()?;
                next_request = world::now() + ASK_EVERY;
            }
            let unlogged = (self.applied > self.logged).then_some(self.applied);
            match self.sync_rep.next_check(unlogged) {
                Some(due) if due <= world::now() => {
                    self.sync_rep.check(stream, self.applied);
                    if destination.is_idle() {
                        self.advance_to(self.applied, false)?;
                    }
                }
                due => {
                    let times = [due, next_step, is_awaited.then_some(next_request)];
                    stream.wait(times.into_iter().flatten().min())?
                }
            }
        }
    }

    /// Advances to `position` between transactions, and logs it if it is far enough ahead or
    /// `is_due`. That is set when the publisher wants a reply, because its shutdown waits for the
    /// acknowledgement.
    fn advance_to(&mut self, position: Lsn, is_due: bool) -> Result<()> {
        self.applied = self.applied.max(position);
        self.job.shared().advance(self.applied);
        let step = if is_due || self.sync_rep.is_awaited { 1 } else { QUIET_BYTES };
        if self.applied.bytes_since(self.logged) >= step {
            let transaction = self.job.begin()?;
            transaction.set_origin(Some(self.job.origin(Some(self.applied), None)))?;
            transaction.commit(wakeline_settings::SynchronousCommit::Off)?;
            self.logged = self.applied;
        }
        Ok(())
    }
}
