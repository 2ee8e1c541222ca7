//! One node's disk: real files in memory, and a record of what is not yet durable in them.
//!
//! The files stand in for the page cache. A power loss can undo anything that no sync has covered:
//! any sector of a write, and any directory change that no later change depends on.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::chance;

const SECTOR_BYTES: u64 = 512;

/// What a power loss does with writes that were not synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsynced {
    Dropped,
    Kept,
    /// Each sector is kept, dropped or filled with noise.
    Torn,
}

/// A fault that can be injected at a call to the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    PowerLoss(Unsynced),
    /// The process ends, and the page cache stays.
    Kill,
    /// The process ends as with `Kill`, and then power fails early in the next start.
    KillThenPowerLoss,
    /// The call fails. After a failed sync, the data stays in the cache and never reaches the disk.
    Failure,
}

impl Mishap {
    pub const ALL: [Mishap; 6] = [
        Mishap::PowerLoss(Unsynced::Dropped),
        Mishap::PowerLoss(Unsynced::Torn),
        Mishap::Failure,
        Mishap::Kill,
        Mishap::PowerLoss(Unsynced::Kept),
        Mishap::KillThenPowerLoss,
    ];
}

/// A write that is in the page cache but not yet on the disk.
struct Write {
    number: u64,
    file: File,
    inode: u64,
    offset: u64,
    /// The bytes that the disk still holds at this offset.
    old: Vec<u8>,
    old_length: u64,
    /// A sync of this write has failed, so later syncs skip it.
    stranded: bool,
}

/// An unsynced creation, removal or rename. A file that was removed or replaced is kept in the
/// `attic` directory, so that the change can be undone.
struct DirectoryChange {
    number: u64,
    from: Option<PathBuf>,
    to: Option<PathBuf>,
    displaced: Option<PathBuf>,
}

impl DirectoryChange {
    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.from.iter().chain(&self.to)
    }

    /// Ignores errors, because the whole directory may have been removed since.
    fn undo(&self) {
        let restore = |name| self.displaced.iter().try_for_each(|old| fs::rename(old, name));
        drop(match (&self.from, &self.to) {
            (Some(from), Some(to)) => fs::rename(to, from).and_then(|()| restore(to)),
            (Some(removed), None) => restore(removed),
            (None, Some(made)) => fs::remove_file(made).or_else(|_| fs::remove_dir_all(made)),
            (None, None) => Ok(()),
        });
    }
}

#[derive(Default)]
pub struct SimulatedDisk {
    attic: PathBuf,
    /// Numbers the changes, so that a sync covers only those made before it began.
    pub changes: u64,
    writes: Vec<Write>,
    directory_changes: Vec<DirectoryChange>,
    /// A mishap that strikes after this many more calls.
    pub trap: Option<(usize, Mishap)>,
    /// The disk is full until this time: no file can be created or extended.
    pub full_until: Duration,
    pub power_losses: u64,
}

const WORKS: &str = "the simulator's own directory works";

impl SimulatedDisk {
    pub fn new(attic: PathBuf) -> SimulatedDisk {
        fs::create_dir_all(&attic).expect(WORKS);
        SimulatedDisk { attic, ..SimulatedDisk::default() }
    }

    /// Counts a call against the trap. Returns the mishap if it is due at this call.
    pub fn count_call(&mut self) -> Option<Mishap> {
        let (calls, mishap) = self.trap.take()?;
        self.trap = calls.checked_sub(1).map(|left| (left, mishap));
        (calls == 0).then_some(mishap)
    }

    fn number(&mut self) -> u64 {
        self.changes += 1;
        self.changes
    }

    pub fn write(&mut self, file: &File, offset: u64, bytes: &[u8]) {
        let metadata = file.metadata().expect(WORKS);
        let mut old = vec![0; bytes.len()];
        let present = metadata.len().saturating_sub(offset).min(bytes.len() as u64);
        file.read_exact_at(&mut old[..present as usize], offset).expect(WORKS);
        file.write_all_at(bytes, offset).expect(WORKS);
        let number = self.number();
        let file = file.try_clone().expect(WORKS);
        let inode = metadata.ino();
        let old_length = metadata.len();
        self.writes.push(Write { number, file, inode, offset, old, old_length, stranded: false });
    }

    pub fn sync(&mut self, file: &File, up_to: u64) {
        let inode = file.metadata().expect(WORKS).ino();
        let covered =
            |write: &mut Write| write.inode == inode && write.number <= up_to && !write.stranded;
        for synced in self.writes.extract_if(.., covered).collect::<Vec<_>>() {
            for under in self.writes.iter_mut().filter(|it| it.stranded && it.inode == inode) {
                let start = under.offset.max(synced.offset);
                let end = under.end().min(synced.end()).max(start);
                let range = (start - under.offset) as usize..(end - under.offset) as usize;
                if let Some(now_on_disk) = under.old.get_mut(range) {
                    file.read_exact_at(now_on_disk, start).expect(WORKS);
                }
            }
        }
    }

    /// Fails a sync as Linux does: the pages are marked clean although they were not written.
    pub fn fail_sync(&mut self, file: &File) {
        let inode = file.metadata().expect(WORKS).ino();
        self.writes.iter_mut().filter(|it| it.inode == inode).for_each(|it| it.stranded = true);
    }

    /// Evicts from the cache the pages that a failed sync left unwritten.
    pub fn evict(&mut self) {
        let stranded: Vec<_> = self.writes.extract_if(.., |write| write.stranded).collect();
        stranded.iter().rev().for_each(Write::undo);
    }

