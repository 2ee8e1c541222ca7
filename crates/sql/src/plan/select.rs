//! Planning a bound query. The planner follows fixed rules and uses no statistics.

use std::cmp::Ordering;

use wakeline_engine::RowStrength;
use wakeline_expr::{Aggregate, Expr, ExprKind};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::join::{columns_of, conjuncts, move_columns, narrow, push_down};
use super::{
    AggregateCall, LimitClause, Lock, LockedTable, Plan, Recheck, Scan, SetCall, SortKey,
    WindowCall,
};

/// A query's clauses, in the order in which they apply.
pub struct Select {
    pub source: Plan,
    pub filter: Option<Expr>,
    /// If the query is grouped, the later clauses read the grouped row.
    pub grouping: Option<Grouping>,
    pub windows: Vec<WindowCall>,
    pub sets: Vec<SetCall>,
    pub outputs: Vec<Expr>,
    pub distinct: bool,
    pub order: Vec<SortKey<Expr>>,
    /// For `DISTINCT ON`: the number of leading sort keys that must be distinct.
    pub unique_keys: usize,
    pub limit_clause: LimitClause,
}

pub struct Grouping {
    pub keys: Vec<Expr>,
    pub aggregates: Vec<AggregateCall>,
    pub having: Option<Expr>,
}

impl Select {
    /// The expressions of the clauses that follow grouping.
    pub fn results_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let arguments = self.sets.iter_mut().flat_map(|set| &mut set.arguments);
        let windows = self.windows.iter_mut().flat_map(WindowCall::inputs_mut);
        arguments
            .chain(windows)
            .chain(&mut self.outputs)
            .chain(self.order.iter_mut().map(|key| &mut key.by))
    }

    /// Makes the query lock the rows of `tables` that it returns. Its source has `width` columns.
    pub fn lock_rows(
        &mut self,
        strength: RowStrength,
        tables: Vec<LockedTable>,
        width: usize,
    ) -> Result<()> {
        let clause = strength.statement().trim_start_matches("SELECT ");
        let refuse = |what| {
            let message = format!("{clause} is not allowed with {what}");
            Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message))
        };
        match () {
            _ if self.grouping.is_some() => return refuse("grouping or aggregate functions"),
            _ if self.distinct || self.unique_keys > 0 => return refuse("DISTINCT clause"),
            _ if !self.windows.is_empty() => return refuse("window functions"),
            _ if !self.sets.is_empty() => {
                return refuse("set-returning functions in the target list");
            }
            _ if tables.is_empty() => return Ok(()),
            _ => {}
        }
        let source = std::mem::replace(&mut self.source, Plan::Values(Vec::new()));
        let mut rechecks = Vec::new();
        join_rechecks(&source, 0, &mut rechecks);
        let filter = self.filter.take();
        rechecks.extend(filter.clone().map(|condition| Recheck { condition, optional: None }));
        let mut order = std::mem::take(&mut self.order);
        let input = match source {
            Plan::Scan(mut scan) => {
                scan.restrict(filter.as_ref());
                if scan.try_order(&order) {
                    order.clear();
                }
                Plan::Scan(scan).filtered(filter)
            }
            joined => push_down(joined, conjuncts(filter), (0..width).collect()),
        };
        self.source = Plan::Lock(Box::new(Lock { input, tables, rechecks, order }));
        Ok(())
    }

    /// The positions in the source's row that the clauses after `WHERE` read.
    fn columns_read(&mut self) -> Vec<usize> {
        match &self.grouping {
            Some(Grouping { keys, aggregates, .. }) => {
                columns_of(aggregates.iter().flat_map(AggregateCall::inputs).chain(keys))
            }
            None => columns_of(self.results_mut().map(|expr| &*expr)),
        }
    }
}

/// Collects the conditions of the joins in `plan`, whose columns begin at `offset`.
fn join_rechecks(plan: &Plan, offset: usize, rechecks: &mut Vec<Recheck>) {
    let Plan::Join(join) = plan else { return };
    let (outer, inner) = (&join.outer, &join.search.inner);
    join_rechecks(&outer.plan, offset + outer.places.start, rechecks);
    // No row of the optional side is locked, so the conditions within it still hold.
    if !outer.preserved {
        join_rechecks(&inner.plan, offset + inner.places.start, rechecks);
    }
    if let Some(mut condition) = join.search.condition.clone() {
        move_columns(&mut condition, &|place| offset + place);
        let optional =
            outer.preserved.then(|| offset + inner.places.start..offset + inner.places.end);
        rechecks.push(Recheck { condition, optional });
    }
}

impl AggregateCall {
    pub fn inputs(&self) -> impl Iterator<Item = &Expr> {
        self.arguments.iter().chain(&self.filter).chain(self.order.iter().map(|key| &key.by))
    }
}

