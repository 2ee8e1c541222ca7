//! Joins. Each returns its rows in the order of the outer side, but for the unmatched inner rows of a full
//! join, which come last.

use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::{Value, set_width};

use super::hints::narrow_scan;
use super::spill::{Hash, HashTable, HashTableBuilder, Probe};
use super::stream::Blocking;
use super::{Operator, Row, Rows, fold_all, set_first, start};
use crate::context::Context;
use crate::plan::{Hashing, Join, Lookup, Plan, Scan, Search};

struct Joined {
    /// `None` once the outer side is exhausted.
    outer: Option<Rows>,
    outer_row: Row,
    outer_width: usize,
    keeps_outer: bool,
    matcher: Matcher,
    /// Whether the current outer row has had a match. `None` between outer rows.
    matched: Option<bool>,
}

/// The plan of a join can only guess at the values of its inner rows. So if it compares them all with each row of a
/// large table, they are read first, and may narrow the scan of that table.
pub fn start_join(context: &mut Context, mut join: Join) -> Result<Rows> {
    /// A scan that costs less than this is not worth planning again.
    const NARROWED_COST_MIN: f64 = 2000.0;
    let compares_all = join.search.hashing.as_ref().is_some_and(|it| it.inner_keys.is_empty());
    let is_costly = |(scan, _): (&mut Scan, _)| {
        scan.order.presorted == 0 && scan.estimate.cost > NARROWED_COST_MIN
    };
    let may_narrow =
        compares_all && !join.keeps_outer && join.outer.filtered_scan_mut().is_some_and(is_costly);
    let open = move |context: &mut Context| -> Result<Rows> {
        let Join { mut outer, outer_width, keeps_outer, search, .. } = join;
        let mut matcher = Matcher::new(context, search)?;
        if let Some((scan, filter)) = outer.filtered_scan_mut().filter(|_| may_narrow)
            && !matcher.narrow_outer(context, scan, filter)?
        {
            outer = Plan::Values(Vec::new());
        }
        Ok(Box::new(Joined {
            outer: Some(start(context, outer)?),
            outer_row: Row::new(),
            outer_width,
            keeps_outer,
            matcher,
            matched: None,
        }))
    };
    // The inner side may change data, so it must not run before the statement's first row is asked for.
    if may_narrow { Ok(Blocking::rows(open)) } else { open(context) }
}

impl Operator for Joined {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        while let Some(outer) = &mut self.outer {
            let Some(matched) = self.matched else {
                if outer.next(context, &mut self.outer_row)? {
                    self.matcher.seek(context, &self.outer_row)?;
                    self.matched = Some(false);
                } else {
                    self.outer = None;
                    self.outer_row = vec![Value::Null; self.outer_width];
                    self.matcher.seek_unmatched(context)?;
                }
                continue;
            };
            let found = self.matcher.next_match(context, &self.outer_row, row)?;
            self.matched = found.then_some(true);
            if found {
                return Ok(true);
            }
            if self.keeps_outer && !matched {
                row.clone_from(&self.outer_row);
                row.resize(self.outer_width + self.matcher.search.inner_width, Value::Null);
                return Ok(true);
            }
        }
        self.matcher.next_unmatched(context, &self.outer_row, row)
    }
}

fn combine(outer_row: &[Value], inner_row: &[Value], row: &mut Row) {
    set_width(row, outer_row.len() + inner_row.len());
    set_first(row, outer_row);
    set_first(&mut row[outer_row.len()..], inner_row);
}

#[inline(never)]
fn run_lookup(context: &mut Context, lookup: &mut Lookup, outer_row: &[Value]) -> Result<Rows> {
    let Lookup { plan, correlation, runs_max: runs_left } = lookup;
    *runs_left -= 1;
    let mut values = Row::new();
    Expr::eval_all(&correlation.values, outer_row, context, &mut values)?;
    correlation.bindings.set(values);
    start(context, plan.clone())
}

/// Finds the inner rows that match an outer row.
pub struct Matcher {
    search: Search,
    /// The rows that the last lookup gives.
    run: Option<Rows>,
    /// It is built on first use.
    table: Option<HashTable>,
    probe: Probe,
    /// In a full join, whether each row of the table has had a match.
    matched: Vec<bool>,
    scratch: Row,
}

