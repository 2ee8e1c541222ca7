//! Locks on tables, names and rows. Only a primary takes any, since a standby has no writers.

mod held;
mod rows;
mod table;

pub(crate) use self::held::{HeldLocks, LockManager};
pub(crate) use self::rows::Rivals;
pub use self::rows::RowStrength;
pub use self::table::{AdvisoryKey, LockEntry, LockMode, Locked};
pub(crate) use self::table::{Owner, RowQueue, Target, WaitPolicy};
