//! Secondary indexes. An entry is a row of the index's own space, whose value is the row's key.
//!
//! An entry's key is the indexed values; and then the row's key too, unless the index is unique and
//! no value is null. So uniqueness is the same lock, and the same test, as for a primary key.

use std::sync::Arc;

use wakeline_catalog::{Index, Object, Table};
use wakeline_store::{Key, MAX_KEY_BYTES, Space, Version, View};
use wakeline_types::{CommitNo, Error, Oid, Result, SqlState};
use wakeline_value::Value;
use wakeline_wal::Change;

use super::cursor::{RowId, encode_entry, space_of};
use super::rows::{concurrent_update, duplicate_key, encode_row, primary_key};
use super::transaction::Transaction;
use crate::lock::Rivals;

fn must_be_unique(index: &Index, values: &[Value]) -> bool {
    index.unique && index.positions().all(|position| !values[position].is_null())
}

fn entry_key(table: &Table, index: &Index, row_key: &[u8], values: &[Value]) -> Vec<u8> {
    let mut bytes = encode_entry(table, index, index.positions().map(|position| &values[position]));
    bytes.extend_from_slice(if must_be_unique(index, values) { &[] } else { row_key });
    bytes
}

/// What became of an insert that may conflict.
pub enum Upsert {
    Inserted,
    /// The row that has the key, as it now is.
    Conflict {
        id: RowId,
        values: Vec<Value>,
        written_by_this_statement: bool,
    },
}

impl Transaction {
    pub(super) fn add_entry(
        &self,
        table: &Table,
        index: &Index,
        row_key: &[u8],
        values: &[Value],
        building: bool,
    ) -> Result<()> {
        let key = &entry_key(table, index, row_key, values);
        if key.len() > MAX_KEY_BYTES {
            let message = format!(
                "index row size {} exceeds maximum {MAX_KEY_BYTES} for index \"{}\"",
                key.len(),
                index.name
            );
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Index a column that holds a hash of the value."));
        }
        let change = Change::Rewrite { space: index.space, key, row: row_key };
        if !must_be_unique(index, values) {
            return self.record(&change);
        }
        self.write_locked(index.space, &change, None)?
            .map_or(Ok(()), |_| Err(duplicate_key(table, Some(index), values, building)))
    }

    /// Brings the indexes up to date with a row that is already written, and so locked. Each side
    /// is a row's key and values.
    pub(super) fn move_entries(
        &self,
        table: &Table,
        old: (&[u8], &[Value]),
        new: Option<(&[u8], &[Value])>,
    ) -> Result<()> {
        for index in &table.indexes {
            let key = &entry_key(table, index, old.0, old.1);
            if new
                .is_some_and(|new| new.0 == old.0 && entry_key(table, index, new.0, new.1) == *key)
            {
                continue;
            }
            if index.unique {
                // Another transaction that wants this value must find the deletion, and wait for it.
                let work = &mut *self.work.borrow_mut();
                work.locks.write_unclaimed_in(&self.manager.locks, index.space, &work.staged);
            }
            self.record(&Change::Unindex { space: index.space, key })?;
            new.map_or(Ok(()), |(row_key, values)| {
                self.add_entry(table, index, row_key, values, false)
            })?;
        }
        Ok(())
    }

    /// Makes `new` the table's definition, and fills the indexes that `old` lacked.
    pub fn alter_and_index(&self, old: &Table, new: Arc<Table>) -> Result<()> {
        self.alter(Object::Table(new.clone()))?;
        for index in
            new.indexes.iter().filter(|index| old.spaces().all(|space| space != index.space))
        {
            let (mut rows, mut values) = (self.scan_latest(&new), Vec::new());
            while let Some(id) = rows.next_row(&mut values)? {
                self.add_entry(&new, index, id.key.row_key(), &values, true)?;
            }
        }
        Ok(())
    }

