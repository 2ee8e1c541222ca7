//! Reading a table, one range of keys after another.

use std::vec;

use wakeline_engine::{Cursor, Direction, KeyFilter, RowId};
use wakeline_types::Result;

use super::subquery::key_values;
use super::{Operator, Row};
use crate::context::Context;
use crate::plan::{Access, NextKey, Scan};

pub struct TableScan {
    scan: Scan,
    /// The index of the branch that is being read. A scan with no branches has only branch 0.
    branch: usize,
    /// The branch's ranges that have not been started, in scan order. `None` until they are known.
    ranges: Option<vec::IntoIter<KeyFilter>>,
    cursor: Option<Cursor>,
}

impl TableScan {
    pub fn open(context: &mut Context, scan: Scan) -> Result<TableScan> {
        let mut opened = TableScan { scan, branch: 0, ranges: None, cursor: None };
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
            NextKey::Among(subquery, column) => key_values(context, subquery, *column)?,
            _ => None,
        };
        let keys = self.scan.keys(access.index);
        let mut ranges = access.ranges(&keys, among, &mut |value| value.eval(&[], context))?;
        if self.scan.backward {
            ranges.reverse();
        }
        self.ranges = Some(ranges.into_iter());
        Ok(())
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
                if self.scan.branches.is_empty() || self.belongs_to_branch(context, row)? {
                    return Ok(Some(found));
                }
                continue;
            }
            self.cursor = None;
            match self.ranges.as_mut().map(Iterator::next) {
                Some(Some(range)) => self.cursor = Some(self.open_cursor(context, &range)?),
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

    fn open_cursor(&self, context: &Context, range: &KeyFilter) -> Result<Cursor> {
        let Scan { table, wanted, backward, .. } = &self.scan;
        let direction = if *backward { Direction::Backward } else { Direction::Forward };
        let transaction = context.transaction()?;
        Ok(match self.access().index.map(|place| &table.indexes[place]) {
            Some(index) => {
                let cursor = transaction.scan_index(table, index, range, direction);
                cursor.only_columns(wanted.clone()).covered_by(index)
            }
            None => transaction.scan(table, range, direction).only_columns(wanted.clone()),
        })
    }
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
