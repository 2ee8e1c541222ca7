//! Tests the store against a model. Test builds spill and batch at tiny sizes, so that every code
//! path runs.

use std::collections::BTreeMap;
use std::io::Read;

use tempfile::TempDir;
use wakeline_types::{CommitNo, Lsn, Oid, SqlState};

use crate::*;

const SPACE: Space = Space { database: Oid(5), id: Oid(100) };

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

fn scan(
    store: &Store,
    range: KeyRange,
    direction: Direction,
    view: View<'_>,
) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut scan = Scan::new(range, direction);
    let mut rows = Vec::new();
    while scan.needs_batch() {
        scan.read_batch(store, view).unwrap();
        while let Some(row) = scan.next_row() {
            rows.push((row.key.to_vec(), row.value.to_vec()));
        }
    }
    rows
}

fn contents(store: &Store, view: View<'_>) -> Model {
    scan(store, KeyRange::with_prefix(SPACE, &[]), Direction::Forward, view).into_iter().collect()
}

fn assert_reads(store: &Store, view: View<'_>, model: &Model, rng: &mut fastrand::Rng) {
    assert_eq!(&contents(store, view), model);
    let (low, high) = (rng.u16(..300).to_be_bytes(), rng.u16(300..700).to_be_bytes());
    let bound = |key: &[u8]| KeyRange::with_prefix(SPACE, key);
    let range = bound(&[]).from(bound(&low), true).to(bound(&high), false);
    let wanted = model
        .range(low.to_vec()..high.to_vec())
        .rev()
        .map(|(key, value)| (key.clone(), value.clone()));
    assert_eq!(scan(store, range, Direction::Backward, view), wanted.collect::<Vec<_>>());
    for key in [low, high] {
        let found = store.get(&SPACE.key(&key), view).unwrap().filter(Version::is_row);
        assert_eq!(found.map(|version| version.value).as_ref(), model.get(&key[..]));
    }
}

/// Makes random writes and savepoint rollbacks, to a write set and to `model` alike.
fn random_transaction(store: &Store, model: &mut Model, rng: &mut fastrand::Rng) -> SharedWriteSet {
    let set = SharedWriteSet::default();
    let mut savepoints = Vec::new();
    let writes = [3, 3, 3, 40, 900][rng.usize(..5)];
    for stamp in (1..=writes).map(Stamp) {
        match rng.u8(..100) {
            0 | 1 => savepoints.push((stamp, model.clone())),
            2 if !savepoints.is_empty() => {
                savepoints.truncate(rng.usize(1..=savepoints.len()));
                let (from, saved) = savepoints.last().unwrap().clone();
                set.write().undo(from, stamp);
                *model = saved;
            }
            _ => {}
        }
        let key = rng.u16(..600).to_be_bytes();
        let value = rng.u32(..).to_be_bytes();
        let op = match model.insert(key.to_vec(), value.to_vec()) {
            None => Op::Insert,
            Some(_) if rng.bool() => Op::Update,
            Some(_) => model.remove(&key[..]).map(|_| Op::Delete).unwrap(),
        };
        set.write().put(SPACE.key(&key), stamp, op, if op == Op::Delete { &[] } else { &value });
        store.spill_if_large(&set).unwrap();
    }
    set
}

fn checkpoint(store: &Store, horizon: u64) {
    let horizons = Horizons::from([(SPACE.scope(), CommitNo(horizon))]);
    store.fold(store.seal(), &horizons, Lsn(1), b"state").unwrap();
    while store.clean_some(&horizons, Lsn(1)).unwrap() {}
}

fn commit(store: &Store, number: u64, op: Op, keys: impl IntoIterator<Item = Key>) {
    let set = SharedWriteSet::default();
    for key in keys {
        set.write().put(key, Stamp(1), op, b"recognisable");
    }
    store.publish(CommitNo(number), &set).unwrap();
}

fn rows(count: u16) -> impl Iterator<Item = Key> {
    (0..count).map(|n| SPACE.key(&n.to_be_bytes()))
}

