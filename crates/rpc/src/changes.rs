//! The `Changes` service.

use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;
use tonic::{Request, Response, Status, Streaming};
use wakeline_catalog::Table;
use wakeline_decode::{Consumer, Context, Event, Interests, NATIVE_PLUGIN, SLACK_BYTES};
use wakeline_engine::{Connection, NewSlot, SlotSnapshot};
use wakeline_feedback::Positions;
use wakeline_proto::changes_server::Changes;
use wakeline_proto::{
    ChangesRequest, ChangesResponse, CreateSlotRequest, CreateSlotResponse, StartChanges,
    changes_request, to_status,
};
use wakeline_types::{Error, Lsn, Origin, Result, SqlState, TimelineId, Timestamp};
use wakeline_walsender::{
    BACKLOG_BYTES, Copier, Inbound, LogicalStream, Sender, SnapshotRequest, Transport,
};

use crate::access::Access;
use crate::call::{Caller, Inbox, Outbox, Responses, conclude, violation};
use crate::events::{BATCH_BYTES, Batcher, StreamOptions};
use crate::filter::TableFilter;
use crate::snapshot::SnapshotCopy;
use crate::tokens::{Bookmark, check_token, gap, token_at};
use crate::{Services, since};

#[tonic::async_trait]
impl Changes for Services {
    async fn create_slot(
        &self,
        request: Request<CreateSlotRequest>,
    ) -> Result<Response<CreateSlotResponse>, Status> {
        let caller = Caller::new(&request, "CreateSlot", Access::Decode);
        let CreateSlotRequest { client, database, slot, tables } = request.into_inner();
        let create = move |connection: &Connection| {
            let engine = connection.engine();
            if engine.slots().get(&slot).is_err() {
                let database = connection.require_logical_decoding()?;
                TableFilter::parse(&tables)?
                    .require_existing(database, &[engine.current_catalog()])?;
            }
            let state = wakeline_decode::create_slot(
                connection,
                NewSlot { failover: true, ..NewSlot::local(&slot, NATIVE_PLUGIN) },
            )?;
            Ok(CreateSlotResponse {
                consistent_point: state.logical.map_or(0, |logical| logical.confirmed_flush.0),
            })
        };
        self.answer(Caller { database: Some(database), ..caller.with_client(client) }, create).await
    }

    type StreamChangesStream = Responses<ChangesResponse>;

    async fn stream_changes(
        &self,
        request: Request<Streaming<ChangesRequest>>,
    ) -> Result<Response<Self::StreamChangesStream>, Status> {
        let caller = Caller::new(&request, "StreamChanges", Access::Decode);
        let mut requests = request.into_inner();
        let Some(changes_request::Request::Start(start)) =
            self.first_request(&mut requests).await?.request
        else {
            return Err(to_status(&violation("the first request must be a start")));
        };
        self.send_changes(caller, start, Some(requests))
    }

    type PeekChangesStream = Responses<ChangesResponse>;

    async fn peek_changes(
        &self,
        request: Request<StartChanges>,
    ) -> Result<Response<Self::PeekChangesStream>, Status> {
        let caller = Caller::new(&request, "PeekChanges", Access::Decode);
        self.send_changes(caller, request.into_inner(), None)
    }
}

impl Services {
    fn send_changes(
        &self,
        caller: Caller,
        mut start: StartChanges,
        acknowledgements: Option<Streaming<ChangesRequest>>,
    ) -> Result<Response<Responses<ChangesResponse>>, Status> {
        let caller = Caller {
            database: Some(start.database.clone()),
            ..caller.with_client(start.client.take())
        };
        let shutdown = self.shutdown.clone();
        let runtime = Handle::current();
        let responses = self.start(caller, move |connection, outbox| {
            let mut sender = Sender::new(connection, shutdown);
            if acknowledgements.is_none() {
                // A peek cannot answer keepalives. HTTP/2 pings detect a lost client instead.
                sender.set_timeout(Some(None));
            }
            let inbox = acknowledgements.map(|requests| {
                Inbox::new(&runtime, requests, connection.backend(), read_request, || Inbound::Done)
            });
            serve(connection, &sender, start, inbox, outbox)
        });
        responses.map(Response::new)
    }
}

