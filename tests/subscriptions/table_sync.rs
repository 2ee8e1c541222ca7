//! The first copy of a table, and its hand-over to the apply worker.

use super::*;

with_either_publisher!(
    a_table_catches_up_with_what_was_written_during_its_copy,
    kills_in_mid_copy_and_in_mid_stream_repeat_and_lose_nothing,
    a_table_that_is_rewritten_as_its_copy_begins_is_copied_whole,
    many_tables_become_ready_on_an_idle_publisher,
    a_failing_copy_is_retried_and_leaves_nothing_behind,
    a_copy_takes_the_rows_and_columns_of_every_publication,
);

const STATES: &str =
    "SELECT srrelid::regclass, srsubstate FROM pg_subscription_rel ORDER BY srsubstate";

fn a_table_catches_up_with_what_was_written_during_its_copy(publisher: &Publisher) {
    let subscriber = Node::primary();
    let obstacle = stuck_in_mid_copy(publisher.port(), &subscriber, &publisher.port().conninfo());
    let trading = Trading::start(publisher.port());
    subscriber.wait_for(STATES, "notes|d\nledger|r");
    subscriber.wait_for("SELECT count(*) >= 30 FROM ledger", "t");
    let progress = |columns| {
        format!("SELECT {columns} FROM pg_stat_progress_table_sync WHERE relid = 'notes'::regclass")
    };
    assert_eq!(
        subscriber.sql(&progress("rows_copied BETWEEN 4000 AND 5000, finished IS NULL")),
        "t|t"
    );

    drop(obstacle);
    wait_until_ready(&subscriber);
    assert_eq!(
        subscriber.sql(&progress("rows_copied, changes_caught_up >= 30 * 4")),
        format!("{ROWS}|t")
    );
    trading.wait_for_turns(20);
    trading.audit(publisher.port(), &subscriber);
    publisher.wait_for(SLOTS, "s");
}

fn kills_in_mid_copy_and_in_mid_stream_repeat_and_lose_nothing(publisher: &Publisher) {
    let mut subscriber = Node::primary();
    let _obstacle = stuck_in_mid_copy(publisher.port(), &subscriber, &publisher.port().conninfo());
    let trading = Trading::start(publisher.port());
    for _ in 0..3 {
        let applied = subscriber.sql("SELECT count(*) FROM ledger");
        subscriber.wait_for(&format!("SELECT count(*) > {applied} + 10 FROM ledger"), "t");
        subscriber.kill();
        subscriber.start();
        wait_until_ready(&subscriber);
    }
    trading.audit(publisher.port(), &subscriber);
    publisher.wait_for(SLOTS, "s");
}

fn a_table_that_is_rewritten_as_its_copy_begins_is_copied_whole(publisher: &Publisher) {
    publisher.sql(&fill_notes(1, 10));
    let subscriber = Node::primary();
    // The sync worker takes its snapshot, and then waits for this lock.
    let mut obstacle = subscriber.connect();
    obstacle.sql("BEGIN; LOCK notes");
    subscribe(&subscriber, &publisher.port().conninfo(), "");
    subscriber
        .wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    publisher.sql("ALTER TABLE notes ALTER id TYPE bigint");
    drop(obstacle);
    wait_until_ready(&subscriber);
    assert_eq!(subscriber.sql(NOTES_DIGEST), publisher.sql(NOTES_DIGEST));
}

fn many_tables_become_ready_on_an_idle_publisher(publisher: &Publisher) {
    let create = |number| format!("CREATE TABLE t{number} AS SELECT {number} AS n;");
    publisher.sql(&(0..30).map(create).collect::<String>());
    let subscriber = publisher.subscriber("create_tables");
    assert_eq!(
        subscriber.sql("SELECT count(*), sum(rows_copied) FROM pg_stat_progress_table_sync"),
        "31|30"
    );
    assert_eq!(subscriber.sql("SELECT * FROM t0, t29"), "0|29");
    publisher.wait_for(SLOTS, "s");
}

fn a_failing_copy_is_retried_and_leaves_nothing_behind(publisher: &Publisher) {
    let subscriber = Node::primary();
    publisher.sql(&fill_notes(1, 100));
    subscriber.insert(50, "in the way");
    subscribe(&subscriber, &publisher.port().conninfo(), "");
    subscriber.wait_for("SELECT sync_error_count >= 2 FROM pg_stat_subscription_stats", "t");
    assert_eq!(subscriber.ids(), "50");
    subscriber.sql("DELETE FROM notes");
    agree(publisher.port(), &subscriber, NOTES_DIGEST);
    publisher.wait_for(SLOTS, "s");
}

fn a_copy_takes_the_rows_and_columns_of_every_publication(publisher: &Publisher) {
    publisher.sql(
        r#"ALTER TABLE notes ADD secret text;
        INSERT INTO notes VALUES (1, E'a\tb\\N\n', 'x'), (2, 'two', 'x'), (3, NULL, 'x');
        CREATE PUBLICATION "it's low" FOR TABLE notes (id, body) WHERE (id < 2);
        CREATE PUBLICATION high FOR TABLE notes (id, body) WHERE (id > 2)"#,
    );
    let (subscriber, conninfo) = (Node::primary(), publisher.port().conninfo());
    subscriber.sql(&format!(
        r#"CREATE SUBSCRIPTION s CONNECTION '{conninfo}' PUBLICATION "it's low", high"#
    ));
    wait_until_ready(&subscriber);
    publisher.sql("INSERT INTO notes VALUES (4, 'streamed', 'x')");
    agree(
        publisher.port(),
        &subscriber,
        "SELECT id, body, body IS NULL FROM notes WHERE id <> 2 ORDER BY id",
    );
    assert_eq!(subscriber.ids(), "1 3 4");
}

#[test]
fn a_copy_waits_only_so_long_for_an_apply_worker_that_is_stuck() {
    let publisher = Publisher::wakeline();
    let subscriber = publisher.subscriber("");
    let mut obstacle = subscriber.connect();
    obstacle.sql("BEGIN; LOCK notes");
    subscriber.sql(CREATE_LEDGER);
    publisher.sql(&format!("{CREATE_LEDGER}; {}", fill_notes(1, 1)));
    publisher.sql("INSERT INTO ledger VALUES (1)");
    subscriber.sql("ALTER SUBSCRIPTION s REFRESH PUBLICATION");
    subscriber.wait_for(STATES, "notes|r\nledger|s");
    publisher.sql("INSERT INTO ledger VALUES (2)");
    drop(obstacle);
    wait_until_ready(&subscriber);
    subscriber.wait_for(LEDGER_DIGEST, "2|3");
}
