//! One transaction's writes: a private layer that moves to temporary files as it grows.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use wakeline_types::{Result, world};

use crate::budget::{Budget, Charge};
use crate::estimate::Sorted;
use crate::filter::Fingerprint;
use crate::layer::SortedVersions;
use crate::merge::{Merge, Source, directed};
use crate::spill::{Spill, SpillDirectory};
use crate::spill_writer::{SpillWriter, write_live};
use crate::undone::Undone;
use crate::version::Entry;
use crate::{Direction, Key, KeyRange, Op, Space};

/// A commit up to this size is copied into the shared layer. A larger one becomes a layer itself.
pub(crate) const COPIED_VERSIONS: usize = if cfg!(test) { 10 } else { 4096 };
pub(crate) const COPIED_BYTES: usize = 2 << 20;
/// This many spills of one level are merged into one spill of the next level, so that a lookup has few
/// spills to search.
const MERGE_WIDTH: usize = 8;

/// The order of a write within its transaction. The caller assigns stamps in ascending order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u64);

impl Stamp {
    pub const MAX: Stamp = Stamp(u64::MAX);
}

/// A write set that only its own transaction changes. Other transactions read it, because an entry
/// in it also acts as the lock on that row.
pub type SharedWriteSet = Arc<RwLock<WriteSet>>;

#[derive(Default)]
pub struct WriteSet {
    memory: SortedVersions,
    /// The older writes that `spill_writer` is spilling. A set that has these also has spills.
    spilling: Option<Arc<SortedVersions>>,
    spill_writer: Option<SpillWriter>,
    spills: Vec<Spill>,
    undone: Undone,
    /// For each space, the number of versions that this transaction supersedes.
    killed: BTreeMap<Space, u64>,
    /// The memory that `memory` kept at the last spill, for reuse.
    retained_bytes: usize,
    charge: Mutex<Charge>,
}

impl WriteSet {
    pub fn put(&mut self, key: &Key, stamp: Stamp, op: Op, value: &[u8]) {
        if op != Op::Insert {
            *self.killed.entry(Space::of(key)).or_default() += 1;
        }
        self.memory.push(Entry { key, stamp: stamp.0, op, value });
    }

    /// Undoes the writes from stamp `from` on. `to` must be greater than the stamp of the last
    /// write.
    pub fn undo(&mut self, from: Stamp, to: Stamp) {
        self.undone.add(from.0..to.0);
    }

    pub(crate) fn parts(&self) -> impl Iterator<Item = &dyn Sorted> {
        let spills = self.spills.iter().map(|spill| spill as &dyn Sorted);
        spills.chain(self.in_memory().map(|versions| versions as &dyn Sorted))
    }

    /// The parts that are in memory, newest first.
    #[inline]
    fn in_memory(&self) -> impl Iterator<Item = &SortedVersions> {
        [&self.memory].into_iter().chain(self.spilling.as_deref())
    }

    fn is_live(&self, entry: &Entry<'_>) -> bool {
        !self.undone.contains(entry.stamp)
    }

