//! The lines of a file of lost transactions, as `docs/rejoin.md` describes them. Rows look as they
//! do from `wakeline stream`.

use std::sync::Arc;

use serde::Serialize;
use wakeline_catalog::{Column, ColumnDefault, Object, Sequence, Table};
use wakeline_types::{Lsn, Oid, Result, TimelineId};
use wakeline_value::{Style, Type, Value, json_lines, row};
use wakeline_wal::Commit;

use super::shapes::Shape;

/// A JSON object that is written piece by piece, which keeps its order and its numbers exact.
pub(super) struct Line(Vec<u8>);

impl Line {
    fn empty() -> Line {
        Line(b"{".to_vec())
    }

    fn new(op: &str) -> Line {
        Line::empty().with("op", op)
    }

    fn with(self, name: &str, value: impl Serialize) -> Line {
        self.with_json(name, &encode(value))
    }

    fn with_json(mut self, name: &str, json: &[u8]) -> Line {
        if self.0.len() > 1 {
            self.0.push(b',');
        }
        self.0.extend(encode(name));
        self.0.push(b':');
        self.0.extend_from_slice(json);
        self
    }

    fn with_object(self, name: &str, object: Line) -> Line {
        self.with_json(name, &object.close())
    }

    fn with_objects(self, name: &str, objects: impl Iterator<Item = Line>) -> Line {
        let items = objects.map(Line::close).collect::<Vec<_>>().join(&b',');
        self.with_json(name, &[b"[", &items[..], b"]"].concat())
    }

    fn with_table(self, table: Option<&Table>) -> Line {
        self.with("schema", table.map(|table| &table.schema))
            .with("table", table.map(|table| &table.name))
    }

    fn close(mut self) -> Vec<u8> {
        self.0.push(b'}');
        self.0
    }

    pub fn finish(self) -> Vec<u8> {
        let mut line = self.close();
        line.push(b'\n');
        line
    }
}

fn encode(value: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&value).expect("these values hold no maps")
}

pub(super) fn parted(timeline: TimelineId, position: Lsn, end: Lsn) -> Line {
    let line = Line::new("parted").with("timeline", timeline.0);
    line.with("lsn", position.to_string()).with("end", end.to_string())
}

pub(super) fn gap(note: &str) -> Line {
    Line::new("gap").with("note", note)
}

/// A `begin` or a `commit` line.
pub(super) fn boundary(op: &str, commit: &Commit, end: Lsn, database: Option<&str>) -> Line {
    let time = jiff::Timestamp::from_microsecond(commit.time.unix_micros());
    let line = Line::new(op).with("xid", commit.xid.0).with("lsn", end.to_string());
    line.with("time", time.ok().map(|time| format!("{time:.6}"))).with("database", database)
}

pub(super) fn truncate(tables: impl Iterator<Item = Option<Arc<Table>>>, restart: bool) -> Line {
    let tables = tables.map(|table| Line::empty().with_table(table.as_deref()));
    Line::new("truncate").with_objects("tables", tables).with("restart_identity", restart)
}

pub(super) fn prepare(prepare: &wakeline_wal::Prepare, end: Lsn) -> Line {
    let line = Line::new("prepare").with("xid", prepare.xid.0).with("lsn", end.to_string());
    line.with("gid", &prepare.gid)
}

pub(super) fn message(prefix: &str, content: &[u8]) -> Line {
    let hex: String = content.iter().map(|byte| format!("{byte:02x}")).collect();
    Line::new("message").with("prefix", prefix).with("content", format!("\\x{hex}"))
}

pub(super) fn change(
    op: &str,
    space: Oid,
    shape: &Shape,
    key: &[u8],
    old: Option<&[u8]>,
    new: Option<&[u8]>,
) -> Result<Line> {
    let mut line = match shape {
        Shape::Exact(table) | Shape::Later(table) => Line::new(op).with_table(Some(table)),
        Shape::Unknown => Line::new(op).with_table(None).with("space", space.0),
    };
    for (name, stored, is_old) in [("old", old, true), ("new", new, false)] {
        if let Some(stored) = stored {
            line = line.with_object(name, columns(shape, stored, is_old)?);
        }
    }
    if old.or(new).is_none() {
        line = line.with_json("stored_key", &field(Type::Bytea, Some(key))?);
    }
    Ok(match shape {
        Shape::Exact(_) => line,
        Shape::Later(_) => line.with("note", "The names are from a later version of the table."),
        Shape::Unknown => {
            line.with("note", "The table's definition is gone. These are the stored bytes.")
        }
    })
}

