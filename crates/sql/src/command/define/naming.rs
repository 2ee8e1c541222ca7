//! The names that constraints, indexes and sequences get when a statement gives none.

use wakeline_catalog::{Table, derived_name};
use wakeline_types::{Result, SqlState};

use super::fail;
use crate::context::Context;

/// Joins the table's name, `columns` and `suffix` into a name, and adds a number if that is taken.
pub fn unused_name(context: &Context, table: &Table, columns: &[&str], suffix: &str) -> String {
    let joined = columns.join("_");
    let parts: Vec<&str> = [&table.name, &joined]
        .into_iter()
        .map(String::as_str)
        .filter(|it| !it.is_empty())
        .collect();
    let is_taken = |name: &String| {
        let mut own = table.index_names().chain(table.constraints().map(|(_, name)| name));
        // The catalog's entry for this table is out of date, so only other relations count there.
        let holder =
            context.catalog(|catalog| catalog.relation(table.database, &table.schema, name));
        own.any(|own| own == name)
            || has_stored_not_null(table, name)
            || holder.is_some_and(|holder| holder.id() != table.id)
    };
    let suffixes =
        std::iter::once(suffix.to_owned()).chain((1_u32..).map(|it| format!("{suffix}{it}")));
    suffixes
        .map(|suffix| derived_name(&parts, &suffix))
        .find(|name| !is_taken(name))
        .unwrap_or_default()
}

fn has_stored_not_null(table: &Table, name: &str) -> bool {
    table.live_columns().any(|(_, column)| column.not_null_name.as_deref() == Some(name))
}

/// Gives a numbered name to each `NOT NULL` constraint whose usual one is taken, as by a column that was renamed.
pub fn number_clashing_not_nulls(context: &Context, table: &mut Table) {
    for (place, name) in Vec::from_iter(table.not_null_names()) {
        let column = &table.columns[place];
        if column.not_null_name.is_none() && has_stored_not_null(table, &name) {
            table.columns[place].not_null_name =
                Some(unused_name(context, table, &[&column.name], "not_null"));
        }
    }
}

/// The name that a new constraint was given, or else one made from the columns at `places`.
pub fn constraint_name(
    context: &Context,
    table: &Table,
    given: Option<&String>,
    places: &[usize],
    suffix: &str,
) -> Result<String> {
    let columns: Vec<_> = places.iter().map(|place| table.columns[*place].name.as_str()).collect();
    match given {
        Some(name) => require_free(table, name).map(|()| name.clone()),
        None => Ok(unused_name(context, table, &columns, suffix)),
    }
}

pub fn require_free(table: &Table, name: &str) -> Result<()> {
    let is_not_null = table.not_null_names().any(|(_, taken)| taken == name);
    if is_not_null || table.constraints().any(|(_, taken)| taken == name) {
        let message =
            format!("constraint \"{name}\" for relation \"{}\" already exists", table.name);
        return fail(SqlState::DUPLICATE_OBJECT, message);
    }
    Ok(())
}
