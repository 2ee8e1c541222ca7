//! The loop that every stream runs: read the client's messages, send what is available, and sleep.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use wakeline_engine::Connection;
use wakeline_feedback::{Holds, LagTracker, Positions, SenderEntry, SenderState, Ticket};
use wakeline_peers::{NodeId, StandbyIdentity};
use wakeline_types::{
    Error, Lsn, Notifier, Result, SqlState, TimelineId, Timestamp, WaitEvent, world,
};

use crate::heartbeat::{Beat, Heartbeat};
use crate::{Inbound, Transport};

/// A client that never stops talking must not keep the sender from sending.
const MAX_MESSAGES_PER_ROUND: usize = 1024;

/// Tells the senders of a node to finish, the logical ones before the physical.
#[derive(Default)]
pub struct Shutdown {
    logical: AtomicBool,
    physical: AtomicBool,
    announced: Notifier,
}

impl Shutdown {
    pub fn finish_logical(&self) {
        self.logical.store(true, Ordering::Release);
        self.announced.notify();
    }

    pub fn finish_physical(&self) {
        self.physical.store(true, Ordering::Release);
        self.announced.notify();
    }
}

/// Why a stream ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    ClientDone,
    /// All of an old timeline is sent, and `next` begins at `fork`.
    TimelineEnded {
        next: TimelineId,
        fork: Lsn,
    },
    /// The server is stopping, and the client has everything. Close the connection.
    Shutdown,
}

/// A replication connection. It shows in `pg_stat_replication` until it is dropped.
pub struct Sender {
    pub(crate) entry: SenderEntry,
    shutdown: Arc<Shutdown>,
    /// The connection's own `wal_sender_timeout`, if it has one. A reload does not change that.
    own_timeout: Option<Option<Duration>>,
    standby_id: OnceLock<NodeId>,
}

/// What differs between the kinds of stream.
pub(crate) trait Source<T> {
    const LOGICAL: bool;

    /// Queues a bounded amount. Returns whether there is more to send at once.
    fn produce(&mut self, transport: &mut T) -> Result<bool>;

    /// The position up to which everything has been sent, which keepalives report.
    fn sent(&self) -> Lsn;

    /// Why the stream has ended, if the source itself has ended it.
    fn ending(&self) -> Option<Ending> {
        None
    }

    /// Called when there is nothing to send. If the stream is waiting for standbys, returns the
    /// wait event to show, and when to call this again.
    fn held_back(&mut self, _now: Instant) -> Option<(WaitEvent, Option<Instant>)> {
        None
    }

    fn acknowledge(&mut self, positions: Positions) -> Result<()>;

    fn feedback(&mut self, holds: Holds, reservation: Option<Ticket>) -> Result<()>;
}

impl Sender {
    pub fn new(connection: &Connection, shutdown: Arc<Shutdown>) -> Sender {
        let entry = connection.engine().senders().register(connection.backend());
        Sender { entry, shutdown, own_timeout: None, standby_id: OnceLock::new() }
    }

    /// Gives this connection a `wal_sender_timeout` of its own or, with `None`, the node's.
    pub fn set_timeout(&mut self, own: Option<Option<Duration>>) {
        self.own_timeout = own;
    }

    /// How long the client may be silent.
    pub fn timeout(&self, connection: &Connection) -> Option<Duration> {
        self.own_timeout
            .unwrap_or_else(|| connection.engine().config().current().wal_sender_timeout)
    }

    /// The error that ends a base backup whose client has stopped reading. A stalled backup would
    /// pin the store's pages.
    pub fn backup_timed_out() -> Error {
        Error::new(
            SqlState::CONNECTION_FAILURE,
            "terminating base backup due to replication timeout",
        )
        .hint("The client read nothing for wal_sender_timeout.")
        .fatal()
    }

    pub(crate) fn logical_streams_must_finish(&self) -> bool {
        self.shutdown.logical.load(Ordering::Acquire)
    }

    /// Records that the client is a Wakeline standby that listens on `port`.
    pub fn set_standby_port(&self, port: u16) {
        self.entry.update(|status| status.standby_port = Some(port));
    }

    /// Records the standby's identity, so that a primary can list it in the roster.
    pub fn identify_standby(&self, identity: StandbyIdentity) {
        self.standby_id.get_or_init(|| identity.id);
        self.entry.update(|status| status.identity = Some(Arc::new(identity)));
    }

    pub(crate) fn standby_id(&self) -> Option<NodeId> {
        self.standby_id.get().copied()
    }

    /// Shows `state` while `work` runs.
    pub fn showing<T>(&self, state: SenderState, work: impl FnOnce() -> T) -> T {
        self.entry.update(|status| status.state = state);
        let outcome = work();
        self.entry.update(|status| {
            status.state = SenderState::Startup;
            status.holds = Holds::default();
        });
        outcome
    }

    pub(crate) fn run<T: Transport, S: Source<T>>(
        &self,
        connection: &Connection,
        source: &mut S,
        transport: &mut T,
        notifiers: &[&Notifier],
    ) -> Result<Ending> {
        let always = [connection.engine().config().changed(), &self.shutdown.announced];
        let _subscriptions: Vec<_> = notifiers
            .iter()
            .chain(&always)
            .map(|each| each.subscribe(connection.backend().latch()))
            .collect();
        let name = connection.backend().activity().application_name.clone();
        self.entry.update(|status| {
            status.logical = S::LOGICAL;
            status.application_name = name.clone();
        });
        let ending = self
            .showing(SenderState::Catchup, || self.stream(connection, &name, source, transport));
        // With this stream gone, another standby may become the synchronous one.
        connection.engine().sync_rep().review_standbys();
        ending
    }

