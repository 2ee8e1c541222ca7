//! The definitions of tables and sequences that a Wakeline subscriber gets with its options `ddl`
//! and `sequences`. They travel as JSON under these field names, so a new field needs a default.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_catalog::{
    Column, ColumnDefault, Identity, Object, Publication, ReplicaIdentity, Sequence, Series, Table,
    View,
};
use wakeline_types::{Oid, Result};
use wakeline_value::{Style, Type, Typmod, quote_identifier, row};

/// The tag of the `pgoutput` message that holds a [`Notice`].
pub const NOTICE_TAG: u8 = b'W';

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// A table has changed. It was created if there is no `old`, and dropped if there is no `new`.
    Table {
        old: Option<Box<TableDefinition>>,
        new: Option<Box<TableDefinition>>,
        /// Whether the rows got values that cannot be derived from the definitions. All the rows
        /// then follow as inserts.
        recomputed: bool,
    },
    /// A sequence was created or has advanced.
    Sequence(SequenceDefinition),
    SequenceDropped(SequenceDefinition),
    /// A publication has changed, and may have more tables.
    Publication,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableDefinition {
    pub schema: String,
    pub name: String,
    pub columns: Vec<ColumnDefinition>,
    /// Includes the primary key.
    pub indexes: Vec<IndexDefinition>,
    pub checks: Vec<CheckDefinition>,
    /// The letter that `pg_class.relreplident` shows.
    pub replica_identity: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnDefinition {
    /// Identifies the column, and does not change when the column is renamed.
    pub number: usize,
    pub name: String,
    pub ty: Type,
    pub typmod: Typmod,
    pub not_null: bool,
    /// The default expression, as SQL text.
    pub default: Option<String>,
    /// The sequence that supplies the values of a serial or identity column.
    pub sequence: Option<SequenceDefinition>,
    pub identity: Option<Identity>,
    /// The column's value, as text, in the rows that existed before the column was added.
    pub first_value: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexKind {
    PrimaryKey,
    UniqueConstraint,
    Unique,
    Plain,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexDefinition {
    pub name: String,
    pub kind: IndexKind,
    /// Each column's number, and whether it is descending.
    pub columns: Vec<(usize, bool)>,
    pub is_replica_identity: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckDefinition {
    pub name: String,
    /// This field and the ones below are copied from the catalog. Columns are identified by number.
    pub text: String,
    pub columns: Vec<(usize, String)>,
    pub table: String,
    pub time_zone: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SequenceDefinition {
    pub schema: String,
    pub name: String,
    pub ty: Type,
    pub series: Series,
    /// No value beyond this has been handed out. `None` means that the value is not given.
    pub reserved: Option<i64>,
}

impl SequenceDefinition {
    pub fn of(sequence: &Sequence, reserved: Option<i64>) -> SequenceDefinition {
        let Sequence { schema, name, ty, series, .. } = sequence.clone();
        SequenceDefinition { schema, name, ty, series, reserved }
    }
}

impl ColumnDefinition {
    fn of(catalog: View<'_>, number: usize, column: &Column) -> Result<ColumnDefinition> {
        let (default, sequence) = match &column.default {
            Some(ColumnDefault::Expression(text)) => (Some(text.clone()), None),
            Some(ColumnDefault::Sequence(id)) => {
                (None, catalog.object(*id).and_then(Object::into_sequence))
            }
            None => (None, None),
        };
        let first = column.missing.as_ref().map(|bytes| row::decode_field(column.ty, bytes));
        Ok(ColumnDefinition {
            number,
            name: column.name.clone(),
            ty: column.ty,
            typmod: column.typmod,
            not_null: column.not_null,
            default,
            sequence: sequence.map(|sequence| SequenceDefinition::of(&sequence, None)),
            identity: column.identity,
            first_value: first.transpose()?.map(|value| value.to_text(&Style::default())),
        })
    }
}

impl TableDefinition {
    /// Describes `table` with only the columns at the positions `published`, and only the indexes
    /// and checks that use no other column.
    pub fn of(catalog: View<'_>, table: &Table, published: &[usize]) -> Result<TableDefinition> {
        let is_published = |position: &usize| published.binary_search(position).is_ok();
        let identity =
            if let ReplicaIdentity::Index(id) = table.replica_identity { Some(id) } else { None };
        let key = table.primary_key.iter().map(|key| IndexDefinition {
            name: key.name.clone(),
            kind: IndexKind::PrimaryKey,
            columns: key.columns.iter().map(|position| (*position, false)).collect(),
            is_replica_identity: identity == Some(key.id),
        });
        let indexes = table.indexes.iter().map(|index| IndexDefinition {
            name: index.name.clone(),
            kind: match (index.constraint, index.unique) {
                (true, _) => IndexKind::UniqueConstraint,
                (_, true) => IndexKind::Unique,
                _ => IndexKind::Plain,
            },
            columns: index.columns.iter().map(|each| (each.position, each.descending)).collect(),
            is_replica_identity: identity == Some(index.id),
        });
        let checks = table.checks.iter().cloned().map(|check| CheckDefinition {
            name: check.name,
            text: check.text,
            columns: check.columns,
            table: check.table,
            time_zone: check.time_zone,
        });
        let columns =
            published.iter().map(|at| ColumnDefinition::of(catalog, *at, &table.columns[*at]));
        Ok(TableDefinition {
            schema: table.schema.clone(),
            name: table.name.clone(),
            columns: columns.collect::<Result<_>>()?,
            indexes: key
                .chain(indexes)
                .filter(|it| it.columns.iter().all(|(at, _)| is_published(at)))
                .collect(),
            checks: checks.filter(|it| it.columns.iter().all(|(at, _)| is_published(at))).collect(),
            replica_identity: table.replica_identity.letter().to_owned(),
        })
    }

    pub fn column(&self, number: usize) -> Option<&ColumnDefinition> {
        self.columns.iter().find(|column| column.number == number)
    }
}

/// Whether a publication covers the sequence implicitly, as it would cover a table in the same
/// schema.
pub(crate) fn is_covered(
    catalog: View<'_>,
    publications: &[Arc<Publication>],
    sequence: &Sequence,
) -> bool {
    let Sequence { id, database, schema, name, .. } = sequence;
    let like = Table::new(*id, *database, schema, name, *id);
    publications.iter().any(|publication| publication.coverage(catalog, &like).is_some())
}

/// The sequences that are [covered](is_covered), and those that a published table owns or uses as a
/// default.
pub fn published_sequences(
    catalog: View<'_>,
    database: Oid,
    publications: &[Arc<Publication>],
) -> Vec<Arc<Sequence>> {
    let mut owned = HashSet::new();
    let mut defaults = HashSet::new();
    for table in catalog.tables(database) {
        if publications.iter().any(|publication| publication.coverage(catalog, &table).is_some()) {
            for (_, column) in table.live_columns() {
                owned.extend(column.owned_sequence);
                if let Some(ColumnDefault::Expression(text)) = &column.default {
                    defaults.insert(text.clone());
                }
            }
        }
    }
    let is_default = |sequence: &Sequence| {
        let [schema, name] = [&sequence.schema, &sequence.name]
            .map(|part| quote_identifier(part).replace('\'', "''"));
        defaults.contains(&format!("nextval('{schema}.{name}')"))
    };
    let all = catalog.objects().into_iter().filter_map(Object::into_sequence);
    all.filter(|it| it.database == database)
        .filter(|it| {
            owned.contains(&it.id) || is_default(it) || is_covered(catalog, publications, it)
        })
        .collect()
}

pub fn to_json(definition: &impl Serialize) -> String {
    serde_json::to_string(definition).expect("definitions have string keys")
}

pub fn from_json<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| {
        let message = format!("the publisher sent an invalid definition: {cause}");
        wakeline_types::Error::new(wakeline_types::SqlState::PROTOCOL_VIOLATION, message)
    })
}