    /// Notes that a file was truncated. It assumes the worst case: the old content leaves the disk
    /// at once.
    pub fn emptied(&mut self, file: &File) {
        let inode = file.metadata().expect(WORKS).ino();
        self.writes.retain(|write| write.inode != inode);
    }

    /// Notes a file or a directory that was not there before.
    pub fn made(&mut self, path: &Path) {
        let number = self.number();
        self.directory_changes.push(DirectoryChange {
            number,
            from: None,
            to: Some(path.into()),
            displaced: None,
        });
    }

    pub fn remove(&mut self, path: &Path) -> std::io::Result<()> {
        let number = self.number();
        let kept = self.attic.join(number.to_string());
        fs::rename(path, &kept)?;
        let displaced = Some(kept);
        self.directory_changes.push(DirectoryChange {
            number,
            from: Some(path.into()),
            to: None,
            displaced,
        });
        Ok(())
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> std::io::Result<()> {
        // Changes are undone by path, and renaming a directory changes the paths inside it. So the
        // changes inside it become durable now.
        self.make_durable(|change| {
            change.paths().any(|path| path != from && path.starts_with(from))
        });
        let number = self.number();
        let kept = self.attic.join(number.to_string());
        let displaced = fs::hard_link(to, &kept).ok().map(|()| kept);
        fs::rename(from, to)?;
        let from = Some(from.into());
        let to = Some(to.into());
        self.directory_changes.push(DirectoryChange { number, from, to, displaced });
        Ok(())
    }

    pub fn sync_directory(&mut self, directory: &Path, up_to: u64) {
        self.make_durable(|change| {
            change.number <= up_to && change.paths().any(|path| path.parent() == Some(directory))
        });
    }

    /// Makes durable the changes that `chosen` picks, and all earlier changes to the same paths.
    fn make_durable(&mut self, mut chosen: impl FnMut(&DirectoryChange) -> bool) {
        let mut names: Vec<PathBuf> = Vec::new();
        for index in (0..self.directory_changes.len()).rev() {
            let change = &self.directory_changes[index];
            if change.paths().any(|path| names.contains(path)) || chosen(change) {
                let DirectoryChange { from, to, displaced, .. } =
                    self.directory_changes.remove(index);
                names.extend(from.into_iter().chain(to));
                displaced.into_iter().for_each(|old| drop(fs::remove_file(old)));
            }
        }
    }

    pub fn lose_power(&mut self, unsynced: Unsynced) {
        self.power_losses += 1;
        for write in std::mem::take(&mut self.writes).iter().rev() {
            match unsynced {
                _ if write.stranded => write.undo(),
                Unsynced::Dropped => write.undo(),
                Unsynced::Kept => {}
                Unsynced::Torn => write.tear(),
            }
        }
        self.make_durable(|_| match unsynced {
            Unsynced::Torn => chance::one_in(2),
            whole => whole == Unsynced::Kept,
        });
        std::mem::take(&mut self.directory_changes).iter().rev().for_each(DirectoryChange::undo);
    }
}

impl Write {
    fn end(&self) -> u64 {
        self.offset + self.old.len() as u64
    }

    fn undo(&self) {
        self.file.write_all_at(&self.old, self.offset).expect(WORKS);
        if self.old_length < self.end() && !self.stranded {
            self.file.set_len(self.old_length).expect(WORKS);
        }
    }

    /// Keeps, reverts or garbles random runs of sectors. Bytes that the write did not change are
    /// never garbled.
    fn tear(&self) {
        let mut bytes = vec![0; self.old.len()];
        self.file.read_exact_at(&mut bytes, self.offset).expect(WORKS);
        let mut start = self.offset;
        while start < self.end() {
            let sectors = 1 + chance::below(1 + self.old.len() / 2048) as u64;
            let end = ((start / SECTOR_BYTES + sectors) * SECTOR_BYTES).min(self.end());
            let range = (start - self.offset) as usize..(end - self.offset) as usize;
            let new = &mut bytes[range.clone()];
            let old = &self.old[range];
            match chance::below(5) {
                0 | 1 => new.copy_from_slice(old),
                2 => (new.iter_mut().zip(old).take(SECTOR_BYTES as usize))
                    .filter(|(new, old)| **new != **old)
                    .for_each(|(new, _)| *new = chance::any() as u8),
                _ => {}
            }
            start = end;
        }
        self.file.write_all_at(&bytes, self.offset).expect(WORKS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_power_loss_takes_what_no_sync_has_covered() {
        let root = tempfile::tempdir().unwrap();
        let path = |name| root.path().join(name);
        let mut disk = SimulatedDisk::new(root.path().join("attic"));
        let make = |disk: &mut SimulatedDisk, name, bytes: &[u8]| {
            let file = File::create_new(path(name)).unwrap();
            disk.made(&path(name));
            disk.write(&file, 0, bytes);
            disk.sync(&file, u64::MAX);
            file
        };
        let kept = make(&mut disk, "kept", b"aaaa");
        disk.sync_directory(root.path(), u64::MAX);
        disk.write(&kept, 0, b"bb");
        disk.fail_sync(&kept);
        disk.write(&kept, 1, b"cc");
        disk.sync(&kept, u64::MAX);
        disk.write(&kept, 3, b"dd");
        make(&mut disk, "staged", b"new");
        disk.rename(&path("staged"), &path("kept")).unwrap();

        disk.lose_power(Unsynced::Dropped);
        assert_eq!(fs::read(path("kept")).unwrap(), b"acca");
        assert!(!path("staged").exists());
    }
}
