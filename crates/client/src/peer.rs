//! A gRPC connection to one server, on which no call can hang for ever.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};
use wakeline_auth::hosts::address;
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::{self as proto, IdentifyRequest, Identity, from_status};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

/// How long a server has to answer, unless the connection string has `connect_timeout`.
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// After this long without a word, the server is asked whether it is still there.
const QUIET_TIME: Duration = Duration::from_secs(2);

pub struct Peer {
    pub server: ConnInfo,
    pub channel: Channel,
    /// What the server said of itself when the connection was made.
    pub identity: Identity,
}

impl Peer {
    pub async fn connect(server: ConnInfo) -> Result<Peer> {
        let channel = promptly(&server, proto::connect(&server)).await?;
        let identity = identify(&server, &channel).await?;
        Ok(Peer { server, channel, identity })
    }

    pub fn client(&self) -> Option<proto::Client> {
        Some(proto::Client::new(&self.server, "wakeline"))
    }

    pub fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }

    pub fn timeline(&self) -> u32 {
        self.identity.lineage.as_ref().map_or(0, |lineage| lineage.timeline)
    }

    pub async fn call<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        self.while_alive(call).await.map(Response::into_inner)
    }

    /// Waits for as long as `work` takes, provided that the server goes on answering. A machine
    /// that freezes or loses power closes no connection.
    pub async fn while_alive<T>(&self, work: impl Future<Output = Result<T, Status>>) -> Result<T> {
        let silence = async {
            loop {
                sleep(QUIET_TIME).await;
                if let Err(error) = identify(&self.server, &self.channel).await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome.map_err(from_status),
            error = silence => Err(error),
        }
    }
}

async fn identify(server: &ConnInfo, channel: &Channel) -> Result<Identity> {
    let request = IdentifyRequest { client: Some(proto::Client::new(server, "")), peer: None };
    let mut service = ClusterClient::new(channel.clone());
    let ask = async { service.identify(request).await.map_err(from_status) };
    promptly(server, ask).await.map(Response::into_inner)
}

/// Fails if `work` takes longer than the server has to answer.
pub async fn promptly<T>(server: &ConnInfo, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = server.connect_timeout().unwrap_or(ANSWER_TIME);
    timeout(limit, work).await.unwrap_or_else(|_| {
        let message = format!("{} did not answer in {limit:?}", address(server));
        Err(Error::new(SqlState::CONNECTION_FAILURE, message)
            .hint("If it is only slow, raise connect_timeout."))
    })
}
