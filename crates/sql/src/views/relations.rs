//! Schemas, relations, and their columns, indexes and constraints.

use wakeline_catalog::{Column, Identity, Index, ReplicaIdentity, Table};
use wakeline_types::Result;
use wakeline_value::Style;
use wakeline_value::Value::{self, Null};
use wakeline_value::row::decode_field;

use super::roles::acl;
use super::types::collation;
use super::{Entry, NONE, PG_CLASS, array, oid, row};
use crate::context::Context;
use crate::dictionary::{Dictionary, Layout, Relation, indexes, is_primary};
use crate::execute::Row;

/// The OIDs of PostgreSQL's access methods, by which clients recognise tables and indexes.
const HEAP: i64 = 2;
const BTREE: i64 = 403;

/// The bits of `indoption` for `DESC`, which implies `NULLS FIRST`.
const DESCENDING: i64 = 3;

pub const ACCESS_METHODS: Entry = ("pg_am", "oid oid, amname name, amtype char", |_| {
    Ok(vec![row![HEAP, "heap", "t"], row![BTREE, "btree", "i"]])
});

pub const SCHEMAS: Entry =
    ("pg_namespace", "oid oid, nspname name, nspowner oid, nspacl _text", |context| {
        let dictionary = Dictionary::of(context)?;
        let describe = |(id, name): (_, String)| {
            let protection = dictionary.schema_protection(&name);
            row![oid(id), name, oid(protection.owner), acl(context, &protection.acl)]
        };
        Ok(dictionary.schemas().into_iter().map(describe).collect())
    });

pub const RELATIONS: Entry = (
    "pg_class",
    "oid oid, relname name, relnamespace oid, reltype oid, reloftype oid, relowner oid, relam oid,
     reltablespace oid, relpages int4, reltuples float4, reltoastrelid oid, relhasindex bool,
     relpersistence char, relkind char, relnatts int2, relchecks int2, relhasrules bool,
     relhastriggers bool, relhassubclass bool, relrowsecurity bool, relforcerowsecurity bool,
     relispopulated bool, relreplident char, relispartition bool, relacl _text, reloptions _text,
     relpartbound text",
    |context| {
        let dictionary = Dictionary::of(context)?;
        Ok(dictionary.relations().iter().map(|each| relation(context, &dictionary, each)).collect())
    },
);

#[rustfmt::skip]
fn relation(context: &Context, dictionary: &Dictionary, relation: &Relation) -> Row {
    let (kind, method) = match relation {
        Relation::Table(_) => ("r", HEAP),
        Relation::Index(..) => ("i", BTREE),
        Relation::Sequence(_) => ("S", NONE),
        Relation::View(_) => ("v", NONE),
    };
    let table = relation.as_table();
    let replica_identity = table.map_or("n", |table| table.replica_identity.letter());
    let schema = dictionary.schema_id(relation.schema()).map(oid);
    let has_index = table.is_some_and(|table| table.index_names().next().is_some());
    let checks = table.map_or(0, |table| table.checks.len() as i64);
    let options = table.map(|table| &table.options).filter(|options| !options.is_empty());
    // This is how PostgreSQL says that a size has never been estimated.
    let pages = 0_i64;
    let rows = Value::Float4(-1.0);
    row![
        oid(relation.id()), relation.name(), schema, NONE, NONE, oid(relation.owner()), method,
        NONE, pages, rows, NONE, has_index,
        "p", kind, relation.columns().len() as i64, checks, false,
        false, false, false, false,
        true, replica_identity, false, acl(context, &relation.protection().acl),
        options.cloned().map(array),
        Null,
    ]
}

/// Columns are numbered from 1.
fn number(position: usize) -> i64 {
    position as i64 + 1
}

pub const COLUMNS: Entry = (
    "pg_attribute",
    "attrelid oid, attname name, atttypid oid, attlen int2, attnum int2, atttypmod int4,
     attndims int2, attstorage char, attcompression char, attnotnull bool, atthasdef bool,
     attidentity char, attgenerated char, attisdropped bool, attislocal bool, attinhcount int2,
     attcollation oid, attstattarget int2, attacl _text, attoptions _text,
     atthasmissing bool, attmissingval _text",
    |context| {
        let mut rows = Vec::new();
        for relation in Dictionary::of(context)?.relations() {
            let columns = relation.columns().into_iter().enumerate();
            rows.extend(columns.map(|(position, each)| column(&relation, number(position), each)));
        }
        Ok(rows)
    },
);

#[rustfmt::skip]
fn column(relation: &Relation, number: i64, mut column: Column) -> Row {
    let mut ty = oid(column.ty.oid());
    if column.dropped {
        let name = format!("........pg.dropped.{number}........");
        column = Column { dropped: true, ..Column::new(name, column.ty) };
        ty = NONE;
    }
    let identity = match column.identity {
        Some(Identity::Always) => "a",
        Some(Identity::ByDefault) => "d",
        None => "",
    };
    let has_default = column.default.is_some() && column.identity.is_none();
    let length = i64::from(column.ty.length());
    let typmod = i64::from(column.typmod.0);
    let missing = column.missing.as_ref().and_then(|bytes| decode_field(column.ty, bytes).ok());
    let dimensions = i64::from(column.ty.element().is_some());
    row![
        oid(relation.id()), column.name, ty, length, number, typmod,
        dimensions, "p", "", column.not_null, has_default,
        identity, "", column.dropped, true, 0_i64,
        collation(column.ty), Null, Null, Null,
        missing.is_some(), missing.map(|value| array([value.to_text(&Style::default())])),
    ]
}

