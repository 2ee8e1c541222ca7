//! The `Replication` service.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use tokio::runtime::Handle;
use tonic::{Request, Response, Status, Streaming};
use wakeline_backup::{Backup, BackupOptions};
use wakeline_engine::{Connection, Engine};
use wakeline_feedback::{Answer, Holds, Positions, SenderState, Ticket};
use wakeline_peers::{NodeId, StandbyIdentity};
use wakeline_proto::log_response::Response as Message;
use wakeline_proto::replication_server::Replication;
use wakeline_proto::{
    self as proto, BaseBackupRequest, BaseBackupResponse, LogRequest, LogResponse, SlotCommand,
    SlotCommandResponse, SlotProgress, StartLog, UseSlotRequest, log_request, to_status,
};
use wakeline_timeline::{History, LogMatch};
use wakeline_types::{CommitNo, Error, Lsn, Result, SqlState, SystemId, Timestamp, WaitEvent};
use wakeline_walreceiver::SystemIdentity;
use wakeline_walsender::{
    DataTransport, Inbound, PhysicalStart, PhysicalStream, Sender, Transport, UpstreamStatus,
};

use crate::Services;
use crate::access::Access;
use crate::buffer_pool::BufferPool;
use crate::call::{Caller, Inbox, Outbox, Responses, conclude, violation};
use crate::cluster::read_address;

#[tonic::async_trait]
impl Replication for Services {
    type BaseBackupStream = Responses<BaseBackupResponse>;

    async fn base_backup(
        &self,
        request: Request<BaseBackupRequest>,
    ) -> Result<Response<Self::BaseBackupStream>, Status> {
        let caller = Caller::new(&request, "BaseBackup", Access::Replicate);
        let BaseBackupRequest { client, slot } = request.into_inner();
        let shutdown = self.shutdown.clone();
        let responses = self.start(caller.with_client(client), move |connection, outbox| {
            let sender = Sender::new(connection, shutdown);
            sender.showing(SenderState::Backup, || send_backup(connection, &sender, &slot, outbox))
        });
        responses.map(Response::new)
    }

    type StreamLogStream = Responses<LogResponse>;

    async fn stream_log(
        &self,
        request: Request<Streaming<LogRequest>>,
    ) -> Result<Response<Self::StreamLogStream>, Status> {
        let caller = Caller::new(&request, "StreamLog", Access::Replicate);
        let mut requests = request.into_inner();
        let runtime = Handle::current();
        let Some(log_request::Request::Start(start)) =
            self.first_request(&mut requests).await?.request
        else {
            return Err(to_status(&violation("the first request must be a start")));
        };
        let shutdown = self.shutdown.clone();
        let source = caller.credentials.peer.address.ip();
        let responses =
            self.start(caller.with_client(start.client.clone()), move |connection, outbox| {
                let engine = connection.engine();
                let sender = Sender::new(connection, shutdown);
                sender.set_standby_port(start.port as u16);
                let identity = read_identity(&start, source)?;
                match &identity {
                    Some(identity) => require_own_id(engine, identity)?,
                    None => require_no_roster(engine)?,
                }
                if let Some(identity) = &identity {
                    free_member_slot(connection, identity)?;
                    if engine.in_recovery() {
                        // This may be a fenced primary, which is about to refuse a standby that is ahead.
                        engine
                            .early_standbys()
                            .note_address(engine.wal().segments().timeline(), identity)?;
                    }
                }
                let stream = open_log(connection, &sender, &start)?;
                let knows_rosters = identity.is_some();
                if let Some(identity) = identity {
                    sender.identify_standby(identity);
                    engine.roster().list_standbys()?;
                }
                let inbox =
                    Inbox::new(&runtime, requests, connection.backend(), read_request, || {
                        Inbound::Done
                    });
                let buffers = BufferPool::default();
                let mut transport = LogTransport { inbox, outbox, buffers, engine, knows_rosters };
                conclude(stream.run(&mut transport)?)
            });
        responses.map(Response::new)
    }

