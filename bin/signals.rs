//! Catches SIGINT and SIGTERM, for the commands that have something to finish before they exit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use wakeline_pgclient::Canceller;

use crate::failure::{Failure, Outcome};

/// How long the server has to accept the connection that carries a cancel request.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

/// Calls `handle` on a thread of its own at each SIGINT or SIGTERM, and at each of `others`.
/// The signals are caught from the moment that this returns.
pub fn on_stop(others: &[SignalKind], mut handle: impl FnMut() + Send + 'static) -> Outcome {
    let failed = |cause| Failure::system("catch signals", cause);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
    let runtime = runtime.map_err(failed)?;
    let (sender, mut requests) = tokio::sync::mpsc::channel(1);
    for kind in [SignalKind::interrupt(), SignalKind::terminate()].iter().chain(others) {
        let _context = runtime.enter();
        let mut arrivals = signal(*kind).map_err(failed)?;
        let sender = sender.clone();
        runtime.spawn(async move {
            while arrivals.recv().await.is_some() && sender.send(()).await.is_ok() {}
        });
    }
    let listen = move || {
        while runtime.block_on(requests.recv()).is_some() {
            handle();
        }
    };
    thread::Builder::new().name("signals".into()).spawn(listen).map(drop).map_err(failed)
}

/// Makes a signal cancel the running statement. Merely exiting would leave the statement running,
/// and it might yet commit. If no statement is running, a signal ends the process.
#[derive(Clone, Default)]
pub struct Interrupt {
    /// A statement is running, and has not been cancelled.
    busy: Arc<AtomicBool>,
    arrived: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn cancelling(canceller: Canceller) -> Outcome<Interrupt> {
        let interrupt = Interrupt::default();
        let Interrupt { busy, arrived } = interrupt.clone();
        on_stop(&[], move || {
            arrived.store(true, Ordering::SeqCst);
            if !busy.swap(false, Ordering::SeqCst) || canceller.cancel(CANCEL_TIMEOUT).is_err() {
                std::process::exit(Failure::Interrupted.status().into());
            }
        })?;
        Ok(interrupt)
    }

    /// Runs a statement. Returns its outcome, and whether a signal came meanwhile.
    pub fn during<T>(&self, statement: impl FnOnce() -> T) -> (T, bool) {
        self.busy.store(true, Ordering::SeqCst);
        let outcome = statement();
        self.busy.store(false, Ordering::SeqCst);
        (outcome, self.arrived.swap(false, Ordering::SeqCst))
    }
}
