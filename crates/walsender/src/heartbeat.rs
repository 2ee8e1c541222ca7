//! Decides when to send a keepalive, and when a silent client has timed out. This module does no
//! I/O and reads no clock.

use std::time::{Duration, Instant};

use wakeline_types::Lsn;

/// Keepalives that only report progress are at least this far apart, so that a stream which
/// filters out a busy log is not mostly keepalives.
const PROGRESS_SPACING: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Beat {
    Keepalive { reply_requested: bool },
    TimedOut,
}

pub(crate) struct Heartbeat {
    last_heard: Instant,
    pinged: bool,
    /// Whether a keepalive is due because the client asked for one, or the stream has just begun.
    owed: bool,
    last_sent: Instant,
    /// The newest position that the client has been told.
    known: Lsn,
}

impl Heartbeat {
    pub fn new(now: Instant) -> Heartbeat {
        Heartbeat { last_heard: now, pinged: false, owed: true, last_sent: now, known: Lsn::ZERO }
    }

    pub fn heard(&mut self, now: Instant, reply_requested: bool) {
        self.last_heard = now;
        self.pinged = false;
        self.owed |= reply_requested;
    }

    /// Returns what is due at `now`. `position` is reported if the client has not been told it yet.
    pub fn poll(&mut self, now: Instant, timeout: Option<Duration>, position: Lsn) -> Option<Beat> {
        let silent_for =
            |share: u32| timeout.is_some_and(|timeout| now >= self.last_heard + timeout / share);
        if silent_for(1) {
            return Some(Beat::TimedOut);
        }
        let reply_requested = !self.pinged && silent_for(2);
        let progress = position > self.known && now >= self.last_sent + PROGRESS_SPACING;
        if !(std::mem::take(&mut self.owed) || reply_requested || progress) {
            return None;
        }
        self.pinged |= reply_requested;
        self.last_sent = now;
        self.known = self.known.max(position);
        Some(Beat::Keepalive { reply_requested })
    }

    /// The time at which [`poll`](Self::poll) will next return something.
    pub fn deadline(&self, timeout: Option<Duration>, position: Lsn) -> Option<Instant> {
        let silence = timeout
            .map(|timeout| self.last_heard + if self.pinged { timeout } else { timeout / 2 });
        silence
            .into_iter()
            .chain((position > self.known).then(|| self.last_sent + PROGRESS_SPACING))
            .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Option<Beat> = Some(Beat::Keepalive { reply_requested: false });

    #[test]
    fn a_silent_client_is_asked_once_at_half_time_and_then_given_up() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut heartbeat = Heartbeat::new(start);
        let beats = [0, 29, 30, 31, 60]
            .map(|at| heartbeat.poll(start + at * second, Some(60 * second), Lsn(5)));
        assert_eq!(
            beats,
            [
                PLAIN,
                None,
                Some(Beat::Keepalive { reply_requested: true }),
                None,
                Some(Beat::TimedOut)
            ]
        );
    }

    #[test]
    fn progress_is_reported_once_and_never_left_unreported() {
        let start = Instant::now();
        let mut heartbeat = Heartbeat::new(start);
        assert_eq!(heartbeat.poll(start, None, Lsn(5)), PLAIN);
        assert_eq!(heartbeat.poll(start, None, Lsn(9)), None);
        let due = heartbeat.deadline(None, Lsn(9)).unwrap();
        assert_eq!(heartbeat.poll(due, None, Lsn(9)), PLAIN);
        assert_eq!(heartbeat.deadline(None, Lsn(9)), None);
    }
}
