//! Writing a spill on another thread, while its transaction goes on.

use std::sync::Arc;

use parking_lot::Mutex;
use wakeline_types::{Result, Thread};

use crate::KeyRange;
use crate::layer::SortedVersions;
use crate::spill::{Spill, SpillDirectory};
use crate::undone::Undone;

pub(crate) struct SpillWriter {
    thread: Thread,
    written: Arc<Mutex<Option<Spill>>>,
}

impl SpillWriter {
    /// Returns `None` if no thread can be started.
    pub fn start(
        versions: Arc<SortedVersions>,
        undone: Undone,
        directory: Arc<SpillDirectory>,
    ) -> Option<Self> {
        let written = Arc::<Mutex<_>>::default();
        let outcome = written.clone();
        let write = move || {
            let spill = write_live(&versions, &undone, &directory).ok().flatten();
            *outcome.lock() = spill;
        };
        Thread::spawn("spill", write).ok().map(|thread| SpillWriter { thread, written })
    }

    /// Waits for the spill. Returns `None` if it could not be written, or would be empty.
    pub fn finish(self) -> Option<Spill> {
        self.thread.join();
        self.written.lock().take()
    }
}

/// Returns `None` if every version has been undone.
pub(crate) fn write_live(
    versions: &SortedVersions,
    undone: &Undone,
    directory: &SpillDirectory,
) -> Result<Option<Spill>> {
    let entries = versions.all_in(&KeyRange::everything()).flat_map(|(_, all)| all);
    Spill::write(directory, 0, entries.filter(|entry| !undone.contains(entry.stamp)).map(Ok))
}
