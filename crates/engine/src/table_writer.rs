//! The one path by which statements, `COPY` and subscriptions write a table's rows.
//!
//! A [`Transaction`] enforces `NOT NULL`, keys and unique indexes as it writes. Check constraints
//! are SQL expressions, which the engine cannot evaluate, so the caller supplies them as
//! [`RowChecks`]. A [`TableWriter`] runs those on every new row version before it is written.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_types::{Oid, Result};
use wakeline_value::Value;

use crate::txn::{RowId, Transaction, Upsert};

/// The constraints of one table that a layer above the engine evaluates.
pub trait RowChecks {
    /// What evaluating them needs, besides the transaction.
    type Session;

    /// Fails if `row` violates a constraint.
    fn check(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut Self::Session,
        row: &[Value],
    ) -> Result<()>;
}

/// `None` stands for a table that has nothing to check.
impl<C: RowChecks> RowChecks for Option<C> {
    type Session = C::Session;

    #[inline]
    fn check(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut C::Session,
        row: &[Value],
    ) -> Result<()> {
        self.as_ref().map_or(Ok(()), |checks| checks.check(transaction, session, row))
    }
}

/// Writes rows to one table. A writer that only deletes can have `()` for its checks.
pub struct TableWriter<C> {
    table: Arc<Table>,
    checks: C,
}

/// A row that has passed [`TableWriter::check`].
#[derive(Clone, Copy)]
pub struct CheckedRow<'a>(&'a [Value]);

impl<C> TableWriter<C> {
    pub fn new(table: Arc<Table>, checks: C) -> TableWriter<C> {
        TableWriter { table, checks }
    }

    pub fn checks(&self) -> &C {
        &self.checks
    }

    /// Deletes a row as [`Transaction::delete`] does.
    #[inline]
    pub fn delete(
        &self,
        transaction: &Transaction,
        id: RowId,
        values: Vec<Value>,
        still_matches: impl FnMut(&[Value]) -> Result<bool>,
    ) -> Result<Option<Vec<Value>>> {
        transaction.delete(&self.table, id, values, still_matches)
    }
}

impl<C: RowChecks> TableWriter<C> {
    #[inline]
    pub fn check<'a>(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut C::Session,
        row: &'a [Value],
    ) -> Result<CheckedRow<'a>> {
        self.checks.check(transaction, session, row).map(|()| CheckedRow(row))
    }

    #[inline]
    pub fn insert(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut C::Session,
        row: &[Value],
    ) -> Result<()> {
        self.check(transaction, session, row)?;
        transaction.insert(&self.table, row)
    }

    /// Inserts a row as [`Transaction::insert_unless_taken`] does. The row is checked beforehand,
    /// because `ON CONFLICT` may retry the insert and must evaluate the checks only once.
    #[inline]
    pub fn insert_unless_taken(
        &self,
        transaction: &Transaction,
        row: CheckedRow<'_>,
        arbiters: &[Oid],
    ) -> Result<Upsert> {
        transaction.insert_unless_taken(&self.table, row.0, arbiters)
    }

    /// Updates a row as [`Transaction::update`] does, and checks each row that `change` returns.
    #[inline]
    pub fn update(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut C::Session,
        id: RowId,
        values: Vec<Value>,
        mut change: impl FnMut(&mut C::Session, &[Value], bool) -> Result<Option<Vec<Value>>>,
    ) -> Result<Option<Vec<Value>>> {
        transaction.update(&self.table, id, values, |old, is_newer| {
            let Some(new) = change(session, old, is_newer)? else { return Ok(None) };
            self.check(transaction, session, &new)?;
            Ok(Some(new))
        })
    }
}
