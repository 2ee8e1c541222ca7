//! Decoded events as typed messages, gathered into batches.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use wakeline_catalog::{Object, Sequence, Table};
use wakeline_decode::{Context, Edition, Event, RowChange};
use wakeline_engine::SlotSnapshot;
use wakeline_proto::event::Event as Message;
use wakeline_proto::{self as proto, ChangesResponse, ResumeToken};
use wakeline_types::{Error, Lsn, Oid, Result};
use wakeline_value::Style;
use wakeline_value::row::Positions;
use wakeline_wal::Segments;

use crate::filter::TableFilter;
use crate::schema::Redefinition;
use crate::tokens::token_at;
use crate::values::{row_of, shape_of};

/// Well under the 4 MB that gRPC clients accept by default.
pub(crate) const BATCH_BYTES: usize = 64 << 10;
/// The approximate size of an event or a value, apart from its content.
const OVERHEAD_BYTES: usize = 16;
/// The most table descriptions to remember. At this limit all are forgotten, and sent again as
/// needed.
const MAX_DESCRIBED: usize = 16 << 10;

/// What a consumer has asked for.
pub(crate) struct StreamOptions {
    pub tables: TableFilter,
    pub schema_changes: bool,
    pub sequences: bool,
    pub messages: bool,
    pub only_local: bool,
}

pub(crate) struct Batcher {
    pub options: StreamOptions,
    segments: Arc<Segments>,
    /// The consumer's position when the call began. The decoder starts further back, but a
    /// heartbeat must never report an earlier position.
    floor: Option<ResumeToken>,
    events: Vec<proto::Event>,
    bytes: usize,
    /// A `Begin` is held back until its transaction has an event, so that empty transactions are
    /// not sent.
    unsent_begin: Option<(Lsn, proto::Begin)>,
    unsent_redefinition: Option<Redefinition>,
    described: HashMap<Oid, Arc<Table>>,
    owned_sequences: Option<(Edition, HashSet<Oid>)>,
    style: Style,
}

impl Batcher {
    pub fn new(
        segments: Arc<Segments>,
        options: StreamOptions,
        floor: Option<ResumeToken>,
    ) -> Batcher {
        Batcher {
            options,
            segments,
            floor,
            events: Vec::new(),
            bytes: 0,
            unsent_begin: None,
            unsent_redefinition: None,
            described: HashMap::new(),
            owned_sequences: None,
            style: Style::default(),
        }
    }

    pub fn token(&self, end: Lsn) -> Option<ResumeToken> {
        token_at(&self.segments.history(), end)
    }

    pub fn warn(&mut self, warning: &Error) {
        let hint = warning.hint.as_deref().unwrap_or_default();
        self.push(Lsn::ZERO, Message::Warning(format!("{}. {hint}", warning.message)));
    }

