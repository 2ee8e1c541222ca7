//! Secondary indexes. An entry is a row of the index's own space, whose value is the row's key.

use std::sync::Arc;

use wakeline_catalog::{Index, Object, Table};
use wakeline_store::{Key, MAX_KEY_BYTES, Space, Version, View};
use wakeline_types::{CommitNo, Error, Oid, Result, SqlState};
use wakeline_value::Value;
use wakeline_wal::Change;

use super::cursor::RowId;
use super::key_filter::space_of;
use super::rows::{concurrent_update, duplicate_key, encode_row, primary_key};
use super::transaction::Transaction;
use crate::lock::Rivals;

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
        let Some(indexed) = self.indexed_values(table, index, values)? else { return Ok(()) };
        let key = &indexed.entry_key(table, index, row_key);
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
        if !indexed.must_be_unique {
            return self.record(&change);
        }
        let values = indexed.values.iter().map(AsRef::as_ref);
        self.write_locked(index.space, &change, None)?
            .map_or(Ok(()), |_| Err(duplicate_key(table, index, values, building)))
    }

    /// The key of a row's entry, if it has one.
    fn entry_key(
        &self,
        table: &Table,
        index: &Index,
        (row_key, values): (&[u8], &[Value]),
    ) -> Result<Option<Vec<u8>>> {
        Ok(self.indexed_values(table, index, values)?.map(|it| it.entry_key(table, index, row_key)))
    }

    /// The key of the entry that no other row may have, if the row has such an entry.
    fn unique_key(
        &self,
        table: &Table,
        index: &Index,
        values: &[Value],
    ) -> Result<Option<Vec<u8>>> {
        let unique = self.indexed_values(table, index, values)?.filter(|it| it.must_be_unique);
        Ok(unique.map(|it| it.entry_key(table, index, &[])))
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
            let key = self.entry_key(table, index, old)?;
            if let Some(new) = new.filter(|new| new.0 == old.0)
                && self.entry_key(table, index, new)? == key
            {
                continue;
            }
            if index.unique && key.is_some() {
                // Another transaction that wants this value must find the deletion, and wait for it.
                let work = &mut *self.work.borrow_mut();
                work.locks.write_unclaimed_in(&self.manager.locks, index.space, &work.staged);
            }
            if let Some(key) = &key {
                self.record(&Change::Unindex { space: index.space, key })?;
            }
            new.map_or(Ok(()), |(row_key, values)| {
                self.add_entry(table, index, row_key, values, false)
            })?;
        }
        Ok(())
    }

    /// Makes `new` the table's definition, and fills the indexes that `old` lacked.
    pub fn alter_and_index(&self, old: &Table, new: Arc<Table>) -> Result<()> {
        self.alter(Object::Table(new.clone()))?;
        for index in new
            .indexes
            .iter()
            .filter(|it| it.is_built() && old.spaces().all(|space| space != it.space))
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
        let mut wanted = Vec::new();
        for index in table.indexes.iter().filter(|index| arbiters.contains(&index.id)) {
            wanted.extend(self.unique_key(table, index, values)?.map(|key| (index, key)));
        }
        let by_index = wanted.iter().map(|(index, key)| {
            let entry = Space { database: table.database, id: index.space }.key(key);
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
            let mut conflicts =
                table.primary_key.as_ref().is_some_and(|primary| arbiters.contains(&primary.id))
                    && primary_key(table, values)? == key.row_key();
            for (index, key) in &wanted {
                conflicts |= self.unique_key(table, index, &theirs)?.as_ref() == Some(key);
            }
            if !conflicts {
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
