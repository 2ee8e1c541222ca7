//! The receiver's thread: connect, stream, and on any failure back off and connect again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use std::time::Duration;

use tokio::runtime::Handle;
use wakeline_engine::Engine;
use wakeline_feedback::SyncState;
use wakeline_peers::{Address, NodeId, Promise};
use wakeline_settings::ConnInfo;
use wakeline_types::sync::Mutex;
use wakeline_types::{
    Backend, BackendKind, Backoff, Latch, Lsn, Pid, Result, SqlState, Thread, TimelineId,
    Timestamp, world,
};

use crate::fallback::Fallback;
use crate::session;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), 1.5);

/// The state of the current connection, for `pg_stat_wal_receiver`.
#[derive(Clone, Debug)]
pub struct ReceiverStatus {
    pub pid: Pid,
    /// The upstream's connection string, without its password.
    pub upstream: ConnInfo,
    pub slot: Option<String>,
    pub start: Lsn,
    pub last_heard: Timestamp,
    /// When the upstream sent its last log or keepalive, by its own clock.
    pub last_sent: Option<Timestamp>,
    /// The end of the upstream's log as it last reported it, and when that report arrived.
    pub upstream_end: (Lsn, Timestamp),
    /// This standby's `sync_state`, as the upstream last reported it.
    pub sync_state: Option<SyncState>,
}

impl ReceiverStatus {
    pub(crate) fn new(pid: Pid, upstream: &ConnInfo, slot: &str, start: Lsn) -> ReceiverStatus {
        let now = Timestamp::now();
        let slot = Some(slot.to_owned()).filter(|slot| !slot.is_empty());
        ReceiverStatus {
            pid,
            upstream: upstream.without_secrets(),
            slot,
            start,
            last_heard: now,
            last_sent: None,
            upstream_end: (start, now),
            sync_state: None,
        }
    }
}

/// An event that the receiver reports to the node. The callback runs on the receiver's thread, so
/// it must not wait for that thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Milestone {
    /// The upstream has accepted this node's log as a prefix of its own.
    Streaming,
    /// This node's log goes past a fork in the upstream's history, or the upstream no longer has
    /// the log that a member needs. The node must restart, and rewind or take a base backup.
    Parted,
    /// The primary at this address is on an older timeline than this node has reached or promised.
    OutdatedPrimary(Address),
}

/// The node that a receiver works for. When its promise changes, the node starts a new receiver.
#[derive(Clone, Debug)]
pub struct Follower {
    pub id: NodeId,
    pub promise: Option<Promise>,
    pub is_member: bool,
}

#[derive(Default)]
struct Control {
    stopping: bool,
    /// Each connection has its own backend, so that terminating the backend only causes a
    /// reconnect.
    backend: Option<Arc<Backend>>,
}

pub(crate) struct Shared {
    pub engine: Arc<Engine>,
    pub runtime: Handle,
    pub follower: Follower,
    pub status: Mutex<Option<ReceiverStatus>>,
    pub report: Box<dyn Fn(Milestone) + Send + Sync>,
    pub awaited: AtomicBool,
    pub newest_timeline: AtomicU32,
    control: Mutex<Control>,
    /// Wakes the thread while it waits between connections.
    latch: Arc<Latch>,
}

pub struct Receiver {
    shared: Arc<Shared>,
    thread: Mutex<Option<Thread>>,
}

impl Receiver {
    /// Starts a thread that follows `primary_conninfo`, including later changes to it, until
    /// stopped.
    pub fn start(
        engine: Arc<Engine>,
        runtime: Handle,
        follower: Follower,
        report: impl Fn(Milestone) + Send + Sync + 'static,
    ) -> Result<Receiver> {
        let shared = Arc::new(Shared {
            engine,
            runtime,
            follower,
            status: Mutex::default(),
            report: Box::new(report),
            awaited: false.into(),
            newest_timeline: 0.into(),
            control: Mutex::default(),
            latch: Arc::default(),
        });
        let running = shared.clone();
        let thread = Thread::spawn("walreceiver", move || running.run())?;
        Ok(Receiver { shared, thread: Mutex::new(Some(thread)) })
    }

