//! Planning subqueries in expressions.

use std::cell::Cell;

use wakeline_expr::{Bindings, Comparison, Expr, ExprKind};
use wakeline_types::Result;

use super::conditions::{comparison, has_subquery, is_repeatable, reads_outer_row};
use super::cost::{HASH_ENTRY, RESTART};
use super::planner::Request;
use super::{
    Correlation, Demand, Dependencies, Estimate, HashedPlan, HashedRows, Hashing, KeySet, Plan,
    Planner, Probe, Select, Subquery, SubqueryKind, all_of, columns_of, conjuncts, move_columns,
};

/// No other plan is looked for if one run of a subquery is expected to cost less than this.
const CHEAP_COST: f64 = 500.0;

impl Planner<'_> {
    /// Plans a subquery of `width` columns, whose expression compares it with `compared` operands.
    pub fn subquery(
        &self,
        (bound, width): (Plan, usize),
        kind: SubqueryKind,
        compared: usize,
        correlation: &Correlation,
        (dependencies, is_volatile): (Dependencies, bool),
    ) -> Result<Subquery> {
        let is_correlated = !correlation.values.is_empty();
        let mut request = Request { wanted: (0..width).collect(), ..Request::default() };
        let mut keys = None;
        if matches!(kind, SubqueryKind::Exists) {
            request.wanted.clear();
            request.demand = Demand { order: Vec::new(), first_rows: Some(1.0) };
            if let Some((query, sought)) = decorrelated(&bound, &correlation.bindings) {
                keys = Some((self.query(Plan::Select(query.into()), sought.len())?, sought));
            }
        }
        let compared_pairs =
            if let SubqueryKind::Any(test) = &kind { equalities(test) } else { None };
        let may_vary = keys.is_none() && (is_correlated || compared_pairs.is_some());
        let spare = (may_vary && !is_volatile).then(|| bound.clone());
        let plan = self.finished(self.plan(bound, request.clone())?.plan);
        let estimate = plan.estimate();
        let spare = spare.filter(|_| estimate.cost.max(self.costliest_scan.get()) > CHEAP_COST);
        let probe = match spare.as_ref().zip(compared_pairs.as_ref()) {
            Some((bound, pairs)) => self.probe(bound, width, pairs, estimate)?,
            None => None,
        };
        let hashed = match spare {
            Some(Plan::Select(select)) if is_correlated => self.hashed(*select, request)?,
            _ => None,
        };
        if let Some(pairs) = compared_pairs.filter(|_| !is_correlated) {
            let (mut sought, members): (Vec<_>, _) =
                pairs.into_iter().cloned().map(Into::into).unzip();
            sought.iter_mut().for_each(|it| move_columns(it, &|place| place - width));
            keys = Some((Plan::Project(plan.clone().into(), members), sought));
        }
        let one_run = probe.as_ref().map_or(estimate, |it| it.plan.estimate());
        let key_set = keys.map(|(plan, sought)| KeySet {
            estimate: plan.estimate(),
            runs_max: (hashing_cost(plan.estimate()) / (RESTART + one_run.cost)).max(1.0) as u64,
            runs: Cell::default(),
            plan,
            sought,
        });
        Ok(Subquery {
            plan,
            estimate,
            kind,
            compared,
            bindings: correlation.bindings.clone(),
            dependencies,
            is_volatile,
            null_is_false: Cell::new(false),
            key_set,
            probe,
            hashed,
            cached: Default::default(),
        })
    }

    /// Plans the search for the rows that equal the operands of an `IN`, if that is much cheaper than `all`.
    fn probe(
        &self,
        bound: &Plan,
        width: usize,
        pairs: &[&[Expr; 2]],
        all: Estimate,
    ) -> Result<Option<Probe>> {
        if !bound.is_deterministic() {
            return Ok(None);
        }
        let operands = Bindings::default();
        let mut conditions = Vec::new();
        for pair in pairs {
            let mut equality = comparison(Comparison::Equal, pair[0].clone(), pair[1].clone());
            equality.rewrite(&mut |kind| match *kind {
                ExprKind::Column(place) if place >= width => {
                    Ok(Some(ExprKind::Outer(operands.clone(), place - width)))
                }
                _ => Ok(None),
            })?;
            conditions.push(equality);
        }
        let plan = self.plan(bound.clone(), Request { conditions, ..Request::default() })?.plan;
        let is_cheaper = plan.estimate().cost < all.cost / 2.0;
        Ok(is_cheaper.then(|| Probe { plan: self.finished(plan), operands }))
    }

    /// Plans `select` to find its rows in a hash table, by its equalities with the outer row.
    fn hashed(&self, mut select: Select, request: Request) -> Result<Option<HashedPlan>> {
        let is_independent = |expr: &Expr| {
            !reads_outer_row(expr) && !has_subquery(expr, |it| !it.dependencies.0.is_empty())
        };
        if !select.source.reads_only_with(&is_independent) {
            return Ok(None);
        }
        let (conditions, links): (Vec<_>, Vec<_>) =
            self.conditions(select.filter.take()).into_iter().partition(is_independent);
        let keys = links.iter().filter_map(|link| {
            let ExprKind::Compare(Comparison::Equal, pair) = &link.kind else { return None };
            let [a, b] = &**pair;
            let (inner, outer) = if is_independent(a) { (a, b) } else { (b, a) };
            (is_independent(inner) && !inner.is_invariant() && outer.is_invariant())
                .then(|| (inner.clone(), outer.clone()))
        });
        let (inner_keys, outer_keys): (Vec<_>, Vec<_>) = keys.unzip();
        if inner_keys.is_empty() {
            return Ok(None);
        }
        let wanted = [select.columns_read(), columns_of(&links)].concat();
        let plan = self
            .plan(select.source.take(), Request { conditions, wanted, ..Request::default() })?
            .plan;
        let building_rows = hashing_cost(plan.estimate()) as u64;
        let hashing = Hashing { plan: self.finished(plan), outer_keys, inner_keys };
        select.source = Plan::Hashed(HashedRows { hashing, table: Default::default() }.into());
        select.filter = all_of(links);
        let plan = self.finished(self.plan(Plan::Select(select.into()), request)?.plan);
        Ok(Some(HashedPlan {
            plan,
            building_rows,
            direct_work: Cell::default(),
            hashed_work: Cell::default(),
            has_failed: Cell::new(false),
        }))
    }
}

