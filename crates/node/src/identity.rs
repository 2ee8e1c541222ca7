//! The file `wakeline.node`: this node's id, and its promise. No base backup carries it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use wakeline_engine::control;
use wakeline_peers::{Address, NodeId, Promise};
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::sealed::Format;
use wakeline_types::sync::Mutex;
use wakeline_types::{IoContext, Result, TimelineId};

pub(crate) const FILE: &str = "wakeline.node";
const FORMAT: Format = Format { kind: "node", version: 1 };

#[derive(Serialize, Deserialize)]
struct Saved {
    id: NodeId,
    /// The inode of the control file. It differs in a directory that was copied file by file,
    /// which then takes an id of its own.
    inode: u64,
    promise: Option<Promise>,
}

/// A promise, and how many times one had been saved when it was read.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct HeldPromise {
    pub promise: Option<Promise>,
    saves: u64,
}

pub(crate) struct Identity {
    pub id: NodeId,
    path: PathBuf,
    inode: u64,
    held: Mutex<HeldPromise>,
}

impl Identity {
    /// Makes the file if it is missing.
    pub fn open(directory: &Path) -> Result<Identity> {
        let path = directory.join(FILE);
        let control = directory.join(control::FILE);
        let inode = control.metadata().on("stat file", &control)?.ino();
        let mut saved: Option<Saved> = None;
        if path.exists() {
            saved = Some(FORMAT.open(&fs::read(&path).on("read file", &path)?, &path)?);
        }
        let own_id = saved.as_ref().filter(|saved| saved.inode == inode).map(|saved| saved.id);
        let promise = saved.and_then(|saved| saved.promise);
        let held = Mutex::new(HeldPromise { promise: promise.clone(), saves: 0 });
        let identity = Identity { id: own_id.unwrap_or_else(NodeId::random), path, inode, held };
        if own_id.is_none() {
            identity.save_promise(promise)?;
        }
        Ok(identity)
    }

    pub fn held(&self) -> HeldPromise {
        self.held.lock().clone()
    }

    pub fn promise(&self) -> Option<Promise> {
        self.held().promise
    }

    /// This node takes no log from an upstream on a lower timeline.
    pub fn lowest_timeline(&self) -> TimelineId {
        self.promise().map_or(TimelineId::FIRST, |promise| promise.timeline)
    }

    /// Makes `promise` durable, and only then lets it be seen. On a running node, the caller holds
    /// the role's lock.
    pub fn save_promise(&self, promise: Option<Promise>) -> Result<()> {
        let saved = Saved { id: self.id, inode: self.inode, promise };
        OsDisk.replace(&self.path, &FORMAT.seal(&saved))?;
        let mut held = self.held.lock();
        held.promise = saved.promise;
        held.saves += 1;
        Ok(())
    }

    /// Whether it is news that `timeline` has begun.
    pub fn is_news(&self, timeline: TimelineId) -> bool {
        self.promise().is_none_or(|promise| {
            promise.timeline < timeline
                || promise.timeline == timeline && promise.candidate.is_some()
        })
    }

    /// Notes that `timeline` has begun, with its primary at `address`.
    pub fn note_timeline(&self, timeline: TimelineId, address: &Address) -> Result<()> {
        if !self.is_news(timeline) {
            return Ok(());
        }
        self.save_promise(Some(Promise::to_primary(timeline, address.clone())))
    }
}
