//! The compactor's thread. It merges the store's runs in the background, and removes the files that
//! this leaves unused.

use std::sync::Arc;
use std::time::Duration;

use wakeline_store::Store;
use wakeline_types::{Backend, Notifier, Result, WaitEvent, world};

/// How soon it looks again at the files that a reader or a backup was still holding.
const RELEASE_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a failure, which may be a disk that stays full.
const FAILURE_PAUSE: Duration = Duration::from_secs(5);
/// While a space has more runs than this, the checkpointer takes up to `HELPING_STEPS` steps of
/// compaction after each fold. That slows folds, and through them writers, to what the disk allows.
const MANY_RUNS: usize = 24;
const HELPING_STEPS: usize = 4;

const IDLE: WaitEvent = WaitEvent::new("Activity", "CompactorMain");

pub(crate) struct Compactor {
    store: Arc<Store>,
    has_work: Notifier,
}

impl Compactor {
    pub fn new(store: Arc<Store>) -> Compactor {
        Compactor { store, has_work: Notifier::default() }
    }

    /// Call it when the store has a new run or new horizons.
    pub fn wake(&self) {
        self.has_work.notify();
    }

    /// Takes one step on the caller's thread. Returns whether it did anything, or `None` after a
    /// failure. That is only logged, because the store is sound without compaction.
    pub fn step(&self) -> Option<bool> {
        let stepped = self.store.compact_some(None);
        stepped.inspect_err(|cause| tracing::warn!("could not compact the store: {cause}")).ok()
    }

    pub fn help_if_behind(&self) {
        for _ in 0..HELPING_STEPS {
            if self.store.most_runs() <= MANY_RUNS || self.step() != Some(true) {
                break;
            }
        }
    }

    /// Returns whether some file will have to be removed later.
    pub fn remove_unused_files(&self) -> bool {
        self.store.remove_unused_files().unwrap_or_else(|cause| {
            tracing::warn!("could not remove an unused file of the store: {cause}");
            true
        })
    }

    pub fn run(&self, backend: &Backend) -> Result<()> {
        let _subscription = self.has_work.subscribe(backend.latch());
        loop {
            backend.check()?;
            let stepped = self.step();
            let has_held_files = self.remove_unused_files();
            let now = world::now();
            let due = match stepped {
                Some(true) => continue,
                None => Some(now + FAILURE_PAUSE),
                Some(false) if has_held_files => Some(now + RELEASE_INTERVAL),
                Some(false) => self.store.compaction_retry(),
            };
            backend.sleep(IDLE, due)?;
        }
    }
}
