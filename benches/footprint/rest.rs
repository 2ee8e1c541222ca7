//! A node that starts after a crash, and one that has nothing to do.

use std::time::{Duration, Instant};

use crate::rig::{Cluster, Kind, ROWS_TABLE, Rig, insert_rows};

pub fn recovery() {
    println!(
        "| Rows in the store | Rows since the checkpoint | From `kill -9` to a query |\n|---|---|---|"
    );
    for stored in [500_000, 5_000_000] {
        let rig = Rig::new(Kind::Wakeline);
        let mut server = rig.primary();
        server.sql(&format!("CREATE TABLE t {ROWS_TABLE}; {}", insert_rows("t", 0, stored)));
        let mut rows = stored;
        for recent in [20_000, 200_000] {
            server.sql("CHECKPOINT");
            let mut client = server.connect();
            for first in (rows..rows + recent).step_by(100) {
                client.query(&insert_rows("t", first, 100));
            }
            rows += recent;
            server.kill();
            let begun = Instant::now();
            server = rig.start("primary", &[]);
            assert_eq!(server.sql("SELECT max(id) + 1 FROM t"), rows.to_string());
            println!("| {stored} | {recent} | {:.0?} |", begun.elapsed());
        }
    }
}

pub fn idle() {
    const SPAN: Duration = Duration::from_secs(30);
    let cluster = Cluster::new(Kind::Wakeline);
    cluster.primary.sql(&format!("CREATE TABLE t {ROWS_TABLE}; {}", insert_rows("t", 0, 1000)));
    cluster.standby.catch_up_with(&cluster.primary);
    let rig = Rig::new(Kind::Wakeline);
    let members = rig.group();
    let nodes = [
        ("primary", &cluster.primary),
        ("standby", &cluster.standby),
        ("primary of three members", &members[0]),
        ("standby of three members", &members[1]),
    ];
    let before = nodes.map(|(_, server)| server.cpu_time());
    std::thread::sleep(SPAN);
    for ((role, server), before) in nodes.into_iter().zip(before) {
        let [resident, anonymous] = ["VmRSS", "RssAnon"].map(|field| server.megabytes(field));
        let cpu = server.cpu_time() - before;
        println!(
            "An idle {role}: {resident} MB resident, {anonymous} MB anonymous, {cpu:?} of CPU in {SPAN:?}"
        );
    }
}
