//! Table definitions, and the decoding of stored rows according to them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Oid, Result};
use wakeline_value::{Type, Typmod, UserType, Value, row, set_width};

use crate::{
    Address, Check, ForeignKey, ForeignType, Formula, Index, IndexColumn, IndexTuning, Mirror,
    Placement, is_default, is_temporary,
};

/// Dropped columns count, as in PostgreSQL.
pub const MAX_COLUMNS: usize = 1600;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    pub id: Oid,
    pub database: Oid,
    pub schema: String,
    pub owner: Oid,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acl: crate::Acl,
    pub name: String,
    /// Where the rows are. Truncating or rewriting the table gives it a new space.
    pub space: Oid,
    /// Whether a rewrite copied the rows into `space`. Older snapshots see the rows in the earlier
    /// space instead.
    pub rewritten: bool,
    /// Whether the last rewrite gave the rows values that cannot be derived from the old and new
    /// table definitions.
    #[serde(default)]
    pub recomputed: bool,
    pub columns: Vec<Column>,
    /// Rows are stored in primary key order. A table without a primary key gives its rows a hidden
    /// key.
    pub primary_key: Option<PrimaryKey>,
    pub replica_identity: ReplicaIdentity,
    pub indexes: Vec<Index>,
    /// The `CHECK` constraints, sorted by name, which is also the order in which they are tested.
    pub checks: Vec<Check>,
    /// Storage parameters, as `name=value`. They are kept but have no effect.
    pub options: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub foreign_keys: Vec<ForeignKey>,
    /// `DISABLE TRIGGER ALL`: writes to this table neither check nor act on foreign keys.
    #[serde(default, skip_serializing_if = "is_default")]
    pub skips_foreign_keys: bool,
    /// An unlogged table is kept from consumers. Its rows are logged like any others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_unlogged: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_commit: OnCommit,
    /// Set if the table stands for one on a relay's source.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mirror: Option<Box<Mirror>>,
}

/// What each commit of its session does to a temporary table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnCommit {
    #[default]
    PreserveRows,
    DeleteRows,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Identity {
    Always,
    ByDefault,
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
    pub identity: Option<Identity>,
    /// The encoded value of this column in rows stored before it was added.
    pub missing: Option<Vec<u8>>,
    pub dropped: bool,
    /// The domain that the column was declared with. `ty` and `typmod` are then that domain's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub domain: Option<UserType>,
    /// The other objects that the text of the default names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub default_uses: Vec<Address>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub generated: Option<Generated>,
    /// The name that the `NOT NULL` constraint was given, if any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_null_name: Option<String>,
    /// The collation that the column was declared with. Every one that is accepted sorts by bytes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub collation: Option<String>,
    /// In a mirror, or a table made from one, the column's type on the source if that is not `ty`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub foreign: Option<Arc<ForeignType>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generated {
    pub formula: Formula,
    /// A virtual column is computed and stored as a stored one is, but consumers never get it.
    pub is_virtual: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnDefault {
    /// SQL text.
    Expression(String),
    /// The next value of a sequence.
    Sequence(Oid),
    /// In a mirror, the default as the source prints it. It is shown and never evaluated.
    Foreign(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrimaryKey {
    pub id: Oid,
    /// The name of the constraint, and of its index.
    pub name: String,
    /// Positions in [`Table::columns`].
    pub columns: Vec<usize>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tuning: IndexTuning,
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
    /// The columns of the unique index with this id. If that index is dropped, this acts like
    /// `Nothing`.
    Index(Oid),
}

impl ReplicaIdentity {
    /// As in `pg_class.relreplident` and in `pgoutput`.
    pub fn letter(self) -> &'static str {
        match self {
            ReplicaIdentity::Default => "d",
            ReplicaIdentity::Full => "f",
            ReplicaIdentity::Nothing => "n",
            ReplicaIdentity::Index(_) => "i",
        }
    }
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
            identity: None,
            missing: None,
            dropped: false,
            domain: None,
            default_uses: Vec::new(),
            generated: None,
            not_null_name: None,
            collation: None,
            foreign: None,
        }
    }

    /// The column's domain, or else the enum of its values or of their elements.
    pub fn user_type(&self) -> Option<UserType> {
        self.domain.or(self.ty.user_type())
    }

    /// The id of the type that the column was declared with.
    pub fn type_id(&self) -> Oid {
        let foreign = self.foreign.as_ref().map(|foreign| foreign.own.id);
        foreign.or(self.domain.map(|domain| domain.id)).unwrap_or(self.ty.oid())
    }

    /// The modifier of that type. A domain has none of its own.
    pub fn declared_typmod(&self) -> Typmod {
        match (&self.foreign, self.domain) {
            (Some(foreign), _) => foreign.typmod,
            (_, Some(_)) => Typmod::NONE,
            _ => self.typmod,
        }
    }

    /// Fails if the column's values are kept in a form that does not give their binary form.
    #[inline]
    pub fn require_binary_form(&self) -> Result<()> {
        match &self.foreign {
            Some(foreign) if !foreign.has_binary_form => Err(lacks_binary_form(&foreign.declared)),
            _ => Ok(()),
        }
    }

    pub fn is_virtual(&self) -> bool {
        self.generated.as_ref().is_some_and(|generated| generated.is_virtual)
    }
}

