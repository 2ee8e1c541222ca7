//! The interface between the walsender and a protocol.

use std::time::Instant;

use wakeline_feedback::{Answer, Confirmed, Holds, Positions, Ticket};
use wakeline_timeline::History;
use wakeline_types::{Error, Lsn, Result};

/// What a client can say during a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inbound {
    Status {
        positions: Positions,
        reply_requested: bool,
    },
    Feedback {
        holds: Holds,
        reservation: Option<Ticket>,
    },
    /// The client wants the stream to end.
    Done,
}

/// What a standby must know to serve consumers, and to be promoted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UpstreamStatus {
    /// The confirmed positions, limited to what the standby has been sent.
    pub confirmed: Confirmed,
    /// The oldest log that any standby lacks.
    pub keep_from: Option<Lsn>,
    /// Whether no consumer gets anything before this standby has it.
    pub awaited: bool,
    /// Whether the standby may delay reporting its replay position, as no commit waits for it.
    pub replay_unawaited: bool,
    /// The standby needs this to answer a load balancer's probes.
    pub sync_state: Option<wakeline_feedback::SyncState>,
}

/// A connection to a client. Only [`wait`](Self::wait) blocks. Any method may fail if the client
/// has gone.
pub trait Transport {
    /// The client's next message, if one has arrived.
    fn receive(&mut self) -> Result<Option<Inbound>>;

    /// Queues a keepalive.
    fn keepalive(&mut self, position: Lsn, reply_requested: bool) -> Result<()>;

    /// Sends as much of what is queued as can go now. Returns whether that was all of it.
    fn flush(&mut self) -> Result<bool>;

    /// Sleeps until the backend's latch is set, the client speaks, more of what is queued can go,
    /// or `deadline` passes.
    fn wait(&mut self, deadline: Option<Instant>) -> Result<()>;
}

/// A transport that carries bytes: the log, or a plugin's messages.
pub trait DataTransport: Transport {
    /// Queues one message. `end` is the end of the sender's log.
    fn data(&mut self, start: Lsn, end: Lsn, bytes: &[u8]) -> Result<()>;

    /// How many bytes are queued, if this transport carries a plugin's messages.
    fn backlog(&self) -> usize {
        0
    }

    /// Queues a message that the log continues on the newest timeline of `history`. Returns false
    /// if this protocol has no such message, and the stream must end instead.
    fn timeline(&mut self, _history: &History) -> Result<bool> {
        Ok(false)
    }

    /// Queues a warning, if this protocol has them.
    fn warn(&mut self, _warning: &Error) {}

    /// Queues a status that only a Wakeline standby uses. Other protocols drop it.
    fn upstream_status(&mut self, _status: UpstreamStatus) -> Result<()> {
        Ok(())
    }

    /// Queues the answer to a request for a reservation. A protocol with no such request drops it.
    fn answer(&mut self, _ticket: Ticket, _answer: Answer) -> Result<()> {
        Ok(())
    }
}
