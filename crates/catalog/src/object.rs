//! Catalog objects. They are stored as JSON under these field names, so renaming one is a change
//! of format; a new field needs a default.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Oid, Result};
use wakeline_value::Type;

use crate::Table;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Database {
    pub id: Oid,
    pub name: String,
}

/// Counts up by one from 1, for a `serial` column.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sequence {
    pub id: Oid,
    pub database: Oid,
    pub name: String,
    /// Names the current value, which lives outside transactions. A restart takes a new counter,
    /// and so can be rolled back.
    pub counter: Oid,
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Database(Arc<Database>),
    Table(Arc<Table>),
    Sequence(Arc<Sequence>),
}

impl Object {
    pub fn id(&self) -> Oid {
        match self {
            Object::Database(database) => database.id,
            Object::Table(table) => table.id,
            Object::Sequence(sequence) => sequence.id,
        }
    }

    /// A database belongs to itself, so that dropping it disturbs no other.
    pub fn database(&self) -> Oid {
        match self {
            Object::Database(database) => database.id,
            Object::Table(table) => table.database,
            Object::Sequence(sequence) => sequence.database,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Object::Database(database) => &database.name,
            Object::Table(table) => &table.name,
            Object::Sequence(sequence) => &sequence.name,
        }
    }

    /// The greatest id that this object uses.
    pub fn highest_id(&self) -> Oid {
        match self {
            Object::Database(database) => database.id,
            Object::Table(table) => table.id.max(table.space),
            Object::Sequence(sequence) => sequence.id.max(sequence.counter),
        }
    }

    pub fn into_database(self) -> Option<Arc<Database>> {
        if let Object::Database(database) = self { Some(database) } else { None }
    }

    pub fn into_table(self) -> Option<Arc<Table>> {
        if let Object::Table(table) = self { Some(table) } else { None }
    }

    pub fn into_sequence(self) -> Option<Arc<Sequence>> {
        if let Object::Sequence(sequence) = self { Some(sequence) } else { None }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("objects have string keys")
    }

    pub fn decode(bytes: &[u8]) -> Result<Object> {
        serde_json::from_slice(bytes)
            .map_err(|cause| Error::corrupt(format!("invalid catalog object: {cause}")))
    }
}
