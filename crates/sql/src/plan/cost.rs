//! What plans are expected to cost. The unit is the time to read one row in the order of its table.

use wakeline_expr::{Comparison, Expr, ExprKind};

use super::{LimitClause, Plan, SortKey, Subquery};

/// Finding the start of a range of keys.
pub const SEEK: f64 = 20.0;
/// Reading a row through an index entry.
pub const INDEXED_ROW: f64 = 12.0;
/// Starting a plan again, for another row of a join or of an outer query.
pub const RESTART: f64 = 15.0;
/// Adding a row to a hash table, and looking one up.
pub const HASH_ENTRY: f64 = 4.0;
pub const HASH_PROBE: f64 = 2.0;
/// Testing a simple condition.
const TEST: f64 = 0.3;

/// The share of rows that an equality keeps when no index can tell.
const EQUAL_SHARE: f64 = 0.05;
/// The rows that a function, or a `LIMIT` that is not a constant, is taken to give.
const UNKNOWN_ROWS: f64 = 100.0;
/// The rows that a group is taken to have.
pub const GROUP_ROWS: f64 = 10.0;

#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub rows: f64,
    /// The part of `cost` that comes before the first row.
    pub startup: f64,
    pub cost: f64,
}

impl Estimate {
    pub fn streaming(rows: f64, cost: f64) -> Estimate {
        Estimate { rows, startup: 0.0, cost }
    }

    fn blocking(rows: f64, cost: f64) -> Estimate {
        Estimate { rows, startup: cost, cost }
    }

    fn of_first(self, rows: f64) -> Estimate {
        let share = (rows / self.rows.max(1.0)).min(1.0);
        Estimate {
            rows: self.rows.min(rows),
            cost: self.startup + (self.cost - self.startup) * share,
            ..self
        }
    }

    /// The estimate if rows are handled `run_rows` at a time, so that the first waits for that many.
    pub fn in_runs_of(self, run_rows: f64) -> Estimate {
        let first_run = self.of_first(run_rows).cost - self.startup;
        Estimate { startup: self.startup + first_run, cost: self.cost + first_run, ..self }
    }

    fn sorted(self) -> Estimate {
        Estimate::blocking(self.rows, self.cost + self.rows * self.rows.max(2.0).log2() / 4.0)
    }
}

/// How the rows of a plan will be used.
#[derive(Clone, Default)]
pub struct Demand {
    /// The order into which they are sorted, unless they already come in it.
    pub order: Vec<SortKey<Expr>>,
    /// About how many of the first rows are read, if not all.
    pub first_rows: Option<f64>,
}

impl Demand {
    /// The demand on an input that can give only the first keys of this order. `order` has those keys, rewritten to
    /// read the input's row.
    pub fn reduced_to(&self, order: Vec<SortKey<Expr>>) -> Demand {
        let is_lost = order.is_empty() && !self.order.is_empty();
        match self.first_rows {
            Some(_) if !is_lost => Demand { order, ..*self },
            None if order.len() == self.order.len() => Demand { order, first_rows: None },
            _ => Demand::default(),
        }
    }

    /// Whether the first rows can be returned before all are read, if they come sorted by `presorted` keys.
    pub fn streams(&self, presorted: usize) -> bool {
        presorted > 0 || self.order.is_empty()
    }

    /// The cost of meeting the demand with a plan.
    pub fn cost(&self, estimate: Estimate, presorted: usize) -> f64 {
        match self.streams(presorted) {
            true => self.first_rows.map_or(estimate, |rows| estimate.of_first(rows)).cost,
            false => estimate.sorted().cost,
        }
    }
}

impl LimitClause {
    pub fn is_empty(&self) -> bool {
        self.offset.is_none() && self.limit.is_none()
    }

    /// About how many rows are read, if there is a limit.
    pub fn first_rows(&self) -> Option<f64> {
        let count = |it: &Expr| it.as_constant()?.as_int().ok().map(|count| count.max(0) as f64);
        let count = |it: &Expr| count(it).unwrap_or(UNKNOWN_ROWS);
        Some(count(self.limit.as_ref()?) + self.offset.as_ref().map_or(0.0, count))
    }
}

/// A guess at the share of rows that meet `condition`.
pub fn selectivity(condition: &Expr) -> f64 {
    match &condition.kind {
        ExprKind::Compare(Comparison::Equal, _) | ExprKind::IsNull(_) => EQUAL_SHARE,
        ExprKind::Compare(Comparison::NotEqual, _) => 1.0 - EQUAL_SHARE,
        ExprKind::Compare(..) => 1.0 / 3.0,
        ExprKind::In(_, values) => (EQUAL_SHARE * values.len() as f64).min(0.5),
        ExprKind::Not(condition) => 1.0 - selectivity(condition),
        ExprKind::And(all) => all.iter().map(selectivity).product(),
        ExprKind::Or(all) => 1.0 - all.iter().map(|it| 1.0 - selectivity(it)).product::<f64>(),
        _ => 0.5,
    }
}

