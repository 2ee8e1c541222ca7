//! Reading a table, one range of keys after another.

use std::ops::Bound;
use std::sync::Arc;
use std::vec;

use wakeline_engine::{Cursor, Direction, KeyFilter, RowId, TableKey, Tails};
use wakeline_types::Result;
use wakeline_value::Value;

use super::subquery::key_values;
use super::{Operator, Row};
use crate::context::Context;
use crate::plan::{Access, NextKey, Scan, ScanOrder, Skip};

pub struct TableScan {
    scan: Scan,
    /// The index of the branch that is being read. A scan with no branches has only branch 0.
    branch: usize,
    /// The branch's ranges that have not been started, in scan order. `None` until they are known.
    ranges: Option<vec::IntoIter<KeyFilter>>,
    /// For a skip scan, how the keys within those ranges must end.
    tails: Option<Arc<Tails>>,
    /// For a scan that turns, what is left of the range that is being read.
    unread: Option<KeyFilter>,
    cursor: Option<Cursor>,
    read_rows: u64,
}

impl Drop for TableScan {
    fn drop(&mut self) {
        /// A scan has overrun its estimate if it has read this many rows more.
        const OVERRUN_ROWS: f64 = 500.0;
        if self.read_rows as f64 > self.scan.estimate.rows + OVERRUN_ROWS {
            self.scan.overrun.iter().for_each(|overrun| overrun.set(true));
        }
    }
}

impl TableScan {
    pub fn open(context: &mut Context, scan: Scan) -> Result<TableScan> {
        let mut opened = TableScan {
            scan,
            branch: 0,
            ranges: None,
            tails: None,
            unread: None,
            cursor: None,
            read_rows: 0,
        };
        // A subquery may change data, so it must not run before the statement's first row is asked for.
        if !matches!(opened.access().next_key, NextKey::Among(..)) {
            opened.find_ranges(context)?;
        }
        Ok(opened)
    }

    fn access(&self) -> &Access {
        self.scan.branches.get(self.branch).map_or(&self.scan.access, |branch| &branch.access)
    }

    fn find_ranges(&mut self, context: &mut Context) -> Result<()> {
        let access = self.access();
        let among = match &access.next_key {
            NextKey::Among(subquery, columns) => key_values(context, subquery, columns)?,
            _ => None,
        };
        let keys = self.scan.keys(access.index);
        let mut ranges = access.ranges(&keys, among, context)?;
        if self.scan.order.moves_nulls {
            ranges = ranges.into_iter().flat_map(nulls_first).collect();
        }
        if self.scan.order.backward {
            ranges.reverse();
        }
        self.tails = self.find_tails(context)?.map(Arc::new);
        self.ranges = Some(ranges.into_iter());
        Ok(())
    }

    fn find_tails(&self, context: &mut Context) -> Result<Option<Tails>> {
        let Some(Skip { head_columns, tail }) = self.access().skip.as_deref() else {
            return Ok(None);
        };
        let filters = tail.ranges(&self.scan.keys(tail.index)[*head_columns..], None, context)?;
        let table = &self.scan.table;
        let key = TableKey { table, index: tail.index.map(|place| &table.indexes[place]) };
        Ok(key.tails(*head_columns, &filters))
    }

    pub fn next_with_id(&mut self, context: &mut Context, row: &mut Row) -> Result<Option<RowId>> {
        self.advance(context, row, Cursor::next_row)
    }

    #[inline]
    fn advance<T>(
        &mut self,
        context: &mut Context,
        row: &mut Row,
        read: impl Fn(&mut Cursor, &mut Row) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            context.backend.check()?;
            if let Some(cursor) = &mut self.cursor
                && let Some(found) = read(cursor, row)?
            {
                self.read_rows += 1;
                if self.scan.branches.is_empty() || self.belongs_to_branch(context, row)? {
                    return Ok(Some(found));
                }
                continue;
            }
            self.cursor = None;
            if let Some(unread) = self.unread.take() {
                self.begin_range(context, unread)?;
                continue;
            }
            match self.ranges.as_mut().map(Iterator::next) {
                Some(Some(range)) => self.begin_range(context, range)?,
                Some(None) if self.branch + 1 >= self.scan.branches.len() => return Ok(None),
                Some(None) => {
                    self.branch += 1;
                    self.ranges = None;
                }
                None => self.find_ranges(context)?,
            }
        }
    }

    /// A row that several branches reach is returned by the first whose condition it meets.
    fn belongs_to_branch(&self, context: &mut Context, row: &Row) -> Result<bool> {
        for (index, branch) in self.scan.branches[..=self.branch].iter().enumerate() {
            if branch.condition.holds(row, context)? {
                return Ok(index == self.branch);
            }
        }
        Ok(false)
    }

    /// Opens the cursor on `range`. A scan that turns opens it only on the rows that have the range's first value,
    /// and leaves the rest in `unread`.
    fn begin_range(&mut self, context: &mut Context, mut range: KeyFilter) -> Result<()> {
        let ScanOrder { backward, turns, .. } = self.scan.order;
        if turns && range.equal.len() == self.access().prefixes.len() {
            let Some(value) = self.first_value(context, &range)? else { return Ok(()) };
            let mut unread = range.clone();
            *(if backward { &mut unread.upper } else { &mut unread.lower }) =
                Bound::Excluded(value.clone());
            self.unread = Some(unread);
            range.equal.push(value);
            range = KeyFilter { equal: range.equal, ..KeyFilter::ALL };
        }
        let cursor = self.open_cursor(context, &range, backward != turns)?;
        let cursor = cursor.only_columns(self.scan.wanted.clone());
        self.cursor = Some(match self.access().index {
            Some(place) => cursor.covered_by(&self.scan.table.indexes[place]),
            None => cursor,
        });
        Ok(())
    }

    /// The first value, in the direction of the scan, of the column that `range` has bounds for.
    fn first_value(&self, context: &mut Context, range: &KeyFilter) -> Result<Option<Value>> {
        let mut row = Row::new();
        if !self.open_cursor(context, range, self.scan.order.backward)?.next_values(&mut row)? {
            return Ok(None);
        }
        self.scan.keys(self.access().index)[range.equal.len()].eval(&row, context).map(Some)
    }

    fn open_cursor(&self, context: &Context, range: &KeyFilter, backward: bool) -> Result<Cursor> {
        let table = &self.scan.table;
        let direction = if backward { Direction::Backward } else { Direction::Forward };
        let transaction = context.transaction()?;
        let cursor = match self.access().index {
            Some(place) => transaction.scan_index(table, &table.indexes[place], range, direction),
            None => transaction.scan(table, range, direction),
        };
        Ok(cursor.skipping_to(self.tails.clone()))
    }
}

/// Splits a range that has no bounds into the nulls of its next column, and then the other values.
fn nulls_first(range: KeyFilter) -> [KeyFilter; 2] {
    let nulls = KeyFilter { equal: [&range.equal[..], &[Value::Null]].concat(), ..KeyFilter::ALL };
    [nulls, KeyFilter { upper: Bound::Excluded(Value::Null), ..range }]
}

impl Operator for TableScan {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if self.scan.has_row_ids {
            return Ok(self
                .next_with_id(context, row)?
                .map(|id| row.push(id.to_value()))
                .is_some());
        }
        let read = |cursor: &mut Cursor, row: &mut Row| Ok(cursor.next_values(row)?.then_some(()));
        Ok(self.advance(context, row, read)?.is_some())
    }
}
