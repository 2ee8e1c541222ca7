//! Failover slots on a standby: commands and leases go up to the primary.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use wakeline_engine::{Engine, Lease, SlotAction, SlotCommand, SlotProxy, is_unreachable};
use wakeline_proto::channel::Channel;
use wakeline_proto::replication_client::ReplicationClient;
use wakeline_proto::tasks::{Task, sleep};
use wakeline_proto::use_slot_request::Request;
use wakeline_proto::{
    self as proto, Client, SlotProgress, StartSlotUse, UseSlotRequest, from_status,
};
use wakeline_slots::SlotState;
use wakeline_types::{
    Backend, CommitNo, Error, Latch, Lsn, Result, SqlState, TimelineId, WaitEvent, world,
};

use crate::discovery::{Hosts, discover};
use crate::task::call_upstream;
use crate::{Found, SystemIdentity};

const WAITING: WaitEvent = WaitEvent::new("IPC", "SlotUpstream");
const RETRY: Duration = Duration::from_millis(100);
/// How long to retry a slot that is in use upstream. The user may be this lease's own lost
/// connection, which the upstream has not noticed yet.
const IN_USE_RETRY_TIME: Duration = Duration::from_secs(35);
/// How long a finished reader waits for the upstream to confirm that the slot is free.
const RELEASE_TIME: Duration = Duration::from_secs(1);

pub fn progress_of(slot: &SlotState) -> SlotProgress {
    SlotProgress {
        confirmed: slot.logical.as_ref().map_or(0, |logical| logical.confirmed_flush.0),
        restart: slot.restart_lsn.unwrap_or_default().0,
        catalog_xmin: slot.holds.catalog_xmin.unwrap_or_default().0,
        timeline: slot.logical.as_ref().map_or(0, |logical| logical.timeline.0),
        two_phase_at: slot
            .logical
            .as_ref()
            .and_then(|logical| logical.two_phase_at)
            .unwrap_or_default()
            .0,
        xmin: slot.holds.xmin.unwrap_or_default().0,
        rewinds: slot.rewinds(),
    }
}

/// `slot`, with the positions of `progress`.
pub fn apply_progress(mut slot: SlotState, progress: SlotProgress) -> SlotState {
    if let Some(logical) = &mut slot.logical {
        logical.confirmed_flush = Lsn(progress.confirmed);
        logical.timeline = TimelineId(progress.timeline);
        logical.two_phase_at = Lsn(progress.two_phase_at).nonzero();
        logical.rewinds = progress.rewinds;
        slot.restart_lsn = Some(Lsn(progress.restart));
        slot.holds.catalog_xmin = Some(CommitNo(progress.catalog_xmin));
        slot.holds.xmin = (progress.xmin != 0).then_some(CommitNo(progress.xmin));
    }
    slot
}

fn lost() -> Error {
    Error::new(SqlState::CONNECTION_FAILURE, "the upstream server ended the call")
}

/// The settings and identity with which a call to the upstream was opened. If they change, the call
/// must be opened again.
#[derive(Clone, PartialEq)]
struct Route {
    hosts: Result<Hosts>,
    identity: SystemIdentity,
    name: String,
}

impl Route {
    fn of(engine: &Engine) -> Route {
        let settings = engine.config().current();
        Route {
            hosts: Hosts::of(engine, &settings),
            identity: SystemIdentity::of(engine),
            name: settings.standby_name(),
        }
    }

    async fn connect(&self) -> Result<(ReplicationClient<Channel>, Option<Client>)> {
        let hosts = self.hosts.clone()?;
        if hosts.is_empty() {
            return Err(Error::new(
                SqlState::UNABLE_TO_CONNECT,
                "this standby has no primary_conninfo",
            ));
        }
        let Found { channel, target, .. } = discover(hosts, Some(self.identity.clone())).await?;
        Ok((ReplicationClient::new(channel), Some(Client::new(&target, &self.name))))
    }
}

/// One `UseSlot` call.
struct Call {
    route: Route,
    requests: mpsc::Sender<UseSlotRequest>,
    responses: Streaming<SlotProgress>,
}

impl Call {
    async fn open(route: Route, slot: String) -> Result<(Call, SlotProgress)> {
        let (mut service, client) = route.connect().await?;
        let (requests, outbound) = mpsc::channel(1);
        let start = Request::Start(StartSlotUse {
            client,
            slot,
            lineage: Some(route.identity.to_message()),
        });
        requests.send(UseSlotRequest { request: Some(start) }).await.map_err(|_| lost())?;
        let mut responses = service
            .use_slot(ReceiverStream::new(outbound))
            .await
            .map_err(from_status)?
            .into_inner();
        let progress = responses.message().await.map_err(from_status)?.ok_or_else(lost)?;
        Ok((Call { route, requests, responses }, progress))
    }

    /// Sends each new position. Returns true when the reader finishes, and false if the call must
    /// be opened again.
    async fn relay(
        mut self,
        engine: &Engine,
        progress: &mut watch::Receiver<SlotProgress>,
    ) -> bool {
        loop {
            let request =
                UseSlotRequest { request: Some(Request::Progress(*progress.borrow_and_update())) };
            if self.route != Route::of(engine) || self.requests.send(request).await.is_err() {
                return false;
            }
            tokio::select! {
                biased;
                changed = progress.changed() => if changed.is_err() { break },
                _ = self.responses.message() => return false,
            }
        }
        drop(self.requests);
        drop(self.responses.message().await);
        true
    }
}

