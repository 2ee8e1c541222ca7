//! Tests the store against a model. Test builds spill and batch at tiny sizes, so that every code
//! path runs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::TempDir;
use wakeline_types::{CommitNo, Oid, SqlState};

use crate::*;

const SPACE: Space = Space { database: Oid(5), id: Oid(100) };

const BUDGET: usize = 1 << 20;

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

/// The keys whose second byte is one of `tails`, and the number of batches that it took to find them.
fn skip_scan(
    store: &Store,
    tails: &[u8],
    direction: Direction,
    view: View<'_>,
) -> (Vec<Vec<u8>>, usize) {
    let ranges = tails.iter().map(|tail| KeyRange::with_prefix(SPACE, &[*tail])).collect();
    let tails = Tails::new(Box::new(|key| key.get(1..)), ranges);
    let mut scan = Scan::new(KeyRange::with_prefix(SPACE, &[]), direction);
    let (mut keys, mut batches) = (Vec::new(), 0);
    while scan.needs_batch() {
        scan.read_batch(store, view).unwrap();
        scan.skip(&tails);
        keys.extend(std::iter::from_fn(|| scan.next_row().map(|row| row.key.to_vec())));
        batches += 1;
    }
    (keys, batches)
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
    let tails = [0, rng.u8(1..100), rng.u8(100..)];
    let mut wanted: Vec<_> = model.keys().filter(|key| tails.contains(&key[1])).cloned().collect();
    for direction in [Direction::Forward, Direction::Backward] {
        assert_eq!(skip_scan(store, &tails, direction, view).0, wanted);
        wanted.reverse();
    }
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
        set.write().put(&SPACE.key(&key), stamp, op, if op == Op::Delete { &[] } else { &value });
        store.spill_if_large(&set).unwrap();
    }
    set
}

fn fold(store: &Store, horizon: u64) -> Horizons {
    let horizons = Horizons::from([(SPACE.scope(), CommitNo(horizon))]);
    store.fold(store.seal(), &horizons, Lsn(1), b"state").unwrap();
    store.advance_horizons(&horizons, Lsn(1)).unwrap();
    horizons
}

/// Folds, and removes all that the horizon frees.
fn checkpoint(store: &Store, horizon: u64) {
    let vacuum = Vacuum { database: SPACE.database, spaces: None, horizons: fold(store, horizon) };
    while store.compact_some(Some(&vacuum)).unwrap() {}
    compact(store);
}

fn compact(store: &Store) {
    while store.compact_some(None).unwrap() {}
    store.remove_unused_files().unwrap();
}

/// The data files, by their path from the data directory, with their sizes.
fn files(directory: &Path) -> BTreeMap<String, u64> {
    let names = wakeline_types::disk::list_directory(&directory.join(DIRECTORY)).unwrap();
    let paths = names.iter().filter(|name| name.ends_with(".rows")).map(|it| format!("base/{it}"));
    paths.map(|path| (path.clone(), directory.join(path).metadata().unwrap().len())).collect()
}

pub(crate) fn findings(directory: &Path) -> Vec<Error> {
    let mut findings = Vec::<Error>::new();
    check(directory, &mut findings).unwrap();
    findings
}

fn commit(store: &Store, number: u64, op: Op, keys: impl IntoIterator<Item = Key>) {
    let set = SharedWriteSet::default();
    for key in keys {
        set.write().put(&key, Stamp(1), op, b"recognisable");
    }
    store.publish(CommitNo(number), &set).unwrap();
}

#[test]
fn a_skip_scan_reads_a_few_batches_for_each_head() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    let heads = [0, 7, u8::MAX];
    let keys = heads.into_iter().flat_map(|head| {
        (0..=u16::MAX)
            .step_by(4)
            .map(move |rest| SPACE.key(&[&[head], &rest.to_be_bytes()[..]].concat()))
    });
    commit(&store, 1, Op::Insert, keys);
    let view = View { snapshot: CommitNo(1), own: None };
    for direction in [Direction::Forward, Direction::Backward] {
        let (found, batches) = skip_scan(&store, &[100], direction, view);
        assert_eq!(found.len(), 64 * heads.len());
        assert!(batches <= 4 * heads.len(), "{batches} batches");
    }
}

