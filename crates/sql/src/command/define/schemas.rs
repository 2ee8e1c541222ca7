//! Creating and dropping schemas.

use std::sync::Arc;

use wakeline_catalog::{
    Address, Database, DependencyKind, Object, PUBLIC_ID, Privileges, Schema, Securable,
};
use wakeline_engine::{LockMode, undefined_schema};
use wakeline_types::{Error, Oid, Result, SqlState};

use super::drop::{announce, depended_on};
use super::{comments, drop_all, skip_existing, skip_or_fail};
use crate::ast::RoleName;
use crate::command::databases::edit_database;
use crate::command::grants::remove_default_privileges;
use crate::command::ownership::new_owner;
use crate::command::secured::Secured;
use crate::context::Context;
use crate::dictionary::{Dictionary, INFORMATION_SCHEMA, PG_CATALOG};

pub fn create(
    context: &mut Context,
    name: Option<&str>,
    owner: &RoleName,
    if_not_exists: bool,
) -> Result<()> {
    context.require_on_database(context.current_user(), Privileges::CREATE)?;
    let owner = new_owner(context, owner)?;
    let name = name.map_or_else(|| context.role_name(owner), str::to_owned);
    if let Err(taken) = require_free(context, &name)? {
        return skip_existing(context, if_not_exists, taken);
    }
    let transaction = context.transaction()?;
    let acl = context.initial_acl(Securable::Schema, owner, None);
    let schema =
        Schema { id: transaction.new_id()?, database: transaction.database(), name, owner, acl };
    transaction.create(Object::Schema(Arc::new(schema)))
}

/// Fails if no schema may have `name`. The inner error says that one has it already.
pub fn require_free(context: &Context, name: &str) -> Result<Result<()>> {
    if name.starts_with("pg_") {
        let message = format!("unacceptable schema name \"{name}\"");
        return Err(Error::new(SqlState::RESERVED_NAME, message)
            .detail("The prefix \"pg_\" is reserved for system schemas."));
    }
    let taken = |_| {
        Err(Error::new(SqlState::DUPLICATE_SCHEMA, format!("schema \"{name}\" already exists")))
    };
    Ok(Dictionary::of(context)?.schema_id(name).map_or(Ok(()), taken))
}

/// Locks a schema that the user must own. Returns `None` if it does not exist.
pub fn lock_owned(context: &Context, name: &str) -> Result<Option<Oid>> {
    if [PG_CATALOG, INFORMATION_SCHEMA].contains(&name) {
        return Err(Error::unsupported(format_args!("changing the schema {name}")));
    }
    let check_owner =
        || Secured::schema(context, name).map_or(Ok(()), |it| it.require_owner(context));
    check_owner()?;
    let id = context.transaction()?.lock_schema(name, LockMode::AccessExclusive)?;
    check_owner().map(|()| id)
}

pub fn contents(context: &Context, schema: &str) -> Vec<Object> {
    let mut all = context.catalog(|catalog| catalog.objects());
    all.retain(|it| {
        Some(it.database()) == context.connection.database() && it.schema() == Some(schema)
    });
    all
}

/// The contents of a schema, without the sequences that go with their tables.
pub fn principal_contents(context: &Context, schema: &str) -> Vec<Address> {
    let all = contents(context, schema);
    let edges = all.iter().flat_map(Object::dependencies);
    let owned: std::collections::HashSet<_> = edges
        .filter(|edge| edge.kind != DependencyKind::Normal)
        .map(|edge| edge.dependent)
        .collect();
    all.iter().map(|object| Address::whole(object.id())).filter(|it| !owned.contains(it)).collect()
}

pub fn drop_schema(
    context: &mut Context,
    name: &str,
    if_exists: bool,
    cascade: bool,
) -> Result<()> {
    let Some(id) = lock_owned(context, name)? else {
        return skip_or_fail(context, if_exists, undefined_schema(name));
    };
    let contents = principal_contents(context, name);
    if !cascade && !contents.is_empty() {
        let dictionary = Dictionary::of(context)?;
        let lines = contents
            .iter()
            .map(|it| format!("{} depends on schema {name}", dictionary.describe(*it)));
        return Err(depended_on(&format!("schema {name}"), lines));
    }
    announce(context, &contents)?;
    drop_all(context, &contents, true)?;
    remove_default_privileges(context, |defaults| defaults.schema.as_deref() == Some(name))?;
    match context.catalog(|catalog| catalog.object(id)) {
        Some(schema) => context.transaction()?.remove(&schema),
        None => remove_first_public(context),
    }
}

/// Removes the schema that a database begins with, which has no object.
pub fn remove_first_public(context: &Context) -> Result<()> {
    comments::set(context, Address::whole(PUBLIC_ID), None)?;
    edit_database(context, context.transaction()?.database(), |database: &mut Database| {
        (database.lacks_first_public, database.public_schema) = (true, None);
        Ok(())
    })
}
