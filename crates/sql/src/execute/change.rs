//! The operators that write. Each returns one row for every row that it changed.
//!
//! A statement's scans never see its own writes, so reading and writing can alternate freely.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Modification, Table};
use wakeline_engine::{RowId, TableWriter};
use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::Value;

use super::condition::Condition;
use super::join::Matcher;
use super::scan::TableScan;
use super::stream::Project;
use super::{Operator, Row, Rows, fold_all, start};
use crate::context::Context;
use crate::plan::{Action, Gauge, Target};
use crate::rules::Rules;

pub fn start_change(
    context: &mut Context,
    table: Arc<Table>,
    action: Action,
    mut returning: Vec<Expr>,
) -> Result<Rows> {
    let modification = match &action {
        Action::Insert(_) => None,
        Action::Upsert(upsert) => upsert.update.as_ref().map(|_| Modification::Update),
        Action::Update { .. } => Some(Modification::Update),
        Action::Delete(_) => Some(Modification::Delete),
    };
    if let Some(change) = modification {
        context.transaction()?.catalog(|catalog| catalog.check_identity(&table, change))?;
    }
    let changed: Rows = match action {
        Action::Insert(source) => {
            let source = start(context, source)?;
            Box::new(Insert { writer: context.table_writer(table)?, source })
        }
        Action::Upsert(upsert) => {
            let writer = context.table_writer(table)?;
            Box::new(super::upsert::Upserting::open(context, writer, upsert)?)
        }
        Action::Update { target, mut assignments } => {
            let writer = context.table_writer(table)?;
            assignments.iter_mut().try_for_each(|(_, value)| value.fold(context))?;
            Box::new(Update { writer, matches: Matches::open(context, target)?, assignments })
        }
        Action::Delete(target) => {
            let writer = context.table_writer(table)?;
            Box::new(Delete { writer, matches: Matches::open(context, target)? })
        }
    };
    fold_all(context, &mut returning)?;
    Ok(Box::new(Project { input: changed, outputs: returning, source: Row::new() }))
}

struct Insert {
    writer: TableWriter<Rules>,
    source: Rows,
}

impl Operator for Insert {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if !self.source.next(context, row)? {
            return Ok(false);
        }
        self.writer.insert(&context.transaction()?, context, row).map(|()| true)
    }
}

/// The rows that match the `WHERE` clause of an `UPDATE` or a `DELETE`.
struct Matches {
    /// `None` if the guard does not hold.
    scan: Option<TableScan>,
    filter: Option<Condition>,
    others: Option<Matcher>,
    /// The last matching row, followed by the columns that it joined with in the other tables.
    joined: Row,
    gauge: Option<Rc<Gauge>>,
}

impl Matches {
    fn open(context: &mut Context, target: Target) -> Result<Matches> {
        let Target { mut scan, guard, filter, others, gauge } = target;
        let mut may_match = guard.map_or(Ok(true), |guard| guard.holds(&[], context))?;
        let filter = filter.map(|it| Condition::new(context, it)).transpose()?;
        let mut others = others.map(|search| Matcher::new(context, *search)).transpose()?;
        if let Some(others) = others.as_mut().filter(|_| may_match) {
            may_match =
                others.narrow_outer(context, &mut scan, filter.as_ref().map(Condition::expr))?;
        }
        gauge.iter().for_each(|gauge| gauge.count_loop());
        Ok(Matches {
            scan: may_match.then(|| TableScan::open(context, scan)).transpose()?,
            filter,
            others,
            joined: Row::new(),
            gauge,
        })
    }

    fn holds(&mut self, context: &mut Context, row: &[Value]) -> Result<bool> {
        let holds = self.filter.as_mut().map_or(Ok(true), |filter| filter.holds(row, context))?;
        let Some(others) = self.others.as_mut().filter(|_| holds) else { return Ok(holds) };
        others.seek(context, row)?;
        others.next_match(context, row, &mut self.joined)
    }

    /// The input of the statement's expressions for the last matching row.
    fn input<'a>(&'a self, row: &'a [Value]) -> &'a [Value] {
        if self.others.is_some() { &self.joined } else { row }
    }

    /// Appends the columns of the other tables to a changed row, for `RETURNING`.
    fn with_others(&self, mut row: Row) -> Row {
        row.extend(self.joined.iter().skip(row.len()).cloned());
        row
    }

    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<Option<RowId>> {
        let Some(gauge) = self.gauge.clone() else { return self.find(context, row) };
        let found = gauge.time(|| self.find(context, row))?;
        gauge.count_rows(found.is_some().into());
        Ok(found)
    }

    fn find(&mut self, context: &mut Context, row: &mut Row) -> Result<Option<RowId>> {
        while let Some(scan) = &mut self.scan
            && let Some(id) = scan.next_with_id(context, row)?
        {
            if self.holds(context, row)? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }
}

struct Update {
    writer: TableWriter<Rules>,
    matches: Matches,
    assignments: Vec<(usize, Expr)>,
}

impl Operator for Update {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let transaction = context.transaction()?;
        while let Some(id) = self.matches.next(context, row)? {
            let change = |context: &mut Context, old: &[Value], is_newer| {
                if is_newer && !self.matches.holds(context, old)? {
                    return Ok(None);
                }
                let mut new = old.to_vec();
                for (place, value) in &self.assignments {
                    new[*place] = value.eval(self.matches.input(old), context)?;
                }
                Ok(Some(new))
            };
            let old = std::mem::take(row);
            if let Some(new) = self.writer.update(&transaction, context, id, old, change)? {
                *row = self.matches.with_others(new);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

struct Delete {
    writer: TableWriter<Rules>,
    matches: Matches,
}

impl Operator for Delete {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let transaction = context.transaction()?;
        while let Some(id) = self.matches.next(context, row)? {
            let still_matches =
                |context: &mut Context, newer: &[Value]| self.matches.holds(context, newer);
            if let Some(old) =
                self.writer.delete(&transaction, context, id, std::mem::take(row), still_matches)?
            {
                *row = self.matches.with_others(old);
                return Ok(true);
            }
        }
        Ok(false)
    }
}