impl Matcher {
    pub fn new(context: &mut Context, mut search: Search) -> Result<Matcher> {
        fold_all(context, search.condition.as_mut_slice())?;
        Ok(Matcher {
            search,
            run: None,
            table: None,
            probe: Probe::default(),
            matched: Vec::new(),
            scratch: Row::new(),
        })
    }

    /// If the inner rows fit in memory, has the outer `scan` read only the keys that they can match. Returns
    /// false if they can match none.
    pub fn narrow_outer(
        &mut self,
        context: &mut Context,
        scan: &mut Scan,
        filter: Option<&Expr>,
    ) -> Result<bool> {
        if self.search.lookup.is_none() {
            self.build(context)?;
        }
        match self.table.as_ref().filter(|table| table.is_in_memory()) {
            Some(table) => narrow_scan(context, scan, filter, &self.search, table),
            None => Ok(true),
        }
    }

    #[inline]
    pub fn seek(&mut self, context: &mut Context, outer_row: &[Value]) -> Result<()> {
        self.run = None;
        if let Some(lookup) = self.search.lookup.as_mut().filter(|it| it.runs_max > 0) {
            self.run = Some(run_lookup(context, lookup, outer_row)?);
            return Ok(());
        }
        if self.table.is_none() {
            self.build(context)?;
        }
        if let Some((hashing, table)) = self.search.hashing.as_ref().zip(self.table.as_ref()) {
            let key = Expr::borrow_all(&hashing.outer_keys, outer_row, context, &mut self.scratch)?;
            match key.iter().any(Value::is_null) {
                true => self.probe.end(),
                false => table.seek(&mut self.probe, Some(Hash::of(key))),
            }
        }
        Ok(())
    }

    /// Puts in `row` the next joined row for the outer row last passed to `seek`.
    #[inline]
    pub fn next_match(
        &mut self,
        context: &mut Context,
        outer_row: &[Value],
        row: &mut Row,
    ) -> Result<bool> {
        let holds = |row: &Row, context: &mut Context| {
            self.search.condition.as_ref().map_or(Ok(true), |it| it.holds(row, context))
        };
        while let Some(run) = &mut self.run
            && run.next(context, &mut self.scratch)?
        {
            combine(outer_row, &self.scratch, row);
            if holds(row, context)? {
                return Ok(true);
            }
        }
        while let Some(table) = &self.table
            && let Some(number) = table.next(&mut self.probe, outer_row.len(), row)?
        {
            context.backend.check()?;
            set_first(row, outer_row);
            if holds(row, context)? {
                if let Some(matched) = self.matched.get_mut(number) {
                    *matched = true;
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn seek_unmatched(&mut self, context: &mut Context) -> Result<()> {
        self.probe.end();
        if self.search.keeps_inner {
            self.build(context)?;
            self.table.iter().for_each(|table| table.seek(&mut self.probe, None));
        }
        Ok(())
    }

    fn next_unmatched(&mut self, context: &Context, nulls: &Row, row: &mut Row) -> Result<bool> {
        while let Some(table) = &self.table
            && let Some(number) = table.next(&mut self.probe, nulls.len(), row)?
        {
            context.backend.check()?;
            if !self.matched[number] {
                set_first(row, nulls);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn build(&mut self, context: &mut Context) -> Result<()> {
        let (Some(Hashing { plan, inner_keys, .. }), None) =
            (&mut self.search.hashing, &self.table)
        else {
            return Ok(());
        };
        let table = hash_rows(context, plan.take(), inner_keys, self.search.keeps_inner)?;
        if self.search.keeps_inner {
            self.matched = vec![false; table.len()];
        }
        self.table = Some(table);
        Ok(())
    }
}

/// Puts the rows of `plan` in a table by their `keys`. A null key matches nothing, so its row is left out unless
/// the caller `keeps_unmatched` rows.
pub fn hash_rows(
    context: &mut Context,
    plan: Plan,
    keys: &[Expr],
    keeps_unmatched: bool,
) -> Result<HashTable> {
    let mut rows = start(context, plan)?;
    let mut builder = match keys.is_empty() {
        true => HashTableBuilder::unpacked(context),
        false => HashTableBuilder::new(context),
    };
    let (mut row, mut scratch) = (Row::new(), Row::new());
    while rows.next(context, &mut row)? {
        let key = Expr::borrow_all(keys, &row, context, &mut scratch)?;
        if keeps_unmatched || !key.iter().any(Value::is_null) {
            builder.add(context, Hash::of(key), &row)?;
        }
    }
    drop(rows);
    builder.finish(context)
}
