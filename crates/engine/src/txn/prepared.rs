//! Two-phase commit.
//!
//! In the log, a prepared transaction is its chunks and a Prepare record. It stays open there, so
//! every node keeps that log, until an ordinary commit record or a rollback ends it. Only a primary
//! holds its writes and locks, and builds them again from the log when it begins to take writes.

use serde::{Deserialize, Serialize};
use wakeline_catalog::Object;
use wakeline_settings::SynchronousCommit;
use wakeline_store::{Key, Op, Stamp};
use wakeline_types::codec::{Decoder, put_bytes};
use wakeline_types::{CommitNo, Error, Oid, Result, SqlState, Timestamp, Xid};
use wakeline_wal::{Commit, Payload, Prepare, Record};

use super::manager::{PreparedWork, TransactionManager};
use super::transaction::{Transaction, Work};
use crate::commit::{CommitRequest, CommitWait, Effect};
use crate::lock::{HeldLocks, LockMode, Target};
use crate::log::{LogState, PreparedTransaction};
use crate::role::wrong_state;
use crate::staged::Staged;

const MAX_GID_BYTES: usize = 199;
/// The limit on a Prepare record's body, which names the transaction's locks.
const MAX_LOCK_BYTES: usize = 64 << 20;

impl Transaction {
    /// `PREPARE TRANSACTION`, for the role `owner`. Returns once that is flushed, and on the standbys
    /// that `level` asks for. If it fails before it is logged, the transaction is rolled back.
    pub fn prepare(self, gid: &str, owner: Oid, level: SynchronousCommit) -> Result<()> {
        let manager = &self.manager;
        let xid = self.xid()?;
        if gid.len() > MAX_GID_BYTES {
            let message = format!("transaction identifier \"{gid}\" is too long");
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint(format!("It can have at most {MAX_GID_BYTES} bytes.")));
        }
        self.release_snapshot();
        let mut work = self.work.borrow_mut();
        self.log_new_counters(&mut work);
        if !work.changes.pending.is_empty() {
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
            chunks: work.changes.chunks.clone(),
            gid: gid.to_owned(),
            owner,
            counters: counters.collect(),
            origin: work.changes.origin.clone(),
        });
        manager.wal.wait_for_room()?;
        let body = Payload::new(&locks);
        let mut appender = manager.log.appender(self.permit()?)?;
        manager.admit_prepared(&appender, gid)?;
        appender.append_with(&record, body);
        let Work { staged, locks, changes, .. } =
            std::mem::replace(&mut *work, Work::new(manager, self.backend.pid));
        let prepared = PreparedWork { staged, locks, chunks: changes.chunks, is_busy: true };
        manager.prepared.lock().insert(xid, prepared);
        let outcome = manager.commits.await_log(appender, level, &self.backend);
        manager.prepared.lock().entry(xid).and_modify(|prepared| prepared.is_busy = false);
        outcome
    }

    /// `COMMIT PREPARED` or `ROLLBACK PREPARED`. The record takes this transaction's origin, which
    /// the transaction then no longer has.
    pub fn finish_prepared(&self, gid: &str, commit: bool, level: SynchronousCommit) -> Result<()> {
        let manager = &self.manager;
        let effect = if commit { Effect::Changes } else { Effect::EarlierLog };
        let load = || {
            let xid = manager.log.state().prepared_as(gid).map(|logged| logged.xid);
            let prepared = manager.prepared.lock();
            let work = xid.filter(|_| commit).and_then(|xid| prepared.get(&xid));
            work.map(|work| work.staged.load()).unwrap_or_default()
        };
        manager.commits.wait_for_room(effect, level, load, &self.backend)?;
        let permit = self.permit()?;
        let mut appender = manager.log.appender(permit)?;
        let (xid, PreparedWork { staged, locks, chunks, .. }) =
            manager.take_prepared(&appender, gid, self.database)?;
        let origin = self.work.borrow_mut().changes.origin.take();
        let time = Timestamp::now();
        if commit {
            drop(appender);
            let database = self.database;
            let request = CommitRequest {
                commit: Commit { database, xid, number: CommitNo::default(), time, chunks, origin },
                changes: &[],
                staged: &staged,
                locks,
                permit,
                level: level.max(SynchronousCommit::Local),
                effect,
                wait: CommitWait::Blocking,
            };
            return manager.commits.commit(request, &self.backend).map(drop);
        }
        appender.append(&Record::RollbackPrepared { xid, time, origin });
        let outcome = manager.commits.await_log(appender, level, &self.backend);
        locks.release(&manager.locks);
        outcome
    }
}

