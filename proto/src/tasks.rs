//! The few features of the async runtime that nodes use. In a simulated [`world`], each task runs
//! as one of that world's threads, and uses that world's clock.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;
use wakeline_types::world::{self, World};

/// A handle that cancels its task when it is dropped.
pub struct Task(Option<Ender>);

enum Ender {
    Real(tokio::task::AbortHandle),
    Simulated(Arc<Notify>),
}

impl Task {
    pub fn spawn(runtime: &Handle, work: impl Future<Output = ()> + Send + 'static) -> Task {
        let Some(world) = world::simulated() else {
            return Task(Some(Ender::Real(runtime.spawn(work).abort_handle())));
        };
        let end = Arc::<Notify>::default();
        let ended = end.clone();
        let work = Box::pin(work);
        let run = async move {
            tokio::select! { biased; () = ended.notified() => {}, () = work => {} }
        };
        world.spawn("task", Box::new(move || drive(world::simulated().expect("a world"), run)));
        Task(Some(Ender::Simulated(end)))
    }

    /// Lets the task run to completion without this handle.
    pub fn detach(mut self) {
        self.0 = None;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        match &self.0 {
            Some(Ender::Real(task)) => task.abort(),
            Some(Ender::Simulated(end)) => end.notify_one(),
            None => {}
        }
    }
}

fn drive<T>(world: &dyn World, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    let waker = world.waker();
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => world.park(),
        }
    }
}

/// Blocks until `work` is done. Call it outside the runtime.
pub fn block_on<T>(runtime: &Handle, work: impl Future<Output = T>) -> T {
    match world::simulated() {
        Some(world) => drive(world, work),
        None => runtime.block_on(work),
    }
}

/// Runs blocking `work` away from the runtime's threads, and waits for its end.
pub async fn run_aside(work: impl FnOnce() + Send + 'static) {
    if world::simulated().is_none() {
        return drop(tokio::task::spawn_blocking(work).await);
    }
    // Use a separate thread in a simulation too, because the work must go on if the caller is
    // cancelled.
    let (running, ended) = tokio::sync::oneshot::channel::<()>();
    drop(wakeline_types::Thread::spawn("aside", move || {
        let _running = running;
        work();
    }));
    drop(ended.await);
}

pub async fn sleep(time: Duration) {
    if world::simulated().is_none() {
        return tokio::time::sleep(time).await;
    }
    let Some(deadline) = world::now().checked_add(time) else {
        return std::future::pending().await;
    };
    poll_fn(|_| match world::simulated().filter(|world| world.now() < deadline) {
        Some(world) => {
            world.wake_by(deadline);
            Poll::Pending
        }
        None => Poll::Ready(()),
    })
    .await;
}

/// `None` if `work` takes longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! { biased; outcome = work => Some(outcome), () = sleep(limit) => None }
}
