use super::*;

/// What wal2json 2.6 printed for [`transcript`].
const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plugins/wal2json.out");

const DETAILS: &str = "include-pk 1 include-type-oids 1 include-column-positions 1 \
    include-not-null 1 include-default 1 include-origin 1";

fn transcript(connection: &mut Connection) -> String {
    create_slot(connection, "wal2json", false);
    run_script(connection, include_str!("workload.sql"));
    run_script(connection, "UPDATE \"Shop\".\"a.b \"\"c\"\"\" SET a = 5;\nDELETE FROM lists;\n");
    connection.sql("SET TimeZone = 'Asia/Kolkata'");
    let mut transcript = String::new();
    for options in [
        "",
        "format-version 2",
        &format!("{DETAILS} filter-tables *.lists,*.times"),
        &format!(
            "{DETAILS} format-version 2 include-transaction 0 add-tables public.words,*.notes"
        ),
        "pretty-print 1 include-pk 1 add-tables public.notes",
        "pretty-print 1 write-in-chunks 1 add-tables public.notes add-msg-prefixes outbox",
        "write-in-chunks 1 include-typmod 0 include-schemas 0 actions insert filter-msg-prefixes audit",
        "include-types 0 include-pk 1 actions update,delete add-tables Shop.*",
        "format-version 2 include-transaction 0 include-types 0 actions truncate add-tables *.*",
        "filter-origins 0,1 add-tables public.bare",
    ] {
        let messages = peek_text(connection, "wal2json", options);
        transcript += &format!("-- {options}\n");
        transcript.extend(messages.iter().map(|message| format!("{message}\n")));
    }
    transcript
}

/// To record anew, set `WAL2JSON_PORT` to the port of an empty PostgreSQL that has the plugin.
#[test]
fn both_formats_print_what_the_original_prints() {
    if let Ok(port) = std::env::var("WAL2JSON_PORT") {
        let mut original = Connection::open_number(port.parse().unwrap(), &[]).unwrap();
        std::fs::write(RECORDED, transcript(&mut original)).unwrap();
    }
    let mut primary = Node::initialised();
    primary.start();
    let (expected, actual) =
        (std::fs::read_to_string(RECORDED).unwrap(), transcript(&mut primary.connect()));
    for (expected, actual) in expected.lines().zip(actual.lines()) {
        assert_eq!(actual, expected);
    }
    assert_eq!(actual.len(), expected.len());
}

fn decoding() -> (Node, Connection) {
    let primary = Node::primary();
    let mut connection = primary.connect();
    create_slot(&mut connection, "wal2json", false);
    (primary, connection)
}

#[track_caller]
fn objects(connection: &mut Connection, options: &str) -> Vec<serde_json::Value> {
    let messages = peek(connection, "wal2json", options);
    messages.iter().map(|message| serde_json::from_slice(message).unwrap()).collect()
}

#[test]
fn a_transaction_is_named_by_its_id_its_time_and_the_position_to_resume_from() {
    let (_primary, mut connection) = decoding();
    let xid = connection.sql("INSERT INTO notes VALUES (1, 'a'); SELECT pg_current_xact_id()");
    let end =
        connection.sql("SELECT lsn FROM pg_logical_slot_peek_changes('wal2json', NULL, NULL)");
    let options = "include-xids 1 include-timestamp 1 include-lsn 1";
    let whole = objects(&mut connection, options);
    let parts = objects(&mut connection, &format!("{options} format-version 2"));
    for object in [&whole[0], &parts[0], &parts[2]] {
        assert_eq!(
            (object["xid"].to_string(), &object["nextlsn"]),
            (xid.clone(), &end.as_str().into())
        );
        let time = object["timestamp"].as_str().unwrap();
        assert_eq!(connection.sql(&format!("SELECT now() - '{time}' < '10 min'")), "t");
    }
}

#[test]
fn numbers_as_strings_keep_what_json_has_no_number_for() {
    let (_primary, mut connection) = decoding();
    connection
        .sql("CREATE TABLE n (a int, b numeric, c real); INSERT INTO n VALUES (1, 'NaN', '-inf')");
    let mut values =
        |options| objects(&mut connection, options)[0]["change"][0]["columnvalues"].to_string();
    assert_eq!(values(""), "[1,null,null]");
    assert_eq!(values("numeric-data-types-as-string 1"), r#"["1","NaN","-Infinity"]"#);
}

#[test]
fn a_large_transaction_is_the_same_whole_or_in_chunks() {
    let (_primary, mut connection) = decoding();
    connection.sql(&bulk("notes", 1));
    let chunks = peek(&mut connection, "wal2json", "write-in-chunks 1");
    assert_eq!(chunks.len(), 52);
    assert!(peek(&mut connection, "wal2json", "") == [chunks.concat()]);
}

#[test]
fn a_change_without_an_identity_is_left_out_with_one_warning() {
    let (_primary, mut connection) = decoding();
    connection.sql("CREATE TABLE heap (n int); INSERT INTO heap VALUES (1), (2); DELETE FROM heap");
    let answer = connection.query(&peek_query("wal2json", "format-version 2 actions delete"));
    assert_eq!((answer.rows.len(), answer.notices.len()), (2, 1));
    assert_contains(&answer.notices[0], "\"heap\" without primary key");
}

#[test]
fn bad_options_are_refused() {
    let (_primary, mut connection) = decoding();
    for (options, code) in [
        ("format-version 3", "0A000"),
        ("format-version x", "22023"),
        ("actions upsert", "22023"),
        ("actions insert,,", "42602"),
        ("add-tables notes", "42602"),
        ("filter-origins x", "22023"),
        ("pretty-print maybe", "22023"),
        ("colour red", "22023"),
    ] {
        assert_eq!(connection.sqlstate(&peek_query("wal2json", options)), code, "{options}");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn pg_recvlogical_receives_a_line_for_each_change_of_a_table_with_an_escaped_name() {
    let (primary, mut connection) = decoding();
    connection.sql(r#"CREATE TABLE "a.b, *" (n int); INSERT INTO "a.b, *" VALUES (1)"#);
    primary.insert(1, "not asked for");
    let end = primary.end_of_log().to_string();
    let mut receive = stock("pg_recvlogical", &primary.port, &["-d", "postgres", "-S", "wal2json"]);
    receive.args(["--start", "--no-loop", "--endpos", &end, "-f", "-", "-o", "format-version=2"]);
    receive.args(["-o", "include-transaction=0", "-o", r"add-tables=public.a\.b\,\ \*"]);
    assert_eq!(
        Process::spawn(&mut receive).succeeds().trim_end(),
        r#"{"action":"I","schema":"public","table":"a.b, *","columns":[{"name":"n","type":"integer","value":1}]}"#
    );
}
