//! The roster in the log: a primary keeps it up to date, and every node reads it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use wakeline_peers::{
    Admission, ClusterKey, ConnectedStandby, Contact, NodeId, Observation, Roster,
};
use wakeline_timeline::History;
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Result, SqlState};
use wakeline_wal::{Kind, Payload, Record};

use crate::Engine;
use crate::journal::Journal;

/// The body of a [`Record::Roster`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RosterRecord {
    pub key: ClusterKey,
    pub roster: Roster,
}

impl RosterRecord {
    pub fn decode(body: &[u8]) -> Result<RosterRecord> {
        serde_json::from_slice(body).map_err(|cause| {
            // The parser's own message could quote the key.
            Error::corrupt(format!("invalid roster in the log, at byte {}", cause.column()))
        })
    }

    /// Whether the node has become a copy since this was logged, and so must forget it.
    fn is_of_original(&self, history: &History) -> bool {
        let logged_on = history.ancestor(self.roster.timeline);
        logged_on.is_some_and(|logged_on| history.is_copy_of(&logged_on))
    }
}

#[derive(Default)]
pub(crate) struct RosterKeeping {
    /// An engine that is no node, such as the one that makes a new cluster, logs no roster.
    pub node: OnceLock<NodeId>,
    /// It is kept here because working it out can read a file, which no lock may wait for.
    name: Mutex<String>,
    /// Whether a standby awaits admission, so that the reports of the others are worth a look.
    has_pending: AtomicBool,
}

impl Engine {
    pub fn node_id(&self) -> Option<NodeId> {
        self.roster_keeping.node.get().copied()
    }

    /// The name by which `synchronous_standby_names` would know this node.
    pub fn node_name(&self) -> String {
        self.roster_keeping.name.lock().clone()
    }

    pub(crate) fn refresh_node_name(&self) {
        let name = self.config.current().standby_name();
        *self.roster_keeping.name.lock() = name;
    }

    /// The roster as of the log that has been applied.
    pub fn roster(&self) -> Option<Arc<RosterRecord>> {
        self.journal.lock().roster.clone()
    }

    /// The last roster in the flushed log. A standby reads all that it has yet to replay for this.
    pub fn newest_roster(&self) -> Result<Option<Arc<RosterRecord>>> {
        // A checkpoint could otherwise free the log while it is being read.
        let _hold = self.slots.hold_log();
        let (mut newest, mut position) = {
            let journal = self.journal.lock();
            (journal.roster.clone(), journal.end)
        };
        let end = self.wal.flushed();
        let mut reader = self.wal.reader();
        while position < end {
            let header = reader.header(position)?;
            if Kind::of(&header)? == Kind::Roster {
                let (_, body) = reader.record(&header)?;
                newest = Some(Arc::new(RosterRecord::decode(body)?));
            }
            position = header.end();
        }
        Ok(newest)
    }

    /// `None` only if no primary of this cluster has logged a roster yet.
    pub fn cluster_key(&self) -> Result<Option<ClusterKey>> {
        let logged = self.roster().map_or_else(|| self.newest_roster(), |it| Ok(Some(it)))?;
        Ok(logged.map(|logged| logged.key))
    }

    /// On a primary, lists the standbys that have connected, and returns once that is flushed.
    pub fn list_standbys(&self) -> Result<()> {
        self.review_roster();
        let end = self.journal.lock().roster_end;
        self.wal.wait_for_flush(end)
    }

    /// Takes a standby that is gone for good off the roster. `wanted` is its id or its address.
    pub fn unlist_standby(&self, wanted: &str) -> Result<()> {
        let mut journal = self.journal.lock();
        if !self.term().is_primary() {
            let message = "only the primary can change the list of peers";
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
        }
        let unknown = || {
            Error::new(SqlState::UNDEFINED_OBJECT, format!("no standby is listed as \"{wanted}\""))
                .hint("Give an id or an address from the view wakeline_peers.")
        };
        let logged = journal.roster.clone().ok_or_else(unknown)?;
        let mut standbys = logged.roster.standbys.iter();
        let standby =
            standbys.find(|it| it.id.to_string() == wanted || it.address.to_string() == wanted);
        let id = standby.ok_or_else(unknown)?.id;
        if self.connected_standbys().contains(&id) {
            let message = format!("the standby \"{wanted}\" is connected");
            return Err(Error::new(SqlState::OBJECT_IN_USE, message).hint("Stop it first."));
        }
        let roster = logged.roster.without(id);
        self.append_roster(&mut journal, RosterRecord { key: logged.key, roster });
        drop(journal);
        self.list_standbys()?;
        self.review_standbys();
        Ok(())
    }

    /// The standbys that are streaming from this node, or catching up with it.
    pub fn connected_standbys(&self) -> Vec<NodeId> {
        let identities = self.senders.list().into_iter().filter_map(|sender| sender.identity);
        identities.map(|identity| identity.id).collect()
    }

    /// On a primary, logs the roster if it has changed.
    pub(crate) fn review_roster(&self) {
        let mut journal = self.journal.lock();
        if self.term().is_primary() {
            self.log_roster(&mut journal);
        }
    }

    /// Like [`review_roster`](Self::review_roster), but cheap enough for each report of a standby.
    pub(crate) fn review_admissions(&self) {
        if self.roster_keeping.has_pending.load(Ordering::Acquire) {
            self.review_roster();
        }
    }

    pub(crate) fn log_roster(&self, journal: &mut Journal) {
        let Some(id) = self.node_id() else { return };
        let settings = self.config.current();
        let history = self.wal.segments().history();
        let senders = self.senders.list();
        let connected: Vec<_> = (senders.iter())
            .filter_map(|sender| {
                let flushed = sender.positions.flushed.min(sender.sent);
                Some(ConnectedStandby {
                    identity: sender.identity.as_deref()?,
                    name: &sender.application_name,
                    has_roster: flushed >= Some(journal.roster_end),
                })
            })
            .collect();
        let seen = Observation {
            timeline: history.timeline(),
            id,
            name: &self.node_name(),
            advertised: Contact::of(&settings).advertised(),
            synchronous_standby_names: &settings.synchronous_standby_names,
            connected: &connected,
            slot_exists: &|name| self.slots.get(name).is_ok(),
        };
        let logged = journal.roster.clone().filter(|logged| !logged.is_of_original(&history));
        if let Some(roster) = Roster::revise(logged.as_ref().map(|it| &it.roster), &seen) {
            let key = logged.map_or_else(ClusterKey::random, |logged| logged.key);
            self.append_roster(journal, RosterRecord { key, roster });
        }
        if let Some(RosterRecord { roster, .. }) = journal.roster.as_deref() {
            self.roster_keeping.has_pending.store(roster.has_pending(), Ordering::Release);
            self.senders.set_admitted(|id| {
                roster.standby(id).is_some_and(|it| it.admission == Admission::Admitted)
            });
        }
    }

    fn append_roster(&self, journal: &mut Journal, record: RosterRecord) {
        let body = serde_json::to_vec(&record).expect("a roster has string keys");
        self.append(journal, &Record::Roster, Payload::new(&body));
        journal.roster = Some(Arc::new(record));
    }
}
