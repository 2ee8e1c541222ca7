//! The four kinds of thing that `pg_class` lists.

use std::sync::Arc;

use wakeline_catalog::{
    Column, Index, IndexColumn, Object, Privileges, Protection, Securable, Sequence, Table,
};
use wakeline_types::Oid;
use wakeline_value::quote_identifier;

use crate::views::SystemView;

pub enum Relation {
    Table(Arc<Table>),
    Index(Arc<Table>, Index),
    Sequence(Arc<Sequence>),
    View(&'static SystemView),
}

/// A table's indexes. The first is its primary key, in whose order the rows themselves are stored.
pub fn indexes(table: &Table) -> impl Iterator<Item = Index> {
    let ascending = |&position| IndexColumn { position, descending: false };
    let key = table.primary_key.iter().map(move |key| Index {
        id: key.id,
        name: key.name.clone(),
        space: table.space,
        columns: key.columns.iter().map(ascending).collect(),
        unique: true,
        constraint: true,
    });
    key.chain(table.indexes.iter().cloned())
}

pub fn is_primary(table: &Table, index: &Index) -> bool {
    table.primary_key.as_ref().is_some_and(|key| key.id == index.id)
}

impl Relation {
    pub(super) fn all_of(object: Object) -> Vec<Relation> {
        match object {
            Object::Table(table) => {
                let indexes = indexes(&table).map(|index| Relation::Index(table.clone(), index));
                std::iter::once(Relation::Table(table.clone())).chain(indexes).collect()
            }
            Object::Sequence(sequence) => vec![Relation::Sequence(sequence)],
            _ => Vec::new(),
        }
    }

    pub fn id(&self) -> Oid {
        match self {
            Relation::Table(table) => table.id,
            Relation::Index(_, index) => index.id,
            Relation::Sequence(sequence) => sequence.id,
            Relation::View(view) => view.id,
        }
    }

    pub fn schema(&self) -> &str {
        match self {
            Relation::Table(table) | Relation::Index(table, _) => &table.schema,
            Relation::Sequence(sequence) => &sequence.schema,
            Relation::View(view) => view.schema,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Relation::Table(table) => &table.name,
            Relation::Index(_, index) => &index.name,
            Relation::Sequence(sequence) => &sequence.name,
            Relation::View(view) => view.name,
        }
    }

    pub fn owner(&self) -> Oid {
        self.protection().owner
    }

    pub fn protection(&self) -> Protection {
        match self {
            Relation::Table(table) => table.protection(),
            Relation::Index(table, _) => Protection { acl: None, ..table.protection() },
            Relation::Sequence(sequence) => sequence.protection(),
            Relation::View(view) if crate::views::PRIVATE.contains(&view.name) => {
                Protection::of_system(Securable::Table, Privileges::NONE)
            }
            Relation::View(_) => Protection::of_system(Securable::Table, Privileges::SELECT),
        }
    }

    pub fn qualified_name(&self) -> String {
        format!("{}.{}", quote_identifier(self.schema()), quote_identifier(self.name()))
    }

    pub fn as_table(&self) -> Option<&Table> {
        if let Relation::Table(table) = self { Some(table) } else { None }
    }

    /// The relation's columns, including dropped ones.
    pub fn columns(&self) -> Vec<Column> {
        match self {
            Relation::Table(table) => table.columns.clone(),
            Relation::Index(table, index) => {
                let bare = |column: &Column| Column {
                    typmod: column.typmod,
                    ..Column::new(&column.name, column.ty)
                };
                index.positions().map(|position| bare(&table.columns[position])).collect()
            }
            Relation::Sequence(_) => {
                let column = |(name, ty)| Column { not_null: true, ..Column::new(name, ty) };
                crate::views::SEQUENCE_COLUMNS.map(column).into()
            }
            Relation::View(view) => {
                view.columns.iter().map(|(name, ty)| Column::new(*name, *ty)).collect()
            }
        }
    }
}
