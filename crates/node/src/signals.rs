//! SIGINT and SIGTERM stop the server, and SIGHUP reloads its configuration.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::signal::unix::{SignalKind, signal};
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Latch, Result, SqlState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Reload,
    Stop,
    /// Not a signal: the node must stop, and be started again to mend itself.
    Restart,
}

/// What has been asked of a node's main thread. Clones share it.
#[derive(Clone, Default)]
pub struct Signals(Arc<Queue>);

#[derive(Default)]
struct Queue {
    requests: Mutex<VecDeque<Request>>,
    arrived: Latch,
    serving: AtomicBool,
}

impl Signals {
    /// Must be called within the runtime.
    pub(crate) fn listen() -> Result<Signals> {
        let signals = Signals::default();
        for (kind, request) in [
            (SignalKind::interrupt(), Request::Stop),
            (SignalKind::terminate(), Request::Stop),
            (SignalKind::hangup(), Request::Reload),
        ] {
            let failed = |cause| {
                Error::new(SqlState::IO_ERROR, format!("could not listen for signals: {cause}"))
            };
            let (mut arrivals, signals) = (signal(kind).map_err(failed)?, signals.clone());
            tokio::spawn(async move {
                while arrivals.recv().await.is_some() {
                    if request == Request::Stop && !signals.0.serving.load(Ordering::Acquire) {
                        // A backup or a recovery can take long, and either can be begun again.
                        tracing::info!("stopped while starting");
                        std::process::exit(0);
                    }
                    signals.send(request);
                }
            });
        }
        Ok(signals)
    }

    pub fn send(&self, request: Request) {
        self.0.requests.lock().push_back(request);
        self.0.arrived.set();
    }

    /// From now on a stop is an orderly one.
    pub(crate) fn begin_serving(&self) {
        self.0.serving.store(true, Ordering::Release);
    }

    /// Whether a reload has been asked for, during start-up.
    pub(crate) fn try_reload(&self) -> bool {
        std::mem::take(&mut *self.0.requests.lock()).contains(&Request::Reload)
    }

    pub(crate) fn next(&self) -> Request {
        loop {
            let next = self.0.requests.lock().pop_front();
            match next {
                Some(request) => return request,
                None => self.0.arrived.wait(None),
            }
        }
    }
}
