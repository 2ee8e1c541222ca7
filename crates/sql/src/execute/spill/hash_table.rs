//! Rows that are built up once, and then found by the hash of their keys.
//!
//! A table that exceeds its budget is sorted by hash into small blocks of a file, and a probe reads one
//! block. So the rows that probe keep their order, and no key is too common to be handled.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use wakeline_types::Result;
use wakeline_types::codec::{Decoder, put_bytes};
use wakeline_value::{Value, packed};

use super::file::{Block, SpillFile};
use super::{Budget, ENTRY_BYTES, Sorter, row_bytes};
use crate::context::Context;
use crate::execute::{Row, encode_hash_key};
use crate::plan::SortKey;

const BLOCK_BYTES: usize = 1 << 10;

/// Equal keys have equal hashes. Whoever probes must still compare the keys.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hash(i64);

impl Hash {
    pub fn of(keys: &[Value], scratch: &mut Vec<u8>) -> Hash {
        encode_hash_key(keys, scratch);
        Hash(FixedState::default().hash_one(&scratch[..]) as i64)
    }
}

#[derive(Default)]
pub struct InMemory {
    /// The values of all the rows, one row after another.
    values: Vec<Value>,
    /// For each row, its hash and the number of the next row with that hash.
    links: Vec<(Hash, Option<usize>)>,
    /// The numbers of the first and the last row with each hash.
    chains: HashMap<Hash, [usize; 2]>,
}

impl InMemory {
    fn row(&self, number: usize) -> &[Value] {
        let width = self.values.len() / self.links.len();
        &self.values[number * width..][..width]
    }
}

pub struct OnDisk {
    file: SpillFile,
    /// The hash of each block's last row.
    last_hashes: Vec<Hash>,
    /// Each block, with the number of its first row.
    blocks: Vec<(Block, usize)>,
    length: usize,
}

pub struct HashTableBuilder {
    table: InMemory,
    budget: Budget,
    /// Once the rows no longer fit, they all go here, each followed by its hash.
    sorter: Option<Sorter>,
    scratch: Row,
}

impl HashTableBuilder {
    pub fn new(context: &Context) -> HashTableBuilder {
        let budget = Budget::new(context);
        HashTableBuilder { table: InMemory::default(), budget, sorter: None, scratch: Row::new() }
    }

    /// The last row that was added with `hash`, if it is still in memory.
    pub fn last_with(&self, hash: Hash) -> Option<&[Value]> {
        self.table.chains.get(&hash).map(|[_, last]| self.table.row(*last))
    }

    /// All rows must have the same width.
    pub fn add(&mut self, context: &Context, hash: Hash, row: &[Value]) -> Result<()> {
        if let Some(sorter) = &mut self.sorter {
            self.scratch.clear();
            self.scratch.extend(row.iter().cloned().chain([Value::Int(hash.0)]));
            return sorter.push(context, &self.scratch);
        }
        let InMemory { values, links, chains } = &mut self.table;
        let number = links.len();
        let [_, last] = chains.entry(hash).or_insert([number; 2]);
        if *last != number {
            links[std::mem::replace(last, number)].1 = Some(number);
        }
        links.push((hash, None));
        values.extend_from_slice(row);
        if self.budget.spend(context, ENTRY_BYTES + row_bytes(row)) {
            return Ok(());
        }
        let table = std::mem::take(&mut self.table);
        self.budget = Budget::new(context);
        self.sorter = Some(Sorter::new(context, vec![SortKey::ascending(row.len())]));
        let mut rows = table.links.iter().enumerate();
        rows.try_for_each(|(number, (hash, _))| self.add(context, *hash, table.row(number)))
    }

    pub fn finish(self, context: &mut Context) -> Result<HashTable> {
        let Some(sorter) = self.sorter else {
            return Ok(HashTable::InMemory { table: self.table, _budget: self.budget });
        };
        let mut sorted = sorter.finish(context)?;
        let file = SpillFile::create(context)?;
        let mut table = OnDisk { file, last_hashes: Vec::new(), blocks: Vec::new(), length: 0 };
        let (mut row, mut packed_row, mut block) = (Row::new(), Vec::new(), Vec::new());
        let mut has_row = sorted.next(context, &mut row)?;
        let mut first = 0;
        while has_row {
            let hash = Hash(row.pop().unwrap_or_default().as_int()?);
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
    hash: Option<Hash>,
    /// The next row to return from memory, or the next block to read from disk.
    next: Option<usize>,
    block: Vec<u8>,
    /// How much of `block` has been read, and the number of the row that follows.
    offset: usize,
    number: usize,
    row: Row,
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

    /// Every row, unless the table is on disk.
    pub fn rows_in_memory(&self) -> Option<impl Iterator<Item = &[Value]>> {
        let HashTable::InMemory { table, .. } = self else { return None };
        Some((0..table.links.len()).map(|number| table.row(number)))
    }

    /// Makes `probe` return the rows with `hash`, or with `None` all rows.
    pub fn seek(&self, probe: &mut Probe, hash: Option<Hash>) {
        probe.end();
        probe.hash = hash;
        probe.next = match (self, hash) {
            (_, None) => Some(0),
            (HashTable::InMemory { table, .. }, Some(hash)) => {
                table.chains.get(&hash).map(|it| it[0])
            }
            (HashTable::OnDisk(table), Some(hash)) => {
                Some(table.last_hashes.partition_point(|last| *last < hash))
            }
        };
    }

    /// The probe's next row, with its number in the table.
    #[inline]
    pub fn next<'a>(&'a self, probe: &'a mut Probe) -> Result<Option<(usize, &'a [Value])>> {
        match self {
            HashTable::InMemory { table, .. } => {
                let Some(number) = probe.next.filter(|it| *it < table.links.len()) else {
                    return Ok(None);
                };
                probe.next = probe.hash.map_or(Some(number + 1), |_| table.links[number].1);
                Ok(Some((number, table.row(number))))
            }
            HashTable::OnDisk(table) => table.next(probe),
        }
    }
}

impl OnDisk {
    fn next<'a>(&self, probe: &'a mut Probe) -> Result<Option<(usize, &'a [Value])>> {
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
            let hash = Hash(i64::from_le_bytes(input.array()?));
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
                    packed::unpack(&mut Decoder(packed_row), &mut probe.row)?;
                    return Ok(Some((probe.number - 1, &probe.row)));
                }
            }
        }
    }
}
