//! Keeping log that no standby has yet out of the store. If a standby is then promoted, this node
//! can rejoin it by cutting its log, and needs no base backup.

use std::sync::Arc;
use std::time::Duration;

use wakeline_feedback::Senders;
use wakeline_slots::Slots;
use wakeline_types::{Backend, Lsn, WaitEvent, world};

use crate::parts::Parts;
use crate::role::RoleState;

/// This is ample for a standby that keeps up, and short because a `CHECKPOINT` may be waiting.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The wait polls. Standbys report at every commit, too often to announce for so rare a listener.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct StandbyWait {
    role: Arc<RoleState>,
    slots: Arc<Slots>,
    senders: Arc<Senders>,
}

impl StandbyWait {
    pub fn new(parts: &Parts) -> StandbyWait {
        StandbyWait {
            role: parts.role.clone(),
            slots: parts.slots.clone(),
            senders: parts.senders.clone(),
        }
    }

    /// Returns whether some standby has flushed the log up to `end`, or there is no standby. A
    /// connected standby is given a moment, unless `is_hurried` says that there is no time.
    pub fn reaches(&self, end: Lsn, backend: &Backend, is_hurried: impl Fn() -> bool) -> bool {
        let deadline = world::now() + LONGEST_WAIT;
        loop {
            let connected = self.senders.flushed_by_standbys().into_iter().max();
            let furthest = self.slots.physical_restarts().into_iter().max().max(connected);
            if self.role.in_recovery() || furthest.is_none_or(|flushed| flushed >= end) {
                return true;
            }
            let is_hopeless = connected.is_none() || world::now() >= deadline;
            if is_hopeless || is_hurried() || backend.check().is_err() {
                return false;
            }
            // Sleeping on the latch would use up wake-ups that the checkpointer's loop needs.
            let event = WaitEvent::new("IPC", "WaitForStandbyConfirmation");
            backend.showing(event, || world::sleep(POLL_INTERVAL));
        }
    }
}
