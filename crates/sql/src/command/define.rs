//! Creating, emptying and dropping tables, and dropping databases.

use std::sync::Arc;

use wakeline_catalog::{Column, ColumnDefault, MAX_COLUMNS, Object, PrimaryKey, Sequence, Table};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{NAME_BYTES_MAX, Value};

use crate::ast::{self, QualifiedName};
use crate::bind::{
    creation_name, default_value, duplicate_column, existing_table, open_table, undefined_table,
};
use crate::context::Context;

pub fn create_table(context: &mut Context, create: &ast::CreateTable) -> Result<()> {
    let (transaction, name) = (context.transaction()?, creation_name(context, &create.table)?);
    let database = transaction.database();
    if create.if_not_exists
        && transaction.catalog(|catalog| catalog.relation(database, name)).is_some()
    {
        let message = format!("relation \"{name}\" already exists, skipping");
        context.notice(SqlState::DUPLICATE_TABLE, message);
        return Ok(());
    }
    let mut table = Table {
        rewritten: false,
        id: transaction.new_id()?,
        database,
        name: name.to_owned(),
        space: transaction.new_id()?,
        columns: Vec::new(),
        primary_key: None,
        replica_identity: Default::default(),
    };
    for definition in &create.columns {
        if table.column_named(&definition.name.text).is_some() {
            return Err(duplicate_column(&definition.name));
        }
        append_column(context, &mut table, definition)?;
    }
    create.primary_keys.iter().try_for_each(|key| set_primary_key(&mut table, key))?;
    transaction.create(Object::Table(Arc::new(table)))
}

/// Adds a column to a table's definition, and makes its sequence if it is a serial.
pub(super) fn append_column(
    context: &Context,
    table: &mut Table,
    definition: &ast::ColumnDefinition,
) -> Result<()> {
    if table.columns.len() == MAX_COLUMNS {
        let message = format!("tables can have at most {MAX_COLUMNS} columns");
        return Err(Error::new(SqlState::TOO_MANY_COLUMNS, message));
    }
    let mut column = Column::new(&definition.name.text, definition.ty);
    column.typmod = definition.typmod;
    column.not_null = definition.not_null;
    set_default(context, &mut column, definition.default.as_ref())?;
    if definition.serial {
        let (transaction, database) = (context.transaction()?, table.database);
        let mut name = derived_name(&[&table.name, &column.name], "seq");
        for attempt in 1.. {
            if transaction.catalog(|catalog| catalog.relation(database, &name)).is_none() {
                break;
            }
            name = derived_name(&[&table.name, &column.name], &format!("seq{attempt}"));
        }
        let (id, counter) = (transaction.new_id()?, transaction.new_id()?);
        let sequence = Sequence { id, database, name, counter, ty: column.ty };
        transaction.create(Object::Sequence(Arc::new(sequence)))?;
        (column.default, column.owned_sequence) = (Some(ColumnDefault::Sequence(id)), Some(id));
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
        Ok(match default_value(&default.expr, column, &context.style)?.as_constant() {
            // The text is read again by each session, and must not depend on its time zone.
            Some(at @ Value::Timestamptz(_)) => format!("'{}'", at.to_text(&context.style)),
            _ => default.text.clone(),
        })
    };
    column.default = default.map(text).transpose()?.map(ColumnDefault::Expression);
    Ok(())
}

pub(super) fn set_primary_key(table: &mut Table, key: &ast::PrimaryKey) -> Result<()> {
    if table.primary_key.is_some() {
        let message = format!("multiple primary keys for table \"{}\" are not allowed", table.name);
        return Err(Error::new(SqlState::INVALID_TABLE_DEFINITION, message));
    }
    let mut columns = Vec::new();
    for ast::Name { text, at } in &key.columns {
        let fault = |code, what| at.mark(Error::new(code, format!("column \"{text}\" {what}")));
        let missing = || fault(SqlState::UNDEFINED_COLUMN, "named in key does not exist");
        let (place, _) = table.column_named(text).ok_or_else(missing)?;
        if columns.contains(&place) {
            return Err(fault(
                SqlState::DUPLICATE_COLUMN,
                "appears twice in primary key constraint",
            ));
        }
        if !table.columns[place].ty.is_comparable() {
            return Err(fault(SqlState::UNDEFINED_OBJECT, "is of a type that has no order"));
        }
        table.columns[place].not_null = true;
        columns.push(place);
    }
    let name = key.name.clone().unwrap_or_else(|| derived_name(&[&table.name], "pkey"));
    table.primary_key = Some(PrimaryKey { name, columns });
    Ok(())
}

/// Joins names and a suffix with underscores, shortening the longest name until the whole fits.
fn derived_name(names: &[&str], suffix: &str) -> String {
    let mut names: Vec<String> = names.iter().map(|name| (*name).to_owned()).collect();
    while names.iter().map(|name| name.len() + 1).sum::<usize>() + suffix.len() > NAME_BYTES_MAX {
        names.iter_mut().max_by_key(|name| name.len()).and_then(String::pop);
    }
    format!("{}_{suffix}", names.join("_"))
}

pub fn drop_tables(context: &mut Context, names: &[QualifiedName], if_exists: bool) -> Result<()> {
    let mut tables = Vec::new();
    for name in names {
        match open_table(context, name, LockMode::AccessExclusive)? {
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
    let tables = names.iter().map(|name| existing_table(context, name, LockMode::AccessExclusive));
    let tables = distinct(tables.collect::<Result<_>>()?);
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
    if context.transaction()?.drop_database(name, force)? {
        return Ok(());
    }
    let message = format!("database \"{name}\" does not exist");
    skip_or_fail(context, if_exists, Error::new(SqlState::INVALID_CATALOG_NAME, message))
}

/// Under `IF EXISTS`, the error for something missing is only a notice.
pub(super) fn skip_or_fail(context: &mut Context, if_exists: bool, missing: Error) -> Result<()> {
    if !if_exists {
        return Err(missing);
    }
    context.notice(SqlState::SUCCESSFUL_COMPLETION, format!("{}, skipping", missing.message));
    Ok(())
}
