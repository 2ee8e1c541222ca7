//! What a node takes from its surroundings: time, chance, threads and the disk.
//!
//! A server takes them from the operating system. The simulator [enters](enter) a [`World`] of its
//! own, and then decides all of them, so that a run repeats exactly. A server pays for that with
//! one read of a thread-local variable.

use std::cell::Cell;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::disk::Disk;
use crate::{Error, Timestamp};

/// Runs threads one at a time, and changes between them only within these calls.
pub trait World: Disk {
    fn now(&self) -> Instant;

    fn timestamp(&self) -> Timestamp;

    fn random(&self) -> u64;

    /// Starts a thread in the caller's process.
    fn spawn(&self, name: &str, work: Box<dyn FnOnce() + Send>);

    /// Ends the calling thread's present or next [`park`](Self::park).
    fn waker(&self) -> Waker;

    /// The calling thread's next [`park`](Self::park) ends by then.
    fn wake_by(&self, deadline: Instant);

    fn park(&self);

    /// The caller is about to take a lock, so another thread may get there first.
    fn offer_turn(&self);

    /// The caller has found a lock taken. Returns once it is worth trying again.
    fn await_unlock(&self);

    /// Ends the caller's process.
    fn halt(&self, cause: &Error) -> !;

    /// What stands in for a size that a small workload would never reach.
    fn threshold(&self, usual: usize) -> usize;

    fn omits(&self, safeguard: Safeguard) -> bool;
}

/// What the simulator can take away, to show that it would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    /// The log is synced before it counts as flushed.
    LogSync,
    /// Consumers read only released log.
    ReleaseCheck,
    /// A standby starts a slot only once the primary has reserved its catalog.
    Reservation,
    /// A promotion needs the promises of enough standbys.
    PromiseCount,
    /// A standby that has promised takes no more log from the old primary.
    PromiseKept,
    /// A promotion fetches the log of the furthest standby.
    Fetch,
    /// Under `*`, a new standby confirms no commit until the earlier ones know of it.
    Admission,
    /// A primary that learns of a newer timeline becomes its standby.
    StepDown,
    /// A base backup that is started as a primary begins a new timeline.
    CopyTimeline,
    /// A copy is a cluster of its own, which does not supersede its original.
    CopyApart,
}

impl Safeguard {
    /// Always, outside the simulator. A release build does not even ask.
    #[inline]
    pub fn stands(self) -> bool {
        !(cfg!(debug_assertions) && simulated().is_some_and(|world| world.omits(self)))
    }
}

thread_local! {
    static WORLD: Cell<Option<&'static dyn World>> = const { Cell::new(None) };
}

/// Puts the calling thread into `world`, or with `None` back into the real one.
pub fn enter(world: Option<&'static dyn World>) {
    WORLD.set(world);
}

#[inline]
pub fn simulated() -> Option<&'static dyn World> {
    WORLD.get()
}

#[inline]
pub fn now() -> Instant {
    simulated().map_or_else(Instant::now, World::now)
}

/// Nothing cuts it short.
pub fn sleep(time: Duration) {
    let Some(world) = simulated() else { return std::thread::sleep(time) };
    let deadline = world.now() + time;
    while world.now() < deadline {
        world.wake_by(deadline);
        world.park();
    }
}

/// A size at which work is split or moved, and which correctness must not depend on.
#[inline]
pub fn threshold(usual: usize) -> usize {
    simulated().map_or(usual, |world| world.threshold(usual))
}

/// Ends the process at once, as a crash would.
pub fn halt(cause: &Error) -> ! {
    match simulated() {
        Some(world) => world.halt(cause),
        None => std::process::exit(1),
    }
}
