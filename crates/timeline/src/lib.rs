//! Maps a log position to the file that holds it: segment file names, and the timeline history that
//! decides which timeline a segment is read from.
//!
//! Invariant: each segment is read from the newest timeline that begins in or before that segment.
//! That timeline's file also holds a copy of its ancestors' bytes before the fork.
//!
//! This crate does no I/O and takes no locks.

mod history;
mod reason;
mod segment;

pub use history::{Fork, History, LogMatch, history_file_name};
pub use reason::{ForkKind, ForkReason};
pub use segment::{SegmentName, SegmentNo, SegmentSize};
