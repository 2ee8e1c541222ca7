//! Filling an empty directory with a base backup, from a server or from an archive.

use std::path::Path;

use tokio::runtime::Handle;
use wakeline_engine::{Role, control};
use wakeline_repository::Restored;
use wakeline_settings::{ArchiveUrl, Config, ConnInfo};
use wakeline_types::{Error, Result, SqlState, Timestamp};
use wakeline_walreceiver::BackupDownload;

use super::{DataDirectory, RESTORED, new_slot_name};

pub enum BackupUse {
    /// Started, it is a primary.
    Copy,
    /// It follows `upstream`, through a physical slot that the backup's source makes.
    Standby { upstream: ConnInfo, slot: String },
    /// It is a standby whose upstream elections will choose. The source makes its `slot`.
    Member { slot: String },
}

impl BackupUse {
    /// With no `slot`, it gets a name of its own.
    pub fn standby(upstream: ConnInfo, slot: Option<String>) -> Result<BackupUse> {
        let slot = slot.unwrap_or_else(new_slot_name);
        wakeline_slots::SlotName::new(&slot)?;
        Ok(BackupUse::Standby { upstream, slot })
    }
}

/// Copies `source` into a directory that is empty or missing. It blocks, so call it outside the
/// runtime. `progress` hears of the bytes, done and in all.
pub fn base_backup(
    directory: &Path,
    runtime: &Handle,
    source: &ConnInfo,
    purpose: &BackupUse,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    DataDirectory::lock_vacant(directory)?.fill_from(runtime, source, purpose, progress)
}

/// Makes a directory that is empty or missing the cluster that `archive` had at the time `target`, or
/// last. `progress` hears which part is being fetched, and its bytes: done, and in all.
pub fn restore(
    directory: &Path,
    archive: &ArchiveUrl,
    target: Option<Timestamp>,
    progress: &mut dyn FnMut(&'static str, u64, u64),
) -> Result<Restored> {
    let directory = DataDirectory::lock_vacant(directory)?;
    directory.fill(|| {
        let mut restored =
            wakeline_repository::restore(archive, &directory.path, target, progress)?;
        // The archives and the standbys stay the original's, which may still be running.
        let config = directory.adopt_config()?;
        let settings = config.current();
        config.alter_system("archive_url", Some(""))?;
        for (name, is_set) in [
            ("archive_command", !settings.archive_command.is_empty()),
            ("synchronous_standby_names", settings.synchronous_standbys().is_some()),
        ] {
            if is_set {
                config.alter_system(name, Some(""))?;
                let message = format!("{name} has been cleared, because it was the original's");
                restored.warnings.push(Error::new(SqlState::WARNING, message));
            }
        }
        directory.mark(RESTORED)?;
        wakeline_backup::finish(&directory.path)?;
        Ok(restored)
    })
}

impl DataDirectory {
    fn lock_vacant(path: &Path) -> Result<DataDirectory> {
        let directory = DataDirectory::lock(path)?;
        if directory.has(control::FILE) || !directory.is_vacant()? {
            let path = directory.path.display();
            let message = format!("directory \"{path}\" already holds a cluster");
            return Err(Error::new(SqlState::DUPLICATE_OBJECT, message).hint("Name an empty one."));
        }
        Ok(directory)
    }

    /// Loads the settings that a backup has brought, without the address of the backup's source.
    fn adopt_config(&self) -> Result<Config> {
        let config = Config::load(&self.path, &[])?;
        if !config.current().advertised_address.is_empty() {
            config.alter_system("advertised_address", Some(""))?;
        }
        Ok(config)
    }

    pub(crate) fn fill_from(
        &self,
        runtime: &Handle,
        source: &ConnInfo,
        purpose: &BackupUse,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        let slot = match purpose {
            BackupUse::Standby { slot, .. } | BackupUse::Member { slot } => slot.as_str(),
            BackupUse::Copy => "",
        };
        self.fill(|| {
            let mut download = BackupDownload::start(runtime, source, slot, progress)?;
            let unpacked = wakeline_backup::unpack(&mut download, &self.path);
            download.finish(unpacked)?;
            match purpose {
                BackupUse::Copy => {}
                BackupUse::Standby { upstream, .. } => {
                    let config = self.adopt_config()?;
                    self.follow(&config, upstream)?;
                    config.alter_system("primary_slot_name", Some(slot))?;
                }
                BackupUse::Member { .. } => {
                    self.adopt_config()?;
                    self.set_role(Role::Standby)?;
                }
            }
            wakeline_backup::finish(&self.path)
        })
    }
}
