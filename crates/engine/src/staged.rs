//! An open transaction's effects. A primary builds them as statements run, and a standby builds
//! the same from the log.

use wakeline_catalog::{Draft, Object};
use wakeline_store::{Batch, Op, SharedWriteSet, Space, Stamp, Store, Write};
use wakeline_types::{Lsn, Oid, Result};
use wakeline_wal::{Change, Changes, ChunkRef, Wal};

use crate::backlog::Load;

#[derive(Default)]
pub(crate) struct Staged {
    pub writes: SharedWriteSet,
    /// Rows that are locked and not written. This is never logged or published.
    pub locked: SharedWriteSet,
    pub draft: Draft,
}

/// What `change`, made in `database`, does to the store. An update of the key takes two writes.
#[inline(always)]
pub(crate) fn writes_of<'a>(database: Oid, change: &Change<'a>) -> [Option<Write<'a>>; 2] {
    let row_key = |id, key| Space { database, id }.key(key);
    let object_key = |database, object: Oid| Space::catalog(database).key(&object.0.to_be_bytes());
    let write = |key, op, value| Some(Write { key, op, value });
    match *change {
        Change::Insert { space, key, row } | Change::Rewrite { space, key, row } => {
            [write(row_key(space, key), Op::Insert, row), None]
        }
        Change::Update { space, key, old_key: [], row, .. } => {
            [write(row_key(space, key), Op::Update, row), None]
        }
        Change::Update { space, key, old_key, row, .. } => [
            write(row_key(space, old_key), Op::Delete, key),
            write(row_key(space, key), Op::Insert, row),
        ],
        Change::Delete { space, key, .. } | Change::Unindex { space, key } => {
            [write(row_key(space, key), Op::Delete, &[]), None]
        }
        Change::Define { database, object, replaces, definition } => [
            write(
                object_key(database, object),
                if replaces { Op::Update } else { Op::Insert },
                definition,
            ),
            None,
        ],
        Change::Remove { database, object } => {
            let whole = write(Space::whole(database).retirement(), Op::Delete, &[]);
            [
                write(object_key(database, object), Op::Delete, &[]),
                whole.filter(|_| object == database),
            ]
        }
        Change::Retire { space } => {
            [write(Space { database, id: space }.retirement(), Op::Delete, &[]), None]
        }
        Change::Truncate { .. }
        | Change::Relayed { .. }
        | Change::Savepoint { .. }
        | Change::Message { .. }
        | Change::Advance { .. } => [None, None],
    }
}

/// The writes of a whole commit, if it is small and changes no definition.
pub(crate) fn batch_of(database: Oid, start: Lsn, changes: &[u8]) -> Result<Option<Batch<'_>>> {
    let mut writes = Vec::new();
    for change in Changes::new(start, changes) {
        let (_, change) = change?;
        if matches!(change, Change::Define { .. } | Change::Remove { .. }) {
            return Ok(None);
        }
        let [first, second] = writes_of(database, &change);
        writes.extend(first);
        writes.extend(second);
    }
    Ok(Batch::new(writes))
}

impl Staged {
    /// Reads back what a prepared transaction has staged.
    pub fn from_chunks(
        wal: &Wal,
        store: &Store,
        database: Oid,
        chunks: &[ChunkRef],
    ) -> Result<Staged> {
        let mut staged = Staged::default();
        let mut reader = wal.reader();
        for chunk in chunks {
            let (start, changes) = reader.live_changes(*chunk)?;
            staged.replay(store, database, start, changes)?;
        }
        Ok(staged)
    }

    /// Stages changes from the log. A change's stamp is its position.
    pub fn replay(
        &mut self,
        store: &Store,
        database: Oid,
        start: Lsn,
        changes: &[u8],
    ) -> Result<()> {
        for change in Changes::new(start, changes) {
            let (position, change) = change?;
            self.stage(database, &change, Stamp(position.0))?;
        }
        store.spill_if_large(&self.writes)
    }

    /// Stages a change that needs no row lock.
    pub fn stage(&mut self, database: Oid, change: &Change<'_>, stamp: Stamp) -> Result<()> {
        match *change {
            Change::Define { object, definition, .. } => {
                self.draft.edit(stamp.0, object, Some(Object::decode(definition)?))
            }
            Change::Remove { object, .. } => self.draft.edit(stamp.0, object, None),
            _ => {}
        }
        for write in writes_of(database, change).into_iter().flatten() {
            self.writes.write().put(&write.key, stamp, write.op, write.value);
        }
        Ok(())
    }

    pub fn memory_bytes(&self) -> usize {
        self.writes.read().memory_bytes() + self.locked.read().memory_bytes()
    }

    /// What a commit would add to the store's backlog.
    pub fn load(&self) -> Load {
        let writes = self.writes.read();
        Load { memory_bytes: writes.memory_bytes(), is_large: writes.is_large() }
    }

    pub fn undo(&mut self, from: Stamp, to: Stamp) {
        self.writes.write().undo(from, to);
        self.locked.write().undo(from, to);
        self.draft.undo(from.0);
    }
}
