//! Row locks. The lock on a row is its entry in the write set of the transaction that wrote it, so
//! this module only lists who writes to each space, and searches their write sets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;
use smallvec::SmallVec;
use wakeline_store::{Key, Op, SharedWriteSet, Space};
use wakeline_types::checksum::crc32c;
use wakeline_types::sync::{LockRank, RankedGuard, RankedMutex};
use wakeline_types::{Oid, Result};

use super::table::Owner;
use crate::staged::Staged;

/// Keys are hashed into this many stripes, each with a mutex.
const STRIPES: usize = 256;

/// A transaction, as other writers see it.
pub(crate) struct Writer {
    owner: Owner,
    written: SharedWriteSet,
    /// The rows that it has locked without writing them, each under its mode's key.
    locked: SharedWriteSet,
    /// Counts the times that the transaction has let go of rows.
    releases: AtomicU64,
    /// A bit for each stripe in which it may have a row, so that most claims need not search it.
    /// The stripe's mutex orders the setting and the testing of its bit.
    stripes: [AtomicU64; STRIPES / 64],
}

impl Writer {
    pub(super) fn new(owner: Owner, staged: &Staged) -> Arc<Writer> {
        Arc::new(Writer {
            owner,
            written: staged.writes.clone(),
            locked: staged.locked.clone(),
            releases: AtomicU64::new(0),
            stripes: Default::default(),
        })
    }

    /// Call it before taking a row without a [claim](RowLocks::claim).
    pub(super) fn enter_all_stripes(&self) {
        self.stripes.iter().for_each(|bits| bits.store(u64::MAX, Ordering::SeqCst));
    }

    pub(super) fn note_release(&self) {
        self.releases.fetch_add(1, Ordering::AcqRel);
    }

    fn holds(&self, key: &Key, rivals: Rivals) -> Result<bool> {
        let wanted = match rivals {
            Rivals::Writers => return self.written.read().holds(key),
            Rivals::Of(wanted) => wanted,
        };
        let has_written = match wanted {
            RowStrength::KeyShare => {
                self.written.read().net_op(key)?.is_some_and(|it| it != Op::Update)
            }
            _ => self.written.read().holds(key)?,
        };
        if has_written {
            return Ok(true);
        }
        let locked = self.locked.read();
        let conflicting = RowStrength::ALL.into_iter().filter(|held| held.conflicts_with(wanted));
        for held in conflicting.filter(|_| !locked.is_empty()) {
            if locked.holds(&held.entry_key(key))? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The modes of a lock on a row, weakest first. An update that changes no unique key holds
/// `NoKeyUpdate`, and any other write holds `Update`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowStrength {
    KeyShare,
    Share,
    NoKeyUpdate,
    Update,
}

impl RowStrength {
    const ALL: [RowStrength; 4] = {
        use RowStrength::*;
        [KeyShare, Share, NoKeyUpdate, Update]
    };

    fn conflicts_with(self, other: RowStrength) -> bool {
        use RowStrength::*;
        !matches!(
            (self.min(other), self.max(other)),
            (KeyShare, KeyShare | Share | NoKeyUpdate) | (Share, Share)
        )
    }

    pub fn statement(self) -> &'static str {
        match self {
            RowStrength::KeyShare => "SELECT FOR KEY SHARE",
            RowStrength::Share => "SELECT FOR SHARE",
            RowStrength::NoKeyUpdate => "SELECT FOR NO KEY UPDATE",
            RowStrength::Update => "SELECT FOR UPDATE",
        }
    }

    /// The key that stands for this lock on the row `key` in a set of locked rows. A prepared
    /// transaction logs only such keys, so a weaker mode takes the place of the database's id, which
    /// the space's id implies.
    pub(crate) fn entry_key(self, key: &Key) -> Key {
        match self {
            RowStrength::Update => key.clone(),
            weaker => {
                Space { database: Oid(u32::MAX - weaker as u32), ..key.space() }.key(key.row_key())
            }
        }
    }
}

/// Which transactions stand in the way of a claim.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rivals {
    /// Those that have written the row. A mere lock does not change whether the row exists.
    Writers,
    /// Those whose locks or writes conflict with this mode.
    Of(RowStrength),
}

/// Another transaction that holds the key.
pub(crate) struct Rival {
    writer: Arc<Writer>,
    releases_seen: u64,
}