#[test]
fn a_batch_leaves_the_versions_that_a_write_set_would() {
    let directories = [(); 2].map(|()| TempDir::new().unwrap());
    let [by_set, by_batch] =
        directories.each_ref().map(|it| Store::create(it.path(), BUDGET).unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    for commit in (1..200).map(CommitNo) {
        let values: Vec<_> = (0..rng.u8(1..10)).map(|_| vec![rng.u8(..); rng.usize(..2)]).collect();
        let set = SharedWriteSet::default();
        let mut writes = Vec::new();
        for (value, stamp) in values.iter().zip(1..) {
            let key = SPACE.key(&[rng.u8(..4)]);
            let op = [Op::Insert, Op::Update, Op::Delete][rng.usize(..3)];
            set.write().put(&key.clone(), Stamp(stamp), op, value);
            writes.push(Write { key, op, value });
        }
        by_set.publish(commit, &set).unwrap();
        by_batch.publish_batch(commit, &Batch::new(writes).unwrap()).unwrap();
        for key in (0..4).map(|it| SPACE.key(&[it])) {
            let view = View::committed(commit);
            assert_eq!(by_batch.get(&key, view), by_set.get(&key, view));
        }
    }
    assert_eq!(by_batch.dead_versions(SPACE.database), by_set.dead_versions(SPACE.database));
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
        let mut store = Store::create(directory.path(), BUDGET).unwrap();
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
            if rng.bool() {
                horizon = rng.usize(horizon..=number);
                fold(&store, horizon as u64);
                if rng.u8(..8) == 0 {
                    store = Store::open(directory.path(), BUDGET).unwrap();
                    store.recover().unwrap();
                }
            }
            // A merge is left unfinished at any point, and goes on after later folds.
            for _ in 0..rng.u8(..8) {
                store.compact_some(None).unwrap();
                store.remove_unused_files().unwrap();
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
        assert!(store.dead_versions(SPACE.database).is_empty());
        assert_eq!(findings(directory.path()), []);
    }
}

#[test]
fn a_retired_space_goes_only_when_the_horizon_passes_its_retirement() {
    for retired in [SPACE, Space::whole(SPACE.database)] {
        let directory = TempDir::new().unwrap();
        let store = Store::create(directory.path(), BUDGET).unwrap();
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
fn a_copy_holds_its_checkpoint_and_only_the_files_that_it_has_yet_to_read() {
    let directory = TempDir::new().unwrap();
    let target = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    commit(&store, 1, Op::Insert, rows(2000));
    checkpoint(&store, 1);
    let copy = store.copy_base();
    for number in 2..6 {
        commit(&store, number, Op::Update, rows(2000));
        checkpoint(&store, number);
    }
    fs::create_dir(target.path().join(DIRECTORY)).unwrap();
    for mut file in copy {
        let (path, mut bytes) = (file.path.clone(), vec![0; file.size as usize]);
        file.read(&mut bytes).unwrap();
        fs::write(target.path().join(&path), bytes).unwrap();
        drop(file);
        store.remove_unused_files().unwrap();
        assert!(!files(directory.path()).contains_key(&path));
    }
    let restored = Store::open(target.path(), BUDGET).unwrap();
    assert_eq!(contents(&restored, View::committed(CommitNo(1))).len(), 2000);
}

#[test]
fn every_damaged_byte_is_found_and_none_changes_an_answer() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    commit(&store, 1, Op::Insert, rows(60));
    fold(&store, 0);
    commit(&store, 2, Op::Delete, rows(3));
    fold(&store, 0);
    let view = View::committed(CommitNo(2));
    let read = |budget| {
        let store = Store::open(directory.path(), budget)?;
        for (number, key) in rows(60).enumerate() {
            assert_eq!(store.get(&key, view)?.unwrap().is_row(), number >= 3);
        }
        assert_eq!(store.folded_versions(SPACE)?.len(), 63);
        Ok::<_, Error>(())
    };
    for name in files(directory.path()).into_keys().chain([MANIFEST_FILE.into()]) {
        let path = directory.path().join(&name);
        let sound = fs::read(&path).unwrap();
        for at in 0..sound.len() {
            let mut bytes = sound.clone();
            bytes[at] ^= 1 << (at % 8);
            fs::write(&path, bytes).unwrap();
            // With no room in the cache, a section does not carry its leaves.
            let [cached, uncached] = [BUDGET, 1].map(|budget| read(budget).unwrap_err());
            for error in [cached, uncached, findings(directory.path()).remove(0)] {
                assert_eq!(error.code, SqlState::DATA_CORRUPTED, "{error}");
                assert!(error.message.contains(&name), "{error}");
            }
        }
        fs::write(&path, sound).unwrap();
    }
    read(BUDGET).and(read(1)).unwrap();
}

#[test]
fn keys_that_arrive_in_order_are_written_once_and_end_in_few_runs() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    let mut first_files = BTreeMap::new();
    for number in 1..=30 {
        commit(
            &store,
            number.into(),
            Op::Insert,
            rows(number * 188).skip(usize::from(number - 1) * 188),
        );
        checkpoint(&store, 0);
        if number == 1 {
            first_files = files(directory.path());
        }
    }
    let last_files = files(directory.path());
    assert!(first_files.keys().all(|name| last_files.contains_key(name)));
    assert!(store.most_runs() <= 4, "{}", store.most_runs());
    assert_eq!(contents(&store, View::committed(CommitNo(30))).len(), 30 * 188);
}

#[test]
fn a_file_that_small_spaces_share_gives_back_the_room_of_those_that_are_dropped() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    let spaces = || (1..=10).map(|id| Space { id: Oid(id), ..SPACE });
    commit(&store, 1, Op::Insert, spaces().map(|space| space.key(b"k")));
    checkpoint(&store, 1);
    let before = files(directory.path());
    assert_eq!(before.len(), 1);
    commit(&store, 2, Op::Delete, spaces().skip(1).map(Space::retirement));
    checkpoint(&store, 2);
    assert_eq!(files(directory.path()).values().sum::<u64>(), before.values().sum::<u64>() / 10);
}

