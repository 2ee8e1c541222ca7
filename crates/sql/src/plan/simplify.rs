//! Tidying the conditions of `WHERE` and `ON`, as programs write them: `($1 IS NULL OR id = $1)`, `1 = 0`.
//! There a null counts as false.

use wakeline_expr::{Expr, ExprKind};
use wakeline_value::{Type, Value};

use super::conditions::{is_harmless, operands_of_and};
use super::foresight::Foresight;
use super::{Planner, Subquery, all_of, conjuncts};

impl Planner<'_> {
    /// The parts of `condition` that a row must all meet. Those with side effects come last, so that they
    /// run only for the rows that meet the others.
    pub(super) fn conditions(&self, condition: Option<Expr>) -> Vec<Expr> {
        let mut parts = conjuncts(condition.map(|it| self.simplified(it)));
        parts.retain(|it| truth_of(it) != Some(true));
        parts.sort_by_key(Expr::is_volatile);
        parts
    }

    fn simplified(&self, mut condition: Expr) -> Expr {
        match condition.kind {
            ExprKind::And(all) => {
                let mut all: Vec<_> = all.into_iter().map(|it| self.simplified(it)).collect();
                if all.iter().any(|it| truth_of(it) == Some(false)) {
                    return constant(false);
                }
                all.retain(|it| truth_of(it).is_none());
                all_of(all).unwrap_or(constant(true))
            }
            ExprKind::Or(any) => {
                let mut any: Vec<_> = any.into_iter().map(|it| self.simplified(it)).collect();
                if any.iter().any(|it| truth_of(it) == Some(true)) {
                    return constant(true);
                }
                any.retain(|it| truth_of(it).is_none());
                factored(any)
            }
            ExprKind::Subquery(ref nested, _) => {
                nested
                    .0
                    .downcast_ref::<Subquery>()
                    .iter()
                    .for_each(|it| it.null_is_false.set(true));
                condition
            }
            _ => {
                self.settle_choices(&mut condition);
                let known = self.known_value(&condition);
                known.map_or(condition, |value| constant(value == Value::Bool(true)))
            }
        }
    }

    /// Replaces each `CASE` and `COALESCE` in `expr` with the operand that it takes, if constants decide that.
    pub(super) fn settle_choices(&self, expr: &mut Expr) {
        let chosen = match &expr.kind {
            ExprKind::Coalesce(operands) => {
                operands.first().filter(|it| it.as_constant().is_some_and(|it| !it.is_null()))
            }
            ExprKind::Case(parts) => self.arm_taken(parts),
            _ => None,
        };
        match chosen {
            Some(chosen) => {
                expr.kind = chosen.kind.clone();
                self.settle_choices(expr);
            }
            None => expr.operands_mut().iter_mut().for_each(|it| self.settle_choices(it)),
        }
    }

    fn arm_taken<'e>(&self, parts: &'e [Expr]) -> Option<&'e Expr> {
        let (arms, otherwise) = parts.as_chunks();
        for [condition, result] in arms {
            if self.known_value(condition)? == Value::Bool(true) {
                return Some(result);
            }
        }
        otherwise.first()
    }

    /// `expr` as a constant, if it [folds](Expr::fold) to one. One that fails is left to fail when it runs.
    pub fn folded(&self, expr: Expr) -> Expr {
        let mut folded = expr.clone();
        let is_constant =
            folded.fold(&mut Foresight(self.context)).is_ok() && folded.as_constant().is_some();
        if is_constant { folded } else { expr }
    }

    /// The value of an expression of constants alone. One that fails is left to fail when it runs.
    fn known_value(&self, expr: &Expr) -> Option<Value> {
        let varies = expr.any(&mut |kind| {
            use ExprKind::{Column, External, Outer, Subject, Subquery};
            matches!(kind, Column(_) | External(..) | Outer(..) | Subject | Subquery(..))
        });
        (!varies).then(|| expr.eval(&[], &mut Foresight(self.context)).ok())?
    }
}

fn constant(truth: bool) -> Expr {
    Expr::constant(truth, Type::Bool)
}

fn truth_of(condition: &Expr) -> Option<bool> {
    condition.as_constant().map(|value| *value == Value::Bool(true))
}

/// The `OR` of `operands`, with what they all ask taken out: `(a AND b) OR (a AND c)` is `a AND (b OR c)`.
fn factored(mut operands: Vec<Expr>) -> Expr {
    let [first, _, ..] = &operands[..] else { return operands.pop().unwrap_or(constant(false)) };
    let is_shared = |part: &&Expr| {
        operands.iter().all(|it| operands_of_and(it).contains(part)) && is_harmless(part)
    };
    let mut shared: Vec<_> = operands_of_and(first).iter().filter(is_shared).cloned().collect();
    if shared.is_empty() {
        return Expr::boolean(ExprKind::Or(operands));
    }
    let rest_of = |operand: Expr| {
        let mut parts = conjuncts(Some(operand));
        parts.retain(|part| !shared.contains(part));
        all_of(parts)
    };
    let rests = operands.into_iter().map(rest_of).collect::<Option<_>>();
    shared.extend(rests.map(|rests| Expr::boolean(ExprKind::Or(rests))));
    all_of(shared).unwrap_or(constant(true))
}
