//! A writer's cache of key ranges that are empty in the base. Rows are mostly inserted in ascending
//! order, and then a single search of the base shows that none of their keys is taken.

use crate::{Key, Space};

/// The number of gaps that are cached. A table and its indexes have neighbouring ids, so each gets
/// an entry of its own.
const SPACES: usize = 4;

/// A range from `start` up to `end` in which the base had no key. It is valid only while the
/// store's count of folds equals `folds`.
struct Gap {
    folds: u64,
    start: Key,
    end: Option<Key>,
}

#[derive(Default)]
pub struct Gaps([Option<Gap>; SPACES]);

fn place_of(key: &Key) -> usize {
    Space::of(key).id.0 as usize % SPACES
}

impl Gaps {
    pub(crate) fn cover(&self, key: &Key, folds: u64) -> bool {
        self.0[place_of(key)].as_ref().is_some_and(|gap| {
            gap.folds == folds && gap.start <= *key && gap.end.as_ref().is_none_or(|end| key < end)
        })
    }

    pub(crate) fn note(&mut self, start: &Key, end: Option<&[u8]>, folds: u64) {
        self.0[place_of(start)] = Some(Gap { folds, start: start.clone(), end: end.map(Key::new) });
    }
}
