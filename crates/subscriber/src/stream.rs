//! A slot's stream: its messages in, and status reports out.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use wakeline_catalog::Subscription;
use wakeline_pgclient::{StatusUpdate, StreamMessage, WriteHalf};
use wakeline_settings::Settings;
use wakeline_types::{Error, Lsn, Result, SqlState, Timestamp, WaitEvent};

use crate::client::Client;
use crate::fork_watch::ForkWatch;
use crate::publisher::Publisher;

/// What the publisher is told. Always `flushed <= applied`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub applied: Lsn,
    /// The slot may let go of what is before this.
    pub flushed: Lsn,
}

pub enum Received<'a> {
    /// A message of the output plugin.
    Data(&'a [u8]),
    /// Between transactions, it says that all before `position` have been sent.
    Keepalive {
        position: Lsn,
        wants_reply: bool,
    },
    Nothing,
}

/// A slot's stream, all of whose positions are on one timeline.
pub trait Feed {
    fn has_message(&self) -> bool;

    /// The next message, which must have [arrived](Self::has_message).
    fn take(&mut self) -> Result<Received<'_>>;

    /// Reads what has arrived. Returns whether there was anything.
    fn fill(&mut self) -> Result<bool>;

    /// After [`fill`](Self::fill) found nothing: sleeps until it may find more, or until woken.
    fn wait(&mut self, deadline: Option<Instant>) -> Result<()>;

    /// Unless `always`, the status is sent only if it is news.
    fn report(&mut self, status: Status, always: bool) -> Result<()>;

    /// Asks for a keepalive.
    fn ask_for_position(&mut self) -> Result<()>;

    /// When the publisher sent the last message, by its clock.
    fn last_sent(&self) -> Timestamp;

    /// Whether the publisher's commits may now wait for subscribers.
    fn has_synchronous_standbys(&mut self) -> Result<bool>;
}

/// A [`Feed`] over PostgreSQL's protocol.
pub(crate) struct ChangeStream {
    client: Client,
    subscription: Subscription,
    watch: Option<ForkWatch>,
    status: Arc<Mutex<Status>>,
    /// Dropping it ends the heartbeat.
    _alive: mpsc::Sender<()>,
    timeout: Option<Duration>,
    /// Since when this side has been waiting in vain, and whether it has asked for a reply since.
    silence: Option<(Instant, bool)>,
    last_sent: Timestamp,
}

impl ChangeStream {
    /// The publisher has begun to stream. `patience` is its `wal_sender_timeout`.
    pub fn new(
        Publisher { mut client, subscription }: Publisher,
        watch: Option<ForkWatch>,
        patience: Duration,
        settings: &Settings,
    ) -> Result<ChangeStream> {
        client.caller_mut().wait_event = WaitEvent::new("Activity", "LogicalApplyMain");
        let periods = [Some(patience / 4), settings.wal_receiver_status_interval];
        let period = periods.into_iter().flatten().filter(|period| !period.is_zero()).min();

        // On a thread of its own, since the worker may wait for a lock or a disk for any time.
        let (status, (alive, ended)) = (Arc::<Mutex<Status>>::default(), mpsc::channel());
        if let Some(period) = period {
            let (writer, status) = (client.write_half().clone(), status.clone());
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
    pub fn vouch_for(&mut self, position: Lsn) -> Result<()> {
        vouch_for(&mut self.watch, position)
    }
}

#[inline]
fn vouch_for(watch: &mut Option<ForkWatch>, position: Lsn) -> Result<()> {
    watch.as_mut().map_or(Ok(()), |watch| watch.vouch_for(position))
}

impl Feed for ChangeStream {
    #[inline]
    fn has_message(&self) -> bool {
        self.client.has_message()
    }

    #[inline]
    fn take(&mut self) -> Result<Received<'_>> {
        match self.client.take_message()? {
            StreamMessage::Data { position, sent_at, bytes } => {
                // A message that ends a transaction has the position of that end.
                vouch_for(&mut self.watch, position)?;
                self.last_sent = sent_at;
                Ok(Received::Data(bytes))
            }
            StreamMessage::Keepalive { position, sent_at, wants_reply } => {
                vouch_for(&mut self.watch, position)?;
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
        let heard = self.client.fill()?;
        if heard {
            self.silence = None;
            self.watch.iter_mut().for_each(ForkWatch::heard);
        }
        Ok(heard)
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
