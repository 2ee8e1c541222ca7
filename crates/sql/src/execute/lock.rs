//! `FOR UPDATE` and its kin. Rows are locked after any sort and before any limit, so that rows beyond
//! the limit are not locked.

use std::vec;

use wakeline_engine::RowId;
use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::Value;

use super::sort::compare;
use super::{Budget, Operator, Row, Rows, row_bytes, start};
use crate::context::Context;
use crate::plan::{Lock, LockedTable, Recheck, SortKey};

pub struct LockRows {
    input: Rows,
    tables: Vec<LockedTable>,
    rechecks: Vec<Recheck>,
    /// The sort keys. This is empty once the rows have been sorted.
    order: Vec<SortKey<Expr>>,
    sorted: Option<vec::IntoIter<(Row, Row)>>,
}

impl LockRows {
    pub fn open(context: &mut Context, lock: Lock) -> Result<LockRows> {
        let Lock { input, tables, rechecks, order } = lock;
        let transaction = context.transaction()?;
        tables
            .iter()
            .try_for_each(|it| transaction.require_writable(it.lock.strength.statement()))?;
        Ok(LockRows { input: start(context, input)?, tables, rechecks, order, sorted: None })
    }

    fn candidate(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        match &mut self.sorted {
            Some(sorted) => Ok(sorted.next().map(|(_, next)| *row = next).is_some()),
            None => self.input.next(context, row),
        }
    }

    fn sort(&mut self, context: &mut Context) -> Result<()> {
        let order = std::mem::take(&mut self.order);
        let mut budget = Budget::new("sorting", context);
        let mut rows = Vec::new();
        let mut row = Row::new();
        while self.input.next(context, &mut row)? {
            let key =
                order.iter().map(|key| key.by.eval(&row, context)).collect::<Result<Row>>()?;
            budget.spend(row_bytes(&key) + row_bytes(&row))?;
            rows.push((key, std::mem::take(&mut row)));
        }
        let place = |(by, key): (usize, &SortKey<Expr>)| SortKey {
            by,
            descending: key.descending,
            nulls_first: key.nulls_first,
        };
        let keys: Vec<_> = order.iter().enumerate().map(place).collect();
        rows.sort_by(|a, b| compare(&keys, &a.0, &b.0));
        self.sorted = Some(rows.into_iter());
        Ok(())
    }

    /// Locks the tables' rows that make up `row`, and gives it their newest values. Returns false if
    /// one is gone or skipped, or if the newest values no longer meet the query's conditions.
    fn lock(&self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let transaction = context.transaction()?;
        let mut has_changed = false;
        for LockedTable { table, first, lock } in &self.tables {
            let places = *first..first + table.columns.len();
            let id = RowId::from_value(table, &row[places.end])?;
            let seen = row[places.clone()].to_vec();
            let mut has_newer = false;
            // A row of a lone table is tested before it is locked, so that no lock is taken in vain.
            let still_matches = |newer: &[Value]| {
                has_newer = true;
                let mut candidate = row.clone();
                candidate[places.clone()].clone_from_slice(newer);
                Ok(self.tables.len() > 1 || self.recheck(context, &mut candidate)?)
            };
            let Some(newest) = transaction.lock_row(table, id, seen, *lock, still_matches)? else {
                return Ok(false);
            };
            has_changed |= has_newer;
            row.splice(places, newest);
        }
        Ok(!has_changed || self.recheck(context, row)?)
    }

    fn recheck(&self, context: &mut Context, row: &mut Row) -> Result<bool> {
        for Recheck { condition, optional } in &self.rechecks {
            match optional {
                _ if condition.holds(row, context)? => {}
                Some(places) => row[places.clone()].fill(Value::Null),
                None => return Ok(false),
            }
        }
        Ok(true)
    }
}

impl Operator for LockRows {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if !self.order.is_empty() {
            self.sort(context)?;
        }
        while self.candidate(context, row)? {
            if self.lock(context, row)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