/// The error for a type of a relay's source that is kept as text.
pub fn lacks_binary_form(type_name: &str) -> Error {
    Error::unsupported(format_args!("the binary form of type {type_name} on a relay"))
        .hint("Ask for values as text.")
}

impl Table {
    /// A table with no columns.
    pub fn new(id: Oid, database: Oid, schema: &str, name: &str, space: Oid) -> Table {
        Table {
            id,
            database,
            schema: schema.to_owned(),
            owner: crate::SUPERUSER_ID,
            acl: None,
            name: name.to_owned(),
            space,
            rewritten: false,
            recomputed: false,
            columns: Vec::new(),
            primary_key: None,
            replica_identity: ReplicaIdentity::Default,
            indexes: Vec::new(),
            checks: Vec::new(),
            options: Vec::new(),
            foreign_keys: Vec::new(),
            skips_foreign_keys: false,
            is_unlogged: false,
            on_commit: OnCommit::PreserveRows,
            mirror: None,
        }
    }

    /// Whether consumers are told of the table and its rows.
    pub fn is_streamed(&self) -> bool {
        !self.is_unlogged && !is_temporary(&self.schema) && !self.is_mirrored_parent()
    }

    /// Whether the table reads as the union of a source's published partitions.
    pub fn is_mirrored_parent(&self) -> bool {
        self.mirror.as_ref().is_some_and(|mirror| mirror.partitions.is_some())
    }

    /// The indexes as SQL knows them. The first is the primary key, in whose order the rows
    /// themselves are stored.
    pub fn all_indexes(&self) -> impl Iterator<Item = Index> {
        let key = self.primary_key.iter().map(|key| {
            let columns = key.columns.iter().copied().map(IndexColumn::ascending).collect();
            let index = Index::new(key.id, key.name.clone(), self.space, columns);
            Index { unique: true, constraint: true, tuning: key.tuning.clone(), ..index }
        });
        key.chain(self.indexes.iter().cloned())
    }

    pub fn is_primary_key(&self, index: Oid) -> bool {
        self.primary_key.as_ref().is_some_and(|key| key.id == index)
    }

    /// The id and the name of each constraint but the `NOT NULL` ones.
    pub fn constraints(&self) -> impl Iterator<Item = (Oid, &str)> {
        let key = self.primary_key.iter().map(|key| (key.id, key.name.as_str()));
        let unique = self.indexes.iter().filter(|index| index.constraint);
        key.chain(unique.map(|index| (index.id, index.name.as_str())))
            .chain(self.checks.iter().map(|check| (check.id, check.name.as_str())))
            .chain(self.foreign_keys.iter().map(|key| (key.id, key.name.as_str())))
    }

    /// The position of each column that is `NOT NULL`, and the name of that constraint.
    pub fn not_null_names(&self) -> impl Iterator<Item = (usize, String)> {
        self.live_columns().filter(|(_, column)| column.not_null).map(|(place, column)| {
            let derived = || crate::derived_name(&[&self.name, &column.name], "not_null");
            (place, column.not_null_name.clone().unwrap_or_else(derived))
        })
    }

    /// Stores the names of the `NOT NULL` constraints on the columns that `is_affected` picks. Call it before the table
    /// or such a column is renamed, since a name that was never stored is derived from theirs.
    pub fn keep_not_null_names(&mut self, is_affected: impl Fn(usize) -> bool) {
        let names: Vec<_> =
            self.not_null_names().filter(|(place, _)| is_affected(*place)).collect();
        for (place, name) in names {
            self.columns[place].not_null_name = Some(name);
        }
    }

