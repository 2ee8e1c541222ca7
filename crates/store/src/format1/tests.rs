//! Converts the store that `tests/fixtures/make-store` had the last release of format 1 write.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use tempfile::TempDir;
use wakeline_types::Oid;

use super::*;
use crate::tests::findings;
use crate::{Store, Vacuum};

fn unpacked() -> (TempDir, PathBuf) {
    let archive = include_bytes!("../../../../tests/fixtures/format-1-store.tar.gz");
    let scratch = TempDir::new().unwrap();
    tar::Archive::new(flate2::read::GzDecoder::new(&archive[..])).unpack(scratch.path()).unwrap();
    let directory = scratch.path().join("data");
    (scratch, directory)
}

type Versions = Vec<(Space, Vec<u8>, Version)>;

fn old_versions(directory: &Path) -> Result<Versions> {
    let mut versions = Vec::new();
    Reader::open(directory)?.read(Table::Versions, |key, body| {
        let entry = version(key, body)?;
        let row_key = entry.key[PREFIX_BYTES..].to_vec();
        versions.push((Space::of(entry.key), row_key, entry.to_version()));
        Ok(())
    })?;
    Ok(versions)
}

/// What `store` holds in the spaces of `old`.
fn new_versions(store: &Store, old: &Versions) -> Versions {
    let of_space = |space| {
        let versions = store.folded_versions(space).unwrap().into_iter();
        versions.map(move |(key, version)| (space, key, version))
    };
    old.chunk_by(|one, next| one.0 == next.0).flat_map(|same| of_space(same[0].0)).collect()
}

#[test]
fn a_conversion_keeps_every_version_and_knows_which_are_dead() {
    let (_scratch, directory) = unpacked();
    let old = old_versions(&directory).unwrap();
    let (checkpoint, high_water) = Reader::open(&directory).unwrap().state().unwrap();
    convert(&directory).and_then(|()| retire(&directory)).unwrap();
    let store = Store::open(&directory, Store::SMALL_BUDGET_BYTES).unwrap();
    assert_eq!((&*store.checkpoint(), store.high_water()), (&*checkpoint, high_water));
    assert!(new_versions(&store, &old) == old);
    assert_eq!(findings(&directory), []);

    let database = Oid(5);
    let dead = store.dead_versions(database);
    let dead_rows = dead.iter().filter(|(space, _)| **space != Space::catalog(database));
    assert_eq!(dead_rows.map(|(_, count)| count).sum::<u64>(), 60);
    let horizons = old.iter().map(|(space, ..)| (space.scope(), CommitNo::MAX)).collect();
    store.advance_horizons(&horizons, high_water).unwrap();
    let vacuum = Vacuum { database, spaces: None, horizons };
    while store.compact_some(Some(&vacuum)).unwrap() {}
    let mut left = new_versions(&store, &old);
    left.retain(|(space, ..)| *space != Space::catalog(space.database));
    assert_eq!(left.len(), 281, "the dropped table has gone, with the dead rows");
}

#[test]
fn no_damaged_byte_changes_what_is_read_and_the_check_finds_each_that_matters() {
    let (_scratch, directory) = unpacked();
    let path = directory.join(DATA_FILE);
    let sound = fs::read(&path).unwrap();
    let versions = old_versions(&directory).unwrap();
    let file = fs::File::options().write(true).open(&path).unwrap();
    let page_bytes = Pages::open(&path).unwrap().meta.page_bytes;
    // These bytes matter most: each page's header and first offsets, the rest of each meta page,
    // and the nodes at the end of each page.
    let telling = |at: &usize| match at % page_bytes {
        0..20 => true,
        20..152 => *at < 2 * page_bytes,
        within => within >= page_bytes - 4,
    };
    let mut refused = 0;
    for at in (0..sound.len()).filter(telling) {
        file.write_all_at(&[sound[at] ^ 1 << (at % 7)], at as u64).unwrap();
        match old_versions(&directory) {
            Ok(read) => assert!(read == versions, "byte {at}"),
            Err(error) => {
                assert_eq!(error.code, SqlState::DATA_CORRUPTED, "{error}");
                assert!(findings(&directory)[0].message.contains(DATA_FILE), "byte {at}");
                refused += 1;
            }
        }
        file.write_all_at(&sound[at..=at], at as u64).unwrap();
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn a_conversion_that_meets_damage_changes_nothing() {
    let (_scratch, directory) = unpacked();
    let path = directory.join(DATA_FILE);
    let mut bytes = fs::read(&path).unwrap();
    for at in
        (0..bytes.len() - 8).filter(|at| bytes[*at..].starts_with(b"row 250")).collect::<Vec<_>>()
    {
        bytes[at] ^= 1;
    }
    fs::write(&path, &bytes).unwrap();
    assert!(convert(&directory).unwrap_err().message.contains(DATA_FILE));
    let names = wakeline_types::disk::list_directory(&directory.join(DIRECTORY)).unwrap();
    assert_eq!(names, ["data.mdb"]);
}

#[test]
fn an_old_file_that_is_copied_back_does_not_replace_the_newer_store() {
    let (_scratch, directory) = unpacked();
    let old = fs::read(directory.join(DATA_FILE)).unwrap();
    convert(&directory).and_then(|()| retire(&directory)).unwrap();
    let store = Store::open(&directory, Store::SMALL_BUDGET_BYTES).unwrap();
    store.fold(store.seal(), &Horizons::new(), store.high_water() + 1, b"later").unwrap();
    fs::write(directory.join(DATA_FILE), old).unwrap();
    assert!(convert(&directory).unwrap_err().message.contains("is older than the store"));
    fs::remove_file(directory.join(DATA_FILE)).unwrap();
    assert_eq!(findings(&directory), []);
}