    async fn command_slot(
        &self,
        request: Request<SlotCommand>,
    ) -> Result<Response<SlotCommandResponse>, Status> {
        self.command_failover_slot(request).await
    }

    type UseSlotStream = Responses<SlotProgress>;

    async fn use_slot(
        &self,
        request: Request<Streaming<UseSlotRequest>>,
    ) -> Result<Response<Self::UseSlotStream>, Status> {
        self.lend_failover_slot(request).await.map(Response::new)
    }
}

/// Returns `None` for a standby of a release that predates the roster. `source` is the caller's
/// address, which is used if the standby names no host.
fn read_identity(start: &StartLog, source: IpAddr) -> Result<Option<StandbyIdentity>> {
    if start.node_id == 0 {
        return Ok(None);
    }
    let seen = source.to_canonical().to_string();
    let host = if start.host.is_empty() { &seen } else { &start.host };
    Ok(Some(StandbyIdentity {
        id: NodeId(start.node_id),
        address: read_address(host, start.port)?,
        slot: Some(start.slot.clone()).filter(|slot| !slot.is_empty()),
        upstream: read_address(&start.upstream_host, start.upstream_port)?,
    }))
}

/// Refuses a standby of a release that predates the roster, unless this node is a standby whose log
/// has no roster either. The old release would take a roster record for corruption.
fn require_no_roster(engine: &Engine) -> Result<()> {
    if engine.in_recovery() && engine.roster().newest()?.is_none() {
        return Ok(());
    }
    let message = "this standby runs an earlier release than its primary: upgrade the standby";
    Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
        .hint("Stop it, and start it with the new program. Its data directory is kept."))
}

/// Refuses a standby whose id another running node has. The two would count as one in a promotion.
fn require_own_id(engine: &Engine, identity: &StandbyIdentity) -> Result<()> {
    let mut connected = engine.senders().list().into_iter().filter_map(|sender| sender.identity);
    let is_twin =
        |other: &Arc<StandbyIdentity>| other.id == identity.id && other.address != identity.address;
    let is_ours = engine.roster().node_id() == Some(identity.id);
    if !is_ours && !connected.any(|other| is_twin(&other)) {
        return Ok(());
    }
    let message = format!("another running server has this standby's id, {}", identity.id);
    Err(Error::new(SqlState::OBJECT_IN_USE, message)
        .hint("If this standby was made from a disk's snapshot, stop it and delete its file \"wakeline.node\"."))
}

/// A member gets its slot back without an operator. Its earlier stream may still hold the slot, if a
/// partition hid the end of that stream. And a slot that was given up is made anew.
fn free_member_slot(connection: &Connection, member: &StandbyIdentity) -> Result<()> {
    let name = member.id.member_slot();
    let engine = connection.engine();
    let Some(slot) = engine.slots().get(&name).ok().filter(|_| member.slot.as_ref() == Some(&name))
    else {
        return Ok(());
    };
    if let Some(earlier) = slot.active_pid.and_then(|pid| engine.backends().connection(pid)) {
        let message = "terminating connection because its member has connected again";
        earlier.terminate(Error::new(SqlState::ADMIN_SHUTDOWN, message));
        let left = [engine.backends().left()];
        connection.backend().wait_for(
            WaitEvent::new("IPC", "BackendTermination"),
            &left,
            || Ok(engine.backends().connection(earlier.pid).is_none().then_some(())),
        )?;
    }
    if slot.state.invalidation.is_some() {
        engine.slots().drop_slot(&name, connection.backend(), false)?;
    }
    Ok(())
}

