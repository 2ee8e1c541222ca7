//! Reading a table, whole, by its primary key or through an index.

use std::ops::Bound;
use std::sync::Arc;

use wakeline_catalog::{Index, Table};
use wakeline_conflict::Snapshot;
use wakeline_store::{Direction, Key, KeyRange, Scan, SharedWriteSet, Space, Stamp, Store, View};
use wakeline_types::{Backend, CommitNo, Error, Oid, Result};
use wakeline_value::{Value, key};

use super::covering::{Covering, NULL, PRESENT};
use super::row_origin::origin_of;
use super::transaction::Transaction;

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

/// The version of a row that a cursor saw, for updating or deleting it.
#[derive(Clone, Debug)]
pub struct RowId {
    pub(super) key: Key,
    pub(super) commit: CommitNo,
}

impl RowId {
    /// The commit that wrote this version.
    pub fn commit(&self) -> CommitNo {
        self.commit
    }

    /// The id as a value, so that it can pass through a join with its row.
    pub fn to_value(&self) -> Value {
        Value::from([&self.commit.0.to_be_bytes(), self.key.row_key()].concat())
    }

    /// Reads the [value](Self::to_value) of the id of a row of `table`.
    pub fn from_value(table: &Table, value: &Value) -> Result<RowId> {
        let parts = value.as_bytea()?.split_first_chunk();
        let (commit, key) = parts.ok_or_else(|| Error::corrupt("a row's id is too short"))?;
        Ok(RowId { key: space_of(table).key(key), commit: CommitNo(u64::from_be_bytes(*commit)) })
    }
}

pub(crate) fn space_of(table: &Table) -> Space {
    Space { database: table.database, id: table.space }
}

/// Encodes the first columns of a primary key.
pub(super) fn encode_key<'a>(
    table: &Table,
    values: impl Iterator<Item = &'a Value>,
    out: &mut Vec<u8>,
) {
    for (position, value) in table.key_columns().iter().zip(values) {
        key::encode(table.columns[*position].ty, value, out);
    }
}

/// Encodes the first columns of an index. Nulls sort last.
pub(super) fn encode_entry<'a>(
    table: &Table,
    index: &Index,
    values: impl Iterator<Item = &'a Value>,
) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(32);
    for (column, value) in index.columns.iter().zip(values) {
        bytes.push(if value.is_null() { NULL } else { PRESENT });
        if !value.is_null() {
            key::encode(column.ty(table), value, &mut bytes);
        }
    }
    bytes
}

fn key_range(
    space: Space,
    filter: &KeyFilter,
    encode: impl Fn(&mut dyn Iterator<Item = &Value>) -> Vec<u8>,
) -> KeyRange {
    let at = |value| KeyRange::with_prefix(space, &encode(&mut filter.equal.iter().chain(value)));
    let mut range = at(None);
    if let Bound::Included(value) | Bound::Excluded(value) = &filter.lower {
        range = range.from(at(Some(value)), matches!(filter.lower, Bound::Included(_)));
    }
    if let Bound::Included(value) | Bound::Excluded(value) = &filter.upper {
        range = range.to(at(Some(value)), matches!(filter.upper, Bound::Included(_)));
    }
    range
}

enum Access {
    /// One key, which is taken when it has been read.
    Point(Option<Key>),
    Range(Scan),
    /// Each entry leads to a row.
    Index(Scan),
}

/// Rows in key order, as they were when its statement began. It may outlive the statement.
pub struct Cursor {
    store: Arc<Store>,
    backend: Arc<Backend>,
    table: Arc<Table>,
    snapshot: Arc<Snapshot>,
    own: Option<(SharedWriteSet, Stamp)>,
    access: Access,
    wanted: Option<Vec<bool>>,
    covering: Option<Covering>,
}

impl Transaction {
    /// Reads a table that [`open`](Self::open) gave, with the statement's snapshot.
    pub fn scan(&self, table: &Arc<Table>, filter: &KeyFilter, direction: Direction) -> Cursor {
        let space = space_of(table);
        let encode = |values: &mut dyn Iterator<Item = &Value>| {
            let mut key = Vec::with_capacity(16);
            encode_key(table, values, &mut key);
            key
        };
        let access = if !filter.equal.is_empty() && filter.equal.len() == table.key_columns().len()
        {
            Access::Point(Some(space.key(&encode(&mut filter.equal.iter()))))
        } else {
            Access::Range(Scan::new(key_range(space, filter, encode), direction))
        };
        self.cursor(table, access, self.read_snapshot(), self.statement_start.get())
    }

    /// Reads a table in the order of one of its indexes, to whose columns `filter` then refers.
    /// A range with no upper bound includes the nulls, which come last.
    pub fn scan_index(
        &self,
        table: &Arc<Table>,
        index: &Index,
        filter: &KeyFilter,
        direction: Direction,
    ) -> Cursor {
        let space = Space { database: table.database, id: index.space };
        let range = key_range(space, filter, |values| encode_entry(table, index, values));
        self.cursor(
            table,
            Access::Index(Scan::new(range, direction)),
            self.read_snapshot(),
            self.statement_start.get(),
        )
    }

    /// About how many rows `filter` selects, by `index` or else by the primary key. It takes no snapshot.
    pub fn estimate(
        &self,
        table: &Table,
        index: Option<&Index>,
        filter: &KeyFilter,
    ) -> Result<f64> {
        let space =
            Space { database: table.database, id: index.map_or(table.space, |it| it.space) };
        let range = key_range(space, filter, |values| match index {
            Some(index) => encode_entry(table, index, values),
            None => {
                let mut key = Vec::new();
                encode_key(table, values, &mut key);
                key
            }
        });
        self.manager.store.estimate(&range, &self.work.borrow().staged.writes)
    }

