//! SIGINT and SIGTERM stop the server, and SIGHUP reloads its configuration.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::{Receiver, Sender};
use tokio::signal::unix::{SignalKind, signal};
use wakeline_types::{Error, Latch, Result, SqlState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Reload,
    Stop,
    /// The node asks this of itself, when it must start again to rewind its log.
    Restart,
}

/// What has been asked of a node's main thread. Clones share it.
#[derive(Clone, Default)]
pub struct Signals(Arc<Queue>);

struct Queue {
    sender: Sender<Request>,
    receiver: Receiver<Request>,
    /// The main thread waits here and not on the channel, because the simulator must see the wait.
    arrived: Latch,
    serving: AtomicBool,
}

impl Default for Queue {
    fn default() -> Queue {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Queue { sender, receiver, arrived: Latch::default(), serving: false.into() }
    }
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
            let mut arrivals = signal(kind).map_err(failed)?;
            let signals = signals.clone();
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
        self.0.sender.send(request).expect("the queue holds its own receiver");
        self.0.arrived.set();
    }

    /// From now on a stop is an orderly one.
    pub(crate) fn begin_serving(&self) {
        self.0.serving.store(true, Ordering::Release);
    }

    /// Whether a reload has been asked for, during start-up.
    pub(crate) fn try_reload(&self) -> bool {
        Vec::from_iter(self.0.receiver.try_iter()).contains(&Request::Reload)
    }

    pub(crate) fn next(&self) -> Request {
        loop {
            match self.0.receiver.try_recv() {
                Ok(request) => return request,
                Err(_) => self.0.arrived.wait(None),
            }
        }
    }
}
