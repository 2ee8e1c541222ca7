//! The data files of the base: their names, reading their blocks through the cache, and removing
//! each once nothing refers to it.
//!
//! Files are read with `pread` and never mapped, so that a file which is cut short, or a disk which
//! fails, gives an error and not a signal.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use wakeline_types::checksum::crc32c_append;
use wakeline_types::disk::{Disk, OpenFile, OsDisk};
use wakeline_types::{Error, IoContext, Result};

use super::block::{self, Block, BlockRef, Position};
use super::extent::{Extent, FoundLeaf};
use crate::DIRECTORY;
use crate::version::Entry;

/// The most data files that are kept open. A store can have far more files than a process may open.
const OPEN_FILES: usize = 256;
/// The cache sizes its tables and shards for this many blocks. It holds any number.
const EXPECTED_BLOCKS: usize = 16 << 10;
/// A leaf is hot once it has been read this often. Its count is dropped if other leaves that share its
/// counter are read this often first. An update alone reads its leaf twice.
const HOT_READS: u8 = 4;
const READ_COUNTERS: usize = 2048;
const KEPT_ROOT_BYTES: u32 = 2 << 10;
/// A section is cached with its leaves if they are stored in this much, and so cost little more to read.
const CARRIED_LEAVES_BYTES: u32 = 128 << 10;
/// A leaf up to this size can be searched on the stack.
const STACK_BYTES: usize = 5 << 10;

/// The number in a data file's name. It is never used again while the store is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct FileNo(pub u64);

impl FileNo {
    pub fn name(self) -> String {
        format!("{:010}.rows", self.0)
    }

    pub fn from_name(name: &str) -> Option<FileNo> {
        name.strip_suffix(".rows")?.parse().ok().map(FileNo)
    }

    /// The path relative to the data directory.
    pub fn path(self) -> String {
        format!("{DIRECTORY}/{}", self.name())
    }

    pub fn damaged(self, why: impl Display) -> Error {
        crate::damaged(&self.path(), why)
    }
}

/// The length and the checksum of a whole file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FileSum {
    pub bytes: u64,
    pub checksum: u32,
}

impl FileSum {
    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.checksum = crc32c_append(self.checksum, bytes);
    }
}

/// A reference to a data file, which keeps it from being removed.
pub(super) struct DataFile {
    pub number: FileNo,
    /// It is set when the file has been synced, which is before any manifest lists the file.
    sum: OnceLock<FileSum>,
}

impl DataFile {
    pub fn finished(number: FileNo, sum: FileSum) -> Arc<DataFile> {
        Arc::new(DataFile { number, sum: sum.into() })
    }

    pub fn finish(&self, sum: FileSum) {
        self.sum.set(sum).expect("a file is finished once");
    }

    pub fn sum(&self) -> FileSum {
        *self.sum.get().expect("only finished files are listed")
    }
}

/// Whether a block that is read from its file is kept in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caching {
    Keep,
    /// Caching a leaf costs more than reading it from the kernel's cache again. So it is kept only
    /// if it has lately been read several times.
    KeepIfHot,
    /// For long scans and compaction, which would push out blocks that are read again.
    Discard,
}

/// A block's file, and its offset in that file.
type Address = (FileNo, u64);

#[derive(Clone)]
struct BlockMemory;

impl Weighter<Address, Arc<Block>> for BlockMemory {
    fn weight(&self, _: &Address, block: &Arc<Block>) -> u64 {
        block.memory_bytes() as u64
    }
}

struct Registry {
    /// One reference to each file that exists. A file with no other reference can be removed.
    files: BTreeMap<FileNo, Arc<DataFile>>,
    next: FileNo,
}

pub(super) struct Files {
    directory: PathBuf,
    registry: Mutex<Registry>,
    open: Cache<FileNo, Arc<File>>,
    blocks: Cache<Address, Arc<Block>, BlockMemory>,
    /// For the leaves that were last read and not kept: two bytes of a hash of the address, the number of
    /// its reads, and the number of other leaves' reads that have met this counter since.
    recently_read: Box<[AtomicU32; READ_COUNTERS]>,
}

