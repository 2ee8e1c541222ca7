//! Applies a Wakeline publisher's DDL notices to a subscription's tables and its list of tables.

use std::rc::Rc;

use wakeline_catalog::{Object, SyncState, TwoPhaseState};
use wakeline_decode::definitions::{Notice, TableDefinition};
use wakeline_engine::{LockMode, Transaction};
use wakeline_sql::Statements;
use wakeline_types::Result;

use crate::catalog::{add_subscribed_table, subscribed_table, table_named};
use crate::reshape::Reshaper;
use crate::sequences;
use crate::worker::Job;

pub(crate) fn follow(
    job: &Job,
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    notice: &Notice,
) -> Result<()> {
    let subscription = &job.subscription;
    let shared = job.shared();
    match notice {
        Notice::Sequence(remote) => {
            sequences::follow(sql, transaction, &subscription.options, remote)?
        }
        Notice::SequenceDropped(remote) => sequences::drop(sql, transaction, remote)?,
        Notice::SequenceChanged { old, new } => {
            sequences::change(Reshaper { sql, transaction }, old, new)?
        }
        Notice::Type { old, new } => {
            Reshaper { sql, transaction }.change_type(old, new.as_deref())?
        }
        Notice::Publication if subscription.options.two_phase == TwoPhaseState::Enabled => {}
        Notice::Publication => shared.set_flag(&shared.lacks_table),
        Notice::Table { old: Some(old), new, recomputed } => {
            return change(job, Reshaper { sql, transaction }, old, new.as_deref(), *recomputed);
        }
        Notice::Table { new: None, .. } => {}
        Notice::Table { new: Some(new), .. } => {
            let database = subscription.database;
            let id = subscription.id;
            let is_known = transaction.catalog(|catalog| {
                table_named(catalog, database, &new.schema, &new.name)
                    .and_then(|it| subscribed_table(catalog, id, it.id))
            });
            if is_known.is_none() {
                // The stream carries all of a new table's rows, so it needs no copy.
                let table = Reshaper { sql, transaction }.create(new)?;
                add_subscribed_table(transaction, id, table, SyncState::Ready, true)?;
            }
        }
    }
    Ok(())
}

fn change(
    job: &Job,
    mut reshaper: Reshaper<'_>,
    old: &TableDefinition,
    new: Option<&TableDefinition>,
    recomputed: bool,
) -> Result<()> {
    let subscription = &job.subscription;
    let transaction = reshaper.transaction;
    let found = transaction.catalog(|catalog| {
        let table = table_named(catalog, subscription.database, &old.schema, &old.name)?;
        subscribed_table(catalog, subscription.id, table.id)
    });
    let Some(entry) = found else { return Ok(()) };
    // A copy in progress uses the old definition, and holds a lock on the table.
    job.shared().terminate_sync_worker(entry.table);
    let locked = transaction.lock_object(entry.table, LockMode::AccessExclusive)?;
    let Some(table) = locked.and_then(Object::into_table) else { return Ok(()) };
    // The copy may have been committed meanwhile.
    let now = transaction.catalog(|catalog| catalog.object(entry.id));
    let entry = now.and_then(Object::into_subscribed_table).unwrap_or(entry);
    // If the subscription has already created the table under its new name, that table gets all the
    // rows, and this one can be dropped.
    let is_made = |new: &&TableDefinition| {
        let named =
            transaction.catalog(|all| table_named(all, table.database, &new.schema, &new.name));
        let other = named.filter(|named| named.id != table.id);
        let other_entry = other.and_then(|it| {
            transaction.catalog(|all| subscribed_table(all, subscription.id, it.id))
        });
        other_entry.is_some_and(|entry| entry.created)
    };
    let Some(new) = new.filter(|new| !is_made(new)) else {
        reshaper.drop(table.id)?;
        let locked = transaction.lock_object(entry.id, LockMode::AccessExclusive)?;
        return locked.iter().try_for_each(|locked| transaction.remove(locked));
    };
    if recomputed && entry.state.is_copied() {
        transaction.truncate(std::slice::from_ref(&table), false, false)?;
    }
    reshaper.alter(table.id, old, new)
}
