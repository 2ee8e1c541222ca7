//! The list of layers over the base: publishing commits, point reads, sealing and folding.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};
use wakeline_types::{CommitNo, Lsn, Oid, Result, disk, world};

use crate::base::{Base, InBase, SeekResult};
use crate::dead_runs::DeadRuns;
use crate::key::PREFIX_BYTES;
use crate::layer::SortedVersions;
use crate::merge::{Merge, Source};
use crate::version::Entry;
use crate::{
    BaseCopy, Direction, Gaps, Horizons, Key, KeyRange, MAX_KEY_BYTES, Op, SharedWriteSet, Space,
    Stamp, Version, WriteSet, disk_full,
};

/// The store's directory and its only persistent file, relative to the data directory.
pub const DIRECTORY: &str = "base";
pub const DATA_FILE: &str = "base/data.mdb";

/// A commit up to this size is copied into the shared layer; a larger one becomes a layer itself.
const COPIED_VERSIONS: usize = if cfg!(test) { 10 } else { 4096 };
const COPIED_BYTES: usize = 2 << 20;

/// A layer that holds many small commits. Each version is stamped with its commit number.
#[derive(Default)]
pub(crate) struct Commits {
    pub versions: SortedVersions,
    killed: BTreeMap<Space, u64>,
}

pub(crate) enum Layer {
    Commits(RwLock<Commits>),
    Transaction(CommitNo, SharedWriteSet),
}

pub(crate) enum LayerGuard<'a> {
    Commits(RwLockReadGuard<'a, Commits>),
    Transaction(CommitNo, RwLockReadGuard<'a, WriteSet>),
}

impl Layer {
    fn empty() -> Arc<Layer> {
        Arc::new(Layer::Commits(RwLock::default()))
    }

    pub fn read(&self) -> LayerGuard<'_> {
        match self {
            Layer::Commits(commits) => LayerGuard::Commits(commits.read()),
            Layer::Transaction(commit, set) => LayerGuard::Transaction(*commit, set.read()),
        }
    }

    fn is_empty(&self) -> bool {
        matches!(self, Layer::Commits(commits) if commits.read().versions.versions() == 0)
    }
}

/// What a reader sees: the commits up to `snapshot`, overlaid with its own writes before a given
/// stamp.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub snapshot: CommitNo,
    pub own: Option<(&'a SharedWriteSet, Stamp)>,
}

impl View<'_> {
    pub fn committed(snapshot: CommitNo) -> View<'static> {
        View { snapshot, own: None }
    }
}

/// What is waiting to be folded.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub memory_bytes: usize,
    pub spilled_bytes: usize,
    pub layers: usize,
}

/// The layers that held all unfolded commits when [`Store::seal`] was called. They hold no later
/// commit.
pub struct Sealed(Vec<Arc<Layer>>);

pub struct Store {
    pub(crate) base: Base,
    directory: PathBuf,
    /// The layers, newest first. Small commits are copied into the first layer. The others never
    /// change.
    layers: RwLock<Arc<[Arc<Layer>]>>,
    /// The number of finished folds. It is incremented after the base holds a fold, and before the
    /// folded layers leave the list.
    folds: AtomicU64,
    pub(crate) dead_runs: DeadRuns,
}

/// Whether `key` is short enough for the base. LMDB refuses even to search for a longer key.
fn can_be_stored(key: &Key) -> bool {
    key.len() <= PREFIX_BYTES + MAX_KEY_BYTES
}

impl Store {
    /// Opens the store of `data_directory`, or makes an empty one.
    pub fn open(data_directory: &Path) -> Result<Store> {
        let directory = data_directory.join(DIRECTORY);
        disk::create_directory(&directory)?;
        Ok(Store {
            base: Base::open(&directory)?,
            directory,
            layers: RwLock::new([Layer::empty()].into()),
            folds: AtomicU64::new(0),
            dead_runs: DeadRuns::default(),
        })
    }

    /// The checkpoint that the last finished [`fold`](Self::fold) stored.
    pub fn checkpoint(&self) -> Result<Option<Vec<u8>>> {
        self.base.checkpoint(&*self.base.read()?)
    }

    /// The high-water mark. The base holds nothing from log beyond this position, and is consistent
    /// only once replay has reached it.
    pub fn high_water(&self) -> Result<Lsn> {
        self.base.high_water(&*self.base.read()?)
    }

    pub(crate) fn layers(&self) -> Arc<[Arc<Layer>]> {
        self.layers.read().clone()
    }

