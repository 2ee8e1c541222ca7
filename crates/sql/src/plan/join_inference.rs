//! What follows from the conditions of a join for its single inputs.

use std::collections::HashMap;

use wakeline_expr::{Comparison, Expr, ExprKind};

use super::conditions::{
    inline_columns, is_harmless, is_repeatable, operands_of_and, place_of, size_in_bytes,
};
use super::join_graph::{Condition, Input, JoinGraph};
use super::key_conditions::bound;
use super::{Plan, all_of, columns_of, move_columns};

/// A row of constants is looked for through this many nested queries, and a value in it is copied if its expression
/// takes at most this many bytes.
const NESTING_MAX: usize = 8;
const COPIED_BYTES_MAX: usize = 1 << 10;

impl JoinGraph {
    /// Writes the values of each input that is one row of constants, as in `WITH params AS (SELECT now())`, into
    /// the conditions that read them. Call it before [`distribute`](Self::distribute).
    pub fn inline_constant_rows(&mut self) {
        let required = self.inputs.iter().filter(|it| !it.is_optional && it.lateral.is_none());
        let rows = required
            .filter_map(|it| Some(it.places.clone().zip(it.bound.constant_row(NESTING_MAX)?)));
        let values: HashMap<usize, Expr> = rows.flatten().collect();
        if values.is_empty() {
            return;
        }
        for Condition { mut expr, outer_join, .. } in std::mem::take(&mut self.conditions) {
            inline_values(&mut expr, &values);
            self.add_conditions(vec![expr], outer_join);
        }
    }

    /// Call it after [`distribute`](Self::distribute), with the columns that are read of the joined rows.
    pub fn infer(&mut self, wanted: &[usize]) {
        self.find_needless_inputs(wanted);
        for condition in &self.conditions {
            for index in self.inputs_of([&condition.expr]) {
                // An outer join keeps the rows of its other side, whatever its condition says of them.
                let input = &self.inputs[index];
                if condition.outer_join.map_or(input.is_optional, |join| join != index) {
                    continue;
                }
                let hint = input.own_alternatives(&condition.expr);
                // A lookup does more for an input that can have one.
                let copied = self.copied_conditions(input, &condition.expr);
                let copied = copied.filter(|_| !input.bound.is_deterministic());
                self.inputs[index].hints.extend(hint);
                self.inputs[index].own_conditions.extend(copied.into_iter().flatten());
            }
        }
    }

    /// If `condition` makes a column of `input` equal another input's, the lists of values that the other is
    /// limited to. With `a.id = 5`, `b.a_id = a.id` gives `b.a_id = 5`.
    fn copied_conditions(&self, input: &Input, condition: &Expr) -> Option<Vec<Expr>> {
        let link = input.link(condition).filter(|it| it.comparison == Comparison::Equal)?;
        let (own_place, outer_place) = place_of(&link.inner).zip(place_of(&link.outer))?;
        let other = &self.inputs[self.input_at(outer_place)];
        let column = other.localized(&link.outer)?;
        let lists_values = |it: &&Expr| match &it.kind {
            ExprKind::In(tested, _) => tested.kind == column.kind,
            _ => bound(it, &column)
                .is_some_and(|it| it.comparison == Comparison::Equal && is_repeatable(&it.value)),
        };
        let mut copies: Vec<_> =
            other.own_conditions.iter().filter(lists_values).cloned().collect();
        copies.iter_mut().for_each(|it| move_columns(it, &|_| own_place));
        Some(copies)
    }

    fn find_needless_inputs(&mut self, wanted: &[usize]) {
        for index in (0..self.inputs.len()).rev().filter(|_| self.last.is_empty()) {
            let is_own = |it: &&Condition| it.outer_join == Some(index);
            let (on, others): (Vec<_>, Vec<_>) = self.conditions.iter().partition(is_own);
            let input = &self.inputs[index];
            if !input.is_optional || wanted.iter().any(|place| input.places.contains(place)) {
                continue;
            }
            let lateral = self.inputs.iter().flat_map(|it| &it.lateral).flat_map(|it| &it.values);
            let read = columns_of(others.iter().map(|it| &it.expr).chain(lateral));
            if !read.iter().any(|place| input.places.contains(place)) && input.matches_once(&on) {
                self.conditions.retain(|it| it.outer_join != Some(index));
                self.inputs[index].is_needless = true;
            }
        }
    }
}

fn inline_values(expr: &mut Expr, values: &HashMap<usize, Expr>) {
    match place_of(expr).and_then(|place| values.get(&place)) {
        Some(value) => expr.kind = value.kind.clone(),
        None => expr.operands_mut().iter_mut().for_each(|it| inline_values(it, values)),
    }
}

impl Plan {
    /// The values of this bound plan, if it gives exactly one row, whose values may be computed again and again.
    fn constant_row(&self, levels_left: usize) -> Option<Vec<Expr>> {
        let levels_left = levels_left.checked_sub(1)?;
        let row = match self {
            Plan::Values(rows) if let [row] = &rows[..] => row.clone(),
            Plan::CteScan(table) => table.query()?.bound.constant_row(levels_left)?,
            Plan::Select(select)
                if select.is_row_by_row()
                    && select.filter.is_none()
                    && select.grouping.is_none() =>
            {
                let source = select.source.constant_row(levels_left)?;
                let mut outputs = select.outputs.clone();
                outputs.iter_mut().for_each(|it| inline_columns(it, &source));
                outputs
            }
            _ => return None,
        };
        row.iter().all(|it| is_repeatable(it) && is_cheap(it)).then_some(row)
    }
}

impl Input {
    /// If `condition` is an `OR` whose operands each ask something of this input alone, the `OR` of that.
    fn own_alternatives(&self, condition: &Expr) -> Option<Expr> {
        let ExprKind::Or(operands) = &condition.kind else { return None };
        let own_part = |operand| {
            let parts =
                operands_of_and(operand).iter().filter(|it| is_harmless(it) && !it.is_invariant());
            all_of(parts.filter_map(|it| self.localized(it)).collect())
        };
        Some(Expr::boolean(ExprKind::Or(operands.iter().map(own_part).collect::<Option<_>>()?)))
    }

    /// Whether this is a table of which at most one row can meet the conditions `on`.
    fn matches_once(&self, on: &[&Condition]) -> bool {
        let Plan::Scan(scan) = &self.bound else { return false };
        let links = on.iter().filter_map(|it| self.link(&it.expr));
        let fixed: Vec<_> =
            links.filter(|it| it.comparison == Comparison::Equal).map(|it| it.inner).collect();
        let tested = on.iter().map(|it| &it.expr).chain(&self.own_conditions);
        tested.into_iter().all(is_repeatable) && scan.has_unique_key_among(&fixed)
    }
}

/// Whether `value` is cheap to compute for each row. That rules out a subquery that cannot keep its result, and any
/// step with a result of variable length, which could be large.
fn is_cheap(value: &Expr) -> bool {
    let is_quick = |part: &Expr| match &part.kind {
        ExprKind::Constant(_) => true,
        ExprKind::Subquery(_, operands) if !operands.is_empty() => false,
        _ => part.ty.length() > 0,
    };
    value.operands().is_empty()
        || size_in_bytes(value) <= COPIED_BYTES_MAX && all_parts(value, &is_quick)
}

fn all_parts(expr: &Expr, test: &impl Fn(&Expr) -> bool) -> bool {
    test(expr) && expr.operands().iter().all(|operand| all_parts(operand, test))
}