pub const DEFAULTS: Entry = ("pg_attrdef", "adrelid oid, adnum int2, adbin text", |context| {
    let dictionary = Dictionary::of(context)?;
    let mut rows = Vec::new();
    for table in dictionary.tables() {
        for (position, column) in table.live_columns() {
            let default = dictionary.column_default(column)?;
            rows.extend(default.map(|text| row![oid(table.id), number(position), text]));
        }
    }
    Ok(rows)
});

fn for_each_index(
    context: &Context,
    describe: impl Fn(&Dictionary, &Table, &Index) -> Row,
) -> Result<Vec<Row>> {
    let dictionary = Dictionary::of(context)?;
    let mut rows = Vec::new();
    for table in dictionary.tables() {
        rows.extend(indexes(&table).map(|index| describe(&dictionary, &table, &index)));
    }
    Ok(rows)
}

#[rustfmt::skip]
pub const INDEXES: Entry = (
    "pg_index",
    "indexrelid oid, indrelid oid, indnatts int2, indnkeyatts int2, indisunique bool,
     indnullsnotdistinct bool, indisprimary bool, indisexclusion bool, indimmediate bool,
     indisclustered bool, indisvalid bool, indisready bool, indislive bool, indisreplident bool,
     indkey int2vector, indoption int2vector, indexprs text, indpred text",
    |context| for_each_index(context, |_, table, index| {
        let width = index.columns.len() as i64;
        let options = index.columns.iter().map(|each| if each.descending { DESCENDING } else { 0 });
        row![
            oid(index.id), oid(table.id), width, width, index.unique,
            false, is_primary(table, index), false, true,
            false, true, true, true, table.replica_identity == ReplicaIdentity::Index(index.id),
            Value::vector(index.positions().map(number)), Value::vector(options), Null, Null,
        ]
    }),
);

pub const INDEX_DEFINITIONS: Entry = (
    "pg_indexes",
    "schemaname name, tablename name, indexname name, tablespace name, indexdef text",
    |context| {
        for_each_index(context, |dictionary, table, index| {
            let definition = dictionary.index_definition(table, index, Layout::Plain);
            row![table.schema.as_str(), table.name.as_str(), index.name.as_str(), Null, definition]
        })
    },
);

/// A primary key or unique constraint has the same OID as its index.
#[rustfmt::skip]
pub const CONSTRAINTS: Entry = (
    "pg_constraint",
    "oid oid, conname name, connamespace oid, contype char, condeferrable bool, condeferred bool,
     conenforced bool, convalidated bool, conrelid oid, contypid oid, conindid oid, conparentid oid,
     confrelid oid, conislocal bool, coninhcount int2, connoinherit bool, conperiod bool,
     conkey _int2, confkey _int2, conbin text, confupdtype char, confdeltype char",
    |context| {
        let dictionary = Dictionary::of(context)?;
        let mut rows = Vec::new();
        for table in dictionary.tables() {
            let schema = dictionary.schema_id(&table.schema).map(oid);
            let mut add = |id, name: &str, kind, columns: Value, condition: Option<String>| {
                let is_key = condition.is_none();
                rows.push(row![
                    oid(id), name, schema, kind, false, false,
                    true, true, oid(table.id), NONE, if is_key { oid(id) } else { NONE }, NONE,
                    NONE, true, 0_i64, is_key, false,
                    columns, Null, condition, " ", " ",
                ]);
            };
            for index in indexes(&table).filter(|index| index.constraint) {
                let kind = if is_primary(&table, &index) { "p" } else { "u" };
                add(index.id, &index.name, kind, array(index.positions().map(number)), None);
            }
            for check in &table.checks {
                let columns = array(check.columns.iter().map(|(position, _)| number(*position)));
                let condition = dictionary.check_condition(&table, check, Layout::Plain)?;
                add(check.id, &check.name, "c", columns, Some(condition));
            }
        }
        Ok(rows)
    },
);

pub const SEQUENCES: Entry = (
    "pg_sequence",
    "seqrelid oid, seqtypid oid, seqstart int8, seqincrement int8, seqmax int8, seqmin int8,
     seqcache int8, seqcycle bool",
    |context| {
        let describe = |relation| {
            let Relation::Sequence(sequence) = relation else { return None };
            let id = oid(sequence.id);
            let ty = oid(sequence.ty.oid());
            let s = sequence.series;
            Some(row![id, ty, s.start, s.increment, s.maximum, s.minimum, 1_i64, s.cycle])
        };
        Ok(Dictionary::of(context)?.relations().into_iter().filter_map(describe).collect())
    },
);

/// The catalog records only one kind of dependency: that of a sequence on the column that owns it.
pub const DEPENDENCIES: Entry = (
    "pg_depend",
    "classid oid, objid oid, objsubid int4, refclassid oid, refobjid oid, refobjsubid int4,
     deptype char",
    |context| {
        let class = i64::from(PG_CLASS);
        let mut rows = Vec::new();
        for table in Dictionary::of(context)?.tables() {
            for (position, column) in table.live_columns() {
                let kind = if column.identity.is_some() { "i" } else { "a" };
                rows.extend(column.owned_sequence.map(|sequence| {
                    row![class, oid(sequence), 0_i64, class, oid(table.id), number(position), kind]
                }));
            }
        }
        Ok(rows)
    },
);
