//! The definitions of tables and sequences that a Wakeline subscriber gets with its options `ddl`
//! and `sequences`. They travel as JSON under these field names, so a new field needs a default.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_catalog::{
    Address, Column, ColumnDefault, ForeignKey, Generated, Identity, Index, IndexColumn, Object,
    Publication, ReplicaIdentity, Selection, Sequence, Series, Table, TypeDefinition, View,
};
use wakeline_types::{Oid, Result};
use wakeline_value::{Style, Type, Typmod, UserType, quote_identifier, row};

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
    /// A sequence was renamed, or got other options.
    SequenceChanged {
        old: SequenceDefinition,
        new: SequenceDefinition,
    },
    /// An enum or a domain has changed, or was dropped if there is no `new`. A new type is sent with
    /// the first table that uses it.
    Type {
        old: Arc<TypeDefinition>,
        new: Option<Arc<TypeDefinition>>,
    },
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
    #[serde(default)]
    pub foreign_keys: Vec<ForeignKeyDefinition>,
    /// The enums and domains that the table uses. Each comes after those that it uses itself.
    #[serde(default)]
    pub types: Vec<Arc<TypeDefinition>>,
    /// The schema and the name of each extension that the table uses.
    #[serde(default)]
    pub extensions: Vec<[String; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignKeyDefinition {
    /// Copied from the catalog. Its own columns are identified by number.
    pub key: ForeignKey,
    /// The schema and the name of the parent.
    pub parent: [String; 2],
    pub parent_columns: Vec<String>,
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
    /// Whether `sequence` is only the column's default, and does not belong to it.
    #[serde(default)]
    pub borrows_sequence: bool,
    #[serde(default)]
    pub domain: Option<UserType>,
    /// This is set only if the column's values are not sent, so that the subscriber computes them.
    #[serde(default)]
    pub generated: Option<Generated>,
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
    /// The catalog's entry, if the fields above do not say all. Columns are identified by number.
    #[serde(default)]
    pub full: Option<Index>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckDefinition {
    pub name: String,
    /// This field and the ones below are copied from the catalog. Columns are identified by number.
    pub text: String,
    pub columns: Vec<(usize, String)>,
    pub table: String,
    pub time_zone: String,
    #[serde(default)]
    pub not_valid: bool,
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
    fn of(
        catalog: View<'_>,
        number: usize,
        column: &Column,
        is_sent: bool,
    ) -> Result<ColumnDefinition> {
        let (default, sequence) = match &column.default {
            Some(ColumnDefault::Expression(text)) => (Some(text.clone()), None),
            Some(ColumnDefault::Foreign(_)) => (None, None),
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
            borrows_sequence: matches!(column.default, Some(ColumnDefault::Sequence(id)) if column.owned_sequence != Some(id)),
            domain: column.domain,
            generated: column.generated.clone().filter(|_| !is_sent),
            first_value: first.transpose()?.map(|value| value.to_text(&Style::default())),
        })
    }
}

impl IndexDefinition {
    fn of(table: &Table, index: Index) -> IndexDefinition {
        let columns = index.columns.iter().filter_map(|it| Some((it.position()?, it.descending)));
        let columns: Vec<_> = columns.collect();
        let simple = |&(position, descending): &(usize, bool)| IndexColumn {
            descending,
            ..IndexColumn::ascending(position)
        };
        let bare = Index::new(
            index.id,
            index.name.clone(),
            index.space,
            columns.iter().map(simple).collect(),
        );
        let is_bare = index == Index { unique: index.unique, constraint: index.constraint, ..bare };
        IndexDefinition {
            name: index.name.clone(),
            kind: match (index.constraint, index.unique) {
                _ if table.is_primary_key(index.id) => IndexKind::PrimaryKey,
                (true, _) => IndexKind::UniqueConstraint,
                (_, true) => IndexKind::Unique,
                _ => IndexKind::Plain,
            },
            columns,
            is_replica_identity: table.replica_identity == ReplicaIdentity::Index(index.id),
            // The space is left out, since emptying or rewriting the table changes it.
            full: (!is_bare && !table.is_primary_key(index.id))
                .then_some(Index { space: Oid(0), ..index }),
        }
    }
}

/// The objects that `object` uses, directly or through a type. Each comes after those that it uses.
fn used_by(catalog: View<'_>, object: &Object, found: &mut Vec<Object>) {
    for used in object.related().into_iter().filter_map(|id| catalog.object(id)) {
        let is_wanted = matches!(used, Object::Type(_) | Object::Extension(_));
        if is_wanted && found.iter().all(|known| known.id() != used.id()) {
            // A domain's check may name the domain's own users, so it is entered before they are.
            found.push(used.clone());
            used_by(catalog, &used, found);
            found.retain(|known| known.id() != used.id());
            found.push(used);
        }
    }
}

impl TableDefinition {
    /// Describes `table` with only the columns that `publications` send, the generated columns that
    /// can be computed from those, and the indexes and constraints that use no other. Returns `None`
    /// if the table is not published.
    pub fn of(
        catalog: View<'_>,
        publications: &[Arc<Publication>],
        table: &Table,
    ) -> Result<Option<TableDefinition>> {
        let Some(Selection { columns: sent, .. }) = Selection::of(catalog, publications, table)?
        else {
            return Ok(None);
        };
        let is_sent = |position: usize| sent.binary_search(&position).is_ok();
        let is_unlisted =
            table.live_columns().all(|(at, column)| is_sent(at) || column.generated.is_some());
        let is_described = |position: usize| is_sent(position) || is_unlisted;
        let columns = table.live_columns().filter(|(at, _)| is_described(*at));
        let columns =
            columns.map(|(at, column)| ColumnDefinition::of(catalog, at, column, is_sent(at)));
        let indexes = table.all_indexes().filter(|index| index.mentioned().all(is_described));
        let checks = table.checks.iter().filter(|it| it.condition.positions().all(is_described));
        let checks = checks.cloned().map(|check| CheckDefinition {
            name: check.name,
            text: check.condition.text,
            columns: check.condition.columns,
            table: check.condition.table,
            time_zone: check.condition.time_zone,
            not_valid: check.not_valid,
        });
        let keys =
            table.foreign_keys.iter().filter(|key| key.columns.iter().copied().all(is_described));
        let keys = keys.filter_map(|key| {
            let parent = catalog.object(key.parent)?.into_table()?;
            publications.iter().find_map(|it| it.coverage(catalog, &parent))?;
            let name = |place: &usize| Some(parent.columns.get(*place)?.name.clone());
            let parent_columns = key.parent_columns.iter().map(name).collect::<Option<_>>()?;
            Some(ForeignKeyDefinition {
                key: key.clone(),
                parent: [parent.schema.clone(), parent.name.clone()],
                parent_columns,
            })
        });
        let mut used = Vec::new();
        used_by(catalog, &Object::Table(Arc::new(table.clone())), &mut used);
        let extensions = used.iter().cloned().filter_map(Object::into_extension);
        Ok(Some(TableDefinition {
            schema: table.schema.clone(),
            name: table.name.clone(),
            columns: columns.collect::<Result<_>>()?,
            indexes: indexes.map(|index| IndexDefinition::of(table, index)).collect(),
            checks: checks.collect(),
            replica_identity: table.replica_identity.letter().to_owned(),
            foreign_keys: keys.collect(),
            extensions: extensions.map(|it| [it.schema.clone(), it.name.clone()]).collect(),
            types: used.into_iter().filter_map(Object::into_type).collect(),
        }))
    }

    pub fn column(&self, number: usize) -> Option<&ColumnDefinition> {
        self.columns.iter().find(|column| column.number == number)
    }
}

/// Whether a publication covers a sequence or a type implicitly, as it would cover a table in the same
/// schema.
pub(crate) fn is_covered(
    catalog: View<'_>,
    publications: &[Arc<Publication>],
    object: &Object,
) -> bool {
    let (id, schema) = (object.id(), object.schema().unwrap_or_default());
    let like = Table::new(id, object.database(), schema, object.name(), id);
    publications.iter().any(|publication| publication.coverage(catalog, &like).is_some())
}

/// Whether a sequence or a type is [covered](is_covered), or would take a part of a published table
/// with it if it were dropped.
pub(crate) fn is_published(
    catalog: View<'_>,
    publications: &[Arc<Publication>],
    object: &Object,
) -> bool {
    let dropped = || catalog.plan_drop(&[Address::whole(object.id())]).dropped.into_iter();
    let mut users = catalog
        .referrers(object.id())
        .into_iter()
        .chain(dropped().filter_map(|it| catalog.object(it.object)));
    let is_sent = |user: Object| {
        user.into_table().is_some_and(|table| {
            publications.iter().any(|it| it.coverage(catalog, &table).is_some())
        })
    };
    is_covered(catalog, publications, object) || users.any(is_sent)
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
                owned.extend(column.default_uses.iter().map(|used| used.object));
                if let Some(ColumnDefault::Sequence(id)) = column.default {
                    owned.insert(id);
                }
                if let Some(ColumnDefault::Expression(text)) = &column.default {
                    defaults.insert(text.clone());
                }
            }
        }
    }
    // A default that an earlier release stored names its sequence only in this text.
    let is_default = |sequence: &Sequence| {
        let [schema, name] = [&sequence.schema, &sequence.name]
            .map(|part| quote_identifier(part).replace('\'', "''"));
        defaults.contains(&format!("nextval('{schema}.{name}')"))
    };
    let all = catalog.objects().into_iter().filter_map(Object::into_sequence);
    all.filter(|it| it.database == database)
        .filter(|it| {
            owned.contains(&it.id)
                || is_default(it)
                || is_covered(catalog, publications, &Object::Sequence(it.clone()))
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
