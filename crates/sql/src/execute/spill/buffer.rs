//! A list of rows that can be read in any order, while it still grows.

use std::collections::VecDeque;

use wakeline_types::Result;
use wakeline_types::codec::Decoder;
use wakeline_value::{Value, packed};

use super::file::{Block, SpillFile, TAPE_BLOCK_BYTES};
use super::{Budget, row_bytes};
use crate::context::Context;
use crate::execute::Row;

/// A window function reads at a few places that each move forward, and each place needs a block.
const CACHED_BLOCKS: usize = 6;

pub struct RowBuffer {
    budget: Budget,
    /// The first rows, as many as fit in the budget.
    held: Vec<Row>,
    overflow: Option<Overflow>,
}

struct Overflow {
    file: SpillFile,
    /// Each block, with the index in the overflow of the row after its last.
    blocks: Vec<(Block, usize)>,
    /// The rows after the last block, and the same rows packed.
    last_rows: Vec<Row>,
    last_bytes: Vec<u8>,
    /// The rows of some blocks, by the block's index. The most recently used comes first.
    cache: VecDeque<(usize, Vec<Row>)>,
}

impl RowBuffer {
    pub fn new(context: &Context) -> RowBuffer {
        RowBuffer { budget: Budget::new(context), held: Vec::new(), overflow: None }
    }

    pub fn len(&self) -> usize {
        self.held.len() + self.overflow.as_ref().map_or(0, |it| it.written() + it.last_rows.len())
    }

    pub fn clear(&mut self) {
        self.budget.give_back_all();
        self.held.clear();
        self.overflow = None;
    }

    pub fn push(&mut self, context: &Context, row: &[Value]) -> Result<()> {
        if let Some(overflow) = &mut self.overflow {
            return overflow.push(row);
        }
        self.held.push(row.to_vec());
        if !self.budget.spend(context, row_bytes(row)) {
            self.overflow = Some(Overflow {
                file: SpillFile::create(context)?,
                blocks: Vec::new(),
                last_rows: Vec::new(),
                last_bytes: Vec::new(),
                cache: VecDeque::new(),
            });
        }
        Ok(())
    }

    /// The row at `index`, which must be less than the length.
    #[inline]
    pub fn get(&mut self, index: usize) -> Result<&Row> {
        match (&mut self.overflow, index.checked_sub(self.held.len())) {
            (Some(overflow), Some(index)) => overflow.get(index),
            _ => Ok(&self.held[index]),
        }
    }
}

impl Overflow {
    fn written(&self) -> usize {
        self.blocks.last().map_or(0, |(_, end)| *end)
    }

    fn push(&mut self, row: &[Value]) -> Result<()> {
        packed::pack(row, &mut self.last_bytes);
        self.last_rows.push(row.to_vec());
        if self.last_bytes.len() >= TAPE_BLOCK_BYTES {
            let end = self.written() + self.last_rows.len();
            self.blocks.push((self.file.append(&self.last_bytes)?, end));
            self.last_rows.clear();
            self.last_bytes.clear();
        }
        Ok(())
    }

    fn get(&mut self, index: usize) -> Result<&Row> {
        let number = self.blocks.partition_point(|(_, end)| *end <= index);
        let Some(&(block, end)) = self.blocks.get(number) else {
            return Ok(&self.last_rows[index - self.written()]);
        };
        let cached = self.cache.iter().position(|(cached, _)| *cached == number);
        let entry = match cached.and_then(|place| self.cache.remove(place)) {
            Some(entry) => entry,
            None => (number, self.read(block)?),
        };
        self.cache.truncate(CACHED_BLOCKS - 1);
        self.cache.push_front(entry);
        let rows = &self.cache[0].1;
        Ok(&rows[rows.len() - (end - index)])
    }

    fn read(&self, block: Block) -> Result<Vec<Row>> {
        let mut bytes = Vec::new();
        self.file.read(block, &mut bytes)?;
        let mut input = Decoder(&bytes);
        let mut rows = Vec::new();
        while !input.is_empty() {
            let mut row = Row::new();
            packed::unpack(&mut input, &mut row)?;
            rows.push(row);
        }
        Ok(rows)
    }
}
