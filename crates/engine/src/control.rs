//! `wakeline.control`: what is fixed for the life of a data directory. It is written last, so a
//! directory that has it is complete.

use std::path::Path;

use serde::{Deserialize, Serialize};
use wakeline_timeline::SegmentSize;
use wakeline_types::disk::Disk;
use wakeline_types::sealed::Format;
use wakeline_types::{IoContext, Result, SystemId};

pub const FILE: &str = "wakeline.control";

/// This version covers the log's records and the store's layout too. The file's own fields are
/// the same in every version.
const FORMAT: Format = Format { kind: "directory", version: 2 };

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Control {
    pub system: SystemId,
    pub segment_megabytes: u32,
}

impl Control {
    pub fn read(directory: &Path) -> Result<Control> {
        let path = directory.join(FILE);
        FORMAT.open(&std::fs::read(&path).on("read file", &path)?, &path)
    }

    pub fn write(&self, disk: &dyn Disk, directory: &Path) -> Result<()> {
        disk.replace(&directory.join(FILE), &FORMAT.seal(self))
    }

    pub fn segment_size(&self) -> Result<SegmentSize> {
        SegmentSize::from_megabytes(self.segment_megabytes)
    }
}
