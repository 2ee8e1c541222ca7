//! Sending a logical slot's changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_catalog::Table;
use wakeline_decode::{
    AWAITING_STANDBYS, Consumer, Context, Decoder, Event, Interests, Output, Plugin, PluginOptions,
};
use wakeline_engine::{Connection, SyncWait};
use wakeline_feedback::{Holds, Positions, Ticket};
use wakeline_types::{Error, Lsn, Origin, Result, SqlState, TimelineId, WaitEvent};

use crate::stream::Source;
use crate::{DataTransport, Ending, Inbound, Sender, Transport};

const TIMELINE_OPTION: &str = "wakeline_timeline";

/// How much log is decoded between two looks at the client.
const ROUND_BYTES: u64 = 128 << 10;

/// Decoding stops, even within a record, when this much waits for the client.
pub const BACKLOG_BYTES: usize = 4 << 20;

/// A wait for standbys is told of once it has lasted this long. Every synchronous commit has one.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

pub struct LogicalStream<'a> {
    pub(crate) connection: &'a Connection,
    pub(crate) sender: &'a Sender,
    pub(crate) decoder: Decoder,
    name: String,
    from_the_slot: bool,
    /// Positions up to the end of this timeline may be sent.
    timeline: TimelineId,
    /// By here the log says that the slot has entered the next.
    entered_by: Option<Lsn>,
    wait: Option<Wait>,
    /// The stream ends if the node is on any other timeline than this.
    required_timeline: Option<TimelineId>,
}

/// A time during which the released position has stood still, short of the log's end.
struct Wait {
    at: Lsn,
    since: Instant,
    /// Once it has been told of: the query that `pg_stat_activity` showed before.
    told: Option<String>,
}

impl<'a> LogicalStream<'a> {
    pub fn open(
        connection: &'a Connection,
        sender: &'a Sender,
        slot: &str,
        start: Lsn,
    ) -> Result<LogicalStream<'a>> {
        let (decoder, name) = (
            Decoder::open(connection, slot, start)?,
            connection.backend().activity().application_name.clone(),
        );
        // An earlier reader may have noted a timeline, and left before the standbys had that note.
        // Only an acknowledgement from beyond the fork shows that they have.
        let history = connection.engine().wal().segments().history();
        let acknowledged = history.timeline_at(decoder.confirmed().back(1));
        let (timeline, from_the_slot) =
            (decoder.first_timeline().min(acknowledged), start == Lsn::ZERO);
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
        })
    }

    /// Acts on the option `wakeline_timeline`, and returns the others, which are for the plugin.
    ///
    /// A consumer gives that option to learn of each fork: its stream ends with an error before
    /// it is sent any position of another timeline than the one that it names.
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

    /// For a consumer that gave no position, and so cannot be checked, after a failover that may
    /// have taken back what it got.
    pub fn warning(&self) -> Option<Error> {
        self.decoder.fork_warning().filter(|_| self.from_the_slot)
    }

    /// A consumer that commits wait for cannot also wait for them.
    fn guard(&self) -> SyncWait {
        let engine = self.connection.engine();
        let synchronous = engine.sync_rep().lists_name(&self.name)
            && engine.sync_rep().is_synchronous(self.connection.backend().pid);
        SyncWait { quorum: !synchronous, slots: self.decoder.is_failover() }
    }

    /// How far it may read. It stays at a fork until no failover can forget that it went past.
    pub(crate) fn limit(&mut self) -> Result<Lsn> {
        let engine = self.connection.engine();
        let released = engine.positions().released(self.guard());
        // The timeline is read second, so that `released` cannot be a position of a later one.
        let current = engine.wal().segments().timeline();
        if let Some(required) = self.required_timeline.filter(|required| *required != current) {
            let message = format!("the server has moved from timeline {required} to {current}");
            return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message)
                .hint("Connect again, and compare your position with the timeline's history."));
        }
        if current <= self.timeline {
            return Ok(released);
        }
        let history = engine.wal().segments().history();
        let Some(fork) = history.end_of(self.timeline) else { return Ok(released) };
        if self.decoder.enter_timeline(&history)? {
            let entered_by = *self.entered_by.get_or_insert(engine.positions().applied());
            if released >= entered_by || !self.decoder.is_failover() {
                (self.timeline, self.entered_by) = (history.timeline(), None);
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
        let (connection, sender) = (self.connection, self.sender);
        sender.run(
            connection,
            &mut self,
            transport,
            &[&connection.engine().positions().notifiers().release],
        )
    }
}

impl<L: Transport + Consumer> Source<L> for LogicalStream<'_> {
    const LOGICAL: bool = true;

    fn produce(&mut self, transport: &mut L) -> Result<bool> {
        let (released, mut read) = (self.limit()?, 0);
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
        let (engine, backend, guard) =
            (self.connection.engine(), self.connection.backend(), self.guard());
        let (applied, at) = (engine.positions().applied(), engine.positions().released(guard));
        if let Some(Wait { told: Some(query), .. }) = self.wait.take_if(|wait| wait.at != at) {
            backend.activity().query = query;
        }
        if at >= applied {
            return None;
        }
        let wait = self.wait.get_or_insert(Wait { at, since: now, told: None });
        let due = wait.since + NOTABLE_WAIT;
        if now >= due && wait.told.is_none() {
            let whom = engine.sync_rep().describe_wait(guard, at).unwrap_or_default();
            tracing::warn!(
                "replication slot \"{}\" waits at {at} for the standbys of {whom}",
                self.decoder.slot().name()
            );
            let query = &mut backend.activity().query;
            wait.told = Some(std::mem::replace(query, format!("{query} -- waiting for {whom}")));
        }
        Some((AWAITING_STANDBYS, Some(due).filter(|due| now < *due)))
    }

    fn sent(&self) -> Lsn {
        self.decoder.position()
    }

    fn acknowledge(&mut self, positions: Positions) -> Result<()> {
        positions.flushed.map_or(Ok(()), |flushed| self.decoder.acknowledge(flushed))
    }

    /// A consumer reads no rows here, so it has nothing to hold.
    fn feedback(&mut self, _: Holds, _: Option<Ticket>) -> Result<()> {
        Ok(())
    }
}

/// Puts events on a transport as an output plugin's messages.
pub struct PluginTransport<'a, L> {
    pub plugin: Box<dyn Plugin>,
    pub transport: &'a mut L,
}

impl<L: DataTransport> Consumer for PluginTransport<'_, L> {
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

impl<L: DataTransport> Transport for PluginTransport<'_, L> {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        self.transport.receive()
    }

    fn keepalive(&mut self, position: Lsn, reply_requested: bool) -> Result<()> {
        self.transport.keepalive(position, reply_requested)
    }

    fn flush(&mut self) -> Result<bool> {
        self.plugin.take_warnings().iter().for_each(|warning| self.transport.warn(warning));
        self.transport.flush()
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.transport.wait(deadline)
    }
}
