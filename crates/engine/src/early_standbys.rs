//! The standbys that a lone primary sends log to while it is still syncing that log.
//!
//! Their syncs then overlap with the primary's. But a power loss can leave them with log that the primary
//! lacks, and it must not write other records at those positions. So it lists them on disk before it sends
//! anything early, and after such a crash it fetches that log back before it takes writes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use wakeline_peers::{Address, NodeId, StandbyIdentity};
use wakeline_types::disk::{SharedDisk, mount_id};
use wakeline_types::sealed::Format;
use wakeline_types::sync::Mutex;
use wakeline_types::{IoContext, Result, TimelineId};
use wakeline_wal::Wal;

use crate::role::RoleState;

const FORMAT: Format = Format { kind: "early_standbys", version: 1 };
const LIST_FILE: &str = "wakeline.early_standbys";
/// Holds the [`mount_id`], for as long as the kernel's cache has all the log that was sent.
const MOUNT_FILE: &str = "wakeline.mount";

pub type StandbyAddresses = BTreeMap<NodeId, Address>;

#[derive(Serialize, Deserialize)]
struct Saved {
    timeline: TimelineId,
    standbys: Vec<(NodeId, Address)>,
}

pub struct EarlyStandbys {
    disk: SharedDisk,
    directory: PathBuf,
    /// The standbys that may be sent log early. The list on disk includes them all.
    current: Mutex<StandbyAddresses>,
    /// Where the listed standbys have connected from since this start.
    last_seen: Mutex<StandbyAddresses>,
    /// Held while the files are changed, which no sender must wait for.
    saving: Mutex<()>,
    has_kept_cache: bool,
}

impl EarlyStandbys {
    /// Call this before recovery, whose own sync can fail and so lose what is in the cache.
    pub(crate) fn open(disk: SharedDisk, directory: &Path) -> Result<EarlyStandbys> {
        let path = directory.join(MOUNT_FILE);
        let mut has_kept_cache = false;
        if path.exists() {
            let noted = fs::read(&path).on("read file", &path)?;
            has_kept_cache = mount_id(directory).is_some_and(|id| id.as_bytes() == noted);
            disk.remove(&path)?;
        }
        let directory = directory.to_owned();
        Ok(EarlyStandbys {
            disk,
            directory,
            current: Mutex::default(),
            last_seen: Mutex::default(),
            saving: Mutex::default(),
            has_kept_cache,
        })
    }

    /// Whether only the process died last time, so that the log has all that was sent.
    pub fn has_kept_cache(&self) -> bool {
        self.has_kept_cache
    }

    /// The standbys that are listed on disk as having been sent log of `timeline` early.
    pub fn listed(&self, timeline: TimelineId) -> Result<StandbyAddresses> {
        let path = self.directory.join(LIST_FILE);
        if !path.exists() {
            return Ok(StandbyAddresses::new());
        }
        let saved: Saved = FORMAT.open(&fs::read(&path).on("read file", &path)?, &path)?;
        let last_seen = self.last_seen.lock();
        let locate = |(id, address)| (id, last_seen.get(&id).cloned().unwrap_or(address));
        Ok(saved.standbys.into_iter().filter(|_| saved.timeline == timeline).map(locate).collect())
    }

    /// Notes where a standby is that asks for a stream. A listed one may have moved in the same outage.
    pub fn note_address(&self, timeline: TimelineId, standby: &StandbyIdentity) -> Result<()> {
        if self.listed(timeline)?.contains_key(&standby.id) {
            self.last_seen.lock().insert(standby.id, standby.address.clone());
        }
        Ok(())
    }

    pub fn current(&self) -> StandbyAddresses {
        self.current.lock().clone()
    }

    /// A sender reads how far the log is written, and only then asks this.
    pub(crate) fn includes(&self, id: NodeId) -> bool {
        self.current.lock().contains_key(&id)
    }

    /// Makes `wanted` the early standbys, unless the node has stopped being a primary.
    pub(crate) fn replace(
        &self,
        wal: &Wal,
        role: &RoleState,
        wanted: StandbyAddresses,
    ) -> Result<()> {
        let _saving = self.saving.lock();
        if role.permit().is_none() {
            return Ok(());
        }
        self.stop_sending(wal)?;
        if wanted.is_empty() {
            return self.remove_files();
        }
        let mount_file = self.disk.create(&self.directory.join(MOUNT_FILE))?;
        self.disk.write(
            &mount_file,
            0,
            mount_id(&self.directory).unwrap_or_default().as_bytes(),
        )?;
        let timeline = wal.segments().timeline();
        let saved = Saved { timeline, standbys: wanted.clone().into_iter().collect() };
        self.disk.replace(&self.directory.join(LIST_FILE), &FORMAT.seal(&saved))?;
        *self.current.lock() = wanted;
        Ok(())
    }

    /// For a primary that begins or ends. No standby may have log that it has lost.
    pub(crate) fn clear(&self, wal: &Wal) {
        let _saving = self.saving.lock();
        if let Err(cause) = self.stop_sending(wal).and_then(|()| self.remove_files()) {
            // A list that stays on disk only makes the next start ask standbys that it need not.
            tracing::warn!("could not clear the list of early standbys: {cause}");
        }
    }

    /// A standby can leave the list on disk only after this, when all that it was sent is durable here.
    fn stop_sending(&self, wal: &Wal) -> Result<()> {
        self.current.lock().clear();
        wal.wait_for_flush(wal.written())
    }

    fn remove_files(&self) -> Result<()> {
        let paths = [LIST_FILE, MOUNT_FILE].map(|name| self.directory.join(name));
        for path in paths.iter().filter(|path| path.exists()) {
            self.disk.remove(path)?;
            self.disk.sync_directory(&self.directory)?;
        }
        Ok(())
    }

    /// After a failed sync the kernel may drop the log from its cache, as a power loss would.
    pub(crate) fn note_failed_sync(&self) {
        // If this fails too, the file system is unfit for use until it has been mounted again.
        drop(self.disk.remove(&self.directory.join(MOUNT_FILE)));
    }
}
