//! The constraints of the SQL standard's `information_schema`.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Deferral, Table};

use super::standard::{is_accessible, yes_or_no};
use super::{Entry, KeyedEntry, number, view};
use crate::dictionary::{Constraint, Dictionary, Relation, Rule};
use crate::print::Layout;

fn of_tables(all: &Dictionary) -> impl Iterator<Item = Constraint> {
    let is_shown = |it: &Constraint| {
        it.domain.is_none() && is_accessible(all, &Relation::Table(it.table.clone()))
    };
    all.constraints().into_iter().filter(is_shown)
}

pub const TABLE_CONSTRAINTS: KeyedEntry = view!("information_schema.table_constraints" by table_name, |all| of_tables(all), |it| {}
    constraint_catalog name = all.database_name(),
    constraint_schema name = it.table.schema.as_str(),
    constraint_name name = it.name.as_str(),
    table_catalog name = all.database_name(),
    table_schema name = it.table.schema.as_str(),
    table_name name = it.table.name.as_str(),
    constraint_type varchar = match &it.rule {
        Rule::Key(index) if it.table.is_primary_key(index.id) => "PRIMARY KEY",
        Rule::Key(_) => "UNIQUE",
        Rule::ForeignKey(_) => "FOREIGN KEY",
        Rule::Check(_) | Rule::NotNull(_) => "CHECK",
    },
    is_deferrable varchar = yes_or_no(it.deferral() != Deferral::NotDeferrable),
    initially_deferred varchar = yes_or_no(it.deferral() == Deferral::InitiallyDeferred),
    enforced varchar = "YES",
    nulls_distinct varchar = match &it.rule {
        Rule::Key(index) if !it.table.is_primary_key(index.id) => Some(yes_or_no(!index.nulls_not_distinct)),
        _ => None,
    },
);

/// One column of a constraint: its index in the constraint, and its position in `table`.
struct Usage {
    constraint: Rc<Constraint>,
    table: Arc<Table>,
    index: usize,
    place: usize,
}

fn usages(
    constraints: impl Iterator<Item = Constraint>,
    columns: impl Fn(&Constraint) -> (Arc<Table>, Vec<usize>),
) -> impl Iterator<Item = Usage> {
    constraints.map(Rc::new).flat_map(move |constraint| {
        let (table, places) = columns(&constraint);
        let usage = move |(index, place)| Usage {
            constraint: constraint.clone(),
            table: table.clone(),
            index,
            place,
        };
        places.into_iter().enumerate().map(usage)
    })
}

pub const KEY_COLUMNS: KeyedEntry = view!("information_schema.key_column_usage" by table_name,
    |all| usages(
        of_tables(all).filter(|it| matches!(it.rule, Rule::Key(_) | Rule::ForeignKey(_))),
        |it| (it.table.clone(), it.positions()),
    ),
    |Usage { constraint, table, index, place }| {}
    constraint_catalog name = all.database_name(),
    constraint_schema name = table.schema.as_str(),
    constraint_name name = constraint.name.as_str(),
    table_catalog name = all.database_name(),
    table_schema name = table.schema.as_str(),
    table_name name = table.name.as_str(),
    column_name name = table.columns[place].name.as_str(),
    ordinal_position int4 = number(index),
    position_in_unique_constraint int4 = constraint.foreign_key().and_then(|key| {
        let Relation::Index(_, unique) = all.relation(key.parent_index)? else { return None };
        unique.positions().position(|place| place == key.parent_columns[index]).map(number)
    }),
);

/// For a foreign key this lists the columns of the parent.
pub const CONSTRAINT_COLUMNS: Entry = view!("information_schema.constraint_column_usage",
    |all| usages(of_tables(all), |it| {
        let parent = it.foreign_key().and_then(|key| Some((all.table(key.parent)?, key.parent_columns.clone())));
        parent.unwrap_or_else(|| (it.table.clone(), it.positions()))
    }),
    |Usage { constraint, table, place, .. }| {}
    table_catalog name = all.database_name(),
    table_schema name = table.schema.as_str(),
    table_name name = table.name.as_str(),
    column_name name = table.columns[place].name.as_str(),
    constraint_catalog name = all.database_name(),
    constraint_schema name = constraint.table.schema.as_str(),
    constraint_name name = constraint.name.as_str(),
);

pub const FOREIGN_KEYS: Entry = view!("information_schema.referential_constraints",
    |all| of_tables(all).filter_map(|it| Some((it.foreign_key()?.clone(), it.table))),
    |(key, table)| {
    let unique = all.constraint(key.parent_index);
}
    constraint_catalog name = all.database_name(),
    constraint_schema name = table.schema.as_str(),
    constraint_name name = key.name.as_str(),
    unique_constraint_catalog name = unique.as_ref().and(all.database_name()),
    unique_constraint_schema name = unique.as_ref().map(|it| it.table.schema.as_str()),
    unique_constraint_name name = unique.as_ref().map(|it| it.name.as_str()),
    match_option varchar = if key.matches_full { "FULL" } else { "NONE" },
    update_rule varchar = key.on_update.words(),
    delete_rule varchar = key.on_delete.words(),
);

pub const CHECKS: Entry = view!("information_schema.check_constraints",
    |all| all.constraints().into_iter().filter(|it| matches!(it.rule, Rule::Check(_) | Rule::NotNull(_))),
    |it| {}
    constraint_catalog name = all.database_name(),
    constraint_schema name = it.table.schema.as_str(),
    constraint_name name = it.name.as_str(),
    check_clause varchar = match it.rule {
        Rule::NotNull(_) if it.domain.is_some() => Some("VALUE IS NOT NULL".to_owned()),
        Rule::NotNull(place) => Some(format!("{} IS NOT NULL", it.table.columns[place].name)),
        _ => all.condition(&it, Layout::Plain)?,
    },
);
