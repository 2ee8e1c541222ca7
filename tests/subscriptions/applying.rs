//! What the apply worker makes of the publisher's transactions.

use super::*;
use crate::support::assert_contains;

with_either_publisher!(
    columns_match_by_name_and_the_rest_keep_their_values,
    rows_are_found_under_each_replica_identity,
    arrays_of_any_shape_are_copied_and_applied,
    a_new_row_takes_nothing_from_the_row_before_it,
    whole_rows_are_matched_by_the_replica_identity_here,
    changes_to_rows_of_another_origin_are_counted_and_applied,
    streamed_transactions_apply_only_what_commits,
    conflicts_are_counted_and_a_transaction_can_be_skipped,
    prepared_transactions_are_mirrored_across_a_crash,
    rows_still_arrive_after_a_prepared_truncate_is_rolled_back,
    a_blocked_worker_goes_on_reporting,
    a_slot_that_has_moved_on_is_refused,
    a_synchronous_subscriber_acknowledges_what_it_is_not_sent,
);

fn columns_match_by_name_and_the_rest_keep_their_values(publisher: &Publisher) {
    let subscriber = Node::primary();
    publisher.sql("CREATE TABLE wide (id int PRIMARY KEY, large text, n int)");
    subscriber.sql(
        "CREATE TABLE wide (turn serial, n bigint CHECK (n >= 0), large text, id int PRIMARY KEY)",
    );
    subscribe(&subscriber, &publisher.port().conninfo(), "binary");
    wait_until_ready(&subscriber);
    publisher.sql("INSERT INTO wide SELECT 1, string_agg(md5(g::text), ''), 0 FROM generate_series(1, 2000) g");
    publisher.sql("UPDATE wide SET id = 2, n = 5; INSERT INTO wide VALUES (3, '', NULL)");
    agree(publisher.port(), &subscriber, "SELECT id, md5(large), n FROM wide ORDER BY id");
    assert_eq!(subscriber.sql("SELECT count(DISTINCT turn) FROM wide"), "2");

    publisher.sql("UPDATE wide SET n = -1");
    subscriber.wait_for("SELECT apply_error_count > 0 FROM pg_stat_subscription_stats", "t");
    subscriber.sql("ALTER TABLE wide DROP CONSTRAINT wide_n_check");
    subscriber.wait_for("SELECT sum(n) FROM wide", "-2");
}

fn rows_are_found_under_each_replica_identity(publisher: &Publisher) {
    publisher.sql(
        "CREATE TABLE whole (a int, b text); ALTER TABLE whole REPLICA IDENTITY FULL;
         CREATE TABLE coded (code text NOT NULL, n int); CREATE UNIQUE INDEX by_code ON coded (code);
         ALTER TABLE coded REPLICA IDENTITY USING INDEX by_code",
    );
    let subscriber = publisher.subscriber("create_tables");
    subscriber.sql("CREATE INDEX ON whole (b, a)");
    publisher.sql(
        "INSERT INTO whole VALUES (1, 'twin'), (1, 'twin'), (2, NULL), (NULL, 'gone');
         UPDATE whole SET a = a + 10 WHERE a IS NOT NULL; DELETE FROM whole WHERE a IS NULL;
         INSERT INTO coded VALUES ('a', 1), ('b', 2), ('c', 3); UPDATE coded SET code = 'z' WHERE n = 1;
         UPDATE coded SET n = 7 WHERE code = 'b'; DELETE FROM coded WHERE n = 3",
    );
    subscriber.wait_for("SELECT * FROM coded ORDER BY 1", "b|7\nz|1");
    assert_eq!(subscriber.sql("SELECT * FROM whole ORDER BY 1"), "11|twin\n11|twin\n12|null");
    publisher.sql("TRUNCATE whole, coded; INSERT INTO whole VALUES (5, 'after')");
    subscriber.wait_for("SELECT a, (SELECT count(*) FROM coded) FROM whole", "5|0");
}

fn arrays_of_any_shape_are_copied_and_applied(publisher: &Publisher) {
    publisher.sql("CREATE TABLE grids (id int[] PRIMARY KEY, words text[])");
    for options in ["create_tables", "create_tables, binary"] {
        publisher.sql("TRUNCATE grids; INSERT INTO grids VALUES ('{{1,2}}', '[0:1]={a,NULL}')");
        let subscriber = publisher.subscriber(options);
        publisher.sql(
            "INSERT INTO grids VALUES ('{1,2}', '{{a},{b}}'), ('[0:1]={1,2}', '{}');
             UPDATE grids SET words[2] = 'c' WHERE id = '{{1,2}}';
             DELETE FROM grids WHERE id = '[0:1]={1,2}'",
        );
        agree(publisher.port(), &subscriber, "SELECT *, array_dims(words) FROM grids ORDER BY id");
        subscriber.sql("DROP SUBSCRIPTION s");
    }
}

