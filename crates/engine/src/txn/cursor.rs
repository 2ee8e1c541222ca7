//! Reading a table, whole, by its primary key or through an index.

use std::sync::Arc;

use wakeline_catalog::{Index, Table};
use wakeline_conflict::Snapshot;
use wakeline_store::{Direction, Key, KeyRange, Scan, SharedWriteSet, Stamp, Store, Tails, View};
use wakeline_types::{Backend, CommitNo, Error, Oid, Result};
use wakeline_value::Value;

use super::covering::Covering;
use super::key_filter::{KeyFilter, TableKey, encode_key, space_of};
use super::row_origin::origin_of;
use super::transaction::Transaction;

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
    tails: Option<Arc<Tails>>,
}

impl Transaction {
    /// Reads a table that [`open`](Self::open) gave, with the statement's snapshot.
    pub fn scan(&self, table: &Arc<Table>, filter: &KeyFilter, direction: Direction) -> Cursor {
        let is_whole_key = filter.equal.len() == table.key_columns().len();
        let access = if is_whole_key && !filter.equal.is_empty() {
            let mut key = Vec::with_capacity(16);
            encode_key(table, filter.equal.iter(), &mut key);
            Access::Point(Some(space_of(table).key(&key)))
        } else {
            Access::Range(Scan::new(TableKey { table, index: None }.range(filter), direction))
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
        let range = TableKey { table, index: Some(index) }.range(filter);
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
        let range = TableKey { table, index }.range(filter);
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
            tails: None,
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

    /// With `tails`, makes this a skip scan, which leaves out the rows whose keys end otherwise.
    pub fn skipping_to(mut self, tails: Option<Arc<Tails>>) -> Cursor {
        self.tails = tails;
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
            self.tails.iter().for_each(|tails| scan.skip(tails));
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
                    self.tails.iter().for_each(|tails| scan.skip(tails));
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
