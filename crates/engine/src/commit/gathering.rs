//! Whether the flusher waits a moment for more commits.
//!
//! A flush that standbys confirm costs every node a sync and several wake-ups, however few commits it has.
//! Clients that commit one transaction after another are back soon after their answers, so it pays to wait
//! until most of them are. Other clients do not come in time, and the flusher then stops waiting for a while.

use std::time::{Duration, Instant};

use wakeline_types::world;

use super::queue::{Counts, Ticket};

/// With fewer commits under way than this, a flush never waits.
const COMMITS_MIN: usize = 5;
/// A wait lasts for at most this many times the usual length of a flush with its confirmation.
const ROUND_TRIPS_MAX: u32 = 2;
const WAIT_MAX: Duration = Duration::from_millis(1);
/// The most flushes that go without a wait, after waits have failed again and again.
const PAUSE_MAX: u32 = 256;

#[derive(Default)]
pub(super) struct Gathering {
    /// The most commits that were waiting at once since the last flush was planned.
    most_waiting: usize,
    /// How many commits the flusher is waiting for, if it is.
    wanted: Option<usize>,
    /// How many more flushes go without a wait.
    pause: u32,
    /// The length of the next pause. A failed wait lengthens it as much as five good ones shorten it.
    next_pause: u32,
    round_trip: Duration,
    /// The last commit of the flush that is being timed, and when that flush began.
    timed: Option<(Ticket, Instant)>,
}

/// Whether so many commits are under way that throughput matters more than the latency of each.
pub(super) fn is_crowd(commits: usize) -> bool {
    commits >= world::threshold(COMMITS_MIN)
}

impl Gathering {
    /// Notes that a commit has joined the queue. Returns whether that ends the flusher's wait.
    pub fn note_commit(&mut self, counts: Counts) -> bool {
        self.most_waiting = self.most_waiting.max(counts.waiting);
        let is_enough = self.wanted.take_if(|wanted| counts.unflushed >= *wanted).is_some();
        if is_enough {
            self.next_pause = self.next_pause * 3 / 4;
        }
        is_enough
    }

    /// Returns for how long at most the next flush waits, if it does.
    pub fn plan(&mut self, counts: Counts) -> Option<Duration> {
        let clients = std::mem::replace(&mut self.most_waiting, counts.waiting);
        if self.pause > 0 {
            self.pause -= 1;
            return None;
        }
        // The slowest quarter are not waited for.
        let wanted = clients - clients / 4;
        let is_worthwhile = is_crowd(clients) && (1..wanted).contains(&counts.unflushed);
        self.wanted = is_worthwhile.then_some(wanted);
        is_worthwhile.then(|| (self.round_trip * ROUND_TRIPS_MAX).min(WAIT_MAX))
    }

    pub fn is_waiting(&self) -> bool {
        self.wanted.is_some()
    }

    /// Notes that a flush of the commits up to `last` begins. A wait that is still going on has failed.
    pub fn note_flush(&mut self, last: Ticket, now: Instant) {
        if self.wanted.take().is_some() {
            self.pause = self.next_pause;
            self.next_pause = (self.next_pause * 4).clamp(1, PAUSE_MAX);
        }
        self.timed.get_or_insert((last, now));
    }

    /// Notes that the commits before `oldest_waiting` have been answered, or with `None` that all have.
    pub fn note_answers(&mut self, oldest_waiting: Option<Ticket>, now: impl FnOnce() -> Instant) {
        let is_answered =
            |(last, _): &mut (Ticket, _)| oldest_waiting.is_none_or(|oldest| *last < oldest);
        if let Some((_, began)) = self.timed.take_if(is_answered) {
            self.round_trip = (self.round_trip * 3 + (now() - began).min(WAIT_MAX)) / 4;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(waiting: usize, unflushed: usize) -> Counts {
        Counts { waiting, unflushed }
    }

    /// Plans the flush of one commit, after sixteen were waiting at once.
    fn plan_after_a_crowd(gathering: &mut Gathering) -> Option<Duration> {
        gathering.note_commit(counts(16, 0));
        gathering.plan(counts(1, 1))
    }

    #[test]
    fn a_flush_waits_for_three_quarters_of_the_recent_clients() {
        let mut gathering = Gathering::default();
        assert!(plan_after_a_crowd(&mut gathering).is_some());
        assert!(!gathering.note_commit(counts(11, 11)));
        assert!(gathering.note_commit(counts(12, 12)));
        assert!(!gathering.is_waiting());
    }

    #[test]
    fn a_few_clients_are_never_waited_for() {
        let mut gathering = Gathering::default();
        gathering.note_commit(counts(COMMITS_MIN - 1, 0));
        assert_eq!(gathering.plan(counts(1, 1)), None);
    }

    #[test]
    fn a_wait_is_as_long_as_two_round_trips_but_never_long() {
        let start = Instant::now();
        for (round_trip, expected) in [(100, 200), (50_000, 1000)] {
            let mut gathering = Gathering::default();
            for _ in 0..50 {
                gathering.note_flush(Ticket::default(), start);
                gathering.note_answers(None, || start + Duration::from_micros(round_trip));
            }
            let wait = plan_after_a_crowd(&mut gathering).unwrap();
            assert!(wait.as_micros().abs_diff(expected) <= 1, "{wait:?}");
        }
    }

    #[test]
    fn clients_that_never_come_in_time_delay_under_one_flush_in_a_hundred() {
        let mut gathering = Gathering::default();
        let mut delayed = 0;
        for _ in 0..10_000 {
            delayed += usize::from(plan_after_a_crowd(&mut gathering).is_some());
            gathering.note_flush(Ticket::default(), Instant::now());
        }
        assert!((1..100).contains(&delayed), "{delayed}");
    }
}
