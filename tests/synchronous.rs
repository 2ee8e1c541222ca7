//! Commits that wait for standbys, consumers that wait for both, and shutting down amid the waits.

use std::time::{Duration, Instant};

use crate::support::*;

const NAMES: &str = "synchronous_standby_names";
const HELD_BACK: &str = "WaitForStandbyConfirmation";

/// A primary with the slot `feed`, whose commits wait for the standby `a`.
fn synchronous_pair() -> (Node, Node) {
    let primary = Node::primary();
    primary.create_slot("feed");
    let standby = primary.standby_named("a");
    primary.set(NAMES, "a");
    primary.wait_for_sender("a", "sync_state", "sync");
    (primary, standby)
}

fn insert_at(level: &str, id: u32) -> String {
    format!("SET synchronous_commit = {level}; INSERT INTO notes VALUES ({id}, 'x')")
}

/// Starts the only commit that waits.
#[track_caller]
fn stuck_insert(primary: &Node, level: &str, id: u32) -> Connection {
    let mut writer = primary.connect();
    writer.submit(&insert_at(level, id));
    primary.wait_for_waiters("SyncRep", 1);
    writer
}

#[track_caller]
fn assert_commits(mut writer: Connection) {
    let answer = writer.answer();
    assert!(answer.error.is_none() && answer.tags.ends_with(&["INSERT 0 1".into()]), "{answer:?}");
}

/// The sender of `slot` must have stopped short of `end`.
#[track_caller]
fn assert_held_before(node: &Node, slot: &str, end: Lsn) {
    let pid = node.slot(slot, "active_pid");
    let sent = node.sql(&format!("SELECT sent_lsn FROM pg_stat_replication WHERE pid = {pid}"));
    assert!(sent.parse::<Lsn>().unwrap() < end, "it has sent up to {sent}");
}

#[test]
fn each_level_waits_for_what_it_names() {
    let (primary, standby) = synchronous_pair();
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.sql(&insert_at("remote_write", 1));
    primary.sql(&insert_at("on", 2));
    let writer = stuck_insert(&primary, "remote_apply", 3);
    assert_eq!((primary.ids(), standby.ids()), ("1 2".into(), "".into()));
    standby.sql("SELECT pg_wal_replay_resume()");
    assert_commits(writer);
    assert_eq!(standby.ids(), "1 2 3");

    standby.detach();
    primary.sql(&insert_at("local", 4));
    primary.sql(&insert_at("off", 5));
    let writer = stuck_insert(&primary, "remote_write", 6);
    assert_eq!(primary.ids(), "1 2 3 4 5");
    standby.attach_as(&primary, "a");
    assert_commits(writer);
}

#[test]
fn first_goes_by_priority_and_any_by_count() {
    let primary = Node::primary();
    let [a, b, _c] = ["a", "b", "c"].map(|name| primary.standby_named(name));
    let states = "SELECT application_name, sync_priority, sync_state
        FROM pg_stat_replication ORDER BY application_name";
    primary.set(NAMES, "b, a");
    primary.wait_for(states, "a|2|potential\nb|1|sync\nc|0|async");
    b.detach();
    primary.wait_for(states, "a|2|sync\nc|0|async");
    primary.insert(1, "by the next in line");

    primary.set(NAMES, "ANY 2 (a, b, c)");
    primary.wait_for(states, "a|1|quorum\nc|1|quorum");
    primary.insert(2, "by two of three");
    a.detach();
    let writer = stuck_insert(&primary, "on", 3);
    b.attach_as(&primary, "b");
    assert_commits(writer);

    primary.set(NAMES, "FIRST 3 (a, b, c)");
    let writer = stuck_insert(&primary, "on", 4);
    primary.set(NAMES, "FIRST 2 (a, b, c)");
    assert_commits(writer);
}

