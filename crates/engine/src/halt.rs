//! Stopping the process when memory and disk may no longer agree.

use wakeline_types::{Error, SqlState, world};

/// Stops the process at once. Only the recovery of the next start can tell what the disk holds.
pub(crate) fn halt(cause: &Error) -> ! {
    tracing::error!("stopping at once: {cause}");
    world::halt(cause)
}

/// Halts if the thread panics while this guard lives, because shared state would be half changed.
pub(crate) struct HaltOnPanic;

impl Drop for HaltOnPanic {
    fn drop(&mut self) {
        // The simulator ends a process by unwinding its threads, and reports real panics itself.
        if std::thread::panicking() && world::simulated().is_none() {
            let message = "a thread panicked while changing shared state";
            halt(&Error::new(SqlState::INTERNAL_ERROR, message));
        }
    }
}
