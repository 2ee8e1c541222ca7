//! `START_REPLICATION`: how a stream begins and ends.

use wakeline_decode::open_plugin;
use wakeline_sql::Session;
use wakeline_types::Result;
use wakeline_value::Type;
use wakeline_walsender::{
    Ending, LogicalStream, PhysicalStart, PhysicalStream, PluginTransport, Sender,
};

use super::grammar::Start;
use super::transport::CopyTransport;
use crate::results::Results;

/// Runs a stream. Every check that can refuse it is made before the copy begins, and its slot is
/// released before the client is told that it has ended.
pub(super) fn stream(
    session: &Session,
    sender: &Sender,
    request: &Start,
    results: &mut Results<'_>,
) -> Result<Ending> {
    let connection = session.connection();
    let Results { port, backend, .. } = &mut *results;
    let (ending, tag) = match request {
        Start::Physical { slot, start, timeline } => {
            let start = PhysicalStart { slot: slot.as_deref(), start: *start, timeline: *timeline };
            let stream = PhysicalStream::open(connection, sender, start)?;
            if let Some(ending) = stream.ending_at_start() {
                return name_next_timeline(ending, results);
            }
            (stream.run(&mut CopyTransport::begin(port, backend))?, "START_STREAMING")
        }
        Start::Logical { slot, start, options } => {
            let mut stream = LogicalStream::open(connection, sender, slot, *start)?;
            let options = &stream.take_options(options)?;
            let mut plugin = open_plugin(stream.plugin(), options, session.style().clone())?;
            plugin.attach(connection, slot)?;
            if let Some(warning) = stream.warning() {
                port.outbox.report(&warning);
            }
            let transport = &mut CopyTransport::begin(port, backend);
            (stream.run(&mut PluginTransport { plugin, transport })?, "COPY 0")
        }
    };
    match ending {
        Ending::ClientDone => {
            port.outbox.copy_done();
            port.outbox.command_complete(tag);
        }
        Ending::TimelineEnded { .. } => {
            port.outbox.copy_done();
            CopyTransport::finish(port, backend, sender.timeout(connection))?;
            return name_next_timeline(ending, results);
        }
        // A tag with no CopyDone is how clients tell a shutdown from the end of a timeline.
        Ending::Shutdown => port.outbox.command_complete("COPY 0"),
    }
    Ok(ending)
}

fn name_next_timeline(ending: Ending, results: &mut Results<'_>) -> Result<Ending> {
    if let Ending::TimelineEnded { next, fork } = ending {
        results.single_row(&[
            ("next_tli", Type::Int8, Some(next.to_string())),
            ("next_tli_startpos", Type::Text, Some(fork.to_string())),
        ])?;
        results.port.outbox.command_complete("START_STREAMING");
    }
    Ok(ending)
}
