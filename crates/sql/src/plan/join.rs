//! Planning joins: where each condition is tested, and how the matches of a row are found.
//!
//! Tables are joined in the order written, but the two sides of one join may be swapped.

use std::ops::Range;

use wakeline_expr::{Comparison, Expr, ExprKind};

use super::{Correlation, Plan, Scan, Target};
use crate::ast::JoinKind;

#[derive(Clone)]
pub struct Join {
    /// The side that is read once, as a stream.
    pub outer: Side,
    pub search: Search,
}

/// How the matches of an outer row are found.
#[derive(Clone)]
pub struct Search {
    pub inner: Side,
    /// The join condition, which reads the joined row.
    pub condition: Option<Expr>,
    pub method: Method,
}

#[derive(Clone)]
pub struct Side {
    pub plan: Plan,
    /// The positions of this side's columns in the joined row.
    pub places: Range<usize>,
    /// Whether this side's unmatched rows are returned too, as in an outer join.
    pub preserved: bool,
}

#[derive(Clone)]
pub enum Method {
    /// Runs the inner side again for each outer row: a nested loop, or a lookup by key.
    Repeat(Correlation),
    /// Builds a hash table of the inner rows. Each list of keys reads the row of its own side. With
    /// no keys, every inner row is a candidate.
    Hash { outer_keys: Vec<Expr>, inner_keys: Vec<Expr> },
}

impl Join {
    /// Builds a correct but unoptimized join. [`push_down`] optimizes it later.
    pub fn new(
        kind: JoinKind,
        [left, right]: [Plan; 2],
        [left_width, right_width]: [usize; 2],
        condition: Option<Expr>,
        lateral: Correlation,
    ) -> Join {
        let side = |plan, places, own| Side {
            plan,
            places,
            preserved: kind == own || kind == JoinKind::Full,
        };
        let left = side(left, 0..left_width, JoinKind::Left);
        let right = side(right, left_width..left_width + right_width, JoinKind::Right);
        let (outer, inner) = if kind == JoinKind::Right { (right, left) } else { (left, right) };
        let method = match lateral.values.is_empty() {
            true => Method::Hash { outer_keys: Vec::new(), inner_keys: Vec::new() },
            false => Method::Repeat(lateral),
        };
        Join { outer, search: Search { inner, condition, method } }
    }
}

impl Target {
    /// `others` is the plan for the tables of `FROM` or `USING`, with the width of its rows.
    pub fn new(mut scan: Scan, mut filter: Option<Expr>, others: Option<(Plan, usize)>) -> Target {
        let others = others.map(|(plan, width)| {
            let plans = [Plan::Scan(scan.clone()), plan];
            let widths = [scan.wanted.len(), width];
            let join = Join::new(JoinKind::Inner, plans, widths, filter.take(), Default::default());
            let (join, _) = optimize(join, Vec::new(), (0..widths[0] + width).collect(), false);
            if let Plan::Filter(_, own) = join.outer.plan {
                filter = Some(own);
            }
            join.search.into()
        });
        scan.restrict(filter.as_ref());
        Target { scan, filter, others }
    }
}

/// One side of a join, with the conditions that are tested on its own rows.
struct Input {
    side: Side,
    conditions: Vec<Expr>,
}

impl Input {
    /// Rewrites `expr` to read this side's own row. Returns `None` if it is volatile or reads a
    /// column of the other side.
    fn localized(&self, expr: &Expr) -> Option<Expr> {
        let places = &self.side.places;
        let is_foreign = |kind: &_| matches!(kind, ExprKind::Column(at) if !places.contains(at));
        (!expr.any(&mut { is_foreign }) && !expr.is_volatile()).then(|| {
            let mut local = expr.clone();
            move_columns(&mut local, &|place| place - places.start);
            local
        })
    }

    /// Pushes `condition` down to this side if possible, and returns whether it did.
    fn absorb(&mut self, condition: &Expr) -> bool {
        self.localized(condition).map(|local| self.conditions.push(local)).is_some()
    }

    /// Turns this side into an index lookup of the rows whose `keys` equal the other side's
    /// `values`. Returns `None` unless this side is a table with a suitable key or index.
    fn look_up(&mut self, keys: &[Expr], values: &[Expr]) -> Option<Correlation> {
        let Plan::Scan(scan) = &self.side.plan else { return None };
        let lookup = Correlation { values: values.to_vec(), ..Correlation::default() };
        let equality = |(place, key): (usize, &Expr)| {
            let value = Expr { kind: ExprKind::Outer(lookup.bindings.clone(), place), ty: key.ty };
            Expr::boolean(ExprKind::Compare(Comparison::Equal, [key.clone(), value].into()))
        };
        let mut conditions = self.conditions.clone();
        conditions.extend(keys.iter().enumerate().map(equality));
        let mut trial = scan.clone();
        trial.restrict(all_of(conditions.clone()).as_ref());
        let mut sought = trial.prefixes.iter().flatten();
        sought.any(|by| matches!(&by.kind, ExprKind::Outer(to, _) if *to == lookup.bindings)).then(
            || {
                self.conditions = conditions;
                lookup
            },
        )
    }

    fn finish(self, wanted: &[usize]) -> Side {
        let Side { plan, places, preserved } = self.side;
        let own = wanted.iter().filter(|place| places.contains(place));
        let plan =
            push_down(plan, self.conditions, own.map(|place| place - places.start).collect());
        Side { plan, places, preserved }
    }
}

