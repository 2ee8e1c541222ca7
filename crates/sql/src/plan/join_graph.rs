//! A tree of joins as a flat list of inputs and conditions, which can be joined in any order that respects
//! the outer joins and the lateral references.

use std::ops::Range;

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_value::Type;

use super::conditions::{has_subquery, is_harmless, rejects_nulls};
use super::{Correlation, Plan, WrittenJoin, columns_of, conjuncts, move_columns};
use crate::ast::JoinKind;

/// Its conditions read the row that the written joins would make.
#[derive(Default)]
pub(super) struct JoinGraph {
    /// The first input can always be read first, and each can be joined after those before it.
    pub inputs: Vec<Input>,
    pub conditions: Vec<Condition>,
    /// The volatile conditions, which are tested once on each joined row.
    pub last: Vec<Expr>,
}

pub(super) struct Input {
    pub bound: Plan,
    pub places: Range<usize>,
    /// The conditions that read only this input's own row.
    pub own_conditions: Vec<Expr>,
    /// Conditions on this input's own row that are tested elsewhere, and only guide its choice of keys.
    pub hints: Vec<Expr>,
    /// Whether it is the side of an outer join that may have no row.
    pub is_optional: bool,
    /// Whether it is left out, as it can change neither the number of rows nor a value that is read.
    pub is_needless: bool,
    pub lateral: Option<Correlation>,
    /// The inputs that must be joined before it.
    pub needs: Vec<usize>,
}

pub(super) struct Condition {
    pub expr: Expr,
    /// The inputs that must be there before it is tested.
    pub inputs: Vec<usize>,
    /// The optional input whose `ON` clause it is from.
    pub outer_join: Option<usize>,
}

/// A condition that compares a value of one input with a value of others.
pub(super) struct Link {
    pub comparison: Comparison,
    /// It reads the input's own row.
    pub inner: Expr,
    pub outer: Expr,
}

impl Input {
    /// Rewrites `expr` to read this input's own row, unless it is volatile or reads another input.
    pub fn localized(&self, expr: &Expr) -> Option<Expr> {
        let is_own = columns_of([expr]).iter().all(|place| self.places.contains(place));
        (is_own && !expr.is_volatile()).then(|| {
            let mut local = expr.clone();
            move_columns(&mut local, &|place| place - self.places.start);
            local
        })
    }

    /// Rewrites a condition to read this input's own row, and the other inputs' columns from `correlation`,
    /// to which it adds them. Returns `None` if the result could fail where the join would not.
    pub fn correlated(&self, condition: &Expr, correlation: &mut Correlation) -> Option<Expr> {
        let may_have_guard = condition.any(&mut |kind| matches!(kind, ExprKind::And(_)));
        if may_have_guard && !is_harmless(condition) || has_subquery(condition, |_| true) {
            return None;
        }
        let mut local = condition.clone();
        let mut replace = |kind: &ExprKind| {
            let ExprKind::Column(place) = *kind else { return Ok(None) };
            if self.places.contains(&place) {
                return Ok(Some(ExprKind::Column(place - self.places.start)));
            }
            correlation.values.push(Expr::column(place, Type::Any));
            Ok(Some(ExprKind::Outer(correlation.bindings.clone(), correlation.values.len() - 1)))
        };
        local.rewrite(&mut replace).ok().map(|()| local).filter(is_harmless)
    }

    pub fn link(&self, condition: &Expr) -> Option<Link> {
        let ExprKind::Compare(comparison, pair) = &condition.kind else { return None };
        let oriented = |comparison, inner: &Expr, outer: &Expr| {
            let is_foreign = !columns_of([outer]).iter().any(|place| self.places.contains(place));
            let inner = self.localized(inner).filter(|_| is_foreign && !outer.is_volatile())?;
            Some(Link { comparison, inner, outer: outer.clone() })
        };
        oriented(*comparison, &pair[0], &pair[1])
            .or_else(|| oriented(comparison.mirrored(), &pair[1], &pair[0]))
            .filter(|link| link.comparison != Comparison::NotEqual)
    }
}

impl WrittenJoin {
    /// A full join is a left or a right one if one of `conditions` would reject the nulls of that side.
    pub(super) fn narrow_if_full(&mut self, conditions: &[Expr]) {
        let is_required = |side: Range<usize>| {
            conditions.iter().any(|it| rejects_nulls(it, &|place| side.contains(&place)))
        };
        let [left, right] = self.places(0);
        self.kind = match self.kind {
            JoinKind::Full if is_required(left) => JoinKind::Left,
            JoinKind::Full if is_required(right) => JoinKind::Right,
            other => other,
        };
    }
}

impl JoinGraph {
    /// Adds one side of a join. A full join stays one input, and so does a join with a volatile condition,
    /// which must be tested once for each of its own pairs of rows.
    fn add(&mut self, bound: Plan, places: Range<usize>) {
        match bound {
            Plan::WrittenJoin(join)
                if join.kind != JoinKind::Full
                    && !join.condition.as_ref().is_some_and(Expr::is_volatile) =>
            {
                self.add_join(*join, places)
            }
            other => self.add_input(other, places),
        }
    }