fn serve(
    connection: &Connection,
    sender: &Sender,
    mut start: StartChanges,
    inbox: Option<Inbox>,
    outbox: &mut Outbox<ChangesResponse>,
) -> Result<()> {
    let segments = connection.engine().wal().segments();
    let acknowledges = inbox.is_some();
    let StartChanges { schema_changes, sequences, messages, only_local, .. } = start;
    let tables = TableFilter::parse(&start.tables)?;
    let token = start.resume.clone();
    let token = token.as_ref();
    let bookmark = token.map(Bookmark::of).transpose()?.flatten();
    let history = segments.history();
    let resume =
        token.map(|token| check_token(&history, token)).transpose().map_err(|refusal| {
            connection.engine().positions().unless_fork_is_provisional(&history, refusal)
        })?;
    let in_snapshot = bookmark.is_some() || start.snapshot && resume.is_none();
    if in_snapshot && resume.is_none() && start.start != 0 {
        let message = "a new snapshot cannot be taken at a start position";
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
            .hint("Leave the position out, or give a resume token."));
    }
    let position = match start.since_unix_micros.map(Timestamp::from_unix_micros) {
        Some(time) => since::prepare_slot(connection, &mut start, time, resume)?,
        None => resume.unwrap_or(Lsn(start.start)),
    };
    let mut stream = LogicalStream::open(connection, sender, &start.slot, position)?;
    if let Some(token) = token {
        stream.resume_on(TimelineId(token.timeline), position);
    }
    if resume.is_some_and(|resume| resume + SLACK_BYTES < stream.confirmed_anywhere()) {
        return Err(gap(&start.slot, position, stream.confirmed_anywhere()));
    }
    if !start.allow_missing_tables {
        require_tables(connection, &start.slot, &tables)?;
    }

    let options = StreamOptions { tables, schema_changes, sequences, messages, only_local };
    let floor = start.resume.or_else(|| token_at(&segments.history(), stream.confirmed_anywhere()));
    let batcher = Batcher::new(segments.clone(), options, floor.filter(|_| !in_snapshot));
    let resumed = bookmark.as_ref().map(|bookmark| bookmark.commit);
    let mut transport =
        ChangesTransport { connection, inbox, outbox, batcher, bookmark, copy: None };
    if in_snapshot {
        let request = SnapshotRequest { resumed, held: acknowledges };
        return stream.run_after_snapshot(position, request, &mut transport).and_then(conclude);
    }
    if resume.is_some() && acknowledges {
        stream.finish_snapshot()?;
    } else if stream.has_unfinished_snapshot()? {
        let message = format!("a snapshot on slot \"{}\" was not finished", start.slot);
        let hint = "To get the rest of its rows, resume from its last token.";
        transport.batcher.warn(&Error::new(SqlState::WARNING, message).hint(hint));
    }
    if let Some(warning) = stream.warning() {
        transport.batcher.warn(&warning);
    }
    stream.run(&mut transport).and_then(conclude)
}

/// Fails if the filter names an unknown table. The catalog as of the slot's `catalog_xmin` counts
/// too, because a table that was dropped since then still has changes to read.
fn require_tables(connection: &Connection, slot: &str, tables: &TableFilter) -> Result<()> {
    let engine = connection.engine();
    let oldest =
        connection.find_slot(slot)?.holds.catalog_xmin.unwrap_or(engine.positions().visible());
    let catalogs = [engine.current_catalog(), engine.catalog().view(oldest, None)];
    tables.require_existing(connection.require_logical_decoding()?, &catalogs)
}

fn read_request(request: ChangesRequest) -> Result<Inbound> {
    let Some(changes_request::Request::Acknowledge(position)) = request.request else {
        return Err(violation("every request after the start must be an acknowledgement"));
    };
    let position = Lsn(position).nonzero();
    let positions = Positions { written: position, flushed: position, replayed: None };
    Ok(Inbound::Status { positions, reply_requested: false })
}

struct ChangesTransport<'a> {
    connection: &'a Connection,
    /// `None` for a peek, which sends no acknowledgements.
    inbox: Option<Inbox>,
    outbox: &'a mut Outbox<ChangesResponse>,
    batcher: Batcher,
    /// The place at which to resume a snapshot. Opening `copy` takes it.
    bookmark: Option<Bookmark>,
    copy: Option<SnapshotCopy>,
}

impl ChangesTransport<'_> {
    fn end_batch(&mut self) {
        if let Some(batch) = self.batcher.take() {
            self.outbox.push(batch);
        }
    }
}

impl Consumer for ChangesTransport<'_> {
    fn consume(&mut self, context: &Context<'_>, event: Event<'_>) -> Result<()> {
        self.batcher.add(context, event)?;
        if self.batcher.is_full() {
            self.end_batch();
        }
        Ok(())
    }

    fn interests(&self) -> Interests {
        let StreamOptions { schema_changes, sequences, .. } = self.batcher.options;
        Interests { schema: schema_changes, sequences, ..Interests::default() }
    }

    fn wants_table(&mut self, _: &Context<'_>, table: &Arc<Table>) -> Result<bool> {
        Ok(self.batcher.options.tables.admits_table(table))
    }

    fn is_full(&self) -> bool {
        self.outbox.backlog() >= BACKLOG_BYTES / BATCH_BYTES
    }

    fn wants_origin(&self, _: &Origin) -> bool {
        !self.batcher.options.only_local
    }
}

impl Copier for ChangesTransport<'_> {
    fn copy(&mut self, snapshot: &SlotSnapshot) -> Result<bool> {
        let mut copy = match self.copy.take() {
            Some(copy) => copy,
            None => SnapshotCopy::open(
                self.connection,
                snapshot,
                self.bookmark.take(),
                &mut self.batcher,
            )?,
        };
        let ended = copy.add_some(snapshot, &mut self.batcher)?;
        self.copy = (!ended).then_some(copy);
        self.end_batch();
        Ok(ended)
    }
}

impl Transport for ChangesTransport<'_> {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        self.inbox.as_mut().map_or(Ok(None), Inbox::receive)
    }

    fn keepalive(&mut self, position: Lsn, reply_requested: bool) -> Result<()> {
        self.batcher.heartbeat(position, reply_requested);
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        self.end_batch();
        self.outbox.flush()
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.outbox.wait(deadline);
        Ok(())
    }
}