/// The position up to which a lease's reader may send. There is no limit while the lease is
/// connected.
struct SendLimit {
    end: AtomicU64,
    reader: Arc<Backend>,
}

impl SendLimit {
    fn set(&self, end: Lsn) {
        self.end.store(end.0, Ordering::Release);
        self.reader.latch().set();
    }
}

/// Keeps a lease through lost connections, until its reader has finished or this node is promoted.
async fn keep_lease(
    first: Call,
    engine: &Engine,
    slot: String,
    limit: &SendLimit,
    mut progress: watch::Receiver<SlotProgress>,
) -> Result<()> {
    let mut call = first;
    while !call.relay(engine, &mut progress).await {
        limit.set(engine.wal().flushed());
        let mut in_use_since = None;
        call = loop {
            if !engine.in_recovery() {
                limit.set(Lsn::MAX);
                return Ok(());
            }
            match Call::open(Route::of(engine), slot.clone()).await {
                Ok((_, theirs)) if theirs.rewinds != progress.borrow().rewinds => {
                    return Err(wakeline_slots::rewound(&slot));
                }
                Ok((call, _)) => break call,
                Err(error)
                    if error.code == SqlState::OBJECT_IN_USE
                        && world::now() - *in_use_since.get_or_insert_with(world::now)
                            < IN_USE_RETRY_TIME => {}
                Err(error) if !is_unreachable(&error) && engine.in_recovery() => return Err(error),
                Err(_) if progress.has_changed().is_err() => return Ok(()),
                Err(_) => {}
            }
            sleep(RETRY).await;
        };
        limit.set(Lsn::MAX);
    }
    Ok(())
}

struct SetWhenDropped(Arc<Latch>);

impl Drop for SetWhenDropped {
    fn drop(&mut self) {
        self.0.set();
    }
}

struct RelayedLease {
    limit: Arc<SendLimit>,
    progress: Option<watch::Sender<SlotProgress>>,
    /// This latch is set when the task ends.
    finished: Arc<Latch>,
    _task: Task,
}

impl Lease for RelayedLease {
    fn covers_up_to(&self) -> Lsn {
        Lsn(self.limit.end.load(Ordering::Acquire))
    }

    fn report(&self, state: &SlotState) {
        let now = progress_of(state);
        if let Some(progress) = &self.progress {
            progress.send_if_modified(|sent| std::mem::replace(sent, now) != now);
        }
    }
}

impl Drop for RelayedLease {
    fn drop(&mut self) {
        self.progress = None;
        self.finished.wait(Some(world::now() + RELEASE_TIME));
    }
}

pub struct SlotRelay {
    pub engine: Weak<Engine>,
    pub runtime: Handle,
}

impl SlotProxy for SlotRelay {
    fn command(&self, backend: &Backend, slot: &str, command: SlotCommand) -> Result<Lsn> {
        let engine = self.engine.upgrade().ok_or_else(lost)?;
        let route = Route::of(&engine);
        let named = proto::SlotCommand {
            slot: slot.to_owned(),
            repeat: command.repeat,
            hops: command.hops,
            ..Default::default()
        };
        let request = match command.action {
            SlotAction::Create { database, plugin, two_phase } => {
                proto::SlotCommand { database, plugin, two_phase, ..named }
            }
            SlotAction::Drop { wait } => proto::SlotCommand { wait, ..named },
            SlotAction::Rewind { position } => {
                proto::SlotCommand { rewind_to: position.0, ..named }
            }
        };
        call_upstream(
            &self.runtime,
            &engine,
            backend,
            || backend.sleep(WAITING, None),
            async move {
                let (mut service, client) = route.connect().await?;
                let response = service
                    .command_slot(proto::SlotCommand { client, ..request })
                    .await
                    .map_err(from_status)?;
                Ok(Lsn(response.into_inner().position))
            },
        )
    }

    fn lease(
        &self,
        backend: &Arc<Backend>,
        slot: &SlotState,
    ) -> Result<(Box<dyn Lease>, SlotState)> {
        let engine = self.engine.upgrade().ok_or_else(lost)?;
        let name = slot.name.to_string();
        let (call, theirs) = call_upstream(
            &self.runtime,
            &engine,
            backend,
            || backend.sleep(WAITING, None),
            Call::open(Route::of(&engine), name.clone()),
        )?;
        // This node's copy of the slot may lag. Send the primary's own xmin back, so that a stale
        // value does not replace it.
        let first = SlotProgress { xmin: theirs.xmin, ..progress_of(slot) };
        let (progress, watched) = watch::channel(first);
        let finished = Arc::<Latch>::default();
        let limit = Arc::new(SendLimit { end: Lsn::MAX.0.into(), reader: backend.clone() });
        let task_limit = limit.clone();
        let on_exit = SetWhenDropped(finished.clone());
        let task = Task::spawn(&self.runtime, async move {
            let _on_exit = on_exit;
            let still_read = watched.clone();
            let outcome = keep_lease(call, &engine, name, &task_limit, watched).await;
            if let Err(error) = outcome
                && still_read.has_changed().is_ok()
            {
                task_limit.reader.terminate(error);
            }
        });
        Ok((
            Box::new(RelayedLease { limit, progress: Some(progress), finished, _task: task }),
            apply_progress(slot.clone(), theirs),
        ))
    }
}
