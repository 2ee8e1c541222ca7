//! Choosing the order of a query's joins, and how each finds its matches.
//!
//! Each input is tried as the first, and the cheapest next input is then added until none is left. The
//! written order stands unless another is clearly cheaper.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use wakeline_engine::KeyFilter;
use wakeline_expr::{Bindings, Comparison, Expr, ExprKind};
use wakeline_types::Result;
use wakeline_value::Type;

use super::conditions::{comparison, take_guard};
use super::cost::{HASH_ENTRY, HASH_PROBE, RESTART, selectivity};
use super::join_graph::{JoinGraph, Link};
use super::planner::{Planned, Request};
use super::{
    Correlation, Demand, Estimate, Hashing, Join, Lookup, Plan, Planner, Scan, Search, Target,
    WrittenJoin, all_of, columns_of, conjuncts, move_columns,
};
use crate::ast::JoinKind;

/// Of more inputs than this, only the first is chosen, and the others follow in the written order.
const REORDERED_INPUTS_MAX: usize = 12;
/// More inputs than this are all joined in the written order.
const CHOSEN_START_INPUTS_MAX: usize = 64;
/// Another order replaces the best so far only if it costs less than this share of it.
const CLEARLY_CHEAPER: f64 = 0.8;
/// What a joined row is taken to cost the joins that come later.
const LATER_COST: f64 = 10.0;
/// Testing this many rows in memory costs about as much as one lookup.
const FEW_ROWS: f64 = 100.0;
/// An input that costs more than this may be a large table, of which the few rows are only a guess.
const FEW_ROWS_COST: f64 = 2000.0;

impl Planner<'_> {
    pub(super) fn join(&self, mut join: WrittenJoin, request: Request) -> Result<Planned> {
        let Request { conditions, hints, wanted, demand } = request;
        self.simplify_joins(&mut join);
        let width = join.widths[0] + join.widths[1];
        let mut graph = JoinGraph::default();
        join.narrow_if_full(&conditions);
        if join.kind == JoinKind::Full {
            let wanted = wanted.into_iter().chain(columns_of(&conditions)).collect();
            let plan = self.full_join(join, wanted)?.filtered(all_of(conditions));
            return Ok(Planned { plan, presorted: 0 });
        }
        graph.add_join(join, 0..width);
        graph.add_conditions(conditions, None);
        graph.inline_constant_rows();
        graph.distribute(&hints);
        graph.infer(&wanted);
        let joins = Joins::new(self, graph, &wanted)?;
        let path = joins.cheapest_path(&demand)?;
        let presorted = path.first.presorted;
        Ok(Planned { plan: joins.build(path, &wanted), presorted })
    }

    fn simplify_joins(&self, join: &mut WrittenJoin) {
        join.condition = all_of(self.conditions(join.condition.take()));
        for side in &mut join.sides {
            if let Plan::WrittenJoin(inner) = side {
                self.simplify_joins(inner);
            }
        }
    }

    fn full_join(&self, join: WrittenJoin, wanted: Vec<usize>) -> Result<Plan> {
        let mut graph = JoinGraph::default();
        let places = join.places(0);
        let WrittenJoin { sides, widths: [outer_width, _], condition, .. } = join;
        sides.into_iter().zip(places).for_each(|(side, places)| graph.add_input(side, places));
        graph.add_conditions(conjuncts(condition), Some(1));
        let joins = Joins::new(self, graph, &wanted)?;
        let outer = joins.wholes[0].plan.clone();
        let mut step = joins.step(1, &[true, false], outer.estimate())?;
        step.lookup = None;
        let search = Search { keeps_inner: true, ..joins.search(&step, &|place| place) };
        let estimate = step.estimate;
        Ok(Plan::Join(Join { outer, outer_width, keeps_outer: true, search, estimate }.into()))
    }

    /// Plans the search for the rows to change. `others` is the bound `FROM` or `USING`, with its width.
    pub fn target(
        &self,
        scan: Scan,
        filter: Option<Expr>,
        others: Option<(Plan, usize)>,
    ) -> Result<Target> {
        let mut conditions = self.conditions(filter);
        let guard = take_guard(&mut conditions);
        let mut search = None;
        if let Some((others, others_width)) = others {
            let width = scan.wanted.len();
            let mut graph = JoinGraph::default();
            graph.add_input(Plan::Scan(scan.clone().into()), 0..width);
            graph.add_input(others, width..width + others_width);
            graph.add_conditions(conditions, None);
            graph.inline_constant_rows();
            graph.distribute(&[]);
            let joins = Joins::new(self, graph, &Vec::from_iter(0..width + others_width))?;
            let [own, others] = [0, 1].map(|index| joins.wholes[index].estimate);
            let mut step = joins.step(1, &[true, false], own)?;
            // The rows in a hash table can narrow the scan of the changed table. Without keys that table is searched
            // whole for each row, so it must be small.
            let is_small = others.rows <= FEW_ROWS && others.cost <= FEW_ROWS_COST;
            step.lookup.take_if(|_| others.cost < own.cost && (step.has_keys || is_small));
            let mut found = joins.search(&step, &|place| place);
            let mut tested = conjuncts(found.condition.take());
            tested.extend_from_slice(&joins.graph.last);
            found.condition = all_of(tested);
            if self.context.is_measuring {
                found.inputs_mut().for_each(Plan::attach_gauges);
            }
            search = Some(found.into());
            conditions = joins.graph.inputs[0].own_conditions.clone();
        }
        let scan = self.choose_access(scan, &conditions, &Demand::default())?.scan;
        let gauge = self.context.is_measuring.then(Rc::default);
        Ok(Target { scan, guard, filter: all_of(conditions), others: search, gauge })
    }
}

