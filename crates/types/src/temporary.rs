//! How much of the disk temporary files may take. The node gives up slots once the free space falls to
//! `slot_disk_reserve`, so a temporary file must stop growing before that.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::disk::SharedDisk;
use crate::{Error, IoContext, Result, SqlState};

/// A file may grow by this much between two looks at the disk.
const GROWTH_STEP_BYTES: usize = 256 << 10;

/// What a temporary file is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// It leaves twice the reserve free.
    Ordinary,
    /// It leaves only a quarter more than the reserve, since reading a slot is what frees its log.
    ReadingSlot,
}

/// The room for the temporary files of one job.
#[derive(Clone)]
pub struct TemporarySpace {
    disk: SharedDisk,
    directory: PathBuf,
    reserve_setting: u64,
    purpose: Purpose,
    unchecked_bytes: usize,
}

impl TemporarySpace {
    pub fn new(
        disk: SharedDisk,
        directory: &Path,
        slot_disk_reserve: Option<u64>,
        purpose: Purpose,
    ) -> Self {
        TemporarySpace {
            disk,
            directory: directory.to_owned(),
            reserve_setting: slot_disk_reserve.unwrap_or(0),
            purpose,
            unchecked_bytes: 0,
        }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Makes a file that has no name, so that neither an error nor a crash leaves anything behind.
    pub fn create_file(&self) -> Result<File> {
        tempfile::tempfile_in(&self.directory).on("create a temporary file in", &self.directory)
    }

    /// Call it before writing `bytes`. If the disk has no room for them, it fails with 53100 and `hint`.
    pub fn take(&mut self, bytes: usize, hint: &str) -> Result<()> {
        self.unchecked_bytes += bytes;
        if self.unchecked_bytes < GROWTH_STEP_BYTES {
            return Ok(());
        }
        self.unchecked_bytes = 0;
        let space = self.disk.space(&self.directory)?;
        let reserve = space.reserve(self.reserve_setting);
        let kept_free = match self.purpose {
            Purpose::Ordinary => 2 * reserve,
            Purpose::ReadingSlot => reserve + reserve / 4,
        };
        if space.free_bytes >= kept_free + bytes as u64 {
            return Ok(());
        }
        Err(Error::new(SqlState::DISK_FULL, "the disk has no room for more temporary files")
            .detail(format!("They leave {} MB free; see slot_disk_reserve.", kept_free >> 20))
            .hint(hint))
    }
}
