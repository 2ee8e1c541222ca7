//! The gRPC services, which are thin adapters from `proto/` to the walsender, decoding and
//! backups; and the read-only HTTP endpoints.
//!
//! Invariant: the runtime only moves messages. Each call does its work on a thread of its own,
//! joined to the runtime by bounded queues, so a slow client costs bounded memory and slows nobody.
//!
//! Lock order: no other lock is taken while either of a [`Peer`]'s two locks is held.

mod access;
mod buffer_pool;
mod call;
mod changes;
mod cluster;
mod events;
mod filter;
mod login_socket;
mod monitor;
mod peers;
mod probes;
mod replication;
mod schema;
mod since;
mod slot_relay;
mod snapshot;
mod tokens;
mod values;
mod web;

use std::sync::Arc;

use tokio_stream::{Stream, StreamExt};
use tonic::body::Body;
use tonic::codegen::http::{Method, Request};
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tower::ServiceExt;
use wakeline_auth::Gate;
use wakeline_engine::Engine;
use wakeline_proto::access_server::AccessServer;
use wakeline_proto::changes_server::ChangesServer;
use wakeline_proto::cluster_server::ClusterServer;
use wakeline_proto::monitor_server::MonitorServer;
use wakeline_proto::peers_server::PeersServer;
use wakeline_proto::replication_server::ReplicationServer;
use wakeline_walsender::Shutdown;

pub use cluster::{Joiner, PromotionKind, Roles};
pub use login_socket::{LoginSocket, Peer};
pub use monitor::Monitor;
pub use web::refuse_http;

/// The largest part of a request is a timeline history. This limit leaves room for 10,000 forks.
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// Pings detect a standby that has vanished, so that the slots that it leased are released.
const PING_INTERVAL: std::time::Duration = std::time::Duration::from_secs(15);
const MAX_CALLS_PER_CONNECTION: u32 = 1024;

#[derive(Clone)]
pub struct Services {
    pub engine: Arc<Engine>,
    pub gate: Arc<Gate>,
    pub shutdown: Arc<Shutdown>,
    pub roles: Arc<dyn Roles>,
    pub monitor: Monitor,
}

impl Services {
    /// The services that nodes and consumers call, with no transport in front of them.
    pub fn routes(self) -> Routes {
        Routes::new(ClusterServer::new(self.clone()))
            .add_service(ChangesServer::new(self.clone()))
            .add_service(PeersServer::new(self.clone()))
            .add_service(ReplicationServer::new(self))
            .prepare()
    }

    /// Serves `connections` until `stop`, and then until the calls in progress have ended.
    pub async fn serve(
        self,
        connections: impl Stream<Item = LoginSocket>,
        stop: impl Future<Output = ()>,
    ) {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(wakeline_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        // Under TLS a browser speaks HTTP/2 too. Every gRPC call is a POST, so other methods go to
        // the HTTP endpoints.
        let services = self.clone();
        let with_pages = tower::layer::layer_fn(move |calls: Routes| {
            let shared = Arc::new(services.clone());
            tower::service_fn(move |request: Request<Body>| {
                let calls = calls.clone();
                let services = shared.clone();
                async move {
                    match *request.method() {
                        Method::POST => calls.oneshot(access::check_host(request)).await,
                        _ => Ok(services.respond_to_http2(request.into_parts().0).await),
                    }
                }
            })
        });
        let served = tonic::transport::Server::builder()
            .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_INTERVAL))
            .http2_max_header_list_size(web::HEADER_BYTES_MAX)
            .layer(with_pages)
            .add_service(
                HealthServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(
                MonitorServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
            )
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
            .add_service(
                PeersServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(ReplicationServer::new(self).max_decoding_message_size(MAX_REQUEST_BYTES))
            .serve_with_incoming_shutdown(connections.map(Ok::<_, std::io::Error>), stop);
        if let Err(cause) = served.await {
            tracing::error!("the gRPC services have stopped: {cause}");
        }
    }
}
