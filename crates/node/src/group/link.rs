//! The connection over which this member sends to one other. Nothing comes back over it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use wakeline_election::{Envelope, Event};
use wakeline_peers::{Address, ClusterKey, NodeId, Nonce, Session, Speaker};
use wakeline_proto::channel::Channel;
use wakeline_proto::peers_client::PeersClient;
use wakeline_proto::tasks::{Task, within};
use wakeline_proto::{PeerMessage, from_status};
use wakeline_settings::{ConnInfo, Settings};
use wakeline_types::{Error, Result, SqlState, world};

use super::{Group, way_to_member};

/// Messages beyond this many are dropped. A later heartbeat or election makes up for them.
const QUEUED_MESSAGES: usize = 16;

/// Dropping it closes the connection.
pub(super) struct Link {
    pub address: Address,
    pub made: Instant,
    /// When the oldest message was sent that nothing has been heard since.
    pub unanswered_since: Option<Instant>,
    queue: mpsc::Sender<Envelope>,
    _task: Task,
}

impl Link {
    pub fn new(
        group: &Arc<Group>,
        runtime: &Handle,
        settings: &Settings,
        member: NodeId,
        address: Address,
    ) -> Link {
        let (queue, messages) = mpsc::channel(QUEUED_MESSAGES);
        let server = way_to_member(settings, &address);
        let patience = settings.election_timeout * 4;
        let task = Task::spawn(runtime, carry(group.clone(), member, server, patience, messages));
        Link { address, made: world::now(), unanswered_since: None, queue, _task: task }
    }

    pub fn send(&mut self, envelope: Envelope) {
        self.unanswered_since.get_or_insert_with(world::now);
        drop(self.queue.try_send(envelope));
    }
}

/// Connects whenever there is something to send.
async fn carry(
    group: Arc<Group>,
    member: NodeId,
    server: Result<ConnInfo>,
    patience: Duration,
    mut messages: mpsc::Receiver<Envelope>,
) {
    let mut last_failure = None;
    while let Some(first) = messages.recv().await {
        let opening = async { Call::open(server.as_ref().map_err(Error::clone)?, group.key).await };
        match within(patience, opening).await {
            Some(Ok(call)) => {
                last_failure = None;
                call.send_all(first, &mut messages).await;
                group.report(Event::HungUp(member));
            }
            Some(Err(cause)) => {
                if last_failure.replace(cause.code) != Some(cause.code) {
                    tracing::warn!("could not reach a member of the group: {}", cause.message);
                }
                group.report(Event::Refused(member));
            }
            None => {}
        }
    }
}

struct Call {
    requests: mpsc::Sender<PeerMessage>,
    responses: Streaming<PeerMessage>,
    session: Session,
    nonce: Nonce,
}

impl Call {
    async fn open(server: &ConnInfo, key: ClusterKey) -> Result<Call> {
        let channel = Channel::open_without_login(server).await?;
        let (requests, outbound) = mpsc::channel(1);
        let call = PeersClient::new(channel).elect(ReceiverStream::new(outbound)).await;
        let mut responses = call.map_err(from_status)?.into_inner();
        let ended = || Error::new(SqlState::CONNECTION_FAILURE, "the member ended the call");
        let challenge = responses.message().await.map_err(from_status)?.ok_or_else(ended)?;
        let nonce = Nonce::random();
        let session = Session::new(key, nonce, Nonce::from_bytes(&challenge.nonce)?);
        Ok(Call { requests, responses, session, nonce })
    }

    /// Returns when the other end has closed the call.
    async fn send_all(mut self, first: Envelope, rest: &mut mpsc::Receiver<Envelope>) {
        let sending = async {
            let mut next = Some(first);
            while let Some(envelope) = next {
                let body = serde_json::to_vec(&envelope).expect("an envelope has string keys");
                let proof = self.session.prove(Speaker::Caller, &[&body]);
                let nonce = self.nonce.0.to_vec();
                let message = PeerMessage { nonce, body, proof, ..PeerMessage::default() };
                if self.requests.send(message).await.is_err() {
                    return;
                }
                next = rest.recv().await;
            }
        };
        tokio::select! { biased; _ = self.responses.message() => {}, () = sending => {} }
    }
}
