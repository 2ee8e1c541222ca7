//! Rows that are built up once, and then found by the hash of their keys.
//!
//! A table that exceeds its budget is sorted by hash into small blocks of a file, and a probe reads one
//! block. So the rows that probe keep their order, and no key is too common to be handled.

use foldhash::HashMap;
use wakeline_types::Result;
use wakeline_types::codec::{Decoder, put_bytes};
use wakeline_value::{Value, packed, set_width};

use super::file::{Block, SpillFile};
use super::{Budget, Hash, Sorter, row_bytes};
use crate::context::Context;
use crate::execute::{Row, set_first};
use crate::plan::SortKey;

const BLOCK_BYTES: usize = 1 << 10;
/// A row up to this size is packed. A larger one keeps its values, which a match then shares.
const PACKED_BYTES_MAX: usize = 1 << 10;
/// Offsets and row numbers take 32 bits, so a table goes to disk before it outgrows them.
const IN_MEMORY_BYTES_MAX: usize = 1 << 31;

const BUCKETS_FOR_A_ROW: usize = 2;

/// The number that follows the last row of a chain.
const NO_ROW: u32 = u32::MAX;

struct Link {
    hash: ShortHash,
    /// The number of the next row in the same bucket.
    next: u32,
    /// Where the row ends in `packed`. It begins where the row before it ends.
    end: u32,
}

/// The part of a [`Hash`] that the table keeps. Whoever probes must compare the keys in any case.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ShortHash(u32);

impl From<Hash> for ShortHash {
    fn from(hash: Hash) -> ShortHash {
        ShortHash((hash.0 >> 32) as u32)
    }
}

#[derive(Default)]
pub struct InMemory {
    links: Vec<Link>,
    packed: Vec<u8>,
    /// The rows that are not packed, by their numbers.
    unpacked: HashMap<usize, Row>,
    /// The number of the first row in each bucket. There are none until the table is finished.
    buckets: Vec<u32>,
}

impl InMemory {
    /// Returns the memory that the row takes.
    fn push(&mut self, hash: ShortHash, row: &[Value], may_pack: bool) -> usize {
        let start = self.packed.len();
        let mut bytes = row_bytes(row);
        if may_pack && bytes <= PACKED_BYTES_MAX {
            packed::pack(row, &mut self.packed);
            bytes = self.packed.len() - start;
        } else {
            self.unpacked.insert(self.links.len(), row.to_vec());
        }
        self.links.push(Link { hash, next: NO_ROW, end: self.packed.len() as u32 });
        bytes + size_of::<Link>() + BUCKETS_FOR_A_ROW * size_of::<u32>()
    }

    fn fill_buckets(&mut self) {
        self.buckets = vec![NO_ROW; (BUCKETS_FOR_A_ROW * self.links.len()).max(1)];
        // The last row goes first, so that each chain is in the order in which its rows were added.
        for number in (0..self.links.len()).rev() {
            let bucket = self.bucket_of(self.links[number].hash);
            self.links[number].next = std::mem::replace(&mut self.buckets[bucket], number as u32);
        }
    }

    fn bucket_of(&self, hash: ShortHash) -> usize {
        ((u64::from(hash.0) * self.buckets.len() as u64) >> 32) as usize
    }

    #[inline]
    fn read(&self, number: usize, kept: usize, row: &mut Row) -> Result<()> {
        let start = number.checked_sub(1).map_or(0, |before| self.links[before].end);
        match &self.packed[start as usize..self.links[number].end as usize] {
            [] => {
                let values = &self.unpacked[&number];
                set_width(row, kept + values.len());
                set_first(&mut row[kept..], values);
                Ok(())
            }
            bytes => packed::unpack_after(&mut Decoder(bytes), kept, row),
        }
    }

    /// Moves `probe` past its next row, and returns that row's number.
    #[inline]
    fn advance(&self, probe: &mut Probe) -> Option<usize> {
        loop {
            let number = probe.next?;
            let link = self.links.get(number)?;
            probe.next = Some(probe.hash.map_or(number + 1, |_| link.next as usize));
            if probe.hash.is_none_or(|sought| sought == link.hash) {
                return Some(number);
            }
        }
    }
}

pub struct OnDisk {
    file: SpillFile,
    /// The hash of each block's last row.
    last_hashes: Vec<ShortHash>,
    /// Each block, with the number of its first row.
    blocks: Vec<(Block, usize)>,
    length: usize,
}

pub struct HashTableBuilder {
    table: InMemory,
    budget: Budget,
    /// Once the rows no longer fit, they all go here, each followed by its hash.
    sorter: Option<Sorter>,
    may_pack: bool,
    scratch: Row,
}

impl HashTableBuilder {
    pub fn new(context: &Context) -> HashTableBuilder {
        let budget = Budget::new(context);
        HashTableBuilder {
            table: InMemory::default(),
            budget,
            sorter: None,
            may_pack: true,
            scratch: Row::new(),
        }
    }

    /// For a table in which each probe reads every row, and would spend most of its time unpacking.
    pub fn unpacked(context: &Context) -> HashTableBuilder {
        HashTableBuilder { may_pack: false, ..HashTableBuilder::new(context) }
    }

