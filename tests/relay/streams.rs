//! What a relay's consumers are sent, in each format.

use super::pair::Pair;
use crate::plugins::reader::Reader;
use crate::plugins::{peek, peek_query, peek_text};
use crate::support::*;

const TYPES: &str = "CREATE TYPE mood AS ENUM ('ok', 'sad'); CREATE DOMAIN cents AS bigint;
    CREATE SCHEMA kinds; CREATE DOMAIN kinds.code AS varchar(5); CREATE TYPE pair AS (x int, m mood);
    CREATE TABLE plain (id int PRIMARY KEY, m mood, c cents, k kinds.code, took interval day to second(1));
    CREATE TABLE exotic (id int PRIMARY KEY, ms mood[], cs cents[], p pair, cash money, span int4range,
        bits bit(3), opens timetz(2), spots point[], words tsvector, class regclass);
    CREATE PUBLICATION p FOR ALL TABLES";
const PLAIN: &str = "INSERT INTO plain VALUES (1, 'ok', 12, 'abc', '1 day 2.5 s')";
const EXOTIC: &str =
    "INSERT INTO exotic VALUES (1, '{sad}', '{1,2}', '(1,ok)', 1.5, '[1,5)', B'101',
    '09:00+02', ARRAY[point(1, 2)], 'a b', 'pg_class')";