    /// Adds the inputs and the conditions of `join`, which has the columns at `places`.
    pub fn add_join(&mut self, join: WrittenJoin, places: Range<usize>) {
        let [left_places, right_places] = join.places(places.start);
        let WrittenJoin { kind, sides: [left, right], mut condition, mut lateral, .. } = join;
        for expr in condition.iter_mut().chain(&mut lateral.values) {
            move_columns(expr, &|place| places.start + place);
        }
        let (left, right) = ((left, left_places), (right, right_places));
        let (outer, inner) = if kind == JoinKind::Right { (right, left) } else { (left, right) };
        self.add(outer.0, outer.1);
        if kind == JoinKind::Inner && lateral.values.is_empty() {
            self.add(inner.0, inner.1);
            return self.add_conditions(conjuncts(condition), None);
        }
        let index = self.inputs.len();
        self.add_input(inner.0, inner.1);
        self.inputs[index].is_optional = kind != JoinKind::Inner;
        // A lateral function may fail on a row that the joins before it would remove.
        if !lateral.values.is_empty() {
            self.inputs[index].needs = (0..index).collect();
        }
        self.inputs[index].lateral = Some(lateral).filter(|it| !it.values.is_empty());
        self.add_conditions(conjuncts(condition), (kind != JoinKind::Inner).then_some(index));
    }

    pub fn add_input(&mut self, bound: Plan, places: Range<usize>) {
        self.inputs.push(Input {
            bound,
            places,
            own_conditions: Vec::new(),
            hints: Vec::new(),
            is_optional: false,
            is_needless: false,
            lateral: None,
            needs: Vec::new(),
        });
    }

    pub fn add_conditions(&mut self, exprs: Vec<Expr>, outer_join: Option<usize>) {
        for expr in exprs {
            let mut inputs = self.inputs_of([&expr]);
            // A condition that can fail waits for every join that is written before it.
            if let Some(&last) = inputs.last().filter(|_| inputs.len() > 1 && !is_harmless(&expr)) {
                inputs = (0..=last).collect();
            }
            self.conditions.push(Condition { inputs, expr, outer_join });
        }
    }

    pub fn input_at(&self, place: usize) -> usize {
        self.inputs.iter().position(|it| it.places.contains(&place)).expect("a column has an input")
    }

    pub fn inputs_of<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<usize> {
        let mut inputs: Vec<_> =
            columns_of(exprs).into_iter().map(|it| self.input_at(it)).collect();
        inputs.sort_unstable();
        inputs.dedup();
        inputs
    }

    /// Gives each input the conditions that it can test alone. Call it once all have been added.
    pub fn distribute(&mut self, hints: &[Expr]) {
        self.make_inner_where_possible(hints);
        for input in self.inputs.iter_mut().filter(|it| !it.is_optional) {
            input.hints = hints.iter().filter_map(|it| input.localized(it)).collect();
        }
        for condition in std::mem::take(&mut self.conditions) {
            let Condition { expr, inputs, outer_join } = &condition;
            let index = outer_join.or(inputs.first().copied()).unwrap_or(0);
            let input = &mut self.inputs[index];
            // A condition of `WHERE` must also see the nulls that stand for a missing row.
            let may_move = input.is_optional == outer_join.is_some();
            if let Some(local) = input.localized(expr).filter(|_| may_move) {
                input.own_conditions.push(local);
            } else if outer_join.is_some() {
                input.needs.extend(inputs.iter().filter(|other| **other != index));
                self.conditions.push(condition);
            } else if expr.is_volatile() {
                self.last.push(condition.expr);
            } else {
                self.conditions.push(condition);
            }
        }
    }

    /// An outer join is an inner one if some condition would reject its rows of nulls.
    fn make_inner_where_possible(&mut self, hints: &[Expr]) {
        for (index, input) in self.inputs.iter_mut().enumerate().rev().filter(|it| it.1.is_optional)
        {
            let tested = self.conditions.iter().filter(|it| it.outer_join.is_none());
            let rejects = |it| rejects_nulls(it, &|place| input.places.contains(&place));
            if tested.map(|it| &it.expr).chain(hints).any(rejects) {
                input.is_optional = false;
                for condition in &mut self.conditions {
                    condition.outer_join.take_if(|join| *join == index);
                }
            }
        }
    }

    pub fn may_join(&self, index: usize, joined: &[bool]) -> bool {
        !joined[index] && self.inputs[index].needs.iter().all(|other| joined[*other])
    }

    /// The conditions that become testable when input `index` is joined to those that are `joined`: those
    /// of the join, and for an outer join, those to test after it.
    pub fn conditions_for(&self, index: usize, joined: &[bool]) -> [Vec<usize>; 2] {
        let [mut on, mut after] = [Vec::new(), Vec::new()];
        for (number, Condition { inputs, outer_join, .. }) in self.conditions.iter().enumerate() {
            let is_due =
                || inputs.contains(&index) && inputs.iter().all(|it| *it == index || joined[*it]);
            match outer_join {
                Some(join) if *join == index => on.push(number),
                None if is_due() && self.inputs[index].is_optional => after.push(number),
                None if is_due() => on.push(number),
                _ => {}
            }
        }
        [on, after]
    }
}
