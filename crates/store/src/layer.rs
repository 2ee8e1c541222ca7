//! Versions in memory, sorted by key.
//!
//! This is a two-level B-tree: a sorted list of sorted leaves, which is enough for a layer's
//! bounded size. Unlike `BTreeMap`, it compares key prefixes as integers, and inserts ascending
//! keys without a search.

use std::cmp::Ordering;

use smallvec::SmallVec;

use crate::chains::{Chains, VersionNo};
use crate::estimate::{Sorted, index_at};
use crate::version::Entry;
use crate::{KeyRange, Space, Version};

const LEAF_KEYS: usize = if cfg!(test) { 4 } else { 256 };
/// The estimated memory for each key. Leaves are between half full and full.
const BYTES_FOR_A_KEY: usize = size_of::<Node>() * 3 / 2;

/// The first 16 bytes of a key, padded with zeros. They cover the space and a whole `bigint` key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head([u64; 2]);

impl Head {
    #[inline]
    fn of(key: &[u8]) -> Head {
        let bytes = key.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..key.len()].copy_from_slice(key);
            padded
        });
        let number = u128::from_be_bytes(bytes);
        Head([(number >> 64) as u64, number as u64])
    }
}

#[derive(Clone, Copy)]
struct Node {
    head: Head,
    newest: VersionNo,
}

/// A sorted group of keys. A leaf is never empty.
struct Leaf {
    /// A copy of `nodes[0]`, so that a search of the list of leaves does not miss the CPU cache.
    first: Node,
    nodes: Vec<Node>,
}

/// The position of a key, or the position at which it would be inserted.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    leaf: usize,
    index: usize,
}

#[derive(Default)]
pub(crate) struct SortedVersions {
    chains: Chains,
    leaves: SmallVec<[Leaf; 1]>,
    keys: usize,
    /// The leaf that was last written to, where the next key most likely belongs.
    last_written_leaf: usize,
}

impl SortedVersions {
    /// Adds a version. Its stamp must be greater than that of every earlier version of its key.
    pub fn push(&mut self, entry: Entry<'_>) {
        match self.search(entry.key) {
            Ok(Place { leaf, index }) => {
                let node = &mut self.leaves[leaf].nodes[index];
                node.newest = self.chains.push(entry, Some(node.newest));
                self.last_written_leaf = leaf;
            }
            Err(place) => {
                let Place { leaf, index } = self.make_room(place);
                let node =
                    Node { head: Head::of(entry.key), newest: self.chains.push(entry, None) };
                self.last_written_leaf = leaf;
                self.keys += 1;
                match self.leaves.get_mut(leaf).filter(|leaf| leaf.nodes.len() < LEAF_KEYS) {
                    Some(leaf) => {
                        leaf.nodes.insert(index, node);
                        leaf.first = leaf.nodes[0];
                    }
                    None => {
                        self.last_written_leaf = self.leaves.len().min(leaf + 1);
                        let mut nodes = Vec::with_capacity(self.keys.clamp(4, LEAF_KEYS));
                        nodes.push(node);
                        self.leaves.insert(self.last_written_leaf, Leaf { first: node, nodes });
                    }
                }
            }
        }
    }

    /// Splits the leaf at `place` if it is full, and returns where the key now belongs. A leaf is
    /// not split while keys are being appended to it in order, because the caller then starts a new
    /// leaf.
    fn make_room(&mut self, place @ Place { leaf, index }: Place) -> Place {
        const HALF: usize = LEAF_KEYS / 2;
        let Some(Leaf { nodes, .. }) = self.leaves.get_mut(leaf) else { return place };
        if nodes.len() < LEAF_KEYS
            || index == LEAF_KEYS && self.chains.is_latest(nodes[index - 1].newest)
        {
            return place;
        }
        let nodes = nodes.split_off(HALF);
        self.leaves.insert(leaf + 1, Leaf { first: nodes[0], nodes });
        if index > HALF { Place { leaf: leaf + 1, index: index - HALF } } else { place }
    }

    #[inline]
    fn search(&self, key: &[u8]) -> Result<Place, Place> {
        let head = Head::of(key);
        let leaves = &self.leaves[..];
        let compare = |node: &Node| match node.head.cmp(&head) {
            Ordering::Equal => self.chains.entry(node.newest).key.cmp(key),
            unequal => unequal,
        };
        let starts_by_key = |leaf: &Leaf| compare(&leaf.first).is_le();
        let leaf = match leaves.get(self.last_written_leaf..).unwrap_or_default() {
            [] => return Err(Place::default()),
            [busy, later @ ..]
                if starts_by_key(busy) && !later.first().is_some_and(starts_by_key) =>
            {
                self.last_written_leaf
            }
            _ => leaves.partition_point(starts_by_key).saturating_sub(1),
        };
        let nodes = &leaves[leaf].nodes;
        let at = |index| Place { leaf, index };
        match nodes.last().is_some_and(|last| compare(last).is_lt()) {
            true => Err(at(nodes.len())),
            false => nodes.binary_search_by(compare).map(at).map_err(at),
        }
    }

    pub fn clear(&mut self) {
        self.chains.clear();
        self.leaves.clear();
        self.keys = 0;
        self.last_written_leaf = 0;
    }

    pub fn bytes(&self) -> usize {
        self.chains.bytes() + self.keys * BYTES_FOR_A_KEY
    }

