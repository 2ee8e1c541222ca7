//! Saves slots durably: local slots in a file, and failover slots in the log.

use std::path::Path;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Lsn, Result};

use crate::table::{DIRECTORY, FILE, FORMAT, Phase, Table};
use crate::{SlotName, SlotState, Slots};

/// A change to a failover slot, as it is recorded in the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SlotChange {
    Put(SlotState),
    Drop(SlotName),
}

/// The primary's log, in which failover slots are saved.
pub trait SlotLog: Send + Sync {
    /// Returns once the changes are flushed.
    fn write(&self, changes: &[SlotChange]) -> Result<()>;

    /// The position after which the log holds nothing but slot changes.
    fn quiet_since(&self) -> Lsn;
}

/// The local slots that are saved in `data_directory`. The file does not exist until the first
/// save.
pub fn saved_slots(data_directory: &Path) -> Result<Vec<SlotState>> {
    let path = data_directory.join(DIRECTORY).join(FILE);
    let slots: Vec<SlotState> = match std::fs::read(&path) {
        Ok(bytes) => FORMAT.open(&bytes, &path)?,
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        Err(cause) => return Err(Error::io("read file", &path, &cause)),
    };
    match slots.iter().find_map(SlotState::broken_invariant) {
        Some(fault) => {
            Err(Error::corrupt(format!("file \"{}\" is invalid: {fault}", path.display())))
        }
        None => Ok(slots),
    }
}

/// What one save must write.
#[derive(Default)]
struct Plan {
    puts: Vec<SlotChange>,
    file: Option<Vec<SlotState>>,
    drops: Vec<SlotChange>,
    saved: Vec<(u64, SlotState)>,
    dropped: Vec<u64>,
}

/// Whether a slot has only advanced over slot records. Logging such an advance would add another
/// record for the consumer to acknowledge, and so on forever.
fn only_passes_slot_records(saved: &SlotState, live: &SlotState, quiet_since: Lsn) -> bool {
    let (Some(before), Some(after)) = (&saved.logical, &live.logical) else { return false };
    before.confirmed_flush >= quiet_since
        && (before.failover, before.timeline, before.two_phase_at, saved.invalidation)
            == (after.failover, after.timeline, after.two_phase_at, live.invalidation)
        && before.rewinds == after.rewinds
        && saved.holds.xmin == live.holds.xmin
}

impl Table {
    fn plan(&self, quiet_since: Lsn) -> Plan {
        let mut plan = Plan::default();
        let mut local = Vec::new();
        let mut file_changes = self.file_is_stale;
        for slot in self.slots.values() {
            let live = &slot.live;
            let saved = slot.saved.as_ref();
            let was_logged = saved.is_some_and(SlotState::is_failover);
            let was_filed = saved.is_some() && !was_logged;
            let changed = saved != Some(live);
            if slot.phase == Phase::Dropping {
                plan.dropped.push(slot.id);
                plan.drops.extend(
                    (was_logged || live.is_failover()).then(|| SlotChange::Drop(live.name.clone())),
                );
                file_changes |= was_filed;
            } else if slot.is_persistent() && !live.is_failover() {
                local.push(live.clone());
                plan.saved.extend(changed.then(|| (slot.id, live.clone())));
                plan.drops.extend(was_logged.then(|| SlotChange::Drop(live.name.clone())));
                file_changes |= changed;
            } else if slot.is_persistent()
                && changed
                && self.log.is_some()
                && !saved.is_some_and(|saved| only_passes_slot_records(saved, live, quiet_since))
            {
                plan.puts.push(SlotChange::Put(live.clone()));
                plan.saved.push((slot.id, live.clone()));
                file_changes |= was_filed;
            }
        }
        Plan { file: file_changes.then_some(local), ..plan }
    }
}

impl Slots {
    /// Makes every change so far durable, except an advance that passes only slot records.
    pub fn save(&self) -> Result<()> {
        self.save_with(false)
    }

    /// Like `save`, but it also saves an advance that passes only slot records.
    pub fn save_exactly(&self) -> Result<()> {
        self.save_with(true)
    }

    fn save_with(&self, exactly: bool) -> Result<()> {
        let _saving = self.saving.lock();
        let log = self.table.lock().log.clone();
        let quiet_since =
            log.as_ref().filter(|_| !exactly).map_or(Lsn::MAX, |log| log.quiet_since());
        let mut table = self.table.lock();
        if !std::mem::take(&mut table.unsaved) && !exactly {
            return Ok(());
        }
        let plan = table.plan(quiet_since);
        table.file_is_stale = false;
        drop(table);
        for (_, slot) in &plan.saved {
            assert_eq!(slot.broken_invariant(), None, "only a sound slot is saved");
        }

        // Write puts, then the file, then drops. A slot that moves between the log and the file is
        // then always in at least one of them.
        let to_log = |changes: &[SlotChange]| {
            log.as_ref().filter(|_| !changes.is_empty()).map_or(Ok(()), |log| log.write(changes))
        };
        let logged = to_log(&plan.puts);
        let is_logged = logged.is_ok();
        let written = logged
            .and_then(|()| {
                plan.file
                    .as_ref()
                    .map_or(Ok(()), |states| self.disk.replace(&self.path, &FORMAT.seal(states)))
            })
            .and_then(|()| to_log(&plan.drops));
        let mut table = self.table.lock();
        table.unsaved |= written.is_err();
        table.file_is_stale |= written.is_err();
        // A failover slot that reached the log counts as saved even if the file failed, because
        // standbys will replay it.
        let is_saved = |state: &SlotState| written.is_ok() || is_logged && state.is_failover();
        for (id, state) in plan.saved.into_iter().filter(|(_, state)| is_saved(state)) {
            if let Some(slot) = table.slots.get_mut(&state.name).filter(|slot| slot.id == id) {
                slot.saved = Some(state);
            }
        }
        written?;
        table.slots.retain(|_, slot| !plan.dropped.contains(&slot.id));
        drop(table);
        self.changed.notify();
        Ok(())
    }
}
