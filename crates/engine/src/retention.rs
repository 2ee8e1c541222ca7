//! Freeing old log, and giving up the slots that hold too much of it for too long.
//!
//! [`LogExtent`] has the rules. This module gathers their inputs and carries out their results.

use std::sync::Arc;
use std::time::Duration;

use wakeline_feedback::Senders;
use wakeline_settings::{Config, Settings};
use wakeline_slots::{
    Invalidation, Keep, LogExtent, LogNeeds, Offloaded, Relief, Siblings, SlotStatus, Slots,
    WalStatus,
};
use wakeline_types::sync::Mutex;
use wakeline_types::{Lsn, Notifier, Result, Timestamp, world};
use wakeline_wal::Wal;

use crate::archiving::Archiving;
use crate::checkpoint_trigger::{CheckpointTrigger, Request};
use crate::history::HistoryKeeper;
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::role::Role;

/// A row of `pg_replication_slots`.
#[derive(Clone, Debug)]
pub struct SlotView {
    pub status: SlotStatus,
    pub wal_status: Option<WalStatus>,
    pub safe_wal_size: Option<i64>,
}

pub struct Retention {
    config: Arc<Config>,
    wal: Arc<Wal>,
    positions: Arc<LogPositions>,
    slots: Arc<Slots>,
    senders: Arc<Senders>,
    archiving: Arc<Archiving>,
    history: Arc<HistoryKeeper>,
    checkpoint_trigger: Arc<CheckpointTrigger>,
    siblings: Mutex<Siblings>,
    siblings_changed: Notifier,
}

impl Retention {
    pub(crate) fn new(
        parts: &Parts,
        role: Role,
        archiving: Arc<Archiving>,
        history: Arc<HistoryKeeper>,
        checkpoint_trigger: Arc<CheckpointTrigger>,
    ) -> Retention {
        let mut siblings = Siblings::default();
        let roster = parts.log.state().roster.clone();
        if role == Role::Standby && roster.is_some_and(|it| !it.roster.members.is_empty()) {
            siblings.note_start(parts.wal.segments().oldest(), world::now());
        }
        Retention {
            config: parts.config.clone(),
            wal: parts.wal.clone(),
            positions: parts.positions.clone(),
            slots: parts.slots.clone(),
            senders: parts.senders.clone(),
            archiving,
            history,
            checkpoint_trigger,
            siblings: Mutex::new(siblings),
            siblings_changed: Notifier::default(),
        }
    }

