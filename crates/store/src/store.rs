//! The list of layers over the base: publishing commits, point reads, sealing and folding.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};
use wakeline_types::{CommitNo, Lsn, Oid, Result, disk};

use crate::base::{Base, Caching, Compaction, Fold};
use crate::budget::Budget;
use crate::gaps::Gaps;
use crate::key::PREFIX_BYTES;
use crate::layer::SortedVersions;
use crate::merge::{Merge, Source};
use crate::spill::SpillDirectory;
use crate::version::Entry;
use crate::{
    BaseCopy, Batch, DIRECTORY, Direction, Horizons, Key, KeyRange, Op, SharedWriteSet, Space,
    Stamp, Vacuum, Version, WriteSet,
};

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

/// What one space takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Its size in the base's files, and that of its versions in the layers.
    pub bytes: u64,
    /// An estimate, which can be off while a fold runs or dead versions await a merge.
    pub rows: i64,
}

/// The layers that held all unfolded commits when [`Store::seal`] was called. They hold no later
/// commit.
pub struct Sealed(Vec<Arc<Layer>>);

pub struct Store {
    pub(crate) base: Base,
    compaction: Compaction,
    budget: Arc<Budget>,
    spills: Arc<SpillDirectory>,
    /// The layers, newest first. Small commits are copied into the first layer. The others never
    /// change.
    layers: RwLock<Arc<[Arc<Layer>]>>,
    pub(crate) gaps: Gaps,
    /// How many commits have been published. Each counts once it can be read.
    pub(crate) published: AtomicU64,
}

impl Store {
    /// A budget for a store that is only looked into, and serves no client.
    pub const SMALL_BUDGET_BYTES: usize = 16 << 20;

    /// Makes an empty store. It can be opened again once it has been folded.
    pub fn create(data_directory: &Path, budget_bytes: usize) -> Result<Store> {
        disk::create_directory(&data_directory.join(DIRECTORY))?;
        let budget = Budget::new(budget_bytes);
        Ok(Store::new(data_directory, Base::empty(data_directory, budget.cache_limit()), budget))
    }

    /// Opens a store, and changes nothing. Write sets, layers and the cache share `budget_bytes`.
    pub fn open(data_directory: &Path, budget_bytes: usize) -> Result<Store> {
        let budget = Budget::new(budget_bytes);
        Ok(Store::new(data_directory, Base::open(data_directory, budget.cache_limit())?, budget))
    }

    fn new(data_directory: &Path, base: Base, budget: Arc<Budget>) -> Store {
        Store {
            base,
            compaction: Compaction::new(),
            budget,
            spills: SpillDirectory::new(&data_directory.join(DIRECTORY)).into(),
            layers: RwLock::new([Layer::empty()].into()),
            gaps: Gaps::default(),
            published: 0.into(),
        }
    }

    /// Makes what was opened durable, and removes the files that a crash left behind. Call it
    /// before the store is written to.
    pub fn recover(&self) -> Result<()> {
        self.base.remove_strays()?;
        self.spills.remove_strays()
    }

    /// The checkpoint that the last finished [`fold`](Self::fold) stored.
    pub fn checkpoint(&self) -> Arc<[u8]> {
        self.base.checkpoint()
    }

    /// The high-water mark. The base holds nothing from log beyond this position, and is consistent
    /// only once replay has reached it.
    pub fn high_water(&self) -> Lsn {
        self.base.high_water()
    }

    pub(crate) fn layers(&self) -> Arc<[Arc<Layer>]> {
        self.layers.read().clone()
    }

    /// Moves `set` to temporary files if it has outgrown its share of the budget. Call this
    /// after each write to `set`, while holding no lock.
    pub fn spill_if_large(&self, set: &SharedWriteSet) -> Result<()> {
        WriteSet::spill_if_large(set, &self.spills, &self.budget)
    }

