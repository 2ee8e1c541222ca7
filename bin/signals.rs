//! Requests to stop, for the commands that have something to finish first.

use std::thread;

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Outcome};

/// Calls `handle` on a thread of its own at each SIGINT or SIGTERM, and at each of `others`.
/// The signals are caught from the moment that this returns.
pub fn on_stop(others: &[SignalKind], mut handle: impl FnMut() + Send + 'static) -> Outcome {
    let failed = |cause| Failure::system("catch signals", cause);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
    let runtime = runtime.map_err(failed)?;
    let (sender, mut requests) = tokio::sync::mpsc::channel(1);
    for kind in [SignalKind::interrupt(), SignalKind::terminate()].iter().chain(others) {
        let _context = runtime.enter();
        let (mut arrivals, sender) = (signal(*kind).map_err(failed)?, sender.clone());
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