fn a_new_row_takes_nothing_from_the_row_before_it(publisher: &Publisher) {
    publisher.sql(&fill_notes(1, 1));
    let subscriber = publisher.subscriber("");
    subscriber.sql("ALTER TABLE notes ADD shipped date; UPDATE notes SET shipped = '2025-01-01'");
    publisher.sql(&format!("UPDATE notes SET body = 'changed'; {}", fill_notes(2, 2)));
    subscriber.wait_for("SELECT id, shipped FROM notes ORDER BY id", "1|2025-01-01\n2|null");
}

fn whole_rows_are_matched_by_the_replica_identity_here(publisher: &Publisher) {
    publisher.sql(
        "CREATE TABLE whole (code int, n int, v text); ALTER TABLE whole REPLICA IDENTITY FULL;
         INSERT INTO whole VALUES (1, 1, 'a'), (2, 2, 'b')",
    );
    let subscriber = Node::primary();
    subscriber.sql(
        "CREATE TABLE whole (code int NOT NULL UNIQUE, n int PRIMARY KEY, v text);
         ALTER TABLE whole REPLICA IDENTITY USING INDEX whole_code_key",
    );
    subscribe(&subscriber, &publisher.port().conninfo(), "");
    wait_until_ready(&subscriber);
    subscriber.sql("UPDATE whole SET n = n + 10, v = 'local'");
    publisher.sql("UPDATE whole SET v = 'remote' WHERE code = 1; DELETE FROM whole WHERE code = 2");
    subscriber.wait_for("SELECT * FROM whole", "1|1|remote");
}

fn changes_to_rows_of_another_origin_are_counted_and_applied(publisher: &Publisher) {
    publisher.sql(&fill_notes(1, 5));
    let mut subscriber = publisher.subscriber("");
    subscriber.sql("UPDATE notes SET body = 'local' WHERE id IN (1, 2)");
    let mut tool = subscriber.connect();
    tool.sql("SELECT pg_replication_origin_create('tool')");
    tool.sql("SELECT pg_replication_origin_session_setup('tool')");
    tool.sql("UPDATE notes SET body = 'tool' WHERE id = 3");
    drop(tool);
    subscriber.restart();

    // Rows 4 and 5 are as they were copied, and the second update finds what the first one wrote.
    publisher.sql("UPDATE notes SET body = 'remote' WHERE id IN (1, 3, 4)");
    publisher
        .sql("UPDATE notes SET body = 'again' WHERE id = 1; DELETE FROM notes WHERE id IN (2, 5)");
    agree(publisher.port(), &subscriber, NOTES_DIGEST);
    let counts =
        "SELECT confl_update_origin_differs, confl_delete_origin_differs, apply_error_count
        FROM pg_stat_subscription_stats";
    assert_eq!(subscriber.sql(counts), "2|1|0");
    for detail in [
        "Updating the row that was modified locally. Existing local row (1, local); remote row (1, remote)",
        "Updating the row that was modified by a different origin \"tool\"",
        "Deleting the row that was modified locally",
    ] {
        subscriber.process().wait_for_stderr(detail);
    }
}

#[test]
fn a_row_whose_key_changes_while_the_worker_waits_for_it_is_left_alone() {
    let publisher = Publisher::wakeline();
    publisher.sql(&fill_notes(1, 1));
    let subscriber = publisher.subscriber("");
    let mut rival = subscriber.connect();
    rival.sql("BEGIN; UPDATE notes SET id = 2, body = 'moved'");
    publisher.sql("UPDATE notes SET body = 'remote'");
    subscriber
        .wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    rival.sql("COMMIT");
    subscriber.wait_for("SELECT confl_update_missing FROM pg_stat_subscription_stats", "1");
    assert_eq!(subscriber.sql("SELECT * FROM notes"), "2|moved");
}

fn streamed_transactions_apply_only_what_commits(publisher: &Publisher) {
    publisher.stream_early();
    let subscriber = publisher.subscriber("");
    let (mut first, mut second) = (publisher.connect(), publisher.connect());
    first.sql(&fill_notes(100_001, 110_000));
    agree(publisher.port(), &subscriber, NOTES_DIGEST);

    first.sql(&format!("BEGIN; {}; SAVEPOINT a; {}", fill_notes(1, 10), fill_notes(11, 10_000)));
    second.sql(&format!("BEGIN; {}", fill_notes(20_001, 30_000)));
    publisher.sql(&fill_notes(0, 0));
    subscriber.wait_for("SELECT max(id) FROM notes WHERE id < 100000", "0");
    second.sql("ROLLBACK");
    first.sql("ROLLBACK TO a; UPDATE notes SET body = 'late' WHERE id < 5; COMMIT");
    agree(publisher.port(), &subscriber, NOTES_DIGEST);
    if let Publisher::PostgreSql(_) = publisher {
        publisher.wait_for("SELECT stream_txns >= 1 FROM pg_stat_replication_slots", "t");
    }
    assert_eq!(subscriber.sql("SELECT apply_error_count FROM pg_stat_subscription_stats"), "0");
}