#[test]
#[ignore = "needs PostgreSQL 18"]
fn every_type_keeps_its_name_and_its_text() {
    let source = PostgreSql::start();
    let pair = Pair::start(&source, TYPES, "p");
    pair.write(&[PLAIN, EXOTIC]).assert_same_first_copy();
    let [wanted, got] = [pair.on_source(), pair.on_relay()].map(|mut server| {
        let messages =
            peek(&mut server, &pair.slot("pgoutput"), "proto_version 1 publication_names p");
        (Reader::verbose().lines(&messages), pair.lines(server))
    });
    assert_eq!(got.0, wanted.0);
    assert_eq!(got.1, wanted.1);
    pair.assert_same_rows(
        "SELECT column_name, data_type, udt_name, domain_name, datetime_precision \
         FROM information_schema.columns WHERE table_name IN ('plain', 'exotic') AND column_name <> 'opens'",
    );
    pair.assert_same_rows(
        "SELECT attname, typname, typtype, typcategory, typlen, typelem > 0, enumlabel \
         FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_enum ON enumtypid = t.oid \
         WHERE attrelid IN ('plain'::regclass, 'exotic'::regclass) AND attnum > 0",
    );
    let columns =
        |mut server: Connection| server.query("SELECT c, k, cash, bits FROM plain, exotic").columns;
    assert_eq!(columns(pair.on_relay()), columns(pair.on_source()));
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_binary_form_is_the_sources_or_is_refused_by_name() {
    let source = PostgreSql::start();
    let pair = Pair::start(&source, TYPES, "p");
    pair.write(&[PLAIN]).assert_same_changes("publication_names p binary true");
    pair.write(&["INSERT INTO exotic (id, cash) VALUES (1, 1.5)"]).assert_same_rows("TABLE exotic");
    let stream =
        peek_query(&pair.slot("pgoutput"), "proto_version 1 publication_names p binary true");
    for query in [&*stream, "COPY exotic (cash) TO STDOUT (FORMAT binary)"] {
        let error = pair.on_relay().query(query).error.unwrap();
        assert_eq!(error.code, "0A000");
        assert_contains(&format!("{error:?}"), "type money");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_large_value_is_filled_in_or_stays_marked_and_is_never_null() {
    let source = PostgreSql::start();
    let setup = "CREATE TABLE t (id int PRIMARY KEY, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (1, repeat('a', 3000)), (20, repeat('b', 3000));
        CREATE PUBLICATION p FOR TABLE t WHERE (id < 10)";
    let pair = Pair::start(&source, setup, "p");
    pair.on_relay().sql("SELECT pg_create_logical_replication_slot('json', 'wal2json')");
    let conninfo = format!("{} dbname={}", pair.relay.port.conninfo(), pair.database);
    let mut stream = Process::spawn(&mut wakeline(&[
        "stream",
        "-d",
        &conninfo,
        "--slot",
        "s",
        "--create-slot",
        "--snapshot",
    ]));
    stream.wait_for_stdout("aaa");
    pair.write(&["UPDATE t SET id = 2 WHERE id = 1", "UPDATE t SET id = 3 WHERE id = 20"]);

    let changes = pair.changes(pair.on_relay(), "publication_names p");
    assert_contains(&changes[1], &format!("N(2,{})", "a".repeat(3000)));
    assert_contains(&changes[4], "N(3,unchanged)");
    assert_eq!(
        pair.lines(pair.on_relay())[1],
        "table public.t: INSERT: id[integer]:3 body[text]:unchanged-toast-datum"
    );
    let json = |format| {
        peek_text(&mut pair.on_relay(), "json", &format!("format-version {format}")).concat()
    };
    assert_contains(
        &json(1),
        r#""columnnames":["id"],"columntypes":["integer"],"columnvalues":[3]"#,
    );
    assert_contains(&json(2), r#""columns":[{"name":"id","type":"integer","value":3}]"#);
    stream.wait_for_stdout(r#""new":{"id":3}"#);
    pair.assert_same_first_copy();
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_publication_keeps_its_own_changes_and_misses_none_when_it_is_altered() {
    let source = PostgreSql::start();
    let setup = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY);
        CREATE PUBLICATION p FOR TABLE a WHERE (id < 10); CREATE PUBLICATION q FOR ALL TABLES";
    let mut pair = Pair::start(&source, setup, "p,q");
    pair.write(&["INSERT INTO a VALUES (1), (20); INSERT INTO b VALUES (1)"]);
    pair.write(&["CREATE TABLE c AS SELECT 1 AS n", "ANALYZE", "DELETE FROM a"]);
    pair.relay.stop();
    pair.on_source().sql("ALTER PUBLICATION p ADD TABLE b");
    pair.on_source().sql("INSERT INTO b VALUES (2)");
    pair.start_relay();
    for names in ["p", "q", "p,q"] {
        pair.write(&[]).assert_same_changes(&format!("publication_names {names}"));
    }
    pair.assert_same_first_copy();
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn publications_that_one_slot_cannot_serve_are_refused_and_leave_no_slot() {
    let source = PostgreSql::start();
    for (narrow, complaint) in
        [("t (id)", "different columns"), ("t WHERE (cash > '5')", "cannot be evaluated")]
    {
        let setup = format!(
            "CREATE TABLE t (id int, cash money); CREATE PUBLICATION p FOR TABLE t;
             CREATE PUBLICATION q FOR TABLE {narrow}"
        );
        let pair = Pair::prepare(&source, &setup, "p,q");
        let mut command = pair.relay.start_command(&pair.flags().each_ref().map(String::as_str));
        assert_contains(&Process::spawn(&mut command).fails_with(1), complaint);
        assert_eq!(source.sql("SELECT count(*) FROM pg_replication_slots"), "0");
    }
}

#[test]
fn a_position_that_the_slot_cannot_have_given_out_is_refused() {
    let (source, mut relay) = (Node::primary(), Node::vacant());
    source.sql("CREATE PUBLICATION p FOR ALL TABLES");
    relay.start_with(&super::flags(&source.port.conninfo(), "p"));
    relay.process().wait_for_stderr(super::COPIED);
    let before = relay.end_of_log();
    source.insert(1, "before the slot");
    relay.wait_for("SELECT count(*) FROM notes", "1");
    relay.create_slot("s");
    relay.create_slot("unread");
    source.insert(2, "after it");
    relay.wait_for("SELECT count(*) FROM notes", "2");
    let positions = relay.sql(
        "SELECT lsn FROM pg_logical_slot_peek_changes('s', NULL, NULL, 'skip-empty-xacts', '1')",
    );
    let given: Vec<Lsn> = positions.lines().map(|position| position.parse().unwrap()).collect();
    let start_at = |position: Lsn| {
        relay.wait_for_slot("s", "active", "f");
        let answer =
            relay.replication().query(&format!("START_REPLICATION SLOT s LOGICAL {position}"));
        answer.error.map(|error| error.code)
    };
    let by_chance = format!("START_REPLICATION SLOT unread LOGICAL {}", given[2]);
    assert_eq!(relay.replication().query(&by_chance).error.unwrap().code, "55000");
    for foreign in [before, given[1] + 8, relay.end_of_log() + 100_000] {
        assert_eq!(start_at(foreign).as_deref(), Some("55000"), "{foreign}");
    }
    for own in given.iter().copied().chain([Lsn::ZERO, given[2] + 1]) {
        assert_eq!(start_at(own), None, "{own}");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_large_value_is_not_taken_from_a_copy_that_may_be_wrong() {
    let source = PostgreSql::start();
    let setup = "CREATE TYPE mood AS ENUM ('a');
        CREATE TABLE drifting (id int PRIMARY KEY, n int, big text);
        CREATE TABLE labelled (id int PRIMARY KEY, n int, big mood[]);
        ALTER TABLE drifting ALTER big SET STORAGE EXTERNAL;
        ALTER TABLE labelled ALTER big SET STORAGE EXTERNAL;
        INSERT INTO drifting VALUES (1, 0, repeat('old', 3000));
        INSERT INTO labelled VALUES (1, 0, array_fill('a'::mood, ARRAY[3000]));
        CREATE PUBLICATION p FOR TABLE drifting WITH (publish = 'update');
        CREATE PUBLICATION q FOR TABLE labelled";
    let pair = Pair::start(&source, setup, "p,q");
    pair.assert_same_first_copy();
    pair.write(&[
        "DELETE FROM drifting; INSERT INTO drifting VALUES (1, 0, repeat('new', 3000))",
        "ALTER TYPE mood RENAME VALUE 'a' TO 'z'",
        "UPDATE drifting SET n = 1; UPDATE labelled SET n = 1",
    ]);
    let [wanted, got] = [pair.on_source(), pair.on_relay()].map(|server| pair.lines(server));
    assert_eq!(got.last_chunk::<2>(), wanted.last_chunk::<2>());
    assert_contains(got.last().unwrap(), "unchanged-toast-datum");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn values_are_printed_as_the_sources_database_prints_them() {
    let source = PostgreSql::start();
    let setup = "CREATE TABLE t (at timestamptz, b bytea); CREATE PUBLICATION p FOR ALL TABLES";
    source.sql("ALTER ROLE postgres SET TimeZone = 'Asia/Kolkata'");
    source.sql("ALTER ROLE postgres SET bytea_output = 'escape'");
    let pair = Pair::start(&source, setup, "p");
    pair.write(&["INSERT INTO t VALUES (now(), 'a\\001')"]);
    pair.assert_same_changes("publication_names p").assert_same_first_copy();
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_renamed_relay_that_is_behind_takes_on_a_newer_publication() {
    let source = PostgreSql::start();
    let setup = "CREATE TABLE t (n int); CREATE TABLE u (n int); CREATE PUBLICATION p FOR TABLE t";
    let mut pair = Pair::start(&source, setup, "p");
    pair.on_relay().sql("ALTER SUBSCRIPTION relay RENAME TO feed");
    pair.relay.stop();
    pair.on_source().sql("INSERT INTO t VALUES (1)");
    pair.on_source().sql("CREATE PUBLICATION q FOR TABLE u");
    pair.publications = "p,q".to_owned();
    pair.start_relay();
    pair.write(&["INSERT INTO t VALUES (2); INSERT INTO u VALUES (3)"]);
    pair.assert_same_changes("publication_names p").assert_same_first_copy();
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_domain_is_reflected_and_printed_as_one_also_in_a_table_made_from_its_mirror() {
    let source = PostgreSql::start();
    let setup = "CREATE DOMAIN amount AS int; CREATE DOMAIN label AS text;
        CREATE TABLE t (n amount, l label, m money); CREATE PUBLICATION p FOR TABLE t";
    let pair = Pair::start(&source, setup, "p");
    let mut relay = pair.on_relay();
    relay.sql("SELECT pg_create_logical_replication_slot('json', 'wal2json')");
    pair.write(&["INSERT INTO t VALUES (4, 'x', 1)"]);
    let json = relay.sql("SELECT data FROM pg_logical_slot_get_changes('json', NULL, NULL)");
    assert_contains(&json, r#""columnvalues":["4","x","#);

    for mut server in [relay, pair.on_source()] {
        server.sql("CREATE TABLE kept AS TABLE t");
    }
    pair.assert_same_rows(
        "SELECT attname, format_type(atttypid, atttypmod), typcollation \
         FROM pg_attribute JOIN pg_type t ON t.oid = atttypid \
         WHERE attrelid = 'kept'::regclass AND attnum > 0",
    );
    let mut relay = pair.on_relay();
    relay.sql("ALTER TABLE kept ALTER m TYPE text");
    let declared = "SELECT atttypid::regtype FROM pg_attribute WHERE attrelid = 'kept'::regclass AND attname = 'm'";
    assert_eq!(relay.sql(declared), "text");
}
