//! The log that a standby keeps for its siblings, which are the other standbys of its cluster. If
//! this standby is promoted, they will ask it for the log that they lack. This module reads no
//! clock and does no I/O.

use std::time::{Duration, Instant};

use wakeline_types::Lsn;

/// How long a promoted node goes on keeping log for siblings that have not connected to it.
const RECONNECTION_TIME: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Siblings {
    /// The oldest log that any sibling lacks, as the upstream last reported it.
    need: Option<Lsn>,
    /// After a start or a promotion, the time at which `need` lapses.
    lapses_at: Option<Instant>,
    /// The oldest log that this node's own standbys lack.
    own_standbys_need: Option<Lsn>,
}

impl Siblings {
    /// Returns whether the need has changed.
    pub fn note_upstream_report(&mut self, need: Option<Lsn>) -> bool {
        self.lapses_at = None;
        std::mem::replace(&mut self.need, need) != need
    }

    /// Returns whether the need has changed.
    pub fn note_own_standbys(&mut self, need: Option<Lsn>) -> bool {
        std::mem::replace(&mut self.own_standbys_need, need) != need
    }

    /// Notes that this node has started as a member of a group. What its siblings lack was not saved,
    /// so it keeps all its log, from `oldest` on, until a primary reports again.
    pub fn note_start(&mut self, oldest: Lsn, now: Instant) {
        self.need = Some(oldest);
        self.lapses_at = Some(now + RECONNECTION_TIME);
    }

    /// Notes that this node was promoted. Every sibling needs the log from the fork on, and so does
    /// the old primary.
    pub fn note_promotion(&mut self, fork: Lsn, now: Instant) {
        self.need = Some(self.need.map_or(fork, |need| need.min(fork)));
        self.lapses_at = Some(now + RECONNECTION_TIME);
    }

    pub fn may_be_reconnecting(&self, now: Instant) -> bool {
        self.lapses_at.is_some_and(|lapses_at| now < lapses_at)
    }

    /// The oldest log that this node keeps for its siblings.
    pub fn need(&self, now: Instant) -> Option<Lsn> {
        self.need.filter(|_| self.lapses_at.is_none_or(|lapses_at| now < lapses_at))
    }

    /// The oldest log that this node tells its own standbys to keep for their siblings.
    pub fn to_report(&self, now: Instant) -> Option<Lsn> {
        self.need(now).into_iter().chain(self.own_standbys_need).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_that_starts_keeps_all_its_log_until_it_is_told_what_is_needed() {
        let mut siblings = Siblings::default();
        let now = Instant::now();
        siblings.note_start(Lsn(100), now);
        assert_eq!(siblings.need(now), Some(Lsn(100)));
        siblings.note_upstream_report(Some(Lsn(300)));
        assert_eq!(siblings.need(now + RECONNECTION_TIME), Some(Lsn(300)));
    }

    #[test]
    fn a_promoted_node_keeps_log_for_a_minute_and_then_only_for_those_that_have_connected() {
        let mut siblings = Siblings::default();
        let start = Instant::now();
        assert!(siblings.note_upstream_report(Some(Lsn(300))));
        siblings.note_promotion(Lsn(500), start);
        siblings.note_own_standbys(Some(Lsn(400)));
        assert!(siblings.may_be_reconnecting(start));
        assert_eq!(siblings.to_report(start), Some(Lsn(300)));

        let later = start + RECONNECTION_TIME;
        assert!(!siblings.may_be_reconnecting(later));
        assert_eq!((siblings.need(later), siblings.to_report(later)), (None, Some(Lsn(400))));
    }
}
