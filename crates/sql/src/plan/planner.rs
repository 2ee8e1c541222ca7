//! Turning what binding made into a plan that can run. Conditions, the columns that are read, and the
//! order that is wanted are all passed down as far as they can go.

use std::cell::Cell;

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_types::Result;

use super::access::bound;
use super::conditions::is_repeatable;
use super::{Demand, Join, Lookup, Plan, Scan, Search, all_of, columns_of};
use crate::context::Context;

/// How many times one query's joins may plan a view or a subquery again, to see what a lookup in it would
/// cost. Nested views would otherwise take exponential time.
const TRIALS_MAX: u32 = 256;

pub struct Planner<'a> {
    pub(super) context: &'a Context,
    trials_left: Cell<u32>,
}

/// What is wanted of a plan.
#[derive(Clone, Default)]
pub(super) struct Request {
    /// The rows must meet all of these.
    pub conditions: Vec<Expr>,
    /// The columns that are read. The others may be left null.
    pub wanted: Vec<usize>,
    pub demand: Demand,
}

#[derive(Clone)]
pub(super) struct Planned {
    pub plan: Plan,
    /// Whether the rows come in the order of the demand.
    pub is_ordered: bool,
}

impl<'a> Planner<'a> {
    pub fn new(context: &'a Context) -> Planner<'a> {
        Planner { context, trials_left: Cell::new(TRIALS_MAX) }
    }

    /// Plans a query that has `width` columns.
    pub fn query(&self, bound: Plan, width: usize) -> Result<Plan> {
        let request = Request { wanted: (0..width).collect(), ..Request::default() };
        Ok(self.finished(self.plan(bound, request)?.plan))
    }

    /// Gives the operators of a whole plan their gauges, if the statement is being measured.
    pub(super) fn finished(&self, mut plan: Plan) -> Plan {
        if self.context.is_measuring {
            plan.attach_gauges();
        }
        plan
    }

    pub(super) fn may_try(&self) -> bool {
        self.trials_left.replace(self.trials_left.get().saturating_sub(1)) > 0
    }

    pub(super) fn plan(&self, bound: Plan, request: Request) -> Result<Planned> {
        self.context.backend.check()?;
        match bound {
            Plan::Select(select) => self.select(*select, request),
            Plan::WrittenJoin(join) => self.join(*join, request),
            Plan::Scan(scan) => self.scan(*scan, request, &[]),
            other => self.unordered(other, request),
        }
    }

    /// Plans what can give its rows in no particular order. Set operations nest deeply, so the operands are
    /// planned in place, which takes little stack.
    fn unordered(&self, mut plan: Plan, request: Request) -> Result<Planned> {
        let Request { mut conditions, wanted, demand } = request;
        match &mut plan {
            Plan::View(scan) => {
                let column = scan.view.key_column();
                scan.key = conditions.iter().find_map(|it| bound_on(it, column.as_ref()));
            }
            Plan::Append(sides) if conditions.iter().all(is_repeatable) => {
                let conditions = std::mem::take(&mut conditions);
                let request = Request { conditions, wanted, demand: Demand::default() };
                self.in_place(&mut sides[0], request.clone())?;
                self.in_place(&mut sides[1], request)?;
            }
            Plan::Append(sides) | Plan::SetOp { sides, .. } => {
                self.whole(&mut sides[0])?;
                self.whole(&mut sides[1])?;
            }
            Plan::Recursion(recursion) => {
                self.whole(&mut recursion.first)?;
                self.whole(&mut recursion.step)?;
            }
            Plan::Distinct { input, .. } => self.whole(input)?,
            _ => {}
        }
        Ok(Planned { plan: plan.filtered(all_of(conditions)), is_ordered: demand.order.is_empty() })
    }

    fn in_place(&self, plan: &mut Plan, request: Request) -> Result<()> {
        *plan = self.plan(std::mem::replace(plan, Plan::Values(Vec::new())), request)?.plan;
        Ok(())
    }

    /// `hints` are conditions that the caller tests itself.
    pub(super) fn scan(&self, scan: Scan, request: Request, hints: &[Expr]) -> Result<Planned> {
        let Request { mut conditions, wanted, demand } = request;
        let guards: Vec<_> = conditions.extract_if(.., |it| is_guard(it)).collect();
        let tested = conditions.len();
        conditions.extend_from_slice(hints);
        let mut scan = self.choose_access(scan, &conditions, &demand)?;
        scan.wanted.fill(false);
        for place in wanted.into_iter().chain(columns_of(&conditions)) {
            scan.wanted[place] = true;
        }
        conditions.truncate(tested);
        let (is_ordered, width) = (scan.is_ordered, scan.wanted.len());
        let plan = Plan::Scan(scan.into()).filtered(all_of(conditions));
        Ok(Planned { plan: guarded(plan, width, guards), is_ordered })
    }

    /// Plans an operand of a set operation, all of whose rows and columns are read.
    fn whole(&self, plan: &mut Plan) -> Result<()> {
        let wanted = (0..plan.selected_width()).collect();
        self.in_place(plan, Request { wanted, ..Request::default() })
    }
}

/// Whether `condition` depends on an enclosing query's row, and not on this one's.
fn is_guard(condition: &Expr) -> bool {
    condition.any(&mut |kind| matches!(kind, ExprKind::Outer(..))) && condition.is_invariant()
}

/// Starts `plan` only if the `guards` hold, since computing its keys may otherwise fail.
fn guarded(plan: Plan, inner_width: usize, guards: Vec<Expr>) -> Plan {
    if guards.is_empty() {
        return plan;
    }
    let estimate = plan.estimate();
    let lookup = Some(Lookup { plan, correlation: Default::default(), runs_max: u64::MAX });
    let search = Search { condition: None, inner_width, keeps_inner: false, lookup, hashing: None };
    let outer = Plan::one_row(Vec::new()).filtered(all_of(guards));
    Plan::Join(Join { outer, outer_width: 0, keeps_outer: false, search, estimate }.into())
}

/// The value that `condition` says `column` equals.
fn bound_on(condition: &Expr, column: Option<&Expr>) -> Option<Expr> {
    let found = bound(condition, column?)?;
    (found.comparison == Comparison::Equal && is_repeatable(&found.value)).then_some(found.value)
}

impl Plan {
    /// The number of columns of a bound query.
    fn selected_width(&self) -> usize {
        match self {
            Plan::Select(select) => select.outputs.len(),
            Plan::Append(sides) | Plan::SetOp { sides, .. } => sides[1].selected_width(),
            Plan::Distinct { input, .. } => input.selected_width(),
            _ => 0,
        }
    }

    /// Whether this bound plan only reads tables and system views, and all its expressions pass `test`.
    pub(super) fn reads_only_with(&self, test: &impl Fn(&Expr) -> bool) -> bool {
        match self {
            Plan::Scan(_) | Plan::View(_) => true,
            Plan::Values(rows) => rows.iter().flatten().all(test),
            Plan::Append(sides) => sides.iter().all(|side| side.reads_only_with(test)),
            Plan::WrittenJoin(join) => {
                join.condition.iter().chain(&join.lateral.values).all(test)
                    && join.sides.iter().all(|side| side.reads_only_with(test))
            }
            Plan::Select(select) => select.reads_only_with(test),
            _ => false,
        }
    }
}
