//! The base as format 1 had it: one LMDB file. This module reads that file, to convert it or to
//! check it. Nothing else knows its layout, and nothing writes it.
//!
//! While the file exists it is the base. So a conversion takes effect when
//! the file is removed, and one that a crash cuts short is simply made again.

mod pages;
#[cfg(test)]
mod tests;
mod walk;

use std::path::Path;
use std::time::Duration;

use wakeline_types::checksum::{crc32c, crc32c_append};
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::{CommitNo, Error, Inspection, Lsn, Result, SqlState, world};

use self::pages::{PageNo, Pages, Tree, damaged};
use self::walk::{Event, Found, Table, Walk};
use crate::base::{Base, Fold};
use crate::key::PREFIX_BYTES;
use crate::version::Entry;
use crate::{DIRECTORY, Horizons, MANIFEST_FILE, Op, Space, StoredState, Version};

const DATA_FILE: &str = "base/data.mdb";
/// LMDB's table of readers. A server made it when it first opened a directory.
const LOCK_FILE: &str = "base/lock.mdb";

/// The key of a garbage note begins with a scope (5 bytes) and a commit number (8 bytes).
const NOTE_PREFIX_BYTES: usize = 5 + 8;
/// The check reports this many damaged places one by one, and only counts the rest.
const NAMED_PLACES: u64 = 100;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// Whether the data directory's base is in format 1.
pub fn is_present(data_directory: &Path) -> bool {
    data_directory.join(DATA_FILE).exists()
}

/// Whether a server that wrote format 1 has run in the directory, and not just been backed up to it.
pub fn has_been_opened(data_directory: &Path) -> bool {
    data_directory.join(LOCK_FILE).exists()
}

/// What a walk of a table yields.
enum Item<'a> {
    /// A key and its value, whose checksum has been verified and taken off.
    Entry(&'a [u8], &'a [u8]),
    Damage(Error),
    /// This many bytes of the file have been read.
    Progress(u64),
}

struct Reader {
    pages: Pages,
    free: Vec<PageNo>,
    roots: Vec<(Vec<u8>, Option<Tree>)>,
}

impl Reader {
    fn open(data_directory: &Path) -> Result<Reader> {
        let pages = Pages::open(&data_directory.join(DATA_FILE))?;
        let entries = |table, tree, free: &[PageNo]| {
            let (mut entries, mut damage) = (Vec::new(), None);
            Walk::new(&pages, free).tree(table, tree, &mut |event| match event {
                Event::Entry(found) => entries.push((found.key.to_vec(), found.value.to_vec())),
                Event::BadPage(cause) => drop(damage.get_or_insert(cause)),
                Event::Progress(_) => {}
            });
            damage.map_or(Ok(entries), Err)
        };
        let mut free = Vec::new();
        for (_, list) in entries(Table::FreeList, pages.meta.free_list, &[])? {
            // The list is a count, followed by that many page numbers.
            let mut words = list.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
            let count = words.next().unwrap_or(0);
            free.extend(words.take(count as usize));
        }
        let roots = entries(Table::Tables, pages.meta.tables, &free)?.into_iter();
        let roots = roots.map(|(name, root)| (name, Tree::parse(&root, 0))).collect();
        Ok(Reader { pages, free, roots })
    }

