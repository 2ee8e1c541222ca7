//! The loop that every stream runs: hear the client, send what there is, sleep.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use wakeline_engine::Connection;
use wakeline_feedback::{Holds, LagTracker, Positions, SenderEntry, SenderState, Ticket};
use wakeline_peers::StandbyIdentity;
use wakeline_types::{
    Error, Lsn, Notifier, Result, SqlState, TimelineId, Timestamp, WaitEvent, world,
};

use crate::heartbeat::{Beat, Heartbeat};
use crate::{Inbound, Transport};

/// A client that never stops talking must not keep the sender from sending.
const MAX_MESSAGES_A_ROUND: usize = 1024;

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

/// A replication connection, which shows in `pg_stat_replication` for as long as this lives.
pub struct Sender {
    pub(crate) entry: SenderEntry,
    shutdown: Arc<Shutdown>,
    /// The connection's own `wal_sender_timeout`, if it has one. A reload does not change that.
    own_timeout: Option<Option<Duration>>,
}

/// What differs between the kinds of stream.
pub(crate) trait Source<L> {
    const LOGICAL: bool;

    /// Queues a bounded amount. Returns whether there is more to send at once.
    fn produce(&mut self, transport: &mut L) -> Result<bool>;

    /// How far it has sent, as a keepalive may say.
    fn sent(&self) -> Lsn;

    /// Whether it has come to an end of its own.
    fn ending(&self) -> Option<Ending> {
        None
    }

    /// Having nothing to send: what to show if it is held back, and when to ask it again.
    fn held_back(&mut self, _now: Instant) -> Option<(WaitEvent, Option<Instant>)> {
        None
    }

    fn acknowledge(&mut self, positions: Positions) -> Result<()>;

    fn feedback(&mut self, holds: Holds, reservation: Option<Ticket>) -> Result<()>;
}

impl Sender {
    pub fn new(connection: &Connection, shutdown: Arc<Shutdown>) -> Sender {
        let entry = connection.engine().senders().register(connection.backend());
        Sender { entry, shutdown, own_timeout: None }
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

    /// Ends a base backup whose client has stopped reading, as it pins the store's pages.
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

    /// Notes that the client is a standby of ours, which serves on `port`.
    pub fn set_standby_port(&self, port: u16) {
        self.entry.update(|status| status.standby_port = Some(port));
    }

    /// Notes who that standby is, so that a primary can list it in the roster.
    pub fn identify_standby(&self, identity: StandbyIdentity) {
        self.entry.update(|status| status.identity = Some(Arc::new(identity)));
    }

    /// Shows `state` while `work` runs.
    pub fn showing<T>(&self, state: SenderState, work: impl FnOnce() -> T) -> T {
        self.entry.update(|status| status.state = state);
        let outcome = work();
        self.entry.update(|status| {
            (status.state, status.holds) = (SenderState::Startup, Holds::default())
        });
        outcome
    }

    pub(crate) fn run<L: Transport, S: Source<L>>(
        &self,
        connection: &Connection,
        source: &mut S,
        transport: &mut L,
        news: &[&Notifier],
    ) -> Result<Ending> {
        let always = [connection.engine().config().changed(), &self.shutdown.announced];
        let _subscriptions: Vec<_> = news
            .iter()
            .chain(&always)
            .map(|each| each.subscribe(connection.backend().latch()))
            .collect();
        let name = connection.backend().activity().application_name.clone();
        self.entry.update(|status| {
            (status.logical, status.application_name) = (S::LOGICAL, name.clone())
        });
        let ending = self
            .showing(SenderState::Catchup, || self.stream(connection, &name, source, transport));
        // The next in line may now be the synchronous standby.
        connection.engine().sync_rep().review_standbys();
        ending
    }

    fn stream<L: Transport, S: Source<L>>(
        &self,
        connection: &Connection,
        name: &str,
        source: &mut S,
        transport: &mut L,
    ) -> Result<Ending> {
        let engine = connection.engine();
        let review = || {
            if !S::LOGICAL || engine.sync_rep().lists_name(name) {
                engine.sync_rep().review_standbys()
            }
        };
        let mut lag = LagTracker::default();
        let (backend, stopping) = (
            connection.backend(),
            if S::LOGICAL { &self.shutdown.logical } else { &self.shutdown.physical },
        );
        let mut heartbeat = Heartbeat::new(world::now());
        let mut state = SenderState::Catchup;
        // At shutdown: whether the client has been asked to confirm all, and whether it has answered.
        let (mut asked, mut answered, mut client_has) = (false, false, Lsn::ZERO);
        let mut more = true;
        loop {
            backend.check()?;
            let now = world::now();
            for _ in 0..MAX_MESSAGES_A_ROUND {
                match transport.receive()? {
                    None => break,
                    Some(Inbound::Done) => return Ok(Ending::ClientDone),
                    Some(Inbound::Status { positions, reply_requested }) => {
                        heartbeat.heard(now, reply_requested);
                        source.acknowledge(positions)?;
                        (answered, client_has) =
                            (asked, positions.flushed.or(positions.written).unwrap_or_default());
                        let report =
                            (positions, lag.report(positions, now), Some(Timestamp::now()));
                        self.entry.update(|status| {
                            (status.positions, status.lag, status.reply_time) = report
                        });
                        review();
                    }
                    Some(Inbound::Feedback { holds, reservation }) => {
                        heartbeat.heard(now, false);
                        source.feedback(holds, reservation)?;
                    }
                }
            }

            // A standby learns of progress from the log itself, and a busy consumer from its commits.
            let news = |source: &S, more: bool| {
                if S::LOGICAL && !more { source.sent() } else { Lsn::ZERO }
            };
            let timeout = self.timeout(connection);
            let mut drained = transport.flush()?;
            match heartbeat.poll(now, timeout, news(source, more || !drained)) {
                Some(Beat::TimedOut) => return Err(timed_out()),
                // Behind a full transport only a request is queued, so the queue cannot grow without end.
                Some(Beat::Keepalive { reply_requested }) if drained || reply_requested => {
                    transport.keepalive(source.sent(), reply_requested)?
                }
                _ => {}
            }

            // Read before producing, so that all that was logged before the shutdown gets sent.
            let stopping = stopping.load(Ordering::Acquire);
            if drained {
                let (state_before, available) = (state, engine.wal().flushed());
                more = source.produce(transport)?;
                lag.sample(if S::LOGICAL { source.sent() } else { available }, now);
                state = match more {
                    true => state,
                    false if stopping => SenderState::Stopping,
                    false => SenderState::Streaming,
                };
                self.entry
                    .update(|status| (status.state, status.sent) = (state, Some(source.sent())));
                if state != state_before {
                    review();
                }
                if let Some(ending) = source.ending() {
                    return Ok(ending);
                }
                if stopping && !more {
                    // A consumer need not confirm: its slot will send the rest again.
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
                    .deadline(timeout, news(source, more || !drained))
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
