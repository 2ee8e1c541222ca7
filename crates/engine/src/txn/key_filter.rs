//! From the values of a key's columns to the store's keys and ranges.

use std::ops::Bound;

use wakeline_catalog::{Index, Table};
use wakeline_store::{KeyRange, Space, Tails};
use wakeline_value::key::{self, Width};
use wakeline_value::{Type, Value};

use super::covering::{NULL, PRESENT};

/// Which rows to read: those whose first key columns equal `equal`, and whose next key column is
/// within the bounds. Each value must be of its column's type and range. Only for an index may it be null,
/// which is above all other values.
#[derive(Clone, Debug)]
pub struct KeyFilter {
    pub equal: Vec<Value>,
    pub lower: Bound<Value>,
    pub upper: Bound<Value>,
}

impl KeyFilter {
    pub const ALL: KeyFilter =
        KeyFilter { equal: Vec::new(), lower: Bound::Unbounded, upper: Bound::Unbounded };
}

pub(crate) fn space_of(table: &Table) -> Space {
    Space { database: table.database, id: table.space }
}

/// An index of a table, or with `None` its primary key.
#[derive(Clone, Copy)]
pub struct TableKey<'a> {
    pub table: &'a Table,
    pub index: Option<&'a Index>,
}

impl TableKey<'_> {
    fn space(self) -> Space {
        let rows = space_of(self.table);
        self.index.map_or(rows, |index| Space { id: index.space, ..rows })
    }

    fn type_of(self, column: usize) -> Type {
        match self.index {
            Some(index) => index.columns[column].ty(self.table),
            None => self.table.columns[self.table.key_columns()[column]].ty,
        }
    }

    /// Appends the values of some columns, of which the first is `first_column`. In an index, nulls sort last.
    fn encode<'v>(
        self,
        first_column: usize,
        values: impl Iterator<Item = &'v Value>,
        out: &mut Vec<u8>,
    ) {
        let columns = self.index.map_or(self.table.key_columns().len(), |it| it.columns.len());
        for (column, value) in (first_column..columns).zip(values) {
            if self.index.is_some() {
                out.push(if value.is_null() { NULL } else { PRESENT });
            }
            key::encode(self.type_of(column), value, out);
        }
    }

    pub(super) fn range(self, filter: &KeyFilter) -> KeyRange {
        self.range_from(0, filter)
    }

    fn range_from(self, first_column: usize, filter: &KeyFilter) -> KeyRange {
        let at = |value| {
            let mut prefix = Vec::with_capacity(32);
            self.encode(first_column, filter.equal.iter().chain(value), &mut prefix);
            KeyRange::with_prefix(self.space(), &prefix)
        };
        let mut range = at(None);
        if let Bound::Included(value) | Bound::Excluded(value) = &filter.lower {
            range = range.from(at(Some(value)), matches!(filter.lower, Bound::Included(_)));
        }
        if let Bound::Included(value) | Bound::Excluded(value) = &filter.upper {
            range = range.to(at(Some(value)), matches!(filter.upper, Bound::Included(_)));
        }
        range
    }

    /// What a skip scan looks for: any values in the first `head_columns`, and then those that one of `filters`
    /// selects. The filters must ascend. Returns `None` unless each of those first columns has a [`Width`].
    pub fn tails(self, head_columns: usize, filters: &[KeyFilter]) -> Option<Tails> {
        let widths = (0..head_columns).map(|column| Width::of(self.type_of(column)));
        let widths: Vec<_> = widths.collect::<Option<_>>()?;
        let after = if self.index.is_some() { after_indexed } else { Width::after };
        Some(Tails::new(
            Box::new(move |key| widths.iter().try_fold(key, |rest, width| after(*width, rest))),
            filters.iter().map(|filter| self.range_from(head_columns, filter)).collect(),
        ))
    }
}

/// Encodes the first columns of a primary key.
pub(super) fn encode_key<'a>(
    table: &Table,
    values: impl Iterator<Item = &'a Value>,
    out: &mut Vec<u8>,
) {
    TableKey { table, index: None }.encode(0, values, out);
}

/// Encodes the first columns of an index.
pub(super) fn encode_entry<'a>(
    table: &Table,
    index: &Index,
    values: impl Iterator<Item = &'a Value>,
) -> Vec<u8> {
    let mut entry = Vec::with_capacity(32);
    TableKey { table, index: Some(index) }.encode(0, values, &mut entry);
    entry
}

/// What follows the column of an index with which `entry` begins.
fn after_indexed(width: Width, entry: &[u8]) -> Option<&[u8]> {
    match entry.split_first()? {
        (&NULL, rest) => Some(rest),
        (_, value) => width.after(value),
    }
}
