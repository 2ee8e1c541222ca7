//! The base: everything up to the last checkpoint, in immutable files. It is a log-structured merge
//! tree for each space. A fold adds a run to each space that it touches, and compaction merges
//! runs, which is also how dead versions go.

mod block;
mod check;
mod compaction;
mod copy;
mod cursor;
mod estimate;
mod extent;
mod files;
mod fold;
mod job;
mod manifest;
mod output;
mod policy;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use wakeline_types::disk::{self, Disk, OsDisk};
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{CommitNo, Lsn, Oid, Result};

pub(crate) use self::check::check;
pub(crate) use self::compaction::Compaction;
pub use self::compaction::Vacuum;
pub use self::copy::{BaseCopy, FileCopy};
use self::cursor::{RunMerge, Walk};
use self::extent::{Lookup, Run};
pub(crate) use self::files::Caching;
use self::files::{FileNo, Files};
pub(crate) use self::fold::Fold;
use self::manifest::{Manifest, extents_of};
use crate::version::Entry;
use crate::{DIRECTORY, Direction, Horizons, KeyRange, MANIFEST_FILE, Space};

pub(crate) struct Base {
    files: Arc<Files>,
    /// The manifest that is durable. A reader keeps its copy, and so its files, while it reads.
    current: RwLock<Arc<Manifest>>,
    /// The lock is held while the manifest's file is replaced. It guards the manifests whose writes
    /// failed: any of them may be the one on the disk, so their files must stay.
    uncertain: RankedMutex<Vec<Arc<Manifest>>>,
    manifest_path: std::path::PathBuf,
}

impl Base {
    /// Makes a base with nothing in it. It has no manifest on the disk until its first fold.
    pub fn empty(data_directory: &Path, cache_bytes: usize) -> Base {
        Base::new(data_directory, (Manifest::default(), FileNo(1)), cache_bytes)
    }

    /// Reads the manifest, and sees that its files are there. It changes nothing.
    pub fn open(data_directory: &Path, cache_bytes: usize) -> Result<Base> {
        let base = Base::new(data_directory, Manifest::read(data_directory)?, cache_bytes);
        base.manifest().files().values().try_for_each(|file| base.files.require_whole(file))?;
        Ok(base)
    }

    fn new(
        data_directory: &Path,
        (manifest, next): (Manifest, FileNo),
        cache_bytes: usize,
    ) -> Base {
        let files = Files::new(data_directory.join(DIRECTORY), manifest.files(), next, cache_bytes);
        Base {
            files: Arc::new(files),
            current: RwLock::new(Arc::new(manifest)),
            uncertain: RankedMutex::new(LockRank::Manifest, Vec::new()),
            manifest_path: data_directory.join(MANIFEST_FILE),
        }
    }

    /// The high-water mark of a directory's manifest, if it has one that can be read.
    pub fn stored_high_water(data_directory: &Path) -> Option<Lsn> {
        Manifest::read(data_directory).ok().map(|(manifest, _)| manifest.high_water)
    }

    /// Removes the data files that a crash left behind. Call it before anything is written.
    pub fn remove_strays(&self) -> Result<()> {
        let directory = self.files.directory();
        // A killed process may have renamed the manifest into place and not synced that. A power
        // loss could then bring back the older manifest, which needs some of these files.
        OsDisk.sync_directory(directory)?;
        for name in disk::list_directory(directory)? {
            if FileNo::from_name(&name).is_some_and(|number| !self.files.is_known(number)) {
                OsDisk.remove(&directory.join(name))?;
            }
        }
        Ok(())
    }

    fn manifest(&self) -> Arc<Manifest> {
        self.current.read().clone()
    }

    /// Changes the manifest durably, and raises its high-water mark. Every change comes through
    /// here, so the base never reflects log beyond its mark.
    fn change(&self, high_water: Lsn, edit: impl FnOnce(&mut Manifest)) -> Result<()> {
        let mut uncertain = self.uncertain.lock();
        let mut next = Manifest::clone(&self.manifest());
        edit(&mut next);
        next.high_water = next.high_water.max(high_water);
        let next = Arc::new(next);
        uncertain.push(next.clone());
        OsDisk.replace(&self.manifest_path, &next.encode(self.files.next_number()))?;
        uncertain.clear();
        let previous = std::mem::replace(&mut *self.current.write(), next);
        drop(previous);
        Ok(())
    }

