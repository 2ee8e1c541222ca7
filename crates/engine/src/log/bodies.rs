//! The bodies of the records that the engine logs as JSON.

use serde::{Deserialize, Serialize};
use wakeline_peers::{ClusterKey, Roster};
use wakeline_slots::SlotChange;
use wakeline_types::{Error, Result};

/// The body of a Roster record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RosterRecord {
    pub key: ClusterKey,
    pub roster: Roster,
}

impl RosterRecord {
    pub fn decode(body: &[u8]) -> Result<RosterRecord> {
        serde_json::from_slice(body).map_err(|cause| {
            // The parser's own message is left out, because it could quote the key.
            Error::corrupt(format!("invalid roster in the log, at byte {}", cause.column()))
        })
    }
}

/// Reads the body of a Slots record.
pub fn decode_slot_changes(body: &[u8]) -> Result<Vec<SlotChange>> {
    serde_json::from_slice(body)
        .map_err(|cause| Error::corrupt(format!("invalid slot record in the log: {cause}")))
}
