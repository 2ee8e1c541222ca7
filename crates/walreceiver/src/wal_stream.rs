//! One `StreamLog` call, as a pair of queues that the receiver's thread can use without blocking.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, error::TryRecvError};

use tokio_stream::wrappers::ReceiverStream;

use wakeline_proto::channel::Channel;
use wakeline_proto::replication_client::ReplicationClient;
use wakeline_proto::tasks::Task;
use wakeline_proto::{LogRequest, StartLog, from_status, log_request, log_response};
use wakeline_types::{Error, Latch, Result, SqlState};

const INBOUND_MESSAGES: usize = 16;
/// Reports are tiny, so this many unsent means that the upstream has stopped reading.
const OUTBOUND_MESSAGES: usize = 4096;

/// The stream of log from the upstream. Dropping it ends the call.
pub(crate) struct WalStream {
    requests: mpsc::Sender<LogRequest>,
    responses: mpsc::Receiver<Result<log_response::Response>>,
    _task: Task,
}

fn closed() -> Error {
    Error::new(SqlState::CONNECTION_FAILURE, "the upstream server ended the stream")
}

impl WalStream {
    /// Returns at once. `latch` is set whenever there is something to receive, a failure included.
    pub fn call(
        runtime: &Handle,
        channel: Channel,
        start: StartLog,
        latch: Arc<Latch>,
    ) -> WalStream {
        let (requests, outbound) = mpsc::channel(OUTBOUND_MESSAGES);
        let (inbound, responses) = mpsc::channel(INBOUND_MESSAGES);
        let first = LogRequest { request: Some(log_request::Request::Start(start)) };
        requests.try_send(first).expect("a new queue has room");
        let task = Task::spawn(runtime, async move {
            let relay = async {
                let mut client = ReplicationClient::new(channel);
                let mut stream = client
                    .stream_log(ReceiverStream::new(outbound))
                    .await
                    .map_err(from_status)?
                    .into_inner();
                while let Some(message) = stream.message().await.map_err(from_status)? {
                    // Skip a message of a kind that this release does not know.
                    if let Some(response) = message.response {
                        inbound.send(Ok(response)).await.map_err(|_| closed())?;
                        latch.set();
                    }
                }
                Ok(())
            };
            let cause = relay.await.err().unwrap_or_else(closed);
            drop(inbound.send(Err(cause)).await);
            latch.set();
        });
        WalStream { requests, responses, _task: task }
    }

    pub fn receive(&mut self) -> Result<Option<log_response::Response>> {
        match self.responses.try_recv() {
            Ok(response) => response.map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(closed()),
        }
    }

    /// If the call has ended this does nothing, and [`receive`](Self::receive) says why.
    pub fn send(&self, request: log_request::Request) -> Result<()> {
        match self.requests.try_send(LogRequest { request: Some(request) }) {
            Err(mpsc::error::TrySendError::Full(_)) => Err(Error::new(
                SqlState::CONNECTION_FAILURE,
                "the upstream server has stopped reading",
            )),
            _ => Ok(()),
        }
    }
}
