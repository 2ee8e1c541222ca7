//! Health checks for load balancers, over HTTP and as `grpc.health.v1`. They need no login, since a
//! load balancer cannot keep a password. They therefore reveal little but the node's role.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::http::StatusCode;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use wakeline_feedback::SyncState;
use wakeline_monitor::{receipt_lag_bytes, replay_lag_bytes};
use wakeline_proto::to_status;
use wakeline_settings::parse_size;
use wakeline_types::Result;

use crate::Services;
use crate::access::Credentials;
use crate::web::{JSON, Reply};

/// The replay lag that `/readiness` allows by default, which is Patroni's.
const READY_LAG_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probe {
    /// The process answers, even if it is starting or stopping.
    Alive,
    Running,
    /// A primary, or a standby that streams and keeps up.
    Ready,
    Primary,
    Replica,
    /// A primary, or a standby that passes [`Probe::Replica`].
    Readable,
    /// A replica with this `sync_state`, or a primary if `or_primary` is set.
    Awaited {
        sync_state: SyncState,
        or_primary: bool,
    },
    /// A replica that no commit waits for.
    Asynchronous,
    /// Patroni's leader of a standby cluster. No Wakeline node passes this probe.
    StandbyLeader,
}

impl Probe {
    /// The paths are Patroni's.
    pub fn at(path: &str) -> Option<Probe> {
        let awaited = |sync_state, or_primary| Probe::Awaited { sync_state, or_primary };
        Some(match path.trim_end_matches('/') {
            "/liveness" => Probe::Alive,
            "/health" => Probe::Running,
            "/readiness" => Probe::Ready,
            "" | "/primary" | "/master" | "/read-write" | "/leader" => Probe::Primary,
            "/replica" => Probe::Replica,
            "/read-only" => Probe::Readable,
            "/sync" | "/synchronous" => awaited(SyncState::Sync, false),
            "/read-only-sync" | "/read-only-synchronous" => awaited(SyncState::Sync, true),
            "/quorum" => awaited(SyncState::Quorum, false),
            "/read-only-quorum" => awaited(SyncState::Quorum, true),
            "/async" | "/asynchronous" => Probe::Asynchronous,
            "/standby-leader" | "/standby_leader" => Probe::StandbyLeader,
            _ => return None,
        })
    }

    fn of_service(name: &str) -> Option<Probe> {
        const SERVICES: [&str; 6] =
            ["Access", "Changes", "Cluster", "Monitor", "Peers", "Replication"];
        let is_ours = name.strip_prefix("wakeline.v1.").is_some_and(|it| SERVICES.contains(&it));
        match name {
            "primary" => Some(Probe::Primary),
            "replica" => Some(Probe::Replica),
            _ => (name.is_empty() || is_ours).then_some(Probe::Running),
        }
    }

    fn passes(self, NodeHealth { stopping, standby, sync_state }: NodeHealth) -> bool {
        match self {
            Probe::Alive => true,
            _ if stopping => false,
            Probe::Running | Probe::Ready | Probe::Readable => true,
            Probe::Primary => !standby,
            Probe::Replica => standby,
            Probe::Awaited { sync_state: wanted, .. } if standby => sync_state == wanted,
            Probe::Awaited { or_primary, .. } => or_primary,
            Probe::Asynchronous => standby && sync_state == SyncState::Async,
            Probe::StandbyLeader => false,
        }
    }
}

/// What a probe's query string asks for besides the role.
struct Conditions {
    lag_bytes: Option<u64>,
    /// Whether the lag is that of the log received, rather than that of replay.
    counts_receipt: bool,
    /// Whether the query asks for a Patroni tag. Wakeline has no tags, so the probe then fails.
    wants_tag: bool,
}

