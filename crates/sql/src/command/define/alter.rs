//! `ALTER TABLE`.
//!
//! Rows are stored by primary key, so adding or dropping that key rewrites the table. So does adding a
//! generated column or one with a volatile default, or changing a column's type. Every other action
//! changes only the catalog.

use std::sync::Arc;

use wakeline_catalog::{Address, Check, Object, Part, Table};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::row;

use super::lookup::place_of;
use super::{
    alter_column, columns, constraints, drop_all, fail, indexes, naming, rename, replica_identity,
    skip_existing, skip_or_fail, views,
};
use crate::access::Need;
use crate::ast::{AlterAction, ColumnChange, ObjectChange, ObjectKind, QualifiedName};
use crate::bind::{column_default, open_in_mode, open_table, undefined_table};
use crate::command::ownership::give_table;
use crate::context::Context;
use crate::rules::{self, TableRules};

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
        match (open_in_mode(context, name, LockMode::AccessExclusive, Need::Ownership)?, action) {
            (None, _) => {
                return skip_or_fail(context, if_exists, undefined_table("relation", name));
            }
            (Some(Object::View(_) | Object::Sequence(_)), AlterAction::Owner(role)) => {
                rename::alter(
                    context,
                    ObjectKind::Table,
                    name,
                    false,
                    &ObjectChange::Owner(role.clone()),
                )?;
            }
            (Some(Object::View(mut view)), AlterAction::Options(change)) => {
                indexes::edit_options(&mut Arc::make_mut(&mut view).options, change);
                context.transaction()?.alter(Object::View(view))?;
            }
            _ => {
                let table = open_table(context, name, LockMode::AccessExclusive)?;
                table.map_or(Ok(()), |table| apply(context, &table, action))?;
            }
        }
    }
    Ok(())
}

fn apply(context: &mut Context, old: &Arc<Table>, action: &AlterAction) -> Result<()> {
    let address = |part| [Address { object: old.id, part }];
    let mut table = Table::clone(old);
    match action {
        AlterAction::AddColumn { column, constraints, if_not_exists } => {
            if let Err(taken) = require_no_column(&Object::Table(old.clone()), &column.name.text) {
                return skip_existing(context, *if_not_exists, taken);
            }
            columns::append(context, &mut table, column)?;
            columns::finish(context, &mut table, column)?;
            constraints
                .iter()
                .try_for_each(|it| constraints::add(context, &mut table, it, true))?;
            let readers = views::readers_of(context, old.id)?;
            install(context, old, table)?;
            return views::require_same_meaning(context, &readers);
        }
        AlterAction::DropColumn { column, if_exists, cascade } => {
            return match place_of(old, column) {
                Ok(place) => drop_all(context, &address(Part::Column(place)), *cascade),
                Err(missing) => skip_or_fail(context, *if_exists, missing),
            };
        }
        AlterAction::Column(column, ColumnChange::Type { ty, collation, using }) => {
            return alter_column::change_type(
                context,
                old,
                place_of(old, column)?,
                (ty, collation.as_ref()),
                using.as_ref(),
            );
        }
        AlterAction::Column(column, change) => {
            return alter_column::change(context, old, place_of(old, column)?, change);
        }
        AlterAction::AddConstraint(constraint) => {
            constraints::add(context, &mut table, constraint, true)?
        }
        AlterAction::DropConstraint { name, if_exists, cascade } => {
            return match constraints::find(old, name) {
                Ok(Part::Column(place)) => {
                    alter_column::change(context, old, place, &ColumnChange::NotNull(false))
                }
                Ok(part) => drop_all(context, &address(part), *cascade),
                Err(missing) => skip_or_fail(context, *if_exists, missing),
            };
        }
        AlterAction::RenameConstraint { name, to } => {
            let part = constraints::find(old, name)?;
            naming::require_free(old, to)?;
            constraints::rename(&mut table, part, to);
        }
        AlterAction::ValidateConstraint(name) => {
            if matches!(constraints::find(old, name)?, Part::Index(_)) {
                let message = format!(
                    "constraint \"{name}\" of relation \"{}\" cannot be validated",
                    old.name
                );
                return fail(SqlState::WRONG_OBJECT_TYPE, message);
            }
            table
                .checks
                .iter_mut()
                .filter(|it| it.name == *name)
                .for_each(|it| it.not_valid = false);
            table
                .foreign_keys
                .iter_mut()
                .filter(|it| it.name == *name)
                .for_each(|it| it.not_valid = false);
        }
        AlterAction::SetDeferral { constraint, deferral } => {
            constraints::find(old, constraint)?;
            let Some(key) = table.foreign_keys.iter_mut().find(|key| key.name == *constraint)
            else {
                let message = format!(
                    "constraint \"{constraint}\" of relation \"{}\" is not a foreign key constraint",
                    old.name
                );
                return fail(SqlState::WRONG_OBJECT_TYPE, message);
            };
            key.deferral = *deferral;
        }
        AlterAction::ReplicaIdentity(identity) => table.replica_identity = *identity,
        AlterAction::ReplicaIdentityIndex(index) => {
            table.replica_identity = replica_identity::using_index(context, old, index)?;
        }
        AlterAction::Options(change) => indexes::edit_options(&mut table.options, change),
        AlterAction::EnableTriggers(enabled) => {
            if !context.catalog(|it| it.children_of(old)).is_empty() || !old.foreign_keys.is_empty()
            {
                context.require_superuser("to switch the checks of foreign keys on or off")?;
                table.skips_foreign_keys = !enabled;
            }
            table.skips_foreign_keys &= !enabled;
        }
        AlterAction::Owner(role) => give_table(context, &mut table, role)?,
        AlterAction::Tuning(column) => {
            column.iter().try_for_each(|it| place_of(old, it).map(drop))?
        }
    }
    install(context, old, table)
}