/// Refuses a standby unless its log, up to `end`, lies on this node's history.
pub(crate) fn require_follower(
    connection: &Connection,
    theirs: &SystemIdentity,
    end: Lsn,
) -> Result<()> {
    let ours = SystemIdentity::of(connection.engine());
    theirs.require_same_cluster(&ours)?;
    let refuse = |code, message| Err(Error::new(code, message));
    match theirs.history.compare(end, &ours.history) {
        LogMatch::Follows => Ok(()),
        LogMatch::Newer => refuse(
            SqlState::CANNOT_CONNECT_NOW,
            format!("this server has not reached timeline {}", theirs.history.timeline()),
        ),
        LogMatch::Parted(position) => refuse(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("the standby's log has parted from this server's at {position}"),
        ),
    }
}

pub(crate) fn read_system_identity(message: Option<&proto::Lineage>) -> Result<SystemIdentity> {
    let message = message.ok_or_else(|| violation("the request lacks its lineage"))?;
    Ok(SystemIdentity { system: SystemId(message.system_id), history: message.parse_history()? })
}

fn send_backup(
    connection: &Connection,
    sender: &Sender,
    slot: &str,
    outbox: &mut Outbox<BaseBackupResponse>,
) -> Result<()> {
    let options = BackupOptions {
        label: "wakeline standby".into(),
        include_log: true,
        ..BackupOptions::default()
    };
    let mut backup = Backup::start(connection.engine(), connection.backend(), options)?;
    let total_bytes = backup.estimated_bytes();
    let end = backup.write_archive(&mut |part| {
        let response = BaseBackupResponse { total_bytes, archive: Bytes::copy_from_slice(part) };
        let taken = outbox.send_within(response, sender.timeout(connection))?;
        taken.then_some(()).ok_or_else(Sender::backup_timed_out)
    })?;
    // The slot is made last, so that a failed backup leaves none, but while the backup still
    // retains the log.
    match provide_slot(connection, slot, end) {
        // A primary that steps down drops its physical slots, perhaps at this moment. The backup is
        // whole all the same, and the standby makes a slot wherever it first streams.
        Err(cause) if cause.code == SqlState::UNDEFINED_OBJECT => Ok(()),
        outcome => outcome,
    }
}

/// Makes the physical slot `name` at `position`, unless the name is empty or a valid slot has it.
fn provide_slot(connection: &Connection, name: &str, position: Lsn) -> Result<()> {
    // The standby could not stream from an invalidated slot, and its new backup makes the lost log
    // unnecessary.
    let slots = connection.engine().slots();
    let state = slots.get(name).map(|status| status.state);
    if state.is_ok_and(|state| state.logical.is_none() && state.invalidation.is_some()) {
        slots.drop_slot(name, connection.backend(), false)?;
    }
    if !name.is_empty() && slots.get(name).is_err() {
        connection.create_physical_slot_at(name, false, Some(position))?;
    }
    Ok(())
}

fn open_log<'a>(
    connection: &'a Connection,
    sender: &'a Sender,
    start: &StartLog,
) -> Result<PhysicalStream<'a>> {
    let theirs = read_system_identity(start.lineage.as_ref())?;
    require_follower(connection, &theirs, Lsn(start.start))?;
    let slot = Some(start.slot.as_str()).filter(|slot| !slot.is_empty());
    let request = |slot| PhysicalStart {
        slot,
        start: Lsn(start.start),
        timeline: Some(theirs.history.timeline()),
    };
    // Try without the slot first, so that a refused standby neither creates nor moves a slot.
    let unslotted = PhysicalStream::open(connection, sender, request(None))
        .and_then(|mut stream| stream.require_same_past(start.checksum).map(|()| stream));
    let Some(name) = slot else { return unslotted };
    match connection.engine().slots().get(name) {
        // Report the slot's invalidation below. It is the cause of any missing log.
        Ok(status) if status.state.invalidation.is_some() => {}
        Ok(_) => drop(unslotted?),
        Err(_) => drop(unslotted.and_then(|_| {
            connection.create_physical_slot_at(name, false, Some(Lsn(start.start)))
        })?),
    }
    PhysicalStream::open(connection, sender, request(slot))
}

