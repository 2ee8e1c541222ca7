//! What a `SELECT` can pass to its source: the conditions of an enclosing query, and an order.

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_value::Type;

use super::conditions::{inline_columns, is_harmless, is_repeatable, place_of, size_in_bytes};
use super::cost::GROUP_ROWS;
use super::key_conditions::bound;
use super::{
    Demand, KeyBound, Select, SortKey, WindowCall, WindowFunction, all_of, columns_of, conjuncts,
    move_columns, standard_forms,
};

/// An output that is read twice is copied twice, so through nested queries an expression could grow
/// exponentially.
const INLINED_BYTES_MAX: usize = 64 << 10;

impl Select {
    /// The column of the source that `expr`, which reads the row after any grouping, merely repeats.
    fn source_column(&self, expr: &Expr) -> Option<usize> {
        let place = place_of(expr)?;
        match &self.grouping {
            Some(it) => place_of(&it.keys[place.checked_sub(it.aggregates.len())?]),
            None => Some(place),
        }
    }

    /// Whether rows that differ in `output` have no effect on each other.
    fn is_partitioned_by(&self, output: &Expr) -> bool {
        let is_it = |key: &Expr| key.kind == output.kind;
        let unique_keys = &self.order[..self.unique_keys];
        self.windows.iter().all(|window| window.partition.iter().any(is_it))
            && (unique_keys.is_empty() || unique_keys.iter().any(|key| is_it(&key.by)))
    }

    /// Makes a condition on the outputs a part of `WHERE`, if that changes nothing else.
    pub(super) fn absorb(&mut self, condition: &Expr) -> bool {
        // An output may be a constant, as the one is that names a side of a `UNION ALL`.
        if let Some(guard) = self.in_source(condition).filter(compares_constants) {
            self.add_filter(guard);
            return true;
        }
        let outputs = columns_of([condition]);
        let in_source = |output: usize| {
            let output = &self.outputs[output];
            self.source_column(output).filter(|_| self.is_partitioned_by(output))
        };
        let can_move = self.locking.is_none()
            && self.sets.is_empty()
            && self.limit_clause.is_empty()
            && is_harmless(condition)
            && !outputs.is_empty()
            && outputs.iter().all(|output| in_source(*output).is_some());
        if can_move {
            let mut moved = condition.clone();
            move_columns(&mut moved, &|output| in_source(output).unwrap_or(output));
            self.add_filter(moved);
        }
        can_move
    }

    /// Gives the query a `LIMIT`, if one of the `conditions` on its outputs rejects all but its first rows, as
    /// `row_number() OVER (ORDER BY id) <= 10` does.
    pub(super) fn limit_by_row_number(&mut self, conditions: &[Expr]) {
        let Some(last) = self.windows.last() else { return };
        let keeps_numbered_order = self.sorted_by_windows() == self.order.len()
            && self.sets.is_empty()
            && !self.distinct
            && self.unique_keys == 0;
        if !keeps_numbered_order || !self.limit_clause.is_empty() {
            return;
        }
        let is_last_window = |it: &WindowCall| it.partition.is_empty() && it.order == last.order;
        let numbers_rows = |output: &Expr| {
            let ExprKind::Window(place) = output.kind else { return false };
            self.windows[place].function == WindowFunction::RowNumber
                && self.windows[place..].iter().all(is_last_window)
        };
        let greatest_number = |condition: &Expr| {
            let [place] = columns_of([condition])[..] else { return None };
            let output = Some(&self.outputs[place]).filter(|it| numbers_rows(it))?;
            let KeyBound { comparison, value } = bound(condition, &Expr::column(place, output.ty))?;
            let is_upper = !matches!(comparison, Comparison::Greater | Comparison::GreaterOrEqual);
            value.as_constant()?.as_int().ok().filter(|_| is_upper)
        };
        let rows = standard_forms(conditions).iter().filter_map(|it| greatest_number(it)).min();
        self.limit_clause.limit = rows.map(|rows| Expr::constant(rows.max(0), Type::Int8));
    }

    /// Makes the conditions of `HAVING` that test only grouped columns a part of `WHERE`.
    pub(super) fn absorb_having(&mut self) {
        let having = conjuncts(self.grouping.as_mut().and_then(|it| it.having.take()));
        // A condition that is the same for all groups may be what keeps another from failing.
        let is_guard = |it: &&Expr| it.is_invariant() && is_repeatable(it);
        let mut guard = all_of(having.iter().filter(is_guard).cloned().collect());
        let mut kept = Vec::new();
        for mut condition in having {
            let in_source = |place| self.source_column(&Expr::column(place, Type::Any));
            let places = columns_of([&condition]);
            if places.is_empty()
                || places.iter().any(|it| in_source(*it).is_none())
                || !is_harmless(&condition)
            {
                kept.push(condition);
                continue;
            }
            move_columns(&mut condition, &|place| in_source(place).unwrap_or(place));
            guard.take().into_iter().chain([condition]).for_each(|it| self.add_filter(it));
        }
        if let Some(grouping) = &mut self.grouping {
            grouping.having = all_of(kept);
        }
    }

