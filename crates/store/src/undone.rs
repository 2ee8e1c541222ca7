//! The writes of a transaction that rollbacks to savepoints have undone.

use std::ops::Range;

/// Ranges of stamps, which ascend and do not overlap.
#[derive(Clone, Default)]
pub(crate) struct Undone(Vec<Range<u64>>);

impl Undone {
    /// `stamps` must end after every earlier range.
    pub fn add(&mut self, stamps: Range<u64>) {
        let Undone(ranges) = self;
        ranges.truncate(ranges.partition_point(|range| range.start < stamps.start));
        match ranges.last_mut() {
            Some(last) if last.end >= stamps.start => last.end = stamps.end,
            _ => ranges.push(stamps),
        }
    }

    #[inline]
    pub fn contains(&self, stamp: u64) -> bool {
        let Undone(ranges) = self;
        let next = ranges.partition_point(|range| range.end <= stamp);
        ranges.get(next).is_some_and(|range| range.contains(&stamp))
    }
}
