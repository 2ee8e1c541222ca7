//! Checkpoints and clean-up. A checkpoint folds the store's layers into its base, so that recovery
//! can begin later and old log can go. Clean-up tells the store which row versions nobody needs.

mod compactor;
mod policy;
mod record;
mod standby_wait;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use wakeline_catalog::Catalog;
use wakeline_feedback::Senders;
use wakeline_settings::Config;
use wakeline_slots::{Keep, LogHold, Slots};
use wakeline_store::{BaseCopy, Class, Horizons, Scope, Store, Vacuum};
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{Backend, CommitNo, Lsn, Oid, Result, WaitEvent, memory, world};
use wakeline_wal::Wal;

pub(crate) use self::compactor::Compactor;
use self::policy::{CheckpointPolicy, Plan};
pub(crate) use self::record::Checkpoint;
use self::standby_wait::StandbyWait;
use crate::checkpoint_trigger::{AWAITING_CHECKPOINT, CheckpointTrigger};
use crate::halt::{HaltOnPanic, halt};
use crate::history::HistoryKeeper;
use crate::horizons::HorizonPlanner;
use crate::log::Log;
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::retention::Retention;
use crate::role::RoleState;
use crate::sequences::Sequences;

pub struct Checkpointer {
    config: Arc<Config>,
    role: Arc<RoleState>,
    wal: Arc<Wal>,
    store: Arc<Store>,
    catalog: Arc<Catalog>,
    slots: Arc<Slots>,
    senders: Arc<Senders>,
    log: Arc<Log>,
    positions: Arc<LogPositions>,
    sequences: Arc<Sequences>,
    history: Arc<HistoryKeeper>,
    horizons: Arc<HorizonPlanner>,
    retention: Arc<Retention>,
    trigger: Arc<CheckpointTrigger>,
    standby_wait: StandbyWait,
    compactor: Arc<Compactor>,
    /// The last commit in the base. The lock is held through a fold.
    last_folded: RankedMutex<CommitNo>,
}

/// The store for a base backup, and where the backup's log begins.
pub struct BackupStart {
    pub redo: Lsn,
    /// Where the log that failover slots need begins, whether or not this node has it on disk.
    pub slots_need: Lsn,
    /// Where the log begins that a node needs in order to take this one's place: for failover slots, for
    /// history and for the archive. It is `redo`, or earlier.
    pub log_from: Lsn,
    pub base: BaseCopy,
    /// Keeps the log from `log_from` on. The backup needs all that is flushed once `base` is read.
    pub hold: LogHold,
}

impl Checkpointer {
    /// The log must still be at the last checkpoint.
    pub(crate) fn new(
        parts: &Parts,
        sequences: Arc<Sequences>,
        history: Arc<HistoryKeeper>,
        horizons: Arc<HorizonPlanner>,
        retention: Arc<Retention>,
        trigger: Arc<CheckpointTrigger>,
    ) -> Checkpointer {
        Checkpointer {
            config: parts.config.clone(),
            role: parts.role.clone(),
            wal: parts.wal.clone(),
            store: parts.store.clone(),
            catalog: parts.catalog.clone(),
            slots: parts.slots.clone(),
            senders: parts.senders.clone(),
            log: parts.log.clone(),
            positions: parts.positions.clone(),
            sequences,
            history,
            horizons,
            retention,
            trigger,
            standby_wait: StandbyWait::new(parts),
            compactor: Arc::new(Compactor::new(parts.store.clone())),
            last_folded: RankedMutex::new(LockRank::Checkpoint, parts.log.state().last_commit),
        }
    }

    pub(crate) fn compactor(&self) -> &Arc<Compactor> {
        &self.compactor
    }

    /// `CHECKPOINT`, on the caller's thread. It logs no horizon, so it cancels no standby's query.
    /// It waits for one step of compaction, which is enough to clean the small tables.
    pub fn checkpoint(&self, backend: &Backend) -> Result<()> {
        self.fold(backend)?;
        self.retention.free_log(Keep::Needed)?;
        self.clean(backend)?;
        self.compactor.step();
        self.compactor.remove_unused_files();
        Ok(())
    }

