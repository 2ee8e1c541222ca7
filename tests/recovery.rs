//! Crashes, and transactions too large for memory.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use crate::support::*;

const SUMMARY: &str = "SELECT count(*), sum(id), sum(length(body)) FROM notes";

/// About 25 MB of rows, which is more than a transaction keeps in memory.
fn large_insert(first_id: u32) -> String {
    let last_id = first_id + 24_999;
    format!(
        "INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series({first_id}, {last_id}) g"
    )
}

#[test]
fn every_acknowledged_commit_survives_kills_under_load() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    primary.create_slot("s");
    let mut count = 0;
    for round in 0..3 {
        let acknowledged = AtomicU32::new(count);
        let mut writer = primary.connect();
        thread::scope(|scope| {
            scope.spawn(|| {
                for id in count + 1.. {
                    let answer = writer.query(&format!("INSERT INTO notes VALUES ({id}, 'a')"));
                    if answer.closed || answer.error.is_some() {
                        break;
                    }
                    acknowledged.store(id, Ordering::SeqCst);
                }
            });
            wait_until("some commits", || acknowledged.load(Ordering::SeqCst) > count + 50);
            if round == 1 {
                primary.sql("CHECKPOINT");
            }
            primary.kill();
        });
        primary.start();
        count = primary.sql("SELECT count(*) FROM notes").parse().unwrap();
        // The commit that was in flight may have gone either way.
        let acknowledged = acknowledged.into_inner();
        assert!((acknowledged..=acknowledged + 1).contains(&count), "{count} of {acknowledged}");
    }
    standby.catch_up_with(&primary);
    assert_eq!(standby.ids(), primary.ids());
    let expected: Vec<_> = (1..=count).map(|id| inserted(id, "a")).collect();
    assert_eq!(primary.pending_changes("s"), expected);
}

#[test]
fn a_large_transaction_appears_all_at_once_on_both_nodes() {
    let primary = Node::primary();
    let standby = primary.standby();
    standby.create_slot("s");
    let mut loader = primary.connect();
    loader.sql(&format!("BEGIN; {}", large_insert(1)));
    loader.sql("UPDATE notes SET body = 'short' WHERE id <= 1000; DELETE FROM notes WHERE id = 1");
    primary.insert(0, "small");
    standby.catch_up_with(&primary);
    assert_eq!([primary.ids(), standby.ids()], ["0", "0"]);

    loader.sql("COMMIT");
    standby.catch_up_with(&primary);
    for node in [&primary, &standby] {
        assert_eq!(node.sql(SUMMARY), "25000|312512499|24005000");
    }
    let mut consumer = standby.consume("s");
    assert_eq!(consumer.next_transaction(), [inserted(0, "small")]);
    let large = consumer.next_transaction();
    assert_eq!(large.len(), 26_001);
    assert_eq!(large[26_000], "table public.notes: DELETE: id[integer]:1");
}

#[test]
fn a_standby_killed_in_the_middle_of_a_large_transaction_still_gets_all_of_it() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    let mut loader = primary.connect();
    loader.sql(&format!("BEGIN; {}", large_insert(1)));
    primary.sql("CHECKPOINT");
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    standby.kill();
    loader.sql("COMMIT");
    primary.kill();
    primary.start();
    standby.start();
    standby.catch_up_with(&primary);
    for node in [&primary, &standby] {
        assert_eq!(node.sql(SUMMARY), "25000|312512500|25000000");
    }
}

#[test]
fn large_work_that_is_undone_leaves_no_trace() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    primary.create_slot("s");
    primary.sql(&format!(
        "BEGIN; INSERT INTO notes VALUES (1, 'kept'); SAVEPOINT before; {}; \
         ROLLBACK TO before; INSERT INTO notes VALUES (2, 'kept'); COMMIT",
        large_insert(2)
    ));
    let mut unfinished = primary.connect();
    unfinished.sql(&format!("BEGIN; {}", large_insert(3)));
    primary.kill();
    primary.start();
    primary.insert(3, "kept");
    standby.catch_up_with(&primary);
    assert_eq!([primary.ids(), standby.ids()], ["1 2 3", "1 2 3"]);
    assert_eq!(primary.pending_changes("s"), [1, 2, 3].map(|id| inserted(id, "kept")));
}

#[test]
fn a_standby_restarts_and_answers_while_its_primary_is_down() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    primary.insert(1, "a");
    standby.catch_up_with(&primary);
    primary.stop();
    standby.kill();
    standby.start_with(&["--follow", &primary.port.conninfo()]);
    standby.wait_for("SELECT id FROM notes", "1");
    assert_eq!(standby.sqlstate("DELETE FROM notes"), "25006");
}

#[test]
fn a_sequence_never_repeats_a_committed_value() {
    let mut primary = Node::primary();
    primary.sql("CREATE TABLE tickets (id serial PRIMARY KEY, round int)");
    for round in 0..3 {
        primary.sql(&format!(
            "INSERT INTO tickets (round) SELECT {round} FROM generate_series(1, 50)"
        ));
        primary.kill();
        primary.start();
    }
    assert_eq!(primary.sql("SELECT count(*) FROM tickets"), "150");
}
