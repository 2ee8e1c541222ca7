//! Schemas, relations, and their columns, indexes and constraints.

use std::sync::Arc;

use wakeline_catalog::{
    Column, Deferral, Identity, Index, IndexColumn, ReferentialAction, ReplicaIdentity, Table,
    is_temporary,
};
use wakeline_types::Result;
use wakeline_types::checksum::crc32c;
use wakeline_value::Style;
use wakeline_value::Value::{self, Null};
use wakeline_value::row::decode_field;

use super::roles::acl;
use super::types::{collation_of, storage};
use super::{Entry, KeyedEntry, NONE, array, number, oid, view};
use crate::dictionary::{
    Dictionary, INDEX_METHODS, Relation, Rule, default_operator_class, derived_id,
};
use crate::print::Layout;

/// The id of PostgreSQL's table access method, by which clients recognise tables.
const HEAP: i64 = 2;

/// The bits of `indoption`.
const DESCENDING: i64 = 1;
const NULLS_FIRST: i64 = 2;

pub const ACCESS_METHODS: Entry = view!("pg_am", |_| INDEX_METHODS.into_iter().chain([(HEAP, "heap")]), |(id, name)| {}
    oid oid = id,
    amname name = name,
    amhandler regproc = Null,
    amtype char = if id == HEAP { "t" } else { "i" },
);

fn method_of(index: &Index) -> i64 {
    let name = index.method.as_deref().unwrap_or("btree");
    INDEX_METHODS.iter().find(|it| it.1 == name).map_or(NONE, |it| it.0)
}

pub const SCHEMAS: Entry = view!("pg_namespace", |all| all.schemas(), |(id, name)| {
    let protection = all.schema_protection(&name);
}
    oid oid = oid(id),
    nspname name = name,
    nspowner oid = oid(protection.owner),
    nspacl _text = acl(all.context, &protection.acl),
);

fn options(all: &[String]) -> Option<Value> {
    (!all.is_empty()).then(|| array(all.iter().map(String::as_str)))
}

/// In PostgreSQL triggers enforce foreign keys, and clients look for keys only where there are some.
pub(super) fn has_foreign_keys(all: &Dictionary, table: &Arc<Table>) -> bool {
    !table.foreign_keys.is_empty() || !all.context.catalog(|it| it.children_of(table)).is_empty()
}

pub const RELATIONS: KeyedEntry = view!("pg_class" by oid | relname, |all| all.relations(), |relation| {
    let (kind, method, stored_options) = match &relation {
        Relation::Table(table) => ("r", HEAP, &table.options[..]),
        Relation::Index(_, index) => ("i", method_of(index), &index.tuning.options[..]),
        Relation::Sequence(_) => ("S", NONE, &[][..]),
        Relation::View(view) => ("v", NONE, &view.options[..]),
        Relation::System(_) => ("v", NONE, &[][..]),
    };
    let table = relation.as_table();
    let is_unlogged = matches!(&relation, Relation::Table(it) | Relation::Index(it, _) if it.is_unlogged);
}
    oid oid = oid(relation.id()),
    relname name = relation.name(),
    relnamespace oid = all.schema_id(relation.schema()).map(oid),
    reltype oid = NONE,
    reloftype oid = NONE,
    relowner oid = oid(relation.owner()),
    relam oid = method,
    relfilenode oid = relation.storage().map_or(NONE, oid),
    reltablespace oid = NONE,
    relpages int4 = 0_i64,
    // This is how PostgreSQL says that a size has never been estimated.
    reltuples float4 = Value::Float4(-1.0),
    relallvisible int4 = 0_i64,
    relallfrozen int4 = 0_i64,
    reltoastrelid oid = NONE,
    relhasindex bool = table.is_some_and(|table| table.index_names().next().is_some()),
    relisshared bool = false,
    relpersistence char = if is_temporary(relation.schema()) { "t" } else if is_unlogged { "u" } else { "p" },
    relkind char = kind,
    relnatts int2 = relation.columns().len() as i64,
    relchecks int2 = table.map_or(0, |table| table.checks.len() as i64),
    relhasrules bool = matches!(relation, Relation::View(_)),
    relhastriggers bool = table.is_some_and(|table| has_foreign_keys(all, table)),
    relhassubclass bool = false,
    relrowsecurity bool = false,
    relforcerowsecurity bool = false,
    relispopulated bool = true,
    relreplident char = table.map_or("n", |table| table.replica_identity.letter()),
    relispartition bool = false,
    relrewrite oid = NONE,
    relfrozenxid xid = NONE,
    relminmxid xid = NONE,
    relacl _text = acl(all.context, &relation.protection().acl),
    reloptions _text = options(stored_options),
    relpartbound text = Null,
);

fn all_columns(all: &Dictionary) -> impl Iterator<Item = (wakeline_types::Oid, usize, Column)> {
    all.relations().into_iter().flat_map(|relation| {
        let id = relation.id();
        relation.columns().into_iter().enumerate().map(move |(place, column)| (id, place, column))
    })
}