impl Files {
    /// `directory` is the store's own. New files are numbered from `next`.
    pub fn new(
        directory: PathBuf,
        listed: BTreeMap<FileNo, Arc<DataFile>>,
        next: FileNo,
        cache_bytes: usize,
    ) -> Files {
        Files {
            directory,
            registry: Mutex::new(Registry { files: listed, next }),
            open: Cache::new(OPEN_FILES),
            blocks: Cache::with_weighter(EXPECTED_BLOCKS, cache_bytes as u64, BlockMemory),
            recently_read: Box::new([const { AtomicU32::new(0) }; _]),
        }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn next_number(&self) -> FileNo {
        self.registry.lock().next
    }

    pub fn count(&self) -> usize {
        self.registry.lock().files.len()
    }

    pub fn is_known(&self, number: FileNo) -> bool {
        self.registry.lock().files.contains_key(&number)
    }

    pub fn limit_cache(&self, bytes: usize) {
        self.blocks.set_capacity(bytes as u64);
    }

    pub fn create(&self) -> Result<(Arc<DataFile>, OpenFile)> {
        let file = {
            let Registry { files, next } = &mut *self.registry.lock();
            let file = Arc::new(DataFile { number: *next, sum: OnceLock::new() });
            files.insert(*next, file.clone());
            next.0 += 1;
            file
        };
        let open = OsDisk.create(&self.directory.join(file.number.name()))?;
        Ok((file, open))
    }

    /// Removes the files that nothing refers to. The directory is not synced, because the next
    /// start removes any file that a crash brings back.
    pub fn remove_unused(&self) -> Result<()> {
        let is_unused = |_: &FileNo, file: &mut Arc<DataFile>| Arc::strong_count(file) == 1;
        let unused: Vec<_> = self.registry.lock().files.extract_if(.., is_unused).collect();
        if !unused.is_empty() {
            // Their blocks would otherwise stay until the cache was full.
            self.blocks
                .retain(|(file, _), _| unused.binary_search_by_key(file, |it| it.0).is_err());
        }
        let mut outcome = Ok(());
        for (number, file) in unused {
            self.open.remove(&number);
            let path = self.directory.join(number.name());
            // A file whose creation failed does not exist.
            if path.exists()
                && let Err(cause) = OsDisk.remove(&path)
            {
                self.registry.lock().files.insert(number, file);
                outcome = Err(cause);
            }
        }
        outcome
    }

    /// Fails unless the file exists, and has the length that the manifest gives.
    pub fn require_whole(&self, file: &DataFile) -> Result<()> {
        let path = self.directory.join(file.number.name());
        let (found, wanted) = (found(path.metadata(), file.number, &path)?.len(), file.sum().bytes);
        if found != wanted {
            return Err(file
                .number
                .damaged(format_args!("it has {found} bytes instead of {wanted}")));
        }
        Ok(())
    }

    /// Fills `buffer` from a file. The caller verifies what was read.
    pub fn read(&self, file: &DataFile, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let path = || self.directory.join(file.number.name());
        let open = self.open.get_or_insert_with(&file.number, || {
            found(File::open(path()), file.number, &path()).map(Arc::new)
        })?;
        open.read_exact_at(buffer, offset).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => file.number.damaged("it has been cut short"),
            _ => Error::io("read file", &path(), &cause),
        })
    }

    /// Counts a read of a leaf, and returns whether it has lately been read often. Threads that race
    /// here only lose a count.
    fn is_hot(&self, (file, offset): Address) -> bool {
        let hash = ((file.0 << 32 ^ offset).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32;
        let counter = &self.recently_read[hash as usize % READ_COUNTERS];
        let [.., low, high] = hash.to_le_bytes();
        let counted = match counter.load(Ordering::Relaxed).to_le_bytes() {
            [a, b, reads, rivals] if [a, b] == [low, high] => [a, b, reads + 1, rivals],
            // A leaf keeps its counter for a while, or two hot leaves that share one would never be kept.
            [a, b, reads, rivals] if reads > 0 && rivals + 1 < HOT_READS => {
                [a, b, reads, rivals + 1]
            }
            _ => [low, high, 1, 0],
        };
        let is_hot = counted[2] == HOT_READS;
        counter.store(if is_hot { 0 } else { u32::from_le_bytes(counted) }, Ordering::Relaxed);
        is_hot
    }

    /// The root of an extent. Every lookup needs it, so one of the usual size stays with the extent.
    #[inline]
    pub fn root<'e>(&self, extent: &'e Extent) -> Result<Cow<'e, Arc<Block>>> {
        let root = extent.summary.root;
        if let Some(kept) = extent.root.get() {
            return Ok(Cow::Borrowed(kept));
        }
        if root.plain_bytes > KEPT_ROOT_BYTES {
            return self.block(extent, root, Caching::Keep).map(Cow::Owned);
        }
        let read = self.read_block(extent, root, Caching::Discard)?;
        Ok(Cow::Borrowed(extent.root.get_or_init(|| read)))
    }

    #[inline]
    pub fn block(&self, extent: &Extent, block: BlockRef, caching: Caching) -> Result<Arc<Block>> {
        let address = address_of(extent, block);
        self.blocks.get(&address).map_or_else(|| self.read_block(extent, block, caching), Ok)
    }

    /// The section for a lookup. While half of the cache is free, it may carry its leaves, which spares
    /// each later lookup a read.
    #[inline]
    pub fn section(&self, extent: &Extent, section: BlockRef) -> Result<Arc<Block>> {
        let address = address_of(extent, section);
        if let Some(cached) = self.blocks.get(&address) {
            return Ok(cached);
        }
        let mut parsed = self.parse_block(extent, section)?;
        let first = parsed.child(0)?;
        let length = section.offset.saturating_sub(first.offset);
        if length <= CARRIED_LEAVES_BYTES && self.blocks.weight() < self.blocks.capacity() / 2 {
            parsed.leaves = vec![0; length as usize];
            self.read(&extent.file, address_of(extent, first).1, &mut parsed.leaves)?;
        }
        let parsed = Arc::new(parsed);
        self.blocks.insert(address, parsed.clone());
        Ok(parsed)
    }

    fn read_block(&self, extent: &Extent, block: BlockRef, caching: Caching) -> Result<Arc<Block>> {
        let address = address_of(extent, block);
        let parsed = Arc::new(self.parse_block(extent, block)?);
        if caching == Caching::Keep || caching == Caching::KeepIfHot && self.is_hot(address) {
            self.blocks.insert(address, parsed.clone());
        }
        Ok(parsed)
    }

    fn parse_block(&self, extent: &Extent, block: BlockRef) -> Result<Block> {
        let address = address_of(extent, block);
        let mut stored = vec![0; block.stored_bytes as usize];
        let mut plain = vec![0; if block.is_compressed() { block.plain_bytes as usize } else { 0 }];
        self.read(&extent.file, address.1, &mut stored)?;
        let parsed = (block.load(&stored, &mut plain))
            .and_then(|()| Block::parse(if block.is_compressed() { plain } else { stored }));
        parsed.map_err(|cause| damaged_block(address, &cause))
    }

    /// Passes the first version of a key at or after `target` in a leaf to `take`.
    pub fn search_leaf<T>(
        &self,
        found: &FoundLeaf<'_>,
        target: Position<'_>,
        take: impl Fn(Entry<'_>) -> T,
    ) -> Result<Option<T>> {
        let FoundLeaf { extent, leaf, .. } = *found;
        let address = address_of(extent, leaf);
        let fits_on_stack = leaf.plain_bytes as usize <= STACK_BYTES;
        let search_stored = |stored: &[u8]| {
            let plain = &mut [0; STACK_BYTES][..leaf.plain_bytes as usize];
            let found = leaf.load(stored, plain).and_then(|()| {
                block::search(if leaf.is_compressed() { plain } else { stored }, target)
            });
            Ok(found.map_err(|cause| damaged_block(address, &cause))?.map(&take))
        };
        let parsed = match self.blocks.get(&address) {
            Some(cached) => cached,
            None if self.is_hot(address) => self.read_block(extent, leaf, Caching::Keep)?,
            None if !fits_on_stack => self.read_block(extent, leaf, Caching::Discard)?,
            None if let Some(stored) = found.carried() => return search_stored(stored),
            None => {
                let stored = &mut [0; STACK_BYTES][..leaf.stored_bytes as usize];
                self.read(&extent.file, address.1, stored)?;
                return search_stored(stored);
            }
        };
        let found = Some(parsed.seek(target)).filter(|index| *index < parsed.len());
        Ok(found.map(|index| parsed.entry(index)).filter(|entry| entry.key == target.0).map(take))
    }
}

fn address_of(extent: &Extent, block: BlockRef) -> Address {
    (extent.file.number, extent.offset + u64::from(block.offset))
}

fn damaged_block((file, offset): Address, cause: &Error) -> Error {
    file.damaged(format_args!("in the block at byte {offset}, {}", cause.message))
}

/// A listed file that is missing is damage to the store, and not a mistake of the caller's.
fn found<T>(outcome: std::io::Result<T>, number: FileNo, path: &Path) -> Result<T> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Err(number.damaged("it is missing")),
        outcome => outcome.on("open file", path),
    }
}
