//! The growing pauses between attempts at something that keeps failing.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// An exponential back-off without an end. It has no jitter and never sleeps itself, so that the
/// simulator stays in charge of chance and time.
///
/// Each call names the longest pause, because that is often a setting which a reload can change.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    policy: ExponentialBuilder,
    /// How many times the pause has grown.
    step: usize,
}

impl Backoff {
    /// For a client that polls. A server that has just been started is ready in milliseconds.
    pub const QUICK: Backoff = Backoff::new(Duration::from_millis(10), 1.25);

    pub const fn new(first: Duration, factor: f32) -> Backoff {
        let policy = ExponentialBuilder::new().with_min_delay(first).with_factor(factor);
        Backoff { policy: policy.without_max_times(), step: 0 }
    }

    /// The pause that [`next_pause`](Self::next_pause) would return.
    pub fn peek(&self, longest: Duration) -> Duration {
        self.policy.with_max_delay(longest).build().nth(self.step).unwrap_or(longest)
    }

    pub fn next_pause(&mut self, longest: Duration) -> Duration {
        let pause = self.peek(longest);
        if pause < longest {
            self.step += 1;
        }
        pause
    }

    pub fn reset(&mut self) {
        self.step = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_grows_to_a_limit_that_may_change() {
        let mut backoff = Backoff::new(Duration::from_secs(1), 2.0);
        let mut pause = |longest| backoff.next_pause(Duration::from_secs(longest)).as_secs();
        assert_eq!([5, 5, 5, 5, 5, 3, 60, 60].map(&mut pause), [1, 2, 4, 5, 5, 3, 8, 16]);
        backoff.reset();
        assert_eq!(backoff.peek(Duration::MAX), Duration::from_secs(1));
    }
}
