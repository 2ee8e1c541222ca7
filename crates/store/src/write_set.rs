//! One transaction's writes: a private layer that moves to temporary files as it grows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use smallvec::SmallVec;
use wakeline_types::Result;
use wakeline_types::world;

use crate::layer::Sorted;
use crate::merge::{Merge, Source, directed};
use crate::run::{Fingerprint, Run};
use crate::version::Entry;
use crate::{Direction, Key, KeyRange, Op, Space};

/// The memory that a write set may use before it spills.
const SPILL_BYTES: usize = if cfg!(test) { 8 << 10 } else { 8 << 20 };
/// This many runs of one level are merged into one of the next, so a lookup tries few.
const MERGE_WIDTH: usize = 8;

/// A write's place in its transaction. The caller picks them, ascending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u64);

impl Stamp {
    pub const MAX: Stamp = Stamp(u64::MAX);
}

/// Only its transaction changes it. Others read it, since an entry here is that row's lock.
pub type SharedWriteSet = Arc<RwLock<WriteSet>>;

#[derive(Default)]
pub struct WriteSet {
    memory: Sorted,
    runs: Vec<Run>,
    /// What savepoint rollbacks undid: ascending and apart.
    undone: Vec<Range<u64>>,
    /// How many versions each space will have lost when this commits.
    killed: BTreeMap<Space, u64>,
}

impl WriteSet {
    pub fn put(&mut self, key: Key, stamp: Stamp, op: Op, value: &[u8]) {
        if op != Op::Insert {
            *self.killed.entry(Space::of(&key)).or_default() += 1;
        }
        self.memory.push(key, stamp.0, op, value);
    }

    /// Undoes the writes from `from` up to `to`, which is past the last one.
    pub fn undo(&mut self, from: Stamp, to: Stamp) {
        self.undone.truncate(self.undone.partition_point(|range| range.start < from.0));
        match self.undone.last_mut() {
            Some(last) if last.end >= from.0 => last.end = to.0,
            _ => self.undone.push(from.0..to.0),
        }
    }

    fn is_live(&self, entry: &Entry<'_>) -> bool {
        let next = self.undone.partition_point(|range| range.end <= entry.stamp);
        self.undone.get(next).is_none_or(|range| !range.contains(&entry.stamp))
    }

    /// The spaces where a version dies, and how many. Undone writes still count.
    pub fn killed(&self) -> impl Iterator<Item = (Space, u64)> + '_ {
        self.killed.iter().map(|(space, count)| (*space, *count))
    }

    pub fn holds(&self, key: &[u8]) -> Result<bool> {
        Ok(self.last_write(key, Stamp::MAX)?.is_some())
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

    /// Whether `key` was written at `stamp` or later.
    pub fn written_since(&self, key: &[u8], stamp: Stamp) -> Result<bool> {
        Ok(self.last_write(key, Stamp::MAX)?.is_some_and(|write| write.stamp >= stamp.0))
    }

    /// The last write to `key` before a stamp. Its `op` is that write's own, not the net effect.
    pub(crate) fn last_write(&self, key: &[u8], before: Stamp) -> Result<Option<Entry<'_>>> {
        let counts = |entry: &Entry<'_>| entry.stamp < before.0 && self.is_live(entry);
        match self.memory.all_of(key).rfind(counts) {
            Some(entry) => Ok(Some(entry)),
            None => {
                Ok(self.spilled(key)?.into_iter().filter(counts).max_by_key(|entry| entry.stamp))
            }
        }
    }

    /// The net effect on `key`.
    pub(crate) fn net_write(&self, key: &[u8]) -> Result<Option<Entry<'_>>> {
        let writes = self.memory.all_of(key).chain(self.spilled(key)?);
        Ok(Entry::net(writes.filter(|entry| self.is_live(entry))))
    }

    fn spilled(&self, key: &[u8]) -> Result<SmallVec<[Entry<'_>; 2]>> {
        if self.runs.is_empty() {
            return Ok(SmallVec::new());
        }
        let fingerprint = Fingerprint::of(key);
        self.runs.iter().flat_map(|run| run.all_of(key, fingerprint)).collect()
    }

    /// The net effect of the writes before a stamp on each key, all under the one stamp `as_of`.
    pub(crate) fn net_in<'a>(
        &'a self,
        range: &KeyRange,
        direction: Direction,
        before: Stamp,
        as_of: u64,
    ) -> Result<Source<'a>> {
        let mut sources = vec![directed(self.memory.all_in(range).map(Ok), direction)];
        sources.extend(self.runs.iter().map(|run| directed(run.all_in(range), direction)));
        let mut merge = Merge::new(sources, direction)?;
        let mut next = move || {
            let Some(writes) = merge.next_key()? else { return Ok(None) };
            let counted =
                writes.iter().filter(|entry| entry.stamp < before.0 && self.is_live(entry));
            // A key with nothing to show is still reported, so that a scan counts it as work.
            let unseen = Entry { stamp: Entry::UNSEEN, ..writes[0] };
            Ok(Some(
                Entry::net(counted.copied()).map_or(unseen, |net| Entry { stamp: as_of, ..net }),
            ))
        };
        Ok(Box::new(std::iter::from_fn(move || next().transpose())))
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory.bytes()
    }

    pub(crate) fn spilled_bytes(&self) -> usize {
        self.runs.iter().map(Run::bytes).sum()
    }

    pub(crate) fn memory_versions(&self) -> usize {
        self.memory.versions()
    }

    /// Files are written under the read lock, so those who test row locks never wait for them.
    pub(crate) fn spill_if_large(shared: &SharedWriteSet, directory: &Path) -> Result<()> {
        let set = shared.read();
        if set.memory.bytes() < world::threshold(SPILL_BYTES) {
            return Ok(());
        }
        let live = set.memory.all_in(&KeyRange::everything()).filter(|entry| set.is_live(entry));
        let run = Run::write(directory, 0, live.map(Ok))?;
        drop(set);
        let mut set = shared.write();
        let spilled = std::mem::take(&mut set.memory);
        let apart = run.and_then(|run| {
            set.runs.iter_mut().rev().try_fold(run, |run, older| older.extend(run))
        });
        set.runs.extend(apart);
        drop(set);
        drop(spilled);
        while WriteSet::merge_newest_runs(shared, directory)? {}
        Ok(())
    }

    fn merge_newest_runs(shared: &SharedWriteSet, directory: &Path) -> Result<bool> {
        let set = shared.read();
        let Some(first) = set.runs.len().checked_sub(MERGE_WIDTH) else { return Ok(false) };
        let (runs, level) = (&set.runs[first..], set.runs[first].level);
        if runs.iter().any(|run| run.level != level) {
            return Ok(false);
        }
        let sources = runs
            .iter()
            .map(|run| directed(run.all_in(&KeyRange::everything()), Direction::Forward));
        let mut merge = Merge::new(sources.collect(), Direction::Forward)?;
        let mut pending = Vec::new();
        let mut next = move || {
            if pending.is_empty() {
                pending.extend_from_slice(merge.next_key()?.unwrap_or_default());
            }
            Ok(pending.pop())
        };
        let merged =
            Run::write(directory, level + 1, std::iter::from_fn(move || next().transpose()))?;
        drop(set);
        let replaced: Vec<Run> = shared.write().runs.splice(first.., merged).collect();
        drop(replaced);
        Ok(true)
    }
}
