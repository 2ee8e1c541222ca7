//! One call: its backend, its thread, and the queues between that thread and the runtime.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{self, error::TryRecvError, error::TrySendError};

use tokio_stream::Stream;
use tonic::{Request, Status, Streaming};
use wakeline_auth::Target;
use wakeline_engine::Connection;
use wakeline_peers::MEMBER_USER;
use wakeline_proto::tasks::{Task, within};
use wakeline_proto::{Client, to_status};
use wakeline_types::{Backend, BackendKind, Error, Result, SqlState, Thread, WaitEvent, world};
use wakeline_walsender::{Ending, Inbound};

use crate::Services;
use crate::access::{Access, Credentials};

const OUTBOUND_MESSAGES: usize = 8;
const INBOUND_MESSAGES: usize = 256;

pub(crate) fn violation(message: &str) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, message)
}

fn client_left() -> Error {
    Error::new(SqlState::CONNECTION_FAILURE, "the client has gone")
}

/// Turns the end of a stream into the call's result. A shutdown is an error, so that the client
/// does not take the stream for finished.
pub(crate) fn conclude(ending: Ending) -> Result<()> {
    match ending {
        // A Wakeline standby learns of a new timeline within the stream, so this is no error.
        Ending::ClientDone | Ending::TimelineEnded { .. } => Ok(()),
        Ending::Shutdown => {
            Err(Error::new(SqlState::ADMIN_SHUTDOWN, "the server is shutting down"))
        }
    }
}

/// The client that makes a call, and what the call needs.
pub(crate) struct Caller {
    pub client: Client,
    pub credentials: Credentials,
    pub database: Option<String>,
    /// The method's name, for `pg_stat_activity` and the server log only.
    pub method: &'static str,
    pub access: Access,
}

impl Caller {
    pub fn with_client(self, client: Option<Client>) -> Caller {
        Caller { client: client.unwrap_or_default(), ..self }
    }

    pub fn new<T>(request: &Request<T>, method: &'static str, access: Access) -> Caller {
        Caller {
            client: Client::default(),
            credentials: Credentials::of(request),
            database: None,
            method,
            access,
        }
    }

    /// See [`Access::hba_target`].
    pub fn hba_target(&self) -> Option<Target<'_>> {
        self.access.hba_target(self.database.as_deref())
    }
}

/// The runtime's end of a call's response queue. Dropping it terminates the call's thread.
pub struct Responses<T> {
    queue: mpsc::Receiver<Result<T, Status>>,
    backend: Arc<Backend>,
    congested: Arc<AtomicBool>,
}

impl<T> Stream for Responses<T> {
    type Item = Result<T, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = self.queue.poll_recv(context);
        if next.is_ready() && self.congested.swap(false, Ordering::SeqCst) {
            self.backend.latch().set();
        }
        next
    }
}

impl<T> Drop for Responses<T> {
    fn drop(&mut self) {
        self.backend.terminate(client_left());
    }
}

/// The call thread's end of the response queue.
pub(crate) struct Outbox<T> {
    queue: mpsc::Sender<Result<T, Status>>,
    unsent: VecDeque<T>,
    backend: Arc<Backend>,
    congested: Arc<AtomicBool>,
}

impl<T> Outbox<T> {
    pub fn push(&mut self, response: T) {
        self.unsent.push_back(response);
    }

    /// How many responses have yet to be handed to the runtime.
    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// Returns whether everything has been handed to the runtime.
    pub fn flush(&mut self) -> Result<bool> {
        while !self.unsent.is_empty() {
            match self.queue.try_reserve() {
                Ok(room) => room.send(Ok(self.unsent.pop_front().expect("it is not empty"))),
                Err(TrySendError::Closed(())) => return Err(client_left()),
                // Set the flag and then try once more. If the runtime made room just before the
                // flag was set, it will not wake this thread.
                Err(TrySendError::Full(())) if self.congested.swap(true, Ordering::SeqCst) => {
                    return Ok(false);
                }
                Err(TrySendError::Full(())) => {}
            }
        }
        Ok(true)
    }

    /// Hands over `response`, waiting for room.
    pub fn send(&mut self, response: T) -> Result<()> {
        self.send_within(response, None).map(drop)
    }

    /// Like [`send`](Self::send), but returns false if there is still no room after `timeout`.
    pub fn send_within(&mut self, response: T, timeout: Option<Duration>) -> Result<bool> {
        let deadline = timeout.map(|timeout| world::now() + timeout);
        self.push(response);
        while !self.flush()? {
            if deadline.is_some_and(|deadline| world::now() >= deadline) {
                return Ok(false);
            }
            self.backend.sleep(WaitEvent::new("Client", "WalSenderWriteData"), deadline)?;
        }
        Ok(true)
    }

    pub fn wait(&self, deadline: Option<Instant>) {
        self.backend.latch().wait(deadline);
    }
}

/// The call thread's end of the queue of requests that follow the start request.
pub(crate) struct Inbox<T = Inbound> {
    queue: mpsc::Receiver<Result<T>>,
    _relay: Task,
}

