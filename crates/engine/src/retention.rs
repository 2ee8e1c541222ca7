//! Freeing old log, and giving up the slots that hold too much of it for too long.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use wakeline_settings::Settings;
use wakeline_slots::{Invalidation, LogExtent, SlotName, SlotStatus};
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, Lsn, Notifier, Result, Timestamp, world};

use crate::Engine;

/// How much log a checkpoint leaves beyond what recovery, slots and `wal_keep_size` need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keep {
    Needed,
    /// Up to half of `max_wal_size`. Memory forces checkpoints far more often than a standby
    /// without a slot could bear to lose the log.
    Recent,
}

/// How long a promoted node keeps what the old primary's other standbys may come asking for.
const RECONNECTION_TIME: Duration = Duration::from_secs(60);

/// What other standbys lack. A standby keeps it too, since it may be promoted and asked for it.
#[derive(Default)]
pub(crate) struct Siblings {
    state: Mutex<SiblingState>,
    changed: Notifier,
}

#[derive(Default)]
struct SiblingState {
    /// As the upstream last said.
    need: Option<Lsn>,
    /// Set by a promotion: when `need` lapses.
    until: Option<Instant>,
    /// What this node's own standbys need, in whole segments.
    below: Option<Lsn>,
}

impl Siblings {
    pub fn wait_for_reconnections(&self, fork: Lsn) {
        let mut state = self.state.lock();
        (state.need, state.until) = (
            Some(state.need.map_or(fork, |need| need.min(fork))),
            Some(world::now() + RECONNECTION_TIME),
        );
    }

    pub fn may_be_reconnecting(&self) -> bool {
        self.state.lock().until.is_some_and(|until| world::now() < until)
    }

    fn need(&self) -> Option<Lsn> {
        let state = self.state.lock();
        state.need.filter(|_| state.until.is_none_or(|until| world::now() < until))
    }
}

#[derive(Default)]
pub(crate) struct Watch {
    warned: BTreeSet<SlotName>,
}

