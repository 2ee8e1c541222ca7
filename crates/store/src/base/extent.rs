//! Extents and runs. An extent is a stretch of a file that holds sorted versions of one space, and
//! never changes. A run is a list of extents whose keys ascend.
//!
//! An extent is a tree of three levels of blocks. The root lists the sections. A section lists up
//! to 128 leaves, and has a Bloom filter of their keys. So a lookup reads at most three small
//! blocks, and no index has to fit in memory.

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};

use wakeline_types::{CommitNo, Result, world};

use super::block::{Block, BlockBuilder, BlockRef, Position, shared_prefix};
use super::files::{DataFile, Files};
use crate::filter::{self, Fingerprint};
use crate::version::Entry;
use crate::{Key, Op};

/// A lookup decompresses a whole leaf, so leaves are small.
const LEAF_BYTES: usize = if cfg!(test) { 64 } else { 4 << 10 };
/// A version of at least this size is large, and has a leaf to itself. Its neighbours can then be
/// read without it, and its size can be learnt from the index.
pub(super) const LARGE_BYTES: usize = 2 * LEAF_BYTES;
const SECTION_LEAVES: u32 = if cfg!(test) { 3 } else { 128 };
/// A section of long keys ends early, at this size, once it has an eighth of its leaves.
const SECTION_BYTES: usize = 64 << 10;
/// An extent is built in memory and then written and synced at once. This bounds that memory, and
/// how long the log's syncs queue behind it.
const EXTENT_BYTES: usize = if cfg!(test) { 1 << 10 } else { 16 << 20 };

/// The size before compression at which an extent is full.
pub(super) fn full_bytes() -> u64 {
    world::threshold(EXTENT_BYTES) as u64
}

/// The versions in an extent that supersede another which is still stored. Each stands for one dead
/// version, which can go once the horizon reaches its commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Garbage {
    pub versions: u64,
    pub oldest: CommitNo,
    pub newest: CommitNo,
    /// How many of them are deletions, which go too.
    pub deletions: u64,
    /// The size of the dead versions that are large. The others are counted only by their number.
    pub large_bytes: u64,
}

impl Garbage {
    fn add(&mut self, entry: Entry<'_>) {
        let commit = CommitNo(entry.stamp);
        self.oldest = if self.versions == 0 { commit } else { self.oldest.min(commit) };
        self.newest = self.newest.max(commit);
        self.versions += 1;
        self.deletions += u64::from(entry.op == Op::Delete);
    }

    pub fn has_any_due(self, horizon: CommitNo) -> bool {
        self.versions > 0 && self.oldest <= horizon
    }

    /// Estimates the part that `horizon` frees, taking the commits to be evenly spread.
    pub fn due(self, horizon: CommitNo) -> Garbage {
        if !self.has_any_due(horizon) {
            return Garbage::default();
        }
        let newest = horizon.min(self.newest);
        let span = |last: CommitNo| last.0 - self.oldest.0 + 1;
        let [versions, deletions, large_bytes] = [self.versions, self.deletions, self.large_bytes]
            .map(|count| share(count, span(newest), span(self.newest)));
        Garbage { versions, oldest: self.oldest, newest, deletions, large_bytes }
    }
}

/// `amount` times `part` over `whole`.
pub(super) fn share(amount: u64, part: u64, whole: u64) -> u64 {
    (u128::from(amount) * u128::from(part) / u128::from(whole.max(1))) as u64
}

/// What the manifest says of an extent's contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Summary {
    pub first_key: Key,
    pub last_key: Key,
    /// The versions of one key may continue in the next extent, so the key alone is no bound.
    pub last_stamp: u64,
    pub versions: u64,
    pub plain_bytes: u64,
    /// The part of `plain_bytes` that is in large versions.
    pub large_bytes: u64,
    pub garbage: Garbage,
    /// The root is the extent's last block.
    pub root: BlockRef,
}

impl Summary {
    pub fn last(&self) -> Position<'_> {
        (&self.last_key, Reverse(self.last_stamp))
    }

    pub fn stored_bytes(&self) -> u64 {
        u64::from(self.root.offset) + u64::from(self.root.stored_bytes)
    }
}

pub(super) struct Extent {
    pub file: Arc<DataFile>,
    pub offset: u64,
    pub summary: Summary,
    /// It is set at the first lookup.
    pub root: OnceLock<Arc<Block>>,
}

impl Extent {
    pub fn new(file: Arc<DataFile>, offset: u64, summary: Summary) -> Arc<Extent> {
        Arc::new(Extent { file, offset, summary, root: OnceLock::new() })
    }
}

/// A run is never empty. Runs are told apart by their address.
pub(super) type Run = Arc<[Arc<Extent>]>;

/// The one leaf of a run that can hold a version.
pub(super) struct FoundLeaf<'r> {
    pub extent: &'r Extent,
    pub leaf: BlockRef,
    section: Arc<Block>,
    section_offset: u32,
}

impl FoundLeaf<'_> {
    /// The leaf as it is stored, if its section carries it.
    pub fn carried(&self) -> Option<&[u8]> {
        let distance = self.section_offset.checked_sub(self.leaf.offset)?;
        let start = self.section.leaves.len().checked_sub(distance as usize)?;
        self.section.leaves[start..].get(..self.leaf.stored_bytes as usize)
    }
}

/// One search for a key, through any number of runs.
pub(super) struct Lookup<'a> {
    files: &'a Files,
    target: Position<'a>,
    fingerprint: Option<Fingerprint>,
}