    /// Inserts a row unless one of `arbiters`, which are ids of the primary key or of unique
    /// indexes, has its values. A conflict with any other is an error.
    pub fn insert_unless_taken(
        &self,
        table: &Table,
        values: &[Value],
        arbiters: &[Oid],
    ) -> Result<Upsert> {
        self.require_writable("INSERT")?;
        encode_row(table, values, &mut Vec::new())?;
        loop {
            if let Some(conflict) = self.find_conflict(table, values, arbiters)? {
                return Ok(conflict);
            }
            // Another may take the key between the look and the insert.
            let before = self.passing_savepoint();
            let error = match self.insert(table, values) {
                Err(error) if error.code == SqlState::UNIQUE_VIOLATION => error,
                outcome => return outcome.map(|()| Upsert::Inserted),
            };
            self.roll_back_to(&before);
            let ids = table
                .primary_key
                .iter()
                .map(|key| key.id)
                .chain(table.indexes.iter().map(|index| index.id));
            let violated = |name: &str| {
                error.constraint.as_ref().is_some_and(|[.., violated]| violated == name)
            };
            if !ids
                .zip(table.index_names())
                .any(|(id, name)| violated(name) && arbiters.contains(&id))
            {
                return self.find_conflict(table, values, arbiters)?.ok_or(error);
            }
            self.backend.check()?;
        }
    }

    /// The newest row under `key`, once whoever is writing it has finished.
    fn settled(&self, space: Oid, key: &Key) -> Result<Option<Version>> {
        let work = self.work.borrow();
        let _stripe = self.await_key(&work, space, key, Rivals::Writers)?;
        let view =
            View { snapshot: CommitNo::MAX, own: Some((&work.staged.writes, work.next_stamp)) };
        Ok(self.manager.store.get(key, view)?.filter(Version::is_row))
    }

    fn find_conflict(
        &self,
        table: &Table,
        values: &[Value],
        arbiters: &[Oid],
    ) -> Result<Option<Upsert>> {
        let by_key = table
            .primary_key
            .iter()
            .filter(|key| arbiters.contains(&key.id))
            .map(|_| primary_key(table, values).map(Some));
        let indexes = table
            .indexes
            .iter()
            .filter(|index| arbiters.contains(&index.id) && must_be_unique(index, values));
        let by_index = indexes.map(|index| {
            let entry = Space { database: table.database, id: index.space }.key(&entry_key(
                table,
                index,
                &[],
                values,
            ));
            Ok(self.settled(index.space, &entry)?.map(|entry| entry.value))
        });
        for row_key in by_key.chain(by_index) {
            let Some(key) = row_key?.map(|row_key: Vec<u8>| space_of(table).key(&row_key)) else {
                continue;
            };
            let Some(row) = self.settled(table.space, &key)? else { continue };
            let mut theirs = Vec::new();
            table.decode_row(&row.value, |_| true, &mut theirs)?;
            // While this waited for the row, its writer may have given up the indexed values.
            let same = |index: &Index| {
                entry_key(table, index, &[], &theirs) == entry_key(table, index, &[], values)
            };
            let same_key =
                table.primary_key.as_ref().is_some_and(|primary| arbiters.contains(&primary.id))
                    && primary_key(table, values)? == key.row_key();
            if !same_key
                && !table.indexes.iter().any(|index| arbiters.contains(&index.id) && same(index))
            {
                continue;
            }
            if self.keeps_snapshot()
                && row.commit != CommitNo::MAX
                && row.commit > self.read_snapshot().commit()
            {
                return Err(concurrent_update());
            }
            let written_by_this_statement = self
                .work
                .borrow()
                .staged
                .writes
                .read()
                .written_since(&key, self.statement_start.get())?;
            return Ok(Some(Upsert::Conflict {
                id: RowId { key, commit: row.commit },
                values: theirs,
                written_by_this_statement,
            }));
        }
        Ok(None)
    }
}
