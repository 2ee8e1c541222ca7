//! The functions that a subscriber calls to learn which tables and columns are published.

use wakeline_types::Result;
use wakeline_value::Value;

use super::{Set, SetSection, record, required};
use crate::context::Context;
use crate::dictionary::{Dictionary, Published, column_numbers, undefined_object};

#[rustfmt::skip]
pub(super) const PUBLICATIONS: SetSection = &[
    ("pg_get_publication_tables(text, variadic text) -> setof (pubid oid, relid oid, attrs int2vector, qual text)",
     published),
    ("pg_get_publication_tables(VARIADIC _text) -> setof (pubid oid, relid oid, attrs int2vector, qual text)",
     |context, v| published(context, v[0].as_array()?)),

    // No table is partitioned, or is a partition.
    ("pg_partition_ancestors(regclass) -> setof relid regclass;
      pg_partition_tree(regclass) -> setof (relid regclass, parentrelid regclass, isleaf bool, level int4)",
     |_, _| Ok(Box::new(Vec::new().into_iter()))),
];

fn published(context: &mut Context, names: &[Value]) -> Result<Box<dyn Set>> {
    let dictionary = Dictionary::of(context)?;
    let mut rows = Vec::new();
    for name in names {
        let name = required(name, "a publication's name")?.as_text()?;
        let publication = dictionary.publication_named(name);
        let publication = publication.ok_or_else(|| undefined_object("publication", name))?;
        for Published { table, columns, filter } in dictionary.published(&publication)? {
            let [pubid, relid] = [publication.id, table.id].map(|id| i64::from(id.0).into());
            let attrs = (!columns.is_empty()).then(|| column_numbers(&columns));
            rows.push(record([pubid, relid, attrs.into(), filter.into()]));
        }
    }
    Ok(Box::new(rows.into_iter()))
}
