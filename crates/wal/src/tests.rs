//! Tests of the log on real files, with a disk that can lose, tear and fail writes.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tempfile::TempDir;
use wakeline_timeline::{History, SegmentSize};
use wakeline_types::disk::{Disk, OpenFile, OsDisk};
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Lsn, Oid, Result, SqlState, SystemId, TimelineId, Xid};

use crate::*;

const MB: usize = 1 << 20;
const START: Lsn = Lsn(MB as u64);
const EMPTY: Tip = Tip { end: START, checksum: 0 };
const CHUNK: Record =
    Record::Chunk(crate::Chunk { database: Oid(5), xid: Xid(7), only_rows_of: None, origin: None });

/// A disk that remembers the bytes that each unsynced write replaced, so that it can undo them.
#[derive(Default)]
struct FragileDisk {
    unsynced: Mutex<Vec<(PathBuf, u64, Vec<u8>)>>,
    syncs_fail: AtomicBool,
    /// The writes that a failed sync covered. No later sync makes them durable unless they are
    /// written again.
    stranded: Mutex<Vec<(PathBuf, u64, Vec<u8>)>>,
    /// The files that were removed since a directory was last synced.
    removed: Mutex<Vec<PathBuf>>,
}

impl Disk for FragileDisk {
    fn write(&self, open: &OpenFile, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut before = vec![0; bytes.len()];
        if open.file.read_exact_at(&mut before, offset).is_ok() {
            self.unsynced.lock().push((open.path.clone(), offset, before));
        }
        let written = offset..offset + bytes.len() as u64;
        self.stranded.lock().retain(|(path, at, _)| *path != open.path || !written.contains(at));
        OsDisk.write(open, offset, bytes)
    }

    fn sync(&self, open: &OpenFile) -> Result<()> {
        if self.syncs_fail.load(Ordering::SeqCst) {
            self.stranded.lock().extend(self.unsynced.lock().iter().cloned());
            return Err(Error::new(SqlState::IO_ERROR, "injected failure"));
        }
        self.unsynced.lock().retain(|(path, ..)| *path != open.path);
        Ok(())
    }

    fn remove(&self, path: &Path) -> Result<()> {
        self.removed.lock().push(path.to_owned());
        OsDisk.remove(path)
    }

    fn sync_directory(&self, _: &Path) -> Result<()> {
        if self.syncs_fail.load(Ordering::SeqCst) {
            return Err(Error::new(SqlState::IO_ERROR, "injected failure"));
        }
        self.removed.lock().clear();
        Ok(())
    }
}

impl FragileDisk {
    /// Simulates a power loss, in which each unsynced sector is kept or lost at random.
    fn lose_power(&self, rng: &mut fastrand::Rng) {
        for (path, offset, before) in self.unsynced.lock().drain(..).rev() {
            let open = OsDisk.open(&path).unwrap();
            for (index, sector) in before.chunks(512).enumerate().filter(|_| rng.u8(..8) == 0) {
                OsDisk.write(&open, offset + index as u64 * 512, sector).unwrap();
            }
        }
        self.syncs_fail.store(false, Ordering::SeqCst);
    }
}

struct Bench {
    directory: TempDir,
    disk: Arc<FragileDisk>,
}

impl Bench {
    fn new() -> Bench {
        Bench { directory: TempDir::new().unwrap(), disk: Arc::default() }
    }

    fn segments(&self) -> Arc<Segments> {
        let size = SegmentSize::from_megabytes(1).unwrap();
        Segments::open(self.disk.clone(), self.directory.path(), SystemId(9), size).unwrap()
    }

    fn recover(&self) -> Result<Wal> {
        let segments = self.segments();
        let tip = recover(&segments, START, EMPTY, Author::ThisNode)?;
        Ok(Wal::new(segments, tip))
    }

    fn flip(&self, position: Lsn) {
        let segments = self.segments();
        let open = OsDisk.open(&segments.directory().join(segments.file_name(position))).unwrap();
        let mut byte = [0];
        let offset = segments.size().offset_of(position);
        open.file.read_exact_at(&mut byte, offset).unwrap();
        OsDisk.write(&open, offset, &[!byte[0]]).unwrap();
    }
}

fn write(wal: &Wal, body: &[u8]) -> Header {
    let header = wal.append_with(&CHUNK, Payload::new(body));
    wal.flush(drop).unwrap();
    header
}

fn bodies(wal: &Wal) -> Vec<Vec<u8>> {
    let mut reader = wal.reader();
    let mut position = START;
    let mut bodies = Vec::new();
    while position < wal.flushed() {
        let header = reader.header(position).unwrap();
        bodies.push(reader.record(&header).unwrap().1.to_vec());
        position = header.end();
    }
    bodies
}

