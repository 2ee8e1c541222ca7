//! The state that follows from the log, apart from rows and the catalog. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_feedback::{Ledger, SyncConfig, SyncWait};
use wakeline_history::{Clock, Entry, Index, LatestTimes, Uploaded};
use wakeline_slots::{SlotChange, SlotName, SlotState};
use wakeline_store::{Class, Scope};
use wakeline_types::{CommitNo, Lsn, Oid, Origin, Timestamp, Xid};
use wakeline_wal::{Chunk, Commit, Header, Prepare, Record, Tip};

use super::bodies::RosterRecord;

/// What a node knows after it has applied the log up to `end`. Each checkpoint saves it as JSON, so
/// the names that serde gives its fields are a stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LogState {
    pub end: Lsn,
    pub end_checksum: u32,
    pub last_commit: CommitNo,
    pub last_commit_time: Option<Timestamp>,
    /// The first record of each open transaction that has logged a chunk or been prepared.
    pub open: BTreeMap<Xid, Lsn>,
    pub ledger: Ledger,
    /// Whether the primary runs with `wal_level = logical`.
    pub logical: bool,
    /// Where a primary last started with a lower `wal_level`.
    pub last_start_below_logical: Lsn,
    pub failover_slots: BTreeMap<SlotName, SlotState>,
    /// The start and end of the last run of slot records that has no other record within it.
    pub slot_records: (Lsn, Lsn),
    #[serde(rename = "guards")]
    pub sync_config: SyncConfig,
    /// The position in the last [`Record::Archived`].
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
    /// The body of the last [`Record::Roster`].
    #[serde(default)]
    pub roster: Option<Arc<RosterRecord>>,
    #[serde(default)]
    pub roster_end: Lsn,
    #[serde(default)]
    pub latest: LatestTimes,
    #[serde(default)]
    pub history: Index,
    /// The last [`Record::Uploaded`].
    #[serde(default)]
    pub uploaded: Option<Uploaded>,
    /// For each database that relays a source, the time after which it has all the source's commits.
    #[serde(default)]
    pub relays: BTreeMap<Oid, Timestamp>,
}

/// How far the transactions of a replication origin have been applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OriginProgress {
    /// The position in the origin's log.
    pub remote: Lsn,
    /// The end of the record in this log that reached `remote`.
    pub local: Lsn,
}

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
    /// The counters of the sequences that it creates.
    pub(crate) counters: Vec<Oid>,
}

impl LogState {
    pub fn tip(&self) -> Tip {
        Tip { end: self.end, checksum: self.end_checksum }
    }

    pub fn advance_to(&mut self, tip: Tip) {
        self.end = tip.end;
        self.end_checksum = tip.checksum;
    }

    /// Where a reader must begin, to see the whole of each transaction that commits after `end`.
    pub fn restart(&self) -> Lsn {
        self.open.values().copied().fold(self.end, Lsn::min)
    }

    /// The entry of history for `position`, which is where the next record starts.
    pub fn entry_at(&self, position: Lsn) -> Entry {
        let restart = self.open.values().copied().fold(position, Lsn::min);
        let mut latest = self.latest;
        // A checkpoint of the first release has only the last commit's time.
        latest.note_commit(self.last_commit_time.unwrap_or_default(), None);
        Entry { position, restart, last_commit: self.last_commit, latest }
    }

    /// The restart positions of the failover slots that are valid.
    pub fn slot_restarts(&self) -> impl Iterator<Item = Lsn> {
        self.failover_slots.values().filter_map(|slot| slot.restart_lsn)
    }

    pub fn prepared_as(&self, gid: &str) -> Option<&PreparedTransaction> {
        self.prepared.values().find(|prepared| prepared.gid == gid)
    }

