//! Asking for a checkpoint when the store's backlog is large, and holding writers back when it is
//! too large.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use wakeline_settings::Config;
use wakeline_store::{Backlog, Store};
use wakeline_types::{Backend, Notifier, Result, WaitEvent};

use crate::parts::Parts;
use crate::positions::LogPositions;

pub(crate) const AWAITING_CHECKPOINT: WaitEvent = WaitEvent::new("IPC", "CheckpointDone");

/// A checkpoint starts when the backlog reaches any of these.
const DUE: Backlog = Backlog { memory_bytes: 48 << 20, spilled_bytes: 64 << 20, layers: 12 };
/// Commits wait while the backlog reaches any of these, which bounds memory and the cost of a read.
const FULL: Backlog = Backlog { memory_bytes: 144 << 20, spilled_bytes: usize::MAX, layers: 48 };

fn reaches(backlog: Backlog, limit: Backlog) -> bool {
    backlog.memory_bytes >= limit.memory_bytes
        || backlog.spilled_bytes >= limit.spilled_bytes
        || backlog.layers >= limit.layers
}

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
    /// Whether the backlog was full when it was last measured. This spares most commits a look.
    was_full: AtomicBool,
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
            was_full: false.into(),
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
        if reaches(backlog, FULL) {
            self.was_full.store(true, Ordering::Release);
        }
        if self.is_due(backlog) {
            self.request(Request::Backlog);
        }
    }

    fn is_due(&self, backlog: Backlog) -> bool {
        let to_recover = self.positions.applied().bytes_since(self.positions.checkpoint_end());
        reaches(backlog, DUE) || to_recover >= self.config.current().max_wal_size / 2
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
        self.was_full.store(false, Ordering::Release);
        self.positions.notifiers().checkpoint.notify();
    }

    /// Back-pressure, for a thread that is about to make or replay a commit.
    pub fn wait_for_room(&self, backend: &Backend) -> Result<()> {
        if !self.was_full.load(Ordering::Acquire) {
            return Ok(());
        }
        backend.wait_for(AWAITING_CHECKPOINT, &[&self.positions.notifiers().checkpoint], || {
            let is_full = reaches(self.store.backlog(), FULL);
            if is_full {
                self.request(Request::Backlog);
            }
            Ok((!is_full).then_some(()))
        })
    }
}
