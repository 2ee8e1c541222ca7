//! Recognising the conditions that limit which ranges of a key are read.

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_value::{Type, key};

use super::access::COMBINATIONS_MAX;
use super::conditions::{inline_columns, operands_of_and, reads_outer_row};
use super::{Access, KeyBound, NextKey, Prefix, Subquery};

impl Access {
    /// Removes from `conditions` those that it uses.
    pub(super) fn limited_by(
        index: Option<usize>,
        keys: &[Expr],
        conditions: &mut Vec<&Expr>,
        may_use_subquery: bool,
    ) -> Access {
        let mut access = Access { index, ..Access::default() };
        // The `OR` that gave the last prefix one value for each of its operands.
        let mut pairing: Option<&Expr> = None;
        for (place, column) in keys.iter().enumerate() {
            if let Some(values) = pairing.and_then(|it| value_in_each_operand(it, column)) {
                access.prefixes.push(Prefix::Paired(values));
                continue;
            }
            let combinations = access.combinations();
            let found = conditions.iter().enumerate();
            let found =
                found.filter_map(|(at, it)| Some((at, prefix(it, column, index.is_some())?)));
            let affordable = |(_, prefix): &(usize, Prefix)| {
                combinations == 1
                    || prefix.count() == 1
                    || combinations * prefix.count() <= COMBINATIONS_MAX
            };
            let Some((used, prefix)) = found.min_by_key(|(_, it)| it.count()).filter(affordable)
            else {
                let may_use_subquery = may_use_subquery && combinations == 1;
                access.next_key =
                    NextKey::from(&keys[place..], conditions, index.is_some(), may_use_subquery);
                break;
            };
            pairing = Some(conditions.remove(used))
                .filter(|it| value_in_each_operand(it, column).is_some());
            access.prefixes.push(prefix);
        }
        access
    }
}

impl NextKey {
    /// Limits the first of `keys`, and removes from `conditions` those that it uses.
    fn from(
        keys: &[Expr],
        conditions: &mut Vec<&Expr>,
        holds_nulls: bool,
        may_use_subquery: bool,
    ) -> NextKey {
        let column = &keys[0];
        let among = |it: &Expr| among(it, keys).filter(|_| may_use_subquery);
        take_first(conditions, among)
            .or_else(|| take_first(conditions, |it| beyond(it, keys)))
            .or_else(|| take_first(conditions, |it| like(it, column)))
            .or_else(|| take_bounds(conditions, column))
            .or_else(|| take_first(conditions, |it| not_null(it, column).filter(|_| holds_nulls)))
            .unwrap_or_default()
    }
}

fn take_first(
    conditions: &mut Vec<&Expr>,
    find: impl Fn(&Expr) -> Option<NextKey>,
) -> Option<NextKey> {
    let (place, found) =
        conditions.iter().enumerate().find_map(|(at, it)| Some((at, find(it)?)))?;
    conditions.remove(place);
    Some(found)
}

fn take_bounds(conditions: &mut Vec<&Expr>, column: &Expr) -> Option<NextKey> {
    if !key::keeps_order(column.ty) {
        return None;
    }
    let mut bounds = Vec::new();
    conditions.retain(|it| {
        let found = bound(it, column)
            .or_else(|| shared_bound(it, column))
            .or_else(|| converted_bound(it, column));
        found.map(|bound| bounds.push(bound)).is_none()
    });
    (!bounds.is_empty()).then_some(NextKey::Within(bounds))
}

/// Matches `(a, b) IN (query)` where some of those columns begin `keys`, and an `EXISTS` that comes to the same.
fn among(condition: &Expr, keys: &[Expr]) -> Option<NextKey> {
    let ExprKind::Subquery(nested, operands) = &condition.kind else { return None };
    let subquery = nested.0.clone().downcast::<Subquery>().ok()?;
    let mut sought = subquery.key_set.as_ref()?.sought.clone();
    sought.iter_mut().for_each(|it| inline_columns(it, operands));
    let place_of = |key: &Expr| sought.iter().position(|it| it.kind == key.kind);
    let places: Vec<_> = keys.iter().map_while(place_of).collect();
    (!places.is_empty()).then_some(NextKey::Among(subquery, places))
}

/// Matches a comparison of rows, such as `(a, b) > (1, 2)`, whose columns begin as `keys` do.
fn beyond(condition: &Expr, keys: &[Expr]) -> Option<NextKey> {
    let (comparison, [left, right]) = condition.as_row_comparison()?;
    let (comparison, columns, values) = match left.first()?.is_invariant() {
        true => (comparison.mirrored(), right, left),
        false => (comparison, left, right),
    };
    let fits = |((column, key), value): &((&Expr, &Expr), &Expr)| {
        column.kind == key.kind && key::keeps_order(key.ty) && value.is_invariant()
    };
    let shared = columns.iter().zip(keys).zip(values).take_while(fits).count();
    let comparison = match comparison {
        _ if shared == 0 => return None,
        Comparison::Equal | Comparison::NotEqual => return None,
        exact if shared == columns.len() => exact,
        other => or_equal(other),
    };
    Some(NextKey::Beyond(comparison, values[..shared].to_vec()))
}

