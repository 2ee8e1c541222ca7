//! Versions in memory, sorted by key.
//!
//! The keys are in sorted leaves under one sorted list, which is enough for a layer's bounded size.
//! Unlike `BTreeMap`, that compares integers and not bytes, and takes ascending keys with no search.

use std::cmp::Ordering;

use smallvec::SmallVec;

use crate::KeyRange;
use crate::chains::{Chains, VersionNo};
use crate::version::Entry;

const LEAF_KEYS: usize = if cfg!(test) { 4 } else { 256 };
/// A leaf is between half full and full.
const BYTES_FOR_A_KEY: usize = size_of::<Node>() * 3 / 2;

/// A key's first bytes, padded with zeros: its space, and all of a `bigint`.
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

/// Never empty.
struct Leaf {
    /// Its first key, where a search of the list finds it without a cache miss.
    first: Node,
    nodes: Vec<Node>,
}

/// Where a key is, or would go.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    leaf: usize,
    index: usize,
}

#[derive(Default)]
pub(crate) struct Sorted {
    chains: Chains,
    leaves: SmallVec<[Leaf; 1]>,
    keys: usize,
    /// The leaf that was last written to, where the next key most likely belongs.
    busy_leaf: usize,
}

impl Sorted {
    /// Its stamp must be above every earlier one for its key.
    pub fn push(&mut self, entry: Entry<'_>) {
        match self.search(entry.key) {
            Ok(Place { leaf, index }) => {
                let node = &mut self.leaves[leaf].nodes[index];
                node.newest = self.chains.push(entry, Some(node.newest));
                self.busy_leaf = leaf;
            }
            Err(place) => {
                let Place { leaf, index } = self.make_room(place);
                let node =
                    Node { head: Head::of(entry.key), newest: self.chains.push(entry, None) };
                (self.busy_leaf, self.keys) = (leaf, self.keys + 1);
                match self.leaves.get_mut(leaf).filter(|leaf| leaf.nodes.len() < LEAF_KEYS) {
                    Some(leaf) => {
                        leaf.nodes.insert(index, node);
                        leaf.first = leaf.nodes[0];
                    }
                    None => {
                        self.busy_leaf = self.leaves.len().min(leaf + 1);
                        let mut nodes = Vec::with_capacity(self.keys.clamp(4, LEAF_KEYS));
                        nodes.push(node);
                        self.leaves.insert(self.busy_leaf, Leaf { first: node, nodes });
                    }
                }
            }
        }
    }

    /// Halves a full leaf, unless keys are being added in order at its end: then they start a new one.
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
        let (head, leaves) = (Head::of(key), &self.leaves[..]);
        let compare = |node: &Node| match node.head.cmp(&head) {
            Ordering::Equal => self.chains.entry(node.newest).key.cmp(key),
            unequal => unequal,
        };
        let starts_by_key = |leaf: &Leaf| compare(&leaf.first).is_le();
        let leaf = match leaves.get(self.busy_leaf..).unwrap_or_default() {
            [] => return Err(Place::default()),
            [busy, later @ ..]
                if starts_by_key(busy) && !later.first().is_some_and(starts_by_key) =>
            {
                self.busy_leaf
            }
            _ => leaves.partition_point(starts_by_key).saturating_sub(1),
        };
        let (nodes, at) = (&leaves[leaf].nodes, |index| Place { leaf, index });
        match nodes.last().is_some_and(|last| compare(last).is_lt()) {
            true => Err(at(nodes.len())),
            false => nodes.binary_search_by(compare).map(at).map_err(at),
        }
    }

    pub fn clear(&mut self) {
        self.chains.clear();
        self.leaves.clear();
        (self.keys, self.busy_leaf) = (0, 0);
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

    /// Newest first.
    #[inline]
    pub fn all_of<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        self.find(key).into_iter().flat_map(|newest| self.chains.from(newest))
    }

    fn range<'a>(
        &'a self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = VersionNo> + use<'a> {
        let [start, end] =
            [&range.start, &range.end].map(|key| self.search(key).unwrap_or_else(|it| it));
        let end = end.max(start);
        let leaves = (start.leaf..self.leaves.len().min(end.leaf + 1)).flat_map(move |leaf| {
            let nodes = &self.leaves[leaf].nodes[..];
            let nodes = if leaf == end.leaf { &nodes[..end.index] } else { nodes };
            if leaf == start.leaf { &nodes[start.index..] } else { nodes }
        });
        leaves.map(|node| node.newest)
    }

    /// For each key, its newest version up to a stamp, if it has one.
    pub fn newest_in<'a>(
        &'a self,
        range: &KeyRange,
        up_to: u64,
    ) -> impl DoubleEndedIterator<Item = (&'a [u8], Option<Entry<'a>>)> + use<'a> {
        let chains = &self.chains;
        self.range(range).map(move |newest| (chains.entry(newest).key, chains.up_to(newest, up_to)))
    }

    /// Each key, with its versions from the newest.
    pub fn all_in<'a>(
        &'a self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = (&'a [u8], impl Iterator<Item = Entry<'a>> + use<'a>)> + use<'a>
    {
        self.range(range).map(|newest| (self.chains.entry(newest).key, self.chains.from(newest)))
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
            let mut dice = fastrand::Rng::with_seed(seed);
            let (mut sorted, mut model) = (Sorted::default(), BTreeMap::<_, Vec<u64>>::new());
            // Long enough, in some runs, that only the bytes past the head tell keys apart.
            let shared = vec![1; [1, 8, 14, 30][seed as usize % 4]];
            let key_of =
                |n: u16| [&shared, &n.to_be_bytes()[..], &[0; 2][..n as usize % 3]].concat();
            for stamp in 1..500 {
                let number =
                    [stamp, 500 - stamp, dice.u16(..500), dice.u16(..3)][seed as usize / 10];
                let (key, value) = (&key_of(number), &vec![stamp as u8; stamp as usize]);
                sorted.push(Entry { key, stamp: stamp.into(), op: Op::Update, value });
                model.entry(key.clone()).or_default().push(stamp.into());
            }
            for _ in 0..100 {
                let ([start, end], up_to) =
                    ([0; 2].map(|_| key_of(dice.u16(..510))), dice.u64(..500));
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
                let (key, stamps) = dice.choice(&model).unwrap();
                assert_eq!(sorted.newest(key, up_to).map(stamp_of), visible(stamps), "seed {seed}");
                assert!(sorted.all_of(key).map(stamp_of).eq(stamps.iter().rev().copied()));
            }
            assert!(sorted.leaves.len() <= 1 + model.len() * 2 / LEAF_KEYS, "seed {seed}");
        }
    }
}
