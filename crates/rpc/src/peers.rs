//! The `Peers` service. A caller authenticates with the cluster key, and needs no role.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::Stream;
use tonic::{Request, Response, Status, Streaming};
use wakeline_election::Envelope;
use wakeline_peers::{ClusterKey, Contact, NodeId, Nonce, PeerRequest, Question, Session, Speaker};
use wakeline_proto::peers_server::Peers;
use wakeline_proto::tasks::{Task, run_aside, within};
use wakeline_proto::{PeerMessage, to_status};
use wakeline_settings::is_host;
use wakeline_types::{Error, Result, SqlState};

use crate::access::Credentials;
use crate::call::violation;
use crate::{Peer, Roles, Services};

/// How long a caller may stay silent. A candidate is silent while it fetches log from another peer.
const IDLE_TIME: Duration = Duration::from_secs(600);

type Answers = mpsc::Sender<Result<PeerMessage, Status>>;

/// The messages for the caller. Dropping it ends the conversation.
pub struct Conversation {
    answers: mpsc::Receiver<Result<PeerMessage, Status>>,
    _task: Task,
}

impl Stream for Conversation {
    type Item = Result<PeerMessage, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.answers.poll_recv(context)
    }
}

impl Conversation {
    /// Runs `serve` until the caller hangs up. If it fails, its error is the last answer.
    fn start<F: Future<Output = Result<()>> + Send + 'static>(
        serve: impl FnOnce(mpsc::Sender<Result<PeerMessage, Status>>) -> F,
    ) -> Response<Conversation> {
        let (sender, answers) = mpsc::channel(1);
        let serving = serve(sender.clone());
        let task = Task::spawn(&Handle::current(), async move {
            if let Err(error) = serving.await {
                drop(sender.send(Err(to_status(&error))).await);
            }
        });
        Response::new(Conversation { answers, _task: task })
    }
}

#[tonic::async_trait]
impl Peers for Services {
    type ConverseStream = Conversation;

    async fn converse(
        &self,
        request: Request<Streaming<PeerMessage>>,
    ) -> Result<Response<Conversation>, Status> {
        let caller = Credentials::of(&request).peer;
        let requests = request.into_inner();
        let services = self.clone();
        Ok(Conversation::start(|sender| async move {
            services.answer_requests(caller, requests, &sender).await
        }))
    }

    type ElectStream = Conversation;

    async fn elect(
        &self,
        request: Request<Streaming<PeerMessage>>,
    ) -> Result<Response<Conversation>, Status> {
        let caller = Credentials::of(&request).peer;
        let key = self.roles.member_key().ok_or_else(|| to_status(&Session::stranger()))?;
        let requests = request.into_inner();
        let services = self.clone();
        Ok(Conversation::start(|sender| async move {
            services.deliver_messages(key, caller, requests, &sender).await
        }))
    }
}

/// Reports the end of a member's call, however the call ends.
struct Calling<'a> {
    roles: &'a dyn Roles,
    member: Option<NodeId>,
}

impl Drop for Calling<'_> {
    fn drop(&mut self) {
        self.member.inspect(|member| self.roles.hang_up(*member));
    }
}

fn challenge_message(challenge: Nonce) -> PeerMessage {
    PeerMessage { nonce: challenge.0.to_vec(), ..PeerMessage::default() }
}

fn require_valid(contact: &Contact) -> Result<()> {
    if contact.host.as_deref().is_none_or(is_host) {
        return Ok(());
    }
    Err(violation("the peer's host is neither a name nor an address"))
}

/// Runs blocking `work` away from the runtime's threads.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = oneshot::channel();
    run_aside(move || drop(sender.send(work()))).await;
    let failed = |_| Err(Error::new(SqlState::INTERNAL_ERROR, "the call failed unexpectedly"));
    outcome.await.unwrap_or_else(failed)
}

impl Services {
    async fn answer_requests(
        &self,
        caller: Arc<Peer>,
        mut requests: Streaming<PeerMessage>,
        answers: &Answers,
    ) -> Result<()> {
        let challenge = Nonce::random();
        drop(answers.send(Ok(challenge_message(challenge))).await);
        let Ok(mut message) = self.first_request(&mut requests).await else { return Ok(()) };
        let engine = self.engine.clone();
        let key = run_blocking(move || engine.roster().cluster_key())
            .await?
            .ok_or_else(Session::stranger)?;
        let mut session = Session::new(key, Nonce::from_bytes(&message.nonce)?, challenge);
        loop {
            session.verify(Speaker::Caller, &[&message.body, &message.log], &message.proof)?;
            caller.admit();
            let request = self.read_request(&caller, &message.body)?;
            let address = request.from.contact.seen_from(caller.address.ip());
            let roles = self.roles.clone();
            let (state, log) = run_blocking(move || roles.answer_peer(request, &address)).await?;

            let body = serde_json::to_vec(&state).expect("a state has string keys");
            let proof = session.prove(Speaker::Callee, &[&body, &log]);
            drop(answers.send(Ok(PeerMessage { nonce: Vec::new(), body, log, proof })).await);
            match within(IDLE_TIME, requests.message()).await {
                Some(Ok(Some(next))) => message = next,
                _ => return Ok(()),
            }
        }
    }

    /// This stays on the runtime and takes no lock of the engine, so no heartbeat waits for a disk.
    async fn deliver_messages(
        &self,
        key: ClusterKey,
        caller: Arc<Peer>,
        mut requests: Streaming<PeerMessage>,
        answers: &Answers,
    ) -> Result<()> {
        let challenge = Nonce::random();
        drop(answers.send(Ok(challenge_message(challenge))).await);
        let Ok(mut message) = self.first_request(&mut requests).await else { return Ok(()) };
        let mut session = Session::new(key, Nonce::from_bytes(&message.nonce)?, challenge);
        let mut calling = Calling { roles: &*self.roles, member: None };
        loop {
            session.verify(Speaker::Caller, &[&message.body], &message.proof)?;
            caller.admit();
            let envelope: Envelope = serde_json::from_slice(&message.body)
                .map_err(|cause| violation(&format!("invalid message from a member: {cause}")))?;
            require_valid(&envelope.contact)?;
            calling.member = Some(envelope.from);
            let address = envelope.contact.seen_from(caller.address.ip());
            if !self.roles.deliver(envelope, address) {
                return Ok(());
            }
            match within(IDLE_TIME, requests.message()).await {
                Some(Ok(Some(next))) => message = next,
                _ => return Ok(()),
            }
        }
    }

    fn read_request(&self, caller: &Peer, body: &[u8]) -> Result<PeerRequest> {
        let request: PeerRequest = serde_json::from_slice(body)
            .map_err(|cause| violation(&format!("invalid request from a peer: {cause}")))?;
        require_valid(&request.from.contact)?;
        // An old backup holds the key too, so the key alone must not be enough to read newer data.
        if matches!(request.question, Question::FetchLog { .. }) {
            self.gate.require_known(caller.address.ip())?;
        }
        Ok(request)
    }
}
