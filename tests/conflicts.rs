//! What happens on a standby when the primary removes something that is still in use there.

use crate::support::*;

/// A primary with one row, and a standby for which it keeps nothing.
fn unprotected_pair(grace: &str, slots: &[&str]) -> (Node, Node) {
    let primary = Node::primary();
    primary.insert(1, "old");
    let standby = primary.standby();
    slots.iter().for_each(|slot| standby.create_slot(slot));
    standby.set("max_standby_streaming_delay", grace);
    standby.set("hot_standby_feedback", "off");
    primary.wait_for_slot(&standby.upstream_slot(), "xmin, catalog_xmin", "null|null");
    (primary, standby)
}

fn open_reader(standby: &Node) -> Connection {
    let mut reader = standby.connect();
    assert_eq!(reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT body FROM notes"), "old");
    reader
}

fn remove_the_old_row(primary: &Node) {
    primary.sql("UPDATE notes SET body = 'new'");
    primary.sql("VACUUM");
}

fn conflict_count(column: &str) -> String {
    format!("SELECT {column} FROM pg_stat_database_conflicts WHERE datname = 'postgres'")
}

#[test]
fn a_running_query_is_cancelled_and_an_idle_transaction_is_ended() {
    let (primary, standby) = unprotected_pair("100ms", &[]);
    let (mut running, mut idle) = (open_reader(&standby), open_reader(&standby));
    running.submit("SELECT pg_sleep(600)");
    standby.wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'", "1");
    remove_the_old_row(&primary);
    assert_eq!(running.answer().failure(), "ERROR 40001");
    assert_eq!(idle.answer().failure(), "FATAL 40001");
    running.sql("ROLLBACK");
    assert_eq!(running.sql("SELECT body FROM notes"), "new");
    standby.wait_for(&conflict_count("confl_snapshot"), "2");
}

#[test]
fn an_endless_grace_stalls_neither_the_reader_nor_replay_until_it_is_shortened() {
    let (primary, standby) = unprotected_pair("-1", &[]);
    let mut reader = open_reader(&standby);
    remove_the_old_row(&primary);
    primary.insert(2, "later");
    standby.wait_for("SELECT body FROM notes ORDER BY id", "new\nlater");
    standby.sql("CHECKPOINT");
    assert_eq!(reader.sql("SELECT body FROM notes"), "old");
    standby.set("max_standby_streaming_delay", "0");
    assert_eq!(reader.answer().failure(), "FATAL 40001");
}

#[test]
fn inserts_and_work_in_another_database_disturb_nobody() {
    let (primary, standby) = unprotected_pair("0", &["s"]);
    let mut reader = open_reader(&standby);
    primary.insert(2, "later");
    primary.sql("CREATE DATABASE other");
    let mut other = primary.connect_with(&[("database", "other")]);
    for statement in [CREATE_NOTES, "INSERT INTO notes VALUES (1, 'a')", "DROP TABLE notes"] {
        other.sql(statement);
    }
    other.sql("VACUUM");
    primary.sql("VACUUM");
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    assert_eq!(reader.sql("SELECT body FROM notes"), "old");
    assert_eq!(standby.pending_changes("s"), [inserted(2, "later")]);
}

#[test]
fn slots_outlast_the_loss_of_rows_but_not_of_the_catalog() {
    let (primary, mut standby) = unprotected_pair("0", &["busy", "idle"]);
    let mut consumer = standby.consume("busy");
    remove_the_old_row(&primary);
    standby.catch_up_with(&primary);
    assert_eq!(consumer.next_transaction().len(), 1);
    assert_eq!(standby.pending_changes("idle").len(), 1);

    primary.sql("DROP TABLE notes");
    primary.sql("VACUUM");
    assert_contains(&consumer.ending().text, "slot");
    let states = "SELECT invalidation_reason, conflicting, wal_status FROM pg_replication_slots";
    let both_lost = "rows_removed|t|lost\nrows_removed|t|lost";
    standby.wait_for(states, both_lost);
    standby.wait_for(&conflict_count("confl_active_logicalslot"), "1");

    standby.kill();
    standby.start();
    assert_eq!(standby.sql(states), both_lost);
    let error = Process::spawn(&mut standby.client("stream", &["--slot", "idle"])).fails_with(1);
    assert_contains(&error, "rows_removed");
}

#[test]
fn a_lower_wal_level_invalidates_slots_even_if_the_standby_never_saw_it_in_force() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    standby.create_slot("s");
    standby.stop();
    primary.kill();
    primary.start_with(&["-c", "wal_level=replica"]);
    primary.kill();
    primary.start();
    standby.start();
    standby.wait_for_slot("s", "invalidation_reason", "wal_level_insufficient");
    standby.catch_up_with(&primary);
    standby.create_slot("fresh");
    primary.insert(1, "a");
    assert_eq!(standby.consume("fresh").next_transaction(), [inserted(1, "a")]);
}

#[test]
fn a_dropped_database_takes_its_sessions_and_slots_down_the_whole_cascade() {
    let primary = Node::primary();
    primary.sql("CREATE DATABASE doomed");
    let middle = primary.standby();
    let last = middle.standby();
    last.create_slot("spared");
    let mut session = last.connect_with(&[("database", "doomed")]);
    session.sql("SELECT pg_create_logical_replication_slot('lost', 'test_decoding')");
    let link = last.connect_with(&[("database", "doomed"), ("replication", "database")]);
    let mut consumer = Consumer::start(link, "lost");

    primary.sql("DROP DATABASE doomed");
    assert_eq!(session.answer().failure(), "FATAL 57P04");
    assert_eq!(consumer.ending().code, "57P04");
    last.wait_for("SELECT slot_name FROM pg_replication_slots", "spared");
}