#[test]
fn log_that_a_failed_sync_left_in_the_cache_is_written_again() {
    let bench = Bench::new();
    let wal = bench.recover().unwrap();
    write(&wal, b"synced");
    bench.disk.syncs_fail.store(true, Ordering::SeqCst);
    wal.append_with(&CHUNK, Payload::new(b"cached"));
    wal.flush(drop).unwrap_err();
    drop(wal);

    bench.disk.syncs_fail.store(false, Ordering::SeqCst);
    write(&bench.recover().unwrap(), b"acknowledged");
    for (path, offset, before) in bench.disk.stranded.lock().drain(..) {
        OsDisk.write(&OsDisk.open(&path).unwrap(), offset, &before).unwrap();
    }
    assert_eq!(bodies(&bench.recover().unwrap()), [&b"synced"[..], b"cached", b"acknowledged"]);
}

#[test]
fn records_larger_than_a_segment_come_back_whole() {
    let bench = Bench::new();
    let written = vec![vec![1; MB - 40], vec![2; 10], vec![3; 3 * MB], vec![]];
    let wal = bench.recover().unwrap();
    for body in &written {
        write(&wal, body);
    }
    assert_eq!(bodies(&bench.recover().unwrap()), written);
}

#[test]
fn power_cuts_keep_all_that_was_flushed_and_a_prefix_of_the_rest() {
    for seed in 0..10 {
        let bench = Bench::new();
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut appended = Vec::new();
        let mut flushed = 0;
        for _ in 0..6 {
            let wal = bench.recover().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            let found = bodies(&wal);
            assert!(found.len() >= flushed && appended.starts_with(&found), "seed {seed}");
            appended = found;
            for last_batch in [false, true] {
                flushed = appended.len();
                for _ in 0..rng.usize(1..20) {
                    let scale = rng.usize(4..17);
                    appended.push(vec![rng.u8(..); rng.usize(..1 << scale)]);
                    wal.append_with(&CHUNK, Payload::new(appended.last().unwrap()));
                }
                bench.disk.syncs_fail.store(last_batch, Ordering::SeqCst);
                assert_eq!(wal.flush(drop).is_err(), last_batch);
            }
            bench.disk.lose_power(&mut rng);
        }
    }
}

#[test]
fn damage_in_flushed_log_is_named_and_nothing_is_cut() {
    for offset in [0, 5, 22, 100] {
        let bench = Bench::new();
        let wal = bench.recover().unwrap();
        let victim = write(&wal, &[7; 2 * MB]);
        write(&wal, b"proof");
        bench.flip(victim.start + offset);
        let error = bench.recover().err().unwrap();
        assert!(
            error.message.contains("0/100000, in file \"000000010000000000000001\""),
            "{error}"
        );
        bench.flip(victim.start + offset);
        assert_eq!(bench.recover().unwrap().tip(), wal.tip());
    }
}

#[test]
fn a_failed_sync_is_never_retried() {
    let bench = Bench::new();
    let wal = bench.recover().unwrap();
    let flushed = write(&wal, b"safe").end();
    bench.disk.syncs_fail.store(true, Ordering::SeqCst);
    let lost = wal.append(&CHUNK);
    assert!(wal.flush(|_| panic!("told of a flush that failed")).is_err());
    bench.disk.syncs_fail.store(false, Ordering::SeqCst);
    assert!(wal.flush(drop).is_err() && wal.wait_for_flush(lost.end()).is_err());
    assert_eq!(wal.flushed(), flushed);
}

#[test]
fn only_the_oldest_segment_is_in_doubt_while_old_log_is_freed() {
    let bench = Bench::new();
    let wal = bench.recover().unwrap();
    write(&wal, &vec![1; 3 * MB]);
    bench.disk.syncs_fail.store(true, Ordering::SeqCst);
    assert!(wal.segments().remove_before(wal.flushed(), None).is_err());
    let oldest = wal.segments().directory().join(wal.segments().file_name(START));
    assert_eq!(*bench.disk.removed.lock(), [oldest]);
}

#[test]
fn a_log_that_was_freed_up_to_its_end_goes_on_after_a_restart() {
    for recycles in [false, true] {
        let bench = Bench::new();
        let wal = bench.recover().unwrap();
        write(&wal, &vec![1; MB - HEADER_BYTES - 12]);
        let tip = wal.tip();
        wal.segments().remove_before(tip.end, recycles.then_some(tip.end)).unwrap();
        drop(wal);

        let segments = bench.segments();
        assert_eq!(recover(&segments, tip.end, tip, Author::ThisNode), Ok(tip));
        assert_eq!(segments.oldest(), tip.end);
        let wal = Wal::new(segments, tip);
        let header = write(&wal, b"next");
        assert_eq!(wal.reader().record(&header).unwrap().1, b"next");
    }
}

#[test]
fn recycled_segments_never_read_as_log_and_mapped_ones_stay_readable() {
    let bench = Bench::new();
    let wal = bench.recover().unwrap();
    let exactly_a_segment = vec![1; MB - HEADER_BYTES - 12];
    let headers: Vec<_> = (0..3).map(|_| write(&wal, &exactly_a_segment)).collect();
    assert_eq!(wal.flushed(), START + 3 * MB as u64);
    let mut slow = wal.reader();
    slow.header(START).unwrap();
    wal.segments().remove_before(wal.flushed(), Some(wal.flushed())).unwrap();
    let checkpoint = wal.tip();
    write(&wal, &exactly_a_segment);
    write(&wal, b"in a recycled file");

    assert_eq!(slow.record(&headers[0]).unwrap().1, exactly_a_segment);
    assert_eq!(slow.header(headers[1].start).unwrap_err().code, SqlState::UNDEFINED_FILE);
    let segments = bench.segments();
    assert_eq!(segments.present().unwrap().len(), 3);
    assert_eq!(
        recover(&segments, checkpoint.end, checkpoint, Author::ThisNode).unwrap(),
        wal.tip()
    );
}