impl TransactionManager {
    fn admit_prepared(&self, state: &LogState, gid: &str) -> Result<()> {
        let most = self.config.current().max_prepared_transactions;
        if most == 0 {
            return Err(wrong_state("prepared transactions are disabled")
                .hint("Set \"max_prepared_transactions\" to a nonzero value."));
        }
        if state.prepared_as(gid).is_some() {
            let message = format!("transaction identifier \"{gid}\" is already in use");
            return Err(Error::new(SqlState::DUPLICATE_OBJECT, message)
                .hint("Choose another, or finish that transaction first."));
        }
        if state.prepared.len() >= most {
            let message = "maximum number of prepared transactions reached";
            return Err(Error::new(SqlState::OUT_OF_MEMORY, message)
                .hint(format!("Increase \"max_prepared_transactions\" (currently {most}).")));
        }
        Ok(())
    }

    /// Gives a prepared transaction to the one backend that will finish it.
    fn take_prepared(
        &self,
        state: &LogState,
        gid: &str,
        database: Oid,
    ) -> Result<(Xid, PreparedWork)> {
        let named = format!("prepared transaction with identifier \"{gid}\"");
        let logged = state.prepared_as(gid).ok_or_else(|| {
            Error::new(SqlState::UNDEFINED_OBJECT, format!("{named} does not exist"))
                .hint("pg_prepared_xacts lists those that do.")
        })?;
        if logged.database != database {
            let message = "prepared transaction belongs to another database";
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
                .hint("Connect to the database where the transaction was prepared to finish it."));
        }
        let xid = logged.xid;
        let taken = self.prepared.lock().extract_if(xid..=xid, |_, work| !work.is_busy).next();
        taken.ok_or_else(|| {
            wrong_state(format!("{named} is busy"))
                .hint("Another connection is preparing or finishing it.")
        })
    }

    /// Gives each prepared transaction its writes and locks again, before this node takes writes.
    pub(crate) fn restore_prepared(&self) -> Result<()> {
        let mut reader = self.wal.reader();
        for PreparedTransaction { xid, record: start, .. } in self.log.prepared_transactions() {
            let header = reader.header(start)?;
            let (record, body) = reader.record(&header)?;
            let Record::Prepare(Prepare { database, chunks, .. }) = record else {
                return Err(Error::corrupt(format!("the record at {start} is not a prepare")));
            };
            let staged = Staged::from_chunks(&self.wal, &self.store, database, &chunks)?;
            let locks = self.restore_locks(body, &staged)?;
            for object in staged.draft.defined() {
                self.log.counters().pass_object_id(object.highest_id());
            }
            self.prepared
                .lock()
                .insert(xid, PreparedWork { staged, locks, chunks, is_busy: false });
        }
        Ok(())
    }

    /// Lets go of the prepared transactions' writes and locks, when this node stops taking writes.
    pub(crate) fn release_prepared(&self) {
        let prepared = std::mem::take(&mut *self.prepared.lock());
        for work in prepared.into_values() {
            work.locks.release(&self.locks);
        }
    }

    fn restore_locks(&self, encoded: &[u8], staged: &Staged) -> Result<HeldLocks> {
        let input = &mut Decoder(encoded);
        let LoggedLocks { named, spaces } = serde_json::from_slice(input.bytes()?)
            .map_err(|cause| Error::corrupt(format!("invalid locks in a prepare: {cause}")))?;
        let mut locks = HeldLocks::new(&self.locks, None);
        for (target, mode) in named {
            locks.adopt(&self.locks, target, mode);
        }
        for space in spaces {
            locks.write_unclaimed_in(&self.locks, space, staged);
        }
        while !input.is_empty() {
            staged.locked.write().put(&Key::new(input.bytes()?), Stamp(1), Op::Insert, &[]);
            self.store.spill_if_large(&staged.locked)?;
        }
        Ok(locks)
    }
}

#[derive(Serialize, Deserialize)]
struct LoggedLocks {
    named: Vec<(Target, LockMode)>,
    /// The spaces in which the transaction has locked or written rows.
    spaces: Vec<Oid>,
}

/// The body of a Prepare record: the locks as JSON, and then the keys of rows that are only locked.
fn encode_locks(work: &Work) -> Result<Vec<u8>> {
    let named = work.locks.named().to_vec();
    let locks = LoggedLocks { named, spaces: work.locks.spaces().collect() };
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