impl<'a> Lookup<'a> {
    /// It looks for the newest version up to the commit `up_to`.
    pub fn new(files: &'a Files, key: &'a [u8], up_to: CommitNo) -> Lookup<'a> {
        Lookup { files, target: (key, Reverse(up_to.0)), fingerprint: None }
    }

    /// Returns `None` if the key is surely not in `run`.
    pub fn leaf_in<'r>(&mut self, run: &'r Run) -> Result<Option<FoundLeaf<'r>>> {
        let target @ (key, _) = self.target;
        let extent = run.get(run.partition_point(|extent| extent.summary.last() < target));
        let Some(extent) = extent.filter(|extent| *extent.summary.first_key <= *key) else {
            return Ok(None);
        };
        let child = |parent: &Block| parent.child(parent.seek(target).min(parent.len() - 1));
        let root = self.files.root(extent)?;
        let place = child(&root)?;
        let section = self.files.section(extent, place)?;
        let fingerprint = self.fingerprint.get_or_insert_with(|| Fingerprint::of(key));
        if !fingerprint.may_be_in(section.filter()) {
            return Ok(None);
        }
        let leaf = child(&section)?;
        Ok(Some(FoundLeaf { extent, leaf, section, section_offset: place.offset }))
    }

    /// Passes the version to `take`, if one of `runs` has it.
    pub fn find<T>(mut self, runs: &[Run], take: impl Fn(Entry<'_>) -> T) -> Result<Option<T>> {
        for run in runs {
            if let Some(leaf) = self.leaf_in(run)?
                && let Some(found) = self.files.search_leaf(&leaf, self.target, &take)?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

#[derive(Default)]
pub(super) struct ExtentBuilder {
    stored: Vec<u8>,
    leaf: BlockBuilder,
    section: BlockBuilder,
    root: BlockBuilder,
    /// Of the keys in the current section.
    fingerprints: Vec<Fingerprint>,
    first_key: Option<Key>,
    versions: u64,
    plain_bytes: u64,
    large_bytes: u64,
    garbage: Garbage,
}

fn index_entry(parent: &mut BlockBuilder, (key, Reverse(stamp)): Position<'_>, child: BlockRef) {
    let mut value = Vec::with_capacity(16);
    child.encode(&mut value);
    parent.push(Entry { key, stamp, op: Op::Insert, value: &value });
}

impl ExtentBuilder {
    /// Adds a version, which must come after all earlier ones.
    pub fn push(&mut self, entry: Entry<'_>, supersedes: bool) {
        match self.first_key {
            None => self.first_key = Some(Key::new(entry.key)),
            Some(_) => {
                let position = (entry.key, Reverse(entry.stamp));
                assert!(self.leaf.last() < position, "versions are stored in order");
            }
        }
        let bytes = entry.bytes();
        let is_large = bytes >= LARGE_BYTES;
        if self.leaf.bytes() >= if is_large { 1 } else { world::threshold(LEAF_BYTES) } {
            self.finish_leaf(Some(entry.key));
        }
        self.leaf.push(entry);
        self.fingerprints.push(Fingerprint::of(entry.key));
        self.versions += 1;
        self.plain_bytes += bytes as u64;
        self.large_bytes += if is_large { bytes as u64 } else { 0 };
        if supersedes {
            self.garbage.add(entry);
        }
    }

    /// Notes that a version which has been pushed supersedes a large one of this size.
    pub fn note_large_garbage(&mut self, bytes: u64) {
        self.garbage.large_bytes += bytes;
    }

    pub fn is_full(&self) -> bool {
        self.plain_bytes >= full_bytes()
    }

    fn finish_leaf(&mut self, next_key: Option<&[u8]>) {
        let leaf = self.leaf.finish(&[], &mut self.stored);
        let last = self.leaf.last();
        // A proper prefix of the next key separates the two leaves as well as the whole last key
        // does, and keeps the index small when keys are long. It is never itself a key.
        let prefix = next_key.and_then(|next| {
            let length = shared_prefix(last.0, next) + 1;
            (length < next.len()).then(|| (&next[..length], Reverse(0)))
        });
        index_entry(&mut self.section, prefix.unwrap_or(last), leaf);
        let leaves = self.section.entries();
        let is_bulky = self.section.bytes() >= SECTION_BYTES && leaves > SECTION_LEAVES / 8;
        if next_key.is_none() || leaves == SECTION_LEAVES || is_bulky {
            self.fingerprints.dedup();
            let section = self.section.finish(&filter::build(&self.fingerprints), &mut self.stored);
            self.fingerprints.clear();
            index_entry(&mut self.root, self.section.last(), section);
        }
    }

    /// Returns the extent's bytes and its summary, unless it is empty, and begins another.
    pub fn finish(&mut self) -> Option<(Vec<u8>, Summary)> {
        let first_key = self.first_key.take()?;
        self.finish_leaf(None);
        let root = self.root.finish(&[], &mut self.stored);
        let ExtentBuilder { stored, leaf, versions, plain_bytes, large_bytes, garbage, .. } =
            std::mem::take(self);
        let (last_key, Reverse(last_stamp)) = leaf.last();
        let last_key = Key::new(last_key);
        let summary = Summary {
            first_key,
            last_key,
            last_stamp,
            versions,
            plain_bytes,
            large_bytes,
            garbage,
            root,
        };
        Some((stored, summary))
    }
}
