//! When to report to the upstream, and when to give it up. State and time go in, decisions come out.

use std::time::{Duration, Instant};

use wakeline_engine::Feedback;
use wakeline_types::Lsn;

/// News that nobody upstream waits for is sent at most this often.
const SPACING: Duration = Duration::from_millis(50);

/// What there is to report.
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
    /// Commits upstream may be waiting to hear of replay.
    pub awaited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Due {
    pub status: bool,
    pub ask_for_reply: bool,
    pub feedback: bool,
    pub timed_out: bool,
    /// When to look again, if nothing happens before.
    pub next: Option<Instant>,
}

pub(crate) struct Reporter {
    /// `None` until the first report, which says everything.
    told: Option<StandbyReply>,
    last_status: Instant,
    last_feedback: Instant,
    last_heard: Instant,
    reply_owed: bool,
    pinged: bool,
}

impl Reporter {
    pub fn new(now: Instant) -> Reporter {
        Reporter {
            told: None,
            last_status: now,
            last_feedback: now,
            last_heard: now,
            reply_owed: false,
            pinged: false,
        }
    }

    pub fn heard(&mut self, now: Instant, reply_requested: bool) {
        (self.last_heard, self.pinged) = (now, false);
        self.reply_owed |= reply_requested;
    }

    /// Until when a report of replay that nobody awaits would be held back anyway.
    pub fn busy_until(&self, now: Instant) -> Option<Instant> {
        Some(self.last_status.min(self.last_feedback) + SPACING).filter(|until| now < *until)
    }

    /// The caller sends what this says is due.
    pub fn poll(&mut self, now: Instant, reply: StandbyReply, timing: Timing) -> Due {
        let first = self.told.is_none();
        let told = self.told.get_or_insert(reply);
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
            || reply.flushed != told.flushed
            || reply.replayed != told.replayed
                && (timing.awaited || reached(self.last_status + SPACING))
            || timing.status_interval.is_some_and(|interval| reached(self.last_status + interval));
        // A hold that is new or older protects nothing until it is known, and a request is awaited.
        let (ours, theirs) = (reply.feedback, told.feedback);
        let urgent =
            ours.holds.and(theirs.holds) != theirs.holds || ours.reservation > theirs.reservation;
        let feedback = first || urgent || ours != theirs && reached(self.last_feedback + SPACING);

        if status {
            (told.flushed, told.replayed, self.last_status, self.reply_owed) =
                (reply.flushed, reply.replayed, now, false);
            timing.status_interval.into_iter().for_each(|interval| _ = reached(now + interval));
        }
        if feedback {
            (told.feedback, self.last_feedback) = (ours, now);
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
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let (mut reporter, timing) =
            (Reporter::new(start), Timing { timeout: Some(60 * second), ..UNTIMED });
        let due = [0, 30, 31, 60]
            .map(|at| reporter.poll(start + at * second, StandbyReply::default(), timing));
        assert_eq!(
            due.map(|due| (due.ask_for_reply, due.timed_out)),
            [(false, false), (true, false), (false, false), (false, true)]
        );
        assert_eq!(due[0].next, Some(start + 30 * second));
    }
}
