//! The output plugins: what each sends, and that it is what PostgreSQL's own would send.

mod pgoutput;
mod postgresql;
pub mod reader;
mod test_decoding;
mod wal2json;

use wakeline_value::{Style, Type, Value};

use crate::support::*;

/// Makes a slot that is named after its plugin.
fn create_slot(connection: &mut Connection, plugin: &str, two_phase: bool) {
    connection.sql(&format!(
        "SELECT pg_create_logical_replication_slot('{plugin}', '{plugin}', false, {two_phase})"
    ));
}

/// The query for a slot's pending messages. `options` is words: each name, and then its value.
pub fn peek_query(slot: &str, options: &str) -> String {
    let options: String = options.split_whitespace().map(|word| format!(", '{word}'")).collect();
    format!("SELECT data FROM pg_logical_slot_peek_binary_changes('{slot}', NULL, NULL{options})")
}

#[track_caller]
pub fn peek(connection: &mut Connection, slot: &str, options: &str) -> Vec<Vec<u8>> {
    let rows = connection.sql(&peek_query(slot, options));
    let parse = |row| match Value::parse(Type::Bytea, row, &Style::default()) {
        Ok(Value::Bytea(bytes)) => bytes.to_vec(),
        other => panic!("{other:?}"),
    };
    rows.lines().map(parse).collect()
}

#[track_caller]
pub fn peek_text(connection: &mut Connection, slot: &str, options: &str) -> Vec<String> {
    let messages = peek(connection, slot, options);
    messages.iter().map(|message| String::from_utf8_lossy(message).into_owned()).collect()
}

/// Runs a script whose statements each end a line with a semicolon.
#[track_caller]
fn run_script(connection: &mut Connection, script: &str) {
    script.split_terminator(";\n").for_each(|statement| drop(connection.sql(statement)));
}

/// An INSERT of enough for a few chunks.
fn bulk(table: &str, first: u32) -> String {
    format!(
        "INSERT INTO {table} SELECT {first} + g, repeat('x', 50000) FROM generate_series(0, 49) g"
    )
}

#[test]
fn each_plugin_names_or_leaves_out_what_was_replicated_from_elsewhere() {
    let primary = Node::primary();
    let (mut reader, mut applier) = (primary.connect(), primary.connect());
    reader.sql("CREATE PUBLICATION p FOR TABLE notes");
    let origin = reader.sql("SELECT pg_replication_origin_create('upstream')");
    for plugin in ["pgoutput", "test_decoding", "wal2json"] {
        create_slot(&mut reader, plugin, false);
    }
    applier.sql("SELECT pg_replication_origin_session_setup('upstream')");
    applier.sql("INSERT INTO notes VALUES (1, 'foreign')");
    primary.insert(2, "local");

    let mut published = |origin| {
        let options = format!("proto_version 1 publication_names p origin {origin}");
        reader::Reader::default().lines(&peek(&mut reader, "pgoutput", &options))
    };
    assert_eq!(published("any")[..2], ["begin", "origin upstream"]);
    assert_eq!(published("none")[2..], ["I notes N(2,local)", "commit"]);
    assert_eq!(
        peek_text(&mut reader, "test_decoding", "only-local 1 include-xids 0"),
        ["BEGIN", &inserted(2, "local"), "COMMIT"]
    );
    let all = peek_text(&mut reader, "wal2json", "include-origin 1");
    assert_contains(&all[0], &format!("\"origin\":{origin},"));
    let options = format!("include-origin 1 filter-origins {origin}");
    assert_eq!(peek_text(&mut reader, "wal2json", &options), all[1..]);
}

/// A type, and two spellings of one of its values.
const SPELLINGS: [(&str, &str, &str); 9] = [
    ("numeric", "1.0", "1.00"),
    ("float8", "0", "-0"),
    ("real", "-0", "0"),
    ("interval", "1 day", "24:00:00"),
    ("jsonb", "[1.0]", "[1.00]"),
    ("numeric[]", "{1.0}", "{1.00}"),
    ("interval[]", "{24:00:00}", "{\"1 day\"}"),
    ("bpchar", "a", "a  "),
    ("bpchar[]", "{a}", "{\"a \"}"),
];

