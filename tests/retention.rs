//! How much log is kept, for whom, and what becomes of a slot that wants too much.

use crate::support::*;

fn segment_exists(node: &Node, position: Lsn) -> bool {
    let name = node.sql(&format!("SELECT pg_walfile_name('{position}')"));
    let listed = node.sql(&format!("SELECT count(*) FROM pg_ls_waldir() WHERE name = '{name}'"));
    listed == "1" || node.directory.join("pg_wal").join(name).exists()
}

#[track_caller]
fn checkpoint_until(node: &Node, what: &str, condition: impl Fn() -> bool) {
    wait_until(what, || {
        node.sql("CHECKPOINT");
        condition()
    });
}

#[test]
fn a_slot_keeps_its_log_until_its_changes_are_taken() {
    let mut primary = Node::primary();
    primary.create_slot("s");
    primary.insert(1, "a");
    let needed = primary.end_of_log();
    primary.write_log(3 * MB);
    primary.sql("CHECKPOINT");
    primary.kill();
    primary.start();
    assert!(segment_exists(&primary, needed));
    assert_eq!(primary.pending_changes("s")[0], inserted(1, "a"));
    primary.sql("SELECT count(*) FROM pg_logical_slot_get_changes('s', NULL, NULL)");
    checkpoint_until(&primary, "the segment to go", || !segment_exists(&primary, needed));
}

#[test]
fn wal_keep_size_keeps_log_without_a_slot() {
    let primary = Node::primary();
    primary.set("wal_keep_size", "8MB");
    let first = primary.end_of_log();
    primary.write_log(3 * MB);
    primary.sql("CHECKPOINT");
    assert!(segment_exists(&primary, first));
    primary.set("wal_keep_size", "0");
    checkpoint_until(&primary, "the segment to go", || !segment_exists(&primary, first));
}

#[test]
fn a_slot_past_the_cap_is_lost_by_name_and_for_good() {
    let mut primary = Node::primary();
    primary.create_slot("forgotten");
    assert_eq!(primary.slot("forgotten", "wal_status, safe_wal_size"), "reserved|null");
    primary.set("max_slot_wal_keep_size", "2MB");
    assert_eq!(primary.slot("forgotten", "safe_wal_size > 0"), "t");
    let needed = primary.end_of_log();
    let mut stalled = primary.consume("forgotten");
    primary.write_log(5 * MB);
    checkpoint_until(&primary, "the segment to go", || !segment_exists(&primary, needed));
    stalled.ending();
    primary.process().wait_for_stderr("forgotten");

    primary.set("max_slot_wal_keep_size", "-1");
    primary.kill();
    primary.start();
    assert_eq!(primary.slot("forgotten", "wal_status, invalidation_reason"), "lost|wal_removed");
    for refused in [
        "SELECT * FROM pg_logical_slot_peek_changes('forgotten', NULL, NULL)",
        "SELECT pg_copy_logical_replication_slot('forgotten', 'copy')",
    ] {
        assert_eq!(primary.sqlstate(refused), "55000");
    }
}

#[test]
fn an_unused_slot_times_out_and_one_in_use_does_not() {
    let primary = Node::primary();
    primary.create_slot("used");
    primary.create_slot("unused");
    let mut consumer = primary.consume("used");
    primary.set("idle_replication_slot_timeout", "1s");
    let expired = || primary.slot("unused", "invalidation_reason") == "idle_timeout";
    checkpoint_until(&primary, "the slot to expire", expired);
    primary.insert(1, "a");
    assert_eq!(consumer.next_transaction(), [inserted(1, "a")]);
    assert_eq!(primary.slot("used", "inactive_since, invalidation_reason"), "null|null");
}

#[test]
fn a_stream_of_a_quiet_database_pins_no_log() {
    let primary = Node::primary();
    primary.sql("CREATE DATABASE quiet");
    let quiet = format!("{} dbname=quiet", primary.port.conninfo());
    let mut stream =
        Process::spawn(&mut wakeline(&["stream", "-d", &quiet, "--slot", "s", "--create-slot"]));
    stream.wait_for_stderr("Streaming");
    let first = primary.end_of_log();
    primary.write_log(3 * MB);
    checkpoint_until(&primary, "the segment to go", || !segment_exists(&primary, first));
    assert!(stream.stdout().lines().all(|line| line.starts_with(r#"{"op":"heartbeat""#)));
}

#[test]
fn an_acknowledgement_neither_goes_back_nor_skips_ahead() {
    let mut primary = Node::primary();
    primary.create_slot("s");
    let start = primary.end_of_log();
    primary.insert(1, "a");
    let mut consumer = primary.consume("s");
    consumer.next_transaction();
    consumer.connection.acknowledge(Lsn(u64::MAX / 2));
    consumer.connection.acknowledge(start);
    consumer.connection.send(b'c', b"");
    consumer.connection.answer();
    primary.insert(2, "b");
    primary.restart();
    assert_eq!(primary.pending_changes("s"), [inserted(2, "b")]);
}

#[test]
fn a_copied_slot_stays_where_it_was_when_the_original_advances() {
    let primary = Node::primary();
    primary.create_slot("original");
    primary.insert(1, "a");
    primary.sql("SELECT pg_copy_logical_replication_slot('original', 'copy')");
    let switched: Lsn = primary.sql("SELECT pg_switch_wal()").parse().unwrap();
    primary.insert(2, "b");
    assert!(primary.end_of_log().0 / MB > switched.back(1).0 / MB);
    primary.sql(&format!("SELECT pg_replication_slot_advance('original', '{switched}')"));
    primary.sql("CHECKPOINT");
    assert_eq!(primary.pending_changes("original"), [inserted(2, "b")]);
    assert_eq!(primary.pending_changes("copy"), [inserted(1, "a"), inserted(2, "b")]);
}

#[test]
fn an_abandoned_slot_is_warned_of_by_name_and_only_once() {
    let mut primary = Node::primary();
    primary.set("max_wal_size", "2MB");
    primary.create_slot("abandoned_feed");
    primary.write_log(4 * MB);
    primary.process().wait_for_stderr("abandoned_feed");
    primary.write_log(2 * MB);
    primary.sql("CHECKPOINT");
    assert_eq!(primary.slot("abandoned_feed", "wal_status"), "extended");
    let log = primary.process().stderr();
    assert_eq!(log.lines().filter(|line| line.contains("WARN")).count(), 1);
}

#[test]
fn a_position_acknowledged_a_second_ago_survives_a_crash() {
    let mut primary = Node::primary();
    primary.create_slot("s");
    primary.insert(1, "a");
    let mut consumer = primary.consume("s");
    consumer.next_transaction();
    consumer.acknowledge();
    primary.wait_for_slot("s", &format!("confirmed_flush_lsn >= '{}'", consumer.last_commit), "t");
    // The second is the promise under test.
    primary.sql("SELECT pg_sleep(1)");
    primary.insert(2, "b");
    primary.kill();
    primary.start();
    assert_eq!(primary.pending_changes("s"), [inserted(2, "b")]);
}
