//! Ten minutes of updates beside a queue, a line for each minute. `MINUTES` sets another length.

use std::time::{Duration, Instant};

use crate::rig::client::Client;
use crate::rig::{Kind, ROWS_TABLE, Rig, insert_rows, timed};

const ROWS: u64 = 1_000_000;
const QUEUED: u64 = 1000;
const UPDATERS: usize = 4;
const MINUTE: Duration = Duration::from_secs(60);

pub fn run() {
    let minutes =
        std::env::var("MINUTES").map_or(10, |it| it.parse().expect("MINUTES is a number"));
    let rig = Rig::new(Kind::Wakeline);
    let server = rig.primary();
    server.sql(&format!("CREATE TABLE t {ROWS_TABLE}; CREATE TABLE queue {ROWS_TABLE}"));
    server.sql(&format!("{}; {}", insert_rows("t", 0, ROWS), insert_rows("queue", 0, QUEUED)));
    server.sql("CHECKPOINT");
    println!("| Minute | Updates/s | p99 | Queue turns/s | p99 | Anonymous memory | Store | Log |");
    println!("|---|---|---|---|---|---|---|---|");
    let (mut updated, mut turned) = (0, 0);
    for minute in 1..=minutes {
        let (mut updates, mut turns) = std::thread::scope(|scope| {
            let updaters =
                [(); UPDATERS].map(|()| scope.spawn(|| for_a_minute(server.connect(), update)));
            let turns = for_a_minute(server.connect(), |client| {
                turn(client, turned);
                turned += 1;
            });
            (updaters.map(|updater| updater.join().unwrap()).concat(), turns)
        });
        updated += updates.len() as u64;
        let [updates, turns] = [&mut updates, &mut turns].map(|times| {
            times.sort();
            format!(
                "{} | {:.1?}",
                times.len() as u64 / MINUTE.as_secs(),
                times[times.len() * 99 / 100]
            )
        });
        let (memory, [store, log]) =
            (server.megabytes("RssAnon"), ["base", "pg_wal"].map(|it| server.megabytes_in(it)));
        println!("| {minute} | {updates} | {turns} | {memory} MB | {store} MB | {log} MB |");
    }
    assert_eq!(server.sql("SELECT sum(n - id % 1000) FROM t"), updated.to_string());
}

fn for_a_minute(mut client: Client, mut work: impl FnMut(&mut Client)) -> Vec<Duration> {
    let end = Instant::now() + MINUTE;
    std::iter::from_fn(|| (Instant::now() < end).then(|| timed(|| work(&mut client)))).collect()
}

fn update(client: &mut Client) {
    client.query(&format!("UPDATE t SET n = n + 1 WHERE id = {}", fastrand::u64(..ROWS)));
}

/// Takes the oldest row, which the statement has to find, and adds one.
fn turn(client: &mut Client, oldest: u64) {
    let take =
        "DELETE FROM queue WHERE id = (SELECT id FROM queue ORDER BY id LIMIT 1) RETURNING id";
    let add = format!("INSERT INTO queue VALUES ({}, 0, repeat('x', 100))", oldest + QUEUED);
    assert_eq!(client.query(&format!("{take}; {add}")), oldest.to_string());
}
