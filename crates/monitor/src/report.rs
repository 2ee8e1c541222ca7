//! The report, which is also the format of `/status.json`. Later releases only add to it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use wakeline_types::Lsn;

/// A log position. It is written as text, such as `0/1A2B3C`, because JSON numbers are not exact to
/// 64 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position(pub Lsn);

impl From<Position> for String {
    fn from(position: Position) -> String {
        position.0.to_string()
    }
}

impl TryFrom<String> for Position {
    type Error = wakeline_types::Error;

    fn try_from(text: String) -> Result<Position, Self::Error> {
        text.parse().map(Position)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Identifies this server process, whichever address it is reached by.
    pub id: String,
    /// The same on every node of a cluster.
    pub system_id: String,
    /// The node's `cluster_name`.
    pub name: String,
    pub version: String,
    pub port: u16,
    /// When the report was made. All times in a report are Unix times in seconds.
    pub time: f64,
    pub started: f64,
    pub role: Role,
    pub timeline: u32,
    pub forks: Vec<Fork>,
    pub log: Log,
    /// The number of SQL sessions.
    pub connections: usize,
    pub max_connections: usize,
    /// On a primary: fewer synchronous standbys are connected than its commits wait for.
    #[serde(default)]
    pub commits_blocked: bool,
    /// Only on a standby.
    pub upstream: Option<UpstreamReport>,
    pub senders: Vec<Sender>,
    pub slots: Vec<Slot>,
    pub subscriptions: Vec<Subscription>,
    pub counters: Counters,
    /// Recent conflicts and invalidations, newest first.
    pub events: Vec<Event>,
    /// Warnings first.
    pub concerns: Vec<Concern>,
    pub failover: Failover,
    /// Only in a group, on its members and on the standbys that follow it.
    #[serde(default)]
    pub group: Option<Group>,
    /// This is absent while no history is kept.
    #[serde(default)]
    pub history: Option<History>,
    /// This is absent unless the primary has `archive_url`.
    #[serde(default)]
    pub archive: Option<Archive>,
}

/// How far back a slot can be rewound on this node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct History {
    pub oldest: Position,
    pub oldest_time: f64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Archive {
    pub oldest: Position,
    pub archived: Position,
    /// The log that is not archived yet. Only the primary can tell.
    pub lag: Option<Lag>,
    pub newest_backup_time: Option<f64>,
    /// Why the primary cannot archive log, take a backup or prune, while that lasts.
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    pub members: Vec<GroupMember>,
    /// How many more voters can fail before writes stop. A node that only follows cannot tell.
    pub failures_tolerated: Option<usize>,
    /// This is absent while the first member has been the primary all along.
    pub last_election: Option<Election>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupMember {
    pub name: String,
    pub address: Address,
    pub primary: bool,
    pub voter: bool,
    /// Whether the primary hears from it, if this node can tell.
    pub healthy: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Election {
    pub winner: String,
    pub timeline: u32,
    /// Why the winner stood, in words.
    pub cause: String,
    pub time: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Primary,
    Standby,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Role::Primary => "primary",
            Role::Standby => "standby",
        }
    }
}

/// The timeline `parent` ended at `position`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fork {
    pub parent: u32,
    pub position: Position,
    /// Whether it is known that no consumer was sent anything beyond the fork.
    pub lossless: bool,
    /// Whether a restored copy became a separate cluster at this fork.
    #[serde(default)]
    pub copy: bool,
}

/// The log's positions. `released <= applied <= flushed` always holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Log {
    pub oldest: Position,
    pub released: Position,
    pub applied: Position,
    pub flushed: Position,
    /// What consumers may not read yet.
    pub unreleased: Lag,
    pub disk_free_bytes: Option<u64>,
}

/// How far a position is behind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lag {
    pub bytes: u64,
    /// The age of the first commit after the position: 0 if there is none, and absent if the log
    /// cannot tell.
    pub seconds: Option<f64>,
}

impl Lag {
    pub fn has_no_commit(self) -> bool {
        self.seconds == Some(0.0)
    }

