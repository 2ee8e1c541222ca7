//! The `pgoutput` format: PostgreSQL's logical replication protocol, versions 1 to 4.

mod messages;
mod notices;
mod options;
mod relations;
mod stand_in;

use std::collections::HashSet;
use std::sync::Arc;

use wakeline_catalog::{Actions, Table};
use wakeline_engine::Connection;
use wakeline_types::{Backend, BackendKind, Error, Lsn, Origin, Pid, Result, Xid};
use wakeline_value::{Style, TextEncoding};

use self::messages::{Name, Outcome, Rows, compose, write_rollback_prepared};
use self::options::{Options, Streaming};
use self::relations::{Audience, Relation, Relations};
use crate::buffer::Buffer;
use crate::plugin::Emit;
use crate::{Context, Event, Interests, Plugin, PluginOptions, RowChange, Transaction, TwoPhase};

pub(crate) struct PgOutput {
    options: Options,
    style: Style,
    /// The backend whose interrupts can cancel a row filter. It is a dummy until
    /// [`Plugin::attach`].
    backend: Arc<Backend>,
    relations: Relations,
    sequences: notices::PublishedSequences,
    framing: Framing,
}

/// Writes the messages that begin and end transactions and streamed blocks. Each is opened only
/// when it has something to send, so an empty one is never sent.
#[derive(Default)]
struct Framing {
    message: Vec<u8>,
    /// The encoding of the names in a message.
    encoding: TextEncoding,
    /// Whether the current transaction or block has been opened.
    is_open: bool,
    audience: Audience,
    /// The unfinished streams of which a block has been sent.
    streams: HashSet<Xid>,
}

impl PgOutput {
    pub fn new(options: &PluginOptions, style: Style) -> Result<PgOutput> {
        let mut options = Options::parse(options)?;
        Ok(PgOutput {
            relations: Relations::new(std::mem::take(&mut options.publications), style.encoding),
            framing: Framing { encoding: style.encoding, ..Framing::default() },
            options,
            style,
            backend: Backend::new(Pid(0), BackendKind::Client),
            sequences: None,
        })
    }

    fn row(
        &mut self,
        context: &Context<'_>,
        table: &Arc<Table>,
        change: RowChange<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let Some(relation) = self.relations.get(context, table)? else { return Ok(()) };
        let Some(change) = relation.select(change, &self.backend)? else { return Ok(()) };
        self.framing.introduce(context, relation, emit)?;
        let columns = &relation.selection.columns;
        let (binary, unchanged) = (self.options.binary, context.unchanged);
        let rows = Rows { table, columns, style: &self.style, binary, unchanged };
        rows.write(self.framing.streamed_xid(context), change, &mut self.framing.message)?;
        self.framing.message.send(emit)
    }

    fn truncate(
        &mut self,
        context: &Context<'_>,
        tables: &[Arc<Table>],
        flags: u8,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let mut ids = Vec::new();
        let mut count = 0u32;
        for table in tables {
            let relation = self.relations.get(context, table)?;
            if let Some(relation) = relation.filter(|each| each.selection.actions.truncate) {
                self.framing.introduce(context, relation, emit)?;
                compose!(&mut ids; table.id);
                count += 1;
            }
        }
        if count == 0 {
            return Ok(());
        }
        let xid = self.framing.streamed_xid(context);
        compose!(&mut self.framing.message; b'T', xid, count, flags, &ids[..]).send(emit)
    }
}

impl Framing {
    /// The transaction id that a change carries in a streamed block. Elsewhere it carries none.
    fn streamed_xid(&self, context: &Context<'_>) -> Option<Xid> {
        self.audience.stream.map(|_| context.xid)
    }

    /// Sends whatever must still come before a change to `relation`.
    #[inline]
    fn introduce(
        &mut self,
        context: &Context<'_>,
        relation: &mut Relation,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        self.open(context.transaction, emit)?;
        if relation.described_to.replace(self.audience) == Some(self.audience) {
            return Ok(());
        }
        let xid = self.streamed_xid(context);
        for ty in &relation.types {
            compose!(&mut self.message; b'Y', xid, &ty[..]).send_preamble(emit)?;
        }
        compose!(&mut self.message; b'R', xid, &relation.description[..]).send_preamble(emit)
    }

    #[inline]
    fn open(&mut self, transaction: &Transaction, emit: &mut Emit<'_>) -> Result<()> {
        if std::mem::replace(&mut self.is_open, true) {
            return Ok(());
        }
        let Transaction { xid, time, last_record, .. } = *transaction;
        if self.audience.stream.is_none() {
            compose!(&mut self.message; b'B', last_record, time, xid);
            return self.send_opening(transaction.origin.as_ref(), emit);
        }
        let first = self.streams.insert(xid);
        compose!(&mut self.message; b'S', xid, first);
        self.send_opening(transaction.origin.as_ref().filter(|_| first), emit)
    }

    /// Opens a prepared transaction. It is sent even if it is empty, because its commit will name
    /// it.
    fn open_prepared(
        &mut self,
        transaction: &Transaction,
        gid: &str,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let Transaction { xid, time, last_record, end, .. } = *transaction;
        let gid = Name::new(gid, self.encoding)?;
        self.is_open = true;
        compose!(&mut self.message; b'b', last_record, end, time, xid, gid);
        self.send_opening(transaction.origin.as_ref(), emit)
    }

