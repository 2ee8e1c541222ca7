//! Where a replicated transaction came from.

use std::sync::Arc;

use crate::{Lsn, Oid, Timestamp};

/// Marks a transaction as a copy of one that another server committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The catalog object that stands for the origin. Removing it forgets the origin's progress.
    pub id: Oid,
    pub name: Arc<str>,
    /// Where the original ended in its own log. This becomes the origin's progress, forwards or
    /// backwards; `None` leaves that as it is, and zero forgets it.
    pub position: Option<Lsn>,
    /// When the original was committed. Consumers are given this in place of the local time.
    pub time: Option<Timestamp>,
}