    /// A few rows from across `table`, for estimates alone: they need not be visible to this transaction.
    pub fn sample_rows(&self, table: &Table) -> Result<Vec<Vec<Value>>> {
        let samples =
            self.manager.store.samples(space_of(table), &self.work.borrow().staged.writes)?;
        let decode = |version: &wakeline_store::Version| {
            let mut values = Vec::new();
            // A newer version may have been written under a definition that this transaction lacks.
            table.decode_row(&version.value, |_| true, &mut values).ok().map(|()| values)
        };
        Ok(samples.iter().filter_map(decode).collect())
    }

    /// Reads every row that exists now, whatever the isolation level, this statement's too. For
    /// DDL, which holds an exclusive lock and must miss no row.
    pub fn scan_latest(&self, table: &Arc<Table>) -> Cursor {
        let scan = Scan::new(KeyRange::with_prefix(space_of(table), &[]), Direction::Forward);
        let before = self.work.borrow().next_stamp;
        self.cursor(table, Access::Range(scan), self.new_snapshot(), before)
    }

    fn cursor(
        &self,
        table: &Arc<Table>,
        access: Access,
        snapshot: Arc<Snapshot>,
        before: Stamp,
    ) -> Cursor {
        let own = (before > Stamp(1)).then(|| (self.work.borrow().staged.writes.clone(), before));
        Cursor {
            store: self.manager.store.clone(),
            backend: self.backend.clone(),
            table: table.clone(),
            snapshot,
            own,
            access,
            wanted: None,
            covering: None,
        }
    }
}

impl Cursor {
    /// Decodes only the columns whose positions are true here; the rest read as null. Not for
    /// rows that will be updated or deleted.
    pub fn only_columns(mut self, wanted: Vec<bool>) -> Cursor {
        self.wanted = Some(wanted);
        self
    }

    /// Lets [`next_values`](Self::next_values) leave the rows unread, if the `index` that the cursor scans
    /// has all the columns that are wanted.
    pub fn covered_by(mut self, index: &Index) -> Cursor {
        self.covering = self.wanted.as_ref().and_then(|it| Covering::of(&self.table, index, it));
        self
    }

    /// Like [`next_row`](Self::next_row), for a reader that has no use for the row's id.
    pub fn next_values(&mut self, values: &mut Vec<Value>) -> Result<bool> {
        let scan = match (&mut self.access, &self.covering) {
            (Access::Range(scan), _) | (Access::Index(scan), Some(_)) => scan,
            _ => return Ok(self.next_row(values)?.is_some()),
        };
        while scan.needs_batch() {
            self.backend.check()?;
            let own = self.own.as_ref().map(|(writes, before)| (writes, *before));
            scan.read_batch(&self.store, View { snapshot: self.snapshot.commit(), own })?;
        }
        let Some(row) = scan.next_row() else { return Ok(false) };
        match (&self.covering, self.wanted.as_deref()) {
            (Some(covering), _) => covering.decode(&self.table, row, values)?,
            (None, Some(wanted)) => {
                self.table.decode_row(row.value, |at| wanted.get(at) == Some(&true), values)?
            }
            (None, None) => self.table.decode_row(row.value, |_| true, values)?,
        }
        Ok(true)
    }

    /// Fills `values` with the next row: one value for each of the table's columns, dropped too.
    pub fn next_row(&mut self, values: &mut Vec<Value>) -> Result<Option<RowId>> {
        Ok(self.advance(values, |_| Ok(()))?.map(|(id, ())| id))
    }

    /// The same, with the replication origin that wrote this version of the row, if one did.
    pub fn next_row_and_origin(
        &mut self,
        values: &mut Vec<Value>,
    ) -> Result<Option<(RowId, Option<Oid>)>> {
        self.advance(values, origin_of)
    }

    /// `inspect` is given the row as it is stored.
    #[inline]
    fn advance<T>(
        &mut self,
        values: &mut Vec<Value>,
        inspect: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<Option<(RowId, T)>> {
        let own = self.own.as_ref().map(|(writes, before)| (writes, *before));
        let view = View { snapshot: self.snapshot.commit(), own };
        let wanted = |position| {
            self.wanted.as_ref().is_none_or(|wanted| wanted.get(position) == Some(&true))
        };
        let through_index = matches!(self.access, Access::Index(_));
        let key = match &mut self.access {
            Access::Point(key) => key.take(),
            Access::Range(scan) | Access::Index(scan) => {
                while scan.needs_batch() {
                    self.backend.check()?;
                    scan.read_batch(&self.store, view)?;
                }
                match scan.next_row() {
                    Some(row) if !through_index => {
                        self.table.decode_row(row.value, wanted, values)?;
                        let key = space_of(&self.table).key(row.key);
                        return Ok(Some((RowId { key, commit: row.commit }, inspect(row.value)?)));
                    }
                    entry => entry.map(|entry| space_of(&self.table).key(entry.value)),
                }
            }
        };
        let Some(key) = key else { return Ok(None) };
        match self.store.get(&key, view)?.filter(|found| found.is_row()) {
            Some(version) => {
                self.table.decode_row(&version.value, wanted, values)?;
                Ok(Some((RowId { key, commit: version.commit }, inspect(&version.value)?)))
            }
            None if through_index => Err(Error::corrupt(format!(
                "an index of \"{}\" has an entry for no row",
                self.table.name
            ))),
            None => Ok(None),
        }
    }
}
