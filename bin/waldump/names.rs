//! Finds names for the ids in the log, from the current catalog and from definitions in the log.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::str::FromStr;

use wakeline_catalog::Object;
use wakeline_types::{Oid, Result};
use wakeline_value::{quote_identifier, split_name};
use wakeline_wal::Change;

use crate::text::printable;

/// Objects, spaces and counters are numbered from one series, for the whole cluster.
#[derive(Default)]
pub struct Names {
    shown: HashMap<Oid, String>,
    /// The schema and the name of the table that an id belongs to.
    tables: HashMap<Oid, (String, String)>,
    /// Every table name that has been seen, including those that a rename has replaced.
    ever_seen: HashSet<(String, String)>,
}

impl Names {
    /// `table` is the relation itself, or the one that it indexes.
    pub fn add_relation(&mut self, ids: [Oid; 2], schema: &str, name: &str, table: Option<&str>) {
        let table = table.map(|table| (schema.to_owned(), table.to_owned()));
        self.ever_seen.extend(table.clone());
        for id in ids {
            self.shown.insert(id, format!("{}.{}", identifier(schema), identifier(name)));
            self.tables.extend(table.clone().map(|table| (id, table)));
        }
    }

    pub fn add(&mut self, id: Oid, name: &str) {
        self.shown.insert(id, identifier(name));
    }

    pub fn learn(&mut self, object: &Object) {
        match object {
            Object::Table(table) => {
                let schema = &table.schema;
                let owner = Some(table.name.as_str());
                self.add_relation([table.id, table.space], schema, &table.name, owner);
                for index in &table.indexes {
                    self.add_relation([index.id, index.space], schema, &index.name, owner);
                }
            }
            Object::Sequence(it) => {
                self.add_relation([it.id, it.counter], &it.schema, &it.name, None);
            }
            _ => self.add(object.id(), object.name()),
        }
    }

    pub fn learn_from(&mut self, change: &Change<'_>) -> Result<()> {
        if let Change::Define { definition, .. } = change {
            self.learn(&Object::decode(definition)?);
        }
        Ok(())
    }

    /// The object's name, or its number if the name is unknown.
    pub fn of(&self, id: Oid) -> String {
        self.shown.get(&id).cloned().unwrap_or_else(|| id.to_string())
    }

    /// Whether `change` is to rows of an unknown table.
    pub fn lacks(&self, change: &Change<'_>) -> bool {
        space_of(change).is_some_and(|space| !self.tables.contains_key(&space))
    }
}

/// The space whose rows a change writes.
pub fn space_of(change: &Change<'_>) -> Option<Oid> {
    match change {
        Change::Insert { space, .. }
        | Change::Update { space, .. }
        | Change::Delete { space, .. }
        | Change::Relayed { space, .. }
        | Change::Rewrite { space, .. }
        | Change::Unindex { space, .. } => Some(*space),
        _ => None,
    }
}

fn identifier(name: &str) -> String {
    printable(&quote_identifier(name))
}

#[derive(Clone)]
pub enum TableFilter {
    Space(Oid),
    Named { schema: Option<String>, name: String },
}

impl TableFilter {
    pub fn matches(&self, change: &Change<'_>, names: &Names) -> bool {
        let covers = |id: &Oid| match self {
            TableFilter::Space(space) => id == space,
            _ => names.tables.get(id).is_some_and(|table| self.names(table)),
        };
        match change {
            Change::Truncate { tables, .. } => tables.iter().any(covers),
            Change::Define { object: id, .. }
            | Change::Remove { object: id, .. }
            | Change::Retire { space: id } => covers(id),
            _ => space_of(change).as_ref().is_some_and(covers),
        }
    }

    pub fn is_known(&self, names: &Names) -> bool {
        matches!(self, TableFilter::Space(_))
            || names.ever_seen.iter().any(|table| self.names(table))
    }

    fn names(&self, (in_schema, table): &(String, String)) -> bool {
        matches!(self, TableFilter::Named { schema, name }
            if name == table && schema.as_ref().is_none_or(|schema| schema == in_schema))
    }
}

impl FromStr for TableFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<TableFilter, &'static str> {
        if let Ok(number) = text.parse() {
            return Ok(TableFilter::Space(Oid(number)));
        }
        let mut parts = split_name(text).filter(|parts| parts.len() <= 2).unwrap_or_default();
        let name = parts.pop().ok_or("write TABLE or SCHEMA.TABLE, as in SQL")?;
        Ok(TableFilter::Named { schema: parts.pop(), name })
    }
}

impl fmt::Display for TableFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            TableFilter::Space(space) => space.fmt(f),
            TableFilter::Named { schema, name } => {
                schema.iter().try_for_each(|schema| write!(f, "{}.", identifier(schema)))?;
                f.write_str(&identifier(name))
            }
        }
    }
}
