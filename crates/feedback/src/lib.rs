//! What standbys report, and what the primary decides from those reports.
//!
//! - [`Holds`] names the old versions that someone needs kept. [`Senders`] lists who reported what.
//! - [`Ledger`] turns holds into horizons. A horizon advances only if that removes dead versions.
//! - [`Quorum`] picks the synchronous standbys, and says how far they have all got.
//! - [`Pacing`] spaces out the log for a member that commits are not waiting for.
//! - [`Release`] says how far consumers may read.
//! - [`Reservations`] is the request and reply that protects a new slot on a standby.
//!
//! Invariants: a logged horizon never moves back, and never passes the holds it was computed from.
//!
//! Lock order: the list in [`Senders`] is a leaf. The rest are plain state machines.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod holds;
mod lag;
mod ledger;
mod pacing;
mod quorum;
mod release;
mod reservations;
mod senders;

pub use holds::Holds;
pub use lag::{Lag, LagTracker};
pub use ledger::Ledger;
pub use pacing::{Pacing, Progress};
pub use quorum::{Quorum, Reached, SyncState};
pub use release::{Confirmed, Release, SyncConfig, SyncWait};
pub use reservations::{Answer, Grant, Reservations, Ticket};
pub use senders::{Positions, SenderEntry, SenderState, SenderStatus, Senders};