/// An old row holds nulls outside its replica identity, which would pass for its values.
fn columns(shape: &Shape, stored: &[u8], is_old: bool) -> Result<Line> {
    let mut object = Line::empty();
    if let Shape::Exact(table) = shape {
        for (position, each) in table.fields(stored)?.enumerate() {
            let (column, bytes) = each?;
            if !column.dropped && (!is_old || table.identifies(position)) {
                object = object.with_json(&column.name, &field(column.ty, bytes)?);
            }
        }
        return Ok(object);
    }
    let later: &[Column] = if let Shape::Later(table) = shape { &table.columns } else { &[] };
    for (position, bytes) in row::Fields::new(stored)?.enumerate() {
        let (bytes, column) = (bytes?, later.get(position));
        if bytes.is_some() || !is_old {
            let named = column.filter(|column| !column.dropped);
            let name = named.map_or_else(|| format!("#{}", position + 1), |each| each.name.clone());
            let ty = column.map_or(Type::Bytea, |column| column.ty);
            object = object.with_json(&name, &field(ty, bytes)?);
        }
    }
    Ok(object)
}

fn field(ty: Type, bytes: Option<&[u8]>) -> Result<Vec<u8>> {
    let value = bytes.map_or(Ok(Value::Null), |bytes| row::decode_field(ty, bytes))?;
    let text = || value.to_text(&Style::default());
    let mut json = Vec::new();
    let written = match value {
        Value::Null => return Ok(encode(())),
        Value::Bool(flag) => return Ok(encode(flag)),
        Value::Int(integer) => return Ok(encode(integer)),
        Value::Float(_) | Value::Numeric(_) => json_lines::number(&mut json, &text()),
        Value::Timestamptz(_) => json_lines::instant(&mut json, &text()),
        _ => json_lines::string(&mut json, &text()),
    };
    written.expect("memory takes every write");
    Ok(json)
}

fn schema_change(op: &str, object: &Object) -> Line {
    Line::new(op).with("kind", object.kind_name()).with("name", object.name())
}

/// `None` if only the storage changes, as in a truncation, which has a line of its own.
pub(super) fn definition(replaces: bool, before: Option<&Object>, after: &Object) -> Option<Line> {
    if before.is_some_and(|before| without_storage(before) == without_storage(after)) {
        return None;
    }
    let mut line = schema_change(if replaces { "alter" } else { "create" }, after);
    if let Some(name) = before.map(Object::name).filter(|name| *name != after.name()) {
        line = line.with("old_name", name);
    }
    let Object::Table(table) = after else { return Some(line) };
    let key: Vec<_> = table.key_columns().iter().map(|at| &table.columns[*at].name).collect();
    let columns = table.live_columns().map(|(_, column)| column_definition(column));
    let line = line.with_objects("columns", columns).with("primary_key", key);
    Some(line.with("replica_identity", table.replica_identity))
}

fn column_definition(column: &Column) -> Line {
    let line = Line::empty().with("name", &column.name).with("type", column.ty);
    let line = line.with("not_null", column.not_null);
    match &column.default {
        None => line,
        Some(ColumnDefault::Expression(text)) => line.with("default", text),
        Some(ColumnDefault::Sequence(_)) => line.with("serial", true),
    }
}

fn without_storage(object: &Object) -> Object {
    match object {
        Object::Database(_)
        | Object::Schema(_)
        | Object::Role(_)
        | Object::Publication(_)
        | Object::Subscription(_)
        | Object::SubscribedTable(_)
        | Object::Origin(_) => object.clone(),
        Object::Table(table) => {
            Object::Table(Arc::new(Table { space: Oid(0), ..(**table).clone() }))
        }
        Object::Sequence(sequence) => {
            Object::Sequence(Arc::new(Sequence { counter: Oid(0), ..(**sequence).clone() }))
        }
    }
}

pub(super) fn removal(id: Oid, object: Option<&Object>) -> Line {
    match object {
        Some(object) => schema_change("drop", object),
        None => Line::new("drop").with("id", id.0).with("note", "The object's definition is gone."),
    }
}
