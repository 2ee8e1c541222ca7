//! The timers of an election, and how long each runs.

use std::ops::RangeInclusive;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Timer {
    /// A primary sends its next heartbeats.
    Heartbeat,
    /// A primary checks that it has heard from a majority.
    CheckMajority,
    /// A member gives up waiting for its primary, or for the outcome of an election.
    Suspicion,
    /// A member that knows its primary to be gone stands, after this many others have had a turn.
    Turn(usize),
    /// A member stands again after a refusal.
    Retry,
}

/// Every length is a fraction of `election_timeout`, so one setting suits distant nodes.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub election_timeout: Duration,
}

impl Timing {
    /// The caller picks a length in this range at random, so that members seldom stand together.
    /// The comments give the lengths at the default timeout of 500 ms.
    pub fn range(self, timer: Timer) -> RangeInclusive<Duration> {
        let percent = |share: u32| self.election_timeout * share / 100;
        let exactly = |length| length..=length;
        match timer {
            // 100 ms.
            Timer::Heartbeat => exactly(percent(20)),
            // 1 s.
            Timer::CheckMajority => exactly(percent(200)),
            // 500 ms to 1 s.
            Timer::Suspicion => percent(100)..=percent(200),
            // Turns are 30 ms apart. The first 5 ms let the others notice the failure too.
            Timer::Turn(earlier) => exactly(percent(1 + 6 * earlier as u32)),
            // 20 to 100 ms.
            Timer::Retry => percent(4)..=percent(20),
        }
    }
}
