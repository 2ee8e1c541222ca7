//! The log, and what its records do to shared state.
//!
//! A record is appended and applied under one lock, the WAL insert lock. Commit, recovery and
//! replay all apply records through [`Log::apply`], so every node comes to the same state.

mod bodies;
mod counters;
mod state;

use std::ops::Deref;
use std::sync::Arc;

use wakeline_catalog::{Catalog, Object};
use wakeline_settings::RESTORE_POINT_BYTES_MAX;
use wakeline_slots::{SlotChange, SlotLog};
use wakeline_store::{Batch, Scope, Store};
use wakeline_types::sync::{LockRank, RankedGuard, RankedMutex};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState, Timestamp, Xid};
use wakeline_wal::{Chunk, Commit, Header, Payload, Prepare, Record, Wal};

pub use self::bodies::{RosterRecord, decode_slot_changes};
pub use self::counters::Counters;
pub(crate) use self::state::LogState;
pub use self::state::{OriginProgress, PreparedTransaction};
use crate::halt::{HaltOnPanic, halt};
use crate::positions::LogPositions;
use crate::role::{Phase, RoleState, WritePermit, no_longer_primary};
use crate::staged::Staged;

pub struct Log {
    role: Arc<RoleState>,
    wal: Arc<Wal>,
    store: Arc<Store>,
    catalog: Arc<Catalog>,
    positions: Arc<LogPositions>,
    counters: Counters,
    /// This mutex is the WAL insert lock.
    state: RankedMutex<LogState>,
}

