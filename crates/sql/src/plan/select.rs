//! Planning one `SELECT`.

use std::cmp::Ordering;

use wakeline_engine::RowStrength;
use wakeline_expr::{Aggregate, Expr, ExprKind};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::conditions::{has_subquery, is_repeatable, place_of};
use super::planner::{Planned, Request};
use super::{
    AggregateCall, Demand, LimitClause, Lock, LockedTable, Plan, Planner, Recheck, SetCall,
    SortKey, WindowCall, all_of, columns_of, move_columns,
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
    pub(super) fn columns_read(&mut self) -> Vec<usize> {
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
}

impl Plan {
    /// Whether this bound plan only filters and projects the rows of single tables, the same way each time.
    fn only_selects_from_tables(&self) -> bool {
        match self {
            Plan::Scan(_) => true,
            Plan::Append(sides) => sides.iter().all(Plan::only_selects_from_tables),
            Plan::Select(select) => {
                select.is_row_by_row()
                    && select.grouping.is_none()
                    && !select.distinct
                    && select.filter.iter().chain(&select.outputs).all(is_repeatable)
                    && select.order.is_empty()
                    && select.source.only_selects_from_tables()
            }
            _ => false,
        }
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

    pub fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let keys = self.order.iter_mut().map(|key| &mut key.by);
        self.arguments.iter_mut().chain(&mut self.filter).chain(keys)
    }
}

impl Planner<'_> {
    pub(super) fn select(&self, mut select: Select, request: Request) -> Result<Planned> {
        let Request { conditions: mut above, hints, wanted, demand: outer_demand } = request;
        select.absorb_having();
        above.retain(|condition| !select.absorb(condition));
        select.limit_by_row_number(&above);
        let hints: Vec<_> =
            above.iter().chain(&hints).filter_map(|it| select.in_source(it)).collect();
        let inherited = select.inherited(&outer_demand);
        select.drop_outputs_but(wanted.into_iter().chain(columns_of(&above)));

        let is_inherited = inherited.is_some();
        let mut demand = inherited.unwrap_or_else(|| select.own_demand(&outer_demand));
        demand.order.iter_mut().for_each(|key| self.settle_choices(&mut key.by));
        let demanded_keys = demand.order.len();
        let demand = select.before_grouping(demand);
        let mut sorted_by: Vec<_> =
            demand.order.iter().filter_map(|key| place_of(&key.by)).collect();
        let Planned { plan, presorted } = match self.extremes(&select)? {
            Some(plan) => Planned { plan, presorted: 0 },
            None => self.source(&mut select, demand, hints)?,
        };
        sorted_by.truncate(presorted);
        let plan = grouped(plan, select.grouping.take(), sorted_by);
        let presorted = presorted.min(demanded_keys);
        Ok(Planned {
            plan: results(plan, select, presorted)?.filtered(all_of(above)),
            presorted: if is_inherited { presorted } else { 0 },
        })
    }

    /// If the query computes only `min` and `max` over a table or a plain view, and a key has each in order, plans a
    /// source of just the rows that have those values.
    fn extremes(&self, select: &Select) -> Result<Option<Plan>> {
        let Some(Grouping { keys, aggregates, .. }) = &select.grouping else { return Ok(None) };
        let order_of = |call: &AggregateCall| match (call.function.body, &call.filter) {
            (Aggregate::Extreme(wanted), None) if call.order.is_empty() => {
                let descending = wanted == Ordering::Greater;
                Some(SortKey { by: call.arguments[0].clone(), descending, nulls_first: descending })
            }
            _ => None,
        };
        let orders = aggregates.iter().map(order_of).collect::<Option<Vec<_>>>();
        let may_repeat_filter = aggregates.len() == 1 || select.filter.iter().all(is_repeatable);
        let Some(orders) = orders.filter(|_| keys.is_empty() && may_repeat_filter) else {
            return Ok(None);
        };
        if !select.source.only_selects_from_tables() {
            return Ok(None);
        }
        let wanted = columns_of(orders.iter().map(|key| &key.by));
        let mut firsts = Vec::new();
        for key in orders {
            let mut conditions = self.conditions(select.filter.clone());
            conditions.push(key.by.clone().null_test(true));
            let demand = Demand { order: vec![key], first_rows: Some(1.0) };
            let request = Request { conditions, wanted: wanted.clone(), demand, hints: Vec::new() };
            let Planned { plan, presorted: 1 } = self.plan(select.source.clone(), request)? else {
                return Ok(None);
            };
            let one_row = LimitClause { offset: None, limit: Some(Expr::constant(1, Type::Int8)) };
            firsts.push(plan.sort_limit(Vec::new(), 0, one_row));
        }
        Ok(firsts.into_iter().reduce(|a, b| Plan::Append([a, b].into())))
    }

    /// Plans `FROM`, `WHERE` and the locking clauses, and takes them out of `select`.
    fn source(&self, select: &mut Select, demand: Demand, hints: Vec<Expr>) -> Result<Planned> {
        let source = select.source.take();
        let conditions = self.conditions(select.filter.take());
        let Some((tables, width)) = select.locking.take() else {
            return self.plan(
                source,
                Request { conditions, hints, wanted: select.columns_read(), demand },
            );
        };
        let mut rechecks = Vec::new();
        join_rechecks(&source, 0, &mut rechecks);
        rechecks.extend(
            all_of(conditions.clone()).map(|condition| Recheck { condition, optional: None }),
        );
        let request = Request { conditions, hints, wanted: (0..width).collect(), demand };
        let Planned { plan: input, presorted } = self.plan(source, request)?;
        let order = if presorted == select.order.len() { Vec::new() } else { select.order.clone() };
        Ok(Planned {
            plan: Plan::Lock(Lock { input, tables, rechecks, order, presorted }.into()),
            presorted: select.order.len(),
        })
    }
}

