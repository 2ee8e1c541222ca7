//! Reading 10 GB of history from the disk and from a local S3 server, and what archiving costs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::rig::client::Client;
use crate::rig::{Kind, ROWS_TABLE, Rig, Server, run, timed};
use crate::seaweed::{CREDENTIALS, Seaweed};

const HISTORY_BYTES: u64 = 10 << 30;
/// The table is emptied after this many rows, so that only the log grows.
const ROWS_A_ROUND: u64 = 1_000_000;
const DECODED_ROUNDS: u64 = 10;
const LOOKUPS: usize = 21;
const INSERT: u8 = b'I';

fn set(server: &Server, name: &str, value: &str) {
    server.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
    server.sql("SELECT pg_reload_conf()");
}

fn rig_with_credentials() -> Rig {
    let mut rig = Rig::new(Kind::Wakeline);
    rig.environment.extend(CREDENTIALS);
    rig
}

fn await_archive(server: &Server) {
    let end = server.sql("SELECT pg_switch_wal()");
    let is_archived = format!("archived_lsn >= '{end}' AND newest_backup_time IS NOT NULL");
    server.wait_for(&format!("SELECT {is_archived} FROM wakeline_history"));
}

fn publish(server: &Server) {
    server.sql(&format!("CREATE TABLE t {ROWS_TABLE}; CREATE PUBLICATION p FOR TABLE t"));
    server.sql("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
}

/// Inserts rows of 100 bytes of text, a third of it random, 100 to a transaction. Returns a time from
/// somewhere among them.
fn write_round(server: &Server) -> String {
    let mut writer = server.connect();
    writer.query("SET synchronous_commit = off");
    let timed_row = fastrand::u64(..ROWS_A_ROUND / 100) * 100;
    let salt = fastrand::u64(..1 << 40);
    let mut moment = String::new();
    for first in (0..ROWS_A_ROUND).step_by(100) {
        if first == timed_row {
            moment = writer.query("SELECT clock_timestamp()");
        }
        writer.query(&format!(
            "INSERT INTO t SELECT g, g % 1000, md5((g + {salt})::text) || repeat('x', 68)
             FROM generate_series({first}, {first} + 99) g"
        ));
    }
    writer.query("SET synchronous_commit = local; TRUNCATE t");
    moment
}

fn rows_a_second(server: &Server, rows: u64) -> f64 {
    let time = timed(|| Client::consumer(server.port, "s").await_messages(INSERT, rows));
    server.wait_for("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 's'");
    rows as f64 / time.as_secs_f64()
}

fn median_and_longest(mut times: Vec<Duration>) -> String {
    times.sort();
    format!("{:.1?}, at most {:.1?}", times[times.len() / 2], times[times.len() - 1])
}

/// Makes the slot anew, and rewinds it to `moment`.
fn rewind(client: &mut Client, moment: &str) {
    client.query("SELECT pg_drop_replication_slot('s')");
    client.query("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
    client.query(&format!("SELECT wakeline_rewind_slot('s', wakeline_lsn_at('{moment}'))"));
}

fn measure(server: &Server, place: &str, moments: &[String], postgresql_rate: f64) {
    let mut client = server.connect();
    let sample = || moments.iter().step_by(moments.len() / LOOKUPS).take(LOOKUPS);
    let find =
        |moment| timed(|| drop(client.query(&format!("SELECT wakeline_lsn_at('{moment}')"))));
    let finding = median_and_longest(sample().map(find).collect());
    let first_change = |moment: &String| {
        let time = timed(|| {
            rewind(&mut client, moment);
            Client::consumer(server.port, "s").await_messages(INSERT, 1);
        });
        server.wait_for("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 's'");
        time
    };
    let starting = median_and_longest(sample().map(first_change).collect());

    rewind(&mut client, &moments[0]);
    let is_done = AtomicBool::new(false);
    let (rate, peak) = std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut peak = 0;
            while !is_done.load(Ordering::Acquire) {
                peak = server.megabytes("RssAnon").max(peak);
                std::thread::sleep(Duration::from_millis(10));
            }
            peak
        });
        let rate = rows_a_second(server, DECODED_ROUNDS * ROWS_A_ROUND);
        is_done.store(true, Ordering::Release);
        (rate, watcher.join().unwrap())
    });
    let (millions, ratio) = (rate / 1e6, rate / postgresql_rate);
    println!(
        "| {place} | {finding} | {starting} | {millions:.2}M rows/s, {ratio:.0}x | {peak} MB |"
    );
}

pub fn replay() {
    let postgresql_rate = {
        let rig = Rig::new(Kind::PostgreSql);
        let server = rig.primary();
        publish(&server);
        write_round(&server);
        rows_a_second(&server, ROWS_A_ROUND)
    };
    let s3 = Seaweed::start();
    let rig = rig_with_credentials();
    let server = rig.primary();
    set(&server, "history_retention", "1d");
    set(&server, "archive_url", &Seaweed::url_through(s3.port, "history"));
    publish(&server);
    let mut moments = Vec::new();
    while server.sql(&format!("SELECT pg_current_wal_lsn() - '0/0' < {HISTORY_BYTES}")) == "t" {
        moments.push(write_round(&server));
    }
    await_archive(&server);
    drop(server);
    // The restart gives back the memory of the load.
    let server = rig.start("primary", &[]);

    println!(
        "| 10 GB of history | Finding a time | The first change | Decoding | Anonymous memory |"
    );
    println!("|---|---|---|---|---|");
    measure(&server, "On disk", &moments, postgresql_rate);
    set(&server, "history_retention", "0");
    set(&server, "max_wal_size", "32MB");
    server.sql("CHECKPOINT");
    assert!(server.megabytes_in("pg_wal") < 200, "the log has left the disk");
    measure(&server, "In S3", &moments, postgresql_rate);
    println!("| PostgreSQL, from its disk | | | {:.0}k rows/s | |", postgresql_rate / 1e3);
}

/// `pgbench` with and without an archive, in turns. Each turn lasts until its log is archived.
pub fn archiving() {
    const TURNS: usize = 5;
    let s3 = Seaweed::start();
    let rig = rig_with_credentials();
    let mut rates = [Vec::new(), Vec::new()];
    for turn in 0..2 * TURNS {
        let archives = turn % 2 == 1;
        let server = rig.start(&format!("turn{turn}"), &[]);
        rig.load_pgbench(&server, "20");
        if archives {
            set(&server, "archive_url", &Seaweed::url_through(s3.port, &server.name()));
            await_archive(&server);
        }
        let time = timed(|| {
            run(rig
                .stock("pgbench")
                .args(["-n", "-Mprepared", "-c16", "-j2", "-T10"])
                .arg(server.conninfo()));
            if archives {
                await_archive(&server);
            }
        });
        let count: f64 = server.sql("SELECT count(*) FROM pgbench_history").parse().unwrap();
        rates[usize::from(archives)].push(count / time.as_secs_f64());
    }
    println!("| pgbench TPC-B, scale 20 | Median (range) |\n|---|---|");
    for (name, mut rates) in ["With no archive", "Archiving to S3"].into_iter().zip(rates) {
        rates.sort_by(f64::total_cmp);
        let [low, median, high] = [0, TURNS / 2, TURNS - 1].map(|at| rates[at] / 1e3);
        println!("| {name} | {median:.2}k/s ({low:.2}k–{high:.2}k) |");
    }
}
