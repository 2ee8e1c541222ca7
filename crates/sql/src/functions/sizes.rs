//! The sizes of relations and databases. Tables share the store's files, so a size is the part of
//! those that one takes, with its recent changes.

use wakeline_catalog::{Database, Table};
use wakeline_types::{Oid, Result};
use wakeline_value::Value;

use super::catalog::id;
use super::{Section, ok};
use crate::context::Context;
use crate::dictionary::{Dictionary, Relation};

#[rustfmt::skip]
pub(super) const SIZES: Section = &[
    ("pg_relation_filenode(regclass) -> oid", |context, v| {
        let relation = Dictionary::of(context)?.relation(id(&v[0])?);
        ok(relation.and_then(|it| it.storage()).map(|id| i64::from(id.0)))
    }),
    ("pg_relation_size(regclass) -> int8, volatile; pg_table_size(regclass) -> int8, volatile",
     |context, v| size(context, &v[0], |table| vec![table.space])),
    ("pg_indexes_size(regclass) -> int8, volatile",
     |context, v| size(context, &v[0], |table| table.spaces().skip(1).collect())),
    ("pg_total_relation_size(regclass) -> int8, volatile",
     |context, v| size(context, &v[0], |table| table.spaces().collect())),
    ("pg_database_size(name) -> int8, volatile", |context, v| {
        let name = v[0].as_text()?;
        let found = context.catalog(|catalog| catalog.database_named(name));
        database_size(context, &*found.ok_or_else(|| crate::command::undefined_database(name))?)
    }),
    ("pg_database_size(oid) -> int8, volatile", |context, v| {
        let id = id(&v[0])?;
        context.catalog(|catalog| catalog.database(id)).map_or(Ok(Value::Null), |it| database_size(context, &it))
    }),
];

fn bytes(context: &Context, database: Oid, spaces: impl IntoIterator<Item = Oid>) -> Result<i64> {
    let of_space = |space| Ok(context.engine.transactions().usage(database, space)?.bytes as i64);
    spaces.into_iter().map(of_space).sum()
}

/// A primary key takes no space of its own, since the rows are stored in its order.
fn size(context: &Context, relation: &Value, spaces: fn(&Table) -> Vec<Oid>) -> Result<Value> {
    match Dictionary::of(context)?.relation(id(relation)?) {
        Some(Relation::Table(table)) => ok(bytes(context, table.database, spaces(&table))?),
        Some(Relation::Index(table, index)) if index.space != table.space => {
            ok(bytes(context, table.database, [index.space])?)
        }
        other => ok(other.map(|_| 0_i64)),
    }
}

fn database_size(context: &Context, database: &Database) -> Result<Value> {
    let authority = context.authority();
    if !authority.acts_as(wakeline_catalog::predefined::READ_ALL_STATS) {
        authority.require(
            &database.protection(),
            &database.name,
            wakeline_catalog::Privileges::CONNECT,
        )?;
    }
    let objects = context.catalog(|catalog| catalog.objects()).into_iter();
    let tables: Vec<_> =
        objects.filter_map(|it| it.into_table()).filter(|it| it.database == database.id).collect();
    ok(bytes(context, database.id, tables.iter().flat_map(|table| table.spaces()))?)
}
