//! The released position: how far consumers may read without seeing a commit that a failover could
//! lose. This module does no I/O.

use serde::{Deserialize, Serialize};
use wakeline_types::Lsn;

/// Which standbys a consumer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyncWait {
    /// The standbys of `synchronous_standby_names`.
    pub quorum: bool,
    /// The standbys of `synchronized_standby_slots`.
    pub slots: bool,
}

impl SyncWait {
    pub const NONE: SyncWait = SyncWait { quorum: false, slots: false };
    pub const QUORUM: SyncWait = SyncWait { quorum: true, slots: false };
    pub const SLOTS: SyncWait = SyncWait { quorum: false, slots: true };
}

/// For each kind of standby that the primary waits for, the position from which it has done so.
/// Checkpoints store this, so the names of its fields are a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyncConfig {
    quorum_since: Option<Lsn>,
    slots_since: Option<Lsn>,
    /// This is set while the cluster is a group with more than one voter.
    #[serde(default)]
    majority_since: Option<Lsn>,
}

impl SyncConfig {
    /// Applies the record that ends at `position`, and says whom consumers wait for from there on.
    pub fn set(&mut self, wait: SyncWait, position: Lsn) {
        self.quorum_since = wait.quorum.then(|| self.quorum_since.unwrap_or(position));
        self.slots_since = wait.slots.then(|| self.slots_since.unwrap_or(position));
    }

    /// Applies a list of members, in the record that begins at `position`.
    pub fn set_majority(&mut self, is_needed: bool, position: Lsn) {
        self.majority_since = is_needed.then(|| self.majority_since.unwrap_or(position));
    }

    pub fn needs_majority(self) -> bool {
        self.majority_since.is_some()
    }

    pub fn in_force(self) -> SyncWait {
        SyncWait { quorum: self.quorum_since.is_some(), slots: self.slots_since.is_some() }
    }
}

/// How far the log is known to be flushed on the standbys that consumers wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confirmed {
    pub by_quorum: Lsn,
    pub by_slots: Lsn,
    /// In a group, this is Raft's commit index.
    #[serde(default)]
    pub by_majority: Lsn,
}

impl Confirmed {
    pub fn up_to(self, limit: Lsn) -> Confirmed {
        Confirmed {
            by_quorum: self.by_quorum.min(limit),
            by_slots: self.by_slots.min(limit),
            by_majority: self.by_majority.min(limit),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Release {
    config: SyncConfig,
    confirmed: Confirmed,
}

impl Release {
    pub fn new(config: SyncConfig, confirmed: Confirmed) -> Release {
        Release { config, confirmed }
    }

    /// How much of the log up to `applied` a consumer may read. Log from before a wait came into
    /// force needs no confirmation.
    pub fn released(&self, applied: Lsn, wait: SyncWait) -> Lsn {
        let mut released = applied.min(self.committed());
        if let Some(since) = self.config.quorum_since.filter(|_| wait.quorum) {
            released = released.min(since.max(self.confirmed.by_quorum));
        }
        if let Some(since) = self.config.slots_since.filter(|_| wait.slots) {
            released = released.min(since.max(self.confirmed.by_slots));
        }
        released
    }

    /// How far no election can cut the log. Outside a group there is no such limit.
    pub fn committed(&self) -> Lsn {
        self.config.majority_since.map_or(Lsn::MAX, |since| since.max(self.confirmed.by_majority))
    }

    pub fn config(&self) -> SyncConfig {
        self.config
    }

    pub fn set_config(&mut self, config: SyncConfig) {
        self.config = config;
    }

    pub fn confirmed(&self) -> Confirmed {
        self.confirmed
    }

    /// Raises the confirmed positions. Returns whether either has moved.
    pub fn confirm(&mut self, reported: Confirmed) -> bool {
        let before = self.confirmed;
        self.confirmed.by_quorum = before.by_quorum.max(reported.by_quorum);
        self.confirmed.by_slots = before.by_slots.max(reported.by_slots);
        self.confirmed.by_majority = before.by_majority.max(reported.by_majority);
        self.confirmed != before
    }

    /// Lowers the confirmed positions to a fork. Standbys confirmed any later positions on the old
    /// timeline, where they meant other records.
    pub fn fork_at(&mut self, fork: Lsn) {
        self.confirmed = self.confirmed.up_to(fork);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOTH: SyncWait = SyncWait { quorum: true, slots: true };
    const APPLIED: Lsn = Lsn(900);

    fn waiting_from(position: u64, wait: SyncWait) -> Release {
        let mut config = SyncConfig::default();
        config.set(wait, Lsn(position));
        Release::new(config, Confirmed::default())
    }

    fn confirmed(by_quorum: u64, by_slots: u64) -> Confirmed {
        Confirmed { by_quorum: Lsn(by_quorum), by_slots: Lsn(by_slots), by_majority: Lsn::ZERO }
    }

    #[test]
    fn log_is_held_back_only_from_where_the_wait_began() {
        assert_eq!(Release::default().released(APPLIED, BOTH), APPLIED);
        let mut release = waiting_from(100, SyncWait::QUORUM);
        assert_eq!(release.released(APPLIED, BOTH), Lsn(100));
        assert!(release.confirm(confirmed(2000, 0)));
        assert_eq!(release.released(APPLIED, BOTH), APPLIED);
    }

    #[test]
    fn a_consumer_gets_what_the_slowest_of_its_standbys_has_and_a_late_report_takes_none_back() {
        let mut release = waiting_from(100, BOTH);
        release.confirm(confirmed(500, 300));
        assert!(!release.confirm(confirmed(400, 200)));
        let waits = [BOTH, SyncWait::QUORUM, SyncWait::NONE];
        assert_eq!(waits.map(|wait| release.released(APPLIED, wait).0), [300, 500, 900]);
    }

    #[test]
    fn in_a_group_every_consumer_waits_for_the_majority_even_one_that_commits_wait_for() {
        let mut config = SyncConfig::default();
        config.set_majority(true, Lsn(100));
        let mut release = Release::new(config, Confirmed::default());
        assert_eq!(release.released(APPLIED, SyncWait::NONE), Lsn(100));
        release.confirm(Confirmed { by_majority: Lsn(400), ..confirmed(800, 800) });
        assert_eq!(release.released(APPLIED, BOTH), Lsn(400));
    }

    #[test]
    fn a_second_kind_of_wait_does_not_release_what_the_first_holds_back() {
        let mut release = waiting_from(100, SyncWait::QUORUM);
        let mut config = release.config();
        config.set(BOTH, Lsn(800));
        release.set_config(config);
        assert_eq!(release.released(APPLIED, BOTH), Lsn(100));
    }

    #[test]
    fn what_was_confirmed_beyond_a_fork_releases_nothing_of_the_new_timeline() {
        let mut release = waiting_from(100, SyncWait::QUORUM);
        release.confirm(confirmed(800, 0));
        release.fork_at(Lsn(600));
        assert_eq!(release.released(APPLIED, BOTH), Lsn(600));
    }
}
