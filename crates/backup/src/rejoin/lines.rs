//! The lines of a file of lost transactions, as `docs/rejoin.md` describes them. Transactions and
//! rows are the [`Change`]s of `wakeline stream`, with a few more fields.

use std::sync::Arc;

use serde::Serialize;
use wakeline_catalog::{Column, ColumnDefault, Object, ReplicaIdentity, Sequence, Table};
use wakeline_changes::json::as_text;
use wakeline_changes::{self as changes, Change, RowChange, TableName, Value};
use wakeline_types::{Lsn, Oid, Result};
use wakeline_value::{Type, row};

use super::shapes::Shape;

#[derive(Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(super) enum Line {
    /// The first line. It says where the log diverged from the upstream's, and where it ended.
    Parted {
        timeline: u32,
        #[serde(serialize_with = "as_text")]
        lsn: Lsn,
        #[serde(serialize_with = "as_text")]
        end: Lsn,
    },
    /// Marks a range of log that had already been removed.
    Gap {
        note: String,
    },
    Prepare {
        xid: u64,
        #[serde(serialize_with = "as_text")]
        lsn: Lsn,
        gid: String,
    },
    Message {
        prefix: String,
        content: Value,
    },
    Create(Definition),
    Alter(Definition),
    Drop {
        kind: &'static str,
        name: String,
    },
    #[serde(rename = "drop")]
    DropUnknown {
        id: u32,
        note: &'static str,
    },
    /// A begin or a commit. It names its database, because the file covers all databases.
    #[serde(untagged)]
    Boundary {
        #[serde(flatten)]
        change: Change,
        database: Option<String>,
    },
    #[serde(untagged)]
    Row {
        #[serde(flatten)]
        change: Change,
        #[serde(skip_serializing_if = "Option::is_none")]
        space: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        stored_key: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<&'static str>,
    },
    #[serde(untagged)]
    Plain(Change),
}

/// The definition of any catalog object. A change stream describes only tables.
#[derive(Serialize)]
pub(super) struct Definition {
    kind: &'static str,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    old_name: Option<String>,
    #[serde(flatten)]
    table: Option<TableDefinition>,
}

#[derive(Serialize)]
struct TableDefinition {
    columns: Vec<ColumnDefinition>,
    primary_key: Vec<String>,
    replica_identity: ReplicaIdentity,
}

#[derive(Serialize)]
struct ColumnDefinition {
    name: String,
    #[serde(rename = "type")]
    ty: Type,
    not_null: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    serial: bool,
}

/// The name of a table. It is empty for `None`, a table whose definition is gone.
pub(super) fn table_name(table: Option<&Table>) -> TableName {
    let name =
        |table: &Table| TableName { schema: table.schema.clone(), table: table.name.clone() };
    table.map(name).unwrap_or_default()
}

/// `operation` is the variant of [`Change`] to make, and `old` and `new` are stored rows.
pub(super) fn row_change(
    operation: fn(RowChange) -> Change,
    space: Oid,
    shape: &Shape,
    key: &[u8],
    old: Option<&[u8]>,
    new: Option<&[u8]>,
) -> Result<Line> {
    let (known, note) = match shape {
        Shape::Exact(table) => (Some(&**table), None),
        Shape::Later(table) => {
            (Some(&**table), Some("The names are from a later version of the table."))
        }
        Shape::Unknown => {
            (None, Some("The table's definition is gone. These are the stored bytes."))
        }
    };
    let stored_key = old.or(new).is_none().then(|| Value::Bytes(key.to_vec()));
    let mut table = changes::Table { name: table_name(known), ..Default::default() };
    // The old row goes first, because it decides which columns count as the replica identity.
    let old = old.map(|stored| read_row(shape, stored, &mut table.columns)).transpose()?;
    let new = new.map(|stored| read_row(shape, stored, &mut table.columns)).transpose()?;
    let change = operation(RowChange { table: Arc::new(table), old, new });
    Ok(Line::Row { change, space: known.is_none().then_some(space.0), stored_key, note })
}

/// Returns a stored row's values, and extends `columns` so that each value has one.
fn read_row(
    shape: &Shape,
    stored: &[u8],
    columns: &mut Vec<changes::Column>,
) -> Result<Vec<Value>> {
    let mut values = Vec::new();
    let mut add = |name, identity, value| {
        values.push(value);
        if columns.len() < values.len() {
            columns.push(changes::Column { name, identity, ..Default::default() });
        }
    };
    if let Shape::Exact(table) = shape {
        for (position, field) in table.fields(stored)?.enumerate() {
            let (column, bytes) = field?;
            if !column.dropped {
                let value = Value::from_stored(column.ty, bytes)?;
                add(column.name.clone(), table.identifies(position), value);
            }
        }
        return Ok(values);
    }
    let later: &[Column] = if let Shape::Later(table) = shape { &table.columns } else { &[] };
    for (position, bytes) in row::Fields::new(stored)?.enumerate() {
        let bytes = bytes?;
        let column = later.get(position);
        let name = match column {
            Some(column) if !column.dropped => column.name.clone(),
            _ => format!("#{}", position + 1),
        };
        let ty = column.map_or(Type::Bytea, |column| column.ty);
        // The replica identity at that time is unknown. An old row is null outside the identity, so
        // count the non-null columns as part of it.
        add(name, bytes.is_some(), Value::from_stored(ty, bytes)?);
    }
    Ok(values)
}

/// The line for a created or altered object. Returns `None` if only its storage changed, as in a
/// truncation, which has its own line.
pub(super) fn definition(replaces: bool, before: Option<&Object>, after: &Object) -> Option<Line> {
    if before.is_some_and(|before| without_storage(before) == without_storage(after)) {
        return None;
    }
    let definition = Definition {
        kind: after.kind_name(),
        name: after.name().to_owned(),
        old_name: before.map(Object::name).filter(|name| *name != after.name()).map(str::to_owned),
        table: if let Object::Table(table) = after { Some(table_definition(table)) } else { None },
    };
    Some(if replaces { Line::Alter(definition) } else { Line::Create(definition) })
}

fn table_definition(table: &Table) -> TableDefinition {
    let columns = table.live_columns().map(|(_, column)| ColumnDefinition {
        name: column.name.clone(),
        ty: column.ty,
        not_null: column.not_null,
        default: match &column.default {
            Some(ColumnDefault::Expression(text)) => Some(text.clone()),
            _ => None,
        },
        serial: matches!(column.default, Some(ColumnDefault::Sequence(_))),
    });
    TableDefinition {
        columns: columns.collect(),
        primary_key: table.key_columns().iter().map(|at| table.columns[*at].name.clone()).collect(),
        replica_identity: table.replica_identity,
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
        | Object::View(_)
        | Object::Type(_)
        | Object::Extension(_)
        | Object::Comment(_)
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
        Some(object) => Line::Drop { kind: object.kind_name(), name: object.name().to_owned() },
        None => Line::DropUnknown { id: id.0, note: "The object's definition is gone." },
    }
}
