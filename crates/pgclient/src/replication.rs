//! The streaming replication protocol, which is the same for physical and logical streams.

use std::time::Instant;

use bytes::BufMut;
use postgres_protocol::message::backend::{COMMAND_COMPLETE_TAG, COPY_DATA_TAG, COPY_DONE_TAG};
use wakeline_types::{Lsn, Result, Timestamp};

use crate::{Caller, Connection, WriteHalf, malformed};

const COPY_BOTH_RESPONSE_TAG: u8 = b'W';
/// A status update has a length, a kind, three positions, a time and a flag.
const STATUS_BYTES: u32 = 4 + 1 + 3 * 8 + 8 + 1;

pub enum StreamMessage<'a> {
    /// Bytes of the log, or one message of an output plugin.
    Data {
        position: Lsn,
        sent_at: Timestamp,
        bytes: &'a [u8],
    },
    Keepalive {
        position: Lsn,
        sent_at: Timestamp,
        wants_reply: bool,
    },
    /// The timeline is over, or the server is stopping.
    End,
    /// A message that is no part of the stream, such as a notice.
    Other,
}

/// Tells the server how far this client has got. Positions of 0 say only that it is alive.
#[derive(Clone, Copy, Default)]
pub struct StatusUpdate {
    pub written: Lsn,
    pub flushed: Lsn,
    pub applied: Lsn,
    pub sent_at: Timestamp,
    pub wants_reply: bool,
}

impl<C: Caller> Connection<C> {
    /// Sends a `START_REPLICATION` command, and waits until the server begins to stream. If the
    /// server refuses, the connection can still be used.
    pub fn start_replication(&mut self, command: &str) -> Result<()> {
        self.begin_copy(command, COPY_BOTH_RESPONSE_TAG)
    }

    /// Whether a whole message has been read from the socket, and not yet taken.
    #[inline]
    pub fn has_message(&self) -> bool {
        self.socket.has_message()
    }

    /// Reads what the socket has, without waiting. Returns whether there was anything.
    pub fn fill(&mut self) -> Result<bool> {
        self.socket.fill()
    }

    /// Sleeps until [`fill`](Self::fill) may find more, or until `deadline`.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.socket.wait(deadline)
    }

    /// Takes the next message, which must have [arrived](Self::has_message).
    #[inline]
    pub fn take_message(&mut self) -> Result<StreamMessage<'_>> {
        let frame = self.socket.take();
        let mut body = match frame.tag {
            COPY_DATA_TAG => frame.body,
            COPY_DONE_TAG | COMMAND_COMPLETE_TAG => return Ok(StreamMessage::End),
            COPY_BOTH_RESPONSE_TAG => return Ok(StreamMessage::Other),
            _ => return frame.pass_over::<C>().map(|()| StreamMessage::Other),
        };
        match body.u8()? {
            b'w' => {
                let position = Lsn(body.u64()?);
                let _end_of_log = body.u64()?;
                let sent_at = Timestamp(body.u64()? as i64);
                Ok(StreamMessage::Data { position, sent_at, bytes: body.0 })
            }
            b'k' => Ok(StreamMessage::Keepalive {
                position: Lsn(body.u64()?),
                sent_at: Timestamp(body.u64()? as i64),
                wants_reply: body.u8()? != 0,
            }),
            _ => Err(malformed("an unknown kind of replication message")),
        }
    }

    pub fn write_half(&self) -> &WriteHalf {
        &self.socket.writer
    }
}

impl WriteHalf {
    /// Does nothing while the server is not reading. The next update makes up for that.
    pub fn send_status(&self, status: StatusUpdate) -> Result<()> {
        let mut message = Vec::with_capacity(1 + STATUS_BYTES as usize);
        message.put_u8(COPY_DATA_TAG);
        message.put_u32(STATUS_BYTES);
        message.put_u8(b'r');
        for position in [status.written, status.flushed, status.applied] {
            message.put_u64(position.0);
        }
        message.put_i64(status.sent_at.0);
        message.put_u8(status.wants_reply.into());
        self.send_unless_stalled(&message)
    }
}
