//! Replays failover slots from the log, and switches between a standby's copies and a primary's
//! originals.

use std::sync::Arc;

use wakeline_types::Timestamp;

use crate::table::Slot;
use crate::{Invalidation, SlotChange, SlotLog, SlotState, Slots, errors};

impl Slots {
    /// Installs the failover slots that recovery has found. No log is removed before this is
    /// called.
    pub fn recover(&self, logged: impl IntoIterator<Item = SlotState>) {
        self.replay(logged.into_iter().map(SlotChange::Put));
        self.table.lock().knows_failover_slots = true;
    }

    /// Applies changes that were replayed from the log.
    pub fn replay(&self, changes: impl IntoIterator<Item = SlotChange>) {
        let mut evicted = Vec::new();
        let mut guard = self.table.lock();
        let table = &mut *guard;
        let readable_from = table.readable_from();
        for change in changes {
            let (name, state) = match change {
                SlotChange::Put(state) => (state.name.clone(), Some(state)),
                SlotChange::Drop(name) => (name, None),
            };
            let is_evicted = |old: &&Slot| old.live.is_failover() != state.is_some();
            if let Some(old) = table.slots.get(&name).filter(is_evicted) {
                let error = if state.is_some() {
                    errors::displaced(&name)
                } else {
                    errors::missing(name.as_str())
                };
                if state.is_some() {
                    tracing::error!("{error}");
                    table.unsaved = true;
                    table.file_is_stale = true;
                }
                evicted.extend(old.user.clone().map(|user| (user, error)));
                table.slots.remove(&name);
            }
            let Some(state) = state else { continue };
            let id = table.new_id();
            let slot = table.slots.entry(name).or_insert_with(|| Slot::saved(id, state.clone()));
            let before = std::mem::replace(&mut slot.live, state.clone());
            if state.restart_lsn.is_some_and(|restart| restart < readable_from) {
                // Only this node's copy is lost. It becomes valid again if the slot advances to log
                // that this node has.
                slot.live.invalidate(Invalidation::WalRemoved);
            }
            if let (None, Some(reason)) = (before.invalidation, slot.live.invalidation) {
                table.losses.note(&before.name, reason);
            }
            slot.saved = Some(state).filter(|state| *state == slot.live);
            match (&slot.user, slot.live.invalidation) {
                (Some(user), None) if before.rewinds() != slot.live.rewinds() => {
                    evicted.push((user.clone(), errors::rewound(before.name.as_str())))
                }
                // The slot's reader on this node may be ahead of the state that came back through
                // the log.
                (Some(_), None) => slot.live.catch_up_with(&before),
                (Some(user), Some(reason)) => {
                    evicted.push((user.clone(), errors::invalid(&before.name, reason)))
                }
                (None, _) => {}
            }
        }
        drop(guard);
        evicted.into_iter().for_each(|(user, error)| user.terminate(error));
        self.changed.notify();
    }

    /// With a log, this node is the primary and saves the failover slots there. With `None`, it
    /// keeps copies.
    pub fn keep_failover_slots_in(&self, log: Option<Arc<dyn SlotLog>>) {
        let _no_save_in_progress = self.saving.lock();
        let mut table = self.table.lock();
        table.log = log;
        table.unsaved = true;
        // Restart the idle timers, because the slots may have been in use on another node until
        // now.
        for slot in table.slots.values_mut().filter(|slot| slot.live.is_failover()) {
            slot.inactive_since = Timestamp::now();
        }
        drop(table);
        self.changed.notify();
    }
}