#[test]
fn a_few_large_rows_among_many_small_ones_give_their_room_back() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let set = SharedWriteSet::default();
    for (number, key) in rows(500).enumerate() {
        let mut value = vec![0; if number % 100 == 0 { 20_000 } else { 4 }];
        rng.fill(&mut value);
        set.write().put(&key, Stamp(1), Op::Insert, &value);
    }
    store.publish(CommitNo(1), &set).unwrap();
    fold(&store, 1);
    commit(&store, 2, Op::Delete, rows(500).step_by(100));
    fold(&store, 2);
    compact(&store);
    assert!(files(directory.path()).values().sum::<u64>() < 20_000);
}

#[test]
fn runs_do_not_pile_up_above_a_merge_that_keeps_failing() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    commit(&store, 1, Op::Insert, rows(10));
    fold(&store, 1);
    let (damaged, bytes) = files(directory.path()).pop_first().unwrap();
    fs::write(directory.path().join(damaged), vec![0; bytes as usize]).unwrap();
    for number in 2..60 {
        commit(&store, number, Op::Update, rows(10));
        // `VACUUM` tries the failed merge again at once.
        let vacuum =
            Vacuum { database: SPACE.database, spaces: None, horizons: fold(&store, number) };
        assert!(store.compact_some(Some(&vacuum)).is_err());
        compact(&store);
    }
    assert!(store.most_runs() <= 7, "{}", store.most_runs());
}

#[test]
fn an_old_snapshot_finds_its_version_among_thousands_of_one_row() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    for number in 1..=2000 {
        commit(&store, number, if number == 1 { Op::Insert } else { Op::Update }, rows(2));
        if number % 100 == 0 {
            checkpoint(&store, 0);
        }
    }
    for snapshot in (1..=2000).step_by(37).map(CommitNo) {
        let view = View::committed(snapshot);
        assert!(rows(2).all(|key| store.get(&key, view).unwrap().unwrap().commit == snapshot));
        for direction in [Direction::Forward, Direction::Backward] {
            let mut scan = Scan::new(KeyRange::with_prefix(SPACE, &[]), direction);
            scan.read_batch(&store, view).unwrap();
            assert_eq!(
                [(); 3].map(|()| Some(scan.next_row()?.commit)),
                [Some(snapshot), Some(snapshot), None]
            );
        }
    }
    checkpoint(&store, 2000);
    assert_eq!(store.folded_versions(SPACE).unwrap().len(), 2);
}

#[test]
fn many_open_write_sets_stay_within_the_budget() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), 256 << 10).unwrap();
    let sets: Vec<_> = (0..100).map(|_| SharedWriteSet::default()).collect();
    for set in &sets {
        for (stamp, key) in rows(50).enumerate() {
            set.write().put(&key, Stamp(stamp as u64), Op::Insert, &[7; 60]);
            store.spill_if_large(set).unwrap();
        }
    }
    assert!(sets.iter().map(|set| set.read().memory_bytes()).sum::<usize>() < 128 << 10);
    assert!(sets.iter().all(|set| rows(50).all(|key| set.read().holds(&key).unwrap())));
}

#[test]
fn the_longest_key_can_be_folded_and_cleaned() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    let key = SPACE.key(&[7; MAX_KEY_BYTES]);
    commit(&store, 1, Op::Insert, [key.clone()]);
    commit(&store, 2, Op::Update, [key]);
    checkpoint(&store, 1);
    checkpoint(&store, 2);
    assert_eq!(store.folded_versions(SPACE).unwrap().len(), 1);
    let too_long = KeyRange::with_prefix(SPACE, &[7; MAX_KEY_BYTES + 1]);
    assert!(scan(&store, too_long, Direction::Forward, View::committed(CommitNo(2))).is_empty());
}

