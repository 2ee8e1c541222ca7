//! `ORDER BY`, `OFFSET` and `LIMIT`.

use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;

use super::runs::for_each_run;
use super::spill::Sorter;
use super::stream::{Blocking, Limit};
use super::{Operator, Row, Rows};
use crate::context::Context;
use crate::plan::{LimitClause, SortKey};

pub fn sort_limit(
    context: &mut Context,
    mut input: Rows,
    keys: Vec<SortKey<usize>>,
    presorted: usize,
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
        input = sort(context, input, keys, presorted, keep);
    }
    Ok(Box::new(Limit { input, skip, left }))
}

/// Sorts rows that are sorted by the first `presorted` keys already. Only the first `keep` will be read.
pub fn sort(
    context: &Context,
    input: Rows,
    mut keys: Vec<SortKey<usize>>,
    presorted: usize,
    keep: usize,
) -> Rows {
    if presorted == keys.len() {
        return input;
    }
    let places = keys.drain(..presorted).map(|key| key.by).collect();
    for_each_run(input, places, context, move |context, mut run| {
        let mut sorter = Sorter::new(context, keys.clone()).first(keep);
        Blocking::rows(move |context| {
            let mut row = Row::new();
            while run.next(context, &mut row)? {
                sorter.push(context, &row)?;
            }
            sorter.finish(context)
        })
    })
}

/// Sorts `input` by `keys`, whose expressions read its rows.
pub fn sorted_by(
    context: &Context,
    input: Rows,
    keys: Vec<SortKey<Expr>>,
    presorted: usize,
) -> Rows {
    let (exprs, keys) = keys_in_place(keys.into_iter());
    let count = keys.len();
    let keyed = Box::new(WithKeys { input, exprs, source: Row::new() });
    Box::new(WithoutKeys { input: sort(context, keyed, keys, presorted, usize::MAX), keys: count })
}

struct WithKeys {
    input: Rows,
    exprs: Vec<Expr>,
    source: Row,
}

impl Operator for WithKeys {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if !self.input.next(context, &mut self.source)? {
            return Ok(false);
        }
        Expr::eval_all(&self.exprs, &self.source, context, row)?;
        row.append(&mut self.source);
        Ok(true)
    }
}

/// Removes the values of the sort keys from the start of each row.
pub struct WithoutKeys {
    pub input: Rows,
    pub keys: usize,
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
