//! A transaction's changes on their way into the log: chunks, savepoint marks, messages, its origin.

use std::sync::atomic::Ordering;

use wakeline_catalog::Object;
use wakeline_types::{Error, Lsn, Origin, Result, SqlState, Xid, world};
use wakeline_wal::{Change, Chunk, ChunkRef, HEADER_BYTES, Record};

use crate::commit::Effect;
use crate::transaction::Work;
use crate::{Engine, MAX_ROW_BYTES, Transaction};

/// Changes past this size are appended as a chunk, rather than kept for the commit.
pub const CHUNK_BYTES: usize = 1 << 20;
/// Small rows take many times more room in a write set than in a chunk.
const CHANGES_BETWEEN_WEIGHINGS: u64 = 256;

/// Whose id the next change carries in a stream.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Label {
    #[default]
    Transaction,
    /// A savepoint's, which it is given when it first needs one.
    Unassigned,
    Savepoint(Xid),
}

/// The changes that a transaction has made, as the log has or will have them.
#[derive(Default)]
pub(crate) struct Logged {
    pub chunks: Vec<ChunkRef>,
    /// Those that are in no chunk yet.
    pub pending: Vec<u8>,
    pub label: Label,
    pub origin: Option<Origin>,
    /// See [`Transaction::rely_on_log`]. No rollback to a savepoint takes this back.
    relies_on_log: bool,
}

/// A transaction that has log of its own and has not ended. No checkpoint can free that log.
#[derive(Clone, Copy, Debug)]
pub struct OpenTransaction {
    pub xid: Xid,
    /// Where its first record begins.
    pub start: Lsn,
}

impl Engine {
    /// The oldest comes first, and prepared ones are included. A standby lists its primary's.
    pub fn open_transactions(&self) -> Vec<OpenTransaction> {
        let open = self.journal.lock().open.clone();
        let mut all: Vec<_> =
            open.into_iter().map(|(xid, start)| OpenTransaction { xid, start }).collect();
        all.sort_by_key(|transaction| transaction.start);
        all
    }
}

/// How much had been logged at some moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogMark {
    chunks: usize,
    pending_bytes: usize,
    label: Label,
}

impl Logged {
    pub fn effect(&self) -> Effect {
        let moves_origin = self.origin.as_ref().is_some_and(|origin| origin.position.is_some());
        if moves_origin || !self.pending.is_empty() || !self.chunks.is_empty() {
            Effect::Changes
        } else if self.relies_on_log {
            Effect::EarlierLog
        } else {
            Effect::Nothing
        }
    }

    pub fn mark(&self) -> LogMark {
        LogMark { chunks: self.chunks.len(), pending_bytes: self.pending.len(), label: self.label }
    }

    /// Forgets the changes after `mark`. Returns the record that must say so, if any is in a chunk.
    pub fn cut_back(&mut self, mark: LogMark, xid: Xid) -> Option<Record> {
        self.label = mark.label;
        let Some(chunk) = self.chunks.get_mut(mark.chunks) else {
            self.pending.truncate(mark.pending_bytes);
            return None;
        };
        chunk.live_bytes = mark.pending_bytes as u32;
        let from = chunk.start + (HEADER_BYTES + mark.pending_bytes) as u64;
        self.chunks.truncate(mark.chunks + 1);
        self.pending.clear();
        Some(Record::Rollback { xid, from, at_label: matches!(mark.label, Label::Unassigned) })
    }
}

impl Transaction {
    /// Says that the client has been told something which rests on a record outside this transaction.
    /// The commit then waits for the synchronous standbys, even if it changes nothing.
    pub fn rely_on_log(&self) {
        self.work.borrow_mut().logged.relies_on_log = true;
    }

    /// Marks this transaction as replicated. Call it before the first write, so that a stream can
    /// tell, and again once the position is known. With a position, its commit is logged even if it
    /// changes nothing.
    pub fn set_origin(&self, origin: Option<Origin>) -> Result<()> {
        if origin.as_ref().is_some_and(|origin| origin.position.is_some()) {
            self.xid()?;
        }
        self.work.borrow_mut().logged.origin = origin;
        Ok(())
    }

    /// Stages and logs a change that needs no row lock.
    pub(crate) fn record(&self, change: &Change<'_>) -> Result<()> {
        let work = &mut *self.work.borrow_mut();
        work.staged.stage(self.database, change, work.next_stamp)?;
        self.log_staged(work, change)
    }

    /// Logs a change that is staged under the next stamp. The transaction must have its id.
    pub(crate) fn log_staged(&self, work: &mut Work, change: &Change<'_>) -> Result<()> {
        work.next_stamp.0 += 1;
        self.push(&mut work.logged, change);
        if work.logged.pending.len() >= world::threshold(CHUNK_BYTES) {
            self.log_chunk(work)?;
        } else if !work.next_stamp.0.is_multiple_of(CHANGES_BETWEEN_WEIGHINGS) {
            return Ok(());
        }
        self.engine.store.spill_if_large(&work.staged.writes)
    }

    /// Returns the change's offset among those pending.
    fn push(&self, logged: &mut Logged, change: &Change<'_>) -> usize {
        let unmarked = match logged.label {
            Label::Unassigned => Some(Xid(self.engine.next_number.fetch_add(1, Ordering::AcqRel))),
            // Each chunk repeats it, since a decoder may skip the one before.
            Label::Savepoint(xid) if logged.pending.is_empty() => Some(xid),
            _ => None,
        };
        if let Some(xid) = unmarked {
            logged.label = Label::Savepoint(xid);
            Change::Savepoint { xid }.encode(&mut logged.pending);
        }
        let offset = logged.pending.len();
        change.encode(&mut logged.pending);
        offset
    }

    /// Appends the pending changes, and returns where they begin.
    pub(crate) fn log_chunk(&self, work: &mut Work) -> Result<Lsn> {
        let (xid, logged) = (work.xid.unwrap_or_default(), &mut work.logged);
        self.engine.wal.wait_for_room()?;
        let chunk = Chunk::of(self.database, xid, logged.origin.clone(), &logged.pending);
        let header = self.engine.log(self.term, &Record::Chunk(chunk), &logged.pending)?;
        let live_bytes = logged.pending.len() as u32;
        logged.chunks.push(ChunkRef { start: header.start, live_bytes });
        logged.pending.clear();
        logged.pending.shrink_to(2 * CHUNK_BYTES);
        Ok(header.payload_start())
    }

    /// Tells consumers where the sequences that this transaction defines stand. They passed over
    /// those advances, which were of counters that no commit had named.
    pub(crate) fn log_new_counters(&self, work: &mut Work) {
        for (_, object) in work.staged.draft.outcome() {
            if let Some(Object::Sequence(sequence)) = object
                && let Some(reserved) = self.engine.sequences.reserved_of(sequence.counter)
            {
                self.push(&mut work.logged, &Change::Advance { sequence: sequence.id, reserved });
            }
        }
    }

    /// `pg_logical_emit_message`. Returns the position that consumers are given with it.
    pub fn emit_message(&self, transactional: bool, prefix: &str, content: &[u8]) -> Result<Lsn> {
        self.engine.require_primary()?;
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
            let offset = self.push(&mut work.logged, &message);
            return Ok(self.log_chunk(work)? + offset as u64);
        }
        let mut body = Vec::new();
        message.encode(&mut body);
        let origin = self.work.borrow().logged.origin.clone();
        self.engine.wal.wait_for_room()?;
        let record = Record::Message { database: self.database, origin };
        Ok(self.engine.log(self.term, &record, &body)?.end())
    }
}
