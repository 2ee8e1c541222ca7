//! The gRPC services: thin adapters from `proto/` to the walsender, decoding and backups.
//!
//! Invariant: the runtime only moves messages. Each call does its work on a thread of its own,
//! joined to the runtime by bounded queues, so a slow client costs bounded memory and slows nobody.
//!
//! No locks of its own.

mod call;
mod changes;
mod events;
mod replication;

use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_stream::{Stream, StreamExt};
use wakeline_engine::Engine;
use wakeline_proto::changes_server::ChangesServer;
use wakeline_proto::replication_server::ReplicationServer;
use wakeline_walsender::Shutdown;

/// Requests hold names and positions, and nothing larger.
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_CALLS_A_CONNECTION: u32 = 1024;

#[derive(Clone)]
pub struct Services {
    pub engine: Arc<Engine>,
    pub shutdown: Arc<Shutdown>,
}

impl Services {
    /// Serves `connections` until `stop`, and then until the calls in progress have ended.
    pub async fn serve(
        self,
        connections: impl Stream<Item = TcpStream>,
        stop: impl Future<Output = ()>,
    ) {
        let served = tonic::transport::Server::builder()
            .max_concurrent_streams(MAX_CALLS_A_CONNECTION)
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
