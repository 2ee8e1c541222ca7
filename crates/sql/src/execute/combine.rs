//! `UNION ALL`, `INTERSECT` and `EXCEPT`.

use std::collections::HashMap;

use wakeline_types::Result;

use super::group::{ENTRY_BYTES, encode_hash_key};
use super::{Budget, Operator, Row, Rows};
use crate::context::Context;

pub struct Append {
    pub current: Rows,
    pub then: Option<Rows>,
}

impl Operator for Append {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        while !self.current.next(context, row)? {
            let Some(next) = self.then.take() else { return Ok(false) };
            self.current = next;
        }
        Ok(true)
    }
}

/// `INTERSECT` or `EXCEPT`. Counts the right side's rows, and then streams the left side's rows
/// against those counts.
pub struct SetOp {
    left: Rows,
    /// `None` once its rows have been counted.
    right: Option<Rows>,
    keeps_common: bool,
    all: bool,
    counts: HashMap<Box<[u8]>, u64>,
    hash_key: Vec<u8>,
    budget: Budget,
}

impl SetOp {
    pub fn new(context: &Context, [left, right]: [Rows; 2], keeps_common: bool, all: bool) -> Self {
        let budget = Budget::new(if keeps_common { "INTERSECT" } else { "EXCEPT" }, context);
        SetOp {
            left,
            right: Some(right),
            keeps_common,
            all,
            counts: HashMap::new(),
            hash_key: Vec::new(),
            budget,
        }
    }

    fn count_current(&mut self) -> Result<()> {
        match self.counts.get_mut(&self.hash_key[..]) {
            Some(count) => *count += 1,
            None => {
                self.budget.spend(ENTRY_BYTES + self.hash_key.len())?;
                self.counts.insert(self.hash_key[..].into(), 1);
            }
        }
        Ok(())
    }
}

impl Operator for SetOp {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if let Some(mut right) = self.right.take() {
            while right.next(context, row)? {
                encode_hash_key(row, &mut self.hash_key);
                self.count_current()?;
            }
        }
        while self.left.next(context, row)? {
            encode_hash_key(row, &mut self.hash_key);
            let count = self.counts.get_mut(&self.hash_key[..]).filter(|count| **count > 0);
            let is_common = count.is_some();
            // Without `ALL`, update the count so that later duplicates of this row are dropped.
            match (count, self.all, self.keeps_common) {
                (Some(count), true, _) => *count -= 1,
                (Some(count), false, true) => *count = 0,
                (None, false, false) => self.count_current()?,
                _ => {}
            }
            if is_common == self.keeps_common {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
