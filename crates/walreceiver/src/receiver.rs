//! The receiver's thread: connect, stream, and on any failure back off and connect again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use std::time::Duration;

use tokio::runtime::Handle;
use wakeline_engine::Engine;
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

/// The connection in hand, for `pg_stat_wal_receiver`.
#[derive(Clone, Debug)]
pub struct ReceiverStatus {
    pub pid: Pid,
    /// Without its password.
    pub upstream: ConnInfo,
    pub slot: Option<String>,
    pub start: Lsn,
    pub last_heard: Timestamp,
    /// When the upstream sent its last log or keepalive, by its own clock.
    pub last_sent: Option<Timestamp>,
    /// The end of the upstream's log when it last said, and the time of that.
    pub upstream_end: (Lsn, Timestamp),
    /// What the upstream last said of this standby, or else nothing.
    pub sync_state: String,
}

impl ReceiverStatus {
    pub(crate) fn new(pid: Pid, upstream: &ConnInfo, slot: &str, start: Lsn) -> ReceiverStatus {
        let (now, slot) = (Timestamp::now(), Some(slot.to_owned()).filter(|slot| !slot.is_empty()));
        ReceiverStatus {
            pid,
            upstream: upstream.without_secrets(),
            slot,
            start,
            last_heard: now,
            last_sent: None,
            upstream_end: (start, now),
            sync_state: String::new(),
        }
    }
}

/// What the node must hear of. It is told on the receiver's thread, and must not wait for that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Milestone {
    /// The upstream has accepted this node's log as its own past.
    Streaming,
    /// This node's log goes past a fork in the upstream's history, and must be mended.
    Parted,
    /// The primary at this address is on an older timeline than this node has reached or promised.
    OutdatedPrimary(Address),
}

/// The node that a receiver works for. When its promise changes, the node starts a new receiver.
#[derive(Clone, Debug)]
pub struct Follower {
    pub id: NodeId,
    pub promise: Option<Promise>,
}

#[derive(Default)]
struct Control {
    stopping: bool,
    /// Each connection has a backend of its own, so that terminating it only makes a new one.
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
    /// For the waits between connections.
    latch: Arc<Latch>,
}

pub struct Receiver {
    shared: Arc<Shared>,
    thread: Mutex<Option<Thread>>,
}

impl Receiver {
    /// Follows `primary_conninfo`, whatever it comes to say, until stopped.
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

    /// `None` unless it is streaming.
    pub fn status(&self) -> Option<ReceiverStatus> {
        self.shared.status.lock().clone()
    }

    /// Whether, when last heard, the primary let no consumer get ahead of this node.
    pub fn was_awaited(&self) -> bool {
        self.shared.awaited.load(Ordering::Acquire)
    }

    /// The newest timeline that an upstream has told of, followed yet or not.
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
        thread.into_iter().for_each(Thread::join);
    }
}

impl Shared {
    fn run(&self) {
        let _subscription = self.engine.config().changed().subscribe(&self.latch);
        let mut backoff = BACKOFF;
        // A wait is logged when its cause changes, and not at every try.
        let mut logged: Option<SqlState> = None;
        let mut fallback = Fallback::default();
        while !self.control.lock().stopping {
            let settings = self.engine.config().current();
            let (has_upstream, has_archive) =
                (!settings.primary_conninfo.is_empty(), !settings.restore_command.is_empty());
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
            let longest_pause = settings.wal_retrieve_retry_interval;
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
        self.enlist(&backend) && fallback.restore(&self.engine, &backend)
    }

    /// Makes `backend` the one that a stop terminates. False if that has come already.
    fn enlist(&self, backend: &Arc<Backend>) -> bool {
        let mut control = self.control.lock();
        control.backend = Some(backend.clone());
        !control.stopping
    }

    fn connect(&self, connected: &mut dyn FnMut(&ConnInfo, Lsn)) -> Result<()> {
        let backend = self.engine.backends().register(BackendKind::Worker("walreceiver"))?;
        if !self.enlist(&backend) {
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
