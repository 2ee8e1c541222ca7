//! `LOCK`, `VACUUM`, `ANALYZE` and `REINDEX`.

use std::collections::BTreeSet;
use std::sync::Arc;

use wakeline_catalog::{Object, Privileges, Table, UserView, predefined};
use wakeline_engine::{LockMode, Transaction};
use wakeline_types::{Result, SqlState};

use crate::access::Need;
use crate::ast::QualifiedName;
use crate::bind::{
    open_in_mode, open_object_for, open_table_for, runs_as_invoker, undefined_table, usable_table,
};
use crate::context::Context;

pub fn lock(
    context: &Context,
    tables: &[QualifiedName],
    mode: LockMode,
    nowait: bool,
) -> Result<()> {
    if mode > LockMode::RowExclusive {
        context.refuse_on_standby("LOCK TABLE")?;
    }
    let strong =
        Privileges::UPDATE | Privileges::DELETE | Privileges::TRUNCATE | Privileges::MAINTAIN;
    let any = match mode {
        LockMode::AccessShare => strong | Privileges::INSERT | Privileges::SELECT,
        LockMode::RowShare | LockMode::RowExclusive => strong | Privileges::INSERT,
        _ => strong,
    };
    tables.iter().try_for_each(|name| {
        // A mirror takes no lock, since that would hold up the relay's stream.
        let unlocked = |transaction: &Transaction, schema: &str, name: &str| {
            Ok(transaction
                .catalog(|catalog| catalog.relation(transaction.database(), schema, name)))
        };
        let found = open_object_for(context, name, Need::Any(any), unlocked)?;
        if found.and_then(Object::into_table).is_some_and(|table| table.mirror.is_some()) {
            return Ok(());
        }
        if nowait {
            open_object_for(context, name, Need::Any(any), |transaction, schema, name| {
                transaction.open_nowait(schema, name, mode)
            })?;
        }
        match open_in_mode(context, name, mode, Need::Any(any))? {
            Some(Object::View(view)) => lock_sources(context, view, (mode, nowait), any),
            _ => usable_table(context, name, mode, any).map(drop),
        }
    })
}

/// Locks the tables and views that `view` reads, and those that they read. Whoever reads each for its view must
/// have `any` of the privileges on it.
fn lock_sources(
    context: &Context,
    view: Arc<UserView>,
    (mode, nowait): (LockMode, bool),
    any: Privileges,
) -> Result<()> {
    let transaction = context.transaction()?;
    let open = if nowait { Transaction::open_nowait } else { Transaction::open };
    let (mut views, mut seen) = (vec![view], BTreeSet::new());
    while let Some(view) = views.pop() {
        let reader = if runs_as_invoker(&view) { context.current_user() } else { view.owner };
        for id in Object::View(view).dependencies().into_iter().map(|it| it.referenced.object) {
            let source = context.catalog(|catalog| catalog.object(id)).filter(|it| match it {
                Object::Table(table) => table.mirror.is_none(),
                other => matches!(other, Object::View(_)),
            });
            let Some(source) = source.filter(|_| seen.insert((id, reader))) else { continue };
            context.require_of(reader, &source, Need::Any(any))?;
            let locked =
                open(&transaction, source.schema().unwrap_or_default(), source.name(), mode)?;
            views.extend(locked.and_then(Object::into_view));
        }
    }
    Ok(())
}

pub fn vacuum(context: &mut Context, names: &[QualifiedName]) -> Result<()> {
    let tables = maintainable(context, "VACUUM", names)?;
    let database = context.transaction()?.database();
    let spaces = tables.map(|tables| tables.iter().flat_map(|table| table.spaces()).collect());
    if spaces.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(());
    }
    context.engine.checkpointer().vacuum(database, spaces, &context.backend)
}

/// An index cannot bloat, since its entries are merged with the rows. So this only checks the name.
pub fn reindex(context: &Context, name: Option<&QualifiedName>) -> Result<()> {
    context.refuse_on_standby("REINDEX")?;
    name.into_iter().try_for_each(|name| {
        let found =
            open_in_mode(context, name, LockMode::AccessShare, Need::Any(Privileges::MAINTAIN))?;
        found.map(drop).ok_or_else(|| undefined_table("relation", name))
    })
}

/// This is all that `ANALYZE` has to do, since the planner uses no statistics.
pub fn check_tables(context: &mut Context, command: &str, tables: &[QualifiedName]) -> Result<()> {
    maintainable(context, command, tables).map(drop)
}

/// Those of the named tables, or of all tables if none is named, that the user may maintain. `None`
/// stands for the whole database. Raises a warning for each table that is left out.
fn maintainable(
    context: &mut Context,
    command: &str,
    names: &[QualifiedName],
) -> Result<Option<Vec<Arc<Table>>>> {
    context.refuse_on_standby(command)?;
    let open = |name| {
        let found = open_table_for(context, name, LockMode::AccessShare, Need::SchemaUsage)?;
        found.ok_or_else(|| undefined_table("relation", name))
    };
    let mut tables = names.iter().map(open).collect::<Result<Vec<_>>>()?;
    if context.authority().acts_as(predefined::DATABASE_OWNER) {
        return Ok(Some(tables).filter(|_| !names.is_empty()));
    }
    if names.is_empty() {
        let database = context.transaction()?.database();
        tables = context.catalog(|catalog| catalog.tables(database));
    }
    let mut allowed = Vec::new();
    for table in tables {
        if context.require(&Object::Table(table.clone()), Need::Any(Privileges::MAINTAIN)).is_ok() {
            allowed.push(table);
        } else {
            let verb = command.to_lowercase();
            let name = &table.name;
            context.warn(
                SqlState::WARNING,
                format!("permission denied to {verb} \"{name}\", skipping it"),
            );
        }
    }
    Ok(Some(allowed))
}
