//! Subqueries in expressions.
//!
//! A subquery that reads the current row runs once for each row, and stops as soon as its result is
//! known. Any other subquery runs when it is first needed, and its result is cached.

use std::collections::HashSet;
use std::rc::Rc;

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;
use wakeline_value::array::Array;

use super::group::{ENTRY_BYTES, encode_hash_key};
use super::{Budget, Row, row_bytes, start};
use crate::context::Context;
use crate::plan::{Subquery, SubqueryKind};

pub enum CachedResult {
    Value(Value),
    Rows(Vec<Row>),
    /// For `= ANY`: a hash set of the subquery's non-null values, and whether it returned a null.
    Members {
        hash_keys: HashSet<Box<[u8]>>,
        has_null: bool,
    },
}

pub fn answer(context: &mut Context, subquery: &Subquery, operands: &[Value]) -> Result<Value> {
    let (compared, captured) = operands.split_at(subquery.compared);
    if !captured.is_empty() {
        subquery.bindings.set(captured.to_vec());
        return compute(context, subquery, compared);
    }
    let version = subquery.dependencies.version();
    let cached = subquery.cached.take().filter(|cached| cached.0 == version);
    let cached = cached
        .map_or_else(|| compute_for_cache(context, subquery).map(Rc::new), |cached| Ok(cached.1))?;
    subquery.cached.replace(Some((version, cached.clone())));
    match (&*cached, &subquery.kind) {
        (CachedResult::Value(value), _) => Ok(value.clone()),
        (CachedResult::Rows(rows), SubqueryKind::Any(test)) => {
            let mut rows = rows.iter();
            any(context, test, compared, |context, row| {
                context.backend.check()?;
                Ok(rows.next().map(|next| row.clone_from(next)).is_some())
            })
        }
        (CachedResult::Members { hash_keys, has_null }, SubqueryKind::Any(test)) => {
            let [sought, _] = equality(test).ok_or_else(mismatch)?;
            let sought = sought.eval(&[&[Value::Null], compared].concat(), context)?;
            let is_unknown = *has_null || sought.is_null() && !hash_keys.is_empty();
            let mut hash_key = Vec::new();
            encode_hash_key(&[sought], &mut hash_key);
            let found = hash_keys.contains(&hash_key[..]);
            Ok((found || !is_unknown).then_some(found).into())
        }
        _ => Err(mismatch()),
    }
}

fn mismatch() -> Error {
    Error::new(SqlState::INTERNAL_ERROR, "a subquery kept the wrong kind of answer")
}

/// If `test` is an equality, returns its two sides: the operand and the subquery's value.
fn equality(test: &Expr) -> Option<&[Expr; 2]> {
    match &test.kind {
        ExprKind::Compare(Comparison::Equal, pair) => Some(pair),
        ExprKind::Not(inner) => match &inner.kind {
            ExprKind::Compare(Comparison::NotEqual, pair) => Some(pair),
            _ => None,
        },
        _ => None,
    }
}

fn compute(context: &mut Context, subquery: &Subquery, compared: &[Value]) -> Result<Value> {
    let mut rows = start(context, subquery.plan.clone())?;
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
    let SubqueryKind::Any(test) = &subquery.kind else {
        return compute(context, subquery, &[]).map(CachedResult::Value);
    };
    let mut rows = start(context, subquery.plan.clone())?;
    let mut row = Row::new();
    let mut budget = Budget::new("a subquery", context);
    let Some([_, member]) = equality(test) else {
        let mut all = Vec::new();
        while rows.next(context, &mut row)? {
            budget.spend(row_bytes(&row))?;
            all.push(row.clone());
        }
        return Ok(CachedResult::Rows(all));
    };
    let mut hash_keys = HashSet::new();
    let mut has_null = false;
    let mut hash_key = Vec::new();
    while rows.next(context, &mut row)? {
        match member.eval(&row, context)? {
            Value::Null => has_null = true,
            value => {
                encode_hash_key(&[value], &mut hash_key);
                if hash_keys.insert(hash_key[..].into()) {
                    budget.spend(ENTRY_BYTES + hash_key.len())?;
                }
            }
        }
    }
    Ok(CachedResult::Members { hash_keys, has_null })
}
