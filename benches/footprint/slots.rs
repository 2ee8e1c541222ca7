//! How long `pg_create_logical_replication_slot` takes on a standby.

use std::time::{Duration, Instant};

use crate::rig::client::Client;
use crate::rig::{Cluster, Kind};

/// PostgreSQL waits for as long as the transaction stays open, so each try is cut off.
const CAP_SECONDS: u64 = 20;
const QUERY_CANCELED: &str = "57014";

pub fn run() {
    println!("Creating a logical slot on a standby (each try is cut off at {CAP_SECONDS} s)");
    measure(&Cluster::new(Kind::Wakeline), 21);
    match std::env::var_os("PG_BINDIR") {
        Some(_) => measure(&Cluster::new(Kind::PostgreSql), 1),
        None => println!("  Set PG_BINDIR to measure PostgreSQL too."),
    }
}

fn measure(cluster: &Cluster, tries: usize) {
    let (mut primary, mut standby) = (cluster.primary.connect(), cluster.standby.connect());
    println!("  server_version {}", primary.query("SHOW server_version"));
    standby.query(&format!("SET statement_timeout = '{CAP_SECONDS}s'"));
    for (case, preparation) in [
        ("idle primary", "CREATE TABLE t (id int PRIMARY KEY, v text)"),
        (
            "transaction open",
            "BEGIN; INSERT INTO t SELECT g, repeat('x', 100) FROM generate_series(1, 100000) g",
        ),
    ] {
        primary.query(preparation);
        cluster.standby.catch_up_with(&cluster.primary);
        let times: Option<Vec<_>> = (0..tries).map(|_| create_slot(&mut standby)).collect();
        let Some(mut times) = times else {
            println!("    {case:<18}not ready after {CAP_SECONDS} s");
            continue;
        };
        times.sort();
        let (median, slowest) = (times[tries / 2], times[tries - 1]);
        println!("    {case:<18}median {median:.1?}, slowest {slowest:.1?}, of {tries}");
    }
}

/// `None` if it was cut off.
fn create_slot(standby: &mut Client) -> Option<Duration> {
    let start = Instant::now();
    match standby.try_query("SELECT pg_create_logical_replication_slot('s', 'test_decoding')") {
        Ok(_) => {
            let elapsed = start.elapsed();
            standby.query("SELECT pg_drop_replication_slot('s')");
            Some(elapsed)
        }
        Err(error) if error.to_string().contains(QUERY_CANCELED) => None,
        Err(error) => panic!("could not create a slot: {error}"),
    }
}
