//! Finding relations by name.
//!
//! `pg_catalog` holds the system views, and is searched before the schemas of `search_path`.

use std::sync::Arc;

use wakeline_catalog::{Object, Privileges, Sequence, Table, UserView, is_temporary};
use wakeline_engine::{LockMode, Transaction};
use wakeline_types::{Error, Result, SqlState};

use super::nesting::Reader;
use crate::access::Need;
use crate::ast::{Locate, QualifiedName};
use crate::context::Context;
use crate::dictionary::PG_CATALOG;
use crate::views::{self, SystemView};

pub enum Relation {
    Table(Arc<Table>),
    Sequence(Arc<Sequence>),
    View(Arc<UserView>),
    System(&'static SystemView),
}

fn system_view(name: &QualifiedName) -> Option<&'static SystemView> {
    views::find(name.schema.as_deref().unwrap_or(PG_CATALOG), &name.name)
}

/// Checks the permission `need` on the relation `name`, and opens it with `open`, which may lock
/// it. The result is a table or a sequence. The name of an index finds the index's table.
pub fn open_object_for(
    context: &Context,
    name: &QualifiedName,
    need: Need,
    open: impl Fn(&Transaction, &str, &str) -> Result<Option<Object>>,
) -> Result<Option<Object>> {
    if system_view(name).is_some() {
        let message = format!("\"{}\" is a system view, and can only be read", name.name);
        return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
    }
    let transaction = context.transaction()?;
    let checked = !context.authority().superuser;
    for schema in context.schemas_for(name) {
        if is_temporary(&schema) && context.temporary_schema().as_ref() != Some(&schema) {
            let message = "cannot access temporary tables of other sessions";
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        // Check before locking, so that no session queues behind a role that will be refused.
        if checked {
            context.require_on_schema(context.current_user(), &schema, Privileges::USAGE)?;
            let seen =
                context.catalog(|it| it.relation(transaction.database(), &schema, &name.name));
            seen.map_or(Ok(()), |object| context.require(&object, need))?;
        }
        if let Some(object) = open(&transaction, &schema, &name.name)? {
            return context.require(&object, need).map(|()| Some(object));
        }
    }
    Ok(None)
}

/// Locks a table that the user must own. Returns `None` if it does not exist.
pub fn open_table(
    context: &Context,
    name: &QualifiedName,
    mode: LockMode,
) -> Result<Option<Arc<Table>>> {
    open_table_for(context, name, mode, Need::Ownership)
}

pub fn open_table_for(
    context: &Context,
    name: &QualifiedName,
    mode: LockMode,
    need: Need,
) -> Result<Option<Arc<Table>>> {
    let found = open_in_mode(context, name, mode, need)?;
    found.map(|object| require_table(object, name)).transpose()
}

pub fn open_in_mode(
    context: &Context,
    name: &QualifiedName,
    mode: LockMode,
    need: Need,
) -> Result<Option<Object>> {
    open_object_for(context, name, need, |transaction, schema, name| {
        transaction.open(schema, name, mode)
    })
}

/// Fails unless `name` named a table. The name of an index also finds a table, but is refused.
fn require_table(object: Object, name: &QualifiedName) -> Result<Arc<Table>> {
    match object {
        Object::Table(table) if table.name == name.name => Ok(table),
        _ => Err(Error::new(
            SqlState::WRONG_OBJECT_TYPE,
            format!("\"{}\" is not a table", name.name),
        )),
    }
}

/// Locks a table on which the user must have at least one of the privileges in `any`.
pub fn usable_table(
    context: &Context,
    name: &QualifiedName,
    mode: LockMode,
    any: Privileges,
) -> Result<Arc<Table>> {
    match open_in_mode(context, name, mode, Need::Any(any))? {
        Some(Object::View(_)) if mode == LockMode::RowExclusive => {
            Err(Error::unsupported("changing rows through a view").hint("Change its table."))
        }
        Some(object) => require_table(object, name),
        None => Err(undefined_table("relation", name)),
    }
}

/// Opens a table whose rows the user will read.
pub fn readable_table(context: &Context, name: &QualifiedName) -> Result<Arc<Table>> {
    let need = Need::Any(Privileges::SELECT);
    let found = open_object_for(context, name, need, Transaction::open_to_read)?;
    require_table(found.ok_or_else(|| undefined_table("relation", name))?, name)
}

/// Locks a table that must exist, and that the user must own.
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

pub(super) fn read_relation(
    context: &Context,
    name: &QualifiedName,
    reader: Reader,
    locks_rows: bool,
) -> Result<Relation> {
    if let Some(view) = system_view(name) {
        return views::require_readable(context, view.name).map(|()| Relation::System(view));
    }
    let mode = LockMode::AccessShare;
    let open_to_read = |transaction: &Transaction, schema: &str, name: &str| match locks_rows {
        true => transaction.open(schema, name, LockMode::RowShare),
        false => transaction.open_to_read(schema, name),
    };
    let found = match (reader, &name.schema) {
        (Reader::Role(role), Some(schema)) => {
            let found = open_to_read(&*context.transaction()?, schema, &name.name)?;
            let require = |it: &Object| context.require_of(role, it, Need::Any(Privileges::SELECT));
            found.iter().try_for_each(require).map(|()| found)
        }
        (Reader::Nobody, Some(schema)) if schema != crate::context::OWN_TEMPORARY => {
            context.transaction()?.open(schema, &name.name, mode)
        }
        (Reader::Nobody, _) => open_in_mode(context, name, mode, Need::SchemaUsage),
        _ => open_object_for(context, name, Need::Any(Privileges::SELECT), open_to_read),
    };
    match found.at(name.at)? {
        Some(Object::Sequence(sequence)) => Ok(Relation::Sequence(sequence)),
        Some(Object::View(view)) => Ok(Relation::View(view)),
        Some(object) => require_table(object, name).map(Relation::Table).at(name.at),
        None => Err(undefined_table("relation", name)).at(name.at),
    }
}

/// The schema in which to create the relation `name`. The user must have `CREATE` on it.
pub fn creation_schema(context: &Context, name: &QualifiedName) -> Result<String> {
    let transaction = context.transaction()?;
    let exists = |schema: &String| {
        transaction.catalog(|catalog| catalog.has_schema(transaction.database(), schema))
    };
    let candidates = name.schema.clone().map_or_else(|| context.search_path(), |it| vec![it]);
    let found = candidates.into_iter().filter(|schema| !is_temporary(schema)).find(exists);
    if let Some(schema) = &found {
        context.require_on_schema(context.current_user(), schema, Privileges::CREATE).at(name.at)?;
    }
    found.ok_or_else(|| {
        name.at.mark(match name.schema.as_deref() {
            Some("pg_catalog" | "information_schema") => Error::new(
                SqlState::INSUFFICIENT_PRIVILEGE,
                format!("permission denied to create \"{name}\""),
            ),
            Some(schema) => wakeline_engine::undefined_schema(schema),
            None => Error::new(
                SqlState::INVALID_SCHEMA_NAME,
                "no schema has been selected to create in",
            ),
        })
    })
}
