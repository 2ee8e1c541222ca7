//! `UNION ALL`, `INTERSECT` and `EXCEPT`.

use std::collections::HashMap;

use wakeline_types::Result;

use super::group::{ENTRY_BYTES, identify};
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
pub struct Compare {
    left: Rows,
    /// `None` once its rows have been counted.
    right: Option<Rows>,
    keeps_common: bool,
    all: bool,
    counts: HashMap<Box<[u8]>, u64>,
    identity: Vec<u8>,
    budget: Budget,
}

impl Compare {
    pub fn new(context: &Context, [left, right]: [Rows; 2], keeps_common: bool, all: bool) -> Self {
        let budget = Budget::new(if keeps_common { "INTERSECT" } else { "EXCEPT" }, context);
        Compare {
            left,
            right: Some(right),
            keeps_common,
            all,
            counts: HashMap::new(),
            identity: Vec::new(),
            budget,
        }
    }

    fn count_current(&mut self) -> Result<()> {
        match self.counts.get_mut(&self.identity[..]) {
            Some(count) => *count += 1,
            None => {
                self.budget.spend(ENTRY_BYTES + self.identity.len())?;
                self.counts.insert(self.identity[..].into(), 1);
            }
        }
        Ok(())
    }
}

impl Operator for Compare {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if let Some(mut right) = self.right.take() {
            while right.next(context, row)? {
                identify(row, &mut self.identity);
                self.count_current()?;
            }
        }
        while self.left.next(context, row)? {
            identify(row, &mut self.identity);
            let count = self.counts.get_mut(&self.identity[..]).filter(|count| **count > 0);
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
