//! Finding relations by name.
//!
//! There are two schemas: `pg_catalog` holds the system views, and `public` all else.

use std::sync::Arc;

use wakeline_catalog::{Object, Table};
use wakeline_engine::{LockMode, Transaction};
use wakeline_types::{Error, Result, SqlState};

use crate::ast::{Locate, QualifiedName};
use crate::context::Context;
use crate::views::{self, SystemView};

pub enum Relation {
    Table(Arc<Table>),
    View(&'static SystemView),
}

pub fn check_schema(schema: Option<&str>) -> Result<()> {
    match schema {
        None | Some("public" | "pg_catalog") => Ok(()),
        Some("information_schema") => Err(Error::unsupported("information_schema")),
        Some(other) => Err(Error::new(
            SqlState::INVALID_SCHEMA_NAME,
            format!("schema \"{other}\" does not exist"),
        )),
    }
}

fn system_view(name: &QualifiedName) -> Option<&'static SystemView> {
    let in_catalog = name.schema.as_deref().is_none_or(|schema| schema == "pg_catalog");
    views::find(&name.name).filter(|_| in_catalog)
}

fn is_in_public(context: &Context, name: &QualifiedName) -> bool {
    name.schema.as_deref().map_or_else(|| context.searches_public(), |schema| schema == "public")
}

/// Finds a table or a sequence, and locks it as `open` does.
pub fn open_object(
    context: &Context,
    name: &QualifiedName,
    open: impl FnOnce(&Transaction, &str) -> Result<Option<Object>>,
) -> Result<Option<Object>> {
    if system_view(name).is_some() {
        let message = format!("\"{}\" is a system view, and can only be read", name.name);
        return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
    }
    if is_in_public(context, name) { open(&*context.transaction()?, &name.name) } else { Ok(None) }
}

pub fn open_table(
    context: &Context,
    name: &QualifiedName,
    mode: LockMode,
) -> Result<Option<Arc<Table>>> {
    match open_object(context, name, |transaction, name| transaction.open(name, mode))? {
        None => Ok(None),
        Some(Object::Table(table)) => Ok(Some(table)),
        Some(_) => Err(Error::new(
            SqlState::WRONG_OBJECT_TYPE,
            format!("\"{}\" is not a table", name.name),
        )),
    }
}

pub fn existing_table(
    context: &Context,
    name: &QualifiedName,
    mode: LockMode,
) -> Result<Arc<Table>> {
    open_table(context, name, mode)?.ok_or_else(|| undefined_table("relation", name))
}

pub fn undefined_table(noun: &str, name: &QualifiedName) -> Error {
    let error = Error::new(SqlState::UNDEFINED_TABLE, format!("{noun} \"{name}\" does not exist"));
    let is_system =
        name.name.starts_with("pg_") || name.schema.as_deref() == Some("information_schema");
    if is_system { error.hint("Only some of PostgreSQL's system views exist here.") } else { error }
}

pub(super) fn read_relation(context: &Context, name: &QualifiedName) -> Result<Relation> {
    match system_view(name) {
        Some(view) => Ok(Relation::View(view)),
        None => {
            existing_table(context, name, LockMode::AccessShare).map(Relation::Table).at(name.at)
        }
    }
}

pub(super) fn write_table(context: &Context, name: &QualifiedName) -> Result<Arc<Table>> {
    existing_table(context, name, LockMode::RowExclusive).at(name.at)
}

/// The name of a table about to be made, which must be in `public`.
pub fn creation_name<'a>(context: &Context, name: &'a QualifiedName) -> Result<&'a str> {
    check_schema(name.schema.as_deref()).at(name.at)?;
    let (code, message) = match &name.schema {
        _ if is_in_public(context, name) => return Ok(&name.name),
        Some(_) => {
            (SqlState::INSUFFICIENT_PRIVILEGE, format!("permission denied to create \"{name}\""))
        }
        None => (SqlState::INVALID_SCHEMA_NAME, "no schema has been selected to create in".into()),
    };
    Err(name.at.mark(Error::new(code, message)))
}
