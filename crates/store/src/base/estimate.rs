//! Estimates from the shape of the base's extents.

use std::cmp::Reverse;

use wakeline_types::Result;

use super::Base;
use super::cursor::LEVELS;
use super::extent::Extent;
use super::files::{Caching, Files};
use super::manifest::extents_of;
use crate::estimate::{Sorted, index_at};
use crate::{Key, KeyRange, Space, Version};

/// About what fraction of the versions in `extent` come before `key`. Each child of a block is taken to
/// hold as many as the others.
fn fraction_before(files: &Files, extent: &Extent, key: &Key) -> Result<f64> {
    if *key <= extent.summary.first_key {
        return Ok(0.0);
    }
    if *key > extent.summary.last_key {
        return Ok(1.0);
    }
    let mut fraction = 0.0;
    let mut share = 1.0;
    let mut next = extent.summary.root;
    for level in 1..=LEVELS {
        let block = files.block(extent, next, Caching::Keep)?;
        let index = block.seek((&key[..], Reverse(u64::MAX))).min(block.len() - 1);
        share /= block.len() as f64;
        fraction += share * index as f64;
        if level < LEVELS {
            next = block.child(index)?;
        }
    }
    Ok(fraction)
}

impl Sorted for Base {
    fn count(&self, range: &KeyRange) -> Result<f64> {
        let manifest = self.manifest();
        let in_extent = |extent: &Extent| {
            let start = fraction_before(&self.files, extent, &range.start)?;
            let end = fraction_before(&self.files, extent, &range.end)?;
            let keys = extent.summary.versions.saturating_sub(extent.summary.garbage.versions);
            Ok((end - start) * keys as f64)
        };
        extents_of(manifest.runs(Space::of(&range.start))).map(|extent| in_extent(extent)).sum()
    }

    fn sample(&self, space: Space, fraction: f64) -> Result<Option<Version>> {
        let manifest = self.manifest();
        // The oldest run is the largest.
        let Some(run) = manifest.runs(space).last() else { return Ok(None) };
        let extent = &run[index_at(fraction, run.len())];
        let mut block = self.files.block(extent, extent.summary.root, Caching::Keep)?;
        for _ in 1..LEVELS {
            let child = block.child(index_at(fraction, block.len()))?;
            block = self.files.block(extent, child, Caching::Keep)?;
        }
        Ok(Some(block.entry(index_at(fraction, block.len())).to_version()))
    }
}