    /// `VACUUM`: removes at once every dead version that nobody needs, from the given spaces of
    /// `database` or from all of them.
    pub fn vacuum(
        &self,
        database: Oid,
        spaces: Option<BTreeSet<Oid>>,
        backend: &Backend,
    ) -> Result<()> {
        self.role.require_primary()?;
        // A slot that has just advanced holds its old position until it is saved.
        self.slots.save()?;
        self.horizons.log_horizon(database);
        self.fold(backend)?;
        let vacuum = Vacuum { database, spaces, horizons: self.clean(backend)? };
        let compact = || {
            while self.store.compact_some(Some(&vacuum))? {
                backend.check()?;
            }
            Ok(())
        };
        let outcome = compact();
        self.compactor.remove_unused_files();
        // The compactor finishes what a cancel has left, and removes the files that were held.
        self.compactor.wake();
        outcome
    }

    /// For each table of `database` that has any, the superseded versions that are not yet removed.
    pub fn dead_versions(&self, database: Oid) -> HashMap<Oid, u64> {
        let catalog = self.catalog.view(self.positions.visible(), None);
        let by_space = self.store.dead_versions(database).into_iter();
        by_space
            .filter_map(|(space, count)| Some((catalog.table_in_space(space.id)?.id, count)))
            .collect()
    }

    pub fn start_backup(&self, backend: &Arc<Backend>) -> Result<BackupStart> {
        self.senders.require_unbarred()?;
        let hold = self.slots.hold_log();
        self.fold(backend)?;
        let base = self.store.copy_base();
        let state = Checkpoint::decode(&base.checkpoint)?.state;
        let redo = state.restart();
        let slots_need = state.slot_restarts().fold(redo, Lsn::min);
        // A slot whose log has gone from this node is lost in the backup too, unless the archive has it.
        let oldest = hold.raise(Lsn::ZERO);
        let for_slots = state.slot_restarts().filter(|at| *at >= oldest).fold(redo, Lsn::min);
        let for_archive = state.uploaded.filter(|it| it.is_active).map_or(Lsn::MAX, |it| it.to);
        let log_from = hold.raise(for_slots.min(for_archive).min(self.history.need_on_disk()));
        hold.expend_with(backend, for_slots);
        Ok(BackupStart { redo, slots_need, log_from, base, hold })
    }

    /// Makes everything that has been applied durable in the base.
    pub(crate) fn fold(&self, backend: &Backend) -> Result<()> {
        self.fold_if(backend, |end| self.await_majority(end, backend).map(|()| true)).map(drop)
    }

    fn await_majority(&self, end: Lsn, backend: &Backend) -> Result<()> {
        if self.positions.may_apply_up_to() >= end {
            return Ok(());
        }
        self.positions.await_majority(end, Some(backend))
    }

    /// Folds, unless `may_cover` refuses the end of the log. Returns whether the base is up to date.
    fn fold_if(&self, backend: &Backend, may_cover: impl Fn(Lsn) -> Result<bool>) -> Result<bool> {
        let mut last_folded = backend.showing(AWAITING_CHECKPOINT, || self.last_folded.lock());
        let _all_or_halt = HaltOnPanic;
        let (state, sealed) = {
            let state = self.log.state();
            if state.end == self.positions.checkpoint_end() {
                return Ok(true);
            }
            (state.clone(), self.store.seal())
        };
        let end = state.end;
        self.wal.wait_for_flush(end)?;
        if !may_cover(end)? {
            return Ok(false);
        }
        // The counters are read after the layers were sealed, so they cover all that is folded.
        let checkpoint = Checkpoint {
            next_number: self.log.counters().next_xid().0,
            next_id: self.log.counters().next_object_id(),
            sequences: self.sequences.reservations(),
            confirmed: self.positions.confirmed().up_to(end),
            anchor: wakeline_wal::anchor(self.wal.segments(), end)
                .unwrap_or_else(|cause| halt(&cause)),
            state,
        };
        let horizons = self.horizons.usable(checkpoint.state.ledger.horizons());
        let folded = self.store.fold(sealed, &horizons, end, &checkpoint.encode());
        folded.unwrap_or_else(|cause| halt(&cause));
        *last_folded = checkpoint.state.last_commit;
        self.positions.note_checkpoint(checkpoint.state.restart(), end);
        self.history.note_checkpoint(checkpoint.state.uploaded);
        drop(last_folded);
        self.trigger.note_checkpoint();
        self.compactor.wake();
        Ok(true)
    }

