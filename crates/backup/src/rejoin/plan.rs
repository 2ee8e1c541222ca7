//! The steps of a rejoin that must not be left half done. The plan is saved to a file first. Its
//! steps need no upstream, and can be repeated from the start after a crash.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use wakeline_engine::control;
use wakeline_timeline::{History, SegmentSize};
use wakeline_types::disk::{self, Disk, OsDisk};
use wakeline_types::sealed::Format;
use wakeline_types::{IoContext, Lsn, Result, TimelineId};

use super::LOST_DIRECTORY;
use crate::LABEL_FILE;

const FILE: &str = "wakeline.rejoin";
const FORMAT: Format = Format { kind: "rejoin", version: 1 };

/// The entries that are taken from a base backup. The control file stays, because it is the same on
/// all nodes of a cluster.
const EXCHANGED: [&str; 3] = [wakeline_store::DIRECTORY, wakeline_wal::DIRECTORY, LABEL_FILE];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Plan {
    /// `timeline` is the one to keep, and `history` the text of its history file.
    Cut { position: Lsn, timeline: TimelineId, history: String, segment_megabytes: u32 },
    /// `aside` is the name under `lost/` for the old data.
    Replace { aside: String },
}

impl Plan {
    pub fn cut(position: Lsn, kept: &History, size: SegmentSize) -> Plan {
        let segment_megabytes = (size.bytes() >> 20) as u32;
        Plan::Cut {
            position,
            timeline: kept.timeline(),
            history: kept.to_string(),
            segment_megabytes,
        }
    }

    pub fn commit(&self, directory: &Path) -> Result<()> {
        OsDisk.replace(&directory.join(FILE), &FORMAT.seal(self))
    }
}

/// Whether a rejoin has begun to change a data directory, and has not finished.
pub fn is_unfinished(directory: &Path) -> bool {
    directory.join(FILE).exists()
}

/// Carries out the plan in a data directory, if it has one. Call this before anything else opens
/// the directory.
pub fn resume(directory: &Path) -> Result<()> {
    let path = directory.join(FILE);
    if path.exists() {
        match FORMAT.open(&fs::read(&path).on("read file", &path)?, &path)? {
            Plan::Cut { position, timeline, history, segment_megabytes } => {
                let size = SegmentSize::from_megabytes(segment_megabytes)?;
                let kept = History::parse(timeline, &history)?;
                wakeline_wal::cut(&OsDisk, directory, size, &kept, position)?;
                let log = directory.join(wakeline_wal::DIRECTORY);
                wakeline_archive::unmark_from(&log, size, timeline, position)?;
            }
            Plan::Replace { aside } => exchange(directory, &aside)?,
        }
        finish(directory)?;
    }
    discard_download(directory)
}

/// Removes a plan that has been carried out.
pub(super) fn finish(directory: &Path) -> Result<()> {
    OsDisk.remove(&directory.join(FILE))?;
    OsDisk.sync_directory(directory)
}

fn exchange(directory: &Path, aside: &str) -> Result<()> {
    let lost = directory.join(LOST_DIRECTORY);
    let download = download_directory(directory);
    let aside = lost.join(aside);
    disk::create_directory(&aside)?;
    OsDisk.sync_directory(&lost)?;
    let shift = |name: &str, from: &Path, to: &Path| {
        OsDisk.rename(&from.join(name), &to.join(name))?;
        OsDisk.sync_directory(to)?;
        OsDisk.sync_directory(from)
    };
    // If an entry is still in the download, the entry of that name in the data directory is the old
    // one. That makes this loop safe to repeat.
    for name in EXCHANGED.into_iter().filter(|name| download.join(name).exists()) {
        if directory.join(name).exists() {
            shift(name, directory, &aside)?;
        }
        shift(name, &download, directory)?;
    }
    // With a backup label, a server that is started on the old data treats it as a restored copy.
    OsDisk.replace(&aside.join(LABEL_FILE), b"LABEL: set aside by a rejoin\n")?;
    let path = directory.join(control::FILE);
    OsDisk.replace(&aside.join(control::FILE), &fs::read(&path).on("read file", &path)?)
}

pub(super) fn download_directory(directory: &Path) -> PathBuf {
    directory.join(LOST_DIRECTORY).join("download.tmp")
}

pub(super) fn discard_download(directory: &Path) -> Result<()> {
    let path = download_directory(directory);
    if path.exists() { fs::remove_dir_all(&path).on("remove", &path) } else { Ok(()) }
}
