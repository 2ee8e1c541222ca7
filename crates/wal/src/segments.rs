//! The files of `pg_wal/`: making, mapping, recycling and removing segments.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use memmap2::Mmap;
use rustix::fs::{FallocateFlags, fallocate};
use wakeline_timeline::{History, SegmentName, SegmentNo, SegmentSize, history_file_name};
use wakeline_types::disk::{self, OpenFile, SharedDisk, Space};
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, IoContext, Lsn, Result, SqlState, SystemId, TimelineId};

use crate::LogArchive;

/// The log's directory inside a data directory. `pg_basebackup` requires this name.
pub const DIRECTORY: &str = "pg_wal";

/// How much old log is recycled as future segments. The amount is small, because recovery has to
/// search these files.
const SPARE_BYTES: u64 = 64 << 20;
/// The prefix of a file that is still being created. Opening the log removes such files.
pub const STAGING_PREFIX: &str = "staged.";

/// How the disk space of a new segment is allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fill {
    /// Write zeros. This is slow, but later syncs need not touch the file system's journal.
    Zeros,
    /// Reserve the space with `fallocate`, or write zeros if that fails.
    Reserved,
}

pub struct Segments {
    pub(crate) disk: SharedDisk,
    directory: PathBuf,
    system: SystemId,
    size: SegmentSize,
    /// A copy of the history's timeline, which can be read without taking a lock.
    timeline: AtomicU32,
    /// Counts the forks and cuts. Either can give a segment another file, so readers map it again.
    generation: AtomicU32,
    /// This lock is also held while a file is renamed to a segment's name, so that no rename
    /// replaces a segment that is in use.
    registry: Mutex<Registry>,
    /// Held throughout `remove_before`, so that two calls cannot try to recycle the same file.
    removing: Mutex<()>,
    pub(crate) archive: OnceLock<Box<dyn LogArchive>>,
}

struct Registry {
    history: Arc<History>,
    oldest: SegmentNo,
    maps: HashMap<SegmentName, Weak<Mmap>>,
}

impl Segments {
    /// Opens the log of `data_directory` on the newest timeline that has a history file there.
    pub fn open(
        disk: SharedDisk,
        data_directory: &Path,
        system: SystemId,
        size: SegmentSize,
    ) -> Result<Arc<Segments>> {
        let directory = data_directory.join(DIRECTORY);
        disk::create_directory(&directory)?;
        let names = disk::list_directory(&directory)?;
        for staged in names.iter().filter(|name| name.starts_with(STAGING_PREFIX)) {
            disk.remove(&directory.join(staged))?;
        }
        let history = match names.iter().filter_map(|name| History::timeline_of_file(name)).max() {
            Some(timeline) => {
                let path = directory.join(history_file_name(timeline));
                History::parse(timeline, &fs::read_to_string(&path).on("read file", &path)?)?
            }
            None => History::first(),
        };
        let present = names.iter().filter_map(|name| size.parse_file_name(name));
        let oldest = present.map(|name| name.segment).min().unwrap_or(SegmentNo::FIRST);
        let timeline = AtomicU32::new(history.timeline().0);
        let registry =
            Mutex::new(Registry { history: Arc::new(history), oldest, maps: HashMap::new() });
        let segments = Segments {
            disk,
            directory,
            system,
            size,
            timeline,
            generation: 0.into(),
            registry,
            removing: Mutex::new(()),
            archive: OnceLock::new(),
        };
        segments.mark_partial()?;
        Ok(Arc::new(segments))
    }

    /// Lets readers turn to `archive` for the segments that have been removed. It can be set only once.
    pub fn set_archive(&self, archive: Box<dyn LogArchive>) {
        drop(self.archive.set(archive));
    }

    pub fn system(&self) -> SystemId {
        self.system
    }

    pub fn size(&self) -> SegmentSize {
        self.size
    }

    pub fn timeline(&self) -> TimelineId {
        TimelineId(self.timeline.load(Ordering::Acquire))
    }

    /// The current timeline history. Read a log position first and the history second: a fork is
    /// recorded here before any log is written beyond it, so the history then covers the position.
    pub fn history(&self) -> Arc<History> {
        self.registry.lock().history.clone()
    }

    pub(crate) fn generation(&self) -> u32 {
        self.generation.load(Ordering::Acquire)
    }

    pub(crate) fn set_history(&self, history: History) {
        self.publish(&mut self.registry.lock(), history);
    }

