//! Peak anonymous memory of a primary and its standby, under work far larger than it.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use crate::rig::{Cluster, Kind};

const SAMPLE_EVERY: Duration = Duration::from_millis(10);
const NARROW_ROWS: u64 = 10_000_000;
const WIDE_ROWS: u64 = 2_200_000;
const WIDE_BYTES: u64 = 1000;

pub fn run() {
    println!("Peak RssAnon, sampled every {SAMPLE_EVERY:?}");
    println!("  {:<44}{:>10}{:>10}{:>10}", "", "primary", "standby", "time");
    let cluster = &Cluster::new(Kind::Wakeline);
    let mut primary = cluster.primary.connect();
    let mut write = |sql: &str| {
        primary.query(sql);
        cluster.standby.catch_up_with(&cluster.primary);
        cluster.primary.connect().query("CHECKPOINT");
        cluster.standby.connect().query("CHECKPOINT");
    };
    let check = |sql: &str, expected: String| {
        for server in [&cluster.primary, &cluster.standby] {
            assert_eq!(server.connect().query(sql), expected, "{sql}");
        }
    };

    write("CREATE TABLE narrow (id int PRIMARY KEY, v text)");
    phase(cluster, &format!("insert {NARROW_ROWS} rows in one transaction"), || {
        write(&format!(
            "INSERT INTO narrow SELECT g, 'row ' || g FROM generate_series(1, {NARROW_ROWS}) g"
        ));
        let sum = NARROW_ROWS * (NARROW_ROWS + 1) / 2;
        check("SELECT count(*), sum(id) FROM narrow", format!("{NARROW_ROWS}|{sum}"));
    });

    write("CREATE TABLE wide (id int PRIMARY KEY, n int, v text)");
    let check_wide = |updated: u64| {
        let expected = format!("{WIDE_ROWS}|{updated}|{}", WIDE_ROWS * WIDE_BYTES);
        check("SELECT count(*), sum(n), sum(octet_length(v)) FROM wide", expected);
    };
    phase(cluster, &format!("load {WIDE_ROWS} rows of {WIDE_BYTES} bytes"), || {
        write(&format!(
            "INSERT INTO wide SELECT g, 0, repeat('x', {WIDE_BYTES}) \
             FROM generate_series(1, {WIDE_ROWS}) g"
        ));
    });
    phase(cluster, "scan them on each node", || check_wide(0));
    phase(cluster, "update every fourth, and scan again", || {
        write("UPDATE wide SET n = n + 1 WHERE id % 4 = 0");
        check_wide(WIDE_ROWS / 4);
    });
    println!("  The primary's store takes {} MB on disk.", cluster.primary.megabytes_in("base"));
}

/// Does `work`, and prints its line of the table.
fn phase(cluster: &Cluster, name: &str, work: impl FnOnce()) {
    let start = Instant::now();
    let [primary, standby] = std::thread::scope(|scope| {
        // Dropping the sender ends the sampling, also when `work` panics.
        let (working, finished) = channel::<()>();
        let sampler = scope.spawn(move || {
            let mut peaks = [0; 2];
            loop {
                for (peak, server) in peaks.iter_mut().zip([&cluster.primary, &cluster.standby]) {
                    *peak = server.megabytes("RssAnon").max(*peak);
                }
                if finished.recv_timeout(SAMPLE_EVERY) != Err(RecvTimeoutError::Timeout) {
                    return peaks;
                }
            }
        });
        work();
        drop(working);
        sampler.join().unwrap()
    });
    let seconds = start.elapsed().as_secs_f64();
    println!("  {name:<44}{primary:>7} MB{standby:>7} MB{seconds:>8.1} s");
}
