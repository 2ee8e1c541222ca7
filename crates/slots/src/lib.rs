//! Replication slots. This is the only code that touches their state.
//!
//! Invariants:
//! - A slot retains what both its live and its saved state need, because a crash returns it to the
//!   saved state. An invalidated or dropped slot therefore releases nothing until that change is on
//!   disk.
//! - A local slot is saved in a file, and a failover slot in the log. A standby's failover slots
//!   are copies, which replay keeps up to date.
//! - A logical slot's positions move back only by a rewind, which is counted.
//! - The floor is the position below which log may have been removed from the disk. No hold can be
//!   placed below it, and no slot unless the archive has that log.
//!
//! Lock order: `saving`, then the table, then a backend's own state. Files and the log are written
//! and backends are woken outside the table's lock.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod acquired;
mod copies;
mod errors;
mod floor;
mod losses;
mod retention;
mod saving;
mod siblings;
mod snapshots;
mod state;
mod table;
#[cfg(test)]
mod tests;

pub use acquired::{AcquiredSlot, Rewind};
pub use errors::rewound;
pub use floor::LogHold;
pub use losses::{Loss, Losses};
pub use retention::{Keep, LogExtent, LogNeeds, Offloaded, Relief, RetentionPlan, WalStatus};
pub use saving::{SlotChange, SlotLog, saved_slots};
pub use siblings::Siblings;
pub use state::{Invalidation, LogicalSlot, SlotName, SlotState};
pub use table::{Audience, DIRECTORY, Decoded, SlotStatus, Slots};
