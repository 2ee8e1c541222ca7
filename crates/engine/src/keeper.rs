//! The slot keeper's thread. It saves slots, resolves recovery conflicts and watches the disk. None
//! of these may wait for a long checkpoint, so they are not the checkpointer's work.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_conflict::{Conflict, Readers, Resolver};
use wakeline_settings::{Config, Settings};
use wakeline_slots::{Invalidation, SlotName, SlotState, SlotStatus, Slots};
use wakeline_store::Class;
use wakeline_types::{Backend, Result, WaitEvent, world};

use crate::history::HistoryKeeper;
use crate::horizons::HorizonPlanner;
use crate::log::Log;
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::post_apply::PostApply;
use crate::retention::Retention;
use crate::sync_rep::SyncRep;

/// Slots are saved at most this often, so a crash makes a consumer repeat at most this much.
const SAVE_INTERVAL: Duration = Duration::from_millis(200);
/// The pause after a round that had nothing to save.
const ROUND_INTERVAL: Duration = Duration::from_millis(10);
const IDLE: WaitEvent = WaitEvent::new("Activity", "SlotKeeperMain");

pub(crate) struct SlotKeeper {
    config: Arc<Config>,
    log: Arc<Log>,
    positions: Arc<LogPositions>,
    slots: Arc<Slots>,
    readers: Arc<Readers>,
    history: Arc<HistoryKeeper>,
    horizons: Arc<HorizonPlanner>,
    retention: Arc<Retention>,
    sync_rep: Arc<SyncRep>,
    post_apply: Arc<PostApply>,
}

/// What the keeper's thread remembers from one round to the next.
#[derive(Default)]
pub(crate) struct Memory {
    resolver: Resolver,
    /// The slots that have been warned of. A slot is warned of again only after it has caught up.
    lagging: BTreeSet<SlotName>,
}

impl SlotKeeper {
    pub fn new(
        parts: &Parts,
        history: Arc<HistoryKeeper>,
        horizons: Arc<HorizonPlanner>,
        retention: Arc<Retention>,
        sync_rep: Arc<SyncRep>,
        post_apply: Arc<PostApply>,
    ) -> SlotKeeper {
        SlotKeeper {
            config: parts.config.clone(),
            log: parts.log.clone(),
            positions: parts.positions.clone(),
            slots: parts.slots.clone(),
            readers: parts.readers.clone(),
            history,
            horizons,
            retention,
            sync_rep,
            post_apply,
        }
    }

    pub fn run(&self, backend: &Backend) -> Result<()> {
        let log = self.positions.notifiers();
        let notifiers = [
            self.slots.changed(),
            self.config.changed(),
            &log.horizon,
            &log.growth,
            &log.checkpoint,
        ];
        let mut memory = Memory::default();
        let mut earliest_round = world::now();
        let mut was_failing = false;
        loop {
            // Feedback can change a slot thousands of times a second, so the rounds are spaced.
            while world::now() < earliest_round {
                backend.sleep(IDLE, Some(earliest_round))?;
            }
            let _subscriptions = notifiers.map(|notifier| notifier.subscribe(backend.latch()));
            let interval = if self.slots.has_unsaved() { SAVE_INTERVAL } else { ROUND_INTERVAL };
            earliest_round = world::now() + interval;
            let outcome = self.round(&mut memory);
            backend.check()?;
            if let Err(cause) = &outcome
                && !was_failing
            {
                tracing::warn!(
                    "could not maintain replication slots, and will keep trying: {cause}"
                );
            }
            was_failing = outcome.is_err();
            backend.sleep(IDLE, outcome.unwrap_or(Some(earliest_round)))?;
        }
    }

    /// Does each of the keeper's jobs, even if an earlier one fails. Returns when the next round is
    /// due, if nothing changes before.
    pub fn round(&self, memory: &mut Memory) -> Result<Option<Instant>> {
        let settings = self.config.current();
        let saved = self.slots.save();
        let resolved = self.resolve_conflicts(&mut memory.resolver, &settings);
        self.warn_of_lagging_slots(&mut memory.lagging, &settings);
        self.history.review();
        self.retention.review_standbys();
        self.sync_rep.review_slots();
        let defended = self.retention.defend_disk(&settings);
        let snapshot_expires_in = self.slots.expire_snapshots(settings.idle_snapshot_timeout);
        let slot_expires_in = self.retention.expire_idle_slots(&settings)?;
        saved.and(resolved).and(defended)?;

        let expiries = [snapshot_expires_in, slot_expires_in].into_iter().flatten();
        let grace_ends = memory.resolver.next_deadline(settings.max_standby_streaming_delay);
        Ok(expiries.map(|left| world::now() + left).chain(grace_ends).min())
    }

    /// Cancels the readers and invalidates the slots whose grace is over.
    fn resolve_conflicts(&self, resolver: &mut Resolver, settings: &Settings) -> Result<()> {
        let now = world::now();
        let logged = self.log.state().ledger.horizons();
        resolver.observe(logged, now, |Conflict { scope, horizon }| {
            self.horizons.local_holds(scope.database).allow(scope.class, horizon) < horizon
        });
        let mut outcome = Ok(());
        for conflict in resolver.due(now, settings.max_standby_streaming_delay) {
            self.readers.cancel_before(conflict.scope.database, conflict.horizon);
            let is_victim = |slot: &SlotState| loses_catalog(slot, conflict);
            match self.post_apply.invalidate_in_conflict(Invalidation::RowsRemoved, is_victim) {
                Ok(()) => resolver.note_resolved(conflict),
                Err(cause) => outcome = Err(cause),
            }
        }
        outcome
    }

    fn warn_of_lagging_slots(&self, warned: &mut BTreeSet<SlotName>, settings: &Settings) {
        let extent = self.retention.extent(settings);
        let usual_start = extent.keeping(settings.max_wal_size);
        let mut lagging = BTreeSet::new();
        for SlotStatus { state, active_pid, creating, .. } in self.slots.list() {
            let Some(restart) = state.restart_lsn.filter(|at| !creating && *at < usual_start)
            else {
                continue;
            };
            if !warned.contains(&state.name) {
                tracing::warn!(
                    "replication slot \"{}\" is {} and keeps {} MB of log{}; if it is abandoned, drop it with pg_drop_replication_slot()",
                    state.name,
                    if active_pid.is_some() { "in use" } else { "not in use" },
                    extent.end.bytes_since(restart) >> 20,
                    if settings.archive_url.is_empty() {
                        ""
                    } else {
                        ", on disk or in the archive"
                    },
                );
            }
            lagging.insert(state.name);
        }
        *warned = lagging;
    }
}

/// Only the catalog counts. A slot that loses the rows of a snapshot loses just that snapshot.
fn loses_catalog(slot: &SlotState, Conflict { scope, horizon }: Conflict) -> bool {
    scope.class == Class::Catalog
        && slot.database() == Some(scope.database)
        && slot.holds.catalog_xmin.is_some_and(|held| held < horizon)
}
