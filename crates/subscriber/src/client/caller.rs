//! Makes a connection wait on a backend's latch, so that cancelling or terminating the backend ends
//! every wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_auth::{Encryption, Stream, hosts, socket};
use wakeline_pgclient::{Caller, Wait, connection_lost};
use wakeline_settings::ConnInfo;
use wakeline_types::{Backend, Error, Interest, Result, RetryClass, Severity, SqlState, WaitEvent};

use super::pace::Pace;

#[derive(Clone)]
pub struct BackendCaller {
    pub backend: Arc<Backend>,
    /// What `pg_stat_activity` shows while the backend waits for the publisher.
    pub wait_event: WaitEvent,
    pace: Pace,
}

impl BackendCaller {
    pub fn new(backend: &Arc<Backend>) -> BackendCaller {
        BackendCaller {
            backend: backend.clone(),
            wait_event: WaitEvent::new("Client", "LibpqwalreceiverReceive"),
            pace: Pace::new(Instant::now()),
        }
    }
}

impl Caller for BackendCaller {
    /// The largest storable row fits, in hexadecimal and with its old values.
    const MESSAGE_BYTES_MAX: usize = 640 << 20;

    /// A DNS look-up cannot be interrupted, so the blocking steps run on another thread.
    fn dial(&self, server: &ConnInfo, encryption: Encryption, timeout: Duration) -> Result<Stream> {
        let (sender, outcome) = crossbeam_channel::bounded(1);
        let server = server.clone();
        let latch = self.backend.latch().clone();
        let dial = move || {
            let socket = socket::open(&server, timeout).map_err(|cause| {
                let message = format!("{}: {cause}", hosts::address(&server));
                Error::new(SqlState::UNABLE_TO_CONNECT, message)
                    .hint("Check that a server is running on that host and port.")
            });
            let stream = socket.and_then(|socket| Stream::negotiate(&server, socket, encryption));
            drop(sender.send(stream));
            latch.set();
        };
        crate::worker::spawn(std::thread::Builder::new().name("connect".into()), dial)?;
        let event = WaitEvent::new("Client", "LibpqwalreceiverConnect");
        self.backend.wait_for(event, &[], || outcome.try_recv().ok().transpose())
    }

    fn wait(&mut self, wait: Wait<'_>) -> Result<()> {
        let backend = &self.backend;
        self.pace.received(wait.received_bytes);
        let all_sent = wait.interest == Interest::Read;
        if let Some(nap_end) = self.pace.nap(Instant::now()).filter(|_| all_sent) {
            let until = wait.deadline.map_or(nap_end, |deadline| deadline.min(nap_end));
            return backend.sleep(self.wait_event, Some(until));
        }
        let deadline = backend.wake_by(wait.deadline);
        let sleep = || backend.latch().wait_on_socket(wait.socket, wait.interest, deadline);
        backend.showing(self.wait_event, sleep).map_err(connection_lost)?;
        backend.check()
    }

    fn check(&self) -> Result<()> {
        self.backend.check()
    }

    fn tries_next_host(code: SqlState) -> bool {
        code.retry_class() == RetryClass::Unavailable
    }

    /// A publisher's error must not end the local session, and its position does not refer to the
    /// local query.
    fn on_error(error: Error) -> Error {
        error.severity(Severity::Error).without_position()
    }

    fn on_notice(notice: Error) {
        tracing::info!("the publisher says: {notice}");
    }
}
