//! Finds and changes subscriptions and their tables in the catalog.

use std::sync::Arc;

use wakeline_catalog::{Handle, Object, SubscribedTable, Subscription, SyncState, Table, View};
use wakeline_engine::{LockMode, Transaction};
use wakeline_types::{Oid, Result};

pub(crate) fn origin_name(subscription: Oid) -> String {
    format!("pg_{subscription}")
}

/// One subscription's table entries, including the entries of dropped tables.
pub(crate) fn subscribed_tables_of(
    catalog: View<'_>,
    subscription: Oid,
) -> Vec<Arc<SubscribedTable>> {
    let entries = catalog.objects().into_iter().filter_map(Object::into_subscribed_table);
    entries.filter(|entry| entry.subscription == subscription).collect()
}

pub(crate) fn subscribed_table(
    catalog: View<'_>,
    subscription: Oid,
    table: Oid,
) -> Option<Arc<SubscribedTable>> {
    catalog.find(Handle::SubscribedTable { subscription, table })?.into_subscribed_table()
}

/// The table with this name. Unlike `View::relation`, it does not match the name of an index.
pub(crate) fn table_named(
    catalog: View<'_>,
    database: Oid,
    schema: &str,
    name: &str,
) -> Option<Arc<Table>> {
    catalog.relation(database, schema, name)?.into_table().filter(|table| table.name == name)
}

/// Locks and changes a table's entry. Returns whether it was still there.
pub(crate) fn change_subscribed_table(
    transaction: &Transaction,
    id: Oid,
    change: impl FnOnce(&mut SubscribedTable),
) -> Result<bool> {
    let found = transaction.lock_object(id, LockMode::AccessExclusive)?;
    let Some(old) = found.and_then(Object::into_subscribed_table) else { return Ok(false) };
    let mut new = SubscribedTable::clone(&old);
    change(&mut new);
    if new != *old {
        transaction.alter(Object::SubscribedTable(Arc::new(new)))?;
    }
    Ok(true)
}

/// Locks and changes a subscription, unless it is gone.
pub(crate) fn change_subscription(
    transaction: &Transaction,
    id: Oid,
    change: impl FnOnce(&mut Subscription),
) -> Result<()> {
    let found = transaction.lock_object(id, LockMode::AccessExclusive)?;
    let Some(old) = found.and_then(Object::into_subscription) else { return Ok(()) };
    let mut new = Subscription::clone(&old);
    change(&mut new);
    if new == *old { Ok(()) } else { transaction.alter(Object::Subscription(Arc::new(new))) }
}

/// Whether two versions of a subscription differ only in ways that need no restart of the workers.
pub(crate) fn needs_no_restart(one: &Subscription, other: &Subscription) -> bool {
    *one == Subscription { skip: one.skip, ..other.clone() }
}

pub(crate) fn add_subscribed_table(
    transaction: &Transaction,
    subscription: Oid,
    table: Oid,
    state: SyncState,
    created: bool,
) -> Result<()> {
    let id = transaction.new_id()?;
    let database = transaction.database();
    let entry = SubscribedTable {
        id,
        database,
        subscription,
        table,
        state,
        position: None,
        created,
        column_numbers: Default::default(),
    };
    transaction.create(Object::SubscribedTable(Arc::new(entry)))
}
