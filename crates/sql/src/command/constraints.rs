//! Adding keys, indexes and checks to a table's definition, and naming them.

use wakeline_catalog::{Check, Index, IndexColumn, PrimaryKey, Table};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{NAME_BYTES_MAX, Type};

use crate::ast::{Constraint, Name, Rule};
use crate::bind::{check_columns, with_literals_fixed};
use crate::context::Context;

const INDEX_COLUMNS_MAX: usize = 32;

pub(super) fn add_constraint(
    context: &Context,
    table: &mut Table,
    constraint: &Constraint,
) -> Result<()> {
    if let Some(name) = constraint
        .name
        .as_ref()
        .filter(|name| table.checks.iter().any(|check| check.name == **name))
    {
        let message =
            format!("constraint \"{name}\" for relation \"{}\" already exists", table.name);
        return Err(Error::new(SqlState::DUPLICATE_OBJECT, message));
    }
    let given = constraint.name.clone();
    let transaction = context.transaction()?;
    match &constraint.rule {
        Rule::PrimaryKey(_) if table.primary_key.is_some() => {
            let message =
                format!("multiple primary keys for table \"{}\" are not allowed", table.name);
            return Err(Error::new(SqlState::INVALID_TABLE_DEFINITION, message));
        }
        Rule::PrimaryKey(names) => {
            let columns = key_places(table, names, "primary key")?;
            columns.iter().for_each(|place| table.columns[*place].not_null = true);
            let name = given.map_or_else(|| unused_name(context, table, &[], "pkey"), Ok)?;
            table.primary_key = Some(PrimaryKey { id: transaction.new_id()?, name, columns });
        }
        Rule::Unique(names) => {
            let places = key_places(table, names, "unique")?.into_iter();
            let columns =
                places.map(|position| IndexColumn { position, descending: false }).collect();
            add_index(context, table, given, columns, Uniqueness::Constraint)?;
        }
        Rule::Check(condition) => {
            let columns = check_columns(table, &condition.expr, &context.style)?;
            let only_column: Vec<_> = columns
                .iter()
                .map(|(_, name)| name.as_str())
                .filter(|_| columns.len() == 1)
                .collect();
            let name =
                given.map_or_else(|| unused_name(context, table, &only_column, "check"), Ok)?;
            table.checks.push(Check {
                id: transaction.new_id()?,
                name,
                text: with_literals_fixed(
                    &condition.text,
                    Some(table),
                    Type::Bool,
                    &context.style,
                )?,
                table: table.name.clone(),
                time_zone: context.settings.current().time_zone.clone(),
                columns,
            });
            table.checks.sort_by(|a, b| a.name.cmp(&b.name));
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Uniqueness {
    None,
    Index,
    Constraint,
}

pub(super) fn add_index(
    context: &Context,
    table: &mut Table,
    name: Option<String>,
    columns: Vec<IndexColumn>,
    uniqueness: Uniqueness,
) -> Result<()> {
    if columns.len() > INDEX_COLUMNS_MAX {
        let message = format!("cannot use more than {INDEX_COLUMNS_MAX} columns in an index");
        return Err(Error::new(SqlState::TOO_MANY_COLUMNS, message));
    }
    let mut types = columns.iter().map(|column| table.columns[column.position].ty);
    if let Some(ty) = types.find(|ty| !ty.is_comparable()) {
        return Err(Error::new(
            SqlState::UNDEFINED_OBJECT,
            format!("{ty} has no order, so it cannot be indexed"),
        ));
    }
    let transaction = context.transaction()?;
    let constraint = uniqueness == Uniqueness::Constraint;
    let joined = columns
        .iter()
        .map(|column| table.columns[column.position].name.as_str())
        .collect::<Vec<_>>()
        .join("_");
    let name = name.map_or_else(
        || unused_name(context, table, &[&joined], if constraint { "key" } else { "idx" }),
        Ok,
    )?;
    let id = transaction.new_id()?;
    let space = transaction.new_id()?;
    table.indexes.push(Index {
        id,
        name,
        space,
        columns,
        unique: uniqueness != Uniqueness::None,
        constraint,
    });
    Ok(())
}

fn key_places(table: &Table, names: &[Name], kind: &str) -> Result<Vec<usize>> {
    let mut places = Vec::new();
    for Name { text, at } in names {
        let fault =
            |code, what: &str| at.mark(Error::new(code, format!("column \"{text}\" {what}")));
        let missing = || fault(SqlState::UNDEFINED_COLUMN, "named in key does not exist");
        let (place, _) = table.column_named(text).ok_or_else(missing)?;
        if places.contains(&place) {
            return Err(fault(
                SqlState::DUPLICATE_COLUMN,
                &format!("appears twice in {kind} constraint"),
            ));
        }
        if !table.columns[place].ty.is_comparable() {
            return Err(fault(SqlState::UNDEFINED_OBJECT, "is of a type that has no order"));
        }
        places.push(place);
    }
    Ok(places)
}

/// Joins the table's name, `parts` and `suffix` into a name, and adds a number if that is taken.
pub(super) fn unused_name(
    context: &Context,
    table: &Table,
    parts: &[&str],
    suffix: &str,
) -> Result<String> {
    let transaction = context.transaction()?;
    let parts = [&[table.name.as_str()], parts].concat();
    let is_taken = |name: &str| {
        let mut own =
            table.index_names().chain(table.checks.iter().map(|check| check.name.as_str()));
        // The catalog's entry for this table is out of date, so only other relations count there.
        let holder =
            transaction.catalog(|catalog| catalog.relation(table.database, &table.schema, name));
        own.any(|own| own == name) || holder.is_some_and(|holder| holder.id() != table.id)
    };
    let mut name = derived_name(&parts, suffix);
    for attempt in 1.. {
        if !is_taken(&name) {
            break;
        }
        name = derived_name(&parts, &format!("{suffix}{attempt}"));
    }
    Ok(name)
}

/// Joins names and a suffix with underscores, shortening the longest name until the whole fits.
fn derived_name(names: &[&str], suffix: &str) -> String {
    let mut names: Vec<String> = names.iter().map(|name| (*name).to_owned()).collect();
    while names.iter().map(|name| name.len() + 1).sum::<usize>() + suffix.len() > NAME_BYTES_MAX {
        names.iter_mut().max_by_key(|name| name.len()).and_then(String::pop);
    }
    format!("{}_{suffix}", names.join("_"))
}
