//! Executing plans.
//!
//! Rows are pulled one at a time. An operator owns its state and borrows the session only during a
//! call, so a query can be suspended between any two rows and resumed later.
//!
//! An operator that holds rows in memory, such as a sort, stays within a [`Budget`]. The leaf
//! operators check for interrupts, so every loop over rows can be cancelled.

mod change;
mod combine;
mod group;
mod join;
mod lock;
mod scan;
mod sort;
mod stream;
mod subquery;
mod suspend;
mod upsert;
mod window;
mod with;

use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState, memory};
use wakeline_value::Value;

pub use self::change::start_change;
pub use self::scan::TableScan;
pub use self::subquery::{CachedResult, answer};
pub use self::suspend::{materialize, pinned};
pub use self::with::{Spool, completing};
use crate::context::Context;
use crate::plan::Plan;
use crate::views::sequence_row;

pub type Row = Vec<Value>;

pub trait Operator {
    /// Puts the next row in `row`, or returns false at the end. The caller must not call this again
    /// after false or an error.
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool>;
}

pub type Rows = Box<dyn Operator>;

pub fn start(context: &mut Context, plan: Plan) -> Result<Rows> {
    Ok(match plan {
        Plan::Values(rows) => Box::new(stream::Values(rows.into_iter())),
        Plan::Scan(scan) => Box::new(scan::TableScan::open(context, scan)?),
        Plan::Lock(lock) => Box::new(lock::LockRows::open(context, *lock)?),
        Plan::View(view, computed) => {
            let rows =
                computed.get().cloned().map_or_else(|| (view.rows)(context).map(Into::into), Ok)?;
            Box::new(stream::Shared { rows: computed.get_or_init(|| rows).clone(), next: 0 })
        }
        Plan::Sequence(sequence) => {
            Box::new(stream::Ready(vec![sequence_row(context, &sequence)?].into_iter()))
        }
        Plan::Join(join) => Box::new(join::Joined::open(context, *join)?),
        Plan::CteScan(table) => with::read(context, &table)?,
        Plan::Recursion(recursion) => Box::new(with::RecursiveUnion::open(context, *recursion)?),
        Plan::Working(table) => Box::new(stream::Ready(table.rows.borrow().clone().into_iter())),
        Plan::Complete(input, changes) => {
            let input = start(context, *input)?;
            completing(context, input, changes)?
        }
        Plan::Append(sides) => {
            let [current, then] = start_both(context, *sides)?;
            Box::new(combine::Append { current, then: Some(then) })
        }
        Plan::SetOp { sides, keeps_common, all } => {
            let sides = start_both(context, *sides)?;
            Box::new(combine::SetOp::new(context, sides, keeps_common, all))
        }
        Plan::Ordinality(input) => {
            Box::new(stream::Ordinality { input: start(context, *input)?, count: 0 })
        }
        Plan::Unique(input, places) => {
            Box::new(stream::Unique { input: start(context, *input)?, places, previous: None })
        }
        Plan::Filter(input, mut condition) => {
            condition.fold(context)?;
            Box::new(stream::Filter { input: start(context, *input)?, condition })
        }
        Plan::Project(input, mut outputs) => {
            fold_all(context, &mut outputs)?;
            Box::new(stream::Project {
                input: start(context, *input)?,
                outputs,
                source: Row::new(),
            })
        }
        Plan::ProjectSet(input, calls) => {
            Box::new(stream::ProjectSet::new(start(context, *input)?, calls))
        }
        Plan::Group { input, mut keys, mut aggregates } => {
            fold_all(context, &mut keys)?;
            aggregates.iter_mut().try_for_each(|call| fold_all(context, &mut call.arguments))?;
            let input = start(context, *input)?;
            Box::new(stream::Blocking::new(|context| {
                group::group(context, input, keys, aggregates)
            }))
        }
        Plan::Windows(input, calls) => {
            let input = start(context, *input)?;
            Box::new(stream::Blocking::new(move |context| window::compute(context, input, &calls)))
        }
        Plan::Distinct(input) => Box::new(group::Distinct::new(start(context, *input)?, context)),
        Plan::SortLimit { input, keys, limit_clause } => {
            let input = start(context, *input)?;
            sort::sort_limit(context, input, keys, &limit_clause)?
        }
    })
}

fn start_both(context: &mut Context, [left, right]: [Plan; 2]) -> Result<[Rows; 2]> {
    Ok([start(context, left)?, start(context, right)?])
}

fn fold_all(context: &mut Context, exprs: &mut [Expr]) -> Result<()> {
    exprs.iter_mut().try_for_each(|expr| expr.fold(context))
}

fn row_bytes(row: &[Value]) -> usize {
    size_of::<Row>() + row.iter().map(Value::memory_bytes).sum::<usize>()
}

/// Tracks the memory that one operator holds, and limits it to `work_mem`.
struct Budget {
    operation: &'static str,
    used_bytes: usize,
    limit_bytes: usize,
    /// The usage at which to check again that the process has enough free memory.
    granted_bytes: usize,
}

impl Budget {
    fn new(operation: &'static str, context: &Context) -> Budget {
        let limit_bytes = context.settings.current().work_mem.try_into().unwrap_or(usize::MAX);
        Budget { operation, used_bytes: 0, limit_bytes, granted_bytes: memory::SMALL_BYTES / 2 }
    }

    fn is_exceeded(&self) -> bool {
        self.used_bytes > self.limit_bytes
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.used_bytes += bytes;
        self.check()
    }

    fn check(&mut self) -> Result<()> {
        if !self.is_exceeded() {
            if self.used_bytes > self.granted_bytes {
                // Require room to double, plus as much again for the collections' spare capacity.
                memory::require_room(2 * self.used_bytes)?;
                self.granted_bytes = 2 * self.used_bytes;
            }
            return Ok(());
        }
        let operation = self.operation;
        let kilobytes = self.limit_bytes >> 10;
        let message = format!("{operation} needs more memory than work_mem ({kilobytes} kB)");
        Err(Error::new(SqlState::OUT_OF_MEMORY, message)
            .hint("Raise work_mem for this session, or ask for fewer rows."))
    }
}
