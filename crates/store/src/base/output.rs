//! Writes new runs: leaves out the versions that no snapshot can read, and puts the extents into
//! files.

use std::sync::Arc;

use wakeline_types::disk::{Disk, OpenFile, OsDisk};
use wakeline_types::{CommitNo, Result, world};

use super::extent::{self, Extent, ExtentBuilder, Run, Summary};
use super::files::{DataFile, FileSum, Files};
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
        Ok(Arc::new(Extent { file: self.file.clone(), offset, summary }))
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

/// Which versions a new run may leave out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pruning {
    /// No snapshot is older than this.
    pub horizon: CommitNo,
    /// Whether the space has no older run, whose versions a deletion would still have to hide.
    pub is_oldest: bool,
}

pub(super) struct RunWriter {
    pruning: Pruning,
    builder: ExtentBuilder,
    extents: Vec<Arc<Extent>>,
    /// The key and the stamp of the last version that was offered.
    key: Vec<u8>,
    stamp: u64,
    /// Whether a version of `key` that every snapshot sees has made the older ones useless.
    is_hidden: bool,
}

impl RunWriter {
    pub fn new(pruning: Pruning) -> RunWriter {
        RunWriter {
            pruning,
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
        if entry.key != self.key {
            entry.key.clone_into(&mut self.key);
            self.is_hidden = false;
        } else if self.is_hidden || entry.stamp == self.stamp {
            // A version comes twice if a converted base held it ahead of its checkpoint.
            return Ok(());
        }
        self.stamp = entry.stamp;
        let Pruning { horizon, is_oldest } = self.pruning;
        let is_settled = entry.stamp <= horizon.0;
        // Above an older run, the deletion before an insert is kept. It is the only sign that the
        // older run holds a dead version, which would otherwise never be counted as garbage.
        self.is_hidden = is_settled && (is_oldest || entry.op != Op::Insert);
        let has_no_older = is_settled && is_oldest;
        if has_no_older && entry.op == Op::Delete {
            return Ok(());
        }
        self.builder.push(entry, entry.op != Op::Insert && !has_no_older);
        if self.builder.is_full() { self.finish_extent(output) } else { Ok(()) }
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
