//! `DISTINCT`, by hashing.

use foldhash::HashSet;
use wakeline_types::Result;

use super::spill::{Batches, ENTRY_BYTES};
use super::stream::Runs;
use super::{Operator, Row, Rows, encode_hash_key};
use crate::context::Context;

/// Works through one run of its sorted input at a time, so the order holds even if rows are put off.
pub struct Distinct {
    input: Runs,
    batches: Batches,
    seen: HashSet<Box<[u8]>>,
    hash_key: Vec<u8>,
}

impl Distinct {
    pub fn new(context: &Context, input: Rows, sorted_by: Vec<usize>) -> Distinct {
        Distinct {
            input: Runs::new(input, sorted_by),
            batches: Batches::new(context),
            seen: HashSet::default(),
            hash_key: Vec::new(),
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
                // Clearing takes time in proportion to the capacity, which one long run may have raised.
                self.seen.shrink_to_fit();
                self.seen.clear();
                if !self.batches.advance()? && !self.input.advance() {
                    return Ok(false);
                }
                continue;
            }
            encode_hash_key(row, &mut self.hash_key);
            if self.seen.contains(&self.hash_key[..]) {
                continue;
            }
            if self.batches.is_full() {
                self.batches.put_off(&self.hash_key, row)?;
                continue;
            }
            self.seen.insert(self.hash_key[..].into());
            return self.batches.spend(context, ENTRY_BYTES + self.hash_key.len()).map(|()| true);
        }
    }
}
