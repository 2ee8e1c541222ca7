//! Turning to the archive between connections, on the receiver's thread, so the log has one writer.

use wakeline_archive::{Pace, Restorer};
use wakeline_engine::Engine;
use wakeline_types::{Backend, SqlState};

#[derive(Default)]
pub(crate) struct Fallback {
    /// A fault is logged when it changes, and not at every try.
    logged: Option<String>,
}

impl Fallback {
    /// Takes all that the archive has. Returns whether that was anything.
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
