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
use crate::reshape::Reshaper;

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
    let name = qualified(&like.schema, &like.name);
    sql.execute(transaction, &format!("CREATE SEQUENCE {name} {}", options(like)))?;
    open(transaction, like)
}

fn options(like: &SequenceDefinition) -> String {
    let Series { start, increment, minimum, maximum, cycle } = like.series;
    let cycle = if cycle { "CYCLE" } else { "NO CYCLE" };
    format!(
        "AS {} INCREMENT {increment} MINVALUE {minimum} MAXVALUE {maximum} START {start} {cycle}",
        like.ty
    )
}

pub(crate) fn change(
    mut reshaper: Reshaper,
    old: &SequenceDefinition,
    new: &SequenceDefinition,
) -> Result<()> {
    let transaction = reshaper.transaction;
    // The catalog is changed directly, since SQL would not move a sequence apart from its table.
    if open(transaction, old)?.is_some() && open(transaction, new)?.is_none() {
        let mut local = open(transaction, old)?.map(Object::Sequence);
        create_schema(reshaper.sql, transaction, &new.schema)?;
        for (own, name) in
            local.iter_mut().flat_map(Object::names_mut).flatten().zip([&new.schema, &new.name])
        {
            own.clone_from(name);
        }
        local.map_or(Ok(()), |moved| transaction.alter(moved))?;
    }
    let Some(local) =
        open(transaction, new)?.filter(|it| (it.series, it.ty) != (new.series, new.ty))
    else {
        return Ok(());
    };
    let is_within = (new.series.minimum..=new.series.maximum)
        .contains(&transaction.sequence_state(&local).last_value);
    let restart = if is_within { "" } else { " RESTART" };
    reshaper.run(format!(
        "ALTER SEQUENCE {} {}{restart}",
        qualified(&new.schema, &new.name),
        options(new)
    ))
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

/// Drops a sequence, unless something uses it. An owned sequence is dropped with its column.
pub(crate) fn drop(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    remote: &SequenceDefinition,
) -> Result<()> {
    let Some(local) = open(transaction, remote)? else { return Ok(()) };
    let users = transaction.catalog(|catalog| catalog.referrers(local.id));
    if users.iter().any(|user| !matches!(user, Object::Comment(_))) {
        return Ok(());
    }
    sql.execute(transaction, &format!("DROP SEQUENCE {}", qualified(&local.schema, &local.name)))
}