    /// Moves `set` to temporary files if it has outgrown its memory limit. Call this after each
    /// write to `set`, while holding no lock.
    pub fn spill_if_large(&self, set: &SharedWriteSet) -> Result<()> {
        WriteSet::spill_if_large(set, &self.directory)
    }

    /// Adds a commit to the store, in bounded time. The caller must serialize this with other
    /// commits and with [`seal`](Self::seal), and must never write to `set` again.
    pub fn publish(&self, commit: CommitNo, set: &SharedWriteSet) -> Result<()> {
        let writes = set.read();
        let small = writes.memory_versions() <= world::threshold(COPIED_VERSIONS)
            && writes.memory_bytes() <= COPIED_BYTES
            && writes.spilled_bytes() == 0;
        self.dead_runs.publish(commit, &writes, small)?;
        if !small {
            self.push_front(Some(Layer::Transaction(commit, set.clone())));
            return Ok(());
        }
        let layers = self.layers();
        let Layer::Commits(recent) = &*layers[0] else {
            unreachable!("the first layer takes commits")
        };
        let mut recent = recent.write();
        for write in
            writes.net_in(&KeyRange::everything(), Direction::Forward, Stamp::MAX, commit.0)?
        {
            let write = write?;
            if write.stamp != Entry::UNSEEN {
                recent.versions.push(write);
            }
        }
        for (space, count) in writes.killed() {
            *recent.killed.entry(space).or_default() += count;
        }
        Ok(())
    }

    /// Starts a new, empty first layer, and puts `layer` behind it. Returns every layer but the new
    /// first.
    fn push_front(&self, layer: Option<Layer>) -> Vec<Arc<Layer>> {
        let mut layers = self.layers.write();
        let older = &layers[usize::from(layers[0].is_empty())..];
        let sealed: Vec<_> = layer.map(Arc::new).into_iter().chain(older.iter().cloned()).collect();
        *layers = std::iter::once(Layer::empty()).chain(sealed.iter().cloned()).collect();
        sealed
    }

    /// The newest version of `key` in `view`, which may be a deletion.
    pub fn get(&self, key: &Key, view: View<'_>) -> Result<Option<Version>> {
        match self.unfolded(key, view, |entry| entry.to_version())? {
            None if can_be_stored(key) => {
                let txn = self.base.read()?;
                Ok(self.base.newest(&txn, key, view.snapshot)?.map(Entry::to_version))
            }
            found => Ok(found),
        }
    }

    /// Finds the last write to `key`, and returns its commit number and op. The caller's `own`
    /// writes before the given stamp come first, and are reported as [`CommitNo::MAX`]. Otherwise
    /// the newest commit counts, whether or not it is visible yet.
    pub fn last_write(
        &self,
        key: &Key,
        own: (&SharedWriteSet, Stamp),
        gaps: &mut Gaps,
    ) -> Result<Option<(CommitNo, Op)>> {
        let outline = |entry: Entry<'_>| (CommitNo(entry.stamp), entry.op);
        let found =
            self.unfolded(key, View { snapshot: CommitNo::MAX, own: Some(own) }, outline)?;
        // Read the count after searching the layers. If a fold had removed a layer before that
        // search, the count includes that fold, and so invalidates the cached gaps.
        let folds = self.folds.load(Ordering::Acquire);
        if found.is_some() || gaps.cover(key, folds) || !can_be_stored(key) {
            return Ok(found);
        }
        let txn = self.base.read()?;
        match self.base.seek(&txn, key, CommitNo::MAX)? {
            SeekResult::Found(entry) => return Ok(Some(outline(entry))),
            SeekResult::NothingBefore(next) => gaps.note(key, next, folds),
            SeekResult::Absent => {}
        }
        Ok(None)
    }

