//! Publications, and the tables in them.

use std::sync::Arc;

use wakeline_catalog::{Publication, SUPERUSER_ID, Table};
use wakeline_types::Result;
use wakeline_value::Value::Null;

use super::{Entry, array, oid, row};
use crate::context::Context;
use crate::dictionary::Dictionary;
use crate::execute::Row;

pub const PUBLICATIONS: Entry = (
    "pg_publication",
    "oid oid, pubname name, pubowner oid, puballtables bool, pubinsert bool, pubupdate bool,
     pubdelete bool, pubtruncate bool, pubviaroot bool, pubgencols char",
    |context| {
        let describe = |each: Arc<Publication>| {
            let (name, owner, all) = (each.name.as_str(), oid(SUPERUSER_ID), each.tables.is_none());
            row![oid(each.id), name, owner, all, true, true, true, true, false, "n"]
        };
        Ok(Dictionary::of(context)?.publications().into_iter().map(describe).collect())
    },
);

fn for_each_member(
    context: &Context,
    describe: impl Fn(&Publication, &Table) -> Option<Row>,
) -> Result<Vec<Row>> {
    let dictionary = Dictionary::of(context)?;
    let (tables, mut rows) = (dictionary.tables(), Vec::new());
    for publication in dictionary.publications() {
        let members = tables
            .iter()
            .filter(|table| publication.tables.is_none() || publication.member(table.id).is_some());
        rows.extend(members.filter_map(|table| describe(&publication, table)));
    }
    Ok(rows)
}

pub const NAMED_TABLES: Entry =
    ("pg_publication_rel", "prpubid oid, prrelid oid, prqual text, prattrs _int2", |context| {
        for_each_member(context, |publication, table| {
            let is_named = publication.tables.is_some();
            is_named.then(|| row![oid(publication.id), oid(table.id), Null, Null])
        })
    });

pub const TABLES: Entry = (
    "pg_publication_tables",
    "pubname name, schemaname name, tablename name, attnames _name, rowfilter text",
    |context| {
        for_each_member(context, |publication, table| {
            let columns = array(table.live_columns().map(|(_, column)| column.name.as_str()));
            let (schema, name) = (table.schema.as_str(), table.name.as_str());
            Some(row![publication.name.as_str(), schema, name, columns, Null])
        })
    },
);
