//! Locks that a simulated [`World`](crate::world::World) can change threads at.
//!
//! Any other kind of lock must never be held across a wait, a write to the disk, or the taking of
//! one of these: the simulator has one real thread, which would block for good.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::task::Waker;

pub use parking_lot::MutexGuard;

use crate::world::{self, World};

#[derive(Debug, Default)]
pub struct Mutex<T>(parking_lot::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Mutex<T> {
        Mutex(parking_lot::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        match world::simulated() {
            None => self.0.lock(),
            Some(world) => self.lock_in(world),
        }
    }

    #[cold]
    fn lock_in(&self, world: &dyn World) -> MutexGuard<'_, T> {
        world.offer_turn();
        loop {
            match self.0.try_lock() {
                Some(guard) => return guard,
                None => world.await_unlock(),
            }
        }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

/// The locks of the core that are held while others are taken, in the order in which they must be
/// taken. A thread waits for another thread only while it holds none below `SlotSave`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockRank {
    /// The node's controller holds this through each change of role.
    NodeRole,
    /// Keeps the engine from being promoted or demoted.
    EngineRole,
    /// Held through a checkpoint.
    Checkpoint,
    /// Held through one step of compaction.
    Compaction,
    /// Held while the store's manifest is replaced.
    Manifest,
    /// Held while the slots are written to their file or to the log.
    SlotSave,
    /// Held from reading the holds until their horizon is in the log.
    HorizonProposal,
    /// Held from deciding what history to let go of until that is in the log.
    HistoryPins,
    Sequences,
    /// Records are appended and applied under this lock.
    WalInsert,
    Prepared,
    CommitQueue,
    RowStripe,
    LockTable,
    SlotTable,
    Release,
}

thread_local! {
    /// A bit for each rank that this thread holds. Only debug builds keep it up.
    static HELD_RANKS: Cell<u32> = const { Cell::new(0) };
}

/// The ranks that one thread holds. The simulator runs all its threads on one real thread, so it
/// keeps this for each, and swaps it in while that thread runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeldRanks(u32);

impl HeldRanks {
    /// Makes these the calling thread's ranks, and returns the ranks that it had.
    pub fn swap_in(self) -> HeldRanks {
        HeldRanks(HELD_RANKS.replace(self.0))
    }
}

/// A mutex with a place in the lock order. In a debug build, a thread that takes it while holding
/// a lock of the same or a later rank panics, whether or not that would have deadlocked.
#[derive(Debug)]
pub struct RankedMutex<T> {
    rank: LockRank,
    mutex: Mutex<T>,
}

impl<T> RankedMutex<T> {
    pub const fn new(rank: LockRank, value: T) -> RankedMutex<T> {
        RankedMutex { rank, mutex: Mutex::new(value) }
    }

    #[inline]
    #[track_caller]
    pub fn lock(&self) -> RankedGuard<'_, T> {
        let rank = HeldRank::take(self.rank);
        RankedGuard { guard: self.mutex.lock(), _rank: rank }
    }
}

/// A rank's bit in [`HELD_RANKS`], which is cleared when this is dropped.
struct HeldRank(u32);

impl HeldRank {
    #[inline]
    #[track_caller]
    fn take(rank: LockRank) -> HeldRank {
        let bit = 1 << rank as u32;
        if cfg!(debug_assertions) {
            let held = HELD_RANKS.get();
            assert!(held < bit, "lock order: {rank:?} is taken under the ranks {held:#b}");
            HELD_RANKS.set(held | bit);
        }
        HeldRank(bit)
    }
}

impl Drop for HeldRank {
    #[inline]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            HELD_RANKS.set(HELD_RANKS.get() & !self.0);
        }
    }
}

pub struct RankedGuard<'a, T> {
    guard: MutexGuard<'a, T>,
    _rank: HeldRank,
}

impl<T> RankedGuard<'_, T> {
    /// Hands the lock to a waiting thread, if there is one, so that the caller cannot take it again
    /// first.
    pub fn unlock_fair(self) {
        MutexGuard::unlock_fair(self.guard);
    }
}

impl<T> Deref for RankedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for RankedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// A wait may end without cause. Its mutex must be a leaf, under which nothing else waits.
#[derive(Default)]
pub struct Condvar {
    real: parking_lot::Condvar,
    simulated: parking_lot::Mutex<Vec<Waker>>,
}

impl Condvar {
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        let Some(world) = world::simulated() else { return self.real.wait(guard) };
        self.simulated.lock().push(world.waker());
        MutexGuard::unlocked(guard, || world.park());
    }

    #[inline]
    pub fn notify_one(&self) {
        match world::simulated() {
            None => _ = self.real.notify_one(),
            Some(_) => self.notify_all(),
        }
    }

    pub fn notify_all(&self) {
        match world::simulated() {
            None => _ = self.real.notify_all(),
            Some(_) => self.simulated.lock().drain(..).for_each(Waker::wake),
        }
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "lock order: WalInsert")]
    fn a_lock_that_is_taken_out_of_order_panics_even_without_a_rival() {
        let earlier = RankedMutex::new(LockRank::WalInsert, ());
        let later = RankedMutex::new(LockRank::CommitQueue, ());
        // Locks that are taken in order may be released in any order.
        let first = earlier.lock();
        let _second = later.lock();
        drop(first);
        drop(earlier.lock());
    }
}
