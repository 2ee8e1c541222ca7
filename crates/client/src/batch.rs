//! What a consumer hands to its program.

use serde::Serialize;
use wakeline_changes::Change;
use wakeline_types::Lsn;

use crate::Token;

/// The new events of one response. It may be empty, and may begin or end within a transaction.
#[derive(Debug, Default)]
pub struct Batch {
    /// Set in the first batch of each connection.
    pub connected: Option<Connected>,
    /// These tell of gaps that the server cannot rule out, because it was given no token.
    pub warnings: Vec<String>,
    pub events: Vec<Event>,
    /// What to acknowledge once this batch and all before it are safely stored.
    pub position: Lsn,
}

#[derive(Debug)]
pub struct Connected {
    /// The server's host and port.
    pub address: String,
    pub system_id: Option<u64>,
}

/// Its JSON form is a line of `wakeline stream`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Event {
    #[serde(flatten)]
    pub change: Change,
    /// Set if a later run can go on after this event, as it can after a commit. It is the last
    /// field, because `wakeline stream --output` looks for it at the end of a line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume: Option<Token>,
}
