//! A thread that is stopped by terminating its backend.

use std::sync::Arc;

use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, BackendKind, Pid, Result, Thread};

pub struct Worker {
    backend: Arc<Backend>,
    thread: Mutex<Option<Thread>>,
}

/// A backend that `pg_stat_activity` does not show.
pub fn unlisted_backend(name: &'static str) -> Arc<Backend> {
    Backend::new(Pid(0), BackendKind::Worker(name))
}

impl Worker {
    pub fn spawn(
        name: &str,
        backend: Arc<Backend>,
        work: impl FnOnce(&Backend) + Send + 'static,
    ) -> Result<Worker> {
        let thread_backend = backend.clone();
        let thread = Thread::spawn(name, move || work(&thread_backend))?;
        Ok(Worker { backend, thread: Mutex::new(Some(thread)) })
    }

    pub(crate) fn wake(&self) {
        self.backend.wake();
    }

    pub fn has_ended(&self) -> bool {
        self.thread.lock().as_ref().is_none_or(Thread::is_finished)
    }

    /// Terminates the thread and waits for it to end. The thread itself must not call this.
    pub fn stop(&self) {
        self.backend.terminate(Backend::administrator_command());
        let thread = self.thread.lock().take();
        thread.into_iter().for_each(Thread::join);
    }
}
