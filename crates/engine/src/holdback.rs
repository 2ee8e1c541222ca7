//! Keeping out of the store what no standby has yet. If a standby is then promoted, this node can
//! rejoin it by cutting its log, and needs no base backup.

use std::time::Duration;

use wakeline_types::{Backend, Lsn, WaitEvent, world};

use crate::Engine;

/// How soon a checkpoint that was put off is tried again.
pub(crate) const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Ample for a standby that keeps up. A `CHECKPOINT` may be queued behind the wait.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// Standbys report with every commit, which is too often to announce for so rare a listener.
const LOOK_EVERY: Duration = Duration::from_millis(5);

impl Engine {
    /// Whether some standby has flushed the log up to `end`, or there is none to wait for. A
    /// connected one is given a moment, unless `give_way` says that there is no time.
    pub(crate) fn await_standby(
        &self,
        end: Lsn,
        backend: &Backend,
        give_way: impl Fn() -> bool,
    ) -> bool {
        let deadline = world::now() + LONGEST_WAIT;
        loop {
            let senders = self.senders.list().into_iter().filter(|sender| !sender.logical);
            let connected = senders.filter_map(|sender| sender.positions.flushed).max();
            let slots = self.slots.list().into_iter().filter(|slot| slot.state.logical.is_none());
            let furthest = slots.filter_map(|slot| slot.state.restart_lsn).max().max(connected);
            if self.in_recovery() || furthest.is_none_or(|flushed| flushed >= end) {
                return true;
            }
            let hopeless = connected.is_none() || world::now() >= deadline;
            if hopeless || give_way() || backend.check().is_err() {
                return false;
            }
            // Not on the latch, whose wake-ups are meant for the checkpointer's own loop.
            backend.showing(WaitEvent::new("IPC", "WaitForStandbyConfirmation"), || {
                world::sleep(LOOK_EVERY);
            });
        }
    }
}
