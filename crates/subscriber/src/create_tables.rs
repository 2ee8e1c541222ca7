//! The `create_tables` option: creates a table like the publisher's, and loosens a column that
//! rejects a row.

use std::rc::Rc;

use wakeline_catalog::{Object, Table};
use wakeline_engine::Transaction;
use wakeline_sql::Statements;
use wakeline_types::{Error, Result, Severity, SqlState};
use wakeline_value::{Type, Typmod};

use crate::client::quote_name;
use crate::message::{IdentityKind, RemoteColumn, RemoteRelation};
use crate::publisher::{RemoteTable, list};
use crate::target::UNREADABLE;

pub(crate) fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", quote_name(schema), quote_name(name))
}

/// The local type for a column. A type that Wakeline lacks is stored as text.
pub(crate) fn local_type(column: &RemoteColumn) -> (Type, Typmod) {
    match Type::from_oid(column.ty).filter(|ty| ty.is_storable()) {
        Some(ty) => (ty, column.typmod),
        None => (Type::Text, Typmod::NONE),
    }
}

pub(crate) fn definition(column: &RemoteColumn) -> String {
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

/// Creates the table with the publisher's columns, `NOT NULL` constraints, primary key and replica
/// identity.
pub(crate) fn create(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    remote: &RemoteTable,
) -> Result<()> {
    let RemoteRelation { schema, name, columns, identity } = &remote.relation;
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
            None if *identity == IdentityKind::Full => "FULL".to_owned(),
            None => return Ok(()),
        };
    sql.execute(transaction, &format!("ALTER TABLE {table} REPLICA IDENTITY {identity}"))
}

/// Alters a table that the subscription created, so that it accepts the row that failed with
/// `error`. A null shows that the publisher has dropped the column or its `NOT NULL`. Returns
/// whether the table was altered.
pub(crate) fn relax(
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    table: &Table,
    error: &Error,
) -> Result<bool> {
    let Some([.., column]) = &error.column else { return Ok(false) };
    let table = qualified(&table.schema, &table.name);
    let column = quote_name(column);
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
