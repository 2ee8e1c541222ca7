//! The three things done with the log: appending to it, applying it and decoding it.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{
    BatchSize, BenchmarkGroup, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};
use tempfile::TempDir;
use wakeline_catalog::Table;
use wakeline_decode::{ChangeRequest, create_slot, read_changes};
use wakeline_engine::NewSlot;
use wakeline_engine::TransactionOptions;
use wakeline_engine::testing::TestEngine;
use wakeline_settings::SynchronousCommit;
use wakeline_types::disk::OsDisk;
use wakeline_types::{Oid, Xid};
use wakeline_value::{Style, Type, Value};
use wakeline_wal::{Payload, Record};

const VALUE_BYTES: usize = 100;
const ROWS: u64 = 50_000;
/// How the rows are split: each shape has a name, and its rows per transaction.
const SHAPES: [(&str, u64); 2] = [("one_row_transactions", 1), ("one_transaction", ROWS)];
const SLOT: &str = "bench";

/// A primary with an empty table, and a slot that keeps the log from there on.
struct Primary {
    table: Arc<Table>,
    engine: TestEngine,
    _directory: TempDir,
}

impl Primary {
    fn new() -> Primary {
        let directory = scratch();
        wakeline_engine::init(Arc::new(OsDisk), directory.path(), 16).unwrap();
        let engine = TestEngine::primary(directory.path());
        let columns = [("id", Type::Int8), ("v", Type::Text)];
        let table = engine.client().create_table("t", &columns).unwrap();
        create_slot(&engine.client(), NewSlot::local(SLOT, "test_decoding")).unwrap();
        Primary { table, engine, _directory: directory }
    }

    fn insert_rows(&self, per_transaction: u64) {
        let (client, wal) = (self.engine.client(), self.engine.wal());
        let text = Value::Text("x".repeat(VALUE_BYTES).into());
        for first in (0..ROWS).step_by(per_transaction as usize) {
            let transaction = client.begin(TransactionOptions::default()).unwrap();
            transaction.begin_statement();
            for id in first..first + per_transaction {
                transaction.insert(&self.table, &[Value::Int(id as i64), text.clone()]).unwrap();
            }
            transaction.commit(SynchronousCommit::Off).unwrap();
        }
        wal.wait_for_flush(wal.tip().end).unwrap();
    }
}

/// Under `target/`, since the system's temporary directory may be memory, where a sync is free.
fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn group<'a>(criterion: &'a mut Criterion, name: &str) -> BenchmarkGroup<'a, WallTime> {
    let mut group = criterion.benchmark_group(name);
    group.sample_size(10).sampling_mode(SamplingMode::Flat).warm_up_time(Duration::from_secs(1));
    group
}

/// One thread appends records, then waits until the flusher has synced the last.
fn append(criterion: &mut Criterion) {
    let mut group = group(criterion, "append");
    let record = Record::Chunk(wakeline_wal::Chunk {
        database: Oid(5),
        xid: Xid(7),
        only_rows_of: None,
        origin: None,
    });
    for (name, records) in [("one_record", 1), ("many_records", ROWS)] {
        group.throughput(Throughput::Elements(records)).bench_function(name, |bencher| {
            bencher.iter_custom(|iterations| {
                let primary = Primary::new();
                let (wal, start) = (primary.engine.wal(), Instant::now());
                for _ in 0..iterations {
                    for _ in 0..records {
                        wal.wait_for_room().unwrap();
                        wal.append_with(&record, Payload::new(black_box(&[1; VALUE_BYTES])));
                    }
                    wal.wait_for_flush(wal.tip().end).unwrap();
                }
                start.elapsed()
            });
        });
    }
}

/// A standby verifies, syncs and replays log that it is handed, with no network in between.
fn apply(criterion: &mut Criterion) {
    let mut group = group(criterion, "apply");
    for (name, per_transaction) in SHAPES {
        let standby_behind = || {
            let (primary, directory) = (Primary::new(), scratch());
            let standby = primary.engine.standby(directory.path());
            primary.insert_rows(per_transaction);
            (standby, primary, directory)
        };
        group.throughput(Throughput::Elements(ROWS)).bench_function(name, |bencher| {
            bencher.iter_batched_ref(
                standby_behind,
                |(standby, primary, _)| {
                    standby.catch_up(&primary.engine);
                    assert_eq!(standby.positions().visible(), primary.engine.positions().visible());
                },
                BatchSize::PerIteration,
            );
        });
    }
}

/// A slot is read as `test_decoding` lines, and left where it was.
fn decode(criterion: &mut Criterion) {
    let mut group = group(criterion, "decode");
    for (name, per_transaction) in SHAPES {
        let primary = Primary::new();
        primary.insert_rows(per_transaction);
        let client = primary.engine.client();
        group.throughput(Throughput::Elements(ROWS)).bench_function(name, |bencher| {
            bencher.iter(|| {
                let request = ChangeRequest {
                    slot: SLOT,
                    up_to: None,
                    max_rows: None,
                    options: &[],
                    style: Style::default(),
                    binary: false,
                    consume: false,
                };
                let mut lines = 0;
                read_changes(&client, request, |_, _, line| {
                    black_box(line);
                    lines += 1;
                    Ok(())
                })
                .unwrap();
                assert_eq!(lines, ROWS + 2 * ROWS / per_transaction);
            });
        });
    }
}

criterion_group!(benches, append, apply, decode);
criterion_main!(benches);
