//! What a connection can do with replication slots. The crate `slots` keeps their state, and this
//! module ties them to the log, the snapshots and, on a standby, the primary.

mod creation;
mod relay_copies;
mod rewind;
mod snapshot;
mod usage;

pub use self::creation::NewSlot;
pub use self::relay_copies::AwaitedCopies;
pub use self::snapshot::{SlotSnapshot, StoredRows};
pub use self::usage::SlotUse;
