//! The checkpoint record: what recovery starts from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wakeline_feedback::Confirmed;
use wakeline_store::{MANIFEST_FILE, Store};
use wakeline_types::sealed::Format;
use wakeline_types::{Error, Oid, Result};

use crate::log::LogState;
use crate::sequences::Reservation;

const FORMAT: Format = Format { kind: "checkpoint", version: 1 };

/// It is kept in the store's manifest, and so becomes durable together with the rows that it covers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    #[serde(rename = "journal")]
    pub state: LogState,
    /// See [`wakeline_wal::anchor`].
    pub anchor: u32,
    /// This is a lower bound, until the standbys or the upstream have reported again.
    pub confirmed: Confirmed,
    /// The next transaction id or commit number.
    pub next_number: u64,
    /// The next object id.
    pub next_id: Oid,
    pub sequences: BTreeMap<Oid, Reservation>,
}

impl Checkpoint {
    pub fn encode(&self) -> Vec<u8> {
        assert_eq!(self.broken_invariant(), None, "only a sound checkpoint is written");
        FORMAT.seal(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Checkpoint> {
        let checkpoint: Checkpoint = FORMAT.open(bytes, MANIFEST_FILE.as_ref())?;
        match checkpoint.broken_invariant() {
            None => Ok(checkpoint),
            Some(fault) => Err(Error::corrupt(format!(
                "the checkpoint in file \"{MANIFEST_FILE}\" is invalid: {fault}"
            ))),
        }
    }

    pub fn of(store: &Store) -> Result<Checkpoint> {
        Checkpoint::decode(&store.checkpoint())
    }

    fn broken_invariant(&self) -> Option<&'static str> {
        if self.next_number <= self.state.last_commit.0 {
            return Some("the next commit number has already been used");
        }
        self.state.broken_invariant()
    }
}
