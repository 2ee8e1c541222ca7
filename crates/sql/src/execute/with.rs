//! Executing `WITH` queries.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::key;

use super::spill::{Budget, RowBuffer, row_bytes};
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
        Producer::Query(plan) if table.readers.get() == 1 => start(context, plan.clone()),
        _ => Ok(Box::new(Reader { spool: spool(context, table)?, place: 0 })),
    }
}

fn spool(context: &mut Context, table: &CommonTable) -> Result<Rc<RefCell<Spool>>> {
    let version = table.dependencies.version();
    if let Some((_, spool)) = table.cached.borrow().as_ref().filter(|cached| cached.0 == version) {
        return Ok(spool.clone());
    }
    let source = match &table.producer {
        Producer::Query(plan) => start(context, plan.clone())?,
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

/// The memory that a row of a recursive `UNION` takes to remember, excluding its key.
const SEEN_ENTRY_BYTES: usize = 48;

pub struct RecursiveUnion {
    current: Rows,
    step: Plan,
    working: Rc<WorkingTable>,
    /// The rows of the current iteration, and their size in bytes.
    latest: (Vec<Row>, usize),
    seen: Option<HashSet<Box<[u8]>>>,
    budget: Budget,
}

impl RecursiveUnion {
    pub fn open(context: &mut Context, recursion: Recursion) -> Result<RecursiveUnion> {
        let Recursion { first, step, working, all } = recursion;
        let current = start(context, first)?;
        let budget = Budget::new(context);
        let seen = (!all).then(HashSet::new);
        Ok(RecursiveUnion { current, step, working, latest: Default::default(), seen, budget })
    }

    fn is_new(&mut self, context: &Context, row: &Row) -> Result<bool> {
        let Some(seen) = &mut self.seen else { return Ok(true) };
        // Keys are held as bytes, which take far less of a budget that cannot spill than values do.
        let mut encoded = Vec::new();
        row.iter().for_each(|value| key::encode_nullable(value, &mut encoded));
        let bytes = SEEN_ENTRY_BYTES + encoded.len();
        let is_new = seen.insert(encoded.into());
        self.spend(context, if is_new { bytes } else { 0 }).map(|()| is_new)
    }

    /// These rows do not spill, so that a recursion with no end fails before it fills the disk.
    fn spend(&mut self, context: &Context, bytes: usize) -> Result<()> {
        if self.budget.spend(context, bytes) {
            return Ok(());
        }
        let message = "a recursive query needs more memory than work_mem and the node allow";
        Err(Error::new(SqlState::OUT_OF_MEMORY, message)
            .hint("Check that the recursion ends, or raise work_mem for this session."))
    }
}

impl Operator for RecursiveUnion {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        loop {
            while self.current.next(context, row)? {
                if self.is_new(context, row)? {
                    let bytes = row_bytes(row);
                    self.spend(context, bytes)?;
                    self.latest.0.push(row.clone());
                    self.latest.1 += bytes;
                    return Ok(true);
                }
            }
            let (rows, bytes) = std::mem::take(&mut self.latest);
            if rows.is_empty() {
                return Ok(false);
            }
            self.budget.give_back(bytes);
            self.working.rows.replace(rows);
            self.working.iteration.set(Vec::new());
            self.current = start(context, self.step.clone())?;
        }
    }
}
