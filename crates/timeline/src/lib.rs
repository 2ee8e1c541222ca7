//! Where a position lives: segment file names, and the history of forks that picks a timeline.
//!
//! Invariant: each segment is read from the newest timeline that begins in or before it. That
//! file also holds its ancestors' bytes before the fork.
//!
//! No I/O and no locks.

mod history;
mod segment;

pub use history::{Fork, ForkKind, History, Kinship, history_file_name};
pub use segment::{SegmentName, SegmentNo, SegmentSize};
