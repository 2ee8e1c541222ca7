//! One node's disk: real files in memory, and a record of what is not yet durable in them.
//!
//! The files play the page cache. A power loss undoes some of what no sync has covered: any sector of
//! a write, and any change to a directory that no later one depends on. LMDB writes by itself, and is
//! taken to keep exactly the transactions that it committed.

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

/// What can strike at a call to the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    PowerLoss(Unsynced),
    /// The process ends, and the page cache stays.
    Kill,
    /// The same, and then power fails early in the next start.
    KillThenPowerLoss,
    /// The call fails. What a failed sync covered stays in the cache, and never reaches the disk.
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

/// Bytes that the cache has and the disk has not.
struct Write {
    number: u64,
    file: File,
    inode: u64,
    offset: u64,
    /// What the disk has there.
    old: Vec<u8>,
    old_length: u64,
    /// A sync has failed on it, so no later one will write it.
    stranded: bool,
}

/// A change to directories. A file that it took a name from is kept in the attic.
struct Naming {
    number: u64,
    from: Option<PathBuf>,
    to: Option<PathBuf>,
    displaced: Option<PathBuf>,
}

impl Naming {
    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.from.iter().chain(&self.to)
    }

    /// It may fail, when the directory has since been removed whole.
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
    namings: Vec<Naming>,
    /// After this many more calls, the mishap strikes.
    pub trap: Option<(usize, Mishap)>,
    /// Until then nothing can be made or made longer.
    pub full_until: Duration,
}

const WORKS: &str = "the simulator's own directory works";

impl SimulatedDisk {
    pub fn new(attic: PathBuf) -> SimulatedDisk {
        fs::create_dir_all(&attic).expect(WORKS);
        SimulatedDisk { attic, ..SimulatedDisk::default() }
    }

    /// Counts a call. Returns the mishap, if this is the call that it waited for.
    pub fn spring(&mut self) -> Option<Mishap> {
        let (calls, mishap) = self.trap.take()?;
        self.trap = calls.checked_sub(1).map(|left| (left, mishap));
        (calls == 0).then_some(mishap)
    }

    fn number(&mut self) -> u64 {
        self.changes += 1;
        self.changes
    }

    pub fn write(&mut self, file: &File, offset: u64, bytes: &[u8]) {
        let (facts, mut old) = (file.metadata().expect(WORKS), vec![0; bytes.len()]);
        let present = facts.len().saturating_sub(offset).min(bytes.len() as u64);
        file.read_exact_at(&mut old[..present as usize], offset).expect(WORKS);
        file.write_all_at(bytes, offset).expect(WORKS);
        let (number, file) = (self.number(), file.try_clone().expect(WORKS));
        let (inode, old_length) = (facts.ino(), facts.len());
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

    /// As Linux does, it marks the pages clean though they were not written.
    pub fn fail_sync(&mut self, file: &File) {
        let inode = file.metadata().expect(WORKS).ino();
        self.writes.iter_mut().filter(|it| it.inode == inode).for_each(|it| it.stranded = true);
    }

    /// The cache forgets the pages that a failed sync left in it.
    pub fn evict(&mut self) {
        let stranded: Vec<_> = self.writes.extract_if(.., |write| write.stranded).collect();
        stranded.iter().rev().for_each(Write::undo);
    }

    /// The worst case: the old content is gone from the disk at once.
    pub fn emptied(&mut self, file: &File) {
        let inode = file.metadata().expect(WORKS).ino();
        self.writes.retain(|write| write.inode != inode);
    }

    /// Notes a file or a directory that was not there before.
    pub fn made(&mut self, path: &Path) {
        let number = self.number();
        self.namings.push(Naming { number, from: None, to: Some(path.into()), displaced: None });
    }

    pub fn remove(&mut self, path: &Path) -> std::io::Result<()> {
        let number = self.number();
        let kept = self.attic.join(number.to_string());
        fs::rename(path, &kept)?;
        let displaced = Some(kept);
        self.namings.push(Naming { number, from: Some(path.into()), to: None, displaced });
        Ok(())
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> std::io::Result<()> {
        // Changes are undone by their paths, which those inside a directory are about to lose.
        self.settle(|naming| naming.paths().any(|path| path != from && path.starts_with(from)));
        let number = self.number();
        let kept = self.attic.join(number.to_string());
        let displaced = fs::hard_link(to, &kept).ok().map(|()| kept);
        fs::rename(from, to)?;
        let (from, to) = (Some(from.into()), Some(to.into()));
        self.namings.push(Naming { number, from, to, displaced });
        Ok(())
    }

    pub fn sync_directory(&mut self, directory: &Path, up_to: u64) {
        self.settle(|naming| {
            naming.number <= up_to && naming.paths().any(|path| path.parent() == Some(directory))
        });
    }

    /// Makes durable the changes that `chosen` picks, and the earlier ones of the same names.
    fn settle(&mut self, mut chosen: impl FnMut(&Naming) -> bool) {
        let mut names: Vec<PathBuf> = Vec::new();
        for index in (0..self.namings.len()).rev() {
            let naming = &self.namings[index];
            if naming.paths().any(|path| names.contains(path)) || chosen(naming) {
                let Naming { from, to, displaced, .. } = self.namings.remove(index);
                names.extend(from.into_iter().chain(to));
                displaced.into_iter().for_each(|old| drop(fs::remove_file(old)));
            }
        }
    }

    pub fn lose_power(&mut self, unsynced: Unsynced) {
        for write in std::mem::take(&mut self.writes).iter().rev() {
            match unsynced {
                _ if write.stranded => write.undo(),
                Unsynced::Dropped => write.undo(),
                Unsynced::Kept => {}
                Unsynced::Torn => write.tear(),
            }
        }
        self.settle(|_| match unsynced {
            Unsynced::Torn => chance::one_in(2),
            whole => whole == Unsynced::Kept,
        });
        std::mem::take(&mut self.namings).iter().rev().for_each(Naming::undo);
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

    /// A byte that the write did not change stays as it is.
    fn tear(&self) {
        let mut bytes = vec![0; self.old.len()];
        self.file.read_exact_at(&mut bytes, self.offset).expect(WORKS);
        let mut start = self.offset;
        while start < self.end() {
            let sectors = 1 + chance::below(1 + self.old.len() / 2048) as u64;
            let end = ((start / SECTOR_BYTES + sectors) * SECTOR_BYTES).min(self.end());
            let range = (start - self.offset) as usize..(end - self.offset) as usize;
            let (new, old) = (&mut bytes[range.clone()], &self.old[range]);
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
        let (path, mut disk) =
            (|name| root.path().join(name), SimulatedDisk::new(root.path().join("attic")));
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
