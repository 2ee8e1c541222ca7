//! The keeper's thread: it saves slots, resolves conflicts and watches the disk. It is apart from
//! the checkpointer because none of these may wait for a long fold.

use std::time::{Duration, Instant};

use wakeline_conflict::Grace;
use wakeline_slots::{Invalidation, SlotState};
use wakeline_store::{Class, Horizons, Scope};
use wakeline_types::{Backend, CommitNo, Result, WaitEvent, world};

use crate::Engine;
use crate::retention::Watch;

/// Slot advances are coalesced for this long, so it is the most that a crash makes anyone repeat.
const SAVE_INTERVAL: Duration = Duration::from_millis(200);

/// The horizons seen so far, and the clocks on those that passed somebody.
#[derive(Default)]
pub(crate) struct Conflicts {
    seen: Horizons,
    grace: Grace,
}

impl Engine {
    pub(crate) fn run_keeper(&self, backend: &Backend) -> Result<()> {
        let notifiers = [
            self.slots.changed(),
            &self.horizon_moved,
            &self.threads.log_grew,
            self.config.changed(),
        ];
        let (mut conflicts, mut watch) = (Conflicts::default(), Watch::default());
        let (mut next_round, mut failing) = (world::now(), false);
        loop {
            // Feedback can change a slot thousands of times a second, so rounds are spaced.
            while world::now() < next_round {
                backend.sleep(WaitEvent::new("Activity", "SlotKeeperMain"), Some(next_round))?;
            }
            let _subscriptions = notifiers.map(|notifier| notifier.subscribe(backend.latch()));
            let now = world::now();
            let saving = self.slots.has_unsaved();
            next_round = now + if saving { SAVE_INTERVAL } else { SAVE_INTERVAL / 20 };
            let saved = self.slots.save();
            let outcome = self.resolve_conflicts(&mut conflicts, now).and_then(|expiry| {
                let timeout = self.watch_slots(&mut watch, backend)?;
                saved.map(|()| expiry.into_iter().chain(timeout).min())
            });
            backend.check()?;
            if let (Err(cause), false) = (&outcome, failing) {
                tracing::warn!(
                    "could not maintain replication slots, and will keep trying: {cause}"
                );
            }
            failing = outcome.is_err();
            backend.sleep(
                WaitEvent::new("Activity", "SlotKeeperMain"),
                outcome.unwrap_or(Some(next_round)),
            )?;
        }
    }

    /// Cancels the readers and invalidates the slots whose grace is over. Returns when the next is.
    pub(crate) fn resolve_conflicts(
        &self,
        conflicts: &mut Conflicts,
        now: Instant,
    ) -> Result<Option<Instant>> {
        let logged = self.journal.lock().ledger.horizons();
        for (scope, horizon) in
            logged.iter().filter(|(scope, horizon)| conflicts.seen.get(scope) != Some(horizon))
        {
            conflicts.grace.start(*scope, *horizon, now);
        }
        conflicts.seen = logged;
        conflicts.grace.retain(|scope, horizon| {
            self.local_holds(scope.database).allow(scope.class, horizon) < horizon
        });

        let delay = self.config.current().max_standby_streaming_delay;
        for (scope, horizon) in conflicts.grace.take_expired(now, delay) {
            self.readers.cancel_before(scope.database, horizon);
            self.invalidate_in_conflict(Invalidation::RowsRemoved, |slot| {
                passes(scope, horizon, slot)
            })?;
        }
        Ok(conflicts.grace.next_expiry(delay))
    }

    pub(crate) fn invalidate_in_conflict(
        &self,
        reason: Invalidation,
        doomed: impl Fn(&SlotState) -> bool,
    ) -> Result<()> {
        for victim in self.slots.invalidate(reason, |slot| doomed(&slot.state))? {
            if let (Some(database), Some(_)) = (victim.state.database(), victim.active_pid) {
                self.readers.count_slot_conflict(database);
            }
        }
        Ok(())
    }
}

fn passes(scope: Scope, horizon: CommitNo, slot: &SlotState) -> bool {
    scope.class == Class::Catalog
        && slot.database() == Some(scope.database)
        // Losing the rows of a snapshot ends that snapshot, and not its slot.
        && slot.holds.catalog_xmin.is_some_and(|held| held < horizon)
}