/// Spells the key of a table anew, and then sets it to the same spelling. Returns what each plugin
/// sends of those two updates, for each type and each way to name the identity.
fn respell_keys(connection: &mut Connection) -> Vec<String> {
    connection.sql("CREATE PUBLICATION p FOR ALL TABLES WITH (publish = 'update')");
    create_slot(connection, "pgoutput", false);
    create_slot(connection, "test_decoding", false);
    for (ty, old, new) in SPELLINGS {
        for (constraint, identity) in [
            ("PRIMARY KEY (k)", "DEFAULT"),
            ("PRIMARY KEY (k)", "USING INDEX by_k"),
            ("UNIQUE (k)", "USING INDEX by_k"),
        ] {
            connection.sql(&format!(
                "CREATE TABLE t (k {ty} NOT NULL, CONSTRAINT by_k {constraint});
                 ALTER TABLE t REPLICA IDENTITY {identity}; INSERT INTO t VALUES ('{old}');
                 UPDATE t SET k = '{new}'; UPDATE t SET k = '{new}'; DROP TABLE t"
            ));
        }
    }
    let published = peek(connection, "pgoutput", "proto_version 1 publication_names p");
    let mut lines = reader::Reader::default().lines(&published);
    lines.extend(peek_text(connection, "test_decoding", ""));
    lines.retain(|line| line.starts_with("U ") || line.contains("UPDATE"));
    lines
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_key_that_is_only_spelt_anew_comes_with_its_old_spelling_as_in_postgresql() {
    let (postgresql, primary) = (PostgreSql::start(), Node::primary());
    let expected = respell_keys(&mut Connection::open(&postgresql.port, &[]).unwrap());
    assert_eq!(respell_keys(&mut primary.connect()), expected);
    let with_old_key = expected.iter().filter(|line| line.contains("old-key"));
    assert_eq!(with_old_key.count(), 3 * SPELLINGS.len());
}

#[test]
fn wal2json_and_our_own_stream_give_the_old_spelling_of_a_key() {
    let primary = Node::primary();
    let mut connection = primary.connect();
    connection.sql("CREATE TABLE t (id numeric PRIMARY KEY); INSERT INTO t VALUES (1.0)");
    create_slot(&mut connection, "wal2json", false);
    connection.sql("UPDATE t SET id = 1.00");
    assert_contains(&peek_text(&mut connection, "wal2json", "")[0], r#""keyvalues":[1.0]"#);
    let end = primary.end_of_log().to_string();
    let mut stream = primary.client("stream", &["--slot", "wal2json", "--endpos", &end]);
    assert_contains(
        &Process::spawn(&mut stream).succeeds(),
        r#""old":{"id":1.0},"new":{"id":1.00}"#,
    );
}

#[test]
fn wal2json_names_the_primary_key_whatever_the_replica_identity() {
    let primary = Node::primary();
    let mut connection = primary.connect();
    connection.sql("CREATE TABLE t (a int, code int NOT NULL UNIQUE, b text, PRIMARY KEY (b, a))");
    create_slot(&mut connection, "wal2json", false);
    for identity in ["DEFAULT", "FULL", "USING INDEX t_code_key", "NOTHING"] {
        connection.sql(&format!(
            "ALTER TABLE t REPLICA IDENTITY {identity};
             INSERT INTO t VALUES (1, 2, 'x'); UPDATE t SET code = 3; DELETE FROM t"
        ));
    }
    // Without an identity, an update and a delete are left out.
    let changes = 3 * 3 + 1;
    for (version, key) in [
        (1, r#""pk":{"pknames":["a","b"],"pktypes":["integer","text"]}"#),
        (2, r#""pk":[{"name":"a","type":"integer"},{"name":"b","type":"text"}]"#),
    ] {
        let options = format!("format-version {version} include-pk 1");
        let output = peek_text(&mut connection, "wal2json", &options).concat();
        assert_eq!(output.matches(key).count(), changes, "{output}");
    }
}