fn conflicts_are_counted_and_a_transaction_can_be_skipped(publisher: &Publisher) {
    publisher.sql(&fill_notes(1, 2));
    let mut subscriber = publisher.subscriber("disable_on_error");
    subscriber.sql("DELETE FROM notes; CREATE UNIQUE INDEX ON notes (body)");
    subscriber.sql("INSERT INTO notes VALUES (10, 'local'), (11, 'taken')");
    publisher.sql("UPDATE notes SET body = '' WHERE id = 1; DELETE FROM notes WHERE id = 2");
    let clashes = [
        ("insert_exists", "INSERT INTO notes VALUES (3, 'skipped'), (10, 'remote')"),
        ("update_exists", "UPDATE notes SET body = 'taken' WHERE id = 10"),
        ("multiple_unique_conflicts", "INSERT INTO notes VALUES (11, 'local')"),
    ];
    for (conflict, statement) in clashes {
        publisher.sql(statement);
        subscriber.wait_for("SELECT subenabled FROM pg_subscription", "f");
        let line = eventually("the conflict to be logged", || {
            let log = subscriber.process().stderr();
            log.lines()
                .find(|line| line.contains(&format!("conflict={conflict}")))
                .map(str::to_owned)
                .ok_or(log)
        });
        assert_contains(&line, "Key already exists in unique index");
        let finish = line.split("finished at ").nth(1).unwrap();
        subscriber.sql(&format!(
            "ALTER SUBSCRIPTION s SKIP (lsn = '{finish}'); ALTER SUBSCRIPTION s ENABLE"
        ));
        subscriber.wait_for("SELECT subskiplsn FROM pg_subscription", "0/0");
    }
    publisher.sql(&fill_notes(4, 4));
    subscriber.wait_for(
        "SELECT string_agg(left(body, 5), ' ' ORDER BY id) FROM notes",
        "nnnnn local taken",
    );
    let counts = "SELECT apply_error_count, confl_insert_exists, confl_update_exists, confl_multiple_unique_conflicts,
        confl_update_missing, confl_delete_missing FROM pg_stat_subscription_stats";
    assert_eq!(subscriber.sql(counts), "3|1|1|1|1|1");
    subscriber.sql("SELECT pg_stat_reset_subscription_stats(NULL)");
    assert_eq!(subscriber.sql(counts), "0|0|0|0|0|0");
}

fn prepared_transactions_are_mirrored_across_a_crash(publisher: &Publisher) {
    publisher.stream_early();
    let mut subscriber = publisher.subscriber("two_phase");
    subscriber.wait_for("SELECT subtwophasestate FROM pg_subscription", "e");
    for (gid, first, last) in [("kept", 1, 2), ("undone", 3, 4), ("large", 5, 10_000)] {
        publisher.sql(&format!("BEGIN; {}; PREPARE TRANSACTION '{gid}'", fill_notes(first, last)));
    }
    let prepared = "SELECT count(*), (SELECT count(*) FROM notes) FROM pg_prepared_xacts";
    subscriber.wait_for(prepared, "3|0");
    subscriber.kill();
    subscriber.start();
    for finish in
        ["COMMIT PREPARED 'kept'", "ROLLBACK PREPARED 'undone'", "COMMIT PREPARED 'large'"]
    {
        publisher.sql(finish);
    }
    subscriber.wait_for(prepared, "0|9998");
    assert_eq!(subscriber.sqlstate("ALTER SUBSCRIPTION s REFRESH PUBLICATION"), "55000");
    subscriber.sql("ALTER SUBSCRIPTION s DISABLE");
    let turn_off = "ALTER SUBSCRIPTION s SET (two_phase = false)";
    if publisher.version() < 18 {
        return assert_eq!(subscriber.sqlstate(turn_off), "0A000");
    }
    subscriber.sql(turn_off);
    assert_eq!(publisher.sql("SELECT two_phase FROM pg_replication_slots"), "f");
}

