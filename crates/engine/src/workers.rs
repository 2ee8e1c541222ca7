//! The engine's own threads. The engine cannot go on without any of them, so the process stops if
//! one fails or panics.

use std::sync::Arc;

use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, BackendKind, Result, SqlState, Thread};

use crate::backends::Backends;
use crate::halt::{HaltOnPanic, halt};

pub(crate) struct Workers {
    backends: Arc<Backends>,
    /// The oldest comes first.
    running: Mutex<Vec<(Arc<Backend>, Thread)>>,
    /// The flusher has no backend, and outlasts the others because they wait for it.
    flusher: Mutex<Option<Thread>>,
}

impl Workers {
    pub fn new(backends: Arc<Backends>) -> Workers {
        Workers { backends, running: Mutex::default(), flusher: Mutex::default() }
    }

    /// Runs `work` as a backend that `pg_stat_activity` shows, until that backend is terminated.
    pub fn spawn(
        &self,
        name: &'static str,
        work: impl FnOnce(&Backend) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let registered = self.backends.register(BackendKind::Worker(name))?;
        let backend = Arc::clone(&registered);
        let thread = spawn_vital(name, move || match work(&registered) {
            Err(cause) if cause.code != SqlState::ADMIN_SHUTDOWN => halt(&cause),
            _ => {}
        })?;
        self.running.lock().push((backend, thread));
        Ok(())
    }

    pub fn spawn_flusher(&self, flush: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = spawn_vital("flusher", flush)?;
        *self.flusher.lock() = Some(thread);
        Ok(())
    }

    /// Waits for a worker that has been told to finish.
    pub fn join(&self, name: &'static str) {
        let kind = BackendKind::Worker(name);
        let named: Vec<_> =
            self.running.lock().extract_if(.., |(backend, _)| backend.kind == kind).collect();
        for (_, thread) in named {
            thread.join();
        }
    }

    /// Ends all but the flusher. The newest goes first, because the replayer may be waiting for
    /// the checkpointer.
    pub fn terminate(&self) {
        let running = std::mem::take(&mut *self.running.lock());
        for (backend, thread) in running.into_iter().rev() {
            backend.terminate(Backend::administrator_command());
            thread.join();
        }
    }

    /// Call it once the log has been closed, which is what ends the flusher.
    pub fn join_flusher(&self) {
        let flusher = self.flusher.lock().take();
        if let Some(flusher) = flusher {
            flusher.join();
        }
    }
}

fn spawn_vital(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Thread> {
    Thread::spawn(name, move || {
        let _vital = HaltOnPanic;
        work();
    })
}
