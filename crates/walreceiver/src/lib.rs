//! A standby's side of replication, over gRPC: fetching a base backup, then streaming the log in
//! and reporting back, reconnecting for as long as the node runs.
//!
//! Invariants:
//! - Only whole, verified records that continue this node's log are appended.
//! - No log is taken from an upstream on a lower timeline than this node has promised.
//! - A position is reported as flushed only once it is.
//! - Blocking work stays off the node's runtime.
//!
//! Lock order: the lock on the receiver's status is a leaf.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod discovery;
mod download;
mod fallback;
mod receiver;
mod reporter;
mod rewind;
mod session;
mod slot_relay;
mod task;
mod thread_runtime;
mod wal_stream;

pub use discovery::{Found, SystemIdentity, find_upstream};
pub use download::BackupDownload;
pub use receiver::{Follower, Milestone, Receiver, ReceiverStatus};
pub use slot_relay::{SlotRelay, apply_progress, progress_of};
