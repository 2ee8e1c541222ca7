//! Multi-version row storage. A read merges several layers, from newest to oldest: the
//! transaction's own [`WriteSet`], the recent commits in memory, the sealed layers, and the base in
//! LMDB. A checkpoint seals the layers, so that they take no more commits, and folds (merges) them
//! into the base.
//!
//! The store knows only keys and bytes. Its caller manages transactions and the log, and decides
//! which versions may be removed.
//!
//! Invariants:
//! - Layers are ordered: every commit in a layer is newer than every commit in the next layer.
//! - Within a [`Space`], no key is a prefix of another, so appending a commit number to the keys
//!   does not change their order.
//! - A layer leaves the list only after the base holds its contents. Readers copy the list first
//!   and open the base second, so they miss no version.
//! - Folding and clean-up are idempotent. After a crash between batches, they are simply run again.
//!
//! Lock order: the list of layers, then one layer's contents, then the runs of deleted keys. The
//! newest layer's lock is never held across a read of the base, because that read may wait for the
//! disk while a commit waits for the lock.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod base;
mod chains;
mod check;
mod copy;
mod dead_runs;
mod disk_full;
mod fold;
mod gap;
mod key;
mod layer;
mod merge;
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