#[test]
fn a_queue_is_read_from_its_first_row_whatever_is_put_back_and_however_old_the_snapshot() {
    for seed in 0..8 {
        let directory = TempDir::new().unwrap();
        let mut rng = fastrand::Rng::with_seed(seed);
        let store = Store::create(directory.path(), BUDGET).unwrap();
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
                set.write().put(&SPACE.key(&key), stamp, op, &[]);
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
            let view = View::committed(CommitNo(snapshot as u64));
            let backward =
                scan(&store, KeyRange::with_prefix(SPACE, &[]), Direction::Backward, view);
            assert!(backward.into_iter().rev().eq(found), "seed {seed}");
        }
    }
}

#[test]
fn a_scan_steps_over_the_deleted_keys_that_earlier_scans_passed() {
    let key = |number: u16| SPACE.key(&number.to_be_bytes());
    for direction in [Direction::Forward, Direction::Backward] {
        let directory = TempDir::new().unwrap();
        let store = Store::create(directory.path(), BUDGET).unwrap();
        commit(&store, 1, Op::Insert, rows(30_000));
        commit(&store, 2, Op::Delete, (1..29_999).map(key));
        let rows_and_batches = |snapshot| {
            let mut scan = Scan::new(KeyRange::with_prefix(SPACE, &[]), direction);
            let (mut rows, mut batches) = (0, 0);
            while scan.needs_batch() {
                scan.read_batch(&store, View::committed(CommitNo(snapshot))).unwrap();
                rows += std::iter::from_fn(|| scan.next_row().map(drop)).count();
                batches += 1;
            }
            (rows, batches)
        };
        assert!(matches!(rows_and_batches(2), (2, 15..)));
        (0..4).for_each(|_| assert_eq!(rows_and_batches(2).0, 2));
        assert!(matches!(rows_and_batches(2), (2, ..6)), "{:?}", rows_and_batches(2));
        commit(&store, 3, Op::Insert, [key(15_000)]);
        assert!(matches!(rows_and_batches(3), (3, ..8)), "{:?}", rows_and_batches(3));
        assert_eq!(rows_and_batches(1).0, 30_000);
    }
}

#[test]
fn a_row_that_is_committed_while_a_gap_is_being_proven_keeps_it_from_being_noted() {
    let gaps = crate::gaps::Gaps::default();
    let range = KeyRange::with_prefix(SPACE, &[]);
    let known = |snapshot| gaps.at_start_of(&range, Direction::Forward, CommitNo(snapshot));
    gaps.publish(CommitNo(2), |_| Ok(None)).unwrap();
    let commit_a_row = |_| gaps.publish(CommitNo(3), |_| Ok(Some(SPACE.key(b"k")))).map(|()| false);
    gaps.note(&range, CommitNo(1), commit_a_row).unwrap();
    assert_eq!(known(3), None);
    gaps.note(&range, CommitNo(1), |snapshot| Ok(snapshot != CommitNo(3))).unwrap();
    assert_eq!([known(2), known(3)], [None, Some(range.clone())]);
}

#[test]
fn a_vacancy_lies_beyond_every_layer_and_run_and_ends_with_the_next_commit() {
    let directory = TempDir::new().unwrap();
    let store = Store::create(directory.path(), BUDGET).unwrap();
    let key = |number: u16| SPACE.key(&number.to_be_bytes());
    let begins_at = |number| {
        let [before, at] = [number - 1, number].map(|it| store.vacancy_from(&key(it)).unwrap());
        before.is_none() && at.is_some()
    };
    commit(&store, 1, Op::Insert, rows(3));
    assert!(begins_at(3), "a small commit");
    commit(&store, 2, Op::Insert, rows(5000).skip(3));
    assert!(begins_at(5000), "a large commit");
    checkpoint(&store, 2);
    assert!(begins_at(5000), "the base");

    let vacancy = store.vacancy_from(&key(6000)).unwrap().unwrap();
    let elsewhere = Space { id: Oid(101), ..SPACE }.key(&[]);
    let vacant =
        [key(5999), key(6000), key(7000), elsewhere].map(|it| store.is_vacant(&vacancy, &it));
    assert_eq!(vacant, [false, true, true, false]);
    commit(&store, 3, Op::Insert, rows(7001).skip(7000));
    assert!(!store.is_vacant(&vacancy, &key(7000)));
}
