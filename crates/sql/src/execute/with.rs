//! Executing `WITH` queries.

use std::cell::RefCell;
use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::key;

use super::spill::{Budget, RowBuffer};
use super::{Operator, Row, Rows, start, start_change};
use crate::context::Context;
use crate::plan::{Change, CommonTable, Plan, Producer, Recursion, WorkingTable};

/// The rows that a `WITH` query has produced so far. The query runs only as far as it is read.
pub struct Spool {
    /// `None` once the query is exhausted.
    source: Option<Rows>,
    rows: RowBuffer,
}

struct Reader {
    spool: Rc<RefCell<Spool>>,
    place: usize,
}

pub fn read(context: &mut Context, table: &CommonTable) -> Result<Rows> {
    match &table.producer {
        Producer::Query(query) if table.readers.get() == 1 => start(context, query.plan().clone()),
        _ => Ok(Box::new(Reader { spool: spool(context, table)?, place: 0 })),
    }
}

fn spool(context: &mut Context, table: &CommonTable) -> Result<Rc<RefCell<Spool>>> {
    let version = table.dependencies.version();
    if let Some((_, spool)) = table.cached.borrow().as_ref().filter(|cached| cached.0 == version) {
        return Ok(spool.clone());
    }
    let source = match &table.producer {
        Producer::Query(query) => start(context, query.plan().clone())?,
        Producer::Change(change) => {
            let twice = || Error::new(SqlState::INTERNAL_ERROR, "a change was started twice");
            let Change { table, action, returning, .. } = *change.take().ok_or_else(twice)?;
            start_change(context, table, action, returning.unzip().1.unwrap_or_default())?
        }
    };
    let spool =
        Rc::new(RefCell::new(Spool { source: Some(source), rows: RowBuffer::new(context) }));
    table.cached.replace(Some((version, spool.clone())));
    Ok(spool)
}

impl Operator for Reader {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        // A query never reads its own spool, so running `source` cannot borrow the spool again.
        let Spool { source, rows } = &mut *self.spool.borrow_mut();
        if self.place < rows.len() {
            row.clone_from(rows.get(self.place)?);
        } else if source.as_mut().map_or(Ok(false), |source| source.next(context, row))? {
            rows.push(context, row)?;
        } else {
            *source = None;
            return Ok(false);
        }
        self.place += 1;
        Ok(true)
    }
}

/// Returns the rows of `input`, and then runs the data-modifying `WITH` queries to completion.
pub fn completing(
    context: &mut Context,
    input: Rows,
    changes: Vec<Rc<CommonTable>>,
) -> Result<Rows> {
    if changes.is_empty() {
        return Ok(input);
    }
    context.transaction()?.require_writable("SELECT")?;
    context.pending_checks.has_nested_changes = true;
    Ok(Box::new(Completing { input, changes }))
}

struct Completing {
    input: Rows,
    changes: Vec<Rc<CommonTable>>,
}

impl Operator for Completing {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if self.input.next(context, row)? {
            return Ok(true);
        }
        // Finish the queries in reverse order. A query can read only earlier ones, so none has a
        // reader left when its rows are discarded.
        while let Some(table) = self.changes.pop() {
            let source = spool(context, &table)?.borrow_mut().source.take();
            if let Some(mut source) = source {
                while source.next(context, row)? {}
            }
        }
        Ok(false)
    }
}

/// The memory that a row of a recursive `UNION` takes to remember.
const SEEN_ENTRY_BYTES: usize = 2 * size_of::<Fingerprint>();

/// Stands for a row, however long that is. The hashes have secret keys, so two different rows share one with a
/// chance of 2^-128.
type Fingerprint = [u64; 2];

pub struct RecursiveUnion {
    current: Rows,
    step: Plan,
    working: Rc<WorkingTable>,
    /// The rows of the current iteration.
    latest: RowBuffer,
    seen: Option<HashSet<Fingerprint>>,
    hashes: [RandomState; 2],
    budget: Budget,
}

impl RecursiveUnion {
    pub fn open(context: &mut Context, recursion: Recursion) -> Result<RecursiveUnion> {
        let Recursion { first, step, working, all } = recursion;
        let current = start(context, first)?;
        let budget = Budget::beyond_work_mem(context);
        let seen = (!all).then(HashSet::new);
        Ok(RecursiveUnion {
            current,
            step,
            working,
            latest: RowBuffer::new(context),
            seen,
            hashes: Default::default(),
            budget,
        })
    }

    fn is_new(&mut self, context: &Context, row: &Row) -> Result<bool> {
        let Some(seen) = &mut self.seen else { return Ok(true) };
        let mut encoded = Vec::new();
        row.iter().for_each(|value| key::encode_nullable(value, &mut encoded));
        let is_new = seen.insert(self.hashes.each_ref().map(|hash| hash.hash_one(&encoded)));
        // The fingerprints do not spill, so that a recursion with no end fails before it fills the disk.
        if !is_new || self.budget.spend(context, SEEN_ENTRY_BYTES) {
            return Ok(is_new);
        }
        let message = "a recursive UNION needs more memory than the node has for queries";
        Err(Error::new(SqlState::OUT_OF_MEMORY, message)
            .hint("Check that the recursion ends. Use UNION ALL, or raise memory_budget."))
    }
}

impl Operator for RecursiveUnion {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        loop {
            while self.current.next(context, row)? {
                if self.is_new(context, row)? {
                    return self.latest.push(context, row).map(|()| true);
                }
            }
            if self.latest.len() == 0 {
                return Ok(false);
            }
            let rows = std::mem::replace(&mut self.latest, RowBuffer::new(context));
            self.working.rows.replace(Some(rows));
            self.working.iteration.set(Vec::new());
            self.current = start(context, self.step.clone())?;
        }
    }
}

/// Reads the rows of a recursive query's previous iteration.
pub struct WorkingRows {
    pub table: Rc<WorkingTable>,
    pub next: usize,
}

impl Operator for WorkingRows {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        let mut rows = self.table.rows.borrow_mut();
        let Some(rows) = rows.as_mut().filter(|rows| self.next < rows.len()) else {
            return Ok(false);
        };
        row.clone_from(rows.get(self.next)?);
        self.next += 1;
        Ok(true)
    }
}
