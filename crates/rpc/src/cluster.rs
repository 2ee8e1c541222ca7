//! The `Cluster` service.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tonic::{Request, Response, Status};
use wakeline_election::Envelope;
use wakeline_engine::Engine;
use wakeline_peers::{Address, ClusterKey, Member, NodeId, PeerRequest, PeerState};
use wakeline_proto::cluster_server::Cluster;
use wakeline_proto::{
    self as proto, AwaitReplayRequest, FollowRequest, HandedSettings, IdentifyRequest, Identity,
    JoinRequest, JoinResponse, PromoteRequest, RemoveMemberRequest, SwitchoverRequest,
    SwitchoverResponse, to_status,
};
use wakeline_settings::{ConnInfo, is_host};
use wakeline_types::{Backend, Error, Lsn, Result, SqlState, Timestamp, WaitEvent, world};
use wakeline_walreceiver::SystemIdentity;

use crate::Services;
use crate::access::Access;
use crate::call::{Caller, violation};
use crate::replication::read_system_identity;

/// A member's name may be its address, and a host name can have 253 bytes.
const NAME_BYTES_MAX: usize = 260;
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

    /// Lists a new member, and returns the cluster key once a majority has the list.
    fn admit_member(&self, joiner: Joiner, backend: &Backend) -> Result<ClusterKey>;

    fn remove_member(&self, name: &str, backend: &Arc<Backend>) -> Result<()>;

    /// The cluster key, if this node is a member of a group. This never blocks.
    fn member_key(&self) -> Option<ClusterKey>;

    /// Passes on a message of the election, from the member at `address`. This never blocks. It
    /// returns false if this node takes no part in elections now.
    fn deliver(&self, envelope: Envelope, address: Address) -> bool;

    /// Says that the connection from a member has ended. This never blocks.
    fn hang_up(&self, member: NodeId);
}

/// A node that asks to become a member.
#[derive(Clone, Debug)]
pub struct Joiner {
    pub member: Member,
    /// Where it found the primary.
    pub primary: Address,
    /// The cluster of the data that it already has, if it has any.
    pub identity: Option<SystemIdentity>,
    /// When it sent the request, by its own clock.
    pub sent: Timestamp,
}

impl Joiner {
    fn of(request: &JoinRequest, source: IpAddr) -> Result<Joiner> {
        let seen = source.to_canonical().to_string();
        let host = if request.host.is_empty() { &seen } else { &request.host };
        let address = read_address(host, request.port)?;
        let name = if request.name.is_empty() { address.to_string() } else { request.name.clone() };
        if request.node_id == 0 || name.len() > NAME_BYTES_MAX || name.contains(char::is_control) {
            return Err(violation("the request has an invalid name or id"));
        }
        let lineage = request.lineage.as_ref();
        Ok(Joiner {
            member: Member { id: NodeId(request.node_id), name, address, is_voter: false },
            primary: read_address(&request.primary_host, request.primary_port)?,
            identity: lineage.map(|lineage| read_system_identity(Some(lineage))).transpose()?,
            sent: Timestamp::from_unix_micros(request.sent_unix_micros),
        })
    }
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
    let members = engine.roster().members();
    let own = engine.roster().node_id().and_then(|id| members.get(id));
    let primary_id = engine.roster().applied().map(|logged| logged.roster.primary.id);
    let describe = |member: &Member| proto::Member {
        name: member.name.clone(),
        host: member.address.host.clone(),
        port: member.address.port.into(),
        voter: member.is_voter,
        primary: Some(member.id) == primary_id,
        node_id: member.id.0,
    };
    Identity {
        members: members.iter().map(describe).collect(),
        member_name: own.map(|own| own.name.clone()).unwrap_or_default(),
        lineage: Some(SystemIdentity::of(engine).to_message()),
        primary,
        flushed,
        oldest: engine.history().readable_from().0,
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

    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>, Status> {
        let caller = Caller::new(&request, "Join", Access::Administer);
        let source = caller.credentials.peer.address.ip();
        let roles = self.roles.clone();
        let request = request.into_inner();
        self.answer(caller.with_client(request.client.clone()), move |connection| {
            let key = roles.admit_member(Joiner::of(&request, source)?, connection.backend())?;
            Ok(JoinResponse { key: serde_json::to_vec(&key).expect("a key is four numbers") })
        })
        .await
    }

    async fn remove_member(
        &self,
        request: Request<RemoveMemberRequest>,
    ) -> Result<Response<Identity>, Status> {
        let caller = Caller::new(&request, "RemoveMember", Access::Administer);
        let roles = self.roles.clone();
        let RemoveMemberRequest { client, name } = request.into_inner();
        self.answer(caller.with_client(client), move |connection| {
            roles.remove_member(&name, connection.backend())?;
            Ok(identity(connection.engine()))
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
