//! Using, altering and dropping a slot of any kind on any node. A failover slot belongs to the
//! primary, so a standby does these through its upstream.

use std::time::Duration;

use wakeline_slots::{AcquiredSlot, SlotState};
use wakeline_types::sync::MutexGuard;
use wakeline_types::{Backend, Error, Lsn, Result, SqlState, WaitEvent, world};

use crate::slot_creation::not_ready;
use crate::{Connection, Engine, NewSlot};

const RETRY: Duration = Duration::from_millis(100);

/// The most standbys that may pass a command on. It ends a ring of standbys that follow each other.
const MAX_HOPS: u32 = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SlotAction {
    Create { database: String, plugin: String, two_phase: bool },
    Drop { wait: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotCommand {
    pub action: SlotAction,
    /// An earlier try may have worked, so finding the work done is a success.
    pub repeat: bool,
    /// How many nodes have sent it on.
    pub hops: u32,
}

impl From<SlotAction> for SlotCommand {
    fn from(action: SlotAction) -> SlotCommand {
        SlotCommand { action, repeat: false, hops: 0 }
    }
}

/// A standby's way up. Its calls block, but end when `backend` is interrupted.
pub trait Upstream: Send + Sync {
    /// Returns a position by which the log tells of the change.
    fn command(&self, backend: &Backend, slot: &str, command: SlotCommand) -> Result<Lsn>;

    /// Takes the slot on the primary. Returns how far it has got there, with the lease.
    fn lease(
        &self,
        backend: &std::sync::Arc<Backend>,
        slot: &SlotState,
    ) -> Result<(Box<dyn Lease>, SlotState)>;
}

/// The sole right to read a failover slot, until it is dropped. It outlasts lost connections, and
/// terminates its backend if another reader has taken the slot meanwhile.
pub trait Lease: Send {
    /// Sends the slot's positions up, without waiting.
    fn report(&self, state: &SlotState);

    /// While it is being taken again, log that came after it was lost may be another reader's.
    /// The backend is woken when this moves.
    fn covers_up_to(&self) -> Lsn;
}

/// A slot that one backend, in the whole cluster, is reading.
pub struct SlotUse {
    // Before the slot, so that the next reader here finds it free on the primary too.
    lease: Option<Box<dyn Lease>>,
    slot: AcquiredSlot,
    confirmed_above: Lsn,
}

impl SlotUse {
    pub fn slot(&self) -> &AcquiredSlot {
        &self.slot
    }

    /// What the primary had seen acknowledged, which may be beyond this node's log.
    pub fn confirmed_above(&self) -> Lsn {
        self.confirmed_above
    }

    /// How far this reader is known to be the only one.
    pub fn readable_end(&self) -> Lsn {
        self.lease.as_ref().map_or(Lsn::MAX, |lease| lease.covers_up_to())
    }

    /// Moves the slot as `change` does, here and on the primary.
    pub fn advance(&self, change: impl FnOnce(&AcquiredSlot) -> Result<()>) -> Result<()> {
        change(&self.slot)?;
        self.lease
            .as_ref()
            .map_or(Ok(()), |lease| self.slot.state().map(|state| lease.report(&state)))
    }
}

/// Whether the upstream could not be asked, or could not ask its own.
pub fn is_unreachable(error: &Error) -> bool {
    error.code.as_str().starts_with("08")
        || matches!(error.code, SqlState::CANNOT_CONNECT_NOW | SqlState::ADMIN_SHUTDOWN)
}

impl Engine {
    pub fn set_upstream(&self, upstream: Box<dyn Upstream>) {
        drop(self.upstream.set(upstream));
    }

    /// Holds off a demotion while a failover slot is made or dropped. During one the node still looks
    /// like a primary, but the change would not be logged, and no other node would hear of it.
    pub(crate) fn stay_primary_for(&self, slot: &SlotState) -> Result<Option<MutexGuard<'_, ()>>> {
        let guard = slot.is_failover().then(|| self.changing_role.lock());
        if guard.is_some() && self.in_recovery() {
            return Err(Error::new(
                SqlState::CANNOT_CONNECT_NOW,
                "this server is no longer the primary",
            )
            .hint("Try again."));
        }
        Ok(guard)
    }

    /// `None` on a primary.
    fn upstream(&self) -> Result<Option<&dyn Upstream>> {
        if !self.in_recovery() {
            return Ok(None);
        }
        self.upstream
            .get()
            .map(|upstream| Some(&**upstream))
            .ok_or_else(|| not_ready("this standby has no upstream"))
    }
}

impl Connection {
    /// Takes a slot. One that will not `advance` is taken on this node alone.
    pub fn use_slot(&self, name: &str, advance: bool) -> Result<SlotUse> {
        let slot = self.engine().slots.acquire(name, self.backend())?;
        let state = slot.state()?;
        let upstream =
            if advance && state.is_failover() { self.engine().upstream()? } else { None };
        let Some(upstream) = upstream else {
            return Ok(SlotUse { lease: None, slot, confirmed_above: Lsn::ZERO });
        };
        let (lease, theirs) = upstream.lease(self.backend(), &state).map_err(|error| match is_unreachable(&error) {
            true => Error::new(SqlState::CANNOT_CONNECT_NOW, format!("failover slot \"{name}\" cannot be read while the primary cannot be reached"))
                .detail(format!("The cause: {}.", error.message))
                .hint("Try again when the primary is back, or a standby has been promoted."),
            false => error,
        })?;
        let confirmed_above =
            theirs.logical.as_ref().map_or(Lsn::ZERO, |logical| logical.confirmed_flush);
        let mut known = theirs;
        // A promotion here would give positions beyond this log to other commits.
        if confirmed_above.max(known.restart_lsn.unwrap_or_default()) > self.engine().applied() {
            (known.restart_lsn, known.holds.catalog_xmin) =
                (state.restart_lsn, state.holds.catalog_xmin);
            known.logical.iter_mut().for_each(|logical| logical.confirmed_flush = Lsn::ZERO);
        }
        slot.catch_up_with(&known)?;
        slot.set_two_phase(known.logical.and_then(|logical| logical.two_phase_at))?;
        Ok(SlotUse { lease: Some(lease), slot, confirmed_above })
    }

    /// Has the primary do `command`, and waits to replay that. False if it is left for the caller
    /// to do, because this node is the primary or has become it.
    pub fn command_upstream(&self, name: &str, mut command: SlotCommand) -> Result<bool> {
        let (engine, backend) = (self.engine(), self.backend());
        let mut waiting = false;
        while let Some(upstream) = engine.upstream()? {
            if command.hops >= MAX_HOPS {
                let message = format!("there is no primary within {MAX_HOPS} standbys");
                return Err(Error::new(SqlState::UNABLE_TO_CONNECT, message));
            }
            let timeline = engine.wal.segments().timeline();
            match upstream.command(
                backend,
                name,
                SlotCommand { hops: command.hops + 1, ..command.clone() },
            ) {
                Ok(position) => {
                    let replayed = backend.wait_for(
                        WaitEvent::new("IPC", "WaitForWalReplay"),
                        &[engine.replay_notifier()],
                        || {
                            let (reached, forked) = (
                                engine.replayed() >= position,
                                engine.wal.segments().timeline() != timeline,
                            );
                            Ok((reached || forked).then_some(!forked))
                        },
                    )?;
                    if replayed {
                        return Ok(true);
                    }
                    // It may have gone with a lost branch, so the new primary must be asked.
                    command.repeat = true;
                }
                Err(error) if is_unreachable(&error) && command.hops == 0 => {
                    command.repeat |= error.code != SqlState::UNABLE_TO_CONNECT;
                    if !std::mem::replace(&mut waiting, true) {
                        tracing::info!(
                            "a command on failover slot \"{name}\" waits for a primary: {error}"
                        );
                    }
                    backend
                        .sleep(WaitEvent::new("IPC", "SlotUpstream"), Some(world::now() + RETRY))?;
                }
                Err(error) => return Err(error),
            }
        }
        let exists = engine.slots.get(name).is_ok_and(|slot| slot.state.is_failover());
        Ok(command.repeat && exists == matches!(command.action, SlotAction::Create { .. }))
    }

    pub(crate) fn create_upstream(&self, new: NewSlot<'_>) -> Result<Option<SlotState>> {
        let engine = self.engine();
        let database = self
            .database()
            .and_then(|id| engine.current_catalog().database(id))
            .map(|database| database.name.clone());
        let made = || engine.slots.get(new.name).ok().map(|slot| slot.state);
        // A local slot would be displaced, and a failover slot mistaken for the new one.
        if made().is_some() {
            return Ok(None);
        }
        let action = SlotAction::Create {
            database: database.unwrap_or_default(),
            plugin: new.plugin.to_owned(),
            two_phase: new.two_phase,
        };
        Ok(self.command_upstream(new.name, action.into())?.then(made).flatten())
    }

    /// Drops a slot, valid or not. If it is in use, this fails or waits.
    pub fn drop_slot(&self, name: &str, wait: bool) -> Result<()> {
        let slots = &self.engine().slots;

        if slots.get(name)?.state.is_failover()
            && self.command_upstream(name, SlotAction::Drop { wait }.into())?
        {
            return Ok(());
        }
        slots.drop_slot_under(name, self.backend(), wait, |slot| {
            self.engine().stay_primary_for(slot)
        })
    }

    /// `ALTER_REPLICATION_SLOT`.
    pub fn alter_slot(
        &self,
        name: &str,
        failover: Option<bool>,
        two_phase: Option<bool>,
    ) -> Result<()> {
        let engine = self.engine();
        let slot = engine.slots.acquire(name, self.backend())?;
        let (state, refuse) =
            (slot.state()?, |message| Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)));
        let Some(logical) = &state.logical else {
            return refuse("cannot use ALTER_REPLICATION_SLOT with a physical replication slot");
        };
        let failover = failover.filter(|wanted| *wanted != logical.failover);
        let two_phase = two_phase.filter(|wanted| *wanted != logical.two_phase_at.is_some());
        if failover.is_some() && engine.slots.get(name)?.temporary {
            return refuse("cannot enable failover for a temporary replication slot");
        }
        let _no_role_change = engine.changing_role.lock();
        if engine.in_recovery() && (failover.is_some() || two_phase.is_some() && logical.failover) {
            return Err(not_ready(format!(
                "cannot alter replication slot \"{name}\" on a standby"
            ))
            .hint("Alter it on the primary, or make a new slot."));
        }
        failover.map_or(Ok(()), |failover| slot.set_failover(failover))?;
        two_phase.map_or(Ok(()), |on| slot.set_two_phase(on.then_some(logical.confirmed_flush)))?;
        slot.save()
    }
}
