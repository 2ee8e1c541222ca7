//! Verifies the base's file without using LMDB. This serves `wakeline check`, and also runs before
//! LMDB opens the file.

mod pages;
#[cfg(test)]
mod tests;
mod walk;

use std::path::Path;

use wakeline_types::{Error, Inspection, Lsn, Result};

use self::pages::{PageNo, Pages, Tree, damaged};
use self::walk::{Event, Found, Table, Walk};
use crate::base::{CHECKPOINT, HIGH_WATER, verified};
use crate::key::PREFIX_BYTES;
use crate::{DATA_FILE, Space};

/// Opening the base verifies all of a file up to this size. Verifying a larger file would make
/// start-up slow.
const VERIFIED_AT_OPEN_BYTES: u64 = 64 << 20;
/// The check reports this many damaged places one by one, and only counts the rest.
const NAMED_PLACES: u64 = 100;

/// What could be read of the base's `state` table.
#[derive(Default)]
pub struct StoredState {
    pub checkpoint: Option<Vec<u8>>,
    pub high_water: Lsn,
}

enum Finding {
    /// The file's structure is damaged, so it is not safe for LMDB to open.
    Structure(Error),
    /// One entry has a wrong checksum. A read of that entry detects the damage and fails.
    Checksum(Error),
    Progress(u64),
}

#[derive(Default)]
struct Survey {
    state: StoredState,
    versions: u64,
    damaged_ranges: DamagedRanges,
}

/// Verifies every page and every checksum in the base of `data_directory`.
pub fn check(data_directory: &Path, inspection: &mut dyn Inspection) -> Result<StoredState> {
    let Some(pages) = inspection.attempt(Pages::open(&data_directory.join(DATA_FILE)))? else {
        return Ok(StoredState::default());
    };
    let mut places = 0;
    let survey = survey(&pages, &Table::NAMED, &mut |finding| match finding {
        Finding::Progress(bytes) => inspection.progress("store", bytes, pages.file_bytes),
        Finding::Structure(damage) | Finding::Checksum(damage) => {
            places += 1;
            if places <= NAMED_PLACES {
                inspection.damage(damage);
            }
        }
    });
    if places > NAMED_PLACES {
        inspection.damage(damaged(format_args!("{} more places", places - NAMED_PLACES)));
    } else if places == 0 && survey.state.checkpoint.is_none() {
        inspection.damage(damaged("it holds no checkpoint"));
    }
    inspection.remark(format!(
        "store: {} row versions in {} pages",
        survey.versions,
        pages.count()
    ));
    Ok(survey.state)
}

/// Fails if the file has damaged pages that would mislead LMDB. A missing or empty file is
/// accepted, because LMDB is about to create it.
pub(crate) fn before_opening(path: &Path) -> Result<DamagedRanges> {
    if !path.metadata().is_ok_and(|file| file.len() > 0) {
        return Ok(DamagedRanges::default());
    }
    let pages = Pages::open(path)?;
    let small = pages.file_bytes <= VERIFIED_AT_OPEN_BYTES;
    let mut first = None;
    let tables: &[Table] = if small { &Table::NAMED } else { &[Table::State] };
    let survey = survey(&pages, tables, &mut |found| {
        if let Finding::Structure(damage) = found {
            first.get_or_insert(damage);
        }
    });
    first.map_or(Ok(survey.damaged_ranges), Err)
}

fn survey(pages: &Pages, tables: &[Table], report: &mut dyn FnMut(Finding)) -> Survey {
    let mut walk = Walk::new(pages);
    let mut survey = Survey::default();
    claim_free_pages(pages, &mut walk, report);
    let mut roots = Vec::new();
    let listed = walk.tree(Table::Tables, pages.meta.tables, &mut |event| {
        if let Some(found) = entry(event, report) {
            roots.push((found.key.to_vec(), Tree::parse(found.value, 0)));
        }
    });
    // A new file has no tables until its first transaction.
    for &table in tables.iter().filter(|_| listed && !roots.is_empty()) {
        let root = roots.iter().find(|(name, _)| name == table.name().as_bytes());
        let Some(&(_, Some(tree))) = root else {
            let why = format!("table \"{}\" has no valid root", table.name());
            report(Finding::Structure(damaged(why)));
            continue;
        };
        let mut last_named = None;
        walk.tree(table, tree, &mut |event| {
            let Some(found) = entry(event, report) else { return };
            if !survey.take(table, &found) && last_named.replace(found.page) != Some(found.page) {
                let fault = format!("has a wrong checksum{}", owner(table, found.key));
                let damage = pages.damage_at(found.page, table.name(), &fault);
                // Damage in `state` is fatal, because an entry with a damaged key would look as if
                // it had never been written.
                let vital = table == Table::State;
                report(if vital { Finding::Structure(damage) } else { Finding::Checksum(damage) });
            }
        });
    }
    survey
}