    /// All rows must have the same width.
    pub fn add(&mut self, context: &Context, hash: Hash, row: &[Value]) -> Result<()> {
        if let Some(sorter) = &mut self.sorter {
            row.clone_into(&mut self.scratch);
            self.scratch.push(Value::Int(ShortHash::from(hash).0.into()));
            return sorter.push(context, &self.scratch);
        }
        let fits = self.budget.spend(context, self.table.push(hash.into(), row, self.may_pack));
        if fits && self.table.packed.len() < IN_MEMORY_BYTES_MAX {
            return Ok(());
        }
        let table = std::mem::take(&mut self.table);
        self.budget = Budget::new(context);
        let sorter = self.sorter.insert(Sorter::new(context, vec![SortKey::ascending(row.len())]));
        table.links.iter().enumerate().try_for_each(|(number, link)| {
            table.read(number, 0, &mut self.scratch)?;
            self.scratch.push(Value::Int(link.hash.0.into()));
            sorter.push(context, &self.scratch)
        })
    }

    pub fn finish(mut self, context: &mut Context) -> Result<HashTable> {
        let Some(sorter) = self.sorter else {
            self.table.fill_buckets();
            return Ok(HashTable::InMemory { table: self.table, _budget: self.budget });
        };
        let mut sorted = sorter.finish(context)?;
        let file = SpillFile::create(context)?;
        let mut table = OnDisk { file, last_hashes: Vec::new(), blocks: Vec::new(), length: 0 };
        let (mut row, mut packed_row, mut block) = (Row::new(), Vec::new(), Vec::new());
        let mut has_row = sorted.next(context, &mut row)?;
        let mut first = 0;
        while has_row {
            let hash = ShortHash(row.pop().unwrap_or_default().as_int()? as u32);
            packed_row.clear();
            packed::pack(&row, &mut packed_row);
            block.extend(hash.0.to_le_bytes());
            put_bytes(&mut block, &packed_row);
            table.length += 1;
            has_row = sorted.next(context, &mut row)?;
            if block.len() >= BLOCK_BYTES || !has_row {
                table.blocks.push((table.file.append(&block)?, first));
                table.last_hashes.push(hash);
                first = table.length;
                block.clear();
            }
        }
        Ok(HashTable::OnDisk(table))
    }
}

pub enum HashTable {
    InMemory { table: InMemory, _budget: Budget },
    OnDisk(OnDisk),
}

/// A place in a [`HashTable`]. The rows of one hash come in the order in which they were added.
#[derive(Default)]
pub struct Probe {
    /// `None` stands for every row.
    hash: Option<ShortHash>,
    /// The next row to return from memory, or the next block to read from disk.
    next: Option<usize>,
    block: Vec<u8>,
    /// How much of `block` has been read, and the number of the row that follows.
    offset: usize,
    number: usize,
}

impl Probe {
    /// Makes the probe return nothing.
    pub fn end(&mut self) {
        self.next = None;
        self.offset = self.block.len();
    }
}

impl HashTable {
    pub fn len(&self) -> usize {
        match self {
            HashTable::InMemory { table, .. } => table.links.len(),
            HashTable::OnDisk(table) => table.length,
        }
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(self, HashTable::InMemory { .. })
    }

    /// Makes `probe` return the rows that may have `hash`, or with `None` all rows.
    #[inline]
    pub fn seek(&self, probe: &mut Probe, hash: Option<Hash>) {
        probe.end();
        probe.hash = hash.map(ShortHash::from);
        probe.next = Some(match (self, probe.hash) {
            (_, None) => 0,
            (HashTable::InMemory { table, .. }, Some(hash)) => {
                table.buckets[table.bucket_of(hash)] as usize
            }
            (HashTable::OnDisk(table), Some(hash)) => {
                table.last_hashes.partition_point(|last| *last < hash)
            }
        });
    }

    /// Puts the probe's next row after the first `kept` places of `row`, and returns its number in the
    /// table.
    #[inline]
    pub fn next(&self, probe: &mut Probe, kept: usize, row: &mut Row) -> Result<Option<usize>> {
        match self {
            HashTable::InMemory { table, .. } => match table.advance(probe) {
                Some(number) => table.read(number, kept, row).map(|()| Some(number)),
                None => Ok(None),
            },
            HashTable::OnDisk(table) => table.next(probe, kept, row),
        }
    }
}

impl OnDisk {
    fn next(&self, probe: &mut Probe, kept: usize, row: &mut Row) -> Result<Option<usize>> {
        loop {
            if probe.offset == probe.block.len() {
                let Some(index) = probe.next.filter(|it| *it < self.blocks.len()) else {
                    return Ok(None);
                };
                let (block, first) = self.blocks[index];
                self.file.read(block, &mut probe.block)?;
                (probe.next, probe.offset, probe.number) = (Some(index + 1), 0, first);
            }
            let mut input = Decoder(&probe.block[probe.offset..]);
            let hash = ShortHash(u32::from_le_bytes(input.array()?));
            let packed_row = input.bytes()?;
            probe.offset = probe.block.len() - input.0.len();
            probe.number += 1;
            match probe.hash {
                Some(sought) if hash < sought => {}
                Some(sought) if hash > sought => {
                    probe.end();
                    return Ok(None);
                }
                _ => {
                    packed::unpack_after(&mut Decoder(packed_row), kept, row)?;
                    return Ok(Some(probe.number - 1));
                }
            }
        }
    }
}
