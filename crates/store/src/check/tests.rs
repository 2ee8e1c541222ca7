//! Tests that, whichever byte of the file is damaged, a read returns what was written or fails.

use std::fs;
use std::os::unix::fs::FileExt;

use tempfile::TempDir;
use wakeline_types::{CommitNo, Oid, SqlState};

use super::*;
use crate::{Direction, Horizons, KeyRange, Op, Scan, SharedWriteSet, Stamp, Store, View};

const SPACE: Space = Space { database: Oid(5), id: Oid(100) };
const ROWS: u16 = 150;

#[derive(Default)]
struct Findings(Vec<Error>);

impl Inspection for Findings {
    fn damage(&mut self, damage: Error) {
        self.0.push(damage);
    }

    fn remark(&mut self, _remark: String) {}

    fn progress(&mut self, _part: &'static str, _done_bytes: u64, _total_bytes: u64) {}
}

fn findings(directory: &Path) -> Vec<Error> {
    let mut findings = Findings::default();
    check(directory, &mut findings).unwrap();
    findings.0
}

/// Keys are far apart, so that damage can change one and leave it in order.
fn key(row: u16) -> [u8; 4] {
    (u32::from(row) << 16).to_be_bytes()
}

fn value(row: u16) -> Vec<u8> {
    vec![row as u8; if row == 70 { 5000 } else { 20 }]
}

/// Builds a store whose file has branch, leaf, overflow and free pages.
fn folded_store() -> TempDir {
    let directory = TempDir::new().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let set = SharedWriteSet::default();
    for row in 0..ROWS {
        set.write().put(SPACE.key(&key(row)), Stamp((row + 1).into()), Op::Insert, &value(row));
    }
    store.publish(CommitNo(1), &set).unwrap();
    store.fold(store.seal(), &Horizons::new(), Lsn(1), b"checkpoint").unwrap();
    directory
}

/// Panics if any read gives a wrong answer. Returns whether every read succeeded.
fn reads_whole(directory: &Path) -> bool {
    let refused = |error: Error| assert_eq!(error.code, SqlState::DATA_CORRUPTED, "{error}");
    let Ok(store) = Store::open(directory).map_err(refused) else { return false };
    let view = View::committed(CommitNo(1));
    let mut whole = store.checkpoint().map(|it| assert_eq!(it.unwrap(), b"checkpoint")).is_ok();
    for row in 0..ROWS {
        let found = store.get(&SPACE.key(&key(row)), view).map_err(refused);
        whole &= found.map(|found| assert_eq!(found.unwrap().value, value(row))).is_ok();
    }
    let mut scan = Scan::new(KeyRange::with_prefix(SPACE, &[]), Direction::Forward);
    let mut rows = 0;
    while scan.needs_batch() {
        let Ok(()) = scan.read_batch(&store, view).map_err(refused) else { return false };
        while scan.next_row().is_some() {
            rows += 1;
        }
    }
    assert_eq!(rows, ROWS);
    whole
}

#[test]
fn no_damaged_byte_changes_an_answer_and_the_check_finds_each_that_matters() {
    let directory = folded_store();
    let path = directory.path().join(DATA_FILE);
    let sound = fs::read(&path).unwrap();
    let file = fs::File::options().write(true).open(&path).unwrap();
    let page_bytes = Pages::open(&path).unwrap().meta.page_bytes;
    assert!(findings(directory.path()).is_empty() && reads_whole(directory.path()));
    // Damage the bytes that matter most: each page's header and first offsets, the rest of each
    // meta page, and the nodes at the end of each page.
    let telling = |at: &usize| match at % page_bytes {
        0..24 => true,
        24..152 => *at < 2 * page_bytes,
        within => within >= page_bytes - 64,
    };
    let mut noticed = 0;
    for at in (0..sound.len()).filter(telling) {
        file.write_all_at(&[sound[at] ^ 1 << (at % 7)], at as u64).unwrap();
        let named = !findings(directory.path()).is_empty();
        assert!(reads_whole(directory.path()) || named, "byte {at}");
        noticed += usize::from(named);
        file.write_all_at(&sound, 0).unwrap();
    }
    assert!(noticed > 300, "{noticed}");
}

#[test]
fn a_file_that_is_cut_short_is_refused_unless_it_loses_only_free_pages() {
    let directory = folded_store();
    let path = directory.path().join(DATA_FILE);
    let sound = fs::read(&path).unwrap();
    for length in (100..sound.len()).step_by(4096) {
        fs::write(&path, &sound[..length]).unwrap();
        let named = findings(directory.path()).iter().any(|it| it.message.contains(DATA_FILE));
        assert_eq!(reads_whole(directory.path()), !named, "{length} of {}", sound.len());
        assert!(named || length > sound.len() / 2, "{length} of {}", sound.len());
    }
}