/// Filters `source` by `conditions`, pushing them down into scans and joins where possible. Columns
/// that are not in `wanted` may be left null.
pub fn push_down(source: Plan, conditions: Vec<Expr>, mut wanted: Vec<usize>) -> Plan {
    wanted.extend(columns_of(&conditions));
    match source {
        Plan::Scan(mut scan) => {
            let filter = all_of(conditions);
            scan.restrict(filter.as_ref());
            scan.wanted.fill(false);
            wanted.into_iter().for_each(|place| scan.wanted[place] = true);
            Plan::Scan(scan).filtered(filter)
        }
        Plan::Join(join) => {
            let (join, rest) = optimize(*join, conditions, wanted, true);
            Plan::Join(join.into()).filtered(all_of(rest))
        }
        mut other => {
            narrow(&mut other, conditions.clone());
            other.filtered(all_of(conditions))
        }
    }
}

/// Lets the scan of a view or of a subquery skip rows that fail `conditions`, which the caller still
/// tests.
pub fn narrow(plan: &mut Plan, conditions: Vec<Expr>) {
    let Plan::Project(input, outputs) = plan else { return };
    let in_input = |mut condition: Expr| {
        let outcome = condition.rewrite(&mut |kind| {
            Ok(if let ExprKind::Column(at) = kind { Some(outputs[*at].kind.clone()) } else { None })
        });
        outcome.ok().map(|()| condition)
    };
    let conditions: Vec<_> = conditions.into_iter().filter_map(in_input).collect();
    if !conditions.is_empty() {
        narrow_source(input, conditions);
    }
}

fn narrow_source(plan: &mut Plan, mut conditions: Vec<Expr>) {
    match plan {
        Plan::Scan(scan) if scan.is_free() => scan.restrict(all_of(conditions).as_ref()),
        Plan::Filter(input, _) => narrow_source(input, conditions),
        Plan::Join(join) if !join.search.inner.preserved => {
            let places = join.outer.places.clone();
            conditions.retain(|it| columns_of([it]).iter().all(|place| places.contains(place)));
            conditions.iter_mut().for_each(|it| move_columns(it, &|place| place - places.start));
            narrow_source(&mut join.outer.plan, conditions);
        }
        other => narrow(other, conditions),
    }
}

/// Pushes conditions down to the sides of the join, and chooses its method. Also returns the
/// `filters` that must still be tested after the join.
fn optimize(
    join: Join,
    mut filters: Vec<Expr>,
    mut wanted: Vec<usize>,
    may_swap: bool,
) -> (Join, Vec<Expr>) {
    let Join { outer, search: Search { inner, condition, mut method } } = join;
    let [mut outer, mut inner] = [outer, inner].map(|side| Input { side, conditions: Vec::new() });
    let keeps_outer = outer.side.preserved;
    let keeps_inner = inner.side.preserved;
    let mut conditions = conjuncts(condition);
    wanted.extend(columns_of(&conditions));
    if !keeps_outer {
        conditions.append(&mut filters);
    }
    filters.retain(|filter| keeps_inner || !outer.absorb(filter));
    conditions.retain(|condition| keeps_outer || !outer.absorb(condition));
    conditions.retain(|condition| keeps_inner || !inner.absorb(condition));

    if let Method::Repeat(lateral) = &method {
        wanted.extend(columns_of(&lateral.values));
    } else {
        let keys = conditions.iter().filter_map(|condition| equated(condition, &outer, &inner));
        let (outer_keys, inner_keys): (Vec<_>, Vec<_>) = keys.unzip();
        let is_table = matches!(inner.side.plan, Plan::Scan(_));
        method = if keeps_inner {
            Method::Hash { outer_keys, inner_keys }
        } else if let Some(lookup) = inner.look_up(&inner_keys, &outer_keys) {
            Method::Repeat(lookup)
        } else if may_swap
            && !keeps_outer
            && let Some(lookup) = outer.look_up(&outer_keys, &inner_keys)
        {
            std::mem::swap(&mut outer, &mut inner);
            Method::Repeat(lookup)
        } else if is_table && inner_keys.is_empty() {
            Method::Repeat(Correlation::default())
        } else {
            Method::Hash { outer_keys, inner_keys }
        };
    }
    wanted.sort_unstable();
    wanted.dedup();
    let outer = outer.finish(&wanted);
    let inner = inner.finish(&wanted);
    (Join { outer, search: Search { inner, condition: all_of(conditions), method } }, filters)
}

/// If `condition` equates an outer expression with an inner one, returns the two in that order.
fn equated(condition: &Expr, outer: &Input, inner: &Input) -> Option<(Expr, Expr)> {
    let ExprKind::Compare(Comparison::Equal, pair) = &condition.kind else { return None };
    let split = |a, b| outer.localized(a).zip(inner.localized(b));
    split(&pair[0], &pair[1]).or_else(|| split(&pair[1], &pair[0]))
}

/// Splits `condition` into the operands of its `AND`s.
pub fn conjuncts(condition: Option<Expr>) -> Vec<Expr> {
    match condition {
        Some(Expr { kind: ExprKind::And(all), .. }) => {
            all.into_iter().flat_map(|each| conjuncts(Some(each))).collect()
        }
        other => other.into_iter().collect(),
    }
}

pub fn all_of(mut conditions: Vec<Expr>) -> Option<Expr> {
    if conditions.len() > 1 {
        Some(Expr::boolean(ExprKind::And(conditions)))
    } else {
        conditions.pop()
    }
}

/// The positions of the columns that `exprs` read.
pub fn columns_of<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<usize> {
    let mut places = Vec::new();
    for expr in exprs {
        expr.any(&mut |kind| {
            if let ExprKind::Column(place) = kind {
                places.push(*place);
            }
            false
        });
    }
    places
}

pub fn move_columns(expr: &mut Expr, to: &impl Fn(usize) -> usize) {
    match &mut expr.kind {
        ExprKind::Column(place) => *place = to(*place),
        _ => expr.operands_mut().iter_mut().for_each(|operand| move_columns(operand, to)),
    }
}
