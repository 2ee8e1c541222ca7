//! Turns the ways in which LMDB fails on a full disk into errors that name the cause.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::{Error, IoContext, Result, SqlState};

use crate::base::MAX_READERS;

/// The size of LMDB's reader table: a header of at most three cache lines, and one cache line for
/// each reader.
const TABLE_BYTES: u64 = (MAX_READERS as u64 + 3) * 64;
/// A disk with less free space than this counts as full.
const FULL_BYTES: u64 = 1 << 20;

/// Allocates the disk space for LMDB's lock file. LMDB creates that file sparse and writes it
/// through a map, so on a full disk a new reader could kill the process with SIGBUS.
///
/// Call this before LMDB opens the file, because closing the file releases LMDB's locks on it.
pub(crate) fn reserve_readers(directory: &Path) -> Result<()> {
    let path = directory.join("lock.mdb");
    let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path);
    match fallocate(file.on("open file", &path)?, FallocateFlags::empty(), 0, TABLE_BYTES) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        outcome => outcome.map_err(Into::into).on("extend file", &path),
    }
}

/// Replaces a generic I/O error with its likely cause: the file size limit, or a full disk. LMDB
/// reports every short write as an I/O error, whatever the reason.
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
