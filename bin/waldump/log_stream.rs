//! Receives the log's bytes by physical replication, and notices a server that has gone silent.

use std::time::{Duration, Instant};

use wakeline_pgclient::{Connection, StatusUpdate, StreamMessage};
use wakeline_types::{Error, Lsn, Result, SqlState};

/// After this long without a word, the server is asked whether it is still there.
const QUIET_TIME: Duration = Duration::from_secs(5);
const SILENCE_LIMIT: Duration = Duration::from_secs(15);
/// The longest that one call waits, so that its caller notices a signal while the log is quiet.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct LogStream<'a> {
    connection: &'a mut Connection,
    heard_at: Instant,
    reported_at: Instant,
    /// The server has asked for a status update.
    owes_report: bool,
}

impl LogStream<'_> {
    /// The connection needs `replication=true`, and is of no other use afterwards.
    pub fn start(connection: &mut Connection, start: Lsn) -> Result<LogStream<'_>> {
        connection.send_query(&format!("START_REPLICATION PHYSICAL {start}"))?;
        let now = Instant::now();
        Ok(LogStream { connection, heard_at: now, reported_at: now, owes_report: false })
    }

    /// Returns [`StreamMessage::Other`] if no message is ready yet.
    pub fn next(&mut self) -> Result<StreamMessage<'_>> {
        if self.owes_report || self.reported_at.elapsed() > QUIET_TIME {
            self.report()?;
        }
        if !self.connection.has_message() {
            return self.read_more().map(|()| StreamMessage::Other);
        }
        let message = self.connection.take_message()?;
        self.owes_report = matches!(message, StreamMessage::Keepalive { wants_reply: true, .. });
        Ok(message)
    }

    fn read_more(&mut self) -> Result<()> {
        if self.connection.fill()? {
            self.heard_at = Instant::now();
            Ok(())
        } else if self.heard_at.elapsed() < SILENCE_LIMIT {
            self.connection.wait(Some(Instant::now() + POLL_INTERVAL))
        } else {
            Err(Error::new(SqlState::CONNECTION_FAILURE, "the server did not answer in time"))
        }
    }

    /// Says only that this client is alive. With no positions, no commit ever waits for it.
    fn report(&mut self) -> Result<()> {
        self.owes_report = false;
        self.reported_at = Instant::now();
        let wants_reply = self.heard_at.elapsed() > QUIET_TIME;
        self.connection.write_half().send_status(StatusUpdate { wants_reply, ..Default::default() })
    }
}