/// The joins of one query, with what has been learnt about their inputs.
struct Joins<'a> {
    planner: &'a Planner<'a>,
    graph: JoinGraph,
    /// For each input, the request for all of its rows, and the plan that meets it.
    requests: Vec<Request>,
    wholes: Vec<Whole>,
    lookups: RefCell<Trials>,
}

/// The lookups that have been tried, by input and by the conditions that they use.
type Trials = HashMap<(usize, Vec<usize>), Option<Rc<Trial>>>;

struct Whole {
    plan: Plan,
    estimate: Estimate,
    /// The number of rows before the input's own conditions.
    all_rows: f64,
    is_repeatable: bool,
}

/// A plan for the rows of an input that match one outer row.
struct Trial {
    plan: Plan,
    correlation: Correlation,
}

/// The joining of one more input.
struct Step {
    input: usize,
    on: Vec<usize>,
    after: Vec<usize>,
    has_keys: bool,
    lookup: Option<Rc<Trial>>,
    /// How many lookups cost as much as the hash table.
    break_even: f64,
    /// The estimate for all the joins up to this one.
    estimate: Estimate,
}

struct Path {
    start: usize,
    first: Planned,
    steps: Vec<Step>,
}

impl Path {
    fn estimate(&self) -> Estimate {
        self.steps.last().map_or_else(|| self.first.plan.estimate(), |step| step.estimate)
    }
}

