//! The options `create_tables`, `ddl` and `sequences`.

use super::*;

with_either_publisher!(made_tables_follow_the_publishers_columns_and_new_tables);

fn columns_of(table: &str) -> String {
    format!(
        "SELECT attname, format_type(atttypid, atttypmod), attnotnull FROM pg_attribute
         WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
    )
}

fn made_tables_follow_the_publishers_columns_and_new_tables(publisher: &Publisher) {
    let table = r#""My Shop"."Or""der""#;
    publisher.sql(&format!(
        r#"CREATE SCHEMA "My Shop";
        CREATE TABLE {table} (region varchar(3), id int, total numeric(9, 2) NOT NULL, PRIMARY KEY (id, region));
        INSERT INTO {table} VALUES ('n', 1, 2.5)"#
    ));
    let subscriber = publisher.subscriber("create_tables = true");
    agree(publisher.port(), &subscriber, &columns_of(table));
    publisher.sql(&format!(
        r"ALTER TABLE {table} ADD note text DEFAULT 'it''s \ old', ADD tags int[], ALTER region TYPE varchar(9), DROP total;
          INSERT INTO {table} VALUES ('south', 1, 'new', '{{1,2}}')"
    ));
    subscriber.wait_for(&format!("SELECT count(*) FROM {table}"), "2");
    agree(
        publisher.port(),
        &subscriber,
        &format!("SELECT region, note, tags FROM {table} ORDER BY 1"),
    );

    publisher.sql("CREATE TABLE late (n int PRIMARY KEY); INSERT INTO late VALUES (1), (2)");
    publisher.sql("DELETE FROM late WHERE n = 1");
    subscriber.wait_for("SELECT count(*) FROM pg_subscription_rel WHERE srsubstate = 'r'", "3");
    subscriber.wait_for("SELECT * FROM late", "2");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn what_only_postgresql_has_is_carried_as_text_or_as_plain_tables() {
    let publisher = Publisher::postgresql();
    publisher.sql(
        "CREATE TYPE mood AS ENUM ('sad', 'fine'); CREATE DOMAIN age AS int;
         CREATE TABLE odd (m mood PRIMARY KEY, a age, p point, ms mood[], i inet, g int GENERATED ALWAYS AS (a + 1) STORED);
         INSERT INTO odd VALUES ('sad', 3, '(1,2)', '{sad,fine}', '10.0.0.0/8');
         CREATE TABLE parted (n int) PARTITION BY RANGE (n); CREATE TABLE part PARTITION OF parted DEFAULT;
         CREATE TABLE far (copied date, streamed date); INSERT INTO far VALUES ('300000-01-01', '2024-01-01');
         INSERT INTO parted VALUES (1); ALTER PUBLICATION everything SET (publish_via_partition_root)",
    );
    let subscriber = publisher.subscriber("create_tables, binary");
    publisher.sql("UPDATE odd SET m = 'fine', a = 4; INSERT INTO parted VALUES (2)");
    publisher.sql("INSERT INTO far VALUES (NULL, '400000-01-01')");
    agree(publisher.port(), &subscriber, "SELECT * FROM far ORDER BY 1");
    subscriber.wait_for("SELECT * FROM odd", "fine|4|(1,2)|{sad,fine}|10.0.0.0/8");
    assert_eq!(subscriber.sql("SELECT sum(n) FROM parted"), "3");
    assert_eq!(subscriber.sql("SELECT apply_error_count FROM pg_stat_subscription_stats"), "0");
    let conninfo = publisher.port().conninfo();
    let with_ddl =
        format!("CREATE SUBSCRIPTION d CONNECTION '{conninfo}' PUBLICATION everything WITH (ddl)");
    assert_eq!(subscriber.sqlstate(&with_ddl), "0A000");
}

/// Every definition in the schema `public`.
const DEFINITIONS: &str = "
    SELECT table_name || '.' || column_name || ' ' || data_type || ' ' || is_nullable || coalesce(column_default, '')
    FROM information_schema.columns WHERE table_schema = 'public'
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
    UNION ALL SELECT relname || relkind::text || relreplident::text FROM pg_class WHERE relnamespace = 2200 ORDER BY 1";

#[test]
fn schema_changes_arrive_in_order_with_the_rows() {
    let publisher = Publisher::wakeline();
    publisher.sql("CREATE TABLE early (id serial PRIMARY KEY, n int DEFAULT 4 CHECK (n > 0)); INSERT INTO early DEFAULT VALUES");
    let subscriber = publisher.subscriber("ddl");
    agree(publisher.port(), &subscriber, DEFINITIONS);
    for step in [
        "CREATE SEQUENCE tickets START 5; CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY, v text UNIQUE);
         INSERT INTO t (v) VALUES ('1'), ('2'); ALTER TABLE t ADD PRIMARY KEY (id); DELETE FROM t WHERE id = 2",
        "ALTER TABLE t ADD c int NOT NULL DEFAULT 7 CHECK (c < 99); ALTER TABLE t RENAME c TO d;
         INSERT INTO t (v, d) VALUES ('3', 8); CREATE INDEX by_d ON t (d DESC); ALTER TABLE t ALTER d TYPE bigint",
        "BEGIN; ALTER TABLE t DROP v; ROLLBACK; ALTER TABLE t ALTER v SET NOT NULL, ALTER d DROP DEFAULT;
         ALTER TABLE t REPLICA IDENTITY USING INDEX t_v_key; UPDATE t SET d = 9",
        "ALTER TABLE t ADD u uuid DEFAULT gen_random_uuid(); UPDATE t SET d = 10",
        "ALTER TABLE t ALTER v TYPE int USING v::int * 2; DROP INDEX by_d; ALTER TABLE t DROP CONSTRAINT t_c_check",
        "ALTER TABLE t RENAME TO former; CREATE TABLE t AS SELECT d FROM former; DROP SEQUENCE tickets",
        "DROP TABLE former; ALTER TABLE early DROP id; TRUNCATE t; INSERT INTO t VALUES (1)",
    ] {
        publisher.sql(step);
        agree(publisher.port(), &subscriber, DEFINITIONS);
        agree(publisher.port(), &subscriber, "SELECT * FROM t ORDER BY 1");
        wait_until_ready(&subscriber);
    }
    assert_eq!(
        subscriber
            .sql("SELECT apply_error_count + sync_error_count FROM pg_stat_subscription_stats"),
        "0"
    );
}

#[test]
fn a_copy_starts_again_after_a_schema_change_that_its_snapshot_lacks() {
    let (publisher, subscriber) = (Publisher::wakeline(), Node::primary());
    publisher.sql(&format!("{CREATE_LEDGER}; {}", fill_notes(1, 1000)));
    subscriber.set("max_sync_workers_per_subscription", "0");
    subscribe(&subscriber, &publisher.port().conninfo(), "ddl");
    let mut obstacle = subscriber.connect();
    obstacle.sql("BEGIN; LOCK ledger");
    publisher.sql("ALTER TABLE ledger ADD n int; ALTER TABLE notes RENAME body TO words");
    subscriber.set("max_sync_workers_per_subscription", "2");
    subscriber.wait_for_waiters("LogicalSyncStateChange", 2);
    publisher.sql("ALTER TABLE notes RENAME TO memos; UPDATE memos SET words = 'new' WHERE id = 7");
    drop(obstacle);
    wait_until_ready(&subscriber);
    agree(publisher.port(), &subscriber, DEFINITIONS);
    agree(publisher.port(), &subscriber, "SELECT * FROM memos ORDER BY id");
}

#[test]
fn published_sequences_stay_ahead_and_never_go_back() {
    let (publisher, mut subscriber) = (Node::primary(), Node::primary());
    for node in [&publisher, &subscriber] {
        node.sql(
            "CREATE SEQUENCE down INCREMENT -1; CREATE TABLE private (id serial);
             CREATE TABLE orders (id serial PRIMARY KEY, n int DEFAULT nextval('down'))",
        );
    }
    let order = "INSERT INTO orders SELECT FROM generate_series(1, 100); INSERT INTO private DEFAULT VALUES";
    publisher.sql(&format!("CREATE PUBLICATION everything FOR TABLE orders; {order}"));
    subscribe(&subscriber, &publisher.port.conninfo(), "sequences");
    for _ in 0..3 {
        agree(&publisher.port, &subscriber, "SELECT count(*) FROM orders");
        subscriber.restart();
        let is_ahead =
            "SELECT nextval('orders_id_seq') > max(id), nextval('down') < min(n) FROM orders";
        assert_eq!(subscriber.sql(is_ahead), "t|t");
        publisher.sql(order);
    }
    subscriber.sql("SELECT setval('orders_id_seq', 5000)");
    publisher.sql(order);
    agree(&publisher.port, &subscriber, "SELECT count(*) FROM orders");
    assert_eq!(
        subscriber.sql("SELECT nextval('orders_id_seq'), nextval('private_id_seq')"),
        "5001|1"
    );
}

#[test]
fn a_rewritten_table_keeps_every_row_however_many_chunks_it_takes() {
    let publisher = Publisher::wakeline();
    publisher.sql(&fill_notes(1, 30_000));
    let subscriber = publisher.subscriber("ddl");
    for (streaming, function) in [("parallel", "upper"), ("off", "lower")] {
        subscriber.sql(&format!("ALTER SUBSCRIPTION s SET (streaming = {streaming})"));
        publisher.sql(&format!("ALTER TABLE notes ALTER body TYPE text USING {function}(body)"));
        agree(publisher.port(), &subscriber, NOTES_DIGEST);
    }
}

#[test]
fn types_generated_columns_and_foreign_keys_arrive_with_their_tables() {
    let publisher = Publisher::wakeline();
    publisher.sql(
        "CREATE TYPE mood AS ENUM ('sad', 'fine'); CREATE DOMAIN age AS int CHECK (VALUE >= 0);
         CREATE TABLE people (id int PRIMARY KEY, m mood DEFAULT 'sad', a age, twice int GENERATED ALWAYS AS (id * 2) STORED);
         CREATE TABLE t (id int PRIMARY KEY, person int REFERENCES people ON DELETE CASCADE, ms mood[], ip inet);
         INSERT INTO people VALUES (1, 'sad', 3), (2, 'fine', 4); INSERT INTO t VALUES (1, 1, '{sad}', '::1'), (2, 2, NULL, NULL)",
    );
    let subscriber = publisher.subscriber("ddl");
    for step in [
        "UPDATE people SET a = 5",
        "ALTER TYPE mood ADD VALUE 'calm' BEFORE 'fine'",
        "INSERT INTO people VALUES (3, 'calm'); DELETE FROM people WHERE id = 2",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'; INSERT INTO people VALUES (4)",
        "CREATE UNIQUE INDEX few ON t (host(ip), id DESC) WHERE person > 0; CREATE INDEX ON t USING gin (ms)",
        "ALTER TYPE mood RENAME TO feeling; ALTER TABLE people RENAME id TO number; INSERT INTO people VALUES (5, 'blue')",
        "CREATE TYPE size AS ENUM ('s'); CREATE TABLE late (s size, owner int REFERENCES t DEFERRABLE); INSERT INTO late VALUES ('s', 1)",
        "ALTER TABLE t DROP CONSTRAINT t_person_fkey, ADD FOREIGN KEY (person) REFERENCES people NOT VALID",
        "ALTER TABLE t VALIDATE CONSTRAINT t_person_fkey; ALTER DOMAIN age ADD CONSTRAINT mortal CHECK (VALUE < 200)",
        "DROP TYPE feeling CASCADE; INSERT INTO t VALUES (3, 5)",
        "TRUNCATE people CASCADE; INSERT INTO people VALUES (6)",
    ] {
        publisher.sql(step);
        agree(publisher.port(), &subscriber, DEFINITIONS);
        agree(publisher.port(), &subscriber, "SELECT * FROM people ORDER BY 1");
        agree(publisher.port(), &subscriber, "SELECT * FROM t ORDER BY 1");
        wait_until_ready(&subscriber);
    }
    let errors = "SELECT apply_error_count + sync_error_count FROM pg_stat_subscription_stats";
    assert_eq!(subscriber.sql(errors), "0");
}

with_either_publisher!(enums_and_domains_are_applied_and_foreign_keys_are_not_checked);

fn enums_and_domains_are_applied_and_foreign_keys_are_not_checked(publisher: &Publisher) {
    let schema = "CREATE TYPE mood AS ENUM ('sad', 'fine'); CREATE DOMAIN age AS int;
                  CREATE TABLE t (m mood PRIMARY KEY, a age, ms mood[], net cidr)";
    publisher.sql(&format!("{schema}; INSERT INTO t VALUES ('sad', 1, '{{fine}}', '10/8')"));
    let subscriber = Node::primary();
    subscriber.sql(&format!("{schema}; ALTER TABLE t ADD FOREIGN KEY (a) REFERENCES notes"));
    subscribe(&subscriber, &publisher.port().conninfo(), "binary");
    wait_until_ready(&subscriber);
    publisher.sql("UPDATE t SET m = 'fine', a = 2");
    subscriber.wait_for("SELECT * FROM t", "fine|2|{fine}|10.0.0.0/8");
}
