//! Choosing the cheapest way to read one table.
//!
//! There are no stored statistics. The store is asked how many keys lie in each range, and how many rows
//! share a key with a few sampled ones.

use wakeline_engine::KeyFilter;
use wakeline_expr::{Expr, ExprKind};
use wakeline_types::Result;

use super::access::Branch;
use super::conditions::{is_harmless, reads_outer_row, size_in_bytes};
use super::cost::{HASH_ENTRY, INDEXED_ROW, SEEK, selectivity, test_cost};
use super::foresight::Foresight;
use super::{
    Access, Demand, Estimate, NextKey, Planner, Scan, ScanOrder, Skip, all_of, conjuncts,
    standard_forms,
};
use crate::execute::Row;

/// A full scan is costed as if the table had at least this many rows, since a small table may soon grow.
const TABLE_ROWS_MIN: f64 = 1000.0;
/// Of a longer list of ranges, only this many are measured.
const MEASURED_RANGES: usize = 4;
/// The share of rows within a bound whose value is not known yet.
const BOUND_SHARE: f64 = 0.03;
/// The same for a lone bound from an outer row, as in `a.id < b.id`. That lies anywhere among the keys.
const JOINED_BOUND_SHARE: f64 = 0.5;
/// The most operands of an `OR` that are each given a branch.
const BRANCHES_MAX: usize = 1000;
/// The cost of planning one branch, and what each byte of the other conditions adds to it. A long `OR` gets no
/// branches if planning them would cost more than reading the table in another way.
const BRANCH_PLANNING: f64 = 100.0;
const PLANNED_BYTE: f64 = 0.05;
/// An `OR` with up to this many operands is always planned, since its estimate also tells how many rows pass.
const FEW_BRANCHES: usize = 32;
/// A skip scan is considered only if every other way costs more than this.
const SKIPPED_COST_MIN: f64 = 2000.0;
/// For an order such as `a DESC, b`, a scan seeks to each value of `a` only if at least this many rows share one.
/// Fewer are quicker to sort.
const TURNED_ROWS_MIN: f64 = 8.0;

/// The chance that the rows which pass a filter all lie at the far end of a scan, as a queue's unfinished
/// jobs do. A limit then spares nothing.
const LATE_MATCH_RISK: f64 = 0.01;

pub struct Choice {
    pub scan: Scan,
    /// The cheapest way to read all the rows, if a limit made another way look better.
    pub cheapest: Option<Scan>,
}

#[derive(Clone)]
struct Candidate {
    access: Access,
    branches: Vec<Branch>,
    estimate: Estimate,
    passing_rows: f64,
}

impl Candidate {
    fn new(access: Access, estimate: Estimate, unused: Vec<&Expr>) -> Candidate {
        let passing_rows = estimate.rows * unused.into_iter().map(selectivity).product::<f64>();
        Candidate { access, branches: Vec::new(), estimate, passing_rows }
    }
}

fn least_cost(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|it| it.estimate.cost).fold(f64::INFINITY, f64::min)
}

