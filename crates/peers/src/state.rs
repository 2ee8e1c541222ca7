//! What peers ask each other, and what they say of themselves.

use serde::{Deserialize, Serialize};
use wakeline_timeline::History;
use wakeline_types::{Lsn, TimelineId};

use crate::{Address, Contact, NodeId, Promise, Roster};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerRole {
    Primary,
    Standby,
    /// It is being promoted, or is a primary that is handing over.
    Candidate,
    /// It is recovering to a past moment, and so is about to become a copy.
    Restoring,
}

/// A node's account of itself. Every request carries the caller's, and every answer the callee's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerState {
    pub id: NodeId,
    /// The name by which `synchronous_standby_names` would know it.
    pub name: String,
    pub contact: Contact,
    pub role: PeerRole,
    pub history: History,
    /// The end of its flushed log.
    pub end: Lsn,
    /// The last promise that it gave, and which was not taken back.
    pub promise: Option<Promise>,
    pub roster: Option<Roster>,
    /// How it logs in as a standby, as a connection string with no host and no secret. An old
    /// primary that has never been a standby follows its successor with these options.
    pub login_options: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerRequest {
    pub from: PeerState,
    pub question: Question,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// Only exchanges states. A node that learns of a newer timeline acts before it answers.
    Greet,
    /// Asks for a promise. The state in the answer shows whether it was given.
    Promise { timeline: TimelineId },
    /// Asks for some log, from `start` up to `end` at most. The caller is the holder of the callee's promise,
    /// or its primary.
    FetchLog { start: Lsn, end: Lsn },
    /// Asks a standby for the end of all that the primary's last run sent it. The standby ends that stream
    /// and flushes, and the state in its answer has the position.
    FinalEnd,
    /// Points a standby at the new primary after a switchover.
    Follow { primary: Address },
    /// Asks the primary of a group to stop writing and resign, so that the caller can win.
    HandOver,
}

/// A timeline that has replaced the one that a node is on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Successor {
    pub timeline: TimelineId,
    /// Its primary, or failing that, a standby that is on it.
    pub address: Address,
    pub login_options: String,
}

impl PeerState {
    /// The timeline and the end of the last flushed record, by which logs are compared. A history
    /// file with no record after its fork counts for nothing.
    pub fn last_record(&self) -> (TimelineId, Lsn) {
        (self.history.timeline_at(self.end.back(1)), self.end)
    }

    pub fn outstanding_promise(&self) -> Option<&Promise> {
        self.promise.as_ref().filter(|promise| promise.is_outstanding(&self.history))
    }

    /// The newest timeline that it knows to have begun.
    pub fn newest_timeline(&self) -> TimelineId {
        let begun = self.outstanding_promise().filter(|promise| promise.candidate.is_none());
        begun.map_or(self.history.timeline(), |promise| promise.timeline)
    }

    /// Whether its log lists members. It need not be one of them.
    pub fn is_in_group(&self) -> bool {
        self.roster.as_ref().is_some_and(|roster| !roster.members.is_empty())
    }

    /// Whether this node would give `candidate` a promise now.
    pub fn would_promise(&self, candidate: &PeerState) -> bool {
        let is_free = |promise: &Promise| match promise.candidate {
            Some(holder) => holder == candidate.id,
            // The promise only notes that a timeline has begun, and the candidate has reached it.
            None => candidate.history.timeline() >= promise.timeline,
        };
        self.role == PeerRole::Standby
            && !self.is_in_group()
            && self.outstanding_promise().is_none_or(is_free)
    }

    /// Whether it has promised exactly `timeline` to `candidate`.
    pub fn has_promised(&self, candidate: NodeId, timeline: TimelineId) -> bool {
        self.outstanding_promise().is_some_and(|promise| {
            promise.candidate == Some(candidate) && promise.timeline == timeline
        })
    }

    /// What this peer, which was reached at `address`, knows to have replaced the history `ours`.
    pub fn successor_of(&self, ours: &History, address: &Address) -> Option<Successor> {
        if self.history.is_apart_from(ours) {
            return None;
        }
        let timeline = self.newest_timeline();
        let address = if timeline > self.history.timeline().max(ours.timeline()) {
            &self.outstanding_promise()?.address
        } else if self.history.supersedes(ours) {
            let roster = self.roster.as_ref().filter(|roster| roster.timeline == timeline);
            let primary = roster.map(|roster| &roster.primary).filter(|it| it.id != self.id);
            primary.and_then(|primary| primary.address.as_ref()).unwrap_or(address)
        } else {
            return None;
        };
        let login_options = self.login_options.clone();
        Some(Successor { timeline, address: address.clone(), login_options })
    }
}
