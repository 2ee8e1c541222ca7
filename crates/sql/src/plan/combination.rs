//! Planning `UNION`, `INTERSECT` and `EXCEPT`. They nest deeply, so the operands are planned in place,
//! which takes little stack.

use std::cell::LazyCell;

use wakeline_expr::Expr;
use wakeline_types::Result;

use super::conditions::{is_harmless, is_repeatable, place_of, size_in_bytes};
use super::planner::Request;
use super::{Demand, LimitClause, Plan, Planner, SortKey};

/// A condition is copied into each operand. One that is not small, such as a long `IN` list, stays outside if
/// its copies would take more than the maximum.
const SMALL_BYTES: usize = 2 << 10;
const COPIES_BYTES_MAX: usize = 2 << 20;

impl Planner<'_> {
    /// Plans a set operation or a recursion, and takes from `request` the conditions that it passes to the
    /// operands. Returns by how many keys of the demanded order its rows are sorted.
    pub(super) fn combination(&self, plan: &mut Plan, request: &mut Request) -> Result<usize> {
        match plan {
            Plan::Append(sides) => {
                let passed = request.for_operands(&sides[..], is_repeatable);
                let keys = passed.demand.places();
                let presorted = [
                    self.in_place(&mut sides[0], passed.clone())?,
                    self.in_place(&mut sides[1], passed)?,
                ];
                Ok(plan.merge(keys, presorted))
            }
            Plan::Distinct { input, sorted_by } => {
                let passed = request.for_whole_rows(std::slice::from_ref(input));
                sorted_by.extend(passed.demand.places().into_iter().map(|key| key.by));
                sorted_by.truncate(self.in_place(input, passed)?);
                Ok(sorted_by.len())
            }
            Plan::SetOp { sides, .. } => {
                let passed =
                    Request { demand: Demand::default(), ..request.for_whole_rows(&sides[..]) };
                self.in_place(&mut sides[0], passed.clone())?;
                self.in_place(&mut sides[1], passed).map(|_| 0)
            }
            Plan::Recursion(recursion) => {
                let passed =
                    Request::default().for_whole_rows(std::slice::from_ref(&recursion.first));
                self.in_place(&mut recursion.first, passed.clone())?;
                self.in_place(&mut recursion.step, passed).map(|_| 0)
            }
            _ => Ok(0),
        }
    }

    fn in_place(&self, plan: &mut Plan, request: Request) -> Result<usize> {
        let planned = self.plan(plan.take(), request)?;
        *plan = planned.plan;
        Ok(planned.presorted)
    }
}

impl Request {
    /// The request for each of `operands`, which take over the conditions that pass `may_move`.
    fn for_operands(&mut self, operands: &[Plan], may_move: impl Fn(&Expr) -> bool) -> Request {
        let copies = LazyCell::new(|| operands.iter().map(Plan::operand_count).sum::<usize>());
        let is_small = |it: &Expr| match size_in_bytes(it) {
            ..SMALL_BYTES => true,
            bytes => bytes * *copies <= COPIES_BYTES_MAX,
        };
        let conditions =
            self.conditions.extract_if(.., |it| may_move(it) && is_small(it)).collect();
        let hints = self.hints.iter().filter(|it| is_small(it)).cloned().collect();
        let mut wanted = self.wanted.clone();
        wanted.extend(super::columns_of(&self.conditions));
        // Merging pays only if it spares the reading of most rows.
        let is_column = |key: &&SortKey<Expr>| place_of(&key.by).is_some();
        let order: Vec<_> = self.demand.order.iter().take_while(is_column).cloned().collect();
        let demand = match self.demand.first_rows {
            Some(_) => self.demand.reduced_to(order),
            None => Demand::default(),
        };
        Request { conditions, hints, wanted, demand }
    }

    /// The request for operands whose rows are compared with each other, so that all columns are read. A
    /// condition moves only if it cannot tell equal rows apart.
    fn for_whole_rows(&mut self, operands: &[Plan]) -> Request {
        let passed = self.for_operands(operands, |it| is_harmless(it) && is_repeatable(it));
        let width = operands.last().map_or(0, Plan::selected_width);
        Request { wanted: (0..width).collect(), hints: Vec::new(), ..passed }
    }
}

impl Demand {
    /// The keys that are bare columns, by their positions.
    fn places(&self) -> Vec<SortKey<usize>> {
        self.order.iter().map_while(|key| Some(key.with(place_of(&key.by)?))).collect()
    }
}

impl Plan {
    /// Turns an `Append` into a `Merge` by `keys`, if either side comes sorted by some of them. Returns by how
    /// many keys its rows are then sorted.
    fn merge(&mut self, keys: Vec<SortKey<usize>>, presorted: [usize; 2]) -> usize {
        let Plan::Append(sides) = self else { return 0 };
        if presorted == [0, 0] {
            return 0;
        }
        let sides = [0, 1].map(|side| {
            sides[side].take().sort_limit(keys.clone(), presorted[side], LimitClause::default())
        });
        let count = keys.len();
        *self = Plan::Merge(sides.into(), keys);
        count
    }

    /// How many queries a bound set operation combines, however they are nested.
    fn operand_count(&self) -> usize {
        match self {
            Plan::Append(sides) | Plan::SetOp { sides, .. } => {
                sides.iter().map(Plan::operand_count).sum()
            }
            Plan::Distinct { input, .. } => input.operand_count(),
            _ => 1,
        }
    }

    /// The number of columns of a bound query.
    fn selected_width(&self) -> usize {
        match self {
            Plan::Select(select) => select.outputs.len(),
            Plan::Append(sides) | Plan::SetOp { sides, .. } => sides[1].selected_width(),
            Plan::Distinct { input, .. } => input.selected_width(),
            _ => 0,
        }
    }
}