impl Engine {
    pub(crate) fn log_extent<'a>(&self, settings: &'a Settings) -> LogExtent<'a> {
        LogExtent { end: self.wal.flushed(), size: self.wal.segments().size(), settings }
    }

    /// Takes the upstream's word of the oldest log that any standby lacks.
    pub fn keep_for_siblings(&self, need: Option<Lsn>) {
        let mut state = self.siblings.state.lock();
        let changed = std::mem::replace(&mut state.need, need) != need;
        state.until = None;
        drop(state);
        if changed {
            self.siblings.changed.notify();
        }
    }

    /// The oldest log that any standby lacks, for those below to keep; and what fires when it moves.
    pub fn standbys_need(&self) -> (Option<Lsn>, &Notifier) {
        let below = self.siblings.state.lock().below;
        (self.siblings.need().into_iter().chain(below).min(), &self.siblings.changed)
    }

    fn note_what_standbys_need(&self) {
        let slots = self
            .slots
            .list()
            .into_iter()
            .filter(|slot| slot.state.logical.is_none())
            .map(|slot| slot.state.restart_lsn);
        let senders = self
            .senders
            .list()
            .into_iter()
            .filter(|sender| !sender.logical)
            .map(|sender| sender.positions.flushed);
        let below = slots
            .chain(senders)
            .flatten()
            .min()
            .map(|need| self.wal.segments().size().round_down(need));
        if std::mem::replace(&mut self.siblings.state.lock().below, below) != below {
            self.siblings.changed.notify();
        }
    }

    pub(crate) fn free_log(&self, keep: Keep) -> Result<()> {
        let settings = self.config.current();
        let extent = self.log_extent(&settings);
        let needed = extent.size.round_down(self.checkpoints.redo());
        // A slot past the cap is spared while recovery needs the same log.
        let cap = extent.cap().min(needed);
        let past_cap =
            |slot: &SlotStatus| slot.state.restart_lsn.is_some_and(|restart| restart < cap);
        self.slots.invalidate(Invalidation::WalRemoved, past_cap)?;
        self.slots.end_holds_before(cap);
        self.expire_idle_slots(&settings)?;
        self.slots.save()?;

        let recent = if keep == Keep::Recent { settings.max_wal_size / 2 } else { 0 };
        let has_room = self.disk_shortage(&settings)?.is_none();
        let for_siblings = self
            .siblings
            .need()
            .filter(|_| has_room)
            .map_or(Lsn::MAX, |need| need.max(extent.cap()));
        let wanted =
            needed.min(extent.keeping(settings.wal_keep_size.max(recent))).min(for_siblings);
        let wanted = wanted.min(self.kept_for_archive());
        let floor = self.slots.raise_floor(wanted, |position| extent.size.round_down(position));
        let recycle_after = has_room.then_some(extent.end);
        self.wal.segments().remove_before(floor, recycle_after)?;
        self.archiving.files_changed.notify();
        Ok(())
    }

    /// Returns how long until the next slot's time is up.
    fn expire_idle_slots(&self, settings: &Settings) -> Result<Option<Duration>> {
        let Some(timeout) = settings.idle_replication_slot_timeout else { return Ok(None) };
        let now = Timestamp::now();
        let left = |slot: &SlotStatus| {
            let since = slot.inactive_since.filter(|_| slot.state.restart_lsn.is_some())?;
            Some(timeout.saturating_sub(now.since(since)))
        };
        self.slots
            .invalidate(Invalidation::IdleTimeout, |slot| left(slot) == Some(Duration::ZERO))?;
        Ok(self.slots.list().iter().filter_map(left).min())
    }

    /// The free space that should be kept, if there is less.
    fn disk_shortage(&self, settings: &Settings) -> Result<Option<u64>> {
        let Some(reserve) = settings.slot_disk_reserve else { return Ok(None) };
        let space = self.wal.segments().space()?;
        Ok(Some(reserve.min(space.total_bytes / 10)).filter(|reserve| space.free_bytes < *reserve))
    }

    /// The keeper's round over the slots. Returns when it should look again.
    pub(crate) fn watch_slots(
        &self,
        watch: &mut Watch,
        backend: &Backend,
    ) -> Result<Option<Instant>> {
        let settings = self.config.current();
        self.warn_of_laggards(watch, &settings);
        self.note_what_standbys_need();
        // A standby's slot may have been dropped or advanced by hand.
        self.review_roster();
        self.review_standbys();
        self.defend_disk(&settings, backend)?;
        let snapshots = self.slots.expire_snapshots(settings.idle_snapshot_timeout);
        let next = self.expire_idle_slots(&settings)?.into_iter().chain(snapshots).min();
        Ok(next.map(|left| world::now() + left))
    }

    /// Once for each slot, until it has caught up.
    fn warn_of_laggards(&self, watch: &mut Watch, settings: &Settings) {
        let extent = self.log_extent(settings);
        let mut lagging = BTreeSet::new();
        for SlotStatus { state, active_pid, creating, .. } in self.slots.list() {
            let behind = state
                .restart_lsn
                .filter(|restart| !creating && *restart < extent.keeping(settings.max_wal_size));
            let Some(restart) = behind else { continue };
            if !watch.warned.contains(&state.name) {
                tracing::warn!(
                    "replication slot \"{}\" is {} and keeps {} MB of log; if it is abandoned, drop it with pg_drop_replication_slot()",
                    state.name,
                    if active_pid.is_some() { "in use" } else { "not in use" },
                    extent.end.bytes_since(restart) >> 20,
                );
            }
            lagging.insert(state.name);
        }
        watch.warned = lagging;
    }

    /// Near a full disk, frees what log it can, and then gives up slots, the furthest behind first.
    fn defend_disk(&self, settings: &Settings, backend: &Backend) -> Result<()> {
        let extent = self.log_extent(settings);
        let mut freed_first = false;
        while let Some(reserve) = self.disk_shortage(settings)? {
            // Something else is filling the disk if only this little would be won.
            let worth_freeing = extent.keeping((reserve / 8).max(2 * extent.size.bytes()));
            if self.wal.segments().oldest() >= worth_freeing {
                break;
            }
            if !std::mem::replace(&mut freed_first, true) {
                self.fold(backend)?;
            } else if self.slots.end_holds_before(worth_freeing) {
                tracing::warn!(
                    "the disk is nearly full, so a base backup that holds old log is ended"
                );
            } else {
                let needless = worth_freeing
                    .min(self.kept_for_archive())
                    .min(extent.size.round_down(self.checkpoints.redo()))
                    .min(extent.keeping(settings.wal_keep_size));
                let restarts = self
                    .slots
                    .list()
                    .into_iter()
                    .filter(|slot| !slot.creating)
                    .filter_map(|slot| slot.state.restart_lsn);
                let Some(furthest): Option<Lsn> =
                    restarts.min().filter(|restart| *restart < needless)
                else {
                    break;
                };
                tracing::warn!(
                    "the disk is nearly full, so the slot furthest behind is given up; see slot_disk_reserve"
                );
                self.slots.invalidate(Invalidation::WalRemoved, |slot| {
                    slot.state.restart_lsn == Some(furthest)
                })?;
            }
            self.free_log(Keep::Needed)?;
        }
        Ok(())
    }
}
