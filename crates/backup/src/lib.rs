//! Base backups: sends a running node's data directory as one tar archive, and restores it.
//!
//! A [`Backup`] streams the archive and describes it in a manifest that `pg_verifybackup` reads.
//! [`unpack`] and [`finish`] turn an archive into a data directory. [`rejoin`] rewinds or replaces
//! a data directory whose log has diverged from its upstream's.
//!
//! Invariants:
//! - The store in an archive is one checkpoint, and the log from the backup's start to its end
//!   makes it consistent. That log is kept for as long as the [`Backup`] lives.
//! - Memory does not grow with the size of the store or the log.
//! - The control file is the last to be sent and the last to be put in place, so an interrupted
//!   restore never looks like a data directory.
//!
//! No locks of its own.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod archive;
mod backup;
mod compression;
mod compressor;
mod configuration;
mod manifest;
pub mod rejoin;
#[cfg(test)]
mod tests;
mod throttle;
mod unpack;
mod verify;

pub use archive::PIECE_BYTES;
pub use backup::{Backup, BackupOptions, LABEL_FILE};
pub use compression::Compression;
pub use compressor::Compressor;
pub use manifest::ChecksumKind;
pub use unpack::{STAGED_CONTROL_FILE, finish, unpack};
pub use verify::{MANIFEST_FILE, check_manifest};
