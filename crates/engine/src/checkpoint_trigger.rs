//! Asking for a checkpoint when the store's backlog is large, and holding writers back when it is
//! too large.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use wakeline_settings::Config;
use wakeline_store::{Backlog, Store};
use wakeline_types::{Backend, Notifier, Result, WaitEvent, world};

use crate::backlog::{BacklogLimits, Load};
use crate::parts::Parts;
use crate::positions::LogPositions;

pub(crate) const AWAITING_CHECKPOINT: WaitEvent = WaitEvent::new("IPC", "CheckpointDone");

const PAUSING: WaitEvent = WaitEvent::new("Timeout", "CheckpointWriteDelay");
/// Shorter pauses are added up until they reach this, because a thread cannot sleep for less.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);

/// Why a checkpoint has been asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// Much has been written since the last checkpoint.
    Backlog,
    /// The disk is nearly full, and recovery is what keeps the old log.
    DiskSpace,
}

pub(crate) struct CheckpointTrigger {
    config: Arc<Config>,
    store: Arc<Store>,
    positions: Arc<LogPositions>,
    for_backlog: AtomicBool,
    for_disk_space: AtomicBool,
    limits: BacklogLimits,
    /// Whether the backlog was pressing when it was last measured. This spares most commits a look.
    was_pressing: AtomicBool,
    /// The nanoseconds of pause that commits have earned, and none has yet taken.
    owed_pause: AtomicU64,
    requested: Notifier,
}

impl CheckpointTrigger {
    pub fn new(parts: &Parts) -> CheckpointTrigger {
        CheckpointTrigger {
            config: parts.config.clone(),
            store: parts.store.clone(),
            positions: parts.positions.clone(),
            for_backlog: false.into(),
            for_disk_space: false.into(),
            limits: BacklogLimits { memory_bytes: parts.store.layers_limit() },
            was_pressing: false.into(),
            owed_pause: 0.into(),
            requested: Notifier::default(),
        }
    }

    /// Wakes the checkpointer, and does not wait for it.
    pub fn request(&self, request: Request) {
        let flag = match request {
            Request::Backlog => &self.for_backlog,
            Request::DiskSpace => &self.for_disk_space,
        };
        if !flag.swap(true, Ordering::AcqRel) {
            self.requested.notify();
        }
    }

    pub fn request_if_due(&self) {
        let backlog = self.store.backlog();
        self.note_backlog(backlog);
        if self.is_due(backlog) {
            self.request(Request::Backlog);
        }
    }

    fn note_backlog(&self, backlog: Backlog) {
        let is_pressing = self.limits.is_pressing(backlog);
        if self.was_pressing.load(Ordering::Relaxed) != is_pressing {
            self.was_pressing.store(is_pressing, Ordering::Relaxed);
        }
    }

    fn is_due(&self, backlog: Backlog) -> bool {
        let to_recover = self.positions.applied().bytes_since(self.positions.checkpoint_end());
        self.limits.calls_for_checkpoint(backlog)
            || to_recover >= self.config.current().max_wal_size / 2
    }

    /// Fires when a checkpoint is asked for.
    pub fn requested(&self) -> &Notifier {
        &self.requested
    }

    /// Takes the most urgent request. Requests pile up during a checkpoint for the backlog that it
    /// is clearing, so such a request counts only if it still holds.
    pub fn take_request(&self) -> Option<Request> {
        let for_backlog = self.for_backlog.swap(false, Ordering::AcqRel);
        if self.for_disk_space.swap(false, Ordering::AcqRel) {
            return Some(Request::DiskSpace);
        }
        (for_backlog && self.is_due(self.store.backlog())).then_some(Request::Backlog)
    }

    /// Whether [`take_request`](Self::take_request) would return a request.
    pub fn has_request(&self) -> bool {
        self.for_disk_space.load(Ordering::Acquire)
            || self.for_backlog.load(Ordering::Acquire) && self.is_due(self.store.backlog())
    }

    pub fn note_checkpoint(&self) {
        self.note_backlog(self.store.backlog());
        self.positions.notifiers().checkpoint.notify();
    }

    /// Back-pressure, for a client that is about to commit.
    pub fn admit(&self, load: impl FnOnce() -> Load, backend: &Backend) -> Result<()> {
        if !self.was_pressing.load(Ordering::Relaxed) {
            return Ok(());
        }
        let load = load();
        let earned = self.limits.pause_for(self.store.backlog(), load).as_nanos() as u64;
        let owed = self.owed_pause.fetch_add(earned, Ordering::Relaxed) + earned;
        if Duration::from_nanos(owed) >= SHORTEST_PAUSE {
            // This commit pauses for its own load, or for the shortest pause if that is longer. So a
            // small commit never waits out a pause that a large one has earned.
            self.owed_pause.store(0, Ordering::Relaxed);
            let until = world::now() + Duration::from_nanos(earned).max(SHORTEST_PAUSE);
            let _subscription = self.positions.notifiers().checkpoint.subscribe(backend.latch());
            while world::now() < until && self.was_pressing.load(Ordering::Relaxed) {
                backend.sleep(PAUSING, Some(until))?;
            }
        }
        self.wait_for_room(load, backend)
    }

    /// Back-pressure for replay, which has one thread and so nobody to make way for.
    pub fn admit_replay(&self, backend: &Backend) -> Result<()> {
        match self.was_pressing.load(Ordering::Relaxed) {
            true => self.wait_for_room(Load { memory_bytes: 0, is_large: true }, backend),
            false => Ok(()),
        }
    }

    fn wait_for_room(&self, load: Load, backend: &Backend) -> Result<()> {
        backend.wait_for(AWAITING_CHECKPOINT, &[&self.positions.notifiers().checkpoint], || {
            let is_full = self.limits.is_full_for(self.store.backlog(), load);
            if is_full {
                self.request(Request::Backlog);
            }
            Ok((!is_full).then_some(()))
        })
    }
}
