//! `wakeline check`: which directories can be checked, and what each kind is held to.

use std::path::Path;

use wakeline_backup::MANIFEST_FILE;
use wakeline_engine::{Expectations, control};
use wakeline_store::format1;
use wakeline_types::{Inspection, Lsn, Result, SqlState, disk};

use crate::directory::{DataDirectory, NODE_FILE, unusable};

/// Looks for damage in a data directory or an unpacked base backup, and changes nothing. No server
/// can start there meanwhile. An error means that the check could not be made.
pub fn check(path: &Path, inspection: &mut dyn Inspection) -> Result<()> {
    let names = disk::list_directory(path)?;
    let directory = DataDirectory::lock(path).map_err(|error| match error.code {
        SqlState::LOCK_FILE_EXISTS => error.hint("Stop that server, or check a base backup of it."),
        _ => error,
    })?;
    let (path, shown) = (&directory.path, directory.path.display());
    let has_store = directory.has(wakeline_store::MANIFEST_FILE) || format1::is_present(path);
    if !directory.has(control::FILE) && !has_store {
        let hint = match names.iter().any(|name| name.starts_with("base.tar")) {
            true => "Unpack base.tar, and pg_wal.tar into its pg_wal, and check that.",
            false => "Name a data directory, or an unpacked base backup.",
        };
        let message = format!("directory \"{shown}\" is not a Wakeline data directory");
        return Err(unusable(message).hint(hint));
    }
    if wakeline_backup::rejoin::is_unfinished(path) {
        return Err(unusable(format!("data directory \"{shown}\" is in the middle of a rejoin"))
            .hint("Start the server, which finishes it."));
    }
    // A server makes the node file when it first opens a directory. No backup has it.
    let has_been_opened = directory.has(NODE_FILE) || format1::has_been_opened(path);
    let log_end = match (directory.has(MANIFEST_FILE), has_been_opened) {
        (true, false) => wakeline_backup::check_manifest(path, inspection)?,
        (true, true) => {
            inspection.remark("manifest: not used, because a server has run here since".into());
            Lsn::ZERO
        }
        (false, _) => Lsn::ZERO,
    };
    wakeline_engine::check(path, Expectations { role: directory.role(), log_end }, inspection)
}
