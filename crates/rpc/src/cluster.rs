//! The `Cluster` service.

use std::time::Duration;

use bytes::Bytes;
use tonic::{Request, Response, Status};
use wakeline_engine::Engine;
use wakeline_peers::{Address, PeerRequest, PeerState};
use wakeline_proto::cluster_server::Cluster;
use wakeline_proto::{
    AwaitReplayRequest, FollowRequest, HandedSettings, IdentifyRequest, Identity, PromoteRequest,
    SwitchoverRequest, SwitchoverResponse, to_status,
};
use wakeline_settings::{ConnInfo, is_host};
use wakeline_types::{Error, Lsn, Result, SqlState, WaitEvent, world};
use wakeline_walreceiver::SystemIdentity;

use crate::Services;
use crate::access::Access;
use crate::call::{Caller, violation};

const REPLAY_TIME: Duration = Duration::from_secs(5);

/// The kind of promotion that an operator, or a primary in a switchover, asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PromotionKind {
    /// The promotion is refused unless it can take the quorum away from the old primary.
    Failover,
    /// The promotion goes ahead even if some peers' promises are missing.
    Forced,
    /// The standby becomes the primary of a copy, and the cluster goes on without it.
    Detached,
    /// The old primary has stopped writing, with its log ending `at` this position.
    Switchover { at: Lsn, settings: Option<HandedSettings> },
}

impl PromotionKind {
    fn of(request: PromoteRequest) -> Result<PromotionKind> {
        let PromoteRequest { planned_at, force, detach, settings, .. } = request;
        match (Lsn(planned_at).nonzero(), force, detach) {
            (None, false, false) => Ok(PromotionKind::Failover),
            (None, true, false) => Ok(PromotionKind::Forced),
            (None, false, true) => Ok(PromotionKind::Detached),
            (Some(at), false, false) => Ok(PromotionKind::Switchover { at, settings }),
            _ => Err(violation("a promotion takes at most one of planned_at, force and detach")),
        }
    }
}

/// The changes of role that the node carries out. Each blocks until it is done.
pub trait Roles: Send + Sync {
    /// Returns warnings for the operator.
    fn promote(&self, kind: PromotionKind) -> Result<Vec<String>>;

    fn switch_over(&self, to: &ConnInfo) -> Result<SwitchoverResponse>;

    fn follow(&self, primary: &Address) -> Result<()>;

    /// Carries out the request of the peer at `address`, which has proved the cluster key. Returns
    /// this node's state afterwards, and any log that was asked for.
    fn answer_peer(&self, request: PeerRequest, address: &Address) -> Result<(PeerState, Bytes)>;
}

/// Validates an address from a client, before it is stored or connected to.
pub(crate) fn read_address(host: &str, port: u32) -> Result<Address> {
    let port = u16::try_from(port).ok().filter(|port| *port > 0 && is_host(host));
    let port = port.ok_or_else(|| violation("the request has an invalid host or port"))?;
    Ok(Address { host: host.to_owned(), port })
}

fn identity(engine: &Engine) -> Identity {
    let primary = !engine.in_recovery();
    let flushed = engine.wal().flushed().0;
    let settings = engine.config().current();
    Identity {
        lineage: Some(SystemIdentity::of(engine).to_message()),
        primary,
        flushed,
        oldest: engine.wal().segments().oldest().0,
        application_name: engine.roster().node_name(),
        slot: settings.primary_slot_name.clone(),
        user: ConnInfo::parse(&settings.primary_conninfo).unwrap_or_default().user().to_owned(),
        warnings: Vec::new(),
    }
}

#[tonic::async_trait]
impl Cluster for Services {
    /// Uses no thread and no walsender, because standbys call this before every attempt to connect.
    async fn identify(
        &self,
        request: Request<IdentifyRequest>,
    ) -> Result<Response<Identity>, Status> {
        // Only a standby sends its own identity. It needs the same access as for streaming, so that
        // it learns here whether it may stream.
        let caller = if request.get_ref().peer.is_some() {
            Caller::new(&request, "IdentifyPeer", Access::Replicate)
        } else {
            Caller::new(&request, "Identify", Access::Inspect)
        };
        let caller = caller.with_client(request.into_inner().client);
        self.authorize(&caller).map_err(|error| to_status(&error))?;
        Ok(Response::new(identity(&self.engine)))
    }

    async fn promote(
        &self,
        request: Request<PromoteRequest>,
    ) -> Result<Response<Identity>, Status> {
        let caller = Caller::new(&request, "Promote", Access::Administer);
        let roles = self.roles.clone();
        let request = request.into_inner();
        self.answer(caller.with_client(request.client.clone()), move |connection| {
            let warnings = roles.promote(PromotionKind::of(request)?)?;
            Ok(Identity { warnings, ..identity(connection.engine()) })
        })
        .await
    }

    async fn switchover(
        &self,
        request: Request<SwitchoverRequest>,
    ) -> Result<Response<SwitchoverResponse>, Status> {
        let caller = Caller::new(&request, "Switchover", Access::Administer);
        let roles = self.roles.clone();
        let SwitchoverRequest { client, to } = request.into_inner();
        self.answer(caller.with_client(client), move |_| roles.switch_over(&ConnInfo::parse(&to)?))
            .await
    }

    async fn await_replay(
        &self,
        request: Request<AwaitReplayRequest>,
    ) -> Result<Response<Identity>, Status> {
        let caller = Caller::new(&request, "AwaitReplay", Access::Inspect);
        let AwaitReplayRequest { client, position } = request.into_inner();
        self.answer(caller.with_client(client), move |connection| {
            let engine = connection.engine();
            let backend = connection.backend();
            let deadline = world::now() + REPLAY_TIME;
            let _subscription = engine.positions().notifiers().replay.subscribe(backend.latch());
            engine.role().require_standby()?;
            while engine.positions().replayed() < Lsn(position) {
                if world::now() >= deadline {
                    let message = format!(
                        "the standby has replayed only to {}, and not to {}",
                        engine.positions().replayed(),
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
        let caller = Caller::new(&request, "Follow", Access::Administer);
        let roles = self.roles.clone();
        let FollowRequest { client, host, port } = request.into_inner();
        self.answer(caller.with_client(client), move |connection| {
            roles.follow(&read_address(&host, port)?).map(|()| identity(connection.engine()))
        })
        .await
    }
}