#[test]
fn a_copy_takes_whole_records_of_its_own_history_only() {
    let (source, target) = (Bench::new(), Bench::new());
    let (original, copy) = (source.recover().unwrap(), target.recover().unwrap());
    let ends: Vec<_> = (0..20).map(|n| write(&original, &vec![n; 13 * n as usize]).end()).collect();
    let bytes = original.reader().bytes(START, original.flushed()).unwrap().to_vec();
    let mut incoming = Incoming::new(&copy);
    for (index, piece) in bytes.chunks(7).enumerate() {
        incoming.accept(&copy, START + 7 * index as u64, piece).unwrap();
        assert!(copy.tip() == EMPTY || ends.contains(&copy.tip().end));
    }
    copy.flush(drop).unwrap();
    assert_eq!(bodies(&copy), bodies(&original));

    write(&copy, b"ours");
    write(&original, b"them");
    let next = write(&original, b"same place, other past");
    let bytes = original.reader().bytes(next.start, next.end()).unwrap().to_vec();
    assert!(Incoming::new(&copy).accept(&copy, next.start, &bytes).is_err());
}

#[test]
fn a_fork_leaves_half_a_record_behind() {
    let (source, target) = (Bench::new(), Bench::new());
    let (original, copy) = (source.recover().unwrap(), target.recover().unwrap());
    let fork = write(&original, b"whole").end();
    write(&original, &vec![7; 3 * MB]);
    let half = original.reader().bytes(START, fork + 3 * MB as u64 / 2).unwrap().to_vec();
    Incoming::new(&copy).accept(&copy, START, &half).unwrap();
    copy.flush(drop).unwrap();

    let history = History::first().forked(
        TimelineId(2),
        fork,
        wakeline_timeline::ForkKind::Failover.reason(1),
    );
    copy.fork(history, copy.tip()).unwrap();
    assert_eq!(write(&copy, b"new").start, fork);
    drop(copy);
    let reopened = target.recover().unwrap();
    assert_eq!(reopened.segments().timeline(), TimelineId(2));
    assert_eq!(bodies(&reopened), [&b"whole"[..], b"new"]);
}

#[test]
fn changes_round_trip_with_their_own_positions() {
    let changes = [
        Change::Insert { space: Oid(300), key: b"k", row: b"r" },
        Change::Update { space: Oid(1), key: b"k", old_key: b"", identity: b"i", row: b"r" },
        Change::Truncate { tables: vec![Oid(1), Oid(2)], restart_identity: true, cascade: false },
        Change::Define { database: Oid(5), object: Oid(6), replaces: true, definition: b"{}" },
    ];
    let mut bytes = Vec::new();
    let mut wanted = Vec::new();
    for change in changes {
        wanted.push((START + bytes.len() as u64, change.clone()));
        change.encode(&mut bytes);
    }
    assert_eq!(Changes::new(START, &bytes).collect::<Result<Vec<_>>>().unwrap(), wanted);
    assert!(Changes::new(START, &bytes[..bytes.len() - 1]).last().unwrap().is_err());
}

#[test]
fn a_leader_that_does_not_flush_leaves_the_flush_to_the_flusher() {
    let bench = Bench::new();
    let wal = bench.recover().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while wal.wait_for_appends() {
                wal.flush(drop).unwrap();
            }
        });
        let leader = wal.try_lead_flush().unwrap();
        let end = wal.append(&CHUNK).end();
        assert!(wal.try_lead_flush().is_none());
        drop(leader);
        wal.wait_for_flush(end).unwrap();

        // A thread that waits for a flush while it is the leader must not deadlock.
        let _leader = wal.try_lead_flush().unwrap();
        wal.wait_for_flush(wal.append(&CHUNK).end()).unwrap();
        wal.close();
    });
}

#[test]
fn a_cut_waits_for_the_reader_that_has_deferred_it() {
    let bench = Bench::new();
    let wal = bench.recover().unwrap();
    let kept = write(&wal, b"kept").tip();
    write(&wal, b"cut");
    let history = History::clone(&wal.segments().history());
    let has_begun = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        let uncut = wal.defer_cuts();
        scope.spawn(|| {
            has_begun.wait();
            wal.cut(history, kept).unwrap();
        });
        has_begun.wait();
        for _ in 0..200 {
            assert_eq!(bodies(&wal), [&b"kept"[..], b"cut"]);
            std::thread::yield_now();
        }
        drop(uncut);
    });
    assert_eq!(bodies(&wal), [b"kept"]);
}
