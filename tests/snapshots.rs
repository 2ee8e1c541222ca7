//! Snapshots that pass between connections, and those that end where a new slot begins.

use crate::support::*;

const IDS: &str = "SELECT id FROM notes ORDER BY id";
const CREATE: &str = "CREATE_REPLICATION_SLOT feed LOGICAL test_decoding";

fn import(name: &str) -> String {
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{name}'")
}

fn snapshot_name(created: &str) -> &str {
    created.split('|').nth(2).unwrap()
}

fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().map(|id| id.parse().unwrap()).collect()
}

/// `begin` makes the slot `feed` on `node`, and gives a transaction that has its snapshot.
fn copy_meets_stream(primary: &Node, node: &Node, begin: impl FnOnce() -> Connection) {
    let mut load = Load::start(&[primary]);
    load.wait_for_commits(20);
    primary.insert(0, "doomed");
    node.wait_for("SELECT count(*) FROM notes WHERE id = 0", "1");
    let mut reader = begin();
    primary.sql("DELETE FROM notes WHERE id = 0");
    load.wait_for_commits(20);
    let mut written = load.stop();
    primary.sql("VACUUM");
    node.wait_for("SELECT count(*) FROM notes", &written.len().to_string());
    node.sql("CHECKPOINT");

    let mut seen = numbers(&reader.sql(IDS));
    assert_eq!(seen.remove(0), 0, "the snapshot keeps a row that was deleted since");
    let copied = seen.len();
    let changes = node.pending_changes("feed");
    let inserts = changes.iter().filter_map(|line| line.split_once("INSERT: id[integer]:"));
    seen.extend(inserts.map(|(_, rest)| rest.split(' ').next().unwrap().parse::<u64>().unwrap()));
    assert!(copied >= 20 && seen.len() > copied, "{copied} copied of {}", seen.len());
    seen.sort_unstable();
    written.sort_unstable();
    assert_eq!(seen, written);
}

fn exported(node: &Node, options: &str) -> Connection {
    let (mut owner, mut reader) = (node.replication(), node.connect());
    reader.sql(&import(snapshot_name(&owner.sql(&format!("{CREATE} {options}")))));
    reader
}

fn used(node: &Node) -> Connection {
    let mut owner = node.replication();
    owner.sql("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ");
    owner.sql(&format!("{CREATE} USE_SNAPSHOT"));
    owner
}

#[test]
fn a_slots_snapshot_ends_where_its_stream_begins() {
    let primary = Node::primary();
    copy_meets_stream(&primary, &primary, || exported(&primary, ""));
    primary.sql("SELECT pg_drop_replication_slot('feed'); TRUNCATE notes");
    copy_meets_stream(&primary, &primary, || used(&primary));
}

#[test]
fn a_slots_snapshot_ends_where_its_stream_begins_on_a_standby() {
    let primary = Node::primary();
    let standby = primary.standby();
    copy_meets_stream(&primary, &standby, || used(&standby));
    standby.sql("SELECT pg_drop_replication_slot('feed')");
    primary.sql("TRUNCATE notes");
    standby.catch_up_with(&primary);
    copy_meets_stream(&primary, &standby, || exported(&standby, "(FAILOVER, SNAPSHOT 'export')"));
}

#[test]
fn an_export_lasts_until_its_transaction_ends_or_its_connection_goes_on() {
    let primary = Node::primary();
    primary.sql("CREATE DATABASE other");
    primary.insert(1, "before");
    let (mut exporter, mut reader) = (primary.connect(), primary.connect());
    exporter.sql("BEGIN; INSERT INTO notes VALUES (2, 'uncommitted')");
    let name = exporter.sql("SELECT pg_export_snapshot()");
    primary.insert(3, "after");
    assert_eq!(primary.connect_with(&[("database", "other")]).sqlstate(&import(&name)), "0A000");
    assert_eq!(
        primary.sqlstate(&import(&name).replace("REPEATABLE READ", "SERIALIZABLE")),
        "0A000"
    );
    reader.sql(&import(&name));
    exporter.sql("COMMIT");
    assert_eq!(primary.sqlstate(&import(&name)), "42704");
    assert_eq!(reader.sql(IDS), "1");

    let mut owner = primary.replication();
    let created = owner.sql(CREATE);
    primary.sql(&import(snapshot_name(&created)));
    owner.sql("IDENTIFY_SYSTEM");
    assert_eq!(primary.sqlstate(&import(snapshot_name(&created))), "42704");
}

#[test]
fn a_transaction_that_cannot_take_the_snapshot_gets_no_slot() {
    let primary = Node::primary();
    let fit = "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ";
    for (before, action, rule) in [
        ("BEGIN", "export", "not be called inside a transaction"),
        ("SELECT 1", "use", "must be called inside a transaction"),
        ("BEGIN READ ONLY", "use", "REPEATABLE READ"),
        ("BEGIN ISOLATION LEVEL REPEATABLE READ", "use", "read-only"),
        (&format!("{fit}; SELECT 1"), "use", "before any query"),
        (&format!("{fit}; SAVEPOINT s"), "use", "subtransaction"),
    ] {
        let mut owner = primary.replication();
        owner.sql(before);
        let refusal = owner.query(&format!("{CREATE} (SNAPSHOT '{action}')")).error.unwrap();
        assert_contains(&refusal.text, rule);
    }
    assert_eq!(primary.sql("SELECT count(*) FROM pg_replication_slots"), "0");
}

#[test]
fn a_snapshot_is_withheld_while_a_failover_could_take_it_back() {
    let primary = Node::primary();
    let standby = primary.standby_named("a");
    primary.set("synchronous_standby_names", "a");
    primary.wait_for_sender("a", "sync_state", "sync");
    standby.detach();
    primary.sql("SET synchronous_commit = local; INSERT INTO notes VALUES (1, 'here alone')");

    let mut owner = primary.replication();
    owner.submit(CREATE);
    primary.wait_for_waiters("WaitForStandbyConfirmation", 1);
    primary.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'CREATE_%'");
    assert_eq!(owner.answer().failure(), "ERROR 57014");

    // The cancelled command left no slot to be in the way.
    owner.submit(CREATE);
    primary.wait_for_waiters("WaitForStandbyConfirmation", 1);
    standby.attach_as(&primary, "a");
    let mut reader = primary.connect();
    reader.sql(&import(snapshot_name(&owner.answer().text())));
    assert_eq!(reader.sql(IDS), "1");
}

#[test]
fn publishing_a_table_with_no_key_waits_for_those_who_are_deleting_from_it() {
    let primary = Node::primary();
    primary.sql("CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1), (2)");
    let (mut writer, mut publisher) = (primary.connect(), primary.connect());
    writer.sql("BEGIN; DELETE FROM keyless WHERE n = 1; INSERT INTO notes VALUES (1, 'keyed')");
    publisher.sql("CREATE PUBLICATION keyed FOR TABLE notes");
    publisher.submit("CREATE PUBLICATION everything FOR ALL TABLES");
    primary.wait_for_waiters("relation", 1);
    writer.sql("COMMIT");
    assert_eq!(publisher.answer().text(), "");
    assert_eq!(writer.sqlstate("DELETE FROM keyless"), "55000");
}
