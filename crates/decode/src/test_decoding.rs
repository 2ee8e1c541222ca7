//! The `test_decoding` format: a line of text for each event.

mod rows;

use std::collections::HashSet;
use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_types::{Origin, Result, Xid};
use wakeline_value::{Style, Value};

use self::rows::{Labels, qualified};
use crate::buffer::Buffer;
use crate::options::{flag, unknown};
use crate::per_table::PerTable;
use crate::plugin::Emit;
use crate::{Context, Event, Interests, Plugin, PluginOptions, Transaction, TwoPhase};

#[derive(Default)]
pub(crate) struct TestDecoding {
    include_xids: bool,
    include_timestamp: bool,
    skip_empty: bool,
    binary: bool,
    only_local: bool,
    streaming: bool,
    rewrites: bool,
    style: Style,
    in_block: bool,
    /// Whether the first line of the current transaction or block has been printed.
    is_open: bool,
    /// The unfinished streams of which a block has been printed.
    streams: HashSet<Xid>,
    labels: PerTable<Labels>,
    line: Vec<u8>,
}

impl TestDecoding {
    pub fn new(options: &PluginOptions, style: Style) -> Result<TestDecoding> {
        let mut plugin = TestDecoding { include_xids: true, style, ..TestDecoding::default() };
        for (name, value) in options {
            let value = value.as_deref();
            let switch = match name.as_str() {
                // As in PostgreSQL, these three do nothing without a value.
                "force-binary" | "include-rewrites" | "stream-changes" if value.is_none() => {
                    continue;
                }
                "force-binary" => &mut plugin.binary,
                "include-rewrites" => &mut plugin.rewrites,
                "stream-changes" => &mut plugin.streaming,
                "include-xids" => &mut plugin.include_xids,
                "include-timestamp" => &mut plugin.include_timestamp,
                "skip-empty-xacts" => &mut plugin.skip_empty,
                "only-local" => &mut plugin.only_local,
                _ => return Err(unknown(name, value)),
            };
            *switch = flag(name, value)?;
        }
        Ok(plugin)
    }

    /// Appends `before` and the id, if ids are shown. PostgreSQL's are 32 bits wide.
    fn xid(&mut self, before: &str, xid: Xid) -> &mut Self {
        if self.include_xids {
            self.line.put(before).print(xid.0 as u32);
        }
        self
    }

    fn words(&mut self, words: &str) -> &mut Self {
        self.line.put(words);
        self
    }

    /// Appends a prepared transaction's name as `quote_literal` gives it, and its id.
    fn gid(&mut self, gid: &str, transaction: &Transaction) -> &mut Self {
        let escape = if gid.contains('\\') { "E" } else { "" };
        let quoted = gid.replace('\\', "\\\\").replace('\'', "''");
        self.line.print(format_args!(" {escape}'{quoted}'"));
        self.xid(", txid ", transaction.xid)
    }

    fn send(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        self.line.send(emit)
    }

    fn send_with_time(&mut self, transaction: &Transaction, emit: &mut Emit<'_>) -> Result<()> {
        if self.include_timestamp {
            let style = self.style.with_iso_dates();
            Value::Timestamptz(transaction.time).write_text(&style, self.line.put(" (at "));
            self.line.push(b')');
        }
        self.send(emit)
    }

    #[inline]
    fn open(&mut self, xid: Xid, emit: &mut Emit<'_>) -> Result<()> {
        if std::mem::replace(&mut self.is_open, true) {
            Ok(())
        } else if self.in_block {
            self.streams.insert(xid);
            self.words("opening a streamed block for transaction").xid(" TXN ", xid).send(emit)
        } else {
            self.words("BEGIN").xid(" ", xid).send(emit)
        }
    }

    /// Prints a streamed change without its data, since its transaction may still abort.
    fn send_streamed(&mut self, what: &str, xid: Xid, emit: &mut Emit<'_>) -> Result<()> {
        self.line.print(format_args!("streaming {what} for "));
        match self.include_xids {
            true => self.xid("TXN ", xid).send(emit),
            false => self.words("transaction").send(emit),
        }
    }

