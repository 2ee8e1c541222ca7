//! Holding a data directory, and filling an empty one.

pub(crate) mod backup;

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::runtime::Handle;
use wakeline_auth::{RULES_FILE, SAMPLE_RULES};
use wakeline_engine::{Role, control};
use wakeline_settings::{CONFIG_FILE, Config, ConnInfo, sample_configuration};
use wakeline_timeline::History;
use wakeline_types::disk::{self, Disk, OsDisk};
use wakeline_types::{Error, IoContext, Result, SqlState, random_u64, world};

const PID_FILE: &str = "postmaster.pid";
pub(crate) const STANDBY_SIGNAL: &str = "standby.signal";
pub(crate) const RECOVERY_SIGNAL: &str = "recovery.signal";
/// This is put in an empty directory before anything else, so whatever is beside it may be deleted.
const UNFINISHED: &str = "wakeline.unfinished";
/// This node has been a primary since its history was last compared with an upstream's.
pub(crate) const WAS_PRIMARY: &str = "wakeline.was_primary";
/// This standby's log goes past a fork in its upstream's history.
pub(crate) const PARTED: &str = "wakeline.parted";
/// Holds the id of a promotion that has begun, which tells it from a timeline that was followed.
const PROMOTING: &str = "wakeline.promoting";
/// Holds this node's id and its promise.
pub(crate) const NODE_FILE: &str = "wakeline.node";
/// Marks a directory that `wakeline restore` has filled, until its first start has cut its ties.
pub(crate) const RESTORED: &str = "wakeline.restored";

/// What the root of a new file system holds.
const LOST_AND_FOUND: &str = "lost+found";

/// A data directory that this process has locked. The kernel releases the lock if the process dies.
pub(crate) struct DataDirectory {
    pub path: PathBuf,
    _lock: File,
    announced: bool,
}

pub(crate) fn new_slot_name() -> String {
    format!("standby_{:08x}", random_u64() as u32)
}

/// Names a slot for a standby that has none, so that its upstream keeps the log while it is away.
/// It applies at the next reload.
pub(crate) fn give_slot_name(config: &Config) -> Result<()> {
    if config.current().primary_slot_name.is_empty() {
        config.alter_system("primary_slot_name", Some(&new_slot_name()))?;
    }
    Ok(())
}

/// Whether an attempt to fill the directory at `path` was interrupted.
pub(crate) fn is_unfinished(path: &Path) -> bool {
    path.join(UNFINISHED).exists()
}

pub(crate) fn unusable(message: String) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

