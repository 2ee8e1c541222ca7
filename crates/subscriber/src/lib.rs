//! Subscriptions: this node as a consumer of PostgreSQL, or of another Wakeline.
//!
//! ```text
//! launcher --> supervisor, one for each subscription --+--> apply worker  <-- its slot
//!                  ^                                   `--> sync workers  <-- a temporary slot each
//! commands --wake--'
//! ```
//!
//! Invariants:
//! - A transaction's rows and the origin's position are one commit, so each is applied once.
//! - Every position that is kept is on the timeline that the origin records.
//! - A position is acknowledged only when no crash or failover of this node can lose it.
//! - A table's copy, its catch-up and its new state are one commit. An interrupted sync leaves
//!   nothing behind, here or on the publisher.
//! - A table takes a transaction from the apply worker only if its copy does not hold it.
//! - A connection string's password is part of no message.
//!
//! Lock order: the launcher's registry, then a subscription's shared state. A connection's lock is
//! a leaf, held only for reads and writes that do not block.

mod acknowledge;
mod applier;
mod apply;
mod catalog;
mod client;
mod commands;
mod conflict;
mod copy;
mod create_tables;
mod custom_transport;
mod ddl;
mod follow;
mod foreign_keys;
mod fork_watch;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod launcher;
mod lookup;
mod message;
mod publisher;
mod relay;
mod reshape;
mod resume;
mod sequences;
mod shared_state;
mod spool;
mod stream;
mod supervisor;
mod sync;
mod system_identity;
mod target;
mod types;
mod worker;

pub use custom_transport::PublisherConnection;
pub use launcher::Subscriber;
pub use relay::{Findings, MirrorStatus, Relay, SourceLag};
pub use stream::{Received, ReplicationStream, Status};
pub use system_identity::SystemIdentity;
pub use wakeline_sql::subscriptions::Subscriptions;
