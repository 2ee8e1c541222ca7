//! A transaction's life: snapshots, table locks, savepoints, chunks, and its end.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use wakeline_catalog::{Object, View};
use wakeline_conflict::Snapshot;
use wakeline_settings::{Isolation, SynchronousCommit};
use wakeline_store::{Gaps, Stamp};
use wakeline_types::{Backend, CommitNo, Error, Oid, Result, SqlState, Timestamp, Xid, world};
use wakeline_wal::{Commit, Record};

use crate::commit::{Committing, Effect};
use crate::held::Held;
use crate::locks::{Patience, Target};
use crate::logging::{Label, LogMark, Logged};
use crate::role_change::Term;
use crate::staged::Staged;
use crate::{Engine, LockMode};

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

/// A point to roll back to. Releasing one is just forgetting it. Rolling back to one makes those
/// taken after it meaningless.
#[derive(Clone, Copy, Debug)]
pub struct Savepoint {
    stamp: Stamp,
    logged: LogMark,
    locks: usize,
}

/// What one statement sees: a snapshot, and the transaction's writes up to a point.
pub struct StatementView {
    snapshot: Arc<Snapshot>,
    start: Stamp,
}

/// What a transaction has done so far.
pub(crate) struct Work {
    pub staged: Staged,
    pub held: Held,
    pub xid: Option<Xid>,
    pub next_stamp: Stamp,
    pub logged: Logged,
    pub gaps: RefCell<Gaps>,
}

impl Work {
    pub fn new(engine: &Engine) -> Work {
        let held = Held::new(engine);
        Work {
            staged: Staged::default(),
            held,
            xid: None,
            next_stamp: Stamp(1),
            logged: Logged::default(),
            gaps: RefCell::default(),
        }
    }
}

/// Used by one thread. Its methods take `&self`, so that cursors, writes and expressions can share
/// it. After any error, the caller must roll back: to a savepoint, or by dropping it.
pub struct Transaction {
    pub(crate) engine: Arc<Engine>,
    pub(crate) backend: Arc<Backend>,
    pub(crate) database: Oid,
    pub(crate) term: Term,
    options: Cell<TransactionOptions>,
    pub(crate) snapshot: RefCell<Option<Arc<Snapshot>>>,
    pub(crate) has_run_a_statement: Cell<bool>,
    statement_has_read: Cell<bool>,
    /// The statement sees this transaction's writes before this stamp, and so never its own.
    pub(crate) statement_start: Cell<Stamp>,
    lock_timeout: Cell<Option<Duration>>,
    pub(crate) work: RefCell<Work>,
    /// The key and the row that are being written, which so need no allocation each.
    pub(crate) encoded: RefCell<[Vec<u8>; 2]>,
}

impl Transaction {
    pub(crate) fn begin(
        engine: &Arc<Engine>,
        backend: &Arc<Backend>,
        database: Oid,
        options: TransactionOptions,
    ) -> Transaction {
        Transaction {
            engine: engine.clone(),
            backend: backend.clone(),
            database,
            term: engine.term(),
            options: Cell::new(options),
            snapshot: RefCell::new(None),
            has_run_a_statement: Cell::new(false),
            statement_has_read: Cell::new(false),
            statement_start: Cell::new(Stamp(1)),
            lock_timeout: Cell::new(None),
            work: RefCell::new(Work::new(engine)),
            encoded: RefCell::default(),
        }
    }

    pub fn database(&self) -> Oid {
        self.database
    }

