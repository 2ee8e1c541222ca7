//! What goes into a member's state machine, and what comes out.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use wakeline_peers::{Contact, ElectionCause, NodeId};
use wakeline_types::{Lsn, TimelineId};

use crate::Timer;

/// The last record that a member has flushed. Logs are compared by it: first by the timeline that
/// wrote it, and then by its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LastRecord {
    pub timeline: TimelineId,
    pub end: Lsn,
}

/// What members send each other. A message may be lost, late or repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// The sender has won `timeline`. Its log can be streamed once it `has_forked`.
    Heartbeat {
        timeline: TimelineId,
        has_forked: bool,
    },
    HeartbeatReply {
        promised: TimelineId,
    },
    /// Asks whether the sender would win. The answer binds nobody.
    PreVote {
        last_record: LastRecord,
    },
    PreVoteReply {
        is_granted: bool,
        promised: TimelineId,
    },
    RequestVote {
        timeline: TimelineId,
        last_record: LastRecord,
    },
    Vote {
        timeline: TimelineId,
        is_granted: bool,
    },
    /// Asks a primary whose connection has ended whether it is still there.
    Probe,
    /// The sender is not the primary, or is no longer.
    NotPrimary,
}

/// A message as it travels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub from: NodeId,
    /// A node with another id drops the message. It may have the address of a member that lost its
    /// promises, and must not vote in that member's place.
    pub to: NodeId,
    /// Where to send the answer.
    pub contact: Contact,
    pub message: Message,
    /// In a heartbeat, the members that the primary has heard from lately. It is only for display.
    pub healthy: BTreeSet<NodeId>,
}

/// A request for this member's vote, which may be its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ballot {
    pub timeline: TimelineId,
    pub candidate: NodeId,
    /// This is `None` when the member is the candidate itself.
    pub last_record: Option<LastRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    Received {
        from: NodeId,
        message: Message,
    },
    Timeout(Timer),
    /// The connection from this member has ended.
    HungUp(NodeId),
    /// A new connection to this member was refused.
    Refused(NodeId),
    /// An [`Action::Promise`] has been carried out, and the log then ended in `last_record`.
    Promised {
        ballot: Ballot,
        last_record: LastRecord,
    },
    /// The log has forked for an [`Action::Lead`].
    Forked(TimelineId),
    /// A node outside the election refuses every timeline below this one.
    SawTimeline(TimelineId),
    /// An operator wants this member to be the primary, so it stands without a pre-vote.
    Stand,
    /// This member should give way, for a switchover or because it cannot do a primary's work.
    Resign,
}

/// `Send` and `Arm` take effect at once. The others need the disk, and must be carried out one at
/// a time and in order, on a thread that no heartbeat waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Send {
        to: NodeId,
        message: Message,
    },
    /// Starts a timer. Starting `Heartbeat` replaces the last `Heartbeat`, and starting any other
    /// replaces the last of the others.
    Arm(Timer),
    /// Stop writing and receiving, flush the log, and sync the promise. Then report
    /// [`Event::Promised`].
    Promise(Ballot),
    /// Stop writing, sync a promise of `timeline`, and stream the log of `primary`.
    Follow {
        timeline: TimelineId,
        primary: NodeId,
    },
    /// Fork the log onto `timeline`, append a record, and report [`Event::Forked`]. Take writes
    /// once a majority has flushed that record.
    Lead {
        timeline: TimelineId,
        cause: ElectionCause,
    },
    /// Stop writing, and stop counting what the other members confirm.
    StepDown,
}
