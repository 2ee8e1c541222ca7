//! What earlier reads learnt of the keys that the base lacks. Rows mostly come in ascending order,
//! and then one search of the base shows that none of their keys is taken.

use crate::{Key, Space};

/// A table and its indexes have neighbouring ids, and so each a gap of its own.
const SPACES: usize = 4;

/// The base had no key from `start` up to `end`, when it had taken this many folds.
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
