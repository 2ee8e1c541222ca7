//! `ORDER BY`, `OFFSET` and `LIMIT`.

use std::cmp::Ordering;

use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;

use super::stream::{Blocking, Limit};
use super::{Budget, Row, Rows, row_bytes};
use crate::context::Context;
use crate::plan::{LimitClause, SortKey};

/// The fewest rows that a top-N sort collects before it prunes, however small the limit is.
const BATCH_ROWS_MIN: usize = 1024;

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
        input = Box::new(Blocking::new(move |context| top_n(context, input, &keys, keep)));
    }
    Ok(Box::new(Limit { input, skip, left }))
}

/// The first `keep` rows of `input` in sorted order. At most about twice that many are in memory.
fn top_n(
    context: &mut Context,
    mut input: Rows,
    keys: &[SortKey<usize>],
    keep: usize,
) -> Result<Vec<Row>> {
    let prune = |rows: &mut Vec<Row>| {
        rows.sort_by(|a, b| compare(keys, a, b));
        rows.truncate(keep);
    };
    let batch = keep.saturating_mul(2).max(BATCH_ROWS_MIN);
    let mut budget = Budget::new("sorting", context);
    let mut rows = Vec::new();
    let mut row = Row::new();
    while input.next(context, &mut row)? {
        budget.used_bytes += row_bytes(&row);
        rows.push(row.clone());
        // When memory runs out, prune only if that frees an eighth of the rows. Pruning fewer would
        // soon have to be repeated.
        if rows.len() >= batch || budget.is_exceeded() && rows.len() - rows.len() / 8 > keep {
            prune(&mut rows);
            budget.used_bytes = rows.iter().map(|row| row_bytes(row)).sum();
        }
        budget.check()?;
    }
    prune(&mut rows);
    Ok(rows)
}

pub(super) fn compare(keys: &[SortKey<usize>], a: &[Value], b: &[Value]) -> Ordering {
    let by_key = |key: &SortKey<usize>| {
        let a = &a[key.by];
        let b = &b[key.by];
        let reversed = if a.is_null() || b.is_null() { key.nulls_first } else { key.descending };
        if reversed { b.compare(a) } else { a.compare(b) }
    };
    keys.iter().map(by_key).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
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
