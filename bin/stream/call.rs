//! One call of `StreamChanges`: responses in, and acknowledgements out once they are safe.

use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use wakeline_proto::changes_client::ChangesClient;
use wakeline_proto::changes_request::Request;
use wakeline_proto::{
    ChangesRequest, ChangesResponse, MAX_RESPONSE_BYTES, StartChanges, from_status,
};
use wakeline_types::{Backoff, Error, Lsn, Result, SqlState};

use super::output::{LONGEST_LOOK, Output};
use super::printer::Progress;
use crate::peer::Peer;

/// The position is repeated this often, so that a slow reader is not taken for a dead one.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// How long the server has to confirm the last acknowledgement.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Call {
    peer: Peer,
    written: watch::Sender<Lsn>,
    responses: Streaming<ChangesResponse>,
}

impl Call {
    pub async fn open(peer: Peer, start: StartChanges, output: Output) -> Result<Call> {
        let mut service =
            ChangesClient::new(peer.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let (written, positions) = watch::channel(Lsn::ZERO);
        let (requests, outgoing) = mpsc::channel(1);
        tokio::spawn(send_requests(start, positions, output, requests));
        let responses = peer.call(service.stream_changes(ReceiverStream::new(outgoing))).await?;
        Ok(Call { peer, written, responses })
    }

    pub fn report(&self, progress: &Progress) {
        if progress.reply_requested || progress.written > *self.written.borrow() {
            self.written.send_replace(progress.written);
        }
    }

    pub async fn next(&mut self) -> Result<ChangesResponse> {
        let ended = || Error::new(SqlState::CONNECTION_FAILURE, "the server ended the stream");
        self.peer.while_alive(self.responses.message()).await?.ok_or_else(ended)
    }

    /// Closes our side, and waits until the server has applied the last acknowledgement.
    pub async fn finish(self) -> Result<()> {
        let Call { written, mut responses, peer: _peer } = self;
        drop(written);
        let drained = async {
            while responses.message().await.map_err(from_status)?.is_some() {}
            Ok(())
        };
        timeout(FAREWELL_TIMEOUT, drained).await.unwrap_or_else(|_| {
            let message = "the server did not confirm the last acknowledgement";
            Err(Error::new(SqlState::CONNECTION_FAILURE, message)
                .detail("The next run may repeat the last transactions."))
        })
    }
}

/// Sends the start, and then the newest safe position whenever that may have moved, until either
/// side closes. Positions that come faster than the output and the network take them are merged.
async fn send_requests(
    start: StartChanges,
    mut written: watch::Receiver<Lsn>,
    output: Output,
    requests: mpsc::Sender<ChangesRequest>,
) -> Option<()> {
    let send = async |request| requests.send(ChangesRequest { request: Some(request) }).await.ok();
    let secure = |flushed| {
        let output = output.clone();
        spawn_blocking(move || output.secure(flushed))
    };
    // The token in the start may be from a line that is not yet on disk.
    secure(Lsn::ZERO).await.ok()?;
    send(Request::Start(start)).await?;
    let mut acknowledged = Lsn::ZERO;
    let mut backoff = Backoff::QUICK;
    loop {
        let is_owed = acknowledged < *written.borrow();
        let pause = if is_owed { backoff.next_pause(LONGEST_LOOK) } else { REPORT_INTERVAL };
        // A position that has not been seen is still delivered after its sender has gone.
        let is_last = matches!(timeout(pause, written.changed()).await, Ok(Err(_)));
        if is_last && !is_owed {
            return None;
        }
        let flushed = *written.borrow_and_update();
        let safe = secure(flushed).await.ok()?;
        if safe > acknowledged {
            backoff.reset();
        }
        acknowledged = safe;
        send(Request::Acknowledge(safe.0)).await?;
        if is_last {
            return None;
        }
    }
}
