//! What the store costs: alone in this process, and inside a server that takes a large load.

use std::hint::black_box;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::process::Io;
use wakeline_store::{
    Direction, Horizons, KeyRange, Op, Scan, SharedWriteSet, Space, Stamp, Store, View,
};
use wakeline_types::{CommitNo, Lsn, Oid};

use crate::rig::{Kind, Rig, timed};

const SPACE: Space = Space { database: Oid(5), id: Oid(100) };
const ROWS: u64 = 4_000_000;
const ROWS_A_FOLD: u64 = 400_000;
const ROWS_A_COMMIT: u64 = 4000;
const READS: u32 = 200_000;
const BUDGET_BYTES: usize = 256 << 20;

fn written_megabytes(process: &str) -> u64 {
    Io::from_file(format!("/proc/{process}/io")).unwrap().write_bytes >> 20
}

/// One thread stores rows of a 16-byte key and 100 random bytes, and reads them back.
pub fn alone() {
    println!("| Keys | Written | On disk | Get | 10-row range | Scan |\n|---|---|---|---|---|---|");
    measure("Sorted", |row| u128::from(row).to_be_bytes());
    measure("Random", |row| fastrand::Rng::with_seed(row).u128(..).to_be_bytes());
}

fn measure(name: &str, key_of: fn(u64) -> [u8; 16]) {
    let scratch = tempfile::tempdir().unwrap();
    let before = written_megabytes("self");
    let store = load(scratch.path(), key_of);
    let written = written_megabytes("self") - before;
    let files = scratch.path().join(wakeline_store::DIRECTORY).read_dir().unwrap();
    let on_disk = files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() >> 20;

    let view = View::committed(CommitNo(ROWS));
    let all = KeyRange::with_prefix(SPACE, &[]);
    let scan = |range: KeyRange, limit: u64| {
        let (mut scan, mut rows) = (Scan::new(range, Direction::Forward), 0);
        while rows < limit && scan.needs_batch() {
            scan.read_batch(&store, view).unwrap();
            while black_box(scan.next_row()).is_some() {
                rows += 1;
            }
        }
        rows
    };
    let any_key = || key_of(fastrand::u64(..ROWS));
    let each = |read: &dyn Fn()| timed(|| (0..READS).for_each(|_| read())) / READS;
    let get = each(&|| assert!(store.get(&SPACE.key(&any_key()), view).unwrap().is_some()));
    let range = each(&|| {
        let from_key = all.clone().from(KeyRange::with_prefix(SPACE, &any_key()), true);
        assert!(scan(from_key, 10) > 0);
    });
    let whole = timed(|| assert_eq!(scan(all.clone(), u64::MAX), ROWS));
    let rate = ROWS as f64 / whole.as_secs_f64() / 1e6;
    println!("| {name} | {written} MB | {on_disk} MB | {get:.1?} | {range:.1?} | {rate:.1}M/s |");
}

fn load(directory: &Path, key_of: fn(u64) -> [u8; 16]) -> Store {
    let store = Store::create(directory, BUDGET_BYTES).unwrap();
    let mut value = [0; 100];
    for first in (0..ROWS).step_by(ROWS_A_COMMIT as usize) {
        let set = SharedWriteSet::default();
        for row in first..first + ROWS_A_COMMIT {
            fastrand::fill(&mut value);
            set.write().put(&SPACE.key(&key_of(row)), Stamp(row), Op::Insert, &value);
        }
        store.publish(CommitNo(first / ROWS_A_COMMIT + 1), &set).unwrap();
        if (first + ROWS_A_COMMIT).is_multiple_of(ROWS_A_FOLD) {
            store.fold(store.seal(), &Horizons::new(), Lsn(first), b"checkpoint").unwrap();
            while store.compact_some(None).unwrap() {}
            store.remove_unused_files().unwrap();
        }
    }
    store
}

const RANDOM_KEYS_TABLE: &str = "CREATE TABLE big (id uuid PRIMARY KEY, v bytea)";

/// A statement that inserts rows of a random key and 128 bytes that do not compress.
fn insert(rows: u32) -> String {
    format!(
        "INSERT INTO big SELECT gen_random_uuid(), sha512(g::text::bytea) || sha512((-g)::text::bytea) \
         FROM generate_series(1, {rows}) g"
    )
}

/// What a server writes for rows with random keys, its log included.
pub fn writes() {
    println!("| Rows | Their size | Written | On disk |\n|---|---|---|---|");
    let rig = Rig::new(Kind::Wakeline);
    let server = rig.primary();
    server.sql(RANDOM_KEYS_TABLE);
    let mut client = server.connect();
    let mut rows = 0u64;
    for goal in [2_000_000, 20_000_000] {
        while rows < goal {
            client.query(&insert(2000));
            rows += 2000;
        }
        client.query("CHECKPOINT");
        let written = written_megabytes(&server.pid().to_string());
        let (size, on_disk) = ((rows * 144) >> 20, server.megabytes_in("base"));
        println!("| {rows} | {size} MB | {written} MB | {on_disk} MB |");
    }
}

/// One client commits single rows while another loads 2M rows with random keys: first in one
/// transaction, which 60 of 4,200 rows then follow, and then 2,000 rows at a time.
pub fn stalls() {
    println!("| Beside | Server | Commits | p99 | Slowest |\n|---|---|---|---|---|");
    let at_once = [vec![insert(2_000_000)], vec![insert(4200); 60]].concat();
    for (name, load) in [("One transaction", at_once), ("Batches", vec![insert(2000); 1000])] {
        for kind in [Kind::Wakeline, Kind::PostgreSql] {
            let rig = Rig::new(kind);
            let server = rig.primary();
            server.sql(RANDOM_KEYS_TABLE);
            server.sql("CREATE TABLE small (id int PRIMARY KEY)");
            let is_loaded = AtomicBool::new(false);
            let mut times: Vec<Duration> = std::thread::scope(|scope| {
                scope.spawn(|| {
                    let mut client = server.connect();
                    load.iter().for_each(|statement| drop(client.query(statement)));
                    client.query("CHECKPOINT");
                    is_loaded.store(true, Ordering::Relaxed);
                });
                let mut client = server.connect();
                let ids = (0..).take_while(|_| !is_loaded.load(Ordering::Relaxed));
                let commit = |id| {
                    std::thread::sleep(Duration::from_millis(1));
                    timed(|| drop(client.query(&format!("INSERT INTO small VALUES ({id})"))))
                };
                ids.map(commit).collect()
            });
            times.sort();
            let (count, p99, slowest) =
                (times.len(), times[times.len() * 99 / 100], times[times.len() - 1]);
            println!("| {name} | {kind:?} | {count} | {p99:.1?} | {slowest:.1?} |");
        }
    }
}
