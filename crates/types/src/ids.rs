//! Identifiers. Each has its own type, so that swapped arguments do not compile.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

identifier! {
    /// A commit's number, which ascends in log order. A snapshot is represented by the number of
    /// the last commit that it sees.
    CommitNo(u64)
}
identifier! {
    /// The id of a transaction that writes. It is taken from the same counter as [`CommitNo`],
    /// before the transaction commits.
    Xid(u64)
}
identifier! {
    /// A branch of the log.
    TimelineId(u32)
}
identifier! {
    /// A catalog object, a type, or a table's storage.
    Oid(u32)
}
identifier! {
    /// Identifies a cluster. All nodes that descend from one `init` share it.
    SystemId(u64)
}

impl CommitNo {
    pub const MAX: CommitNo = CommitNo(u64::MAX);

    /// The snapshot that sees everything before this commit.
    pub fn previous(self) -> CommitNo {
        CommitNo(self.0.saturating_sub(1))
    }
}

impl TimelineId {
    pub const FIRST: TimelineId = TimelineId(1);
}

/// A random number from the operating system's generator, suitable for secrets.
pub fn random_u64() -> u64 {
    match crate::world::simulated() {
        Some(world) => world.random(),
        None => getrandom::u64().expect("the operating system provides random numbers"),
    }
}
