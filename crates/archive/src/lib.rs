//! The archive: a place outside the data directory that shell commands copy log files to and from.
//!
//! The [`Archiver`] sends each finished file there. A [`Restorer`] is a source of log for a node in
//! recovery, like the WAL receiver. [`fetch_needed_log`] fetches the log that a base backup needs
//! before it can be opened.
//!
//! Invariants:
//! - A file is durably marked as archived before the engine may remove it or a standby is told.
//! - Only finished files are archived, so none changes afterwards.
//! - Restored log is verified and appended like streamed log. No `.partial` file is replayed.
//! - A command is killed, with its children, when the backend that runs it is terminated.
//!
//! Lock order: a [`Worker`]'s lock is a leaf.

mod archiver;
mod cleanup;
mod command;
mod fetch;
mod first_log;
mod restorer;
mod status;
mod worker;

pub use archiver::Archiver;
pub use cleanup::{run_cleanup_commands, run_end_command};
pub use fetch::newest_archived_timeline;
pub use first_log::fetch_needed_log;
pub use restorer::{Pace, Restorer};
pub use status::unmark_from;
pub use worker::{Worker, unlisted_backend};
