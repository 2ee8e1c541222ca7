//! Reading a table, one range of keys after another.

use std::ops::Bound;
use std::sync::Arc;
use std::vec;

use wakeline_catalog::Table;
use wakeline_engine::{Cursor, Direction, KeyFilter, RowId};
use wakeline_expr::Comparison;
use wakeline_types::Result;
use wakeline_value::{Type, Value};

use super::{Operator, Row};
use crate::context::Context;
use crate::plan::{KeyBound, Scan};

pub struct TableScan {
    table: Arc<Table>,
    index: Option<usize>,
    wanted: Vec<bool>,
    has_row_ids: bool,
    direction: Direction,
    /// The ranges that have not been started, in scan order.
    ranges: vec::IntoIter<KeyFilter>,
    cursor: Option<Cursor>,
}

impl TableScan {
    pub fn open(context: &mut Context, scan: Scan) -> Result<TableScan> {
        let mut ranges = key_ranges(context, &scan)?;
        if scan.backward {
            ranges.reverse();
        }
        Ok(TableScan {
            table: scan.table,
            index: scan.index,
            wanted: scan.wanted,
            has_row_ids: scan.has_row_ids,
            direction: if scan.backward { Direction::Backward } else { Direction::Forward },
            ranges: ranges.into_iter(),
            cursor: None,
        })
    }

    pub fn next_with_id(&mut self, context: &Context, row: &mut Row) -> Result<Option<RowId>> {
        loop {
            context.backend.check()?;
            if let Some(cursor) = &mut self.cursor
                && let Some(id) = cursor.next_row(row)?
            {
                return Ok(Some(id));
            }
            let Some(range) = self.ranges.next() else { return Ok(None) };
            let transaction = context.transaction()?;
            let table = &self.table;
            let cursor = match self.index {
                Some(place) => {
                    transaction.scan_index(table, &table.indexes[place], &range, self.direction)
                }
                None => transaction.scan(table, &range, self.direction),
            };
            self.cursor = Some(cursor.only_columns(self.wanted.clone()));
        }
    }
}

impl Operator for TableScan {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let Some(id) = self.next_with_id(context, row)? else { return Ok(false) };
        if self.has_row_ids {
            row.push(id.to_value());
        }
        Ok(true)
    }
}

/// The key ranges that a scan's conditions select. They are ascending and do not overlap.
fn key_ranges(context: &mut Context, scan: &Scan) -> Result<Vec<KeyFilter>> {
    let keys = scan.keys();
    let mut types = keys.iter().map(|key| key.ty);
    let mut prefixes = vec![Row::new()];
    for (alternatives, ty) in scan.prefixes.iter().zip(&mut types) {
        let values = alternatives.iter().map(|alternative| alternative.eval(&[], context));
        let mut values: Row = values.collect::<Result<_>>()?;
        values.retain(|value| !value.is_null() && nearest_if_beyond(value, ty).is_none());
        values.sort_by(Value::compare);
        values.dedup_by(|a, b| a.compare(b).is_eq());
        let extend = |prefix: Row| {
            values.iter().map(move |value| prefix.iter().chain([value]).cloned().collect())
        };
        prefixes = prefixes.into_iter().flat_map(extend).collect();
    }

    let mut range = KeyFilter::ALL;
    let ty = types.next().unwrap_or(Type::Any);
    for KeyBound { comparison, value } in &scan.bounds {
        let value = value.eval(&[], context)?;
        match nearest_if_beyond(&value, ty) {
            None if !value.is_null() => narrow(&mut range, *comparison, value),
            // The bound is outside the column's type, and every value of the type satisfies it.
            Some(nearest) if comparison.holds(nearest.compare(&value)) => {}
            _ => return Ok(Vec::new()),
        }
    }
    Ok(prefixes.into_iter().map(|equal| KeyFilter { equal, ..range.clone() }).collect())
}

/// If `value` is an integer outside the range of `ty`, returns the nearest value within it. This
/// happens when a column is compared with a wider integer, which cannot be encoded as a key.
fn nearest_if_beyond(value: &Value, ty: Type) -> Option<Value> {
    let Value::Int(integer) = value else { return None };
    let range = ty.integer_range();
    (!range.contains(integer)).then(|| Value::Int(*integer.clamp(range.start(), range.end())))
}

fn narrow(range: &mut KeyFilter, comparison: Comparison, value: Value) {
    let (side, make): (_, fn(Value) -> Bound<Value>) = match comparison {
        Comparison::Less => (&mut range.upper, Bound::Excluded),
        Comparison::LessOrEqual => (&mut range.upper, Bound::Included),
        Comparison::Greater => (&mut range.lower, Bound::Excluded),
        Comparison::GreaterOrEqual => (&mut range.lower, Bound::Included),
        Comparison::Equal | Comparison::NotEqual => return,
    };
    let is_tight_already = match &*side {
        Bound::Included(old) | Bound::Excluded(old) => comparison.holds(old.compare(&value)),
        Bound::Unbounded => false,
    };
    if !is_tight_already {
        *side = make(value);
    }
}