#[test]
fn an_interrupted_wait_is_never_a_success() {
    let primary = Node::primary();
    primary.set(NAMES, "absent");
    for (id, function) in [(1, "pg_cancel_backend"), (2, "pg_terminate_backend")] {
        let mut writer = stuck_insert(&primary, "on", id);
        primary.sql(&format!(
            "SELECT {function}(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        ));
        let answer = writer.answer();
        assert_eq!((answer.failure(), answer.closed), ("FATAL 08007".into(), true));
        assert_eq!(answer.tags, ["SET"]);
    }
    assert_eq!(primary.ids(), "");
    primary.set(NAMES, "");
    primary.wait_for("SELECT count(*) FROM notes", "2");
}

#[test]
fn both_ends_show_how_far_a_standby_lags() {
    let (primary, standby) = synchronous_pair();
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    let before = primary.sql("SELECT now()");
    primary.insert(1, "x");
    primary.wait_for_sender("a", "replay_lsn < flush_lsn, write_lag <= flush_lag", "t|t");
    let sent = format!(
        "SELECT last_msg_send_time BETWEEN '{before}' AND last_msg_receipt_time
        FROM pg_stat_wal_receiver"
    );
    standby.wait_for(&sent, "t");
    standby.sql("SELECT pg_wal_replay_resume()");
    primary.wait_for_sender("a", "replay_lsn = flush_lsn, replay_lag > '0'", "t|t");
}

#[test]
fn no_consumer_on_any_node_gets_a_commit_that_the_quorum_lacks() {
    let (mut primary, standby) = synchronous_pair();
    let other = primary.standby_named("other");
    other.create_slot("local");
    let mut consumers = [primary.consume("feed"), other.consume("local")];
    standby.detach();
    primary.sql(&insert_at("local", 1));
    let end = primary.end_of_log();
    other.catch_up_with(&primary);

    for (node, slot) in [(&primary, "feed"), (&other, "local")] {
        let waits = "SELECT count(*) FROM pg_stat_activity
            WHERE query LIKE 'START_REPLICATION%waiting for%synchronous_standby_names%'";
        node.wait_for(waits, "1");
        assert_held_before(node, slot, end);
    }
    primary.process().wait_for_stderr("replication slot \"feed\" waits at");
    standby.attach_as(&primary, "a");
    for consumer in &mut consumers {
        assert_eq!(consumer.next_transaction(), [inserted(1, "x")]);
    }
}

#[test]
fn what_is_held_back_stays_so_through_a_crash_and_is_gone_after_a_failover() {
    let (mut primary, standby) = synchronous_pair();
    primary.insert(1, "safe");
    standby.detach();
    primary.sql(&insert_at("local", 2));
    primary.kill();
    primary.start();
    assert!(!primary.pending_changes("feed").contains(&inserted(2, "x")));

    primary.kill();
    standby.promote();
    standby.insert(3, "new");
    assert_eq!(standby.pending_changes("feed"), [inserted(1, "safe"), inserted(3, "new")]);
}

#[test]
fn synchronized_standby_slots_holds_failover_slots_only_and_follows_a_reload() {
    let primary = Node::primary();
    primary.create_slot("feed");
    primary.sql(
        "SELECT pg_create_logical_replication_slot('local', 'test_decoding', false, false, false)",
    );
    primary.sql("SELECT pg_create_physical_replication_slot('idle', true)");
    primary.set("synchronized_standby_slots", "idle");
    let [held, mut free] = ["feed", "local"].map(|slot| primary.consume(slot));
    primary.insert(1, "x");
    assert_eq!(free.next_transaction(), [inserted(1, "x")]);
    primary.wait_for_waiters(HELD_BACK, 1);
    assert_held_before(&primary, "feed", free.last_commit);

    // A sender that waits still notices that its client has left.
    drop(held);
    primary.wait_for_slot("feed", "active", "f");
    let mut held = primary.consume("feed");
    primary.wait_for_waiters(HELD_BACK, 1);
    let standby = primary.standby();
    primary.set("synchronized_standby_slots", &standby.upstream_slot());
    assert_eq!(held.next_transaction(), [inserted(1, "x")]);
}

#[test]
fn a_consumer_can_be_the_synchronous_standby_but_releases_nothing_for_others() {
    let primary = Node::primary();
    ["feed", "other"].into_iter().for_each(|slot| primary.create_slot(slot));
    primary.set(NAMES, "sink");
    let parameters = [("replication", "database"), ("application_name", "sink")];
    let mut sink = Consumer::start(primary.connect_with(&parameters), "feed");
    sink.connection.acknowledge(primary.slot("feed", "confirmed_flush_lsn").parse().unwrap());
    primary.wait_for_sender("sink", "sync_state", "sync");

    let writer = stuck_insert(&primary, "on", 1);
    assert_eq!(sink.next_transaction(), [inserted(1, "x")]);
    assert_eq!(primary.ids(), "");
    sink.acknowledge();
    assert_commits(writer);
    assert_eq!(primary.pending_changes("other"), [""; 0]);
}

#[test]
fn a_shutdown_ends_waiting_commits_and_gives_consumers_nothing_unreleased() {
    let (mut primary, standby) = synchronous_pair();
    let mut consumer = primary.consume("feed");
    standby.detach();
    let mut writer = stuck_insert(&primary, "on", 1);
    primary.stop();
    assert_eq!(writer.answer().failure(), "FATAL 08007");
    while let Ok(frame) = consumer.connection.next_frame() {
        assert!(matches!(frame, Frame::Keepalive { .. }), "the consumer got {frame:?}");
    }
}

#[test]
fn a_consumer_that_reads_nothing_neither_delays_a_shutdown_nor_starves_a_standby() {
    let mut primary = Node::primary();
    primary.create_slot("feed");
    let (standby, _deaf) = (primary.standby(), primary.consume("feed"));
    while primary
        .sql(
            "SELECT pid FROM pg_stat_activity WHERE wait_event = 'WalSenderWriteData'
        AND query LIKE 'START_REPLICATION%'",
        )
        .is_empty()
    {
        primary.write_log(2 * MB);
    }
    primary.insert(1, "last");
    let began = Instant::now();
    primary.stop();
    // Three waits of five seconds at most, and a checkpoint.
    assert!(began.elapsed() < Duration::from_secs(25));
    standby.promote();
    assert_eq!(standby.ids(), "1");
}

#[test]
fn a_consumer_in_the_quorum_beside_a_standby_starves_no_other() {
    let (primary, _standby) = synchronous_pair();
    primary.create_slot("other");
    let named = primary.connect_with(&[("replication", "database"), ("application_name", "con")]);
    let mut member = Consumer::start(named, "feed");
    member.connection.acknowledge(primary.end_of_log());
    primary.set(NAMES, "FIRST 2 (a, con)");
    primary.wait_for_sender("con", "sync_state", "sync");
    let writer = stuck_insert(&primary, "on", 1);
    member.next_transaction();
    member.acknowledge();
    assert_commits(writer);
    assert_eq!(primary.consume("other").next_transaction(), [inserted(1, "x")]);
}

#[test]
fn a_slot_can_be_advanced_after_a_crash_while_its_standby_is_away() {
    let (mut primary, standby) = synchronous_pair();
    primary.insert(1, "x");
    let advance = "SELECT end_lsn FROM pg_replication_slot_advance('feed', pg_current_wal_lsn())";
    let reached = primary.sql(advance);
    standby.detach();
    primary.kill();
    primary.start();
    assert_eq!(primary.sql(advance), reached);
}

/// Starts the only statement that waits.
#[track_caller]
fn stuck(primary: &Node, query: &str) -> Connection {
    let mut connection = primary.connect();
    connection.submit(query);
    primary.wait_for_waiters("SyncRep", 1);
    connection
}

/// Cancels the one wait, and returns how its statement failed.
#[track_caller]
fn cancel(primary: &Node, mut waiter: Connection) -> String {
    primary.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    let failure = waiter.answer().failure();
    primary.wait_for_waiters("SyncRep", 0);
    failure
}

#[test]
fn what_is_logged_outside_a_commit_waits_for_the_standby_too() {
    let (primary, standby) = synchronous_pair();
    primary.sql("CREATE SEQUENCE q");
    standby.detach();
    // This reserves a range, and no commit waits for it.
    primary.sql("BEGIN; SELECT nextval('q'); ROLLBACK");
    for query in [
        "SELECT nextval('q')",
        "BEGIN; SAVEPOINT s; SELECT nextval('q'); ROLLBACK TO s; COMMIT",
        "SELECT setval('q', 500)",
        "SELECT setval('q', 600, false)",
        "SELECT pg_logical_emit_message(false, 'p', 'm', true)",
        "SELECT pg_create_restore_point('before')",
    ] {
        assert_eq!(cancel(&primary, stuck(&primary, query)), "FATAL 08007", "{query}");
    }
    assert_eq!(primary.sql("SET synchronous_commit = local; SELECT nextval('q')"), "600");
    let mut waiter = stuck(&primary, "SELECT nextval('q')");
    standby.attach_as(&primary, "a");
    assert_eq!(waiter.answer().text(), "601");
}

#[test]
fn a_failover_repeats_no_number_and_keeps_what_setval_set() {
    let (mut primary, mut standby) = synchronous_pair();
    primary.sql("CREATE SEQUENCE q; CREATE SEQUENCE low MINVALUE -9223372036854775808");
    let last = primary.sql("SELECT max(nextval('q')) FROM generate_series(1, 100)");
    primary.sql("SELECT setval('low', -9223372036854775808, false)");
    standby.catch_up_with(&primary);
    primary.kill();
    standby.restart();
    standby.promote();
    assert_eq!(standby.sql(&format!("SELECT nextval('q') > {last}")), "t");
    assert_eq!(standby.sql("SELECT nextval('low')"), "-9223372036854775808");
}

#[test]
fn a_wait_without_changes_shows_no_earlier_commit() {
    let primary = Node::primary();
    primary.sql("CREATE SEQUENCE q");
    primary.set(NAMES, "absent");
    let _writer = stuck_insert(&primary, "on", 1);
    let mut other = primary.connect();
    other.sql("SET synchronous_commit = local");
    other.sql("SELECT nextval('q')");
    other.sql("BEGIN; INSERT INTO notes VALUES (2, 'x'); PREPARE TRANSACTION 'p'");
    assert_eq!(primary.ids(), "");
}

#[test]
fn a_snapshot_is_exported_after_an_empty_commit_has_passed_a_waiting_one() {
    let (primary, standby) = synchronous_pair();
    standby.detach();
    let writer = stuck_insert(&primary, "on", 1);
    primary.sql("SELECT pg_current_xact_id()");
    standby.attach_as(&primary, "a");
    assert_commits(writer);
    let mut exporter = primary.connect_with(&[("replication", "database")]);
    let slot = exporter.sql("CREATE_REPLICATION_SLOT s TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
    let snapshot = slot.split('|').nth(2).unwrap();
    let mut reader = primary.connect();
    reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ");
    reader.sql(&format!("SET TRANSACTION SNAPSHOT '{snapshot}'"));
    assert_eq!(reader.sql("SELECT id FROM notes"), "1");
}

#[test]
fn once_cancelled_commits_fill_their_memory_new_ones_wait_unlogged() {
    const ROWS: usize = 100;
    let primary = Node::primary();
    primary.set(NAMES, "absent");
    let load = |turn: usize| {
        format!(
            "INSERT INTO notes SELECT {turn} * {ROWS} + g, repeat('x', 60000) \
             FROM generate_series(1, {ROWS}) g"
        )
    };
    let failures: Vec<_> =
        (0..14).map(|turn| cancel(&primary, stuck(&primary, &load(turn)))).collect();
    let logged = failures.iter().take_while(|failure| *failure == "FATAL 08007").count();
    assert!((8..=12).contains(&logged), "{failures:?}");
    assert!(failures[logged..].iter().all(|failure| failure == "ERROR 57014"), "{failures:?}");
    assert_eq!(primary.ids(), "");

    let writer = stuck_insert(&primary, "on", 0);
    primary.set(NAMES, "");
    assert_commits(writer);
    assert_eq!(primary.sql("SELECT count(*) FROM notes"), (logged * ROWS + 1).to_string());
}
