//! A stable sort. Rows that exceed the budget are written as sorted runs, which are then merged.

use std::cmp::Ordering;
use std::rc::Rc;

use wakeline_types::Result;
use wakeline_value::Value;

use super::file::{SpillFile, Tape, TapeReader};
use super::{Budget, row_bytes};
use crate::context::Context;
use crate::execute::{Operator, Row, Rows};
use crate::plan::SortKey;

/// The fewest rows that a sort with a limit collects before it prunes, however small the limit is.
const BATCH_ROWS_MIN: usize = 1024;
/// The most runs that are merged at once. Each needs one block in memory.
const MERGE_WIDTH: usize = 64;

fn compare(keys: &[SortKey<usize>], a: &[Value], b: &[Value]) -> Ordering {
    let by_key = |key: &SortKey<usize>| {
        let a = &a[key.by];
        let b = &b[key.by];
        let reversed = if a.is_null() || b.is_null() { key.nulls_first } else { key.descending };
        if reversed { b.compare(a) } else { a.compare(b) }
    };
    keys.iter().map(by_key).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

/// A row with a number that orders it as its first key does, or else ties. Most comparisons then need
/// not read the row, which would miss the CPU's cache.
struct Ranked {
    rank: u64,
    row: Row,
}

#[derive(Clone)]
struct Order(Rc<[SortKey<usize>]>);

impl Order {
    fn rank(&self, row: &[Value]) -> u64 {
        let Some(key) = self.0.first() else { return 0 };
        match &row[key.by] {
            Value::Null if key.nulls_first => 0,
            Value::Null => u64::MAX,
            value if key.descending => !value.abbreviation(),
            value => value.abbreviation(),
        }
    }

    #[inline]
    fn compare(&self, a: &Ranked, b: &Ranked) -> Ordering {
        a.rank.cmp(&b.rank).then_with(|| compare(&self.0, &a.row, &b.row))
    }
}

pub struct Sorter {
    order: Order,
    /// How many of the first rows will be read.
    wanted: usize,
    rows: Vec<Ranked>,
    /// No row that sorts at or after this one is wanted.
    cutoff: Option<Row>,
    budget: Budget,
    spilled: Option<(SpillFile, Vec<TapeReader>)>,
}

impl Sorter {
    pub fn new(context: &Context, keys: Vec<SortKey<usize>>) -> Sorter {
        Sorter {
            order: Order(keys.into()),
            wanted: usize::MAX,
            rows: Vec::new(),
            cutoff: None,
            budget: Budget::new(context),
            spilled: None,
        }
    }

    /// Lets the sort drop the rows after the first `wanted`. It then holds about twice that many at most.
    pub fn first(self, wanted: usize) -> Sorter {
        Sorter { wanted, ..self }
    }

    pub fn push(&mut self, context: &Context, row: &[Value]) -> Result<()> {
        if self.cutoff.as_ref().is_some_and(|last| compare(&self.order.0, row, last).is_ge()) {
            return Ok(());
        }
        self.rows.push(Ranked { rank: self.order.rank(row), row: row.to_vec() });
        let fits = self.budget.spend(context, size_of::<Ranked>() + row_bytes(row));
        // A prune that freed less than half would soon have to be repeated.
        let is_worth_pruning = self.rows.len() / 2 >= self.wanted;
        if is_worth_pruning && (!fits || self.rows.len() >= BATCH_ROWS_MIN) {
            self.sort();
            self.budget.give_back_all();
            let kept = self.rows.iter().map(|it| size_of::<Ranked>() + row_bytes(&it.row)).sum();
            if self.budget.spend(context, kept) {
                return Ok(());
            }
        } else if fits {
            return Ok(());
        }
        self.write_run(context)
    }

    fn sort(&mut self) {
        self.rows.sort_by(|a, b| self.order.compare(a, b));
        if self.rows.len() >= self.wanted {
            self.rows.truncate(self.wanted);
            self.cutoff = self.rows.last().map(|last| last.row.clone());
        }
    }

    fn write_run(&mut self, context: &Context) -> Result<()> {
        self.sort();
        let (file, runs) = match &mut self.spilled {
            Some(spilled) => spilled,
            none => none.insert((SpillFile::create(context)?, Vec::new())),
        };
        let mut run = Tape::new(file);
        self.rows.drain(..).try_for_each(|it| run.push(&it.row))?;
        runs.push(run.rewind()?);
        self.budget.give_back_all();
        Ok(())
    }

    pub fn finish(mut self, context: &mut Context) -> Result<Rows> {
        self.sort();
        let held: Rows = Box::new(Held { rows: self.rows.into_iter(), _budget: self.budget });
        let Some((_, runs)) = self.spilled else { return Ok(held) };
        let mut runs: Vec<Rows> = runs.into_iter().map(|run| Box::new(run) as Rows).collect();
        runs.push(held);
        while runs.len() > MERGE_WIDTH {
            runs = merge_neighbours(context, &self.order, runs)?;
        }
        Ok(Box::new(Merge::open(context, self.order, runs)?))
    }
}

fn merge_neighbours(context: &mut Context, order: &Order, runs: Vec<Rows>) -> Result<Vec<Rows>> {
    let file = SpillFile::create(context)?;
    let mut runs = runs.into_iter();
    let mut merged = Vec::<Rows>::new();
    let mut row = Row::new();
    while runs.len() > 0 {
        let mut merge =
            Merge::open(context, order.clone(), runs.by_ref().take(MERGE_WIDTH).collect())?;
        let mut run = Tape::new(&file);
        while merge.next(context, &mut row)? {
            run.push(&row)?;
        }
        merged.push(Box::new(run.rewind()?));
    }
    Ok(merged)
}

/// The last run, which never leaves memory.
struct Held {
    rows: std::vec::IntoIter<Ranked>,
    _budget: Budget,
}

impl Operator for Held {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        Ok(self.rows.next().map(|next| *row = next.row).is_some())
    }
}

struct Merge {
    order: Order,
    runs: Vec<Rows>,
    /// The next row of each unfinished run, with the run's index. The least comes last.
    heads: Vec<(Ranked, usize)>,
}

impl Merge {
    fn open(context: &mut Context, order: Order, runs: Vec<Rows>) -> Result<Merge> {
        let mut merge = Merge { order, runs, heads: Vec::new() };
        for run in 0..merge.runs.len() {
            merge.advance(context, run, Row::new())?;
        }
        Ok(merge)
    }

    fn advance(&mut self, context: &mut Context, run: usize, mut row: Row) -> Result<()> {
        if self.runs[run].next(context, &mut row)? {
            let head = Ranked { rank: self.order.rank(&row), row };
            // Among equal rows, that of the earlier run comes first.
            let comes_later = |(other, its_run): &(Ranked, usize)| {
                self.order.compare(other, &head).then(its_run.cmp(&run)).is_gt()
            };
            self.heads.insert(self.heads.partition_point(comes_later), (head, run));
        }
        Ok(())
    }
}

impl Operator for Merge {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let Some((least, run)) = self.heads.pop() else { return Ok(false) };
        let spare = std::mem::replace(row, least.row);
        self.advance(context, run, spare).map(|()| true)
    }
}
