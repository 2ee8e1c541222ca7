//! A running node: its parts, and what they offer to SQL sessions and to monitoring.

use std::sync::Arc;

use tokio::runtime::Handle;
use wakeline_auth::Gate;
use wakeline_engine::{Engine, Role, Running};
use wakeline_monitor::{Heartbeats, Watched};
use wakeline_rpc::{PromotionKind, Roles};
use wakeline_sql::{Host, PromotionDone, ReceiverStatus, WorkerSessions};
use wakeline_subscriber::{Relay, Subscriber, Subscriptions};
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Latch, Result, Thread};
use wakeline_walreceiver::{Receiver, SlotRelay};
use wakeline_walsender::Shutdown;

use crate::archiving::ArchiveWorkers;
use crate::controller::{Controller, NodeParts};
use crate::directory::{DataDirectory, RESTORED};
use crate::peers::Peers;
use crate::reload::Reloader;
use crate::signals::{Request, Signals};

pub(crate) struct Node {
    pub directory: Arc<DataDirectory>,
    pub engine: Arc<Engine>,
    pub controller: Arc<Controller>,
    pub archive: Arc<ArchiveWorkers>,
    pub subscriber: Arc<Subscriber>,
    pub shutdown: Arc<Shutdown>,
    pub requests: Signals,
    reloader: Reloader,
    /// The error for which the node has asked itself to stop.
    failure: Mutex<Option<Error>>,
}

impl Node {
    /// Starts the threads that work beside the engine's own.
    pub fn start(
        directory: DataDirectory,
        running: Running,
        peers: Peers,
        gate: Arc<Gate>,
        runtime: &Handle,
        requests: Signals,
        overrides: Vec<(String, String)>,
    ) -> Result<Arc<Node>> {
        let engine = running.engine().clone();
        let segment_bytes = engine.wal().segments().size().bytes();
        engine.config().set_internal("wal_segment_size", &segment_bytes.to_string());
        let slot_proxy = SlotRelay { engine: Arc::downgrade(&engine), runtime: runtime.clone() };
        engine.set_slot_proxy(Box::new(slot_proxy));

        let directory = Arc::new(directory);
        let subscriber = Subscriber::new(engine.clone());
        if directory.has(RESTORED) {
            cut_ties_to_original(&engine, &subscriber)?;
            directory.clear(RESTORED)?;
        }
        let archive = Arc::new(ArchiveWorkers::start(&engine)?);
        let reloader = Reloader { engine: engine.clone(), gate };
        let parts = NodeParts {
            directory: directory.clone(),
            engine: engine.clone(),
            archive: archive.clone(),
            subscriber: subscriber.clone(),
            reloader: reloader.clone(),
            requests: requests.clone(),
            runtime: runtime.clone(),
            overrides,
        };
        let node = Arc::new(Node {
            controller: Controller::start(parts, peers, running)?,
            directory,
            engine,
            archive,
            subscriber,
            shutdown: Arc::default(),
            requests,
            reloader,
            failure: Mutex::default(),
        });
        node.subscriber.start(Arc::new(node.worker_sessions()))?;
        Ok(node)
    }

    /// Makes the relay's subscription and publication, unless they exist. A primary that has started fenced
    /// does that once it takes writes.
    pub fn establish(self: &Arc<Self>, relay: Relay) -> Result<()> {
        if !(self.directory.role() == Role::Primary && self.engine.in_recovery()) {
            return relay.establish(&self.subscriber, &self.worker_sessions());
        }
        let node = self.clone();
        let establish_later = move || {
            let latch = Arc::<Latch>::default();
            let _each_change_of_role = node.engine.config().changed().subscribe(&latch);
            while node.directory.role() == Role::Primary && node.engine.in_recovery() {
                latch.wait(None);
            }
            node.establish(relay).unwrap_or_else(|cause| node.fail(cause));
        };
        Thread::spawn("relay", establish_later).map(drop)
    }

    fn worker_sessions(self: &Arc<Self>) -> WorkerSessions {
        WorkerSessions { engine: self.engine.clone(), host: self.clone() }
    }

    /// Asks the node to stop, and to exit with `cause`.
    pub fn fail(&self, cause: Error) {
        *self.failure.lock() = Some(cause);
        self.requests.send(Request::Stop);
    }

    /// The error that was given to [`fail`](Self::fail), if any was.
    pub fn outcome(&self) -> Result<()> {
        self.failure.lock().take().map_or(Ok(()), Err)
    }
}

/// Keeps a restored node from reading the slots and the archive of the cluster that it was restored from.
fn cut_ties_to_original(engine: &Engine, subscriber: &Subscriber) -> Result<()> {
    if engine.in_recovery() {
        return Ok(());
    }
    engine.history().forget_archive()?;
    for name in subscriber.disable_all()? {
        tracing::warn!(
            "subscription \"{}\" has been disabled, because its slot belongs to the original; if that is gone \
             for good, use ALTER SUBSCRIPTION ... ENABLE",
            name.escape_debug()
        );
    }
    Ok(())
}

impl Watched for Node {
    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn receiver(&self) -> Option<Arc<Receiver>> {
        self.controller.receiver()
    }

    fn fenced_by(&self) -> Option<Error> {
        self.controller.fenced_by()
    }

    fn heartbeats(&self) -> Option<Heartbeats> {
        let status = self.controller.group()?.status();
        Some(Heartbeats { leader: status.leader, healthy: status.healthy })
    }

    fn subscriptions(&self) -> &Subscriber {
        &self.subscriber
    }
}

impl Host for Node {
    fn reload_configuration(&self) {
        self.reloader.reload();
    }

    fn request_promotion(self: Arc<Self>, done: PromotionDone) -> Result<()> {
        let promote = move || {
            let outcome = self.controller.promote(PromotionKind::Failover);
            if let Err(cause) = &outcome {
                tracing::error!("the promotion has failed: {cause}");
            }
            done(outcome);
        };
        Thread::spawn("promotion", promote).map(drop)
    }

    fn subscriber(&self) -> Arc<dyn Subscriptions> {
        self.subscriber.clone()
    }

    fn receiver_status(&self) -> Option<ReceiverStatus> {
        let status = self.controller.receiver()?.status()?;
        let wal = self.engine.wal();
        let timeline = wal.segments().timeline();
        Some(ReceiverStatus {
            pid: status.pid,
            status: "streaming",
            receive_start: Some((status.start, timeline)),
            flushed: Some(wal.flushed()),
            written: Some(wal.tip().end),
            received_timeline: Some(timeline),
            last_message_sent: status.last_sent,
            last_message_received: Some(status.last_heard),
            latest_end: Some(status.upstream_end),
            slot_name: status.slot,
            sender_host: status.upstream.host().to_owned(),
            sender_port: status.upstream.port(),
            conninfo: status.upstream.without_secrets().to_string(),
        })
    }
}
