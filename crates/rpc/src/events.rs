//! Decoded events as typed messages, gathered into batches.

use std::collections::HashMap;
use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_decode::{Event, RowChange, Transaction};
use wakeline_proto::event::Event as Message;
use wakeline_proto::value::Kind;
use wakeline_proto::{self as proto, ChangesResponse};
use wakeline_types::{Lsn, Oid, Result};
use wakeline_value::{Style, Type, Value, row};
use wakeline_wal::Segments;

/// Well under the 4 MB that gRPC clients accept by default.
const BATCH_BYTES: usize = 64 << 10;
/// About what an event or a value costs beyond its content.
const OVERHEAD_BYTES: usize = 16;
/// Past this many, the tables described are forgotten, and so are described again.
const MAX_DESCRIBED: usize = 16 << 10;

pub(crate) struct Batcher {
    segments: Arc<Segments>,
    events: Vec<proto::Event>,
    bytes: usize,
    /// A begin is held back until its transaction proves not to be empty.
    unsent_begin: Option<Lsn>,
    described: HashMap<Oid, Arc<Table>>,
    style: Style,
}

impl Batcher {
    pub fn new(segments: Arc<Segments>) -> Batcher {
        Batcher {
            segments,
            events: Vec::new(),
            bytes: 0,
            unsent_begin: None,
            described: HashMap::new(),
            style: Style::default(),
        }
    }

    /// Names the timeline of the last byte before `end`, which every node that has that byte knows.
    fn token(&self, end: Lsn) -> Option<proto::ResumeToken> {
        let history = self.segments.history();
        let timeline = history.timeline_at(end.back(1));
        let branch = if timeline == history.timeline() {
            history.branch_id()
        } else {
            history.ancestor(timeline)?.branch_id()
        };
        Some(proto::ResumeToken { position: end.0, timeline: timeline.0, branch })
    }

    pub fn warn(&mut self, warning: &wakeline_types::Error) {
        self.push(
            Lsn::ZERO,
            Message::Warning(format!(
                "{}. {}",
                warning.message,
                warning.hint.as_deref().unwrap_or_default()
            )),
        );
    }

    pub fn add(
        &mut self,
        transaction: &Transaction,
        position: Lsn,
        event: Event<'_>,
    ) -> Result<()> {
        let (xid, commit_time_unix_micros) = (transaction.xid.0, transaction.time.unix_micros());
        match (event, self.unsent_begin.take()) {
            (Event::Commit, Some(_)) => return Ok(()),
            (_, Some(begin)) => self.push(
                begin,
                Message::Begin(proto::Begin {
                    xid,
                    commit_position: transaction.end.0,
                    commit_time_unix_micros,
                }),
            ),
            (_, None) => {}
        }
        let message = match event {
            Event::Begin => {
                self.unsent_begin = Some(position);
                return Ok(());
            }
            Event::Commit => Message::Commit(proto::Commit {
                xid,
                commit_time_unix_micros,
                resume: self.token(position),
            }),
            Event::Row(table, change) => {
                self.describe(position, table);
                match change {
                    RowChange::Insert { new } => {
                        Message::Insert(self.change(table, None, Some(new))?)
                    }
                    RowChange::Update { old, new } => {
                        Message::Update(self.change(table, old, Some(new))?)
                    }
                    RowChange::Delete { old } => Message::Delete(self.change(table, old, None)?),
                }
            }
            Event::Truncate { tables, restart_identity, cascade } => {
                tables.iter().for_each(|table| self.describe(position, table));
                Message::Truncate(proto::Truncate {
                    table_ids: tables.iter().map(|table| table.id.0).collect(),
                    restart_identity,
                    cascade,
                })
            }
            _ => return Ok(()),
        };
        self.push(position, message);
        Ok(())
    }

    pub fn heartbeat(&mut self, position: Lsn, reply_requested: bool) {
        self.push(
            position,
            Message::Heartbeat(proto::Heartbeat { reply_requested, resume: self.token(position) }),
        );
    }

    pub fn take(&mut self) -> Option<ChangesResponse> {
        self.bytes = 0;
        (!self.events.is_empty())
            .then(|| ChangesResponse { events: std::mem::take(&mut self.events) })
    }

    pub fn take_if_full(&mut self) -> Option<ChangesResponse> {
        if self.bytes >= BATCH_BYTES { self.take() } else { None }
    }

    fn push(&mut self, position: Lsn, message: Message) {
        self.bytes += OVERHEAD_BYTES;
        self.events.push(proto::Event { position: position.0, event: Some(message) });
    }

    fn describe(&mut self, position: Lsn, table: &Arc<Table>) {
        if self.described.get(&table.id).is_some_and(|known| Arc::ptr_eq(known, table)) {
            return;
        }
        if self.described.len() >= MAX_DESCRIBED {
            self.described.clear();
        }
        let shape = shape_of(table);
        if self
            .described
            .insert(table.id, table.clone())
            .is_none_or(|known| shape_of(&known) != shape)
        {
            self.bytes += shape.columns.len() * 4 * OVERHEAD_BYTES;
            self.push(position, Message::Table(shape));
        }
    }

    fn change(
        &mut self,
        table: &Table,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<proto::RowChange> {
        let mut row =
            |stored: Option<&[u8]>| stored.map(|stored| self.row(table, stored)).transpose();
        Ok(proto::RowChange { table_id: table.id.0, old: row(old)?, new: row(new)? })
    }

    fn row(&mut self, table: &Table, stored: &[u8]) -> Result<proto::Row> {
        let mut values = Vec::with_capacity(table.columns.len());
        for field in table.fields(stored)? {
            let (column, bytes) = field?;
            if !column.dropped {
                self.bytes += OVERHEAD_BYTES + bytes.map_or(0, <[u8]>::len);
                values.push(proto::Value {
                    kind: bytes.map(|bytes| typed(column.ty, bytes, &self.style)).transpose()?,
                });
            }
        }
        Ok(proto::Row { values })
    }
}

fn shape_of(table: &Table) -> proto::Table {
    let columns = table.live_columns().map(|(position, column)| proto::Column {
        name: column.name.clone(),
        type_oid: column.ty.oid().0,
        type_name: column.ty.sql_name().to_owned(),
        identity: table.identifies(position),
    });
    proto::Table {
        id: table.id.0,
        schema: table.schema.clone(),
        name: table.name.clone(),
        columns: columns.collect(),
    }
}

fn typed(ty: Type, bytes: &[u8], style: &Style) -> Result<Kind> {
    let text = || {
        let mut text = Vec::with_capacity(bytes.len());
        row::write_field_text(ty, bytes, style, &mut text)?;
        String::from_utf8(text)
            .map_err(|_| wakeline_types::Error::corrupt("a stored text is not UTF-8"))
    };
    Ok(match ty {
        Type::Bytea => Kind::Bytes(bytes.to_vec()),
        Type::Numeric | Type::Float4 | Type::Float8 => Kind::Numeric(text()?),
        Type::Bool | Type::Int2 | Type::Int4 | Type::Int8 => match row::decode_field(ty, bytes)? {
            Value::Int(integer) => Kind::Integer(integer),
            other => Kind::Bool(other == Value::Bool(true)),
        },
        _ => Kind::Text(text()?),
    })
}
