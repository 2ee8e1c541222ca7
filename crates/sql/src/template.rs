//! The plan cache of a prepared statement.
//!
//! Each execution gets a copy of the plan, with its values in place of the parameters. A plan is not
//! cached if its copies would share state, as those of a subquery do, or if the values could much improve it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use wakeline_engine::LockMode;
use wakeline_expr::{Bindings, Expr, ExprKind};
use wakeline_types::{CommitNo, Oid, Result, Timestamp};
use wakeline_value::Type;

use crate::ast::Statement;
use crate::bind::Parameters;
use crate::command::{Bound, with_snapshot};
use crate::context::Context;
use crate::plan::{Action, AggregateCall, Change, Lookup, Plan, Scan, Search, Target, Upsert};

/// A plan rests on the sizes of its table and of its ranges, so it is made again after this long.
const PLAN_LIFETIME: Duration = Duration::from_secs(1);
/// A plan is not cached if a join in it, or a scan of a table with indexes, is expected to cost more than this. Each
/// execution's values may then find a far better plan, and planning adds little.
const CACHED_COST_MAX: f64 = 2000.0;

/// The versions of all that binding depends on: the catalog, and the session's settings and role.
#[derive(Clone, Copy, PartialEq, Eq)]
struct PlanVersion {
    catalog: CommitNo,
    settings: u64,
}

impl PlanVersion {
    /// Returns `None` if the transaction's view of the catalog differs from the latest catalog.
    fn of(context: &Context) -> Option<PlanVersion> {
        let catalog = context.transaction.as_ref()?.settled_catalog()?;
        Some(PlanVersion { catalog, settings: context.settings.revision() })
    }
}

struct CachedPlan {
    version: PlanVersion,
    made: Timestamp,
    bound: Bound,
    locks: Vec<(Oid, LockMode)>,
}

#[derive(Default)]
pub struct Template {
    /// A plan is cached only from the second execution, since many statements run only once.
    has_run: bool,
    /// A scan of the cached plan sets this too, if it reads far more rows than expected. A plan that is made for each
    /// execution's values may do better.
    is_uncacheable: Rc<Cell<bool>>,
    cached: Option<CachedPlan>,
}

impl Template {
    /// Returns a copy of the cached plan with `arguments` filled in. Locks the tables and takes the
    /// snapshot, as binding would. Returns `None` if the caller must bind the statement instead.
    pub fn fill(
        &mut self,
        context: &mut Context,
        statement: &Statement,
        arguments: &[Expr],
    ) -> Result<Option<Bound>> {
        let is_worthwhile =
            std::mem::replace(&mut self.has_run, true) && !self.is_uncacheable.get();
        let Some(version) = PlanVersion::of(context).filter(|_| is_worthwhile) else {
            return Ok(None);
        };
        let is_stale = |cached: &CachedPlan| {
            cached.version != version || context.query_start.since(cached.made) > PLAN_LIFETIME
        };
        if self.cached.as_ref().is_none_or(is_stale) {
            self.cached =
                CachedPlan::bind(context, statement, arguments, version, &self.is_uncacheable)?;
            self.is_uncacheable.set(self.cached.is_none());
        }
        let Some(cached) = &self.cached else { return Ok(None) };
        let transaction = context.transaction()?;
        with_snapshot(context, |_| {
            cached.locks.iter().try_for_each(|(table, mode)| transaction.lock_again(*table, *mode))
        })?;
        // A transaction that held one of those locks may have altered the table.
        if PlanVersion::of(context) != Some(version) {
            return Ok(None);
        }
        let mut bound = cached.bound.clone();
        Walk {
            expr: |expr: &mut Expr| {
                substitute(expr, arguments);
                true
            },
            cost_max: f64::INFINITY,
            overrun: None,
            renewed: Vec::new(),
        }
        .bound(&mut bound);
        Ok(Some(bound))
    }
}

