//! `LOCK`, `VACUUM` and `ANALYZE`.

use wakeline_catalog::{Object, Privileges, predefined};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};

use crate::access::Need;
use crate::ast::QualifiedName;
use crate::bind::{open_object_for, open_table_for, undefined_table, usable_table};
use crate::context::Context;

fn refuse_on_standby(context: &Context, command: &str) -> Result<()> {
    if context.engine.in_recovery() {
        let message = format!("cannot execute {command} during recovery");
        return Err(Error::new(SqlState::READ_ONLY_SQL_TRANSACTION, message));
    }
    Ok(())
}

pub fn lock(
    context: &Context,
    tables: &[QualifiedName],
    mode: LockMode,
    nowait: bool,
) -> Result<()> {
    if mode > LockMode::RowExclusive {
        refuse_on_standby(context, "LOCK TABLE")?;
    }
    let strong =
        Privileges::UPDATE | Privileges::DELETE | Privileges::TRUNCATE | Privileges::MAINTAIN;
    let any = match mode {
        LockMode::AccessShare => strong | Privileges::INSERT | Privileges::SELECT,
        LockMode::RowShare | LockMode::RowExclusive => strong | Privileges::INSERT,
        _ => strong,
    };
    tables.iter().try_for_each(|name| {
        if nowait {
            open_object_for(context, name, Need::Any(any), |transaction, schema, name| {
                transaction.open_nowait(schema, name, mode)
            })?;
        }
        usable_table(context, name, mode, any).map(drop)
    })
}

/// Dead versions are removed for the whole database at once, whichever tables are named.
pub fn vacuum(context: &mut Context, tables: &[QualifiedName]) -> Result<()> {
    match maintains_any(context, "VACUUM", tables)? {
        true => context
            .engine
            .checkpointer()
            .vacuum(context.transaction()?.database(), &context.backend),
        false => Ok(()),
    }
}

/// This is all that `ANALYZE` has to do, since the planner uses no statistics.
pub fn check_tables(context: &mut Context, command: &str, tables: &[QualifiedName]) -> Result<()> {
    maintains_any(context, command, tables).map(drop)
}

/// Whether the user may maintain at least one of the named tables, or of all tables if none is
/// named. Raises a warning for each table that the user may not maintain.
fn maintains_any(context: &mut Context, command: &str, names: &[QualifiedName]) -> Result<bool> {
    refuse_on_standby(context, command)?;
    let open = |name| {
        let found = open_table_for(context, name, LockMode::AccessShare, Need::SchemaUsage)?;
        found.ok_or_else(|| undefined_table("relation", name))
    };
    let mut tables = names.iter().map(open).collect::<Result<Vec<_>>>()?;
    if context.authority().acts_as(predefined::DATABASE_OWNER) {
        return Ok(true);
    }
    if names.is_empty() {
        let database = context.transaction()?.database();
        tables = context.catalog(|catalog| catalog.tables(database));
    }
    let mut any = false;
    for table in tables.into_iter().map(Object::Table) {
        if context.require(&table, Need::Any(Privileges::MAINTAIN)).is_ok() {
            any = true;
        } else {
            let verb = command.to_lowercase();
            let name = table.name();
            context.warn(
                SqlState::WARNING,
                format!("permission denied to {verb} \"{name}\", skipping it"),
            );
        }
    }
    Ok(any)
}
