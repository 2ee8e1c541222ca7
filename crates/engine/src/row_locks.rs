//! Row locks. A written row's lock is its entry in the writer's write set, so this only lists who
//! writes to each space.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use parking_lot::RwLock;
use wakeline_store::{Key, SharedWriteSet};
use wakeline_types::sync::{Mutex, MutexGuard};
use wakeline_types::{Oid, Result};

use crate::locks::Owner;

const STRIPES: usize = 256;

pub(crate) struct Writer {
    pub owner: Owner,
    /// What it has written, and what it has only locked.
    rows: [SharedWriteSet; 2],
    /// Counts the times that it has let go of rows.
    releases: AtomicU64,
    /// A bit for each stripe in which it may have a row, so that most claims need not search it.
    /// The stripe's lock orders the setting and the testing of its bit.
    stripes: [AtomicU64; STRIPES / 64],
}

impl Writer {
    pub fn new(owner: Owner, rows: [SharedWriteSet; 2]) -> Arc<Writer> {
        Arc::new(Writer { owner, rows, releases: AtomicU64::new(0), stripes: Default::default() })
    }

    /// Comes before it takes a row without a [claim](RowLocks::claim).
    pub fn enter_all_stripes(&self) {
        self.stripes.iter().for_each(|bits| bits.store(u64::MAX, Ordering::SeqCst));
    }

    pub fn note_release(&self) {
        self.releases.fetch_add(1, Ordering::AcqRel);
    }
}

/// Another transaction that has written the key.
pub(crate) struct Rival {
    pub writer: Arc<Writer>,
    releases_seen: u64,
}

impl Rival {
    pub fn has_let_go(&self) -> bool {
        self.writer.releases.load(Ordering::Acquire) != self.releases_seen
    }
}

pub(crate) struct RowLocks {
    writers: RwLock<HashMap<Oid, Vec<Arc<Writer>>>>,
    stripes: [Mutex<()>; STRIPES],
}

impl Default for RowLocks {
    fn default() -> RowLocks {
        RowLocks { writers: RwLock::default(), stripes: std::array::from_fn(|_| Mutex::new(())) }
    }
}

impl RowLocks {
    pub fn join(&self, space: Oid, writer: &Arc<Writer>) {
        self.writers.write().entry(space).or_default().push(writer.clone());
    }

    pub fn leave(&self, spaces: impl Iterator<Item = Oid>, writer: &Arc<Writer>) {
        let mut writers = self.writers.write();
        for space in spaces {
            let others = writers.entry(space).or_default();
            others.retain(|other| !Arc::ptr_eq(other, writer));
            if others.is_empty() {
                writers.remove(&space);
            }
        }
    }

    /// Keeps other writers from `key` while the guard lives, unless one has written it already.
    /// Without the stripe, two could each find the key free and then both write it.
    pub fn claim(
        &self,
        space: Oid,
        key: &Key,
        owner: Owner,
        rivals: Rivals,
    ) -> Result<Result<MutexGuard<'_, ()>, Rival>> {
        let number = crc32c::crc32c(key) as usize % STRIPES;
        let (stripe, bit) = (self.stripes[number].lock(), 1 << (number % 64));
        for writer in self.writers.read().get(&space).into_iter().flatten() {
            let stripes = &writer.stripes[number / 64];
            match (stripes.load(Ordering::SeqCst) & bit != 0, writer.owner == owner) {
                (true, false) => {}
                (false, true) => {
                    stripes.fetch_or(bit, Ordering::SeqCst);
                    continue;
                }
                _ => continue,
            }
            // Read first, so that a release after the test below is noticed.
            let releases_seen = writer.releases.load(Ordering::Acquire);
            if writer.rows[0].read().holds(key)?
                || rivals == Rivals::All && writer.rows[1].read().holds(key)?
            {
                return Ok(Err(Rival { writer: writer.clone(), releases_seen }));
            }
        }
        Ok(Ok(stripe))
    }
}

/// Who stands in the way of a claim.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rivals {
    /// Not those who have only locked the row, since they do not change whether it is there.
    Writers,
    All,
}
