//! What a skip scan looks for.
//!
//! Such a scan splits each key into a *head*, which may be anything, and a *tail*, which must lie in one of a
//! few ranges. It passes over the rest of each head's keys by a seek.

use crate::key::PREFIX_BYTES;
use crate::{Direction, Key, KeyRange, Space};

/// Finds the tail of a row key. A key in which it finds none counts as wanted.
pub type Splitter = Box<dyn Fn(&[u8]) -> Option<&[u8]> + Send + Sync>;

pub struct Tails {
    tail_of: Splitter,
    ranges: Vec<KeyRange>,
}

impl Tails {
    /// The `ranges` are written as if a tail were a whole row key. They must ascend, and not overlap.
    pub fn new(tail_of: Splitter, mut ranges: Vec<KeyRange>) -> Tails {
        ranges.retain(|range| !range.is_empty());
        Tails { tail_of, ranges }
    }

    /// If `key` is not wanted, returns its head, and how many of the ranges lie before its tail.
    fn miss<'k>(&self, key: &'k [u8]) -> Option<(&'k [u8], usize)> {
        let tail = (self.tail_of)(&key[PREFIX_BYTES..])?;
        let head = &key[..key.len() - tail.len()];
        let tail = Space::of(key).key(tail);
        let passed = self.ranges.partition_point(|range| range.end <= tail);
        let is_wanted = self.ranges.get(passed).is_some_and(|range| range.start <= tail);
        (!is_wanted).then_some((head, passed))
    }

    pub(crate) fn want(&self, key: &[u8]) -> bool {
        self.miss(key).is_none()
    }

    /// If `key` is not wanted, returns where the unwanted keys that share its head end, going in `direction`.
    pub(crate) fn end_of_unwanted(&self, key: &[u8], direction: Direction) -> Option<Key> {
        let (head, passed) = self.miss(key)?;
        let within_head = |bound: &Key| Key::new(&[head, bound.row_key()].concat());
        Some(match (direction, self.ranges.split_at(passed)) {
            (Direction::Forward, (_, [next, ..])) => within_head(&next.start),
            (Direction::Forward, _) => Key::new(head).past_prefix(),
            (Direction::Backward, ([.., next], _)) => within_head(&next.end),
            (Direction::Backward, _) => Key::new(head),
        })
    }
}
