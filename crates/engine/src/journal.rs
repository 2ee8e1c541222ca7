//! The one apply path: what a record does to shared state, whoever wrote it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use wakeline_catalog::Object;
use wakeline_feedback::Ledger;
use wakeline_slots::{Invalidation, SlotName, SlotState};
use wakeline_store::{Class, Scope};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Origin, Result, SqlState, Timestamp, Xid};
use wakeline_wal::{Chunk, Commit, Header, Payload, Prepare, Record, Tip};

use crate::engine::{HaltOnPanic, halt};
use crate::release::Guards;
use crate::role_change::Term;
use crate::staged::Staged;
use crate::{Engine, PreparedTransaction, RosterRecord};

/// What the log up to `end` adds up to, apart from rows and catalog. Checkpoints save it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub end: Lsn,
    pub end_checksum: u32,
    pub last_commit: CommitNo,
    pub last_commit_time: Option<Timestamp>,
    /// The first chunk of each open transaction that has one, or else its Prepare record.
    pub open: BTreeMap<Xid, Lsn>,
    pub ledger: Ledger,
    /// Whether the primary runs with `wal_level = logical`, and where it last started without.
    pub logical: bool,
    pub last_start_below_logical: Lsn,
    pub failover_slots: BTreeMap<SlotName, SlotState>,
    /// The last run of slot records with nothing between them.
    pub slot_records: (Lsn, Lsn),
    pub guards: Guards,
    /// What the last [`Record::Archived`] said.
    #[serde(default)]
    pub archived: Option<Lsn>,
    /// The end of the last commit, prepare, message or restore point.
    #[serde(default)]
    pub last_work: Lsn,
    /// The last recovery target that was reached by applying a record, and that record's end.
    #[serde(default)]
    pub stopped_at: Option<(String, Lsn)>,
    #[serde(default)]
    pub prepared: BTreeMap<Xid, PreparedTransaction>,
    #[serde(default)]
    pub origins: BTreeMap<Oid, OriginProgress>,
    /// The last [`Record::Roster`], and where it ends.
    #[serde(default)]
    pub roster: Option<Arc<RosterRecord>>,
    #[serde(default)]
    pub roster_end: Lsn,
}

/// How far the transactions of an origin have been applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OriginProgress {
    /// In the origin's log.
    pub remote: Lsn,
    /// The end of the record in this log that says so.
    pub local: Lsn,
}

impl Journal {
    pub fn tip(&self) -> Tip {
        Tip { end: self.end, checksum: self.end_checksum }
    }

    pub fn reach(&mut self, tip: Tip) {
        (self.end, self.end_checksum) = (tip.end, tip.checksum);
    }

    /// Forgets the open transactions that are not prepared.
    pub fn abort_open(&mut self) {
        self.open.retain(|xid, _| self.prepared.contains_key(xid));
    }

    fn close(&mut self, xid: Xid) {
        self.open.remove(&xid);
        self.prepared.remove(&xid);
    }

    fn follow_origin(&mut self, origin: Option<&Origin>) {
        match origin {
            Some(Origin { id, position: Some(Lsn::ZERO), .. }) => drop(self.origins.remove(id)),
            Some(Origin { id, position: Some(remote), .. }) => {
                self.origins.insert(*id, OriginProgress { remote: *remote, local: self.end });
            }
            _ => {}
        }
    }

    /// Where reading must begin to see all of each transaction that commits after `end`.
    pub fn restart(&self) -> Lsn {
        self.open.values().copied().fold(self.end, Lsn::min)
    }
}

/// What a commit leaves to do once it is visible, outside the commit lock.
#[derive(Default)]
pub(crate) struct Aftermath {
    dropped_databases: Vec<Oid>,
    dropped_counters: Vec<Oid>,
}

impl Aftermath {
    pub fn is_empty(&self) -> bool {
        self.dropped_databases.is_empty() && self.dropped_counters.is_empty()
    }
}

impl Engine {
    /// It counts commits that are logged but not yet flushed or visible.
    pub fn origin_progress(&self, origin: Oid) -> Option<OriginProgress> {
        self.journal.lock().origins.get(&origin).copied()
    }

