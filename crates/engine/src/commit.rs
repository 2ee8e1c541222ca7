//! Committing on a primary: append, publish, wait for the flush, become visible, let go.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use wakeline_settings::SynchronousCommit;
use wakeline_types::{Backend, CommitNo, Latch, Lsn, Result, WaitEvent};
use wakeline_wal::{Commit, Payload, Record};

use crate::Engine;
use crate::staged::Staged;
use crate::transaction::Held;

/// A commit that is in the log and the store, but that no snapshot sees yet.
struct Waiting {
    number: CommitNo,
    end: Lsn,
    held: Held,
    latch: Arc<Latch>,
}

/// In commit order.
#[derive(Default)]
pub(crate) struct WaitingCommits(Mutex<VecDeque<Waiting>>);

impl Engine {
    /// Numbers `commit`, and returns once it is visible. `changes` are those in no chunk.
    pub(crate) fn commit(
        &self,
        mut commit: Commit,
        changes: &[u8],
        staged: &Staged,
        held: Held,
        backend: &Backend,
        level: SynchronousCommit,
    ) -> Result<()> {
        let body = Payload::new(changes);
        let mut journal = self.journal.lock();
        let number = CommitNo(self.next_number.fetch_add(1, Ordering::AcqRel));
        commit.number = number;
        let record = Record::Commit(commit);
        let header = self.wal.append_with(&record, body);
        let aftermath = self.apply(&mut journal, &header, &record, Some(staged));
        let end = header.end();
        self.waiting.0.lock().push_back(Waiting {
            number,
            end,
            held,
            latch: backend.latch().clone(),
        });
        drop(journal);

        // The flusher may have passed `end` before this commit was in the queue.
        if level == SynchronousCommit::Off || self.wal.flushed() >= end {
            self.reveal(end);
        }
        self.request_checkpoint_if_due();
        // Not interruptible: the commit will happen, so the client must not be told otherwise.
        backend.showing(WaitEvent::new("IO", "WalSync"), || {
            while self.visible() < number {
                backend.latch().wait(None);
            }
        });
        self.finish_commit(aftermath)
    }

    /// Makes the commits that end by `position` visible, and releases their locks.
    pub(crate) fn reveal(&self, position: Lsn) {
        let mut waiting = self.waiting.0.lock();
        let count = waiting.partition_point(|commit| commit.end <= position);
        let revealed: Vec<Waiting> = waiting.drain(..count).collect();
        if let Some(last) = revealed.last() {
            self.visible.store(last.number.0, Ordering::Release);
        }
        drop(waiting);
        for commit in revealed {
            commit.held.release(self);
            commit.latch.set();
        }
    }
}
