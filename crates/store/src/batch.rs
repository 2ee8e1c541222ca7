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

pub struct Batch<'a> {
    /// These are in key order, and those of one key in the order in which they were made.
    writes: Vec<Write<'a>>,
    /// Whether it is known that no key is written twice.
    has_distinct_keys: bool,
}

impl<'a> Batch<'a> {
    /// Takes `writes` in the order in which they were made. Returns `None` if they are too large
    /// to be copied into the shared layer.
    pub fn new(mut writes: Vec<Write<'a>>) -> Option<Batch<'a>> {
        let bytes: usize = writes.iter().map(|write| write.key.len() + write.value.len()).sum();
        if writes.len() > world::threshold(COPIED_VERSIONS) || bytes > COPIED_BYTES {
            return None;
        }
        let has_distinct_keys = writes.is_sorted_by(|one, next| one.key < next.key);
        if !has_distinct_keys {
            writes.sort_by(|one, other| one.key.cmp(&other.key));
        }
        Some(Batch { writes, has_distinct_keys })
    }

    /// The space of each version that the commit supersedes.
    pub fn killed(&self) -> impl Iterator<Item = (Space, u64)> + '_ {
        let killers = self.writes.iter().filter(|write| write.op != Op::Insert);
        let mut spaces = killers.map(|write| write.key.space()).peekable();
        std::iter::from_fn(move || {
            let space = spaces.next()?;
            Some((space, 1 + std::iter::from_fn(|| spaces.next_if_eq(&space)).count() as u64))
        })
    }

    /// The net effect on each key, stamped `as_of`.
    pub(crate) fn net(&self, as_of: u64) -> impl Iterator<Item = Entry<'_>> {
        let keys = self.writes.chunk_by(|one, next| !self.has_distinct_keys && one.key == next.key);
        keys.filter_map(move |writes| {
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
        let from_start =
            &self.writes[self.writes.partition_point(|write| write.key < range.start)..];
        let mut within = from_start.iter().take_while(|write| write.key < range.end);
        within.find(|write| write.op != Op::Delete).map(|write| write.key.clone())
    }
}