    /// Takes account of what a client has. A standby that is sent log early may have more than this node has
    /// flushed, and that part counts only later. If there is such a part, returns the flushed position with
    /// the report.
    fn count_report<T, S: Source<T>>(
        &self,
        connection: &Connection,
        source: &mut S,
        reported: Positions,
        lag: &mut LagTracker,
    ) -> Result<Option<(Lsn, Positions)>> {
        let flushed = connection.engine().wal().flushed();
        let positions =
            if source.sent() > flushed && !S::LOGICAL { reported.up_to(flushed) } else { reported };
        source.acknowledge(positions)?;
        let measured_lag = lag.report(positions, world::now());
        let reply_time = Timestamp::now();
        self.entry.update(|status| {
            status.positions = positions;
            status.lag = measured_lag;
            status.reply_time = Some(reply_time);
        });
        Ok((positions != reported).then_some((flushed, reported)))
    }

    fn stream<T: Transport, S: Source<T>>(
        &self,
        connection: &Connection,
        name: &str,
        source: &mut S,
        transport: &mut T,
    ) -> Result<Ending> {
        let engine = connection.engine();
        let review = || {
            if !S::LOGICAL || engine.sync_rep().lists_name(name) {
                engine.sync_rep().review_standbys()
            }
        };
        let mut lag = LagTracker::default();
        // The last report, if it went beyond this node's flush, with the position of that flush.
        let mut early_report = None;
        let backend = connection.backend();
        let stopping = if S::LOGICAL { &self.shutdown.logical } else { &self.shutdown.physical };
        let mut heartbeat = Heartbeat::new(world::now());
        let mut state = SenderState::Catchup;
        // The shutdown handshake: whether the client has been asked to confirm everything, whether
        // it has answered, and the position that it last reported.
        let mut asked = false;
        let mut answered = false;
        let mut client_has = Lsn::ZERO;
        let mut more = true;
        loop {
            backend.check()?;
            let now = world::now();
            for _ in 0..MAX_MESSAGES_PER_ROUND {
                match transport.receive()? {
                    None => break,
                    Some(Inbound::Done) => return Ok(Ending::ClientDone),
                    Some(Inbound::Status { positions, reply_requested }) => {
                        heartbeat.heard(now, reply_requested);
                        answered = asked;
                        client_has = positions.flushed.or(positions.written).unwrap_or_default();
                        early_report =
                            self.count_report(connection, source, positions, &mut lag)?;
                        review();
                    }
                    Some(Inbound::Feedback { holds, reservation }) => {
                        heartbeat.heard(now, false);
                        source.feedback(holds, reservation)?;
                    }
                }
            }

            if let Some((counted_at, positions)) = early_report
                && counted_at < engine.wal().flushed()
            {
                early_report = self.count_report(connection, source, positions, &mut lag)?;
                review();
            }

            // Only an idle logical stream reports progress in keepalives. A standby learns of it
            // from the log, and a busy consumer from its commits.
            let progress = |source: &S, more: bool| {
                if S::LOGICAL && !more { source.sent() } else { Lsn::ZERO }
            };
            let timeout = self.timeout(connection);
            let mut drained = transport.flush()?;
            match heartbeat.poll(now, timeout, progress(source, more || !drained)) {
                Some(Beat::TimedOut) => return Err(timed_out()),
                // If the transport is full, queue only a request for a reply, so that the queue
                // stays bounded.
                Some(Beat::Keepalive { reply_requested }) if drained || reply_requested => {
                    transport.keepalive(source.sent(), reply_requested)?
                }
                _ => {}
            }

            // Read the flag before producing, so that everything logged before the shutdown is
            // sent.
            let stopping = stopping.load(Ordering::Acquire);
            if drained {
                let state_before = state;
                let available = engine.wal().flushed();
                more = source.produce(transport)?;
                lag.sample(if S::LOGICAL { source.sent() } else { available }, now);
                state = match more {
                    true => state,
                    false if stopping => SenderState::Stopping,
                    false => SenderState::Streaming,
                };
                self.entry.update(|status| {
                    status.state = state;
                    status.sent = Some(source.sent());
                });
                if state != state_before {
                    review();
                }
                if let Some(ending) = source.ending() {
                    return Ok(ending);
                }
                if stopping && !more {
                    // A logical consumer need only answer, because its slot will send the
                    // unconfirmed changes again.
                    if client_has >= source.sent() || S::LOGICAL && answered {
                        return Ok(Ending::Shutdown);
                    }
                    if !std::mem::replace(&mut asked, true) {
                        transport.keepalive(source.sent(), true)?;
                    }
                }
                drained = transport.flush()?;
            }
            if !(more && drained) {
                let (event, look_again) = match drained {
                    true => source
                        .held_back(now)
                        .unwrap_or((WaitEvent::new("Activity", "WalSenderMain"), None)),
                    false => (WaitEvent::new("Client", "WalSenderWriteData"), None),
                };
                let deadline = heartbeat
                    .deadline(timeout, progress(source, more || !drained))
                    .into_iter()
                    .chain(look_again)
                    .min();
                backend.showing(event, || transport.wait(deadline))?;
            }
        }
    }
}

fn timed_out() -> Error {
    Error::new(
        SqlState::CONNECTION_FAILURE,
        "terminating walsender process due to replication timeout",
    )
    .hint("The client said nothing for wal_sender_timeout.")
    .fatal()
}
