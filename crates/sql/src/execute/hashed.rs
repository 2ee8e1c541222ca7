//! Reading the rows that match a correlated subquery's outer row from a hash table, which all its runs share.

use std::rc::Rc;

use wakeline_expr::Expr;
use wakeline_types::Result;

use super::join::hash_rows;
use super::spill::{Hash, HashTable, Probe};
use super::{Operator, Row};
use crate::context::Context;
use crate::plan::{HashedRows, Hashing};

/// The rows whose keys have the same hash as the outer row's. A filter above must still compare the keys.
pub struct Matching {
    table: Rc<HashTable>,
    probe: Probe,
}

impl Matching {
    pub fn open(context: &mut Context, rows: &HashedRows) -> Result<Matching> {
        let Hashing { plan, inner_keys, outer_keys } = &rows.hashing;
        let table = match rows.table.get() {
            Some(table) => table.clone(),
            None => {
                // The work of building is no part of what a run costs.
                let tested_rows = context.tested_rows;
                let built = hash_rows(context, plan.clone(), inner_keys, false)?;
                context.tested_rows = tested_rows;
                rows.table.get_or_init(|| built.into()).clone()
            }
        };
        let (mut probe, mut key) = (Probe::default(), Row::new());
        Expr::eval_all(outer_keys, &[], context, &mut key)?;
        table.seek(&mut probe, Some(Hash::of(&key)));
        Ok(Matching { table, probe })
    }
}

impl Operator for Matching {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        Ok(self.table.next(&mut self.probe, 0, row)?.is_some())
    }
}
