//! Sending a logical slot's changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_catalog::Table;
use wakeline_decode::{
    AWAITING_STANDBYS, Consumer, Context, Decoder, Event, Interests, Output, Plugin, PluginOptions,
    lost_branch,
};
use wakeline_engine::{Connection, SyncWait};
use wakeline_feedback::{Holds, Positions, Ticket};
use wakeline_types::{Error, Lsn, Origin, Result, SqlState, TimelineId, WaitEvent};

use crate::stream::Source;
use crate::{DataTransport, Ending, Inbound, Sender, Transport};

const TIMELINE_OPTION: &str = "wakeline_timeline";

/// How much log is decoded between two checks for messages from the client.
const ROUND_BYTES: u64 = 128 << 10;

/// Decoding stops, even within a record, when this many bytes are queued for the client.
pub const BACKLOG_BYTES: usize = 4 << 20;

/// A wait for standbys is logged only once it has lasted this long, because every synchronous
/// commit causes a short one.
const LOG_WAIT_AFTER: Duration = Duration::from_secs(1);

pub struct LogicalStream<'a> {
    pub(crate) connection: &'a Connection,
    pub(crate) sender: &'a Sender,
    pub(crate) decoder: Decoder,
    name: String,
    from_the_slot: bool,
    /// Positions up to the end of this timeline may be sent.
    timeline: TimelineId,
    /// The log position by which the slot's entry into the newest timeline has been recorded.
    entered_by: Option<Lsn>,
    wait: Option<Wait>,
    /// The stream ends if the node is on any other timeline than this.
    required_timeline: Option<TimelineId>,
    /// The consumer's position and its timeline, until this server has left that timeline.
    resumed_at: Option<(TimelineId, Lsn)>,
}

/// A period during which the released position has not moved, though there is log beyond it.
struct Wait {
    at: Lsn,
    since: Instant,
    /// Set once the wait has been logged. Holds the query that `pg_stat_activity` showed before.
    saved_query: Option<String>,
}

impl<'a> LogicalStream<'a> {
    pub fn open(
        connection: &'a Connection,
        sender: &'a Sender,
        slot: &str,
        start: Lsn,
    ) -> Result<LogicalStream<'a>> {
        let decoder = Decoder::open(connection, slot, start)?;
        let name = connection.backend().activity().application_name.clone();
        // An earlier reader may have entered a timeline, and left before the standbys had received
        // that slot change. Only an acknowledgement from beyond the fork proves that they have it.
        let history = connection.engine().wal().segments().history();
        let acknowledged = history.timeline_at(decoder.confirmed().back(1));
        let timeline = decoder.first_timeline().min(acknowledged);
        let from_the_slot = start == Lsn::ZERO;
        Ok(LogicalStream {
            connection,
            sender,
            decoder,
            name,
            from_the_slot,
            timeline,
            entered_by: None,
            wait: None,
            required_timeline: None,
            resumed_at: None,
        })
    }

    /// Says which timeline the start position is on. A standby accepts a position that its log has
    /// yet to reach, and may then follow a fork that lies before it.
    pub fn resume_on(&mut self, timeline: TimelineId, position: Lsn) {
        self.resumed_at = Some((timeline, position));
    }

    /// Acts on the option `wakeline_timeline`, and returns the others, which are for the plugin.
    ///
    /// A consumer uses that option to learn of each fork. Its stream ends with an error before it
    /// is sent a position on any timeline but the named one.
    pub fn take_options(
        &mut self,
        options: &PluginOptions,
    ) -> Result<Vec<(String, Option<String>)>> {
        let mut others = options.to_vec();
        for (name, value) in others.extract_if(.., |(name, _)| name == TIMELINE_OPTION) {
            let number = value.and_then(|text| text.parse().ok()).ok_or_else(|| {
                let message = format!("option \"{name}\" requires the number of a timeline");
                Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
            })?;
            self.required_timeline = Some(TimelineId(number));
        }
        Ok(others)
    }

    pub fn confirmed(&self) -> Lsn {
        self.decoder.confirmed()
    }

    /// The warning for a consumer that gave no position, and so cannot be checked, if a failover
    /// may have lost commits that it received.
    pub fn warning(&self) -> Option<Error> {
        self.decoder.fork_warning().filter(|_| self.from_the_slot)
    }

    /// Which standbys this stream waits for. A consumer that is itself a synchronous standby skips
    /// the quorum wait, or commits would deadlock.
    fn sync_wait(&self) -> SyncWait {
        let engine = self.connection.engine();
        let synchronous = engine.sync_rep().lists_name(&self.name)
            && engine.sync_rep().is_synchronous(self.connection.backend().pid);
        SyncWait { quorum: !synchronous, slots: self.decoder.is_failover() }
    }

    /// How far the stream may read. It stops at a fork until the slot's entry into the new timeline
    /// would survive any failover.
    pub(crate) fn limit(&mut self) -> Result<Lsn> {
        let engine = self.connection.engine();
        let released = engine.positions().released(self.sync_wait());
        // Read the timeline after `released`, so that `released` cannot be on a later timeline.
        let current = engine.wal().segments().timeline();
        if let Some(required) = self.required_timeline.filter(|required| *required != current) {
            let message = format!("the server has moved from timeline {required} to {current}");
            return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message)
                .hint("Connect again, and compare your position with the timeline's history."));
        }
        if let Some((timeline, position)) = self.resumed_at.take_if(|(on, _)| current > *on) {
            let history = engine.wal().segments().history();
            if let Some(fork) = history.end_of(timeline).filter(|fork| position > fork.position) {
                let refusal = lost_branch(fork, position);
                return Err(engine.positions().unless_fork_is_provisional(&history, refusal));
            }
        }
        if current <= self.timeline {
            return Ok(released);
        }
        let history = engine.wal().segments().history();
        let Some(fork) = history.fork_after(self.timeline) else { return Ok(released) };
        if self.decoder.enter_timeline(&history)? {
            let entered_by = *self.entered_by.get_or_insert(engine.positions().applied());
            if released >= entered_by || !self.decoder.is_failover() {
                self.timeline = history.timeline();
                self.entered_by = None;
                return Ok(released);
            }
        }
        Ok(released.min(fork.position))
    }

    /// The name of the slot's plugin.
    pub fn plugin(&self) -> &str {
        self.decoder.plugin()
    }

    pub fn run(mut self, transport: &mut (impl Transport + Consumer)) -> Result<Ending> {
        let connection = self.connection;
        let sender = self.sender;
        sender.run(
            connection,
            &mut self,
            transport,
            &[&connection.engine().positions().notifiers().release],
        )
    }
}

