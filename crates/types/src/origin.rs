//! Where a replicated transaction came from.

use std::sync::Arc;

use crate::{Lsn, Oid, Timestamp};

/// Marks a transaction as a copy of one that another server committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The id of the origin's catalog object. Dropping that object discards the origin's progress.
    pub id: Oid,
    pub name: Arc<str>,
    /// The end of the original transaction in its own server's log. The origin's progress is set to
    /// this position, even if that moves it backwards. `None` leaves the progress unchanged, and
    /// zero clears it.
    pub position: Option<Lsn>,
    /// When the original was committed. Consumers are given this in place of the local time.
    pub time: Option<Timestamp>,
    /// Set on a relay, whose own origin is hidden from its consumers.
    pub relayed: Option<SourceOrigin>,
}

/// The origin that a relayed transaction had on the relay's source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceOrigin {
    Local,
    Replicated { name: Arc<str>, position: Lsn },
}

impl Origin {
    /// The origin that consumers are told of, if any.
    pub fn for_consumers(self) -> Option<Origin> {
        match self.relayed {
            None => Some(self),
            Some(SourceOrigin::Local) => None,
            Some(SourceOrigin::Replicated { name, position }) => {
                Some(Origin { name, position: Some(position), relayed: None, ..self })
            }
        }
    }
}
