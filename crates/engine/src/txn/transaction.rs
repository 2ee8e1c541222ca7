//! A transaction's life: snapshots, table locks, savepoints, chunks, and its end.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use wakeline_catalog::{Object, View};
use wakeline_conflict::Snapshot;
use wakeline_settings::{Isolation, SynchronousCommit};
use wakeline_store::{Stamp, Vacancy};
use wakeline_types::{Backend, CommitNo, Error, Oid, Pid, Result, SqlState, Timestamp, Xid, world};
use wakeline_wal::{Commit, Record};

use super::changes::{EncodedChanges, Label, Mark};
use super::loaded_index::LoadedIndex;
use super::manager::TransactionManager;
use crate::commit::{CommitRequest, CommitWait, Effect};
use crate::lock::{HeldLocks, LockMode, Target, WaitPolicy};
use crate::pending_commit::PendingCommit;
use crate::role::{WritePermit, no_longer_primary};
use crate::staged::Staged;
use crate::statistics::Tally;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransactionOptions {
    pub isolation: Isolation,
    pub read_only: bool,
}

impl Default for TransactionOptions {
    fn default() -> TransactionOptions {
        TransactionOptions { isolation: Isolation::ReadCommitted, read_only: false }
    }
}

/// Where a transaction stands with the queue for the row that it is modifying.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    /// It is not modifying a row, so nothing would pass its turn on, and it must not join a queue.
    None,
    Unqueued,
    /// It has waited in the queue, and others may now be waiting behind it.
    Queued,
}

/// A point to roll back to. To release a savepoint, forget it. After a rollback, the savepoints
/// that were taken later must not be used.
#[derive(Clone, Copy, Debug)]
pub struct Savepoint {
    stamp: Stamp,
    changes: Mark,
    locks: usize,
}

/// What one statement sees: a snapshot, and the transaction's writes up to a point.
pub struct StatementView {
    snapshot: Arc<Snapshot>,
    start: Stamp,
}

impl StatementView {
    /// Whether a row version that `commit` wrote is of this view's snapshot, or the reader's own.
    pub fn includes(&self, commit: CommitNo) -> bool {
        commit <= self.snapshot.commit() || commit == CommitNo::MAX
    }
}

/// What a transaction has done so far.
pub(super) struct Work {
    pub staged: Staged,
    pub locks: HeldLocks,
    pub xid: Option<Xid>,
    pub next_stamp: Stamp,
    pub changes: EncodedChanges,
    /// Where inserts need not look for a committed row, and when to search for such a place again.
    pub vacancy: Option<Vacancy>,
    pub next_vacancy_search: Stamp,
}

/// A search for a [`Vacancy`] costs as much as a few inserts, and only a long load gains by it.
pub(super) fn changes_between_vacancy_searches() -> u64 {
    world::threshold(128) as u64
}

impl Work {
    pub fn new(manager: &TransactionManager, pid: Pid) -> Work {
        Work {
            staged: Staged::default(),
            locks: HeldLocks::new(&manager.locks, Some(pid)),
            xid: None,
            next_stamp: Stamp(1),
            changes: EncodedChanges::default(),
            vacancy: None,
            next_vacancy_search: Stamp(changes_between_vacancy_searches()),
        }
    }
}

/// A transaction is used by one thread at a time. Its methods take `&self`, so that cursors, writes and
/// expressions can share it. After any error, the caller must roll back: to a savepoint, or by dropping it.
pub struct Transaction {
    pub(super) manager: Arc<TransactionManager>,
    pub(super) backend: Arc<Backend>,
    pub(super) database: Oid,
    /// A transaction that began on a standby has no permit, and so can never write.
    permit: Option<WritePermit>,
    options: Cell<TransactionOptions>,
    pub(super) snapshot: RefCell<Option<Arc<Snapshot>>>,
    pub(super) has_run_a_statement: Cell<bool>,
    statement_has_read: Cell<bool>,
    /// A mirror's definition is that of the statement's snapshot, which must then stay.
    pub(super) has_opened_mirror: Cell<bool>,
    /// The relations that have been opened within [`noting_locks`](Self::noting_locks).
    noted_locks: RefCell<Option<Vec<(Oid, LockMode)>>>,
    /// The statement sees this transaction's writes before this stamp, and so never its own.
    pub(super) statement_start: Cell<Stamp>,
    pub(super) lock_timeout: Cell<Option<Duration>>,
    pub(super) turn: Cell<Turn>,
    pub(super) work: RefCell<Work>,
    /// Buffers for the key and the row that are being written, so that each write need not allocate.
    pub(super) encoded: RefCell<[Vec<u8>; 2]>,
    pub(super) tally: RefCell<Tally>,
    /// Keyed by the index's space.
    pub(super) loaded_indexes: RefCell<BTreeMap<Oid, Rc<LoadedIndex>>>,
}