impl CachedPlan {
    fn bind(
        context: &mut Context,
        statement: &Statement,
        arguments: &[Expr],
        version: PlanVersion,
        overrun: &Rc<Cell<bool>>,
    ) -> Result<Option<CachedPlan>> {
        let types: Vec<Type> = arguments.iter().map(|argument| argument.ty).collect();
        let bind = |context: &mut Context| Bound::of(context, statement);
        let (bound, locks) = context
            .transaction()?
            .noting_locks(|| context.with_parameters(Parameters::placeholders(&types), bind));
        let Some(mut bound) = bound? else { return Ok(None) };
        let cost_max = if arguments.is_empty() { f64::INFINITY } else { CACHED_COST_MAX };
        let mut walk = Walk {
            expr: is_reusable,
            cost_max,
            overrun: Some(overrun.clone()),
            renewed: Vec::new(),
        };
        Ok(walk.bound(&mut bound).then_some(CachedPlan {
            version,
            made: context.query_start,
            bound,
            locks,
        }))
    }
}

/// Whether `expr` can be part of a cached plan. A subquery cannot, as it caches its result. Nor can
/// a list of parameters, which gets a binary search and key lookups only if binding sees the
/// values.
fn is_reusable(expr: &mut Expr) -> bool {
    let has_argument = |expr: &Expr| expr.any(&mut |kind| matches!(kind, ExprKind::Argument(_)));
    !expr.any(&mut |kind| match kind {
        ExprKind::Subquery(..) => true,
        ExprKind::Or(alternatives) => alternatives.iter().any(has_argument),
        ExprKind::Quantified(pair, _) => has_argument(&pair[1]),
        _ => false,
    })
}

fn substitute(expr: &mut Expr, arguments: &[Expr]) {
    if let ExprKind::Argument(place) = expr.kind {
        expr.kind = arguments[place].kind.clone();
    }
    expr.operands_mut().iter_mut().for_each(|operand| substitute(operand, arguments));
}

/// Visits a plan's expressions. Each method returns false if the plan cannot be reused.
struct Walk<E> {
    expr: E,
    cost_max: f64,
    /// The flag that the scans are given, to set if they read far more rows than expected.
    overrun: Option<Rc<Cell<bool>>>,
    /// The bindings of each lookup that has been visited, and the new ones that it was given. Two portals of one
    /// statement can be read by turns, so their plans must not share bindings.
    renewed: Vec<[Bindings; 2]>,
}

fn rebind(expr: &mut Expr, renewed: &[[Bindings; 2]]) {
    if let ExprKind::Outer(bindings, _) = &mut expr.kind
        && let Some([_, new]) = renewed.iter().rfind(|[old, _]| old == bindings)
    {
        *bindings = new.clone();
    }
    expr.operands_mut().iter_mut().for_each(|operand| rebind(operand, renewed));
}