    /// Also true once the node has changed its role since this began.
    fn on_standby(&self) -> bool {
        !self.term.is_primary() || self.term != self.engine.term()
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

    pub(crate) fn keeps_snapshot(&self) -> bool {
        matches!(self.options.get().isolation, Isolation::RepeatableRead | Isolation::Serializable)
    }

    /// Limits each wait for a lock from now on.
    pub fn set_lock_timeout(&self, timeout: Option<Duration>) {
        self.lock_timeout.set(timeout);
    }

    pub(crate) fn patience(&self) -> Patience {
        self.lock_timeout
            .get()
            .map_or(Patience::Forever, |timeout| Patience::Until(world::now() + timeout))
    }

    /// Takes the statement's snapshot. `SET`, `SHOW` and `LOCK` take none, and do not call this.
    pub fn begin_statement(&self) {
        if !self.keeps_snapshot() || self.snapshot.borrow().is_none() {
            self.snapshot.replace(Some(self.new_snapshot()));
        }
        self.has_run_a_statement.set(true);
        self.statement_has_read.set(false);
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

    pub(crate) fn new_snapshot(&self) -> Arc<Snapshot> {
        Arc::new(self.engine.readers.take(&self.backend, self.database, || self.engine.visible()))
    }

    /// The statement's snapshot, which from now on stays as it is.
    pub(crate) fn read_snapshot(&self) -> Arc<Snapshot> {
        self.statement_has_read.set(true);
        self.snapshot.borrow_mut().get_or_insert_with(|| self.new_snapshot()).clone()
    }

    /// Reads the catalog, with this transaction's changes. On a primary that is the latest one,
    /// which locks keep still; a standby has no locks, and reads its snapshot's.
    pub fn catalog<T>(&self, read: impl FnOnce(View<'_>) -> T) -> T {
        let snapshot = self.snapshot.borrow().as_ref().map(|snapshot| snapshot.commit());
        let as_of: CommitNo =
            snapshot.filter(|_| self.on_standby()).unwrap_or_else(|| self.engine.visible());
        read(self.engine.catalog.view(as_of, Some(&self.work.borrow().staged.draft)))
    }

    /// The catalog's last change, if this transaction sees that and has made none of its own.
    pub fn settled_catalog(&self) -> Option<CommitNo> {
        let last = self.engine.catalog.last_change();
        let snapshot = self.snapshot.borrow().as_ref().map(|snapshot| snapshot.commit());
        let sees_it = snapshot.unwrap_or_else(|| self.engine.visible()) >= last;
        (sees_it && self.work.borrow().staged.draft.is_empty()).then_some(last)
    }

    /// Takes the lock that [`open`](Self::open) took for an earlier statement.
    pub fn lock_again(&self, table: Oid, mode: LockMode) -> Result<()> {
        if self.on_standby() {
            Ok(())
        } else {
            self.lock(Target::Object(table), mode, self.patience())
        }
    }

    /// Finds a table or sequence by its name, or a table by an index's, and locks it until the
    /// transaction ends.
    pub fn open(&self, schema: &str, name: &str, mode: LockMode) -> Result<Option<Object>> {
        self.open_with(schema, name, mode, self.patience())
    }

    /// Like [`open`](Self::open), but fails with 55P03 rather than wait.
    pub fn open_nowait(&self, schema: &str, name: &str, mode: LockMode) -> Result<Option<Object>> {
        self.open_with(schema, name, mode, Patience::None).map_err(|error| {
            Error::new(error.code, format!("{} on relation \"{name}\"", error.message))
        })
    }

    fn open_with(
        &self,
        schema: &str,
        name: &str,
        mode: LockMode,
        patience: Patience,
    ) -> Result<Option<Object>> {
        let find = || self.catalog(|catalog| catalog.relation(self.database, schema, name));
        let mut found = find();
        if self.on_standby() {
            return Ok(found);
        }
        // The name may have passed to another relation while this waited for the first.
        while let Some(locked) = found.as_ref().map(Object::id) {
            self.lock(Target::Object(locked), mode, patience)?;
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
            .is_some_and(|snapshot| snapshot.commit() < self.engine.catalog.last_change());
        if stale && !self.keeps_snapshot() && !self.statement_has_read.get() {
            self.snapshot.replace(Some(self.new_snapshot()));
        }
        if stale && self.keeps_snapshot() && mode < LockMode::AccessExclusive {
            found.iter().try_for_each(|object| self.require_rows_in_snapshot(object.id()))?;
        }
        Ok(found)
    }

    /// A snapshot that must be kept cannot see rows that were copied after it was taken.
    fn require_rows_in_snapshot(&self, table: Oid) -> Result<()> {
        let as_of = |commit| {
            self.engine.catalog.view(commit, None).object(table).and_then(Object::into_table)
        };
        match (as_of(self.read_snapshot().commit()), as_of(self.engine.visible())) {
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

    /// Whether this statement's snapshot can read `index`: a kept one may be older than its entries.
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
            self.engine.catalog.view(snapshot, None).object(table).and_then(Object::into_table);
        then.is_some_and(|then| then.spaces().any(|space| space == index.space))
    }

    pub(crate) fn lock(&self, target: Target, mode: LockMode, patience: Patience) -> Result<()> {
        self.work.borrow_mut().held.lock(&self.engine, &self.backend, target, mode, patience)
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
            let xid = Xid(self.engine.next_number.fetch_add(1, Ordering::AcqRel));
            self.backend.activity().xid = Some(xid);
            xid
        }))
    }

    /// A stream can take back the changes after this one by themselves.
    pub fn savepoint(&self) -> Savepoint {
        self.work.borrow_mut().logged.label = Label::Unassigned;
        self.passing_savepoint()
    }

    /// For one that is seldom used. It costs no log, but going back to it across a chunk makes a
    /// stream start the transaction again.
    pub(crate) fn passing_savepoint(&self) -> Savepoint {
        let work = self.work.borrow();
        Savepoint {
            stamp: work.next_stamp,
            logged: work.logged.mark(),
            locks: work.held.named().len(),
        }
    }

    /// Undoes all since `savepoint`, and releases the locks taken since. It can be used again.
    pub fn roll_back_to(&self, savepoint: &Savepoint) {
        let work = &mut *self.work.borrow_mut();
        // A change that failed half way has used the next stamp.
        work.next_stamp.0 += 1;
        work.staged.undo(savepoint.stamp, work.next_stamp);
        if let Some(record) = work.logged.cut_back(savepoint.logged, work.xid.unwrap_or_default()) {
            // If the term is over this transaction cannot commit, so the record is not missed.
            drop(self.engine.log(self.term, &record, &[]));
        }
        work.held.release_after(&self.engine, savepoint.locks);
    }

    pub(crate) fn release_snapshot(&self) {
        self.snapshot.replace(None);
    }

    /// Returns once the commit is as durable as `level` asks, and visible.
    pub fn commit(self, level: SynchronousCommit) -> Result<()> {
        self.release_snapshot();
        let effect = self.work.borrow().logged.effect();
        let Some(xid) = self.assigned_xid() else {
            return if effect == Effect::Nothing { Ok(()) } else { self.await_log(level) };
        };
        if effect == Effect::Changes {
            self.engine.wait_for_room_to_commit(level, &self.backend)?;
        }
        self.engine.wait_for_checkpointer(&self.backend)?;
        self.engine.wal.wait_for_room()?;
        self.log_new_counters(&mut self.work.borrow_mut());
        let Work { staged, held, logged, .. } = self.work.replace(Work::new(&self.engine));
        let commit = Commit {
            database: self.database,
            xid,
            number: CommitNo::default(),
            time: Timestamp::now(),
            chunks: logged.chunks,
            origin: logged.origin,
        };
        self.engine.commit(
            Committing {
                commit,
                changes: &logged.pending,
                effect,
                staged: &staged,
                held,
                term: self.term,
                level,
            },
            &self.backend,
        )
    }

    /// Waits as a commit would for all the log so far, and adds nothing to it.
    fn await_log(&self, level: SynchronousCommit) -> Result<()> {
        let journal = self.engine.lock_journal();
        self.engine.require_term(self.term)?;
        let end = journal.end;
        self.engine.await_record(journal, end, level, &self.backend)
    }
}

/// Rolls back whatever was not committed.
impl Drop for Transaction {
    fn drop(&mut self) {
        let work = self.work.get_mut();
        if let Some(xid) = work.xid.filter(|_| !work.logged.chunks.is_empty()) {
            drop(self.engine.log(self.term, &Record::Abort { xid }, &[]));
        }
        std::mem::replace(&mut work.held, Held::new(&self.engine)).release(&self.engine);
        self.backend.activity().xid = None;
    }
}
