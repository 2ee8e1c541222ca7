//! Makes LMDB's ways of meeting a full disk into errors that say so.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::{Error, IoContext, Result, SqlState};

use crate::base::MAX_READERS;

/// A cache line for each reader, after a header of no more than three.
const TABLE_BYTES: u64 = (MAX_READERS as u64 + 3) * 64;
/// With less free than this, a disk is taken to be full.
const FULL_BYTES: u64 = 1 << 20;

/// LMDB makes the file sparse and writes it through a map, so on a full disk one more reader would
/// end the process with SIGBUS. Call this first: closing the file drops the locks that LMDB takes.
pub(crate) fn reserve_readers(directory: &Path) -> Result<()> {
    let path = directory.join("lock.mdb");
    let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path);
    match fallocate(file.on("open file", &path)?, FallocateFlags::empty(), 0, TABLE_BYTES) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        outcome => outcome.map_err(Into::into).on("extend file", &path),
    }
}

/// LMDB reports a write that was cut short as an I/O error, whatever the reason.
pub(crate) fn explain(path: &Path, error: Error) -> Error {
    if error.code != SqlState::IO_ERROR {
        return error;
    }
    let length = path.metadata().map_or(0, |file| file.len());
    let cause = if getrlimit(Resource::Fsize).current.is_some_and(|limit| length >= limit) {
        Errno::FBIG
    } else if OsDisk.space(path).is_ok_and(|space| space.free_bytes < FULL_BYTES) {
        Errno::NOSPC
    } else {
        return error;
    };
    Error::io("write to file", path, &cause.into())
}
