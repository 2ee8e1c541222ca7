//! Work on a thread of its own, so that several requests overlap and a wait for one can be interrupted.

use std::sync::Arc;
use std::time::Duration;

use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, Error, Latch, Result, SqlState, Thread, WaitEvent, world};

/// How often a wait looks whether its backend has been interrupted. The backend's own latch is left
/// alone, since its owner needs those wake-ups.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// A job that is dropped runs on, until the bucket answers or its request times out.
pub(crate) struct Job<T> {
    shared: Arc<Shared<T>>,
    thread: Thread,
}

struct Shared<T> {
    outcome: Mutex<Option<Result<T>>>,
    finished: Latch,
}

impl<T: Send + 'static> Job<T> {
    pub fn start(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Job<T>> {
        let shared = Arc::new(Shared { outcome: Mutex::new(None), finished: Latch::default() });
        let for_thread = shared.clone();
        let thread = Thread::spawn("archive request", move || {
            let outcome = work();
            *for_thread.outcome.lock() = Some(outcome);
            for_thread.finished.set();
        })?;
        Ok(Job { shared, thread })
    }

    pub fn wait(self, backend: Option<&Backend>) -> Result<T> {
        loop {
            let has_ended = self.thread.is_finished();
            if let Some(outcome) = self.shared.outcome.lock().take() {
                return outcome;
            }
            if has_ended {
                let message = "a request to the archive ended without an outcome";
                return Err(Error::new(SqlState::INTERNAL_ERROR, message));
            }
            let sleep = || self.shared.finished.wait(Some(world::now() + INTERRUPT_INTERVAL));
            match backend {
                None => sleep(),
                Some(backend) => {
                    backend.check()?;
                    backend.showing(WaitEvent::new("IO", "ArchiveRequest"), sleep);
                }
            }
        }
    }
}

/// Does `work` as a job, and waits for it.
pub(crate) fn run<T: Send + 'static>(
    backend: &Backend,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    Job::start(work)?.wait(Some(backend))
}
