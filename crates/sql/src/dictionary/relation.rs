//! The kinds of thing that `pg_class` lists.

use std::sync::Arc;

use wakeline_catalog::{
    Column, Index, Object, Privileges, Protection, Securable, Sequence, Table, UserView,
};
use wakeline_types::Oid;
use wakeline_value::quote_identifier;

use crate::views::SystemView;

#[derive(Clone)]
pub enum Relation {
    Table(Arc<Table>),
    Index(Arc<Table>, Box<Index>),
    Sequence(Arc<Sequence>),
    View(Arc<UserView>),
    System(&'static SystemView),
}

impl Relation {
    pub(super) fn all_of(object: Object) -> Vec<Relation> {
        match object {
            Object::Table(table) => {
                let indexes =
                    table.all_indexes().map(|index| Relation::Index(table.clone(), index.into()));
                std::iter::once(Relation::Table(table.clone())).chain(indexes).collect()
            }
            Object::Sequence(sequence) => vec![Relation::Sequence(sequence)],
            Object::View(view) => vec![Relation::View(view)],
            _ => Vec::new(),
        }
    }

    pub fn id(&self) -> Oid {
        match self {
            Relation::Table(table) => table.id,
            Relation::Index(_, index) => index.id,
            Relation::Sequence(sequence) => sequence.id,
            Relation::View(view) => view.id,
            Relation::System(view) => view.id,
        }
    }

    pub fn schema(&self) -> &str {
        match self {
            Relation::Table(table) | Relation::Index(table, _) => &table.schema,
            Relation::Sequence(sequence) => &sequence.schema,
            Relation::View(view) => &view.schema,
            Relation::System(view) => view.schema,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Relation::Table(table) => &table.name,
            Relation::Index(_, index) => &index.name,
            Relation::Sequence(sequence) => &sequence.name,
            Relation::View(view) => &view.name,
            Relation::System(view) => view.name,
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
            Relation::View(view) => view.protection(),
            Relation::System(view) if crate::views::PRIVATE.contains(&view.name) => {
                Protection::of_system(Securable::Table, Privileges::NONE)
            }
            Relation::System(_) => Protection::of_system(Securable::Table, Privileges::SELECT),
        }
    }

    pub fn qualified_name(&self) -> String {
        format!("{}.{}", quote_identifier(self.schema()), quote_identifier(self.name()))
    }

    pub fn as_table(&self) -> Option<&Arc<Table>> {
        if let Relation::Table(table) = self { Some(table) } else { None }
    }

    /// The id by which the log refers to the relation's contents.
    pub fn storage(&self) -> Option<Oid> {
        match self {
            Relation::Table(table) => Some(table.space),
            Relation::Index(_, index) => Some(index.space),
            Relation::Sequence(sequence) => Some(sequence.counter),
            Relation::View(_) | Relation::System(_) => None,
        }
    }

    /// The relation's columns, including dropped ones.
    pub fn columns(&self) -> Vec<Column> {
        match self {
            Relation::Table(table) => table.columns.clone(),
            Relation::Index(table, index) => {
                let bare = |place: usize| {
                    let Column { ty, typmod, domain, collation, .. } = table.columns[place].clone();
                    Column { typmod, domain, collation, ..Column::new("", ty) }
                };
                let keys = index
                    .columns
                    .iter()
                    .map(|it| it.position().map_or_else(|| Column::new("", it.ty(table)), bare));
                let all = keys.chain(index.tuning.included.iter().copied().map(bare));
                all.zip(index.column_names(table))
                    .map(|(column, name)| Column { name, ..column })
                    .collect()
            }
            Relation::Sequence(_) => {
                let column = |(name, ty)| Column { not_null: true, ..Column::new(name, ty) };
                crate::views::SEQUENCE_COLUMNS.map(column).into()
            }
            Relation::View(view) => view.columns.clone(),
            Relation::System(view) => {
                view.columns.iter().map(|(name, ty)| Column::new(*name, *ty)).collect()
            }
        }
    }
}