    /// Names an invariant that this state breaks. A checkpoint is checked as it is written and read.
    pub fn broken_invariant(&self) -> Option<&'static str> {
        if self.open.values().any(|start| *start >= self.end) {
            Some("an open transaction begins after the end of the log")
        } else if self.prepared.keys().any(|xid| !self.open.contains_key(xid)) {
            Some("a prepared transaction is not open")
        } else if self.origins.values().any(|origin| origin.local > self.end) {
            Some("an origin's progress is logged after the end of the log")
        } else {
            self.failover_slots.values().find_map(SlotState::broken_invariant)
        }
    }

    /// Names an invariant that the record would break, if it were applied next.
    pub fn objection_to(&self, header: &Header, record: &Record) -> Option<&'static str> {
        match record {
            _ if header.start < self.end => Some("it lies in log that has been applied"),
            Record::Commit(commit) if commit.number <= self.last_commit => {
                Some("its commit number is not above that of the commit before it")
            }
            _ => None,
        }
    }

    /// Applies what a record says in its trailer. The caller applies the record's body.
    pub fn apply(&mut self, header: &Header, record: &Record) {
        self.advance_to(header.tip());
        if self.history.is_due(header.start) {
            self.history.add(self.entry_at(header.start));
        }
        match *record {
            Record::Startup { logical, .. } => {
                self.abort_open();
                self.logical = logical;
                if !logical {
                    self.last_start_below_logical = header.start;
                    self.history = Index::default();
                }
            }
            Record::Chunk(Chunk { xid, .. }) => {
                self.open.entry(xid).or_insert(header.start);
            }
            Record::Commit(ref commit) => {
                self.close(commit.xid);
                self.note_work(commit.origin.as_ref());
                self.last_commit = commit.number;
                self.note_time(commit);
            }
            Record::Prepare(ref prepare) => {
                self.add_prepared(header.start, prepare);
                self.note_work(prepare.origin.as_ref());
            }
            Record::RollbackPrepared { xid, ref origin, .. } => {
                self.close(xid);
                self.note_work(origin.as_ref());
            }
            Record::Abort { xid } => self.close(xid),
            // A relay's message outside any transaction must be taken from its source only once.
            Record::Message { ref origin, .. } => {
                self.note_work(origin.as_ref().filter(|origin| origin.relayed.is_some()));
            }
            Record::RestorePoint => self.note_work(None),
            Record::Archived { before } => self.archived = before,
            Record::History(kept) => self.history.keep(kept, self.entry_at(header.start)),
            Record::Uploaded(uploaded) => self.uploaded = Some(uploaded),
            Record::Horizon { database, rows, catalog } => {
                self.ledger.advance(Scope { database, class: Class::Rows }, rows);
                self.ledger.advance(Scope { database, class: Class::Catalog }, catalog);
            }
            Record::Guards { quorum, slots } => {
                self.sync_config.set(SyncWait { quorum, slots }, self.end);
            }
            Record::Roster => self.roster_end = self.end,
            Record::Slots => {
                let (run_start, run_end) = self.slot_records;
                let start = if run_end == header.start { run_start } else { header.start };
                self.slot_records = (start, self.end);
            }
            Record::Rollback { .. } | Record::Sequence { .. } | Record::Padding => {}
        }
    }

    /// Applies the body of a [`Record::Roster`].
    pub fn set_roster(&mut self, header: &Header, logged: Arc<RosterRecord>) {
        self.sync_config.set_majority(logged.roster.members.has_several_voters(), header.start);
        self.roster = Some(logged);
    }

    /// Applies the body of a [`Record::Slots`].
    pub fn change_slots(&mut self, changes: &[SlotChange]) {
        for change in changes {
            match change {
                SlotChange::Put(slot) => {
                    self.failover_slots.insert(slot.name.clone(), slot.clone())
                }
                SlotChange::Drop(name) => self.failover_slots.remove(name),
            };
        }
    }

    /// Forgets the open transactions, except those that are prepared.
    pub fn abort_open(&mut self) {
        self.open.retain(|xid, _| self.prepared.contains_key(xid));
    }

    fn note_time(&mut self, Commit { database, time, origin, .. }: &Commit) {
        self.last_commit_time = Some(*time);
        self.latest.note_commit(*time, origin.as_ref());
        // A relay that the first release made is known only by its commits.
        if let Some(at_source) = Clock::Source.time_of(*time, origin.as_ref()) {
            self.relays.entry(*database).or_insert(at_source);
        }
    }

    fn close(&mut self, xid: Xid) {
        self.open.remove(&xid);
        self.prepared.remove(&xid);
    }

    fn add_prepared(&mut self, record: Lsn, prepare: &Prepare) {
        let Prepare { database, xid, time, owner, .. } = *prepare;
        let gid = prepare.gid.clone();
        let counters = prepare.counters.clone();
        self.open.entry(xid).or_insert(record);
        let prepared = PreparedTransaction { xid, gid, database, owner, time, record, counters };
        self.prepared.insert(xid, prepared);
    }

    /// Notes that the last record did a client's work, on behalf of `origin` if it was replicated.
    fn note_work(&mut self, origin: Option<&Origin>) {
        self.last_work = self.end;
        let Some(Origin { id, position: Some(remote), .. }) = origin else { return };
        if *remote == Lsn::ZERO {
            self.origins.remove(id);
        } else {
            self.origins.insert(*id, OriginProgress { remote: *remote, local: self.end });
        }
    }
}
