//! Blocks: the unit in which the base is checksummed, compressed and cached.
//!
//! A block is a list of entries, sorted by key and then from newest to oldest. In a leaf, an entry
//! is a version of a row. In an index block, an entry stands for a child block: its key and stamp
//! are at or after the child's last, and its value is the child's [`BlockRef`].

use std::cmp::Reverse;
use std::sync::OnceLock;

use wakeline_types::checksum::crc32c;
use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::{Error, Result};

use crate::copies::{Slot, Span, Stretch, part};
use crate::version::Entry;
use crate::{Key, Op};

/// A block is stored compressed only if that saves at least this fraction of it.
const WORTHWHILE_SAVING: usize = 8;
const TRAILER_BYTES: usize = 8;

/// A place in the order of the base: by key, and then from newest to oldest.
pub(super) type Position<'a> = (&'a [u8], Reverse<u64>);

/// Where a block is, and what it must hold. The checksum is kept by whoever refers to the block, so
/// a block that is intact but in the wrong place or file is detected too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BlockRef {
    /// Counted from the start of the block's extent.
    pub offset: u32,
    pub stored_bytes: u32,
    /// The length before compression. It equals `stored_bytes` if the block is not compressed.
    pub plain_bytes: u32,
    pub checksum: u32,
}

impl BlockRef {
    /// Appends `plain` to `out`, compressed if that pays.
    pub fn store(plain: &[u8], out: &mut Vec<u8>) -> BlockRef {
        let offset = out.len();
        out.resize(offset + plain.len() - plain.len().div_ceil(WORTHWHILE_SAVING), 0);
        // LZ4 gives up once its output would not fit.
        match lz4::block::compress_to_buffer(plain, None, false, &mut out[offset..]) {
            Ok(compressed) => out.truncate(offset + compressed),
            Err(_) => {
                out.truncate(offset);
                out.extend_from_slice(plain);
            }
        }
        let narrow = |bytes: usize| u32::try_from(bytes).expect("rows and extents are limited");
        BlockRef {
            offset: narrow(offset),
            stored_bytes: narrow(out.len() - offset),
            plain_bytes: narrow(plain.len()),
            checksum: crc32c(&out[offset..]),
        }
    }

    pub fn is_compressed(self) -> bool {
        self.stored_bytes != self.plain_bytes
    }

    /// Verifies what [`store`](Self::store) appended. If that is compressed, it fills `plain`.
    pub fn load(self, stored: &[u8], plain: &mut [u8]) -> Result<()> {
        if crc32c(stored) != self.checksum {
            return Err(Error::corrupt("its checksum does not match"));
        }
        let length = i32::try_from(plain.len()).ok();
        let mut decompress = || lz4::block::decompress_to_buffer(stored, length, plain).ok();
        if self.is_compressed() && decompress() != Some(self.plain_bytes as usize) {
            return Err(Error::corrupt("it cannot be decompressed"));
        }
        Ok(())
    }

    pub fn encode(self, out: &mut Vec<u8>) {
        for number in [self.offset, self.stored_bytes, self.plain_bytes] {
            put_varint(out, number.into());
        }
        out.extend_from_slice(&self.checksum.to_le_bytes());
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<BlockRef> {
        Ok(BlockRef {
            offset: input.number()?,
            stored_bytes: input.number()?,
            plain_bytes: input.number()?,
            checksum: u32::from_le_bytes(input.array()?),
        })
    }
}

pub(super) fn shared_prefix(one: &[u8], other: &[u8]) -> usize {
    std::iter::zip(one, other).take_while(|(one, other)| one == other).count()
}

#[derive(Default)]
pub(super) struct BlockBuilder {
    bytes: Vec<u8>,
    entries: u32,
    /// What the keys of this block take once their shared prefixes are written out.
    key_bytes: usize,
    last_key: Vec<u8>,
    last_stamp: u64,
}

impl BlockBuilder {
    pub fn push(&mut self, entry: Entry<'_>) {
        let shared = if self.entries == 0 { 0 } else { shared_prefix(&self.last_key, entry.key) };
        put_varint(&mut self.bytes, shared as u64);
        put_bytes(&mut self.bytes, &entry.key[shared..]);
        put_varint(&mut self.bytes, entry.stamp);
        self.bytes.push(entry.op as u8);
        put_bytes(&mut self.bytes, entry.value);
        self.last_key.truncate(shared);
        self.last_key.extend_from_slice(&entry.key[shared..]);
        self.last_stamp = entry.stamp;
        self.key_bytes += entry.key.len();
        self.entries += 1;
    }

    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// The larger of what the entries take as stored, and what their keys take once read.
    pub fn bytes(&self) -> usize {
        self.bytes.len().max(self.key_bytes)
    }

