//! The signals with which the kernel reports trouble with a file. Left alone, each would end the
//! process without a word.

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use wakeline_types::{Error, Result, SqlState};

/// Removes Rust's own handler of SIGBUS. Call it before [`listen`].
///
/// That handler looks for a stack overflow, and on finding none restores the default action. It would
/// run ahead of ours, so the retried read would kill the process before the error is logged. Linux
/// reports a stack overflow with SIGSEGV, which keeps its handler.
#[allow(unsafe_code)]
pub(crate) fn dismiss_default_handler() {
    // SAFETY: restoring the default action installs no code, and touches no memory of ours.
    unsafe { libc::signal(libc::SIGBUS, libc::SIG_DFL) };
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