pub fn select(mut select: Select) -> Result<Plan> {
    let mut source = std::mem::replace(&mut select.source, Plan::Values(Vec::new()));
    let first_row_suffices = match &mut source {
        Plan::Scan(scan) => choose_access(scan, &mut select),
        nested => {
            narrow(nested, conjuncts(select.filter.clone()));
            false
        }
    };
    if matches!(source, Plan::Join(_)) {
        source = push_down(source, conjuncts(select.filter.take()), select.columns_read());
    }
    let unique_keys = select.unique_keys;
    let windows = std::mem::take(&mut select.windows);
    for expr in select.results_mut().filter(|_| !windows.is_empty()) {
        expr.rewrite(&mut |kind| {
            Ok(match kind {
                ExprKind::Window(index) => Some(ExprKind::Column(*index)),
                ExprKind::Column(place) => Some(ExprKind::Column(windows.len() + place)),
                _ => None,
            })
        })?;
    }
    let Select { filter, grouping, sets, mut outputs, distinct, mut order, limit_clause, .. } =
        select;

    let mut plan = source.filtered(filter);
    if first_row_suffices {
        let limit_clause = LimitClause { offset: None, limit: Some(Expr::constant(1, Type::Int8)) };
        plan = sort_limit(plan, Vec::new(), limit_clause);
    }
    if let Some(Grouping { keys, aggregates, having }) = grouping {
        plan = Plan::Group { input: plan.into(), keys, aggregates }.filtered(having);
    }
    if !windows.is_empty() {
        plan = Plan::Windows(plan.into(), windows);
    }
    if !sets.is_empty() {
        for expr in outputs.iter_mut().chain(order.iter_mut().map(|key| &mut key.by)) {
            expr.rewrite(&mut |kind| {
                Ok(match kind {
                    ExprKind::SetElement(index) => Some(ExprKind::Column(*index)),
                    ExprKind::Column(place) => Some(ExprKind::Column(sets.len() + place)),
                    _ => None,
                })
            })?;
        }
        plan = Plan::ProjectSet(plan.into(), sets);
    }
    if distinct || order.is_empty() {
        let keys = place_keys(order, &mut outputs);
        plan = Plan::Project(plan.into(), outputs);
        return Ok(sort_limit(
            if distinct { Plan::Distinct(plan.into()) } else { plan },
            keys,
            limit_clause,
        ));
    }
    sorted(plan, outputs, order, unique_keys, limit_clause)
}

/// Chooses a scan's key ranges, order and columns. Returns whether the query needs only the first
/// matching row.
fn choose_access(scan: &mut Scan, select: &mut Select) -> bool {
    scan.restrict(select.filter.as_ref());
    let Some(Grouping { keys, aggregates, .. }) = &select.grouping else {
        if select.unique_keys == 0 && select.windows.is_empty() && scan.try_order(&select.order) {
            select.order.clear();
        }
        let filter = select.filter.clone();
        scan.restrict_columns(select.results_mut().map(|expr| &*expr).chain(&filter));
        return false;
    };
    let inputs = aggregates.iter().flat_map(AggregateCall::inputs);
    scan.restrict_columns(inputs.chain(keys).chain(&select.filter));
    match (&keys[..], &aggregates[..]) {
        // A lone `min` or `max` of a key column needs only the first row in key order.
        ([], [AggregateCall { function, arguments, filter: None, .. }]) => {
            let Aggregate::Extreme(wanted) = function.body else { return false };
            let descending = wanted == Ordering::Greater;
            scan.try_order(&[SortKey { by: arguments[0].clone(), descending, nulls_first: false }])
        }
        _ => false,
    }
}

/// The index of `expr` in `carried`. The expression is appended if it is not there yet.
fn carry(carried: &mut Vec<Expr>, expr: Expr) -> usize {
    carried.iter().position(|each| each.kind == expr.kind).unwrap_or_else(|| {
        carried.push(expr);
        carried.len() - 1
    })
}

fn place_keys(order: Vec<SortKey<Expr>>, carried: &mut Vec<Expr>) -> Vec<SortKey<usize>> {
    let place = |SortKey { by, descending, nulls_first }| SortKey {
        by: carry(carried, by),
        descending,
        nulls_first,
    };
    order.into_iter().map(place).collect()
}

/// Plans a sort and the final projection. A volatile output is computed after the sort, so that it
/// runs in sorted order and only for the rows that are returned.
fn sorted(
    input: Plan,
    mut outputs: Vec<Expr>,
    order: Vec<SortKey<Expr>>,
    unique_keys: usize,
    limit_clause: LimitClause,
) -> Result<Plan> {
    let mut carried = Vec::new();
    let keys = place_keys(order, &mut carried);
    for output in &mut outputs {
        if output.is_volatile() && !carried.contains(output) {
            output.rewrite(&mut |kind| {
                let ExprKind::Column(place) = kind else { return Ok(None) };
                Ok(Some(ExprKind::Column(carry(&mut carried, Expr::column(*place, Type::Any)))))
            })?;
        } else {
            output.kind = ExprKind::Column(carry(&mut carried, output.clone()));
        }
    }
    let input = Plan::Project(input.into(), carried);
    let plan = if unique_keys == 0 {
        sort_limit(input, keys, limit_clause)
    } else {
        let places = keys[..unique_keys].iter().map(|key| key.by).collect();
        let unique = Plan::Unique(sort_limit(input, keys, LimitClause::default()).into(), places);
        sort_limit(unique, Vec::new(), limit_clause)
    };
    Ok(Plan::Project(plan.into(), outputs))
}

fn sort_limit(input: Plan, keys: Vec<SortKey<usize>>, limit_clause: LimitClause) -> Plan {
    if keys.is_empty() && limit_clause.offset.is_none() && limit_clause.limit.is_none() {
        return input;
    }
    Plan::SortLimit { input: input.into(), keys, limit_clause }
}