    fn publish(&self, registry: &mut Registry, history: History) {
        self.timeline.store(history.timeline().0, Ordering::Release);
        self.generation.fetch_add(1, Ordering::AcqRel);
        registry.history = Arc::new(history);
    }

    /// Cuts the files at `position`. No segment is mapped or removed meanwhile.
    pub(crate) fn cut(&self, kept: History, position: Lsn) -> Result<()> {
        let _removing = self.removing.lock();
        let mut registry = self.registry.lock();
        let data_directory = self.directory.parent().expect("the log is in a data directory");
        crate::cut(&*self.disk, data_directory, self.size, &kept, position)?;
        // A name that was mapped may now belong to another file.
        let last = self.size.segment_of(position);
        registry.maps.retain(|name, _| name.segment < last);
        self.publish(&mut registry, kept);
        Ok(())
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The start of the oldest segment that is retained.
    pub fn oldest(&self) -> Lsn {
        self.size.start_of(self.registry.lock().oldest)
    }

    /// Makes the segment that holds `end` the oldest, if no file exists for it or for an earlier
    /// segment. A log that ends on a segment boundary may have no file at all, or only recycled
    /// files beyond its end.
    pub(crate) fn begin_no_later_than(&self, end: Lsn) -> Result<()> {
        let last = self.size.segment_of(end);
        if self.all_files()?.first().is_none_or(|first| first.segment > last) {
            self.registry.lock().oldest = last;
        }
        Ok(())
    }

    pub fn space(&self) -> Result<Space> {
        self.disk.space(&self.directory)
    }

    /// The name of the file that holds `position`.
    pub fn file_name(&self, position: Lsn) -> String {
        self.size.file_name(self.name(self.size.segment_of(position)))
    }

    /// The text of a timeline's history file.
    pub fn read_history(&self, timeline: TimelineId) -> Result<String> {
        let path = self.directory.join(history_file_name(timeline));
        fs::read_to_string(&path).on("open file", &path)
    }

    fn name(&self, segment: SegmentNo) -> SegmentName {
        self.history().file_of(segment, self.size)
    }

    pub(crate) fn path_of(&self, name: SegmentName) -> PathBuf {
        self.directory.join(self.size.file_name(name))
    }

    pub(crate) fn path(&self, segment: SegmentNo) -> PathBuf {
        self.path_of(self.name(segment))
    }

    /// The segments on disk that belong to this history, in order.
    pub(crate) fn present(&self) -> Result<Vec<SegmentNo>> {
        let ours = self.all_files()?.into_iter().filter(|name| *name == self.name(name.segment));
        Ok(ours.map(|name| name.segment).collect())
    }

    pub(crate) fn all_files(&self) -> Result<Vec<SegmentName>> {
        let names = disk::list_directory(&self.directory)?;
        let mut files: Vec<_> =
            names.iter().filter_map(|name| self.size.parse_file_name(name)).collect();
        files.sort_by_key(|name| name.segment);
        Ok(files)
    }

    pub(crate) fn map(&self, segment: SegmentNo) -> Result<Arc<Mmap>> {
        // Hold the lock throughout, so that the file cannot be recycled between the check of
        // `oldest` and the mapping.
        let mut registry = self.registry.lock();
        let name = registry.history.file_of(segment, self.size);
        let path = self.path_of(name);
        if segment < registry.oldest {
            let file = self.size.file_name(name);
            let message = format!("requested WAL segment {file} has already been removed");
            return Err(Error::new(SqlState::UNDEFINED_FILE, message)
                .hint("A replication slot, or wal_keep_size, keeps the log that a reader needs."));
        }
        if let Some(map) = registry.maps.get(&name).and_then(Weak::upgrade) {
            return Ok(map);
        }
        let map = {
            let file = File::open(&path).on("open file", &path)?;
            Arc::new(disk::map_file(&file, &path)?)
        };
        self.check_length(&path, map.len() as u64)?;
        registry.maps.retain(|_, map| map.strong_count() > 0);
        registry.maps.insert(name, Arc::downgrade(&map));
        Ok(map)
    }

    fn check_length(&self, path: &Path, length: u64) -> Result<()> {
        if length == self.size.bytes() {
            return Ok(());
        }
        let path = path.display();
        let wanted = self.size.bytes();
        Err(Error::corrupt(format!("log file \"{path}\" has {length} bytes instead of {wanted}"))
            .hint("Restore the file from a backup or from a standby."))
    }

    /// Opens a segment for writing, and creates its file first if there is none.
    pub(crate) fn open_for_writing(&self, segment: SegmentNo) -> Result<OpenFile> {
        self.prepare(segment, Fill::Reserved)?;
        // Another thread may have created or recycled the file, and not yet synced the directory.
        self.disk.sync_directory(&self.directory)?;
        let open = self.disk.open(&self.path(segment))?;
        self.check_length(&open.path, open.file.metadata().on("measure", &open.path)?.len())?;
        Ok(open)
    }

    /// Makes the first segment of a new log.
    pub fn create_first(&self) -> Result<Lsn> {
        self.prepare(SegmentNo::FIRST, Fill::Zeros)?;
        self.disk.sync_directory(&self.directory)?;
        Ok(self.size.start_of(SegmentNo::FIRST))
    }

    /// Creates a full-size file for `segment`, unless the file exists.
    pub(crate) fn prepare(&self, segment: SegmentNo, fill: Fill) -> Result<()> {
        if self.path(segment).exists() {
            return Ok(());
        }
        let staged = self.directory.join(format!("{STAGING_PREFIX}{fill:?}"));
        let file = self.disk.create(&staged)?;
        let named = self.fill(&file, fill).and_then(|()| self.adopt(&staged, segment));
        if !matches!(named, Ok(true)) {
            self.disk.remove(&staged)?;
        }
        named.map(drop)
    }

    pub(crate) fn fill(&self, open: &OpenFile, fill: Fill) -> Result<()> {
        let reserve = || match wakeline_types::world::simulated() {
            // A simulated disk decides for itself when it is full, so real pages would only cost time.
            Some(_) => open.file.set_len(self.size.bytes()).is_ok(),
            None => fallocate(&open.file, FallocateFlags::empty(), 0, self.size.bytes()).is_ok(),
        };
        let reserved = fill == Fill::Reserved && reserve();
        if !reserved {
            let zeros = vec![0; 64 << 10];
            for offset in (0..self.size.bytes()).step_by(zeros.len()) {
                self.disk.write(open, offset, &zeros)?;
            }
        }
        self.disk.sync(open)
    }

    /// Renames `file` to the name of `segment`, unless that segment already has a file or is no
    /// longer retained. Returns whether the file was renamed.
    fn adopt(&self, file: &Path, segment: SegmentNo) -> Result<bool> {
        let registry = self.registry.lock();
        let path = self.path_of(registry.history.file_of(segment, self.size));
        let vacant = segment >= registry.oldest && !path.exists();
        if vacant {
            self.disk.rename(file, &path)?;
        }
        Ok(vacant)
    }

    /// Removes every segment that ends at or before `keep_from`. If `recycle_after` gives the end
    /// of the log, a few of the files are instead recycled as the segments that follow it.
    pub fn remove_before(&self, keep_from: Lsn, recycle_after: Option<Lsn>) -> Result<()> {
        let _removing = self.removing.lock();
        let keep = self.size.segment_of(keep_from);
        let mapped: Vec<SegmentName> = {
            let mut registry = self.registry.lock();
            if keep <= registry.oldest {
                return Ok(());
            }
            registry.oldest = keep;
            let live = registry.maps.iter().filter(|(_, map)| map.strong_count() > 0);
            live.map(|(name, _)| *name).collect()
        };
        let spares = SPARE_BYTES.div_ceil(self.size.bytes()).min(16);
        let mut future = recycle_after.into_iter().flat_map(|end| {
            let current = self.size.segment_of(end).0;
            (1..=spares).map(move |ahead| SegmentNo(current + ahead))
        });
        for name in self.all_files()?.into_iter().filter(|name| name.segment < keep) {
            let path = self.path_of(name);
            let mut recycled = false;
            while !recycled
                && !mapped.contains(&name)
                && let Some(segment) = future.next()
            {
                recycled = self.adopt(&path, segment)?;
            }
            if !recycled {
                self.disk.remove(&path)?;
            }
            // Sync after each file. Otherwise a power loss could bring this file back but not the
            // next one, and leave a hole in the log.
            self.disk.sync_directory(&self.directory)?;
        }
        for (name, file) in self.partial_files()? {
            if name.segment < keep {
                self.disk.remove(&self.directory.join(file))?;
            }
        }
        self.disk.sync_directory(&self.directory)
    }
}
