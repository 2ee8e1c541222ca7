//! The table of slots. It creates, drops and invalidates them, and works out what they retain.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use wakeline_feedback::Holds;
use wakeline_types::disk::{self, SharedDisk};
use wakeline_types::sealed::Format;
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{Backend, Lsn, Notifier, Oid, Pid, Result, TimelineId, Timestamp, WaitEvent};

use crate::floor::Hold;
use crate::{AcquiredSlot, Invalidation, Losses, SlotLog, SlotName, SlotState, errors};

/// The slots' subdirectory of a data directory. All local slots share one file, so a save costs two
/// syncs however many have moved.
pub const DIRECTORY: &str = "pg_replslot";
pub(crate) const FILE: &str = "slots";
pub(crate) const FORMAT: Format = Format { kind: "slots", version: 1 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The slot retains log and versions, but is not saved. It vanishes if its creator fails.
    Creating,
    Ready,
    /// The slot still retains log and versions, until a save has removed it from disk.
    Dropping,
}

pub(crate) struct Slot {
    /// Distinguishes this slot from a later one of the same name.
    pub id: u64,
    pub live: SlotState,
    pub saved: Option<SlotState>,
    pub phase: Phase,
    /// For a temporary slot, the connection that owns it. The slot is dropped when that connection
    /// ends.
    pub owner: Option<Pid>,
    pub user: Option<Arc<Backend>>,
    pub inactive_since: Timestamp,
    /// The furthest position that a peek has shown, and the timeline that the node was then on.
    pub peeked: (TimelineId, Lsn),
    pub decoded: Decoded,
}

/// What the readers of a slot have decoded since this node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Decoded {
    pub transactions: u64,
    pub log_bytes: u64,
}

impl Slot {
    pub fn saved(id: u64, state: SlotState) -> Slot {
        Slot {
            id,
            saved: Some(state.clone()),
            live: state,
            phase: Phase::Ready,
            owner: None,
            user: None,
            inactive_since: Timestamp::now(),
            peeked: Default::default(),
            decoded: Decoded::default(),
        }
    }

    pub fn is_persistent(&self) -> bool {
        self.phase == Phase::Ready && self.owner.is_none()
    }

    fn active_pid(&self) -> Option<Pid> {
        self.user.as_ref().map(|user| user.pid).or(self.owner)
    }

    pub fn states(&self) -> impl Iterator<Item = &SlotState> {
        std::iter::once(&self.live).chain(&self.saved)
    }

    fn status(&self) -> SlotStatus {
        let active_pid = self.active_pid();
        SlotStatus {
            state: self.live.clone(),
            temporary: self.owner.is_some(),
            creating: self.phase == Phase::Creating,
            active_pid,
            inactive_since: active_pid.is_none().then_some(self.inactive_since),
            decoded: self.decoded,
        }
    }
}

/// A slot as `pg_replication_slots` shows it.
#[derive(Clone, Debug)]
pub struct SlotStatus {
    pub state: SlotState,
    pub temporary: bool,
    /// Whether the slot is still being created. Until then a logical slot has no positions to show.
    pub creating: bool,
    pub active_pid: Option<Pid>,
    pub inactive_since: Option<Timestamp>,
    pub decoded: Decoded,
}

/// Selects which slots count in [`Slots::holds`].
#[derive(Clone, Copy, Debug)]
pub enum Audience {
    /// What the upstream must keep.
    Upstream,
    /// What a logged horizon for this database must respect.
    Cluster(Oid),
    /// What this node's own store must keep. Physical slots do not count, because their standbys
    /// have their own stores.
    ThisNode(Oid),
}

#[derive(Default)]
pub(crate) struct Table {
    pub slots: BTreeMap<SlotName, Slot>,
    pub log_holds: BTreeMap<u64, Hold>,
    pub floor: Lsn,
    /// The log that the archive has, and is not about to remove.
    pub archived: Range<Lsn>,
    /// Whether recovery has read the failover slots from the log. Until then no log is removed,
    /// because they may need any of it.
    pub knows_failover_slots: bool,
    pub next_id: u64,
    /// Whether some slot's live state is ahead of its saved state.
    pub unsaved: bool,
    /// Whether the file must be rewritten, for example because it holds a slot that no longer
    /// exists.
    pub file_is_stale: bool,
    pub losses: Losses,
    /// The log in which failover slots are saved. `None` on a standby, whose failover slots are
    /// copies.
    pub log: Option<Arc<dyn SlotLog>>,
}

impl Table {
    pub fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}

pub struct Slots {
    pub(crate) disk: SharedDisk,
    pub(crate) path: PathBuf,
    limit: usize,
    pub(crate) saving: RankedMutex<()>,
    pub(crate) table: RankedMutex<Table>,
    pub(crate) changed: Notifier,
}

