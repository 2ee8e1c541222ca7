//! The file `wakeline.node`: this node's id, its promise, and its membership of a group. No base
//! backup carries it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use wakeline_engine::{Role, control};
use wakeline_peers::{Address, ClusterKey, NodeId, PeerState, Promise};
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::sealed::Format;
use wakeline_types::sync::Mutex;
use wakeline_types::{IoContext, Result, TimelineId};

use crate::directory::{DataDirectory, NODE_FILE, WAS_PRIMARY};

const FORMAT: Format = Format { kind: "node", version: 1 };

#[derive(Serialize, Deserialize)]
struct Saved {
    id: NodeId,
    /// The control file as it was when the id was chosen. That file is never rewritten, so it
    /// differs only in a directory that was copied file by file.
    control_file: FileIdentity,
    promise: Option<Promise>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    member: Option<Membership>,
}

impl Saved {
    fn read(directory: &Path) -> Result<Option<Saved>> {
        let path = directory.join(NODE_FILE);
        if !path.exists() {
            return Ok(None);
        }
        FORMAT.open(&fs::read(&path).on("read file", &path)?, &path).map(Some)
    }
}

/// The settings by which the other members know a member. It remembers those that were given on its
/// command line, so that it can be started with its directory alone. They are not put in the
/// configuration files, because a base backup would hand them on to other nodes.
const REMEMBERED: [&str; 4] = ["port", "listen_addresses", "advertised_address", "cluster_name"];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// The key is here as well as in the log, so that a member can vote without reading its log.
    pub key: ClusterKey,
    options: BTreeMap<String, String>,
}

impl Membership {
    pub fn new(key: ClusterKey, overrides: &[(String, String)]) -> Membership {
        let normal = |(name, value): &(String, String)| {
            (name.to_ascii_lowercase().replace('-', "_"), value.clone())
        };
        let options = overrides.iter().map(normal).filter(|it| REMEMBERED.contains(&it.0.as_str()));
        Membership { key, options: options.collect() }
    }
}

/// The settings that a member in `directory` remembers from its earlier command lines.
pub(crate) fn remembered_options(directory: &Path) -> Result<Vec<(String, String)>> {
    let member = Saved::read(directory)?.and_then(|saved| saved.member);
    Ok(member.into_iter().flat_map(|member| member.options).collect())
}

/// What tells a file from a copy of it. The numbers are hexadecimal and of fixed width, so that the
/// file's length, and with it a simulated run, does not depend on the real disk.
#[derive(Clone, Serialize, Deserialize)]
struct FileIdentity {
    inode: String,
    /// Nanoseconds since 1970. Not every file system records when a file was created.
    created: Option<String>,
}

impl FileIdentity {
    fn of(path: &Path) -> Result<FileIdentity> {
        let metadata = path.metadata().on("stat file", path)?;
        let created = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(FileIdentity {
            inode: format!("{:016x}", metadata.ino()),
            created: created.map(|age| format!("{:016x}", age.as_nanos())),
        })
    }

    /// The time of creation decides where there is one. A file that is restored in place often gets
    /// the old inode back, and some network file systems number their inodes anew at each mount.
    fn is_same_file(&self, other: &FileIdentity) -> bool {
        match (&self.created, &other.created) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.inode == other.inode,
        }
    }
}

/// A promise, and how many times one had been saved when it was read.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct HeldPromise {
    pub promise: Option<Promise>,
    saves: u64,
}

impl HeldPromise {
    /// The promise, if this state of its candidate shows that it has been taken back.
    pub fn taken_back_by(&self, candidate: &PeerState) -> Option<&Promise> {
        self.promise.as_ref().filter(|promise| promise.is_taken_back(candidate))
    }
}

pub(crate) struct Identity {
    pub id: NodeId,
    path: PathBuf,
    control_file: FileIdentity,
    held: Mutex<HeldPromise>,
    membership: Mutex<Option<Membership>>,
}

impl Identity {
    /// Reads the file, or makes it if it is missing. A directory that was copied gets a new id.
    pub fn open(directory: &DataDirectory) -> Result<Identity> {
        let path = directory.path.join(NODE_FILE);
        let control_file = FileIdentity::of(&directory.path.join(control::FILE))?;
        let saved = Saved::read(&directory.path)?;
        let is_copied =
            saved.as_ref().is_some_and(|it| !it.control_file.is_same_file(&control_file));
        if is_copied && directory.role() == Role::Primary {
            // The original may have written more since. Without this marker, the node begins a
            // timeline of its own. The marker goes before the new id is saved, in case of a crash.
            directory.clear(WAS_PRIMARY)?;
        }
        let own_id = saved.as_ref().filter(|_| !is_copied).map(|saved| saved.id);
        // A copy has missed whatever its original has promised and confirmed since, so it is no member.
        let membership =
            saved.as_ref().filter(|_| !is_copied).and_then(|saved| saved.member.clone());
        let promise = saved.and_then(|saved| saved.promise);
        let identity = Identity {
            id: own_id.unwrap_or_else(NodeId::random),
            path,
            control_file,
            held: Mutex::new(HeldPromise { promise: promise.clone(), saves: 0 }),
            membership: Mutex::new(membership),
        };
        if own_id.is_none() {
            identity.save_promise(promise)?;
        }
        Ok(identity)
    }

    /// Writes the file of a node that has just been listed as the member `id`.
    pub fn create_member(
        directory: &Path,
        id: NodeId,
        promise: Promise,
        member: Membership,
    ) -> Result<()> {
        let control_file = FileIdentity::of(&directory.join(control::FILE))?;
        let saved = Saved { id, control_file, promise: Some(promise), member: Some(member) };
        OsDisk.replace(&directory.join(NODE_FILE), &FORMAT.seal(&saved))
    }

    pub fn membership(&self) -> Option<Membership> {
        self.membership.lock().clone()
    }

    pub fn save_membership(&self, member: Option<Membership>) -> Result<()> {
        let saved = Saved {
            id: self.id,
            control_file: self.control_file.clone(),
            promise: self.promise(),
            member,
        };
        OsDisk.replace(&self.path, &FORMAT.seal(&saved))?;
        *self.membership.lock() = saved.member;
        Ok(())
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

    /// Makes `promise` durable, and only then lets it be seen. On a running node, only the
    /// controller calls this, within a change of role.
    pub fn save_promise(&self, promise: Option<Promise>) -> Result<()> {
        let saved = Saved {
            id: self.id,
            control_file: self.control_file.clone(),
            promise,
            member: self.membership(),
        };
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