pub const COLUMNS: KeyedEntry = view!("pg_attribute" by attrelid, |all| all_columns(all), |(relation, place, column)| {
    let missing = column.missing.as_ref().and_then(|bytes| decode_field(column.ty, bytes).ok());
    let dropped_name = || format!("........pg.dropped.{}........", number(place));
}
    attrelid oid = oid(relation),
    attname name = if column.dropped { dropped_name() } else { column.name.clone() },
    atttypid oid = if column.dropped { NONE } else { oid(column.type_id()) },
    attlen int2 = i64::from(column.ty.length()),
    attnum int2 = number(place),
    atttypmod int4 = i64::from(column.declared_typmod().0),
    attndims int2 = i64::from(column.ty.element().is_some()),
    attbyval bool = (1..=8).contains(&column.ty.length()),
    attalign char = "i",
    attstorage char = storage(column.ty),
    attcompression char = "",
    attnotnull bool = column.not_null,
    atthasdef bool = column.default.is_some() && column.identity.is_none() || column.generated.is_some(),
    atthasmissing bool = missing.is_some(),
    attidentity char = match column.identity {
        Some(Identity::Always) => "a",
        Some(Identity::ByDefault) => "d",
        None => "",
    },
    attgenerated char = column.generated.as_ref().map_or("", |it| if it.is_virtual { "v" } else { "s" }),
    attisdropped bool = column.dropped,
    attislocal bool = true,
    attinhcount int2 = 0_i64,
    attcollation oid = collation_of(&column),
    attstattarget int2 = Null,
    attacl _text = Null,
    attoptions _text = Null,
    attfdwoptions _text = Null,
    attmissingval _text = missing.as_ref().map(|value| array([value.to_text(&Style::default())])),
);

/// Each default or generation expression, with its table and its column's position.
fn defaults(all: &Dictionary) -> Result<Vec<(wakeline_types::Oid, usize, String)>> {
    let mut defaults = Vec::new();
    for table in all.tables() {
        for (place, column) in table.live_columns() {
            let text = all.column_default(column)?.or(all.generation_expression(&table, column)?);
            defaults.extend(text.map(|text| (table.id, place, text)));
        }
    }
    Ok(defaults)
}

pub const DEFAULTS: KeyedEntry = view!("pg_attrdef" by adrelid, |all| defaults(all)?, |(table, place, text)| {}
    oid oid = oid(derived_id(table, place)),
    adrelid oid = oid(table),
    adnum int2 = number(place),
    adbin text = text,
);

pub(super) fn indexes(all: &Dictionary) -> Vec<(Arc<Table>, Index)> {
    let of_table =
        |table: &Arc<Table>| table.all_indexes().map(|it| (table.clone(), it)).collect::<Vec<_>>();
    all.tables().iter().flat_map(of_table).collect()
}

/// The id of an operator class's access method, its name, and whether it is a type's default.
type OperatorClass = (i64, String, bool);

/// The operator class of each key of `index`.
fn key_classes(table: &Table, index: &Index) -> Vec<OperatorClass> {
    let of_key = |column: &IndexColumn| {
        let name = column.operator_class.clone();
        let name = name.unwrap_or_else(|| default_operator_class(column.ty(table)));
        (method_of(index), name, column.operator_class.is_none())
    };
    index.columns.iter().map(of_key).collect()
}

/// The id of an operator class is a hash of it, so that it is known with no list of all the indexes.
fn class_id((method, name, is_default): &OperatorClass) -> i64 {
    i64::from(crc32c(format!("{method} {name} {is_default}").as_bytes()) >> 1).max(1)
}

