//! What a consumer asks for.

use wakeline_proto::StartChanges;
use wakeline_types::{Lsn, Timestamp};

use crate::Token;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The slot is the server's record of how far this consumer has read.
    pub slot: String,
    /// In place of a slot: begins with the first commit at or after this time, which the server's history
    /// must reach.
    pub since: Option<Timestamp>,
    /// Creates the slot unless it exists. With `resume` it does nothing, since a new slot would
    /// hide a gap.
    pub create_slot: bool,
    /// Goes on after the event that had this token. Without one, the stream starts where the slot is.
    pub resume: Option<Token>,
    /// Stops after the last transaction that commits at or before this position.
    pub end: Option<Lsn>,
    /// Begins with the rows that the tables have now, unless there is a token to resume from.
    pub snapshot: bool,
    /// Each is `TABLE`, `SCHEMA.TABLE` or `SCHEMA.*`. An empty list means all tables.
    pub tables: Vec<String>,
    /// Without this, a table that does not exist at the first connection is an error.
    pub allow_missing_tables: bool,
    pub schema_changes: bool,
    pub sequences: bool,
    pub messages: bool,
    /// Leaves out what was replicated to the server from another one.
    pub only_local: bool,
    /// Returns the stream's first heartbeat, so that the program has a token before any commit.
    pub first_heartbeat: bool,
    /// The cluster that `resume` came from, if the program knows it.
    pub cluster: Option<Cluster>,
}

/// The only cluster whose servers will do. A token means nothing in another.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    pub system_id: u64,
    /// The hint of the error for a server of another cluster.
    pub hint: &'static str,
}

impl Options {
    /// The request that starts a stream, apart from who calls and from which token.
    pub(crate) fn start_request(&self, database: &str) -> StartChanges {
        StartChanges {
            database: database.to_owned(),
            slot: self.slot.clone(),
            since_unix_micros: self.since.map(Timestamp::unix_micros),
            tables: self.tables.clone(),
            allow_missing_tables: self.allow_missing_tables,
            snapshot: self.snapshot,
            only_local: self.only_local,
            schema_changes: self.schema_changes,
            sequences: self.sequences,
            messages: self.messages,
            ..StartChanges::default()
        }
    }
}
