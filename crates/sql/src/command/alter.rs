//! `ALTER TABLE`.
//!
//! Rows are stored by primary key, so adding or dropping that key rewrites the table. So does
//! adding a column with a volatile default, or changing a column's type. Every other action changes
//! only the catalog.

use std::sync::Arc;

use wakeline_catalog::{Privileges, Table};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Type, row};

use super::constraints::add_constraint;
use super::define::{append_column, set_default, skip_or_fail};
use super::{publications, replica_identity};
use crate::ast::{self, AlterAction, Name, QualifiedName};
use crate::bind::{
    Checks, column_default, converted, open_table, undefined_column, undefined_table,
};
use crate::context::Context;

pub fn alter_table(
    context: &mut Context,
    name: &QualifiedName,
    if_exists: bool,
    actions: &[AlterAction],
) -> Result<()> {
    // As in PostgreSQL, drops run first, so that a statement can reuse a name that it drops.
    let (drops, others): (Vec<_>, Vec<_>) = actions.iter().partition(|action| {
        matches!(action, AlterAction::DropColumn { .. } | AlterAction::DropConstraint { .. })
    });
    for action in drops.into_iter().chain(others) {
        let Some(old) = open_table(context, name, LockMode::AccessExclusive)? else {
            return skip_or_fail(context, if_exists, undefined_table("relation", name));
        };
        let mut new = Table::clone(&old);
        edit(context, &mut new, action)?;
        if let AlterAction::SetType { column, using, .. } = action {
            convert(context, &old, new, place_of(&old, column)?, using.as_ref())?;
        } else if new != *old {
            install(context, &old, new)?;
        }
    }
    Ok(())
}

fn place_of(table: &Table, column: &Name) -> Result<usize> {
    let found = table.column_named(&column.text);
    found.map(|(place, _)| place).ok_or_else(|| undefined_column(table, column))
}

fn check_unused(table: &Table, name: &str) -> Result<()> {
    if table.column_named(name).is_none() {
        return Ok(());
    }
    let message = format!("column \"{name}\" of relation \"{}\" already exists", table.name);
    Err(Error::new(SqlState::DUPLICATE_COLUMN, message))
}

/// Applies one action to the definition, and creates or drops any sequences that it involves.
fn edit(context: &mut Context, table: &mut Table, action: &AlterAction) -> Result<()> {
    match action {
        AlterAction::AddColumn { column, constraints, if_not_exists } => {
            match check_unused(table, &column.name.text) {
                Err(taken) if *if_not_exists => {
                    context.notice(taken.code, format!("{}, skipping", taken.message));
                }
                Err(taken) => return Err(taken),
                Ok(()) => add_column(context, table, column, constraints)?,
            }
        }
        AlterAction::DropColumn { column, if_exists, cascade } => match place_of(table, column) {
            Ok(place) => {
                publications::release_column(context, table, place, *cascade)?;
                drop_column(context, table, place)?;
            }
            Err(missing) => skip_or_fail(context, *if_exists, missing)?,
        },
        AlterAction::RenameColumn { column, to } => {
            let place = place_of(table, column)?;
            check_unused(table, to)?;
            table.columns[place].name.clone_from(to);
        }
        AlterAction::Rename(to) if *to == table.name => {
            let message = format!("relation \"{to}\" already exists");
            return Err(Error::new(SqlState::DUPLICATE_TABLE, message));
        }
        AlterAction::Rename(to) => {
            context.require_on_schema(context.current_user(), &table.schema, Privileges::CREATE)?;
            table.name.clone_from(to);
        }
        AlterAction::SetDefault { column, default } => {
            let place = place_of(table, column)?;
            require_no_identity(table, place)?;
            set_default(context, &mut table.columns[place], default.as_ref())?;
        }
        AlterAction::SetNotNull { column, not_null } => {
            let place = place_of(table, column)?;
            if !not_null && table.key_columns().contains(&place) {
                let message = format!("column \"{}\" is in a primary key", column.text);
                return Err(Error::new(SqlState::INVALID_TABLE_DEFINITION, message));
            }
            if !not_null {
                replica_identity::check_may_be_null(table, place)?;
                require_no_identity(table, place)?;
            }
            table.columns[place].not_null = *not_null;
        }
        AlterAction::SetType { column, ty, typmod, .. } => {
            let place = place_of(table, column)?;
            publications::check_type_may_change(context, table, place)?;
            let indexed =
                table.indexes.iter().any(|index| index.positions().any(|each| each == place));
            if !ty.is_comparable() && (indexed || table.key_columns().contains(&place)) {
                let message =
                    format!("column \"{}\" is in a key, and {ty} has no order", column.text);
                return Err(Error::new(SqlState::UNDEFINED_OBJECT, message));
            }
            if table.columns[place].identity.is_some() {
                return Err(Error::unsupported("changing the type of an identity column"));
            }
            let column = &mut table.columns[place];
            column.ty = *ty;
            column.typmod = *typmod;
            column.missing = None;

            column_default(column, &context.style)?;
        }
        AlterAction::AddConstraint(constraint) => add_constraint(context, table, constraint)?,
        AlterAction::DropConstraint { name, if_exists } => {
            let dropped = table.primary_key.take_if(|key| key.name == *name).iter().count()
                + table
                    .indexes
                    .extract_if(.., |index| index.constraint && index.name == *name)
                    .count()
                + table.checks.extract_if(.., |check| check.name == *name).count();
            if dropped == 0 {
                let message =
                    format!("constraint \"{name}\" of relation \"{}\" does not exist", table.name);
                skip_or_fail(context, *if_exists, Error::new(SqlState::UNDEFINED_OBJECT, message))?;
            }
        }
        AlterAction::Owner(role) => super::ownership::give_table(context, table, role)?,
        AlterAction::ReplicaIdentity(identity) => table.replica_identity = *identity,
        AlterAction::ReplicaIdentityIndex(index) => {
            table.replica_identity = replica_identity::using_index(context, table, index)?;
        }
    }
    Ok(())
}