fn grouped(input: Plan, grouping: Option<Grouping>, sorted_by: Vec<usize>) -> Plan {
    let Some(Grouping { keys, aggregates, having }) = grouping else { return input };
    Plan::Group { input: input.into(), keys, aggregates, sorted_by }.filtered(having)
}

/// Plans the clauses that follow `HAVING`. The rows of `plan` are sorted by `input_presorted` keys of the
/// first window, or with no window of the query's order.
fn results(mut plan: Plan, mut select: Select, input_presorted: usize) -> Result<Plan> {
    let presorted =
        if select.windows.is_empty() { input_presorted } else { select.sorted_by_windows() };
    if presorted >= select.order.len() {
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
    let Select { sets, mut outputs, distinct, mut order, limit_clause, .. } = select;
    if !windows.is_empty() {
        plan = Plan::Windows { input: plan.into(), calls: windows, presorted: input_presorted };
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
        return sorted(plan, outputs, (order, presorted), unique_keys, limit_clause);
    }
    let keys = place_keys(order, &mut outputs);
    plan = Plan::Project(plan.into(), outputs);
    if distinct {
        let sorted_by = keys.iter().take(presorted).map(|key| key.by).collect();
        plan = Plan::Distinct { input: plan.into(), sorted_by };
    }
    Ok(plan.sort_limit(keys, presorted, limit_clause))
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
/// runs in sorted order and only for the rows that are returned. Under a limit, so is a subquery.
fn sorted(
    input: Plan,
    mut outputs: Vec<Expr>,
    (order, presorted): (Vec<SortKey<Expr>>, usize),
    unique_keys: usize,
    limit_clause: LimitClause,
) -> Result<Plan> {
    let mut carried = Vec::new();
    let keys = place_keys(order, &mut carried);
    for output in &mut outputs {
        let is_costly =
            limit_clause.limit.is_some() && has_subquery(output, |_| true) && is_repeatable(output);
        if (output.is_volatile() || is_costly) && !carried.contains(output) {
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
        input.sort_limit(keys, presorted, limit_clause)
    } else {
        let places = keys[..unique_keys].iter().map(|key| key.by).collect();
        let input = input.sort_limit(keys, presorted, LimitClause::default());
        Plan::Unique(input.into(), places).sort_limit(Vec::new(), 0, limit_clause)
    };
    Ok(Plan::Project(plan.into(), outputs))
}
