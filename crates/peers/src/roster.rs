//! The primary's list of its peers, which it keeps in the log.

use serde::{Deserialize, Serialize};
use wakeline_settings::SynchronousStandbys;
use wakeline_types::TimelineId;
use wakeline_types::world::Safeguard;

use crate::{Address, ElectionCause, ElectionRecord, Member, Members, NodeId};

/// Beyond this many, the standbys that have been listed longest and are not connected are dropped.
const STANDBYS_MAX: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// The timeline of the primary that wrote it.
    pub timeline: TimelineId,
    /// Rises with each change.
    pub revision: u64,
    pub primary: ListedPrimary,
    pub synchronous_standby_names: String,
    /// In the order in which they were listed.
    pub standbys: Vec<ListedStandby>,
    #[serde(default, skip_serializing_if = "Members::is_empty")]
    pub members: Members,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_election: Option<ElectionRecord>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedPrimary {
    pub id: NodeId,
    pub name: String,
    /// `None` until it advertises one, or a standby has said where it found it.
    pub address: Option<Address>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedStandby {
    pub id: NodeId,
    pub name: String,
    pub address: Address,
    /// Its physical slot on the primary. Dropping that slot takes it off the list.
    pub slot: Option<String>,
    pub admission: Admission,
}

/// Whether a listed standby can confirm commits under the `*` of `synchronous_standby_names`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Admission {
    /// It is known from an earlier timeline, and has not streamed from this primary.
    Inherited,
    /// The earlier standbys have yet to flush its entry. If it confirmed commits now, one of them
    /// could be promoted without asking it.
    Pending,
    Admitted,
}

/// What a standby says of itself when it connects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StandbyIdentity {
    pub id: NodeId,
    pub address: Address,
    pub slot: Option<String>,
    /// Where it found its upstream.
    pub upstream: Address,
}

#[derive(Clone, Copy, Debug)]
pub struct ConnectedStandby<'a> {
    pub identity: &'a StandbyIdentity,
    pub name: &'a str,
    /// Whether it has flushed the last roster that was logged.
    pub has_roster: bool,
    /// Whether it has been sent all the log that there is.
    pub is_streaming: bool,
}

/// What a primary sees at one moment.
pub struct Observation<'a> {
    pub timeline: TimelineId,
    pub id: NodeId,
    pub name: &'a str,
    pub advertised: Option<Address>,
    pub synchronous_standby_names: &'a str,
    pub connected: &'a [ConnectedStandby<'a>],
    pub slot_exists: &'a dyn Fn(&str) -> bool,
    /// Whether a majority has the last roster, and the first record of this timeline.
    pub may_change_voters: bool,
    /// The election that this primary has won, if it has yet to log that.
    pub election: Option<&'a ElectionRecord>,
}

impl Observation<'_> {
    fn is_connected(&self, id: NodeId) -> bool {
        self.connected.iter().any(|standby| standby.identity.id == id)
    }
}

impl Roster {
    /// The roster that a primary should log now, or `None` if the `logged` one still holds.
    pub fn revise(logged: Option<&Roster>, seen: &Observation<'_>) -> Option<Roster> {
        let mut roster = match logged {
            Some(logged) if logged.timeline == seen.timeline => logged.clone(),
            _ => Roster::inherit(logged, seen),
        };
        roster.primary.id = seen.id;
        seen.name.clone_into(&mut roster.primary.name);
        seen.synchronous_standby_names.clone_into(&mut roster.synchronous_standby_names);
        roster.locate_primary(seen);
        for standby in seen.connected {
            roster.list(standby, seen);
        }
        roster.unlist_retired(seen);
        roster.admit(logged, seen);
        roster.revise_members(seen);
        if logged == Some(&roster) {
            return None;
        }
        roster.revision += 1;
        Some(roster)
    }

    /// This roster without the standby `id`.
    pub fn without(&self, id: NodeId) -> Roster {
        let mut roster = self.clone();
        roster.standbys.retain(|standby| standby.id != id);
        roster.revision += 1;
        roster
    }

    /// This roster with another list of members.
    pub fn with_members(&self, members: Members) -> Roster {
        Roster { members, revision: self.revision + 1, ..self.clone() }
    }

    pub fn quorum(&self) -> Option<SynchronousStandbys> {
        SynchronousStandbys::parse(&self.synchronous_standby_names)
    }

    /// Orders the rosters of one history.
    pub fn version(&self) -> (TimelineId, u64) {
        (self.timeline, self.revision)
    }

    pub fn standby(&self, id: NodeId) -> Option<&ListedStandby> {
        self.standbys.iter().find(|standby| standby.id == id)
    }

    /// The standbys that have streamed from this roster's primary.
    pub fn direct_standbys(&self) -> impl Iterator<Item = &ListedStandby> {
        self.standbys.iter().filter(|standby| standby.admission != Admission::Inherited)
    }

    pub fn has_pending(&self) -> bool {
        self.standbys.iter().any(|standby| standby.admission == Admission::Pending)
    }

    /// Every node that has an address, the primary first.
    pub fn addresses(&self) -> impl Iterator<Item = (NodeId, &Address)> {
        let primary = self.primary.address.as_ref().map(|address| (self.primary.id, address));
        let standbys = self.standbys.iter().map(|it| (it.id, &it.address));
        let is_unlisted = |it: &&Member| it.id != self.primary.id && self.standby(it.id).is_none();
        let members = self.members.iter().filter(is_unlisted).map(|it| (it.id, &it.address));
        primary.into_iter().chain(standbys).chain(members)
    }

