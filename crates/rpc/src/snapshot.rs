//! A snapshot as events: its tables and sequences in the order of their ids, a response at a time.

use std::collections::VecDeque;

use wakeline_catalog::Object;
use wakeline_engine::{Connection, SlotSnapshot, StoredRows};
use wakeline_proto::event::Event as Message;
use wakeline_proto::{ResumeToken, SnapshotBegin, SnapshotEnd, SnapshotProgress};
use wakeline_types::checksum::crc32c_append;
use wakeline_types::{Error, Lsn, Oid, Result, SqlState};

use crate::events::Batcher;
use crate::tokens::Bookmark;

/// Bounds the work for one response when the tables are empty, or their rows are newer than the
/// snapshot.
const STEPS_PER_RESPONSE: usize = 64;

pub(crate) struct SnapshotCopy {
    bookmark: Bookmark,
    /// The objects that remain to be sent, starting with the bookmark's.
    objects: VecDeque<Object>,
    /// The unsent rows of the first of `objects`.
    rows: Option<StoredRows>,
}

impl SnapshotCopy {
    pub fn open(
        connection: &Connection,
        snapshot: &SlotSnapshot,
        resumed: Option<Bookmark>,
        batcher: &mut Batcher,
    ) -> Result<SnapshotCopy> {
        let mut objects = batcher.contents_of(snapshot);
        objects.iter().try_for_each(|object| connection.require_readable(object))?;
        for table in objects.iter().cloned().filter_map(Object::into_table) {
            table.require_current(connection.engine().in_recovery())?;
        }
        let add = |sum, object: &Object| crc32c_append(sum, &object.id().0.to_le_bytes());
        let commit = snapshot.commit();
        let contents = objects.iter().fold(0, add);
        let is_new = resumed.is_none();
        let bookmark = resumed.unwrap_or(Bookmark { commit, contents, object: Oid(0), key: None });
        if bookmark.contents != contents {
            let message = "the snapshot was begun with other tables or sequences";
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message).hint(
                "Ask for the same as then, or discard its rows and ask for a new snapshot.",
            ));
        }
        objects.retain(|object| object.id() >= bookmark.object);
        let copy = SnapshotCopy { bookmark, objects: objects.into(), rows: None };
        if is_new {
            let position = snapshot.position().0;
            let resume = copy.token(snapshot, batcher);
            batcher.push(Lsn::ZERO, Message::SnapshotBegin(SnapshotBegin { position, resume }));
        }
        Ok(copy)
    }

    /// Adds one response's worth, and then a token. Returns whether the snapshot has ended.
    pub fn add_some(&mut self, snapshot: &SlotSnapshot, batcher: &mut Batcher) -> Result<bool> {
        for _ in 0..STEPS_PER_RESPONSE {
            let Some(object) = self.objects.front().cloned() else {
                let resume = batcher.token(snapshot.position());
                batcher.push(snapshot.position(), Message::SnapshotEnd(SnapshotEnd { resume }));
                return Ok(true);
            };
            if self.step(&object, snapshot, batcher)? {
                self.objects.pop_front();
                self.bookmark.object = Oid(object.id().0 + 1);
                self.bookmark.key = None;
                self.rows = None;
            }
            if batcher.is_full() {
                break;
            }
        }
        if !batcher.is_empty() {
            let resume = self.token(snapshot, batcher);
            batcher.push(Lsn::ZERO, Message::SnapshotProgress(SnapshotProgress { resume }));
        }
        Ok(false)
    }

    /// Returns whether all of `object` has been added.
    fn step(
        &mut self,
        object: &Object,
        snapshot: &SlotSnapshot,
        batcher: &mut Batcher,
    ) -> Result<bool> {
        let table = match object {
            Object::Table(table) => table,
            Object::Sequence(sequence) => {
                if let Some(value) = snapshot.reserved(sequence) {
                    batcher.add_sequence(Lsn::ZERO, sequence, value, None);
                }
                return Ok(true);
            }
            _ => return Ok(true),
        };
        if self.bookmark.key.is_none() {
            batcher.introduce(table)?;
        }
        self.bookmark.object = table.id;
        let last_key = self.bookmark.key.get_or_insert_default();
        let rows = self.rows.get_or_insert_with(|| snapshot.rows_after(table, last_key));
        rows.read_some(snapshot, |key, row| {
            key.clone_into(last_key);
            batcher.add_read(table, row)?;
            Ok(!batcher.is_full())
        })
    }

    fn token(&self, snapshot: &SlotSnapshot, batcher: &Batcher) -> Option<ResumeToken> {
        let position = snapshot.position();
        Some(ResumeToken { snapshot: self.bookmark.encode(position), ..batcher.token(position)? })
    }
}