/// The cost of putting `all` the rows of a plan in a hash table.
fn hashing_cost(all: Estimate) -> f64 {
    all.cost + all.rows * HASH_ENTRY
}

/// If `test` says that each operand equals a value of the subquery, returns those pairs.
fn equalities(test: &Expr) -> Option<Vec<&[Expr; 2]>> {
    let (tests, comparison) = match &test.kind {
        ExprKind::And(all) => (&all[..], Comparison::Equal),
        ExprKind::Not(negated) if let ExprKind::Or(all) = &negated.kind => {
            (&all[..], Comparison::NotEqual)
        }
        ExprKind::Not(negated) => (std::slice::from_ref(&**negated), Comparison::NotEqual),
        _ => (std::slice::from_ref(test), Comparison::Equal),
    };
    let pairs = tests.iter().map(|it| match &it.kind {
        ExprKind::Compare(found, pair) if *found == comparison => Some(&**pair),
        _ => None,
    });
    pairs.collect()
}

/// If the query of an `EXISTS` depends on the outer row only through equalities, returns a query for the
/// values on their inner sides, and their outer sides as expressions of the captured values.
fn decorrelated(bound: &Plan, bindings: &Bindings) -> Option<(Select, Vec<Expr>)> {
    let Plan::Select(select) = bound else { return None };
    let reads_outer = |expr: &Expr| {
        expr.any(&mut |kind| matches!(kind, ExprKind::Outer(to, _) if to == bindings))
            || has_subquery(expr, |nested| nested.dependencies.0.contains(bindings))
    };
    let is_independent = |expr: &Expr| is_repeatable(expr) && !reads_outer(expr);
    let is_positive =
        |it: &Expr| it.as_constant().is_some_and(|it| it.as_int().is_ok_and(|count| count > 0));
    let keeps_a_row =
        select.limit_clause.offset.is_none() && select.limit_clause.limit.iter().all(is_positive);
    let is_plain = keeps_a_row
        && select.locking.is_none()
        && select.grouping.is_none()
        && select.sets.is_empty();
    if !is_plain
        || !select.outputs.iter().all(is_repeatable)
        || !select.source.reads_only_with(&is_independent)
    {
        return None;
    }
    let (filters, links): (Vec<_>, Vec<_>) =
        conjuncts(select.filter.clone()).into_iter().partition(is_independent);
    let (mut members, mut sought) = (Vec::new(), Vec::new());
    for link in links {
        let ExprKind::Compare(Comparison::Equal, pair) = link.kind else { return None };
        let [a, b] = *pair;
        let (inner, mut outer) = if is_independent(&a) { (a, b) } else { (b, a) };
        let is_outer_only = outer.is_invariant() && !has_subquery(&outer, |_| true);
        if !is_independent(&inner) || !is_outer_only {
            return None;
        }
        let captured = &mut |kind: &ExprKind| match kind {
            ExprKind::Outer(to, place) if to == bindings => Ok(Some(ExprKind::Column(*place))),
            _ => Ok(None),
        };
        outer.rewrite(captured).ok()?;
        members.push(inner);
        sought.push(outer);
    }
    let query =
        || Select { filter: all_of(filters), ..Select::projection(select.source.clone(), members) };
    (!sought.is_empty()).then(|| (query(), sought))
}
