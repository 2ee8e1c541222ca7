//! Subscriptions, the tables in them, and replication origins.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_types::{CommitNo, Lsn, Oid, SystemId, TimelineId};

use crate::{Object, Table, View};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    pub id: Oid,
    pub database: Oid,
    pub name: String,
    pub owner: Oid,
    /// The [`ReplicationOrigin`] that records the subscription's progress.
    pub origin: Oid,
    /// The connection string as the user wrote it, including any password.
    pub conninfo: String,
    pub publications: Vec<String>,
    pub enabled: bool,
    /// The publisher's finish position of a transaction to skip, from
    /// `ALTER SUBSCRIPTION ... SKIP`.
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
    /// Set by `origin = none`, which asks only for changes that originated on the publisher.
    pub local_only: bool,
    /// `None` leaves it to the publisher's default.
    pub failover: Option<bool>,
    pub disable_on_error: bool,
    pub password_optional: bool,
    pub run_as_owner: bool,
    /// The value of the `synchronous_commit` setting with which changes are applied. `None` means
    /// `off`.
    pub synchronous_commit: Option<String>,
    pub create_tables: bool,
    pub ddl: bool,
    pub sequences: bool,
    /// Whether the subscription is a relay's, which keeps [mirrors](crate::Mirror).
    pub relay: bool,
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
    /// Two-phase commit was requested, and becomes enabled when every table is ready.
    Pending,
    Enabled,
}

/// The state of one table in a subscription. If the table is dropped, this entry stays, harmlessly,
/// until the subscription is refreshed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscribedTable {
    pub id: Oid,
    pub database: Oid,
    pub subscription: Oid,
    pub table: Oid,
    pub state: SyncState,
    /// The table's initial copy includes every transaction that finished before this position on
    /// the publisher.
    pub position: Option<Lsn>,
    /// Whether the subscription made the table, and so may change its columns.
    pub created: bool,
    /// For a table that the subscription created, each column's `attnum` on the publisher. The
    /// number identifies a column after the publisher renames it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub column_numbers: BTreeMap<String, u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncState {
    Initial,
    Copying,
    /// The table has been copied, and is ahead of the subscription's other tables.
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

/// A named source of replicated changes, shared by all databases. The engine tracks its progress.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicationOrigin {
    pub id: Oid,
    pub name: String,
    /// The publisher's log that the origin's progress refers to. It is set once a subscription has
    /// connected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<OriginLog>,
    /// Rows that this origin writes in commits after this one are marked with the origin's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marks_rows_after: Option<CommitNo>,
}

/// Identifies one timeline of one cluster's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OriginLog {
    pub system: SystemId,
    pub timeline: TimelineId,
    /// The text of the timeline's history file, which distinguishes timelines that have the same
    /// number.
    pub history: String,
    /// Whether a user has since set the progress by hand. If so, it may refer to any other log.
    pub is_overridden: bool,
}

impl View<'_> {
    /// The subscriptions of every database.
    pub fn subscriptions(&self) -> Vec<Arc<Subscription>> {
        self.objects().into_iter().filter_map(Object::into_subscription).collect()
    }

    /// The tables of every subscription, each with its entry. Dropped tables are left out.
    pub fn subscribed_tables(&self) -> Vec<(Arc<SubscribedTable>, Arc<Table>)> {
        let entries = self.objects().into_iter().filter_map(Object::into_subscribed_table);
        let with_table = |entry: Arc<SubscribedTable>| {
            let table = self.object(entry.table)?.into_table()?;
            Some((entry, table))
        };
        entries.filter_map(with_table).collect()
    }

    pub fn origins(&self) -> Vec<Arc<ReplicationOrigin>> {
        self.objects().into_iter().filter_map(Object::into_origin).collect()
    }
}
