//! A stable sort. Rows that exceed the budget are written as sorted runs, which are then merged.
//!
//! A row is held as a record of bytes: its [sort key](sort_key), and then its [packed] values. So a row
//! costs no allocation, and a comparison needs no types.

use std::cmp::Ordering;
use std::vec;

use wakeline_types::codec::{Decoder, put_bytes};
use wakeline_types::{Result, memory};
use wakeline_value::{Value, packed, sort_key};

use super::file::{SpillFile, Tape, TapeReader};
use super::{Budget, row_bytes};
use crate::context::Context;
use crate::execute::{Operator, Row, Rows};
use crate::plan::SortKey;

/// The fewest rows that a sort with a limit collects before it prunes, however small the limit is.
const BATCH_ROWS_MIN: usize = 256;
/// The most runs that are merged at once. Each needs one block in memory.
const MERGE_WIDTH: usize = 64;
/// A row's bytes are in memory this often as it is added: as a key, in a record, and twice in the batch.
const COPIES: usize = 4;

#[inline]
pub fn compare_rows(keys: &[SortKey<usize>], a: &[Value], b: &[Value]) -> Ordering {
    let by_key = |key: &SortKey<usize>| {
        let a = &a[key.by];
        let b = &b[key.by];
        let reversed = if a.is_null() || b.is_null() { key.nulls_first } else { key.descending };
        if reversed { b.compare(a) } else { a.compare(b) }
    };
    keys.iter().map(by_key).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

/// Splits bytes that begin with their length, as a record and its key do, from what follows them.
#[inline]
fn split_counted(bytes: &[u8]) -> (&[u8], &[u8]) {
    let mut input = Decoder(bytes);
    (input.bytes().expect("the sorter wrote the length"), input.0)
}

fn key_of(record: &[u8]) -> &[u8] {
    split_counted(record).0
}

fn unpack(record: &[u8], row: &mut Row) -> Result<()> {
    packed::unpack(&mut Decoder(split_counted(record).1), row)
}

/// The first bytes of a key, and in the lowest bit whether the key has more. Most comparisons then need
/// not read the record, which would miss the CPU's cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Abbreviation([u64; 2]);

impl Abbreviation {
    fn of(key: &[u8]) -> Abbreviation {
        let mut bytes = [0; 16];
        let length = key.len().min(bytes.len() - 1);
        bytes[..length].copy_from_slice(&key[..length]);
        let number = u128::from_be_bytes(bytes) | u128::from(length < key.len());
        Abbreviation([(number >> 64) as u64, number as u64])
    }

    fn is_whole_key(self) -> bool {
        self.0[1] & 1 == 0
    }
}

#[derive(Clone, Copy)]
struct Entry {
    key: Abbreviation,
    /// Where the record is in its batch. Records lie in the order in which they came.
    offset: usize,
}

/// The records that are in memory.
#[derive(Default)]
struct Batch {
    entries: Vec<Entry>,
    records: Vec<u8>,
}

impl Batch {
    /// Returns the memory that the record takes.
    fn push(&mut self, record: &[u8]) -> usize {
        let offset = self.records.len();
        self.entries.push(Entry { key: Abbreviation::of(key_of(record)), offset });
        put_bytes(&mut self.records, record);
        size_of::<Entry>() + self.records.len() - offset
    }

    fn sort(&mut self) {
        let key = |entry: &Entry| key_of(split_counted(&self.records[entry.offset..]).0);
        self.entries.sort_unstable_by_key(|entry| (entry.key, entry.offset));
        for ties in self.entries.chunk_by_mut(|a, b| a.key == b.key && !a.key.is_whole_key()) {
            ties.sort_by(|a, b| key(a).cmp(key(b)));
        }
    }

    fn record(&self, index: usize) -> Option<&[u8]> {
        self.entries.get(index).map(|entry| split_counted(&self.records[entry.offset..]).0)
    }

    fn records(&self) -> impl Iterator<Item = &[u8]> {
        (0..).map_while(|index| self.record(index))
    }
}

pub struct Sorter {
    keys: Vec<SortKey<usize>>,
    /// How many of the first rows will be read.
    wanted: usize,
    batch: Batch,
    /// No row that sorts at or after this one is wanted.
    cutoff: Option<Row>,
    budget: Budget,
    spilled: Option<(SpillFile, Vec<Run>)>,
    /// Buffers for the row that is being added.
    key: Vec<u8>,
    record: Vec<u8>,
}

impl Sorter {
    pub fn new(context: &Context, keys: Vec<SortKey<usize>>) -> Sorter {
        Sorter {
            keys,
            wanted: usize::MAX,
            batch: Batch::default(),
            cutoff: None,
            budget: Budget::new(context),
            spilled: None,
            key: Vec::with_capacity(32),
            record: Vec::with_capacity(128),
        }
    }

    /// Lets the sort drop the rows after the first `wanted`. It then holds about twice that many at most.
    pub fn first(self, wanted: usize) -> Sorter {
        Sorter { wanted, ..self }
    }

    #[inline]
    pub fn push(&mut self, context: &Context, row: &[Value]) -> Result<()> {
        if self.cutoff.as_ref().is_some_and(|last| compare_rows(&self.keys, row, last).is_ge()) {
            return Ok(());
        }
        self.keep(context, row)
    }

    fn keep(&mut self, context: &Context, row: &[Value]) -> Result<()> {
        memory::require_room(COPIES * row_bytes(row))?;
        self.key.clear();
        for key in &self.keys {
            sort_key::encode(&row[key.by], key.descending, key.nulls_first, &mut self.key);
        }
        self.record.clear();
        put_bytes(&mut self.record, &self.key);
        packed::pack(row, &mut self.record);
        let mut fits = self.budget.spend(context, self.batch.push(&self.record));
        // A prune that freed less than half would soon have to be repeated.
        let count = self.batch.entries.len();
        if count / 2 >= self.wanted && (!fits || count >= BATCH_ROWS_MIN) {
            self.sort()?;
            let pruned = std::mem::take(&mut self.batch);
            let kept_bytes = pruned.records().map(|record| self.batch.push(record)).sum();
            self.budget.give_back_all();
            fits = self.budget.spend(context, kept_bytes);
        }
        if fits { Ok(()) } else { self.write_run(context) }
    }

    fn sort(&mut self) -> Result<()> {
        self.batch.sort();
        self.batch.entries.truncate(self.wanted);
        match self.wanted.checked_sub(1).and_then(|last| self.batch.record(last)) {
            Some(last) => unpack(last, self.cutoff.get_or_insert_default()),
            None => Ok(()),
        }
    }

    fn write_run(&mut self, context: &Context) -> Result<()> {
        self.sort()?;
        let (file, runs) = match &mut self.spilled {
            Some(spilled) => spilled,
            none => none.insert((SpillFile::create(context)?, Vec::new())),
        };
        let mut run = Tape::new(file);
        self.batch.records().try_for_each(|record| run.push_record(record))?;
        runs.push(Run::Spilled(run.rewind()?));
        self.batch.entries.clear();
        self.batch.records.clear();
        self.budget.give_back_all();
        Ok(())
    }

    pub fn finish(mut self, context: &mut Context) -> Result<Rows> {
        self.sort()?;
        let held = Run::Held { batch: self.batch, returned: 0, _budget: self.budget };
        let Some((_, mut runs)) = self.spilled else { return Ok(Box::new(held)) };
        runs.push(held);
        while runs.len() > MERGE_WIDTH {
            runs = merge_neighbours(context, runs.into_iter())?;
        }
        Ok(Box::new(Merge::open(context, runs)?))
    }
}

fn merge_neighbours(context: &Context, mut runs: vec::IntoIter<Run>) -> Result<Vec<Run>> {
    let file = SpillFile::create(context)?;
    let mut merged = Vec::new();
    while runs.len() > 0 {
        let mut merge = Merge::open(context, runs.by_ref().take(MERGE_WIDTH).collect())?;
        let mut run = Tape::new(&file);
        while merge.take_least(context, |record| run.push_record(record))? {}
        merged.push(Run::Spilled(run.rewind()?));
    }
    Ok(merged)
}

enum Run {
    Spilled(TapeReader),
    /// The last run never leaves memory.
    Held {
        batch: Batch,
        returned: usize,
        _budget: Budget,
    },
}

impl Run {
    fn next_record(&mut self, context: &Context) -> Result<Option<&[u8]>> {
        match self {
            Run::Spilled(tape) => tape.next_record(context),
            Run::Held { batch, returned, .. } => {
                context.backend.check()?;
                *returned += 1;
                Ok(batch.record(*returned - 1))
            }
        }
    }
}

impl Operator for Run {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        self.next_record(context)?.map_or(Ok(false), |record| unpack(record, row).map(|()| true))
    }
}

