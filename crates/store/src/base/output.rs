//! Writes new runs: leaves out the versions that no snapshot can read, and puts the extents into
//! files.

use std::sync::Arc;

use wakeline_types::disk::{Disk, OpenFile, OsDisk};
use wakeline_types::{CommitNo, Result, world};

use super::extent::{self, Extent, ExtentBuilder, LARGE_BYTES, Lookup, Run, Summary};
use super::files::{DataFile, FileSum, Files};
use super::manifest::extents_of;
use crate::Op;
use crate::version::Entry;

/// An extent of at least this size gets a file of its own, so that its room comes back as soon as
/// it is unused. Smaller ones share a file, so that a fold of a thousand tables needs one sync.
const OWN_FILE_BYTES: usize = if cfg!(test) { 512 } else { 512 << 10 };

struct NewFile {
    file: Arc<DataFile>,
    open: OpenFile,
    sum: FileSum,
}

impl NewFile {
    fn create(files: &Files) -> Result<NewFile> {
        let (file, open) = files.create()?;
        Ok(NewFile { file, open, sum: FileSum::default() })
    }

    fn append(&mut self, bytes: &[u8], summary: Summary) -> Result<Arc<Extent>> {
        let offset = self.sum.bytes;
        OsDisk.write(&self.open, offset, bytes)?;
        self.sum.add(bytes);
        Ok(Extent::new(self.file.clone(), offset, summary))
    }

    fn finish(self) -> Result<()> {
        OsDisk.sync(&self.open)?;
        self.file.finish(self.sum);
        Ok(())
    }
}

/// The files of one fold, or of one step of compaction. The extents in them must not be listed in a
/// manifest before [`finish`](Self::finish) has succeeded.
pub(super) struct Output<'a> {
    files: &'a Files,
    shared: Option<NewFile>,
    has_created: bool,
}

impl<'a> Output<'a> {
    pub fn new(files: &'a Files) -> Output<'a> {
        Output { files, shared: None, has_created: false }
    }

    fn store(&mut self, bytes: &[u8], summary: Summary) -> Result<Arc<Extent>> {
        self.has_created = true;
        let is_small = bytes.len() < world::threshold(OWN_FILE_BYTES);
        let shared = self.shared.take_if(|_| is_small);
        let mut file = shared.map_or_else(|| NewFile::create(self.files), Ok)?;
        let extent = file.append(bytes, summary)?;
        if is_small && file.sum.bytes < extent::full_bytes() {
            self.shared = Some(file);
        } else {
            file.finish()?;
        }
        Ok(extent)
    }

    /// Makes the files and their names durable.
    pub fn finish(self) -> Result<()> {
        self.shared.map_or(Ok(()), NewFile::finish)?;
        if self.has_created { OsDisk.sync_directory(self.files.directory()) } else { Ok(()) }
    }
}

pub(super) struct RunWriter {
    /// No snapshot is older than this.
    horizon: CommitNo,
    /// Whether the space has no older run, whose versions a deletion would still have to hide.
    is_oldest: bool,
    /// The older runs, if large versions are much of their size. Counting dead versions would then
    /// say little of the room that they take, so each one's size is looked up.
    older_with_large: Vec<Run>,
    builder: ExtentBuilder,
    extents: Vec<Arc<Extent>>,
    /// The key and the stamp of the last version that was offered.
    key: Vec<u8>,
    stamp: u64,
    /// Whether a version of `key` that every snapshot sees has made the older ones useless.
    is_hidden: bool,
}

impl RunWriter {
    /// The new run will lie above the `older` runs of its space.
    pub fn new(horizon: CommitNo, older: &[Run]) -> RunWriter {
        let total =
            |of: fn(&Summary) -> u64| extents_of(older).map(|it| of(&it.summary)).sum::<u64>();
        let has_large = total(|it| it.large_bytes) > total(|it| it.plain_bytes) / 8;
        RunWriter {
            horizon,
            is_oldest: older.is_empty(),
            older_with_large: if has_large { older.to_vec() } else { Vec::new() },
            builder: ExtentBuilder::default(),
            extents: Vec::new(),
            key: Vec::new(),
            stamp: 0,
            is_hidden: false,
        }
    }

    /// Offers the next version. They must come in key order, and the newest of a key first.
    #[inline]
    pub fn push(&mut self, entry: Entry<'_>, output: &mut Output<'_>) -> Result<()> {
        let is_superseded = entry.key == self.key;
        if !is_superseded {
            entry.key.clone_into(&mut self.key);
            self.is_hidden = false;
        } else if self.is_hidden || entry.stamp == self.stamp {
            // A version comes twice if a converted base held it ahead of its checkpoint.
            return Ok(());
        }
        self.stamp = entry.stamp;
        let is_settled = entry.stamp <= self.horizon.0;
        // An insert does not count as garbage, even if it follows a deletion. So while an older run
        // may hold the deleted row, the insert does not hide the deletion, which does count.
        self.is_hidden = is_settled && (self.is_oldest || entry.op != Op::Insert);
        let has_no_older = is_settled && self.is_oldest;
        if has_no_older && entry.op == Op::Delete {
            return Ok(());
        }
        let supersedes = entry.op != Op::Insert && !has_no_older;
        self.builder.push(entry, supersedes);
        if is_superseded && entry.bytes() >= LARGE_BYTES {
            self.builder.note_large_garbage(entry.bytes() as u64);
        } else if supersedes && !is_superseded && !self.older_with_large.is_empty() {
            self.builder.note_large_garbage(self.large_bytes_below(entry.key, output.files));
        }
        if self.builder.is_full() { self.finish_extent(output) } else { Ok(()) }
    }

    /// The size of the key's version in the older runs, if that is large. It is only an estimate, so
    /// damage there is left for a real read to report.
    fn large_bytes_below(&self, key: &[u8], files: &Files) -> u64 {
        let mut lookup = Lookup::new(files, key, CommitNo::MAX);
        let found = self.older_with_large.iter().find_map(|run| lookup.leaf_in(run).ok()?);
        let bytes = found.map_or(0, |found| found.leaf.plain_bytes as usize);
        if bytes >= LARGE_BYTES { bytes as u64 } else { 0 }
    }

    fn finish_extent(&mut self, output: &mut Output<'_>) -> Result<()> {
        if let Some((bytes, summary)) = self.builder.finish() {
            self.extents.push(output.store(&bytes, summary)?);
        }
        Ok(())
    }

    /// Takes a stored extent into the run as it is.
    pub fn keep(&mut self, extent: Arc<Extent>, output: &mut Output<'_>) -> Result<()> {
        self.finish_extent(output)?;
        self.extents.push(extent);
        Ok(())
    }

    /// Returns the run, unless nothing is left in it.
    pub fn finish(&mut self, output: &mut Output<'_>) -> Result<Option<Run>> {
        self.finish_extent(output)?;
        Ok(Some(std::mem::take(&mut self.extents)).filter(|run| !run.is_empty()).map(Run::from))
    }
}
