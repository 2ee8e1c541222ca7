//! The transactions that replay has seen chunks of, and has not seen end.

use std::sync::Arc;

use foldhash::HashMap;
use wakeline_store::{Batch, Stamp, Store};
use wakeline_types::{Error, Result, Xid};
use wakeline_wal::{Chunk, Commit, Header, Record, Wal};

use crate::log::Log;
use crate::parts::Parts;
use crate::staged::{Staged, batch_of};

/// The changes of a transaction whose commit record has been read.
pub(super) enum Committed<'a> {
    Staged(Staged),
    Batch(Batch<'a>),
}

pub(super) struct OpenTransactions {
    wal: Arc<Wal>,
    store: Arc<Store>,
    log: Arc<Log>,
    staged: HashMap<Xid, Staged>,
}

impl OpenTransactions {
    pub fn new(parts: &Parts) -> OpenTransactions {
        OpenTransactions {
            wal: parts.wal.clone(),
            store: parts.store.clone(),
            log: parts.log.clone(),
            staged: HashMap::default(),
        }
    }

    /// Brings the transactions up to date with a record. Returns the one that it commits.
    pub fn follow<'a>(
        &mut self,
        header: &Header,
        record: &Record,
        body: &'a [u8],
    ) -> Result<Option<Committed<'a>>> {
        let start = header.payload_start();
        match *record {
            Record::Chunk(Chunk { database, xid, .. }) => {
                self.staged.entry(xid).or_default().replay(&self.store, database, start, body)?;
            }
            Record::Commit(ref commit) => {
                if !self.staged.contains_key(&commit.xid)
                    && commit.chunks.is_empty()
                    && let Some(batch) = batch_of(commit.database, start, body)?
                {
                    return Ok(Some(Committed::Batch(batch)));
                }
                let mut staged = self.take_chunks_of(header, commit)?;
                staged.replay(&self.store, commit.database, start, body)?;
                return Ok(Some(Committed::Staged(staged)));
            }
            Record::Rollback { xid, from, .. } => {
                self.staged.entry(xid).or_default().undo(Stamp(from.0), Stamp(header.start.0));
            }
            Record::Abort { xid } | Record::RollbackPrepared { xid, .. } => {
                self.staged.remove(&xid);
            }
            Record::Startup { .. } => self.staged.clear(),
            Record::Horizon { .. }
            | Record::Sequence { .. }
            | Record::Padding
            | Record::Prepare(_)
            | Record::Message { .. }
            | Record::RestorePoint
            | Record::Archived { .. }
            | Record::History(_)
            | Record::Uploaded(_)
            | Record::Slots
            | Record::Roster
            | Record::Guards { .. } => {}
        }
        Ok(None)
    }

    fn take_chunks_of(&mut self, header: &Header, commit: &Commit) -> Result<Staged> {
        if let Some(staged) = self.staged.remove(&commit.xid) {
            return Ok(staged);
        }
        if commit.chunks.is_empty() {
            return Ok(Staged::default());
        }
        // A transaction that was prepared before a start-up or a change of role is read again.
        let is_prepared = self.log.state().prepared.contains_key(&commit.xid);
        if !is_prepared {
            let start = header.start;
            return Err(Error::corrupt(format!("the commit at {start} lacks its earlier changes")));
        }
        Staged::from_chunks(&self.wal, &self.store, commit.database, &commit.chunks)
    }
}
