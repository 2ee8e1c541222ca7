//! Switches the log's files to a new timeline. A promoted node and the standbys that follow it both
//! use this code.
//!
//! A fork copies the last segment to the new timeline, writes the new history file, and then
//! renames the old segment to `.partial`. A crash between the steps is safe:
//! - After the copy, the log is still on the old timeline. A retry replaces the stray file.
//! - After the history file, the log is on the new timeline. Opening it renames the old segment.

use std::sync::Arc;

use wakeline_timeline::{History, SegmentName, history_file_name};
use wakeline_types::{Lsn, Result, disk};

use crate::segments::{Fill, STAGING_PREFIX};
use crate::{Reader, Segments};

/// The suffix of the unfinished last segment of an old timeline. Readers never open such a file.
pub const PARTIAL_SUFFIX: &str = ".partial";

impl Segments {
    /// Switches to the timeline of `history`, which must fork from the current timeline at
    /// `position`. The log must be flushed up to `position`.
    pub(crate) fn fork(self: &Arc<Self>, history: History, position: Lsn) -> Result<()> {
        let size = self.size();
        for stray in self.all_files()?.into_iter().filter(|name| name.timeline > self.timeline()) {
            self.disk.remove(&self.path_of(stray))?;
        }
        if size.offset_of(position) > 0 {
            let staged = self.directory().join(format!("{STAGING_PREFIX}fork"));
            let copy = self.disk.create(&staged)?;
            self.fill(&copy, Fill::Reserved)?;
            let mut reader = Reader::new(self.clone());
            let before_fork = reader.bytes(size.round_down(position), position)?;
            self.disk.write(&copy, 0, before_fork)?;
            drop(reader);
            self.disk.sync(&copy)?;
            let name = history.file_of(size.segment_of(position), size);
            self.disk.rename(&staged, &self.path_of(name))?;
        }
        self.disk.sync_directory(self.directory())?;
        // The fork takes effect when the history file is written.
        self.disk.replace(
            &self.directory().join(history_file_name(history.timeline())),
            history.to_string().as_bytes(),
        )?;
        self.set_history(history);
        self.mark_partial()
    }

    /// Adds `.partial` to the name of each segment that a fork left unfinished. The renames need no
    /// sync, because opening the log repeats them.
    pub(crate) fn mark_partial(&self) -> Result<()> {
        let size = self.size();
        for fork in self.history().forks().iter().filter(|fork| size.offset_of(fork.position) > 0) {
            let path = self.path_of(SegmentName {
                timeline: fork.parent,
                segment: size.segment_of(fork.position),
            });
            if path.exists() {
                self.disk.rename(&path, &path.with_extension(&PARTIAL_SUFFIX[1..]))?;
            }
        }
        Ok(())
    }

    /// Lists the `.partial` files, each with its segment and its file name.
    pub fn partial_files(&self) -> Result<Vec<(SegmentName, String)>> {
        let parse = |file: String| {
            Some((self.size().parse_file_name(file.strip_suffix(PARTIAL_SUFFIX)?)?, file))
        };
        Ok(disk::list_directory(self.directory())?.into_iter().filter_map(parse).collect())
    }
}
