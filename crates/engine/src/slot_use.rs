//! Using, altering and dropping a slot of any kind on any node. A failover slot belongs to the
//! primary, so a standby does these through its upstream.

use std::time::{Duration, Instant};

use wakeline_slots::{AcquiredSlot, SlotState};
use wakeline_types::{Backend, Error, Lsn, Result, SqlState, WaitEvent};

use crate::slot_creation::not_ready;
use crate::{Connection, Engine, NewSlot};

const RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SlotCommand {
    Create { database: String, plugin: String },
    Drop { wait: bool },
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
}

/// A slot that one backend, in the whole cluster, is reading.
pub struct SlotUse {
    // Before the slot, so that the next reader here finds it free on the primary too.
    lease: Option<Box<dyn Lease>>,
    slot: AcquiredSlot,
}

impl SlotUse {
    pub fn slot(&self) -> &AcquiredSlot {
        &self.slot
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
        let Some(upstream) = upstream else { return Ok(SlotUse { lease: None, slot }) };
        let (lease, theirs) = upstream.lease(self.backend(), &state).map_err(|error| match is_unreachable(&error) {
            true => Error::new(SqlState::CANNOT_CONNECT_NOW, format!("failover slot \"{name}\" cannot be read while the primary cannot be reached"))
                .detail(format!("The cause: {}.", error.message))
                .hint("Try again when the primary is back, or a standby has been promoted."),
            false => error,
        })?;
        slot.catch_up_with(&theirs)?;
        Ok(SlotUse { lease: Some(lease), slot })
    }

    /// Has the primary do `command`, and waits to replay that. False if this node is the primary,
    /// or has become it. `done` is the error that means an earlier, unanswered try succeeded.
    fn command_upstream(
        &self,
        name: &str,
        command: SlotCommand,
        done: SqlState,
        has_effect: impl Fn() -> bool,
    ) -> Result<bool> {
        let (engine, backend) = (self.engine(), self.backend());
        let mut unanswered = false;
        while let Some(upstream) = engine.upstream()? {
            let timeline = engine.wal.segments().timeline();
            match upstream.command(backend, name, command.clone()) {
                Ok(position) => backend.wait_for(
                    WaitEvent::new("IPC", "WaitForWalReplay"),
                    &[engine.replay_notifier()],
                    || {
                        Ok((engine.replayed() >= position
                            || engine.wal.segments().timeline() != timeline)
                            .then_some(()))
                    },
                )?,
                Err(error) if is_unreachable(&error) || unanswered && error.code == done => {
                    backend.sleep(
                        WaitEvent::new("IPC", "SlotUpstream"),
                        Some(Instant::now() + RETRY),
                    )?;
                    if !unanswered {
                        tracing::info!(
                            "a command on failover slot \"{name}\" waits for a primary: {error}"
                        );
                    }
                }
                Err(error) => return Err(error),
            }
            // If not, it went with a lost branch, and the new primary must be asked.
            if has_effect() {
                return Ok(true);
            }
            unanswered = true;
        }
        Ok(unanswered && has_effect())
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
        let command = SlotCommand::Create {
            database: database.unwrap_or_default(),
            plugin: new.plugin.to_owned(),
        };
        Ok(self
            .command_upstream(new.name, command, SqlState::DUPLICATE_OBJECT, || made().is_some())?
            .then(made)
            .flatten())
    }

    /// Drops a slot, valid or not. If it is in use, this fails or waits.
    pub fn drop_slot(&self, name: &str, wait: bool) -> Result<()> {
        let slots = &self.engine().slots;
        let gone = || slots.get(name).is_err();
        if slots.get(name)?.state.is_failover()
            && self.command_upstream(
                name,
                SlotCommand::Drop { wait },
                SqlState::UNDEFINED_OBJECT,
                gone,
            )?
        {
            return Ok(());
        }
        slots.drop_slot(name, self.backend(), wait)
    }

    /// `ALTER_REPLICATION_SLOT`.
    pub fn alter_slot(&self, name: &str, failover: Option<bool>) -> Result<()> {
        let engine = self.engine();
        let slot = engine.slots.acquire(name, self.backend())?;
        let (state, refuse) =
            (slot.state()?, |message| Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)));
        if state.logical.is_none() {
            return refuse("cannot use ALTER_REPLICATION_SLOT with a physical replication slot");
        }
        let Some(failover) = failover.filter(|wanted| *wanted != state.is_failover()) else {
            return Ok(());
        };
        if engine.slots.get(name)?.temporary {
            return refuse("cannot enable failover for a temporary replication slot");
        }
        let _no_role_change = engine.changing_role.lock();
        if engine.in_recovery() {
            return Err(not_ready(format!(
                "cannot alter replication slot \"{name}\" on a standby"
            ))
            .hint("Alter it on the primary, or make a new slot."));
        }
        slot.set_failover(failover)?;
        slot.save()
    }
}
