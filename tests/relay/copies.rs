//! A relay's copies: when they follow a change, when they are made again, and who may touch them.

use super::pair::Pair;
use crate::support::*;

const ORDERS: &str = "CREATE TABLE t (id int PRIMARY KEY, v text, n int);
    INSERT INTO t VALUES (1, 'a', 100), (2, 'b', 250); CREATE PUBLICATION p FOR ALL TABLES;";
const CHANGES: &str = "publication_names p";

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_column_that_is_added_renamed_widened_or_dropped_needs_no_new_copy() {
    let source = PostgreSql::start();
    let mut pair = Pair::start(&source, ORDERS, "p");
    for migration in [
        "ADD w varchar(3) DEFAULT 'new'",
        "RENAME v TO u",
        "ALTER w TYPE text",
        "DROP n",
        "REPLICA IDENTITY FULL",
    ] {
        pair.write(&[
            &format!("ALTER TABLE t {migration}"),
            "UPDATE t SET id = id + 10 WHERE id <> 1",
        ]);
        pair.assert_same_changes(CHANGES).assert_same_first_copy();
    }
    pair.write(&["ALTER TABLE t ADD unsent int DEFAULT 7"]).assert_same_first_copy();
    assert_eq!(pair.recopies(), 0);
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_table_is_copied_again_under_load_without_a_change_in_any_stream() {
    let source = PostgreSql::start();
    let mut pair = Pair::start(
        &source,
        &format!("{ORDERS} INSERT INTO t SELECT generate_series(3, 60000)"),
        "p",
    );
    let mut writer = pair.on_source();
    writer.sql("ALTER TABLE t ALTER n TYPE int USING id + 1");
    for id in 1.. {
        writer.sql(&format!("UPDATE t SET n = -n WHERE id = {id}; INSERT INTO t VALUES (-{id})"));
        if pair.relay.process().stderr().matches("rows of table").count() == 2 {
            break;
        }
    }
    pair.write(&[]).assert_same_changes(CHANGES).assert_same_rows("TABLE t");
    assert_eq!(pair.recopies(), 1);
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_snapshot_keeps_the_copy_that_it_began_with_and_holds_nothing_up() {
    let source = PostgreSql::start();
    let pair = Pair::start(&source, ORDERS, "p");
    let mut reader = pair.on_relay();
    reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK t IN EXCLUSIVE MODE; TABLE t");
    pair.write(&["ALTER TABLE t ALTER n TYPE text USING 'x'", "INSERT INTO t VALUES (3)"]);
    pair.assert_same_rows("TABLE t");
    assert_eq!(reader.sql("SELECT sum(n) FROM t"), "350");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_relay_that_is_the_sources_synchronous_standby_does_not_wait_for_its_own_commit() {
    let source = PostgreSql::start();
    let pair = Pair::start(&source, ORDERS, "p");
    source.sql("ALTER SYSTEM SET synchronous_standby_names = 'relay'");
    source.sql("SELECT pg_reload_conf()");
    source.wait_for("SELECT sync_state FROM pg_stat_replication", "sync");
    pair.write(&[
        "INSERT INTO t VALUES (3)",
        "ALTER TABLE t ADD x int DEFAULT 1; INSERT INTO t VALUES (4)",
    ]);
    pair.assert_same_changes(CHANGES).assert_same_first_copy();
    source.sql("ALTER SYSTEM RESET synchronous_standby_names");
    source.sql("SELECT pg_reload_conf()");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_value_or_a_key_that_cannot_be_kept_as_usual_stops_nothing() {
    let source = PostgreSql::start();
    let setup = "CREATE TABLE t (id text PRIMARY KEY, d jsonb, n int); CREATE PUBLICATION p FOR ALL TABLES;
        CREATE TABLE swapped (id int PRIMARY KEY DEFERRABLE); ALTER TABLE swapped REPLICA IDENTITY FULL;
        INSERT INTO swapped VALUES (1), (2)";
    let pair = Pair::start(&source, setup, "p");
    pair.write(&[
        "INSERT INTO t VALUES (repeat('k', 200000))",
        "INSERT INTO t VALUES ('deep', (repeat('[', 5000) || repeat(']', 5000))::jsonb)",
        "UPDATE swapped SET id = 3 - id",
    ]);
    pair.assert_same_changes(CHANGES).assert_same_first_copy();
    pair.write(&["UPDATE t SET n = 1"]).assert_same_first_copy();
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_parent_reads_as_its_partitions_whatever_the_order_of_their_columns() {
    let source = PostgreSql::start();
    let setup =
        "CREATE TABLE t (id int, v text) PARTITION BY LIST (id); CREATE PUBLICATION p FOR TABLE t;
        CREATE TABLE one PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1, 'a')";
    let pair = Pair::start(&source, setup, "p");
    pair.write(&[
        "CREATE TABLE two (v text, id int); INSERT INTO two VALUES ('b', 2)",
        "ALTER TABLE t ATTACH PARTITION two FOR VALUES IN (2); INSERT INTO t VALUES (2, 'c')",
    ]);
    pair.assert_same_changes(CHANGES).assert_same_rows("TABLE t");
}

#[test]
fn only_the_privileges_of_a_mirror_can_be_changed_until_the_relay_is_dropped() {
    let (source, mut relay) = (Node::primary(), Node::vacant());
    source.sql("CREATE TABLE a (id int PRIMARY KEY, v text); CREATE PUBLICATION p FOR TABLE a");
    relay.start_with(&super::flags(&source.port.conninfo(), "p"));
    relay.process().wait_for_stderr(super::COPIED);
    for change in [
        "INSERT INTO a VALUES (1)",
        "DELETE FROM a",
        "SELECT FROM a FOR UPDATE",
        "TRUNCATE a",
        "ALTER TABLE a ADD n int",
        "ALTER TABLE a ALTER v TYPE int USING 1",
        "ALTER TABLE a RENAME TO b",
        "CREATE INDEX ON a (v)",
        "DROP TABLE a",
        "DROP SCHEMA public CASCADE",
        "ALTER PUBLICATION p SET (publish = 'insert')",
        "ALTER PUBLICATION p SET TABLE a WHERE (id > 0)",
        "ALTER PUBLICATION p DROP TABLE a",
        "DROP PUBLICATION p",
    ] {
        assert_eq!(relay.sqlstate(change), "42809", "{change}");
    }
    assert_eq!(relay.sqlstate("ALTER PUBLICATION p ADD TABLE a"), "42710");
    relay.sql("ALTER PUBLICATION p SET TABLE a");
    assert_eq!(relay.sqlstate("CREATE VIEW v AS TABLE a"), "0A000");
    relay.sql("CREATE ROLE reader; GRANT SELECT ON a TO reader; CREATE TABLE own (id int)");
    source.sql("ALTER TABLE a ALTER v TYPE int USING 1; INSERT INTO a VALUES (1, 2)");
    relay.wait_for("SET ROLE reader; TABLE a", "1|2");
    relay.sql("DROP SUBSCRIPTION relay");
    assert_eq!(relay.sql("TABLE a"), "1|2");
    relay.sql("DROP TABLE a; DROP PUBLICATION p");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_copy_that_fails_is_in_the_status_and_stops_neither_the_stream_nor_another_table() {
    let source = PostgreSql::start();
    source.sql("CREATE ROLE feed LOGIN REPLICATION; CREATE PUBLICATION p FOR ALL TABLES");
    let mut relay = Node::vacant();
    relay.start_with(&super::flags(&format!("{} user=feed", source.port.conninfo()), "p"));
    relay.create_slot("s");
    source.sql(
        "CREATE TABLE secret AS SELECT 1 AS n; CREATE TABLE open AS SELECT 2 AS n;
         GRANT SELECT ON open TO feed",
    );
    let status = eventually("a warning", || {
        let mut status = Process::spawn(&mut relay.client("status", &[]));
        let (code, said) = (status.wait(), status.stdout());
        if code == Some(5) && said.contains("current: 1 of 2") { Ok(said) } else { Err(said) }
    });
    assert_contains(&status, "public.secret  failing");
    assert_contains(&status, "Its slot keeps");
    assert_eq!(relay.pending_changes("s").len(), 2);
    assert_eq!(relay.sqlstate("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE secret"), "55000");
    source.sql("GRANT SELECT ON secret TO feed");
    wait_until("the copy", || relay.connect().query("TABLE secret").text() == "1");
    wait_until("the warning to go", || {
        Process::spawn(&mut relay.client("status", &[])).wait() == Some(0)
    });
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_standby_that_is_promoted_in_the_middle_of_a_copy_makes_it_again() {
    let source = PostgreSql::start();
    let mut pair = Pair::start(
        &source,
        &format!("{ORDERS} INSERT INTO t SELECT g, md5(g::text) FROM generate_series(3, 100000) g"),
        "p",
    );
    let standby = pair.relay.standby();
    pair.relay.set("synchronous_standby_names", "*");
    pair.relay.wait_for("SELECT sync_state FROM pg_stat_replication", "sync");
    pair.write(&["ALTER TABLE t ALTER n TYPE int USING id", "DELETE FROM t WHERE id = 1"]);
    source.wait_for("SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'COPY%'", "1");
    pair.on_source().sql("UPDATE t SET v = 'during' WHERE id = 2");
    pair.relay.kill();
    pair.on_source().sql("INSERT INTO t VALUES (1, 'between')");
    Process::spawn(&mut standby.client("promote", &[])).succeeds();
    pair.relay = standby;
    pair.write(&["DELETE FROM t WHERE id = 3"]);
    pair.assert_same_changes(CHANGES).assert_same_first_copy();
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn what_leaves_no_trace_in_a_tables_own_catalog_rows_does_not_spoil_its_copy() {
    let source = PostgreSql::start();
    let setup = "CREATE TABLE root (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF root FOR VALUES FROM (0) TO (100);
        CREATE TYPE mood AS ENUM ('a', 'b'); CREATE TYPE moods AS RANGE (subtype = mood);
        CREATE TABLE spans AS SELECT '[a,b]'::moods AS span;
        CREATE PUBLICATION p FOR TABLE root, spans WITH (publish_via_partition_root)";
    let mut pair = Pair::start(&source, setup, "p");
    pair.write(&["INSERT INTO root VALUES (1)"]).assert_same_first_copy();
    assert_eq!(pair.recopies(), 0);
    pair.write(&[
        "CREATE TABLE brief PARTITION OF root DEFAULT; INSERT INTO root VALUES (111);
         ALTER TABLE root DETACH PARTITION brief",
        "ALTER TYPE mood RENAME VALUE 'a' TO 'z'",
    ]);
    pair.assert_same_changes(CHANGES).assert_same_first_copy();
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_snapshot_waits_while_a_migration_keeps_the_relay_from_comparing() {
    let source = PostgreSql::start();
    let setup = "CREATE TABLE t AS SELECT 1 AS n; CREATE TABLE filtered (id int);
        CREATE PUBLICATION p FOR TABLE t, filtered WHERE (id > 0)";
    let pair = Pair::start(&source, setup, "p");
    let mut migration = pair.on_source();
    migration.sql("BEGIN; LOCK filtered");
    pair.on_source().sql("ALTER TABLE t ALTER n TYPE int USING n * 100");
    let mut copier =
        pair.relay.connect_with(&[("database", &pair.database), ("replication", "database")]);
    let copy = std::thread::spawn(move || {
        copier.sql("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ");
        copier.sql("CREATE_REPLICATION_SLOT s TEMPORARY LOGICAL pgoutput (SNAPSHOT 'use')");
        copier.sql("TABLE t")
    });
    pair.relay
        .wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'RelayCopy'", "1");
    migration.sql("COMMIT");
    assert_eq!(copy.join().unwrap(), "100");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_position_that_is_set_by_hand_has_every_table_copied_again() {
    let source = PostgreSql::start();
    let empty_parent = "CREATE TABLE events (id int) PARTITION BY RANGE (id)";
    let pair = Pair::start(&source, &format!("{ORDERS} {empty_parent}"), "p");
    let mut relay = pair.on_relay();
    relay.sql("ALTER SUBSCRIPTION relay DISABLE");
    pair.on_source().sql("DELETE FROM t WHERE id = 1");
    let end = source.sql("SELECT pg_current_wal_lsn()");
    let advance =
        format!("SELECT pg_replication_origin_advance('pg_' || oid, '{end}') FROM pg_subscription");
    wait_until("the worker to let go of its origin", || relay.query(&advance).error.is_none());
    relay.sql("ALTER SUBSCRIPTION relay ENABLE");
    pair.write(&[]).assert_same_first_copy();
    pair.assert_same_rows("TABLE events");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_root_keeps_its_new_name_although_the_source_does_not_describe_it_again() {
    let source = PostgreSql::start();
    let setup = "CREATE TABLE draft (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF draft DEFAULT;
        CREATE PUBLICATION p FOR TABLE draft WITH (publish_via_partition_root)";
    let pair = Pair::start(&source, setup, "p");
    pair.write(&["INSERT INTO draft VALUES (1)", "ALTER TABLE draft RENAME TO events"]);
    pair.assert_same_first_copy();
    pair.write(&["INSERT INTO events VALUES (2)"]);
    assert_eq!(pair.on_relay().sql("TABLE events"), "1\n2");
    assert_contains(&pair.lines(pair.on_relay())[1], "public.events: INSERT");
}
