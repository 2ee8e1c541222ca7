//! The walsender: the code that every outgoing stream shares. gRPC and the PostgreSQL replication
//! protocol each plug into it through a [`Transport`].
//!
//! First open a [`PhysicalStream`] or a [`LogicalStream`], which makes every check that can refuse
//! the stream. Then tell the client that the stream has begun, and run it on the connection's
//! thread.
//!
//! Invariants:
//! - Only released log is decoded. Only flushed log is sent, except by a group's leader to its voters.
//! - A sender's memory is bounded: it reads no more while its transport is congested.
//! - A sender responds to its client and to interrupts, whatever it is waiting for. Only a
//!   [pause](wakeline_feedback::Pacing) of a few milliseconds delays that.
//!
//! No locks of its own.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod heartbeat;
mod logical;
mod physical;
mod snapshot;
mod stream;
#[cfg(test)]
mod tests;
mod transport;

pub use logical::{BACKLOG_BYTES, LogicalStream, PluginTransport};
pub use physical::{PhysicalStart, PhysicalStream};
pub use snapshot::{Copier, SnapshotRequest};
pub use stream::{Ending, Sender, Shutdown};
pub use transport::{DataTransport, Inbound, Transport, UpstreamStatus};
