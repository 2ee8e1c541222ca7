//! Clients whose text is not UTF-8.

use wakeline_value::TextEncoding;

use crate::support::*;

/// "żółw" in LATIN2.
const TURTLE: &[u8] = b"\xbf\xf3\xb3w";

/// Each message up to ReadyForQuery or the start of a `COPY FROM`, as its tag and its escaped body.
fn messages(connection: &mut Connection) -> String {
    let mut all = String::new();
    while let Some((tag, body)) = connection.receive() {
        all += &format!("{} {}\n", char::from(tag), body.escape_ascii());
        if matches!(tag, b'Z' | b'G') {
            break;
        }
    }
    all
}

/// Runs `query` with the bytes of `word` in place of each `#`.
fn say(connection: &mut Connection, query: &str, word: &[u8]) -> String {
    let parts: Vec<_> = query.split('#').map(str::as_bytes).collect();
    connection.send(b'Q', &[&parts.join(word)[..], b"\0"].concat());
    messages(connection)
}

fn load(connection: &mut Connection, options: &str, data: &[u8]) -> Answer {
    assert!(connection.query(&format!("COPY notes FROM STDIN ({options})")).copying);
    data.chunks(1000).for_each(|piece| connection.send(b'd', piece));
    connection.send(b'c', b"");
    connection.answer()
}