impl Slots {
    /// `floor` is the start of the oldest log on disk.
    pub fn open(
        disk: SharedDisk,
        data_directory: &Path,
        floor: Lsn,
        limit: usize,
    ) -> Result<Arc<Slots>> {
        let directory = data_directory.join(DIRECTORY);
        disk::create_directory(&directory)?;
        let path = directory.join(FILE);
        let states = crate::saved_slots(data_directory)?;
        let mut table = Table { floor, ..Table::default() };
        for live in states {
            let slot = Slot::saved(table.new_id(), live);
            table.slots.insert(slot.live.name.clone(), slot);
        }
        Ok(Arc::new(Slots {
            disk,
            path,
            limit,
            saving: RankedMutex::new(LockRank::SlotSave, ()),
            table: RankedMutex::new(LockRank::SlotTable, table),
            changed: Notifier::default(),
        }))
    }

    /// Fires when a slot is made, released, saved or dropped, when its holds change, and when
    /// there is first something to save.
    pub fn changed(&self) -> &Notifier {
        &self.changed
    }

    pub fn list(&self) -> Vec<SlotStatus> {
        self.table.lock().slots.values().map(Slot::status).collect()
    }

    /// The position of each physical slot that keeps log, which is how far its standby has flushed.
    pub fn physical_restarts(&self) -> Vec<Lsn> {
        let physical = self.list().into_iter().filter(|slot| slot.state.is_physical());
        physical.filter_map(|slot| slot.state.restart_lsn).collect()
    }

    pub fn get(&self, name: &str) -> Result<SlotStatus> {
        self.table.lock().slots.get(name).map(Slot::status).ok_or_else(|| errors::missing(name))
    }

    /// Begins to create a slot. [`AcquiredSlot::finish_creation`] completes it. A `restart_lsn`
    /// in log that is gone is raised to the oldest that can be read.
    pub fn create(
        self: &Arc<Self>,
        mut state: SlotState,
        temporary: bool,
        backend: &Arc<Backend>,
    ) -> Result<AcquiredSlot> {
        let mut table = self.table.lock();
        if table.slots.contains_key(&state.name) {
            return Err(errors::duplicate(&state.name));
        }
        if table.slots.len() >= self.limit {
            return Err(errors::too_many());
        }
        state.restart_lsn = state.restart_lsn.map(|restart| restart.max(table.readable_from()));
        let id = table.new_id();
        let name = state.name.clone();
        let slot = Slot {
            id,
            live: state,
            saved: None,
            phase: Phase::Creating,
            owner: temporary.then_some(backend.pid),
            user: Some(backend.clone()),
            inactive_since: Timestamp::now(),
            peeked: Default::default(),
            decoded: Decoded::default(),
        };
        let acquired = AcquiredSlot::new(self.clone(), &slot);
        table.slots.insert(name, slot);
        drop(table);
        self.changed.notify();
        Ok(acquired)
    }

    /// Acquires a valid slot for the exclusive use of `backend`.
    pub fn acquire(self: &Arc<Self>, name: &str, backend: &Arc<Backend>) -> Result<AcquiredSlot> {
        let slot = self.take(name, backend)?;
        slot.state()?;
        Ok(slot)
    }

    fn take(self: &Arc<Self>, name: &str, backend: &Arc<Backend>) -> Result<AcquiredSlot> {
        let mut table = self.table.lock();
        let slot = table.slots.get_mut(name).filter(|slot| slot.phase != Phase::Dropping);
        let slot = slot.ok_or_else(|| errors::missing(name))?;
        match slot.active_pid() {
            Some(pid) if pid != backend.pid || slot.user.is_some() => {
                Err(errors::in_use(&slot.live.name, pid))
            }
            _ => {
                slot.user = Some(backend.clone());
                Ok(AcquiredSlot::new(self.clone(), slot))
            }
        }
    }

    /// Drops a slot, valid or not. If it is in use, this fails or waits.
    pub fn drop_slot(
        self: &Arc<Self>,
        name: &str,
        backend: &Arc<Backend>,
        wait: bool,
    ) -> Result<()> {
        self.drop_slot_under(name, backend, wait, |_| Ok(()))
    }

    /// Like `drop_slot`, but calls `permit` once the slot is free. `permit` may refuse the drop, or
    /// return a guard that is held during it.
    pub fn drop_slot_under<G>(
        self: &Arc<Self>,
        name: &str,
        backend: &Arc<Backend>,
        wait: bool,
        permit: impl FnOnce(&SlotState) -> Result<G>,
    ) -> Result<()> {
        let event = WaitEvent::new("IPC", "ReplicationSlotDrop");
        let slot =
            backend.wait_for(event, &[&self.changed], || match self.take(name, backend) {
                Err(error) if wait && error.code == wakeline_types::SqlState::OBJECT_IN_USE => {
                    Ok(None)
                }
                taken => taken.map(Some),
            })?;
        let _permit = permit(&self.get(name)?.state)?;
        self.drop_where(|each| each.id == slot.id)
    }

