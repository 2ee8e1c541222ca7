//! Threads, of the operating system or of a simulated [`World`](crate::world::World).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Latch, Result, SqlState, world};

/// A handle to a thread. Dropping the handle leaves the thread running.
pub struct Thread(Kind);

enum Kind {
    Real(std::thread::JoinHandle<()>),
    Simulated(Arc<End>),
}

#[derive(Default)]
struct End {
    reached: AtomicBool,
    latch: Latch,
}

/// A guard that signals the end of a simulated thread, whether the thread returns or unwinds.
struct Running(Arc<End>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.reached.store(true, Ordering::Release);
        self.0.latch.set();
    }
}

impl Thread {
    pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Thread> {
        if let Some(world) = world::simulated() {
            let end = Arc::<End>::default();
            let running = Running(end.clone());
            let run = move || {
                let _running = running;
                work();
            };
            world.spawn(name, Box::new(run));
            return Ok(Thread(Kind::Simulated(end)));
        }
        let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
        spawned.map(|thread| Thread(Kind::Real(thread))).map_err(|cause| {
            let message = format!("could not start the {name} thread: {cause}");
            Error::new(SqlState::INSUFFICIENT_RESOURCES, message)
        })
    }

    pub fn is_finished(&self) -> bool {
        match &self.0 {
            Kind::Real(thread) => thread.is_finished(),
            Kind::Simulated(end) => end.reached.load(Ordering::Acquire),
        }
    }

    /// Waits for the thread to end. A panic in the thread is ignored.
    pub fn join(self) {
        match self.0 {
            Kind::Real(thread) => drop(thread.join()),
            Kind::Simulated(end) => {
                while !end.reached.load(Ordering::Acquire) {
                    end.latch.wait(None);
                }
            }
        }
    }
}