/// What a record's body holds, in the form in which it is applied.
pub(crate) enum Contents<'a> {
    /// The body changes nothing that the WAL insert lock guards.
    Nothing,
    /// A commit's changes, with those of its chunks.
    Changes(&'a Staged),
    /// The rows of a commit that changes no definition.
    Rows(&'a Batch<'a>),
    Slots(&'a [SlotChange]),
    Roster(Arc<RosterRecord>),
}

/// What a commit has dropped. The rest of each drop is done outside the WAL insert lock.
#[derive(Default)]
pub(crate) struct PostCommit {
    pub dropped_databases: Vec<Oid>,
    pub dropped_counters: Vec<Oid>,
}

impl PostCommit {
    pub fn is_empty(&self) -> bool {
        self.dropped_databases.is_empty() && self.dropped_counters.is_empty()
    }
}

/// A transaction that has logged changes and has not ended. No checkpoint can free that log.
#[derive(Clone, Copy, Debug)]
pub struct OpenTransaction {
    pub xid: Xid,
    /// Where its first record begins.
    pub start: Lsn,
}

impl Log {
    pub(crate) fn new(
        role: Arc<RoleState>,
        wal: Arc<Wal>,
        store: Arc<Store>,
        catalog: Arc<Catalog>,
        positions: Arc<LogPositions>,
        counters: Counters,
        state: LogState,
    ) -> Log {
        let state = RankedMutex::new(LockRank::WalInsert, state);
        Log { role, wal, store, catalog, positions, counters, state }
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// Reads the state at the end of the applied log. No record is applied while the guard lives.
    pub(crate) fn state(&self) -> impl Deref<Target = LogState> {
        self.lock_at_end()
    }

    fn lock_at_end(&self) -> RankedGuard<'_, LogState> {
        let mut state = self.state.lock();
        if !self.role.in_recovery() {
            // Padding is the one record that is appended without the lock.
            state.advance_to(self.wal.tip());
        }
        state
    }

    /// When the primary made the last commit that this node has.
    pub fn last_commit_time(&self) -> Option<Timestamp> {
        self.state().last_commit_time
    }

    /// The progress includes commits that are logged, but not yet flushed or visible.
    pub fn origin_progress(&self, origin: Oid) -> Option<OriginProgress> {
        self.state().origins.get(&origin).copied()
    }

    /// The oldest comes first, and prepared ones are included. A standby lists its primary's.
    pub fn open_transactions(&self) -> Vec<OpenTransaction> {
        let open = self.state().open.clone();
        let mut all: Vec<_> =
            open.into_iter().map(|(xid, start)| OpenTransaction { xid, start }).collect();
        all.sort_by_key(|transaction| transaction.start);
        all
    }

    /// The oldest comes first. A standby lists its primary's.
    pub fn prepared_transactions(&self) -> Vec<PreparedTransaction> {
        self.state().prepared.values().cloned().collect()
    }

    /// Takes the WAL insert lock to append, unless the node has been demoted since it gave `permit`.
    pub(crate) fn appender(&self, permit: WritePermit) -> Result<Appender<'_>> {
        let state = self.state.lock();
        if !self.role.is_valid(permit) {
            return Err(no_longer_primary());
        }
        Ok(Appender { log: self, state })
    }

    /// Takes the WAL insert lock to append, for bookkeeping that only a primary does.
    pub(crate) fn appender_if_primary(&self) -> Option<Appender<'_>> {
        let state = self.state.lock();
        self.role.permit().map(|_| Appender { log: self, state })
    }

    /// Appends one record that is not a commit. Its body is checksummed before the lock is taken.
    pub(crate) fn append(
        &self,
        permit: WritePermit,
        record: &Record,
        body: &[u8],
    ) -> Result<Header> {
        let body = Payload::new(body);
        Ok(self.appender(permit)?.append_with(record, body))
    }

    /// Applies a record that was read from the log. `recovery_target` names the target at which
    /// replay stops after this record, so that a checkpoint taken there remembers the stop.
    pub(crate) fn replay(
        &self,
        header: &Header,
        record: &Record,
        contents: Contents<'_>,
        recovery_target: Option<String>,
    ) -> Result<PostCommit> {
        let mut state = self.state.lock();
        if let Some(objection) = state.objection_to(header, record) {
            let start = header.start;
            return Err(Error::corrupt(format!("the record at {start} is invalid: {objection}")));
        }
        let post_commit = self.apply(&mut state, header, record, contents);
        if let Some(target) = recovery_target {
            state.stopped_at = Some((target, state.end));
        }
        Ok(post_commit)
    }

    /// The record is already in the log, so a failure here can only stop the process.
    fn apply(
        &self,
        state: &mut LogState,
        header: &Header,
        record: &Record,
        contents: Contents<'_>,
    ) -> PostCommit {
        let _all_or_halt = HaltOnPanic;
        assert_eq!(state.objection_to(header, record), None);
        state.apply(header, record);
        match (record, contents) {
            (Record::Commit(commit), Contents::Changes(staged)) => {
                self.counters.pass_number(commit.number.0);
                return self.publish(state, commit.number, staged);
            }
            (Record::Commit(commit), Contents::Rows(batch)) => {
                self.counters.pass_number(commit.number.0);
                self.store.publish_batch(commit.number, batch).unwrap_or_else(|cause| halt(&cause));
                for (space, _) in batch.killed() {
                    state.ledger.killed(space.scope(), commit.number);
                }
            }
            (Record::Slots, Contents::Slots(changes)) => state.change_slots(changes),
            (Record::Roster, Contents::Roster(roster)) => {
                state.set_roster(header, roster);
                self.positions.set_sync_config(state.sync_config);
            }
            (Record::Commit(_) | Record::Slots | Record::Roster, _) => {
                unreachable!("these records come with their contents")
            }
            (Record::Chunk(Chunk { xid, .. }) | Record::Prepare(Prepare { xid, .. }), _) => {
                self.counters.pass_number(xid.0);
            }
            (Record::Guards { .. }, _) => self.positions.set_sync_config(state.sync_config),
            _ => {}
        }
        PostCommit::default()
    }

    /// Puts a commit's rows in the store and its definitions in the catalog. No snapshot sees them
    /// until the commit is made visible.
    fn publish(&self, state: &mut LogState, commit: CommitNo, staged: &Staged) -> PostCommit {
        self.store.publish(commit, &staged.writes).unwrap_or_else(|cause| halt(&cause));
        for (space, _) in staged.writes.read().killed() {
            state.ledger.killed(space.scope(), commit);
        }

        for object in staged.draft.defined() {
            self.counters.pass_object_id(object.highest_id());
        }
        let mut post_commit = PostCommit::default();
        let before = self.catalog.view(commit.previous(), None);
        for (id, object) in staged.draft.outcome() {
            match (before.object(id), object) {
                (Some(Object::Database(_)), None) => post_commit.dropped_databases.push(id),
                (Some(Object::Sequence(old)), Some(Object::Sequence(new)))
                    if old.counter == new.counter => {}
                (Some(Object::Sequence(old)), _) => post_commit.dropped_counters.push(old.counter),
                (_, Some(Object::Subscription(new))) if new.options.relay => {
                    let now = state.last_commit_time.unwrap_or_default();
                    state.relays.entry(new.database).or_insert(now);
                }
                (Some(Object::Subscription(old)), _) if old.options.relay => {
                    state.relays.remove(&old.database);
                }
                _ => {}
            }
            if object.is_none() {
                state.origins.remove(&id);
            }
            self.catalog.put(commit, id, object.cloned());
        }
        for dropped in &post_commit.dropped_databases {
            state.failover_slots.retain(|_, slot| slot.database() != Some(*dropped));
            state.relays.remove(dropped);
        }
        post_commit
    }

    /// Moves the role on between two appends, and returns the state at that moment.
    pub(crate) fn enter_phase(&self, next: Phase) -> impl Deref<Target = LogState> {
        let mut state = self.lock_at_end();
        self.role.enter(next);
        if next == Phase::Demoting {
            // These can never commit. The next primary's start-up record says so in the log.
            state.abort_open();
        }
        state
    }

    /// Forgets the horizons that clean-up has reached for the last time, as `is_finished` says.
    pub(crate) fn forget_horizons(&self, is_finished: impl Fn(Scope, CommitNo) -> bool) {
        self.state.lock().ledger.forget(is_finished);
    }

    /// `pg_switch_wal()`: fills the current segment, and returns where its records end.
    pub fn switch_segment(&self) -> Result<Lsn> {
        let _no_demotion = self.role.hold();
        self.role.require_primary()?;
        self.wal.finish_segment()
    }

    /// On a primary, fills the segment in which the log up to `end` ends, unless it is full.
    pub fn switch_segment_holding(&self, end: Lsn) -> Result<()> {
        let _no_demotion = self.role.hold();
        let segment_start = self.wal.segments().size().round_down(self.wal.tip().end);
        if !self.role.in_recovery() && end > segment_start {
            self.wal.finish_segment()?;
        }
        Ok(())
    }

    /// On a primary, fills the current segment if it holds a client's work. Bookkeeping does not
    /// count: archiving logs some, and so would never come to rest.
    pub fn switch_segment_if_used(&self) -> Result<()> {
        let last_work = self.state().last_work;
        self.switch_segment_holding(last_work)
    }

    /// `pg_create_restore_point()`. Returns the end of its record, which is flushed.
    pub fn create_restore_point(&self, name: &str) -> Result<Lsn> {
        self.role.require_primary()?;
        if name.len() > RESTORE_POINT_BYTES_MAX {
            let message = "the name of the restore point is too long";
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint(format!("The limit is {RESTORE_POINT_BYTES_MAX} bytes.")));
        }
        let permit = self.role.permit().ok_or_else(no_longer_primary)?;
        let end = self.append(permit, &Record::RestorePoint, name.as_bytes())?.end();
        self.wal.wait_for_flush(end)?;
        Ok(end)
    }
}