/// Returns the entry in `event`. Any other kind of event is reported as a finding.
fn entry<'a>(event: Event<'a>, report: &mut dyn FnMut(Finding)) -> Option<Found<'a>> {
    match event {
        Event::Entry(found) => return Some(found),
        Event::BadPage(damage) => report(Finding::Structure(damage)),
        Event::Progress(bytes) => report(Finding::Progress(bytes)),
    }
    None
}

fn owner(table: Table, key: &[u8]) -> String {
    if table != Table::Versions || key.len() < PREFIX_BYTES {
        return String::new();
    }
    let Space { database, id } = Space::of(key);
    format!(", in a row of database {database}, space {id}")
}

/// Marks the pages on LMDB's free list as accounted for. A wrong page number on that list would
/// make LMDB overwrite a page that is in use.
fn claim_free_pages(pages: &Pages, walk: &mut Walk<'_>, report: &mut dyn FnMut(Finding)) {
    let table = Table::FreeList;
    let mut free = Vec::<PageNo>::new();
    let listed = walk.tree(table, pages.meta.free_list, &mut |event| {
        let Some(found) = entry(event, report) else { return };
        // The value is a count, followed by that many page numbers.
        let mut words = found.value.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        match words.next().filter(|count| *count <= words.len() as u64) {
            Some(count) => free.extend(words.take(count as usize)),
            None => {
                let damage = pages.damage_at(found.page, table.name(), "has an invalid list");
                report(Finding::Structure(damage));
            }
        }
    });
    for page in free {
        if let Err(fault) = walk.claim(page) {
            report(Finding::Structure(pages.damage_at(page, table.name(), &fault)));
        }
    }
    // LMDB never writes a page that it allocates and frees in one transaction. The last pages may
    // therefore be missing from the file, provided that they are free.
    let mut absent = pages.count()..=pages.meta.last_page;
    if listed && absent.any(|page| !walk.is_claimed(page)) {
        let has = pages.file_bytes;
        let wanted = pages.offset_of(pages.meta.last_page + 1);
        report(Finding::Structure(damaged(format_args!("it has {has} bytes instead of {wanted}"))));
    }
}

impl Survey {
    /// Records an entry, and returns whether its checksum is valid.
    fn take(&mut self, table: Table, found: &Found<'_>) -> bool {
        let body = verified(found.key, found.value).ok();
        match (table, found.key, body) {
            (Table::Versions, key, _) => {
                self.versions += 1;
                self.damaged_ranges.record(key, body.is_some());
            }
            (Table::State, CHECKPOINT, Some(body)) => self.state.checkpoint = Some(body.to_vec()),
            (Table::State, HIGH_WATER, Some(body)) => {
                self.state.high_water = Lsn(body.try_into().map_or(0, u64::from_be_bytes));
            }
            _ => {}
        }
        body.is_some()
    }
}

/// The key ranges that contain a version with a wrong checksum.
///
/// The damage may be in the key itself, and then a search for the true key would find nothing and
/// report no error. The true key must lie between the keys of the two intact neighbours, so reads
/// of that whole range fail.
#[derive(Default)]
pub(crate) struct DamagedRanges {
    /// The ranges, in key order.
    ranges: Vec<DamagedRange>,
    last_sound: Vec<u8>,
}

struct DamagedRange {
    after: Vec<u8>,
    before: Option<Vec<u8>>,
}

impl DamagedRanges {
    /// Records whether a version is intact. Call it for every version, in key order.
    fn record(&mut self, key: &[u8], sound: bool) {
        let open = self.ranges.last_mut().filter(|range| range.before.is_none());
        match (open, sound) {
            (Some(range), true) => range.before = Some(key.to_vec()),
            (None, false) => {
                self.ranges.push(DamagedRange { after: self.last_sound.clone(), before: None })
            }
            _ => {}
        }
        if sound {
            key.clone_into(&mut self.last_sound);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Fails if the versions from `start` to `end` may include a damaged one.
    pub fn refuse(&self, start: &[u8], end: &[u8]) -> Result<()> {
        let earlier =
            |range: &DamagedRange| range.before.as_ref().is_some_and(|before| **before <= *start);
        match self.ranges.get(self.ranges.partition_point(earlier)) {
            Some(range) if *range.after < *end => Err(crate::base::damaged()),
            _ => Ok(()),
        }
    }
}
