//! The archive that `archive_url` names. `docs/formats.md` gives its layout.
//!
//! On a primary, the [`Uploader`] fills it with log and base backups, and prunes it. On every node,
//! [`ArchivedLog`] serves the log that has left the disk. [`restore`] and [`check`] need no server.
//!
//! Invariants:
//! - Only released log is uploaded. An object's name says which timeline wrote it, so two primaries never
//!   need the same name for different bytes, and no object is ever replaced.
//! - The log says that a block is archived only after it is, and that it is going before it goes.
//! - A backup is described only once its parts and all its log are archived.
//! - An object that is missing or damaged is an error, and never the end of the log.
//! - Every call to the bucket runs as a job, so no fault there keeps a node from stopping.
//!
//! Lock order: a job's lock is a leaf.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod backups;
mod check;
mod job;
mod layout;
mod log_stream;
mod reader;
mod repository;
mod restore;
mod survey;
mod upkeep;
mod uploader;

pub use check::check;
pub use reader::ArchivedLog;
pub use restore::{Restored, restore};
pub use uploader::Uploader;