/// The WAL insert lock, held on a primary. It is the only way to append a record.
pub(crate) struct Appender<'a> {
    log: &'a Log,
    state: RankedGuard<'a, LogState>,
}

impl Deref for Appender<'_> {
    type Target = LogState;

    fn deref(&self) -> &LogState {
        &self.state
    }
}

impl Appender<'_> {
    /// Appends and applies a record that has no body.
    pub fn append(&mut self, record: &Record) -> Header {
        self.append_with(record, Payload::new(&[]))
    }

    pub fn append_with(&mut self, record: &Record, body: Payload<'_>) -> Header {
        self.write(record, body, Contents::Nothing).0
    }

    /// Gives `commit` the next commit number, so that numbers ascend in the order of the log.
    pub fn append_commit(
        &mut self,
        commit: Commit,
        body: Payload<'_>,
        staged: &Staged,
    ) -> (Header, PostCommit) {
        let number = self.log.counters.take_commit_number();
        self.write(&Record::Commit(Commit { number, ..commit }), body, Contents::Changes(staged))
    }

    pub fn append_roster(&mut self, roster: RosterRecord) {
        let body = serde_json::to_vec(&roster).expect("a roster has string keys");
        self.write(&Record::Roster, Payload::new(&body), Contents::Roster(Arc::new(roster)));
    }

    /// The end of all that has been appended, padding included.
    pub fn end_of_log(&self) -> Lsn {
        self.log.wal.tip().end
    }

    fn write(
        &mut self,
        record: &Record,
        body: Payload<'_>,
        contents: Contents<'_>,
    ) -> (Header, PostCommit) {
        let header = self.log.wal.append_with(record, body);
        let post_commit = self.log.apply(&mut self.state, &header, record, contents);
        (header, post_commit)
    }
}

/// Where the table of slots saves its failover slots, for as long as this node is the primary.
pub(crate) struct FailoverSlotLog {
    pub log: Arc<Log>,
    pub permit: WritePermit,
}

impl SlotLog for FailoverSlotLog {
    fn write(&self, changes: &[SlotChange]) -> Result<()> {
        let body = serde_json::to_vec(changes).expect("slots have string keys");
        let body = Payload::new(&body);
        let mut appender = self.log.appender(self.permit)?;
        let (header, _) = appender.write(&Record::Slots, body, Contents::Slots(changes));
        drop(appender);
        self.log.wal.wait_for_flush(header.end())
    }

    fn quiet_since(&self) -> Lsn {
        let state = self.log.state();
        let (run_start, run_end) = state.slot_records;
        if run_end == state.end { run_start } else { state.end }
    }
}
