//! Using, altering and dropping a slot of any kind on any node. A failover slot belongs to the
//! primary, so a standby does these through its upstream.

use std::time::Duration;

use wakeline_slots::{AcquiredSlot, SlotState};
use wakeline_types::sync::RankedGuard;
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId, WaitEvent, world};

use crate::connection::Connection;
use crate::role::wrong_state;
use crate::slot_proxy::{Lease, SlotAction, SlotCommand, SlotProxy, is_unreachable};

const RETRY: Duration = Duration::from_millis(100);

/// The most standbys that may pass a command on. It ends a ring of standbys that follow each other.
const MAX_HOPS: u32 = 16;

/// A slot that one backend, in the whole cluster, is reading.
pub struct SlotUse {
    /// This is dropped before `slot`, so that the next reader here finds it free on the primary.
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
        if let Some(lease) = &self.lease {
            lease.report(&self.slot.state()?);
        }
        Ok(())
    }
}

impl Connection {
    /// Holds off a demotion while a failover slot is made or dropped. During a demotion the node
    /// still looks like a primary, but the change would not be logged, and no standby would get it.
    pub(super) fn stay_primary_for(&self, slot: &SlotState) -> Result<Option<RankedGuard<'_, ()>>> {
        if !slot.is_failover() {
            return Ok(None);
        }
        let guard = self.engine().role().hold();
        if self.engine().in_recovery() {
            let message = "this server is no longer the primary";
            return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message).hint("Try again."));
        }
        Ok(Some(guard))
    }

    /// Returns `None` on a primary, which has the failover slots itself.
    fn slot_proxy(&self) -> Result<Option<&dyn SlotProxy>> {
        if !self.engine().in_recovery() {
            return Ok(None);
        }
        let proxy = self.engine().slot_proxy.get();
        Ok(Some(&**proxy.ok_or_else(|| wrong_state("this standby has no upstream"))?))
    }

    /// Looks up a slot for a consumer. Consumers give up on a missing slot, so they are told to try
    /// again if it may be in log that this node has yet to replay.
    pub fn find_slot(&self, name: &str) -> Result<SlotState> {
        let positions = self.engine().positions();
        let is_taking_office = self.engine().in_recovery() && positions.leading_from().is_some();
        let is_replaying = is_taking_office || positions.is_replaying_old_log();
        match self.engine().slots().get(name) {
            Err(_) if is_replaying => {
                let message = "this member has yet to replay its log";
                Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message)
                    .hint("Try again when the group has elected a primary."))
            }
            found => Ok(found?.state),
        }
    }

    /// A deposed primary may hold a slot whose creation no majority has. Its successor then makes the
    /// slot again, further on, and would refuse a consumer that had been given the first position.
    fn await_slot_on_majority(&self) -> Result<()> {
        let positions = self.engine().positions();
        match positions.await_majority(self.engine().wal().tip().end, Some(self.backend())) {
            Err(cause) if cause.code == SqlState::TRANSACTION_RESOLUTION_UNKNOWN => {
                let message = "this server is no longer the primary";
                Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message).hint("Try again."))
            }
            outcome => outcome,
        }
    }

    /// Acquires a slot. A failover slot is acquired on the primary too, if it is to `advance`.
    pub fn use_slot(&self, name: &str, advance: bool) -> Result<SlotUse> {
        self.find_slot(name)?;
        let slot = self.engine().slots().acquire(name, self.backend())?;
        let ours = slot.state()?;
        if ours.is_failover() && !self.engine().in_recovery() {
            self.await_slot_on_majority()?;
        }
        let proxy = if advance && ours.is_failover() { self.slot_proxy()? } else { None };
        let Some(proxy) = proxy else {
            return Ok(SlotUse { lease: None, slot, confirmed_above: Lsn::ZERO });
        };
        let leased = proxy.lease(self.backend(), &ours);
        let (lease, mut theirs) = leased.map_err(|error| explain_refused_lease(name, error))?;
        if theirs.rewinds() != ours.rewinds() {
            drop((lease, slot));
            self.await_replay_of_rewind(name, theirs.rewinds())?;
            return self.use_slot(name, advance);
        }
        let confirmed_above =
            theirs.logical.as_ref().map_or(Lsn::ZERO, |logical| logical.confirmed_flush);
        // The primary's positions are taken only if they are in this node's log. A promotion here
        // would give any later position to another commit. And a position on a later timeline may be
        // inside a record here, if this log goes past the fork.
        let furthest = confirmed_above.max(theirs.restart_lsn.unwrap_or_default());
        let timeline = self.engine().wal().segments().timeline();
        let is_on_later_timeline = theirs.logical.as_ref().is_some_and(|it| it.timeline > timeline);
        if is_on_later_timeline || furthest > self.engine().positions().applied() {
            theirs.restart_lsn = ours.restart_lsn;
            theirs.holds.catalog_xmin = ours.holds.catalog_xmin;
            if let Some(logical) = &mut theirs.logical {
                logical.confirmed_flush = Lsn::ZERO;
            }
        }
        slot.catch_up_with(&theirs)?;
        slot.set_two_phase(theirs.logical.and_then(|logical| logical.two_phase_at))?;
        Ok(SlotUse { lease: Some(lease), slot, confirmed_above })
    }

    /// Has the primary carry out `command`, and waits to replay that. Returns false if the caller
    /// must carry it out, because this node is the primary or has become it.
    pub fn command_upstream(&self, name: &str, mut command: SlotCommand) -> Result<bool> {
        let (engine, backend) = (self.engine(), self.backend());
        let mut has_logged_wait = false;
        while let Some(proxy) = self.slot_proxy()? {
            if command.hops >= MAX_HOPS {
                let message = format!("there is no primary within {MAX_HOPS} standbys");
                return Err(Error::new(SqlState::UNABLE_TO_CONNECT, message));
            }
            let timeline = engine.wal().segments().timeline();
            let passed_on = SlotCommand { hops: command.hops + 1, ..command.clone() };
            match proxy.command(backend, name, passed_on) {
                Ok(position) if self.await_replay_on(timeline, position)? => return Ok(true),
                // The change may have gone with a lost branch, so the new primary is asked.
                Ok(_) => command.repeat = true,
                // Only the standby that the client asked retries. Those above it report back.
                Err(error) if is_unreachable(&error) && command.hops == 0 => {
                    command.repeat |= error.code != SqlState::UNABLE_TO_CONNECT;
                    if !has_logged_wait {
                        has_logged_wait = true;
                        tracing::info!(
                            "a command on failover slot \"{name}\" waits for a primary: {error}"
                        );
                    }
                    let retry_at = world::now() + RETRY;
                    backend.sleep(WaitEvent::new("IPC", "SlotUpstream"), Some(retry_at))?;
                }
                Err(error) => return Err(error),
            }
        }
        let exists = engine.slots().get(name).is_ok_and(|slot| slot.state.is_failover());
        let seems_done = match command.action {
            SlotAction::Create { .. } => exists,
            SlotAction::Drop { .. } => !exists,
            SlotAction::Rewind { .. } => false,
        };
        Ok(command.repeat && seems_done)
    }

    /// Waits until `position` has been replayed. Returns false if this node leaves `timeline` first.
    fn await_replay_on(&self, timeline: TimelineId, position: Lsn) -> Result<bool> {
        let engine = self.engine();
        let notifiers = [&engine.positions().notifiers().replay];
        self.backend().wait_for(WaitEvent::new("IPC", "WaitForWalReplay"), &notifiers, || {
            let is_replayed = engine.positions().replayed() >= position;
            let has_forked = engine.wal().segments().timeline() != timeline;
            Ok((is_replayed || has_forked).then_some(!has_forked))
        })
    }

    /// Drops a slot, valid or not. If it is in use, this fails or waits.
    pub fn drop_slot(&self, name: &str, wait: bool) -> Result<()> {
        let slots = self.engine().slots();
        let is_failover = slots.get(name)?.state.is_failover();
        if is_failover && self.command_upstream(name, SlotAction::Drop { wait }.into())? {
            return Ok(());
        }
        slots.drop_slot_under(name, self.backend(), wait, |slot| self.stay_primary_for(slot))?;
        if is_failover { self.await_slot_majority() } else { Ok(()) }
    }

    /// `ALTER_REPLICATION_SLOT`.
    pub fn alter_slot(
        &self,
        name: &str,
        failover: Option<bool>,
        two_phase: Option<bool>,
    ) -> Result<()> {
        let engine = self.engine();
        let slot = engine.slots().acquire(name, self.backend())?;
        let state = slot.state()?;
        let refuse = |message| Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        let Some(logical) = &state.logical else {
            return refuse("cannot use ALTER_REPLICATION_SLOT with a physical replication slot");
        };
        let failover = failover.filter(|wanted| *wanted != logical.failover);
        let two_phase = two_phase.filter(|wanted| *wanted != logical.two_phase_at.is_some());
        if failover.is_some() && engine.slots().get(name)?.temporary {
            return refuse("cannot enable failover for a temporary replication slot");
        }
        let no_role_change = engine.role().hold();
        if engine.in_recovery() && (failover.is_some() || two_phase.is_some() && logical.failover) {
            return Err(wrong_state(format!(
                "cannot alter replication slot \"{name}\" on a standby"
            ))
            .hint("Alter it on the primary, or make a new slot."));
        }
        if let Some(failover) = failover {
            slot.set_failover(failover)?;
        }
        if let Some(two_phase) = two_phase {
            slot.set_two_phase(two_phase.then_some(logical.confirmed_flush))?;
        }
        slot.save()?;
        drop(no_role_change);
        if engine.in_recovery() { Ok(()) } else { self.await_slot_majority() }
    }
}

fn explain_refused_lease(slot: &str, error: Error) -> Error {
    if !is_unreachable(&error) {
        return error;
    }
    let message =
        format!("failover slot \"{slot}\" cannot be read while the primary cannot be reached");
    Error::new(SqlState::CANNOT_CONNECT_NOW, message)
        .detail(format!("The cause: {}.", error.message))
        .hint("Try again when the primary is back, or a standby has been promoted.")
}
