//! Executing plans.
//!
//! Rows are pulled one at a time. An operator owns its state and borrows the session only during a
//! call, so a query can be suspended between any two rows and resumed later.
//!
//! An operator that holds rows in memory, such as a sort, [spills](spill) those that do not fit.
//! The leaf operators check for interrupts, so every loop over rows can be cancelled.

mod change;
mod combine;
mod condition;
mod distinct;
mod fallback;
mod group;
mod hashed;
mod hints;
mod join;
mod keys;
mod lock;
mod measure;
mod runs;
mod scan;
mod sort;
mod spill;
mod stream;
mod subquery;
mod suspend;
mod upsert;
mod window;
mod with;

use std::rc::Rc;

use wakeline_expr::Expr;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Value;

pub use self::change::start_change;
pub use self::scan::TableScan;
pub use self::spill::{HashTable, RowBuffer};
pub use self::subquery::{CachedResult, answer};
pub use self::suspend::{materialize, pinned};
pub use self::with::{Spool, completing};
use crate::context::Context;
use crate::dictionary::RelationKey;
use crate::plan::{Plan, ViewScan, reads_outer_row};
use crate::stack::check_stack;
use crate::views::sequence_row;

pub type Row = Vec<Value>;

pub trait Operator {
    /// Puts the next row in `row`, or returns false at the end. The caller must not call this again
    /// after false or an error.
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool>;
}

pub type Rows = Box<dyn Operator>;

pub fn start(context: &mut Context, plan: Plan) -> Result<Rows> {
    check_stack()?;
    Ok(match plan {
        Plan::Values(rows) => Box::new(stream::Values(rows.into_iter())),
        Plan::Scan(scan) => fallback::start_scan(context, *scan)?,
        Plan::Lock(lock) => Box::new(lock::LockRows::open(context, *lock)?),
        Plan::View(scan) => Box::new(stream::Shared { rows: view_rows(context, *scan)?, next: 0 }),
        Plan::Select(_) | Plan::WrittenJoin(_) => {
            return Err(Error::new(
                SqlState::INTERNAL_ERROR,
                "a query was run before it was planned",
            ));
        }
        Plan::Measured(input, gauge) => measure::start_measured(context, *input, gauge)?,
        Plan::Sequence(sequence) => {
            Box::new(stream::Shared { rows: [sequence_row(context, &sequence)?].into(), next: 0 })
        }
        Plan::Join(join) => join::start_join(context, *join)?,
        Plan::CteScan(table) => with::read(context, &table)?,
        Plan::Hashed(rows) => Box::new(hashed::Matching::open(context, &rows)?),
        Plan::Recursion(recursion) => Box::new(with::RecursiveUnion::open(context, *recursion)?),
        Plan::Working(table) => Box::new(with::WorkingRows { table, next: 0 }),
        Plan::Complete(input, changes) => {
            let input = start(context, *input)?;
            completing(context, input, changes)?
        }
        Plan::Append(sides) => {
            let [current, then] = start_both(context, *sides)?;
            Box::new(combine::Append { current, then: Some(then) })
        }
        Plan::Merge(sides, keys) => {
            Box::new(combine::Merge::new(start_both(context, *sides)?, keys))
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
        Plan::Filter(input, condition) => {
            let condition = condition::Condition::new(context, condition)?;
            Box::new(stream::Filter { input: start(context, *input)?, condition })
        }
        Plan::Guarded(input, guard) => stream::Blocking::rows(move |context| {
            let input = if guard.holds(&[], context)? { *input } else { Plan::Values(Vec::new()) };
            start(context, input)
        }),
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
        Plan::Group { input, mut keys, mut aggregates, sorted_by } => {
            fold_all(context, &mut keys)?;
            for call in &mut aggregates {
                fold_all(context, &mut call.arguments)?;
                fold_all(context, call.filter.as_mut_slice())?;
            }
            runs::for_each_run(start(context, *input)?, sorted_by, context, move |context, run| {
                Box::new(group::Groups::new(context, run, keys.clone(), aggregates.clone()))
            })
        }
        Plan::Windows { input, calls, presorted } => {
            window::over(start(context, *input)?, calls, presorted)
        }
        Plan::Distinct { input, sorted_by } => {
            let input = start(context, *input)?;
            Box::new(distinct::Distinct::new(context, input, sorted_by))
        }
        Plan::SortLimit { input, keys, presorted, limit_clause } => {
            let input = start(context, *input)?;
            sort::sort_limit(context, input, keys, presorted, &limit_clause)?
        }
    })
}

fn start_both(context: &mut Context, [left, right]: [Plan; 2]) -> Result<[Rows; 2]> {
    Ok([start(context, left)?, start(context, right)?])
}

fn fold_all(context: &mut Context, exprs: &mut [Expr]) -> Result<()> {
    exprs.iter_mut().try_for_each(|expr| expr.fold(context))
}

/// Whether a statement could finish without `error`, if it left out the optional work that met it. The classes here
/// are "not supported", "insufficient resources" and "limit exceeded".
fn may_be_avoided(error: &Error) -> bool {
    error.code.is_caused_by_a_row() || matches!(&error.code.as_str()[..2], "0A" | "53" | "54")
}

fn view_rows(context: &mut Context, scan: ViewScan) -> Result<Rc<[Row]>> {
    let ViewScan { view, key, kept_rows } = scan;
    let is_correlated = key.as_ref().is_some_and(reads_outer_row);
    let value = key.map(|key| key.eval(&[], context)).transpose()?;
    let key = match &value {
        Some(Value::Null) => return Ok(Rc::default()),
        // The id 0 stands for no relation, so the rows that have it can belong to any object.
        Some(Value::Int(id @ 1..)) => u32::try_from(*id).ok().map(|id| RelationKey::Id(Oid(id))),
        Some(Value::Text(name)) => Some(RelationKey::Name(name)),
        _ => None,
    };
    match kept_rows.get() {
        _ if is_correlated && key.is_some() => Ok(view.rows(context, key)?.into()),
        Some(rows) => Ok(rows.clone()),
        None => {
            let rows = view.rows(context, key)?;
            Ok(kept_rows.get_or_init(|| rows.into()).clone())
        }
    }
}

/// Makes the first values of `row` copies of `values`.
#[inline]
fn set_first(row: &mut [Value], values: &[Value]) {
    row.iter_mut().zip(values).for_each(|(place, value)| place.set(value));
}

/// Whether two lists of values are not distinct from each other.
#[inline]
fn agree(a: &[Value], b: &[Value]) -> bool {
    // Identical values are the usual case, and comparing two `jsonb` values would parse both.
    a.iter().zip(b).all(|pair| match pair {
        (Value::Int(a), Value::Int(b)) => a == b,
        (a, b) => a == b || a.compare(b).is_eq(),
    })
}
