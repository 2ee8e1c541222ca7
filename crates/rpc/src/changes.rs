//! The `Changes` service.

use std::time::Instant;

use tokio::runtime::Handle;

use tonic::{Request, Response, Status, Streaming};
use wakeline_decode::{Consumer, Context, Event, NATIVE_PLUGIN, SLACK_BYTES, lost_branch};
use wakeline_engine::{Connection, NewSlot};
use wakeline_feedback::Positions;
use wakeline_proto::changes_server::Changes;
use wakeline_proto::{
    ChangesRequest, ChangesResponse, CreateSlotRequest, CreateSlotResponse, ResumeToken,
    changes_request, to_status,
};
use wakeline_timeline::History;
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId};
use wakeline_walsender::{Inbound, Link, LogicalStream, Sender};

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
        let create = move |connection: &Connection| {
            let state = wakeline_decode::create_slot(
                connection,
                NewSlot { failover: true, ..NewSlot::local(&slot, NATIVE_PLUGIN) },
            )?;
            Ok(CreateSlotResponse {
                consistent_point: state.logical.map_or(0, |logical| logical.confirmed_flush.0),
            })
        };
        self.answer(Caller { database: Some(database), ..caller.by(client) }, create).await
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
        let (caller, shutdown) = (
            Caller { database: Some(start.database), ..caller.by(start.client) },
            self.shutdown.clone(),
        );
        let responses = self.start(caller, move |connection, outbox| {
            let (sender, segments) =
                (Sender::new(connection, shutdown), connection.engine().wal().segments());
            let resume =
                start.resume.map(|token| check_token(&segments.history(), token)).transpose()?;
            let stream = LogicalStream::open(
                connection,
                &sender,
                &start.slot,
                resume.unwrap_or(Lsn(start.start)),
            )?;
            if let Some(resume) = resume.filter(|resume| *resume + SLACK_BYTES < stream.confirmed())
            {
                return Err(gap(&start.slot, resume, stream.confirmed()));
            }
            let mut batcher = Batcher::new(segments.clone());
            stream.warning().into_iter().for_each(|warning| batcher.warn(&warning));
            let inbox = Inbox::new(&runtime, requests, connection.backend(), read_request, || {
                Inbound::Done
            });
            stream.run(&mut ChangesLink { inbox, outbox, batcher }).and_then(conclude)
        });
        responses.map(Response::new)
    }
}

/// The position of `token`, if it lies on this server's history.
fn check_token(history: &History, token: ResumeToken) -> Result<Lsn> {
    let (position, timeline) = (Lsn(token.position), TimelineId(token.timeline));
    if timeline > history.timeline() {
        let message = format!(
            "the resume token is of timeline {timeline}, which this server has not reached"
        );
        return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message)
            .hint("Try again, or try another server."));
    }
    if history.ancestor(timeline).is_none_or(|ancestor| ancestor.branch_id() != token.branch) {
        let forks: Vec<_> = history.forks().iter().map(|fork| fork.position.to_string()).collect();
        let message = format!(
            "requested starting point {position} is on a lost branch: another timeline {timeline}"
        );
        return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail(format!("This server's history forks at: {}.", forks.join(", ")))
            .hint("Trying again cannot help. Copy the data anew."));
    }
    history
        .end_of(timeline)
        .filter(|fork| position > fork.position)
        .map_or(Ok(position), |fork| Err(lost_branch(fork, position)))
}

fn gap(slot: &str, resume: Lsn, confirmed: Lsn) -> Error {
    let message = format!(
        "replication slot \"{slot}\" is at {confirmed}, beyond the resume token's {resume}"
    );
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail("It was advanced, made again or read by another consumer, so what lies between cannot be sent.")
        .hint("Trying again cannot help. Copy the data anew, or start without the token to accept the gap.")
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
    fn consume(&mut self, context: &Context<'_>, event: Event<'_>) -> Result<()> {
        self.batcher.add(context.transaction, context.position, event)?;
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
