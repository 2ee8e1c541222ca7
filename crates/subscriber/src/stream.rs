//! A slot's stream: its messages in, and status reports out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};
use parking_lot::Mutex;
use wakeline_catalog::Subscription;
use wakeline_pgclient::{StatusUpdate, StreamMessage, WriteHalf};
use wakeline_settings::Settings;
use wakeline_types::{Error, Lsn, Result, SqlState, Timestamp, WaitEvent};

use crate::client::Client;
use crate::fork_watch::ForkWatch;
use crate::publisher::Publisher;

/// The positions that are reported to the publisher. `flushed` never exceeds `applied`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub applied: Lsn,
    /// The slot may discard the log before this position.
    pub flushed: Lsn,
}

pub enum Received<'a> {
    /// A message of the output plugin.
    Data(&'a [u8]),
    /// Between transactions, a keepalive means that everything before `position` has been sent.
    Keepalive {
        position: Lsn,
        wants_reply: bool,
    },
    Nothing,
}

/// A slot's stream, all of whose positions are on one timeline.
pub trait ReplicationStream {
    fn has_message(&self) -> bool;

    /// The next message, which must have [arrived](Self::has_message).
    fn take(&mut self) -> Result<Received<'_>>;

    /// Reads what has arrived. Returns whether there was anything.
    fn fill(&mut self) -> Result<bool>;

    /// Called after [`fill`](Self::fill) found nothing. Sleeps until data may have arrived, or
    /// until woken.
    fn wait(&mut self, deadline: Option<Instant>) -> Result<()>;

    /// Sends the status if it has changed, or in any case if `always` is set.
    fn report(&mut self, status: Status, always: bool) -> Result<()>;

    /// Asks for a keepalive.
    fn ask_for_position(&mut self) -> Result<()>;

    /// When the publisher sent the last message, by its clock.
    fn last_sent(&self) -> Timestamp;

    /// Whether the publisher's commits may now wait for subscribers.
    fn has_synchronous_standbys(&mut self) -> Result<bool>;
}

/// A [`ReplicationStream`] over PostgreSQL's protocol.
pub(crate) struct ChangeStream {
    client: Client,
    subscription: Subscription,
    watch: Option<ForkWatch>,
    status: Arc<Mutex<Status>>,
    /// Dropping this sender ends the heartbeat thread.
    _alive: Sender<()>,
    timeout: Option<Duration>,
    /// When the publisher fell silent, and whether a reply has been requested since.
    silence: Option<(Instant, bool)>,
    last_sent: Timestamp,
}

impl ChangeStream {
    /// Wraps a connection that has begun to stream. `sender_timeout` is the publisher's
    /// `wal_sender_timeout`.
    pub fn new(
        Publisher { mut client, subscription }: Publisher,
        watch: Option<ForkWatch>,
        sender_timeout: Duration,
        settings: &Settings,
    ) -> Result<ChangeStream> {
        client.caller_mut().wait_event = WaitEvent::new("Activity", "LogicalApplyMain");
        let periods = [Some(sender_timeout / 4), settings.wal_receiver_status_interval];
        let period = periods.into_iter().flatten().filter(|period| !period.is_zero()).min();

        // Heartbeats need their own thread, since a lock or the disk can block the worker for any
        // time.
        let status = Arc::<Mutex<Status>>::default();
        let (alive, ended) = crossbeam_channel::bounded(0);
        if let Some(period) = period {
            let writer = client.write_half().clone();
            let status = status.clone();
            let beat = move || {
                while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout)
                    && send(&writer, *status.lock(), false).is_ok()
                {}
            };
            crate::worker::spawn(std::thread::Builder::new().name("heartbeat".into()), beat)?;
        }
        Ok(ChangeStream {
            client,
            subscription,
            watch,
            status,
            _alive: alive,
            timeout: settings.wal_receiver_timeout,
            silence: None,
            last_sent: Timestamp::default(),
        })
    }

    /// Fails unless a position that was read from within a message is on the stream's timeline.
    pub fn verify_timeline(&mut self, position: Lsn) -> Result<()> {
        verify_timeline(&mut self.watch, position)
    }
}

#[inline]
fn verify_timeline(watch: &mut Option<ForkWatch>, position: Lsn) -> Result<()> {
    watch.as_mut().map_or(Ok(()), |watch| watch.verify_timeline(position))
}

impl ReplicationStream for ChangeStream {
    #[inline]
    fn has_message(&self) -> bool {
        self.client.has_message()
    }

    #[inline]
    fn take(&mut self) -> Result<Received<'_>> {
        match self.client.take_message()? {
            StreamMessage::Data { position, sent_at, bytes } => {
                // A message that ends a transaction has the position of that end.
                verify_timeline(&mut self.watch, position)?;
                self.last_sent = sent_at;
                Ok(Received::Data(bytes))
            }
            StreamMessage::Keepalive { position, sent_at, wants_reply } => {
                verify_timeline(&mut self.watch, position)?;
                self.last_sent = sent_at;
                Ok(Received::Keepalive { position, wants_reply })
            }
            StreamMessage::End => {
                Err(Error::new(SqlState::CONNECTION_FAILURE, "the publisher ended the stream"))
            }
            StreamMessage::Other => Ok(Received::Nothing),
        }
    }

    fn fill(&mut self) -> Result<bool> {
        let has_data = self.client.fill()?;
        if has_data {
            self.silence = None;
            self.watch.iter_mut().for_each(ForkWatch::note_new_data);
        }
        Ok(has_data)
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        let now = Instant::now();
        let (since, asked) = *self.silence.get_or_insert((now, false));
        let due = self.timeout.map(|timeout| since + if asked { timeout } else { timeout / 2 });
        match due.is_some_and(|due| due <= now) {
            true if asked => {
                let message = "terminating logical replication worker due to timeout";
                Err(Error::new(SqlState::CONNECTION_FAILURE, message)
                    .detail("The publisher was silent for wal_receiver_timeout."))
            }
            true => {
                self.silence = Some((since, true));
                self.ask_for_position()
            }
            false => self.client.wait(deadline.into_iter().chain(due).min()),
        }
    }

    fn report(&mut self, status: Status, always: bool) -> Result<()> {
        let mut last = self.status.lock();
        if std::mem::replace(&mut *last, status) == status && !always {
            return Ok(());
        }
        send(self.client.write_half(), status, false)
    }

    fn ask_for_position(&mut self) -> Result<()> {
        send(self.client.write_half(), *self.status.lock(), true)
    }

    fn last_sent(&self) -> Timestamp {
        self.last_sent
    }

    fn has_synchronous_standbys(&mut self) -> Result<bool> {
        Publisher::connect(&self.subscription, "wakeline", self.client.backend())?
            .has_synchronous_standbys()
    }
}

fn send(writer: &WriteHalf, Status { applied, flushed }: Status, wants_reply: bool) -> Result<()> {
    let sent_at = Timestamp::now();
    writer.send_status(StatusUpdate { written: applied, flushed, applied, sent_at, wants_reply })
}
