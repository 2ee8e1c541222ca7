//! Creating, emptying and dropping tables, and dropping databases.

use std::sync::Arc;

use wakeline_catalog::{Column, ColumnDefault, MAX_COLUMNS, Object, Privileges, Securable, Table};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Value, quote_literal};

use super::constraints::{add_constraint, unused_name};
use super::objects::create_sequence;
use crate::access::Need;
use crate::ast::{self, QualifiedName};
use crate::bind::{
    creation_schema, default_value, duplicate_column, open_table_for, undefined_table,
    usable_table, with_literals_fixed,
};
use crate::context::Context;

pub fn create_table(context: &mut Context, create: &ast::CreateTable) -> Result<()> {
    let Some(mut table) = blank_table(context, &create.table, create.if_not_exists)? else {
        return Ok(());
    };
    table.options.clone_from(&create.options);
    create
        .columns
        .iter()
        .try_for_each(|definition| append_column(context, &mut table, definition))?;
    // Add the primary key first, and skip any unnamed unique constraint on the same columns.
    let (keys, others): (Vec<_>, Vec<_>) =
        create.constraints.iter().partition(|each| matches!(each.rule, ast::Rule::PrimaryKey(_)));
    for constraint in
        keys.into_iter().chain(others.into_iter().filter(|each| !repeats_key(create, each)))
    {
        add_constraint(context, &mut table, constraint)?;
    }
    context.transaction()?.create(Object::Table(Arc::new(table)))
}

fn repeats_key(create: &ast::CreateTable, constraint: &ast::Constraint) -> bool {
    let ast::Rule::Unique(unique) = &constraint.rule else { return false };
    let same = |key: &[ast::Name]| {
        key.iter().map(|name| &name.text).eq(unique.iter().map(|name| &name.text))
    };
    constraint.name.is_none()
        && create
            .constraints
            .iter()
            .any(|each| matches!(&each.rule, ast::Rule::PrimaryKey(key) if same(key)))
}

/// A new table with no columns, not yet in the catalog. Returns `None` if `IF NOT EXISTS` applies.
pub(super) fn blank_table(
    context: &mut Context,
    name: &QualifiedName,
    if_not_exists: bool,
) -> Result<Option<Table>> {
    let transaction = context.transaction()?;
    let schema = creation_schema(context, name)?;
    if if_not_exists && skips_existing(context, &schema, &name.name)? {
        return Ok(None);
    }
    let id = transaction.new_id()?;
    let space = transaction.new_id()?;
    let owner = super::roles::hold(context, &ast::RoleName::CurrentUser)?;
    let acl = context.initial_acl(Securable::Table, owner, Some(&schema));
    Ok(Some(Table {
        owner,
        acl,
        ..Table::new(id, transaction.database(), &schema, &name.name, space)
    }))
}

/// For `IF NOT EXISTS`: returns whether the relation exists, and raises a notice if it does.
pub(super) fn skips_existing(context: &mut Context, schema: &str, name: &str) -> Result<bool> {
    let transaction = context.transaction()?;
    let exists = transaction
        .catalog(|catalog| catalog.relation(transaction.database(), schema, name))
        .is_some();
    if exists {
        context.notice(
            SqlState::DUPLICATE_TABLE,
            format!("relation \"{name}\" already exists, skipping"),
        );
    }
    Ok(exists)
}

/// Adds a column to a table's definition, and creates the sequence of a serial or identity column.
pub(super) fn append_column(
    context: &Context,
    table: &mut Table,
    definition: &ast::ColumnDefinition,
) -> Result<()> {
    if table.column_named(&definition.name.text).is_some() {
        return Err(duplicate_column(&definition.name));
    }
    if table.columns.len() == MAX_COLUMNS {
        let message = format!("tables can have at most {MAX_COLUMNS} columns");
        return Err(Error::new(SqlState::TOO_MANY_COLUMNS, message));
    }
    let mut column = Column::new(&definition.name.text, definition.ty);
    column.typmod = definition.typmod;
    column.not_null = definition.not_null;
    set_default(context, &mut column, definition.default.as_ref())?;
    if definition.serial || definition.identity.is_some() {
        let name = unused_name(context, table, &[&column.name], "seq")?;
        let by_default = ast::SequenceOptions::default();
        let options = definition.identity.as_ref().map_or(&by_default, |(_, options)| options);
        let id = create_sequence(context, table.owner, &table.schema, &name, column.ty, options)?;
        column.identity = definition.identity.as_ref().map(|(kind, _)| *kind);
        column.default = Some(ColumnDefault::Sequence(id));
        column.owned_sequence = Some(id);
    }
    table.columns.push(column);
    Ok(())
}

