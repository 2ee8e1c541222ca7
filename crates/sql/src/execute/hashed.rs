//! Reading the rows that match a correlated subquery's outer row from a hash table, which all its runs share.

use std::rc::Rc;

use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::Value;

use super::spill::{Hash, HashTable, HashTableBuilder, Probe};
use super::{Operator, Row, start};
use crate::context::Context;
use crate::plan::HashedRows;

/// It may return rows with other keys too.
pub struct Matching {
    table: Rc<HashTable>,
    probe: Probe,
}

impl Matching {
    pub fn open(context: &mut Context, rows: &HashedRows) -> Result<Matching> {
        let table = match rows.table.get() {
            Some(table) => table.clone(),
            None => {
                // The work of building is no part of what a run costs.
                let tested_rows = context.tested_rows;
                let built = build(context, rows)?;
                context.tested_rows = tested_rows;
                rows.table.get_or_init(|| built.into()).clone()
            }
        };
        let (mut probe, mut key) = (Probe::default(), Row::new());
        Expr::eval_all(&rows.hashing.outer_keys, &[], context, &mut key)?;
        table.seek(&mut probe, Some(Hash::of(&key)));
        Ok(Matching { table, probe })
    }
}

fn build(context: &mut Context, HashedRows { hashing, .. }: &HashedRows) -> Result<HashTable> {
    let mut input = start(context, hashing.plan.clone())?;
    let mut builder = HashTableBuilder::new(context);
    let (mut row, mut key) = (Row::new(), Row::new());
    while input.next(context, &mut row)? {
        Expr::eval_all(&hashing.inner_keys, &row, context, &mut key)?;
        if !key.iter().any(Value::is_null) {
            builder.add(context, Hash::of(&key), &row)?;
        }
    }
    drop(input);
    builder.finish(context)
}

impl Operator for Matching {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        Ok(self.table.next(&mut self.probe, 0, row)?.is_some())
    }
}