impl<T: Transport + Consumer> Source<T> for LogicalStream<'_> {
    const LOGICAL: bool = true;

    fn produce(&mut self, transport: &mut T) -> Result<bool> {
        let released = self.limit()?;
        let mut read = 0;
        while read < ROUND_BYTES && !transport.is_full() {
            match self.decoder.step(released, transport)? {
                0 => break,
                bytes => read += bytes,
            }
        }
        self.decoder.release_quiet_log()?;
        Ok(read >= ROUND_BYTES || transport.is_full())
    }

    fn held_back(&mut self, now: Instant) -> Option<(WaitEvent, Option<Instant>)> {
        let engine = self.connection.engine();
        let backend = self.connection.backend();
        let sync_wait = self.sync_wait();
        let applied = engine.positions().applied();
        let at = engine.positions().released(sync_wait);
        if let Some(Wait { saved_query: Some(query), .. }) = self.wait.take_if(|wait| wait.at != at)
        {
            backend.activity().query = query;
        }
        if at >= applied {
            return None;
        }
        let wait = self.wait.get_or_insert(Wait { at, since: now, saved_query: None });
        let due = wait.since + LOG_WAIT_AFTER;
        if now >= due && wait.saved_query.is_none() {
            let whom = engine.sync_rep().describe_wait(sync_wait, at).unwrap_or_default();
            tracing::warn!(
                "replication slot \"{}\" waits at {at} for the standbys of {whom}",
                self.decoder.slot().name()
            );
            let query = &mut backend.activity().query;
            wait.saved_query =
                Some(std::mem::replace(query, format!("{query} -- waiting for {whom}")));
        }
        Some((AWAITING_STANDBYS, Some(due).filter(|due| now < *due)))
    }

    fn sent(&self) -> Lsn {
        self.decoder.position()
    }

    fn acknowledge(&mut self, positions: Positions) -> Result<()> {
        positions.flushed.map_or(Ok(()), |flushed| self.decoder.acknowledge(flushed))
    }

    /// Ignores hot standby feedback. A logical consumer runs no queries whose rows must be kept.
    fn feedback(&mut self, _: Holds, _: Option<Ticket>) -> Result<()> {
        Ok(())
    }
}

/// Puts events on a transport as an output plugin's messages.
pub struct PluginTransport<'a, T> {
    pub plugin: Box<dyn Plugin>,
    pub transport: &'a mut T,
}

impl<T: DataTransport> Consumer for PluginTransport<'_, T> {
    fn consume(&mut self, context: &Context<'_>, event: Event<'_>) -> Result<()> {
        self.plugin.encode(context, event, &mut |output| match output {
            Output::Message(bytes) => {
                self.transport.data(context.position, context.position, bytes)
            }
            Output::Preamble(bytes) => self.transport.data(Lsn::ZERO, Lsn::ZERO, bytes),
        })
    }

    fn interests(&self) -> Interests {
        self.plugin.interests()
    }

    fn wants_table(&mut self, context: &Context<'_>, table: &Arc<Table>) -> Result<bool> {
        self.plugin.wants_table(context, table)
    }

    fn is_full(&self) -> bool {
        self.transport.backlog() >= BACKLOG_BYTES
    }

    fn wants_origin(&self, origin: &Origin) -> bool {
        self.plugin.wants_origin(origin)
    }
}

impl<T: DataTransport> Transport for PluginTransport<'_, T> {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        self.transport.receive()
    }

    fn keepalive(&mut self, position: Lsn, reply_requested: bool) -> Result<()> {
        self.transport.keepalive(position, reply_requested)
    }

    fn flush(&mut self) -> Result<bool> {
        for warning in self.plugin.take_warnings() {
            self.transport.warn(&warning);
        }
        self.transport.flush()
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.transport.wait(deadline)
    }
}
