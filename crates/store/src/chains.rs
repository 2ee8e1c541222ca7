//! An arena of row versions in memory. Each version links to the earlier versions of its key.
//!
//! Nothing is freed or moved until the whole arena is cleared, so a version needs no allocation of
//! its own.

use smallvec::SmallVec;

use crate::Op;
use crate::version::Entry;

/// Blocks start at this size and double, so that a transaction of one row takes little memory.
const FIRST_BLOCK_BYTES: usize = 512;
const BLOCK_BYTES: usize = 64 << 10;

/// The index of a version, counted in the order of insertion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct VersionNo(u32);

struct ChainNode {
    stamp: u64,
    op: Op,
    /// The block and the offset at which the key is stored. The value follows the key.
    block: u32,
    start: u32,
    key_bytes: u32,
    value_bytes: u32,
    /// The number of earlier versions of the key. At depth 0, `earlier` and `skip` point to this
    /// node itself.
    depth: u32,
    earlier: VersionNo,
    /// A shortcut back over 1, 3, 7, 15, ... versions. With it, an old snapshot finds its version
    /// of a frequently updated row in O(log n) steps.
    skip: VersionNo,
}

#[derive(Default)]
pub(crate) struct Chains {
    nodes: Vec<ChainNode>,
    blocks: SmallVec<[Vec<u8>; 1]>,
    /// The capacity of all blocks but the last, including their unused space.
    closed_bytes: usize,
    /// Empty blocks of the full size.
    spare: Vec<Vec<u8>>,
}

impl Chains {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn bytes(&self) -> usize {
        self.closed_bytes + self.blocks.last().map_or(0, Vec::len) + size_of_val(&self.nodes[..])
    }

    /// Removes every version, but keeps the full-size blocks for reuse. If they were freed, the
    /// allocator would return them to the kernel, and their pages would have to be faulted in
    /// again.
    pub fn clear(&mut self) {
        self.spare.extend(self.blocks.drain(..).filter(|block| block.capacity() == BLOCK_BYTES));
        for block in &mut self.spare {
            block.clear();
        }
        self.nodes.clear();
        self.closed_bytes = 0;
    }

    pub fn is_latest(&self, version: VersionNo) -> bool {
        version.0 as usize + 1 == self.nodes.len()
    }

    pub fn push(&mut self, entry: Entry<'_>, earlier: Option<VersionNo>) -> VersionNo {
        let number = VersionNo(self.nodes.len() as u32);
        let (depth, skip) = earlier.map_or((0, number), |earlier| self.after(earlier));
        let block = self.block_for(entry.key.len() + entry.value.len());
        let start = block.len() as u32;
        block.extend_from_slice(entry.key);
        block.extend_from_slice(entry.value);
        self.nodes.push(ChainNode {
            stamp: entry.stamp,
            op: entry.op,
            block: self.blocks.len() as u32 - 1,
            start,
            key_bytes: entry.key.len() as u32,
            value_bytes: entry.value.len() as u32,
            depth,
            earlier: earlier.unwrap_or(number),
            skip,
        });
        number
    }

    /// Computes the depth and the skip pointer of a new version that follows `earlier`. If the two
    /// skips that lead back from `earlier` have the same length, the new skip spans both.
    fn after(&self, earlier: VersionNo) -> (u32, VersionNo) {
        let near = self.node(earlier);
        let middle = self.node(near.skip);
        let equal_skips = near.depth - middle.depth == middle.depth - self.node(middle.skip).depth;
        (near.depth + 1, if equal_skips { middle.skip } else { earlier })
    }

    fn block_for(&mut self, bytes: usize) -> &mut Vec<u8> {
        let (used, capacity) =
            self.blocks.last().map_or((0, 0), |last| (last.len(), last.capacity()));
        if used + bytes > capacity {
            self.closed_bytes += capacity;
            let usual = self.closed_bytes.clamp(FIRST_BLOCK_BYTES, BLOCK_BYTES);
            self.blocks.push(match bytes > BLOCK_BYTES / 4 {
                // A large entry gets a block of its own size, because it could leave much of a
                // normal block empty.
                true => Vec::with_capacity(bytes),
                false => self.spare.pop().unwrap_or_else(|| Vec::with_capacity(usual.max(bytes))),
            });
        }
        self.blocks.last_mut().expect("a key is never empty")
    }

    #[inline]
    fn node(&self, version: VersionNo) -> &ChainNode {
        &self.nodes[version.0 as usize]
    }

    #[inline]
    pub fn entry(&self, version: VersionNo) -> Entry<'_> {
        let ChainNode { stamp, op, block, start, key_bytes, value_bytes, .. } = *self.node(version);
        let (key, rest) =
            self.blocks[block as usize][start as usize..].split_at(key_bytes as usize);
        Entry { key, stamp, op, value: &rest[..value_bytes as usize] }
    }

    /// Iterates over `newest` and then the earlier versions of its key.
    #[inline]
    pub fn from(&self, newest: VersionNo) -> impl Iterator<Item = Entry<'_>> {
        let earlier = |later: &VersionNo| Some(self.node(*later).earlier).filter(|it| it != later);
        std::iter::successors(Some(newest), earlier).map(|version| self.entry(version))
    }

    /// Finds the newest version whose stamp is at most `stamp`, searching back from `version`.
    pub fn up_to(&self, mut version: VersionNo, stamp: u64) -> Option<Entry<'_>> {
        loop {
            let node = self.node(version);
            version = match node.depth {
                _ if node.stamp <= stamp => return Some(self.entry(version)),
                0 => return None,
                _ if self.node(node.skip).stamp > stamp => node.skip,
                _ => node.earlier,
            };
        }
    }
}