    /// For each space, the number of versions that this transaction supersedes. Undone writes still
    /// count.
    pub fn killed(&self) -> impl Iterator<Item = (Space, u64)> + '_ {
        self.killed.iter().map(|(space, count)| (*space, *count))
    }

    pub fn holds(&self, key: &[u8]) -> Result<bool> {
        Ok(self.last_write(key, Stamp::MAX)?.is_some())
    }

    /// What the writes to `key` amount to, if there are any.
    pub fn net_op(&self, key: &[u8]) -> Result<Option<Op>> {
        Ok(self.net_write(key)?.map(|write| write.op))
    }

    pub fn is_empty(&self) -> bool {
        self.memory.versions() == 0 && self.spills.is_empty()
    }

    /// Visits, in order, each key that has a write which was not undone.
    pub fn each_key(&self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let entries =
            self.net_in(&KeyRange::everything(), Direction::Forward, Stamp::MAX, u64::MAX)?;
        for entry in entries {
            let entry = entry?;
            if entry.stamp != Entry::UNSEEN {
                visit(entry.key)?;
            }
        }
        Ok(())
    }

    /// Whether the set holds a write to any key in `range`, including an undone write.
    pub(crate) fn touches(&self, range: &KeyRange) -> Result<bool> {
        Ok(self.net_in(range, Direction::Forward, Stamp::MAX, u64::MAX)?.next().is_some())
    }

    /// The first key in `range` at which this transaction leaves a row.
    pub(crate) fn first_row_in(&self, range: &KeyRange) -> Result<Option<Key>> {
        let mut writes = self.net_in(range, Direction::Forward, Stamp::MAX, u64::MAX)?;
        let row = writes.find(|write| !write.as_ref().is_ok_and(|write| write.op == Op::Delete));
        Ok(row.transpose()?.map(|row| Key::new(row.key)))
    }

    /// Whether `key` was written at `stamp` or later.
    pub fn written_since(&self, key: &[u8], stamp: Stamp) -> Result<bool> {
        Ok(self.last_write(key, Stamp::MAX)?.is_some_and(|write| write.stamp >= stamp.0))
    }

    /// The last write to `key` before a stamp. Its `op` is that write's own, not the net effect.
    pub(crate) fn last_write(&self, key: &[u8], before: Stamp) -> Result<Option<Entry<'_>>> {
        let counts = |entry: &Entry<'_>| entry.stamp < before.0 && self.is_live(entry);
        match self.in_memory().find_map(|versions| versions.all_of(key).find(counts)) {
            Some(entry) => Ok(Some(entry)),
            None if self.spilled_before(key) => Ok(None),
            None => {
                Ok(self.spilled(key)?.into_iter().filter(counts).max_by_key(|entry| entry.stamp))
            }
        }
    }

    /// The net effect on `key`.
    pub(crate) fn net_write(&self, key: &[u8]) -> Result<Option<Entry<'_>>> {
        let writes =
            self.in_memory().flat_map(|versions| versions.all_of(key)).chain(self.spilled(key)?);
        Ok(Entry::net(writes.filter(|entry| self.is_live(entry))))
    }

    /// Whether every spilled key sorts before `key`, which is always true during a sorted load.
    #[inline]
    fn spilled_before(&self, key: &[u8]) -> bool {
        self.spills.iter().all(|spill| spill.ends_before(key))
    }

    fn spilled(&self, key: &[u8]) -> Result<SmallVec<[Entry<'_>; 2]>> {
        if self.spilled_before(key) {
            return Ok(SmallVec::new());
        }
        let fingerprint = Fingerprint::of(key);
        self.spills.iter().flat_map(|spill| spill.all_of(key, fingerprint)).collect()
    }

    /// Iterates over the keys in `range`, giving for each the net effect of its writes before the
    /// stamp `before`. The entries are stamped `as_of`.
    pub(crate) fn net_in<'a>(
        &'a self,
        range: &KeyRange,
        direction: Direction,
        before: Stamp,
        as_of: u64,
    ) -> Result<Source<'a>> {
        let counts = move |entry: &Entry<'_>| entry.stamp < before.0 && self.is_live(entry);
        // A key with no visible write gets a placeholder, so that a scan counts it towards its
        // batch limit.
        let shown = move |key, net: Option<Entry<'a>>| {
            net.map_or(Entry::unseen(key), |net| Entry { stamp: as_of, ..net })
        };
        if self.spills.is_empty() {
            let keys = self.memory.all_in(range);
            let net = keys.map(move |(key, all)| Ok(shown(key, Entry::net(all.filter(counts)))));
            return Ok(directed(net, direction));
        }
        let source = |versions: &'a SortedVersions| -> Source<'a> {
            let keys = versions.all_in(range);
            match direction {
                Direction::Forward => Box::new(keys.flat_map(|(_, all)| all.map(Ok))),
                Direction::Backward => Box::new(keys.rev().flat_map(|(_, all)| all.map(Ok))),
            }
        };
        let mut sources: Vec<_> = self.in_memory().map(source).collect();
        sources.extend(self.spills.iter().map(|spill| directed(spill.all_in(range), direction)));
        let mut merge = Merge::new(sources, direction)?;
        let mut next = move || {
            let Some(writes) = merge.next_key()? else { return Ok(None) };
            Ok(Some(shown(writes[0].key, Entry::net(writes.iter().copied().filter(counts)))))
        };
        Ok(Box::new(std::iter::from_fn(move || next().transpose())))
    }

    pub fn memory_bytes(&self) -> usize {
        let spilling = self.spilling.as_ref().map_or(0, |versions| versions.bytes());
        self.memory.bytes().max(self.retained_bytes) + spilling
    }

    /// Whether a commit of this set would become a layer of its own, and not be copied.
    pub fn is_large(&self) -> bool {
        self.memory.versions() > world::threshold(COPIED_VERSIONS)
            || self.memory_bytes() > COPIED_BYTES
            || !self.spills.is_empty()
    }

    pub(crate) fn verify_spills(&self) -> Result<()> {
        self.spills.iter().try_for_each(Spill::verify)
    }

    /// Stops charging this set to the share of write sets, because it now counts as a layer.
    pub(crate) fn release_charge(&self) {
        drop(std::mem::take(&mut *self.charge.lock()));
    }

    pub(crate) fn spilled_bytes(&self) -> usize {
        self.spills.iter().map(Spill::bytes).sum()
    }

    fn update_charge(&self, budget: &Arc<Budget>) {
        let mut charge = self.charge.lock();
        if !charge.matches(self.memory_bytes()) {
            *charge = Charge::new(budget, self.memory_bytes());
        }
    }

    /// Moves the writes in memory to a temporary file if the budget says so. No file is written
    /// under the write lock, so transactions that check row locks do not wait for the disk.
    pub(crate) fn spill_if_large(
        shared: &SharedWriteSet,
        directory: &Arc<SpillDirectory>,
        budget: &Arc<Budget>,
    ) -> Result<()> {
        let set = shared.read();
        set.update_charge(budget);
        if set.memory.bytes() < budget.spill_limit(|| set.spilled_bytes()) {
            return Ok(());
        }
        // A long load spills on another thread, if the budget has room for a second buffer.
        let in_background = !set.spills.is_empty() && budget.may_retain();
        drop(set);
        let spare = WriteSet::finish_spilling(shared, directory)?;
        if in_background {
            WriteSet::start_spilling(shared, directory, spare.unwrap_or_default());
        } else {
            WriteSet::spill_now(shared, directory, budget)?;
        }
        shared.read().update_charge(budget);
        while WriteSet::merge_newest_spills(shared, directory)? {}
        Ok(())
    }

    /// `spare` becomes the memory for the next writes.
    fn start_spilling(
        shared: &SharedWriteSet,
        directory: &Arc<SpillDirectory>,
        mut spare: SortedVersions,
    ) {
        let mut set = shared.write();
        set.retained_bytes = spare.bytes();
        spare.clear();
        let versions = Arc::new(std::mem::replace(&mut set.memory, spare));
        set.spilling = Some(versions.clone());
        let undone = set.undone.clone();
        // The simulator can switch threads when one starts, which it must not do under this lock.
        drop(set);
        let writer = SpillWriter::start(versions, undone, directory.clone());
        shared.write().spill_writer = writer;
    }

    /// Replaces the versions that are being spilled with their spill. Returns their memory, for reuse.
    fn finish_spilling(
        shared: &SharedWriteSet,
        directory: &SpillDirectory,
    ) -> Result<Option<SortedVersions>> {
        let Some(versions) = shared.read().spilling.clone() else { return Ok(None) };
        let writer = shared.write().spill_writer.take();
        // If the other thread has failed, this one tries again, and so gets the error.
        let spill = match writer.and_then(SpillWriter::finish) {
            None => write_live(&versions, &shared.read().undone, directory)?,
            written => written,
        };
        let mut set = shared.write();
        set.add_spill(spill);
        set.spilling = None;
        Ok(Arc::into_inner(versions))
    }

    fn spill_now(
        shared: &SharedWriteSet,
        directory: &SpillDirectory,
        budget: &Budget,
    ) -> Result<()> {
        let set = shared.read();
        let spill = write_live(&set.memory, &set.undone, directory)?;
        drop(set);
        let mut set = shared.write();
        if budget.may_retain() {
            set.retained_bytes = set.memory_bytes();
            set.memory.clear();
        } else {
            set.retained_bytes = 0;
            set.memory = SortedVersions::default();
        }
        set.add_spill(spill);
        Ok(())
    }

    /// Appends `spill` to an existing spill if its keys allow that, and otherwise keeps it separate.
    fn add_spill(&mut self, spill: Option<Spill>) {
        let apart = spill.and_then(|spill| {
            self.spills.iter_mut().rev().try_fold(spill, |spill, older| older.extend(spill))
        });
        self.spills.extend(apart);
    }

    fn merge_newest_spills(shared: &SharedWriteSet, directory: &SpillDirectory) -> Result<bool> {
        let set = shared.read();
        let Some(first) = set.spills.len().checked_sub(MERGE_WIDTH) else { return Ok(false) };
        let spills = &set.spills[first..];
        let level = spills[0].level;
        if spills.iter().any(|spill| spill.level != level) {
            return Ok(false);
        }
        spills.iter().try_for_each(Spill::verify)?;
        let sources = spills
            .iter()
            .map(|spill| directed(spill.all_in(&KeyRange::everything()), Direction::Forward));
        let mut merge = Merge::new(sources.collect(), Direction::Forward)?;
        let mut pending = Vec::new();
        let mut next = move || {
            if pending.is_empty() {
                pending.extend_from_slice(merge.next_key()?.unwrap_or_default());
            }
            Ok(pending.pop())
        };
        let merged =
            Spill::write(directory, level + 1, std::iter::from_fn(move || next().transpose()))?;
        drop(set);
        let replaced: Vec<Spill> = shared.write().spills.splice(first.., merged).collect();
        drop(replaced);
        Ok(true)
    }
}