    fn clean(&self, backend: &Backend) -> Result<Horizons> {
        let may_cover = |end| self.await_majority(end, backend).map(|()| true);
        self.clean_if(may_cover).map(Option::unwrap_or_default)
    }

    /// Lets the store remove what the horizons free, and returns those horizons. That raises the
    /// store's high-water mark as a fold does, so `may_cover` can refuse it likewise.
    fn clean_if(&self, may_cover: impl Fn(Lsn) -> Result<bool>) -> Result<Option<Horizons>> {
        let (logged, end) = {
            let state = self.log.state();
            (state.ledger.horizons(), state.end)
        };
        self.wal.wait_for_flush(end)?;
        if !may_cover(end)? {
            return Ok(None);
        }
        let usable = self.horizons.usable(logged);
        self.catalog.prune(|database| {
            usable.get(&Scope { database, class: Class::Catalog }).copied().unwrap_or_default()
        });
        let last_folded = *self.last_folded.lock();
        let cleaned_to: Horizons =
            usable.into_iter().map(|(scope, horizon)| (scope, horizon.min(last_folded))).collect();
        self.store.advance_horizons(&cleaned_to, end).unwrap_or_else(|cause| halt(&cause));
        self.compactor.wake();
        let latest = self.catalog.view(CommitNo::MAX, None);
        self.log.forget_horizons(|scope, logged| {
            let is_dropped = latest.object(scope.database).is_none();
            is_dropped && cleaned_to.get(&scope) == Some(&logged)
        });
        Ok(Some(cleaned_to))
    }

    /// The checkpointer's thread. It does what [`CheckpointPolicy`] decides.
    pub(crate) fn run(&self, backend: &Backend) -> Result<()> {
        let notifiers =
            [self.trigger.requested(), &self.positions.notifiers().horizon, self.config.changed()];
        let _subscriptions = notifiers.map(|notifier| notifier.subscribe(backend.latch()));
        let mut policy = CheckpointPolicy::new(world::now());
        loop {
            let settings = self.config.current();
            let now = world::now();
            let request = self.trigger.take_request();
            if policy.begin_round(now, &settings, request) {
                self.autovacuum();
            }
            let logged = self.log.state().ledger.horizons();
            if let Some(plan) = policy.plan(now, &settings, request, self.horizons.usable(logged)) {
                if self.carry_out(&plan, backend)? {
                    policy.note_done(plan);
                } else {
                    policy.note_put_off(plan);
                }
            }
            let next_round = policy.next_round(world::now(), &settings);
            backend.sleep(WaitEvent::new("Activity", "CheckpointerMain"), Some(next_round))?;
        }
    }

    /// A new primary logs no horizon until the other standbys have had time to report their needs.
    fn autovacuum(&self) {
        if self.role.in_recovery() || self.retention.awaits_siblings() {
            return;
        }
        let databases = self.log.state().ledger.databases_with_dead_versions();
        for database in databases {
            self.horizons.log_horizon(database);
        }
    }

    /// Returns false if the checkpoint was put off for a standby.
    fn carry_out(&self, plan: &Plan, backend: &Backend) -> Result<bool> {
        let is_hurried = || self.trigger.has_request();
        let may_cover = |end| {
            let has_standby =
                || !plan.waits_for_standby || self.standby_wait.reaches(end, backend, is_hurried);
            Ok(self.await_majority(end, backend).is_ok() && has_standby())
        };
        // Ask before sealing too, since each fold that is given up leaves an extra layer behind.
        let has_folded =
            may_cover(self.positions.applied())? && self.fold_if(backend, may_cover)?;
        if let Err(cause) = self.retention.free_log(plan.keep) {
            tracing::warn!("could not free old log: {cause}");
        }
        let is_done = has_folded && self.clean_if(may_cover)?.is_some();
        if plan.gives_memory_back {
            memory::give_back();
        }
        self.compactor.help_if_behind();
        Ok(is_done)
    }
}
