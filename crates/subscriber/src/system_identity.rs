//! Identifies the log that a publisher's positions refer to, and compares two such logs.
//!
//! A position alone is ambiguous, because every cluster and every timeline counts through the same
//! numbers. This module does no I/O.

use wakeline_catalog::OriginLog;
use wakeline_pgclient::malformed;
use wakeline_timeline::{History, LogMatch};
use wakeline_types::{Lsn, Result, SystemId, TimelineId};

/// A cluster's system identifier, and the history of one of its timelines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SystemIdentity {
    pub system: SystemId,
    pub history: History,
}

/// The reason why a publisher's log does not continue what a subscription has applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Divergence {
    OtherCluster,
    /// The publisher is on an earlier timeline, which shares the log only up to `fork`.
    OlderTimeline {
        fork: Lsn,
    },
    /// The publisher's history forks from the subscription's at `fork`, before the position that
    /// the subscription has reached.
    LostBranch {
        fork: Lsn,
    },
}

impl SystemIdentity {
    /// Parses a PostgreSQL or Wakeline timeline history file. `file` is empty if there is none.
    ///
    /// PostgreSQL's files need normalising. The ancestry may begin after timeline 1 if the log was
    /// reset, and a point-in-time recovery may fork before an earlier fork, which it then replaces.
    pub(crate) fn from_file(
        system: SystemId,
        timeline: TimelineId,
        file: &str,
    ) -> Result<SystemIdentity> {
        let invalid = || malformed(format_args!("an invalid history for timeline {timeline}"));
        let is_entry = |line: &&str| !line.is_empty() && !line.starts_with('#');
        let mut lines = Vec::new();
        let mut oldest = timeline;
        let mut earliest_fork = Lsn::MAX;
        for line in file.lines().map(str::trim).filter(is_entry).rev() {
            let mut fields = line.splitn(3, '\t');
            let parent = fields.next().and_then(|text| text.parse().ok()).ok_or_else(invalid)?;
            let position = fields.next().and_then(|text| text.parse().ok()).ok_or_else(invalid)?;
            oldest = TimelineId(parent);
            earliest_fork = earliest_fork.min(position);
            lines.push(format!("{oldest}\t{earliest_fork}\t{}", fields.next().unwrap_or_default()));
        }
        if oldest != TimelineId::FIRST {
            lines.push(format!("{}\t{}\tunknown", TimelineId::FIRST, Lsn::ZERO));
        }
        lines.reverse();
        let history = History::parse(timeline, &lines.join("\n")).map_err(|_| invalid())?;
        Ok(SystemIdentity { system, history })
    }

    pub(crate) fn from_stored(log: &OriginLog) -> Result<SystemIdentity> {
        Ok(SystemIdentity {
            system: log.system,
            history: History::parse(log.timeline, &log.history)?,
        })
    }

    pub(crate) fn to_stored(&self) -> OriginLog {
        OriginLog {
            system: self.system,
            timeline: self.timeline(),
            history: self.history.to_string(),
            is_overridden: false,
        }
    }

    pub(crate) fn timeline(&self) -> TimelineId {
        self.history.timeline()
    }

    /// Returns `None` if `publisher` continues this log from `position`.
    pub(crate) fn divergence(
        &self,
        position: Lsn,
        publisher: &SystemIdentity,
    ) -> Option<Divergence> {
        if publisher.system != self.system {
            return Some(Divergence::OtherCluster);
        }
        match self.history.compare(position, &publisher.history) {
            LogMatch::Follows => None,
            LogMatch::Parted(fork) => (fork < position).then_some(Divergence::LostBranch { fork }),
            LogMatch::Newer => {
                let fork = match publisher.history.compare(Lsn::MAX, &self.history) {
                    LogMatch::Parted(fork) => fork,
                    LogMatch::Follows | LogMatch::Newer => position,
                };
                Some(Divergence::OlderTimeline { fork })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Divergence::*;
    use super::*;

    fn identity(timeline: u32, file: &str) -> SystemIdentity {
        let read = SystemIdentity::from_file(SystemId(7), TimelineId(timeline), file).unwrap();
        assert_eq!(SystemIdentity::from_stored(&read.to_stored()).unwrap(), read);
        read
    }

    #[test]
    fn a_position_carries_over_only_to_a_history_that_has_it() {
        let first = identity(1, "");
        let second = identity(2, "1\t0/100\tpromoted, id 1\n");
        let twin = identity(2, "1\t0/100\tpromoted, id 2\n");
        let fork = Lsn(0x100);
        assert_eq!(first.divergence(fork, &second), None);
        assert_eq!(first.divergence(fork + 1, &second), Some(LostBranch { fork }));
        assert_eq!(second.divergence(fork + 1, &second), None);
        assert_eq!(second.divergence(fork, &twin), None);
        assert_eq!(second.divergence(fork + 1, &twin), Some(LostBranch { fork }));
        assert_eq!(second.divergence(Lsn(1), &first), Some(OlderTimeline { fork }));
        let stranger = SystemIdentity { system: SystemId(8), ..first.clone() };
        assert_eq!(first.divergence(Lsn(1), &stranger), Some(OtherCluster));
    }

    #[test]
    fn postgresql_may_lack_ancestors_and_may_fork_before_a_fork() {
        let reset = identity(5, "");
        let promoted = identity(6, "\n5\t0/100\tno recovery target\n");
        assert_eq!(reset.divergence(Lsn(0x100), &promoted), None);
        assert_eq!(reset.divergence(Lsn(0x101), &promoted), Some(LostBranch { fork: Lsn(0x100) }));

        let second = identity(2, "1\t0/500\tno recovery target\n");
        let recovered = identity(3, "1\t0/500\tno recovery target\n\n2\t0/300\tbefore LSN\n");
        assert_eq!(second.divergence(Lsn(0x300), &recovered), None);
        assert_eq!(
            second.divergence(Lsn(0x400), &recovered),
            Some(LostBranch { fork: Lsn(0x300) })
        );
    }

    #[test]
    fn a_history_that_makes_no_sense_is_the_servers_fault() {
        for file in ["nonsense", "1\tfar\tx", "3\t0/1\tx", "1\t0/1\tx\n1\t0/2\tx"] {
            let error = SystemIdentity::from_file(SystemId(7), TimelineId(3), file).unwrap_err();
            assert_eq!(error.code.as_str(), "08P01", "{file}");
        }
    }
}
