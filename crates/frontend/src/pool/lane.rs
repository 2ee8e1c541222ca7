//! A few connections that take turns on one thread.
//!
//! A connection brings its thread into the lane, and takes a thread with it when it leaves, so there is
//! always one to take over. The *host* serves the turns. The *deputy* takes its place when it leaves,
//! waits within a statement, or stalls. The other threads sleep.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags};
use wakeline_engine::CommitWait;
use wakeline_types::{Latch, Pid};

use crate::client::{Awaited, Client};

/// Debug builds stretch the time limits by this factor. Their slow statements would otherwise leave a lane
/// at once, and tests would not reach this code.
const SLOWDOWN: u32 = if cfg!(debug_assertions) { 20 } else { 1 };
/// A connection leaves if its turns average more than this. A switch of threads is then a small part of
/// its cost, and its reads from the disk should overlap with those of others.
const SLOW_TURN: Duration = Duration::from_micros(100).saturating_mul(SLOWDOWN);
/// How many of the last turns that average covers, roughly.
const AVERAGED_TURNS: u32 = 16;
/// The deputy looks this often, and takes over from a turn that has lasted this long.
const STALL: Duration = Duration::from_millis(2).saturating_mul(SLOWDOWN);
/// A connection leaves after waiting this long, so that an idle server has no lane to watch.
const PATIENCE: Duration = Duration::from_millis(50).saturating_mul(SLOWDOWN);
/// A connection that has left stays out for this many times its last turn, within the bounds below. It can
/// then hold up a lane for only a small share of the time.
const ABSENCE_FACTOR: u32 = 100;
const ABSENCE_MIN: Duration = Duration::from_millis(5);
const ABSENCE_MAX: Duration = Duration::from_secs(1);

struct Guest {
    client: Box<Client>,
    leaves_at: Instant,
    average_turn: Duration,
}