    pub(crate) fn extent<'a>(&self, settings: &'a Settings) -> LogExtent<'a> {
        LogExtent { end: self.wal.flushed(), size: self.wal.segments().size(), settings }
    }

    fn needs(&self, offloaded: &Offloaded) -> LogNeeds {
        let siblings = self.siblings.lock().need(world::now());
        let mut needs = LogNeeds {
            redo: self.positions.redo(),
            archive: self.archiving.kept_from(),
            siblings: siblings.map(|need| offloaded.need_on_disk(need)),
            history: self.history.need_on_disk(),
        };
        if let Some(uploaded) = self.history.uploaded() {
            needs.redo = needs.redo.min(self.history.durably_archived().end);
            needs.archive = needs.archive.min(self.wal.segments().size().round_down(uploaded.to));
        }
        needs
    }

    fn offloaded(&self, extent: &LogExtent<'_>, has_room: bool) -> Offloaded {
        extent.offloaded(self.history.durably_archived(), self.wal.segments().oldest(), has_room)
    }

    pub fn slot_views(&self) -> Vec<SlotView> {
        let settings = self.config.current();
        let extent = self.extent(&settings);
        let archive = self.history.uploaded().filter(|_| !settings.archive_url.is_empty());
        let view = |status: SlotStatus| {
            let has_archive = archive.is_some_and(|it| status.state.restart_lsn >= Some(it.from));
            SlotView {
                wal_status: extent.status(&status.state, has_archive),
                safe_wal_size: extent.safe_bytes(&status.state).filter(|_| !has_archive),
                status,
            }
        };
        self.slots.list().into_iter().map(view).collect()
    }

    /// Notes the oldest log that any standby lacks, as the upstream has reported it.
    pub fn keep_for_siblings(&self, need: Option<Lsn>) {
        let has_changed = self.siblings.lock().note_upstream_report(need);
        if has_changed {
            self.siblings_changed.notify();
        }
    }

    /// The oldest log that any standby lacks, which the standbys of this node are told to keep.
    pub fn standbys_need(&self) -> Option<Lsn> {
        self.siblings.lock().to_report(world::now())
    }

    /// Fires after [`standbys_need`](Self::standbys_need) has changed.
    pub fn standbys_need_changed(&self) -> &Notifier {
        &self.siblings_changed
    }

    pub(crate) fn note_promotion(&self, fork: Lsn) {
        self.siblings.lock().note_promotion(fork, world::now());
    }

    /// Whether this node was promoted so lately that its former siblings may not have reconnected.
    pub(crate) fn awaits_siblings(&self) -> bool {
        self.siblings.lock().may_be_reconnecting(world::now())
    }

    /// Works out afresh what this node's own standbys need. It is rounded down to a whole segment,
    /// so that it seldom changes and the senders are seldom woken.
    pub(crate) fn review_standbys(&self) {
        let needs = self.slots.physical_restarts().into_iter();
        let oldest = needs.chain(self.senders.flushed_by_standbys()).min();
        let need = oldest.map(|oldest| self.wal.segments().size().round_down(oldest));
        let has_changed = self.siblings.lock().note_own_standbys(need);
        if has_changed {
            self.siblings_changed.notify();
        }
    }

    /// Invalidates the slots that are past their limits, and removes the segments that nobody needs.
    pub(crate) fn free_log(&self, keep: Keep) -> Result<()> {
        let settings = self.config.current();
        let extent = self.extent(&settings);
        let has_room = self.disk_shortage(&settings)?.is_none();
        self.history.review();
        let offloaded = self.offloaded(&extent, has_room);
        let plan = extent.plan(self.needs(&offloaded), keep, has_room);

        self.slots.invalidate(Invalidation::WalRemoved, |slot| {
            let need = slot.state.restart_lsn.map(|restart| offloaded.need_on_disk(restart));
            need.is_some_and(|need| need < plan.slot_cap)
        })?;
        self.slots.end_holds_past_cap(plan.slot_cap);
        self.expire_idle_slots(&settings)?;
        // A slot lets go of its log only once its new state is saved.
        self.slots.save()?;

        let floor =
            self.slots.raise_floor(plan.keep_from, &offloaded, |at| extent.size.round_down(at));
        assert!(floor <= self.positions.redo(), "the log that recovery needs is never freed");
        // An election could take back a slot's advance, and the slot would need this log again.
        if self.positions.await_majority(self.positions.applied(), None).is_err() {
            return Ok(());
        }
        let recycle_after = has_room.then_some(extent.end);
        self.wal.segments().remove_before(floor, recycle_after)?;
        self.positions.notifiers().segments.notify();
        Ok(())
    }

    /// Applies `idle_replication_slot_timeout`. Returns the time until the next slot would expire.
    pub(crate) fn expire_idle_slots(&self, settings: &Settings) -> Result<Option<Duration>> {
        let Some(timeout) = settings.idle_replication_slot_timeout else { return Ok(None) };
        let now = Timestamp::now();
        let time_left = |slot: &SlotStatus| {
            let since = slot.inactive_since.filter(|_| slot.state.restart_lsn.is_some())?;
            Some(timeout.saturating_sub(now.since(since)))
        };
        let has_expired = |slot: &SlotStatus| time_left(slot) == Some(Duration::ZERO);
        self.slots.invalidate(Invalidation::IdleTimeout, has_expired)?;
        Ok(self.slots.list().iter().filter_map(time_left).min())
    }

    /// Returns the free space that should be kept, if the disk has less.
    fn disk_shortage(&self, settings: &Settings) -> Result<Option<u64>> {
        let Some(reserve) = settings.slot_disk_reserve else { return Ok(None) };
        let space = self.wal.segments().space()?;
        let reserve = space.reserve(reserve);
        Ok((space.free_bytes < reserve).then_some(reserve))
    }

    /// Near a full disk, frees what log it can, and then gives up whatever holds the oldest log.
    ///
    /// It only asks for a checkpoint, and last of all. A checkpoint takes long, needs room of its
    /// own, and frees nothing while a slot holds older log.
    pub(crate) fn defend_disk(&self, settings: &Settings) -> Result<()> {
        let extent = self.extent(settings);
        let mut has_freed = false;
        while let Some(reserve) = self.disk_shortage(settings)? {
            let wanted = extent.worth_freeing(reserve);
            if self.wal.segments().oldest() >= wanted {
                break;
            }
            // A deposed primary can free nothing, whatever it gives up.
            if self.positions.await_majority(self.positions.applied(), None).is_err() {
                break;
            }
            if has_freed && !self.give_up_oldest_hold(&extent, wanted)? {
                break;
            }
            self.free_log(Keep::Needed)?;
            has_freed = true;
        }
        Ok(())
    }

    /// Returns whether anything was given up, so that more log before `wanted` can go.
    fn give_up_oldest_hold(&self, extent: &LogExtent<'_>, wanted: Lsn) -> Result<bool> {
        if self.slots.end_holds_before(wanted) {
            tracing::warn!("the disk is nearly full, so a base backup that holds old log is ended");
            return Ok(true);
        }
        let offloaded = self.offloaded(extent, false);
        let need_of = |slot: &SlotStatus| Some(offloaded.need_on_disk(slot.state.restart_lsn?));
        let slots = self.slots.list();
        let oldest_slot = slots.iter().filter(|slot| !slot.creating).filter_map(need_of).min();
        match extent.relief(wanted, self.needs(&offloaded), oldest_slot) {
            Relief::ShortenHistory(position) => {
                tracing::warn!(
                    "the disk is nearly full, so the history before {position} is given up; see slot_disk_reserve"
                );
                self.history.give_up_before(position);
                Ok(true)
            }
            Relief::InvalidateSlotsAt(restart) => {
                tracing::warn!(
                    "the disk is nearly full, so the slot furthest behind is given up; see slot_disk_reserve"
                );
                let is_there = |slot: &SlotStatus| need_of(slot) == Some(restart);
                self.slots.invalidate(Invalidation::WalRemoved, is_there)?;
                Ok(true)
            }
            Relief::Checkpoint => {
                self.checkpoint_trigger.request(Request::DiskSpace);
                Ok(false)
            }
            Relief::Nothing => Ok(false),
        }
    }
}
