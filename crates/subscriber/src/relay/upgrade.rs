//! Converts the relay of release 293dc65, which was a subscription that created and filled plain tables.

use std::rc::Rc;

use wakeline_catalog::{Object, Subscription};
use wakeline_engine::LockMode;
use wakeline_types::Result;

use super::SLOT_PREFIX;
use super::editor::Editor;
use crate::catalog::{change_subscription, subscribed_tables_of};
use crate::worker::{Job, into_owned};

pub(crate) fn needs_upgrade(subscription: &Subscription) -> bool {
    let options = &subscription.options;
    options.create_tables
        && options.slot_name.as_ref().is_some_and(|it| it.starts_with(SLOT_PREFIX))
}

/// Makes mirrors of the tables, in one commit. Their copies may be wrong, and so are made again. The
/// log before that commit still decodes under the definitions that it was written with.
pub(crate) fn upgrade(job: &Job) -> Result<()> {
    let transaction = Rc::new(job.connection.begin(Default::default())?);
    let subscription = &job.subscription;
    change_subscription(&transaction, subscription.id, |now| {
        (now.options.relay, now.options.create_tables) = (true, false);
    })?;
    let editor =
        &mut Editor { sql: &mut *job.open_session()?, transaction: &transaction, subscription };
    editor.save_publications(&[])?;
    for entry in transaction.catalog(|catalog| subscribed_tables_of(catalog, subscription.id)) {
        if let Some(Object::Table(table)) =
            transaction.lock_object(entry.table, LockMode::AccessExclusive)?
        {
            editor.convert(&table)?;
        }
        editor.remove(entry.id)?;
    }
    into_owned(transaction).commit(job.level)
}
