//! The rules by which the nodes of a cluster keep to one primary, whoever is promoted.
//!
//! - The primary logs a [`Roster`], so that every node knows its peers and the synchronous quorum.
//! - Peers prove to each other that they hold the [`ClusterKey`], and exchange their [`PeerState`].
//! - A standby that gives a [`Promise`] to a candidate stops confirming the old primary's commits.
//! - [`judge_promotion`] decides whether a candidate has enough promises, and enough log.
//! - In a group, the roster lists the [`Members`], which elect the primary among themselves.
//!
//! Invariants:
//! - A promotion that is not forced leaves the old primary too few standbys to confirm a commit.
//! - Its log holds every commit that those standbys have confirmed.
//! - A copy of a cluster never supersedes its original.
//!
//! There are no locks, clocks or I/O here. The `node` crate carries the decisions out.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod address;
mod join_order;
mod key;
mod members;
mod promise;
mod promotion;
mod roster;
mod seats;
mod state;
#[cfg(test)]
mod tests;

pub use address::{Address, Contact, NodeId};
pub use join_order::JoinOrder;
pub use key::{ClusterKey, MEMBER_USER, Nonce, Session, Speaker};
pub use members::{ElectionCause, ElectionRecord, MEMBERS_MAX, Member, Members};
pub use promise::Promise;
pub use promotion::{
    Answer, Mandate, commits_left_behind, furthest, highest_timeline, is_stray_copy, judge_forcing,
    judge_promotion,
};
pub use roster::{
    Admission, ConnectedStandby, ListedPrimary, ListedStandby, Observation, Roster, StandbyIdentity,
};
pub use seats::PromiseCount;
pub use state::{PeerRequest, PeerRole, PeerState, Question, Successor};
