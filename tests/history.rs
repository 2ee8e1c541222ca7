//! Keeping history, and rewinding slots into it.

use crate::support::*;

fn primary_with_history() -> Node {
    let primary = Node::primary();
    primary.set("history_retention", "1h");
    primary
}

fn take_changes(node: &Node, slot: &str) {
    node.sql(&format!("SELECT count(*) FROM pg_logical_slot_get_changes('{slot}', NULL, NULL)"));
}

#[test]
fn a_new_slot_on_a_promoted_standby_goes_back_across_schema_changes_and_a_restart() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    // The standby has no such setting, and keeps history because its primary does.
    primary.set("history_retention", "1h");
    primary.insert(1, "early");
    let then = primary.moment();
    primary.insert(2, "late");
    primary.sql("ALTER TABLE notes DROP body, ADD stars int; INSERT INTO notes VALUES (3, 5)");
    primary.sql("DROP TABLE notes");
    primary.churn(6);
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    standby.restart();
    standby.set("history_retention", "1h");
    standby.take_over_from(&mut primary);

    standby.create_slot("again");
    standby.rewind_to("again", &then);
    let with_stars = "table public.notes: INSERT: id[integer]:3 stars[integer]:5";
    assert_eq!(standby.pending_notes("again"), [&inserted(2, "late"), with_stars]);
}

#[test]
fn a_standby_that_is_made_later_has_the_history_too_and_rewinds_a_slot_of_its_own() {
    let primary = primary_with_history();
    let then = primary.moment();
    primary.insert(1, "one");
    primary.churn(4);
    let standby = primary.standby();
    standby.create_slot("local");
    standby.rewind_to("local", &then);
    primary.set("history_retention", "0");
    primary.sql("ALTER TABLE notes DROP body");
    primary.churn(4);
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    assert_eq!(standby.pending_notes("local"), [inserted(1, "one")]);
}

#[test]
fn a_transaction_that_was_open_at_the_time_comes_whole() {
    let primary = primary_with_history();
    let mut long = primary.connect();
    long.sql(
        "BEGIN; INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series(1, 3000) g",
    );
    primary.churn(4);
    let then = primary.moment();
    long.sql("COMMIT");
    primary.churn(4);
    primary.create_slot("again");
    primary.rewind_to("again", &then);
    assert_eq!(primary.pending_notes("again").len(), 3000);
}

#[test]
fn a_transaction_that_was_prepared_before_the_time_is_prepared_again() {
    let primary = primary_with_history();
    primary.sql("SELECT pg_create_logical_replication_slot('two', 'test_decoding', false, true)");
    primary.sql("BEGIN; INSERT INTO notes VALUES (1, 'one'); PREPARE TRANSACTION 'p'");
    let then = primary.moment();
    primary.sql("COMMIT PREPARED 'p'");
    take_changes(&primary, "two");
    primary.rewind_to("two", &then);
    assert_eq!(primary.pending_notes("two"), [inserted(1, "one")]);
}

/// Returns a standby whose slot `shared` has passed one insert, and a time before that insert.
fn standby_with_a_used_slot(primary: &Node) -> (Node, String) {
    let standby = primary.standby();
    primary.create_slot("shared");
    let then = primary.moment();
    primary.insert(1, "one");
    take_changes(primary, "shared");
    standby.catch_up_with(primary);
    (standby, then)
}

#[test]
fn a_rewind_that_is_asked_of_a_standby_holds_on_every_node_and_after_a_crash() {
    let mut primary = primary_with_history();
    let (standby, then) = standby_with_a_used_slot(&primary);
    standby.rewind_to("shared", &then);
    assert_eq!(standby.pending_notes("shared"), [inserted(1, "one")]);
    primary.kill();
    primary.start();
    assert_eq!(primary.pending_notes("shared"), [inserted(1, "one")]);
}

#[test]
fn a_standby_that_has_not_replayed_a_rewind_cannot_undo_it() {
    let primary = primary_with_history();
    let (standby, then) = standby_with_a_used_slot(&primary);
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.rewind_to("shared", &then);

    let read = "SELECT count(*) FROM pg_logical_slot_get_changes('shared', NULL, NULL)";
    assert_eq!(standby.sqlstate(read), "57P03");
    standby.sql("SELECT pg_wal_replay_resume()");
    assert_eq!(standby.sql(read), "3");
}

