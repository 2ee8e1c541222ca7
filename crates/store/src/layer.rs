//! Versions in memory, sorted by key.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use smallvec::SmallVec;

use crate::version::Entry;
use crate::{Key, KeyRange, Op};

/// What the tree and the allocator spend on a version, beyond its key and value.
const OVERHEAD_BYTES: usize = 144;

struct Slot {
    stamp: u64,
    op: Op,
    value: Box<[u8]>,
}

/// Oldest first.
type Slots = SmallVec<[Slot; 1]>;

#[derive(Default)]
pub(crate) struct Sorted {
    keys: BTreeMap<Key, Slots>,
    bytes: usize,
    versions: usize,
}

fn entry<'a>(key: &'a Key, slot: &'a Slot) -> Entry<'a> {
    Entry { key, stamp: slot.stamp, op: slot.op, value: &slot.value }
}

fn newest_up_to<'a>(key: &'a Key, slots: &'a Slots, stamp: u64) -> Option<Entry<'a>> {
    let visible = slots.partition_point(|slot| slot.stamp <= stamp);
    slots[..visible].last().map(|slot| entry(key, slot))
}

impl Sorted {
    /// `stamp` must be above every earlier one for this key.
    pub fn push(&mut self, key: Key, stamp: u64, op: Op, value: &[u8]) {
        self.bytes += OVERHEAD_BYTES + key.len() + value.len();
        self.versions += 1;
        self.keys.entry(key).or_default().push(Slot { stamp, op, value: value.into() });
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn versions(&self) -> usize {
        self.versions
    }

    pub fn newest(&self, key: &[u8], up_to: u64) -> Option<Entry<'_>> {
        self.keys.get_key_value(key).and_then(|(key, slots)| newest_up_to(key, slots, up_to))
    }

    pub fn all_of<'a>(
        &'a self,
        key: &[u8],
    ) -> impl DoubleEndedIterator<Item = Entry<'a>> + use<'a> {
        let found = self.keys.get_key_value(key).into_iter();
        found.flat_map(|(key, slots)| slots.iter().map(move |slot| entry(key, slot)))
    }

    fn range<'a>(&'a self, range: &KeyRange) -> std::collections::btree_map::Range<'a, Key, Slots> {
        self.keys.range::<Key, _>((Included(&range.start), Excluded(&range.end)))
    }

    /// For each key, its newest version up to a stamp, if it has one.
    pub fn newest_in<'a>(
        &'a self,
        range: &KeyRange,
        up_to: u64,
    ) -> impl DoubleEndedIterator<Item = (&'a [u8], Option<Entry<'a>>)> + use<'a> {
        self.range(range).map(move |(key, slots)| (&key[..], newest_up_to(key, slots, up_to)))
    }

    pub fn all_in<'a>(
        &'a self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = Entry<'a>> + use<'a> {
        self.range(range).flat_map(|(key, slots)| slots.iter().map(move |slot| entry(key, slot)))
    }
}
