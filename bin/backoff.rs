//! The pauses between attempts to reach a server.

use std::time::Duration;

/// Short at first, since a server that has just been started is ready in milliseconds.
const FIRST_PAUSE: Duration = Duration::from_millis(10);

pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Backoff {
        Backoff { next: FIRST_PAUSE, longest }
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause + pause / 4).min(self.longest);
        pause
    }

    pub fn reset(&mut self) {
        self.next = FIRST_PAUSE;
    }
}
