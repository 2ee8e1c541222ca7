//! The input of an operator that keeps an entry for each distinct key.
//!
//! Once the operator's table is full, the rows of keys that are not in it are put off. They are split by
//! hash into later batches, so all the rows of one key are in the same batch, and keep their order.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use wakeline_types::Result;
use wakeline_value::Value;

use super::file::{SpillFile, Tape, TapeReader};
use super::{Budget, Hash};
use crate::context::Context;
use crate::execute::Operator;

/// How many batches the rows that are put off are split into.
const PARTS: usize = 32;

pub struct Batches {
    budget: Budget,
    /// The rows that the current batch has put off. It is empty until the table is full.
    parts: Vec<Tape>,
    /// The batches that have not begun, each with the number of splits that made it.
    waiting: Vec<(TapeReader, u64)>,
    /// The current batch, unless that is the operator's own input.
    current: Option<(TapeReader, u64)>,
}

impl Batches {
    pub fn new(context: &Context) -> Batches {
        Batches {
            budget: Budget::new(context),
            parts: Vec::new(),
            waiting: Vec::new(),
            current: None,
        }
    }

    /// The rows of the current batch, unless it is the first.
    pub fn put_off_rows(&mut self) -> Option<&mut dyn Operator> {
        self.current.as_mut().map(|(rows, _)| rows as &mut dyn Operator)
    }

    /// Whether the table may take no more keys in this batch.
    pub fn is_full(&self) -> bool {
        !self.parts.is_empty()
    }

    /// Counts a new entry of the table.
    pub fn spend(&mut self, context: &Context, bytes: usize) -> Result<()> {
        if !self.budget.spend(context, bytes) {
            let file = SpillFile::create(context)?;
            self.parts.resize_with(PARTS, || Tape::new(&file));
        }
        Ok(())
    }

    pub fn put_off(&mut self, key: Hash, row: &[Value]) -> Result<()> {
        // Each split has its own seed, or the rows of a part would all fall in one part again.
        let hash = FixedState::with_seed(self.splits()).hash_one(key);
        self.parts[hash as usize % PARTS].push(row)
    }

    fn splits(&self) -> u64 {
        self.current.as_ref().map_or(0, |(_, splits)| *splits)
    }

    /// Begins the next batch, for which the caller must empty its table. Returns false if there is none.
    pub fn advance(&mut self) -> Result<bool> {
        let splits = self.splits() + 1;
        for part in self.parts.drain(..).filter(|part| !part.is_empty()) {
            self.waiting.push((part.rewind()?, splits));
        }
        self.budget.give_back_all();
        self.current = self.waiting.pop();
        Ok(self.current.is_some())
    }
}
