//! The table of slots: making, saving, dropping and invalidating them, and what they retain.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use wakeline_feedback::Holds;
use wakeline_types::disk::{self, SharedDisk};
use wakeline_types::sealed::Format;
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{Backend, Lsn, Notifier, Oid, Pid, Result, TimelineId, Timestamp, WaitEvent};

use crate::{AcquiredSlot, Invalidation, LogHold, Losses, SlotLog, SlotName, SlotState, errors};

/// Inside a data directory. All slots share one file, so a save costs two syncs however many moved.
pub const DIRECTORY: &str = "pg_replslot";
pub(crate) const FILE: &str = "slots";
pub(crate) const FORMAT: Format = Format { kind: "slots", version: 1 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It holds, but is not saved: it vanishes if its creator fails.
    Creating,
    Ready,
    /// It holds until a save has left it out.
    Dropping,
}

pub(crate) struct Slot {
    /// Tells this slot from a later one of the same name.
    pub id: u64,
    pub live: SlotState,
    pub saved: Option<SlotState>,
    pub phase: Phase,
    /// The connection that a temporary slot ends with.
    pub owner: Option<Pid>,
    pub user: Option<Arc<Backend>>,
    pub inactive_since: Timestamp,
    /// The furthest position that a peek has shown, and the timeline that the node was then on.
    pub peeked: (TimelineId, Lsn),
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
        }
    }

    pub fn lasts(&self) -> bool {
        self.phase == Phase::Ready && self.owner.is_none()
    }

    fn active_pid(&self) -> Option<Pid> {
        self.user.as_ref().map(|user| user.pid).or(self.owner)
    }

    fn states(&self) -> impl Iterator<Item = &SlotState> {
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
        }
    }
}

/// A slot as `pg_replication_slots` shows it.
#[derive(Clone, Debug)]
pub struct SlotStatus {
    pub state: SlotState,
    pub temporary: bool,
    /// A logical slot has no positions to show until this is over.
    pub creating: bool,
    pub active_pid: Option<Pid>,
    pub inactive_since: Option<Timestamp>,
}

/// Whose needs a question about holds is asked for.
#[derive(Clone, Copy, Debug)]
pub enum Audience {
    /// What the upstream must keep.
    Upstream,
    /// What a logged horizon for this database must respect.
    Cluster(Oid),
    /// What this node's own store must keep. Standbys below have stores of their own.
    ThisNode(Oid),
}

#[derive(Default)]
pub(crate) struct Table {
    pub slots: BTreeMap<SlotName, Slot>,
    /// Each with the backend that is ended if the hold must be given up.
    pub log_holds: BTreeMap<u64, (Lsn, Option<Arc<Backend>>)>,
    pub floor: Lsn,
    /// Until recovery has read them from the log, the failover slots may need any of it.
    pub knows_failover_slots: bool,
    pub next_id: u64,
    /// Some slot's live state is ahead of its saved one.
    pub unsaved: bool,
    /// The file holds a slot that is no longer here.
    pub file_is_stale: bool,
    pub losses: Losses,
    /// Where failover slots are saved. A standby has none, and its failover slots are copies.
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

