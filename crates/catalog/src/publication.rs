//! Publications: which changes of which tables a consumer is sent.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};
use wakeline_expr::StoredExpr;
use wakeline_types::Oid;

use crate::{Table, View};

/// The ids of dropped tables and schemas may stay in one, harmlessly, since no id is reused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    pub id: Oid,
    pub database: Oid,
    pub name: String,
    #[serde(default = "first_owner")]
    pub owner: Oid,
    /// The tables that it names, in the order of their ids. `None` for all tables.
    #[serde(deserialize_with = "read_tables")]
    pub tables: Option<Vec<Arc<PublishedTable>>>,
    #[serde(default)]
    pub schemas: Vec<PublishedSchema>,
    #[serde(default = "Actions::all")]
    pub actions: Actions,
    /// These two options change nothing, as no table has partitions or generated columns.
    #[serde(default)]
    pub via_partition_root: bool,
    #[serde(default)]
    pub generated_columns: bool,
}

fn first_owner() -> Oid {
    crate::SUPERUSER_ID
}

/// Columns are known by their positions, which no rename, addition or drop changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedTable {
    pub id: Oid,
    pub table: Oid,
    /// Ascending. `None` for all, including those added later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<usize>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<Filter>,
}

/// A row filter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// Its input row has a place for each of the table's columns, dropped ones too.
    pub condition: StoredExpr,
    /// The columns that it reads, ascending.
    pub columns: Vec<usize>,
}

/// `TABLES IN SCHEMA`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedSchema {
    pub id: Oid,
    pub schema: Oid,
}

/// The kinds of change that are published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actions {
    pub insert: bool,
    pub update: bool,
    pub delete: bool,
    pub truncate: bool,
}

impl Actions {
    pub fn all() -> Actions {
        Actions { insert: true, update: true, delete: true, truncate: true }
    }
}

/// What one publication takes of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coverage<'a> {
    pub actions: Actions,
    /// The positions of the published columns, ascending. `None` for all.
    pub columns: Option<&'a [usize]>,
    /// `None` for every row. It does not apply to `TRUNCATE`.
    pub filter: Option<&'a Filter>,
}

impl Publication {
    /// A publication of every kind of change, to no table.
    pub fn new(id: Oid, database: Oid, name: &str, owner: Oid) -> Publication {
        Publication {
            id,
            database,
            name: name.to_owned(),
            owner,
            tables: Some(Vec::new()),
            schemas: Vec::new(),
            actions: Actions::all(),
            via_partition_root: false,
            generated_columns: false,
        }
    }

    /// How this publishes `table`, if at all. Both must have been read from `catalog`.
    /// [`Selection`](crate::Selection) adds up several publications, and tests rows.
    pub fn coverage(&self, catalog: View<'_>, table: &Table) -> Option<Coverage<'_>> {
        let whole = Coverage { actions: self.actions, columns: None, filter: None };
        if table.database != self.database {
            return None;
        }
        // A table's schema takes every row, even if the table is also named, with a filter.
        if self.tables.is_none() || self.has_schema_of(catalog, table) {
            return Some(whole);
        }
        self.member(table.id).map(|member| Coverage {
            columns: member.columns.as_deref(),
            filter: member.filter.as_ref(),
            ..whole
        })
    }

    pub fn member(&self, table: Oid) -> Option<&PublishedTable> {
        let members = self.members();
        Some(&members[members.binary_search_by_key(&table, |member| member.table).ok()?])
    }

    /// The tables that it names, in the order of their ids.
    pub fn members(&self) -> &[Arc<PublishedTable>] {
        self.tables.as_deref().unwrap_or_default()
    }

    fn has_schema_of(&self, catalog: View<'_>, table: &Table) -> bool {
        !self.schemas.is_empty()
            && catalog
                .schema_id(table.database, &table.schema)
                .is_some_and(|id| self.schemas.iter().any(|each| each.schema == id))
    }

    /// The ids under which it is found: its tables', and its database's if it may cover others.
    pub(crate) fn subjects(&self) -> impl Iterator<Item = Oid> {
        let is_open = self.tables.is_none() || !self.schemas.is_empty();
        self.members().iter().map(|member| member.table).chain(is_open.then_some(self.database))
    }

    pub(crate) fn highest_id(&self) -> Oid {
        let schemas = self.schemas.iter().map(|schema| schema.id);
        self.members().iter().map(|member| member.id).chain(schemas).fold(self.id, Oid::max)
    }
}

/// A table may also be stored as its bare id, in any order and more than once.
fn read_tables<'de, D: Deserializer<'de>>(
    stored: D,
) -> Result<Option<Vec<Arc<PublishedTable>>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        Id(Oid),
        Full(PublishedTable),
    }
    let widen = |stored| match stored {
        Stored::Id(table) => PublishedTable { id: table, table, columns: None, filter: None },
        Stored::Full(member) => member,
    };
    Ok(Option::<Vec<Stored>>::deserialize(stored)?.map(|tables| {
        let mut members: Vec<_> = tables.into_iter().map(widen).map(Arc::new).collect();
        members.sort_by_key(|member| member.table);
        members.dedup_by_key(|member| member.table);
        members
    }))
}

#[cfg(test)]
mod tests {
    use wakeline_types::CommitNo;

    use super::*;
    use crate::{Catalog, Object};

    #[test]
    fn a_publication_stored_as_bare_ids_publishes_those_tables_whole() {
        let stored = br#"{"publication":{"id":20,"database":5,"name":"p","tables":[12,10,12]}}"#;
        let object = Object::decode(stored).unwrap();
        assert_eq!(Object::decode(&object.encode()).unwrap(), object);
        let (publication, catalog) = (object.into_publication().unwrap(), Catalog::default());
        let coverage = |id| {
            let table = Table::new(Oid(id), Oid(5), crate::PUBLIC, "t", Oid(id));
            publication.coverage(catalog.view(CommitNo(1), None), &table)
        };
        let whole = Some(Coverage { actions: Actions::all(), columns: None, filter: None });
        assert_eq!([10, 11, 12].map(coverage), [whole, None, whole]);
        assert_eq!((publication.members().len(), publication.owner), (2, crate::SUPERUSER_ID));
    }
}
