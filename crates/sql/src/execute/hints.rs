//! What the inner rows of a join, once they have been read, say about the outer rows that can match them.

use wakeline_expr::{Expr, ExprKind};
use wakeline_types::Result;
use wakeline_value::{Type, Value};

use super::Row;
use super::spill::{HashTable, Probe};
use crate::context::Context;
use crate::plan::{Search, all_of, conjuncts};

/// Of at most this many inner rows, each gives a condition of its own.
const LISTED_ROWS_MAX: usize = 10_000;

/// Conditions that every outer row with a match in `table` meets. They only guide the choice of a key.
pub fn outer_hints(
    context: &mut Context,
    search: &Search,
    table: &HashTable,
    outer_width: usize,
) -> Result<Vec<Expr>> {
    let keys: Vec<_> =
        search.hashing.iter().flat_map(|it| it.outer_keys.iter().zip(&it.inner_keys)).collect();
    let mut parts = conjuncts(search.condition.clone());
    parts.retain(|it| {
        !it.is_volatile() && !it.any(&mut |kind| matches!(kind, ExprKind::Subquery(..)))
    });
    let is_one_key = keys.len() == 1 && parts.len() <= 1;
    if is_one_key || table.len() > LISTED_ROWS_MAX {
        let among = |(outer, inner): (&Expr, &Expr)| {
            let mut values = Row::new();
            for_each_row(table, 0, |row| inner.eval(row, context).map(|it| values.push(it)))?;
            Ok(outer.clone().one_of(values))
        };
        return keys.into_iter().map(among).collect();
    }
    let mut alternatives = Vec::new();
    for_each_row(table, outer_width, |row| {
        match condition_for(context, &parts, row, outer_width)? {
            Expr { kind: ExprKind::Or(operands), .. } => alternatives.extend(operands),
            other => alternatives.push(other),
        }
        Ok(())
    })?;
    Ok(vec![Expr::boolean(ExprKind::Or(alternatives))])
}

/// Each row comes after `offset` other values.
fn for_each_row(
    table: &HashTable,
    offset: usize,
    mut visit: impl FnMut(&Row) -> Result<()>,
) -> Result<()> {
    let (mut probe, mut row) = (Probe::default(), Row::new());
    table.seek(&mut probe, None);
    while table.next(&mut probe, offset, &mut row)?.is_some() {
        visit(&row)?;
    }
    Ok(())
}

/// What the `parts` of the join's condition ask of an outer row, given the inner values in `joined`.
fn condition_for(
    context: &mut Context,
    parts: &[Expr],
    joined: &[Value],
    outer_width: usize,
) -> Result<Expr> {
    context.backend.check()?;
    let mut known = Vec::new();
    for mut part in parts.iter().cloned() {
        match compute_inner_values(context, &mut part, joined, outer_width) {
            Ok(()) => known.push(part),
            // The join itself may never compute this value, if another part rejects the rows first.
            Err(error) if error.code.is_caused_by_a_row() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(all_of(known).unwrap_or(Expr::constant(true, Type::Bool)))
}

/// Replaces each part of `expr` that does not depend on the outer row with its value.
fn compute_inner_values(
    context: &mut Context,
    expr: &mut Expr,
    joined: &[Value],
    outer_width: usize,
) -> Result<()> {
    let depends_on_outer = expr.any(&mut |kind| match kind {
        ExprKind::Column(place) => *place < outer_width,
        other => matches!(other, ExprKind::Subject),
    });
    if !depends_on_outer {
        expr.kind = ExprKind::Constant(expr.eval(joined, context)?);
    }
    expr.operands_mut()
        .iter_mut()
        .try_for_each(|it| compute_inner_values(context, it, joined, outer_width))
}