    /// A new primary keeps the old one and its standbys listed, since it has to tell them.
    fn inherit(old: Option<&Roster>, seen: &Observation<'_>) -> Roster {
        let mut roster = Roster {
            timeline: seen.timeline,
            revision: old.map_or(0, |old| old.revision),
            primary: ListedPrimary { id: seen.id, name: String::new(), address: None },
            synchronous_standby_names: String::new(),
            standbys: Vec::new(),
            members: old.map(|old| old.members.clone()).unwrap_or_default(),
            last_election: None,
        };
        let Some(old) = old else { return roster };
        for (id, address) in old.addresses() {
            let address = address.clone();
            if id == seen.id {
                roster.primary.address = Some(address);
                continue;
            }
            let name = old.standby(id).map(|standby| &standby.name);
            let name = name
                .or(old.members.get(id).map(|it| &it.name))
                .unwrap_or(&old.primary.name)
                .clone();
            let admission = Admission::Inherited;
            roster.standbys.push(ListedStandby { id, name, address, slot: None, admission });
        }
        roster
    }

    fn revise_members(&mut self, seen: &Observation<'_>) {
        if let Some(election) = seen.election {
            self.last_election = Some(election.clone());
            if election.cause == ElectionCause::Forced {
                let own = self.members.get(seen.id).cloned();
                self.members = own.map(|it| Member { is_voter: true, ..it }).into_iter().collect();
            }
        }
        if let Some(address) = &self.primary.address {
            self.members.relocate(seen.id, address);
        }
        for standby in seen.connected {
            self.members.relocate(standby.identity.id, &standby.identity.address);
        }
        if seen.may_change_voters {
            let caught_up = |it: &&ConnectedStandby<'_>| it.has_roster && it.is_streaming;
            let caught_up: Vec<_> = seen.connected.iter().filter(caught_up).collect();
            self.members.add_voter(|id| caught_up.iter().any(|it| it.identity.id == id));
        }
    }

    /// A primary that advertises no address takes one at which a standby has found it.
    fn locate_primary(&mut self, seen: &Observation<'_>) {
        let listed = self.primary.address.take();
        let found = seen.connected.iter().map(|standby| &standby.identity.upstream);
        let best = found.min_by_key(|it| (it.is_loopback(), Some(*it) != listed.as_ref()));
        self.primary.address = seen.advertised.clone().or(best.cloned()).or(listed);
    }

    fn list(&mut self, standby: &ConnectedStandby<'_>, seen: &Observation<'_>) {
        let StandbyIdentity { id, address, slot, .. } = standby.identity.clone();
        let name = standby.name.to_owned();
        let mut entry = ListedStandby { id, name, address, slot, admission: Admission::Pending };
        if let Some(listed) = self.standbys.iter_mut().find(|listed| listed.id == id) {
            if listed.admission == Admission::Admitted {
                entry.admission = Admission::Admitted;
            }
            *listed = entry;
            return;
        }
        // A new node at the address of an absent one, or on its slot, has taken its place.
        self.standbys.retain(|listed| {
            let same_slot = listed.slot.is_some() && listed.slot == entry.slot;
            seen.is_connected(listed.id) || !(same_slot || listed.address == entry.address)
        });
        self.standbys.push(entry);
    }

    fn unlist_retired(&mut self, seen: &Observation<'_>) {
        let mut excess = self.standbys.len().saturating_sub(STANDBYS_MAX);
        self.standbys.retain(|listed| {
            let lost_its_slot = listed.slot.as_ref().is_some_and(|slot| !(seen.slot_exists)(slot));
            let stays = seen.is_connected(listed.id) || !(lost_its_slot || excess > 0);
            if !stays {
                excess = excess.saturating_sub(1);
            }
            stays
        });
    }

    /// Under `*`, admits one pending standby at a time, once as many admitted ones as a commit
    /// needs have flushed its entry. Every promotion then hears of it from one of those.
    fn admit(&mut self, logged: Option<&Roster>, seen: &Observation<'_>) {
        let is_pending = |standby: &&mut ListedStandby| standby.admission == Admission::Pending;
        let quorum = self.quorum().filter(|it| it.has_wildcard() && Safeguard::Admission.stands());
        let Some(quorum) = quorum else {
            for standby in self.standbys.iter_mut().filter(is_pending) {
                standby.admission = Admission::Admitted;
            }
            return;
        };
        let admitted = self.standbys.iter().filter(|it| it.admission == Admission::Admitted);
        let admitted: Vec<NodeId> = admitted.map(|standby| standby.id).collect();
        let Some(next) = self.standbys.iter_mut().find(is_pending) else { return };
        let is_logged = logged.and_then(|logged| logged.standby(next.id)) == Some(next);
        let has_entry = |id: &&NodeId| {
            is_logged && seen.connected.iter().any(|it| it.identity.id == **id && it.has_roster)
        };
        if admitted.iter().filter(has_entry).count() >= quorum.count.min(admitted.len()) {
            next.admission = Admission::Admitted;
        }
    }
}