#[test]
fn what_cannot_be_rewound_is_refused_and_the_slot_stays() {
    let primary = Node::primary();
    let before_history = primary.moment();
    let old_position = primary.end_of_log();
    primary.insert(1, "one");
    primary.create_slot("slot");
    let refusal = |query: &str| primary.sqlstate(&format!("SELECT {query}"));
    assert_eq!(refusal(&format!("wakeline_lsn_at('{before_history}')")), "55000");

    primary.set("history_retention", "1h");
    let confirmed = primary.slot("slot", "confirmed_flush_lsn");
    assert_eq!(refusal(&format!("wakeline_lsn_at('{before_history}')")), "55000");
    assert_eq!(refusal("wakeline_lsn_at('-infinity')"), "55000");
    assert_eq!(refusal(&format!("wakeline_rewind_slot('slot', '{old_position}')")), "55000");
    assert_eq!(refusal("wakeline_rewind_slot('slot', 'F/0')"), "55000");
    assert_eq!(refusal("wakeline_rewind_slot('missing', '0/1')"), "42704");
    primary.sql("SELECT pg_create_physical_replication_slot('physical', true)");
    assert_eq!(refusal("wakeline_rewind_slot('physical', '0/1')"), "0A000");
    assert_eq!(primary.slot("slot", "confirmed_flush_lsn"), confirmed);
    primary.sql(
        "SELECT wakeline_lsn_at(oldest_time), wakeline_lsn_at('infinity') FROM wakeline_history",
    );

    let _reader = primary.consume("slot");
    assert_eq!(refusal("wakeline_rewind_slot('slot', '0/1')"), "55006");
}

#[test]
fn history_expires_and_its_log_is_freed() {
    let primary = primary_with_history();
    let then = primary.moment();
    primary.churn(8);
    assert!(primary.segments_kept() >= 8);
    primary.set("history_retention", "1s");
    wait_until("the log to be freed", || {
        primary.sql("CHECKPOINT");
        primary.segments_kept() <= 3
    });
    assert_eq!(primary.sqlstate(&format!("SELECT wakeline_lsn_at('{then}')")), "55000");
}

#[test]
fn a_publication_that_is_newer_than_the_changes_applies_to_them_after_a_rewind() {
    let primary = primary_with_history();
    let then = primary.moment();
    primary.insert(1, "low");
    primary.insert(20, "high");
    primary.sql("ALTER TABLE notes ADD stars int");
    primary
        .sql("CREATE PUBLICATION high FOR TABLE notes WHERE (id > 10) WITH (publish = 'insert')");
    primary.sql(
        "CREATE PUBLICATION starred FOR TABLE notes WHERE (stars > 3) WITH (publish = 'insert')",
    );
    primary.sql("SELECT pg_create_logical_replication_slot('new', 'pgoutput')");
    primary.rewind_to("new", &then);
    let inserts = |publication: &str| {
        format!(
            "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('new', NULL, NULL,
                'proto_version', '1', 'publication_names', '{publication}') WHERE encode(data, 'hex') LIKE '49%'"
        )
    };
    assert_eq!(primary.sql(&inserts("high")), "1");
    assert_eq!(primary.sqlstate(&inserts("starred")), "55000");
}

#[test]
fn the_stream_command_reads_since_a_time_across_a_restart_and_leaves_no_slot() {
    let mut primary = primary_with_history();
    primary.insert(1, "early");
    let then = primary.moment();
    primary.insert(2, "late");
    let mut stream = Process::spawn(&mut primary.client("stream", &["--since", &then]));
    stream.wait_for_stdout("late");
    primary.restart();
    primary.insert(3, "live");
    stream.wait_for_stdout("live");
    stream.signal(Signal::INT);
    let lines = stream.succeeds();
    assert_eq!(lines.matches("\"insert\"").count(), 2, "{lines}");
    primary.wait_for("SELECT count(*) FROM pg_replication_slots", "0");

    let mut too_early = Process::spawn(&mut primary.client("stream", &["--since", "3 days ago"]));
    assert_contains(&too_early.fails_with(1), "is before the history, which begins at");
}

#[test]
fn the_slot_command_rewinds_to_a_time_and_status_shows_the_history() {
    let primary = primary_with_history();
    let then = primary.moment();
    primary.insert(1, "one");
    primary.create_slot("audit");
    Process::spawn(&mut primary.client("slot", &["rewind", "audit", "--to", &then])).succeeds();
    assert_eq!(primary.pending_notes("audit"), [inserted(1, "one")]);
    assert_contains(
        &Process::spawn(&mut primary.client("status", &[])).succeeds(),
        "History reaches back",
    );
    assert!(primary.metric("wakeline_history_bytes") > 0.0);
}
