//! Creating, altering and dropping databases.

use std::sync::Arc;

use wakeline_catalog::{Database, Object, RoleFlag, Securable, TEMPLATE0, denied};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Oid, Result, SqlState};

use super::define::skip_or_fail;
use super::ownership::new_owner;
use super::roles::{ALTER_LOCK, edit_settings};
use crate::ast::{DatabaseOptions, DatabaseStatement, RoleName};
use crate::context::Context;

const DEFAULT_TEMPLATE: &str = "template1";

pub fn tag(statement: &DatabaseStatement) -> &'static str {
    match statement {
        DatabaseStatement::Create { .. } => "CREATE DATABASE",
        DatabaseStatement::Alter { .. } | DatabaseStatement::Set { .. } => "ALTER DATABASE",
        DatabaseStatement::Drop { .. } => "DROP DATABASE",
    }
}

pub fn run(context: &mut Context, statement: &DatabaseStatement) -> Result<()> {
    match statement {
        DatabaseStatement::Create { name, options } => create(context, name, options),
        DatabaseStatement::Alter { name, options } => {
            let id = lock_owned(context, name, ALTER_LOCK)?.id;
            if options.allows_connections == Some(false)
                && Some(id) == context.connection.database()
            {
                let message = "cannot disallow connections for current database";
                return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
            }
            edit_database(context, id, |database| {
                apply(database, options);
                Ok(())
            })
        }
        DatabaseStatement::Set { name, setting, values } => {
            edit_database(context, lock_owned(context, name, ALTER_LOCK)?.id, |database| {
                edit_settings(context, &mut database.settings, setting.as_deref(), values)
            })
        }
        DatabaseStatement::Drop { name, if_exists, force } => {
            drop_database(context, name, *if_exists, *force)
        }
    }
}

pub fn undefined_database(name: &str) -> Error {
    Error::new(SqlState::INVALID_CATALOG_NAME, format!("database \"{name}\" does not exist"))
}

fn apply(database: &mut Database, options: &DatabaseOptions) {
    database.is_template = options.is_template.unwrap_or(database.is_template);
    database.refuses_connections =
        options.allows_connections.map_or(database.refuses_connections, |it| !it);
}

/// Locks a database that the user must own.
pub(super) fn lock_owned(context: &Context, name: &str, mode: LockMode) -> Result<Arc<Database>> {
    let find =
        || context.catalog(|it| it.database_named(name)).ok_or_else(|| undefined_database(name));
    let seen = find()?;
    context.authority().require_owner(seen.owner, Securable::Database, name)?;
    let transaction = context.transaction()?;
    transaction.lock_id(seen.id, mode)?;
    transaction.store_template(seen.id)?;
    find().and_then(|now| if now.id == seen.id { Ok(now) } else { Err(undefined_database(name)) })
}

pub(super) fn edit_database(
    context: &Context,
    id: Oid,
    edit: impl FnOnce(&mut Database) -> Result<()>,
) -> Result<()> {
    let transaction = context.transaction()?;
    transaction.lock_id(id, ALTER_LOCK)?;
    let Some(old) = context.catalog(|catalog| catalog.database(id)) else { return Ok(()) };
    let mut new = Database::clone(&old);
    edit(&mut new)?;
    if new == *old { Ok(()) } else { transaction.alter(Object::Database(Arc::new(new))) }
}

fn create(context: &Context, name: &str, options: &DatabaseOptions) -> Result<()> {
    context.require_attribute(RoleFlag::CreateDb, "to create database")?;
    let owner = new_owner(context, options.owner.as_ref().unwrap_or(&RoleName::CurrentUser))?;
    let source = options.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
    let template = context.catalog(|catalog| catalog.database_named(source)).ok_or_else(|| {
        Error::new(
            SqlState::INVALID_CATALOG_NAME,
            format!("template database \"{source}\" does not exist"),
        )
    })?;
    if !template.is_template && !context.authority().acts_as(template.owner) {
        return Err(denied(format_args!("to copy database \"{source}\"")));
    }
    let has_unicode_case = options.has_unicode_case.unwrap_or(template.has_unicode_case);
    // The entries of an index on `lower` would be wrong in another locale.
    if has_unicode_case != template.has_unicode_case && template.id != TEMPLATE0 {
        let message = "new locale is incompatible with the locale of the template database";
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message).hint(
            "Use the same locale as in the template database, or use template0 as template.",
        ));
    }
    let transaction = context.transaction()?;
    let mut database = Database {
        has_unicode_case,
        lacks_first_public: template.lacks_first_public,
        public_schema: template.public_schema.clone(),
        default_grants: template.default_grants.clone(),
        ..Database::new(transaction.new_id()?, name, owner)
    };
    for grants in &mut database.default_grants {
        grants.id = transaction.new_id()?;
    }
    apply(&mut database, options);
    transaction.create_database_from(
        database,
        &template,
        context.settings.current().synchronous_commit,
    )
}

pub(super) fn rename(context: &Context, name: &str, to: &str) -> Result<()> {
    context.require_attribute(RoleFlag::CreateDb, "to rename database")?;
    let transaction = context.transaction()?;
    let database = lock_owned(context, name, LockMode::AccessExclusive)?;
    if database.id == transaction.database() {
        return Err(Error::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            "current database cannot be renamed",
        ));
    }
    if database.is_built_in_template() {
        return Err(Error::unsupported(format_args!("renaming {name}")));
    }
    transaction.wait_until_unused(
        database.id,
        &format!("database \"{name}\""),
        "End their connections first.",
    )?;
    transaction.alter(Object::Database(Arc::new(Database {
        name: to.to_owned(),
        ..Database::clone(&database)
    })))
}

fn drop_database(context: &mut Context, name: &str, if_exists: bool, force: bool) -> Result<()> {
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
    skip_or_fail(context, if_exists, undefined_database(name))
}
