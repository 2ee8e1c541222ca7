//! An async runtime that the receiver's own thread drives, whenever that thread would sleep.
//!
//! The log's socket is then read by the thread that flushes the log, and the report is written by it. On the
//! node's runtime, each of those would wake another thread while a commit upstream is waiting.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Instant;

use tokio::runtime::{Builder, Handle, Runtime};
use wakeline_types::{Backend, Error, Latch, Result, SqlState, WaitEvent, world};

pub(crate) struct ThreadRuntime {
    handle: Handle,
    /// This is `None` in a simulation, where each task is a thread.
    runtime: Option<Runtime>,
}

impl ThreadRuntime {
    pub fn new(nodes_runtime: &Handle) -> Result<ThreadRuntime> {
        if world::simulated().is_some() {
            return Ok(ThreadRuntime { handle: nodes_runtime.clone(), runtime: None });
        }
        let runtime = Builder::new_current_thread().enable_all().build().map_err(|cause| {
            let message = format!("could not prepare to receive the log: {cause}");
            Error::new(SqlState::INSUFFICIENT_RESOURCES, message)
        })?;
        Ok(ThreadRuntime { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Like [`Backend::sleep`]. The tasks run meanwhile, and only then.
    pub fn sleep(
        &self,
        backend: &Backend,
        event: WaitEvent,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let Some(runtime) = &self.runtime else { return backend.sleep(event, deadline) };
        backend.check()?;
        backend.showing(event, || runtime.block_on(await_latch(backend.latch(), deadline)));
        backend.check()
    }
}

impl Drop for ThreadRuntime {
    /// An ordinary drop would wait for a lookup of a host name, which nothing can interrupt.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn await_latch(latch: &Latch, deadline: Option<Instant>) {
    if latch.watch(Waker::noop()) {
        // A latch that other threads keep setting must not starve the tasks.
        tokio::task::yield_now().await;
    } else {
        let set = poll_fn(|context| match latch.watch(context.waker()) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        });
        match deadline {
            Some(deadline) => drop(tokio::time::timeout_at(deadline.into(), set).await),
            None => set.await,
        }
    }
    latch.clear();
}
