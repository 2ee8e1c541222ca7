//! Publications, and the tables in them.

use std::collections::HashSet;
use std::sync::Arc;

use wakeline_catalog::{Actions, Publication};
use wakeline_types::Oid;
use wakeline_value::Value;

use super::{Entry, array, oid, row};
use crate::dictionary::{Dictionary, Published, column_numbers};

#[rustfmt::skip]
pub const PUBLICATIONS: Entry = (
    "pg_publication",
    "oid oid, pubname name, pubowner oid, puballtables bool, pubinsert bool, pubupdate bool,
     pubdelete bool, pubtruncate bool, pubviaroot bool, pubgencols char",
    |context| {
        let describe = |each: Arc<Publication>| {
            let Actions { insert, update, delete, truncate } = each.actions;
            let generated = if each.generated_columns { "s" } else { "n" };
            row![
                oid(each.id), each.name.as_str(), oid(each.owner), each.is_for_all_tables(), insert, update,
                delete, truncate, each.via_partition_root, generated,
            ]
        };
        Ok(Dictionary::of(context)?.publications().into_iter().map(describe).collect())
    },
);

pub const NAMED_TABLES: Entry = (
    "pg_publication_rel",
    "oid oid, prpubid oid, prrelid oid, prqual text, prattrs int2vector",
    |context| {
        let dictionary = Dictionary::of(context)?;
        let mut rows = Vec::new();
        for publication in dictionary.publications() {
            if publication.relayed.is_some_and(|relayed| !relayed.is_for_all_tables) {
                for Published { table, filter, .. } in dictionary.published(&publication)? {
                    rows.push(row![
                        oid(table.id),
                        oid(publication.id),
                        oid(table.id),
                        filter,
                        Value::Null
                    ]);
                }
            }
            for member in publication.members() {
                let Some(table) = dictionary.table(member.table) else { continue };
                let filter = dictionary.optional_row_filter(&table, member.filter.as_ref())?;
                let columns = member.columns.as_deref().map(column_numbers);
                rows.push(row![
                    oid(member.id),
                    oid(publication.id),
                    oid(table.id),
                    filter,
                    columns
                ]);
            }
        }
        Ok(rows)
    },
);

pub const SCHEMAS: Entry =
    ("pg_publication_namespace", "oid oid, pnpubid oid, pnnspid oid", |context| {
        let dictionary = Dictionary::of(context)?;
        let mut rows = Vec::new();
        let existing: HashSet<Oid> = dictionary.schemas().into_iter().map(|(id, _)| id).collect();
        for publication in dictionary.publications() {
            let schemas = publication.schemas.iter().filter(|each| existing.contains(&each.schema));
            rows.extend(schemas.map(|it| row![oid(it.id), oid(publication.id), oid(it.schema)]));
        }
        Ok(rows)
    });

pub const TABLES: Entry = (
    "pg_publication_tables",
    "pubname name, schemaname name, tablename name, attnames _name, rowfilter text",
    |context| {
        let dictionary = Dictionary::of(context)?;
        let mut rows = Vec::new();
        for publication in dictionary.publications() {
            for Published { table, columns, filter } in dictionary.published(&publication)? {
                let names = columns.iter().map(|position| table.columns[*position].name.as_str());
                let names = (!columns.is_empty()).then(|| array(names));
                let schema = table.schema.as_str();
                let name = table.name.as_str();
                rows.push(row![publication.name.as_str(), schema, name, names, filter]);
            }
        }
        Ok(rows)
    },
);
