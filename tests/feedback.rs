//! What a standby asks its upstream to keep, and when it lets go.

use crate::support::*;

const DEAD_ROWS: &str = "SELECT n_dead_tup FROM pg_stat_user_tables WHERE relname = 'notes'";

/// A standby that would cancel a query or invalidate a slot the moment that it was unprotected.
fn strict_standby(upstream: &Node) -> Node {
    let standby = upstream.standby();
    standby.set("max_standby_streaming_delay", "0");
    standby
}

fn wait_until_clean(primary: &Node) {
    wait_until("dead versions to go", || {
        primary.sql("VACUUM");
        primary.sql("CHECKPOINT");
        primary.sql(DEAD_ROWS) == "0"
    });
}

#[test]
fn a_reader_at_the_end_of_a_cascade_keeps_dead_rows_until_it_is_done() {
    let primary = Node::primary();
    primary.insert(1, "old");
    let middle = strict_standby(&primary);
    let last = strict_standby(&middle);
    primary.wait_for_slot(&middle.upstream_slot(), "xmin IS NOT NULL", "t");
    middle.wait_for_slot(&last.upstream_slot(), "xmin IS NOT NULL", "t");
    let mut reader = last.connect();
    assert_eq!(reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT body FROM notes"), "old");

    for _ in 0..3 {
        primary.sql("UPDATE notes SET body = 'new'");
        last.catch_up_with(&primary);
        primary.sql("VACUUM");
    }
    last.catch_up_with(&primary);
    last.sql("CHECKPOINT");
    assert_ne!(primary.sql(DEAD_ROWS), "0");
    assert_eq!(reader.sql("SELECT body FROM notes; COMMIT"), "old");
    wait_until_clean(&primary);
}

#[test]
fn a_slot_on_a_standby_holds_the_catalog_but_no_rows() {
    let primary = Node::primary();
    let standby = strict_standby(&primary);
    let physical = standby.upstream_slot();
    assert_eq!(primary.slot(&physical, "catalog_xmin"), "null");
    standby.create_slot("s");
    let held = standby.slot("s", "catalog_xmin");
    primary.wait_for_slot(&physical, "catalog_xmin", &held);

    primary.insert(1, "a");
    primary.sql("DELETE FROM notes; ALTER TABLE notes DROP COLUMN body");
    wait_until_clean(&primary);
    standby.catch_up_with(&primary);
    let mut consumer = standby.consume("s");
    assert_eq!(consumer.next_transaction(), [inserted(1, "a")]);
    consumer.next_transaction();
    assert_eq!(primary.slot(&physical, "catalog_xmin"), held);

    consumer.acknowledge();
    wait_until("the catalog to be let go", || primary.slot(&physical, "catalog_xmin") != held);
    drop(consumer);
    standby.wait_for_slot("s", "active", "f");
    standby.sql("SELECT pg_drop_replication_slot('s')");
    primary.wait_for_slot(&physical, "catalog_xmin", "null");
}

#[test]
fn a_new_slot_is_protected_even_if_both_nodes_die_at_once() {
    let mut primary = Node::primary();
    let mut standby = strict_standby(&primary);
    standby.create_slot("s");
    standby.kill();
    primary.kill();
    primary.start();
    primary.insert(1, "a");
    primary.sql("DROP TABLE notes");
    primary.sql("VACUUM");
    primary.sql("CHECKPOINT");
    standby.start();
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    assert_eq!(standby.pending_changes("s"), [inserted(1, "a")]);
}

#[test]
fn a_slot_on_a_standby_does_not_wait_for_open_transactions() {
    let primary = Node::primary();
    let standby = primary.standby();
    let mut open = primary.connect();
    open.sql(
        "BEGIN; INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series(1, 3000) g",
    );
    standby.catch_up_with(&primary);
    standby.create_slot("s");
    open.sql("COMMIT");
    assert_eq!(standby.consume("s").next_transaction().len(), 3000);
}

#[test]
fn slot_creation_waits_for_an_absent_primary_and_can_be_cancelled() {
    let mut primary = Node::primary();
    let middle = primary.standby();
    let last = middle.standby();
    primary.stop();
    let [mut patient, mut cancelled] = ["patient", "cancelled"].map(|name| {
        let mut connection = last.connect();
        connection.submit(&format!(
            "SELECT pg_create_logical_replication_slot('{name}', 'test_decoding')"
        ));
        connection
    });
    let waiting = "SELECT count(*) FROM pg_stat_activity \
        WHERE backend_type = 'client backend' AND state = 'active' AND wait_event IS NOT NULL";
    last.wait_for(waiting, "2");
    Connection::cancel(&last.port, &cancelled.key);
    assert_eq!(cancelled.answer().failure(), "ERROR 57014");

    primary.start();
    assert_eq!(patient.answer().tags, ["SELECT 1"]);
    assert_eq!(last.sql("SELECT slot_name FROM pg_replication_slots"), "patient");
    assert_eq!(primary.slot(&middle.upstream_slot(), "catalog_xmin IS NOT NULL"), "t");
}

#[test]
fn feedback_follows_its_setting_and_no_slot_is_made_without_it() {
    const BOTH_HELD: &str = "xmin IS NOT NULL, catalog_xmin IS NOT NULL";
    let primary = Node::primary();
    let standby = primary.standby();
    let physical = standby.upstream_slot();
    standby.create_slot("s");
    standby.set("hot_standby_feedback", "off");
    primary.wait_for_slot(&physical, BOTH_HELD, "f|f");
    let refusal =
        standby.connect().query("SELECT pg_create_logical_replication_slot('t', 'test_decoding')");
    assert_eq!(refusal.failure(), "ERROR 55000");
    assert_contains(&refusal.error.unwrap().text, "hot_standby_feedback");
    standby.set("hot_standby_feedback", "on");
    primary.wait_for_slot(&physical, BOTH_HELD, "t|t");
}

#[test]
fn neither_store_grows_under_endless_updates() {
    const ROW_BYTES_IN_ALL: u64 = 2000 * 500;
    let primary = Node::primary();
    let standby = primary.standby();
    standby.create_slot("unread");
    primary.sql("INSERT INTO notes SELECT g, repeat('x', 500) FROM generate_series(1, 2000) g");
    let sizes_after = |rounds| {
        for _ in 0..rounds {
            primary.sql("UPDATE notes SET body = body");
            wait_until_clean(&primary);
            standby.catch_up_with(&primary);
            standby.sql("CHECKPOINT");
        }
        [&primary, &standby].map(Node::store_bytes)
    };
    // Keeping every version would add twelve times the table.
    let (settled, later) = (sizes_after(6), sizes_after(12));
    for (settled, later) in settled.into_iter().zip(later) {
        assert!(later < settled + 4 * ROW_BYTES_IN_ALL, "{settled} bytes grew to {later}");
    }
}
