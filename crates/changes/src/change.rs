//! The kinds of change.

use std::sync::Arc;

use serde::Serialize;
use wakeline_types::Lsn;

use crate::{Table, TableName, Value, json};

/// One step of a change stream, and one line of JSON. The variant's name is the line's `op`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Change {
    Begin {
        #[serde(flatten)]
        transaction: Transaction,
        /// Set if the transaction is a copy of one that another server committed.
        #[serde(flatten)]
        origin: Option<Origin>,
    },
    Commit(Transaction),
    Insert(RowChange),
    Update(RowChange),
    Delete(RowChange),
    Truncate {
        tables: Vec<TableName>,
        restart_identity: bool,
    },
    Create(SchemaChange),
    Alter(SchemaChange),
    Rename(SchemaChange),
    Drop(TableName),
    /// The sequence may have handed out values up to `value`.
    Sequence {
        schema: String,
        sequence: String,
        value: i64,
    },
    Message(Message),
    /// The rows that follow replace whatever the consumer has of the tables.
    SnapshotBegin {
        #[serde(serialize_with = "json::as_text")]
        lsn: Lsn,
    },
    /// A row of a snapshot.
    Read(RowChange),
    /// A place within a snapshot from which it can be resumed.
    SnapshotProgress {
        #[serde(serialize_with = "json::as_text")]
        lsn: Lsn,
    },
    SnapshotEnd {
        #[serde(serialize_with = "json::as_text")]
        lsn: Lsn,
    },
    /// The log up to `lsn` has nothing more for this consumer.
    Heartbeat {
        #[serde(serialize_with = "json::as_text")]
        lsn: Lsn,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Transaction {
    pub xid: u64,
    /// Where its commit ends in the log. This is the same on every node.
    #[serde(serialize_with = "json::as_text")]
    pub lsn: Lsn,
    #[serde(rename = "time", serialize_with = "json::as_time")]
    pub commit_time_unix_micros: i64,
}

/// Where a replicated transaction was first committed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin {
    #[serde(rename = "origin")]
    pub name: String,
    #[serde(rename = "origin_lsn", serialize_with = "json::as_text")]
    pub lsn: Lsn,
}

/// Each row has one value for each of the table's columns.
#[derive(Clone, Debug, PartialEq)]
pub struct RowChange {
    pub table: Arc<Table>,
    /// Only the columns of the replica identity have their values, and the others are null. An
    /// update has it only if the identity has changed or is the whole row.
    pub old: Option<Vec<Value>>,
    /// The whole row. A delete has none.
    pub new: Option<Vec<Value>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SchemaChange {
    /// The table as it is after the change.
    pub table: Box<Table>,
    pub renamed_from: Option<TableName>,
    /// The rows were given new values, as for a change of type. No row change tells of those.
    pub rewritten: bool,
}

/// What `pg_logical_emit_message` was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub prefix: String,
    pub content: Vec<u8>,
}