    /// Walks a whole table, and goes on after damage.
    fn survey(&self, table: Table, report: &mut dyn FnMut(Item<'_>)) {
        let root = self.roots.iter().find(|(name, _)| name == table.name().as_bytes());
        let Some(&(_, Some(tree))) = root else {
            let why = format!("table \"{}\" has no valid root", table.name());
            return report(Item::Damage(damaged(why)));
        };
        Walk::new(&self.pages, &self.free).tree(table, tree, &mut |event| {
            report(match event {
                Event::BadPage(damage) => Item::Damage(damage),
                Event::Progress(bytes) => Item::Progress(bytes),
                Event::Entry(Found { page, key, value }) => match verified(key, value) {
                    Some(body) => Item::Entry(key, body),
                    None => Item::Damage(self.pages.damage_at(
                        page,
                        table.name(),
                        "has a wrong checksum",
                    )),
                },
            });
        });
    }

    /// Passes each entry of a table to `take`, in key order, up to the first error.
    fn read(&self, table: Table, mut take: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        self.survey(table, &mut |item| match item {
            _ if outcome.is_err() => {}
            Item::Entry(key, value) => outcome = take(key, value),
            Item::Damage(damage) => outcome = Err(damage),
            Item::Progress(_) => {}
        });
        outcome
    }

    fn state(&self) -> Result<(Vec<u8>, Lsn)> {
        let (mut checkpoint, mut high_water) = (None, None);
        self.read(Table::State, |name, value| {
            match name {
                b"checkpoint" => checkpoint = Some(value.to_vec()),
                _ => high_water = value.try_into().ok().map(u64::from_be_bytes).map(Lsn),
            }
            Ok(())
        })?;
        checkpoint.zip(high_water).ok_or_else(|| damaged("it holds no checkpoint"))
    }
}

/// Every value begins with a checksum of its key and the rest of the value.
fn verified<'a>(key: &[u8], value: &'a [u8]) -> Option<&'a [u8]> {
    let (stored, body) = value.split_first_chunk()?;
    (u32::from_le_bytes(*stored) == crc32c_append(crc32c(key), body)).then_some(body)
}

/// A key of `versions` ends with its commit number, with every bit flipped.
fn version<'a>(key: &'a [u8], body: &'a [u8]) -> Result<Entry<'a>> {
    let key = key.split_last_chunk().filter(|(key, _)| key.len() >= PREFIX_BYTES);
    let ((key, stamp), (op, value)) =
        key.zip(body.split_first()).ok_or_else(|| damaged("a row version is cut short"))?;
    Ok(Entry { key, stamp: !u64::from_be_bytes(*stamp), op: Op::from_byte(*op)?, value })
}

/// A note says that a commit superseded a version of a key, or retired a space.
fn note(note: &[u8]) -> Result<Entry<'_>> {
    let split = note.split_first_chunk::<NOTE_PREFIX_BYTES>();
    let (prefix, key) = (split.filter(|(_, key)| key.len() >= PREFIX_BYTES))
        .ok_or_else(|| damaged("a garbage note is cut short"))?;
    let stamp = u64::from_be_bytes(*prefix.last_chunk().expect("the prefix ends with a commit"));
    Ok(Entry { key, stamp, op: Op::Delete, value: &[] })
}

/// Writes the base in format 2, beside the old file. It takes effect with [`retire`].
pub fn convert(data_directory: &Path) -> Result<()> {
    let reader = Reader::open(data_directory)?;
    let (checkpoint, high_water) = reader.state()?;
    require_no_newer_base(data_directory, high_water)?;
    let base = Base::empty(data_directory, 0);
    base.remove_strays()?;
    require_room(&reader, data_directory)?;
    tracing::info!("converting the store to format 2, from {} MB", reader.pages.file_bytes >> 20);
    let converted = copy_versions(&reader, &base, high_water, &checkpoint);
    // A conversion that fails must not leave the disk full.
    let removed = base.remove_unused_files();
    converted.and(removed).map(drop)
}

/// An old file that is copied back into a directory must not replace what has been written since.
/// What an interrupted conversion left is never newer than the old file.
fn require_no_newer_base(data_directory: &Path, high_water: Lsn) -> Result<()> {
    if Base::stored_high_water(data_directory).is_none_or(|other| other <= high_water) {
        return Ok(());
    }
    let message = format!("file \"{DATA_FILE}\" is older than the store in \"{MANIFEST_FILE}\"");
    Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(format!(
        "Move \"{DATA_FILE}\" away to keep the newer data. Restore a backup only into an empty directory."
    )))
}

fn require_room(reader: &Reader, data_directory: &Path) -> Result<()> {
    let free = OsDisk.space(data_directory)?.free_bytes;
    if free >= reader.pages.file_bytes {
        return Ok(());
    }
    // The file is often twice the size of what it holds, so a tight disk is worth a closer look.
    let mut needed = 0;
    reader.read(Table::Versions, |key, value| {
        needed += (key.len() + value.len()) as u64;
        Ok(())
    })?;
    if free >= needed {
        return Ok(());
    }
    let message = format!(
        "converting the store to format 2 may need {} MB of disk space, and {} MB are free",
        needed.div_ceil(1 << 20),
        free >> 20
    );
    Err(Error::new(SqlState::DISK_FULL, message)
        .hint("Nothing has been changed. Free some space, or go back to the earlier release."))
}