/// Matches `column LIKE pattern`, unless the pattern is known to begin with a wildcard.
fn like(condition: &Expr, column: &Expr) -> Option<NextKey> {
    let ExprKind::Call(function, operands) = &condition.kind else { return None };
    let ("~~", [text, pattern]) = (function.signature.name, &operands[..]) else { return None };
    let written = pattern.as_constant().and_then(|it| it.as_text().ok());
    let usable = text.kind == column.kind
        && matches!(column.ty, Type::Text | Type::Varchar)
        && pattern.is_invariant()
        && !written.is_some_and(|it| it.starts_with(['%', '_']));
    usable.then(|| NextKey::Like(pattern.clone()))
}

fn not_null(condition: &Expr, column: &Expr) -> Option<NextKey> {
    let ExprKind::Not(test) = &condition.kind else { return None };
    matches!(&test.kind, ExprKind::IsNull(it) if it.kind == column.kind).then_some(NextKey::NotNull)
}

pub(super) fn or_equal(comparison: Comparison) -> Comparison {
    match comparison {
        Comparison::Less => Comparison::LessOrEqual,
        Comparison::Greater => Comparison::GreaterOrEqual,
        other => other,
    }
}

pub(super) fn bound(condition: &Expr, column: &Expr) -> Option<KeyBound> {
    let ExprKind::Compare(comparison, pair) = &condition.kind else { return None };
    let (comparison, value) = match &**pair {
        [left, right] if left.kind == column.kind => (*comparison, right),
        [left, right] if right.kind == column.kind => (comparison.mirrored(), left),
        _ => return None,
    };
    let usable = comparison != Comparison::NotEqual && value.is_invariant();
    usable.then(|| KeyBound { comparison, value: value.clone() })
}

/// Whether a column of type `from` is converted to `to` for a comparison, and nearly keeps its order.
pub(super) fn is_converted_time(from: Type, to: Type) -> bool {
    matches!(
        (from, to),
        (Type::Date, Type::Timestamp) | (Type::Date | Type::Timestamp, Type::Timestamptz)
    )
}

/// Matches a comparison such as that of a `timestamp` column with `now()`.
fn converted_bound(condition: &Expr, column: &Expr) -> Option<KeyBound> {
    let is_converted = |it: &&Expr| matches!(&it.kind, ExprKind::Cast(from, to) if from.kind == column.kind && is_converted_time(column.ty, *to));
    bound(condition, condition.operands().iter().find(is_converted)?)
}

/// The bounds on `column` in one operand of an `OR`. A value that is computed from an outer row is left out
/// if the operand has other parts, since those may be what keeps the computation from failing.
fn bounds_in<'a>(operand: &'a Expr, column: &'a Expr) -> impl Iterator<Item = KeyBound> + 'a {
    let parts = operands_of_and(operand);
    let may_be_guarded =
        |value: &Expr| parts.len() > 1 && !value.operands().is_empty() && reads_outer_row(value);
    parts.iter().filter_map(|it| bound(it, column)).filter(move |it| !may_be_guarded(&it.value))
}

/// Matches a row comparison that is spelled out: `a > 1 OR (a = 1 AND b > 2)` has the bound `a >= 1`.
fn shared_bound(condition: &Expr, column: &Expr) -> Option<KeyBound> {
    let ExprKind::Or(operands) = &condition.kind else { return None };
    let mut all = operands.iter().flat_map(|it| bounds_in(it, column));
    let KeyBound { comparison, value } = all.find(|it| it.comparison != Comparison::Equal)?;
    let comparison = or_equal(comparison);
    let is_within = |it: KeyBound| {
        it.value == value
            && (it.comparison == Comparison::Equal || or_equal(it.comparison) == comparison)
    };
    let is_shared = operands.iter().all(|it| bounds_in(it, column).any(is_within));
    is_shared.then_some(KeyBound { comparison, value })
}

fn prefix(condition: &Expr, column: &Expr, holds_nulls: bool) -> Option<Prefix> {
    match &condition.kind {
        ExprKind::IsNull(it) if holds_nulls && it.kind == column.kind => Some(Prefix::Null),
        ExprKind::Quantified(pair, quantifier) => {
            let usable =
                !quantifier.all && quantifier.tests_membership() && pair[0].kind == column.kind;
            (usable && pair[1].is_invariant()).then(|| Prefix::ElementOf(pair[1].clone()))
        }
        _ => (value_in_each_operand(condition, column))
            .or_else(|| alternatives(condition, column))
            .map(Prefix::OneOf),
    }
}

/// If `condition` is an `OR` whose operands each say what `column` equals, those values in order.
fn value_in_each_operand(condition: &Expr, column: &Expr) -> Option<Vec<Expr>> {
    let ExprKind::Or(operands) = &condition.kind else { return None };
    let value = |operand| bounds_in(operand, column).find(|it| it.comparison == Comparison::Equal);
    operands.iter().map(|operand| Some(value(operand)?.value)).collect()
}

/// The values of `column` that can satisfy `condition`, if it is `=`, `IN` or an `OR` of those.
fn alternatives(condition: &Expr, column: &Expr) -> Option<Vec<Expr>> {
    match &condition.kind {
        ExprKind::In(operand, values) if operand.kind == column.kind => {
            Some(values.iter().map(|value| Expr::constant(value.clone(), operand.ty)).collect())
        }
        ExprKind::Or(operands) => {
            let lists = operands.iter().map(|operand| alternatives(operand, column));
            Some(lists.collect::<Option<Vec<_>>>()?.concat())
        }
        _ => {
            let equality =
                bound(condition, column).filter(|b| b.comparison == Comparison::Equal)?;
            Some(vec![equality.value])
        }
    }
}
