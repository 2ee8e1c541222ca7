//! `FOR UPDATE` and its kin. Rows are locked after any sort and before any limit, so that rows beyond
//! the limit are not locked.

use wakeline_engine::RowId;
use wakeline_types::Result;
use wakeline_value::Value;

use super::sort::sorted_by;
use super::{Operator, Row, Rows, start};
use crate::context::Context;
use crate::plan::{Lock, LockedTable, Recheck};

pub struct LockRows {
    input: Rows,
    tables: Vec<LockedTable>,
    rechecks: Vec<Recheck>,
}

impl LockRows {
    pub fn open(context: &mut Context, lock: Lock) -> Result<LockRows> {
        let Lock { input, tables, rechecks, order, presorted } = lock;
        let transaction = context.transaction()?;
        tables
            .iter()
            .try_for_each(|it| transaction.require_writable(it.lock.strength.statement()))?;
        let input = start(context, input)?;
        let input =
            if order.is_empty() { input } else { sorted_by(context, input, order, presorted) };
        Ok(LockRows { input, tables, rechecks })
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
        while self.input.next(context, row)? {
            if self.lock(context, row)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
