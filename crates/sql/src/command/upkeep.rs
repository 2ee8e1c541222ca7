//! `LOCK`, `VACUUM` and `ANALYZE`.

use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};

use crate::ast::QualifiedName;
use crate::bind::{existing_table, open_object};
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
    tables.iter().try_for_each(|name| {
        if nowait {
            open_object(context, name, |transaction, schema, name| {
                transaction.open_nowait(schema, name, mode)
            })?;
        }
        existing_table(context, name, mode).map(drop)
    })
}

/// Dead versions are removed for the whole database at once, whichever tables are named.
pub fn vacuum(context: &Context, tables: &[QualifiedName]) -> Result<()> {
    check_tables(context, "VACUUM", tables)?;
    context.engine.vacuum(context.transaction()?.database(), &context.backend)
}

/// This is all that `ANALYZE` has to do, since the planner uses no statistics.
pub fn check_tables(context: &Context, command: &str, tables: &[QualifiedName]) -> Result<()> {
    refuse_on_standby(context, command)?;
    tables
        .iter()
        .try_for_each(|name| existing_table(context, name, LockMode::AccessShare).map(drop))
}
