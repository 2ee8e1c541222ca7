//! A physical standby.

use std::time::Instant;

use crate::Figure;
use crate::clients::commit_single_rows;
use crate::decoding::in_hundreds;
use crate::rig::{ROWS_TABLE, Rig, insert_rows};

pub const INSERTS: u64 = 1_000_000;
pub const UPDATES: u64 = 500_000;
/// True once the last of them has been applied.
pub const UPDATED: &str = "SELECT EXISTS (SELECT FROM t WHERE id = 499999 AND n = 1000)";
pub const CHECKSUM: &str =
    "SELECT concat_ws(' ', count(*), sum(id), sum(n), sum(length(body))) FROM t";

pub fn insert_and_update(server: &crate::rig::Server) {
    in_hundreds(server, INSERTS, |first| insert_rows("t", first, 100));
    in_hundreds(server, UPDATES, |first| {
        format!("UPDATE t SET n = n + 1 WHERE id BETWEEN {first} AND {}", first + 99)
    });
}

pub fn catch_up(rig: &Rig) -> Vec<Figure> {
    let primary = rig.primary();
    primary.sql(&format!("CREATE TABLE t {ROWS_TABLE}"));
    let standby = rig.standby(&primary);
    primary.wait_for("SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'");
    drop(standby);
    let start = primary.sql("SELECT pg_current_wal_lsn()");
    insert_and_update(&primary);
    let logged: f64 =
        primary.sql(&format!("SELECT pg_current_wal_lsn() - '{start}'")).parse().unwrap();
    primary.sql("CHECKPOINT");
    let begun = Instant::now();
    let standby = rig.start("standby", &[]);
    standby.wait_for(UPDATED);
    let rate = Figure::rate("A standby catching up", "rows/s", INSERTS + UPDATES, begun.elapsed());
    assert_eq!(standby.sql(CHECKSUM), primary.sql(CHECKSUM));
    vec![
        rate.with_target(5.0),
        Figure::cost("Log written for that", "bytes a row", logged / (INSERTS + UPDATES) as f64)
            .with_target(1.8),
    ]
}

pub fn synchronous_inserts(rig: &Rig) -> Vec<Figure> {
    let primary = rig.primary();
    let standby = rig.standby(&primary);
    primary.sql("ALTER SYSTEM SET synchronous_standby_names = 'standby'");
    primary.sql("SELECT pg_reload_conf()");
    primary.wait_for("SELECT count(*) = 1 FROM pg_stat_replication WHERE sync_state = 'sync'");
    vec![
        commit_single_rows("The same, with a synchronous standby", rig, vec![primary, standby])
            .with_target(2.5),
    ]
}

/// Wakeline runs three members, and PostgreSQL has `ANY 1` of two standbys.
pub fn group_inserts(rig: &Rig) -> Vec<Figure> {
    vec![commit_single_rows("The same, on two of three nodes", rig, rig.group()).with_target(2.5)]
}