#[test]
fn queries_results_names_and_errors_are_in_the_clients_encoding() {
    let primary = Node::primary();
    let client = &mut primary.connect_with(&[("client_encoding", "iso-8859-2")]);
    assert_eq!(client.parameters["client_encoding"], "LATIN2");
    let answer = say(client, "INSERT INTO notes VALUES (1, '#') RETURNING body AS #", TURTLE);
    assert_contains(&answer, r"T \x00\x01\xbf\xf3\xb3w\x00");
    assert_contains(&answer, r"D \x00\x01\x00\x00\x00\x04\xbf\xf3\xb3w");
    assert_eq!(primary.sql("SELECT body FROM notes"), "żółw");
    assert_contains(&say(client, "SELECT '#'::int", TURTLE), r#"\"\xbf\xf3\xb3w\""#);
    assert_contains(&say(client, "DROP TABLE IF EXISTS #", TURTLE), r#"\"\xbf\xf3\xb3w\""#);

    let euro = "INSERT INTO notes VALUES (2, chr(8364)) RETURNING body";
    for untranslatable in [euro, r#"SELECT 1 AS U&"\20ac""#, "SELECT chr(8364)::int"] {
        assert_eq!(client.sqlstate(untranslatable), "22P05", "{untranslatable}");
    }
    assert_eq!(primary.ids(), "1");
    assert_contains(&client.query(r#"DROP TABLE IF EXISTS U&"\20ac""#).notices[0], "\"?\"");

    // The whole query is read before its first statement changes the encoding.
    let answer = say(client, "SET NAMES 'utf8'; SELECT '#' AS #", TURTLE);
    assert_eq!(answer.matches(r"\xc5\xbc\xc3\xb3\xc5\x82w").count(), 2, "{answer}");
    assert_eq!(client.sql("SET NAMES DEFAULT; SELECT pg_client_encoding()"), "LATIN2");
    client.sql("SET NAMES 'SQL_ASCII'");
    assert_eq!(client.sql("SELECT body FROM notes"), "żółw");
    assert_contains(&say(client, "SELECT '#'", TURTLE), "C22021");
    assert_eq!(client.sqlstate("SET NAMES 'SJIS'"), "0A000");
    assert_eq!(client.sqlstate("SET NAMES 'nonsense'"), "22023");
}

#[test]
fn parameters_and_results_are_converted_in_both_formats_but_bytes_are_not() {
    let primary = Node::primary();
    let client = &mut primary.connect_with(&[("client_encoding", "LATIN2")]);
    let mut run = |query: &str, format: u8| {
        client.send(b'P', format!("\0{query}\0\0\0").as_bytes());
        let parameter = [&[0, 0, 0, 1, 0, format, 0, 1, 0, 0, 0, 4], TURTLE];
        client.send(b'B', &[parameter[0], parameter[1], &[0, 1, 0, format]].concat());
        client.send(b'E', &[0; 5]);
        client.send(b'S', b"");
        messages(client)
    };
    let query = "SELECT $1::text, ARRAY[$1], to_jsonb($1), ROW($1), convert_to($1, 'UTF8')";
    assert_eq!(run(query, 0).matches(r"\xbf\xf3\xb3w").count(), 4);
    let in_binary = run(query, 1);
    assert_eq!(in_binary.matches(r"\xbf\xf3\xb3w").count(), 4, "{in_binary}");
    assert_contains(&in_binary, r"\x07\xc5\xbc\xc3\xb3\xc5\x82w");
}

#[test]
fn copy_takes_the_encoding_of_its_option_or_else_of_its_client() {
    let primary = Node::primary();
    let client = &mut primary.connect_with(&[("client_encoding", "LATIN2")]);
    // An escape stands for a byte of UTF-8, whatever the encoding of the file.
    assert_eq!(load(client, "FORMAT text", b"1\t\xb6\\305\\274\n").tags, ["COPY 1"]);
    assert_eq!(load(client, "FORMAT csv, ENCODING 'WIN1250'", b"2,\"\x9c\"\r\n").tags, ["COPY 1"]);
    let binary = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0\0\x02\0\0\0\x04\0\0\0\x03\0\0\0\x01\xb6";
    assert_eq!(load(client, "FORMAT binary, ENCODING 'WIN1250'", binary).tags, ["COPY 1"]);
    assert_eq!(primary.sql("SELECT body FROM notes ORDER BY id"), "śż\nś\nś");

    let unload = "COPY (SELECT body AS # FROM notes WHERE id = 2) TO STDOUT";
    let as_csv =
        say(client, &format!("{unload} (FORMAT csv, HEADER, ENCODING 'WIN1250')"), b"\xb6");
    assert_contains(&as_csv, "d \\x9c\\n\nd \\x9c\\n\n");
    assert_contains(&say(client, &format!("{unload} (FORMAT binary)"), b"a"), "\\x01\\xb6\n");
    assert_contains(&say(client, &format!("{unload} (ENCODING 'LATIN1')"), b"a"), "C22P05");

    let mut many: Vec<u8> = Vec::new();
    (10..20_010).for_each(|id| many.extend([format!("{id}\t").as_bytes(), b"\x80\n"].concat()));
    assert_eq!(load(client, "ENCODING 'WIN1252'", &many).tags, ["COPY 20000"]);
    assert_eq!(primary.sql("SELECT count(*) FROM notes WHERE body = '€'"), "20000");
    let unassigned = load(client, "ENCODING 'WIN1252'", b"4\ta\n5\t\x81\n").error.unwrap();
    assert_eq!(unassigned.code, "22P05");
    assert_contains(&unassigned.text, "line 2");
    let marked = load(client, "FORMAT csv", "\u{feff}4,ś\n".as_bytes()).error.unwrap();
    assert_contains(&marked.text, "the data is in UTF-8, not in LATIN2");
}

#[test]
fn the_sql_command_stops_before_another_encoding_could_garble_its_script() {
    let primary = Node::primary();
    let script = "SET client_encoding = 'LATIN1';\nINSERT INTO notes VALUES (1, 'é');";
    let mut client = Process::spawn_with_input(&mut primary.client("sql", &[]), script.as_bytes());
    assert_ne!(client.wait(), Some(0));
    assert_contains(&client.stderr(), "client_encoding=LATIN1 in this client");
    assert_eq!(primary.sql("SELECT count(*) FROM notes"), "0");
}

#[test]
fn pgoutput_stops_at_a_change_that_it_cannot_convert_and_other_plugins_keep_utf8() {
    let primary = Node::primary();
    primary.create_slot("lines");
    primary.sql("CREATE PUBLICATION p FOR ALL TABLES");
    primary.sql("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')");
    primary.insert(1, "żółw");
    primary.insert(2, "€");
    let connect = |encoding| {
        primary.connect_with(&[("replication", "database"), ("client_encoding", encoding)])
    };
    let start =
        "START_REPLICATION SLOT feed LOGICAL 0/0 (proto_version '1', publication_names 'p')";

    let (mut stream, mut received) = (connect("LATIN2"), Vec::new());
    assert!(stream.query(start).copying);
    let failure = loop {
        match stream.next_frame() {
            Ok(Frame::Data { payload, .. }) => received.push(payload),
            Ok(Frame::Keepalive { .. }) => {}
            Err(failure) => break failure,
        }
    };
    assert_eq!(failure.code, "22P05");
    assert!(received.iter().any(|message| message.ends_with(TURTLE)));
    let inserts = "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('feed', NULL, NULL, \
                   'proto_version', '1', 'publication_names', 'p') WHERE substr(data, 1, 1) = 'I'";
    assert_eq!(primary.sql(inserts), "2");

    let mut lines = Consumer::start(connect("LATIN2"), "lines");
    assert_eq!(lines.next_transaction(), [inserted(1, "żółw")]);
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_subscriber_with_a_latin2_database_gets_its_names_and_text() {
    const TABLE: &str = "CREATE TABLE żółwie (imię text, lista text[], opis jsonb)";
    const INSERT: &str = r#"INSERT INTO żółwie VALUES ('żółw', '{świt,NULL}', '["ść"]')"#;
    let (primary, subscriber) = (Node::primary(), PostgreSql::start());
    primary.sql(&format!("{TABLE}; {INSERT}; CREATE PUBLICATION całość FOR TABLE żółwie"));
    subscriber.sql("CREATE DATABASE old TEMPLATE template0 ENCODING 'LATIN2'");
    let in_old = [("database", "old"), ("client_encoding", "UTF8")];
    let mut old = Connection::open(&subscriber.port, &in_old).unwrap();
    old.sql(TABLE);
    for binary in [false, true] {
        old.sql(&format!(
            "CREATE SUBSCRIPTION źródło_{binary} CONNECTION '{}' PUBLICATION całość \
             WITH (binary = {binary}, slot_name = 'feed_{binary}')",
            primary.port.conninfo()
        ));
    }
    wait_until("the copies", || old.sql("SELECT count(*) FROM żółwie") == "2");
    primary.sql(INSERT);
    wait_until("the changes", || old.sql("SELECT count(*) FROM żółwie") == "4");
    assert_eq!(old.sql("SELECT DISTINCT * FROM żółwie"), r#"żółw|{świt,NULL}|["ść"]"#);
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn every_byte_of_every_encoding_means_what_it_does_in_postgresql() {
    let oracle = PostgreSql::start();
    let mut oracle = Connection::open(&oracle.port, &[]).unwrap();
    let mut compared = 0;
    for (number, name) in (0..).map_while(|number| Some((number, TextEncoding::name_of(number)?))) {
        assert_eq!(oracle.sql(&format!("SELECT pg_encoding_to_char({number})")), name);
        let Ok(Some(encoding)) = TextEncoding::named(name) else { continue };
        for byte in 1..=u8::MAX {
            let answer = oracle.query(&format!("SELECT convert_from('\\x{byte:02x}', '{name}')"));
            match (encoding.decode(&[byte]), &answer.error) {
                (Ok(text), None) => {
                    assert_eq!(text, answer.text(), "{byte:#x} in {name}");
                    assert_eq!(*encoding.encode(&text).unwrap(), [byte]);
                }
                (Err(ours), Some(theirs)) => assert_contains(&theirs.text, &ours.message),
                (ours, theirs) => panic!("{byte:#x} in {name}: {ours:?} and {theirs:?}"),
            }
        }
        compared += 1;
    }
    assert_eq!(compared, 29);
}
