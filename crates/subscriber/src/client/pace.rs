//! When to let the socket fill before reading it.
//!
//! PostgreSQL sends each row with a system call of its own. A reader that waits on the socket makes
//! each of those wake it too, which halves the publisher's rate.

use std::time::{Duration, Instant};

/// The most that this adds to a change's delay.
const NAP: Duration = Duration::from_millis(1);
/// A slower flow is read as it comes: about 25,000 short rows a second.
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

    /// With nothing left to read: until when to ignore the socket, if at all.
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
