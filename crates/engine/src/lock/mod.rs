//! Locks on tables, names and rows. Only a primary takes any, since a standby has no writers.

mod held;
mod rows;
mod table;

pub(crate) use self::held::{HeldLocks, LockManager};
pub(crate) use self::rows::Rivals;
pub use self::table::{AdvisoryKey, LockMode};
pub(crate) use self::table::{Owner, Target, WaitPolicy};
