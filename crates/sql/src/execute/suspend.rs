//! Rows that are read after their statement has ended.

use wakeline_engine::StatementView;
use wakeline_types::Result;

use super::{Budget, Operator, Row, Rows, row_bytes, stream};
use crate::context::Context;

/// Makes `rows` keep the current statement's view of the data while later statements run.
pub fn pinned(context: &Context, rows: Rows) -> Result<Rows> {
    Ok(Box::new(Pinned { view: context.transaction()?.statement_view(), rows }))
}

struct Pinned {
    view: StatementView,
    rows: Rows,
}

impl Operator for Pinned {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.transaction()?.viewing(&self.view, || self.rows.next(context, row))
    }
}

/// Computes all of `rows` now, and holds them in memory. If they exceed `work_mem`, the error names
/// `purpose`.
pub fn materialize(context: &mut Context, mut rows: Rows, purpose: &'static str) -> Result<Rows> {
    let mut budget = Budget::new(purpose, context);
    let mut all = Vec::new();
    let mut row = Row::new();
    while rows.next(context, &mut row)? {
        budget.used_bytes += row_bytes(&row);
        budget.check()?;
        all.push(std::mem::take(&mut row));
    }
    Ok(Box::new(stream::Ready(all.into_iter())))
}