impl Transaction {
    pub(crate) fn begin(
        manager: &Arc<TransactionManager>,
        backend: &Arc<Backend>,
        database: Oid,
        options: TransactionOptions,
    ) -> Transaction {
        Transaction {
            manager: manager.clone(),
            backend: backend.clone(),
            database,
            permit: manager.role.permit(),
            options: Cell::new(options),
            snapshot: RefCell::new(None),
            has_run_a_statement: Cell::new(false),
            statement_has_read: Cell::new(false),
            has_opened_mirror: Cell::new(false),
            noted_locks: RefCell::default(),
            statement_start: Cell::new(Stamp(1)),
            turn: Cell::new(Turn::None),
            lock_timeout: Cell::new(None),
            work: RefCell::new(Work::new(manager, backend.pid)),
            encoded: RefCell::default(),
            tally: RefCell::default(),
            loaded_indexes: RefCell::default(),
        }
    }

    pub fn database(&self) -> Oid {
        self.database
    }

    /// This is also true on a primary, if the node's role has changed since the transaction began.
    pub(super) fn on_standby(&self) -> bool {
        self.permit.is_none_or(|permit| !self.manager.role.is_valid(permit))
    }

    pub(super) fn permit(&self) -> Result<WritePermit> {
        self.permit.ok_or_else(no_longer_primary)
    }

    /// Logs the undoing of changes that are in chunks. If the node has been demoted, the record is
    /// not missed: the next start-up record aborts the whole transaction.
    fn log_undo(&self, record: &Record) {
        if let Some(permit) = self.permit {
            drop(self.manager.log.append(permit, record, &[]));
        }
    }

    /// On a standby, `read_only` is always set.
    pub fn options(&self) -> TransactionOptions {
        let options = self.options.get();
        TransactionOptions { read_only: options.read_only || self.on_standby(), ..options }
    }

