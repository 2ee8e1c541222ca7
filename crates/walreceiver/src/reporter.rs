//! Decides when to report to the upstream, and when it has timed out. This module does no I/O and
//! reads no clock.

use std::time::{Duration, Instant};

use wakeline_engine::Feedback;
use wakeline_types::Lsn;

/// The shortest interval between reports that nothing upstream is waiting for.
const SPACING: Duration = Duration::from_millis(50);

/// The positions and the feedback that a standby reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StandbyReply {
    pub flushed: Lsn,
    pub replayed: Lsn,
    pub feedback: Feedback,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub status_interval: Option<Duration>,
    pub timeout: Option<Duration>,
    /// Whether commits upstream may be waiting for this standby's replay position.
    pub awaited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Due {
    pub status: bool,
    pub ask_for_reply: bool,
    pub feedback: bool,
    pub timed_out: bool,
    /// When to poll again, if nothing happens before then.
    pub next: Option<Instant>,
}

pub(crate) struct Reporter {
    /// What was last reported. It is `None` before the first poll, which reports everything.
    reported: Option<StandbyReply>,
    last_status: Instant,
    last_feedback: Instant,
    last_heard: Instant,
    reply_owed: bool,
    pinged: bool,
}

impl Reporter {
    pub fn new(now: Instant) -> Reporter {
        Reporter {
            reported: None,
            last_status: now,
            last_feedback: now,
            last_heard: now,
            reply_owed: false,
            pinged: false,
        }
    }

    pub fn heard(&mut self, now: Instant, reply_requested: bool) {
        self.last_heard = now;
        self.pinged = false;
        self.reply_owed |= reply_requested;
    }

    /// The time until which a replay position that nothing waits for would not be reported anyway.
    pub fn busy_until(&self, now: Instant) -> Option<Instant> {
        Some(self.last_status.min(self.last_feedback) + SPACING).filter(|until| now < *until)
    }

    /// Returns which messages are due, and assumes that the caller sends them.
    pub fn poll(&mut self, now: Instant, reply: StandbyReply, timing: Timing) -> Due {
        let first = self.reported.is_none();
        let reported = self.reported.get_or_insert(reply);
        let mut next = None::<Instant>;
        let mut reached = |at: Instant| {
            if at > now {
                next = next.into_iter().chain([at]).min();
            }
            at <= now
        };
        let timed_out = timing.timeout.is_some_and(|timeout| reached(self.last_heard + timeout));
        let ask_for_reply = !self.pinged
            && timing.timeout.is_some_and(|timeout| reached(self.last_heard + timeout / 2));
        let status = first
            || ask_for_reply
            || self.reply_owed
            || reply.flushed != reported.flushed
            || reply.replayed != reported.replayed
                && (timing.awaited || reached(self.last_status + SPACING))
            || timing.status_interval.is_some_and(|interval| reached(self.last_status + interval));
        // A new or older hold protects nothing until the upstream knows of it, and a new
        // reservation has a waiter. Both are sent at once.
        let ours = reply.feedback;
        let theirs = reported.feedback;
        let urgent =
            ours.holds.and(theirs.holds) != theirs.holds || ours.reservation > theirs.reservation;
        let feedback = first || urgent || ours != theirs && reached(self.last_feedback + SPACING);

        if status {
            reported.flushed = reply.flushed;
            reported.replayed = reply.replayed;
            self.last_status = now;
            self.reply_owed = false;
            if let Some(interval) = timing.status_interval {
                // Called only to bring `next` forward to the next periodic status.
                reached(now + interval);
            }
        }
        if feedback {
            reported.feedback = ours;
            self.last_feedback = now;
        }
        self.pinged |= ask_for_reply;
        Due { status, ask_for_reply, feedback, timed_out, next }
    }
}

#[cfg(test)]
mod tests {
    use wakeline_feedback::{Holds, Ticket};
    use wakeline_types::CommitNo;

    use super::*;

    const UNTIMED: Timing = Timing { status_interval: None, timeout: None, awaited: false };

    fn holding(xmin: u64, reservation: Option<Ticket>) -> StandbyReply {
        StandbyReply {
            feedback: Feedback { holds: Holds::snapshot(Some(CommitNo(xmin))), reservation },
            ..StandbyReply::default()
        }
    }

    #[test]
    fn letting_go_is_coalesced_but_new_needs_and_requests_go_at_once() {
        let start = Instant::now();
        let mut reporter = Reporter::new(start);
        assert!(reporter.poll(start, holding(10, None), UNTIMED).feedback);
        let later = Due { next: Some(start + SPACING), ..Due::default() };
        assert_eq!(reporter.poll(start, holding(11, None), UNTIMED), later);
        assert!(reporter.poll(start, holding(9, None), UNTIMED).feedback);
        assert!(reporter.poll(start, holding(9, Some(Ticket(1))), UNTIMED).feedback);
        assert_eq!(reporter.poll(start, holding(9, Some(Ticket(1))), UNTIMED), Due::default());
        assert!(
            Reporter::new(start).poll(start, holding(9, Some(Ticket(1))), UNTIMED).feedback,
            "a new connection asks again"
        );
    }

    #[test]
    fn a_silent_upstream_is_asked_once_and_then_given_up() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut reporter = Reporter::new(start);
        let timing = Timing { timeout: Some(60 * second), ..UNTIMED };
        let due = [0, 30, 31, 60]
            .map(|at| reporter.poll(start + at * second, StandbyReply::default(), timing));
        assert_eq!(
            due.map(|due| (due.ask_for_reply, due.timed_out)),
            [(false, false), (true, false), (false, false), (false, true)]
        );
        assert_eq!(due[0].next, Some(start + 30 * second));
    }
}
