//! Which tables a consumer has asked for.
//!
//! A table is matched by the name that it had at each change. That name depends only on the log, so
//! every call gets the same transaction, even after a later rename.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use wakeline_catalog::{Object, PUBLIC, Table, View};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::split_name;

#[derive(Default)]
pub(crate) struct TableFilter {
    schemas: BTreeSet<String>,
    /// The names of tables, keyed by schema.
    names: BTreeMap<String, BTreeSet<String>>,
}

impl TableFilter {
    pub fn parse(patterns: &[String]) -> Result<TableFilter> {
        let mut filter = TableFilter::default();
        for pattern in patterns {
            // A quoted star is an ordinary name, and not a wildcard.
            let starred = pattern.trim_ascii_end().ends_with('*');
            let (schema, name) = match (split_name(pattern).as_deref(), starred) {
                (Some([schema, star]), true) if star == "*" => {
                    filter.schemas.insert(schema.clone());
                    continue;
                }
                (Some([name]), false) => (PUBLIC.to_owned(), name.clone()),
                (Some([schema, name]), false) => (schema.clone(), name.clone()),
                _ => {
                    let message = format!("invalid table filter \"{pattern}\"");
                    return Err(Error::new(SqlState::INVALID_NAME, message)
                        .hint("Give TABLE, SCHEMA.TABLE or SCHEMA.*, quoted as in SQL."));
                }
            };
            filter.names.entry(schema).or_default().insert(name);
        }
        Ok(filter)
    }

    fn named(&self) -> impl Iterator<Item = (&str, &str)> {
        self.names.iter().flat_map(|(schema, names)| {
            names.iter().map(move |name| (schema.as_str(), name.as_str()))
        })
    }

    /// Fails for a name that none of `catalogs` has.
    pub fn require_existing(&self, database: Oid, catalogs: &[View<'_>]) -> Result<()> {
        let has_schema = |schema| catalogs.iter().any(|each| each.has_schema(database, schema));
        if let Some(schema) = self.schemas.iter().find(|schema| !has_schema(schema)) {
            return Err(wakeline_engine::undefined_schema(schema));
        }
        // Looking up an index's name returns its table, so compare the name of the result too.
        let has = |(schema, name): &(&str, &str)| {
            let mut found =
                catalogs.iter().filter_map(|each| each.relation(database, schema, name));
            found.any(|object| object.name() == *name)
        };
        self.named().find(|name| !has(name)).map_or(Ok(()), |(schema, name)| {
            let message = format!("table \"{schema}.{name}\" does not exist");
            Err(Error::new(SqlState::UNDEFINED_TABLE, message)
                .hint("Name each table on its own. As in SQL, capitals need double quotes."))
        })
    }

    pub fn admits(&self, schema: &str, name: &str) -> bool {
        self.schemas.is_empty() && self.names.is_empty()
            || self.schemas.contains(schema)
            || self.names.get(schema).is_some_and(|names| names.contains(name))
    }

    pub fn admits_table(&self, table: &Table) -> bool {
        self.admits(&table.schema, &table.name)
    }

    /// The sequences that the named tables own, such as those of `serial` columns.
    pub fn owned_sequences(&self, database: Oid, catalog: View<'_>) -> HashSet<Oid> {
        let found =
            self.named().filter_map(|(schema, name)| catalog.relation(database, schema, name));
        let mut owned = HashSet::new();
        for table in found.filter_map(Object::into_table) {
            owned.extend(table.live_columns().filter_map(|(_, column)| column.owned_sequence));
        }
        owned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(patterns: &[&str]) -> Result<TableFilter> {
        TableFilter::parse(&patterns.iter().map(|each| each.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn names_are_spelled_as_in_sql() {
        let filter = parse(&["Orders", r#""A.b"."C""d""#, "audit.*", r#"odd."*""#]).unwrap();
        for (schema, name, admitted) in [
            ("public", "orders", true),
            ("public", "Orders", false),
            ("A.b", "C\"d", true),
            ("audit", "anything", true),
            ("odd", "*", true),
            ("odd", "anything", false),
        ] {
            assert_eq!(filter.admits(schema, name), admitted, "{schema}.{name}");
        }
        for bad in ["", "*", "order*", "a.b*", "a.b.c", "\"open", "two words"] {
            assert!(parse(&[bad]).is_err(), "{bad}");
        }
    }
}
