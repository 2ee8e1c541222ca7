//! Planning a skip scan, by which a key on `(tenant, id)` serves a condition on `id` alone.

use std::slice;

use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::key::Width;

use super::choice::{SampledKey, mean, mean_rows};
use super::cost::SEEK;
use super::foresight::Foresight;
use super::ranges::followed_by;
use super::{Access, Estimate, NextKey, Planner, Scan, Skip};

/// Passing from one head, or one range within it, to the next. The scan reads a batch of keys each time.
const SKIP: f64 = 3.0 * SEEK;
/// Reading a key and rejecting it. With many heads, the scan does that for every key.
const REJECTED_KEY: f64 = 0.8;

impl Skip {
    /// Limits the first column of `keys` that `conditions` can, after those that `access` limits. Removes the
    /// conditions that it uses.
    pub(super) fn after(
        access: &Access,
        keys: &[Expr],
        conditions: &mut Vec<&Expr>,
    ) -> Option<Skip> {
        if matches!(access.next_key, NextKey::Among(..) | NextKey::Beyond(..)) {
            return None;
        }
        let skippable = keys.iter().take_while(|key| Width::of(key.ty).is_some()).count();
        (access.prefixes.len() + 1..keys.len().min(skippable + 1)).find_map(|head_columns| {
            let tail = Access::limited_by(access.index, &keys[head_columns..], conditions, false);
            tail.is_limited().then_some(Skip { head_columns, tail })
        })
    }
}

impl Planner<'_> {
    /// The estimate for adding `skip` to a scan that has the estimate `plain`. Returns `None` if the scan has too few
    /// rows for each head to pass over any.
    pub(super) fn estimate_skip(
        &self,
        scan: &Scan,
        skip: &Skip,
        plain: Estimate,
    ) -> Result<Option<Estimate>> {
        let heads = self.sampled_keys(scan, skip.tail.index, skip.head_columns)?;
        let head_rows = mean_rows(&heads);
        if head_rows < SKIP {
            return Ok(None);
        }
        let share = match self.share_in_known_tails(scan, skip, &heads)? {
            Some(share) => share,
            None => self.guess_rows(scan, &skip.tail, skip.head_columns)? / head_rows,
        };
        let skips = plain.rows / head_rows * (skip.tail.combinations() + 1) as f64;
        let searching = (skips * SKIP).min(plain.rows * REJECTED_KEY);
        let share = share.min(1.0);
        Ok(Some(Estimate::streaming(plain.rows * share, searching + plain.cost * share)))
    }

    /// The share of the rows that `skip` wants, among those with the `heads`. Returns `None` if that depends on
    /// values that only the execution has.
    fn share_in_known_tails(
        &self,
        scan: &Scan,
        skip: &Skip,
        heads: &[SampledKey],
    ) -> Result<Option<f64>> {
        let index = skip.tail.index;
        let keys = &scan.keys(index)[skip.head_columns..];
        let Ok(tails) = skip.tail.ranges(keys, None, &mut Foresight(self.context)) else {
            return Ok(None);
        };
        let share_of = |head: &SampledKey| {
            let wanted = followed_by(slice::from_ref(&head.range), &tails);
            Ok(self.rows_in_all(scan, index, &wanted)? / head.rows.max(1.0))
        };
        Ok(Some(mean(&heads.iter().map(share_of).collect::<Result<Vec<_>>>()?)))
    }
}