    /// Returns `None` unless the receiver is streaming.
    pub fn status(&self) -> Option<ReceiverStatus> {
        self.shared.status.lock().clone()
    }

    /// Whether the upstream last reported that no consumer can get ahead of this node.
    pub fn was_awaited(&self) -> bool {
        self.shared.awaited.load(Ordering::Acquire)
    }

    /// The newest timeline that any upstream has reported, whether or not this node has followed
    /// it.
    pub fn newest_timeline(&self) -> TimelineId {
        TimelineId(self.shared.newest_timeline.load(Ordering::Acquire))
    }

    /// Once this returns, nothing more is appended to the log.
    pub fn stop(&self) {
        let backend = {
            let mut control = self.shared.control.lock();
            control.stopping = true;
            control.backend.clone()
        };
        backend.inspect(|backend| backend.terminate(Backend::administrator_command()));
        self.shared.latch.set();
        let thread = self.thread.lock().take();
        if let Some(thread) = thread {
            thread.join();
        }
    }
}

impl Shared {
    fn run(&self) {
        let _subscription = self.engine.config().changed().subscribe(&self.latch);
        let mut backoff = BACKOFF;
        // The cause of the last logged wait, kept so that a repeated cause is logged only once.
        let mut logged: Option<SqlState> = None;
        let mut fallback = Fallback::default();
        while !self.control.lock().stopping {
            let settings = self.engine.config().current();
            let has_upstream = !settings.primary_conninfo.is_empty();
            let has_archive = !settings.restore_command.is_empty();
            if !has_upstream && !has_archive {
                if logged.replace(SqlState::WARNING) != Some(SqlState::WARNING) {
                    tracing::warn!("this standby has no primary_conninfo, and waits for one");
                }
                self.latch.wait(None);
                continue;
            }
            let began = world::now();
            let outcome = self.connect(&mut |upstream, start| {
                logged = None;
                (self.report)(Milestone::Streaming);
                tracing::info!(
                    "streaming the log from {}:{} at {start}",
                    upstream.host(),
                    upstream.port()
                );
            });
            *self.status.lock() = None;
            let mut longest_pause = settings.wal_retrieve_retry_interval;
            if self.follower.is_member || self.engine.positions().needs_majority() {
                longest_pause = longest_pause.min(settings.election_timeout / 2);
            }
            // A connection that fails as soon as it is made must not reset the back-off.
            if world::now() - began > backoff.peek(longest_pause) + Duration::from_secs(1) {
                backoff.reset();
            }
            match outcome {
                Ok(()) if has_upstream => {
                    backoff.reset();
                    continue;
                }
                Ok(()) => {}
                Err(cause) => {
                    if !self.control.lock().stopping
                        && logged.replace(cause.code) != Some(cause.code)
                    {
                        tracing::warn!("could not stream the log, and will keep trying: {cause}");
                    }
                }
            }
            if has_archive && self.restore(&mut fallback) {
                backoff.reset();
            }
            self.latch.wait(Some(world::now() + backoff.next_pause(longest_pause)));
        }
    }

    /// Returns whether the archive had more log.
    fn restore(&self, fallback: &mut Fallback) -> bool {
        let backend = wakeline_archive::unlisted_backend("startup");
        self.set_backend(&backend) && fallback.restore(&self.engine, &backend)
    }

    /// Records `backend` as the one that [`Receiver::stop`] terminates. Returns false if the
    /// receiver is already stopping.
    fn set_backend(&self, backend: &Arc<Backend>) -> bool {
        let mut control = self.control.lock();
        control.backend = Some(backend.clone());
        !control.stopping
    }

    fn connect(&self, connected: &mut dyn FnMut(&ConnInfo, Lsn)) -> Result<()> {
        let backend = self.engine.backends().register(BackendKind::Worker("walreceiver"))?;
        if !self.set_backend(&backend) {
            return Ok(());
        }
        let settings = self.engine.config().current();
        if settings.primary_conninfo.is_empty() {
            Ok(())
        } else {
            session::stream(self, &backend, &settings, connected)
        }
    }
}
