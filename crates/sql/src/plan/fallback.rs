//! A second way to read a table, for a scan that was chosen in the hope that a limit stops it early.
//!
//! That hope fails if hardly any row passes the filter, which the planner cannot know. So once the scan has cost
//! as much as reading the table in the cheapest way would, it does that, and sorts the rows that pass.

use wakeline_expr::{Expr, ExprKind};
use wakeline_value::Type;

use super::{Access, Demand, NextKey, Scan, SortKey, all_of, columns_of};

/// Sorting a row costs about this much. See [`cost`](super::cost) for the unit.
const SORTED_ROW: f64 = 8.0;

#[derive(Clone)]
pub struct Fallback {
    pub scan: Scan,
    /// The filter that is applied above the scan.
    pub condition: Expr,
    /// The order that the first scan gives, and that this one must keep.
    pub order: Vec<SortKey<Expr>>,
    /// How many rows the first scan reads before it falls back.
    pub after_rows: u64,
    /// The first scan goes on after all if this one has more rows to read, which means that its estimate
    /// was wrong.
    pub read_rows_max: u64,
    /// It also goes on if more rows than this pass the filter.
    pub sorted_rows_max: u64,
}

impl Scan {
    /// Gives this scan `cheapest` as its fallback, if that is safe and could save much.
    pub(super) fn add_fallback(
        &mut self,
        mut cheapest: Scan,
        conditions: &[Expr],
        demand: &Demand,
    ) {
        let order = &demand.order[..self.order.presorted];
        let is_plain = |it: &Expr| !it.is_volatile() && !it.any(&mut may_be_costly);
        let runs_subquery = |access: &Access| matches!(access.next_key, NextKey::Among(..));
        let is_of_use = !order.is_empty()
            && self.estimate.cost > 2.0 * cheapest.estimate.cost
            && !self.may_read_only_index()
            && conditions.iter().all(is_plain)
            && !runs_subquery(&cheapest.access)
            && !cheapest.branches.iter().any(|branch| runs_subquery(&branch.access));
        let Some(condition) = is_of_use.then(|| all_of(conditions.to_vec())).flatten() else {
            return;
        };
        for place in columns_of(order.iter().map(|key| &key.by)) {
            self.wanted[place] = true;
        }
        cheapest.wanted.clone_from(&self.wanted);
        let share = cheapest.estimate.cost / self.estimate.cost;
        self.fallback = Some(Box::new(Fallback {
            after_rows: (self.estimate.rows * share) as u64,
            read_rows_max: 2 * cheapest.estimate.rows.ceil() as u64,
            sorted_rows_max: (cheapest.estimate.cost / SORTED_ROW) as u64,
            scan: cheapest,
            condition,
            order: order.to_vec(),
        }));
    }

    /// Whether every wanted column is in the entries of the scan's index.
    fn may_read_only_index(&self) -> bool {
        let in_entries = columns_of(&self.sorted_by(self.access.index));
        let mut wanted = self.wanted.iter().enumerate().filter(|(_, is_wanted)| **is_wanted);
        self.access.index.is_some() && wanted.all(|(place, _)| in_entries.contains(&place))
    }
}

/// Whether this step of a filter can cost far more than reading a row. The fallback tests every row, so it
/// could then be much slower than the rest of the first scan.
fn may_be_costly(step: &ExprKind) -> bool {
    let may_be_long = |value: &Expr| value.ty.length() < 0 && !value.is_invariant();
    match step {
        ExprKind::Subquery(..) => true,
        ExprKind::External(_, _, arguments) => !arguments.iter().all(Expr::is_invariant),
        ExprKind::Call(_, arguments) => arguments.iter().any(may_be_long),
        ExprKind::Quantified(pair, quantifier) => {
            may_be_long(&pair[1]) || may_be_long(&pair[0]) && !quantifier.tests_membership()
        }
        // A `varchar` is compared as text, which takes no work.
        ExprKind::Cast(value, to) => may_be_long(value) && *to != Type::Text,
        _ => false,
    }
}