    fn send_opening(&mut self, origin: Option<&Origin>, emit: &mut Emit<'_>) -> Result<()> {
        if let Some(origin) = origin {
            self.message.send_preamble(emit)?;
            // A streamed transaction has no commit position at its origin yet.
            let position = origin.position.filter(|_| self.audience.stream.is_none());
            let name = Name::new(&origin.name, self.encoding)?;
            compose!(&mut self.message; b'O', position.unwrap_or(Lsn::ZERO), name);
        }
        self.message.send(emit)
    }

    /// Ends the current transaction or block. Returns whether any of it was sent.
    fn close(&mut self) -> bool {
        self.audience.stream = None;
        std::mem::take(&mut self.is_open)
    }

    /// Ends a stream, or one of its savepoints unless `whole`. Returns whether any of the stream
    /// was sent.
    fn settle_stream(&mut self, xid: Xid, whole: bool) -> bool {
        let known = if whole { self.streams.remove(&xid) } else { self.streams.contains(&xid) };
        self.audience.generation += u64::from(known);
        known
    }

    fn send_prepared(
        &mut self,
        tag: u8,
        transaction: &Transaction,
        gid: &str,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let gid = Name::new(gid, self.encoding)?;
        self.close();
        compose!(&mut self.message; tag, Outcome(transaction), transaction.xid, gid).send(emit)
    }
}

impl Plugin for PgOutput {
    fn attach(&mut self, connection: &Connection, slot: &str) -> Result<()> {
        self.backend = connection.backend().clone();
        self.relations.require_publications(connection, connection.find_slot(slot)?.rewinds() > 0)
    }

    fn encode(
        &mut self,
        context: &Context<'_>,
        event: Event<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let framing = &mut self.framing;
        let transaction = context.transaction;
        let xid = transaction.xid;
        match event {
            Event::Row(table, change) => self.row(context, table, change, emit)?,
            Event::Truncate { tables, restart_identity, cascade } => {
                let flags = u8::from(cascade) | u8::from(restart_identity) << 1;
                self.truncate(context, tables, flags, emit)?;
            }
            Event::Message { transactional, prefix, content } if self.options.messages => {
                let prefix = Name::new(prefix, framing.encoding)?;
                if transactional {
                    framing.open(transaction, emit)?;
                }
                let xid = framing.streamed_xid(context);
                let length = content.len() as u32;
                compose!(&mut framing.message; b'M', xid, transactional, context.position);
                compose!(&mut framing.message; prefix, length, content).send(emit)?;
            }
            Event::Commit => {
                if framing.close() {
                    compose!(&mut framing.message; b'C', Outcome(transaction)).send(emit)?;
                }
            }

            Event::BeginPrepare { gid } => framing.open_prepared(transaction, gid, emit)?,
            Event::Prepare { gid } => framing.send_prepared(b'P', transaction, gid, emit)?,
            Event::CommitPrepared { gid } => framing.send_prepared(b'K', transaction, gid, emit)?,
            Event::RollbackPrepared { gid, prepare_end, prepare_time } => {
                let gid = Name::new(gid, framing.encoding)?;
                let prepare = (prepare_end, prepare_time);
                write_rollback_prepared(transaction, gid, prepare, &mut framing.message);
                framing.message.send(emit)?;
            }

            Event::StreamStart { .. } => framing.audience.stream = Some(xid),
            Event::StreamStop => {
                if framing.close() {
                    compose!(&mut framing.message; b'E').send(emit)?;
                }
            }
            Event::StreamAbort => {
                if framing.settle_stream(xid, context.xid == xid) {
                    compose!(&mut framing.message; b'A', xid, context.xid);
                    if self.options.streaming == Streaming::Parallel {
                        compose!(&mut framing.message; context.position, transaction.time);
                    }
                    framing.message.send(emit)?;
                }
            }
            Event::StreamCommit => {
                if framing.settle_stream(xid, true) {
                    compose!(&mut framing.message; b'c', xid, Outcome(transaction)).send(emit)?;
                }
            }
            Event::StreamPrepare { gid } => {
                if framing.settle_stream(xid, true) {
                    framing.send_prepared(b'p', transaction, gid, emit)?;
                } else {
                    framing.open_prepared(transaction, gid, emit)?;
                    framing.send_prepared(b'P', transaction, gid, emit)?;
                }
            }
            Event::Schema { .. } | Event::Sequence { .. } => self.notify(context, event, emit)?,
            Event::Begin | Event::Message { .. } => {}
        }
        Ok(())
    }

    fn take_warnings(&mut self) -> Vec<Error> {
        self.relations.take_warnings()
    }

    fn is_binary(&self) -> bool {
        true
    }

    fn interests(&self) -> Interests {
        Interests {
            streaming: self.options.streaming != Streaming::Off,
            applies_early: self.options.streaming == Streaming::Parallel,
            two_phase: if self.options.two_phase { TwoPhase::Enable } else { TwoPhase::BySlot },
            schema: self.options.ddl,
            sequences: self.options.sequences,
            recomputed: self.options.ddl,
            ..Interests::default()
        }
    }

    fn wants_table(&mut self, context: &Context<'_>, table: &Arc<Table>) -> Result<bool> {
        Ok(self.relations.get(context, table)?.is_some_and(|relation| {
            let Actions { insert, update, delete, .. } = relation.selection.actions;
            insert || update || delete
        }))
    }

    fn wants_origin(&self, _: &Origin) -> bool {
        !self.options.only_local
    }
}
