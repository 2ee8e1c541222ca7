//! Detects that a publisher has changed its timeline during a stream.
//!
//! A standby's stream continues silently through a promotion, so its positions could come from
//! another timeline than the recorded one. Wakeline can be told to end the stream instead. Any
//! other server is asked for its timeline, on a second connection, before a new position is
//! accepted.

use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId};

use crate::client::{Client, quote_literal};
use crate::publisher::Publisher;

pub(crate) struct ForkWatch {
    /// A second connection to the same server as the stream.
    client: Client,
    timeline: TimelineId,
    /// The server had replayed this far while it was still on `timeline`.
    replayed: Lsn,
    /// Whether anything has been received since the server was last asked.
    has_new_data: bool,
}

impl ForkWatch {
    /// The connection string may list several servers, so this picks the one on which the session
    /// of `streaming` is running.
    pub fn open(streaming: &mut Publisher, timeline: TimelineId) -> Result<ForkWatch> {
        let session = streaming.client.query_row(
            "SELECT pid, backend_start FROM pg_stat_activity WHERE pid = pg_backend_pid()",
        )?;
        let pid: u32 = session.parse(0)?;
        let started: String = session.parse(1)?;
        let lookup = format!(
            "SELECT pid FROM pg_stat_activity WHERE pid = {pid} AND backend_start = {}",
            quote_literal(&started)
        );
        let has_session = |client: &mut Client| {
            if client.query(&lookup)?.is_empty() {
                let message = "a second connection did not reach the server of the first";
                return Err(Error::new(SqlState::CONNECTION_FAILURE, message));
            }
            Ok(())
        };
        let subscription = &streaming.subscription;
        let backend = streaming.client.backend();
        let (second, ()) =
            Publisher::connect_where(subscription, "wakeline", backend, has_session)?;
        Ok(ForkWatch { client: second.client, timeline, replayed: Lsn::ZERO, has_new_data: true })
    }

    pub fn note_new_data(&mut self) {
        self.has_new_data = true;
    }

    /// Fails unless the received `position` is on the expected timeline.
    #[inline]
    pub fn verify_timeline(&mut self, position: Lsn) -> Result<()> {
        if self.has_new_data && position > self.replayed { self.query_timeline() } else { Ok(()) }
    }

    /// Reads the position before the timeline, so that the timeline check covers that position.
    fn query_timeline(&mut self) -> Result<()> {
        let replayed = self.client.query_row("SELECT pg_last_wal_replay_lsn()")?;
        let current = TimelineId(self.client.query_row("IDENTIFY_SYSTEM")?.parse(1)?);
        if current != self.timeline {
            let message =
                format!("the publisher has moved from timeline {} to {current}", self.timeline);
            return Err(Error::new(SqlState::CONNECTION_FAILURE, message));
        }
        // The position is null on a server that has never been a standby.
        self.replayed = replayed.parse(0).unwrap_or_default();
        self.has_new_data = false;
        Ok(())
    }
}