    /// Adds a commit to the store, in bounded time. The caller must serialize this with other
    /// commits and with [`seal`](Self::seal), and must never write to `set` again.
    pub fn publish(&self, commit: CommitNo, set: &SharedWriteSet) -> Result<()> {
        let writes = set.read();
        if writes.is_large() {
            writes.release_charge();
            self.push_front(Some(Layer::Transaction(commit, set.clone())));
            self.gaps.publish_large(commit);
            self.published.fetch_add(1, Ordering::AcqRel);
            return Ok(());
        }
        let net =
            writes.net_in(&KeyRange::everything(), Direction::Forward, Stamp::MAX, commit.0)?;
        self.copy_into_first_layer(net, writes.killed())?;
        self.gaps.publish(commit, |range| writes.first_row_in(range))
    }

    /// Like [`publish`](Self::publish), for a commit that has no write set.
    pub fn publish_batch(&self, commit: CommitNo, batch: &Batch<'_>) -> Result<()> {
        self.copy_into_first_layer(batch.net(commit.0).map(Ok), batch.killed())?;
        self.gaps.publish(commit, |range| Ok(batch.first_row_in(range)))
    }

    fn copy_into_first_layer<'a>(
        &self,
        writes: impl Iterator<Item = Result<Entry<'a>>>,
        killed: impl Iterator<Item = (Space, u64)>,
    ) -> Result<()> {
        let layers = self.layers();
        let Layer::Commits(recent) = &*layers[0] else {
            unreachable!("the first layer takes commits")
        };
        let mut recent = recent.write();
        for write in writes {
            let write = write?;
            if write.stamp != Entry::UNSEEN {
                recent.versions.push(write);
            }
        }
        for (space, count) in killed {
            *recent.killed.entry(space).or_default() += count;
        }
        self.published.fetch_add(1, Ordering::AcqRel);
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
        self.newest(key, view, |entry| entry.to_version())
    }

    /// Finds the last write to `key`, and returns its commit number and op. The caller's `own`
    /// writes before the given stamp come first, and are reported as [`CommitNo::MAX`]. Otherwise
    /// the newest commit counts, whether or not it is visible yet.
    pub fn last_write(
        &self,
        key: &Key,
        own: (&SharedWriteSet, Stamp),
    ) -> Result<Option<(CommitNo, Op)>> {
        let view = View { snapshot: CommitNo::MAX, own: Some(own) };
        self.newest(key, view, |entry| (CommitNo(entry.stamp), entry.op))
    }

    #[inline]
    fn newest<T>(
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
        self.base.newest(key, view.snapshot, take)
    }

    /// Every version of every catalog object in the base, with its row key; newest first for each
    /// key.
    pub fn catalog_versions(&self) -> Result<Vec<(Vec<u8>, Version)>> {
        let mut versions = Vec::new();
        for space in self.base.catalogs() {
            versions.extend(self.folded_versions(space)?);
        }
        Ok(versions)
    }

    pub(crate) fn folded_versions(&self, space: Space) -> Result<Vec<(Vec<u8>, Version)>> {
        let mut versions = Vec::new();
        let all = KeyRange::with_prefix(space, &[]);
        let mut walk = self.base.walk(&all, Direction::Forward, Caching::Discard)?;
        while let Some(entry) = walk.current() {
            versions.push((entry.key[PREFIX_BYTES..].to_vec(), entry.to_version()));
            walk.advance()?;
        }
        Ok(versions)
    }

    /// An empty grant of memory for a query.
    pub fn grant(&self) -> crate::Grant {
        crate::Grant::new(self.budget.clone())
    }

    /// The memory that the layers may take.
    pub fn layers_limit(&self) -> usize {
        self.budget.layers_limit()
    }

    /// Measures the layers, and gives the cache what they and the write sets leave of the budget.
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
        if let Some(bytes) = self.budget.review_cache(backlog.memory_bytes) {
            self.base.limit_cache(bytes);
        }
        backlog
    }

    pub fn seal(&self) -> Sealed {
        Sealed(self.push_front(None))
    }

    /// Moves `sealed` into the base, and stores `checkpoint` with it in one durable step. The
    /// `horizons` were logged before `high_water`. Only one fold may run at a time.
    pub fn fold(
        &self,
        sealed: Sealed,
        horizons: &Horizons,
        high_water: Lsn,
        checkpoint: &[u8],
    ) -> Result<()> {
        let guards: Vec<_> = sealed.0.iter().map(|layer| layer.read()).collect();
        let mut fold =
            Fold::new(&self.base, |scope| horizons.get(&scope).copied().unwrap_or_default());
        // One shared layer is the usual case. It is in the fold's order, and so needs no merge.
        if let [LayerGuard::Commits(commits)] = &guards[..] {
            for (_, mut versions) in commits.versions.all_in(&KeyRange::everything()) {
                versions.try_for_each(|version| fold.push(version))?;
            }
        } else {
            let mut merge = Merge::new(all_versions(&guards)?, Direction::Forward)?;
            while let Some(versions) = merge.next_key()? {
                versions.sort_unstable_by_key(|version| std::cmp::Reverse(version.stamp));
                for version in versions.iter().filter(|version| version.stamp != Entry::UNSEEN) {
                    fold.push(*version)?;
                }
            }
        }
        fold.finish(high_water, checkpoint)?;
        let mut layers = self.layers.write();
        *layers = layers[..layers.len() - sealed.0.len()].into();
        Ok(())
    }

    /// Drops the retired spaces that `horizons` have passed, and lets compaction remove the dead
    /// versions that they free. They were logged before `high_water`, and none may be past the last
    /// finished fold.
    pub fn advance_horizons(&self, horizons: &Horizons, high_water: Lsn) -> Result<()> {
        self.compaction.permit(horizons, high_water);
        self.base.drop_retired(horizons, high_water)
    }

    /// Takes one step of compaction, of a bounded size. Returns false if there was nothing to do.
    /// With `vacuum` it does only what that asks for, whose horizons must have been
    /// [advanced](Self::advance_horizons) to. After an error the store is still sound.
    pub fn compact_some(&self, vacuum: Option<&Vacuum>) -> Result<bool> {
        self.compaction.step(&self.base, vacuum)
    }

    /// When a merge that failed may be tried again, if one has.
    pub fn compaction_retry(&self) -> Option<std::time::Instant> {
        self.compaction.next_retry()
    }

    /// The most runs that a lookup may have to search. It grows while compaction falls behind.
    pub fn most_runs(&self) -> usize {
        self.base.most_runs()
    }

    /// Removes the files that nothing uses any more. Returns whether a reader or a backup still
    /// holds one that will have to be removed later.
    pub fn remove_unused_files(&self) -> Result<bool> {
        self.base.remove_unused_files()
    }

    /// How many superseded versions each space of `database` still holds.
    pub fn dead_versions(&self, database: Oid) -> HashMap<Space, u64> {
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
        self.base.count_dead(database, &mut counts);
        counts
    }

    pub fn usage(&self, space: Space) -> Result<Usage> {
        let range = KeyRange::with_prefix(space, &[]);
        let layers = self.layers();
        let mut usage = self.base.usage(space);
        let mut count = |entry: Entry<'_>| {
            usage.bytes += entry.bytes() as u64;
            usage.rows += i64::from(entry.op == Op::Insert) - i64::from(entry.op == Op::Delete);
        };
        for layer in layers.iter() {
            match layer.read() {
                LayerGuard::Commits(commits) => {
                    commits.versions.all_in(&range).flat_map(|(_, all)| all).for_each(&mut count);
                }
                LayerGuard::Transaction(commit, set) => {
                    for entry in set.net_in(&range, Direction::Forward, Stamp::MAX, commit.0)? {
                        Some(entry?).filter(|it| it.stamp != Entry::UNSEEN).map(&mut count);
                    }
                }
            }
        }
        Ok(usage)
    }

    pub fn copy_base(&self) -> BaseCopy {
        self.base.copy()
    }
}

/// One source for each of `layers`, with every version that it holds.
fn all_versions<'a>(layers: &'a [LayerGuard<'_>]) -> Result<Vec<Source<'a>>> {
    let everything = KeyRange::everything();
    let sources = layers.iter().map(|layer| match layer {
        LayerGuard::Commits(commits) => {
            let keys = commits.versions.all_in(&everything);
            Ok(Box::new(keys.flat_map(|(_, all)| all.map(Ok))) as Source<'_>)
        }
        LayerGuard::Transaction(commit, set) => {
            set.verify_spills()?;
            set.net_in(&everything, Direction::Forward, Stamp::MAX, commit.0)
        }
    });
    sources.collect()
}
