//! A table's shape, and reading stored rows by it.

use serde::{Deserialize, Serialize};
use wakeline_types::{Oid, Result};
use wakeline_value::{Type, Typmod, Value, row};

/// Dropped columns count, as in PostgreSQL.
pub const MAX_COLUMNS: usize = 1600;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    pub id: Oid,
    pub database: Oid,
    pub name: String,
    /// Where the rows are. Truncating or rewriting the table gives it a new space.
    pub space: Oid,
    /// Whether the rows were copied there from an earlier space, which older snapshots see instead.
    pub rewritten: bool,
    pub columns: Vec<Column>,
    /// Rows are stored in this order. Without one, they get a hidden key.
    pub primary_key: Option<PrimaryKey>,
    pub replica_identity: ReplicaIdentity,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub ty: Type,
    #[serde(default, skip_serializing_if = "Typmod::is_none")]
    pub typmod: Typmod,
    pub not_null: bool,
    pub default: Option<ColumnDefault>,
    /// The sequence that was made for this column, and is dropped with it.
    pub owned_sequence: Option<Oid>,
    /// The encoded value of this column in rows stored before it was added.
    pub missing: Option<Vec<u8>>,
    pub dropped: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnDefault {
    /// SQL text.
    Expression(String),
    /// The next value of a sequence.
    Sequence(Oid),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrimaryKey {
    /// The constraint's name.
    pub name: String,
    /// Positions in [`Table::columns`].
    pub columns: Vec<usize>,
}

/// Which old values an update or a delete logs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaIdentity {
    /// The primary key, if there is one.
    #[default]
    Default,
    Full,
    Nothing,
}

/// A column and its encoded value, or `None` for null.
pub type Field<'a> = (&'a Column, Option<&'a [u8]>);

impl Column {
    pub fn new(name: impl Into<String>, ty: Type) -> Column {
        Column {
            name: name.into(),
            ty,
            typmod: Typmod::NONE,
            not_null: false,
            default: None,
            owned_sequence: None,
            missing: None,
            dropped: false,
        }
    }
}

impl Table {
    /// The columns that users see, with their positions.
    pub fn live_columns(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.columns.iter().enumerate().filter(|(_, column)| !column.dropped)
    }

    pub fn column_named(&self, name: &str) -> Option<(usize, &Column)> {
        self.live_columns().find(|(_, column)| column.name == name)
    }

    pub fn key_columns(&self) -> &[usize] {
        self.primary_key.as_ref().map_or(&[], |key| &key.columns)
    }

    /// Whether the column at `position` is part of the replica identity.
    pub fn identifies(&self, position: usize) -> bool {
        match self.replica_identity {
            ReplicaIdentity::Default => self.key_columns().contains(&position),
            ReplicaIdentity::Full => true,
            ReplicaIdentity::Nothing => false,
        }
    }

    /// Every column, dropped ones too, with its encoded value in a stored row.
    pub fn fields<'a>(
        &'a self,
        stored: &'a [u8],
    ) -> Result<impl Iterator<Item = Result<Field<'a>>>> {
        let mut fields = row::Fields::new(stored)?;
        Ok(self.columns.iter().map(move |column| {
            Ok((column, fields.next().unwrap_or(Ok(column.missing.as_deref()))?))
        }))
    }

    /// Replaces `values` with one for each column. Dropped and unwanted columns are null.
    pub fn decode_row(
        &self,
        stored: &[u8],
        wanted: impl Fn(usize) -> bool,
        values: &mut Vec<Value>,
    ) -> Result<()> {
        values.clear();
        for (position, field) in self.fields(stored)?.enumerate() {
            values.push(match field? {
                (column, Some(bytes)) if !column.dropped && wanted(position) => {
                    row::decode_field(column.ty, bytes)?
                }
                _ => Value::Null,
            });
        }
        Ok(())
    }
}
