//! Moving the log's files onto a new timeline. A promoted node and its followers do the same.
//!
//! | A crash after             | leaves                                                    |
//! |---------------------------|-----------------------------------------------------------|
//! | the copy                  | the old timeline, and a stray file that a retry replaces  |
//! | the history file          | the new timeline; opening the log renames the old segment |

use std::sync::Arc;

use wakeline_timeline::{History, SegmentName, history_file_name};
use wakeline_types::{Lsn, Result, disk};

use crate::segments::{Fill, STAGING_PREFIX};
use crate::{Reader, Segments};

/// Marks a timeline's last segment, which no reader picks.
pub const PARTIAL_SUFFIX: &str = ".partial";

impl Segments {
    /// `history` must leave the present timeline at `position`, up to which the log is flushed.
    pub(crate) fn fork(self: &Arc<Self>, history: History, position: Lsn) -> Result<()> {
        let size = self.size();
        for stray in self.all_files()?.into_iter().filter(|name| name.timeline > self.timeline()) {
            self.disk.remove(&self.path_of(stray))?;
        }
        if size.offset_of(position) > 0 {
            let staged = self.directory().join(format!("{STAGING_PREFIX}fork"));
            let copy = self.disk.create(&staged)?;
            self.fill(&copy, Fill::Reserved)?;
            self.disk.write(
                &copy,
                0,
                Reader::new(self.clone()).bytes(size.round_down(position), position)?,
            )?;
            self.disk.sync(&copy)?;
            self.disk
                .rename(&staged, &self.path_of(history.file_of(size.segment_of(position), size)))?;
        }
        self.disk.sync_directory(self.directory())?;
        // The commit point.
        self.disk.replace(
            &self.directory().join(history_file_name(history.timeline())),
            history.to_string().as_bytes(),
        )?;
        self.set_history(history);
        self.mark_partial()
    }

    /// Renames each segment that a fork left unfinished. It needs no sync, as every start repeats it.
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

    /// Each `.partial` file's segment and name.
    pub fn partial_files(&self) -> Result<Vec<(SegmentName, String)>> {
        let parse = |file: String| {
            Some((self.size().parse_file_name(file.strip_suffix(PARTIAL_SUFFIX)?)?, file))
        };
        Ok(disk::list_directory(self.directory())?.into_iter().filter_map(parse).collect())
    }
}
