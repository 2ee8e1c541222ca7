//! A node whose log has parted from its upstream's mends itself, and keeps what it gives up.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::*;

const CUT: &str = "cut the log";
const SET_ASIDE: &str = "the old data is in";

/// A primary, and a standby that has row 1 and is then stopped, so that it gets nothing more.
fn pair_cut_off() -> (Node, Node) {
    let primary = Node::primary();
    let mut standby = primary.standby();
    primary.insert(1, "shared");
    standby.catch_up_with(&primary);
    standby.stop();
    (primary, standby)
}

fn promote(node: &Node) {
    assert_eq!(node.sql("SELECT pg_promote()"), "t");
}

fn fail_over(old: &mut Node, new: &mut Node) {
    old.kill();
    new.start();
    promote(new);
    new.insert(2, "after the failover");
}

fn follow(node: &mut Node, upstream: &Node) {
    node.start_with(&["--follow", &upstream.port.conninfo()]);
    node.catch_up_with(upstream);
}

fn drop_slots(node: &Node) {
    node.wait_for("SELECT count(*) FROM pg_replication_slots WHERE active", "0");
    node.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
}

/// What is in `lost/` with this extension.
fn lost_entries(node: &Node, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(node.directory.join("lost")).into_iter().flatten();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().unwrap_or_default() == extension).collect()
}

