//! Physical replication: the log's bytes, on a connection with `replication=true`.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend::CopyData;
use wakeline_types::{Lsn, Result};

use super::{Client, connection_lost, malformed, report};

/// A tag, the start, the server's end and its clock.
const DATA_HEADER_BYTES: usize = 25;
/// A tag, three positions, a clock, and whether an answer is wanted.
const STATUS_BYTES: usize = 34;
/// After this long without a word, the server is asked whether it is still there.
const QUIET_TIME: Duration = Duration::from_secs(5);
const SILENCE_LIMIT: Duration = Duration::from_secs(15);

pub struct LogStream<'a> {
    client: &'a mut Client,
    heard: Instant,
    reported: Instant,
}

pub enum LogMessage {
    /// They follow the last ones without a gap.
    Bytes(Bytes),
    Nothing,
    /// The timeline is over, or the server is stopping.
    End,
}

impl Client {
    /// [`LogStream::next`] waits for `glance` at most. The connection is of no other use afterwards.
    pub fn stream_log(&mut self, start: Lsn, glance: Duration) -> Result<LogStream<'_>> {
        self.send_query(&format!("START_REPLICATION PHYSICAL {start}"))?;
        self.socket.socket().set_read_timeout(Some(glance)).map_err(connection_lost)?;
        Ok(LogStream { client: self, heard: Instant::now(), reported: Instant::now() })
    }
}

impl LogStream<'_> {
    pub fn next(&mut self) -> Result<LogMessage> {
        if self.reported.elapsed() > QUIET_TIME {
            self.report()?;
        }
        let Some(message) = self.receive()? else { return Ok(LogMessage::Nothing) };
        match message {
            Message::CopyData(data) => match data.data() {
                bytes @ [b'w', ..] if bytes.len() >= DATA_HEADER_BYTES => {
                    Ok(LogMessage::Bytes(data.into_bytes().split_off(DATA_HEADER_BYTES)))
                }
                [b'k', .., 0] => Ok(LogMessage::Nothing),
                [b'k', ..] => self.report().map(|()| LogMessage::Nothing),
                _ => Err(malformed(io::ErrorKind::InvalidData.into())),
            },
            Message::ErrorResponse(body) => Err(report(body.fields())?),
            Message::CopyDone | Message::CommandComplete(_) => Ok(LogMessage::End),
            _ => Ok(LogMessage::Nothing),
        }
    }

    fn receive(&mut self) -> Result<Option<Message>> {
        // The library lacks CopyBothResponse, which is laid out as CopyOutResponse is.
        if let Some(tag @ b'W') = self.client.received.first_mut() {
            *tag = b'H';
        }
        if let Some(message) = self.client.parse()? {
            return Ok(Some(message));
        }
        match self.client.read_more() {
            Ok(()) => self.heard = Instant::now(),
            Err(cause)
                if cause.kind() == io::ErrorKind::WouldBlock
                    && self.heard.elapsed() < SILENCE_LIMIT => {}
            Err(cause) => return Err(connection_lost(cause)),
        }
        Ok(None)
    }

    /// Says only that this is alive: every position is 0.
    fn report(&mut self) -> Result<()> {
        let mut status = [0; STATUS_BYTES];
        status[0] = b'r';
        status[STATUS_BYTES - 1] = (self.heard.elapsed() > QUIET_TIME).into();
        self.reported = Instant::now();
        self.client.send(|buffer| CopyData::new(&status[..]).map(|data| data.write(buffer)))
    }
}
