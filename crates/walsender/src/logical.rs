//! Sending a logical slot's changes.

use std::time::Instant;

use wakeline_decode::{Consumer, Decoder, Encoding, Event, Plugin, Transaction};
use wakeline_engine::Connection;
use wakeline_feedback::{Holds, Positions, Ticket};
use wakeline_types::{Lsn, Result};

use crate::stream::Source;
use crate::{DataLink, Ending, Inbound, Link, Sender};

/// How much log is decoded between two looks at the client.
const ROUND_BYTES: u64 = 128 << 10;

pub struct LogicalStream<'a> {
    connection: &'a Connection,
    sender: &'a Sender,
    decoder: Decoder,
}

impl<'a> LogicalStream<'a> {
    pub fn open(
        connection: &'a Connection,
        sender: &'a Sender,
        slot: &str,
        start: Lsn,
    ) -> Result<LogicalStream<'a>> {
        Ok(LogicalStream { connection, sender, decoder: Decoder::open(connection, slot, start)? })
    }

    /// The name of the slot's plugin.
    pub fn plugin(&self) -> &str {
        self.decoder.plugin()
    }

    pub fn run(mut self, link: &mut (impl Link + Consumer)) -> Result<Ending> {
        let (connection, sender) = (self.connection, self.sender);
        sender.run(connection, &mut self, link, &[connection.engine().release_notifier()])
    }
}

impl<L: Link + Consumer> Source<L> for LogicalStream<'_> {
    const LOGICAL: bool = true;

    fn produce(&mut self, link: &mut L) -> Result<bool> {
        let (released, mut read) = (self.connection.engine().released(), 0);
        while read < ROUND_BYTES {
            match self.decoder.step(released, link)? {
                0 => break,
                bytes => read += bytes,
            }
        }
        self.decoder.release_quiet_log()?;
        Ok(read >= ROUND_BYTES)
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

/// Puts events on a link as an output plugin's messages.
pub struct PluginLink<'a, L> {
    pub plugin: Box<dyn Plugin>,
    pub link: &'a mut L,
}

impl<L: DataLink> Consumer for PluginLink<'_, L> {
    fn consume(
        &mut self,
        transaction: &Transaction,
        position: Lsn,
        event: Event<'_>,
    ) -> Result<()> {
        let output =
            |_: &Transaction, position, message: &[u8]| self.link.data(position, position, message);
        Encoding { plugin: &mut *self.plugin, output }.consume(transaction, position, event)
    }
}

impl<L: Link> Link for PluginLink<'_, L> {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        self.link.receive()
    }

    fn keepalive(&mut self, position: Lsn, reply_requested: bool) -> Result<()> {
        self.link.keepalive(position, reply_requested)
    }

    fn flush(&mut self) -> Result<bool> {
        self.link.flush()
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.link.wait(deadline)
    }
}
