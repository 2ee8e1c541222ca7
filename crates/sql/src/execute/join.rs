//! Joins.

use std::collections::HashMap;

use wakeline_expr::{Expr, ExprKind};
use wakeline_types::Result;
use wakeline_value::Value;

use super::group::{ENTRY_BYTES, encode_hash_key};
use super::{Budget, Operator, Row, Rows, fold_all, row_bytes, start};
use crate::context::Context;
use crate::plan::{Join, Method, Plan, Search, Side};

pub struct Joined {
    /// `None` once the outer side is exhausted.
    outer: Option<Rows>,
    outer_row: Row,
    outer_width: usize,
    keeps_outer: bool,
    matcher: Matcher,
    /// Whether the current outer row has had a match. `None` between outer rows.
    matched: Option<bool>,
}

impl Joined {
    pub fn open(context: &mut Context, join: Join) -> Result<Joined> {
        let Join { outer, search } = join;
        Ok(Joined {
            outer: Some(start(context, outer.plan)?),
            outer_row: Row::new(),
            outer_width: outer.places.len(),
            keeps_outer: outer.preserved,
            matcher: Matcher::new(context, search)?,
            matched: None,
        })
    }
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
                }
                continue;
            };
            let found = self.matcher.next_match(context, &self.outer_row, row)?;
            self.matched = found.then_some(true);
            if found {
                return Ok(true);
            }
            if self.keeps_outer && !matched {
                let inner = &self.matcher.inner;
                combine(inner, &self.outer_row, &vec![Value::Null; inner.places.len()], row);
                return Ok(true);
            }
        }
        self.matcher.next_unmatched(context, &self.outer_row, row)
    }
}

fn combine(inner: &Side, outer_row: &[Value], inner_row: &[Value], row: &mut Row) {
    let parts =
        if inner.places.start == 0 { [inner_row, outer_row] } else { [outer_row, inner_row] };
    row.clear();
    parts.into_iter().for_each(|part| row.extend_from_slice(part));
}

/// Finds the inner rows that match an outer row.
pub struct Matcher {
    inner: Side,
    condition: Option<Expr>,
    method: Method,
    /// For a nested loop, the inner side's rows for the current outer row.
    run: Option<Rows>,
    /// For a hash join, the inner side's rows. The table is built on first use.
    table: Option<HashTable>,
    /// The index in the hash table of the next entry to try.
    candidate: Option<usize>,
    scratch: Row,
    hash_key: Vec<u8>,
}

#[derive(Default)]
struct HashTable {
    entries: Vec<Entry>,
    /// The indexes of the first and the last entry with each key.
    chains: HashMap<Box<[u8]>, [usize; 2]>,
    /// How many entries the final scan for unmatched inner rows has passed.
    swept: usize,
}

struct Entry {
    row: Row,
    next: Option<usize>,
    matched: bool,
}

impl Matcher {
    pub fn new(context: &mut Context, search: Search) -> Result<Matcher> {
        let Search { inner, mut condition, method } = search;
        fold_all(context, condition.as_mut_slice())?;
        Ok(Matcher {
            inner,
            condition,
            method,
            run: None,
            table: None,
            candidate: None,
            scratch: Row::new(),
            hash_key: Vec::new(),
        })
    }

    /// For a hash join, an `IN` condition for each outer key that lists the inner side's values.
    /// Every outer row with a match satisfies these, so they can restrict the outer scan.
    pub fn key_conditions(&mut self, context: &mut Context) -> Result<Vec<Expr>> {
        self.build(context)?;
        let (Method::Hash { outer_keys, inner_keys }, Some(table)) = (&self.method, &self.table)
        else {
            return Ok(Vec::new());
        };
        let among = |(outer, inner): (&Expr, &Expr)| {
            let values = table.entries.iter().map(|entry| inner.eval(&entry.row, context));
            let mut values: Row = values.collect::<Result<_>>()?;
            values.sort_by(Value::compare);
            values.dedup_by(|a, b| a.compare(b).is_eq());
            Ok(Expr::boolean(ExprKind::In(outer.clone().into(), values)))
        };
        outer_keys.iter().zip(inner_keys).map(among).collect()
    }

    pub fn seek(&mut self, context: &mut Context, outer_row: &[Value]) -> Result<()> {
        self.build(context)?;
        match &self.method {
            Method::Repeat(correlation) => {
                let mut values = Row::new();
                Expr::eval_all(&correlation.values, outer_row, context, &mut values)?;
                correlation.bindings.set(values);
                self.run = Some(start(context, self.inner.plan.clone())?);
            }
            Method::Hash { outer_keys, .. } => {
                Expr::eval_all(outer_keys, outer_row, context, &mut self.scratch)?;
                encode_hash_key(&self.scratch, &mut self.hash_key);
                let chain = self.table.as_ref().and_then(|all| all.chains.get(&self.hash_key[..]));
                self.candidate = chain.map(|[first, _]| *first);
            }
        }
        Ok(())
    }

    /// Puts in `row` the next joined row for the outer row last passed to `seek`.
    pub fn next_match(
        &mut self,
        context: &mut Context,
        outer_row: &[Value],
        row: &mut Row,
    ) -> Result<bool> {
        let holds = |row: &Row, context: &mut Context| {
            self.condition.as_ref().map_or(Ok(true), |condition| condition.holds(row, context))
        };
        while let Some(run) = &mut self.run
            && run.next(context, &mut self.scratch)?
        {
            combine(&self.inner, outer_row, &self.scratch, row);
            if holds(row, context)? {
                return Ok(true);
            }
        }
        while let Some((place, table)) = self.candidate.zip(self.table.as_mut()) {
            context.backend.check()?;
            let entry = &mut table.entries[place];
            self.candidate = entry.next;
            combine(&self.inner, outer_row, &entry.row, row);
            if holds(row, context)? {
                entry.matched = true;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn next_unmatched(
        &mut self,
        context: &mut Context,
        nulls: &Row,
        row: &mut Row,
    ) -> Result<bool> {
        if !self.inner.preserved {
            return Ok(false);
        }
        self.build(context)?;
        while let Some(table) = &mut self.table
            && let Some(entry) = table.entries.get(table.swept)
        {
            context.backend.check()?;
            table.swept += 1;
            if !entry.matched {
                combine(&self.inner, nulls, &entry.row, row);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn build(&mut self, context: &mut Context) -> Result<()> {
        let (Method::Hash { inner_keys, .. }, None) = (&self.method, &self.table) else {
            return Ok(());
        };
        let plan = std::mem::replace(&mut self.inner.plan, Plan::Values(Vec::new()));
        let mut rows = start(context, plan)?;
        let mut budget = Budget::new("a join", context);
        let mut table = HashTable::default();
        let mut row = Row::new();
        while rows.next(context, &mut row)? {
            Expr::eval_all(inner_keys, &row, context, &mut self.scratch)?;
            let place = table.entries.len();
            // A null key matches nothing, so its entry is left out of the chains.
            if !self.scratch.iter().any(Value::is_null) {
                encode_hash_key(&self.scratch, &mut self.hash_key);
                if let Some([_, last]) = table.chains.get_mut(&self.hash_key[..]) {
                    table.entries[std::mem::replace(last, place)].next = Some(place);
                } else {
                    budget.used_bytes += ENTRY_BYTES + self.hash_key.len();
                    table.chains.insert(self.hash_key[..].into(), [place; 2]);
                }
            }
            budget.spend(row_bytes(&row))?;
            table.entries.push(Entry { row: row.clone(), next: None, matched: false });
        }
        self.table = Some(table);
        Ok(())
    }
}
