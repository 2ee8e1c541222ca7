//! The `Cluster` service.

use std::sync::Arc;
use std::time::Duration;

use tonic::{Request, Response, Status};
use wakeline_engine::Engine;
use wakeline_proto::cluster_server::Cluster;
use wakeline_proto::tasks::run_aside;
use wakeline_proto::{
    AwaitReplayRequest, FollowRequest, IdentifyRequest, Identity, PromoteRequest,
    SwitchoverRequest, SwitchoverResponse, to_status,
};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId, WaitEvent, world};
use wakeline_walreceiver::{Lineage, application_name};

use crate::Services;
use crate::call::Caller;
use crate::replication::read_lineage;

const REPLAY_TIME: Duration = Duration::from_secs(5);

/// The changes of role that the node carries out. Each blocks until it is done.
pub trait Roles: Send + Sync {
    /// With `planned_at`, only if the log ends exactly there.
    fn promote(self: Arc<Self>, planned_at: Option<Lsn>) -> Result<()>;

    fn switch_over(self: Arc<Self>, to: &ConnInfo) -> Result<SwitchoverResponse>;

    fn follow(&self, host: &str, port: u32) -> Result<()>;

    /// A peer is on `timeline`. If this is a primary on an older one, it stops taking writes.
    fn give_way(self: Arc<Self>, timeline: TimelineId);
}

fn identity(engine: &Engine) -> Identity {
    let (primary, flushed, settings) =
        (!engine.in_recovery(), engine.wal().flushed().0, engine.config().current());
    let lineage = Some(Lineage::of(engine).to_message());
    Identity {
        lineage,
        primary,
        flushed,
        oldest: engine.wal().segments().oldest().0,
        application_name: application_name(&settings),
        slot: settings.primary_slot_name.clone(),
    }
}

#[tonic::async_trait]
impl Cluster for Services {
    /// It takes no thread and no place among the senders, since standbys call it before each try.
    async fn identify(
        &self,
        request: Request<IdentifyRequest>,
    ) -> Result<Response<Identity>, Status> {
        // Only a standby brings a lineage, which can make a primary step down.
        let method = if request.get_ref().peer.is_some() { "IdentifyPeer" } else { "Identify" };
        let caller = Caller::new(&request, method);
        let IdentifyRequest { client, peer } = request.into_inner();
        self.authorize(&caller.by(client)).map_err(|error| to_status(&error))?;
        if peer.is_some() {
            let (theirs, segments) = (
                read_lineage(peer.as_ref()).map_err(|error| to_status(&error))?,
                self.engine.wal().segments(),
            );
            if theirs.system == segments.system()
                && theirs.history.timeline() > segments.timeline()
                && !self.engine.in_recovery()
            {
                let roles = self.roles.clone();
                run_aside(move || roles.give_way(theirs.history.timeline())).await;
            }
        }
        Ok(Response::new(identity(&self.engine)))
    }

    async fn promote(
        &self,
        request: Request<PromoteRequest>,
    ) -> Result<Response<Identity>, Status> {
        let (caller, roles) = (Caller::new(&request, "Promote"), self.roles.clone());
        let PromoteRequest { client, planned_at } = request.into_inner();
        self.answer(caller.by(client), move |connection| {
            roles.promote(Lsn(planned_at).nonzero()).map(|()| identity(connection.engine()))
        })
        .await
    }

    async fn switchover(
        &self,
        request: Request<SwitchoverRequest>,
    ) -> Result<Response<SwitchoverResponse>, Status> {
        let (caller, roles) = (Caller::new(&request, "Switchover"), self.roles.clone());
        let SwitchoverRequest { client, to } = request.into_inner();
        self.answer(caller.by(client), move |_| roles.switch_over(&ConnInfo::parse(&to)?)).await
    }

    async fn await_replay(
        &self,
        request: Request<AwaitReplayRequest>,
    ) -> Result<Response<Identity>, Status> {
        let caller = Caller::new(&request, "AwaitReplay");
        let AwaitReplayRequest { client, position } = request.into_inner();
        self.answer(caller.by(client), move |connection| {
            let (engine, backend, deadline) =
                (connection.engine(), connection.backend(), world::now() + REPLAY_TIME);
            let _subscription = engine.replay_notifier().subscribe(backend.latch());
            engine.require_standby()?;
            while engine.replayed() < Lsn(position) {
                if world::now() >= deadline {
                    let message = format!(
                        "the standby has replayed only to {}, and not to {}",
                        engine.replayed(),
                        Lsn(position)
                    );
                    return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                        .hint(
                            "It must be connected and caught up, and neither paused nor delayed.",
                        ));
                }
                backend.sleep(WaitEvent::new("IPC", "WaitForWalReplay"), Some(deadline))?;
            }
            Ok(identity(engine))
        })
        .await
    }

    async fn follow(&self, request: Request<FollowRequest>) -> Result<Response<Identity>, Status> {
        let (caller, roles) = (Caller::new(&request, "Follow"), self.roles.clone());
        let FollowRequest { client, host, port } = request.into_inner();
        self.answer(caller.by(client), move |connection| {
            roles.follow(&host, port).map(|()| identity(connection.engine()))
        })
        .await
    }
}
