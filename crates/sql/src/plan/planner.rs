//! Turning what binding made into a plan that can run. Conditions, the columns that are read, and the
//! order that is wanted are all passed down as far as they can go.

use std::cell::Cell;
use std::rc::Rc;

use wakeline_expr::{Comparison, Expr, Volatility};
use wakeline_types::Result;
use wakeline_value::Type;

use super::access::KeyBound;
use super::choice::Choice;
use super::conditions::{is_repeatable, reads_outer_row, take_guard};
use super::key_conditions::bound;
use super::{CommonTable, Demand, Plan, Scan, SetCall, all_of, columns_of};
use crate::context::Context;
use crate::stack::check_stack;

/// A join plans a view or a subquery again, to see what a lookup in it would cost. Nested views would take
/// exponential time, so that stops once this many `SELECT`s have been planned for one query.
const SELECTS_MAX: u32 = 1024;

pub struct Planner<'a> {
    pub(super) context: &'a Context,
    planned_selects: Cell<u32>,
    /// The most that any scan which has been planned would cost, if no limit stopped it.
    pub(super) costliest_scan: Cell<f64>,
}

/// What is wanted of a plan.
#[derive(Clone, Default)]
pub(super) struct Request {
    /// The rows must meet all of these.
    pub conditions: Vec<Expr>,
    /// The rows that do not meet these may be left out. They only guide the choice of keys, and no row is tested
    /// by them, so they see none that a view hides.
    pub hints: Vec<Expr>,
    /// The columns that are read. The others may be left null.
    pub wanted: Vec<usize>,
    pub demand: Demand,
}

#[derive(Clone)]
pub(super) struct Planned {
    pub plan: Plan,
    /// The rows come sorted by this many of the first keys of the demand.
    pub presorted: usize,
}

impl<'a> Planner<'a> {
    pub fn new(context: &'a Context) -> Planner<'a> {
        Planner { context, planned_selects: Cell::new(0), costliest_scan: Cell::new(0.0) }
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
        self.planned_selects.get() < SELECTS_MAX
    }

    pub(super) fn plan(&self, bound: Plan, mut request: Request) -> Result<Planned> {
        self.context.backend.check()?;
        check_stack()?;
        let guard = take_guard(&mut request.conditions);
        let mut planned = match bound {
            Plan::Select(select) => {
                self.planned_selects.update(|count| count.saturating_add(1));
                self.select(*select, request)
            }
            Plan::WrittenJoin(join) => self.join(*join, request),
            Plan::Scan(scan) => self.scan(*scan, request),
            Plan::CteScan(table) => self.common_table(table, request),
            other => self.other(other, request),
        }?;
        if let Some(guard) = guard {
            planned.plan = Plan::Guarded(planned.plan.into(), guard);
        }
        Ok(planned)
    }

    fn common_table(&self, table: Rc<CommonTable>, request: Request) -> Result<Planned> {
        let Some(query) = table.query() else { return self.other(Plan::CteScan(table), request) };
        let may_inline = table.may_inline();
        if may_inline && table.readers.get() == 1 {
            return self.plan(query.bound.clone(), request);
        }
        if query.planned.get().is_none() {
            let plan = self.query(query.bound.clone(), query.width)?;
            let estimate = plan.estimate();
            query.planned.get_or_init(|| (plan, estimate));
        }
        // A scan that runs again and again is inlined only if a key makes that cheaper than reading the kept rows.
        if may_inline && !request.conditions.is_empty() && self.may_try() {
            let inlined = self.plan(query.bound.clone(), request.clone())?;
            if inlined.plan.estimate().cost < table.estimate().rows / 2.0 {
                return Ok(inlined);
            }
        }
        self.other(Plan::CteScan(table), request)
    }

    fn other(&self, mut plan: Plan, mut request: Request) -> Result<Planned> {
        if let Plan::View(scan) = &mut plan {
            let key_for =
                |column: Expr| request.conditions.iter().find_map(|it| view_key(it, &column));
            scan.key = scan.view.key_columns().find_map(key_for);
            if scan.key.is_some() {
                // The other plans for this scan have other keys, and so must not share its rows.
                scan.kept_rows = Rc::default();
            }
        }
        let presorted = self.combination(&mut plan, &mut request)?;
        Ok(Planned { plan: plan.filtered(all_of(request.conditions)), presorted })
    }

    fn scan(&self, scan: Scan, request: Request) -> Result<Planned> {
        let Request { mut conditions, hints, wanted, demand } = request;
        let tested = conditions.len();
        conditions.extend(hints);
        let Choice { mut scan, cheapest } = self.choose_access(scan, &conditions, &demand)?;
        self.costliest_scan.update(|most| most.max(scan.estimate.cost));
        scan.wanted.fill(false);
        for place in wanted.into_iter().chain(columns_of(&conditions)) {
            scan.wanted[place] = true;
        }
        conditions.truncate(tested);
        if let Some(cheapest) = cheapest {
            scan.add_fallback(cheapest, &conditions, &demand);
        }
        let presorted = scan.order.presorted;
        Ok(Planned { plan: Plan::Scan(scan.into()).filtered(all_of(conditions)), presorted })
    }
}

/// The value that `condition` says a system view's key `column` equals. A lookup by name compares every name in
/// the catalog, which is too slow to repeat for each row of a join.
fn view_key(condition: &Expr, column: &Expr) -> Option<Expr> {
    let KeyBound { comparison, value } = bound(condition, column)?;
    let is_cheap = column.ty == Type::Oid || !reads_outer_row(&value);
    (comparison == Comparison::Equal && is_cheap && is_repeatable(&value)).then_some(value)
}

impl Plan {
    /// Whether this bound plan gives the same rows however it is planned, and however often it runs.
    pub fn is_deterministic(&self) -> bool {
        self.reads_only_with(&is_repeatable)
    }

    /// Whether this bound plan only reads tables and system views, and all its expressions pass `test`.
    pub(super) fn reads_only_with(&self, test: &impl Fn(&Expr) -> bool) -> bool {
        match self {
            Plan::Scan(_) | Plan::View(_) => true,
            Plan::Values(rows) => rows.iter().flatten().all(test),
            Plan::CteScan(table) => table.is_repeatable() && table.dependencies.all_pass(test),
            Plan::Append(sides) | Plan::SetOp { sides, .. } => {
                sides.iter().all(|side| side.reads_only_with(test))
            }
            Plan::Distinct { input, .. } | Plan::Ordinality(input) => input.reads_only_with(test),
            Plan::Project(input, outputs) => {
                outputs.iter().all(test) && input.reads_only_with(test)
            }
            Plan::ProjectSet(input, calls) => {
                let passes = |call: &SetCall| {
                    call.function.signature.volatility != Volatility::Volatile
                        && call.arguments.iter().all(test)
                };
                calls.iter().all(passes) && input.reads_only_with(test)
            }
            Plan::WrittenJoin(join) => {
                join.condition.iter().chain(&join.lateral.values).all(test)
                    && join.sides.iter().all(|side| side.reads_only_with(test))
            }
            Plan::Select(select) => select.reads_only_with(test),
            _ => false,
        }
    }
}
