//! Tables that `create_tables` made, as the publisher changes their columns and keys.

use super::*;

with_either_publisher!(
    renamed_and_retyped_columns_keep_every_value,
    keys_and_replica_identities_are_followed,
    a_table_that_no_change_will_show_is_found_at_a_restart,
);

const ERRORS: &str = "SELECT apply_error_count + sync_error_count FROM pg_stat_subscription_stats";
const ROWS_OF_T: &str = "SELECT * FROM t ORDER BY 1, 2";

fn renamed_and_retyped_columns_keep_every_value(publisher: &Publisher) {
    publisher.sql(
        "CREATE TABLE t (id int PRIMARY KEY, day date, price numeric(9, 2), code int, flag varchar(5));
         INSERT INTO t VALUES (1, '2020-01-01', 1.25, 7, 'true')",
    );
    let mut subscriber = publisher.subscriber("create_tables");
    for step in [
        "ALTER TABLE t ALTER day TYPE timestamp, ALTER price TYPE numeric(8, 4), ALTER code TYPE text;
         INSERT INTO t VALUES (2, '2020-01-01 10:30', 1.2345, 'x', 'false')",
        "ALTER TABLE t ALTER flag TYPE boolean USING flag::boolean; INSERT INTO t (id) VALUES (3)",
        "ALTER TABLE t RENAME id TO key; ALTER TABLE t RENAME flag TO mark; ALTER TABLE t ADD flag int DEFAULT 5;
         UPDATE t SET code = 'y' WHERE key = 2",
        "ALTER TABLE t RENAME flag TO last; DELETE FROM t WHERE key = 3",
    ] {
        publisher.sql(&format!("{step}; INSERT INTO notes SELECT count(*), '' FROM notes"));
        agree(publisher.port(), &subscriber, "SELECT count(*) FROM notes");
        assert_eq!(subscriber.sql(ROWS_OF_T), publisher.sql(ROWS_OF_T));
        assert_eq!(subscriber.sql(ERRORS), "0");
        subscriber.restart();
    }
    publisher.sql(
        "ALTER TABLE t ALTER last DROP DEFAULT; ALTER TABLE t ALTER last TYPE date USING NULL;
         UPDATE t SET last = '2021-02-03' WHERE key = 2",
    );
    subscriber.wait_for("SELECT string_agg(last::text, ' ' ORDER BY key) FROM t", "5 2021-02-03");
}

fn keys_and_replica_identities_are_followed(publisher: &Publisher) {
    let keys = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 't'::regclass AND contype IN ('p', 'u')
        UNION ALL SELECT relreplident::text FROM pg_class WHERE oid = 't'::regclass ORDER BY 1";
    publisher.sql("CREATE TABLE t (a int, b int, c int); INSERT INTO t VALUES (1, 1, 1)");
    let subscriber = publisher.subscriber("create_tables");
    for step in [
        "ALTER TABLE t ADD PRIMARY KEY (a); UPDATE t SET c = 2",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (b, a); INSERT INTO t VALUES (1, 2, 3)",
        "ALTER TABLE t ALTER c SET NOT NULL, ADD UNIQUE (c);
         ALTER TABLE t REPLICA IDENTITY USING INDEX t_c_key; UPDATE t SET a = 4",
        "ALTER TABLE t REPLICA IDENTITY DEFAULT; ALTER TABLE t DROP CONSTRAINT t_c_key, DROP CONSTRAINT t_pkey;
         INSERT INTO t SELECT * FROM t",
        "ALTER TABLE t REPLICA IDENTITY FULL; DELETE FROM t WHERE b = 1",
    ] {
        publisher.sql(step);
        agree(publisher.port(), &subscriber, ROWS_OF_T);
        agree(publisher.port(), &subscriber, keys);
    }
    assert_eq!(subscriber.sql(ERRORS), "0");
}

fn a_table_that_no_change_will_show_is_found_at_a_restart(publisher: &Publisher) {
    publisher.sql("CREATE TABLE t AS SELECT 1 AS a, 2 AS b");
    let mut subscriber = publisher.subscriber("create_tables");
    // As after a crash between passing over its changes and making it.
    subscriber.sql("DROP TABLE t");
    subscriber.restart();
    subscriber.wait_for("SELECT count(*) FROM pg_subscription_rel WHERE srsubstate = 'r'", "2");
    assert_eq!(subscriber.sql(ROWS_OF_T), "1|2");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_part_of_a_key_is_no_key_and_a_default_that_cannot_be_stored_is_text() {
    let publisher = Publisher::postgresql();
    publisher.sql(
        "DROP PUBLICATION everything; CREATE TABLE t (a int, b int, c int, PRIMARY KEY (a, c));
         CREATE PUBLICATION everything FOR TABLE notes, t (a, b) WITH (publish = 'insert')",
    );
    let subscriber = publisher.subscriber("create_tables");
    publisher.sql("INSERT INTO t VALUES (1, 1, 1), (1, 2, 2); INSERT INTO notes VALUES (1, 'old')");
    publisher.sql(
        "ALTER TABLE notes ADD far date DEFAULT '300000-01-01'; INSERT INTO notes VALUES (2, 'new')",
    );
    subscriber.wait_for("SELECT count(*) FROM notes", "2");
    agree(publisher.port(), &subscriber, "SELECT * FROM notes ORDER BY 1");
    agree(publisher.port(), &subscriber, "SELECT a, b FROM t ORDER BY 2");
}
