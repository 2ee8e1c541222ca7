//! What SQL clients see.

use std::time::{Duration, Instant};

use crate::Figure;
use crate::floor::{Floor, Script};
use crate::rig::{Kind, ROWS_TABLE, Rig, Server, conninfo, run};

const PGBENCH_TIME: Duration = Duration::from_secs(10);
const CLIENTS: usize = 16;

/// As many statements and parameters as `pgbench`'s TPC-B has. Its own script would first ask the floor for the scale.
const TPC_B: &str = "\\set aid random(1, 2000000)
\\set bid random(1, 20)
\\set tid random(1, 200)
\\set delta random(-5000, 5000)
BEGIN;
UPDATE accounts SET balance = balance + :delta WHERE aid = :aid;
SELECT balance FROM accounts WHERE aid = :aid;
UPDATE tellers SET balance = balance + :delta WHERE tid = :tid;
UPDATE branches SET balance = balance + :delta WHERE bid = :bid;
INSERT INTO history VALUES (:tid, :bid, :aid, :delta, now());
END;
";

/// Runs prepared clients, 16 unless `options` says otherwise. Returns how many transactions they made.
fn transactions(rig: &Rig, port: u16, options: &[&str]) -> u64 {
    let seconds = PGBENCH_TIME.as_secs().to_string();
    let mut command = rig.stock("pgbench");
    command
        .args(["-n", "-Mprepared", "-c", &CLIENTS.to_string(), "-j2", "-T", &seconds])
        .args(options);
    let report = run(command.arg(conninfo(port)));
    let count = report.split("actually processed: ").nth(1).and_then(|rest| rest.lines().next());
    count.and_then(|count| count.parse().ok()).expect(&report)
}

/// The first of `nodes` is the primary.
pub fn commit_single_rows(name: &'static str, rig: &Rig, nodes: Vec<Server>) -> Figure {
    let server = &nodes[0];
    server.sql(&format!("CREATE TABLE t {ROWS_TABLE}"));
    let script = format!(
        "\\set id :id + 1\nINSERT INTO t VALUES (:id::bigint * 16 + :client_id, 0, '{}')\n",
        "x".repeat(100)
    );
    std::fs::write(rig.path("insert.sql"), script).unwrap();
    let options = ["-Did=0", "-finsert.sql"];
    let count = transactions(rig, server.port, &options);
    assert_eq!(server.sql("SELECT count(*) FROM t"), count.to_string());
    let standbys = nodes.len() - 1;
    nodes.into_iter().rev().for_each(drop);
    let floor = (rig.kind == Kind::Wakeline).then(|| {
        let floor =
            Floor::for_pgbench(rig, CLIENTS, Script { statements: 1, locks: &[] }, standbys);
        transactions(rig, floor.port, &options) as f64 / PGBENCH_TIME.as_secs_f64()
    });
    Figure::rate(name, "/s", count, PGBENCH_TIME).with_floor(floor)
}

/// The floor's transactions a second, and its microseconds of CPU for each.
fn tpc_b_floor(rig: &Rig) -> (f64, f64) {
    std::fs::write(rig.path("floor.sql"), TPC_B).unwrap();
    // The fourth statement locks one of 200 tellers, and the fifth one of 20 branches.
    let script = Script { statements: TPC_B.matches(';').count(), locks: &[(4, 200), (5, 20)] };
    let floor = Floor::for_pgbench(rig, CLIENTS, script, 0);
    let before = Floor::cpu_time();
    let count = transactions(rig, floor.port, &["-ffloor.sql"]) as f64;
    (count / PGBENCH_TIME.as_secs_f64(), (Floor::cpu_time() - before).as_secs_f64() * 1e6 / count)
}

pub fn inserts(rig: &Rig) -> Vec<Figure> {
    vec![commit_single_rows("Single-row insert commits", rig, vec![rig.primary()]).with_target(2.5)]
}

pub fn pgbench(rig: &Rig) -> Vec<Figure> {
    let server = rig.primary();
    rig.load_pgbench(&server, "20");
    let before = server.cpu_time();
    let count = transactions(rig, server.port, &[]);
    let microseconds = (server.cpu_time() - before).as_secs_f64() * 1e6 / count as f64;
    assert_eq!(server.sql("SELECT count(*) FROM pgbench_history"), count.to_string());
    let moved = server.sql("SELECT sum(delta) FROM pgbench_history");
    assert_eq!(server.sql("SELECT sum(abalance) FROM pgbench_accounts"), moved);
    let selects = transactions(rig, server.port, &["-S"]);
    drop(server);
    let (floor, floor_cpu) = (rig.kind == Kind::Wakeline).then(|| tpc_b_floor(rig)).unzip();
    let rate = Figure::rate("pgbench TPC-B, scale 20", "/s", count, PGBENCH_TIME);
    let cpu = Figure::cost("Server CPU for one such transaction", "µs", microseconds);
    vec![
        rate.with_target(2.5).with_floor(floor),
        cpu.with_target(3.5).with_floor(floor_cpu),
        Figure::rate("pgbench select-only", "/s", selects, PGBENCH_TIME).with_target(1.4),
    ]
}

fn tpc_b(name: &'static str, rig: &Rig, setting: &str, scale: &str, clients: &str) -> Vec<Figure> {
    let server = rig.primary_with(&["-c", setting]);
    rig.load_pgbench(&server, scale);
    let count = transactions(rig, server.port, &["-c", clients]);
    assert_eq!(server.sql("SELECT count(*) FROM pgbench_history"), count.to_string());
    vec![Figure::rate(name, "/s", count, PGBENCH_TIME)]
}

pub fn many_clients(rig: &Rig) -> Vec<Figure> {
    tpc_b("TPC-B with 500 clients", rig, "max_connections=600", "20", "500")
}

/// An account takes about 100 bytes, and each unit of scale has 100,000 of them.
pub fn little_memory(rig: &Rig) -> Vec<Figure> {
    let setting = match rig.kind {
        Kind::Wakeline => "memory_budget=32MB",
        Kind::PostgreSql => "shared_buffers=32MB",
    };
    tpc_b("TPC-B on ten times the server's memory", rig, setting, "32", "16")
}

pub fn copy(rig: &Rig) -> Vec<Figure> {
    const ROWS: u64 = 2_000_000;
    let (server, body) = (rig.primary(), "x".repeat(100));
    let text: String = (0..ROWS).map(|id| format!("{id}\t{}\t{body}\n", id % 1000)).collect();
    let mut client = server.connect();
    client.query(&format!("CREATE TABLE t {ROWS_TABLE}"));
    let begun = Instant::now();
    client.query("COPY t FROM STDIN");
    text.as_bytes().chunks(64 << 10).for_each(|piece| client.send(b'd', piece));
    client.send(b'c', &[]);
    client.answer().unwrap();
    let rate = Figure::rate("`COPY` of 2M rows", "rows/s", ROWS, begun.elapsed());
    assert_eq!(client.query("SELECT count(*) FROM t"), ROWS.to_string());
    vec![rate.with_target(3.0)]
}

pub fn start(rig: &Rig) -> Vec<Figure> {
    let begun = Instant::now();
    let server = rig.primary();
    assert_eq!(server.sql("SELECT 1"), "1");
    vec![
        Figure::cost(
            "`init` and `start` to the first query",
            "ms",
            begun.elapsed().as_secs_f64() * 1e3,
        )
        .with_target(10.0),
    ]
}
