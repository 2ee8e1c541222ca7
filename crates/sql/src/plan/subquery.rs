//! Planning subqueries in expressions.

use std::cell::Cell;

use wakeline_expr::{Bindings, Comparison, Expr, ExprKind};
use wakeline_types::Result;

use super::conditions::is_repeatable;
use super::cost::{HASH_ENTRY, RESTART};
use super::planner::Request;
use super::{
    Correlation, Demand, Dependencies, KeySet, Plan, Planner, Select, Subquery, SubqueryKind,
    all_of, columns_of, conjuncts, move_columns,
};

impl Planner<'_> {
    /// Plans a subquery of `width` columns, whose expression compares it with `compared` operands.
    pub fn subquery(
        &self,
        (bound, width): (Plan, usize),
        kind: SubqueryKind,
        compared: usize,
        correlation: &Correlation,
        dependencies: Dependencies,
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
        let plan = self.finished(self.plan(bound, request)?.plan);
        if let SubqueryKind::Any(test) = &kind
            && !is_correlated
            && let Some(pairs) = equalities(test)
        {
            let (mut sought, members): (Vec<_>, _) =
                pairs.into_iter().cloned().map(Into::into).unzip();
            sought.iter_mut().for_each(|it| move_columns(it, &|place| place - width));
            keys = Some((Plan::Project(plan.clone().into(), members), sought));
        }
        let estimate = plan.estimate();
        let key_set = keys.map(|(plan, sought)| {
            let whole = plan.estimate();
            let runs_max =
                ((whole.cost + whole.rows * HASH_ENTRY) / (RESTART + estimate.cost)) as u64;
            KeySet {
                plan,
                estimate: whole,
                sought,
                runs_max: runs_max.max(1),
                runs: Cell::default(),
            }
        });
        let bindings = correlation.bindings.clone();
        let cached = Default::default();
        Ok(Subquery { plan, estimate, kind, compared, bindings, dependencies, key_set, cached })
    }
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
        if !is_independent(&inner) || !is_repeatable(&outer) || !columns_of([&outer]).is_empty() {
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