    /// The position of the last entry pushed. It stays after [`finish`](Self::finish).
    pub fn last(&self) -> Position<'_> {
        (&self.last_key, Reverse(self.last_stamp))
    }

    /// Appends the block to `out`, and begins another.
    pub fn finish(&mut self, filter: &[u8], out: &mut Vec<u8>) -> BlockRef {
        let key_bytes = u32::try_from(self.key_bytes).expect("keys and blocks are limited");
        self.bytes.extend_from_slice(filter);
        self.bytes.extend_from_slice(&self.entries.to_le_bytes());
        self.bytes.extend_from_slice(&key_bytes.to_le_bytes());
        let stored = BlockRef::store(&self.bytes, out);
        self.bytes.clear();
        self.entries = 0;
        self.key_bytes = 0;
        stored
    }
}

/// Reads the entries of a block in order.
struct Entries<'a> {
    input: Decoder<'a>,
    count: usize,
    key_bytes: usize,
}

/// An entry as it is stored. Its key is the first `shared` bytes of the key before, and then
/// `entry.key`.
struct StoredEntry<'a> {
    shared: usize,
    entry: Entry<'a>,
}

fn malformed() -> Error {
    Error::corrupt("its entries are malformed")
}

impl<'a> Entries<'a> {
    fn of(block: &'a [u8]) -> Result<Entries<'a>> {
        let (body, trailer) = block.split_last_chunk::<TRAILER_BYTES>().ok_or_else(malformed)?;
        let mut trailer = Decoder(trailer);
        let count = u32::from_le_bytes(trailer.array()?) as usize;
        let key_bytes = u32::from_le_bytes(trailer.array()?) as usize;
        if count == 0 || count > body.len() {
            return Err(malformed());
        }
        Ok(Entries { input: Decoder(body), count, key_bytes })
    }

    #[inline(always)]
    fn read(&mut self) -> Result<StoredEntry<'a>> {
        let shared = self.input.number()?;
        let key = self.input.bytes()?;
        let stamp = self.input.varint()?;
        let op = Op::from_byte(self.input.byte()?)?;
        Ok(StoredEntry { shared, entry: Entry { key, stamp, op, value: self.input.bytes()? } })
    }
}

/// Finds the first version of a key at or after `target` in a leaf that has not been parsed. For a
/// single lookup this is quicker than parsing, and allocates nothing.
pub(super) fn search<'a>(leaf: &'a [u8], target: Position<'a>) -> Result<Option<Entry<'a>>> {
    let (key, Reverse(up_to)) = target;
    let mut entries = Entries::of(leaf)?;
    // The length of the prefix that the last entry's key shares with the wanted key.
    let mut matched = 0;
    for _ in 0..entries.count {
        let StoredEntry { shared, entry } = entries.read()?;
        // Keys ascend, so one that shares less with the last than the wanted key does is past it.
        if shared < matched {
            break;
        }
        if shared == matched {
            if *entry.key > key[matched..] {
                break;
            }
            matched += shared_prefix(entry.key, &key[matched..]);
            if matched == key.len() && entry.stamp <= up_to {
                return Ok(Some(Entry { key, ..entry }));
            }
        }
    }
    Ok(None)
}

