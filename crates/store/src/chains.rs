//! The bytes of versions in memory, each linked to the earlier ones of its key.
//!
//! Nothing is freed or moved until all of it is, so a version costs no allocation of its own.

use smallvec::SmallVec;

use crate::Op;
use crate::version::Entry;

/// Blocks double in size, so that a transaction of one row takes little.
const FIRST_BLOCK_BYTES: usize = 512;
const BLOCK_BYTES: usize = 64 << 10;

/// A version's place in the order in which they were added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct VersionNo(u32);

struct Link {
    stamp: u64,
    op: Op,
    /// Where its key lies, followed by its value.
    block: u32,
    start: u32,
    key_bytes: u32,
    value_bytes: u32,
    /// How many versions its key had before. The first is its own `earlier` and `leap`.
    depth: u32,
    earlier: VersionNo,
    /// Leaps span 1, 3, 7, 15... versions, so an old snapshot of a busy row takes log(n) steps.
    leap: VersionNo,
}

#[derive(Default)]
pub(crate) struct Chains {
    links: Vec<Link>,
    blocks: SmallVec<[Vec<u8>; 1]>,
    /// Of the blocks before the last, with the room that they were left with.
    closed_bytes: usize,
    /// Empty blocks of the full size.
    spare: Vec<Vec<u8>>,
}

impl Chains {
    pub fn len(&self) -> usize {
        self.links.len()
    }

    pub fn bytes(&self) -> usize {
        self.closed_bytes + self.blocks.last().map_or(0, Vec::len) + size_of_val(&self.links[..])
    }

    /// Keeps the room, which the allocator would hand back to the kernel, to be faulted in again.
    pub fn clear(&mut self) {
        self.spare.extend(self.blocks.drain(..).filter(|block| block.capacity() == BLOCK_BYTES));
        self.spare.iter_mut().for_each(Vec::clear);
        self.links.clear();
        self.closed_bytes = 0;
    }

    pub fn is_latest(&self, version: VersionNo) -> bool {
        version.0 as usize + 1 == self.links.len()
    }

    pub fn push(&mut self, entry: Entry<'_>, earlier: Option<VersionNo>) -> VersionNo {
        let number = VersionNo(self.links.len() as u32);
        let (depth, leap) = earlier.map_or((0, number), |earlier| self.after(earlier));
        let block = self.block_for(entry.key.len() + entry.value.len());
        let start = block.len() as u32;
        block.extend_from_slice(entry.key);
        block.extend_from_slice(entry.value);
        self.links.push(Link {
            stamp: entry.stamp,
            op: entry.op,
            block: self.blocks.len() as u32 - 1,
            start,
            key_bytes: entry.key.len() as u32,
            value_bytes: entry.value.len() as u32,
            depth,
            earlier: earlier.unwrap_or(number),
            leap,
        });
        number
    }

    /// The depth and the leap of the version that follows `earlier`.
    fn after(&self, earlier: VersionNo) -> (u32, VersionNo) {
        let near = self.link(earlier);
        let middle = self.link(near.leap);
        let are_alike = near.depth - middle.depth == middle.depth - self.link(middle.leap).depth;
        (near.depth + 1, if are_alike { middle.leap } else { earlier })
    }

    fn block_for(&mut self, bytes: usize) -> &mut Vec<u8> {
        let (used, capacity) = self.blocks.last().map_or((0, 0), |it| (it.len(), it.capacity()));
        if used + bytes > capacity {
            self.closed_bytes += capacity;
            let usual = self.closed_bytes.clamp(FIRST_BLOCK_BYTES, BLOCK_BYTES);
            self.blocks.push(match bytes > BLOCK_BYTES / 4 {
                // It would leave much of a block empty, and so gets one of its own size.
                true => Vec::with_capacity(bytes),
                false => self.spare.pop().unwrap_or_else(|| Vec::with_capacity(usual.max(bytes))),
            });
        }
        self.blocks.last_mut().expect("a key is never empty")
    }

    #[inline]
    fn link(&self, version: VersionNo) -> &Link {
        &self.links[version.0 as usize]
    }

    #[inline]
    pub fn entry(&self, version: VersionNo) -> Entry<'_> {
        let Link { stamp, op, block, start, key_bytes, value_bytes, .. } = *self.link(version);
        let (key, rest) =
            self.blocks[block as usize][start as usize..].split_at(key_bytes as usize);
        Entry { key, stamp, op, value: &rest[..value_bytes as usize] }
    }

    /// `newest` and the earlier versions of its key.
    #[inline]
    pub fn from(&self, newest: VersionNo) -> impl Iterator<Item = Entry<'_>> {
        let earlier = |later: &VersionNo| Some(self.link(*later).earlier).filter(|it| it != later);
        std::iter::successors(Some(newest), earlier).map(|version| self.entry(version))
    }

    /// The first of those whose stamp is no more than `stamp`.
    pub fn up_to(&self, mut version: VersionNo, stamp: u64) -> Option<Entry<'_>> {
        loop {
            let link = self.link(version);
            version = match link.depth {
                _ if link.stamp <= stamp => return Some(self.entry(version)),
                0 => return None,
                _ if self.link(link.leap).stamp > stamp => link.leap,
                _ => link.earlier,
            };
        }
    }
}
