//! The roster in the log: a primary keeps it up to date, and every node reads it.
//!
//! [`Roster::revise`] has the rules for who is listed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use wakeline_feedback::{SenderState, Senders};
use wakeline_peers::{
    Admission, ClusterKey, ConnectedStandby, Contact, ElectionCause, ElectionRecord, Members,
    NodeId, Observation, Roster,
};
use wakeline_settings::Config;
use wakeline_slots::Slots;
use wakeline_timeline::History;
use wakeline_types::sync::Mutex;
use wakeline_types::world::Safeguard;
use wakeline_types::{Backend, Error, Lsn, Result, SqlState, Timestamp};
use wakeline_wal::{Kind, Wal};

use crate::early_standbys::EarlyStandbys;
use crate::log::{Appender, Log, RosterRecord};
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::role::wrong_state;

pub struct RosterKeeper {
    config: Arc<Config>,
    wal: Arc<Wal>,
    log: Arc<Log>,
    positions: Arc<LogPositions>,
    slots: Arc<Slots>,
    senders: Arc<Senders>,
    early_standbys: Arc<EarlyStandbys>,
    /// An engine that is no node, such as the one that makes a new cluster, logs no roster.
    node_id: OnceLock<NodeId>,
    /// The name is kept here because working it out can read a file, which no lock may wait for.
    node_name: Mutex<String>,
    /// Whether a standby awaits admission or a vote, so that each report is worth a look.
    has_pending: AtomicBool,
    group: Mutex<Group>,
}

/// What the leader of a group knows of it. Heartbeats read this, so it has a lock of its own, which
/// is never held while the disk is used.
#[derive(Default)]
struct Group {
    /// The last list in the log, applied or not.
    members: Arc<Members>,
    /// A position at or after the end of the record that lists `members`. It is `None` while that record
    /// is being appended.
    members_end: Option<Lsn>,
    /// The last list that a majority was known to have when `members` was appended.
    earlier: Arc<Members>,
    /// The election that was won, until it is in the roster.
    election: Option<ElectionRecord>,
}

impl RosterKeeper {
    pub(crate) fn new(parts: &Parts) -> RosterKeeper {
        RosterKeeper {
            config: parts.config.clone(),
            wal: parts.wal.clone(),
            log: parts.log.clone(),
            positions: parts.positions.clone(),
            slots: parts.slots.clone(),
            senders: parts.senders.clone(),
            early_standbys: parts.early_standbys.clone(),
            node_id: OnceLock::new(),
            node_name: Mutex::default(),
            has_pending: false.into(),
            group: Mutex::default(),
        }
    }

    /// Makes the engine that of a node. Whenever it is a primary, it then logs a roster.
    pub fn identify_as(&self, node: NodeId) {
        self.node_id.get_or_init(|| node);
        self.refresh_node_name();
    }

    pub fn node_id(&self) -> Option<NodeId> {
        self.node_id.get().copied()
    }

    /// The name by which `synchronous_standby_names` would know this node.
    pub fn node_name(&self) -> String {
        self.node_name.lock().clone()
    }

    pub(crate) fn refresh_node_name(&self) {
        let name = self.config.current().standby_name();
        *self.node_name.lock() = name;
    }

    /// The last roster in the log that has been applied.
    pub fn applied(&self) -> Option<Arc<RosterRecord>> {
        self.log.state().roster.clone()
    }

