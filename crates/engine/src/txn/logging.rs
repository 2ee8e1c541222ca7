//! Getting a transaction's changes into the log: chunks, savepoint ids, messages and its origin.

use wakeline_catalog::Object;
use wakeline_types::{Error, Lsn, Origin, Result, SqlState, world};
use wakeline_wal::{Change, Chunk, ChunkRef, Record};

use super::changes::{CHUNK_BYTES, EncodedChanges, Label};
use super::rows::MAX_ROW_BYTES;
use super::transaction::{Transaction, Work};

/// Small rows take many times more room in a write set than in a chunk, so the write set is also
/// checked for spilling after this many changes.
const CHANGES_BETWEEN_WEIGHINGS: u64 = 256;

impl Transaction {
    /// Says that the client has been told something which rests on a record outside this transaction.
    /// The commit then waits for the synchronous standbys, even if it changes nothing.
    pub fn rely_on_log(&self) {
        self.work.borrow_mut().changes.relies_on_log = true;
    }

    /// Marks this transaction as replicated. Call it before the first write, so that a stream can
    /// tell, and again once the position is known. With a position, its commit is logged even if it
    /// changes nothing.
    pub fn set_origin(&self, origin: Option<Origin>) -> Result<()> {
        if origin.as_ref().is_some_and(|origin| origin.position.is_some()) {
            self.xid()?;
        }
        self.work.borrow_mut().changes.origin = origin;
        Ok(())
    }

    /// Stages and logs a change that needs no row lock.
    pub(super) fn record(&self, change: &Change<'_>) -> Result<()> {
        let work = &mut *self.work.borrow_mut();
        work.staged.stage(self.database, change, work.next_stamp)?;
        self.log_staged(work, change)
    }

    /// Logs a change that is staged under the next stamp. The transaction must have its id.
    pub(super) fn log_staged(&self, work: &mut Work, change: &Change<'_>) -> Result<()> {
        work.next_stamp.0 += 1;
        self.push(&mut work.changes, change);
        if work.changes.pending.len() >= world::threshold(CHUNK_BYTES) {
            self.log_chunk(work)?;
        } else if !work.next_stamp.0.is_multiple_of(CHANGES_BETWEEN_WEIGHINGS) {
            return Ok(());
        }
        self.manager.store.spill_if_large(&work.staged.writes)
    }

    /// Returns the change's offset among those pending.
    fn push(&self, changes: &mut EncodedChanges, change: &Change<'_>) -> usize {
        let unmarked = match changes.label {
            Label::Unassigned => Some(self.manager.log.counters().take_xid()),
            // Each chunk repeats the savepoint's id, since a decoder may skip the one before.
            Label::Savepoint(xid) if changes.pending.is_empty() => Some(xid),
            _ => None,
        };
        if let Some(xid) = unmarked {
            changes.label = Label::Savepoint(xid);
            Change::Savepoint { xid }.encode(&mut changes.pending);
        }
        let offset = changes.pending.len();
        change.encode(&mut changes.pending);
        offset
    }

    /// Appends the pending changes, and returns where they begin.
    pub(super) fn log_chunk(&self, work: &mut Work) -> Result<Lsn> {
        let xid = work.xid.unwrap_or_default();
        let changes = &mut work.changes;
        self.manager.wal.wait_for_room()?;
        let chunk = Chunk::of(self.database, xid, changes.origin.clone(), &changes.pending);
        let header =
            self.manager.log.append(self.permit()?, &Record::Chunk(chunk), &changes.pending)?;
        let live_bytes = changes.pending.len() as u32;
        changes.chunks.push(ChunkRef { start: header.start, live_bytes });
        changes.pending.clear();
        changes.pending.shrink_to(2 * CHUNK_BYTES);
        Ok(header.payload_start())
    }

    /// Tells consumers where the sequences that this transaction defines stand. Decoders skipped
    /// the earlier records of those counters, because no committed sequence had them yet.
    pub(super) fn log_new_counters(&self, work: &mut Work) {
        for (_, object) in work.staged.draft.outcome() {
            if let Some(Object::Sequence(sequence)) = object
                && let Some(reserved) = self.manager.sequences.reserved(sequence)
            {
                self.push(&mut work.changes, &Change::Advance { sequence: sequence.id, reserved });
            }
        }
    }

    /// `pg_logical_emit_message`. Returns the position that consumers are given with it.
    pub fn emit_message(&self, transactional: bool, prefix: &str, content: &[u8]) -> Result<Lsn> {
        self.manager.role.require_primary()?;
        if prefix.len() + content.len() > MAX_ROW_BYTES {
            let message = format!("a logical message can have at most {MAX_ROW_BYTES} bytes");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Send it in several parts."));
        }
        let message = Change::Message { prefix, content };
        if transactional {
            self.xid()?;
            // A change has no position until it is in the log.
            let work = &mut *self.work.borrow_mut();
            let offset = self.push(&mut work.changes, &message);
            return Ok(self.log_chunk(work)? + offset as u64);
        }
        let mut body = Vec::new();
        message.encode(&mut body);
        let origin = self.work.borrow().changes.origin.clone();
        self.manager.wal.wait_for_room()?;
        let record = Record::Message { database: self.database, origin };
        Ok(self.manager.log.append(self.permit()?, &record, &body)?.end())
    }
}
