//! `FOR UPDATE`. Rows are locked after any sort and before any limit, so that rows beyond the limit
//! are not locked.

use std::sync::Arc;
use std::vec;

use wakeline_catalog::Table;
use wakeline_engine::{RowId, RowWait};
use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::Value;

use super::scan::TableScan;
use super::sort::compare;
use super::{Budget, Operator, Row, fold_all, row_bytes};
use crate::context::Context;
use crate::plan::{Lock, SortKey};

pub struct LockRows {
    table: Arc<Table>,
    scan: TableScan,
    filter: Option<Expr>,
    /// The sort keys. This is empty once the rows have been sorted.
    order: Vec<SortKey<Expr>>,
    sorted: Option<vec::IntoIter<(Row, RowId, Row)>>,
    wait: RowWait,
}

impl LockRows {
    pub fn open(context: &mut Context, lock: Lock) -> Result<LockRows> {
        let Lock { scan, mut filter, order, wait } = lock;
        context.transaction()?.require_writable("SELECT FOR UPDATE")?;
        fold_all(context, filter.as_mut_slice())?;
        Ok(LockRows {
            table: scan.table.clone(),
            scan: TableScan::open(context, scan)?,
            filter,
            order,
            sorted: None,
            wait,
        })
    }

    fn matches(&self, context: &mut Context, row: &[Value]) -> Result<bool> {
        self.filter.as_ref().map_or(Ok(true), |filter| filter.holds(row, context))
    }

    fn candidate(&mut self, context: &mut Context) -> Result<Option<(RowId, Row)>> {
        if let Some(sorted) = &mut self.sorted {
            return Ok(sorted.next().map(|(_, id, row)| (id, row)));
        }
        let mut row = Row::new();
        while let Some(id) = self.scan.next_with_id(context, &mut row)? {
            if self.matches(context, &row)? {
                return Ok(Some((id, row)));
            }
        }
        Ok(None)
    }

    fn sort(&mut self, context: &mut Context) -> Result<()> {
        let order = std::mem::take(&mut self.order);
        let mut budget = Budget::new("sorting", context);
        let mut rows = Vec::new();
        while let Some((id, row)) = self.candidate(context)? {
            let key =
                order.iter().map(|key| key.by.eval(&row, context)).collect::<Result<Row>>()?;
            budget.spend(row_bytes(&key) + row_bytes(&row))?;
            rows.push((key, id, row));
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
}

impl Operator for LockRows {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if !self.order.is_empty() {
            self.sort(context)?;
        }
        let transaction = context.transaction()?;
        while let Some((id, values)) = self.candidate(context)? {
            let still_matches = |newer: &[Value]| self.matches(context, newer);
            if let Some(locked) =
                transaction.lock_row(&self.table, id, values, self.wait, still_matches)?
            {
                *row = locked;
                return Ok(true);
            }
        }
        Ok(false)
    }
}