    /// The names of the table's indexes, including the primary key's. No other relation in the
    /// schema can have one of these names.
    pub fn index_names(&self) -> impl Iterator<Item = &str> {
        let key = self.primary_key.iter().map(|key| key.name.as_str());
        key.chain(self.indexes.iter().map(|index| index.name.as_str()))
    }

    /// The ids of its indexes and constraints.
    pub fn part_ids(&self) -> impl Iterator<Item = Oid> + '_ {
        let key = self.primary_key.iter().map(|key| key.id);
        key.chain(self.indexes.iter().map(|index| index.id))
            .chain(self.checks.iter().map(|check| check.id))
            .chain(self.foreign_keys.iter().map(|key| key.id))
    }

    /// The spaces that hold the table's rows and its index entries.
    pub fn spaces(&self) -> impl Iterator<Item = Oid> + '_ {
        std::iter::once(self.space).chain(self.indexes.iter().map(|index| index.space))
    }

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

    /// The columns in whose order the rows are stored.
    pub fn sorted_by(&self) -> &[usize] {
        let is_hashed = |mirror: &Mirror| mirror.placement != Placement::ByPrimaryKey;
        if self.mirror.as_deref().is_some_and(is_hashed) { &[] } else { self.key_columns() }
    }

    /// Whether an update or a delete says which row it changes.
    pub fn has_identity(&self) -> bool {
        self.replica_identity == ReplicaIdentity::Full
            || self.identity_index().is_some()
            || self.mirror.as_ref().is_some_and(|mirror| !mirror.identity.is_empty())
    }

    /// Whether the column at `position` is part of the replica identity.
    pub fn identifies(&self, position: usize) -> bool {
        if let Some(mirror) = &self.mirror {
            return mirror.identity.binary_search(&position).is_ok();
        }
        match self.replica_identity {
            ReplicaIdentity::Default => self.key_columns().contains(&position),
            ReplicaIdentity::Full => true,
            ReplicaIdentity::Nothing => false,
            ReplicaIdentity::Index(id) => match self.indexes.iter().find(|index| index.id == id) {
                Some(index) => index.positions().any(|each| each == position),
                None => self.identity_index().is_some() && self.key_columns().contains(&position),
            },
        }
    }

    /// The index whose columns are the replica identity. It may be the primary key's.
    pub fn identity_index(&self) -> Option<Oid> {
        match self.replica_identity {
            ReplicaIdentity::Default => self.primary_key.as_ref().map(|key| key.id),
            ReplicaIdentity::Index(id) => self.part_ids().find(|part| *part == id),
            ReplicaIdentity::Full | ReplicaIdentity::Nothing => None,
        }
    }

    /// Every column, dropped ones too, with its encoded value in a stored row.
    pub fn fields<'a>(
        &'a self,
        stored: &'a [u8],
    ) -> Result<impl Iterator<Item = Result<Field<'a>>>> {
        let mut fields = row::Fields::new(stored)?;
        Ok(self.columns.iter().map(move |column| {
            // A row stored before a column was added has no field for that column.
            let field = fields.next().unwrap_or(Ok(column.missing.as_deref()))?;
            Ok((column, field))
        }))
    }

    /// Decodes a stored row into `values`, with one value for each column. Dropped and unwanted
    /// columns are null.
    #[inline]
    pub fn decode_row(
        &self,
        stored: &[u8],
        wanted: impl Fn(usize) -> bool,
        values: &mut Vec<Value>,
    ) -> Result<()> {
        set_width(values, self.columns.len());
        let mut fields = row::Fields::new(stored)?;
        let read = (0..values.len()).rposition(&wanted).map_or(0, |last| last + 1);
        let (values, unread) = values.split_at_mut(read);
        for (position, (column, value)) in self.columns.iter().zip(values).enumerate() {
            let field = match fields.next() {
                Some(field) => field?,
                None => column.missing.as_deref(),
            };
            match field.filter(|_| !column.dropped && wanted(position)) {
                Some(bytes) => row::decode_field_into(column.ty, bytes, value)?,
                None => value.set_null(),
            }
        }
        unread.iter_mut().for_each(Value::set_null);
        Ok(())
    }
}
