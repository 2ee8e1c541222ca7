//! The writes of a small commit, borrowed from its log record.
//!
//! Replay has such a commit whole, and nobody reads it before it is published. So it needs none of
//! the copying and searching of a [`WriteSet`](crate::WriteSet).

use wakeline_types::world;

use crate::version::Entry;
use crate::write_set::{COPIED_BYTES, COPIED_VERSIONS};
use crate::{Key, KeyRange, Op, Space};

pub struct Write<'a> {
    pub key: Key,
    pub op: Op,
    pub value: &'a [u8],
}

/// Writes in key order, and those of one key in the order in which they were made.
pub struct Batch<'a>(Vec<Write<'a>>);

impl<'a> Batch<'a> {
    /// Takes `writes` in the order in which they were made. Returns `None` if they are too large
    /// to be copied into the shared layer.
    pub fn new(mut writes: Vec<Write<'a>>) -> Option<Batch<'a>> {
        let bytes: usize = writes.iter().map(|write| write.key.len() + write.value.len()).sum();
        if writes.len() > world::threshold(COPIED_VERSIONS) || bytes > COPIED_BYTES {
            return None;
        }
        writes.sort_by(|one, other| one.key.cmp(&other.key));
        Some(Batch(writes))
    }

    /// The space of each version that the commit supersedes.
    pub fn killed(&self) -> impl Iterator<Item = (Space, u64)> + '_ {
        let spaces = self.0.chunk_by(|one, next| Space::of(&one.key) == Space::of(&next.key));
        let counts = spaces.map(|writes| {
            let count = writes.iter().filter(|write| write.op != Op::Insert).count();
            (Space::of(&writes[0].key), count as u64)
        });
        counts.filter(|(_, count)| *count > 0)
    }

    /// The net effect on each key, stamped `as_of`.
    pub(crate) fn net(&self, as_of: u64) -> impl Iterator<Item = Entry<'_>> {
        self.0.chunk_by(|one, next| one.key == next.key).filter_map(move |writes| {
            let entries = writes.iter().zip(1..).map(|(write, stamp)| Entry {
                key: &write.key,
                stamp,
                op: write.op,
                value: write.value,
            });
            Some(Entry { stamp: as_of, ..Entry::net(entries)? })
        })
    }

    /// The first key in `range` at which the commit may leave a row.
    pub(crate) fn first_row_in(&self, range: &KeyRange) -> Option<Key> {
        let from_start = &self.0[self.0.partition_point(|write| write.key < range.start)..];
        let mut within = from_start.iter().take_while(|write| write.key < range.end);
        within.find(|write| write.op != Op::Delete).map(|write| write.key.clone())
    }
}