impl Conditions {
    fn of(probe: Probe, query: &str) -> Result<Conditions> {
        let pairs = form_urlencoded::parse(query.as_bytes());
        let value = |name| pairs.clone().find(|(key, _)| key == name).map(|(_, value)| value);
        let lag_bytes = value("lag").map(|lag| parse_size("lag", &lag)).transpose()?;
        let wants_tag = pairs.clone().any(|(key, _)| key.starts_with("tag_"));
        let none = Conditions { lag_bytes: None, counts_receipt: false, wants_tag: false };
        Ok(match probe {
            Probe::Alive | Probe::Primary | Probe::StandbyLeader => none,
            Probe::Ready => Conditions {
                lag_bytes: lag_bytes.or(Some(READY_LAG_BYTES)),
                counts_receipt: value("mode").is_some_and(|mode| mode == "write"),
                ..none
            },
            _ => Conditions { lag_bytes, wants_tag, ..none },
        })
    }
}

#[derive(Clone, Copy)]
struct NodeHealth {
    stopping: bool,
    standby: bool,
    /// A standby that is only `potential`, or is not streaming, counts as asynchronous.
    sync_state: SyncState,
}

impl Services {
    fn node_health(&self) -> NodeHealth {
        let status = self.monitor.node.receiver().and_then(|receiver| receiver.status());
        let sync_state = match status.and_then(|status| status.sync_state) {
            Some(state @ (SyncState::Sync | SyncState::Quorum)) => state,
            Some(SyncState::Async | SyncState::Potential) | None => SyncState::Async,
        };
        NodeHealth {
            stopping: *self.monitor.stopping.borrow(),
            standby: self.engine.in_recovery(),
            sync_state,
        }
    }

    pub(crate) fn answer_probe(&self, probe: Probe, query: &str) -> Result<Reply> {
        let node_health = self.node_health();
        let Conditions { lag_bytes, counts_receipt, wants_tag } = Conditions::of(probe, query)?;
        let mut passes = probe.passes(node_health) && !wants_tag;
        if let Some(limit) = lag_bytes.filter(|_| node_health.standby) {
            let node = &*self.monitor.node;
            let lag = if counts_receipt { receipt_lag_bytes(node) } else { replay_lag_bytes(node) };
            passes &= lag.is_some_and(|lag| lag <= limit);
        }
        let body = serde_json::json!({
            "state": if node_health.stopping { "stopping" } else { "running" },
            "role": if node_health.standby { "replica" } else { "primary" },
        });
        let status = if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        Ok(Reply { status, media_type: JSON, body: format!("{body}\n") })
    }

    fn probe_of(&self, request: &Request<HealthCheckRequest>) -> Result<Option<Probe>, Status> {
        let known = self.gate.require_known(Credentials::of(request).peer.address.ip());
        known.map_err(|error| to_status(&error))?;
        Ok(Probe::of_service(&request.get_ref().service))
    }

    fn health(&self, probe: Option<Probe>) -> HealthCheckResponse {
        let status = match probe.map(|probe| probe.passes(self.node_health())) {
            Some(true) => ServingStatus::Serving,
            Some(false) => ServingStatus::NotServing,
            None => ServingStatus::ServiceUnknown,
        };
        HealthCheckResponse { status: status.into() }
    }
}

#[tonic::async_trait]
impl Health for Services {
    type WatchStream = ReceiverStream<Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let unknown = || Status::not_found("ask about \"\", \"primary\", \"replica\" or a service");
        let probe = self.probe_of(&request)?.ok_or_else(unknown)?;
        Ok(Response::new(self.health(Some(probe))))
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let probe = self.probe_of(&request)?;
        let services = self.clone();
        let (sender, responses) = mpsc::channel(1);
        let mut last_sent = None;
        let mut stopping = self.monitor.stopping.clone();
        tokio::spawn(async move {
            loop {
                // Read the flag before the health, so that the last response is "not serving".
                let is_last = *stopping.borrow_and_update();
                let health = services.health(probe);
                if last_sent.replace(health) != Some(health) {
                    drop(sender.send(Ok(health)).await);
                }
                if is_last {
                    break;
                }
                tokio::select! {
                    Ok(()) = stopping.changed() => {}
                    () = sender.closed() => break,
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(responses)))
    }
}
