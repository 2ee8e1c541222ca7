//! `ORDER BY`, `OFFSET` and `LIMIT`.

use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;

use super::spill::Sorter;
use super::stream::{Blocking, Limit};
use super::{Operator, Row, Rows};
use crate::context::Context;
use crate::plan::{LimitClause, SortKey};

pub fn sort_limit(
    context: &mut Context,
    mut input: Rows,
    keys: Vec<SortKey<usize>>,
    limit_clause: &LimitClause,
) -> Result<Rows> {
    let mut count = |expr: &Option<Expr>, clause, code| match expr
        .as_ref()
        .map_or(Ok(Value::Null), |expr| expr.eval(&[], context))?
    {
        Value::Null => Ok(None),
        count => u64::try_from(count.as_int()?)
            .map(Some)
            .map_err(|_| Error::new(code, format!("{clause} must not be negative"))),
    };
    let skip =
        count(&limit_clause.offset, "OFFSET", SqlState::INVALID_ROW_COUNT_IN_RESULT_OFFSET_CLAUSE)?;
    let left = count(&limit_clause.limit, "LIMIT", SqlState::INVALID_ROW_COUNT_IN_LIMIT_CLAUSE)?;
    let skip = skip.unwrap_or(0);
    let left = left.unwrap_or(u64::MAX);
    if !keys.is_empty() {
        let keep = skip.saturating_add(left).try_into().unwrap_or(usize::MAX);
        input = Blocking::rows(move |context| {
            let mut sorter = Sorter::new(context, keys).first(keep);
            let mut row = Row::new();
            while input.next(context, &mut row)? {
                sorter.push(context, &row)?;
            }
            sorter.finish(context)
        });
    }
    Ok(Box::new(Limit { input, skip, left }))
}

/// Sorts `input` by `keys`, whose expressions read its rows.
pub fn sorted_by(mut input: Rows, keys: Vec<SortKey<Expr>>) -> Rows {
    Blocking::rows(move |context| {
        let (exprs, keys) = keys_in_place(keys.into_iter());
        let mut sorter = Sorter::new(context, keys);
        let mut row = Row::new();
        let mut keyed = Row::new();
        while input.next(context, &mut row)? {
            Expr::eval_all(&exprs, &row, context, &mut keyed)?;
            keyed.append(&mut row);
            sorter.push(context, &keyed)?;
        }
        Ok(Box::new(WithoutKeys { input: sorter.finish(context)?, keys: exprs.len() }))
    })
}

struct WithoutKeys {
    input: Rows,
    keys: usize,
}

impl Operator for WithoutKeys {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        Ok(self.input.next(context, row)?.then(|| drop(row.drain(..self.keys))).is_some())
    }
}

/// Splits `keys` into their expressions, and sort keys for a row that begins with their values.
pub fn keys_in_place(
    keys: impl Iterator<Item = SortKey<Expr>>,
) -> (Vec<Expr>, Vec<SortKey<usize>>) {
    let split = |(place, SortKey { by, descending, nulls_first })| {
        (by, SortKey { by: place, descending, nulls_first })
    };
    keys.enumerate().map(split).unzip()
}
