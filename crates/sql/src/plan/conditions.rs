//! Taking conditions apart, and moving expressions from one row to another.

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_value::{Type, Value};

use super::{Subquery, SubqueryKind};

/// Splits `condition` into the operands of its `AND`s.
pub fn conjuncts(condition: Option<Expr>) -> Vec<Expr> {
    match condition {
        Some(Expr { kind: ExprKind::And(all), .. }) => {
            all.into_iter().flat_map(|each| conjuncts(Some(each))).collect()
        }
        other => other.into_iter().collect(),
    }
}

/// The operands of `condition` if it is an `AND`, and otherwise itself.
pub fn operands_of_and(condition: &Expr) -> &[Expr] {
    match &condition.kind {
        ExprKind::And(all) => all,
        _ => std::slice::from_ref(condition),
    }
}

/// The position of the column that `expr` is, if it is a bare one.
pub fn place_of(expr: &Expr) -> Option<usize> {
    if let ExprKind::Column(place) = expr.kind { Some(place) } else { None }
}

pub fn all_of(mut conditions: Vec<Expr>) -> Option<Expr> {
    if conditions.len() > 1 {
        Some(Expr::boolean(ExprKind::And(conditions)))
    } else {
        conditions.pop()
    }
}

/// Takes the conditions that are the same for all rows.
pub fn take_guard(conditions: &mut Vec<Expr>) -> Option<Expr> {
    all_of(conditions.extract_if(.., |it| it.is_invariant()).collect())
}

/// About what a copy of `expr` takes.
pub fn size_in_bytes(expr: &Expr) -> usize {
    let values = match &expr.kind {
        ExprKind::Constant(value) => std::slice::from_ref(value),
        ExprKind::In(_, members) => &members[..],
        _ => &[],
    };
    size_of::<Expr>()
        + values.iter().map(Value::memory_bytes).sum::<usize>()
        + expr.operands().iter().map(size_in_bytes).sum::<usize>()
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

/// Whether `condition` only compares bare columns with each other, or with values, patterns and sets that are the
/// same for all rows. What a row holds cannot make it fail, so it may be tested early, even on rows that a view
/// hides.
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
        ExprKind::Compare(..) | ExprKind::Distinct(_) | ExprKind::In(..) | ExprKind::IsNull(_) => {
            condition.operands().iter().all(is_plain)
        }
        ExprKind::Quantified(pair, quantifier) => {
            pair.iter().all(is_plain) && is_comparison(&quantifier.test)
        }
        ExprKind::Subquery(nested, operands) if !condition.is_invariant() => {
            let Some(subquery) = nested.0.downcast_ref::<Subquery>() else { return false };
            operands.len() == subquery.compared
                && operands.iter().all(is_plain)
                && matches!(&subquery.kind, SubqueryKind::Any(test) if is_comparison(test))
        }
        // A `char(n)` is left out, since two that are equal can differ in what they match.
        ExprKind::Call(function, operands) if function.signature.name == "~~" => {
            let pattern = operands[1].as_constant().and_then(|it| it.as_text().ok());
            is_plain(&operands[0])
                && operands[0].ty == Type::Text
                && pattern.is_some_and(|it| !it.ends_with('\\'))
        }
        _ if let Some((_, rows)) = condition.as_row_comparison() => {
            rows.into_iter().flatten().all(is_plain)
        }
        _ => is_plain(condition),
    }
}

fn is_comparison(test: &Expr) -> bool {
    matches!(test.kind, ExprKind::Compare(..)) && is_harmless(test)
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
    let is_null_value = |it: &Expr| gives_null(it, is_null);
    match &condition.kind {
        ExprKind::And(all) => all.iter().any(|it| rejects_nulls(it, is_null)),
        ExprKind::Or(all) => all.iter().all(|it| rejects_nulls(it, is_null)),
        ExprKind::Not(test) if let ExprKind::IsNull(value) = &test.kind => is_null_value(value),
        ExprKind::Quantified(pair, quantifier) => {
            !quantifier.all && is_comparison(&quantifier.test) && is_null_value(&pair[0])
        }
        ExprKind::Subquery(_, operands) => {
            is_harmless(condition) && operands.iter().any(is_null_value)
        }
        _ => is_null_value(condition),
    }
}

/// Whether `expr` is null if the columns that `is_null` picks are.
fn gives_null(expr: &Expr, is_null: &impl Fn(usize) -> bool) -> bool {
    let passes_nulls_on = match &expr.kind {
        ExprKind::Column(place) => return is_null(*place),
        ExprKind::Cast(..) | ExprKind::Compare(..) | ExprKind::Not(_) => true,
        ExprKind::In(_, members) => !members.is_empty(),
        ExprKind::Call(function, _) => !function.signature.accepts(&[Value::Null]),
        _ => false,
    };
    passes_nulls_on && expr.operands().iter().any(|it| gives_null(it, is_null))
}

pub fn reads_outer_row(expr: &Expr) -> bool {
    expr.any(&mut |kind| matches!(kind, ExprKind::Outer(..)))
}

/// Whether any subquery in `expr` passes `test`.
pub fn has_subquery(expr: &Expr, test: impl Fn(&Subquery) -> bool) -> bool {
    expr.any(&mut |kind| {
        matches!(kind, ExprKind::Subquery(nested, _) if nested.0.downcast_ref().is_some_and(&test))
    })
}

/// Whether computing `expr` more or less often makes no difference.
pub fn is_repeatable(expr: &Expr) -> bool {
    !expr.is_volatile() && !has_subquery(expr, |subquery| subquery.is_volatile)
}