    #[inline]
    fn unfolded<T>(
        &self,
        key: &Key,
        view: View<'_>,
        take: impl Fn(Entry<'_>) -> T,
    ) -> Result<Option<T>> {
        if let Some((set, before)) = view.own
            && let Some(write) = set.read().last_write(key, before)?
        {
            return Ok(Some(take(Entry { stamp: CommitNo::MAX.0, ..write })));
        }
        for layer in self.layers().iter() {
            let found = match layer.read() {
                LayerGuard::Commits(commits) => {
                    commits.versions.newest(key, view.snapshot.0).map(&take)
                }
                LayerGuard::Transaction(commit, _) if commit > view.snapshot => None,
                LayerGuard::Transaction(commit, set) => {
                    set.net_write(key)?.map(|write| take(Entry { stamp: commit.0, ..write }))
                }
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// The databases that have anything in the base.
    pub fn folded_databases(&self) -> Result<Vec<Oid>> {
        let txn = self.base.read()?;
        let mut databases = Vec::new();
        let mut from = 0u32;
        while let Some(pair) =
            self.base.versions.get_greater_than_or_equal_to(&txn, &from.to_be_bytes()).in_base()?
        {
            let database = Space::of(crate::base::parse_version(pair)?.key).database;
            databases.push(database);
            from = database.0 + 1;
        }
        Ok(databases)
    }

    /// Every version that the base holds in a space, with its row key; newest first for each key.
    pub fn folded_versions(&self, space: Space) -> Result<Vec<(Vec<u8>, Version)>> {
        let txn = self.base.read()?;
        let entries =
            self.base.all_in(&txn, &KeyRange::with_prefix(space, &[]), Direction::Forward)?;
        entries
            .map(|entry| {
                entry.map(|entry| (entry.key[PREFIX_BYTES..].to_vec(), entry.to_version()))
            })
            .collect()
    }

    pub fn backlog(&self) -> Backlog {
        let layers = self.layers();
        let mut backlog = Backlog { layers: layers.len() - 1, ..Backlog::default() };
        for layer in layers.iter() {
            match layer.read() {
                LayerGuard::Commits(commits) => backlog.memory_bytes += commits.versions.bytes(),
                LayerGuard::Transaction(_, set) => {
                    backlog.memory_bytes += set.memory_bytes();
                    backlog.spilled_bytes += set.spilled_bytes();
                }
            }
        }
        backlog
    }

    pub fn seal(&self) -> Sealed {
        Sealed(self.push_front(None))
    }

    /// Moves `sealed` into the base, in batches. The first batch stores `high_water`, and the last
    /// stores `checkpoint`. Only one fold or clean-up may run at a time.
    pub fn fold(
        &self,
        sealed: Sealed,
        horizons: &Horizons,
        high_water: Lsn,
        checkpoint: &[u8],
    ) -> Result<()> {
        let guards: Vec<_> = sealed.0.iter().map(|layer| layer.read()).collect();
        let everything = KeyRange::everything();
        let sources = guards.iter().map(|guard| match guard {
            LayerGuard::Commits(commits) => {
                let keys = commits.versions.all_in(&everything);
                Ok(Box::new(keys.flat_map(|(_, all)| all.map(Ok))) as Source<'_>)
            }
            LayerGuard::Transaction(commit, set) => {
                set.net_in(&everything, Direction::Forward, Stamp::MAX, commit.0)
            }
        });
        let mut merge = Merge::new(sources.collect::<Result<_>>()?, Direction::Forward)?;
        let explain = |error| disk_full::explain(&self.base.path, error);
        let mut txn = self.base.write(high_water)?;
        while self.base.fold_batch(&mut txn, &mut merge, horizons).map_err(explain)? {
            txn.commit().in_base().map_err(explain)?;
            txn = self.base.write(high_water)?;
        }
        self.base.set_checkpoint(&mut txn, checkpoint)?;
        txn.commit().in_base().map_err(explain)?;
        self.folds.fetch_add(1, Ordering::AcqRel);
        let mut layers = self.layers.write();
        *layers = layers[..layers.len() - sealed.0.len()].into();
        Ok(())
    }

    /// Removes one batch of dead versions from the base. Returns whether there were any.
    /// No horizon may be past the last finished fold.
    pub fn clean_some(&self, horizons: &Horizons, high_water: Lsn) -> Result<bool> {
        for (scope, horizon) in horizons {
            let cleaned = self.base.clean_batch(*scope, *horizon, high_water);
            if cleaned.map_err(|error| disk_full::explain(&self.base.path, error))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// How many superseded versions each space of `database` still holds.
    pub fn dead_versions(&self, database: Oid) -> Result<HashMap<Space, u64>> {
        let mut counts = HashMap::new();
        for layer in self.layers().iter() {
            let mut add = |space: Space, count: u64| *counts.entry(space).or_default() += count;
            match layer.read() {
                LayerGuard::Commits(commits) => {
                    for (space, count) in &commits.killed {
                        add(*space, *count);
                    }
                }
                LayerGuard::Transaction(_, set) => {
                    for (space, count) in set.killed() {
                        add(space, count);
                    }
                }
            }
        }
        self.base.count_notes(database, &mut counts)?;
        Ok(counts)
    }

    pub fn copy_base(&self) -> Result<BaseCopy> {
        self.base.copy()
    }
}