pub(super) fn set_default(
    context: &Context,
    column: &mut Column,
    default: Option<&ast::DefaultExpr>,
) -> Result<()> {
    let text = |default: &ast::DefaultExpr| {
        // Store a constant `timestamptz` as a bare literal, so that output plugins show it as
        // PostgreSQL does.
        let bound = default_value(&default.expr, column, &context.style)?;
        if let Some(at @ Value::Timestamptz(_)) = bound.as_constant() {
            return Ok(quote_literal(&at.to_text(&Style::default())));
        }
        match pinned_sequence(context, &default.expr)? {
            Some(call) => Ok(call),
            None => with_literals_fixed(&default.text, None, column.ty, &context.style),
        }
    };
    column.default = default.map(text).transpose()?.map(ColumnDefault::Expression);
    Ok(())
}

/// If `default` is `nextval('name')`, returns the call with the name qualified by its schema. The
/// `search_path` of a later writer then cannot select another sequence.
fn pinned_sequence(context: &Context, default: &ast::Expr) -> Result<Option<String>> {
    use ast::ExprKind::{Call, Cast, Literal};
    let Call(call) = &default.kind else { return Ok(None) };
    let ("nextval", [(_, argument)]) = (call.function.name.as_str(), &call.arguments[..]) else {
        return Ok(None);
    };
    let argument = if let Cast(inner, ..) = &argument.kind { inner } else { argument };
    let Literal(name @ Value::Text(_)) = &argument.kind else { return Ok(None) };
    let sequence = crate::functions::find_sequence(context, name)?;
    let [schema, name] = [&sequence.schema, &sequence.name]
        .map(|part| wakeline_value::quote_identifier(part).replace('\'', "''"));
    Ok(Some(format!("nextval('{schema}.{name}')")))
}

pub fn drop_tables(context: &mut Context, names: &[QualifiedName], if_exists: bool) -> Result<()> {
    let mut tables = Vec::new();
    for name in names {
        match open_table_for(context, name, LockMode::AccessExclusive, Need::Drop)? {
            Some(table) => tables.push(table),
            None => skip_or_fail(context, if_exists, undefined_table("table", name))?,
        }
    }
    let transaction = context.transaction()?;
    distinct(tables).iter().try_for_each(|table| transaction.drop_table(table))
}

pub fn truncate(
    context: &Context,
    names: &[QualifiedName],
    restart_identity: bool,
    cascade: bool,
) -> Result<()> {
    let tables = names
        .iter()
        .map(|name| usable_table(context, name, LockMode::AccessExclusive, Privileges::TRUNCATE));
    let tables = distinct(tables.collect::<Result<_>>()?);
    for table in tables.iter().filter(|_| restart_identity) {
        if table.columns.iter().any(|column| column.owned_sequence.is_some()) {
            context.require(&Object::Table(table.clone()), Need::Ownership)?;
        }
    }
    context.transaction()?.truncate(&tables, restart_identity, cascade)
}

fn distinct(mut tables: Vec<Arc<Table>>) -> Vec<Arc<Table>> {
    let mut seen = std::collections::HashSet::new();
    tables.retain(|table| seen.insert(table.id));
    tables
}

pub fn drop_database(
    context: &mut Context,
    name: &str,
    if_exists: bool,
    force: bool,
) -> Result<()> {
    if let Some(database) = context.catalog(|catalog| catalog.database_named(name)) {
        context.authority().require_owner(database.owner, Securable::Database, name)?;
        for backend in context.engine.backends().list().iter().filter(|_| force) {
            if backend.activity().database == Some(database.id) {
                context.require_may_signal(backend, "to terminate process")?;
            }
        }
        if context.transaction()?.drop_database(name, force)? {
            return Ok(());
        }
    }
    let message = format!("database \"{name}\" does not exist");
    skip_or_fail(context, if_exists, Error::new(SqlState::INVALID_CATALOG_NAME, message))
}

/// Returns the error `missing`, or under `IF EXISTS` reports it as a notice instead.
pub(super) fn skip_or_fail(context: &mut Context, if_exists: bool, missing: Error) -> Result<()> {
    if !if_exists {
        return Err(missing);
    }
    context.notice(SqlState::SUCCESSFUL_COMPLETION, format!("{}, skipping", missing.message));
    Ok(())
}
