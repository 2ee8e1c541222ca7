//! Rows that are read after their statement has ended.

use wakeline_engine::StatementView;
use wakeline_types::Result;

use super::spill::RowBuffer;
use super::{Operator, Row, Rows};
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

/// Computes all of `rows` now.
pub fn materialize(context: &mut Context, mut rows: Rows) -> Result<Rows> {
    let mut buffer = RowBuffer::new(context);
    let mut row = Row::new();
    while rows.next(context, &mut row)? {
        buffer.push(context, &row)?;
    }
    Ok(Box::new(Materialized { buffer, returned: 0 }))
}

struct Materialized {
    buffer: RowBuffer,
    returned: usize,
}

impl Operator for Materialized {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        if self.returned == self.buffer.len() {
            return Ok(false);
        }
        row.clone_from(self.buffer.get(self.returned)?);
        self.returned += 1;
        Ok(true)
    }
}
