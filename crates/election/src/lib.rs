//! How the members of a group elect their primary. This is Raft's election, with pre-vote and
//! check-quorum. A timeline is Raft's term, a promise is its vote, and the log is the server's own.
//!
//! [`Election`] is one member's part, as a state machine. It is given [`Event`]s and returns
//! [`Action`]s. It has no clock, no lock and no I/O, so every order of events can be searched.
//!
//! Invariants:
//! - A member votes at most once for each timeline, so a timeline has at most one primary.
//! - A member compares logs only after its promise is on disk and its log stands still. So the
//!   winner has every record that a majority has confirmed.
//! - Timers decide when an election happens, and never whether its outcome is safe.
//!
//! `wakeline_peers::Members` has the rules for what a majority has, and for changing the list. The
//! `node` crate carries the actions out.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod machine;
mod messages;
#[cfg(test)]
mod search;
#[cfg(test)]
mod tests;
mod timing;

pub use machine::{Election, Log};
pub use messages::{Action, Ballot, Envelope, Event, LastRecord, Message};
pub use timing::{Timer, Timing};