    fn send_truncate(
        &mut self,
        tables: &[Arc<Table>],
        flags: (bool, bool),
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let names: Vec<_> = tables.iter().map(|table| qualified(table)).collect();
        let flags = match flags {
            (false, false) => "(no-flags)",
            (true, false) => "restart_seqs",
            (false, true) => "cascade",
            (true, true) => "restart_seqs cascade",
        };
        self.line.print(format_args!("table {}: TRUNCATE: {flags}", names.join(", "))).send(emit)
    }

    /// Whether to print the end of a stream, or of a part of it.
    fn settle_stream(&mut self, xid: Xid, whole: bool) -> bool {
        let known = if whole { self.streams.remove(&xid) } else { self.streams.contains(&xid) };
        known || !self.skip_empty
    }
}

impl Plugin for TestDecoding {
    fn encode(
        &mut self,
        context: &Context<'_>,
        event: Event<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let transaction = context.transaction;
        let xid = context.transaction.xid;
        if let Event::Row(..)
        | Event::Truncate { .. }
        | Event::Message { transactional: true, .. } = event
        {
            self.open(xid, emit)?;
        }
        match event {
            Event::Begin | Event::BeginPrepare { .. } | Event::StreamStart { .. } => {
                self.in_block = matches!(event, Event::StreamStart { .. });
                if self.skip_empty { Ok(()) } else { self.open(xid, emit) }
            }
            Event::Row(..) if self.in_block => self.send_streamed("change", xid, emit),
            Event::Row(table, change) => {
                let labels = self.labels.get(context, table, |_| Ok(Labels::new(table)))?;
                labels.write_change(
                    table,
                    (change, context.unchanged),
                    &self.style,
                    &mut self.line,
                )?;
                self.send(emit)
            }
            Event::Truncate { .. } if self.in_block => self.send_streamed("truncate", xid, emit),
            Event::Truncate { tables, restart_identity, cascade } => {
                self.send_truncate(tables, (restart_identity, cascade), emit)
            }
            Event::Message { transactional, prefix, content } => {
                let flag = u8::from(transactional);
                let size = content.len();
                let heading =
                    format_args!("message: transactional: {flag} prefix: {prefix}, sz: {size}");
                match transactional && self.in_block {
                    true => self.line.put("streaming ").print(heading).send(emit),
                    false => self.line.print(heading).put(" content:").put(content).send(emit),
                }
            }

            Event::Commit | Event::Prepare { .. } | Event::StreamStop
                if !std::mem::take(&mut self.is_open) =>
            {
                Ok(())
            }
            Event::Commit => self.words("COMMIT").xid(" ", xid).send_with_time(transaction, emit),
            Event::StreamStop => {
                self.words("closing a streamed block for transaction").xid(" TXN ", xid).send(emit)
            }
            Event::Prepare { gid }
            | Event::CommitPrepared { gid }
            | Event::RollbackPrepared { gid, .. } => {
                let words = match event {
                    Event::Prepare { .. } => "PREPARE TRANSACTION",
                    Event::CommitPrepared { .. } => "COMMIT PREPARED",
                    _ => "ROLLBACK PREPARED",
                };
                self.words(words).gid(gid, transaction).send_with_time(transaction, emit)
            }

            Event::StreamAbort | Event::StreamCommit | Event::StreamPrepare { .. }
                if !self.settle_stream(xid, context.xid == xid) =>
            {
                Ok(())
            }
            Event::StreamAbort => self
                .words("aborting streamed (sub)transaction")
                .xid(" TXN ", context.xid)
                .send(emit),
            Event::StreamCommit => {
                self.words("committing streamed transaction").xid(" TXN ", xid);
                self.send_with_time(transaction, emit)
            }
            Event::StreamPrepare { gid } => {
                let marker = if self.include_xids { " TXN" } else { "" };
                self.words("preparing streamed transaction").words(marker).gid(gid, transaction);
                self.send_with_time(transaction, emit)
            }
            Event::Schema { .. } | Event::Sequence { .. } => Ok(()),
        }
    }

    fn is_binary(&self) -> bool {
        self.binary
    }

    fn interests(&self) -> Interests {
        Interests {
            streaming: self.streaming,
            two_phase: TwoPhase::BySlot,
            rewrites: self.rewrites,
            ..Interests::default()
        }
    }

    fn wants_origin(&self, _: &Origin) -> bool {
        !self.only_local
    }
}