fn rows_still_arrive_after_a_prepared_truncate_is_rolled_back(publisher: &Publisher) {
    let subscriber = publisher.subscriber("two_phase");
    subscriber.wait_for("SELECT subtwophasestate FROM pg_subscription", "e");
    publisher.sql(&fill_notes(1, 1));
    publisher.sql(&format!("BEGIN; TRUNCATE notes; {}; PREPARE TRANSACTION 't'", fill_notes(2, 2)));
    subscriber.wait_for("SELECT count(*) FROM pg_prepared_xacts", "1");
    publisher.sql("ROLLBACK PREPARED 't'");
    publisher.sql(&fill_notes(3, 3));
    subscriber.wait_for("SELECT string_agg(id::text, ',' ORDER BY id) FROM notes", "1,3");
}

fn a_blocked_worker_goes_on_reporting(publisher: &Publisher) {
    let subscriber = Node::primary();
    subscriber.set("wal_receiver_status_interval", "1s");
    subscribe(&subscriber, &publisher.port().conninfo(), "copy_data = false");
    let mut obstacle = subscriber.connect();
    obstacle.sql("BEGIN; LOCK notes");
    publisher.sql(&fill_notes(1, 1));
    subscriber
        .wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    let blocked = publisher.sql("SELECT now()");
    publisher.wait_for(&format!("SELECT reply_time > '{blocked}' FROM pg_stat_replication"), "t");
    drop(obstacle);
    subscriber.wait_for("SELECT id FROM notes", "1");
}

fn a_slot_that_has_moved_on_is_refused(publisher: &Publisher) {
    let mut subscriber = publisher.subscriber("");
    subscriber.sql("ALTER SUBSCRIPTION s DISABLE");
    publisher.wait_for("SELECT active FROM pg_replication_slots WHERE slot_name = 's'", "f");
    publisher.sql(&fill_notes(1, 1));
    let moved =
        publisher.sql("SELECT end_lsn FROM pg_replication_slot_advance('s', pg_current_wal_lsn())");
    publisher.sql(&fill_notes(2, 2));
    subscriber.sql("ALTER SUBSCRIPTION s SET (disable_on_error); ALTER SUBSCRIPTION s ENABLE");
    subscriber.process().wait_for_stderr(&format!("to {moved} (55000)"));
    subscriber.wait_for("SELECT subenabled FROM pg_subscription", "f");
    assert_eq!(subscriber.ids(), "");
    subscriber.sql(&format!(
        "SELECT pg_replication_origin_advance('pg_' || oid, '{moved}') FROM pg_subscription"
    ));
    subscriber.sql("ALTER SUBSCRIPTION s ENABLE");
    subscriber.wait_for("SELECT id FROM notes", "2");
}

fn a_synchronous_subscriber_acknowledges_what_it_is_not_sent(publisher: &Publisher) {
    let subscriber = publisher.subscriber("");
    publisher.sql("ALTER SYSTEM SET synchronous_standby_names = 's'");
    publisher.sql("SELECT pg_reload_conf()");
    publisher.wait_for(
        "SELECT sync_state FROM pg_stat_replication WHERE application_name = 's'",
        "sync",
    );
    publisher.sql(CREATE_LEDGER);
    publisher.sql(&fill_notes(1, 1));
    assert_eq!(subscriber.ids(), "1");
}

#[test]
fn two_nodes_feed_each_other_without_an_echo_and_then_fall_quiet() {
    let nodes = [publishing_node(), publishing_node()];
    for (here, there) in [(0, 1), (1, 0)] {
        subscribe(&nodes[here], &nodes[there].port.conninfo(), "origin = none, copy_data = false");
    }
    for id in 1..=4 {
        nodes[id % 2].insert(id as u32, "once");
        nodes[1 - id % 2].wait_for("SELECT count(*) FROM notes", &id.to_string());
    }
    let mut ends = Vec::new();
    wait_until("both logs to stand still", || {
        ends.push(nodes.each_ref().map(Node::end_of_log));
        ends.iter().rev().take_while(|each| Some(*each) == ends.last()).count() > 50
    });
    for node in &nodes {
        assert_eq!(node.sql("SELECT apply_error_count FROM pg_stat_subscription_stats"), "0");
    }
}

#[test]
fn the_slot_moves_on_while_only_other_tables_are_written() {
    let (publisher, subscriber) = (Node::primary(), Node::primary());
    publisher.sql("CREATE PUBLICATION everything FOR TABLE notes");
    subscribe(&subscriber, &publisher.port.conninfo(), "");
    let goal = publisher.end_of_log() + crate::support::MB;
    publisher.write_log(3 * crate::support::MB);
    publisher.wait_for_slot("s", &format!("confirmed_flush_lsn > '{goal}'"), "t");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn postgresql_can_shut_down_under_a_subscriber() {
    let publisher = Publisher::postgresql();
    let _subscriber = publisher.subscriber("");
    let Publisher::PostgreSql(server) = publisher else { unreachable!() };
    server.stop();
}
