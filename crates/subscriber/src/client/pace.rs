//! Decides when to let the socket's buffer fill before reading it.
//!
//! PostgreSQL sends each row with a separate system call. If the reader is waiting on the socket,
//! each call also has to wake it, which halves the publisher's rate.

use std::time::{Duration, Instant};

/// The length of a nap, which is the most that pacing adds to a change's latency.
const NAP: Duration = Duration::from_millis(1);
/// Below this rate, about 25,000 short rows a second, data is read as soon as it arrives.
const BUSY_BYTES_A_NAP: u128 = 4 << 10;

#[derive(Clone)]
pub(super) struct Pace {
    since: Instant,
    bytes: u128,
}

impl Pace {
    pub fn new(now: Instant) -> Pace {
        Pace { since: now, bytes: 0 }
    }

    pub fn received(&mut self, bytes: usize) {
        self.bytes += bytes as u128;
    }

    /// Called when there is nothing left to read. Returns the end of the nap, if one is worthwhile.
    pub fn nap(&mut self, now: Instant) -> Option<Instant> {
        let span = Some(now - self.since).filter(|span| *span >= NAP)?;
        let bytes = std::mem::replace(self, Pace::new(now)).bytes;
        (bytes * NAP.as_nanos() >= BUSY_BYTES_A_NAP * span.as_nanos()).then_some(now + NAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_flow_that_is_fast_and_still_going_is_left_to_gather() {
        let start = Instant::now();
        let mut pace = Pace::new(start);
        let mut naps_after = |bytes, naps| {
            pace.received(bytes);
            pace.nap(start + naps * NAP).is_some()
        };
        assert!(!naps_after(100_000, 1000), "one large transaction after a quiet time");
        assert!(naps_after(5000, 1001));
        assert!(naps_after(5000, 1002));
        assert!(!naps_after(0, 1003));
    }
}