fn read_request(request: LogRequest) -> Result<Inbound> {
    let position = |raw| Lsn(raw).nonzero();
    let nonzero = |raw: u64| Some(raw).filter(|raw| *raw != 0);
    match request.request {
        Some(log_request::Request::Status(status)) => Ok(Inbound::Status {
            positions: Positions {
                written: position(status.written),
                flushed: position(status.flushed),
                replayed: position(status.replayed),
            },
            reply_requested: status.reply_requested,
        }),
        Some(log_request::Request::Feedback(feedback)) => Ok(Inbound::Feedback {
            holds: Holds {
                xmin: nonzero(feedback.xmin).map(CommitNo),
                catalog_xmin: nonzero(feedback.catalog_xmin).map(CommitNo),
            },
            reservation: nonzero(feedback.reservation).map(Ticket),
        }),
        _ => Err(violation("every request after the start must be a status or feedback")),
    }
}

struct LogTransport<'a> {
    inbox: Inbox,
    outbox: &'a mut Outbox<LogResponse>,
    buffers: BufferPool,
    engine: &'a Engine,
    knows_rosters: bool,
}

impl LogTransport<'_> {
    fn push(&mut self, message: Message) -> Result<()> {
        self.outbox.push(LogResponse { response: Some(message) });
        Ok(())
    }
}

impl Transport for LogTransport<'_> {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        self.inbox.receive()
    }

    fn keepalive(&mut self, position: Lsn, reply_requested: bool) -> Result<()> {
        let sent_at = Timestamp::now().0;
        self.push(Message::Keepalive(proto::Keepalive {
            end: position.0,
            reply_requested,
            sent_at,
        }))
    }

    fn flush(&mut self) -> Result<bool> {
        self.outbox.flush()
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.outbox.wait(deadline);
        Ok(())
    }
}

impl DataTransport for LogTransport<'_> {
    fn data(&mut self, start: Lsn, end: Lsn, bytes: &[u8]) -> Result<()> {
        if !self.knows_rosters {
            require_no_roster(self.engine)?;
        }
        let data = if start + (bytes.len() as u64) < end {
            self.buffers.copy_of(bytes)
        } else {
            // The standby has caught up, and its stream may now be idle for long.
            self.buffers.clear();
            Bytes::copy_from_slice(bytes)
        };
        self.push(Message::Log(proto::LogBytes {
            start: start.0,
            end: end.0,
            data,
            sent_at: Timestamp::now().0,
        }))
    }

    fn timeline(&mut self, history: &History) -> Result<bool> {
        let system = self.engine.wal().segments().system();
        self.push(Message::Timeline(proto::Lineage::new(system, history))).map(|()| true)
    }

    fn upstream_status(&mut self, status: UpstreamStatus) -> Result<()> {
        self.push(Message::Briefing(proto::Briefing {
            confirmed_by_quorum: status.confirmed.by_quorum.0,
            confirmed_by_slots: status.confirmed.by_slots.0,
            confirmed_by_majority: status.confirmed.by_majority.0,
            keep_from: status.keep_from.unwrap_or_default().0,
            awaited: status.awaited,
            replay_unawaited: status.replay_unawaited,
            sync_state: status.sync_state.map_or("", |state| state.as_str()).to_owned(),
        }))
    }

    fn answer(&mut self, ticket: Ticket, answer: Answer) -> Result<()> {
        let refused = proto::ReservationAnswer { reservation: ticket.0, ..Default::default() };
        self.push(Message::Reservation(match answer {
            Answer::Granted(grant) => proto::ReservationAnswer {
                granted: true,
                catalog_xmin: grant.catalog_xmin.0,
                position: grant.position.0,
                ..refused
            },
            Answer::Refused => refused,
        }))
    }
}
