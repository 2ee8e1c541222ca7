//! Taking conditions apart, and moving expressions from one row to another.

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_value::Type;

/// Splits `condition` into the operands of its `AND`s.
pub fn conjuncts(condition: Option<Expr>) -> Vec<Expr> {
    match condition {
        Some(Expr { kind: ExprKind::And(all), .. }) => {
            all.into_iter().flat_map(|each| conjuncts(Some(each))).collect()
        }
        other => other.into_iter().collect(),
    }
}

pub fn all_of(mut conditions: Vec<Expr>) -> Option<Expr> {
    if conditions.len() > 1 {
        Some(Expr::boolean(ExprKind::And(conditions)))
    } else {
        conditions.pop()
    }
}

/// The positions of the columns that `exprs` read.
pub fn columns_of<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<usize> {
    let mut places = Vec::new();
    for expr in exprs {
        expr.any(&mut |kind| {
            if let ExprKind::Column(place) = kind {
                places.push(*place);
            }
            false
        });
    }
    places
}

pub fn move_columns(expr: &mut Expr, to: &impl Fn(usize) -> usize) {
    match &mut expr.kind {
        ExprKind::Column(place) => *place = to(*place),
        _ => expr.operands_mut().iter_mut().for_each(|operand| move_columns(operand, to)),
    }
}

/// Replaces each column of `expr` with the expression that computes it.
pub fn inline_columns(expr: &mut Expr, outputs: &[Expr]) {
    match expr.kind {
        ExprKind::Column(place) => expr.kind = outputs[place].kind.clone(),
        _ => expr.operands_mut().iter_mut().for_each(|operand| inline_columns(operand, outputs)),
    }
}

pub fn comparison(comparison: Comparison, left: Expr, right: Expr) -> Expr {
    Expr::boolean(ExprKind::Compare(comparison, [left, right].into()))
}

/// Whether `condition` only compares bare columns with each other or with fixed values. No row can make it
/// fail, so it may be tested early, even on rows that a view hides.
pub fn is_harmless(condition: &Expr) -> bool {
    let is_column = |it: &Expr| matches!(it.kind, ExprKind::Column(_));
    let is_plain = |it: &Expr| match &it.kind {
        ExprKind::Cast(from, _) if is_column(from) => is_widening(from.ty, it.ty),
        _ => is_column(it) || it.is_invariant(),
    };
    match &condition.kind {
        ExprKind::And(_) | ExprKind::Or(_) | ExprKind::Not(_) => {
            condition.operands().iter().all(is_harmless)
        }
        ExprKind::Compare(..) | ExprKind::In(..) | ExprKind::IsNull(_) => {
            condition.operands().iter().all(is_plain)
        }
        _ if let Some((_, rows)) = condition.as_row_comparison() => {
            rows.into_iter().flatten().all(is_plain)
        }
        _ => is_plain(condition),
    }
}

/// Whether a cast is one of those that comparisons add, and that succeed for every value.
fn is_widening(from: Type, to: Type) -> bool {
    use Type::{Bpchar, Int2, Int4, Int8, Numeric, Text, Varchar};
    matches!(
        (from, to),
        (Int2, Int4)
            | (Int2 | Int4, Int8)
            | (Int2 | Int4 | Int8, Numeric)
            | (Varchar | Bpchar, Text)
    )
}

/// Whether `condition` cannot hold if the columns that `is_null` picks are null.
pub fn rejects_nulls(condition: &Expr, is_null: &impl Fn(usize) -> bool) -> bool {
    let is_null_column = |it: &Expr| matches!(it.kind, ExprKind::Column(place) if is_null(place));
    match &condition.kind {
        ExprKind::And(all) => all.iter().any(|it| rejects_nulls(it, is_null)),
        ExprKind::Or(all) => all.iter().all(|it| rejects_nulls(it, is_null)),
        ExprKind::Compare(..) | ExprKind::In(..) => condition.operands().iter().any(is_null_column),
        ExprKind::Not(test) => {
            matches!(&test.kind, ExprKind::IsNull(value) if is_null_column(value))
        }
        _ => is_null_column(condition),
    }
}

/// Whether computing `expr` more or less often makes no difference. A subquery may hide a volatile call.
pub fn is_repeatable(expr: &Expr) -> bool {
    !expr.is_volatile() && !expr.any(&mut |kind| matches!(kind, ExprKind::Subquery(..)))
}
