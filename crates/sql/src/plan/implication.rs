//! What follows from a condition: its standard form, and whether a partial index has the rows that meet it.

use std::borrow::Cow;

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_value::{Type, Value};

use super::conditions::{comparison, conjuncts, size_in_bytes};
use super::key_conditions::{bound, or_equal};

/// An expression that a list is compared with is copied for each member only if it is at most this large.
const COPIED_BYTES_MAX: usize = 4 << 10;

/// Conditions that hold for the same rows as `conditions` do, in the forms that keys are matched with.
pub fn standard_forms(conditions: &[Expr]) -> Vec<Cow<'_, Expr>> {
    let mut forms = Vec::with_capacity(conditions.len());
    for condition in conditions {
        match standard_form(condition) {
            None => forms.push(Cow::Borrowed(condition)),
            changed => forms.extend(conjuncts(changed).into_iter().map(Cow::Owned)),
        }
    }
    forms
}

/// Returns `None` if `condition` is in its standard form. That may be null where `condition` is false.
fn standard_form(condition: &Expr) -> Option<Expr> {
    let equals = |column: &Expr, truth: bool| {
        comparison(Comparison::Equal, column.clone(), Expr::constant(truth, Type::Bool))
    };
    match &condition.kind {
        ExprKind::Column(_) => Some(equals(condition, true)),
        ExprKind::Not(negated) => match &negated.kind {
            ExprKind::Column(_) => Some(equals(negated, false)),
            ExprKind::Compare(comparison, pair) => {
                Some(Expr::boolean(ExprKind::Compare(comparison.negated(), pair.clone())))
            }
            ExprKind::Distinct(pair) if pair[0].ty != Type::Record => {
                Some(Expr::boolean(match pair[1].as_constant()? {
                    Value::Null => ExprKind::IsNull(pair[0].clone().into()),
                    _ => ExprKind::Compare(Comparison::Equal, pair.clone()),
                }))
            }
            _ => None,
        },
        ExprKind::Compare(Comparison::Equal, pair)
            if matches!(pair[0].kind, ExprKind::Compare(..))
                && pair[1].as_constant() == Some(&true.into()) =>
        {
            Some(pair[0].clone())
        }
        ExprKind::With(pair) if size_in_bytes(&pair[0]) <= COPIED_BYTES_MAX => {
            let [subject, body] = &**pair;
            let mut inlined = Some(body).filter(|_| !subject.is_volatile())?.clone();
            inline_subject(&mut inlined, subject);
            Some(standard_form(&inlined).unwrap_or(inlined))
        }
        ExprKind::And(operands) | ExprKind::Or(operands) => {
            let forms: Vec<_> = operands.iter().map(standard_form).collect();
            forms.iter().any(Option::is_some).then_some(())?;
            let chosen = forms.into_iter().zip(operands);
            let all =
                chosen.map(|(form, written)| form.unwrap_or_else(|| written.clone())).collect();
            let is_and = matches!(condition.kind, ExprKind::And(_));
            Some(Expr::boolean(if is_and { ExprKind::And(all) } else { ExprKind::Or(all) }))
        }
        _ => {
            let (Comparison::Equal, [left, right]) = condition.as_row_comparison()? else {
                return None;
            };
            let equal =
                |(a, b): (&Expr, &Expr)| comparison(Comparison::Equal, a.clone(), b.clone());
            Some(Expr::boolean(ExprKind::And(left.iter().zip(right).map(equal).collect())))
        }
    }
}

fn inline_subject(expr: &mut Expr, subject: &Expr) {
    match &mut expr.kind {
        ExprKind::Subject => expr.kind = subject.kind.clone(),
        // The body of an inner `With` has a subject of its own.
        ExprKind::With(pair) => inline_subject(&mut pair[0], subject),
        _ => expr.operands_mut().iter_mut().for_each(|operand| inline_subject(operand, subject)),
    }
}

/// Whether `wanted` is known to hold for every row that meets `given`. Both are in standard form.
pub fn implies(given: &Expr, wanted: &Expr) -> bool {
    match (&given.kind, &wanted.kind) {
        _ if given == wanted => true,
        (_, ExprKind::And(all)) => all.iter().all(|wanted| implies(given, wanted)),
        (ExprKind::Or(all), _) => all.iter().all(|given| implies(given, wanted)),
        (_, ExprKind::Or(any)) if any.iter().any(|wanted| implies(given, wanted)) => true,
        (ExprKind::And(all), _) => all.iter().any(|given| implies(given, wanted)),
        (ExprKind::Compare(..) | ExprKind::In(..), ExprKind::Not(test))
            if let ExprKind::IsNull(value) = &test.kind =>
        {
            given.operands().iter().any(|operand| operand.kind == value.kind)
        }
        (ExprKind::In(tested, members), _) => {
            members.iter().all(|it| it.is_null() || outcome(wanted, tested, it) == Some(true))
        }
        (ExprKind::Compare(_, pair), _) => {
            pair.iter().any(|tested| bound_implies(given, tested, wanted) == Some(true))
        }
        _ => false,
    }
}

/// For a `given` that compares `tested` with a constant.
fn bound_implies(given: &Expr, tested: &Expr, wanted: &Expr) -> Option<bool> {
    let given = bound(given, tested)?;
    let limit = given.value.as_constant().filter(|it| !it.is_null())?;
    if given.comparison == Comparison::Equal {
        return outcome(wanted, tested, limit);
    }
    let wanted = bound(wanted, tested)?;
    let order = limit.compare(wanted.value.as_constant().filter(|it| !it.is_null())?);
    // A strict bound may lie on the wanted one, whether that is strict or not.
    let is_strict = given.comparison != or_equal(given.comparison);
    let needed = if is_strict { or_equal(wanted.comparison) } else { wanted.comparison };
    Some(or_equal(given.comparison) == or_equal(wanted.comparison) && needed.holds(order))
}

/// Whether `condition` is true or false if `tested` equals `value`, which is not null.
fn outcome(condition: &Expr, tested: &Expr, value: &Value) -> Option<bool> {
    match &condition.kind {
        ExprKind::Not(negated) => outcome(negated, tested, value).map(|truth| !truth),
        ExprKind::Or(any) => {
            any.iter().any(|it| outcome(it, tested, value) == Some(true)).then_some(true)
        }
        ExprKind::Compare(comparison, pair) if pair[0].kind == tested.kind => {
            let other = pair[1].as_constant().filter(|it| !it.is_null())?;
            Some(comparison.holds(value.compare(other)))
        }
        ExprKind::In(operand, members) if operand.kind == tested.kind => {
            let is_member = members.binary_search_by(|it| it.compare(value)).is_ok();
            (is_member || !members.last().is_some_and(Value::is_null)).then_some(is_member)
        }
        _ => None,
    }
}
