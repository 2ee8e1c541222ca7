//! The signals with which the kernel reports trouble with a file. Left alone, each would end the
//! process without a word.

use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::{SignalKind, signal};
use wakeline_types::{Error, Result, SqlState};

/// Call it while the process has one thread, so that the signal arrives before this returns.
///
/// Rust's own handler of SIGBUS looks for a stack overflow, and on finding none restores the default
/// action. Run ahead of ours, it would do that just before the faulting read is tried again. So it is
/// made to step aside now. Linux reports a stack overflow with SIGSEGV, which keeps its handler.
pub(crate) fn dismiss_default_handler() {
    let _ = kill_process(getpid(), Signal::BUS);
}

/// Must be called within the runtime.
pub(crate) fn listen() -> Result<()> {
    let listen = |kind: Signal| {
        signal(SignalKind::from_raw(kind.as_raw())).map_err(|cause| {
            Error::new(SqlState::IO_ERROR, format!("could not listen for signals: {cause}"))
        })
    };
    // The handler stays, so a write beyond `ulimit -f` fails as one to a full disk does.
    drop(listen(Signal::XFSZ)?);
    let mut faults = listen(Signal::BUS)?;
    tokio::spawn(async move {
        // The thread that faulted gets no further: it repeats its read until the process ends.
        if faults.recv().await.is_some() {
            tracing::error!(
                "stopping at once: a mapped file in base or pg_wal is damaged, has been cut short, \
                 or cannot be read (SIGBUS); run \"wakeline check\" to find it"
            );
            std::process::exit(1);
        }
    });
    Ok(())
}
