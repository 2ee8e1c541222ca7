//! Subqueries in expressions.
//!
//! A subquery that reads the current row runs once for each row, and stops as soon as its result is
//! known. Any other subquery runs when it is first needed, and its result is cached. A subquery that only
//! tests for membership can instead be answered from a [`KeySet`](crate::plan::KeySet).

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;
use wakeline_value::array::Array;

use super::keys::Keys;
use super::spill::RowBuffer;
use super::{Row, start};
use crate::context::Context;
use crate::plan::{Plan, Subquery, SubqueryKind, Work};

pub enum CachedResult {
    Value(Value),
    Rows(RefCell<RowBuffer>),
    Keys(Keys),
}

pub fn answer(context: &mut Context, subquery: &Subquery, operands: &[Value]) -> Result<Value> {
    let (compared, captured) = operands.split_at(subquery.compared);
    let probe = subquery.probe.as_ref().filter(|_| subquery.null_is_false.get());
    if (!captured.is_empty() || probe.is_some()) && !is_time_for_keys(subquery) {
        subquery.bindings.set(captured.to_vec());
        let Some(probe) = probe else { return compute(context, subquery, compared) };
        probe.operands.set(compared.to_vec());
        return start(context, probe.plan.clone())?.next(context, &mut Row::new()).map(Value::from);
    }
    match (&*cached(context, subquery)?, &subquery.kind, &subquery.key_set) {
        (CachedResult::Value(value), ..) => Ok(value.clone()),
        (CachedResult::Rows(rows), SubqueryKind::Any(test), _) => {
            let mut indexes = 0..rows.borrow().len();
            any(context, test, compared, |context, row| {
                context.backend.check()?;
                let Some(index) = indexes.next() else { return Ok(false) };
                row.clone_from(rows.borrow_mut().get(index)?);
                Ok(true)
            })
        }
        (CachedResult::Keys(keys), kind, Some(set)) => {
            let mut sought = Row::new();
            // The operands are not computed for an empty set, just as they would not be for no row.
            if !keys.is_empty() {
                Expr::eval_all(&set.sought, operands, context, &mut sought)?;
            }
            let found = keys.contain(&sought)?;
            let is_unknown = !found
                && matches!(kind, SubqueryKind::Any(_))
                && keys.may_contain(context, &sought)?;
            Ok((!is_unknown).then_some(found).into())
        }
        _ => Err(Error::new(SqlState::INTERNAL_ERROR, "a subquery kept the wrong kind of answer")),
    }
}

/// The values in some columns of a subquery's key set, unless they are too many for memory.
pub fn key_values(
    context: &mut Context,
    subquery: &Subquery,
    columns: &[usize],
) -> Result<Option<Vec<Row>>> {
    let CachedResult::Keys(keys) = &*cached(context, subquery)? else { return Ok(None) };
    Ok(keys.values_in_memory(columns))
}

/// Counts a run of a correlated subquery. Returns whether its key set is there already, or would by now
/// have cost less than the runs.
fn is_time_for_keys(subquery: &Subquery) -> bool {
    let Some(set) = &subquery.key_set else { return false };
    let version = subquery.dependencies.version();
    let (counted_version, runs) = set.runs.get();
    let runs = if counted_version == version { runs + 1 } else { 1 };
    set.runs.set((version, runs));
    runs > set.runs_max || subquery.cached.borrow().as_ref().is_some_and(|it| it.0 == version)
}

fn cached(context: &mut Context, subquery: &Subquery) -> Result<Rc<CachedResult>> {
    let version = subquery.dependencies.version();
    let result = match subquery.cached.take().filter(|cached| cached.0 == version) {
        Some((_, result)) => result,
        None => Rc::new(compute_for_cache(context, subquery)?),
    };
    subquery.cached.replace(Some((version, result.clone())));
    Ok(result)
}

fn compute(context: &mut Context, subquery: &Subquery, compared: &[Value]) -> Result<Value> {
    let Some(hashed) = &subquery.hashed else {
        return run(context, subquery, &subquery.plan, compared);
    };
    let mut counted_run = |plan, work: &Cell<Work>| {
        let before = context.tested_rows;
        let value = run(context, subquery, plan, compared)?;
        let tested = context.tested_rows - before;
        work.update(|it| Work { runs: it.runs + 1, tested_rows: it.tested_rows + tested });
        Ok::<_, Error>(value)
    };
    if hashed.is_preferred() {
        match counted_run(&hashed.plan, &hashed.hashed_work) {
            // The table is built from all the rows, and one that no outer row matches may have failed.
            Err(error) if error.code.is_caused_by_a_row() => hashed.has_failed.set(true),
            outcome => return outcome,
        }
    }
    counted_run(&subquery.plan, &hashed.direct_work)
}

fn run(
    context: &mut Context,
    subquery: &Subquery,
    plan: &Plan,
    compared: &[Value],
) -> Result<Value> {
    let mut rows = start(context, plan.clone())?;
    let mut row = Row::new();
    match &subquery.kind {
        SubqueryKind::Exists => rows.next(context, &mut row).map(Value::from),
        SubqueryKind::Any(test) => {
            any(context, test, compared, |context, row| rows.next(context, row))
        }
        SubqueryKind::Array | SubqueryKind::NestedArray => {
            let list = Array::list(std::iter::from_fn(|| {
                let found = rows.next(context, &mut row);
                found.map(|found| found.then(|| row.swap_remove(0))).transpose()
            }))?;
            let is_nested = matches!(subquery.kind, SubqueryKind::NestedArray);
            Ok(if is_nested { Array::accumulate(&list)? } else { list }.into())
        }
        SubqueryKind::Scalar => {
            if !rows.next(context, &mut row)? {
                return Ok(Value::Null);
            }
            if rows.next(context, &mut Row::new())? {
                let message = "more than one row returned by a subquery used as an expression";
                return Err(Error::new(SqlState::CARDINALITY_VIOLATION, message));
            }
            Ok(row.swap_remove(0))
        }
    }
}

fn any(
    context: &mut Context,
    test: &Expr,
    compared: &[Value],
    mut next: impl FnMut(&mut Context, &mut Row) -> Result<bool>,
) -> Result<Value> {
    let mut row = Row::new();
    let mut tested = Row::new();
    let mut outcome = Value::Bool(false);
    while next(context, &mut row)? {
        tested.clone_from(&row);
        tested.extend_from_slice(compared);
        match test.eval(&tested, context)? {
            Value::Bool(true) => return Ok(true.into()),
            Value::Null => outcome = Value::Null,
            _ => {}
        }
    }
    Ok(outcome)
}

fn compute_for_cache(context: &mut Context, subquery: &Subquery) -> Result<CachedResult> {
    if let Some(set) = &subquery.key_set {
        return Keys::collect(context, set).map(CachedResult::Keys);
    }
    if !matches!(subquery.kind, SubqueryKind::Any(_)) {
        return compute(context, subquery, &[]).map(CachedResult::Value);
    }
    let mut rows = start(context, subquery.plan.clone())?;
    let mut all = RowBuffer::new(context);
    let mut row = Row::new();
    while rows.next(context, &mut row)? {
        all.push(context, &row)?;
    }
    Ok(CachedResult::Rows(all.into()))
}