struct Merge {
    runs: Vec<Run>,
    /// The next record of each run.
    heads: Vec<Vec<u8>>,
    /// The indexes of the unfinished runs. That with the least head comes last.
    order: Vec<usize>,
}

impl Merge {
    fn open(context: &Context, runs: Vec<Run>) -> Result<Merge> {
        let mut merge = Merge { heads: vec![Vec::new(); runs.len()], runs, order: Vec::new() };
        (0..merge.runs.len()).try_for_each(|run| merge.advance(context, run))?;
        Ok(merge)
    }

    fn advance(&mut self, context: &Context, run: usize) -> Result<()> {
        if let Some(record) = self.runs[run].next_record(context)? {
            // Among equal rows, that of the earlier run comes first.
            let head = (key_of(record), run);
            let comes_later = |other: &usize| (key_of(&self.heads[*other]), *other) > head;
            self.order.insert(self.order.partition_point(comes_later), run);
            record.clone_into(&mut self.heads[run]);
        }
        Ok(())
    }

    /// Passes the next record to `take`, or returns false at the end.
    fn take_least(
        &mut self,
        context: &Context,
        take: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let Some(run) = self.order.pop() else { return Ok(false) };
        take(&self.heads[run])?;
        self.advance(context, run).map(|()| true)
    }
}

impl Operator for Merge {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        self.take_least(context, |record| unpack(record, row))
    }
}