    pub fn checkpoint(&self) -> Arc<[u8]> {
        self.manifest().checkpoint.clone()
    }

    pub fn high_water(&self) -> Lsn {
        self.manifest().high_water
    }

    pub fn limit_cache(&self, bytes: usize) {
        self.files.limit_cache(bytes);
    }

    /// Passes the newest version of `key` up to a commit to `take`.
    pub fn newest<T>(
        &self,
        key: &[u8],
        up_to: CommitNo,
        take: impl Fn(Entry<'_>) -> T,
    ) -> Result<Option<T>> {
        Lookup::new(&self.files, key, up_to).find(self.manifest().runs(Space::of(key)), take)
    }

    /// Whether all that is stored of the space of `key` sorts before `key`.
    pub fn ends_before(&self, key: &[u8]) -> bool {
        let ends_before = |run: &Run| run.last().is_none_or(|it| *it.summary.last_key < *key);
        self.manifest().runs(Space::of(key)).iter().all(ends_before)
    }

    /// Begins a walk over the versions in `range`. The versions of a key come newest first going
    /// forward, and oldest first going backward.
    pub fn walk(
        &self,
        range: &KeyRange,
        direction: Direction,
        caching: Caching,
    ) -> Result<Walk<'_>> {
        let manifest = self.manifest();
        let runs = if range.is_empty() { &[] } else { manifest.runs(Space::of(&range.start)) };
        let merge = RunMerge::new(&self.files, runs, range.clone(), direction, caching)?;
        Ok(Walk { files: &self.files, merge })
    }

    /// The catalog space of each database that has one.
    pub fn catalogs(&self) -> Vec<Space> {
        let manifest = self.manifest();
        manifest.spaces.keys().copied().filter(|it| *it == Space::catalog(it.database)).collect()
    }

    /// Adds the number of dead versions in each space of `database` to `counts`.
    pub fn count_dead(&self, database: Oid, counts: &mut HashMap<Space, u64>) {
        let manifest = self.manifest();
        for (space, runs) in manifest.spaces.iter().filter(|(it, _)| it.database == database) {
            let dead: u64 = extents_of(runs).map(|extent| extent.summary.garbage.versions).sum();
            if dead > 0 {
                *counts.entry(*space).or_default() += dead;
            }
        }
    }

    pub fn usage(&self, space: Space) -> crate::Usage {
        let manifest = self.manifest();
        let mut usage = crate::Usage::default();
        for summary in extents_of(manifest.runs(space)).map(|extent| &extent.summary) {
            usage.bytes += summary.stored_bytes();
            usage.rows += summary.versions as i64 - summary.garbage.versions as i64;
        }
        usage
    }

    /// Drops the retired spaces that `horizons` have passed. `horizons` were logged before
    /// `high_water`.
    pub fn drop_retired(&self, horizons: &Horizons, high_water: Lsn) -> Result<()> {
        let is_due = |retirement: &manifest::Retirement| {
            let scope = Space::whole(retirement.space.database).scope();
            horizons.get(&scope).is_some_and(|horizon| *horizon >= retirement.commit)
        };
        if !self.manifest().retirements.iter().any(is_due) {
            return Ok(());
        }
        self.change(high_water, |Manifest { retirements, spaces, .. }| {
            for retired in retirements.extract_if(.., |it| is_due(it)).map(|it| it.space) {
                if retired == Space::whole(retired.database) {
                    spaces.retain(|space, _| space.database != retired.database);
                } else {
                    spaces.remove(&retired);
                }
            }
        })
    }

    /// Removes the files that nothing uses any more. Returns whether a reader, a backup or an
    /// unfinished compaction still holds a file that the manifest does not list.
    pub fn remove_unused_files(&self) -> Result<bool> {
        self.files.remove_unused()?;
        let listed: BTreeMap<_, _> = self.manifest().files();
        Ok(self.files.count() > listed.len())
    }

    /// The most runs that a lookup may have to search.
    pub fn most_runs(&self) -> usize {
        self.manifest().spaces.values().map(|runs| runs.len()).max().unwrap_or(0)
    }
}