/// A block that has been read and parsed. It has at least one entry.
pub(super) struct Block {
    bytes: Vec<u8>,
    keys: Vec<u8>,
    slots: Vec<Slot>,
    filter: Span,
    /// The prefix that all the keys share.
    prefix: Key,
    /// The eight bytes of each key that follow the prefix. A search looks mostly at these, and so
    /// touches few of the CPU's cache lines. They are computed at the first search, since a scan
    /// reads most blocks without one.
    heads: OnceLock<Box<[u64]>>,
    /// A section may carry its leaves as they are stored, which end where the section begins.
    pub leaves: Vec<u8>,
}

fn head(bytes: &[u8]) -> u64 {
    if let Some(first) = bytes.first_chunk() {
        return u64::from_be_bytes(*first);
    }
    let places = bytes.iter().zip((0..8).rev());
    places.fold(0, |head, (byte, place)| head | u64::from(*byte) << (8 * place))
}

impl Block {
    pub fn parse(bytes: Vec<u8>) -> Result<Block> {
        let mut entries = Entries::of(&bytes)?;
        let offset_of = |entries: &Entries<'_>| bytes.len() - TRAILER_BYTES - entries.input.0.len();
        let mut keys = Vec::with_capacity(entries.key_bytes);
        let mut slots = Vec::with_capacity(entries.count);
        let mut previous = 0;
        for _ in 0..entries.count {
            let StoredEntry { shared, entry: Entry { key, stamp, op, value } } = entries.read()?;
            let start = keys.len();
            if shared > start - previous {
                return Err(malformed());
            }
            keys.extend_from_within(previous..previous + shared);
            keys.extend_from_slice(key);
            let repeats_key = key.is_empty() && shared == start - previous;
            previous = start;
            let end = offset_of(&entries);
            let value = ((end - value.len()) as u32, end as u32);
            slots.push(Slot {
                stamp,
                key: (start as u32, keys.len() as u32),
                value,
                op,
                repeats_key,
            });
        }
        let filter = (offset_of(&entries) as u32, (bytes.len() - TRAILER_BYTES) as u32);
        let (first, last) = (part(&keys, slots[0].key), &keys[previous..]);
        let prefix = Key::new(&first[..shared_prefix(first, last)]);
        Ok(Block { bytes, keys, slots, filter, prefix, heads: OnceLock::new(), leaves: Vec::new() })
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn entry(&self, index: usize) -> Entry<'_> {
        self.slots[index].entry(&self.keys, &self.bytes)
    }

    /// The entries from `index` on.
    pub fn stretch_from(&self, index: usize) -> Stretch<'_> {
        Stretch { slots: &self.slots[index..], keys: &self.keys, values: &self.bytes }
    }

    /// The block that an entry of an index block stands for.
    pub fn child(&self, index: usize) -> Result<BlockRef> {
        BlockRef::decode(&mut Decoder(self.entry(index).value))
    }

    /// The index of the first entry at or after `position`, or the block's length.
    pub fn seek(&self, position: Position<'_>) -> usize {
        let Some(rest) = position.0.strip_prefix(&*self.prefix) else {
            return if *position.0 < *self.prefix { 0 } else { self.len() };
        };
        let wanted = head(rest);
        let heads = self.heads.get_or_init(|| {
            let rest = |slot: &Slot| part(&self.keys, slot.key).get(self.prefix.len()..);
            self.slots.iter().map(|slot| head(rest(slot).unwrap_or_default())).collect()
        });
        let start = heads.partition_point(|head| *head < wanted);
        let ties = match heads[start..] {
            [first, second, ..] if first != wanted || second != wanted => {
                usize::from(first == wanted)
            }
            _ => heads[start..].partition_point(|head| *head == wanted),
        };
        let is_before = |slot: &Slot| (part(&self.keys, slot.key), Reverse(slot.stamp)) < position;
        start + self.slots[start..start + ties].partition_point(is_before)
    }

    /// The Bloom filter of the keys below an index block. Other blocks have an empty one.
    pub fn filter(&self) -> &[u8] {
        part(&self.bytes, self.filter)
    }

    pub fn memory_bytes(&self) -> usize {
        let tables = self.len() * (size_of::<Slot>() + size_of::<u64>());
        let buffers = self.bytes.len() + self.keys.len() + self.leaves.len();
        size_of::<Block>() + buffers + self.prefix.len() + tables
    }
}
