//! How far old log may be removed, from the disk and from the archive, and the holds that keep it.
//!
//! Each check shares the table's lock with its change, so no slot can be placed in log that is about
//! to be removed.

use std::ops::Range;
use std::sync::Arc;

use wakeline_types::{Backend, Lsn, Result};

use crate::table::{Slot, Table};
use crate::{Invalidation, Offloaded, SlotStatus, Slots, errors};

pub(crate) struct Hold {
    from: Lsn,
    /// The backend to terminate if the hold passes the limits on slots, and the position from which
    /// `max_slot_wal_keep_size` measures it.
    limited: Option<(Arc<Backend>, Lsn)>,
}

impl Table {
    pub fn readable_from(&self) -> Lsn {
        let reaches_disk = self.archived.end >= self.floor;
        if reaches_disk { self.archived.start.min(self.floor) } else { self.floor }
    }

    fn restarts(&self) -> impl Iterator<Item = Lsn> {
        self.slots.values().flat_map(Slot::states).filter_map(|state| state.restart_lsn)
    }
}

impl Slots {
    /// The oldest log that a slot can read, from the disk or from the archive.
    pub fn readable_from(&self) -> Lsn {
        self.table.lock().readable_from()
    }

    /// Notes which log the archive has.
    pub fn note_archived(&self, archived: Range<Lsn>) {
        self.table.lock().archived = archived;
    }

    /// Invalidates this node's own slots whose log is neither on disk nor in the archive any more. The
    /// primary prunes the archive, and does not know of every slot that a standby has.
    pub fn invalidate_unreadable(&self) -> Result<()> {
        let oldest = self.readable_from();
        let is_unreadable = |slot: &SlotStatus| {
            !slot.state.is_failover() && slot.state.restart_lsn.is_some_and(|it| it < oldest)
        };
        self.invalidate(Invalidation::WalRemoved, is_unreadable).map(drop)
    }

    /// Keeps all the log that is still on disk, until the hold is raised or dropped.
    pub fn hold_log(self: &Arc<Self>) -> LogHold {
        let mut table = self.table.lock();
        let id = table.new_id();
        let hold = Hold { from: table.floor, limited: None };
        table.log_holds.insert(id, hold);
        LogHold { slots: self.clone(), id }
    }

    /// Ends the limited holds that count from before `cap`, and terminates their holders.
    pub fn end_holds_past_cap(&self, cap: Lsn) {
        self.end_holds(|_, counted_from| counted_from < cap);
    }

    /// Ends the limited holds that keep any log before `position`. Returns whether there were any.
    pub fn end_holds_before(&self, position: Lsn) -> bool {
        self.end_holds(|from, _| from < position)
    }

    fn end_holds(&self, is_behind: impl Fn(Lsn, Lsn) -> bool) -> bool {
        let mut table = self.table.lock();
        let behind = table.log_holds.extract_if(.., |_, hold| {
            hold.limited.as_ref().is_some_and(|(_, counted)| is_behind(hold.from, *counted))
        });
        let holders: Vec<_> = behind.filter_map(|(_, hold)| hold.limited).collect();
        drop(table);
        holders.iter().for_each(|(holder, _)| holder.terminate(errors::backup_too_slow()));
        !holders.is_empty()
    }

    /// Raises the floor towards `wanted`, as far as slots and holds allow, and returns it.
    pub fn raise_floor(
        &self,
        wanted: Lsn,
        offloaded: &Offloaded,
        round_down: impl Fn(Lsn) -> Lsn,
    ) -> Lsn {
        let mut table = self.table.lock();
        if !table.knows_failover_slots {
            return table.floor;
        }
        let slots = table.restarts().map(|restart| offloaded.need_on_disk(restart));
        let holds = table.log_holds.values().map(|hold| hold.from);
        let allowed = slots.chain(holds).fold(wanted, Lsn::min);
        table.floor = table.floor.max(round_down(allowed));
        table.floor
    }

    /// Raises the start of the archive's log towards `wanted`, as far as slots allow, and returns it.
    pub fn raise_archive_floor(&self, wanted: Lsn, round_down: impl Fn(Lsn) -> Lsn) -> Lsn {
        let mut table = self.table.lock();
        let allowed = table.restarts().fold(wanted.min(table.archived.end), Lsn::min);
        table.archived.start = table.archived.start.max(round_down(allowed));
        table.archived.start
    }
}

/// Keeps the log from some position on, for a base backup. Unlike a slot, it is never saved.
pub struct LogHold {
    slots: Arc<Slots>,
    id: u64,
}

impl LogHold {
    /// Releases the log before `position`. Returns where the hold now begins.
    pub fn raise(&self, position: Lsn) -> Lsn {
        let mut table = self.slots.table.lock();
        let Some(hold) = table.log_holds.get_mut(&self.id) else { return position };
        hold.from = position.max(hold.from);
        hold.from
    }

    /// Subjects the hold to the limits of a slot at `counted_from`. If it exceeds them, `holder` is
    /// terminated.
    pub fn expend_with(&self, holder: &Arc<Backend>, counted_from: Lsn) {
        if let Some(hold) = self.slots.table.lock().log_holds.get_mut(&self.id) {
            hold.limited = Some((holder.clone(), counted_from));
        }
    }
}

impl Drop for LogHold {
    fn drop(&mut self) {
        self.slots.table.lock().log_holds.remove(&self.id);
    }
}
