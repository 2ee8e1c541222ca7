//! The calling end of the `Peers` service.

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use wakeline_peers::{ClusterKey, Nonce, PeerRequest, PeerState, Session, Speaker};
use wakeline_proto::channel::Channel;
use wakeline_proto::peers_client::PeersClient;
use wakeline_proto::{PeerMessage, from_status};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

/// One call to one peer. After an error, or a request that was given up, it is of no more use.
pub(crate) struct Conversation {
    requests: mpsc::Sender<PeerMessage>,
    answers: Streaming<PeerMessage>,
    session: Session,
    nonce: Nonce,
}

pub(crate) struct Reply {
    pub state: PeerState,
    pub log: Bytes,
}

impl Conversation {
    pub async fn open(server: &ConnInfo, key: ClusterKey) -> Result<Conversation> {
        let channel = Channel::open_without_login(server).await?;
        let (requests, outbound) = mpsc::channel(1);
        let call = PeersClient::new(channel).converse(ReceiverStream::new(outbound)).await;
        let mut answers = call.map_err(from_status)?.into_inner();
        let challenge = Nonce::from_bytes(&next(&mut answers).await?.nonce)?;
        let nonce = Nonce::random();
        Ok(Conversation { requests, answers, session: Session::new(key, nonce, challenge), nonce })
    }

    pub async fn ask(&mut self, request: &PeerRequest) -> Result<Reply> {
        let body = serde_json::to_vec(request).expect("a request has string keys");
        let proof = self.session.prove(Speaker::Caller, &[&body, &[]]);
        let nonce = self.nonce.0.to_vec();
        // If the call has ended, the read that follows says why.
        drop(self.requests.send(PeerMessage { nonce, body, log: Bytes::new(), proof }).await);

        let PeerMessage { body, log, proof, .. } = next(&mut self.answers).await?;
        self.session.verify(Speaker::Callee, &[&body, &log], &proof)?;
        let state = serde_json::from_slice(&body).map_err(|cause| {
            Error::new(SqlState::PROTOCOL_VIOLATION, format!("invalid answer from a peer: {cause}"))
        })?;
        Ok(Reply { state, log })
    }
}

async fn next(answers: &mut Streaming<PeerMessage>) -> Result<PeerMessage> {
    let message = answers.message().await.map_err(from_status)?;
    message.ok_or_else(|| Error::new(SqlState::CONNECTION_FAILURE, "the peer ended the call"))
}
