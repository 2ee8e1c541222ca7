//! Two-phase commit.
//!
//! A prepared transaction is its chunks and a Prepare record. It stays open in the journal, so every
//! node keeps that log, and it ends in an ordinary commit record or a rollback. Only a primary holds
//! its writes and locks, and builds them again from the log whenever it begins to take writes.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use wakeline_catalog::Object;
use wakeline_settings::SynchronousCommit;
use wakeline_store::{Key, Op, Stamp};
use wakeline_types::codec::{Decoder, put_bytes};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState, Timestamp, Xid};
use wakeline_wal::{ChunkRef, Commit, Payload, Prepare, Record};

use crate::commit::{Committing, Effect};
use crate::held::Held;
use crate::journal::Journal;
use crate::locks::Target;
use crate::staged::Staged;
use crate::transaction::Work;
use crate::{Engine, LockMode, Transaction};

const MAX_GID_BYTES: usize = 199;
/// For the names of its locks, and the keys of the rows that it has locked but not written.
const MAX_LOCK_BYTES: usize = 64 << 20;

/// A row of `pg_prepared_xacts`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PreparedTransaction {
    pub xid: Xid,
    pub gid: String,
    pub database: Oid,
    pub owner: Oid,
    pub time: Timestamp,
    /// The start of its Prepare record.
    pub(crate) record: Lsn,
    pub(crate) counters: Vec<Oid>,
}

/// What a primary holds for a prepared transaction.
pub(crate) struct Parked {
    staged: Staged,
    held: Held,
    chunks: Vec<ChunkRef>,
    /// Its `PREPARE` has not returned yet.
    busy: bool,
}

pub(crate) type Parking = BTreeMap<Xid, Parked>;

impl Journal {
    fn prepared_as(&self, gid: &str) -> Option<&PreparedTransaction> {
        self.prepared.values().find(|prepared| prepared.gid == gid)
    }
}

impl Transaction {
    /// `PREPARE TRANSACTION`, for the role `owner`. Returns once that is flushed, and on the standbys
    /// that `level` asks for. If it fails before it is logged, the transaction is rolled back.
    pub fn prepare(self, gid: &str, owner: Oid, level: SynchronousCommit) -> Result<()> {
        let (engine, xid) = (&self.engine, self.xid()?);
        if gid.len() > MAX_GID_BYTES {
            let message = format!("transaction identifier \"{gid}\" is too long");
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint(format!("It can have at most {MAX_GID_BYTES} bytes.")));
        }
        self.release_snapshot();
        let mut work = self.work.borrow_mut();
        self.log_new_counters(&mut work);
        if !work.logged.pending.is_empty() {
            self.log_chunk(&mut work)?;
        }
        let locks = encode_locks(&work)?;
        let counters = work.staged.draft.outcome().filter_map(|(_, object)| match object {
            Some(Object::Sequence(sequence)) => Some(sequence.counter),
            _ => None,
        });
        let record = Record::Prepare(Prepare {
            database: self.database,
            xid,
            time: Timestamp::now(),
            chunks: work.logged.chunks.clone(),
            gid: gid.to_owned(),
            owner,
            counters: counters.collect(),
            origin: work.logged.origin.clone(),
        });
        engine.wal.wait_for_room()?;
        let (body, mut journal) = (Payload::new(&locks), engine.journal.lock());
        engine.require_term(self.term)?;
        engine.admit_prepared(&journal, gid)?;
        let end = engine.append(&mut journal, &record, body).end();
        let Work { staged, held, logged, .. } = std::mem::replace(&mut *work, Work::new(engine));
        let parked = Parked { staged, held, chunks: logged.chunks, busy: true };
        engine.parked.lock().insert(xid, parked);
        let outcome = engine.await_record(journal, end, level, &self.backend);
        engine.parked.lock().entry(xid).and_modify(|parked| parked.busy = false);
        outcome
    }

    /// `COMMIT PREPARED` or `ROLLBACK PREPARED`, under this transaction's origin. That is then spent.
    pub fn finish_prepared(&self, gid: &str, commit: bool, level: SynchronousCommit) -> Result<()> {
        let engine = &self.engine;
        if commit {
            engine.wait_for_room_to_commit(level, &self.backend)?;
        }
        engine.wait_for_checkpointer(&self.backend)?;
        engine.wal.wait_for_room()?;
        let mut journal = engine.journal.lock();
        engine.require_term(self.term)?;
        let (xid, Parked { staged, held, chunks, .. }) =
            engine.unpark(&journal, gid, self.database)?;
        let (origin, time) = (self.work.borrow_mut().logged.origin.take(), Timestamp::now());
        if commit {
            drop(journal);
            let (database, number) = (self.database, CommitNo::default());
            let committing = Committing {
                commit: Commit { database, xid, number, time, chunks, origin },
                changes: &[],
                staged: &staged,
                held,
                term: self.term,
                level: level.max(SynchronousCommit::Local),
                effect: Effect::Changes,
            };
            return engine.commit(committing, &self.backend);
        }
        let record = Record::RollbackPrepared { xid, time, origin };
        let end = engine.append(&mut journal, &record, Payload::new(&[])).end();
        let outcome = engine.await_record(journal, end, level, &self.backend);
        held.release(engine);
        outcome
    }
}

