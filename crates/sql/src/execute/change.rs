//! The operators that write. Each gives one row for every row that it changed.
//!
//! A statement's scans never see its own writes, so reading and writing can alternate freely.

use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_engine::RowId;
use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::Value;

use super::scan::TableScan;
use super::stream::Project;
use super::{Operator, Row, Rows, fold_all, start};
use crate::bind::Checks;
use crate::context::Context;
use crate::plan::{Action, Scan};

pub fn start_change(
    context: &mut Context,
    table: Arc<Table>,
    action: Action,
    mut returning: Vec<Expr>,
) -> Result<Rows> {
    let checks = Checks::of(&table, &context.style)?;
    let changed: Rows = match action {
        Action::Insert(source) => {
            Box::new(Insert { table, checks, source: start(context, source)? })
        }
        Action::Upsert(upsert) => {
            Box::new(super::upsert::Upserting::open(context, table, checks, upsert)?)
        }
        Action::Update { scan, filter, mut assignments } => {
            assignments.iter_mut().try_for_each(|(_, value)| value.fold(context))?;
            Box::new(Update {
                table,
                checks,
                matches: Matches::open(context, scan, filter)?,
                assignments,
            })
        }
        Action::Delete { scan, filter } => {
            Box::new(Delete { table, matches: Matches::open(context, scan, filter)? })
        }
    };
    fold_all(context, &mut returning)?;
    Ok(Box::new(Project { input: changed, outputs: returning, source: Row::new() }))
}

struct Insert {
    table: Arc<Table>,
    checks: Checks,
    source: Rows,
}

impl Operator for Insert {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if !self.source.next(context, row)? {
            return Ok(false);
        }
        self.checks.verify(context, row)?;
        context.transaction()?.insert(&self.table, row).map(|()| true)
    }
}

/// The rows that a `WHERE` clause picks.
struct Matches {
    scan: TableScan,
    filter: Option<Expr>,
}

impl Matches {
    fn open(context: &mut Context, scan: Scan, mut filter: Option<Expr>) -> Result<Matches> {
        fold_all(context, filter.as_mut_slice())?;
        Ok(Matches { scan: TableScan::open(context, scan)?, filter })
    }

    fn holds(&self, context: &mut Context, row: &[Value]) -> Result<bool> {
        self.filter.as_ref().map_or(Ok(true), |filter| filter.holds(row, context))
    }

    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<Option<RowId>> {
        while let Some(id) = self.scan.next_with_id(context, row)? {
            if self.holds(context, row)? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }
}

struct Update {
    table: Arc<Table>,
    checks: Checks,
    matches: Matches,
    assignments: Vec<(usize, Expr)>,
}

impl Operator for Update {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let transaction = context.transaction()?;
        while let Some(id) = self.matches.next(context, row)? {
            let change = |old: &[Value], is_newer| {
                if is_newer && !self.matches.holds(context, old)? {
                    return Ok(None);
                }
                let mut new = old.to_vec();
                for (place, value) in &self.assignments {
                    new[*place] = value.eval(old, context)?;
                }
                self.checks.verify(context, &new).map(|()| Some(new))
            };
            if let Some(new) = transaction.update(&self.table, id, std::mem::take(row), change)? {
                *row = new;
                return Ok(true);
            }
        }
        Ok(false)
    }
}

struct Delete {
    table: Arc<Table>,
    matches: Matches,
}

impl Operator for Delete {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let transaction = context.transaction()?;
        while let Some(id) = self.matches.next(context, row)? {
            let still_matches = |newer: &[Value]| self.matches.holds(context, newer);
            if let Some(old) =
                transaction.delete(&self.table, id, std::mem::take(row), still_matches)?
            {
                *row = old;
                return Ok(true);
            }
        }
        Ok(false)
    }
}
