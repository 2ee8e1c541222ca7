//! All writes to files that must survive a power loss go through this module, so that tests can
//! simulate one.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

use crate::{IoContext, Result, world};

/// The operations that change a file or make it durable. Reads do not go through this trait,
/// because tests need not intercept them.
pub trait Disk: Send + Sync {
    /// Makes a new empty file, replacing any of that name.
    fn create(&self, path: &Path) -> Result<OpenFile> {
        OpenFile::with(OpenOptions::new().create(true).truncate(true).mode(0o600), path)
    }

    fn open(&self, path: &Path) -> Result<OpenFile> {
        OpenFile::with(&mut OpenOptions::new(), path)
    }

    fn write(&self, file: &OpenFile, offset: u64, bytes: &[u8]) -> Result<()> {
        file.file.write_all_at(bytes, offset).on("write to file", &file.path)
    }

    /// Makes the file's data durable. Callers never retry a failed sync, because the kernel may
    /// have discarded the data.
    fn sync(&self, file: &OpenFile) -> Result<()> {
        file.file.sync_data().on("sync file", &file.path)
    }

    /// Renames a file. Like [`remove`](Self::remove), this is durable only once the directory is
    /// synced.
    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(from, to).on("rename file", from)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        fs::remove_file(path).on("remove file", path)
    }

    fn sync_directory(&self, path: &Path) -> Result<()> {
        File::open(path).and_then(|directory| directory.sync_all()).on("sync directory", path)
    }

    /// Makes a directory and its parents, private to their owner.
    fn create_directory(&self, path: &Path) -> Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path).on("create directory", path)
    }

    /// The free and total space of the file system that holds `path`.
    fn space(&self, path: &Path) -> Result<Space> {
        let stats = rustix::fs::statvfs(path).map_err(Into::into).on("measure", path)?;
        Ok(Space {
            free_bytes: stats.f_bavail.saturating_mul(stats.f_frsize),
            total_bytes: stats.f_blocks.saturating_mul(stats.f_frsize),
        })
    }

    /// Replaces a file's content durably: after a crash it holds the old bytes or the new.
    fn replace(&self, path: &Path, content: &[u8]) -> Result<()> {
        let staged = path.with_added_extension("tmp");
        let file = self.create(&staged)?;
        self.write(&file, 0, content)?;
        self.sync(&file)?;
        self.rename(&staged, path)?;
        self.sync_directory(path.parent().unwrap_or(Path::new(".")))
    }
}

/// Has the kernel begin to write a part of a file, so that the sync which follows has less to wait
/// for. It makes nothing durable, and that sync reports any failure.
#[allow(unsafe_code)]
pub fn start_writeback(file: &OpenFile, offset: u64, bytes: usize) {
    #[cfg(target_os = "linux")]
    if world::simulated().is_none() {
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&file.file);
        // SAFETY: the call takes no pointer, and `file` keeps the descriptor open.
        unsafe {
            libc::sync_file_range(descriptor, offset as _, bytes as _, libc::SYNC_FILE_RANGE_WRITE)
        };
    }
}

/// Text that changes when the machine restarts, or the file system of `directory` is mounted again. Either
/// can drop what was written and not synced. Only Linux tells.
pub fn mount_id(directory: &Path) -> Option<String> {
    match world::simulated() {
        Some(world) => Some(world.power_losses().to_string()),
        None => kernels_mount_id(directory),
    }
}

#[cfg(target_os = "linux")]
fn kernels_mount_id(directory: &Path) -> Option<String> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
    /// Linux has this since 6.8. Before that there is only the plain id, which a later mount can get again.
    const MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
    let ids = StatxFlags::MNT_ID | MNT_ID_UNIQUE;
    let mount = statx(CWD, directory, AtFlags::empty(), ids).ok()?.stx_mnt_id;
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {mount}\n", boot.trim_end()))
}

#[cfg(not(target_os = "linux"))]
fn kernels_mount_id(_: &Path) -> Option<String> {
    None
}

pub type SharedDisk = Arc<dyn Disk>;

/// The operating system's disk or, inside a simulated [`world`], that world's disk.
pub struct OsDisk;

struct RealDisk;

impl Disk for RealDisk {}

fn machine() -> &'static dyn Disk {
    match world::simulated() {
        Some(world) => world,
        None => &RealDisk,
    }
}

impl Disk for OsDisk {
    fn create(&self, path: &Path) -> Result<OpenFile> {
        machine().create(path)
    }

    fn write(&self, file: &OpenFile, offset: u64, bytes: &[u8]) -> Result<()> {
        machine().write(file, offset, bytes)
    }

    fn sync(&self, file: &OpenFile) -> Result<()> {
        machine().sync(file)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        machine().rename(from, to)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        machine().remove(path)
    }

    fn sync_directory(&self, path: &Path) -> Result<()> {
        machine().sync_directory(path)
    }

    fn create_directory(&self, path: &Path) -> Result<()> {
        machine().create_directory(path)
    }

    fn space(&self, path: &Path) -> Result<Space> {
        machine().space(path)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl Space {
    /// The free space to keep on this file system, if `slot_disk_reserve` is `setting`.
    pub fn reserve(self, setting: u64) -> u64 {
        setting.min(self.total_bytes / 10)
    }
}

pub struct OpenFile {
    pub file: File,
    pub path: PathBuf,
}

impl OpenFile {
    fn with(options: &mut OpenOptions, path: &Path) -> Result<OpenFile> {
        let file = options.read(true).write(true).open(path).on("open file", path)?;
        Ok(OpenFile { file, path: path.to_owned() })
    }
}

/// Makes a directory and its parents, private to their owner.
pub fn create_directory(path: &Path) -> Result<()> {
    OsDisk.create_directory(path)
}

/// Lists the names in a directory, sorted. A name that is not UTF-8 cannot be one of Wakeline's
/// files, and is left out.
pub fn list_directory(path: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(path).on("read directory", path)? {
        if let Ok(name) = entry.on("read directory", path)?.file_name().into_string() {
            names.push(name);
        }
    }
    names.sort();
    Ok(names)
}

/// Maps a file for reading. While the map lives, the caller must not shorten the file, nor change
/// bytes of it that anyone reads through the map.
#[allow(unsafe_code)]
pub fn map_file(file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: the data directory's lock keeps other servers out, and callers keep the rule above.
    unsafe { Mmap::map(file) }.on("map file", path)
}
