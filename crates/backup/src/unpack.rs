//! Makes a data directory from an archive, which comes from another machine and is not trusted.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use tar::{Archive, EntryType};
use wakeline_engine::control;
use wakeline_types::disk::{self, Disk, OsDisk};
use wakeline_types::{Error, Result, SqlState};

use crate::PIECE_BYTES;
use crate::archive::BLOCK_BYTES;

/// The control file's name between [`unpack`] and [`finish`].
pub const STAGED_CONTROL_FILE: &str = "wakeline.control.restoring";

/// Writes the archive's files durably into `directory`, which becomes a data directory only after
/// [`finish`]. If reading fails with an [`Error`] inside an I/O error, that error is returned.
pub fn unpack(archive: impl Read, directory: &Path) -> Result<()> {
    if directory.join(control::FILE).exists() {
        let message = format!("\"{}\" is already a data directory", directory.display());
        return Err(Error::new(SqlState::OBJECT_IN_USE, message).hint("Choose an empty one."));
    }
    disk::create_directory(directory)?;
    let mut archive = Archive::new(FailAtEof(archive));
    let mut buffer = vec![0; PIECE_BYTES];
    let mut has_control = false;
    let mut changed_directories = BTreeSet::new();
    // Read raw entries. Otherwise the library would load a long-name record into memory, whatever
    // size it claims.
    for entry in archive.entries().map_err(unreadable)?.raw(true) {
        let mut entry = entry.map_err(unreadable)?;
        let mut name = inside(&entry.path().map_err(unreadable)?)?;
        let kind = entry.header().entry_type();
        if kind == EntryType::Regular && name == Path::new(control::FILE) {
            name = STAGED_CONTROL_FILE.into();
            has_control = true;
        }
        match kind {
            EntryType::Directory => disk::create_directory(&directory.join(&name))?,
            EntryType::Regular => write_file(&mut entry, &directory.join(&name), &mut buffer)?,
            _ => return Err(invalid(format!("{name:?} is neither a file nor a directory"))),
        }
        changed_directories.extend(name.ancestors().skip(1).map(|parent| directory.join(parent)));
    }
    // The library stops at the first of the two empty blocks that end an archive.
    archive.into_inner().read_exact(&mut [0; BLOCK_BYTES]).map_err(unreadable)?;
    if !has_control {
        return Err(invalid(format!("it has no \"{}\"", control::FILE)));
    }
    // Sync the parent too, because the directory itself may be new.
    changed_directories.insert(directory.join(".."));
    changed_directories.iter().try_for_each(|path| OsDisk.sync_directory(path))
}

/// Turns the output of [`unpack`] into a data directory, in one durable step.
pub fn finish(directory: &Path) -> Result<()> {
    OsDisk.rename(&directory.join(STAGED_CONTROL_FILE), &directory.join(control::FILE))?;
    OsDisk.sync_directory(directory)
}

/// Returns `path`, or fails if it could lead outside the directory.
fn inside(path: &Path) -> Result<PathBuf> {
    let descends = path.components().all(|part| matches!(part, Component::Normal(_)));
    if !descends || path.as_os_str().is_empty() {
        return Err(invalid(format!("{path:?} is outside the data directory")));
    }
    Ok(path.to_owned())
}

fn write_file(content: &mut impl Read, path: &Path, buffer: &mut [u8]) -> Result<()> {
    let file = OsDisk.create(path)?;
    let mut offset = 0;
    loop {
        match content.read(buffer).map_err(unreadable)? {
            0 => return OsDisk.sync(&file),
            count => {
                OsDisk.write(&file, offset, &buffer[..count])?;
                offset += count as u64;
            }
        }
    }
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::corrupt(format!("invalid base backup: {why}")).hint("Take the backup again.")
}

fn unreadable(cause: io::Error) -> Error {
    cause.downcast::<Error>().unwrap_or_else(invalid)
}

/// A reader that fails at end of input. A complete archive has an end marker before its bytes run
/// out.
struct FailAtEof<R>(R);

impl<R: Read> Read for FailAtEof<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(io::Error::other("it was cut short")),
            count => Ok(count),
        }
    }
}