    pub fn exceeds(self, seconds: f64) -> bool {
        self.seconds.is_some_and(|own| own > seconds)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UpstreamReport {
    /// The server that this node streams from. If it is not streaming, all servers in
    /// `primary_conninfo`.
    pub servers: Vec<Address>,
    pub streaming: bool,
    /// The name by which the upstream knows this node.
    pub application_name: String,
    pub slot: Option<String>,
    /// How far replay is behind the newest log that this node has or has heard of.
    pub lag: Lag,
    pub paused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SenderKind {
    /// A Wakeline node, which could be promoted.
    Standby,
    /// Another reader of the raw log, such as `pg_receivewal`.
    LogReader,
    Consumer,
    Backup,
}

/// A stream that leaves this node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sender {
    pub pid: i32,
    pub kind: SenderKind,
    pub name: String,
    /// Where a standby serves, or where another client connects from.
    pub address: Option<Address>,
    /// `state` and `sync_state` are as in `pg_stat_replication`.
    pub state: String,
    pub sync_state: String,
    pub slot: Option<String>,
    pub flushed: Option<Position>,
    pub replayed: Option<Position>,
    /// The lag of a standby's replay, or of another client's acknowledgements.
    pub lag: Option<Lag>,
    /// The lag of the log that a standby has flushed.
    pub flush_lag: Option<Lag>,
}

impl Sender {
    /// Whether commits wait for this sender's client.
    pub fn is_synchronous(&self) -> bool {
        matches!(&*self.sync_state, "sync" | "quorum")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SlotKind {
    Physical,
    /// Logical, and on this node alone.
    Local,
    /// Logical, and on every node.
    Failover,
}

impl SlotKind {
    pub fn as_str(self) -> &'static str {
        match self {
            SlotKind::Physical => "physical",
            SlotKind::Local => "local",
            SlotKind::Failover => "failover",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slot {
    pub name: String,
    pub kind: SlotKind,
    pub database: Option<String>,
    pub plugin: Option<String>,
    /// The application name of the client that uses the slot on this node. The name may be empty.
    pub reader: Option<String>,
    pub idle_seconds: Option<f64>,
    /// How far the slot's reader has got. `timeline` is the timeline of that position.
    pub position: Option<Position>,
    pub timeline: Option<u32>,
    pub lag: Option<Lag>,
    pub retained_bytes: u64,
    /// The ages of the slot's `xmin` and `catalog_xmin`, in transactions.
    pub rows_age: Option<u64>,
    pub catalog_age: Option<u64>,
    /// These three are as in `pg_replication_slots`.
    pub wal_status: Option<String>,
    pub safe_wal_size: Option<i64>,
    pub invalidation_reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    pub name: String,
    pub database: String,
    pub enabled: bool,
    pub streaming: bool,
    pub errors: u64,
    /// The error that keeps the subscription from applying changes or copying a table, while it
    /// lasts.
    #[serde(default)]
    pub failure: Option<Failure>,
    #[serde(default)]
    pub relay: Option<Relay>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Relay {
    /// How far the relay is behind its source. It is absent while the relay is not streaming.
    pub lag: Option<Lag>,
    /// The log that the relay's slot keeps on the source.
    pub held_bytes: Option<u64>,
    pub tables: Vec<RelayedTable>,
    /// What keeps one slot from serving the publications exactly.
    pub conflicts: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RelayedTable {
    pub schema: String,
    pub name: String,
    /// `current`, `unconfirmed`, `stale`, `copying` or `failing`.
    pub state: String,
    /// Why its copy cannot be read.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub sqlstate: String,
    pub message: String,
    pub hint: Option<String>,
}

/// Counts since the server started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub cancelled_readers: u64,
    /// The number of slots invalidated, by reason.
    pub invalidated_slots: BTreeMap<String, u64>,
    pub archived_files: u64,
    pub archive_failures: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub time: f64,
    pub kind: EventKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Conflict,
    Invalidation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Somebody should act.
    Warning,
    /// Harmless unless it lasts.
    Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Held {
    /// Old log cannot be freed.
    Log,
    /// Dead versions cannot be removed.
    CleanUp,
    /// Consumers cannot be sent what has been committed.
    Release,
}

/// Something that is wrong, or that holds something back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Concern {
    pub level: Level,
    pub holds: Vec<Held>,
    /// The slot that the concern is about, if any.
    pub slot: Option<String>,
    pub problem: String,
    pub advice: String,
}

/// What promoting the best standby now would lose, from the least to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    /// No acknowledged commit would be lost, now or later, because commits wait for the standby.
    Nothing,
    /// The standby has every commit so far, but commits do not wait for it.
    NothingYet,
    Commits,
    /// No standby is connected.
    NoStandby,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Failover {
    pub loss: Loss,
    /// The standby to promote. In a standby's report this is absent, and the verdict is about that
    /// standby itself.
    pub candidate: Option<Address>,
    pub summary: String,
}
