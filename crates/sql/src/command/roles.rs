//! Creating, altering and dropping roles, and giving them databases and tables.

use std::sync::Arc;

use wakeline_catalog::{Handle, Object, Role, SUPERUSER, SUPERUSER_ID};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Oid, Result, SqlState};

use super::define::skip_or_fail;
use crate::ast::{RoleOption, RoleStatement};
use crate::context::Context;
use crate::dictionary::undefined_object;

pub fn tag(statement: &RoleStatement) -> &'static str {
    match statement {
        RoleStatement::Create { .. } => "CREATE ROLE",
        RoleStatement::Alter { .. } => "ALTER ROLE",
        RoleStatement::Drop { .. } => "DROP ROLE",
    }
}

pub fn run(context: &mut Context, statement: &RoleStatement) -> Result<()> {
    let transaction = context.transaction()?;
    match statement {
        RoleStatement::Create { name, options } => {
            let role = Role::new(transaction.new_id()?, available(name)?);
            transaction.create(with_options(role, options))
        }
        RoleStatement::Alter { name, .. } if name == SUPERUSER => {
            Err(Error::unsupported(format_args!("altering the role \"{SUPERUSER}\"")))
        }
        RoleStatement::Alter { name, new_name, options } => {
            let role = open(context, name, LockMode::AccessExclusive)?;
            let mut role = Role::clone(&*role.ok_or_else(|| undefined_object("role", name))?);
            if let Some(new_name) = new_name {
                role.name = available(new_name)?.to_owned();
            }
            transaction.alter(with_options(role, options))
        }
        RoleStatement::Drop { names, if_exists } => {
            names.iter().try_for_each(|name| drop_role(context, name, *if_exists))
        }
    }
}

fn open(context: &Context, name: &str, mode: LockMode) -> Result<Option<Arc<Role>>> {
    let found = context.transaction()?.lock_named(&Handle::Role(name.to_owned()), mode)?;
    Ok(found.and_then(Object::into_role))
}

/// Refuses the names that no object holds, but that no new role may take.
fn available(name: &str) -> Result<&str> {
    let (code, message) = match name {
        SUPERUSER => (SqlState::DUPLICATE_OBJECT, format!("role \"{name}\" already exists")),
        _ if name.starts_with("pg_") || matches!(name, "public" | "none") => {
            (SqlState::RESERVED_NAME, format!("role name \"{name}\" is reserved"))
        }
        _ => return Ok(name),
    };
    Err(Error::new(code, message))
}

fn with_options(mut role: Role, options: &[RoleOption]) -> Object {
    for option in options {
        match *option {
            RoleOption::Flag(flag, true) => _ = role.flags.insert(flag),
            RoleOption::Flag(flag, false) => _ = role.flags.remove(&flag),
            RoleOption::ConnectionLimit(limit) => role.connection_limit = limit,
        }
    }
    Object::Role(Arc::new(role))
}

fn drop_role(context: &mut Context, name: &str, if_exists: bool) -> Result<()> {
    if name == SUPERUSER {
        return Err(Error::new(SqlState::OBJECT_IN_USE, "current user cannot be dropped"));
    }
    let Some(role) = open(context, name, LockMode::AccessExclusive)? else {
        return skip_or_fail(context, if_exists, undefined_object("role", name));
    };
    let transaction = context.transaction()?;
    let objects = transaction.catalog(|catalog| catalog.objects());
    let owned = objects.iter().find_map(|object| match object {
        Object::Database(it) if it.owner == role.id => Some(("database", &it.name)),
        Object::Table(it) if it.owner == role.id => Some(("table", &it.name)),
        _ => None,
    });
    if let Some((kind, owned)) = owned {
        let message =
            format!("role \"{name}\" cannot be dropped because some objects depend on it");
        return Err(Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)
            .detail(format!("It owns the {kind} \"{owned}\".")));
    }
    transaction.remove(&Object::Role(role))
}

/// The role's lock is shared until the commit, so that a drop of it sees what it has come to own.
pub(super) fn new_owner(context: &Context, name: &str) -> Result<Oid> {
    if name == SUPERUSER {
        return Ok(SUPERUSER_ID);
    }
    let role = open(context, name, LockMode::AccessShare)?;
    Ok(role.ok_or_else(|| undefined_object("role", name))?.id)
}

pub fn create_database(context: &Context, name: &str, owner: Option<&str>) -> Result<()> {
    context.transaction()?.create_database(name, new_owner(context, owner.unwrap_or(SUPERUSER))?)
}