pub fn require_no_column(relation: &Object, name: &str) -> Result<()> {
    if relation.columns().iter().all(|column| column.dropped || column.name != name) {
        return Ok(());
    }
    fail(
        SqlState::DUPLICATE_COLUMN,
        format!("column \"{name}\" of relation \"{}\" already exists", relation.name()),
    )
}

/// Stores `new` as the table's definition, and rewrites or validates the rows as needed. `new` has at
/// most one more column than `old`.
pub fn install(context: &mut Context, old: &Arc<Table>, mut new: Table) -> Result<()> {
    if new == **old {
        return Ok(());
    }
    naming::number_clashing_not_nulls(context, &mut new);
    let transaction = context.transaction()?;
    let added = new.columns.get(old.columns.len());
    let default = added.map(|column| column_default(context, column)).transpose()?;
    let is_regenerated = |(place, column): (usize, &wakeline_catalog::Column)| {
        column.generated.is_some()
            && old.columns.get(place).is_none_or(|was| was.generated != column.generated)
    };
    let recomputed = new.live_columns().any(is_regenerated)
        || default.as_ref().is_some_and(|it| it.is_volatile());
    if recomputed || new.key_columns() != old.key_columns() {
        let rules = TableRules::bind(context, &Arc::new(new.clone()))?;
        let new = transaction.rewrite(old, Table { recomputed, ..new }, |values| {
            values.extend(default.as_ref().map(|default| default.eval(&[], context)).transpose()?);
            if recomputed { rules.derive(context, None, values) } else { Ok(()) }
        })?;
        check_rows(context, old, &new)?;
        return check_new_keys(context, old, &new);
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
    transaction.alter_and_index(old, new.clone())?;
    check_new_keys(context, old, &new)
}

fn check_new_keys(context: &mut Context, old: &Table, new: &Table) -> Result<()> {
    let was_valid = |id| old.foreign_keys.iter().any(|key| key.id == id && !key.not_valid);
    let mut due = new.foreign_keys.iter().filter(|key| !key.not_valid && !was_valid(key.id));
    due.try_for_each(|key| rules::validate(context, new.id, key.id))
}

/// Validates the existing rows against the checks, and the domain of a column, that `old` lacked.
fn check_rows(context: &mut Context, old: &Table, new: &Arc<Table>) -> Result<()> {
    let was_valid = |id| old.checks.iter().any(|check| check.id == id && !check.not_valid);
    let is_due = |check: &&Check| !check.not_valid && !was_valid(check.id);
    let mut due =
        Table { checks: new.checks.iter().filter(is_due).cloned().collect(), ..Table::clone(new) };
    for column in &mut due.columns[..old.columns.len()] {
        (column.domain, column.generated) = (None, None);
    }
    if due.checks.is_empty() && due.columns.iter().all(|column| column.domain.is_none()) {
        return Ok(());
    }
    let rules = TableRules::bind(context, &Arc::new(due))?;
    let mut rows = context.transaction()?.scan_latest(new);
    let mut values = Vec::new();
    while rows.next_row(&mut values)?.is_some() {
        rules.complete(context, None, &mut values).map_err(|error| match &error.constraint {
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
            let (column, table) = (&table.columns[place].name, &table.name);
            let message =
                format!("column \"{column}\" of relation \"{table}\" contains null values");
            return fail(SqlState::NOT_NULL_VIOLATION, message);
        }
    }
    Ok(())
}
