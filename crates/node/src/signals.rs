//! SIGINT and SIGTERM stop the server, and SIGHUP reloads its configuration.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;

use tokio::signal::unix::{SignalKind, signal};
use wakeline_types::{Error, Result, SqlState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Reload,
    Stop,
}

pub(crate) struct Signals {
    requests: mpsc::Receiver<Request>,
    serving: Arc<AtomicBool>,
}

impl Signals {
    /// Must be called within the runtime.
    pub fn listen() -> Result<Signals> {
        let ((sender, requests), serving) = (mpsc::channel(), Arc::<AtomicBool>::default());
        for (kind, request) in [
            (SignalKind::interrupt(), Request::Stop),
            (SignalKind::terminate(), Request::Stop),
            (SignalKind::hangup(), Request::Reload),
        ] {
            let failed = |cause| {
                Error::new(SqlState::IO_ERROR, format!("could not listen for signals: {cause}"))
            };
            let (mut arrivals, sender, serving) =
                (signal(kind).map_err(failed)?, sender.clone(), serving.clone());
            tokio::spawn(async move {
                while arrivals.recv().await.is_some() {
                    if request == Request::Stop && !serving.load(Ordering::Acquire) {
                        // A backup or a recovery can take long, and either can be begun again.
                        tracing::info!("stopped while starting");
                        std::process::exit(0);
                    }
                    let _ = sender.send(request);
                }
            });
        }
        Ok(Signals { requests, serving })
    }

    /// From now on a stop is an orderly one.
    pub fn begin_serving(&self) {
        self.serving.store(true, Ordering::Release);
    }

    pub fn next(&self) -> Request {
        self.requests.recv().unwrap_or(Request::Stop)
    }
}
