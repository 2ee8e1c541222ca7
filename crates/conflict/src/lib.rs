//! Tracks which backends hold which snapshots, and decides which to cancel when a replayed horizon
//! passes their snapshots.
//!
//! Invariants:
//! - A conflict never stalls replay, and clean-up never passes a registered snapshot. Cancelling a
//!   reader only lets clean-up proceed, so a late cancellation costs space and never gives a wrong
//!   answer.
//! - Backends are woken outside the registry's lock.
//!
//! Lock order: the registry, then a backend's own state.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod readers;
mod resolver;

pub use readers::{Cancellation, ConflictCounts, Exporter, Readers, Snapshot};
pub use resolver::{Conflict, Resolver};