/// The cost of testing `condition` on one row.
pub fn test_cost(condition: &Expr) -> f64 {
    let mut cost = TEST;
    condition.any(&mut |kind| {
        if let ExprKind::Subquery(nested, operands) = kind
            && let Some(subquery) = nested.0.downcast_ref::<Subquery>()
        {
            let is_run_each_time = operands.len() > subquery.compared && subquery.key_set.is_none();
            cost += if is_run_each_time { RESTART + subquery.estimate.cost } else { HASH_PROBE };
        }
        false
    });
    cost
}

impl Plan {
    pub fn estimate(&self) -> Estimate {
        match self {
            Plan::Scan(scan) => scan.estimate,
            Plan::Join(join) => join.estimate,
            Plan::CteScan(table) => table.estimate(),
            Plan::View(scan) if scan.key.is_some() => Estimate::blocking(3.0, 100.0),
            Plan::View(_) => Estimate::blocking(1000.0, 10_000.0),
            Plan::Values(rows) => Estimate::streaming(rows.len() as f64, rows.len() as f64),
            Plan::Sequence(_) | Plan::Hashed(_) => Estimate::streaming(1.0, 1.0),
            Plan::Working(_) => Estimate::streaming(10.0, 10.0),
            Plan::Select(_) | Plan::WrittenJoin(_) => {
                Estimate::streaming(UNKNOWN_ROWS, UNKNOWN_ROWS)
            }
            Plan::Lock(lock) => lock.input.estimate(),
            Plan::Complete(input, _)
            | Plan::Guarded(input, _)
            | Plan::Ordinality(input)
            | Plan::Project(input, _)
            | Plan::Measured(input, _)
            | Plan::Unique(input, _) => input.estimate(),
            Plan::Filter(input, condition) => {
                let all = input.estimate();
                let rows = match input.unmeasured() {
                    Plan::Scan(scan) => scan.passing_rows,
                    _ => all.rows * selectivity(condition),
                };
                Estimate { rows, cost: all.cost + all.rows * test_cost(condition), ..all }
            }
            Plan::ProjectSet(input, _) => {
                let Estimate { rows, startup, cost } = input.estimate();
                Estimate { rows: rows * UNKNOWN_ROWS, startup, cost: cost + rows * UNKNOWN_ROWS }
            }
            Plan::Recursion(recursion) => {
                let cost = recursion.first.estimate().cost + 10.0 * recursion.step.estimate().cost;
                Estimate::streaming(UNKNOWN_ROWS, cost)
            }
            Plan::Append(sides) => {
                let [left, right] = sides.each_ref().map(Plan::estimate);
                Estimate { rows: left.rows + right.rows, cost: left.cost + right.cost, ..left }
            }
            Plan::Merge(sides, _) => {
                let [left, right] = sides.each_ref().map(Plan::estimate);
                let (startup, cost) = (left.startup + right.startup, left.cost + right.cost);
                Estimate { rows: left.rows + right.rows, startup, cost }
            }
            Plan::SetOp { sides, .. } => {
                let [left, right] = sides.each_ref().map(Plan::estimate);
                let startup = right.cost + right.rows * HASH_ENTRY;
                Estimate { rows: left.rows / 2.0, startup, cost: startup + left.cost }
            }
            Plan::Distinct { input, .. } => {
                let all = input.estimate();
                Estimate { cost: all.cost + all.rows * HASH_ENTRY, ..all }
            }
            Plan::Group { input, keys, sorted_by, .. } => {
                let all = input.estimate();
                let rows = if keys.is_empty() { 1.0 } else { (all.rows / GROUP_ROWS).max(1.0) };
                let cost = all.cost + all.rows * HASH_PROBE;
                Estimate {
                    rows,
                    cost,
                    startup: if sorted_by.is_empty() { cost } else { all.startup },
                }
            }
            Plan::Windows { input, presorted: 0, .. } => input.estimate().sorted(),
            Plan::Windows { input, .. } => input.estimate(),
            Plan::SortLimit { input, keys, presorted, limit_clause } => {
                let all = if keys.is_empty() || *presorted > 0 {
                    input.estimate()
                } else {
                    input.estimate().sorted()
                };
                limit_clause.first_rows().map_or(all, |rows| all.of_first(rows))
            }
        }
    }
}
