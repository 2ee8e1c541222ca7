//! Multi-version row storage. A read merges several layers, from newest to oldest: the
//! transaction's own [`WriteSet`], the recent commits in memory, the sealed layers, and the base on
//! the disk. A checkpoint seals the layers, so that they take no more commits, and folds (merges)
//! them into the base.
//!
//! The store knows only keys and bytes. Its caller manages transactions and the log, and decides
//! which versions may be removed.
//!
//! Invariants:
//! - Layers are ordered: every commit in a layer is newer than every commit in the next layer.
//! - Within a [`Space`], no key is a prefix of another.
//! - A layer leaves the list only after the base holds its contents. Readers copy the list first
//!   and read the base second, so they miss no version.
//! - A data file never changes, and is durable before a manifest lists it. It is removed only when
//!   no manifest that could be on the disk, and no reader, refers to it.
//! - Nothing that is read from the base is used before its checksum has been verified.
//!
//! Lock order: the list of layers, then one layer's contents, then the gaps. The
//! newest layer's lock is never held across a read of the base, because that read may wait for the
//! disk while a commit waits for the lock.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod base;
mod batch;
mod budget;
mod chains;
mod copies;
mod estimate;
mod filter;
pub mod format1;
mod gaps;
mod key;
mod layer;
mod merge;
mod scan;
mod spill;
mod spill_writer;
mod store;
mod tails;
#[cfg(test)]
mod tests;
mod undone;
mod vacancy;
mod version;
mod write_set;

use std::path::Path;

pub use base::{BaseCopy, FileCopy, Vacuum};
pub use batch::{Batch, Write};
pub use budget::Grant;
pub use key::{Class, Horizons, Key, KeyRange, MAX_KEY_BYTES, Scope, Space};
pub use scan::{Direction, Row, Scan};
pub use store::{Backlog, Sealed, Store, Usage, View};
pub use tails::Tails;
pub use vacancy::Vacancy;
pub use version::{Op, Version};
use wakeline_types::{Error, Inspection, Lsn, Result};
pub use write_set::{SharedWriteSet, Stamp, WriteSet};

/// The store's directory and its manifest, relative to the data directory.
pub const DIRECTORY: &str = "base";
pub const MANIFEST_FILE: &str = "base/manifest";

/// What a check could read of the store's state.
#[derive(Default)]
pub struct StoredState {
    pub checkpoint: Option<Vec<u8>>,
    pub high_water: Lsn,
}

/// Verifies all of the base of `data_directory`, in either format, and changes nothing.
pub fn check(data_directory: &Path, inspection: &mut dyn Inspection) -> Result<StoredState> {
    match format1::is_present(data_directory) {
        true => format1::check(data_directory, inspection),
        false => base::check(data_directory, inspection),
    }
}

/// Reads [`Store::catalog_versions`] from a base in either format, and changes nothing.
pub fn stored_catalog(data_directory: &Path) -> Result<Vec<(Vec<u8>, Version)>> {
    match format1::is_present(data_directory) {
        true => format1::catalog_versions(data_directory),
        false => Store::open(data_directory, Store::SMALL_BUDGET_BYTES)?.catalog_versions(),
    }
}

/// `file` is relative to the data directory.
fn damaged(file: &str, why: impl std::fmt::Display) -> Error {
    Error::corrupt(format!("file \"{file}\" is damaged: {why}"))
        .hint("Restore the data directory from a backup, or from a standby.")
}
