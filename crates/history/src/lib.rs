//! History: the part of the past that a slot can be rewound to, and where in the log a time is.
//!
//! The primary decides how far back history goes, and logs that as a [`Kept`]. It logs what the archive
//! holds as an [`Uploaded`]. Every node builds an [`Index`] from the records that it applies.
//!
//! Invariants:
//! - The entries of an index ascend in every field.
//! - No horizon of the catalog is logged beyond the oldest entry's last commit.
//!
//! This crate reads no clock, does no I/O and takes no locks.

mod index;
mod times;
mod uploaded;

pub use index::{Entry, Index, Kept, Wanted};
pub use times::{Clock, LatestTimes};
pub use uploaded::Uploaded;
