//! Subscriptions, the tables in them, and replication origins.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wakeline_types::{CommitNo, Lsn, Oid, SystemId, TimelineId};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    pub id: Oid,
    pub database: Oid,
    pub name: String,
    pub owner: Oid,
    /// The [`ReplicationOrigin`] that records how far it has got.
    pub origin: Oid,
    /// As it was written, with any password.
    pub conninfo: String,
    pub publications: Vec<String>,
    pub enabled: bool,
    /// Where a transaction that is to be passed over finishes on the publisher.
    pub skip: Option<Lsn>,
    pub options: SubscriptionOptions,
}

impl std::fmt::Debug for Subscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Subscription").field("name", &self.name).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SubscriptionOptions {
    pub slot_name: Option<String>,
    pub binary: bool,
    pub streaming: Streaming,
    pub two_phase: TwoPhaseState,
    /// `origin = none`: only what was first written on the publisher.
    pub local_only: bool,
    /// `None` leaves it to the publisher's default.
    pub failover: Option<bool>,
    pub disable_on_error: bool,
    pub password_optional: bool,
    pub run_as_owner: bool,
    /// A value of the setting of that name. `None` is `off`.
    pub synchronous_commit: Option<String>,
    pub create_tables: bool,
    pub ddl: bool,
    pub sequences: bool,
}

impl SubscriptionOptions {
    pub fn makes_tables(&self) -> bool {
        self.create_tables || self.ddl
    }
}

/// Whether large transactions are received before they commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Streaming {
    Off,
    On,
    #[default]
    Parallel,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TwoPhaseState {
    #[default]
    Disabled,
    /// It was asked for, and begins when every table is ready.
    Pending,
    Enabled,
}

/// A table's place in a subscription. It outlasts a dropped table, harmlessly, until a refresh.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscribedTable {
    pub id: Oid,
    pub database: Oid,
    pub subscription: Oid,
    pub table: Oid,
    pub state: SyncState,
    /// Its copy holds every transaction that finished before this, on the publisher.
    pub position: Option<Lsn>,
    /// Whether the subscription made the table, and so may change its columns.
    pub created: bool,
    /// If so, each column's `attnum` on the publisher, by which it is known under a new name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub column_numbers: BTreeMap<String, u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncState {
    Initial,
    Copying,
    /// It is copied, and ahead of the other tables.
    Synchronized,
    Ready,
}

impl SyncState {
    /// As `pg_subscription_rel` shows it.
    pub fn letter(self) -> &'static str {
        match self {
            SyncState::Initial => "i",
            SyncState::Copying => "d",
            SyncState::Synchronized => "s",
            SyncState::Ready => "r",
        }
    }

    pub fn is_copied(self) -> bool {
        self >= SyncState::Synchronized
    }
}

/// A name for another server's log. The engine keeps its progress. It is common to all databases.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicationOrigin {
    pub id: Oid,
    pub name: String,
    /// The log that its progress is a position in, once a subscription has connected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<OriginLog>,
    /// The rows that it has written in later commits than this bear its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marks_rows_after: Option<CommitNo>,
}

/// One branch of one cluster's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OriginLog {
    pub system: SystemId,
    pub timeline: TimelineId,
    /// The text of the timeline's history file, which tells it from another of the same number.
    pub history: String,
    /// The progress has since been set by hand, so it may be a position in any other log.
    pub is_overridden: bool,
}
