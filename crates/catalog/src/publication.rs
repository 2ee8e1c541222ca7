//! Publications: which changes of which tables a consumer is sent.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};
use wakeline_expr::{Expr, ExprKind, StoredExpr};
use wakeline_types::{Oid, Result};
use wakeline_value::{Category, Type};

use crate::{Column, RelayedPublication, Table, View};

/// A publication. It may keep the ids of dropped tables and schemas, which is harmless because ids
/// are never reused.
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
    /// This option is stored but has no effect, because no table has partitions.
    #[serde(default)]
    pub via_partition_root: bool,
    /// Whether a table with no column list is published with its stored generated columns.
    #[serde(default)]
    pub generated_columns: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relayed: Option<RelayedPublication>,
}

fn first_owner() -> Oid {
    crate::SUPERUSER_ID
}

/// A table in a publication. Columns are identified by position, which does not change when columns
/// are renamed, added or dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedTable {
    pub id: Oid,
    pub table: Oid,
    /// The positions of the published columns, ascending. `None` means all columns, including those
    /// added later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<usize>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<Filter>,
}

/// A row filter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// The condition's input row has a value for each of the table's columns, including dropped
    /// columns.
    pub condition: StoredExpr,
    /// The positions of the columns that the condition reads, ascending.
    pub columns: Vec<usize>,
}

impl Filter {
    /// Whether the columns that the filter reads are still as they were. Only a relay's source can
    /// change them under a filter.
    pub fn fits(&self, table: &Table) -> Result<bool> {
        fn reads_as_stored(expr: &Expr, table: &Table) -> bool {
            let ExprKind::Column(position) = expr.kind else {
                return expr.operands().iter().all(|operand| reads_as_stored(operand, table));
            };
            let is_text = |ty: Type| ty.category() == Category::String;
            table.columns.get(position).filter(|column| !column.dropped).is_some_and(|column| {
                column.ty == expr.ty
                    || column.ty.is_integer() && expr.ty.is_integer()
                    || is_text(column.ty) && is_text(expr.ty)
            })
        }
        Ok(table.mirror.is_none() || reads_as_stored(&self.condition.load()?, table))
    }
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

/// Which changes, columns and rows of one table a publication publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coverage<'a> {
    pub actions: Actions,
    /// The positions of the published columns, ascending. `None` for all.
    pub columns: Option<&'a [usize]>,
    /// The row filter, or `None` if every row is published. It does not apply to `TRUNCATE`.
    pub filter: Option<&'a Filter>,
    /// On a relay, whether every change is sent in spite of `actions` and `filter`.
    pub takes_all: bool,
    generated_columns: bool,
}

impl Coverage<'_> {
    /// The positions of the columns of `table` that are sent, ascending.
    pub fn positions(&self, table: &Table) -> Vec<usize> {
        let is_sent = |column: &Column| {
            column.generated.is_none() || self.generated_columns && !column.is_virtual()
        };
        let by_default = table.live_columns().filter(|(_, column)| is_sent(column));
        // A relay's source may drop a column that a publication here lists.
        let is_live = |position: &usize| table.columns.get(*position).is_some_and(|it| !it.dropped);
        match self.columns {
            Some(listed) => listed.iter().copied().filter(is_live).collect(),
            None => by_default.map(|(position, _)| position).collect(),
        }
    }
}

impl Publication {
    /// Creates a publication that publishes every kind of change, and has no tables yet.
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
            relayed: None,
        }
    }

    /// `pg_publication.puballtables`.
    pub fn is_for_all_tables(&self) -> bool {
        self.relayed.map_or(self.tables.is_none(), |relayed| relayed.is_for_all_tables)
    }

    /// Returns what this publication publishes of `table`, if anything. The publication and the
    /// table must both have been read from `catalog`. [`Selection`](crate::Selection) combines
    /// several publications, and tests rows against their filters.
    pub fn coverage<'a>(&'a self, catalog: View<'_>, table: &'a Table) -> Option<Coverage<'a>> {
        let Publication { actions, generated_columns, .. } = *self;
        let whole =
            Coverage { actions, columns: None, filter: None, takes_all: false, generated_columns };
        if table.database != self.database || !table.is_streamed() {
            return None;
        }
        if self.relayed.is_some() {
            let place = table.mirror.as_ref()?.place_in(&self.name)?;
            return Some(Coverage {
                filter: place.filter.as_ref(),
                takes_all: place.takes_all,
                ..whole
            });
        }
        // If the table's schema is published, every row is sent, even if the table is also listed
        // with a filter.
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

    /// The tables that the publication lists explicitly, in the order of their ids.
    pub fn members(&self) -> &[Arc<PublishedTable>] {
        self.tables.as_deref().unwrap_or_default()
    }

    fn has_schema_of(&self, catalog: View<'_>, table: &Table) -> bool {
        !self.schemas.is_empty()
            && catalog
                .schema_id(table.database, &table.schema)
                .is_some_and(|id| self.schemas.iter().any(|each| each.schema == id))
    }

    /// The ids under which the catalog indexes this publication: those of its listed tables, and
    /// that of its database if it can also cover tables that it does not list.
    pub(crate) fn subjects(&self) -> impl Iterator<Item = Oid> {
        let is_open = self.tables.is_none() || !self.schemas.is_empty();
        self.members().iter().map(|member| member.table).chain(is_open.then_some(self.database))
    }

    pub(crate) fn highest_id(&self) -> Oid {
        let schemas = self.schemas.iter().map(|schema| schema.id);
        self.members().iter().map(|member| member.id).chain(schemas).fold(self.id, Oid::max)
    }
}

/// Deserializes a publication's tables. It also accepts tables that are stored as bare ids, in any
/// order and with duplicates.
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
        let publication = object.into_publication().unwrap();
        let catalog = Catalog::default();
        let tables =
            [10, 11, 12].map(|id| Table::new(Oid(id), Oid(5), crate::PUBLIC, "t", Oid(id)));
        let coverage = |table| publication.coverage(catalog.view(CommitNo(1), None), table);
        let whole = Some(Coverage {
            generated_columns: false,
            actions: Actions::all(),
            columns: None,
            filter: None,
            takes_all: false,
        });
        assert_eq!(tables.each_ref().map(coverage), [whole, None, whole]);
        assert_eq!((publication.members().len(), publication.owner), (2, crate::SUPERUSER_ID));
    }
}
