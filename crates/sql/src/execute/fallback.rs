//! An ordered scan that turns to its [`Fallback`] when no limit has stopped it in time.

use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::Value;

use super::condition::Condition;
use super::sort::{WithoutKeys, keys_in_place};
use super::spill::{Sorter, compare_rows};
use super::{Operator, Row, Rows, TableScan, agree, may_be_avoided};
use crate::context::Context;
use crate::plan::{Fallback, Scan};

/// Rows that are wider than this cost about as much to read in any order.
const ROW_BYTES_MAX: usize = 1 << 10;

pub fn start_scan(context: &mut Context, mut scan: Scan) -> Result<Rows> {
    let fallback = scan.fallback.take();
    let input = Box::new(TableScan::open(context, scan)?);
    Ok(match fallback {
        Some(_) => Box::new(FallingBack { input, fallback, rows: 0, last_keys: None }),
        None => input,
    })
}

struct FallingBack {
    input: Rows,
    /// This is `None` once the fallback has been tried.
    fallback: Option<Box<Fallback>>,
    rows: u64,
    /// The sort keys of the last row that was returned, once the fallback is due.
    last_keys: Option<Row>,
}

impl Operator for FallingBack {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if !self.input.next(context, row)? {
            return Ok(false);
        }
        self.rows += 1;
        let Some(due) = self.fallback.as_ref().filter(|it| self.rows > it.after_rows) else {
            return Ok(true);
        };
        // The fallback waits for a row with new sort keys. Exactly the rows that sort before those keys
        // have then been returned.
        let keys = due.order.iter().map(|key| key.by.eval(row, context));
        let keys: Row = keys.collect::<Result<_>>()?;
        let begins_run = self.last_keys.as_ref().is_some_and(|last| !agree(last, &keys));
        let Some(fallback) = self.fallback.take_if(|_| begins_run) else {
            self.last_keys = Some(keys);
            return Ok(true);
        };
        match sorted_from(context, *fallback, &keys) {
            Ok(Some(rest)) => {
                self.input = rest;
                self.input.next(context, row)
            }
            // The first scan's limit may stop it before the row that failed, and it needs no room for a sort.
            Err(error) if !may_be_avoided(&error) => Err(error),
            Ok(None) | Err(_) => Ok(true),
        }
    }
}

fn has_wide_rows(context: &Context, scan: &Scan) -> Result<bool> {
    let samples = context.transaction()?.sample_rows(&scan.table)?;
    let bytes_of = |row: &Row| row.iter().map(Value::memory_bytes).sum::<usize>();
    Ok(samples.iter().any(|row| bytes_of(row) > ROW_BYTES_MAX))
}

/// The rows that pass the filter and sort at or after `first_keys`. Returns `None` if finding them costs
/// more than was expected.
fn sorted_from(
    context: &mut Context,
    fallback: Fallback,
    first_keys: &Row,
) -> Result<Option<Rows>> {
    let Fallback { scan, condition, order, read_rows_max, sorted_rows_max, .. } = fallback;
    if has_wide_rows(context, &scan)? {
        return Ok(None);
    }
    let (exprs, keys) = keys_in_place(order.into_iter());
    let mut condition = Condition::new(context, condition)?;
    let mut scan = TableScan::open(context, scan)?;
    let mut sorter = Sorter::new(context, keys.clone());
    let (mut row, mut keyed) = (Row::new(), Row::new());
    let (mut read_rows, mut sorted_rows) = (0, 0);
    while scan.next(context, &mut row)? {
        read_rows += 1;
        if read_rows > read_rows_max || sorted_rows > sorted_rows_max {
            return Ok(None);
        }
        if !condition.holds(&row, context)? {
            continue;
        }
        Expr::eval_all(&exprs, &row, context, &mut keyed)?;
        if compare_rows(&keys, &keyed, first_keys).is_lt() {
            continue;
        }
        sorted_rows += 1;
        keyed.append(&mut row);
        sorter.push(context, &keyed)?;
    }
    Ok(Some(Box::new(WithoutKeys { input: sorter.finish(context)?, keys: keys.len() })))
}
