//! The functions that give a Wakeline subscriber the current definitions of tables and sequences. A
//! subscription with `ddl` or `sequences` calls them for what the stream has not yet described.

use std::sync::Arc;

use wakeline_catalog::{Object, Publication, View};
use wakeline_decode::definitions::{SequenceDefinition, TableDefinition, published_sequences};
use wakeline_types::{Oid, Result};
use wakeline_value::Value;

use super::{Section, ok};

#[rustfmt::skip]
pub(super) const DEFINITIONS: Section = &[
    ("wakeline_published_table(publications _text, schema text, name text) -> text", |context, v| {
        let transaction = context.transaction()?;
        let database = transaction.database();
        transaction.catalog(|catalog| {
            let found = catalog.relation(database, v[1].as_text()?, v[2].as_text()?);
            let Some(table) = found.and_then(Object::into_table) else { return Ok(Value::Null) };
            let definition = TableDefinition::of(catalog, &named(catalog, database, &v[0])?, &table)?;
            ok(definition.map(|it| wakeline_decode::definitions::to_json(&it)))
        })
    }),
    ("wakeline_published_sequences(publications _text) -> text, volatile", |context, v| {
        let transaction = context.transaction()?;
        let database = transaction.database();
        let all = transaction.catalog(|catalog| {
            named(catalog, database, &v[0]).map(|it| published_sequences(catalog, database, &it))
        })?;
        let define = |it: &Arc<_>| SequenceDefinition::of(it, transaction.reserved_value(it));
        ok(wakeline_decode::definitions::to_json(&all.iter().map(define).collect::<Vec<_>>()))
    }),
];

fn named(catalog: View<'_>, database: Oid, names: &Value) -> Result<Vec<Arc<Publication>>> {
    let names = names.as_array()?.iter().filter_map(|name| name.as_text().ok());
    Ok(names.filter_map(|name| catalog.publication_named(database, name)).collect())
}
