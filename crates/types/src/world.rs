//! A node's sources of nondeterminism: time, random numbers, threads and the disk.
//!
//! A real server gets them from the operating system. The simulator [enters](enter) its own
//! [`World`] and controls all of them, so that a run can be repeated exactly. The cost to a real
//! server is one read of a thread-local variable on each use.

use std::cell::Cell;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::disk::Disk;
use crate::{Error, Timestamp};

/// A simulated environment. It runs one thread at a time, and switches threads only inside these
/// calls.
pub trait World: Disk {
    fn now(&self) -> Instant;

    fn timestamp(&self) -> Timestamp;

    fn random(&self) -> u64;

    /// Counts the times that the caller's machine has lost power.
    fn power_losses(&self) -> u64;

    /// Starts a thread in the caller's process.
    fn spawn(&self, name: &str, work: Box<dyn FnOnce() + Send>);

    /// Returns a waker that ends the calling thread's current or next [`park`](Self::park).
    fn waker(&self) -> Waker;

    /// Makes the calling thread's next [`park`](Self::park) end no later than `deadline`.
    fn wake_by(&self, deadline: Instant);

    fn park(&self);

    /// Called before taking a lock, so that the simulator can let another thread take it first.
    fn offer_turn(&self);

    /// Called when a lock is already held. Returns when the caller should try again.
    fn await_unlock(&self);

    /// Ends the caller's process.
    fn halt(&self, cause: &Error) -> !;

    /// Returns the value to use in place of the size limit `usual`, which a small simulated
    /// workload would never reach.
    fn threshold(&self, usual: usize) -> usize;
}

/// A safety mechanism that the simulator can turn off, to prove that its checks detect the
/// resulting fault.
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
    /// A promotion first fetches the log of the standby that is furthest ahead.
    Fetch,
    /// With `*` in `synchronous_standby_names`, a new standby confirms no commit until the existing
    /// standbys know of it.
    Admission,
    /// A primary that learns of a newer timeline becomes its standby.
    StepDown,
    /// A base backup that is started as a primary begins a new timeline.
    CopyTimeline,
    /// A copy is a separate cluster, and does not supersede its original.
    CopyApart,
    /// A group's commit waits for a majority of the voters.
    Majority,
    /// A new primary counts nothing as committed until a majority has its own first record.
    FirstRecord,
    /// A member votes only once for each timeline.
    VoteOnce,
    /// A member votes only for a log that is not behind its own.
    CompareLogs,
    /// A member syncs its promise before it votes.
    SyncVote,
    /// The voters change only when a majority has the change before.
    OneChange,
    /// A member that hears from its primary refuses pre-votes.
    PreVote,
    /// A primary that hears from no majority steps down.
    CheckMajority,
    /// A primary that meets a promise of a higher timeline stands again.
    StandAgain,
    /// A member replays and folds only what a majority has.
    ApplyCommitted,
    /// A change to a failover slot is answered when a majority has it.
    SlotMajority,
    /// Log that has yet to be flushed goes only to a group's voters, or to standbys that are listed on disk.
    SendFlushed,
    /// After a power loss, a primary fetches back what it had sent early before it takes writes.
    FetchBack,
}

impl Safeguard {
    /// Whether this safeguard is on. Only tests turn one off, and a release build
    /// compiles the check away.
    #[inline]
    pub fn stands(self) -> bool {
        !(cfg!(debug_assertions) && OMITTED.get() == Some(self))
    }
}

thread_local! {
    static WORLD: Cell<Option<&'static dyn World>> = const { Cell::new(None) };
    static OMITTED: Cell<Option<Safeguard>> = const { Cell::new(None) };
}

/// Turns one safeguard off for the calling thread, on which a test runs all its nodes.
pub fn omit(safeguard: Option<Safeguard>) {
    OMITTED.set(safeguard);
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

/// Sleeps for `time`. The sleep cannot be interrupted.
pub fn sleep(time: Duration) {
    let Some(world) = simulated() else { return std::thread::sleep(time) };
    let deadline = world.now() + time;
    while world.now() < deadline {
        world.wake_by(deadline);
        world.park();
    }
}

/// Returns `usual`, a size at which work is split or spilled, unless the simulator substitutes
/// another. Correctness must not depend on the value.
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
