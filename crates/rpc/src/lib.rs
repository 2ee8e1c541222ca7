//! The gRPC services: thin adapters from `proto/` to the walsender, decoding and backups.
//!
//! Invariant: the runtime only moves messages. Each call does its work on a thread of its own,
//! joined to the runtime by bounded queues, so a slow client costs bounded memory and slows nobody.
//!
//! Lock order: a connection's two locks are leaves.

mod access;
mod call;
mod changes;
mod cluster;
mod events;
mod filter;
mod link;
mod replication;
mod schema;
mod slot_relay;
mod snapshot;
mod tokens;
mod values;

use std::sync::Arc;

use tokio_stream::{Stream, StreamExt};
use wakeline_auth::Gate;
use wakeline_engine::Engine;
use wakeline_proto::access_server::AccessServer;
use wakeline_proto::changes_server::ChangesServer;
use wakeline_proto::cluster_server::ClusterServer;
use wakeline_proto::replication_server::ReplicationServer;
use wakeline_walsender::Shutdown;

pub use cluster::Roles;
pub use link::{Link, Peer};

/// Requests hold names, positions and a history, which has room here for 10,000 forks.
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// A standby that vanishes must not keep a slot that it leased.
const PING_INTERVAL: std::time::Duration = std::time::Duration::from_secs(15);
const MAX_CALLS_A_CONNECTION: u32 = 1024;

#[derive(Clone)]
pub struct Services {
    pub engine: Arc<Engine>,
    pub gate: Arc<Gate>,
    pub shutdown: Arc<Shutdown>,
    pub roles: Arc<dyn Roles>,
}

impl Services {
    /// The services that nodes and consumers call, with no transport in front of them.
    pub fn routes(self) -> tonic::service::Routes {
        tonic::service::Routes::new(ClusterServer::new(self.clone()))
            .add_service(ChangesServer::new(self.clone()))
            .add_service(ReplicationServer::new(self))
            .prepare()
    }

    /// Serves `connections` until `stop`, and then until the calls in progress have ended.
    pub async fn serve(
        self,
        connections: impl Stream<Item = Link>,
        stop: impl Future<Output = ()>,
    ) {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(wakeline_proto::DESCRIPTORS)
        };
        let served = tonic::transport::Server::builder()
            .max_concurrent_streams(MAX_CALLS_A_CONNECTION)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_INTERVAL))
            .layer(tower::util::MapRequestLayer::new(access::check_host))
            .add_service(reflection().build_v1().expect("the descriptors are valid"))
            .add_service(reflection().build_v1alpha().expect("the descriptors are valid"))
            .add_service(
                AccessServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(
                ClusterServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(
                ChangesServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(ReplicationServer::new(self).max_decoding_message_size(MAX_REQUEST_BYTES))
            .serve_with_incoming_shutdown(connections.map(Ok::<_, std::io::Error>), stop);
        if let Err(cause) = served.await {
            tracing::error!("the gRPC services have stopped: {cause}");
        }
    }
}