impl<T: Send + 'static> Inbox<T> {
    /// `read` converts each request. `done` makes the item that marks the end of the requests.
    pub fn new<R: Send + 'static>(
        runtime: &tokio::runtime::Handle,
        mut requests: Streaming<R>,
        backend: &Backend,
        read: fn(R) -> Result<T>,
        done: fn() -> T,
    ) -> Inbox<T> {
        let (sender, queue) = mpsc::channel(INBOUND_MESSAGES);
        let latch = backend.latch().clone();
        let relay = Task::spawn(runtime, async move {
            loop {
                let request = requests.message().await.map_err(|_| client_left());
                let last = !matches!(request, Ok(Some(_)));
                let next = request.and_then(|request| request.map_or_else(|| Ok(done()), read));
                let delivered = sender.send(next).await.is_ok();
                latch.set();
                if last || !delivered {
                    break;
                }
            }
        });
        Inbox { queue, _relay: relay }
    }

    pub fn receive(&mut self) -> Result<Option<T>> {
        match self.queue.try_recv() {
            Ok(inbound) => inbound.map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(client_left()),
        }
    }
}

impl Services {
    /// Waits for the first request of a streaming call, for at most `authentication_timeout`.
    pub(crate) async fn first_request<R>(&self, requests: &mut Streaming<R>) -> Result<R, Status> {
        let limit = self.engine.config().current().authentication_timeout;
        let first = within(limit, requests.message()).await.unwrap_or(Ok(None))?;
        first.ok_or_else(|| to_status(&violation("the call did not begin with a start request")))
    }

    /// Like [`start`](Self::start), for a call with one response.
    pub(crate) async fn answer<T: Send + 'static>(
        &self,
        caller: Caller,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<tonic::Response<T>, Status> {
        let mut responses =
            self.start(caller, move |connection, outbox| outbox.send(work(connection)?))?;
        let response = tokio_stream::StreamExt::next(&mut responses).await;
        response
            .unwrap_or_else(|| Err(Status::internal("the call gave no answer")))
            .map(tonic::Response::new)
    }

    /// Admits `caller` as a replication connection, and runs `work` on a new thread.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        caller: Caller,
        work: impl FnOnce(&Connection, &mut Outbox<T>) -> Result<()> + Send + 'static,
    ) -> Result<Responses<T>, Status> {
        let engine = self.engine.clone();
        let admitted = self
            .authorize(&caller)
            .and_then(|()| engine.backends().register(BackendKind::Walsender));
        let registered = admitted.map_err(|error| to_status(&error))?;
        let backend = Arc::clone(&registered);
        {
            let mut activity = backend.activity();
            let printable = caller
                .client
                .application_name
                .chars()
                .map(|each| if each.is_ascii_graphic() || each == ' ' { each } else { '?' });
            let peer = &caller.credentials.peer;
            activity.application_name = printable.take(63).collect();
            activity.client = Some(peer.address);
            activity.tls = peer.tls;
            activity.query = caller.method.to_owned();
        }
        let (sender, queue) = mpsc::channel(OUTBOUND_MESSAGES + 1);
        let congested = Arc::<AtomicBool>::default();
        // Reserve one place, so that an error can be reported even when the queue is full.
        let error_permit = sender
            .clone()
            .try_reserve_owned()
            .map_err(|_| Status::internal("a new queue has no room"))?;
        let mut outbox = Outbox {
            queue: sender,
            unsent: VecDeque::new(),
            backend: backend.clone(),
            congested: congested.clone(),
        };
        let run = move || {
            let attempt = std::panic::AssertUnwindSafe(|| {
                let database = caller
                    .database
                    .as_ref()
                    .map(|name| engine.admission().database_named(name))
                    .transpose()?;
                let entered = database.filter(|_| caller.access != Access::Replicate);
                if caller.client.user == MEMBER_USER {
                    MEMBER_USER.clone_into(&mut registered.activity().user);
                } else {
                    engine.admission().admit(&registered, &caller.client.user, entered)?;
                }
                let connection =
                    Connection::new(engine.clone(), Arc::clone(&registered), database)?;
                work(&connection, &mut outbox)
            });
            let panicked =
                |_| Err(Error::new(SqlState::INTERNAL_ERROR, "the call failed unexpectedly"));
            if let Err(error) = std::panic::catch_unwind(attempt).unwrap_or_else(panicked) {
                // Log only connection, resource and internal errors. The client reports a refusal
                // itself, and may retry it for hours.
                if error != client_left().severity(error.severity)
                    && matches!(&error.code.as_str()[..2], "08" | "53" | "XX")
                {
                    tracing::warn!("{} failed: {error}", caller.method);
                }
                error_permit.send(Err(to_status(&error)));
            }
        };
        Thread::spawn("grpc call", run).map_err(|error| to_status(&error))?;
        Ok(Responses { queue, backend, congested })
    }
}