    pub fn add(&mut self, context: &Context<'_>, event: Event<'_>) -> Result<()> {
        let Context { transaction, position, unchanged, .. } = *context;
        let xid = transaction.xid.0;
        let commit_time_unix_micros = transaction.time.unix_micros();
        match event {
            Event::Begin => {
                let origin = transaction.origin.as_ref().map(|origin| proto::Origin {
                    name: origin.name.to_string(),
                    position: origin.position.unwrap_or_default().0,
                });
                let commit_position = transaction.end.0;
                let begin = proto::Begin { xid, commit_position, commit_time_unix_micros, origin };
                self.unsent_begin = Some((position, begin));
            }
            Event::Commit => {
                self.send_redefinition()?;
                if self.unsent_begin.take().is_none() {
                    let resume = self.token(position);
                    let commit = proto::Commit { xid, commit_time_unix_micros, resume };
                    self.push(position, Message::Commit(commit));
                }
            }
            Event::Row(table, change) if self.options.tables.admits_table(table) => {
                self.send_unsent()?;
                self.describe(position, table)?;
                let message = match change {
                    RowChange::Insert { new } => {
                        Message::Insert(self.change(table, None, Some((new, unchanged)))?)
                    }
                    RowChange::Update { old, new } => {
                        Message::Update(self.change(table, old, Some((new, unchanged)))?)
                    }
                    RowChange::Delete { old } => Message::Delete(self.change(table, old, None)?),
                };
                self.push(position, message);
            }
            Event::Truncate { tables, restart_identity, cascade } => {
                let mut table_ids = Vec::new();
                for table in tables {
                    if self.options.tables.admits_table(table) {
                        self.send_unsent()?;
                        self.describe(position, table)?;
                        table_ids.push(table.id.0);
                    }
                }
                if !table_ids.is_empty() {
                    let truncate = proto::Truncate { table_ids, restart_identity, cascade };
                    self.push(position, Message::Truncate(truncate));
                }
            }
            Event::Message { transactional, prefix, content } if self.options.messages => {
                let resume = self.prepare_event(transactional, position)?;
                let prefix = prefix.to_owned();
                let content = content.to_vec();
                let message = proto::LogicalMessage { prefix, content, resume };
                self.push(position, Message::Message(message));
            }
            Event::Sequence { transactional, sequence, reserved }
                if self.admits_sequence(context, sequence) =>
            {
                let resume = self.prepare_event(transactional, position)?;
                self.add_sequence(position, sequence, reserved, resume);
            }
            Event::Schema { old, new } => {
                let [old, new] = [old, new].map(|object| object.cloned()?.into_table());
                self.redefine(position, old, new)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Before a transactional event, sends what was held back. An event outside any transaction
    /// instead needs its own resume token, which this returns.
    fn prepare_event(&mut self, transactional: bool, position: Lsn) -> Result<Option<ResumeToken>> {
        if transactional { self.send_unsent().map(|()| None) } else { Ok(self.token(position)) }
    }

    fn admits_sequence(&mut self, context: &Context<'_>, sequence: &Sequence) -> bool {
        let tables = &self.options.tables;
        self.owned_sequences.take_if(|(edition, _)| *edition != context.edition);
        let (_, owned) = self.owned_sequences.get_or_insert_with(|| {
            (context.edition, tables.owned_sequences(context.database, context.catalog))
        });
        owned.contains(&sequence.id) || tables.admits(&sequence.schema, &sequence.name)
    }

    fn redefine(
        &mut self,
        position: Lsn,
        old: Option<Arc<Table>>,
        new: Option<Arc<Table>>,
    ) -> Result<()> {
        let admitted = old.iter().chain(&new).find(|table| self.options.tables.admits_table(table));
        let Some(id) = admitted.map(|table| table.id) else { return Ok(()) };
        if self.unsent_redefinition.as_ref().is_some_and(|unsent| unsent.table != id) {
            self.send_redefinition()?;
        }
        self.unsent_redefinition.get_or_insert(Redefinition::of(position, id, old)).define(new);
        Ok(())
    }

    fn send_redefinition(&mut self) -> Result<()> {
        if let Some(unsent) = self.unsent_redefinition.take()
            && let Some(change) = unsent.message(&self.style)?
        {
            self.send_begin();
            self.push(unsent.position, Message::SchemaChange(change));
        }
        Ok(())
    }

    fn send_begin(&mut self) {
        if let Some((position, begin)) = self.unsent_begin.take() {
            self.push(position, Message::Begin(begin));
        }
    }

    fn send_unsent(&mut self) -> Result<()> {
        self.send_begin();
        self.send_redefinition()
    }

    /// The tables and sequences that were asked for, in the order of their ids.
    pub fn contents_of(&self, snapshot: &SlotSnapshot) -> Vec<Object> {
        let StreamOptions { tables, sequences, .. } = &self.options;
        let owned = tables.owned_sequences(snapshot.database(), snapshot.catalog());
        let mut objects = snapshot.catalog().objects();
        objects.retain(|object| match object {
            _ if object.database() != snapshot.database() => false,
            Object::Table(table) => tables.admits_table(table) && !table.is_mirrored_parent(),
            Object::Sequence(each) => {
                *sequences && (owned.contains(&each.id) || tables.admits(&each.schema, &each.name))
            }
            _ => false,
        });
        objects
    }

    /// Describes a snapshot's table before its rows, so that the consumer learns of empty tables
    /// too.
    pub fn introduce(&mut self, table: &Arc<Table>) -> Result<()> {
        if self.options.schema_changes {
            self.redefine(Lsn::ZERO, None, Some(table.clone()))?;
            self.send_redefinition()?;
        }
        self.describe(Lsn::ZERO, table)
    }

    pub fn add_read(&mut self, table: &Arc<Table>, row: &[u8]) -> Result<()> {
        self.describe(Lsn::ZERO, table)?;
        let change = self.change(table, None, Some((row, Positions::default())))?;
        self.push(Lsn::ZERO, Message::Read(change));
        Ok(())
    }

    pub fn add_sequence(
        &mut self,
        position: Lsn,
        sequence: &Sequence,
        value: i64,
        resume: Option<ResumeToken>,
    ) {
        let schema = sequence.schema.clone();
        let name = sequence.name.clone();
        let advance = proto::SequenceAdvance { schema, name, value, resume };
        self.push(position, Message::Sequence(advance));
    }

    pub fn heartbeat(&mut self, position: Lsn, reply_requested: bool) {
        let resume = match &self.floor {
            Some(floor) if floor.position >= position.0 => Some(floor.clone()),
            _ => position.nonzero().and_then(|position| self.token(position)),
        };
        let position = resume.as_ref().map_or(position, |token| Lsn(token.position));
        self.push(position, Message::Heartbeat(proto::Heartbeat { reply_requested, resume }));
    }

    pub fn take(&mut self) -> Option<ChangesResponse> {
        self.bytes = 0;
        (!self.is_empty()).then(|| ChangesResponse { events: std::mem::take(&mut self.events) })
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES
    }

    pub fn push(&mut self, position: Lsn, message: Message) {
        self.bytes += OVERHEAD_BYTES + message.encoded_len();
        self.events.push(proto::Event { position: position.0, event: Some(message) });
    }

    fn describe(&mut self, position: Lsn, table: &Arc<Table>) -> Result<()> {
        if self.described.get(&table.id).is_some_and(|known| Arc::ptr_eq(known, table)) {
            return Ok(());
        }
        if self.described.len() >= MAX_DESCRIBED {
            self.described.clear();
        }
        let known = self.described.insert(table.id, table.clone());
        let known = known.map(|known| shape_of(&known, &self.style)).transpose()?;
        let shape = shape_of(table, &self.style)?;
        if known.as_ref() != Some(&shape) {
            self.push(position, Message::Table(shape));
        }
        Ok(())
    }

    fn change(
        &mut self,
        table: &Table,
        old: Option<&[u8]>,
        new: Option<(&[u8], Positions<'_>)>,
    ) -> Result<proto::RowChange> {
        let mut row = |(stored, unchanged)| {
            self.bytes += table.columns.len() * OVERHEAD_BYTES;
            row_of(table, stored, unchanged, &self.style)
        };
        let old = old.map(|old| row((old, Positions::default()))).transpose()?;
        let new = new.map(&mut row).transpose()?;
        Ok(proto::RowChange { table_id: table.id.0, old, new })
    }
}
