//! Refreshes a subscription's list of tables from its publications.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Object, Subscription, SyncState, Table};
use wakeline_engine::{LockMode, Transaction};
use wakeline_sql::Statements;
use wakeline_types::{Backend, Error, Result, SqlState};

use super::Caller;
use crate::catalog::{add_subscribed_table, subscribed_table, subscribed_tables_of, table_named};
use crate::publisher::{Publisher, list};
use crate::reshape::Reshaper;
use crate::{create_tables, sequences};

impl Caller<'_> {
    pub(super) fn refresh(
        &mut self,
        publisher: &mut Publisher,
        subscription: &Subscription,
        copy_data: bool,
    ) -> Result<()> {
        for name in publisher.missing_publications()? {
            let message = format!("publication \"{name}\" does not exist on the publisher");
            self.warn(Error::new(SqlState::UNDEFINED_OBJECT, message));
        }
        // A relay follows its publications by itself.
        if subscription.options.relay {
            return Ok(());
        }
        let transaction = &self.transaction.clone();
        let mut published = HashSet::new();
        let mut added = HashSet::new();
        let mut made = Vec::new();
        let state = if copy_data { SyncState::Initial } else { SyncState::Ready };
        for (schema, name) in publisher.tables()? {
            let (table, created) = match find(transaction, &schema, &name)? {
                Some(table) => (table, false),
                None => {
                    (create(self.sql, transaction, publisher, subscription, &schema, &name)?, true)
                }
            };
            published.insert(table.id);
            made.extend(created.then(|| table.clone()));
            if transaction
                .catalog(|catalog| subscribed_table(catalog, subscription.id, table.id))
                .is_none()
            {
                add_subscribed_table(transaction, subscription.id, table.id, state, created)?;
                added.insert((schema, name));
            }
        }
        add_foreign_keys(self.sql, transaction, publisher, subscription, &made)?;
        for old in transaction.catalog(|catalog| subscribed_tables_of(catalog, subscription.id)) {
            if !published.contains(&old.table)
                && let Some(locked) = transaction.lock_object(old.id, LockMode::AccessExclusive)?
            {
                transaction.remove(&locked)?;
            }
        }
        sequences::catch_up(self.sql, transaction, &subscription.options, publisher)?;
        for (schema, name) in publisher.tables_with_partial_keys()? {
            self.warn(partial_key(&schema, &name));
        }
        if copy_data && subscription.options.local_only {
            let relayed =
                publisher.subscribed_tables()?.into_iter().filter(|it| added.contains(it));
            let names: Vec<_> = relayed.map(|(schema, name)| format!("{schema}.{name}")).collect();
            if !names.is_empty() {
                self.warn(copies_other_origins(subscription, &names));
            }
        }
        Ok(())
    }
}

fn partial_key(schema: &str, name: &str) -> Error {
    let message = format!(
        "the publisher does not send a generated column in the key of table \"{schema}.{name}\""
    );
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail("The subscription will stop at an update or a delete that could mean several rows.")
        .hint("Give the table REPLICA IDENTITY FULL on the publisher.")
}

fn copies_other_origins(subscription: &Subscription, tables: &[String]) -> Error {
    let message = format!(
        "subscription \"{}\" requested copy_data with origin = NONE but might copy data that had a different origin",
        subscription.name
    );
    let tables = list(tables, |name| format!("\"{name}\""));
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail(format!("The publisher has subscriptions that write to {tables}."))
}

/// Creates the published tables that are missing here, and subscribes to them.
pub(crate) fn add_missing_tables(
    backend: &Arc<Backend>,
    transaction: &Rc<Transaction>,
    sql: &mut dyn Statements,
    subscription: &Subscription,
) -> Result<()> {
    let mut publisher = Publisher::connect(subscription, &subscription.name, backend)?;
    let mut created = Vec::new();
    for (schema, name) in publisher.tables()? {
        if transaction
            .catalog(|catalog| table_named(catalog, subscription.database, &schema, &name))
            .is_none()
        {
            let table = create(sql, transaction, &mut publisher, subscription, &schema, &name)?;
            add_subscribed_table(transaction, subscription.id, table.id, SyncState::Initial, true)?;
            created.push(table);
        }
    }
    add_foreign_keys(sql, transaction, &mut publisher, subscription, &created)?;
    sequences::catch_up(sql, transaction, &subscription.options, &mut publisher)
}

/// Gives new tables the foreign keys whose parents were created after them.
fn add_foreign_keys(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    publisher: &mut Publisher,
    subscription: &Subscription,
    created: &[Arc<Table>],
) -> Result<()> {
    for table in created.iter().filter(|_| subscription.options.ddl && created.len() > 1) {
        let definition = publisher.definition(&table.schema, &table.name)?;
        Reshaper { sql, transaction }.follow_foreign_keys(table.id, &[], &definition)?;
    }
    Ok(())
}

/// Finds a table without locking it, since an entry for a dropped table does no harm.
fn find(transaction: &Transaction, schema: &str, name: &str) -> Result<Option<Arc<Table>>> {
    match transaction.catalog(|catalog| catalog.relation(transaction.database(), schema, name)) {
        Some(Object::Table(table)) if table.name == name => Ok(Some(table)),
        Some(_) => {
            let message =
                format!("cannot use relation \"{schema}.{name}\" as logical replication target");
            Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message).detail("It is not a table."))
        }
        None => Ok(None),
    }
}

fn create(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    publisher: &mut Publisher,
    subscription: &Subscription,
    schema: &str,
    name: &str,
) -> Result<Arc<Table>> {
    let options = &subscription.options;
    if options.ddl || options.create_tables && options.sequences {
        Reshaper { sql, transaction }.create(&publisher.definition(schema, name)?)?;
    } else if options.create_tables {
        create_tables::create(sql, transaction, &publisher.table(schema, name)?)?;
    }
    find(transaction, schema, name)?.ok_or_else(|| {
        Error::new(
            SqlState::UNDEFINED_TABLE,
            format!("relation \"{schema}.{name}\" does not exist"),
        )
        .hint("Create it here, or give the subscription create_tables = true.")
    })
}
