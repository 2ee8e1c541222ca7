//! Indexes, schemas and sequences, as standbys and consumers meet them.

use crate::support::*;

#[test]
fn indexes_and_identities_survive_a_crash_and_a_failover() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    primary.sql(
        "CREATE SCHEMA shop;
         CREATE TABLE shop.items (id int GENERATED ALWAYS AS IDENTITY, code int UNIQUE, kind int);
         INSERT INTO shop.items (code, kind) SELECT n, n % 1000 FROM generate_series(1, 30000) n",
    );
    primary
        .sql("CREATE INDEX ON shop.items (kind); UPDATE shop.items SET kind = -1 WHERE kind = 7");
    standby.catch_up_with(&primary);
    standby.kill();
    standby.start();
    standby.take_over_from(&mut primary);

    let of_kind =
        |kind| standby.sql(&format!("SELECT count(*) FROM shop.items WHERE kind = {kind}"));
    assert_eq!([of_kind(-1), of_kind(7), of_kind(8)], ["30", "0", "30"]);
    assert_eq!(standby.sqlstate("INSERT INTO shop.items (code) VALUES (29999)"), "23505");
    assert_eq!(standby.sql("INSERT INTO shop.items (code) VALUES (0) RETURNING id > 30000"), "t");
}

#[test]
fn a_consumer_gets_an_upserts_rows_and_no_index_entries() {
    let primary = Node::primary();
    primary
        .sql("CREATE SCHEMA shop; CREATE TABLE shop.items (id int PRIMARY KEY, code int UNIQUE)");
    primary.create_slot("feed");
    let upsert = "INSERT INTO shop.items VALUES (1, 10) ON CONFLICT (code) DO UPDATE SET code = 11";
    primary.sql(&format!("{upsert}; {upsert}"));
    assert_eq!(
        primary.consume("feed").next_transaction(),
        [
            "table shop.items: INSERT: id[integer]:1 code[integer]:10",
            "table shop.items: UPDATE: id[integer]:1 code[integer]:11",
        ]
    );
}

#[test]
fn a_standby_reads_a_sequence_as_far_as_the_primary_has_reserved_it() {
    let primary = Node::primary();
    let standby = primary.standby();
    let state_after = |statement| {
        primary.sql(statement);
        standby.catch_up_with(&primary);
        standby.sql("SELECT q.last_value, is_called, s.last_value IS NULL FROM q, pg_sequences s")
    };
    assert_eq!(state_after("CREATE SEQUENCE q"), "1|f|t");
    assert_eq!(state_after("SELECT nextval('q')"), "33|t|f");
    assert_eq!(state_after("SELECT setval('q', 100, false)"), "100|f|t");
    assert_eq!(state_after("SELECT setval('q', 99)"), "99|t|f");
}