impl DataDirectory {
    /// Makes the directory if it is missing.
    pub fn lock(path: &Path) -> Result<DataDirectory> {
        disk::create_directory(path)?;
        let path = path.canonicalize().on("open directory", path)?;
        let lock = File::open(&path).on("open directory", &path)?;
        match lock.try_lock() {
            Ok(()) => Ok(DataDirectory { path, _lock: lock, announced: false }),
            Err(TryLockError::Error(cause)) => Err(Error::io("lock directory", &path, &cause)),
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(path.join(PID_FILE))
                    .ok()
                    .and_then(|text| text.lines().next()?.parse::<u32>().ok());
                let holder = pid.map_or("another server".to_owned(), |pid| {
                    format!("the server with PID {pid}")
                });
                Err(Error::new(
                    SqlState::LOCK_FILE_EXISTS,
                    format!("data directory \"{}\" is in use by {holder}", path.display()),
                )
                .hint("Stop that server, or give this one a directory of its own."))
            }
        }
    }

    /// Whether the directory holds no cluster and can take one. What an interrupted attempt left is discarded,
    /// and an interrupted rejoin is finished.
    pub fn is_vacant(&self) -> Result<bool> {
        if self.has(control::FILE) {
            self.sync_names()?;
            wakeline_backup::rejoin::resume(&self.path)?;
        }
        let mut names = disk::list_directory(&self.path)?;
        names.retain(|name| name != LOST_AND_FOUND);
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        match (has(control::FILE), has(UNFINISHED)) {
            (true, false) => Ok(false),
            (true, true) => self.unmark().map(|()| false),
            (false, true) => self.discard_unfinished().map(|()| true),
            (false, false) if names.is_empty() => Ok(true),
            (false, false) => {
                let what = if has("global") && has("PG_VERSION") {
                    "a PostgreSQL"
                } else {
                    "not empty, and is not a Wakeline"
                };
                Err(unusable(format!(
                    "directory \"{}\" is {what} data directory",
                    self.path.display()
                ))
                .detail(format!("It has no file \"{}\".", control::FILE))
                .hint("Name an empty directory, or one that Wakeline made."))
            }
        }
    }

    /// A server that was killed may have renamed a file and not synced that. Whatever this start
    /// decides by the new name must not outlast it in a power cut.
    fn sync_names(&self) -> Result<()> {
        let directories = ["", wakeline_wal::DIRECTORY, wakeline_slots::DIRECTORY]
            .map(|name| self.path.join(name));
        directories
            .iter()
            .filter(|path| path.exists())
            .try_for_each(|path| OsDisk.sync_directory(path))
    }

    fn discard_unfinished(&self) -> Result<()> {
        for name in disk::list_directory(&self.path)?
            .iter()
            .filter(|name| ![UNFINISHED, LOST_AND_FOUND].contains(&name.as_str()))
        {
            let path = self.path.join(name);
            if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }
                .on("remove", &path)?;
        }
        self.unmark()
    }

    /// Closes the directory to other users. A group may keep reading it, as backup tools do.
    fn make_private(&self) {
        const FORBIDDEN: u32 = 0o027;
        let Ok(mode) = self.path.metadata().map(|it| it.permissions().mode()) else { return };
        let private = fs::Permissions::from_mode(mode & !0o077);
        if mode & FORBIDDEN != 0
            && let Err(cause) = fs::set_permissions(&self.path, private)
        {
            tracing::warn!("other users can enter the data directory {:?}: {cause}", self.path);
        }
    }

    fn unmark(&self) -> Result<()> {
        OsDisk.remove(&self.path.join(UNFINISHED))?;
        OsDisk.sync_directory(&self.path)
    }

    /// `fill` must write the control file last.
    fn fill<T>(&self, fill: impl FnOnce() -> Result<T>) -> Result<T> {
        self.make_private();
        OsDisk.create(&self.path.join(UNFINISHED))?;
        OsDisk.sync_directory(&self.path)?;
        let filled = fill().inspect_err(|_| drop(self.discard_unfinished()))?;
        self.unmark()?;
        // The parent may be closed to this user.
        self.path.parent().inspect(|parent| drop(OsDisk.sync_directory(parent)));
        Ok(filled)
    }

    pub fn initialise(&self, segment_megabytes: u32) -> Result<()> {
        self.fill(|| {
            OsDisk.replace(&self.path.join(CONFIG_FILE), sample_configuration().as_bytes())?;
            OsDisk.replace(&self.path.join(RULES_FILE), SAMPLE_RULES.as_bytes())?;
            wakeline_engine::init(Arc::new(OsDisk), &self.path, segment_megabytes)
        })
    }

    /// Fills the directory with a base backup of `upstream`, as a standby with a slot of its own there.
    pub fn clone_from(
        &self,
        runtime: &Handle,
        upstream: &ConnInfo,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        let standby = backup::BackupUse::standby(upstream.clone(), None)?;
        self.fill_from(runtime, upstream, &standby, progress)
    }

    /// Makes this a standby of `upstream` on disk. If the role lasted only for this run, a later
    /// start without `--follow` would make a second primary.
    pub fn follow(&self, config: &Config, upstream: &ConnInfo) -> Result<()> {
        config.alter_system("primary_conninfo", Some(&upstream.to_string()))?;
        give_slot_name(config)?;
        self.set_role(Role::Standby)
    }

    /// Marks a cluster that `init` has made, and that has never been started, as a primary. Any
    /// other directory that starts as a primary without that mark is a copy.
    pub fn mark_if_new(&self) -> Result<()> {
        let has_past = [WAS_PRIMARY, wakeline_backup::LABEL_FILE, NODE_FILE];
        if self.role() == Role::Primary && !has_past.iter().any(|name| self.has(name)) {
            self.mark(WAS_PRIMARY)?;
        }
        Ok(())
    }

    pub fn has(&self, marker: &str) -> bool {
        self.path.join(marker).exists()
    }

    pub fn mark(&self, marker: &str) -> Result<()> {
        OsDisk.create(&self.path.join(marker))?;
        OsDisk.sync_directory(&self.path)
    }

    pub fn clear(&self, marker: &str) -> Result<()> {
        if !self.has(marker) {
            return Ok(());
        }
        OsDisk.remove(&self.path.join(marker))?;
        OsDisk.sync_directory(&self.path)
    }

    pub fn set_role(&self, role: Role) -> Result<()> {
        match role {
            Role::Standby => self.mark(STANDBY_SIGNAL),
            Role::Primary => {
                self.mark(WAS_PRIMARY)?;
                self.clear(RECOVERY_SIGNAL)?;
                self.clear(STANDBY_SIGNAL)
            }
        }
    }

    pub fn begin_promotion(&self, id: u64) -> Result<()> {
        let written = OsDisk.replace(&self.path.join(PROMOTING), format!("{id:016x}\n").as_bytes());
        // A marker that stays is harmless, since no history has its id. The next start removes it.
        written.inspect_err(|_| drop(self.clear(PROMOTING)))
    }

    /// Finishes a promotion that has published its history file, and forgets one that has not.
    pub fn finish_promotion(&self) -> Result<()> {
        let marker = self.path.join(PROMOTING);
        if !marker.exists() {
            return Ok(());
        }
        let text = fs::read_to_string(&marker).on("read file", &marker)?;
        if let Ok(id) = u64::from_str_radix(text.trim_end(), 16)
            && self.has_timeline_with_id(id)?
        {
            self.set_role(Role::Primary)?;
        }
        self.clear(PROMOTING)
    }

    fn has_timeline_with_id(&self, id: u64) -> Result<bool> {
        let log = self.path.join(wakeline_wal::DIRECTORY);
        for name in disk::list_directory(&log)? {
            let Some(timeline) = History::timeline_of_file(&name) else { continue };
            let path = log.join(name);
            let text = fs::read_to_string(&path).on("read file", &path)?;
            if History::parse(timeline, &text)?.branch_id() == id {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn role(&self) -> Role {
        if self.has(STANDBY_SIGNAL) || self.has(RECOVERY_SIGNAL) {
            Role::Standby
        } else {
            Role::Primary
        }
    }

    /// Whether recovery reads the archive alone, and ends where the archive does.
    pub fn recovers_from_archive(&self) -> bool {
        self.has(RECOVERY_SIGNAL) && !self.has(STANDBY_SIGNAL)
    }

    /// Removes the file that [`announce`](Self::announce) wrote.
    pub fn withdraw(&self) {
        if self.announced {
            drop(fs::remove_file(self.path.join(PID_FILE)));
        }
    }

    /// Writes the process id where scripts look for it, until this is dropped.
    pub fn announce(&mut self) -> Result<()> {
        // Only now is it known to be a cluster's, and not one that was named by mistake.
        self.make_private();
        self.announced = true;
        let file = OsDisk.create(&self.path.join(PID_FILE))?;
        // A simulated run must not depend on how many digits the real process id has.
        let pid = if world::simulated().is_some() { 1 } else { std::process::id() };
        OsDisk.write(&file, 0, format!("{pid}\n").as_bytes())
    }
}

impl Drop for DataDirectory {
    fn drop(&mut self) {
        self.withdraw();
    }
}
