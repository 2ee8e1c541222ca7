//! What a Wakeline publisher's notices do to a subscription's tables, and to its list of them.

use std::rc::Rc;

use wakeline_catalog::{Object, SyncState, TwoPhaseState};
use wakeline_decode::definitions::{Notice, TableDefinition};
use wakeline_engine::{LockMode, Transaction};
use wakeline_types::Result;

use crate::members::{add_member, member, table_named};
use crate::reshape::Reshaper;
use crate::worker::Job;
use crate::{Statements, sequences};

pub(crate) fn follow(
    job: &Job,
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    notice: &Notice,
) -> Result<()> {
    let (subscription, board) = (&job.subscription, job.board());
    match notice {
        Notice::Sequence(remote) => {
            sequences::follow(sql, transaction, &subscription.options, remote)?
        }
        Notice::SequenceDropped(remote) => sequences::drop(sql, transaction, remote)?,
        Notice::Publication if subscription.options.two_phase == TwoPhaseState::Enabled => {}
        Notice::Publication => board.raise(&board.lacks_table),
        Notice::Table { old: Some(old), new, recomputed } => {
            return change(job, Reshaper { sql, transaction }, old, new.as_deref(), *recomputed);
        }
        Notice::Table { new: None, .. } => {}
        Notice::Table { new: Some(new), .. } => {
            let (database, id) = (subscription.database, subscription.id);
            let is_known = transaction.catalog(|catalog| {
                table_named(catalog, database, &new.schema, &new.name)
                    .and_then(|it| member(catalog, id, it.id))
            });
            if is_known.is_none() {
                // The stream has all its rows, so it needs no copy.
                let table = Reshaper { sql, transaction }.create(new)?;
                add_member(transaction, id, table, SyncState::Ready, true)?;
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
    let (subscription, transaction) = (&job.subscription, reshaper.transaction);
    let found = transaction.catalog(|catalog| {
        let table = table_named(catalog, subscription.database, &old.schema, &old.name)?;
        member(catalog, subscription.id, table.id)
    });
    let Some(member) = found else { return Ok(()) };
    // A copy in progress is of the old shape, and has the table locked.
    job.board().dismiss_sync(member.table);
    let locked = transaction.lock_object(member.table, LockMode::AccessExclusive)?;
    let Some(table) = locked.and_then(Object::into_table) else { return Ok(()) };
    // The copy may have been committed meanwhile.
    let now = transaction.catalog(|catalog| catalog.object(member.id));
    let member = now.and_then(Object::into_subscribed_table).unwrap_or(member);
    // A table that was made under its later name has all that this one would get.
    let is_made = |new: &&TableDefinition| {
        let named =
            transaction.catalog(|all| table_named(all, table.database, &new.schema, &new.name));
        let other = named.filter(|named| named.id != table.id);
        let entry = other
            .and_then(|it| transaction.catalog(|all| self::member(all, subscription.id, it.id)));
        entry.is_some_and(|entry| entry.created)
    };
    let Some(new) = new.filter(|new| !is_made(new)) else {
        reshaper.drop(table.id)?;
        let entry = transaction.lock_object(member.id, LockMode::AccessExclusive)?;
        return entry.iter().try_for_each(|entry| transaction.remove(entry));
    };
    if recomputed && member.state.is_copied() {
        transaction.truncate(std::slice::from_ref(&table), false, false)?;
    }
    reshaper.alter(table.id, old, new)
}
