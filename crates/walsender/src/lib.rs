//! The one core of every stream out of a node. gRPC and the PostgreSQL replication protocol each
//! adapt it through a [`Transport`].
//!
//! Open a [`PhysicalStream`] or a [`LogicalStream`], which makes every check that can refuse it;
//! then tell the client that the stream has begun, and run it on the connection's thread.
//!
//! Invariants:
//! - Only flushed log is sent, and only released log is decoded.
//! - A sender's memory is bounded: it reads no more while its transport is congested.
//! - It hears its client and its interrupts whatever it is waiting for.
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
