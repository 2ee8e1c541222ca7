//! `CREATE EXTENSION`.

use std::sync::Arc;

use wakeline_catalog::{Address, Extension, Handle, Object, Privileges};
use wakeline_types::{Error, Result, SqlState};

use super::{comments, fail, skip_existing};
use crate::ast::{QualifiedName, RoleName};
use crate::bind::creation_schema;
use crate::command::roles::hold;
use crate::context::Context;
use crate::functions::EXTENSIONS;

/// Every PostgreSQL database has this extension, so dumps and schema files ask for it in passing.
pub const PLPGSQL: &str = "plpgsql";

pub fn create(
    context: &mut Context,
    name: &str,
    schema: Option<&str>,
    version: Option<&str>,
    if_not_exists: bool,
) -> Result<()> {
    if name == PLPGSQL && if_not_exists {
        context.notice(
            SqlState::SUCCESSFUL_COMPLETION,
            "procedural languages are not supported, skipping",
        );
        return Ok(());
    }
    let Some(known) = EXTENSIONS.iter().find(|it| it.name == name) else {
        let all: Vec<_> = EXTENSIONS.iter().map(|it| it.name).collect();
        return Err(Error::unsupported(format_args!("the extension \"{name}\""))
            .hint(format!("The extensions are {}.", all.join(" and "))));
    };
    let transaction = context.transaction()?;
    let database = transaction.database();
    if context
        .catalog(|it| it.find(Handle::Extension { database, name: name.to_owned() }))
        .is_some()
    {
        let taken =
            Error::new(SqlState::DUPLICATE_OBJECT, format!("extension \"{name}\" already exists"));
        return skip_existing(context, if_not_exists, taken);
    }
    if let Some(other) = version.filter(|it| *it != known.version) {
        return fail(
            SqlState::INVALID_PARAMETER_VALUE,
            format!("extension \"{name}\" has no version \"{other}\""),
        );
    }
    context.require_on_database(context.current_user(), Privileges::CREATE)?;
    let place = QualifiedName {
        schema: schema.map(str::to_owned),
        name: name.to_owned(),
        at: Default::default(),
    };
    let schema = creation_schema(context, &place).map_err(Error::without_position)?;
    let (id, owner) = (transaction.new_id()?, hold(context, &RoleName::CurrentUser)?);
    transaction.create(Object::Extension(Arc::new(Extension {
        id,
        database,
        schema,
        name: place.name,
        owner,
    })))?;
    comments::set(context, Address::whole(id), Some(known.description))
}