impl<E: FnMut(&mut Expr) -> bool> Walk<E> {
    fn exprs<'a>(&mut self, exprs: impl IntoIterator<Item = &'a mut Expr>) -> bool {
        exprs.into_iter().all(|expr| {
            if !self.renewed.is_empty() {
                rebind(expr, &self.renewed);
            }
            (self.expr)(expr)
        })
    }

    fn assignments(&mut self, assignments: &mut [(usize, Expr)]) -> bool {
        self.exprs(assignments.iter_mut().map(|(_, value)| value))
    }

    fn bound(&mut self, bound: &mut Bound) -> bool {
        let Change { action, returning, nested, .. } = match bound {
            Bound::Query(query) => return self.plan(&mut query.plan),
            Bound::Change(change) => &mut **change,
        };
        let acts = match action {
            Action::Insert(source) => self.plan(source),
            Action::Upsert(Upsert { source, update, .. }) => {
                self.plan(source)
                    && update.as_mut().is_none_or(|update| {
                        self.assignments(&mut update.assignments) && self.exprs(&mut update.filter)
                    })
            }
            Action::Update { target, assignments } => {
                self.target(target) && self.assignments(assignments)
            }
            Action::Delete(target) => self.target(target),
        };
        acts && nested.is_empty() && self.exprs(returning.iter_mut().flat_map(|(_, all)| all))
    }

    fn target(&mut self, Target { scan, guard, filter, others, .. }: &mut Target) -> bool {
        others.is_none() && self.keys(scan) && self.exprs(guard) && self.exprs(filter)
    }

    /// The cost of a join includes as much of its inner plans as it expects to run, so theirs are not limited.
    fn search(&mut self, Search { condition, lookup, hashing, .. }: &mut Search) -> bool {
        let cost_max = std::mem::replace(&mut self.cost_max, f64::INFINITY);
        let is_reusable = self.exprs(condition)
            && hashing.as_mut().is_none_or(|it| {
                self.exprs(it.outer_keys.iter_mut().chain(&mut it.inner_keys))
                    && self.plan(&mut it.plan)
            })
            && lookup.as_mut().is_none_or(|it| self.lookup(it));
        self.cost_max = cost_max;
        is_reusable
    }

    fn lookup(&mut self, Lookup { plan, correlation, .. }: &mut Lookup) -> bool {
        let old = std::mem::take(&mut correlation.bindings);
        self.renewed.push([old, correlation.bindings.clone()]);
        self.exprs(&mut correlation.values) && self.plan(plan)
    }

    fn keys(&mut self, scan: &mut Scan) -> bool {
        if scan.estimate.cost > self.cost_max && !scan.table.indexes.is_empty() {
            return false;
        }
        if self.overrun.is_some() {
            scan.overrun.clone_from(&self.overrun);
        }
        if let Some(fallback) = &mut scan.fallback
            && !(self.exprs([&mut fallback.condition]) && self.key_values(&mut fallback.scan))
        {
            return false;
        }
        self.key_values(scan)
    }

    fn key_values(&mut self, scan: &mut Scan) -> bool {
        let branches = scan
            .branches
            .iter_mut()
            .flat_map(|it| it.access.values_mut().chain([&mut it.condition]));
        self.exprs(scan.access.values_mut().chain(branches))
    }

    fn scan(&mut self, scan: &mut Scan) -> bool {
        // A mirror is never locked, and each statement must find its copy current.
        scan.table.mirror.is_none() && self.keys(scan)
    }

    fn plan(&mut self, plan: &mut Plan) -> bool {
        match plan {
            Plan::Values(rows) => self.exprs(rows.iter_mut().flatten()),
            Plan::Scan(scan) => self.scan(scan),
            Plan::Lock(lock) => {
                let order = lock.order.iter_mut().map(|key| &mut key.by);
                let rechecks = lock.rechecks.iter_mut().map(|recheck| &mut recheck.condition);
                self.exprs(order.chain(rechecks)) && self.plan(&mut lock.input)
            }
            Plan::Filter(input, condition) | Plan::Guarded(input, condition) => {
                self.exprs([condition]) && self.plan(input)
            }
            Plan::Project(input, outputs) => self.exprs(outputs) && self.plan(input),
            Plan::SortLimit { input, limit_clause, .. } => {
                self.exprs(limit_clause.offset.iter_mut().chain(&mut limit_clause.limit))
                    && self.plan(input)
            }
            Plan::Join(join) => {
                join.estimate.cost <= self.cost_max
                    && self.plan(&mut join.outer)
                    && self.search(&mut join.search)
            }
            Plan::Group { input, keys, aggregates, .. } => {
                let inputs = aggregates.iter_mut().flat_map(AggregateCall::inputs_mut);
                self.exprs(inputs.chain(keys)) && self.plan(input)
            }
            Plan::Distinct { input, .. } | Plan::Unique(input, _) => self.plan(input),
            _ => false,
        }
    }
}