impl Guest {
    fn awaits_commit(&self) -> bool {
        self.client.awaited() == Some(Awaited::Commit)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Host {
    #[default]
    None,
    BetweenTurns,
    Serving {
        pid: Pid,
        since: Instant,
    },
}

#[derive(Default)]
struct Roles {
    host: Host,
    has_deputy: bool,
    /// The connections that have joined, and that the host has yet to see.
    arrivals: Vec<Guest>,
}

#[derive(Default)]
struct Guests {
    waiting: Vec<Guest>,
    ready: VecDeque<Guest>,
}

#[derive(Default)]
pub(super) struct Lane {
    /// Only the host locks this, and before `roles`.
    guests: Mutex<Guests>,
    roles: Mutex<Roles>,
    host_wanted: Condvar,
    deputy_wanted: Condvar,
    /// Wakes the host for an arrival, or for a commit that may have its outcome.
    latch: Arc<Latch>,
}

impl Lane {
    /// Adds `client`, whose commit is pending, and lends this thread to the lane. Returns a connection
    /// that needs a thread of its own, and the time from which that may join a lane again.
    pub fn serve(self: Arc<Lane>, client: Box<Client>) -> (Box<Client>, Instant) {
        let (lane, pid) = (Arc::downgrade(&self), client.backend().pid);
        let hand_over = move || lane.upgrade().iter().for_each(|lane| lane.resign_if_serving(pid));
        client.backend().before_each_wait(Some(Box::new(hand_over)));
        self.roles.lock().arrivals.push(Guest {
            client,
            leaves_at: Instant::now() + PATIENCE,
            average_turn: Duration::ZERO,
        });
        self.latch.set();
        self.await_hosting();
        let (client, last_turn) = self.host();
        client.backend().before_each_wait(None);
        self.resign_if_serving(client.backend().pid);
        let absence = last_turn.saturating_mul(ABSENCE_FACTOR).clamp(ABSENCE_MIN, ABSENCE_MAX);
        (client, Instant::now() + absence)
    }

    fn await_hosting(&self) {
        let mut roles = self.roles.lock();
        while roles.has_deputy {
            self.deputy_wanted.wait(&mut roles);
        }
        roles.has_deputy = true;
        loop {
            match roles.host {
                Host::None => break,
                Host::Serving { since, .. } if since.elapsed() >= STALL => break,
                _ => drop(self.host_wanted.wait_for(&mut roles, STALL)),
            }
        }
        roles.host = Host::BetweenTurns;
        roles.has_deputy = false;
        self.deputy_wanted.notify_one();
    }

    fn resign_if_serving(&self, served: Pid) {
        if self.end_turn(served, Host::None) {
            self.host_wanted.notify_one();
        }
    }

    /// Returns false if the thread that served this turn is no longer the host.
    fn end_turn(&self, served: Pid, then: Host) -> bool {
        let mut roles = self.roles.lock();
        let is_host = matches!(roles.host, Host::Serving { pid, .. } if pid == served);
        if is_host {
            roles.host = then;
        }
        is_host
    }

    /// Serves turns until a connection must leave. Returns it, with the length of its last turn.
    fn host(&self) -> (Box<Client>, Duration) {
        let mut last_served = None;
        loop {
            let mut guest = self.next_ready();
            let (pid, since) = (guest.client.backend().pid, Instant::now());
            self.roles.lock().host = Host::Serving { pid, since };
            if since >= guest.leaves_at {
                return (guest.client, Duration::ZERO);
            }
            // A connection that is alone loses nothing if it flushes its own commit.
            let is_alone = last_served.replace(pid) == Some(pid);
            let wait = if is_alone { CommitWait::DeferredIfBusy } else { CommitWait::Deferred };
            if guest.awaits_commit() {
                guest.client.backend().latch().clear();
            }
            guest.client.take_turn(wait);
            let turn = since.elapsed();
            guest.average_turn =
                (guest.average_turn * (AVERAGED_TURNS - 1) + turn) / AVERAGED_TURNS;
            let may_stay = guest.client.awaited().is_some() && guest.average_turn <= SLOW_TURN;
            if !may_stay || !self.end_turn(pid, Host::BetweenTurns) {
                return (guest.client, turn);
            }
            let patience = since + PATIENCE;
            guest.leaves_at = guest.client.deadline().map_or(patience, |it| it.min(patience));
            self.guests.lock().waiting.push(guest);
        }
    }

    /// Waits for a connection that has what it awaited, or that has waited too long.
    fn next_ready(&self) -> Guest {
        let Guests { waiting, ready } = &mut *self.guests.lock();
        let waker = Waker::from(self.latch.clone());
        loop {
            if let Some(guest) = ready.pop_front() {
                return guest;
            }
            waiting.append(&mut self.roles.lock().arrivals);
            let has_news = |guest: &Guest| guest.client.backend().latch().watch(&waker);
            let mut commits = waiting.iter().filter(|guest| guest.awaits_commit());
            let deadline = match commits.any(has_news) {
                true => Some(Instant::now()),
                false => waiting.iter().map(|guest| guest.leaves_at).min(),
            };
            let mut sockets: Vec<_> = (waiting.iter())
                .filter(|guest| !guest.awaits_commit())
                .map(|guest| PollFd::from_borrowed_fd(guest.client.socket(), PollFlags::IN))
                .collect();
            // If the lane cannot wait, as when descriptors have run out, its connections all leave.
            let has_failed = self.latch.wait_on_sockets(&mut sockets, deadline).is_err();
            let have_input: Vec<_> = sockets.iter().map(|it| !it.revents().is_empty()).collect();
            let (mut have_input, now) = (have_input.into_iter(), Instant::now());
            ready.extend(waiting.extract_if(.., |guest| {
                if has_failed {
                    guest.leaves_at = now;
                }
                let has_come = match guest.awaits_commit() {
                    true => has_news(guest),
                    false => have_input.next() == Some(true),
                };
                has_come || guest.leaves_at <= now
            }));
        }
    }
}
