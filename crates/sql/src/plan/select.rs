//! Planning one `SELECT`.

use std::cmp::Ordering;

use wakeline_engine::RowStrength;
use wakeline_expr::{Aggregate, Expr, ExprKind};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::conditions::{inline_columns, is_harmless, is_repeatable};
use super::planner::{Planned, Request};
use super::{
    AggregateCall, Demand, LimitClause, Lock, LockedTable, Plan, Planner, Recheck, SetCall,
    SortKey, WindowCall, all_of, columns_of, conjuncts, move_columns,
};
use crate::ast::JoinKind;

/// A query's clauses, in the order in which they apply.
#[derive(Clone)]
pub struct Select {
    pub source: Plan,
    pub filter: Option<Expr>,
    /// The tables whose rows are locked, and the number of columns of the source.
    pub locking: Option<(Vec<LockedTable>, usize)>,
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

#[derive(Clone)]
pub struct Grouping {
    pub keys: Vec<Expr>,
    pub aggregates: Vec<AggregateCall>,
    pub having: Option<Expr>,
}

impl Select {
    /// A query that only computes `outputs` from each row of `source`.
    pub fn projection(source: Plan, outputs: Vec<Expr>) -> Select {
        Select {
            source,
            filter: None,
            locking: None,
            grouping: None,
            windows: Vec::new(),
            sets: Vec::new(),
            outputs,
            distinct: false,
            order: Vec::new(),
            unique_keys: 0,
            limit_clause: LimitClause::default(),
        }
    }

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
        self.locking = Some((tables, width));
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

    pub(super) fn reads_only_with(&self, test: &impl Fn(&Expr) -> bool) -> bool {
        let grouping = self.grouping.iter().flat_map(|it| {
            it.aggregates.iter().flat_map(AggregateCall::inputs).chain(&it.keys).chain(&it.having)
        });
        let order = self.order.iter().map(|key| &key.by);
        self.is_row_by_row()
            && self.source.reads_only_with(test)
            && self.filter.iter().chain(&self.outputs).chain(order).chain(grouping).all(test)
    }

    /// Whether each row or group is returned, and has its values, regardless of the others.
    pub(super) fn is_row_by_row(&self) -> bool {
        self.locking.is_none()
            && self.windows.is_empty()
            && self.sets.is_empty()
            && self.unique_keys == 0
            && self.limit_clause.is_empty()
    }

    /// The column of the source that an output merely repeats.
    fn source_column(&self, output: usize) -> Option<usize> {
        let place_of =
            |it: &Expr| if let ExprKind::Column(place) = it.kind { Some(place) } else { None };
        let place = place_of(&self.outputs[output])?;
        match &self.grouping {
            Some(it) => place_of(&it.keys[place.checked_sub(it.aggregates.len())?]),
            None => Some(place),
        }
    }

    /// Makes a condition on the outputs a part of `WHERE`, if that changes nothing else.
    fn absorb(&mut self, condition: &Expr) -> bool {
        let places = columns_of([condition]);
        let can_move = self.is_row_by_row()
            && is_harmless(condition)
            && !places.is_empty()
            && places.iter().all(|output| self.source_column(*output).is_some());
        if can_move {
            let mut moved = condition.clone();
            move_columns(&mut moved, &|output| self.source_column(output).unwrap_or(output));
            let mut all = conjuncts(self.filter.take());
            all.push(moved);
            self.filter = all_of(all);
        }
        can_move
    }

    /// Rewrites an expression of the outputs to read the source's row, if each of those makes one output
    /// row.
    fn in_source(&self, expr: &Expr) -> Option<Expr> {
        let is_projection = self.is_row_by_row() && self.grouping.is_none() && !self.distinct;
        let mut inlined = is_projection.then(|| expr.clone())?;
        inline_columns(&mut inlined, &self.outputs);
        is_repeatable(&inlined).then_some(inlined)
    }

    fn drop_outputs_but(&mut self, wanted: impl Iterator<Item = usize>) {
        let mut is_wanted = vec![self.distinct; self.outputs.len()];
        wanted.for_each(|place| is_wanted[place] = true);
        for (output, is_wanted) in self.outputs.iter_mut().zip(is_wanted) {
            if !is_wanted && is_repeatable(output) {
                *output = Expr::null(output.ty);
            }
        }
    }

    /// What the clauses after `WHERE` make of the rows of the source.
    fn demand(&self) -> Demand {
        if self.grouping.is_some() || !self.windows.is_empty() {
            return Demand::default();
        }
        Demand { order: self.order.clone(), first_rows: self.limit_clause.first_rows() }
    }

    /// A lone `min` or `max` of a table's column needs only the first row in some order.
    fn demand_of_extreme(&self) -> Option<Demand> {
        let Grouping { keys, aggregates, .. } = self.grouping.as_ref()?;
        let [AggregateCall { function, arguments, filter: None, .. }] = &aggregates[..] else {
            return None;
        };
        let Aggregate::Extreme(wanted) = function.body else { return None };
        (keys.is_empty() && matches!(self.source, Plan::Scan(_))).then(|| {
            let descending = wanted == Ordering::Greater;
            let order = vec![SortKey { by: arguments[0].clone(), descending, nulls_first: false }];
            Demand { order, first_rows: Some(1.0) }
        })
    }

