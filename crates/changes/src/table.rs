//! A table's definition, as far as a consumer needs it.

use serde::Serialize;

use crate::{Value, json};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub name: TableName,
    pub columns: Vec<Column>,
    /// The names of the key's columns, in the key's order.
    pub primary_key: Vec<String>,
}

/// Both parts are empty, and null in JSON, if the table's definition is gone. That happens only in
/// a file of lost transactions, never in a stream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct TableName {
    #[serde(serialize_with = "json::null_if_empty")]
    pub schema: String,
    #[serde(serialize_with = "json::null_if_empty")]
    pub table: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Column {
    /// Counted from 1. It survives a rename, and no other column of the table ever gets it.
    pub number: u32,
    pub name: String,
    /// The type with its modifiers, such as `numeric(10,2)`.
    #[serde(rename = "type")]
    pub declared_type: String,
    pub not_null: bool,
    /// Whether the default comes from a sequence.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub serial: bool,
    /// The default, as SQL text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<String>,
    /// If the column was added with a default, the value that it has in the older rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backfill: Option<Value>,
    /// Whether the column is part of the replica identity, and so of old rows.
    #[serde(skip)]
    pub identity: bool,
}