    fn add_filter(&mut self, condition: Expr) {
        let mut all = conjuncts(self.filter.take());
        all.push(condition);
        self.filter = all_of(all);
    }

    /// Rewrites an expression of the outputs to read the row that they are computed from.
    fn inlined(&self, expr: &Expr) -> Option<Expr> {
        let computed = columns_of([expr]).into_iter().map(|place| &self.outputs[place]);
        let added_bytes: usize =
            computed.filter(|it| !it.operands().is_empty()).map(size_in_bytes).sum();
        let is_small = added_bytes == 0 || added_bytes + size_in_bytes(expr) <= INLINED_BYTES_MAX;
        let mut inlined =
            (self.is_row_by_row() && !self.distinct && is_small).then(|| expr.clone())?;
        inline_columns(&mut inlined, &self.outputs);
        is_repeatable(&inlined).then_some(inlined)
    }

    /// Rewrites an expression of the outputs to read the source's row, if each of those makes one output
    /// row.
    pub(super) fn in_source(&self, expr: &Expr) -> Option<Expr> {
        self.inlined(expr).filter(|_| self.grouping.is_none())
    }

    pub(super) fn drop_outputs_but(&mut self, wanted: impl Iterator<Item = usize>) {
        let mut is_wanted = vec![self.distinct; self.outputs.len()];
        wanted.for_each(|place| is_wanted[place] = true);
        for (output, is_wanted) in self.outputs.iter_mut().zip(is_wanted) {
            if !is_wanted && is_repeatable(output) {
                *output = Expr::null(output.ty);
            }
        }
    }

    /// What `ORDER BY` and `LIMIT` make of the rows that come to the windows, or else to the outputs. An enclosing query
    /// that takes the first rows as they come acts as a limit too.
    pub(super) fn own_demand(&self, enclosing: &Demand) -> Demand {
        let taken = enclosing.first_rows.filter(|_| enclosing.order.is_empty());
        let first_rows = self.limit_clause.first_rows().or(taken);
        let Some(window) = self.windows.first() else {
            return Demand { order: self.order.clone(), first_rows };
        };
        let order = window.sort_keys();
        let stops_early = first_rows.is_some()
            && !order.is_empty()
            && self.windows.iter().all(|it| it.sort_keys() == order)
            && (self.order.is_empty() || self.sorted_by_windows() > 0)
            && (!window.partition.is_empty()
                || self.windows.iter().all(|it| it.rows_ahead().is_some()));
        if stops_early { Demand { order, first_rows } } else { Demand::default() }
    }

    /// By how many keys of `ORDER BY` the last window leaves the rows sorted.
    pub(super) fn sorted_by_windows(&self) -> usize {
        let keys = self.windows.last().map(WindowCall::sort_keys).unwrap_or_default();
        // A volatile key is computed again for `ORDER BY`, and then has other values.
        let keys = keys.iter().take_while(|key| is_repeatable(&key.by));
        keys.zip(&self.order).take_while(|(given, wanted)| given == wanted).count()
    }

    /// The demand of an enclosing query, if this one adds nothing to it.
    pub(super) fn inherited(&self, demand: &Demand) -> Option<Demand> {
        let asks_something = !demand.order.is_empty() || demand.first_rows.is_some();
        let adds_nothing = asks_something
            && self.order.is_empty()
            && self.is_row_by_row()
            && !self.outputs.iter().any(Expr::is_volatile);
        let order = demand.order.iter().map_while(|key| Some(key.with(self.inlined(&key.by)?)));
        adds_nothing.then(|| demand.reduced_to(order.collect()))
    }

    /// Turns a demand on the groups into one on the source. If the source is sorted by some of the grouped
    /// columns, the first groups are complete before the rest has been read.
    pub(super) fn before_grouping(&self, demand: Demand) -> Demand {
        let Some(grouping) = &self.grouping else { return demand };
        let Some(groups) = demand.first_rows else { return Demand::default() };
        let order: Vec<_> = match &demand.order[..] {
            [] => {
                let first = grouping.keys.first().filter(|key| place_of(key).is_some());
                first.cloned().map(SortKey::ascending).into_iter().collect()
            }
            order => {
                let in_source = |key: &SortKey<Expr>| {
                    let kind = ExprKind::Column(self.source_column(&key.by)?);
                    Some(key.with(Expr { kind, ty: key.by.ty }))
                };
                order.iter().map_while(in_source).collect()
            }
        };
        let first_rows = (!order.is_empty()).then_some(groups * GROUP_ROWS);
        Demand { order, first_rows }
    }
}

fn compares_constants(condition: &Expr) -> bool {
    matches!(condition.kind, ExprKind::Compare(..) | ExprKind::In(..))
        && condition.operands().iter().all(|it| it.as_constant().is_some())
}
