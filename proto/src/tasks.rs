//! The little that nodes ask of the async runtime. In a simulated [`world`] each task is one of
//! that world's threads, and its clock is that world's.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;
use wakeline_types::world::{self, World};

/// Ends its task when dropped.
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
        let (ended, work) = (end.clone(), Box::pin(work));
        let run = async move {
            tokio::select! { biased; () = ended.notified() => {}, () = work => {} }
        };
        world.spawn("task", Box::new(move || drive(world::simulated().expect("a world"), run)));
        Task(Some(Ender::Simulated(end)))
    }

    /// Lets it run to its own end.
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
    let (mut work, waker) = (pin!(work), world.waker());
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => world.park(),
        }
    }
}

/// Call it outside the runtime.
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
    // On a thread of its own all the same, since the work outlives a caller that gives up.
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
