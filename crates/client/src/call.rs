//! One call of `StreamChanges`. Responses come in, and acknowledgements go out once they are safe.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use wakeline_proto::changes_client::ChangesClient;
use wakeline_proto::changes_request::Request;
use wakeline_proto::event::Event as Kind;
use wakeline_proto::{
    ChangesRequest, ChangesResponse, MAX_RESPONSE_BYTES, StartChanges, from_status,
};
use wakeline_types::{Backoff, Error, Lsn, Result, SqlState};

use crate::peer::Peer;

/// The position is repeated this often, so that a slow consumer is not taken for a dead one.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// While an acknowledged position is not yet durable, the program is asked at least this often.
const LONGEST_POLL: Duration = Duration::from_millis(250);
/// How long the server has to confirm the last acknowledgement.
const FINISH_TIMEOUT: Duration = Duration::from_secs(4);

/// See [`Consumer::with_durability`](crate::Consumer::with_durability).
pub type Durability = Arc<dyn Fn(Lsn) -> Lsn + Send + Sync>;

pub struct Call {
    peer: Peer,
    /// Each change of this, even to the same value, makes the background task send a position.
    acknowledged: watch::Sender<Lsn>,
    responses: Streaming<ChangesResponse>,
    /// The last response asked for a reply, and has not had one.
    owes_reply: bool,
}

impl Call {
    pub async fn open(peer: Peer, start: StartChanges, durability: Durability) -> Result<Call> {
        let mut service =
            ChangesClient::new(peer.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let (acknowledged, positions) = watch::channel(Lsn::ZERO);
        let (requests, outgoing) = mpsc::channel(1);
        tokio::spawn(send_requests(start, positions, durability, requests));
        let responses = peer.call(service.stream_changes(ReceiverStream::new(outgoing))).await?;
        Ok(Call { peer, acknowledged, responses, owes_reply: false })
    }

    pub fn acknowledge(&mut self, position: Lsn) {
        let last = *self.acknowledged.borrow();
        if std::mem::take(&mut self.owes_reply) || position > last {
            self.acknowledged.send_replace(position.max(last));
        }
    }

    pub async fn next(&mut self) -> Result<ChangesResponse> {
        // A program that has nothing new to acknowledge must not be taken for dead.
        self.acknowledge(Lsn::ZERO);
        let ended = || Error::new(SqlState::CONNECTION_FAILURE, "the server ended the stream");
        let response = self.peer.while_alive(self.responses.message()).await?.ok_or_else(ended)?;
        let mut events = response.events.iter().filter_map(|event| event.event.as_ref());
        self.owes_reply =
            events.any(|event| matches!(event, Kind::Heartbeat(beat) if beat.reply_requested));
        Ok(response)
    }

    /// Closes our side, and waits until the server has applied the last acknowledgement.
    pub async fn finish(mut self) -> Result<()> {
        drop(self.acknowledged);
        let drained = async {
            while self.responses.message().await.map_err(from_status)?.is_some() {}
            Ok(())
        };
        timeout(FINISH_TIMEOUT, drained).await.unwrap_or_else(|_| {
            let message = "the server did not confirm the last acknowledgement";
            Err(Error::new(SqlState::CONNECTION_FAILURE, message)
                .detail("The next run may repeat the last transactions."))
        })
    }
}

/// Sends the start, and then the newest durable position whenever that may have moved, until either
/// side closes. Positions that come faster than the disk and the network take them are merged.
async fn send_requests(
    start: StartChanges,
    mut acknowledged: watch::Receiver<Lsn>,
    durability: Durability,
    requests: mpsc::Sender<ChangesRequest>,
) -> Option<()> {
    let send = async |request| requests.send(ChangesRequest { request: Some(request) }).await.ok();
    let make_durable = |position| {
        let durability = durability.clone();
        spawn_blocking(move || durability(position))
    };
    // The token in the start may be from an event that is not yet on disk.
    make_durable(Lsn::ZERO).await.ok()?;
    send(Request::Start(start)).await?;
    let mut sent = Lsn::ZERO;
    let mut backoff = Backoff::QUICK;
    loop {
        let is_behind = sent < *acknowledged.borrow();
        let pause = if is_behind { backoff.next_pause(LONGEST_POLL) } else { REPORT_INTERVAL };
        // A position that has not been seen is still delivered after its sender has gone.
        let is_last = matches!(timeout(pause, acknowledged.changed()).await, Ok(Err(_)));
        if is_last && !is_behind {
            return None;
        }
        let position = *acknowledged.borrow_and_update();
        let durable = make_durable(position).await.ok()?;
        if durable > sent {
            backoff.reset();
        }
        sent = durable;
        send(Request::Acknowledge(durable.0)).await?;
        if is_last {
            return None;
        }
    }
}
