//! Creating and altering domains.

use std::sync::Arc;

use wakeline_catalog::{Check, Column, Domain, Object, TypeDefinition, TypeKind};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};

use super::columns::stored_column;
use super::constraints::insert_check;
use super::enums::create_type;
use super::rename::users_of;
use super::{fail, lookup, skip_or_fail};
use crate::ast::{
    AlterAction, ColumnChange, ColumnDefinition, Constraint, ObjectKind, QualifiedName, Rule,
    ValueSource,
};
use crate::bind::{RowExpression, domain_table, set_default};
use crate::context::Context;
use crate::rules::DomainRules;

pub fn create(
    context: &mut Context,
    name: &QualifiedName,
    value: &ColumnDefinition,
    constraints: &[Constraint],
) -> Result<()> {
    create_type(context, name, |context| {
        let column = stored_column(context, "value", &value.ty, value.collation.as_ref())?;
        let column = Column {
            not_null: value.not_null,
            not_null_name: value.not_null_name.clone(),
            ..column
        };
        let mut domain = Domain { value: column, checks: Vec::new() };
        match &value.source {
            Some(ValueSource::Default(default)) => {
                set_default(context, &mut domain.value, Some(default))?
            }
            Some(_) => {
                return fail(SqlState::SYNTAX_ERROR, "a domain can have only a plain default");
            }
            None => {}
        }
        constraints.iter().try_for_each(|it| add(context, &name.name, &mut domain, it))?;
        Ok(TypeKind::Domain(domain.into()))
    })
}

fn add(
    context: &Context,
    domain_name: &str,
    domain: &mut Domain,
    constraint: &Constraint,
) -> Result<()> {
    let expr = match &constraint.rule {
        Rule::Check(expr) => expr,
        Rule::NotNull(_) => {
            (domain.value.not_null, domain.value.not_null_name) = (true, constraint.name.clone());
            return Ok(());
        }
        _ => {
            return fail(
                SqlState::SYNTAX_ERROR,
                "a domain can have only CHECK and NOT NULL constraints",
            );
        }
    };
    let is_taken = |name: &String| domain.checks.iter().any(|check| check.name == *name);
    let suffixes =
        std::iter::once("check".to_owned()).chain((1_u32..).map(|it| format!("check{it}")));
    let mut derived =
        suffixes.map(|suffix| wakeline_catalog::derived_name(&[domain_name], &suffix));
    let name =
        constraint.name.clone().or_else(|| derived.find(|it| !is_taken(it))).unwrap_or_default();
    if is_taken(&name) {
        let message = format!("constraint \"{name}\" for domain \"{domain_name}\" already exists");
        return fail(SqlState::DUPLICATE_OBJECT, message);
    }
    let condition = RowExpression::check(&domain_table(&domain.value)).formula(context, expr)?;
    let id = context.transaction()?.new_id()?;
    insert_check(
        &mut domain.checks,
        Check { id, name, condition, not_valid: constraint.not_valid },
    );
    Ok(())
}

pub fn alter(context: &mut Context, name: &QualifiedName, action: &AlterAction) -> Result<()> {
    let found = lookup::existing(context, ObjectKind::Domain, name, LockMode::AccessExclusive)?;
    let Some(mut ty) = found.object.into_type() else { return Ok(()) };
    let TypeDefinition { name, kind: TypeKind::Domain(domain), .. } = Arc::make_mut(&mut ty) else {
        return Ok(());
    };
    let find = |domain: &Domain, wanted: &str| {
        let message = format!("constraint \"{wanted}\" of domain \"{name}\" does not exist");
        let place = domain.checks.iter().position(|check| check.name == wanted);
        place.ok_or_else(|| Error::new(SqlState::UNDEFINED_OBJECT, message))
    };
    let mut is_stricter = false;
    match action {
        AlterAction::Column(_, ColumnChange::Default(default)) => {
            set_default(context, &mut domain.value, default.as_ref())?
        }
        AlterAction::Column(_, ColumnChange::NotNull(not_null)) => {
            (domain.value.not_null, is_stricter) = (*not_null, *not_null)
        }
        AlterAction::AddConstraint(constraint) => {
            add(context, name, domain, constraint)?;
            is_stricter = !constraint.not_valid;
        }
        AlterAction::DropConstraint { name: wanted, .. }
            if domain.not_null_name(name).as_ref() == Some(wanted) =>
        {
            domain.value.not_null = false;
        }
        AlterAction::DropConstraint { name, if_exists, .. } => match find(domain, name) {
            Ok(place) => _ = domain.checks.remove(place),
            Err(missing) => return skip_or_fail(context, *if_exists, missing),
        },
        AlterAction::RenameConstraint { name: from, to } => {
            if find(domain, to).is_ok() {
                return fail(
                    SqlState::DUPLICATE_OBJECT,
                    format!("constraint \"{to}\" for domain {name} already exists"),
                );
            }
            let check = domain.checks.remove(find(domain, from)?);
            insert_check(&mut domain.checks, Check { name: to.clone(), ..check });
        }
        AlterAction::ValidateConstraint(name) => {
            let place = find(domain, name)?;
            (domain.checks[place].not_valid, is_stricter) = (false, true);
        }
        _ => return Err(Error::unsupported("this change to a domain")),
    }
    // The lock on each table keeps out the writers that have bound the old constraints.
    let transaction = context.transaction()?;
    let users = users_of(context, &[ty.id], LockMode::Share)?;
    transaction.alter(Object::Type(ty.clone()))?;
    let tables = users.into_values().filter_map(Object::into_table).filter(|_| is_stricter);
    tables.into_iter().try_for_each(|table| check_values(context, &ty, &table))
}

/// Fails unless the table's values of the domain `ty` meet its valid constraints.
fn check_values(
    context: &mut Context,
    ty: &TypeDefinition,
    table: &Arc<wakeline_catalog::Table>,
) -> Result<()> {
    let rules = DomainRules::bind(context, ty.reference())?.only_valid();
    for (place, column) in table.live_columns() {
        if context.catalog(|it| it.domains_of(column))?.iter().all(|domain| domain.id != ty.id) {
            continue;
        }
        let mut rows = context.transaction()?.scan_latest(table);
        let mut values = Vec::new();
        while rows.next_row(&mut values)?.is_some() {
            rules.verify(context, &values[place]).map_err(|error| {
                let what = match error.code {
                    SqlState::NOT_NULL_VIOLATION => "null values",
                    SqlState::CHECK_VIOLATION => "values that violate the new constraint",
                    _ => return error,
                };
                Error::new(
                    error.code,
                    format!(
                        "column \"{}\" of table \"{}\" contains {what}",
                        column.name, table.name
                    ),
                )
            })?;
        }
    }
    Ok(())
}
