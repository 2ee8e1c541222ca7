//! Temporary objects.
//!
//! They are ordinary objects in a schema that belongs to one session, and are kept from consumers. A
//! session drops its schema as it ends. After a crash or a failover, the next session of the database
//! drops those that no session claims.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use wakeline_catalog::{
    Address, Object, OnCommit, Privileges, SUPERUSER_ID, Schema, TEMPORARY_PREFIX,
};
use wakeline_engine::{LockMode, Locked, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_types::{Result, SqlState};

use super::schemas::principal_contents;
use super::{drop_all, fail};
use crate::ast::QualifiedName;
use crate::bind::creation_schema;
use crate::context::{Context, OWN_TEMPORARY};

/// How long a session waits for the locks on objects that it only tidies away.
const TIDYING_TIME: Duration = Duration::from_secs(1);

/// The schema in which to create `name`. That of temporary objects is created if need be.
pub fn schema_for(
    context: &mut Context,
    name: &QualifiedName,
    is_temporary: bool,
) -> Result<String> {
    let own = context.temporary_schema();
    let names_own =
        name.schema.as_deref() == Some(OWN_TEMPORARY) || own.is_some() && name.schema == own;
    if !is_temporary && !names_own {
        return creation_schema(context, name);
    }
    if name.schema.is_some() && !names_own {
        let message = "cannot create temporary relation in non-temporary schema";
        return fail(SqlState::INVALID_TABLE_DEFINITION, message);
    }
    context.require_on_database(context.current_user(), Privileges::TEMPORARY)?;
    if let Some(own) = own {
        return Ok(own);
    }
    let transaction = context.transaction()?;
    let (id, database) = (transaction.new_id()?, transaction.database());
    // The claim comes first, so that no other session takes the schema for an abandoned one.
    context.backend.activity().temporary_schema = Some(id);
    context.temporary.schema = Some(id);
    let name = format!("{TEMPORARY_PREFIX}{id}");
    let schema = Schema { id, database, name: name.clone(), owner: SUPERUSER_ID, acl: None };
    transaction.create(Object::Schema(Arc::new(schema))).map(|()| name)
}

/// Empties or drops the tables that were created with `ON COMMIT`.
pub fn apply_on_commit(context: &mut Context) -> Result<()> {
    let Some(transaction) = context.transaction.clone().filter(|it| it.assigned_xid().is_some())
    else {
        return Ok(());
    };
    let ids = std::mem::take(&mut context.temporary.on_commit);
    let committed = context.engine.current_catalog();
    context.temporary.on_commit =
        ids.iter().copied().filter(|id| committed.object(*id).is_some()).collect();
    for id in ids {
        let Some(Object::Table(table)) = transaction.lock_object(id, LockMode::AccessExclusive)?
        else {
            continue;
        };
        context.temporary.on_commit.insert(id);
        if table.on_commit == OnCommit::Drop {
            drop_all(context, &[Address::whole(id)], true)?;
        } else if transaction.scan_latest(&table).next_row(&mut Vec::new())?.is_some() {
            transaction.truncate(&[table], false, false)?;
        }
    }
    Ok(())
}

/// A prepared transaction outlives its session, so it must not hold that session's objects.
pub fn refuse_held_temporaries(context: &Context) -> Result<()> {
    let Some(schema) = context.temporary_schema() else { return Ok(()) };
    let entries = context.engine.transactions().lock_entries().into_iter();
    let mut held = entries.filter(|entry| entry.pid == Some(context.backend.pid));
    let is_temporary = |id| {
        let committed = || context.engine.current_catalog().object(id);
        context
            .catalog(|it| it.object(id))
            .or_else(committed)
            .is_some_and(|it| it.schema() == Some(&schema))
    };
    match held.any(|entry| matches!(entry.locked, Locked::Object(id) if is_temporary(id))) {
        true => fail(
            SqlState::FEATURE_NOT_SUPPORTED,
            "cannot PREPARE a transaction that has operated on temporary objects",
        ),
        false => Ok(()),
    }
}

pub fn discard_temporaries(context: &mut Context) -> Result<()> {
    let contents = context.temporary_schema().map(|schema| principal_contents(context, &schema));
    drop_all(context, &contents.unwrap_or_default(), true)
}

/// Drops this database's temporary schemas that no session claims. The session must have no open
/// transaction. A failure leaves the work to a later session.
pub fn drop_abandoned_temporaries(context: &mut Context) {
    let mut schemas = context.engine.current_catalog().temporary_schemas();
    schemas.retain(|schema| Some(schema.database()) == context.connection.database());
    if schemas.is_empty() || context.engine.in_recovery() {
        return;
    }
    for backend in context.engine.backends().list() {
        let claimed = backend.activity().temporary_schema;
        schemas.retain(|schema| Some(schema.id()) != claimed);
    }
    for schema in schemas {
        if let Err(error) = drop_in_own_transaction(context, &schema) {
            tracing::debug!("could not drop the temporary schema {}: {error}", schema.name());
        }
        context.transaction = None;
        context.notices.clear();
    }
}

fn drop_in_own_transaction(context: &mut Context, schema: &Object) -> Result<()> {
    let transaction = context.connection.begin(TransactionOptions::default())?;
    transaction.set_lock_timeout(Some(TIDYING_TIME));
    if transaction.lock_object(schema.id(), LockMode::AccessExclusive)?.is_none() {
        return Ok(());
    }
    transaction.begin_statement();
    context.transaction = Some(Rc::new(transaction));
    drop_all(context, &principal_contents(context, schema.name()), true)?;
    context.transaction()?.remove(schema)?;
    let transaction = context.transaction.take().and_then(Rc::into_inner);
    transaction.map_or(Ok(()), |it| it.commit(SynchronousCommit::Off))
}
