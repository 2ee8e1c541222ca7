//! `UNION ALL`, `INTERSECT` and `EXCEPT`.

use wakeline_types::Result;
use wakeline_value::Value;

use super::spill::{Batches, Hash, KeyTable, compare_rows};
use super::{Operator, Row, Rows};
use crate::context::Context;
use crate::plan::SortKey;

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

/// `UNION ALL` of two sorted sides, which keeps their order.
pub struct Merge {
    sides: [MergedSide; 2],
    keys: Vec<SortKey<usize>>,
}

struct MergedSide {
    /// `None` once it is exhausted.
    input: Option<Rows>,
    /// The side's next row, if it has been read.
    ahead: Option<Row>,
}

impl Merge {
    pub fn new(sides: [Rows; 2], keys: Vec<SortKey<usize>>) -> Merge {
        Merge { sides: sides.map(|input| MergedSide { input: Some(input), ahead: None }), keys }
    }
}

impl Operator for Merge {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        for side in self.sides.iter_mut().filter(|side| side.ahead.is_none()) {
            match side.input.as_mut().map_or(Ok(false), |input| input.next(context, row))? {
                true => side.ahead = Some(std::mem::take(row)),
                false => side.input = None,
            }
        }
        let [left, right] = &mut self.sides;
        let first = match (&left.ahead, &right.ahead) {
            (Some(a), Some(b)) if compare_rows(&self.keys, a, b).is_le() => left,
            (_, Some(_)) => right,
            (_, None) => left,
        };
        Ok(first.ahead.take().map(|first| *row = first).is_some())
    }
}

/// `INTERSECT` or `EXCEPT`. Counts the right side's rows, and then streams the left side's rows
/// against those counts.
pub struct SetOp {
    left: Rows,
    /// `None` once its rows have been read.
    right: Option<Rows>,
    keeps_common: bool,
    all: bool,
    counts: Vec<u64>,
    /// The rows that `counts` counts.
    counted: KeyTable,
    batches: Batches,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Left,
    Right,
}

impl SetOp {
    pub fn new(context: &Context, [left, right]: [Rows; 2], keeps_common: bool, all: bool) -> Self {
        SetOp {
            left,
            right: Some(right),
            keeps_common,
            all,
            counts: Vec::new(),
            counted: KeyTable::default(),
            batches: Batches::new(context),
        }
    }

    /// Reads the next row of the batch, in which the right side's rows come first. A row that was put off
    /// ends in whether it is from the right.
    fn read(&mut self, context: &mut Context, row: &mut Row) -> Result<Option<Side>> {
        if let Some(rows) = self.batches.put_off_rows() {
            let has_row = rows.next(context, row)?;
            let side = if row.pop() == Some(Value::Bool(true)) { Side::Right } else { Side::Left };
            return Ok(has_row.then_some(side));
        }
        if self.right.as_mut().map_or(Ok(false), |right| right.next(context, row))? {
            return Ok(Some(Side::Right));
        }
        self.right = None;
        Ok(self.left.next(context, row)?.then_some(Side::Left))
    }
}

impl Operator for SetOp {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        loop {
            let Some(side) = self.read(context, row)? else {
                self.counts.clear();
                self.counted = KeyTable::default();
                if self.batches.advance()? {
                    continue;
                }
                return Ok(false);
            };
            let hash = Hash::of(row);
            let is_common =
                match self.counted.find(hash, row).map(|number| &mut self.counts[number]) {
                    Some(count) if side == Side::Right => {
                        *count += 1;
                        true
                    }
                    Some(0) => false,
                    // Without `ALL`, the count is left so that later duplicates of this row are dropped.
                    Some(count) => {
                        if self.all {
                            *count -= 1;
                        } else if self.keeps_common {
                            *count = 0;
                        }
                        true
                    }
                    None if self.batches.is_full() => {
                        row.push(Value::Bool(side == Side::Right));
                        self.batches.put_off(hash, row)?;
                        continue;
                    }
                    None => {
                        if side == Side::Right || !self.all && !self.keeps_common {
                            self.counted.insert(hash, row);
                            self.counts.push(1);
                            self.batches.spend(context, KeyTable::entry_bytes(row))?;
                        }
                        false
                    }
                };
            if side == Side::Left && is_common == self.keeps_common {
                return Ok(true);
            }
        }
    }
}
