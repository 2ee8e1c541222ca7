//! A node's promise to take no log from a primary on a lower timeline.

use serde::{Deserialize, Serialize};
use wakeline_timeline::History;
use wakeline_types::TimelineId;

use crate::{Address, NodeId, PeerRole, PeerState};

/// It is synced before anyone hears of it, and never times out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Promise {
    pub timeline: TimelineId,
    /// Where the candidate is, or the primary of that timeline.
    pub address: Address,
    /// The candidate that can still take the promise back. It is `None` once the timeline is
    /// known to have begun, and the promise then stands for good.
    pub candidate: Option<NodeId>,
}

impl Promise {
    /// The promise of a node that has learnt of a timeline which has begun.
    pub fn to_primary(timeline: TimelineId, address: Address) -> Promise {
        Promise { timeline, address, candidate: None }
    }

    /// Whether a node with this history has yet to reach the promised timeline.
    pub fn is_outstanding(&self, history: &History) -> bool {
        self.timeline > history.timeline()
    }

    /// Whether `answer` shows that the candidate has given the timeline up.
    ///
    /// The question must have been sent after the promise was last given. An older answer could
    /// come from before the candidate began its attempt.
    pub fn is_taken_back(&self, answer: &PeerState) -> bool {
        self.candidate == Some(answer.id)
            && answer.role != PeerRole::Candidate
            && self.is_outstanding(&answer.history)
    }
}
