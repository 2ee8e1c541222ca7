//! The write-ahead log: a gapless sequence of checksummed records, stored in segment files under
//! `pg_wal/`.
//!
//! [`Segments`] owns the files, [`Wal`] appends and flushes, a [`Reader`] reads through memory
//! maps or from the archive, and [`recover`] finds the end of the log after a restart.
//! [`Record`] and [`Change`] define
//! what the bytes mean.
//!
//! Invariants:
//! - `flushed <= written <= end`, and all lie on record boundaries. Only written log is read.
//! - Flushed bytes never change under a reader: a mapped segment is unlinked, never recycled.
//! - After a failed write or sync, `flushed` never moves again.
//!
//! Lock order: the flusher's `output` lock and the `removing` lock of [`Segments`] are taken before
//! any other. The `tail` lock of [`Wal`] and the `registry` lock of [`Segments`] are never held
//! together.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod archived;
mod change;
mod check;
mod cut;
mod fork;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod incoming;
mod reader;
mod record;
mod recovery;
mod scan;
mod segments;
#[cfg(test)]
mod tests;
mod transaction;
mod writer;

pub use archived::{ArchiveReader, ArchivedBlock, LogArchive};
pub use change::{Change, Changes, RowAction};
pub use check::{LogCheck, Stop};
pub use cut::cut;
pub use fork::PARTIAL_SUFFIX;
pub use frame::{HEADER_BYTES, Header, MAX_PAYLOAD_BYTES, Payload, Tip};
pub use incoming::Incoming;
pub use reader::Reader;
pub use record::{Kind, Record};
pub use recovery::{Author, anchor, recover};
pub use scan::Scanner;
pub use segments::{DIRECTORY, STAGING_PREFIX, Segments};
pub use transaction::{Chunk, ChunkRef, Commit, Prepare};
pub use writer::{FlushLeader, Wal};
