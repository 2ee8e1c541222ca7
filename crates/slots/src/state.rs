//! The saved state of a slot.

use std::fmt;

use serde::{Deserialize, Serialize};
use wakeline_feedback::Holds;
use wakeline_types::{Error, Lsn, Oid, Result, SqlState, TimelineId};

const MAX_NAME_BYTES: usize = 63;

/// One to 63 lower-case letters, digits and underscores.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SlotName(String);

impl SlotName {
    pub fn new(name: &str) -> Result<SlotName> {
        let refuse =
            |code, why| Error::new(code, format!("replication slot name \"{name}\" {why}"));
        if name.is_empty() {
            Err(refuse(SqlState::INVALID_NAME, "is too short"))
        } else if name.len() > MAX_NAME_BYTES {
            Err(refuse(SqlState::NAME_TOO_LONG, "is too long")
                .hint("A name has at most 63 characters."))
        } else if !name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            Err(refuse(SqlState::INVALID_NAME, "contains invalid character").hint(
                "Replication slot names may only contain lower case letters, numbers, and the underscore character.",
            ))
        } else {
            Ok(SlotName(name.to_owned()))
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::borrow::Borrow<str> for SlotName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SlotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Invalidation {
    WalRemoved,
    RowsRemoved,
    WalLevelInsufficient,
    IdleTimeout,
    TimelineDiverged,
}

impl Invalidation {
    pub const ALL: [Invalidation; 5] = [
        Invalidation::WalRemoved,
        Invalidation::RowsRemoved,
        Invalidation::WalLevelInsufficient,
        Invalidation::IdleTimeout,
        Invalidation::TimelineDiverged,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Invalidation::WalRemoved => "wal_removed",
            Invalidation::RowsRemoved => "rows_removed",
            Invalidation::WalLevelInsufficient => "wal_level_insufficient",
            Invalidation::IdleTimeout => "idle_timeout",
            Invalidation::TimelineDiverged => "timeline_diverged",
        }
    }

    /// Whether it is a conflict with recovery, as the `conflicting` column means it.
    pub fn is_conflict(self) -> bool {
        matches!(self, Invalidation::RowsRemoved | Invalidation::WalLevelInsufficient)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogicalSlot {
    pub database: Oid,
    pub plugin: String,
    /// The consumer has every transaction whose commit ends at or before this.
    pub confirmed_flush: Lsn,
    /// Whether the slot is saved in the log, and so exists on every node.
    pub failover: bool,
    /// The newest timeline from which the slot may have sent anything.
    pub timeline: TimelineId,
    /// A transaction that is prepared at or after this position is sent when it is prepared, rather
    /// than when it commits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub two_phase_at: Option<Lsn>,
    /// The first confirmed position. No consumer has had a position before this.
    #[serde(default)]
    pub created_at: Lsn,
    /// Whether a reader has opened the slot. Only a relay's slots record it.
    #[serde(default)]
    pub was_opened: bool,
    /// How often the slot has been rewound. A position from before a rewind must not move it again.
    #[serde(default)]
    pub rewinds: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotState {
    pub name: SlotName,
    /// `None` for a physical slot.
    pub logical: Option<LogicalSlot>,
    /// The oldest log that the slot needs. For a logical slot, this is the start of a record.
    pub restart_lsn: Option<Lsn>,
    pub holds: Holds,
    pub invalidation: Option<Invalidation>,
}

impl SlotState {
    /// A physical slot that retains nothing yet.
    pub fn physical(name: SlotName) -> SlotState {
        SlotState {
            name,
            logical: None,
            restart_lsn: None,
            holds: Holds::default(),
            invalidation: None,
        }
    }

    pub fn is_physical(&self) -> bool {
        self.logical.is_none()
    }

    /// Names an invariant that this state breaks. A slot is checked as it is saved and read back.
    ///
    /// The restart position may well lie after the confirmed one: a slot lets go of log that has
    /// nothing for its database, though its consumer never acknowledges that log.
    pub fn broken_invariant(&self) -> Option<&'static str> {
        let is_valid_and_logical = self.logical.is_some() && self.invalidation.is_none();
        (is_valid_and_logical && self.restart_lsn.is_none())
            .then_some("a valid logical slot keeps no log")
    }

    pub fn is_failover(&self) -> bool {
        self.logical.as_ref().is_some_and(|logical| logical.failover)
    }

    pub fn rewinds(&self) -> u32 {
        self.logical.as_ref().map_or(0, |logical| logical.rewinds)
    }

    /// Advances each position of a logical slot to that of `other`, if it is further on and no rewind
    /// lies between the two. `xmin` is copied as it is, because a snapshot's hold can be both added
    /// and removed.
    pub fn catch_up_with(&mut self, other: &SlotState) {
        if let (Some(ours), Some(theirs)) = (&mut self.logical, &other.logical)
            && ours.rewinds == theirs.rewinds
        {
            ours.confirmed_flush = ours.confirmed_flush.max(theirs.confirmed_flush);
            ours.timeline = ours.timeline.max(theirs.timeline);
            ours.was_opened |= theirs.was_opened;
            self.restart_lsn = self.restart_lsn.max(other.restart_lsn);
            self.holds.catalog_xmin = self.holds.catalog_xmin.max(other.holds.catalog_xmin);
            self.holds.xmin = other.holds.xmin;
        }
    }

    pub(crate) fn invalidate(&mut self, reason: Invalidation) {
        self.restart_lsn = None;
        self.holds = Holds::default();
        self.invalidation = Some(reason);
    }

    pub fn database(&self) -> Option<Oid> {
        self.logical.as_ref().map(|logical| logical.database)
    }
}
