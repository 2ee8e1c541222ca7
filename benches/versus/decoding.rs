//! Changes on their way to a `pgoutput` consumer.

use std::time::{Duration, Instant};

use crate::Figure;
use crate::floor::Floor;
use crate::rig::client::Client;
use crate::rig::{Kind, ROWS_TABLE, Rig, Server, insert_rows};

const BACKLOG_ROWS: u64 = 1_000_000;
const INSERT: u8 = b'I';
const COMMIT: u8 = b'C';

/// A table `t` in the publication `p`, and slots named `s0` and up.
pub fn publish(server: &Server, slots: usize) {
    server.sql(&format!("CREATE TABLE t {ROWS_TABLE}; CREATE PUBLICATION p FOR TABLE t"));
    for slot in 0..slots {
        server.sql(&format!("SELECT pg_create_logical_replication_slot('s{slot}', 'pgoutput')"));
    }
}

/// Runs `statement` for each hundred of `rows` ids, as a transaction. Only the last waits to be flushed.
pub fn in_hundreds(server: &Server, rows: u64, statement: impl Fn(u64) -> String) {
    let mut writer = server.connect();
    writer.query("SET synchronous_commit = off");
    for first in (0..rows).step_by(100) {
        if first + 100 == rows {
            writer.query("SET synchronous_commit = local");
        }
        writer.query(&statement(first));
    }
}

pub fn backlog(rig: &Rig) -> Vec<Figure> {
    let server = rig.primary();
    publish(&server, 17);
    in_hundreds(&server, BACKLOG_ROWS, |first| insert_rows("t", first, 100));
    server.sql("CHECKPOINT");
    let drain = |name, slots: std::ops::Range<u64>| {
        let begun = Instant::now();
        std::thread::scope(|scope| {
            for slot in slots.clone() {
                let mut consumer = Client::consumer(server.port, &format!("s{slot}"));
                scope.spawn(move || consumer.await_messages(INSERT, BACKLOG_ROWS));
            }
        });
        Figure::rate(name, "rows/s", BACKLOG_ROWS * slots.count() as u64, begun.elapsed())
    };
    vec![
        drain("Decode a backlog", 0..1).with_target(10.0),
        drain("The same, 16 slots at once", 1..17).with_target(20.0),
    ]
}

pub fn after_unpublished(rig: &Rig) -> Vec<Figure> {
    let server = rig.primary();
    publish(&server, 1);
    let (mut writer, mut consumer) = (server.connect(), Client::consumer(server.port, "s0"));
    writer.query(&format!("CREATE TABLE other {ROWS_TABLE}"));
    writer.query(&insert_rows("other", 0, 2_000_000));
    let begun = Instant::now();
    writer.query(&insert_rows("t", 0, 1));
    consumer.await_messages(INSERT, 1);
    consumer.await_messages(COMMIT, 1);
    let milliseconds = begun.elapsed().as_secs_f64() * 1e3;
    vec![
        Figure::cost("A commit to its consumer, after 2M unpublished rows", "ms", milliseconds)
            .with_target(20.0),
    ]
}

pub fn latency(rig: &Rig) -> Vec<Figure> {
    let server = rig.primary();
    publish(&server, 1);
    let [median, p99] = inserts_to_consumer(server.port);
    drop(server);
    let floor =
        (rig.kind == Kind::Wakeline).then(|| inserts_to_consumer(Floor::for_consumer(rig).port));
    vec![
        Figure::cost("Insert to consumer, p99", "ms", p99)
            .with_target(2.0)
            .with_floor(floor.map(|[_, p99]| p99)),
        Figure::cost("The same, median", "ms", median).with_floor(floor.map(|[median, _]| median)),
    ]
}

/// The median and the p99 of the time from sending an insert until a consumer has its commit.
fn inserts_to_consumer(port: u16) -> [f64; 2] {
    const INSERTS: u64 = 5000;
    let (mut writer, mut consumer) =
        (Client::open(port, &[]).unwrap(), Client::consumer(port, "s0"));
    let body = "x".repeat(100);
    let time = |id| {
        let (statement, begun) =
            (format!("INSERT INTO t VALUES ({id}, 0, '{body}')\0"), Instant::now());
        writer.send(b'Q', statement.as_bytes());
        consumer.await_messages(COMMIT, 1);
        let taken = begun.elapsed();
        writer.answer().map(|_| taken).unwrap()
    };
    median_and_p99((0..INSERTS).map(time))
}

/// In milliseconds.
pub fn median_and_p99(times: impl Iterator<Item = Duration>) -> [f64; 2] {
    let mut times: Vec<_> = times.collect();
    times.sort();
    [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3)
}
