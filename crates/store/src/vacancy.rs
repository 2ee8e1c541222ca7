//! Sparing a load in key order the search of every layer and run for each key that it inserts.

use std::sync::atomic::Ordering;

use wakeline_types::Result;

use crate::store::LayerGuard;
use crate::{Key, KeyRange, Store};

/// The end of a space in which no commit had written. That is known only until the next commit.
pub struct Vacancy {
    range: KeyRange,
    commits: u64,
}

impl Store {
    /// Returns `None` if a commit has written `key`, or a later key of its space.
    pub fn vacancy_from(&self, key: &Key) -> Result<Option<Vacancy>> {
        // The count is read first, so a commit that the search misses leaves it out of date.
        let commits = self.published.load(Ordering::Acquire);
        let range = KeyRange { start: key.clone(), ..KeyRange::with_prefix(key.space(), &[]) };
        for layer in self.layers().iter() {
            let is_written = match layer.read() {
                LayerGuard::Commits(it) => it.versions.newest_in(&range, u64::MAX).next().is_some(),
                LayerGuard::Transaction(_, set) => set.touches(&range)?,
            };
            if is_written {
                return Ok(None);
            }
        }
        Ok(self.base.ends_before(key).then_some(Vacancy { range, commits }))
    }

    /// Whether `vacancy` shows that no commit has written `key`. It misses a commit that is being
    /// published, which still has its locks.
    #[inline]
    pub fn is_vacant(&self, vacancy: &Vacancy, key: &Key) -> bool {
        vacancy.commits == self.published.load(Ordering::Acquire)
            && (&vacancy.range.start..&vacancy.range.end).contains(&key)
    }
}
