//! Follows the publisher's sequences: `ddl` creates them, and `sequences` keeps their values ahead.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Object, Sequence, Series, SubscriptionOptions};
use wakeline_decode::definitions::SequenceDefinition;
use wakeline_engine::{LockMode, Transaction};
use wakeline_sql::Statements;
use wakeline_types::Result;

use crate::create_tables::{create_schema, qualified};
use crate::publisher::Publisher;

fn open(transaction: &Transaction, like: &SequenceDefinition) -> Result<Option<Arc<Sequence>>> {
    let found = transaction.open(&like.schema, &like.name, LockMode::RowExclusive)?;
    Ok(found.and_then(Object::into_sequence))
}

/// The local sequence with the name of `like`, which is created if it does not exist.
pub(crate) fn find_or_create(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    like: &SequenceDefinition,
) -> Result<Option<Arc<Sequence>>> {
    if let Some(found) = open(transaction, like)? {
        return Ok(Some(found));
    }
    create_schema(sql, transaction, &like.schema)?;
    let Series { start, increment, minimum, maximum, cycle } = like.series;
    let name = qualified(&like.schema, &like.name);
    let ty = like.ty;
    let cycle = if cycle { "CYCLE" } else { "" };
    let bounds = format!("MINVALUE {minimum} MAXVALUE {maximum}");
    let create = format!(
        "CREATE SEQUENCE {name} AS {ty} INCREMENT {increment} {bounds} START {start} {cycle}"
    );
    sql.execute(transaction, &create)?;
    open(transaction, like)
}

pub(crate) fn follow(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    options: &SubscriptionOptions,
    remote: &SequenceDefinition,
) -> Result<()> {
    let local = match options.makes_tables() {
        true => find_or_create(sql, transaction, remote)?,
        false => open(transaction, remote)?,
    };
    match local.zip(remote.reserved).filter(|_| options.sequences) {
        Some((local, reserved)) => transaction.pass_value(&local, reserved),
        None => Ok(()),
    }
}

/// Follows the current state of every published sequence. The stream carries only later changes.
pub(crate) fn catch_up(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    options: &SubscriptionOptions,
    publisher: &mut Publisher,
) -> Result<()> {
    if !options.sequences && !options.ddl {
        return Ok(());
    }
    publisher.sequences()?.iter().try_for_each(|remote| follow(sql, transaction, options, remote))
}

/// Drops a sequence, unless a column owns it. An owned sequence is dropped with its column.
pub(crate) fn drop(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    remote: &SequenceDefinition,
) -> Result<()> {
    let Some(local) = open(transaction, remote)? else { return Ok(()) };
    let tables = transaction.catalog(|catalog| catalog.tables(local.database));
    if tables
        .iter()
        .flat_map(|table| &table.columns)
        .any(|column| column.owned_sequence == Some(local.id))
    {
        return Ok(());
    }
    sql.execute(transaction, &format!("DROP SEQUENCE {}", qualified(&local.schema, &local.name)))
}