impl<'a> Joins<'a> {
    fn new(planner: &'a Planner<'a>, mut graph: JoinGraph, wanted: &[usize]) -> Result<Joins<'a>> {
        let lateral = graph.inputs.iter().flat_map(|it| &it.lateral).flat_map(|it| &it.values);
        let mut read = columns_of(
            graph.conditions.iter().map(|it| &it.expr).chain(&graph.last).chain(lateral),
        );
        read.extend(wanted);
        let (mut requests, mut wholes) = (Vec::new(), Vec::new());
        for input in &mut graph.inputs {
            let own = read.iter().filter(|place| input.places.contains(place));
            let request = Request {
                conditions: input.own_conditions.clone(),
                hints: input.hints.clone(),
                wanted: own.map(|place| place - input.places.start).collect(),
                demand: Demand::default(),
            };
            let is_repeatable = input.bound.is_deterministic();
            let bound = match is_repeatable {
                true => input.bound.clone(),
                false => input.bound.take(),
            };
            let plan = planner.plan(bound, request.clone())?.plan;
            let estimate = plan.estimate();
            let all_rows = match &input.bound {
                Plan::Scan(scan) => planner.rows_in(scan, None, &KeyFilter::ALL)?,
                _ => estimate.rows,
            };
            requests.push(request);
            wholes.push(Whole { plan, estimate, all_rows, is_repeatable });
        }
        Ok(Joins { planner, graph, requests, wholes, lookups: RefCell::default() })
    }

    /// Plans an input again, with more asked of it. Returns `None` if that is not allowed.
    fn plan_again(
        &self,
        index: usize,
        conditions: Vec<Expr>,
        demand: Demand,
    ) -> Result<Option<Planned>> {
        let bound = &self.graph.inputs[index].bound;
        let is_cheap = matches!(bound, Plan::Scan(_) | Plan::View(_));
        if !self.wholes[index].is_repeatable || !is_cheap && !self.planner.may_try() {
            return Ok(None);
        }
        let mut request = Request { demand, ..self.requests[index].clone() };
        request.conditions.extend(conditions);
        self.planner.plan(bound.clone(), request).map(Some)
    }

    fn links(&self, index: usize, on: &[usize]) -> impl Iterator<Item = Link> {
        on.iter()
            .filter_map(move |it| self.graph.inputs[index].link(&self.graph.conditions[*it].expr))
    }

    /// A lookup in an input by the conditions `on`, if that is cheaper than reading all of it.
    fn lookup(&self, index: usize, on: &[usize]) -> Result<Option<Rc<Trial>>> {
        if let Some(correlation) = self.graph.inputs[index].lateral.clone() {
            return Ok(Some(Trial { plan: self.wholes[index].plan.clone(), correlation }.into()));
        }
        let key = (index, on.to_vec());
        if let Some(known) = self.lookups.borrow().get(&key) {
            return Ok(known.clone());
        }
        let mut correlation = Correlation { bindings: Bindings::default(), values: Vec::new() };
        let mut conditions = Vec::new();
        for (place, link) in self.links(index, on).enumerate() {
            let value = Expr {
                kind: ExprKind::Outer(correlation.bindings.clone(), place),
                ty: link.outer.ty,
            };
            conditions.push(comparison(link.comparison, link.inner, value));
            correlation.values.push(link.outer);
        }
        let input = &self.graph.inputs[index];
        let others = on
            .iter()
            .map(|it| &self.graph.conditions[*it].expr)
            .filter(|it| input.link(it).is_none());
        conditions.extend(others.filter_map(|it| input.correlated(it, &mut correlation)));
        let planned = match conditions.is_empty() {
            true => None,
            false => self.plan_again(index, conditions, Demand::default())?,
        };
        let whole_cost = self.wholes[index].estimate.cost;
        let trial = planned
            .filter(|it| it.plan.estimate().cost < CLEARLY_CHEAPER * whole_cost)
            .map(|it| Rc::new(Trial { plan: it.plan, correlation }));
        self.lookups.borrow_mut().insert(key, trial.clone());
        Ok(trial)
    }

    /// Estimates the joining of input `index` to the rows of `outer`, by the cheaper method.
    fn step(&self, index: usize, joined: &[bool], outer: Estimate) -> Result<Step> {
        let input = &self.graph.inputs[index];
        let whole = &self.wholes[index];
        let [on, after] = self.graph.conditions_for(index, joined);
        let share = |numbers: &mut dyn Iterator<Item = &usize>| -> f64 {
            numbers.map(|it| selectivity(&self.graph.conditions[*it].expr)).product()
        };
        // An equality is taken to be that of a foreign key, which has a value for each row of the smaller
        // table.
        let distinct_keys =
            self.links(index, &on).filter(|it| it.comparison == Comparison::Equal).map(|it| {
                let others = self.graph.inputs_of([&it.outer]).into_iter();
                others
                    .map(|other| self.wholes[other].all_rows)
                    .fold(whole.all_rows, f64::min)
                    .max(1.0)
            });
        let distinct_keys = distinct_keys.reduce(f64::max);
        let candidates = whole.estimate.rows / distinct_keys.unwrap_or(1.0);
        let building = whole.estimate.cost + whole.estimate.rows * HASH_ENTRY;
        let probing = outer.rows * (HASH_PROBE + candidates);

        let lookup = self.lookup(index, &on)?;
        let one_lookup = lookup.as_ref().map(|it| it.plan.estimate());
        let lookup_cost = one_lookup.map_or(f64::INFINITY, |it| RESTART + it.cost);
        let looking_up = outer.rows.max(1.0) * lookup_cost;
        let mut matches = match (one_lookup, distinct_keys) {
            (Some(found), _) if input.lateral.is_none() && input.own_conditions.is_empty() => {
                found.rows
            }
            (_, Some(_)) => candidates,
            (_, None) => candidates * share(&mut on.iter()),
        };
        if input.is_optional {
            matches = matches.max(1.0);
        }
        let rows = outer.rows * matches * share(&mut after.iter());
        let (startup, running) = match input.lateral.is_some() || looking_up < building + probing {
            true => (0.0, looking_up),
            false => (building, probing),
        };
        let estimate = Estimate {
            rows,
            startup: outer.startup + startup,
            cost: outer.cost + startup + running + rows,
        };
        let has_keys = distinct_keys.is_some();
        Ok(Step {
            input: index,
            on,
            after,
            has_keys,
            lookup,
            break_even: building / lookup_cost,
            estimate,
        })
    }

    /// Joins every other input to `first`, of whose rows only `share` will be read.
    fn path(&self, start: usize, first: Planned, share: f64, may_reorder: bool) -> Result<Path> {
        let count = self.wholes.len();
        let mut joined: Vec<_> = (0..count)
            .map(|index| index == start || self.graph.inputs[index].is_needless)
            .collect();
        let whole = first.plan.estimate();
        let cost = whole.startup + (whole.cost - whole.startup) * share;
        let mut outer = Estimate { rows: whole.rows * share, cost, ..whole };
        let mut steps = Vec::new();
        loop {
            let ready = (0..count).filter(|index| self.graph.may_join(*index, &joined));
            let ready = ready.take(if may_reorder { count } else { 1 });
            let options =
                ready.map(|index| self.step(index, &joined, outer)).collect::<Result<Vec<_>>>()?;
            let burden = |step: &Step| step.estimate.cost + step.estimate.rows * LATER_COST;
            let Some(step) = options.into_iter().min_by(|a, b| burden(a).total_cmp(&burden(b)))
            else {
                return Ok(Path { start, first, steps });
            };
            joined[step.input] = true;
            outer = step.estimate;
            steps.push(step);
        }
    }

    /// The plans by which input `start` can be read first: its cheapest, and one in the demanded order.
    fn openings(&self, start: usize, demand: &Demand) -> Result<Vec<Planned>> {
        let input = &self.graph.inputs[start];
        let plan = self.wholes[start].plan.clone();
        let mut openings = vec![Planned { plan, presorted: 0 }];
        let order = demand.order.iter().map_while(|key| Some(key.with(input.localized(&key.by)?)));
        let demand = demand.reduced_to(order.collect());
        if !demand.order.is_empty() {
            let ordered = self.plan_again(start, Vec::new(), demand)?;
            openings.extend(ordered.filter(|it| it.presorted > 0));
        }
        Ok(openings)
    }

    fn cheapest_path(&self, demand: &Demand) -> Result<Path> {
        let may_reorder = self.wholes.len() <= REORDERED_INPUTS_MAX;
        let mut paths = Vec::new();
        for (start, input) in self.graph.inputs.iter().enumerate() {
            let is_promising = may_reorder
                || self.wholes.len() <= CHOSEN_START_INPUTS_MAX && !input.own_conditions.is_empty();
            if start > 0 && (!is_promising || input.is_optional || input.lateral.is_some()) {
                continue;
            }
            for first in self.openings(start, demand)? {
                if start == 0 || !may_reorder {
                    paths.push(self.path(start, first.clone(), 1.0, false)?);
                }
                if may_reorder && (start > 0 || self.wholes.len() > 2) {
                    paths.push(self.path(start, first, 1.0, true)?);
                }
            }
        }
        // Every order gives the same rows. The lowest estimate is the one that has used the best index.
        let rows = paths.iter().map(|path| path.estimate().rows).fold(f64::INFINITY, f64::min);
        let share = demand.first_rows.map_or(1.0, |first| (first / rows.max(1.0)).min(1.0));
        let mut best: Option<(f64, Path)> = None;
        for mut path in paths {
            let cost = if !demand.streams(path.first.presorted) {
                demand.cost(Estimate { rows, ..path.estimate() }, 0)
            } else {
                if share < 1.0 {
                    path = self.path(path.start, path.first, share, may_reorder)?;
                }
                path.estimate().cost
            };
            if best.as_ref().is_none_or(|(least, _)| cost < CLEARLY_CHEAPER * least) {
                best = Some((cost, path));
            }
        }
        Ok(best.expect("the written order is a path").1)
    }

    fn all_moved(&self, numbers: &[usize], to: &impl Fn(usize) -> usize) -> Option<Expr> {
        all_of(numbers.iter().map(|it| moved(&self.graph.conditions[*it].expr, to)).collect())
    }

    /// `to` gives the position in the joined row of each written column.
    fn search(&self, step: &Step, to: &impl Fn(usize) -> usize) -> Search {
        let input = &self.graph.inputs[step.input];
        let may_hash = input.lateral.is_none() && (step.has_keys || step.lookup.is_none());
        let hashing = may_hash.then(|| {
            let keys =
                self.links(step.input, &step.on).filter(|it| it.comparison == Comparison::Equal);
            let (outer_keys, inner_keys) = keys.map(|it| (moved(&it.outer, to), it.inner)).unzip();
            Hashing { plan: self.wholes[step.input].plan.clone(), outer_keys, inner_keys }
        });
        let lookup = step.lookup.as_deref().map(|Trial { plan, correlation }| Lookup {
            plan: plan.clone(),
            correlation: Correlation {
                bindings: correlation.bindings.clone(),
                values: correlation.values.iter().map(|value| moved(value, to)).collect(),
            },
            runs_max: if may_hash { step.break_even.ceil() as u64 } else { u64::MAX },
        });
        let condition = self.all_moved(&step.on, to);
        Search { condition, inner_width: input.places.len(), keeps_inner: false, lookup, hashing }
    }

    fn build(&self, Path { start, first, mut steps }: Path, wanted: &[usize]) -> Plan {
        /// With this many times more outer rows than pay for the hash table, no lookup is worth trying.
        const SURE_MARGIN: f64 = 4.0;
        let order = std::iter::once(start).chain(steps.iter().map(|step| step.input));
        let written: Vec<_> =
            order.flat_map(|index| self.graph.inputs[index].places.clone()).collect();
        let width = self.graph.inputs.iter().map(|it| it.places.len()).sum();
        let mut positions = vec![0; width];
        written.iter().enumerate().for_each(|(position, place)| positions[*place] = position);
        let to = |place: usize| positions[place];

        let mut plan = first.plan;
        let mut outer_width = self.graph.inputs[start].places.len();
        for step in &mut steps {
            let input = &self.graph.inputs[step.input];
            let is_hash_sure = step.has_keys
                && input.lateral.is_none()
                && step.estimate.rows.min(plan.estimate().rows) > SURE_MARGIN * step.break_even;
            step.lookup.take_if(|_| is_hash_sure);
            let search = self.search(step, &to);
            let keeps_outer = input.is_optional;
            let join =
                Join { outer: plan, outer_width, keeps_outer, search, estimate: step.estimate };
            plan = Plan::Join(join.into()).filtered(self.all_moved(&step.after, &to));
            outer_width += input.places.len();
        }
        plan = plan.filtered(all_of(self.graph.last.iter().map(|it| moved(it, &to)).collect()));
        if written.len() == width && written.is_sorted() {
            return plan;
        }
        let mut outputs = vec![Expr::null(Type::Any); width];
        wanted.iter().for_each(|place| outputs[*place] = Expr::column(to(*place), Type::Any));
        Plan::Project(plan.into(), outputs)
    }
}

fn moved(expr: &Expr, to: &impl Fn(usize) -> usize) -> Expr {
    let mut moved = expr.clone();
    move_columns(&mut moved, to);
    moved
}