/// The operator classes that indexes use.
fn operator_classes(all: &Dictionary) -> Vec<OperatorClass> {
    let used = indexes(all).into_iter().flat_map(|(table, index)| key_classes(&table, &index));
    used.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

pub const OPERATOR_CLASSES: Entry = view!("pg_opclass",
    |all| operator_classes(all).into_iter().map(|class| (class_id(&class), class)),
    |(id, (method, name, is_default))| {}
    oid oid = id,
    opcmethod oid = method,
    opcname name = name,
    opcnamespace oid = oid(crate::dictionary::PG_CATALOG_ID),
    opcowner oid = oid(wakeline_catalog::SUPERUSER_ID),
    opcfamily oid = NONE,
    opcintype oid = NONE,
    opcdefault bool = is_default,
    opckeytype oid = NONE,
);

pub const INDEXES: KeyedEntry = view!("pg_index" by indrelid,
    |all| indexes(all), |(table, index)| {
    let keys = || index.columns.iter();
    let print = |it| all.computed(&table, it, Layout::Plain);
    let expressions = keys().filter_map(IndexColumn::expression).map(print).collect::<Result<Vec<_>>>()?;
    let columns = Relation::Index(table.clone(), index.clone().into()).columns();
}
    indexrelid oid = oid(index.id),
    indrelid oid = oid(table.id),
    indnatts int2 = columns.len() as i64,
    indnkeyatts int2 = keys().len() as i64,
    indisunique bool = index.unique,
    indnullsnotdistinct bool = index.nulls_not_distinct,
    indisprimary bool = table.is_primary_key(index.id),
    indisexclusion bool = false,
    indimmediate bool = true,
    indisclustered bool = false,
    indisvalid bool = true,
    indcheckxmin bool = false,
    indisready bool = true,
    indislive bool = true,
    indisreplident bool = table.replica_identity == ReplicaIdentity::Index(index.id),
    indkey int2vector = Value::vector(
        keys().map(|it| it.position().map_or(0, number)).chain(index.tuning.included.iter().copied().map(number))
    ),
    indcollation oidvector = Value::vector(columns[..keys().len()].iter().map(collation_of)),
    indclass oidvector = Value::vector(key_classes(&table, &index).iter().map(class_id)),
    indoption int2vector = Value::vector(keys().map(|it| {
        DESCENDING * i64::from(it.descending) + NULLS_FIRST * i64::from(it.descending != it.moves_nulls)
    })),
    indexprs text = (!expressions.is_empty()).then(|| expressions.join(", ")),
    indpred text = index.predicate.as_ref().map(print).transpose()?,
);

pub const INDEX_DEFINITIONS: KeyedEntry = view!("pg_indexes" by tablename, |all| indexes(all), |(table, index)| {}
    schemaname name = table.schema.as_str(),
    tablename name = table.name.as_str(),
    indexname name = index.name.as_str(),
    tablespace name = Null,
    indexdef text = all.index_definition(&table, &index, Layout::Plain)?,
);

fn action_letter(action: Option<ReferentialAction>) -> &'static str {
    match action {
        None => " ",
        Some(ReferentialAction::NoAction) => "a",
        Some(ReferentialAction::Restrict) => "r",
        Some(ReferentialAction::Cascade) => "c",
        Some(ReferentialAction::SetNull) => "n",
        Some(ReferentialAction::SetDefault) => "d",
    }
}

fn numbers(places: &[usize]) -> Option<Value> {
    (!places.is_empty()).then(|| array(places.iter().copied().map(number)))
}

pub const CONSTRAINTS: KeyedEntry = view!("pg_constraint" by conrelid, |all| all.constraints(), |it| {
    let key = it.foreign_key();
    let (kind, index) = match &it.rule {
        Rule::Key(index) => (if it.table.is_primary_key(index.id) { "p" } else { "u" }, oid(index.id)),
        Rule::ForeignKey(key) => ("f", oid(key.parent_index)),
        Rule::Check(_) => ("c", NONE),
        Rule::NotNull(_) => ("n", NONE),
    };
}
    oid oid = oid(it.id),
    conname name = it.name.as_str(),
    connamespace oid = all.schema_id(&it.table.schema).map(oid),
    contype char = kind,
    condeferrable bool = it.deferral() != Deferral::NotDeferrable,
    condeferred bool = it.deferral() == Deferral::InitiallyDeferred,
    conenforced bool = true,
    convalidated bool = it.is_valid(),
    conrelid oid = oid(it.table.id),
    contypid oid = it.domain.map_or(NONE, oid),
    conindid oid = index,
    conparentid oid = NONE,
    confrelid oid = key.map_or(NONE, |key| oid(key.parent)),
    confupdtype char = action_letter(key.map(|key| key.on_update)),
    confdeltype char = action_letter(key.map(|key| key.on_delete)),
    confmatchtype char = key.map_or(" ", |key| if key.matches_full { "f" } else { "s" }),
    conislocal bool = true,
    coninhcount int2 = 0_i64,
    connoinherit bool = index != NONE,
    conperiod bool = false,
    conkey _int2 = numbers(&it.positions()).filter(|_| it.domain.is_none()),
    confkey _int2 = key.and_then(|key| numbers(&key.parent_columns)),
    conpfeqop _oid = Null,
    conppeqop _oid = Null,
    conffeqop _oid = Null,
    confdelsetcols _int2 = key.and_then(|key| numbers(&key.set_on_delete)),
    conexclop _oid = Null,
    conbin text = all.condition(&it, Layout::Plain)?,
);

pub const TABLES: KeyedEntry = view!("pg_tables" by tablename, |all| all.tables(), |table| {}
    schemaname name = table.schema.as_str(),
    tablename name = table.name.as_str(),
    tableowner name = all.role_name(table.owner),
    tablespace name = Null,
    hasindexes bool = table.index_names().next().is_some(),
    hasrules bool = false,
    hastriggers bool = has_foreign_keys(all, &table),
    rowsecurity bool = false,
);

pub const VIEWS: Entry = view!("pg_views", |all| all.views(), |view| {}
    schemaname name = view.schema.as_str(),
    viewname name = view.name.as_str(),
    viewowner name = all.role_name(view.owner),
    definition text = all.view_definition(&view, Layout::Plain)?,
);

/// The one rule of a view has the same id as the view.
pub const RULES: Entry = view!("pg_rewrite", |all| all.views(), |view| {}
    oid oid = oid(view.id),
    rulename name = "_RETURN",
    ev_class oid = oid(view.id),
    ev_type char = "1",
    ev_enabled char = "O",
    is_instead bool = true,
    ev_qual text = "<>",
    ev_action text = view.query.as_str(),
);
