//! Who reads which snapshot, and who must be cancelled when a replayed horizon passes them.
//!
//! Invariants:
//! - A conflict never stalls replay, and clean-up never passes a registered snapshot. Cancelling
//!   is only how clean-up stops waiting, so a late signal costs space and never a wrong answer.
//! - Backends are woken outside the registry's lock.
//!
//! Lock order: the registry, then a backend's own state.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod readers;
mod resolver;

pub use readers::{Cancellation, ConflictCounts, Exporter, Readers, Snapshot};
pub use resolver::{Conflict, Resolver};
