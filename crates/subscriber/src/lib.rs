//! Subscriptions: this node as a consumer of PostgreSQL, or of another Wakeline.
//!
//! ```text
//! launcher --> supervisor, one for each subscription --+--> apply worker  <-- its slot
//!                  ^                                   `--> sync workers  <-- a temporary slot each
//! commands --watch-'
//! ```
//!
//! Invariants:
//! - A transaction's rows and the origin's position are one commit, so each is applied once.
//! - Every position that is kept is on the timeline that the origin records.
//! - A position is acknowledged only when no crash or failover of this node can lose it.
//! - A table's copy, its catching up and its state are one commit. Whatever interrupts them leaves
//!   nothing behind, here or on the publisher.
//! - A table takes a transaction from the apply worker only if its copy does not hold it.
//! - A connection string's password is part of no message.
//!
//! Lock order: the launcher's registry, then a board. A connection's lock is a leaf, held only for
//! reads and writes that do not block.

mod acknowledge;
mod applier;
mod apply;
mod board;
mod client;
pub mod commands;
mod conflict;
mod copy;
mod create_tables;
mod ddl;
mod follow;
mod fork_watch;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod hosted;
mod language;
mod launcher;
mod lineage;
mod lookup;
mod members;
mod message;
pub mod origins;
mod publisher;
mod relay;
mod reshape;
mod resume;
mod sequences;
mod spool;
mod stream;
mod supervisor;
mod sync;
mod target;
mod worker;

pub use board::{CopyProgress, Statistics, WorkerStatus};
pub use conflict::Conflict;
pub use hosted::PublisherConnection;
pub use language::{Interpreter, Language, Rules, Statements};
pub use launcher::Subscriber;
pub use lineage::SystemIdentity;
pub use members::{members, subscriptions};
pub use relay::Relay;
pub use stream::{Feed, Received, Status};
