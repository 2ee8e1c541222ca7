//! A condition that many rows are tested by.

use wakeline_expr::{Expr, ExprKind};
use wakeline_types::Result;
use wakeline_value::Value;

use super::may_be_avoided;
use crate::context::Context;
use crate::plan::is_repeatable;

/// Rewriting a long list as a search costs about as much as testing it for this many rows. A subquery may
/// start its filter again and again, for a row each time.
const ROWS_BEFORE_SEARCH: u64 = 16;
/// The most that a condition keeps of the values which are the same for all its rows.
const KEPT_BYTES_MAX: usize = 256 << 10;

pub struct Condition {
    expr: Expr,
    tested_rows: u64,
}

impl Condition {
    pub fn new(context: &mut Context, mut expr: Expr) -> Result<Condition> {
        expr.fold(context).map(|()| Condition { expr, tested_rows: 0 })
    }

    pub fn expr(&self) -> &Expr {
        &self.expr
    }

    #[inline]
    pub fn holds(&mut self, row: &[Value], context: &mut Context) -> Result<bool> {
        self.tested_rows += 1;
        context.tested_rows += 1;
        if self.tested_rows == ROWS_BEFORE_SEARCH {
            let mut bytes_left = KEPT_BYTES_MAX;
            compute_invariants(&mut self.expr, context, &mut bytes_left)?;
            list_elements(&mut self.expr, context)?;
            self.expr.search_alternatives();
        }
        self.expr.holds(row, context)
    }
}

/// Replaces each part of `expr` that is the same for all rows, such as `now() - interval '1 day'`, with its value.
/// A subquery is left to run only if a row needs it.
fn compute_invariants(
    expr: &mut Expr,
    context: &mut Context,
    bytes_left: &mut usize,
) -> Result<()> {
    let mut must_stay =
        |kind: &ExprKind| matches!(kind, ExprKind::Subquery(..) | ExprKind::Subject);
    if !expr.is_invariant() || expr.any(&mut must_stay) {
        return expr
            .operands_mut()
            .iter_mut()
            .try_for_each(|it| compute_invariants(it, context, bytes_left));
    }
    if *bytes_left == 0 || expr.as_constant().is_some() {
        return Ok(());
    }
    match expr.eval(&[], context) {
        Ok(value) => {
            *bytes_left = bytes_left.saturating_sub(value.memory_bytes());
            if *bytes_left > 0 {
                expr.kind = ExprKind::Constant(value);
            }
            Ok(())
        }
        Err(error) if may_be_avoided(&error) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Turns each `= ANY` and `<> ALL` of an array that is the same for all rows into an `IN` list.
fn list_elements(expr: &mut Expr, context: &mut Context) -> Result<()> {
    match &expr.kind {
        ExprKind::Quantified(pair, quantifier)
            if quantifier.tests_membership()
                && pair[1].is_invariant()
                && is_repeatable(&pair[1]) =>
        {
            match pair[1].eval(&[], context) {
                Ok(Value::Array(array)) if !array.is_empty() => {
                    let members = array.iter().cloned().collect();
                    *expr = pair[0].clone().one_of(members).negated_if(quantifier.all);
                }
                // A wrong value is an error only for a row that needs it.
                Err(error) if !error.code.is_caused_by_a_row() => return Err(error),
                _ => {}
            }
            Ok(())
        }
        ExprKind::And(_) | ExprKind::Or(_) | ExprKind::Not(_) => {
            expr.operands_mut().iter_mut().try_for_each(|it| list_elements(it, context))
        }
        _ => Ok(()),
    }
}
