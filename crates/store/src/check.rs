//! Verifies the base's file without LMDB: for `wakeline check`, and before LMDB is let near it.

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

/// Up to this size, opening the base verifies all of it. A larger one would make a start slow.
const VERIFIED_AT_OPEN_BYTES: u64 = 64 << 20;
/// Damage beyond this many places is only counted.
const NAMED_PLACES: u64 = 100;

/// What could be read of the base's `state` table.
#[derive(Default)]
pub struct StoredState {
    pub checkpoint: Option<Vec<u8>>,
    pub high_water: Lsn,
}

enum Finding {
    /// LMDB cannot be trusted with the file.
    Structure(Error),
    /// One entry is wrong, which whoever reads it will notice.
    Checksum(Error),
    Progress(u64),
}

#[derive(Default)]
struct Survey {
    state: StoredState,
    versions: u64,
    doubts: Doubts,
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

/// Refuses a file whose pages would mislead LMDB. An absent or empty one is about to be made.
pub(crate) fn before_opening(path: &Path) -> Result<Doubts> {
    if !path.metadata().is_ok_and(|file| file.len() > 0) {
        return Ok(Doubts::default());
    }
    let pages = Pages::open(path)?;
    let small = pages.file_bytes <= VERIFIED_AT_OPEN_BYTES;
    let mut first = None;
    let survey =
        survey(&pages, if small { &Table::NAMED } else { &[Table::State] }, &mut |found| {
            if let Finding::Structure(damage) = found {
                first.get_or_insert(damage);
            }
        });
    first.map_or(Ok(survey.doubts), Err)
}

fn survey(pages: &Pages, tables: &[Table], tell: &mut dyn FnMut(Finding)) -> Survey {
    let (mut walk, mut survey) = (Walk::new(pages), Survey::default());
    claim_free_pages(pages, &mut walk, tell);
    let mut roots = Vec::new();
    let listed = walk.tree(Table::Tables, pages.meta.tables, &mut |event| {
        roots.extend(entry(event, tell).map(|it| (it.key.to_vec(), Tree::parse(it.value, 0))));
    });
    // A new file has no tables until its first transaction.
    for &table in tables.iter().filter(|_| listed && !roots.is_empty()) {
        let root = roots.iter().find(|(name, _)| name == table.name().as_bytes());
        let Some(&(_, Some(tree))) = root else {
            let why = format!("table \"{}\" has no valid root", table.name());
            tell(Finding::Structure(damaged(why)));
            continue;
        };
        let mut last_named = None;
        walk.tree(table, tree, &mut |event| {
            let Some(found) = entry(event, tell) else { return };
            if !survey.take(table, &found) && last_named.replace(found.page) != Some(found.page) {
                let fault = format!("has a wrong checksum{}", owner(table, found.key));
                let damage = pages.damage_at(found.page, table.name(), &fault);
                // With its key damaged, an entry of `state` would pass for one never written.
                let vital = table == Table::State;
                tell(if vital { Finding::Structure(damage) } else { Finding::Checksum(damage) });
            }
        });
    }
    survey
}

/// Passes on whatever is not an entry.
fn entry<'a>(event: Event<'a>, tell: &mut dyn FnMut(Finding)) -> Option<Found<'a>> {
    match event {
        Event::Entry(found) => return Some(found),
        Event::BadPage(damage) => tell(Finding::Structure(damage)),
        Event::Progress(bytes) => tell(Finding::Progress(bytes)),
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

/// A wrong number here would have LMDB write over a page that is in use.
fn claim_free_pages(pages: &Pages, walk: &mut Walk<'_>, tell: &mut dyn FnMut(Finding)) {
    let (table, mut free) = (Table::FreeList, Vec::<PageNo>::new());
    let listed = walk.tree(table, pages.meta.free_list, &mut |event| {
        let Some(found) = entry(event, tell) else { return };
        // A count, and that many page numbers.
        let mut words = found.value.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        match words.next().filter(|count| *count <= words.len() as u64) {
            Some(count) => free.extend(words.take(count as usize)),
            None => {
                let damage = pages.damage_at(found.page, table.name(), "has an invalid list");
                tell(Finding::Structure(damage));
            }
        }
    });
    for page in free {
        if let Err(fault) = walk.claim(page) {
            tell(Finding::Structure(pages.damage_at(page, table.name(), &fault)));
        }
    }
    // LMDB does not write a page that it frees at once, so the last pages may be absent if free.
    let mut absent = pages.count()..=pages.meta.last_page;
    if listed && absent.any(|page| !walk.is_claimed(page)) {
        let (has, wanted) = (pages.file_bytes, pages.offset_of(pages.meta.last_page + 1));
        tell(Finding::Structure(damaged(format_args!("it has {has} bytes instead of {wanted}"))));
    }
}

impl Survey {
    /// Returns whether the entry's checksum holds.
    fn take(&mut self, table: Table, found: &Found<'_>) -> bool {
        let body = verified(found.key, found.value).ok();
        match (table, found.key, body) {
            (Table::Versions, key, _) => {
                self.versions += 1;
                self.doubts.pass(key, body.is_some());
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

/// Where versions with a wrong checksum lie. The damage may be in the key, and then a search for the
/// true key would find nothing and notice nothing. That key is between its sound neighbours'.
#[derive(Default)]
pub(crate) struct Doubts {
    /// In order.
    gaps: Vec<Gap>,
    last_sound: Vec<u8>,
}

struct Gap {
    after: Vec<u8>,
    before: Option<Vec<u8>>,
}

impl Doubts {
    /// Takes each version's key, in order.
    fn pass(&mut self, key: &[u8], sound: bool) {
        let open = self.gaps.last_mut().filter(|gap| gap.before.is_none());
        match (open, sound) {
            (Some(gap), true) => gap.before = Some(key.to_vec()),
            (None, false) => self.gaps.push(Gap { after: self.last_sound.clone(), before: None }),
            _ => {}
        }
        if sound {
            key.clone_into(&mut self.last_sound);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.gaps.is_empty()
    }

    /// Fails if the versions from `start` to `end` may include a damaged one.
    pub fn refuse(&self, start: &[u8], end: &[u8]) -> Result<()> {
        let earlier = |gap: &Gap| gap.before.as_ref().is_some_and(|before| **before <= *start);
        match self.gaps.get(self.gaps.partition_point(earlier)) {
            Some(gap) if *gap.after < *end => Err(crate::base::damaged()),
            _ => Ok(()),
        }
    }
}