    /// `SET TRANSACTION`.
    pub fn set_options(&self, options: TransactionOptions) -> Result<()> {
        let current = self.options();
        let too_late = |what| {
            Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, format!("{what} before any query")))
        };
        if self.on_standby() && !options.read_only {
            return Err(Error::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                "cannot set transaction read-write mode during recovery",
            ));
        }
        if self.has_run_a_statement.get() && options.isolation != current.isolation {
            return too_late("SET TRANSACTION ISOLATION LEVEL must be called");
        }
        if self.has_run_a_statement.get() && current.read_only && !options.read_only {
            return too_late("transaction read-write mode must be set");
        }
        self.options.set(options);
        Ok(())
    }

    pub fn keeps_snapshot(&self) -> bool {
        matches!(self.options.get().isolation, Isolation::RepeatableRead | Isolation::Serializable)
    }

    /// Limits each wait for a lock from now on.
    pub fn set_lock_timeout(&self, timeout: Option<Duration>) {
        self.lock_timeout.set(timeout);
    }

    pub(super) fn wait_policy(&self) -> WaitPolicy {
        self.lock_timeout
            .get()
            .map_or(WaitPolicy::Forever, |timeout| WaitPolicy::Until(world::now() + timeout))
    }

    /// Takes the statement's snapshot. `SET`, `SHOW` and `LOCK` take none, and do not call this.
    pub fn begin_statement(&self) {
        if !self.keeps_snapshot() || self.snapshot.borrow().is_none() {
            self.snapshot.replace(Some(self.new_snapshot()));
        }
        self.has_run_a_statement.set(true);
        self.statement_has_read.set(false);
        self.has_opened_mirror.set(false);
        self.statement_start.set(self.work.borrow().next_stamp);
    }

    /// Call it after a failure too, so that an idle transaction holds no snapshot it cannot use.
    pub fn end_statement(&self) {
        if !self.keeps_snapshot() {
            self.snapshot.replace(None);
        }
    }

    /// Keeps the current statement's view, for a query that is read after the statement has ended.
    pub fn statement_view(&self) -> StatementView {
        StatementView { snapshot: self.read_snapshot(), start: self.statement_start.get() }
    }

    /// A view of all that is committed now, whatever the isolation level, and of all own writes.
    pub fn latest_view(&self) -> StatementView {
        StatementView { snapshot: self.new_snapshot(), start: self.work.borrow().next_stamp }
    }

    /// The current statement's snapshot, with all own writes so far.
    pub fn view_with_own_writes(&self) -> StatementView {
        StatementView { snapshot: self.read_snapshot(), start: self.work.borrow().next_stamp }
    }

    /// Whether later statements will see the data as an earlier one did.
    pub fn holds_snapshot(&self) -> bool {
        self.snapshot.borrow().is_some()
    }

    /// Lets `read` scan with `view` in place of the current statement's.
    pub fn viewing<T>(&self, view: &StatementView, read: impl FnOnce() -> T) -> T {
        let snapshot = self.snapshot.replace(Some(view.snapshot.clone()));
        let start = self.statement_start.replace(view.start);
        let has_read = self.statement_has_read.replace(true);
        let outcome = read();
        self.snapshot.replace(snapshot);
        self.statement_start.set(start);
        self.statement_has_read.set(has_read);
        outcome
    }

    pub(super) fn has_read(&self) -> bool {
        self.statement_has_read.get()
    }

    pub(super) fn new_snapshot(&self) -> Arc<Snapshot> {
        Arc::new(
            self.manager
                .readers
                .take(&self.backend, self.database, || self.manager.positions.visible()),
        )
    }

    /// Returns the statement's snapshot. Once the statement has read, it is not given a newer one.
    pub(super) fn read_snapshot(&self) -> Arc<Snapshot> {
        self.statement_has_read.set(true);
        self.snapshot.borrow_mut().get_or_insert_with(|| self.new_snapshot()).clone()
    }

    /// Reads the catalog, with this transaction's changes. A primary reads the latest catalog, and
    /// locks keep that from changing. A standby takes no locks, so it reads as of its snapshot.
    pub fn catalog<T>(&self, read: impl FnOnce(View<'_>) -> T) -> T {
        let snapshot = self.snapshot.borrow().as_ref().map(|snapshot| snapshot.commit());
        let as_of: CommitNo = snapshot
            .filter(|_| self.on_standby())
            .unwrap_or_else(|| self.manager.positions.visible());
        read(self.manager.catalog.view(as_of, Some(&self.work.borrow().staged.draft)))
    }

    /// The commit that last changed the catalog, if this transaction sees that commit and has made
    /// no change of its own. What was worked out from the catalog holds while this stays the same.
    pub fn settled_catalog(&self) -> Option<CommitNo> {
        let last = self.manager.catalog.last_change();
        let snapshot = self.snapshot.borrow().as_ref().map(|snapshot| snapshot.commit());
        let sees_it = snapshot.unwrap_or_else(|| self.manager.positions.visible()) >= last;
        (sees_it && self.work.borrow().staged.draft.is_empty()).then_some(last)
    }

    /// Takes the lock that [`open`](Self::open) took for an earlier statement.
    pub fn lock_again(&self, table: Oid, mode: LockMode) -> Result<()> {
        if self.on_standby() {
            Ok(())
        } else {
            self.lock(Target::Object(table), mode, self.wait_policy())
        }
    }

    /// Runs `work`, and also returns the locks on the relations that it [opened](Self::open). A plan that is kept
    /// must [take those again](Self::lock_again).
    pub fn noting_locks<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<(Oid, LockMode)>) {
        self.noted_locks.replace(Some(Vec::new()));
        let outcome = work();
        (outcome, self.noted_locks.take().unwrap_or_default())
    }

    /// Finds a table or sequence by its name, or a table by an index's, and locks it until the
    /// transaction ends.
    pub fn open(&self, schema: &str, name: &str, mode: LockMode) -> Result<Option<Object>> {
        let found = self.open_with(schema, name, mode, self.wait_policy())?;
        // A standby notes the locks too, as it may be promoted. A mirror is read with no lock.
        if let Some((noted, object)) = self.noted_locks.borrow_mut().as_mut().zip(found.as_ref())
            && !matches!(object, Object::Table(table) if table.mirror.is_some())
        {
            noted.push((object.id(), mode));
        }
        Ok(found)
    }

    /// Like [`open`](Self::open), but fails with 55P03 rather than wait.
    pub fn open_nowait(&self, schema: &str, name: &str, mode: LockMode) -> Result<Option<Object>> {
        self.open_with(schema, name, mode, WaitPolicy::NoWait).map_err(|error| {
            Error::new(error.code, format!("{} on relation \"{name}\"", error.message))
        })
    }

    fn open_with(
        &self,
        schema: &str,
        name: &str,
        mode: LockMode,
        wait: WaitPolicy,
    ) -> Result<Option<Object>> {
        let find = || self.catalog(|catalog| catalog.relation(self.database, schema, name));
        let mut found = find();
        if self.on_standby() {
            return Ok(found);
        }
        if let Some(Object::Table(table)) = &found
            && table.mirror.is_some()
        {
            match mode {
                LockMode::AccessShare => return Ok(found),
                LockMode::RowShare | LockMode::RowExclusive => return Err(table.read_only_error()),
                _ => {}
            }
        }
        // The name may have passed to another relation while this waited for the first.
        while let Some(locked) = found.as_ref().map(Object::id) {
            self.lock(Target::Object(locked), mode, wait)?;
            found = find();
            if found.as_ref().map(Object::id) == Some(locked) {
                break;
            }
        }
        // A snapshot from before the wait would find a rewritten table empty.
        let stale = self
            .snapshot
            .borrow()
            .as_ref()
            .is_some_and(|snapshot| snapshot.commit() < self.manager.catalog.last_change());
        if stale && !self.keeps_snapshot() && !self.statement_has_read.get() {
            self.snapshot.replace(Some(self.new_snapshot()));
        }
        let must_keep = self.keeps_snapshot() || self.has_opened_mirror.get();
        if stale && must_keep && mode < LockMode::AccessExclusive {
            found.iter().try_for_each(|object| self.require_rows_in_snapshot(object.id()))?;
        }
        Ok(found)
    }

    /// A snapshot that must be kept cannot see rows that were copied after it was taken.
    fn require_rows_in_snapshot(&self, table: Oid) -> Result<()> {
        let as_of = |commit| {
            self.manager.catalog.view(commit, None).object(table).and_then(Object::into_table)
        };
        match (as_of(self.read_snapshot().commit()), as_of(self.manager.positions.visible())) {
            (Some(then), Some(now)) if now.rewritten && now.space != then.space => {
                let message = format!(
                    "could not serialize access due to a concurrent rewrite of \"{}\"",
                    now.name
                );
                Err(Error::new(SqlState::SERIALIZATION_FAILURE, message)
                    .hint("Run the transaction again."))
            }
            _ => Ok(()),
        }
    }

    /// Whether this statement can read `index`. A transaction's snapshot may be older than the index.
    pub fn can_read(&self, table: Oid, index: &wakeline_catalog::Index) -> bool {
        let Some(snapshot) = self
            .snapshot
            .borrow()
            .as_ref()
            .map(|kept| kept.commit())
            .filter(|_| self.keeps_snapshot())
        else {
            return true;
        };
        let then =
            self.manager.catalog.view(snapshot, None).object(table).and_then(Object::into_table);
        then.is_some_and(|then| then.spaces().any(|space| space == index.space))
    }

    pub(super) fn lock(&self, target: Target, mode: LockMode, wait: WaitPolicy) -> Result<()> {
        self.work.borrow_mut().locks.lock(&self.manager.locks, &self.backend, target, mode, wait)
    }

    /// Fails unless this transaction may write. `command` is named in the error.
    pub fn require_writable(&self, command: &str) -> Result<()> {
        let options = self.options();
        if options.read_only {
            let message = format!("cannot execute {command} in a read-only transaction");
            return Err(Error::new(SqlState::READ_ONLY_SQL_TRANSACTION, message));
        }
        if options.isolation == Isolation::Serializable {
            return Err(Error::unsupported("writing in a SERIALIZABLE transaction")
                .hint("Use REPEATABLE READ."));
        }
        Ok(())
    }

    /// This transaction's id, if it has needed one.
    pub fn assigned_xid(&self) -> Option<Xid> {
        self.work.borrow().xid
    }

    /// This transaction's id. Once it has one, its commit is logged.
    pub fn xid(&self) -> Result<Xid> {
        if self.on_standby() {
            return Err(Error::new(
                SqlState::READ_ONLY_SQL_TRANSACTION,
                "cannot assign a transaction id during recovery",
            ));
        }
        Ok(*self.work.borrow_mut().xid.get_or_insert_with(|| {
            let xid = self.manager.log.counters().take_xid();
            self.backend.activity().xid = Some(xid);
            xid
        }))
    }

    /// The changes after a savepoint carry an id of their own, so that a consumer which is streamed
    /// them can be told of their rollback.
    pub fn savepoint(&self) -> Savepoint {
        self.work.borrow_mut().changes.label = Label::Unassigned;
        self.passing_savepoint()
    }

    /// A savepoint that is seldom rolled back to. It costs no log, but a rollback across a chunk
    /// makes a consumer's stream start the transaction again.
    pub(super) fn passing_savepoint(&self) -> Savepoint {
        let work = self.work.borrow();
        Savepoint {
            stamp: work.next_stamp,
            changes: work.changes.mark(),
            locks: work.locks.named().len(),
        }
    }

    /// Undoes all since `savepoint`, and releases the locks taken since. It can be used again.
    pub fn roll_back_to(&self, savepoint: &Savepoint) {
        let work = &mut *self.work.borrow_mut();
        // A change that failed half way has used the next stamp.
        work.next_stamp.0 += 1;
        work.staged.undo(savepoint.stamp, work.next_stamp);
        if let Some(record) = work.changes.cut_back(savepoint.changes, work.xid.unwrap_or_default())
        {
            self.log_undo(&record);
        }
        work.locks.release_after(&self.manager.locks, savepoint.locks);
    }

    pub(super) fn release_snapshot(&self) {
        self.snapshot.replace(None);
    }

    /// Returns once the commit is as durable as `level` asks, and visible.
    pub fn commit(self, level: SynchronousCommit) -> Result<()> {
        self.commit_with(level, CommitWait::Blocking).map(drop)
    }

    /// Like [`commit`](Self::commit), but `wait` may leave the wait to the caller.
    pub fn commit_with(
        self,
        level: SynchronousCommit,
        wait: CommitWait,
    ) -> Result<Option<PendingCommit>> {
        let removed = |(id, object): (Oid, Option<&Object>)| object.is_none().then_some(id);
        let dropped = self.work.borrow().staged.draft.outcome().filter_map(removed).collect();
        // The caller goes on to read the catalog, and must then see its own changes to it.
        let changes_catalog = !self.work.borrow().staged.draft.is_empty();
        let pending =
            self.log_commit(level, if changes_catalog { CommitWait::Blocking } else { wait })?;
        let tally = &mut *self.tally.borrow_mut();
        tally.has_committed = true;
        tally.dropped = dropped;
        Ok(pending)
    }

    fn log_commit(
        &self,
        level: SynchronousCommit,
        wait: CommitWait,
    ) -> Result<Option<PendingCommit>> {
        self.release_snapshot();
        let effect = self.work.borrow().changes.effect();
        let Some(xid) = self.assigned_xid() else {
            return if effect == Effect::Nothing {
                Ok(None)
            } else {
                self.await_log(level).map(|()| None)
            };
        };
        let permit = self.permit()?;
        let load = || self.work.borrow().staged.load();
        self.manager.commits.wait_for_room(effect, level, load, &self.backend)?;
        self.log_new_counters(&mut self.work.borrow_mut());
        let Work { staged, locks, changes, .. } =
            self.work.replace(Work::new(&self.manager, self.backend.pid));
        let commit = Commit {
            database: self.database,
            xid,
            number: CommitNo::default(),
            time: Timestamp::now(),
            chunks: changes.chunks,
            origin: changes.origin,
        };
        let changes = &changes.pending;
        let request =
            CommitRequest { commit, changes, staged: &staged, locks, permit, level, effect, wait };
        let commits = &self.manager.commits;
        let queued = commits.commit(request, &self.backend)?;
        Ok(queued.map(|queued| PendingCommit::new(commits.clone(), queued, self.backend.clone())))
    }

    /// Waits as a commit would for all the log so far, and adds nothing to it.
    fn await_log(&self, level: SynchronousCommit) -> Result<()> {
        let appender = self.manager.log.appender(self.permit()?)?;
        self.manager.commits.await_log(appender, level, &self.backend)
    }
}

/// Rolls back whatever was not committed.
impl Drop for Transaction {
    fn drop(&mut self) {
        let work = self.work.get_mut();
        let logged_xid = work.xid.filter(|_| !work.changes.chunks.is_empty());
        let locks = std::mem::replace(&mut work.locks, HeldLocks::new(&self.manager.locks, None));
        if let Some(xid) = logged_xid {
            self.log_undo(&Record::Abort { xid });
        }
        locks.release(&self.manager.locks);
        self.backend.activity().xid = None;
        let exists = |table| self.manager.catalog.view(CommitNo::MAX, None).object(table).is_some();
        self.manager.statistics.add(self.database, self.tally.get_mut(), exists);
    }
}
