//! Locks that a simulated [`World`](crate::world::World) can change threads at.
//!
//! Any other kind of lock must never be held across a wait, a write to the disk, or the taking of
//! one of these: the simulator has one real thread, which would block for good.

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