    /// Takes the commit lock, with the journal at the end of what this node has applied.
    pub(crate) fn lock_journal(&self) -> wakeline_types::sync::MutexGuard<'_, Journal> {
        let mut journal = self.journal.lock();
        if !self.in_recovery() {
            // Padding is the one record that is appended without this lock.
            journal.reach(self.wal.tip());
        }
        journal
    }

    /// Appends and applies a record that is not a commit, unless `term` is over.
    pub(crate) fn log(&self, term: Term, record: &Record, body: &[u8]) -> Result<Header> {
        let body = Payload::new(body);
        let mut journal = self.journal.lock();
        self.require_term(term)?;
        Ok(self.append(&mut journal, record, body))
    }

    pub(crate) fn append(
        &self,
        journal: &mut Journal,
        record: &Record,
        body: Payload<'_>,
    ) -> Header {
        let header = self.wal.append_with(record, body);
        self.apply(journal, &header, record, None);
        header
    }

    /// A commit must come with what it `staged`. The record is in the log, so this cannot fail.
    pub(crate) fn apply(
        &self,
        journal: &mut Journal,
        header: &Header,
        record: &Record,
        staged: Option<&Staged>,
    ) -> Aftermath {
        let _all_or_halt = HaltOnPanic;
        journal.reach(header.tip());
        match *record {
            Record::Startup { logical, .. } => {
                journal.abort_open();
                journal.logical = logical;
                if !logical {
                    journal.last_start_below_logical = header.start;
                }
            }
            Record::Chunk(Chunk { xid, .. }) => {
                self.next_number.fetch_max(xid.0 + 1, Ordering::AcqRel);
                journal.open.entry(xid).or_insert(header.start);
            }
            Record::Prepare(Prepare {
                database,
                xid,
                time,
                ref gid,
                owner,
                ref counters,
                ref origin,
                ..
            }) => {
                self.next_number.fetch_max(xid.0 + 1, Ordering::AcqRel);
                let (gid, counters, record) = (gid.clone(), counters.clone(), header.start);
                journal.open.entry(xid).or_insert(record);
                let prepared =
                    PreparedTransaction { xid, gid, database, owner, time, record, counters };
                journal.prepared.insert(xid, prepared);
                journal.follow_origin(origin.as_ref());
                journal.last_work = header.end();
            }
            Record::RollbackPrepared { xid, ref origin, .. } => {
                journal.close(xid);
                journal.follow_origin(origin.as_ref());
                journal.last_work = header.end();
            }
            Record::Abort { xid } => journal.close(xid),
            Record::RestorePoint | Record::Message { .. } => journal.last_work = header.end(),
            Record::Archived { before } => journal.archived = before,
            Record::Commit(ref commit) => {
                journal.last_work = header.end();
                return self.apply_commit(
                    journal,
                    commit,
                    staged.expect("a commit has its changes"),
                );
            }
            Record::Horizon { database, rows, catalog } => {
                journal.ledger.advance(Scope { database, class: Class::Rows }, rows);
                journal.ledger.advance(Scope { database, class: Class::Catalog }, catalog);
            }
            Record::Guards { quorum, slots } => {
                journal.guards.set(quorum, slots, header.end());
                self.release.set_guards(journal.guards);
            }
            Record::Roster => journal.roster_end = header.end(),
            Record::Slots => {
                let (first, last) = journal.slot_records;
                journal.slot_records =
                    (if last == header.start { first } else { header.start }, header.end());
            }
            Record::Rollback { .. } | Record::Sequence { .. } | Record::Padding => {}
        }
        Aftermath::default()
    }

    fn apply_commit(&self, journal: &mut Journal, commit: &Commit, staged: &Staged) -> Aftermath {
        self.next_number.fetch_max(commit.number.0 + 1, Ordering::AcqRel);
        journal.close(commit.xid);
        journal.follow_origin(commit.origin.as_ref());
        (journal.last_commit, journal.last_commit_time) = (commit.number, Some(commit.time));
        self.store.publish(commit.number, &staged.writes).unwrap_or_else(|cause| halt(&cause));
        for (space, _) in staged.writes.read().killed() {
            journal.ledger.killed(space.scope(), commit.number);
        }

        let mut aftermath = Aftermath::default();
        for object in staged.draft.defined() {
            self.next_id.fetch_max(object.highest_id().0 + 1, Ordering::AcqRel);
        }
        let before = self.catalog.view(commit.number.previous(), None);
        for (id, object) in staged.draft.outcome() {
            match (before.object(id), object) {
                (Some(Object::Database(_)), None) => aftermath.dropped_databases.push(id),
                (Some(Object::Sequence(old)), Some(Object::Sequence(new)))
                    if old.counter == new.counter => {}
                (Some(Object::Sequence(old)), _) => aftermath.dropped_counters.push(old.counter),
                _ => {}
            }
            if object.is_none() {
                journal.origins.remove(&id);
            }
            self.catalog.put(commit.number, id, object.cloned());
        }
        for dropped in &aftermath.dropped_databases {
            journal.failover_slots.retain(|_, slot| slot.database() != Some(*dropped));
        }
        aftermath
    }

    pub(crate) fn finish_commit(&self, aftermath: Aftermath) -> Result<()> {
        self.sequences.forget(&aftermath.dropped_counters);
        for database in aftermath.dropped_databases {
            let reason = Error::new(
                SqlState::DATABASE_DROPPED,
                "terminating connection due to conflict with recovery",
            )
            .detail("User was connected to a database that must be dropped.")
            .hint("Trying again cannot help.");
            self.backends
                .in_database(database)
                .iter()
                .for_each(|backend| backend.terminate(reason.clone()));
            self.slots.drop_in_databases(|each| each == database)?;
        }
        Ok(())
    }

    /// What follows a start-up record, on the primary that wrote it and on every standby.
    pub(crate) fn finish_startup(&self) -> Result<()> {
        let objects = self.catalog.view(CommitNo::MAX, None).objects();
        let committed =
            objects.into_iter().filter_map(Object::into_sequence).map(|each| each.counter);
        let prepared = self.prepared_transactions().into_iter().flat_map(|each| each.counters);
        self.sequences.keep_only(committed.chain(prepared).collect());
        self.invalidate_below_logical()
    }

    pub(crate) fn invalidate_below_logical(&self) -> Result<()> {
        // By position, since recovery may replay an old record after newer slots were made.
        let below_logical = self.journal.lock().last_start_below_logical;
        self.invalidate_in_conflict(Invalidation::WalLevelInsufficient, |slot| {
            slot.logical.as_ref().is_some_and(|logical| logical.confirmed_flush <= below_logical)
        })
    }
}
