//! The guard of a slot that is in use. Dropping it releases the slot.

use std::sync::Arc;

use wakeline_feedback::Holds;
use wakeline_types::{CommitNo, Lsn, Result, TimelineId, Timestamp};

use crate::table::{Phase, Slot};
use crate::{SlotName, SlotState, Slots, errors};

/// Exclusive use of a slot. The methods fail once the slot is invalidated or dropped, or another
/// node has rewound it.
pub struct AcquiredSlot {
    slots: Arc<Slots>,
    name: SlotName,
    pub(crate) id: u64,
    rewinds: u32,
}

/// Where a logical slot is to go back to, and what it needs in order to decode from there.
#[derive(Clone, Copy, Debug)]
pub struct Rewind {
    pub position: Lsn,
    pub restart_lsn: Lsn,
    pub catalog_xmin: CommitNo,
    /// The timeline that the slot has reached. It need not pass the forks before that again.
    pub reached: TimelineId,
}

impl AcquiredSlot {
    pub(crate) fn new(slots: Arc<Slots>, slot: &Slot) -> AcquiredSlot {
        let name = slot.live.name.clone();
        AcquiredSlot { slots, name, id: slot.id, rewinds: slot.live.rewinds() }
    }

    pub fn name(&self) -> &SlotName {
        &self.name
    }

    /// Applies `change` to the slot under the table's lock. Its second argument is the oldest log
    /// that a slot can read.
    fn update<T>(&self, change: impl FnOnce(&mut Slot, Lsn) -> T) -> Result<T> {
        let mut guard = self.slots.table.lock();
        let table = &mut *guard;
        let readable_from = table.readable_from();
        let slot = table
            .slots
            .get_mut(&self.name)
            .filter(|slot| slot.id == self.id && slot.phase != Phase::Dropping);
        let slot = slot.ok_or_else(|| errors::missing(self.name.as_str()))?;
        if let Some(reason) = slot.live.invalidation {
            return Err(errors::invalid(&self.name, reason));
        }
        if slot.live.rewinds() != self.rewinds {
            return Err(errors::rewound(self.name.as_str()));
        }
        let holds_before = slot.live.holds;
        let outcome = change(slot, readable_from);
        let unsaved = slot.phase == Phase::Ready
            && slot.owner.is_none()
            && slot.saved.as_ref() != Some(&slot.live);
        let should_notify = slot.live.holds != holds_before || unsaved && !table.unsaved;
        table.unsaved |= unsaved;
        drop(guard);
        if should_notify {
            self.slots.changed.notify();
        }
        Ok(outcome)
    }

    pub fn state(&self) -> Result<SlotState> {
        self.update(|slot, _| slot.live.clone())
    }

    /// Completes a new slot. When this returns, the slot survives a crash unless it is temporary.
    pub fn finish_creation(&self) -> Result<()> {
        self.update(|slot, _| slot.phase = Phase::Ready)?;
        let Err(cause) = self.save() else { return Ok(()) };
        // The save may have failed on another slot after this one reached the log. Keep this slot
        // in that case, or it would exist on every standby and be unprotected here.
        self.update(|slot, _| match slot.saved {
            Some(_) => Ok(()),
            None => {
                slot.phase = Phase::Creating;
                Err(cause)
            }
        })?
    }

    /// Makes the slot's state durable now, without waiting for the next background save.
    pub fn save(&self) -> Result<()> {
        self.slots.save()
    }

    /// Moves a logical slot forward. Any value that would move back is left unchanged.
    pub fn confirm(
        &self,
        confirmed_flush: Lsn,
        restart_lsn: Lsn,
        catalog_xmin: CommitNo,
    ) -> Result<()> {
        self.update(|Slot { live, .. }, _| {
            if let Some(logical) = &mut live.logical {
                // A reader that moves on has finished or abandoned its snapshot, so release the
                // snapshot's rows.
                live.holds.xmin.take_if(|_| confirmed_flush > logical.confirmed_flush);
                if logical.confirmed_flush == Lsn::ZERO {
                    logical.created_at = confirmed_flush;
                }
                logical.confirmed_flush = logical.confirmed_flush.max(confirmed_flush);
                live.restart_lsn = live.restart_lsn.max(Some(restart_lsn));
                live.holds.catalog_xmin = live.holds.catalog_xmin.max(Some(catalog_xmin));
            }
        })
    }

    /// Moves a logical slot back, and saves it. The caller sees to it that the catalog is still there.
    pub fn rewind(&mut self, to: Rewind) -> Result<()> {
        self.rewinds = self.update(|Slot { live, peeked, .. }, readable_from| {
            let logical = live.logical.as_mut().filter(|_| to.restart_lsn >= readable_from);
            let logical = logical.ok_or_else(|| errors::rewound_too_far(&self.name))?;
            logical.confirmed_flush = to.position;
            logical.created_at = logical.created_at.min(to.position);
            logical.timeline = logical.timeline.max(to.reached);
            // A transaction that was prepared earlier, and commits later, must be sent whole.
            logical.two_phase_at = logical.two_phase_at.and(Some(to.position));
            logical.rewinds = logical.rewinds.wrapping_add(1);
            live.restart_lsn = Some(to.restart_lsn);
            live.holds = Holds::catalog(to.catalog_xmin);
            *peeked = Default::default();
            Ok::<_, wakeline_types::Error>(live.rewinds())
        })??;
        self.save()
    }

    /// Moves a logical slot forward to wherever `other` is further on.
    pub fn catch_up_with(&self, other: &SlotState) -> Result<()> {
        self.update(|slot, _| slot.live.catch_up_with(other))
    }

    /// Notes that a peek has returned the log of `timeline` up to `position`. This is kept only in
    /// memory.
    pub fn note_peek(&self, timeline: TimelineId, position: Lsn) -> Result<()> {
        self.update(|slot, _| slot.peeked = slot.peeked.max((timeline, position)))
    }

    pub fn count_decoded(&self, more: crate::Decoded) -> Result<()> {
        self.update(|slot, _| {
            slot.decoded.transactions += more.transactions;
            slot.decoded.log_bytes += more.log_bytes;
        })
    }

    /// How far peeks have shown the log of `timeline`.
    pub fn peeked_on(&self, timeline: TimelineId) -> Result<Lsn> {
        self.update(|slot, _| if slot.peeked.0 == timeline { slot.peeked.1 } else { Lsn::ZERO })
    }

    /// The state that a crash, or a failover, would leave.
    pub fn saved_state(&self) -> Result<Option<SlotState>> {
        self.update(|slot, _| slot.saved.clone())
    }

    /// Makes a logical slot a failover slot or a local one. The next save moves it into or out of
    /// the log.
    pub fn set_failover(&self, failover: bool) -> Result<()> {
        self.update(|slot, _| {
            slot.live.logical.iter_mut().for_each(|logical| logical.failover = failover)
        })
    }

    /// Records that a reader may have been given positions.
    pub fn mark_opened(&self) -> Result<()> {
        self.update(|slot, _| slot.live.logical.iter_mut().for_each(|it| it.was_opened = true))?;
        self.slots.save_exactly()
    }

    pub fn set_two_phase(&self, at: Option<Lsn>) -> Result<()> {
        self.update(|slot, _| {
            slot.live.logical.iter_mut().for_each(|logical| logical.two_phase_at = at)
        })
    }

    /// Moves a physical slot forward or back. A standby that lost the tail of its log needs that
    /// log again.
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
