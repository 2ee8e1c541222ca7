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
    /// Not a signal: the node must stop, and be started again to mend itself.
    Restart,
}

pub(crate) struct Signals {
    requests: mpsc::Receiver<Request>,
    pub sender: mpsc::Sender<Request>,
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
        Ok(Signals { requests, sender, serving })
    }

    /// From now on a stop is an orderly one.
    pub fn begin_serving(&self) {
        self.serving.store(true, Ordering::Release);
    }

    /// Whether a reload has been asked for, during start-up.
    pub fn try_reload(&self) -> bool {
        self.requests.try_iter().filter(|request| *request == Request::Reload).count() > 0
    }

    pub fn next(&self) -> Request {
        self.requests.recv().unwrap_or(Request::Stop)
    }
}
