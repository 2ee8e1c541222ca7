//! The upper end of a standby's use of failover slots. A standby in the middle passes it on up.

use tokio::runtime::Handle;
use tonic::{Request, Response, Status, Streaming};
use wakeline_engine::{Connection, NewSlot, SlotAction};
use wakeline_proto::use_slot_request::Request as Message;
use wakeline_proto::{SlotCommand, SlotCommandResponse, SlotProgress, UseSlotRequest, to_status};
use wakeline_types::{Error, Lsn, Result, SqlState, WaitEvent};
use wakeline_walreceiver::{apply_progress, progress_of};

use crate::Services;
use crate::call::{Caller, Inbox, Responses, violation};
use crate::replication::{read_lineage, require_follower};

/// A local slot of that name here is no business of a standby's.
fn require_failover_slot(connection: &Connection, name: &str) -> Result<()> {
    let missing = || {
        Error::new(SqlState::UNDEFINED_OBJECT, format!("failover slot \"{name}\" does not exist"))
    };
    connection.engine().slots().get(name)?.state.is_failover().then_some(()).ok_or_else(missing)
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
        let caller = Caller::new(&request, "CommandSlot");
        let SlotCommand { client, slot, plugin, database, wait, repeat, hops, two_phase } =
            request.into_inner();
        let action = if plugin.is_empty() {
            SlotAction::Drop { wait }
        } else {
            SlotAction::Create { database: database.clone(), plugin: plugin.clone(), two_phase }
        };
        let caller =
            Caller { database: Some(database).filter(|_| !plugin.is_empty()), ..caller.by(client) };
        self.answer(caller, move |connection| {
            let command = wakeline_engine::SlotCommand { action, repeat, hops };
            let done = || {
                Ok(SlotCommandResponse { position: connection.engine().positions().applied().0 })
            };
            if connection.command_upstream(&slot, command)? {
                return done();
            }
            if plugin.is_empty() {
                require_failover_slot(connection, &slot)?;
                connection.drop_slot(&slot, wait)?;
            } else {
                wakeline_decode::create_slot(
                    connection,
                    NewSlot { failover: true, two_phase, ..NewSlot::local(&slot, &plugin) },
                )?;
            }
            done()
        })
        .await
    }

    pub(crate) async fn lend_failover_slot(
        &self,
        request: Request<Streaming<UseSlotRequest>>,
    ) -> Result<Responses<SlotProgress>, Status> {
        let caller = Caller::new(&request, "UseSlot");
        let (mut requests, runtime) = (request.into_inner(), Handle::current());
        let Some(Message::Start(start)) = self.first_request(&mut requests).await?.request else {
            return Err(to_status(&violation("the first request must be a start")));
        };
        self.start(caller.by(start.client), move |connection, outbox| {
            let (backend, theirs) = (connection.backend(), read_lineage(start.lineage.as_ref())?);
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
                    // What the standby only echoes may be ahead of its own log, and needs no check.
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
