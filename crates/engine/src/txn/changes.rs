//! A transaction's changes in the form that the log has, or will have.

use wakeline_types::{Origin, Xid};
use wakeline_wal::{ChunkRef, HEADER_BYTES, Record};

use crate::commit::Effect;

/// Changes are appended as a chunk once they pass this size, and not kept for the commit record.
pub const CHUNK_BYTES: usize = 1 << 20;

/// Whose transaction id the next change carries, when a consumer is streamed it before the commit.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Label {
    #[default]
    Transaction,
    /// A savepoint has begun, and is given an id at its first change.
    Unassigned,
    Savepoint(Xid),
}

#[derive(Default)]
pub(super) struct EncodedChanges {
    pub chunks: Vec<ChunkRef>,
    /// The changes that are in no chunk yet.
    pub pending: Vec<u8>,
    pub label: Label,
    pub origin: Option<Origin>,
    /// See `Transaction::rely_on_log`. No rollback to a savepoint takes this back.
    pub relies_on_log: bool,
}

/// How far the changes had got at some moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark {
    chunks: usize,
    pending_bytes: usize,
    label: Label,
}

impl EncodedChanges {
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

    pub fn mark(&self) -> Mark {
        Mark { chunks: self.chunks.len(), pending_bytes: self.pending.len(), label: self.label }
    }

    /// Forgets the changes after `mark`. If any is in a chunk, this returns the record that says so.
    pub fn cut_back(&mut self, mark: Mark, xid: Xid) -> Option<Record> {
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
