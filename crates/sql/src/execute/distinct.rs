//! `DISTINCT`, by hashing.

use wakeline_types::Result;

use super::runs::Runs;
use super::spill::{Batches, Hash, KeyTable};
use super::{Operator, Row, Rows};
use crate::context::Context;

/// Works through one run of its sorted input at a time, so the order holds even if rows are put off.
pub struct Distinct {
    input: Runs,
    batches: Batches,
    seen: KeyTable,
}

impl Distinct {
    pub fn new(context: &Context, input: Rows, sorted_by: Vec<usize>) -> Distinct {
        Distinct {
            input: Runs::new(input, sorted_by),
            batches: Batches::new(context),
            seen: KeyTable::default(),
        }
    }
}

impl Operator for Distinct {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        loop {
            let has_row = match self.batches.put_off_rows() {
                Some(rows) => rows.next(context, row)?,
                None => self.input.next(context, row)?,
            };
            if !has_row {
                self.seen = KeyTable::default();
                if !self.batches.advance()? && !self.input.advance() {
                    return Ok(false);
                }
                continue;
            }
            let hash = Hash::of(row);
            if self.seen.find(hash, row).is_some() {
                continue;
            }
            if self.batches.is_full() {
                self.batches.put_off(hash, row)?;
                continue;
            }
            self.seen.insert(hash, row);
            return self.batches.spend(context, KeyTable::entry_bytes(row)).map(|()| true);
        }
    }
}