fn copy_versions(reader: &Reader, base: &Base, high_water: Lsn, checkpoint: &[u8]) -> Result<()> {
    // Clean-up has removed every version that was superseded before the oldest note of its scope.
    // Taking that as the horizon drops nothing, and keeps later versions from counting as garbage.
    let mut horizons = Horizons::new();
    let mut retirements = Vec::new();
    reader.read(Table::Garbage, |key, _| {
        let note = note(key)?;
        let before = CommitNo(note.stamp.saturating_sub(1));
        horizons.entry(Space::of(note.key).scope()).or_insert(before);
        retirements.extend(Space::retired_by(note.key).map(|_| key.to_vec()));
        Ok(())
    })?;
    let mut fold = Fold::new(base, |scope| horizons.get(&scope).copied().unwrap_or(CommitNo::MAX));
    retirements.iter().try_for_each(|key| fold.push(note(key)?))?;

    let total = reader.roots.iter().find(|(name, _)| name == Table::Versions.name().as_bytes());
    let total = total.and_then(|(_, tree)| *tree).map_or(0, |tree| tree.entries);
    let mut done = 0u64;
    let mut reported = world::now();
    reader.read(Table::Versions, |key, body| {
        done += 1;
        if done.is_multiple_of(1024) && world::now() >= reported + PROGRESS_INTERVAL {
            tracing::info!("converting the store: {}% done", done * 100 / total.max(done));
            reported = world::now();
        }
        fold.push(version(key, body)?)
    })?;
    fold.finish(high_water, checkpoint)?;
    tracing::info!("converted the store: {done} row versions");
    Ok(())
}

/// Removes the old file, once [`convert`] has succeeded.
pub fn retire(data_directory: &Path) -> Result<()> {
    if has_been_opened(data_directory) {
        OsDisk.remove(&data_directory.join(LOCK_FILE))?;
    }
    OsDisk.remove(&data_directory.join(DATA_FILE))?;
    OsDisk.sync_directory(&data_directory.join(DIRECTORY))
}

/// Every version of every catalog object, with its row key; newest first for each key.
pub(crate) fn catalog_versions(data_directory: &Path) -> Result<Vec<(Vec<u8>, Version)>> {
    let mut versions = Vec::new();
    Reader::open(data_directory)?.read(Table::Versions, |key, body| {
        let entry = version(key, body)?;
        let space = Space::of(entry.key);
        if space == Space::catalog(space.database) {
            versions.push((entry.key[PREFIX_BYTES..].to_vec(), entry.to_version()));
        }
        Ok(())
    })?;
    Ok(versions)
}

/// Verifies every page and every checksum that a conversion would read.
pub(crate) fn check(data_directory: &Path, inspection: &mut dyn Inspection) -> Result<StoredState> {
    let Some(reader) = inspection.attempt(Reader::open(data_directory))? else {
        return Ok(StoredState::default());
    };
    let state = inspection.attempt(reader.state())?;
    state
        .iter()
        .try_for_each(|(_, high_water)| require_no_newer_base(data_directory, *high_water))?;
    let (mut places, mut versions) = (0, 0u64);
    for table in [Table::Garbage, Table::Versions] {
        reader.survey(table, &mut |item| match item {
            Item::Entry(..) => versions += u64::from(table == Table::Versions),
            Item::Progress(bytes) => inspection.progress("store", bytes, reader.pages.file_bytes),
            Item::Damage(damage) => {
                places += 1;
                if places <= NAMED_PLACES {
                    inspection.damage(damage);
                }
            }
        });
    }
    if places > NAMED_PLACES {
        inspection.damage(damaged(format_args!("{} more places", places - NAMED_PLACES)));
    }
    inspection
        .remark(format!("store: {versions} row versions in format 1, which a start converts"));
    let (checkpoint, high_water) = state.unzip();
    Ok(StoredState { checkpoint, high_water: high_water.unwrap_or_default() })
}