    pub fn versions(&self) -> usize {
        self.chains.len()
    }

    #[inline]
    fn find(&self, key: &[u8]) -> Option<VersionNo> {
        self.search(key).ok().map(|Place { leaf, index }| self.leaves[leaf].nodes[index].newest)
    }

    #[inline]
    pub fn newest(&self, key: &[u8], up_to: u64) -> Option<Entry<'_>> {
        self.chains.up_to(self.find(key)?, up_to)
    }

    /// Iterates over the versions of `key`, newest first.
    #[inline]
    pub fn all_of<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        self.find(key).into_iter().flat_map(|newest| self.chains.from(newest))
    }

    /// The keys in `range`, a leaf at a time.
    fn leaves_in<'a>(
        &'a self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = &'a [Node]> + ExactSizeIterator + use<'a> {
        let [start, end] =
            [&range.start, &range.end].map(|key| self.search(key).unwrap_or_else(|it| it));
        let end = end.max(start);
        (start.leaf..self.leaves.len().min(end.leaf + 1)).map(move |leaf| {
            let nodes = &self.leaves[leaf].nodes[..];
            let nodes = if leaf == end.leaf { &nodes[..end.index] } else { nodes };
            if leaf == start.leaf { &nodes[start.index..] } else { nodes }
        })
    }

    fn range<'a>(
        &'a self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = VersionNo> + use<'a> {
        self.leaves_in(range).flatten().map(|node| node.newest)
    }

    /// Iterates over the keys in `range`, each with its newest version up to the stamp `up_to`, if
    /// it has one.
    pub fn newest_in<'a>(
        &'a self,
        range: &KeyRange,
        up_to: u64,
    ) -> impl DoubleEndedIterator<Item = (&'a [u8], Option<Entry<'a>>)> + use<'a> {
        let chains = &self.chains;
        self.range(range).map(move |newest| (chains.entry(newest).key, chains.up_to(newest, up_to)))
    }

    /// Iterates over the keys in `range`, each with all of its versions, newest first.
    pub fn all_in<'a>(
        &'a self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = (&'a [u8], impl Iterator<Item = Entry<'a>> + use<'a>)> + use<'a>
    {
        self.range(range).map(|newest| (self.chains.entry(newest).key, self.chains.from(newest)))
    }
}

impl Sorted for SortedVersions {
    fn count(&self, range: &KeyRange) -> wakeline_types::Result<f64> {
        let mut leaves = self.leaves_in(range);
        let at_ends: usize =
            [leaves.next(), leaves.next_back()].iter().flatten().map(|it| it.len()).sum();
        let between = leaves.len() * self.keys / self.leaves.len().max(1);
        Ok((at_ends + between) as f64)
    }

    fn sample(&self, space: Space, fraction: f64) -> wakeline_types::Result<Option<Version>> {
        let leaves = self.leaves_in(&KeyRange::with_prefix(space, &[]));
        let leaves: Vec<_> = leaves.filter(|nodes| !nodes.is_empty()).collect();
        Ok((!leaves.is_empty()).then(|| {
            let nodes = leaves[index_at(fraction, leaves.len())];
            self.chains.entry(nodes[index_at(fraction, nodes.len())].newest).to_version()
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::{Key, Op};

    #[test]
    fn keys_in_any_order_and_of_any_length_read_as_from_a_sorted_map() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut sorted, mut model) =
                (SortedVersions::default(), BTreeMap::<_, Vec<u64>>::new());
            // For some seeds the shared prefix is so long that the keys differ only beyond their
            // `Head`.
            let shared = vec![1; [1, 8, 14, 30][seed as usize % 4]];
            let key_of =
                |n: u16| [&shared, &n.to_be_bytes()[..], &[0; 2][..n as usize % 3]].concat();
            for stamp in 1..500 {
                let number = [stamp, 500 - stamp, rng.u16(..500), rng.u16(..3)][seed as usize / 10];
                let key = &key_of(number);
                let value = &vec![stamp as u8; stamp as usize];
                sorted.push(Entry { key, stamp: stamp.into(), op: Op::Update, value });
                model.entry(key.clone()).or_default().push(stamp.into());
            }
            for _ in 0..100 {
                let [start, end] = [0; 2].map(|_| key_of(rng.u16(..510)));
                let up_to = rng.u64(..500);
                let visible = |stamps: &Vec<u64>| stamps.iter().copied().rfind(|it| *it <= up_to);
                let range = KeyRange { start: Key::new(&start), end: Key::new(&end) };
                let stamp_of = |entry: Entry<'_>| {
                    assert_eq!(entry.value, vec![entry.stamp as u8; entry.stamp as usize]);
                    entry.stamp
                };
                let within = model.iter().filter(|(key, _)| (&start..&end).contains(key));
                let found =
                    sorted.newest_in(&range, up_to).map(|(key, it)| (key, it.map(stamp_of)));
                assert!(found.rev().eq(within.map(|(key, all)| (&key[..], visible(all))).rev()));
                let (key, stamps) = rng.choice(&model).unwrap();
                assert_eq!(sorted.newest(key, up_to).map(stamp_of), visible(stamps), "seed {seed}");
                assert!(sorted.all_of(key).map(stamp_of).eq(stamps.iter().rev().copied()));
            }
            assert!(sorted.leaves.len() <= 1 + model.len() * 2 / LEAF_KEYS, "seed {seed}");
        }
    }
}
