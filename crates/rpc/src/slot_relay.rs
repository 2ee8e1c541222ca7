//! Serves a standby's commands and leases for failover slots. A cascading standby forwards them to
//! its own upstream.

use tokio::runtime::Handle;
use tonic::{Request, Response, Status, Streaming};
use wakeline_engine::{Connection, NewSlot, SlotAction};
use wakeline_proto::use_slot_request::Request as Message;
use wakeline_proto::{SlotCommand, SlotCommandResponse, SlotProgress, UseSlotRequest, to_status};
use wakeline_types::{Error, Lsn, Result, SqlState, WaitEvent};
use wakeline_walreceiver::{apply_progress, progress_of};

use crate::Services;
use crate::access::Access;
use crate::call::{Caller, Inbox, Responses, violation};
use crate::replication::{read_system_identity, require_follower};

/// Fails unless `name` is a failover slot. A standby must not touch this node's local slots.
fn require_failover_slot(connection: &Connection, name: &str) -> Result<()> {
    let missing = || {
        Error::new(SqlState::UNDEFINED_OBJECT, format!("failover slot \"{name}\" does not exist"))
    };
    connection.find_slot(name)?.is_failover().then_some(()).ok_or_else(missing)
}

fn read_progress(request: UseSlotRequest) -> Result<Option<SlotProgress>> {
    let Some(Message::Progress(progress)) = request.request else {
        return Err(violation("every request after the start must be progress"));
    };
    Ok(Some(progress))
}

impl Services {
    pub(crate) async fn command_failover_slot(
        &self,
        request: Request<SlotCommand>,
    ) -> Result<Response<SlotCommandResponse>, Status> {
        // The standby has already authenticated its consumer for the database, so the call itself
        // needs only the access of a standby.
        let caller = Caller::new(&request, "CommandSlot", Access::Replicate);
        let SlotCommand {
            client,
            slot,
            plugin,
            database,
            wait,
            repeat,
            hops,
            two_phase,
            rewind_to,
        } = request.into_inner();
        // The message has no field for the action: with no position and no plugin, it is a drop.
        let (action, database) = if let Some(position) = Lsn(rewind_to).nonzero() {
            (SlotAction::Rewind { position }, None)
        } else if plugin.is_empty() {
            (SlotAction::Drop { wait }, None)
        } else {
            (SlotAction::Create { database: database.clone(), plugin, two_phase }, Some(database))
        };
        let caller = Caller { database, ..caller.with_client(client) };
        self.answer(caller, move |connection| {
            let command = wakeline_engine::SlotCommand { action: action.clone(), repeat, hops };
            let done = || {
                Ok(SlotCommandResponse { position: connection.engine().positions().applied().0 })
            };
            if connection.command_upstream(&slot, command)? {
                return done();
            }
            match action {
                SlotAction::Drop { wait } => {
                    require_failover_slot(connection, &slot)?;
                    connection.drop_slot(&slot, wait)?;
                }
                SlotAction::Rewind { position } => {
                    require_failover_slot(connection, &slot)?;
                    connection.rewind_slot(&slot, position)?;
                }
                SlotAction::Create { plugin, two_phase, .. } => {
                    wakeline_decode::create_slot(
                        connection,
                        NewSlot { failover: true, two_phase, ..NewSlot::local(&slot, &plugin) },
                    )?;
                }
            }
            done()
        })
        .await
    }

    pub(crate) async fn lend_failover_slot(
        &self,
        request: Request<Streaming<UseSlotRequest>>,
    ) -> Result<Responses<SlotProgress>, Status> {
        let caller = Caller::new(&request, "UseSlot", Access::Replicate);
        let mut requests = request.into_inner();
        let runtime = Handle::current();
        let Some(Message::Start(start)) = self.first_request(&mut requests).await?.request else {
            return Err(to_status(&violation("the first request must be a start")));
        };
        self.start(caller.with_client(start.client), move |connection, outbox| {
            let backend = connection.backend();
            let theirs = read_system_identity(start.lineage.as_ref())?;
            require_failover_slot(connection, &start.slot)?;
            let lent = connection.use_slot(&start.slot, true)?;
            let state = lent.slot().state()?;
            let ours = progress_of(&state);
            outbox.send(SlotProgress {
                confirmed: ours.confirmed.max(lent.confirmed_above().0),
                ..ours
            })?;
            let mut inbox = Inbox::new(&runtime, requests, backend, read_progress, || None);
            loop {
                match inbox.receive()? {
                    None => backend.sleep(WaitEvent::new("Client", "ClientRead"), None)?,
                    Some(None) => return lent.slot().save(),
                    // The standby finds out from the response that it has missed a rewind.
                    Some(Some(progress)) if progress.rewinds != ours.rewinds => {}
                    // Check only the positions that advance the slot. A position that the standby
                    // merely echoes may be ahead of its own log.
                    Some(Some(progress)) => {
                        let known = progress_of(&lent.slot().state()?);
                        let furthest = [
                            (progress.confirmed, known.confirmed),
                            (progress.restart, known.restart),
                        ];
                        if let Some(end) = furthest
                            .into_iter()
                            .filter(|(new, old)| new > old)
                            .map(|(new, _)| Lsn(new))
                            .max()
                        {
                            require_follower(connection, &theirs, end)?;
                            if end > connection.engine().wal().flushed() {
                                return Err(Error::new(
                                    SqlState::CANNOT_CONNECT_NOW,
                                    format!("this server has not reached {end}"),
                                ));
                            }
                        }
                        lent.advance(|slot| {
                            if known.two_phase_at == 0 {
                                slot.set_two_phase(Lsn(progress.two_phase_at).nonzero())?;
                            }
                            slot.catch_up_with(&apply_progress(state.clone(), progress))
                        })?;
                    }
                }
            }
        })
    }
}