    /// The last roster in the flushed log. For this a standby reads all that it has yet to replay.
    pub fn newest(&self) -> Result<Option<Arc<RosterRecord>>> {
        // A checkpoint could otherwise free the log while it is being read, or an election cut it.
        let _hold = self.slots.hold_log();
        let _uncut = self.wal.defer_cuts();
        let (mut newest, mut position) = {
            let state = self.log.state();
            (state.roster.clone(), state.end)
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

    /// Returns `None` only if no primary of this cluster has logged a roster yet.
    pub fn cluster_key(&self) -> Result<Option<ClusterKey>> {
        let logged = match self.applied() {
            None => self.newest()?,
            applied => applied,
        };
        Ok(logged.map(|logged| logged.key))
    }

    /// The members, as of the last list that a majority is known to have.
    pub fn members(&self) -> Members {
        let state = self.log.state();
        if self.positions.leading_from().is_some() && self.positions.committed() < state.roster_end
        {
            return Members::clone(&self.group.lock().earlier);
        }
        state.roster.as_ref().map(|logged| logged.roster.members.clone()).unwrap_or_default()
    }

    /// The last list in the log. It is kept up only while this node leads, and never blocks.
    pub fn leaders_members(&self) -> Arc<Members> {
        self.group.lock().members.clone()
    }

    /// Whether the standby `id` may be sent log that is still being synced here, so that the syncs overlap.
    /// The caller must have read the log's positions already, and passes the `flushed` one. The lists that
    /// decide are then at least as new as any in the log that is to be sent.
    ///
    /// A lone primary does so for its [`EarlyStandbys`], and the leader of a group for its voters. A leader
    /// that loses such log in a crash restarts as a standby, and whoever is elected begins a new timeline.
    pub fn may_send_early(&self, id: NodeId, flushed: Lsn) -> bool {
        if !Safeguard::SendFlushed.stands() {
            return true;
        }
        if self.positions.leading_from().is_none() {
            return self.early_standbys.includes(id);
        }
        let committed = flushed.min(self.positions.committed());
        let Group { members, members_end, .. } = &*self.group.lock();
        members_end.is_some_and(|end| end <= committed)
            && members.has_several_voters()
            && self.node_id().is_some_and(|own| members.is_voter(own))
            && members.is_voter(id)
    }

    /// Notes the list with which this node begins to lead.
    pub(crate) fn begin_leading(&self) -> Result<()> {
        let members = self.newest()?.map(|logged| logged.roster.members.clone());
        let members = Arc::new(members.unwrap_or_default());
        let end = self.wal.tip().end;
        let mut group = self.group.lock();
        group.earlier = members.clone();
        group.members_end = Some(end);
        group.members = members;
        Ok(())
    }

    /// Has the next roster say how this node became the primary.
    pub(crate) fn note_election(&self, cause: ElectionCause) {
        let timeline = self.wal.segments().timeline();
        let time = Timestamp::now();
        let election = ElectionRecord { winner: String::new(), timeline, cause, time };
        self.group.lock().election = Some(election);
    }

    /// On a primary, replaces the list of members with what `change` makes of it, and returns once a
    /// majority of the new list has that. It first waits for a majority to have the list before.
    pub fn change_members(
        &self,
        backend: &Backend,
        change: impl FnOnce(&Members) -> Result<Members>,
    ) -> Result<()> {
        let not_primary = || wrong_state("only the primary can change the list of members");
        let mut appender = loop {
            let appender = self.log.appender_if_primary().ok_or_else(not_primary)?;
            if self.may_change_voters(&appender) {
                break appender;
            }
            let end = appender.roster_end;
            drop(appender);
            self.positions.await_majority(end, Some(backend))?;
        };
        let logged = appender.roster.clone().ok_or_else(not_primary)?;
        let roster = logged.roster.with_members(change(&logged.roster.members)?);
        self.append(&mut appender, RosterRecord { key: logged.key, roster });
        let end = appender.roster_end;
        drop(appender);
        self.wal.wait_for_flush(end)?;
        self.positions.await_majority(end, Some(backend))
    }

    /// A primary takes writes only once its first record is committed, so that needs no check here.
    fn may_change_voters(&self, appender: &Appender<'_>) -> bool {
        self.positions.committed() >= appender.roster_end || !Safeguard::OneChange.stands()
    }

    fn append(&self, appender: &mut Appender<'_>, logged: RosterRecord) {
        let is_committed = self.positions.committed() >= appender.roster_end;
        let mut group = self.group.lock();
        let before = std::mem::replace(&mut group.members, Arc::new(logged.roster.members.clone()));
        if is_committed {
            group.earlier = before;
        }
        group.members_end = None;
        drop(group);
        appender.append_roster(logged);
        self.group.lock().members_end = Some(appender.roster_end);
    }

    /// The standbys that are streaming from this node, or catching up with it.
    pub fn connected_standbys(&self) -> Vec<NodeId> {
        let identities = self.senders.list().into_iter().filter_map(|sender| sender.identity);
        identities.map(|identity| identity.id).collect()
    }

    /// On a primary, lists the standbys that have connected, and returns once that is flushed.
    pub fn list_standbys(&self) -> Result<()> {
        self.review();
        let end = self.log.state().roster_end;
        self.wal.wait_for_flush(end)
    }

    pub(crate) fn unlist_standby(&self, wanted: &str) -> Result<()> {
        let not_primary = || wrong_state("only the primary can change the list of peers");
        let unknown = || {
            Error::new(SqlState::UNDEFINED_OBJECT, format!("no standby is listed as \"{wanted}\""))
                .hint("Give an id or an address from the view wakeline_peers.")
        };
        let mut appender = self.log.appender_if_primary().ok_or_else(not_primary)?;
        let logged = appender.roster.clone().ok_or_else(unknown)?;
        let mut standbys = logged.roster.standbys.iter();
        let standby =
            standbys.find(|it| it.id.to_string() == wanted || it.address.to_string() == wanted);
        let id = standby.ok_or_else(unknown)?.id;
        if self.connected_standbys().contains(&id) {
            let message = format!("the standby \"{wanted}\" is connected");
            return Err(Error::new(SqlState::OBJECT_IN_USE, message).hint("Stop it first."));
        }
        let roster = logged.roster.without(id);
        self.append(&mut appender, RosterRecord { key: logged.key, roster });
        drop(appender);
        self.list_standbys()
    }

    /// On a primary, logs the roster if it has changed.
    pub(crate) fn review(&self) {
        if let Some(mut appender) = self.log.appender_if_primary() {
            self.log_if_changed(&mut appender);
        }
    }

    /// Like [`review`](Self::review), but cheap enough to call at each report of a standby.
    pub(crate) fn review_admissions(&self) {
        if self.has_pending.load(Ordering::Acquire) {
            self.review();
        }
    }

    pub(crate) fn log_if_changed(&self, appender: &mut Appender<'_>) {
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
                    has_roster: flushed >= Some(appender.roster_end),
                    is_streaming: sender.state == SenderState::Streaming,
                })
            })
            .collect();
        let mut election = self.group.lock().election.take();
        if let Some(election) = &mut election {
            let own = appender.roster.as_ref().and_then(|logged| logged.roster.members.get(id));
            election.winner = own.map_or_else(|| self.node_name(), |own| own.name.clone());
        }
        let seen = Observation {
            may_change_voters: self.may_change_voters(appender),
            election: election.as_ref(),
            timeline: history.timeline(),
            id,
            name: &self.node_name(),
            advertised: Contact::of(&settings).advertised(),
            synchronous_standby_names: &settings.synchronous_standby_names,
            connected: &connected,
            slot_exists: &|name| self.slots.get(name).is_ok(),
        };
        let logged = appender.roster.clone().filter(|logged| !is_of_original(logged, &history));
        if let Some(roster) = Roster::revise(logged.as_ref().map(|it| &it.roster), &seen) {
            let key = logged.map_or_else(ClusterKey::random, |logged| logged.key);
            self.append(appender, RosterRecord { key, roster });
        }
        if let Some(RosterRecord { roster, .. }) = appender.roster.as_deref() {
            let awaits_vote = |standby: &ConnectedStandby<'_>| {
                roster.members.get(standby.identity.id).is_some_and(|member| !member.is_voter)
            };
            let has_pending = roster.has_pending() || connected.iter().any(awaits_vote);
            self.has_pending.store(has_pending, Ordering::Release);
            self.senders.set_admitted(|id| {
                roster.standby(id).is_some_and(|it| it.admission == Admission::Admitted)
            });
        }
    }
}

/// Whether the node has become a copy since this roster was logged, and so must forget it.
fn is_of_original(logged: &RosterRecord, history: &History) -> bool {
    let logged_on = history.ancestor(logged.roster.timeline);
    logged_on.is_some_and(|logged_on| history.is_copy_of(&logged_on))
}