    /// Drops the temporary slots of a connection that is ending.
    pub fn drop_owned_by(&self, pid: Pid) {
        let mut table = self.table.lock();
        let before = table.slots.len();
        table.slots.retain(|_, slot| slot.owner != Some(pid));
        let dropped = table.slots.len() < before;
        drop(table);
        if dropped {
            self.changed.notify();
        }
    }

    /// Drops the logical slots, in use or not, of the databases that `gone` picks.
    pub fn drop_in_databases(&self, gone: impl Fn(Oid) -> bool) -> Result<()> {
        self.drop_where(|slot| slot.live.database().is_some_and(&gone))
    }

    /// Drops every physical slot. This is for a node that no longer has standbys.
    pub fn drop_physical(&self) -> Result<()> {
        self.drop_where(|slot| slot.live.logical.is_none())
    }

    /// Moves physical slots back to `end`, where the log is being cut.
    pub fn cut_back_physical(&self, end: Lsn) -> Result<()> {
        let mut table = self.table.lock();
        for slot in table.slots.values_mut().filter(|slot| slot.live.logical.is_none()) {
            slot.live.restart_lsn = slot.live.restart_lsn.map(|restart| restart.min(end));
        }
        drop(table);
        self.save_exactly()
    }

    fn drop_where(&self, should_drop: impl Fn(&Slot) -> bool) -> Result<()> {
        let mut table = self.table.lock();
        let mut marked = Vec::new();
        for slot in table.slots.values_mut().filter(|slot| should_drop(slot)) {
            marked.push((slot.id, std::mem::replace(&mut slot.phase, Phase::Dropping)));
        }
        table.unsaved |= !marked.is_empty();
        drop(table);
        self.save().inspect_err(|_| {
            for slot in self.table.lock().slots.values_mut() {
                marked
                    .iter()
                    .filter(|(id, _)| *id == slot.id)
                    .for_each(|(_, phase)| slot.phase = *phase);
            }
        })
    }

    pub fn has_unsaved(&self) -> bool {
        self.table.lock().unsaved
    }

    /// Invalidates the valid slots that `should_invalidate` picks, cancels their users, and saves
    /// the change. Returns the slots' previous status. A slot that is still being created has
    /// promised nothing, and is skipped.
    pub fn invalidate(
        &self,
        reason: Invalidation,
        should_invalidate: impl Fn(&SlotStatus) -> bool,
    ) -> Result<Vec<SlotStatus>> {
        let mut victims = Vec::new();
        let mut users = Vec::new();
        let mut table = self.table.lock();
        let has_copies = table.log.is_none();
        for slot in table.slots.values_mut() {
            let status = slot.status();
            // Only the primary knows whether a failover slot is in use.
            let copy = has_copies && slot.live.is_failover();
            if copy && reason == Invalidation::IdleTimeout {
                continue;
            }
            if slot.phase == Phase::Ready
                && slot.live.invalidation.is_none()
                && should_invalidate(&status)
            {
                slot.live.invalidate(reason);
                slot.saved.take_if(|_| copy);
                if let Some(user) = &slot.user {
                    // Mark the backend under the lock, or the mark could outlive its use of the
                    // slot.
                    user.mark_conflict(errors::invalid(&slot.live.name, reason));
                    users.push(user.clone());
                }
                victims.push(status);
            }
        }
        table.unsaved |= !victims.is_empty();
        victims.iter().for_each(|victim| table.losses.note(&victim.state.name, reason));
        drop(table);
        if victims.is_empty() {
            return Ok(victims);
        }
        let saved = self.save();
        users.iter().for_each(|user| user.wake());
        for victim in &victims {
            tracing::warn!(
                "invalidated replication slot \"{}\": {}",
                victim.state.name,
                reason.as_str()
            );
        }
        saved.map(|()| victims)
    }

    pub fn losses(&self) -> Losses {
        self.table.lock().losses.clone()
    }

    pub fn holds(&self, audience: Audience) -> Holds {
        let counts = |state: &&SlotState| match (audience, state.database()) {
            // The primary protects failover slots itself. Reporting a copy's hold back to it would
            // keep that hold from ever advancing.
            (Audience::Upstream, _) => !state.is_failover(),
            (Audience::Cluster(_), None) => true,
            (Audience::ThisNode(_), None) => false,
            (Audience::Cluster(asked) | Audience::ThisNode(asked), Some(database)) => {
                asked == database
            }
        };
        let table = self.table.lock();
        // A crash of this node does not move a standby back, so a physical slot's saved holds do
        // not count.
        let states = table
            .slots
            .values()
            .flat_map(|slot| slot.states().take(1 + usize::from(slot.live.logical.is_some())));
        states.filter(counts).map(|state| state.holds).fold(Holds::default(), Holds::and)
    }
}
