//! Restores log from the archive between connections. This runs on the receiver's thread, so that
//! the log has only one writer.

use wakeline_archive::{Pace, Restorer};
use wakeline_engine::Engine;
use wakeline_types::{Backend, SqlState};

#[derive(Default)]
pub(crate) struct Fallback {
    /// The last error, kept so that a repeated error is logged only once.
    logged: Option<String>,
}

impl Fallback {
    /// Restores all the log that the archive has. Returns whether the log grew.
    pub fn restore(&mut self, engine: &Engine, backend: &Backend) -> bool {
        let before = engine.wal().tip();
        let follows_copies = engine.replay().recovery_target().is_some();
        let outcome = Restorer { engine, backend, pace: Pace::WithReplay, follows_copies }.run();
        let fault = outcome.err().filter(|cause| cause.code != SqlState::ADMIN_SHUTDOWN);
        let fault = fault.map(|cause| cause.to_string());
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.logged) {
            tracing::warn!("could not restore from the archive, and will keep trying: {fault}");
        }
        self.logged = fault;
        engine.wal().tip() != before
    }
}
