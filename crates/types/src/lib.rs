//! The basic types that every other crate uses: log positions, identifiers, errors, wake-ups and
//! file access.
//!
//! Invariants:
//! - Every failure that a client can see is an [`Error`] with a SQLSTATE.
//! - A thread waits on its own [`Latch`] until another thread wakes it. Nothing polls.
//! - Time, random numbers, threads and disk writes all go through the [`world`], so that the
//!   simulator can control them.
//!
//! Lock order: a [`Notifier`]'s list or a [`Backend`]'s state comes first, and then a latch. No
//! lock of another crate is taken while one of these is held.

mod backend;
mod backoff;
pub mod checksum;
pub mod codec;
pub mod disk;
mod error;
mod ids;
mod inspection;
mod latch;
mod lsn;
pub mod memory;
mod origin;
mod retry;
pub mod sealed;
mod sqlstate;
pub mod sync;
pub mod temporary;
mod thread;
mod timestamp;
pub mod world;

pub use backend::{Activity, Backend, BackendKind, BackendState, Pid, WaitEvent};
pub use backoff::Backoff;
pub use error::{Error, IoContext, Result, Severity, root_cause};
pub use ids::{CommitNo, Oid, SystemId, TimelineId, Xid, random_u64};
pub use inspection::Inspection;
pub use latch::{Interest, Latch, Notifier, Subscription};
pub use lsn::Lsn;
pub use origin::{Origin, SourceOrigin};
pub use retry::RetryClass;
pub use sqlstate::SqlState;
pub use thread::Thread;
pub use timestamp::Timestamp;

/// What the server reports as `server_version`. Clients choose their behaviour by its first part.
pub const SERVER_VERSION: &str = concat!("18.0 (Wakeline ", env!("CARGO_PKG_VERSION"), ")");
