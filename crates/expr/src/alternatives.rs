//! Long `OR`s of equalities, such as an ORM writes for a list of keys, or `(a, b) IN (…)` stands for.
//!
//! Tested one by one, they would cost the number of rows times the length of the list. They are
//! rewritten as a binary search for the alternatives whose constant is the row's value.

use wakeline_value::{Type, Value};

use crate::{Comparison, Expr, ExprKind};

/// A shorter `OR` is quicker to test one by one.
const SEARCHED_MIN: usize = 16;
/// How many leading columns of a row are searched. Each may double the size of the expression.
const SEARCHED_COLUMNS_MAX: usize = 3;

/// `tested = constant AND rest`, where `tested` is the same for all the alternatives of an `OR`.
struct Alternative<'a> {
    constant: &'a Value,
    equality: &'a Expr,
    rest: &'a [Expr],
}

impl Expr {
    /// Rewrites each long `OR` within a [folded](Expr::fold) expression. The result is only for evaluating.
    pub fn search_alternatives(&mut self) {
        self.operands_mut().iter_mut().for_each(Expr::search_alternatives);
        // A search copies parts of its operands, so searches within searches would grow exponentially.
        let has_search =
            |operand: &Expr| operand.any(&mut |kind| matches!(kind, ExprKind::Case(_)));
        if let ExprKind::Or(operands) = &self.kind
            && operands.len() >= SEARCHED_MIN
            && !operands.iter().any(has_search)
            && let Some(searched) = search(operands, SEARCHED_COLUMNS_MAX)
        {
            *self = searched;
        }
    }
}

/// Splits `operand` into what it tests and its alternative, if it has the form of one.
fn split(operand: &Expr) -> Option<(&Expr, Alternative<'_>)> {
    let (equality, rest) = match &operand.kind {
        ExprKind::And(conjuncts) => conjuncts.split_first()?,
        _ => (operand, &[][..]),
    };
    let ExprKind::Compare(Comparison::Equal, pair) = &equality.kind else { return None };
    let constant = pair[1].as_constant().filter(|constant| !constant.is_null())?;
    Some((&pair[0], Alternative { constant, equality, rest }))
}

fn search(operands: &[Expr], columns: usize) -> Option<Expr> {
    if operands.len() < SEARCHED_MIN || columns == 0 {
        return None;
    }
    let (tested, _) = operands.iter().find_map(split)?;
    // The search computes `tested` several times, which must be cheap and give the same value.
    if tested.any(&mut |kind| matches!(kind, ExprKind::External(..) | ExprKind::Subquery(..))) {
        return None;
    }
    let (mut alternatives, mut others) = (Vec::new(), Vec::new());
    for operand in operands {
        match split(operand) {
            Some((its, alternative)) if its == tested => alternatives.push(alternative),
            _ => others.push(operand),
        }
    }
    // Moving the search past another operand could skip a side effect, or meet an error that it guards.
    let is_harmless = |other: &&Expr| {
        use ExprKind::{And, Column, Compare, Constant, IsNull};
        !other.any(&mut |kind| {
            !matches!(kind, And(_) | Column(_) | Compare(..) | Constant(_) | IsNull(_))
        })
    };
    if alternatives.len() < SEARCHED_MIN || !others.iter().all(is_harmless) {
        return None;
    }
    alternatives.sort_by(|a, b| a.constant.compare(b.constant));
    let groups: Vec<_> =
        alternatives.chunk_by(|a, b| a.constant.compare(b.constant).is_eq()).collect();
    let if_null = both(Expr::null(Type::Bool), any_rest(&alternatives, columns));
    let is_null = Expr::boolean(ExprKind::IsNull(tested.clone().into()));
    let searched = Expr::boolean(ExprKind::Case(vec![is_null, if_null, bisect(&groups, columns)]));
    let operands = others.into_iter().cloned().chain([searched]);
    Some(Expr::boolean(ExprKind::Or(operands.collect())))
}

/// Each group has the alternatives of one constant, and the constants ascend.
fn bisect(groups: &[&[Alternative<'_>]], columns: usize) -> Expr {
    let (lower, upper) = groups.split_at(groups.len() / 2);
    let mut test = upper[0][0].equality.clone();
    if lower.is_empty() {
        return both(test, any_rest(upper[0], columns));
    }
    if let ExprKind::Compare(comparison, _) = &mut test.kind {
        *comparison = Comparison::Less;
    }
    Expr::boolean(ExprKind::Case(vec![test, bisect(lower, columns), bisect(upper, columns)]))
}

/// The `OR` of what the alternatives ask besides their equality.
fn any_rest(alternatives: &[Alternative<'_>], columns: usize) -> Expr {
    if alternatives.iter().any(|it| it.rest.is_empty()) {
        return Expr::constant(true, Type::Bool);
    }
    let rest = |it: &Alternative<'_>| Expr::boolean(ExprKind::And(it.rest.to_vec()));
    let operands: Vec<_> = alternatives.iter().map(rest).collect();
    search(&operands, columns - 1).unwrap_or_else(|| Expr::boolean(ExprKind::Or(operands)))
}

fn both(first: Expr, second: Expr) -> Expr {
    Expr::boolean(ExprKind::And(vec![first, second]))
}
