//! The one path by which statements, `COPY` and subscriptions write a table's rows.
//!
//! A [`Transaction`] enforces `NOT NULL`, keys and unique indexes as it writes. Generated columns,
//! check constraints and foreign keys need SQL, which the engine cannot run, so the caller supplies
//! them as [`RowRules`]. A [`TableWriter`] applies those before and after every write.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_types::{Oid, Result};
use wakeline_value::Value;

use crate::txn::{RowId, Transaction, Upsert};

/// The rules of one table that a layer above the engine applies.
pub trait RowRules {
    /// What applying them needs, besides the transaction.
    type Session;

    /// Computes the generated columns of `row`, and fails if it then violates a constraint. An update
    /// gives the `old` row too.
    fn complete(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut Self::Session,
        old: Option<&[Value]>,
        row: &mut [Value],
    ) -> Result<()>;

    /// Whether [`written`](Self::written) needs the old row of an update.
    fn follows_writes(&self) -> bool {
        false
    }

    /// Hears of a row that has been written. An insert has no `old`, and a delete no `new`.
    fn written(
        &self,
        _session: &mut Self::Session,
        _old: Option<&[Value]>,
        _new: Option<&[Value]>,
    ) -> Result<()> {
        Ok(())
    }
}

/// `None` stands for a table that has no rule. Writes are not followed.
impl<R: RowRules> RowRules for Option<R> {
    type Session = R::Session;

    #[inline]
    fn complete(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut R::Session,
        old: Option<&[Value]>,
        row: &mut [Value],
    ) -> Result<()> {
        self.as_ref().map_or(Ok(()), |rules| rules.complete(transaction, session, old, row))
    }
}

/// Writes rows to one table.
pub struct TableWriter<R> {
    table: Arc<Table>,
    rules: R,
}

/// A row that has passed [`TableWriter::complete`].
#[derive(Clone, Copy)]
pub struct CompleteRow<'a>(&'a [Value]);

impl<'a> CompleteRow<'a> {
    pub fn values(self) -> &'a [Value] {
        self.0
    }
}

impl<R: RowRules> TableWriter<R> {
    pub fn new(table: Arc<Table>, rules: R) -> TableWriter<R> {
        TableWriter { table, rules }
    }

    pub fn rules(&self) -> &R {
        &self.rules
    }

    #[inline]
    pub fn complete<'a>(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut R::Session,
        row: &'a mut [Value],
    ) -> Result<CompleteRow<'a>> {
        self.rules.complete(transaction, session, None, row)?;
        Ok(CompleteRow(row))
    }

    #[inline]
    pub fn insert(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut R::Session,
        row: &mut [Value],
    ) -> Result<()> {
        self.rules.complete(transaction, session, None, row)?;
        transaction.insert(&self.table, row)?;
        self.rules.written(session, None, Some(row))
    }

    /// Inserts a row as [`Transaction::insert_unless_taken`] does. The row is completed beforehand,
    /// because `ON CONFLICT` may retry the insert and must evaluate the rules only once.
    #[inline]
    pub fn insert_unless_taken(
        &self,
        transaction: &Transaction,
        session: &mut R::Session,
        row: CompleteRow<'_>,
        arbiters: &[Oid],
    ) -> Result<Upsert> {
        let outcome = transaction.insert_unless_taken(&self.table, row.0, arbiters)?;
        if matches!(outcome, Upsert::Inserted) {
            self.rules.written(session, None, Some(row.0))?;
        }
        Ok(outcome)
    }

    /// Updates a row as [`Transaction::update`] does, and completes each row that `change` returns.
    #[inline]
    pub fn update(
        &self,
        transaction: &Rc<Transaction>,
        session: &mut R::Session,
        id: RowId,
        values: Vec<Value>,
        mut change: impl FnMut(&mut R::Session, &[Value], bool) -> Result<Option<Vec<Value>>>,
    ) -> Result<Option<Vec<Value>>> {
        let mut replaced = None;
        let written = transaction.update(&self.table, id, values, |old, is_newer| {
            let Some(mut new) = change(session, old, is_newer)? else { return Ok(None) };
            self.rules.complete(transaction, session, Some(old), &mut new)?;
            replaced = self.rules.follows_writes().then(|| old.to_vec());
            Ok(Some(new))
        })?;
        if let Some((old, new)) = replaced.as_deref().zip(written.as_deref()) {
            self.rules.written(session, Some(old), Some(new))?;
        }
        Ok(written)
    }

    /// Deletes a row as [`Transaction::delete`] does.
    #[inline]
    pub fn delete(
        &self,
        transaction: &Transaction,
        session: &mut R::Session,
        id: RowId,
        values: Vec<Value>,
        mut still_matches: impl FnMut(&mut R::Session, &[Value]) -> Result<bool>,
    ) -> Result<Option<Vec<Value>>> {
        let deleted =
            transaction.delete(&self.table, id, values, |row| still_matches(session, row))?;
        if let Some(old) = &deleted {
            self.rules.written(session, Some(old), None)?;
        }
        Ok(deleted)
    }
}
