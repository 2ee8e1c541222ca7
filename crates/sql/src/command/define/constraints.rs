//! Adding, finding and renaming a table's constraints.

use wakeline_catalog::{Check, Index, IndexColumn, IndexTuning, Part, Table};
use wakeline_types::{Error, Oid, Result, SqlState};

use super::lookup::place_of;
use super::naming::{constraint_name, require_free};
use super::{fail, foreign_keys, indexes};
use crate::ast::{Constraint, Key, Name, Rule};
use crate::bind::RowExpression;
use crate::context::Context;

/// Adds a constraint to a definition. It can be `NOT VALID` only if the table `has_rows`.
pub fn add(
    context: &Context,
    table: &mut Table,
    constraint: &Constraint,
    has_rows: bool,
) -> Result<()> {
    let (given, not_valid) = (constraint.name.as_ref(), constraint.not_valid && has_rows);
    match &constraint.rule {
        Rule::Key(key) => add_key(context, table, given, key),
        Rule::UsingIndex { index, is_primary } => adopt_index(table, given, index, *is_primary),
        Rule::Check(expr) => {
            let condition = RowExpression::check(table).formula(context, expr)?;
            let places: Vec<_> =
                condition.positions().filter(|_| condition.columns.len() == 1).collect();
            let name = constraint_name(context, table, given, &places, "check")?;
            let id = context.transaction()?.new_id()?;
            insert_check(&mut table.checks, Check { id, name, condition, not_valid });
            Ok(())
        }
        Rule::ForeignKey(written) => foreign_keys::add(context, table, given, written, not_valid),
        Rule::NotNull(_) if not_valid => Err(Error::unsupported("NOT NULL that is NOT VALID")),
        Rule::NotNull(column) => {
            let place = place_of(table, column)?;
            if !table.columns[place].not_null {
                given.map_or(Ok(()), |name| require_free(table, name))?;
                table.columns[place].not_null = true;
                table.columns[place].not_null_name = given.cloned();
            }
            Ok(())
        }
    }
}

pub fn insert_check(checks: &mut Vec<Check>, check: Check) {
    checks.insert(checks.partition_point(|each| each.name < check.name), check);
}

fn add_key(context: &Context, table: &mut Table, given: Option<&String>, key: &Key) -> Result<()> {
    let places =
        key_places(table, &key.columns, if key.is_primary { "primary key" } else { "unique" })?;
    let included = key.included.iter().map(|name| place_of(table, name)).collect::<Result<_>>()?;
    let columns = places.into_iter().map(IndexColumn::ascending).collect();
    let index = Index {
        unique: true,
        constraint: true,
        nulls_not_distinct: key.nulls_not_distinct,
        tuning: IndexTuning { included, options: indexes::stored_options(&key.options) },
        ..Index::new(Oid(0), String::new(), Oid(0), columns)
    };
    if let Some(name) = given.filter(|name| table.index_names().all(|taken| taken != *name)) {
        require_free(table, name)?;
    }
    indexes::add(context, table, given, index, key.is_primary)
}

/// `USING INDEX`.
fn adopt_index(
    table: &mut Table,
    given: Option<&String>,
    name: &str,
    is_primary: bool,
) -> Result<()> {
    let Some(place) = table.indexes.iter().position(|index| index.name == name) else {
        return fail(SqlState::UNDEFINED_OBJECT, format!("index \"{name}\" does not exist"));
    };
    let index = &table.indexes[place];
    if index.constraint {
        let message = format!("index \"{name}\" is already associated with a constraint");
        return fail(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
    }
    if !index.unique
        || !index.is_plain()
        || index.columns.iter().any(|it| it.descending || it.moves_nulls)
    {
        let message = format!("index \"{name}\" is not a unique index on plain, ascending columns");
        return fail(SqlState::WRONG_OBJECT_TYPE, message);
    }
    let name = given.map_or(name, String::as_str).to_owned();
    require_free(table, &name)?;
    (table.indexes[place].name, table.indexes[place].constraint) = (name, true);
    if is_primary {
        let index = table.indexes.remove(place);
        indexes::make_primary(table, index)?;
    }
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
        places.push(place);
    }
    Ok(places)
}

/// The part of `table` that the constraint `name` is. That of `NOT NULL` is its column.
pub fn find(table: &Table, name: &str) -> Result<Part> {
    let part = |id| match table.all_indexes().any(|index| index.id == id) {
        true => Part::Index(id),
        false => Part::Constraint(id),
    };
    let found = table.constraints().find(|(_, each)| *each == name).map(|(id, _)| part(id));
    let not_null =
        || table.not_null_names().find(|(_, each)| each == name).map(|(at, _)| Part::Column(at));
    found.or_else(not_null).ok_or_else(|| {
        let message =
            format!("constraint \"{name}\" of relation \"{}\" does not exist", table.name);
        Error::new(SqlState::UNDEFINED_OBJECT, message)
    })
}

/// Renames an index or a constraint.
pub fn rename(table: &mut Table, part: Part, to: &str) {
    let id = match part {
        Part::Index(id) | Part::Constraint(id) => id,
        Part::Column(place) => return table.columns[place].not_null_name = Some(to.to_owned()),
        Part::Whole | Part::Default(_) => return,
    };
    let key = table.primary_key.iter_mut().map(|it| (it.id, &mut it.name));
    key.chain(table.indexes.iter_mut().map(|it| (it.id, &mut it.name)))
        .chain(table.checks.iter_mut().map(|it| (it.id, &mut it.name)))
        .chain(table.foreign_keys.iter_mut().map(|it| (it.id, &mut it.name)))
        .filter(|(each, _)| *each == id)
        .for_each(|(_, name)| to.clone_into(name));
    table.checks.sort_by(|a, b| a.name.cmp(&b.name));
}