fn lost_lines(node: &Node) -> Vec<Value> {
    let [file] = &lost_entries(node, "jsonl")[..] else { panic!("there is not exactly one file") };
    let text = fs::read_to_string(file).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn lost_ids(node: &Node) -> Vec<u64> {
    let notes = lost_lines(node).into_iter().filter(|line| line["table"] == "notes");
    notes.filter_map(|line| line["new"]["id"].as_u64()).collect()
}

#[test]
fn an_old_primary_cuts_its_log_and_gives_up_the_slots_that_saw_the_lost_commits() {
    let mut old = Node::primary();
    old.sql("CREATE DATABASE quiet");
    old.connect_with(&[("database", "quiet")])
        .sql("SELECT pg_create_logical_replication_slot('unharmed', 'test_decoding', false, false, false)");
    old.sql(
        "SELECT pg_create_logical_replication_slot('told', 'test_decoding', false, false, false)",
    );
    let mut new = old.standby();
    old.insert(1, "shared");
    new.catch_up_with(&old);
    new.stop();
    old.insert(666, "lost");
    old.write_log(3 * MB);
    fail_over(&mut old, &mut new);

    follow(&mut old, &new);
    assert_contains(&old.process().stderr(), CUT);
    assert_eq!(old.ids(), "1 2");
    assert_eq!(lost_ids(&old), [666]);
    assert_eq!(old.slot("told", "invalidation_reason"), "timeline_diverged");
    assert_eq!(old.slot("unharmed", "invalidation_reason"), "null");
    assert_eq!(
        old.sql("SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'physical'"),
        "0"
    );

    new.write_log(3 * MB);
    new.insert(3, "later");
    old.catch_up_with(&new);
    new.stop();
    old.restart();
    assert_eq!(old.ids(), "1 2 3");
}

#[test]
fn an_old_primary_that_folded_lost_commits_takes_a_backup_and_keeps_its_settings() {
    let (mut old, mut new) = pair_cut_off();
    old.set("wal_keep_size", "7MB");
    old.sql(
        "SELECT pg_create_logical_replication_slot('told', 'test_decoding', false, false, false)",
    );
    old.insert(666, "lost");
    old.sql("CHECKPOINT");
    fail_over(&mut old, &mut new);

    follow(&mut old, &new);
    assert_contains(&old.process().stderr(), SET_ASIDE);
    assert_eq!(old.ids(), "1 2");
    assert_eq!(lost_ids(&old), [666]);
    assert_eq!(old.sql("SHOW wal_keep_size"), "7MB");
    assert_eq!(
        old.sqlstate("SELECT * FROM pg_logical_slot_peek_changes('told', NULL, NULL)"),
        "55000"
    );
    assert_eq!(new.sql("SELECT count(*) FROM pg_replication_slots WHERE NOT active"), "0");
    assert!(!old.standby().directory.join("lost").exists());

    let mut inspected = Node::vacant();
    fs::rename(&lost_entries(&old, "")[0], &inspected.directory).unwrap();
    inspected.start();
    assert_eq!(inspected.ids(), "1 666");
}

#[test]
fn a_primary_that_lost_nothing_just_follows() {
    let mut old = Node::primary();
    let new = old.standby();
    old.insert(1, "shared");
    old.stop();
    promote(&new);
    new.insert(2, "after the failover");
    follow(&mut old, &new);
    assert_eq!(old.ids(), "1 2");
    assert!(!old.directory.join("lost").exists());
}

#[test]
fn lost_transactions_are_saved_with_the_columns_that_they_had() {
    let (mut old, mut new) = pair_cut_off();
    old.sql("UPDATE notes SET id = 5, body = 'a \"b\"'");
    old.sql("ALTER TABLE notes ADD COLUMN price numeric");
    old.sql("INSERT INTO notes VALUES (6, NULL, 1.5); DELETE FROM notes WHERE id = 5");
    old.sql("BEGIN; INSERT INTO notes VALUES (7); ROLLBACK");
    old.sql("TRUNCATE notes");
    old.sql("DROP TABLE notes");
    fail_over(&mut old, &mut new);
    follow(&mut old, &new);

    let lines = lost_lines(&old);
    let ops: Vec<_> = lines.iter().map(|line| line["op"].as_str().unwrap()).collect();
    assert_eq!(
        ops.join(" "),
        "parted begin update commit begin alter commit begin insert delete commit \
         begin truncate commit begin drop commit"
    );
    assert_eq!((&lines[0]["timeline"], &lines[1]["database"]), (&json!(1), &json!("postgres")));
    assert!(lines[1]["xid"].is_u64() && lines[1]["time"].as_str().unwrap().ends_with('Z'));
    assert_eq!(
        lines[2],
        json!({"op": "update", "schema": "public", "table": "notes",
               "old": {"id": 1}, "new": {"id": 5, "body": "a \"b\""}})
    );
    assert_eq!(
        lines[5]["columns"][2],
        json!({"name": "price", "type": "numeric", "not_null": false})
    );
    assert_eq!(lines[8]["new"], json!({"id": 6, "body": null, "price": 1.5}));
    assert_eq!(lines[9]["old"], json!({"id": 5}));
    assert_eq!(lines[15], json!({"op": "drop", "kind": "table", "name": "notes"}));
}

#[test]
fn a_large_transaction_that_straddles_the_fork_is_saved_whole_but_for_what_it_undid() {
    let mut old = Node::primary();
    let mut new = old.standby();
    let fill = |from: u32, to: u32| {
        format!(
            "INSERT INTO notes SELECT n, repeat('x', 1000) FROM generate_series({from}, {to}) n"
        )
    };
    let mut writer = old.connect();
    writer.sql(&format!("BEGIN; {}", fill(1000, 3999)));
    old.insert(1, "shared");
    new.catch_up_with(&old);
    new.stop();
    writer.sql(&format!("SAVEPOINT s; {}; ROLLBACK TO s", fill(10_000, 12_999)));
    writer.sql(&format!("{}; COMMIT", fill(4000, 6999)));
    fail_over(&mut old, &mut new);

    follow(&mut old, &new);
    assert_eq!(old.ids(), "1 2");
    assert!(lost_ids(&old).into_iter().eq(1000..7000));
}

#[test]
fn what_is_no_longer_in_the_log_or_the_catalog_is_said_to_be_missing() {
    let (mut old, mut new) = pair_cut_off();
    drop_slots(&old);
    old.insert(665, "gone with its log");
    old.write_log(2 * MB);
    old.insert(666, "lost");
    old.sql("DROP TABLE notes");
    old.sql("VACUUM");
    old.sql("CHECKPOINT");
    fail_over(&mut old, &mut new);

    follow(&mut old, &new);
    let lines = lost_lines(&old);
    assert_eq!(lines[1]["op"], "gap");
    let last = lines.iter().rfind(|line| line["op"] == "insert").unwrap();
    assert_eq!((&last["table"], &last["new"]["#2"]), (&Value::Null, &json!("\\x6c6f7374")));
    assert_eq!(old.ids(), "1 2");
}

#[test]
fn a_running_sibling_that_was_ahead_of_the_promoted_node_goes_back_when_repointed() {
    let (mut old, mut new) = pair_cut_off();
    let mut sibling = old.standby();
    old.insert(666, "lost");
    sibling.catch_up_with(&old);
    fail_over(&mut old, &mut new);

    sibling.sql(&format!("ALTER SYSTEM SET primary_conninfo = '{}'", new.port.conninfo()));
    sibling.process().signal(Signal::HUP);
    sibling.process().wait_for_stderr(CUT);
    eventually("the sibling to be back", || Connection::open(&sibling.port, &[]));
    sibling.catch_up_with(&new);
    assert_eq!(sibling.ids(), "1 2");
    assert_eq!(lost_ids(&sibling), [666]);
}

#[test]
fn of_two_nodes_that_chose_timeline_2_one_gives_its_own_up() {
    let mut old = Node::primary();
    let (mut winner, mut loser) = (old.standby(), old.standby());
    old.insert(1, "shared");
    loser.catch_up_with(&old);
    // Each is promoted while the other is down, and the winner with more log.
    loser.stop();
    old.sql("CREATE TABLE later (id int)");
    winner.take_over_from(&mut old);
    winner.insert(2, "kept");
    winner.stop();
    loser.start();
    promote(&loser);
    loser.insert(666, "lost");
    loser.write_log(2 * MB);
    loser.kill();

    winner.start();
    loser.start();
    loser.catch_up_with(&winner);
    assert_contains(&loser.process().stderr(), CUT);
    assert_eq!(loser.ids(), "1 2");
    assert_eq!(lost_ids(&loser), [666]);
    let history = |node: &Node| fs::read(node.directory.join("pg_wal/00000002.history")).unwrap();
    assert_eq!(history(&loser), history(&winner));
}

#[test]
fn an_old_primary_answers_no_query_until_it_has_met_its_successor() {
    let (mut old, mut new) = pair_cut_off();
    old.insert(666, "lost");
    old.kill();
    old.launch(&["--follow", &new.port.conninfo()]);
    old.process().wait_for_stderr("waiting to compare histories");
    new.start();
    assert_eq!(Connection::open(&old.port, &[]).err().unwrap().code, "57P03");

    promote(&new);
    eventually("the old primary to rejoin", || Connection::open(&old.port, &[]));
    assert_eq!(old.ids(), "1");
}

#[test]
fn a_rejoin_that_stopped_half_way_through_the_cut_is_finished_by_the_next_start() {
    let (mut old, mut new) = pair_cut_off();
    old.insert(666, "lost");
    old.write_log(3 * MB);
    fail_over(&mut old, &mut new);
    // It is removed after the segments that are in use, and cannot be removed as a file.
    let obstacle = old.directory.join("pg_wal/000000010000000100000000.partial");
    fs::create_dir(&obstacle).unwrap();
    old.launch(&["--follow", &new.port.conninfo()]);
    old.process().fails_with(1);
    assert!(old.directory.join("wakeline.rejoin").exists());

    fs::remove_dir(obstacle).unwrap();
    follow(&mut old, &new);
    assert_eq!(old.ids(), "1 2");
    assert_eq!(lost_ids(&old), [666]);
}

#[test]
fn a_rejoin_that_is_killed_at_any_step_is_finished_by_a_later_start() {
    let (mut old, mut new) = pair_cut_off();
    old.insert(666, "lost");
    old.sql("CHECKPOINT");
    fail_over(&mut old, &mut new);
    new.write_log(8 * MB);

    for step in ["lost", "lost/download.tmp/base", "wakeline.rejoin"] {
        old.launch(&["--follow", &new.port.conninfo()]);
        // With no pause, as a step may last only a moment.
        while !old.directory.join(step).exists() && !old.process().stderr().contains("is ready") {
            assert!(old.process().is_running());
        }
        old.kill();
    }
    follow(&mut old, &new);
    assert_eq!(old.ids(), "1 2");
    assert_eq!(lost_ids(&old), [666]);
    assert_eq!((lost_entries(&old, "").len(), lost_entries(&old, "tmp").len()), (1, 0));
}

#[test]
fn automatic_clean_up_waits_for_a_standby_so_that_the_log_can_still_be_cut() {
    let (mut old, mut new) = pair_cut_off();
    // As a standby that gives no feedback leaves it, the slot holds log but no rows.
    drop_slots(&old);
    old.sql("SELECT pg_create_physical_replication_slot('away', true)");
    old.sql("UPDATE notes SET body = 'lost'");
    old.set("autovacuum_naptime", "1s");
    // Each round logs a horizon, so the second shows that the first is over.
    for _ in 0..2 {
        old.sql("UPDATE notes SET body = 'lost'");
        let before = old.end_of_log();
        wait_until("a horizon to be logged", || old.end_of_log() > before);
    }
    fail_over(&mut old, &mut new);
    follow(&mut old, &new);
    assert_contains(&old.process().stderr(), CUT);
}

#[test]
fn an_old_primary_whose_successor_has_freed_the_log_takes_a_backup() {
    let (mut old, mut new) = pair_cut_off();
    old.insert(666, "lost");
    fail_over(&mut old, &mut new);
    // Until a restart, or for a minute, a promoted node keeps its log for those who may come.
    new.restart();
    new.set("max_slot_wal_keep_size", "1MB");
    new.sql("SELECT pg_create_physical_replication_slot('old', true)");
    new.write_log(3 * MB);
    new.sql("CHECKPOINT");
    assert_eq!(new.slot("old", "wal_status"), "lost");
    fs::write(old.directory.join("postgresql.auto.conf"), "primary_slot_name = 'old'\n").unwrap();
    follow(&mut old, &new);
    new.wait_for_slot("old", "active AND invalidation_reason IS NULL", "t");
    assert_contains(&old.process().stderr(), SET_ASIDE);
    assert_eq!(old.ids(), "1 2");
}
