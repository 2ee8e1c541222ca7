//! Row versions. A read merges a few layers: a transaction's own [`WriteSet`], the recent commits
//! in memory, sealed layers, and the base in LMDB. Checkpoints fold sealed layers into the base.
//!
//! The store knows keys and bytes. Transactions, the log and what may be removed are its caller's.
//!
//! Invariants:
//! - Layers are ordered: every commit in one is newer than every commit in the next.
//! - Within a [`Space`], no key is a prefix of another, so a version suffix keeps their order.
//! - A layer leaves the list only after the base holds it. Readers take the list first and open
//!   the base second, so they miss nothing.
//! - Folding and cleaning are idempotent: a crash at any batch is mended by doing them again.
//!
//! Lock order: the list of layers, one layer's contents, the runs of deleted keys.
//! The newest layer is never held
//! across a read of the base, which may wait for the disk while a commit waits for that layer.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod base;
mod chains;
mod check;
mod copy;
mod dead_runs;
mod fold;
mod gap;
mod key;
mod layer;
mod merge;
mod room;
mod run;
mod scan;
mod store;
#[cfg(test)]
mod tests;
mod version;
mod write_set;

pub use check::{StoredState, check};
pub use copy::BaseCopy;
pub use fold::Horizons;
pub use gap::Gaps;
pub use key::{Class, Key, KeyRange, MAX_KEY_BYTES, Scope, Space};
pub use scan::{Direction, Row, Scan};
pub use store::{Backlog, DATA_FILE, DIRECTORY, Sealed, Store, View};
pub use version::{Op, Version};
pub use write_set::{SharedWriteSet, Stamp, WriteSet};
