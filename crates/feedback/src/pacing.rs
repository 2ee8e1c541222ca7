//! How often the leader of a busy group sends log to a member that its commits are not waiting for.
//!
//! A commit needs only the quickest majority, but each message costs the leader a system call and the member a
//! sync. A member whose report comes too late to count is therefore sent its next log after a pause, as one
//! message. That message races with the others' again, so a member that has become quicker takes their place.

use std::time::Duration;

use wakeline_types::Lsn;

/// This is the most that a paused member lags, and that a commit waits for it if a quicker member stalls.
const PAUSE: Duration = Duration::from_millis(5);
/// A member that lacks this much log is catching up, and its messages are large enough already.
const CATCHING_UP_BYTES: u64 = 64 << 10;

/// What the leader knows when a member's report arrives, before it counts that report.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// How far a majority has flushed the log.
    pub committed: Lsn,
    /// The end of the last commit that found many others waiting.
    pub last_crowded: Lsn,
}

/// The pace of the stream to one member.
#[derive(Debug, Default)]
pub struct Pacing {
    reported: Lsn,
    is_pause_due: bool,
}

impl Pacing {
    /// Notes that the member has flushed the log up to `flushed`.
    pub fn note_report(&mut self, flushed: Lsn, leader: Progress) {
        if flushed > self.reported {
            let is_late = flushed <= leader.committed;
            self.is_pause_due = is_late && leader.last_crowded > self.reported;
            self.reported = flushed;
        }
    }

    /// Returns how long to wait before sending more, if at all. A report leads to at most one pause.
    pub fn take_pause(&mut self, unsent_bytes: u64) -> Option<Duration> {
        let is_due = std::mem::take(&mut self.is_pause_due);
        (is_due && unsent_bytes < CATCHING_UP_BYTES).then_some(PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(committed: u64) -> Progress {
        Progress { committed: Lsn(committed), last_crowded: Lsn(committed) }
    }

    #[test]
    fn a_late_report_leads_to_one_pause() {
        let mut pacing = Pacing::default();
        pacing.note_report(Lsn(10), busy(10));
        assert_eq!([pacing.take_pause(0), pacing.take_pause(0)], [Some(PAUSE), None]);
    }

    #[test]
    fn a_member_whose_report_counts_is_not_paused_even_when_it_repeats_that_report() {
        let mut pacing = Pacing::default();
        pacing.note_report(Lsn(10), busy(10));
        pacing.note_report(Lsn(20), busy(10));
        pacing.note_report(Lsn(20), busy(20));
        assert_eq!(pacing.take_pause(0), None);
    }

    #[test]
    fn a_member_is_not_paused_once_the_group_is_quiet() {
        let mut pacing = Pacing::default();
        pacing.note_report(Lsn(10), busy(10));
        pacing.note_report(Lsn(20), Progress { committed: Lsn(20), last_crowded: Lsn(10) });
        assert_eq!(pacing.take_pause(0), None);
    }

    #[test]
    fn a_member_that_is_catching_up_is_not_paused() {
        let mut pacing = Pacing::default();
        pacing.note_report(Lsn(10), busy(1 << 20));
        assert_eq!(pacing.take_pause(CATCHING_UP_BYTES), None);
    }
}
