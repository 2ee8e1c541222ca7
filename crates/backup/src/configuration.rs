//! Finds the configuration in a data directory. Nothing else that people leave there is copied.

use std::fs;
use std::path::Path;

use wakeline_engine::control;
use wakeline_types::{IoContext, Result, disk};

use crate::archive::MAX_PATH_BYTES;
use crate::rejoin;

/// The configuration files and their directories. Paths are relative to the data directory.
#[derive(Default)]
pub(crate) struct Configuration {
    /// Parents come first. Empty directories are included, because an `include_dir` may name one.
    pub directories: Vec<String>,
    /// Each file is read whole, so that a file replaced during the backup is never sent half old
    /// and half new.
    pub files: Vec<(String, Vec<u8>)>,
}

impl Configuration {
    /// Reads every `*.conf` file, certificate and key under `root`, outside the directories named
    /// in `own`.
    pub fn read(root: &Path, own: &[&str]) -> Result<Configuration> {
        let mut names = disk::list_directory(root)?;
        names.retain(|name| !own.contains(&name.as_str()) && name != rejoin::LOST_DIRECTORY);
        let mut configuration = Configuration::default();
        configuration.gather(root, "", names)?;
        Ok(configuration)
    }

    fn gather(&mut self, root: &Path, prefix: &str, names: Vec<String>) -> Result<()> {
        for name in names.iter().filter(|name| !name.starts_with('.')) {
            let relative = format!("{prefix}{name}");
            let path = root.join(&relative);
            if name.ends_with(".conf") && path.is_file() {
                let text = fs::read(&path).on("read file", &path)?;
                self.files.push((relative, wakeline_settings::without_passwords(text)));
            } else if [".crt", ".key", ".pem"].iter().any(|end| name.ends_with(end))
                && path.is_file()
            {
                // Skip a file that the server cannot read, since the server cannot be using it.
                self.files.extend(fs::read(&path).ok().map(|bytes| (relative, bytes)));
            } else if relative.len() <= MAX_PATH_BYTES
                && let Some(names) = names_in_subdirectory(&path)
            {
                let prefix = format!("{relative}/");
                self.directories.push(relative);
                self.gather(root, &prefix, names)?;
            }
        }
        Ok(())
    }
}

/// Lists a subdirectory. Returns `None` if `path` cannot hold this node's configuration: it is a
/// file, a symbolic link, an unreadable directory (such as `lost+found`), or another data
/// directory.
fn names_in_subdirectory(path: &Path) -> Option<Vec<String>> {
    let names = disk::list_directory(path).ok().filter(|_| !path.is_symlink())?;
    names.iter().all(|name| name != control::FILE).then_some(names)
}