fn require_no_identity(table: &Table, place: usize) -> Result<()> {
    let column = &table.columns[place];
    let message = || {
        format!("column \"{}\" of relation \"{}\" is an identity column", column.name, table.name)
    };
    column.identity.map_or(Ok(()), |_| Err(Error::new(SqlState::SYNTAX_ERROR, message())))
}

fn add_column(
    context: &Context,
    table: &mut Table,
    column: &ast::ColumnDefinition,
    constraints: &[ast::Constraint],
) -> Result<()> {
    append_column(context, table, column)?;
    constraints.iter().try_for_each(|constraint| add_constraint(context, table, constraint))
}

fn drop_column(context: &Context, table: &mut Table, place: usize) -> Result<()> {
    table.primary_key.take_if(|key| key.columns.contains(&place));
    table.indexes.retain(|index| index.positions().all(|position| position != place));
    table.checks.retain(|check| check.columns.iter().all(|(position, _)| *position != place));
    let column = &mut table.columns[place];
    column.dropped = true;
    column.not_null = false;
    column.default = None;
    column.missing = None;
    match column.owned_sequence.take() {
        Some(sequence) => context.transaction()?.drop_sequence(sequence),
        None => Ok(()),
    }
}

/// Stores `new` as the table's definition, and rewrites or validates the rows as needed. `new` has
/// at most one more column than `old`.
fn install(context: &mut Context, old: &Arc<Table>, mut new: Table) -> Result<()> {
    let transaction = context.transaction()?;
    let added = new.columns.get(old.columns.len());
    let default = added.map(|column| column_default(column, &context.style)).transpose()?;
    if new.key_columns() != old.key_columns() || default.as_ref().is_some_and(|d| d.is_volatile()) {
        new.recomputed = default.as_ref().is_some_and(|d| d.is_volatile());
        let extend = |values: &mut Vec<_>| {
            values.extend(default.as_ref().map(|default| default.eval(&[], context)).transpose()?);
            Ok(())
        };
        let new = transaction.rewrite(old, new, extend)?;
        return check_rows(context, old, &new);
    }
    if let Some(default) = default {
        let value = default.eval(&[], context)?;
        let mut bytes = Vec::new();
        row::encode_field(&value, &mut bytes);
        new.columns[old.columns.len()].missing = (!value.is_null()).then_some(bytes);
    }
    let new = Arc::new(new);
    for (place, column) in new.live_columns() {
        let has_no_nulls =
            old.columns.get(place).map_or(column.missing.is_some(), |was| was.not_null);
        if column.not_null && !has_no_nulls {
            check_no_nulls(context, &new, place)?;
        }
    }
    check_rows(context, old, &new)?;
    transaction.alter_and_index(old, new)
}

/// Rewrites the table with the definition `new`, converting the column at `place` to its new type.
fn convert(
    context: &mut Context,
    old: &Arc<Table>,
    new: Table,
    place: usize,
    using: Option<&ast::Expr>,
) -> Result<()> {
    // Some casts depend on the session's time zone.
    let is_zoned = |table: &Table| {
        matches!(table.columns[place].ty, Type::Timestamptz | Type::TimestamptzArray)
    };
    let new = Table { recomputed: using.is_some() || is_zoned(old) != is_zoned(&new), ..new };
    let value = converted(old, place, &new.columns[place], using, &context.style)?;
    let checks = Checks::of(&Arc::new(new.clone()))?;
    let rewritten = context.transaction()?.rewrite(old, new, |values| {
        values[place] = value.eval(values, context)?;
        checks.verify(context, values)
    });
    rewritten.map(drop)
}

/// Validates the existing rows if `new` has a check constraint that `old` lacks.
fn check_rows(context: &mut Context, old: &Table, new: &Arc<Table>) -> Result<()> {
    if new.checks.iter().all(|check| old.checks.contains(check)) {
        return Ok(());
    }
    let checks = Checks::of(new)?;
    let mut rows = context.transaction()?.scan_latest(new);
    let mut values = Vec::new();
    while rows.next_row(&mut values)?.is_some() {
        checks.verify(context, &values).map_err(|error| match &error.constraint {
            Some([schema, table, name]) => {
                let message = format!(
                    "check constraint \"{name}\" of relation \"{table}\" is violated by some row"
                );
                Error::new(error.code, message).constraint(schema, table, name)
            }
            None => error,
        })?;
    }
    Ok(())
}

fn check_no_nulls(context: &Context, table: &Arc<Table>, place: usize) -> Result<()> {
    let wanted = (0..table.columns.len()).map(|each| each == place).collect();
    let mut cursor = context.transaction()?.scan_latest(table).only_columns(wanted);
    let mut values = Vec::new();
    while cursor.next_row(&mut values)?.is_some() {
        if values[place].is_null() {
            let column = &table.columns[place].name;
            let table = &table.name;
            let message =
                format!("column \"{column}\" of relation \"{table}\" contains null values");
            return Err(Error::new(SqlState::NOT_NULL_VIOLATION, message));
        }
    }
    Ok(())
}
