//! The `Changes` service.

use std::time::Instant;

use tokio::runtime::Handle;
use tokio_stream::StreamExt;
use tonic::{Request, Response, Status, Streaming};
use wakeline_decode::{Consumer, Event, NATIVE_PLUGIN, Transaction};
use wakeline_feedback::Positions;
use wakeline_proto::changes_server::Changes;
use wakeline_proto::{
    ChangesRequest, ChangesResponse, CreateSlotRequest, CreateSlotResponse, changes_request,
    to_status,
};
use wakeline_types::{Lsn, Result};
use wakeline_walsender::{Inbound, Link, LogicalStream};

use crate::Services;
use crate::call::{Caller, Inbox, Outbox, Responses, conclude, violation};
use crate::events::Batcher;

#[tonic::async_trait]
impl Changes for Services {
    async fn create_slot(
        &self,
        request: Request<CreateSlotRequest>,
    ) -> Result<Response<CreateSlotResponse>, Status> {
        let caller = Caller::new(&request, "CreateSlot");
        let CreateSlotRequest { client, database, slot } = request.into_inner();
        let caller =
            Caller { client: client.unwrap_or_default(), database: Some(database), ..caller };
        let mut responses = self.start(caller, move |connection, _, outbox| {
            let state = wakeline_decode::create_slot(connection, &slot, NATIVE_PLUGIN, false)?;
            outbox.send(CreateSlotResponse {
                consistent_point: state.logical.map_or(0, |logical| logical.confirmed_flush.0),
            })
        })?;
        responses
            .next()
            .await
            .unwrap_or_else(|| Err(Status::internal("the call gave no answer")))
            .map(Response::new)
    }

    type StreamChangesStream = Responses<ChangesResponse>;

    async fn stream_changes(
        &self,
        request: Request<Streaming<ChangesRequest>>,
    ) -> Result<Response<Self::StreamChangesStream>, Status> {
        let caller = Caller::new(&request, "StreamChanges");
        let (mut requests, runtime) = (request.into_inner(), Handle::current());
        let Some(changes_request::Request::Start(start)) =
            self.first_request(&mut requests).await?.request
        else {
            return Err(to_status(&violation("the first request must be a start")));
        };
        let caller = Caller {
            client: start.client.unwrap_or_default(),
            database: Some(start.database),
            ..caller
        };
        let responses = self.start(caller, move |connection, sender, outbox| {
            let stream = LogicalStream::open(connection, sender, &start.slot, Lsn(start.start))?;
            let inbox = Inbox::new(&runtime, requests, connection.backend(), read_request);
            stream
                .run(&mut ChangesLink { inbox, outbox, batcher: Batcher::default() })
                .and_then(conclude)
        });
        responses.map(Response::new)
    }
}

fn read_request(request: ChangesRequest) -> Result<Inbound> {
    let Some(changes_request::Request::Acknowledge(position)) = request.request else {
        return Err(violation("every request after the start must be an acknowledgement"));
    };
    let position = Lsn(position).nonzero();
    let positions = Positions { written: position, flushed: position, replayed: None };
    Ok(Inbound::Status { positions, reply_requested: false })
}

struct ChangesLink<'a> {
    inbox: Inbox,
    outbox: &'a mut Outbox<ChangesResponse>,
    batcher: Batcher,
}

impl Consumer for ChangesLink<'_> {
    fn consume(
        &mut self,
        transaction: &Transaction,
        position: Lsn,
        event: Event<'_>,
    ) -> Result<()> {
        self.batcher.add(transaction, position, event)?;
        self.batcher.take_if_full().into_iter().for_each(|batch| self.outbox.push(batch));
        Ok(())
    }
}

impl Link for ChangesLink<'_> {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        self.inbox.receive()
    }

    fn keepalive(&mut self, position: Lsn, reply_requested: bool) -> Result<()> {
        self.batcher.heartbeat(position, reply_requested);
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        self.batcher.take().into_iter().for_each(|batch| self.outbox.push(batch));
        self.outbox.flush()
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.outbox.wait(deadline);
        Ok(())
    }
}
