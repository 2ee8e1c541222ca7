//! Turns gRPC messages into typed changes.

use std::sync::Arc;

use wakeline_changes::{
    Change, Column, Origin, RowChange, SchemaChange, Table, TableName, Transaction, Value,
};
use wakeline_proto::value::Kind;
use wakeline_proto::{self as proto, schema_change};
use wakeline_types::{Error, Lsn, Result, SqlState};
use wakeline_value::Type;

/// A table as the server last described it.
pub struct DescribedTable {
    pub table: Arc<Table>,
    type_oids: Vec<u32>,
}

impl DescribedTable {
    pub fn new(sent: proto::Table) -> DescribedTable {
        let type_oids = sent.columns.iter().map(|column| column.type_oid).collect();
        DescribedTable { table: Arc::new(table(sent)), type_oids }
    }

    pub fn row_change(&self, sent: proto::RowChange) -> Result<RowChange> {
        let old = sent.old.map(|row| self.row(row)).transpose()?;
        let new = sent.new.map(|row| self.row(row)).transpose()?;
        Ok(RowChange { table: self.table.clone(), old, new })
    }

    fn row(&self, sent: proto::Row) -> Result<Vec<Value>> {
        if sent.values.len() != self.type_oids.len() {
            return Err(violation("a row that does not fit its table"));
        }
        let fields = sent.values.into_iter().zip(&self.type_oids);
        Ok(fields.map(|(sent, type_oid)| value(sent, *type_oid)).collect())
    }
}

pub fn transaction(begin: &proto::Begin) -> Transaction {
    Transaction {
        xid: begin.xid,
        lsn: Lsn(begin.commit_position),
        commit_time_unix_micros: begin.commit_time_unix_micros,
    }
}

pub fn begin(sent: proto::Begin) -> Change {
    Change::Begin {
        transaction: transaction(&sent),
        origin: sent.origin.map(|origin| Origin { name: origin.name, lsn: Lsn(origin.position) }),
    }
}

pub fn schema_change(sent: proto::SchemaChange) -> Result<Change> {
    let kind = sent.kind();
    let old_name = sent.old.map(|old| TableName { schema: old.schema, table: old.name });
    let Some(new) = sent.new else {
        let dropped = old_name.ok_or_else(|| violation("a schema change without a table"))?;
        return Ok(Change::Drop(dropped));
    };
    let table = Box::new(table(new));
    let change = SchemaChange { table, renamed_from: None, rewritten: sent.rewritten };
    Ok(match kind {
        schema_change::Kind::Create => Change::Create(change),
        schema_change::Kind::Rename => {
            Change::Rename(SchemaChange { renamed_from: old_name, ..change })
        }
        _ => Change::Alter(change),
    })
}

fn table(sent: proto::Table) -> Table {
    Table {
        name: TableName { schema: sent.schema, table: sent.name },
        columns: sent.columns.into_iter().map(column).collect(),
        primary_key: sent.primary_key,
    }
}

fn column(sent: proto::Column) -> Column {
    Column {
        number: sent.number,
        name: sent.name,
        declared_type: sent.declared_type,
        not_null: sent.not_null,
        serial: sent.serial,
        default: Some(sent.default_expression).filter(|text| !text.is_empty()),
        backfill: sent.backfill.map(|backfill| value(backfill, sent.type_oid)),
        identity: sent.identity,
    }
}

fn value(sent: proto::Value, type_oid: u32) -> Value {
    match sent.kind {
        None => Value::Null,
        Some(Kind::Bool(flag)) => Value::Bool(flag),
        Some(Kind::Integer(integer)) => Value::Integer(integer),
        Some(Kind::Numeric(text)) => Value::Number(text),
        Some(Kind::Text(text)) if type_oid == Type::Timestamptz.oid().0 => Value::Timestamptz(text),
        Some(Kind::Text(text)) => Value::Text(text),
        Some(Kind::Bytes(bytes)) => Value::Bytes(bytes),
        Some(Kind::Unchanged(_)) => Value::Unchanged,
    }
}

/// The error for a stream that breaks the protocol. `what` completes "the server sent ...".
pub fn violation(what: &str) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, format!("the server sent {what}"))
        .hint("Use the same release of Wakeline as the server.")
}
