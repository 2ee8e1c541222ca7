//! A thread that is stopped by terminating its backend.

use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use wakeline_types::{Backend, BackendKind, Error, Pid, Result, SqlState};

pub struct Worker {
    backend: Arc<Backend>,
    thread: Mutex<Option<JoinHandle<()>>>,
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
        let its_own = backend.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || work(&its_own));
        let thread = thread.map_err(|cause| {
            let message = format!("could not start the {name} thread: {cause}");
            Error::new(SqlState::INSUFFICIENT_RESOURCES, message)
        })?;
        Ok(Worker { backend, thread: Mutex::new(Some(thread)) })
    }

    pub(crate) fn wake(&self) {
        self.backend.wake();
    }

    /// Returns once the thread has ended, so the thread itself must not call it.
    pub fn stop(&self) {
        self.backend.terminate(Backend::administrator_command());
        let thread = self.thread.lock().take();
        drop(thread.map(JoinHandle::join));
    }
}
