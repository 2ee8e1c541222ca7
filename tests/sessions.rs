//! Sessions that wait: for each other's advisory locks, and for a standby's replay.
//! Their encodings and timeouts are in the modules below.

mod encodings;
mod timeouts;

use crate::support::*;

fn wait_for_event(node: &Node, event: &str) {
    let waiting = format!("SELECT count(*) FROM pg_stat_activity WHERE wait_event = '{event}'");
    node.wait_for(&waiting, "1");
}

#[test]
fn an_advisory_lock_lasts_as_long_as_its_scope() {
    let primary = Node::primary();
    let mut holder = primary.connect();
    let is_free = |key| primary.sql(&format!("SELECT pg_try_advisory_xact_lock({key})")) == "t";
    holder.sql("BEGIN; SELECT pg_advisory_lock(1), pg_advisory_lock(1), pg_advisory_xact_lock(2)");
    holder.sql("SAVEPOINT s; SELECT pg_advisory_xact_lock_shared(3), pg_advisory_lock(0, 4)");
    assert_eq!(primary.sql("SELECT pg_try_advisory_xact_lock_shared(3)"), "t");
    assert_eq!(["1", "2", "3", "0, 4", "4"].map(is_free), [false, false, false, false, true]);
    holder.sql("ROLLBACK TO s");
    assert_eq!(["2", "3", "0, 4"].map(is_free), [false, true, false]);
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1), pg_advisory_unlock(2); ROLLBACK"), "t|f");
    assert_eq!(["1", "2"].map(is_free), [false, true]);
    assert_eq!(primary.sqlstate("SET lock_timeout = 1; SELECT pg_advisory_lock(1)"), "55P03");
    holder.sql("DISCARD ALL");
    assert_eq!(["1", "0, 4"].map(is_free), [true, true]);
    holder.sql("SELECT pg_advisory_lock(5)");
    drop(holder);
    primary.sql("SELECT pg_advisory_xact_lock(5)");
}

#[test]
fn a_deadlock_between_an_advisory_lock_and_a_row_is_found() {
    let primary = Node::primary();
    let (mut first, mut second) = (primary.connect(), primary.connect());
    first.sql("SELECT pg_advisory_lock(1)");
    second.sql("BEGIN; INSERT INTO notes VALUES (1, 'second')");
    second.submit("SELECT pg_advisory_lock(1)");
    wait_for_event(&primary, "advisory");
    assert_eq!(first.sqlstate("INSERT INTO notes VALUES (1, 'first')"), "40P01");
    first.sql("SELECT pg_advisory_unlock_all()");
    assert!(second.answer().error.is_none());
}

#[test]
fn a_client_waits_for_its_write_to_reach_a_standby() {
    let primary = Node::primary();
    let standby = primary.standby();
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.insert(1, "mine");
    let wait = format!("WAIT FOR LSN '{}'", primary.end_of_log());
    assert_eq!(standby.sqlstate(&format!("{wait} WITH (TIMEOUT '5ms')")), "57014");
    assert_eq!(standby.sql(&format!("{wait} WITH (TIMEOUT 5, NO_THROW)")), "timeout");
    assert_eq!(standby.sqlstate(&format!("{wait} WITH (TIMEOUT 'soon')")), "22023");
    assert_eq!(standby.sqlstate(&format!("{wait} WITH TIMEOUT")), "42601");
    assert_eq!(standby.sqlstate("WAIT FOR LSN 'end'"), "22P02");
    let fixed = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1; {wait}");
    assert_eq!(standby.sqlstate(&fixed), "55000");
    assert_eq!(primary.sqlstate(&wait), "55000");

    let mut reader = standby.connect();
    reader.submit(&format!("SELECT count(*) FROM notes; {wait}; SELECT body FROM notes"));
    wait_for_event(&standby, "WaitForWalReplay");
    standby.sql("SELECT pg_wal_replay_resume()");
    assert_eq!(reader.answer().text(), "0\nsuccess\nmine");

    reader.submit("WAIT FOR LSN 'FF/0' WITH (NO_THROW)");
    wait_for_event(&standby, "WaitForWalReplay");
    standby.sql("SELECT pg_promote()");
    assert_eq!(reader.answer().text(), "not in recovery");
}