impl Rival {
    pub fn owner(&self) -> Owner {
        self.writer.owner
    }

    /// Whether it has let go of any rows since it was found.
    pub fn has_let_go(&self) -> bool {
        self.writer.releases.load(Ordering::Acquire) != self.releases_seen
    }
}

pub(crate) struct RowLocks {
    writers: DashMap<Oid, Vec<Arc<Writer>>, foldhash::fast::RandomState>,
    stripes: [RankedMutex<()>; STRIPES],
}

impl Default for RowLocks {
    fn default() -> RowLocks {
        let stripes = std::array::from_fn(|_| RankedMutex::new(LockRank::RowStripe, ()));
        RowLocks { writers: DashMap::default(), stripes }
    }
}

impl RowLocks {
    pub(super) fn join(&self, space: Oid, writer: &Arc<Writer>) {
        self.writers.entry(space).or_default().push(writer.clone());
    }

    pub(super) fn leave(&self, spaces: impl Iterator<Item = Oid>, writer: &Arc<Writer>) {
        for space in spaces {
            self.writers.remove_if_mut(&space, |_, writers| {
                writers.retain(|other| !Arc::ptr_eq(other, writer));
                writers.is_empty()
            });
        }
    }

    /// Keeps other writers from `key` while the guard lives, unless one of them holds it already.
    /// Without the stripe's mutex, two could each find the key free and then both write it.
    pub fn claim(
        &self,
        space: Oid,
        key: &Key,
        owner: Owner,
        rivals: Rivals,
    ) -> Result<Result<RankedGuard<'_, ()>, Rival>> {
        let stripe = crc32c(key) as usize % STRIPES;
        let guard = self.stripes[stripe].lock();
        // The search comes after the list is unlocked. It can fault pages of a spilled write set in
        // from the disk, and every commit needs the list to release its locks.
        let (suspects, newcomer) = self.present_in(space, stripe, owner);
        for suspect in suspects {
            if suspect.writer.holds(key, rivals)? {
                return Ok(Err(suspect));
            }
        }
        // Only a claim that succeeds marks its writer, so the waiters for a row are no suspects.
        if let Some(writer) = newcomer {
            writer.stripes[stripe / 64].fetch_or(1 << (stripe % 64), Ordering::SeqCst);
        }
        Ok(Ok(guard))
    }

    /// The other writers that are present in the stripe, and the writer of `owner` if it is not.
    fn present_in(
        &self,
        space: Oid,
        stripe: usize,
        owner: Owner,
    ) -> (SmallVec<[Rival; 4]>, Option<Arc<Writer>>) {
        let mut others = SmallVec::new();
        let mut newcomer = None;
        let Some(writers) = self.writers.get(&space) else { return (others, newcomer) };
        for writer in writers.iter() {
            let bits = writer.stripes[stripe / 64].load(Ordering::SeqCst);
            let is_present = bits & (1 << (stripe % 64)) != 0;
            if writer.owner == owner && !is_present {
                newcomer = Some(writer.clone());
            } else if writer.owner != owner && is_present {
                // The count is read while the writer is still listed, so its last release is seen.
                let releases_seen = writer.releases.load(Ordering::Acquire);
                others.push(Rival { writer: writer.clone(), releases_seen });
            }
        }
        (others, newcomer)
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::LockTable;
    use super::*;
    use crate::testing::wait_until;

    #[test]
    fn a_transaction_can_end_while_a_claim_is_stuck_in_anothers_write_set() {
        let locks = RowLocks::default();
        let owners = LockTable::default();
        let space = Space { database: Oid(5), id: Oid(16384) };
        let [slow, ending] =
            [(); 2].map(|()| Writer::new(owners.new_owner(None), &Staged::default()));
        slow.enter_all_stripes();
        locks.join(space.id, &slow);
        locks.join(space.id, &ending);

        std::thread::scope(|scope| {
            // This stands for a page fault in the write set.
            let stall = slow.written.write();
            let claim = scope.spawn(|| {
                locks
                    .claim(space.id, &space.key(b"k"), owners.new_owner(None), Rivals::Writers)
                    .is_ok()
            });
            wait_until("the claim to find the writer", || Arc::strong_count(&slow) > 2);
            locks.leave([space.id].into_iter(), &ending);
            drop(stall);
            assert!(claim.join().unwrap());
        });
    }
}