impl Engine {
    /// Oldest first. A standby lists them too.
    pub fn prepared_transactions(&self) -> Vec<PreparedTransaction> {
        self.journal.lock().prepared.values().cloned().collect()
    }

    fn admit_prepared(&self, journal: &Journal, gid: &str) -> Result<()> {
        let most = self.config.current().max_prepared_transactions;
        if most == 0 {
            let message = "prepared transactions are disabled";
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Set \"max_prepared_transactions\" to a nonzero value."));
        }
        if journal.prepared_as(gid).is_some() {
            let message = format!("transaction identifier \"{gid}\" is already in use");
            return Err(Error::new(SqlState::DUPLICATE_OBJECT, message)
                .hint("Choose another, or finish that transaction first."));
        }
        if journal.prepared.len() >= most {
            let message = "maximum number of prepared transactions reached";
            return Err(Error::new(SqlState::OUT_OF_MEMORY, message)
                .hint(format!("Increase \"max_prepared_transactions\" (currently {most}).")));
        }
        Ok(())
    }

    /// Takes a prepared transaction for the one backend that will finish it.
    fn unpark(&self, journal: &Journal, gid: &str, database: Oid) -> Result<(Xid, Parked)> {
        let named = format!("prepared transaction with identifier \"{gid}\"");
        let prepared = journal.prepared_as(gid).ok_or_else(|| {
            Error::new(SqlState::UNDEFINED_OBJECT, format!("{named} does not exist"))
                .hint("pg_prepared_xacts lists those that do.")
        })?;
        if prepared.database != database {
            let message = "prepared transaction belongs to another database";
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
                .hint("Connect to the database where the transaction was prepared to finish it."));
        }
        let mut parking = self.parked.lock();
        let free = parking.get(&prepared.xid).is_some_and(|parked| !parked.busy);
        let parked = free.then(|| parking.remove(&prepared.xid)).flatten();
        parked.map(|parked| (prepared.xid, parked)).ok_or_else(|| {
            Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, format!("{named} is busy"))
                .hint("Another connection is preparing or finishing it.")
        })
    }

    /// Before this node takes writes: gives each prepared transaction its writes and locks again.
    pub(crate) fn park_prepared(&self) -> Result<()> {
        let mut reader = self.wal.reader();
        for PreparedTransaction { xid, record: start, .. } in self.prepared_transactions() {
            let header = reader.header(start)?;
            let (Record::Prepare(Prepare { database, chunks, .. }), locks) =
                reader.record(&header)?
            else {
                return Err(Error::corrupt(format!("the record at {start} is not a prepare")));
            };
            let (staged, mut held) =
                (Staged::from_chunks(self, database, &chunks)?, Held::new(self));
            self.restore_locks(locks, &staged, &mut held)?;
            for object in staged.draft.defined() {
                self.next_id.fetch_max(object.highest_id().0 + 1, Ordering::AcqRel);
            }
            self.parked.lock().insert(xid, Parked { staged, held, chunks, busy: false });
        }
        Ok(())
    }

    /// When this node stops taking writes.
    pub(crate) fn release_prepared(&self) {
        let parking = std::mem::take(&mut *self.parked.lock());
        parking.into_values().for_each(|parked| parked.held.release(self));
    }

    fn restore_locks(&self, encoded: &[u8], staged: &Staged, held: &mut Held) -> Result<()> {
        let input = &mut Decoder(encoded);
        let Locks { named, spaces } = serde_json::from_slice(input.bytes()?)
            .map_err(|cause| Error::corrupt(format!("invalid locks in a prepare: {cause}")))?;
        named.into_iter().for_each(|(target, mode)| held.adopt(self, target, mode));
        spaces.into_iter().for_each(|space| held.write_unclaimed_in(self, space, staged));
        while !input.is_empty() {
            staged.locked.write().put(Key::new(input.bytes()?), Stamp(1), Op::Insert, &[]);
            self.store.spill_if_large(&staged.locked)?;
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Locks {
    named: Vec<(Target, LockMode)>,
    /// Where it has locked or written rows.
    spaces: Vec<Oid>,
}

/// The body of a Prepare record.
fn encode_locks(work: &Work) -> Result<Vec<u8>> {
    let locks = Locks { named: work.held.named().to_vec(), spaces: work.held.spaces().collect() };
    let mut body = Vec::new();
    put_bytes(&mut body, &serde_json::to_vec(&locks).expect("locks hold no maps"));
    work.staged.locked.read().each_key(|key| {
        put_bytes(&mut body, key);
        if body.len() > MAX_LOCK_BYTES {
            let message = "cannot PREPARE a transaction that has locked so many rows";
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Lock the table in place of its rows."));
        }
        Ok(())
    })?;
    Ok(body)
}