#[test]
fn every_snapshot_at_or_after_the_horizon_reads_what_the_model_held() {
    for seed in 0..6 {
        println!("seed {seed}");
        let directory = TempDir::new().unwrap();
        let mut rng = fastrand::Rng::with_seed(seed);
        let store = Store::open(directory.path()).unwrap();
        let mut history = vec![Model::new()];
        let mut horizon = 0;
        for number in 1..40 {
            let mut model = history[number - 1].clone();
            let set = random_transaction(&store, &mut model, &mut rng);
            let own = View { snapshot: CommitNo(number as u64 - 1), own: Some((&set, Stamp::MAX)) };
            assert_reads(&store, own, &model, &mut rng);
            assert_eq!(
                contents(&store, View { own: Some((&set, Stamp(1))), ..own }),
                history[number - 1]
            );
            store.publish(CommitNo(number as u64), &set).unwrap();
            history.push(model);
            if rng.u8(..5) == 0 {
                horizon = rng.usize(horizon..=number);
                checkpoint(&store, horizon as u64);
            }
            let snapshot = rng.usize(horizon..=number);
            assert_reads(
                &store,
                View::committed(CommitNo(snapshot as u64)),
                &history[snapshot],
                &mut rng,
            );
        }
        checkpoint(&store, 39);
        assert_eq!(
            store.folded_versions(SPACE).unwrap().len(),
            history[39].len(),
            "dead versions remain"
        );
        assert!(store.dead_versions(SPACE.database).unwrap().is_empty());
    }
}

#[test]
fn a_retired_space_goes_only_when_the_horizon_passes_its_retirement() {
    for retired in [SPACE, Space::whole(SPACE.database)] {
        let directory = TempDir::new().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let neighbour = Space { database: Oid(6), ..SPACE };
        commit(&store, 1, Op::Insert, rows(500).chain([neighbour.key(b"k")]));
        commit(&store, 2, Op::Delete, [retired.retirement()]);
        checkpoint(&store, 1);
        assert_eq!(contents(&store, View::committed(CommitNo(1))).len(), 500);
        checkpoint(&store, 2);
        assert!(store.folded_versions(SPACE).unwrap().is_empty());
        assert_eq!(store.folded_versions(neighbour).unwrap().len(), 1);
    }
}

#[test]
fn a_copy_holds_its_checkpoint_whatever_is_folded_meanwhile() {
    let directory = TempDir::new().unwrap();
    let target = TempDir::new().unwrap();
    let store = Store::open(directory.path()).unwrap();
    commit(&store, 1, Op::Insert, rows(2000));
    checkpoint(&store, 1);
    let mut copy = store.copy_base().unwrap();
    for number in 2..6 {
        commit(&store, number, Op::Update, rows(2000));
        checkpoint(&store, number);
    }
    let mut bytes = Vec::new();
    assert_eq!(copy.read_to_end(&mut bytes).unwrap() as u64, copy.size);
    std::fs::create_dir(target.path().join(DIRECTORY)).unwrap();
    std::fs::write(target.path().join(DATA_FILE), bytes).unwrap();
    let restored = Store::open(target.path()).unwrap();
    assert_eq!(contents(&restored, View::committed(CommitNo(1))).len(), 2000);
}

#[test]
fn a_damaged_value_is_an_error_and_never_data() {
    let directory = TempDir::new().unwrap();
    let store = Store::open(directory.path()).unwrap();
    commit(&store, 1, Op::Insert, rows(1));
    checkpoint(&store, 1);
    drop(store);
    let path = directory.path().join(DATA_FILE);
    let mut bytes = std::fs::read(&path).unwrap();
    let at = bytes.windows(12).position(|window| window == b"recognisable").unwrap();
    bytes[at] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    let read = Store::open(directory.path())
        .unwrap()
        .get(&SPACE.key(&[0, 0]), View::committed(CommitNo(1)));
    assert_eq!(read.unwrap_err().code, SqlState::DATA_CORRUPTED);
}