impl Planner<'_> {
    /// Plans `scan` for the rows that meet `conditions`, which the caller must still test.
    pub fn choose_access(
        &self,
        scan: Scan,
        conditions: &[Expr],
        demand: &Demand,
    ) -> Result<Choice> {
        let test_cost: f64 = conditions.iter().map(test_cost).sum();
        let conditions = standard_forms(conditions);
        let conditions: Vec<&Expr> = conditions.iter().map(AsRef::as_ref).collect();
        let mut candidates = self.candidates(&scan, &conditions, demand)?;
        if candidates.iter().all(|it| it.estimate.rows > 1.0) {
            for condition in &conditions {
                let cost_max = least_cost(&candidates);
                candidates.extend(self.branched(&scan, condition, &conditions, cost_max)?);
            }
        }
        // The candidate that reads the fewest rows leaves the least to guessing.
        let narrowest =
            candidates.iter().min_by(|a, b| a.estimate.rows.total_cmp(&b.estimate.rows));
        let passing_rows = narrowest.map_or(0.0, |it| it.passing_rows);
        let may_fall_back = demand.first_rows.is_some() && !demand.order.is_empty();
        let cheapest = (candidates.iter().filter(|_| may_fall_back))
            .min_by(|a, b| a.estimate.cost.total_cmp(&b.estimate.cost))
            .cloned();
        let mut best: Option<(f64, ScanOrder, Candidate)> = None;
        for mut candidate in candidates {
            let order = self.order_of(&scan, &mut candidate, demand)?;
            let Estimate { rows, cost, .. } = candidate.estimate;
            let filtered = Estimate {
                rows: passing_rows,
                cost: cost + rows * test_cost,
                ..candidate.estimate
            };
            let mut cost = demand.cost(filtered, order.presorted);
            if demand.first_rows.is_some() {
                cost +=
                    LATE_MATCH_RISK * filtered.cost * (1.0 - passing_rows / rows.max(1.0)).max(0.0);
            }
            if best.as_ref().is_none_or(|(least, ..)| cost < *least) {
                best = Some((cost, order, candidate));
            }
        }
        let (_, order, best) = best.expect("the primary key is a candidate");
        let read_by = |mut scan: Scan, Candidate { access, branches, estimate, .. }, order| {
            (scan.access, scan.branches, scan.order) = (access, branches, order);
            (scan.estimate, scan.passing_rows) = (estimate, passing_rows);
            scan
        };
        let cheapest = cheapest
            .filter(|it| it.estimate.cost < best.estimate.cost)
            .map(|it| read_by(scan.clone(), it, ScanOrder::default()));
        Ok(Choice { scan: read_by(scan, best, order), cheapest })
    }

    /// How `candidate` is read for `demand`. If that gives only a part of the order, the rows that tie in
    /// that part must be read before the first is returned, and this adds them to its estimate.
    fn order_of(
        &self,
        scan: &Scan,
        candidate: &mut Candidate,
        demand: &Demand,
    ) -> Result<ScanOrder> {
        let Candidate { access, branches, estimate, .. } = candidate;
        let straight = match branches.is_empty() {
            true => scan.order_for(access, &demand.order, false),
            false => ScanOrder::default(),
        };
        if straight.presorted == 0 || straight.presorted == demand.order.len() {
            return Ok(straight);
        }
        if demand.first_rows.is_none() || straight.tied_columns == 0 {
            return Ok(ScanOrder::default());
        }
        let tied_rows = |order: ScanOrder| match order.presorted == demand.order.len() {
            true => Ok(0.0),
            false if order.tied_columns > scan.keys(access.index).len() => Ok(1.0),
            false => self.rows_for_each_key(scan, access.index, order.tied_columns),
        };
        let (mut order, mut tied) = (straight, tied_rows(straight)?);
        if tied >= TURNED_ROWS_MIN {
            order = scan.order_for(access, &demand.order, true);
        }
        if order.turns {
            tied = tied_rows(order)?;
        }
        *estimate = estimate.in_runs_of(tied);
        Ok(order)
    }

    fn candidates(
        &self,
        scan: &Scan,
        conditions: &[&Expr],
        demand: &Demand,
    ) -> Result<Vec<Candidate>> {
        let mut candidates = Vec::new();
        for (access, unused) in scan.accesses(conditions) {
            let is_of_use = access.is_limited()
                || access.index.is_none_or(|place| scan.table.indexes[place].predicate.is_some())
                || scan.order_for(&access, &demand.order, false).presorted > 0;
            if !is_of_use {
                continue;
            }
            let is_one_row = scan.is_unique(&access)
                && access.combinations() == 1
                && matches!(access.next_key, NextKey::Any);
            let estimate = self.estimate_access(scan, &access)?;
            let candidate = Candidate::new(access, estimate, unused);
            if is_one_row {
                return Ok(vec![candidate]);
            }
            candidates.push(candidate);
        }
        if least_cost(&candidates) > SKIPPED_COST_MIN {
            for (access, unused) in scan.accesses(conditions) {
                candidates.extend(self.skipping(scan, access, unused)?);
            }
        }
        Ok(candidates)
    }

    /// `access` as a skip scan, if one of the conditions that it leaves `unused` allows that.
    fn skipping(
        &self,
        scan: &Scan,
        mut access: Access,
        mut unused: Vec<&Expr>,
    ) -> Result<Option<Candidate>> {
        let Some(skip) = Skip::after(&access, &scan.keys(access.index), &mut unused) else {
            return Ok(None);
        };
        let plain = self.estimate_access(scan, &access)?;
        let estimate = self.estimate_skip(scan, &skip, plain)?;
        access.skip = Some(skip.into());
        Ok(estimate.map(|estimate| Candidate::new(access, estimate, unused)))
    }

    /// If `condition` is an `OR` whose operands can each be read by some key, a scan of each in turn.
    fn branched(
        &self,
        scan: &Scan,
        condition: &Expr,
        all: &[&Expr],
        cost_max: f64,
    ) -> Result<Option<Candidate>> {
        let ExprKind::Or(operands) = &condition.kind else { return Ok(None) };
        let others: Vec<_> = all.iter().copied().filter(|it| *it != condition).collect();
        // Each branch is planned with all the other conditions.
        let others_bytes: usize = others.iter().map(|it| size_in_bytes(it)).sum();
        let affordable = cost_max / (BRANCH_PLANNING + others_bytes as f64 * PLANNED_BYTE);
        if operands.len() > (affordable as usize).clamp(FEW_BRANCHES, BRANCHES_MAX) {
            return Ok(None);
        }
        let mut branches = Vec::new();
        let mut total = Estimate::default();
        for operand in operands {
            let mut parts = conjuncts(Some(operand.clone()));
            parts.retain(is_harmless);
            let conditions: Vec<_> = parts.iter().chain(others.iter().copied()).collect();
            let candidates = self.candidates(scan, &conditions, &Demand::default())?.into_iter();
            let limited = candidates.filter(|it| it.access.is_limited());
            let best = limited.min_by(|a, b| a.estimate.cost.total_cmp(&b.estimate.cost));
            let Some((best, condition)) = best.zip(all_of(parts)) else { return Ok(None) };
            total.rows += best.estimate.rows;
            total.cost += best.estimate.cost;
            branches.push(Branch { access: best.access, condition });
        }
        let passing_rows = total.rows * others.into_iter().map(selectivity).product::<f64>();
        Ok(Some(Candidate { access: Access::default(), branches, estimate: total, passing_rows }))
    }

    fn estimate_access(&self, scan: &Scan, access: &Access) -> Result<Estimate> {
        let mut startup = 0.0;
        let mut sought_keys = 1.0;
        if let NextKey::Among(subquery, _) = &access.next_key
            && let Some(set) = &subquery.key_set
        {
            sought_keys = set.estimate.rows.max(1.0);
            startup = set.estimate.cost + set.estimate.rows * HASH_ENTRY;
        }
        let seeks = access.combinations() as f64 * sought_keys;
        let rows = if scan.is_unique(access) {
            seeks
        } else if let Some(rows) = self.rows_in_known_ranges(scan, access)? {
            rows
        } else {
            sought_keys * self.guess_rows(scan, access, 0)?
        };
        let is_whole_table = !access.is_limited() && access.index.is_none();
        let costed_rows = if is_whole_table { rows.max(TABLE_ROWS_MIN) } else { rows };
        let row_cost = if access.index.is_some() { INDEXED_ROW } else { 1.0 };
        Ok(Estimate { rows, startup, cost: startup + seeks * SEEK + costed_rows * row_cost })
    }

    /// The rows that `access` reads if its values are not known yet, or for each value if those come from a subquery. It
    /// limits the columns from `first_column` on, and each column before that has one value.
    pub(super) fn guess_rows(
        &self,
        scan: &Scan,
        access: &Access,
        first_column: usize,
    ) -> Result<f64> {
        let share = match &access.next_key {
            NextKey::Within(bounds)
                if let [only] = &bounds[..]
                    && reads_outer_row(&only.value) =>
            {
                JOINED_BOUND_SHARE
            }
            NextKey::Within(bounds) => BOUND_SHARE / bounds.len() as f64,
            NextKey::Beyond(..) | NextKey::Like(_) => BOUND_SHARE,
            NextKey::Any | NextKey::NotNull | NextKey::Among(..) => 1.0,
        };
        let rows =
            self.rows_for_each_key(scan, access.index, first_column + access.fixed_columns())?;
        Ok(access.combinations() as f64 * share * rows)
    }

    pub(super) fn rows_in(
        &self,
        scan: &Scan,
        index: Option<usize>,
        range: &KeyFilter,
    ) -> Result<f64> {
        let index = index.map(|place| &scan.table.indexes[place]);
        self.context.transaction()?.estimate(&scan.table, index, range)
    }

    /// Returns `None` if the ranges depend on values that only the execution has.
    fn rows_in_known_ranges(&self, scan: &Scan, access: &Access) -> Result<Option<f64>> {
        if matches!(access.next_key, NextKey::Among(..)) {
            return Ok(None);
        }
        let Ok(ranges) =
            access.ranges(&scan.keys(access.index), None, &mut Foresight(self.context))
        else {
            return Ok(None);
        };
        self.rows_in_all(scan, access.index, &ranges).map(Some)
    }

    pub(super) fn rows_in_all(
        &self,
        scan: &Scan,
        index: Option<usize>,
        ranges: &[KeyFilter],
    ) -> Result<f64> {
        let measured = ranges.iter().step_by(ranges.len().div_ceil(MEASURED_RANGES).max(1));
        let counts = measured.map(|range| self.rows_in(scan, index, range));
        Ok(mean(&counts.collect::<Result<Vec<_>>>()?) * ranges.len() as f64)
    }

    /// About how many rows have the same values in the first `fixed` columns of a key.
    fn rows_for_each_key(&self, scan: &Scan, index: Option<usize>, fixed: usize) -> Result<f64> {
        if fixed == 0 {
            return self.rows_in(scan, index, &KeyFilter::ALL);
        }
        Ok(mean_rows(&self.sampled_keys(scan, index, fixed)?))
    }

    /// Samples the first `fixed` columns of a key. A row with a null in one of them is left out.
    pub(super) fn sampled_keys(
        &self,
        scan: &Scan,
        index: Option<usize>,
        fixed: usize,
    ) -> Result<Vec<SampledKey>> {
        let keys = &scan.keys(index)[..fixed];
        let range_of = |row: &Row| {
            let value = |key: &Expr| {
                key.eval(row, &mut Foresight(self.context)).ok().filter(|it| !it.is_null())
            };
            Some(KeyFilter {
                equal: keys.iter().map(value).collect::<Option<_>>()?,
                ..KeyFilter::ALL
            })
        };
        let rows = self.context.transaction()?.sample_rows(&scan.table)?;
        let counted = |range| Ok(SampledKey { rows: self.rows_in(scan, index, &range)?, range });
        rows.iter().filter_map(range_of).map(counted).collect()
    }
}

/// The range of a key that has the same first values as a sampled row, and about how many rows are in it.
pub(super) struct SampledKey {
    pub range: KeyFilter,
    pub rows: f64,
}

pub(super) fn mean_rows(keys: &[SampledKey]) -> f64 {
    mean(&Vec::from_iter(keys.iter().map(|key| key.rows))).max(1.0)
}

pub(super) fn mean(counts: &[f64]) -> f64 {
    counts.iter().sum::<f64>() / counts.len().max(1) as f64
}