    /// The demand of an enclosing query, if this one adds nothing to it.
    fn inherited(&self, demand: &Demand) -> Option<Demand> {
        let asks_something = !demand.order.is_empty() || demand.first_rows.is_some();
        if self.outputs.iter().any(Expr::is_volatile) {
            return None;
        }
        let order = demand.order.iter().map(|key| Some(key.with(self.in_source(&key.by)?)));
        (asks_something && self.order.is_empty() && self.is_row_by_row() && self.grouping.is_none())
            .then(|| {
                Some(Demand { order: order.collect::<Option<_>>()?, first_rows: demand.first_rows })
            })?
    }
}

/// Collects the conditions of the joins in `plan`, whose columns begin at `offset`.
fn join_rechecks(plan: &Plan, offset: usize, rechecks: &mut Vec<Recheck>) {
    let Plan::WrittenJoin(join) = plan else { return };
    let [(outer, outer_places), (inner, inner_places)] = join.outer_and_inner(offset);
    let is_optional = join.kind != JoinKind::Inner;
    join_rechecks(outer, outer_places.start, rechecks);
    // No row of the optional side is locked, so the conditions within it still hold.
    if !is_optional {
        join_rechecks(inner, inner_places.start, rechecks);
    }
    if let Some(mut condition) = join.condition.clone() {
        move_columns(&mut condition, &|place| offset + place);
        rechecks.push(Recheck { condition, optional: is_optional.then_some(inner_places) });
    }
}

impl AggregateCall {
    pub fn inputs(&self) -> impl Iterator<Item = &Expr> {
        self.arguments.iter().chain(&self.filter).chain(self.order.iter().map(|key| &key.by))
    }
}

impl Planner<'_> {
    pub(super) fn select(&self, mut select: Select, request: Request) -> Result<Planned> {
        let Request { conditions: mut above, wanted, demand: outer_demand } = request;
        above.retain(|condition| !select.absorb(condition));
        let hints: Vec<_> = above.iter().filter_map(|it| select.in_source(it)).collect();
        let inherited = select.inherited(&outer_demand);
        select.drop_outputs_but(wanted.into_iter().chain(columns_of(&above)));

        let extreme = select.demand_of_extreme();
        let (is_extreme, is_inherited) = (extreme.is_some(), inherited.is_some());
        let demand = extreme.or(inherited).unwrap_or_else(|| select.demand());
        let Planned { mut plan, is_ordered } = self.source(&mut select, demand, &hints)?;
        if is_extreme && is_ordered {
            let limit_clause =
                LimitClause { offset: None, limit: Some(Expr::constant(1, Type::Int8)) };
            plan = sort_limit(plan, Vec::new(), limit_clause);
        }
        let is_sorted = is_ordered && select.grouping.is_none() && select.windows.is_empty();
        Ok(Planned {
            plan: results(plan, select, is_sorted)?.filtered(all_of(above)),
            is_ordered: outer_demand.order.is_empty() || is_inherited && is_ordered,
        })
    }

    /// Plans `FROM`, `WHERE` and the locking clauses, and takes them out of `select`.
    fn source(&self, select: &mut Select, demand: Demand, hints: &[Expr]) -> Result<Planned> {
        let source = std::mem::replace(&mut select.source, Plan::Values(Vec::new()));
        let filter = select.filter.take();
        let Some((tables, width)) = select.locking.take() else {
            let request =
                Request { conditions: conjuncts(filter), wanted: select.columns_read(), demand };
            return match source {
                Plan::Scan(scan) => self.scan(*scan, request, hints),
                other => self.plan(other, request),
            };
        };
        let mut rechecks = Vec::new();
        join_rechecks(&source, 0, &mut rechecks);
        rechecks.extend(filter.clone().map(|condition| Recheck { condition, optional: None }));
        let request =
            Request { conditions: conjuncts(filter), wanted: (0..width).collect(), demand };
        let Planned { plan: input, is_ordered } = self.plan(source, request)?;
        let order = if is_ordered { Vec::new() } else { select.order.clone() };
        Ok(Planned {
            plan: Plan::Lock(Lock { input, tables, rechecks, order }.into()),
            is_ordered: true,
        })
    }
}

/// Plans the clauses that follow `WHERE`. If `is_sorted`, the rows of `plan` are in the query's order.
fn results(mut plan: Plan, mut select: Select, is_sorted: bool) -> Result<Plan> {
    if is_sorted {
        // The order still tells which rows can be duplicates of each other.
        select.order.truncate(if select.distinct { usize::MAX } else { select.unique_keys });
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
    let Select { grouping, sets, mut outputs, distinct, mut order, limit_clause, .. } = select;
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
    if !distinct && !order.is_empty() {
        return sorted(plan, outputs, (order, is_sorted), unique_keys, limit_clause);
    }
    let mut keys = place_keys(order, &mut outputs);
    plan = Plan::Project(plan.into(), outputs);
    if distinct {
        let sorted_by = keys.extract_if(.., |_| is_sorted).map(|key| key.by).collect();
        plan = Plan::Distinct { input: plan.into(), sorted_by };
    }
    Ok(sort_limit(plan, keys, limit_clause))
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
    (order, is_sorted): (Vec<SortKey<Expr>>, bool),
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
        let input = if is_sorted { input } else { sort_limit(input, keys, LimitClause::default()) };
        let unique = Plan::Unique(input.into(), places);
        sort_limit(unique, Vec::new(), limit_clause)
    };
    Ok(Plan::Project(plan.into(), outputs))
}

fn sort_limit(input: Plan, keys: Vec<SortKey<usize>>, limit_clause: LimitClause) -> Plan {
    if keys.is_empty() && limit_clause.is_empty() {
        return input;
    }
    Plan::SortLimit { input: input.into(), keys, limit_clause: limit_clause.into() }
}
