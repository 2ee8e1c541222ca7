//! Estimates for the planner. They are read off the sorted structures themselves, so they are never out
//! of date, and they cost a seek or two in each.

use wakeline_types::Result;

use crate::store::LayerGuard;
use crate::{KeyRange, SharedWriteSet, Space, Store, Version};

/// A sorted collection of versions that can be entered at any point.
pub(crate) trait Sorted {
    /// About how many keys lie in `range`.
    fn count(&self, range: &KeyRange) -> Result<f64>;

    /// A version about `fraction` of the way through `space`.
    fn sample(&self, space: Space, fraction: f64) -> Result<Option<Version>>;
}

/// The index that lies `fraction` of the way through `length` items, of which there must be some.
pub(crate) fn index_at(fraction: f64, length: usize) -> usize {
    ((fraction * length as f64) as usize).min(length - 1)
}

impl Store {
    /// About how many keys a scan of `range` passes. A key counts once for each layer or run that has it.
    pub fn estimate(&self, range: &KeyRange, own: &SharedWriteSet) -> Result<f64> {
        let mut total = 0.0;
        if !range.is_empty() {
            self.each_part(own, &mut |part| part.count(range).map(|count| total += count))?;
        }
        Ok(total)
    }

    /// Some row versions from across `space`. They need not be visible to any snapshot.
    pub fn samples(&self, space: Space, own: &SharedWriteSet) -> Result<Vec<Version>> {
        const FRACTIONS: [f64; 3] = [0.19, 0.53, 0.87];
        let whole = KeyRange::with_prefix(space, &[]);
        let mut largest = 0.0;
        let mut samples = Vec::new();
        self.each_part(own, &mut |part| {
            let count = part.count(&whole)?;
            if count > largest {
                largest = count;
                samples.clear();
                for fraction in FRACTIONS {
                    samples.extend(part.sample(space, fraction)?.filter(Version::is_row));
                }
            }
            Ok(())
        })?;
        Ok(samples)
    }

    fn each_part(
        &self,
        own: &SharedWriteSet,
        visit: &mut dyn FnMut(&dyn Sorted) -> Result<()>,
    ) -> Result<()> {
        visit(&self.base)?;
        for layer in self.layers().iter() {
            match layer.read() {
                LayerGuard::Commits(commits) => visit(&commits.versions)?,
                LayerGuard::Transaction(_, set) => set.parts().try_for_each(&mut *visit)?,
            }
        }
        own.read().parts().try_for_each(visit)
    }
}