#[test]
fn the_longest_key_can_be_folded_and_cleaned() {
    let directory = TempDir::new().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let key = SPACE.key(&[7; MAX_KEY_BYTES]);
    commit(&store, 1, Op::Insert, [key.clone()]);
    commit(&store, 2, Op::Update, [key]);
    checkpoint(&store, 1);
    checkpoint(&store, 2);
    assert_eq!(store.folded_versions(SPACE).unwrap().len(), 1);
    let too_long = KeyRange::with_prefix(SPACE, &[7; 5000]);
    assert!(scan(&store, too_long, Direction::Forward, View::committed(CommitNo(2))).is_empty());
}

#[test]
fn a_queue_is_read_from_its_first_row_whatever_is_put_back_and_however_old_the_snapshot() {
    for seed in 0..8 {
        let directory = TempDir::new().unwrap();
        let mut rng = fastrand::Rng::with_seed(seed);
        let store = Store::open(directory.path()).unwrap();
        let mut history = vec![Model::new()];
        let mut next = 0u16;
        for number in 1..600 {
            let mut model = history[number - 1].clone();
            let set = SharedWriteSet::default();
            for stamp in
                (1..=[1, 1, 2, 12][rng.usize(..3 + usize::from(number % 50 == 0))]).map(Stamp)
            {
                let (key, op) = match (rng.u8(..40), model.keys().next()) {
                    (0, _) => (rng.u16(..=next).to_be_bytes().to_vec(), Op::Update),
                    (1..22, Some(first)) => (first.clone(), Op::Delete),
                    _ => {
                        next += 1;
                        (next.to_be_bytes().to_vec(), Op::Insert)
                    }
                };
                set.write().put(SPACE.key(&key), stamp, op, &[]);
                if op == Op::Delete {
                    model.remove(&key);
                } else {
                    model.insert(key, Vec::new());
                }
            }
            let own = View { snapshot: CommitNo(number as u64 - 1), own: Some((&set, Stamp::MAX)) };
            assert_eq!(contents(&store, own), model, "seed {seed}");
            store.publish(CommitNo(number as u64), &set).unwrap();
            history.push(model);
            let snapshot = number.saturating_sub([0, 0, 1, 20][rng.usize(..4)]);
            let found = contents(&store, View::committed(CommitNo(snapshot as u64)));
            assert_eq!(found, history[snapshot], "seed {seed}");
        }
    }
}

#[test]
fn a_scan_steps_over_the_deleted_keys_that_earlier_scans_passed() {
    let directory = TempDir::new().unwrap();
    let store = Store::open(directory.path()).unwrap();
    commit(&store, 1, Op::Insert, rows(5000));
    commit(&store, 2, Op::Delete, rows(4999));
    let batches = || {
        let mut scan = Scan::new(KeyRange::with_prefix(SPACE, &[]), Direction::Forward);
        let mut count = 0;
        while scan.needs_batch() {
            scan.read_batch(&store, View::committed(CommitNo(2))).unwrap();
            count += 1;
        }
        assert_eq!(scan.next_row().unwrap().key, 4999u16.to_be_bytes());
        count
    };
    assert_eq!([batches() > 4, batches() > 4, batches() > 1], [true, true, false]);
}

#[test]
fn a_key_that_is_folded_into_a_known_gap_is_still_found_taken() {
    let directory = TempDir::new().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let own = SharedWriteSet::default();
    let mut gaps = Gaps::default();
    let mut last_write = |key: u16| {
        store.last_write(&SPACE.key(&key.to_be_bytes()), (&own, Stamp(1)), &mut gaps).unwrap()
    };
    commit(&store, 1, Op::Insert, rows(10).skip(9));
    checkpoint(&store, 0);
    assert_eq!(
        [1, 2, 9, 1].map(&mut last_write),
        [None, None, Some((CommitNo(1), Op::Insert)), None]
    );
    commit(&store, 2, Op::Insert, rows(6).skip(5));
    checkpoint(&store, 0);
    assert_eq!(last_write(5), Some((CommitNo(2), Op::Insert)));
}
