//! The node's one memory budget for row data. Write sets, unfolded layers, the rows that queries
//! hold and the block cache share it. This module only keeps the accounts: its callers spill, wait and evict.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use wakeline_types::world;

/// A write set spills at this size however much of the budget is free, so that it sorts quickly.
const SPILL_BYTES: usize = if cfg!(test) { 8 << 10 } else { 8 << 20 };
/// When write sets are over their share, each spills at this size.
const TIGHT_SPILL_BYTES: usize = SPILL_BYTES / 32;
/// A write set's charge changes in steps of this size, so that small transactions never touch the
/// shared counter.
const CHARGE_STEP_BYTES: usize = TIGHT_SPILL_BYTES / 8;
/// The cache is resized in steps of this fraction of the budget.
const CACHE_STEPS: usize = 32;

pub(crate) struct Budget {
    total: usize,
    write_sets: AtomicUsize,
    queries: AtomicUsize,
    cache: AtomicUsize,
}

impl Budget {
    pub fn new(total: usize) -> Arc<Budget> {
        Arc::new(Budget {
            total,
            write_sets: 0.into(),
            queries: 0.into(),
            cache: (total / 2).into(),
        })
    }

    /// Committed layers may take this much before commits wait for a checkpoint.
    pub fn layers_limit(&self) -> usize {
        self.total / 16 * 9
    }

    fn write_sets_are_over(&self) -> bool {
        self.write_sets.load(Ordering::Relaxed) > self.total / 4
    }

    /// The memory at which a write set spills, if it has already spilled `spilled_bytes`.
    pub fn spill_limit(&self, spilled_bytes: impl FnOnce() -> usize) -> usize {
        world::threshold(match self.write_sets_are_over() {
            // The limit grows with what has been spilled, which keeps the number of files low.
            true => (spilled_bytes() / 64).clamp(TIGHT_SPILL_BYTES, SPILL_BYTES),
            false => SPILL_BYTES,
        })
    }

    /// Whether a write set that has just spilled may keep its memory for reuse.
    pub fn may_retain(&self) -> bool {
        !self.write_sets_are_over()
    }

    pub fn cache_limit(&self) -> usize {
        self.cache.load(Ordering::Relaxed)
    }

    /// Gives the cache what the others leave, but from an eighth to half of the budget. Returns its
    /// new limit if that has changed.
    pub fn review_cache(&self, layers_bytes: usize) -> Option<usize> {
        let used = layers_bytes
            + self.write_sets.load(Ordering::Relaxed)
            + self.queries.load(Ordering::Relaxed);
        let step = self.total / CACHE_STEPS;
        let left = self.total.saturating_sub(used) / step * step;
        let limit = left.clamp(self.total / 8, self.total / 2);
        (self.cache_limit() != limit).then(|| {
            self.cache.store(limit, Ordering::Relaxed);
            limit
        })
    }
}

/// What one write set has charged to the budget. Dropping it gives that back.
#[derive(Default)]
pub(crate) struct Charge(Option<(Arc<Budget>, usize)>);

impl Charge {
    /// Whether the charge is right for a write set that holds `bytes`.
    pub fn matches(&self, bytes: usize) -> bool {
        self.0.as_ref().map_or(0, |(_, charged)| *charged) == rounded(bytes)
    }

    pub fn new(budget: &Arc<Budget>, bytes: usize) -> Charge {
        budget.write_sets.fetch_add(rounded(bytes), Ordering::Relaxed);
        Charge(Some((budget.clone(), rounded(bytes))))
    }
}

fn rounded(bytes: usize) -> usize {
    bytes / CHARGE_STEP_BYTES * CHARGE_STEP_BYTES
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some((budget, charged)) = &self.0 {
            budget.write_sets.fetch_sub(*charged, Ordering::Relaxed);
        }
    }
}

/// The memory that one operator of a query has been granted. Dropping it gives that back.
pub struct Grant {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Grant {
    pub(crate) fn new(budget: Arc<Budget>) -> Grant {
        Grant { budget, bytes: 0 }
    }

    /// Raises the grant to `bytes`, unless queries would then have more than half of the budget.
    pub fn raise_to(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let raise = |all: usize| Some(all + more).filter(|all| *all <= self.budget.total / 2);
        let is_granted =
            self.budget.queries.fetch_update(Ordering::Relaxed, Ordering::Relaxed, raise).is_ok();
        self.bytes += if is_granted { more } else { 0 };
        is_granted
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.budget.queries.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOTAL: usize = 32 * SPILL_BYTES;

    #[test]
    fn write_sets_spill_sooner_while_they_are_over_their_share() {
        let budget = Budget::new(TOTAL);
        let charges: Vec<_> = (0..9).map(|_| Charge::new(&budget, SPILL_BYTES)).collect();
        assert_eq!(budget.spill_limit(|| 0), TIGHT_SPILL_BYTES);
        assert_eq!(budget.spill_limit(|| 1000 * SPILL_BYTES), SPILL_BYTES);
        drop(charges);
        assert_eq!(budget.spill_limit(|| 0), SPILL_BYTES);
    }

    #[test]
    fn queries_share_half_of_the_budget() {
        let budget = Budget::new(TOTAL);
        let [mut first, mut second] = [(); 2].map(|()| Grant::new(budget.clone()));
        assert!(first.raise_to(TOTAL / 3));
        assert!(!second.raise_to(TOTAL / 3));
        drop(first);
        assert!(second.raise_to(TOTAL / 3));
    }

    #[test]
    fn the_cache_gives_way_to_layers_and_write_sets() {
        let budget = Budget::new(TOTAL);
        assert_eq!(budget.review_cache(TOTAL / 4), None);
        let charge = Charge::new(&budget, TOTAL / 4);
        assert_eq!(budget.review_cache(budget.layers_limit()), Some(TOTAL / 16 * 3));
        drop(charge);
        assert_eq!(budget.review_cache(0), Some(TOTAL / 2));
    }
}
