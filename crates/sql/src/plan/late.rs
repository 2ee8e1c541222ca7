//! Planning a scan while its statement runs, when the values that it looks for have become known.

use wakeline_expr::Expr;
use wakeline_types::Result;

use super::{Demand, Planner, Scan, Target, all_of, conjuncts};

impl Planner<'_> {
    /// Plans the search for the rows that have some key, for checking a constraint. It is planned again for each
    /// key, so costs are compared only if no index fits exactly.
    pub fn target_by_key(&self, mut scan: Scan, conditions: Vec<Expr>) -> Result<Target> {
        match scan.exact_access(&conditions) {
            Some(access) => scan.access = access,
            None => scan = self.choose_access(scan, &conditions, &Demand::default())?.scan,
        }
        Ok(Target { scan, guard: None, filter: all_of(conditions), others: None, gauge: None })
    }

    /// Plans `scan` again, now that its rows are known to be of use only if they meet `hints` as well as `filter`.
    /// Returns false if no row can.
    pub fn narrow(&self, scan: &mut Scan, filter: Option<&Expr>, hints: Vec<Expr>) -> Result<bool> {
        let mut conditions = self.conditions(all_of(hints));
        match &conditions[..] {
            [] => return Ok(true),
            [never] if never.as_constant().is_some() => return Ok(false),
            _ => conditions.extend(conjuncts(filter.cloned())),
        }
        let narrowed = self.choose_access(scan.clone(), &conditions, &Demand::default())?.scan;
        if narrowed.estimate.cost < scan.estimate.cost {
            *scan = narrowed;
        }
        Ok(true)
    }
}
