//! `create_tables`: making a table like the publisher's, and following its columns.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Column, Object, Table};
use wakeline_engine::Transaction;
use wakeline_types::{Error, Result, Severity, SqlState};
use wakeline_value::{Type, Typmod};

use crate::Statements;
use crate::client::{quote_literal, quote_name};
use crate::message::{RemoteColumn, RemoteRelation};
use crate::publisher::{FirstValue, Publisher, RemoteTable, list};
use crate::target::UNREADABLE;
use crate::worker::Job;

pub(crate) fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", quote_name(schema), quote_name(name))
}

/// A type that we lack is kept as text.
fn local_type(column: &RemoteColumn) -> (Type, Typmod) {
    match Type::from_oid(column.ty).filter(|ty| ty.is_storable()) {
        Some(ty) => (ty, column.typmod),
        None => (Type::Text, Typmod::NONE),
    }
}

fn definition(column: &RemoteColumn) -> String {
    let (ty, typmod) = local_type(column);
    format!("{} {}", quote_name(&column.name), typmod.format(ty))
}

pub(crate) fn create_schema(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    schema: &str,
) -> Result<()> {
    if transaction.catalog(|catalog| catalog.has_schema(transaction.database(), schema)) {
        return Ok(());
    }
    sql.execute(transaction, &format!("CREATE SCHEMA {}", quote_name(schema)))
}

/// With its columns, their `NOT NULL`, its primary key and its replica identity.
pub(crate) fn create(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    remote: &RemoteTable,
) -> Result<()> {
    let RemoteRelation { schema, name, columns } = &remote.relation;
    create_schema(sql, transaction, schema)?;
    let column = |column: &RemoteColumn| {
        definition(column) + if remote.not_null.contains(&column.name) { " NOT NULL" } else { "" }
    };
    let mut parts: Vec<_> = columns.iter().map(column).collect();
    if !remote.primary_key.is_empty() {
        parts.push(format!("PRIMARY KEY ({})", list(&remote.primary_key, quote_name)));
    }
    let has_index =
        !remote.identity_index.is_empty() && remote.identity_index != remote.primary_key;
    if has_index {
        parts.push(format!("UNIQUE ({})", list(&remote.identity_index, quote_name)));
    }
    let table = qualified(schema, name);
    sql.execute(transaction, &format!("CREATE TABLE {table} ({})", parts.join(", ")))?;

    let made =
        transaction.catalog(|catalog| catalog.relation(transaction.database(), schema, name));
    let identity =
        match made.and_then(Object::into_table).as_ref().and_then(|made| made.indexes.first()) {
            Some(index) => format!("USING INDEX {}", quote_name(&index.name)),
            None if remote.identity_is_full => "FULL".to_owned(),
            None => return Ok(()),
        };
    sql.execute(transaction, &format!("ALTER TABLE {table} REPLICA IDENTITY {identity}"))
}

/// Adds the columns that `table` lacks. If the subscription `created` it, those that have become
/// too narrow are widened too. Returns the table as it then is.
pub(crate) fn follow(
    job: &Job,
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    table: &Arc<Table>,
    remote: &RemoteRelation,
    created: bool,
) -> Result<Arc<Table>> {
    let alter = format!("ALTER TABLE {}", qualified(&table.schema, &table.name));
    for column in &remote.columns {
        let name = quote_name(&column.name);
        match table.column_named(&column.name) {
            Some((_, local)) if created && is_wider(column, local) => {
                let (ty, typmod) = local_type(column);
                sql.execute(
                    transaction,
                    &format!("{alter} ALTER {name} TYPE {}", typmod.format(ty)),
                )?;
            }
            Some(_) => {}
            None => {
                // The stream has nothing for the rows that are there already.
                let subscription = &job.subscription;
                let mut publisher =
                    Publisher::connect(subscription, &subscription.name, job.backend())?;
                let first = match publisher.first_value(remote, &column.name)? {
                    FirstValue::Known(value) => value,
                    FirstValue::Unknown => {
                        sql.tell(unknown_first_value(remote, column));
                        None
                    }
                };
                let default = first.map_or("NULL".to_owned(), |text| quote_literal(&text));
                let add = format!("{alter} ADD COLUMN {} DEFAULT {default}", definition(column));
                sql.execute(transaction, &format!("{add}; {alter} ALTER {name} DROP DEFAULT"))?;
            }
        }
    }
    let now = transaction.catalog(|catalog| catalog.object(table.id)).and_then(Object::into_table);
    Ok(now.unwrap_or_else(|| table.clone()))
}

fn unknown_first_value(table: &RemoteRelation, column: &RemoteColumn) -> Error {
    let message = format!(
        "new column \"{}\" of \"{table}\" is null in the rows that were there",
        column.name
    );
    Error::new(SqlState::WARNING, message)
        .detail("The publisher may have filled it with a default that differs from row to row.")
        .hint("Update those rows on the publisher, to have them sent.")
        .severity(Severity::Warning)
}

fn is_wider(remote: &RemoteColumn, local: &Column) -> bool {
    use Type::{Float4, Float8, Int2, Int4, Int8, Numeric, Text, Varchar};
    let (ty, typmod) = local_type(remote);
    match (local.ty, ty) {
        (old, new) if old == new => {
            !local.typmod.is_none() && (typmod.is_none() || typmod.0 > local.typmod.0)
        }
        (Int2, Int4) | (Int2 | Int4, Int8) | (Int2 | Int4 | Int8, Numeric) | (Float4, Float8) => {
            true
        }
        (Varchar, Text) => true,
        _ => false,
    }
}

/// Changes a table that the subscription made, so that it takes the row which gave `error`. A null
/// shows that the publisher has dropped the column, or its `NOT NULL`. Returns whether it did.
pub(crate) fn relax(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    table: &Table,
    error: &Error,
) -> Result<bool> {
    let Some([.., column]) = &error.column else { return Ok(false) };
    let (table, column) = (qualified(&table.schema, &table.name), quote_name(column));
    let change = match error.code {
        SqlState::NOT_NULL_VIOLATION => "DROP NOT NULL",
        _ if error.routine == Some(UNREADABLE) => "TYPE text",
        _ => return Ok(false),
    };
    sql.execute(transaction, &format!("ALTER TABLE {table} ALTER {column} {change}"))?;
    let message = format!("column {column} of {table} was given {change}: {}", error.message);
    sql.tell(Error::new(SqlState::WARNING, message).severity(Severity::Warning));
    Ok(true)
}
