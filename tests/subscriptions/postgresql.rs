//! What only a PostgreSQL publisher does, and what would give wrong rows if it were believed.

use super::*;
use crate::support::assert_contains;

const FEED: &str = "CREATE ROLE feed LOGIN REPLICATION IN ROLE pg_read_all_data";

fn as_feed(publisher: &Publisher) -> String {
    format!("{} user=feed", publisher.port().conninfo())
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_savepoint_that_was_spilled_and_then_streamed_stays_rolled_back() {
    let publisher = Publisher::postgresql();
    publisher.sql("ALTER SYSTEM SET logical_decoding_work_mem = '1MB'");
    publisher.sql("SELECT pg_reload_conf()");
    publisher.sql("ALTER TABLE notes ALTER body SET STORAGE EXTERNAL");
    let subscriber = publisher.subscriber("");
    let mut writer = publisher.connect();
    // A value that is stored in pieces cannot be streamed until it is whole, so the rest is spilled.
    writer.sql(
        "BEGIN; INSERT INTO notes VALUES (0, 'kept'); SAVEPOINT a;
         INSERT INTO notes SELECT generate_series(10, 5000), '';
         INSERT INTO notes VALUES (-1, repeat('x', 2000000))",
    );
    publisher.sql(&fill_notes(1, 1));
    subscriber.wait_for("SELECT id FROM notes", "1");
    writer.sql("ROLLBACK TO a; COMMIT");
    publisher.sql(&fill_notes(2, 2));
    subscriber.wait_for("SELECT count(*) FROM notes WHERE id = 2", "1");
    assert_eq!(subscriber.sql("SELECT count(*) FROM notes"), "3");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_copy_that_row_security_would_filter_fails_until_the_role_may_bypass_it() {
    let (publisher, subscriber) = (Publisher::postgresql(), Node::primary());
    publisher.sql(&format!(
        "{FEED}; {}; ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
         CREATE POLICY few ON notes USING (id < 3)",
        fill_notes(1, 10)
    ));
    subscribe(&subscriber, &as_feed(&publisher), "");
    assert_contains(&wait_for_warning(&subscriber, "row-level security"), "BYPASSRLS");
    assert_eq!(subscriber.sql("SELECT count(*) FROM notes"), "0");
    publisher.sql("ALTER ROLE feed BYPASSRLS");
    agree(publisher.port(), &subscriber, NOTES_DIGEST);
    wait_for_health(&subscriber);
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn the_settings_of_the_role_change_nothing_in_a_copy() {
    let (publisher, subscriber) = (Publisher::postgresql(), Node::primary());
    publisher.sql(&format!(
        "{FEED}; CREATE TABLE odd (id int PRIMARY KEY, tags text[], day date, span interval, f float8);
         INSERT INTO odd SELECT g, ARRAY[nullif(g, 1)], '2024-03-04', '1 day -2 hours', 0.1::float8 + 0.2
           FROM generate_series(1, 2) g;
         DROP PUBLICATION everything;
         CREATE PUBLICATION everything FOR TABLE odd WHERE (tags = '{{NULL}}')"
    ));
    let mut settings = vec![
        "lock_timeout = 1",
        "statement_timeout = 1",
        "idle_in_transaction_session_timeout = 1",
        "array_nulls = off",
        "DateStyle = 'SQL, DMY'",
        "IntervalStyle = sql_standard",
        "extra_float_digits = -5",
        "quote_all_identifiers = on",
    ];
    settings.extend((publisher.version() >= 17).then_some("transaction_timeout = 300"));
    for setting in settings {
        publisher.sql(&format!("ALTER ROLE feed SET {setting}"));
    }
    subscribe(&subscriber, &as_feed(&publisher), "create_tables, enabled = false");

    // The copy's slot waits for this transaction, for longer than any of those limits.
    let mut obstacle = publisher.connect();
    obstacle.sql("BEGIN; SELECT pg_current_xact_id()");
    subscriber.sql("ALTER SUBSCRIPTION s ENABLE");
    publisher.wait_for(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'
           AND backend_start < now() - interval '600 ms'",
        "1",
    );
    drop(obstacle);
    wait_until_ready(&subscriber);
    assert_eq!(
        subscriber.sql("SELECT * FROM odd"),
        "1|{NULL}|2024-03-04|1 day -02:00:00|0.30000000000000004"
    );
    assert_eq!(subscriber.sql("SELECT sync_error_count FROM pg_stat_subscription_stats"), "0");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_generated_column_in_a_key_never_leads_to_the_wrong_row() {
    let publisher = Publisher::postgresql();
    publisher.sql(
        "CREATE TABLE parts (a int, b int, v text, g int GENERATED ALWAYS AS (b * 2) STORED, PRIMARY KEY (a, g));
         INSERT INTO parts VALUES (1, 1, 'first'), (1, 2, 'second'), (2, 1, 'alone')",
    );
    let is_sent = publisher.version() >= 18;
    if is_sent {
        publisher.sql("ALTER PUBLICATION everything SET (publish_generated_columns = stored)");
    }
    let subscriber = publisher.subscriber("create_tables");
    let rows = "SELECT a, b, v FROM parts ORDER BY 1, 2";
    publisher.sql("UPDATE parts SET v = 'changed' WHERE a = 2");
    agree(publisher.port(), &subscriber, rows);
    let before = subscriber.sql(rows);
    publisher.sql("UPDATE parts SET v = 'changed' WHERE b = 2");
    if is_sent {
        agree(publisher.port(), &subscriber, rows);
    } else {
        assert_contains(&wait_for_warning(&subscriber, "more than one row"), "IDENTITY FULL");
        assert_eq!(subscriber.sql(rows), before);
    }
}