    /// Starts a slot, which lasts once [`AcquiredSlot::finish_creation`] is called. A `restart_lsn`
    /// below the floor is raised to it.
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
        state.restart_lsn = state.restart_lsn.map(|restart| restart.max(table.floor));
        let (id, name) = (table.new_id(), state.name.clone());
        let slot = Slot {
            id,
            live: state,
            saved: None,
            phase: Phase::Creating,
            owner: temporary.then_some(backend.pid),
            user: Some(backend.clone()),
            inactive_since: Timestamp::now(),
            peeked: Default::default(),
        };
        table.slots.insert(name.clone(), slot);
        drop(table);
        self.changed.notify();
        Ok(AcquiredSlot::new(self.clone(), name, id))
    }

    /// Takes a valid slot for `backend` alone.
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
                Ok(AcquiredSlot::new(self.clone(), slot.live.name.clone(), slot.id))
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

    /// The same. Once the slot is free, `permit` may refuse, or give a guard to hold meanwhile.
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

    /// Drops every physical slot, for a node that is no longer anybody's primary.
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

    fn drop_where(&self, doomed: impl Fn(&Slot) -> bool) -> Result<()> {
        let mut table = self.table.lock();
        let mut marked = Vec::new();
        for slot in table.slots.values_mut().filter(|slot| doomed(slot)) {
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

    /// Gives up the valid slots that `doomed` picks, ends their use, and saves that. Returns them
    /// as they were. A slot still being created has promised nothing, and is passed over.
    pub fn invalidate(
        &self,
        reason: Invalidation,
        doomed: impl Fn(&SlotStatus) -> bool,
    ) -> Result<Vec<SlotStatus>> {
        let (mut victims, mut users) = (Vec::new(), Vec::new());
        let mut table = self.table.lock();
        let has_copies = table.log.is_none();
        for slot in table.slots.values_mut() {
            let status = slot.status();
            // Only the primary knows whether a failover slot is in use.
            let copy = has_copies && slot.live.is_failover();
            if copy && reason == Invalidation::IdleTimeout {
                continue;
            }
            if slot.phase == Phase::Ready && slot.live.invalidation.is_none() && doomed(&status) {
                slot.live.invalidate(reason);
                slot.saved.take_if(|_| copy);
                if let Some(user) = &slot.user {
                    // Marked under the lock, or the mark could outlive this use of the slot.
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
            // The primary protects failover slots, and an echo of one would pin it for ever.
            (Audience::Upstream, _) => !state.is_failover(),
            (Audience::Cluster(_), None) => true,
            (Audience::ThisNode(_), None) => false,
            (Audience::Cluster(asked) | Audience::ThisNode(asked), Some(database)) => {
                asked == database
            }
        };
        let table = self.table.lock();
        // A standby's needs never return with a crash here, so a physical slot's saved holds do not count.
        let states = table
            .slots
            .values()
            .flat_map(|slot| slot.states().take(1 + usize::from(slot.live.logical.is_some())));
        states.filter(counts).map(|state| state.holds).fold(Holds::default(), Holds::and)
    }

    /// Keeps all the log that is still there, until the hold is raised or dropped.
    pub fn hold_log(self: &Arc<Self>) -> LogHold {
        let mut table = self.table.lock();
        let (id, floor) = (table.new_id(), table.floor);
        table.log_holds.insert(id, (floor, None));
        LogHold::new(self.clone(), id)
    }

    /// Gives up the expendable holds on log before `position`. Returns whether there were any.
    pub fn end_holds_before(&self, position: Lsn) -> bool {
        let mut table = self.table.lock();
        let behind = table
            .log_holds
            .extract_if(.., |_, (held, holder)| *held < position && holder.is_some());
        let holders: Vec<_> = behind.filter_map(|(_, (_, holder))| holder).collect();
        drop(table);
        holders.iter().for_each(|holder| holder.terminate(errors::backup_too_slow()));
        !holders.is_empty()
    }

    /// Raises the floor towards `wanted`, as far as slots and holds allow, and returns it. Doing
    /// both under one lock keeps a new slot from being placed in log that is about to go.
    pub fn raise_floor(&self, wanted: Lsn, round_down: impl Fn(Lsn) -> Lsn) -> Lsn {
        let mut table = self.table.lock();
        if !table.knows_failover_slots {
            return table.floor;
        }
        let slots =
            table.slots.values().flat_map(Slot::states).filter_map(|state| state.restart_lsn);
        let allowed =
            slots.chain(table.log_holds.values().map(|(held, _)| *held)).fold(wanted, Lsn::min);
        table.floor = table.floor.max(round_down(allowed));
        table.floor
    }
}
