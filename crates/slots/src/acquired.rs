//! Guards: a slot in use, and a hold on the log. Every exit path releases them.

use std::sync::Arc;

use wakeline_feedback::Holds;
use wakeline_types::{Backend, CommitNo, Lsn, Result, TimelineId, Timestamp};

use crate::table::{Phase, Slot};
use crate::{SlotName, SlotState, Slots, errors};

/// The sole use of a slot. Its methods fail once the slot is invalidated or dropped.
pub struct AcquiredSlot {
    slots: Arc<Slots>,
    name: SlotName,
    pub(crate) id: u64,
}

impl AcquiredSlot {
    pub(crate) fn new(slots: Arc<Slots>, name: SlotName, id: u64) -> AcquiredSlot {
        AcquiredSlot { slots, name, id }
    }

    pub fn name(&self) -> &SlotName {
        &self.name
    }

    /// `change` is given the log's floor.
    fn update<T>(&self, change: impl FnOnce(&mut Slot, Lsn) -> T) -> Result<T> {
        let mut guard = self.slots.table.lock();
        let table = &mut *guard;
        let slot = table
            .slots
            .get_mut(&self.name)
            .filter(|slot| slot.id == self.id && slot.phase != Phase::Dropping);
        let slot = slot.ok_or_else(|| errors::missing(self.name.as_str()))?;
        if let Some(reason) = slot.live.invalidation {
            return Err(errors::invalid(&self.name, reason));
        }
        let holds_before = slot.live.holds;
        let outcome = change(slot, table.floor);
        let unsaved = slot.phase == Phase::Ready
            && slot.owner.is_none()
            && slot.saved.as_ref() != Some(&slot.live);
        let news = slot.live.holds != holds_before || unsaved && !table.unsaved;
        table.unsaved |= unsaved;
        drop(guard);
        if news {
            self.slots.changed.notify();
        }
        Ok(outcome)
    }

    pub fn state(&self) -> Result<SlotState> {
        self.update(|slot, _| slot.live.clone())
    }

    /// Makes a new slot last. When this returns, it survives a crash.
    pub fn finish_creation(&self) -> Result<()> {
        self.update(|slot, _| slot.phase = Phase::Ready)?;
        let Err(cause) = self.save() else { return Ok(()) };
        // The save may have failed over another slot. To forget one that is already in the log
        // would leave it on every standby, and unprotected here.
        self.update(|slot, _| match slot.saved {
            Some(_) => Ok(()),
            None => {
                slot.phase = Phase::Creating;
                Err(cause)
            }
        })?
    }

    /// Makes the slot's state durable now, rather than in a moment.
    pub fn save(&self) -> Result<()> {
        self.slots.save()
    }

    /// Moves a logical slot forward. Each part that would move back stays.
    pub fn confirm(
        &self,
        confirmed_flush: Lsn,
        restart_lsn: Lsn,
        catalog_xmin: CommitNo,
    ) -> Result<()> {
        self.update(|Slot { live, .. }, _| {
            if let Some(logical) = &mut live.logical {
                // A reader that moves on has finished its snapshot, or given it up.
                live.holds.xmin.take_if(|_| confirmed_flush > logical.confirmed_flush);
                logical.confirmed_flush = logical.confirmed_flush.max(confirmed_flush);
                live.restart_lsn = live.restart_lsn.max(Some(restart_lsn));
                live.holds.catalog_xmin = live.holds.catalog_xmin.max(Some(catalog_xmin));
            }
        })
    }

    /// Moves a logical slot forward to wherever `other` is further on.
    pub fn catch_up_with(&self, other: &SlotState) -> Result<()> {
        self.update(|slot, _| slot.live.catch_up_with(other))
    }

    /// Notes that a peek has shown the log of `timeline` up to `position`. It is not saved.
    pub fn note_peek(&self, timeline: TimelineId, position: Lsn) -> Result<()> {
        self.update(|slot, _| slot.peeked = slot.peeked.max((timeline, position)))
    }

    /// How far peeks have shown the log of `timeline`.
    pub fn peeked_on(&self, timeline: TimelineId) -> Result<Lsn> {
        self.update(|slot, _| if slot.peeked.0 == timeline { slot.peeked.1 } else { Lsn::ZERO })
    }

    /// The state that a crash, or a failover, would leave.
    pub fn saved_state(&self) -> Result<Option<SlotState>> {
        self.update(|slot, _| slot.saved.clone())
    }

    /// Moves a logical slot into the log or out of it, at the next save.
    pub fn set_failover(&self, failover: bool) -> Result<()> {
        self.update(|slot, _| {
            slot.live.logical.iter_mut().for_each(|logical| logical.failover = failover)
        })
    }

    pub fn set_two_phase(&self, at: Option<Lsn>) -> Result<()> {
        self.update(|slot, _| {
            slot.live.logical.iter_mut().for_each(|logical| logical.two_phase_at = at)
        })
    }

    /// Moves a physical slot, either way: a standby that lost its tail needs it again.
    pub fn move_restart(&self, restart_lsn: Lsn) -> Result<()> {
        self.update(|slot, floor| slot.live.restart_lsn = Some(restart_lsn.max(floor)))
    }

    /// Keeps a standby's feedback in its physical slot.
    pub fn set_holds(&self, holds: Holds) -> Result<()> {
        self.update(|slot, _| slot.live.holds = holds)
    }
}

impl Drop for AcquiredSlot {
    fn drop(&mut self) {
        let mut table = self.slots.table.lock();
        if let Some(slot) = table.slots.get_mut(&self.name).filter(|slot| slot.id == self.id) {
            let user = slot.user.take();
            match slot.live.invalidation {
                Some(_) => user.iter().for_each(|user| user.clear_conflict()),
                None => slot.inactive_since = Timestamp::now(),
            }
            if slot.phase == Phase::Creating {
                table.slots.remove(&self.name);
            }
        }
        drop(table);
        self.slots.changed.notify();
    }
}

/// Keeps the log from some position on, for a base backup. It is no slot, and is never saved.
pub struct LogHold {
    slots: Arc<Slots>,
    id: u64,
}

impl LogHold {
    pub(crate) fn new(slots: Arc<Slots>, id: u64) -> LogHold {
        LogHold { slots, id }
    }

    /// Lets go of the log before `position`. Returns where the hold now begins.
    pub fn raise(&self, position: Lsn) -> Lsn {
        let mut table = self.slots.table.lock();
        let Some((held, _)) = table.log_holds.get_mut(&self.id) else { return position };
        *held = position.max(*held);
        *held
    }

    /// From now on the hold is subject to the limits on slots, and `holder` is ended if it fails them.
    pub fn expend_with(&self, holder: &Arc<Backend>) {
        self.slots
            .table
            .lock()
            .log_holds
            .entry(self.id)
            .and_modify(|(_, slot)| *slot = Some(holder.clone()));
    }
}

impl Drop for LogHold {
    fn drop(&mut self) {
        self.slots.table.lock().log_holds.remove(&self.id);
    }
}
