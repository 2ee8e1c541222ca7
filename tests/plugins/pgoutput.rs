use super::reader::Reader;
use super::*;

const PLAIN: &str = "proto_version 1 publication_names p";
const NOTES: &str = "relation public.notes d (*id 23, body 25)";

/// A primary that publishes `notes` but not `other`, and a connection to it.
fn publisher() -> (Node, Connection) {
    let primary = Node::primary();
    let mut connection = primary.connect();
    connection.sql("CREATE TABLE other (id int PRIMARY KEY, body text)");
    connection.sql("CREATE PUBLICATION p FOR TABLE notes");
    create_slot(&mut connection, "pgoutput", false);
    (primary, connection)
}

#[track_caller]
fn lines(connection: &mut Connection, options: &str) -> Vec<String> {
    Reader::default().lines(&peek(connection, "pgoutput", options))
}

struct Stream(Connection, Reader);

impl Stream {
    #[track_caller]
    fn start(primary: &Node, options: &str) -> Stream {
        let mut connection = primary.connect_with(&[("replication", "database")]);
        let answer = connection.query(&start_command(options));
        assert!(answer.copying, "{answer:?}");
        Stream(connection, Reader::default())
    }

    /// The messages up to one that starts with `last`, each with its position.
    #[track_caller]
    fn through(&mut self, last: &str) -> (Vec<String>, Vec<Lsn>) {
        let (mut lines, mut positions) = (Vec::<String>::new(), Vec::new());
        let deadline = std::time::Instant::now() + PATIENCE;
        while !lines.last().is_some_and(|line| line.starts_with(last)) {
            assert!(std::time::Instant::now() < deadline, "no {last:?} came");
            if let Frame::Data { position, payload } = self.0.next_frame().unwrap() {
                lines.push(self.1.line(&payload));
                positions.push(position);
            }
        }
        (lines, positions)
    }
}

fn start_command(options: &str) -> String {
    format!("START_REPLICATION SLOT pgoutput LOGICAL 0/0 ({options})")
}

#[test]
fn a_table_is_described_before_its_first_change_and_again_only_once_it_is_altered() {
    let (primary, mut connection) = publisher();
    let mut stream = Stream::start(&primary, "proto_version '1', publication_names '\"p\"'");
    connection.sql("INSERT INTO other VALUES (1); INSERT INTO notes VALUES (1, 'a')");
    let (lines, positions) = stream.through("commit");
    assert_eq!(lines, ["begin", NOTES, "I notes N(1,a)", "commit"]);
    assert_eq!(positions[..2], [positions[2], Lsn::ZERO]);
    assert!(positions[2] < positions[3]);

    connection.sql("ALTER TABLE other ADD COLUMN n int");
    connection.sql("DELETE FROM other");
    connection.sql("UPDATE notes SET id = 2");
    assert_eq!(stream.through("commit").0, ["begin", "U notes K(1,null) N(2,a)", "commit"]);
    connection.sql("ALTER TABLE notes ALTER body SET NOT NULL; DELETE FROM notes");
    assert_eq!(stream.through("commit").0, ["begin", NOTES, "D notes K(2,null)", "commit"]);
}

#[test]
fn an_update_across_a_row_filter_is_an_insert_or_a_delete_of_the_listed_columns() {
    let (_primary, mut connection) = publisher();
    connection.sql("ALTER PUBLICATION p SET TABLE notes (id) WHERE (id < 10)");
    connection.sql(
        "INSERT INTO notes VALUES (10, 'a'); UPDATE notes SET id = 1; UPDATE notes SET id = 2;
        UPDATE notes SET id = 20; DELETE FROM notes; TRUNCATE other, notes",
    );
    let described = "relation public.notes d (*id 23)";
    let changes = ["I notes N(1)", "U notes K(1) N(2)", "D notes K(2)"];
    let end = [described, "truncate notes with flags 0", "commit"];
    assert_eq!(lines(&mut connection, PLAIN), [&["begin", described][..], &changes, &end].concat());
}

#[test]
fn publications_that_disagree_on_columns_stop_the_stream_and_leave_the_slot() {
    let (_primary, mut connection) = publisher();
    connection.sql("CREATE PUBLICATION q FOR TABLE notes (id)");
    connection.sql("INSERT INTO notes VALUES (1, 'a')");
    let both =
        peek_query("pgoutput", "proto_version 1 publication_names p,q").replace("peek", "get");
    assert_eq!(connection.sqlstate(&both), "0A000");
    assert_eq!(lines(&mut connection, PLAIN).len(), 4);
}

#[test]
fn a_misspelt_publication_is_refused_and_a_late_one_takes_effect_from_its_creation() {
    let (primary, mut connection) = publisher();
    let options = "proto_version 1 publication_names late";
    assert_eq!(connection.sqlstate(&peek_query("pgoutput", options)), "42704");
    let start = start_command("proto_version '1', publication_names 'p,late'");
    assert_eq!(primary.connect_with(&[("replication", "database")]).sqlstate(&start), "42704");

    primary.insert(1, "before");
    connection.sql("CREATE PUBLICATION late FOR ALL TABLES");
    primary.insert(2, "after");
    assert_eq!(lines(&mut connection, options), ["begin", NOTES, "I notes N(2,after)", "commit"]);
    let warnings = connection.query(&peek_query("pgoutput", options)).notices;
    assert_eq!(warnings.len(), 1);
    assert_contains(&warnings[0], "skipped loading publication \"late\"");
}

#[test]
fn bad_options_are_refused_by_name() {
    let (_primary, mut connection) = publisher();
    for (options, code, words) in [
        ("publication_names p", "22023", "\"proto_version\" missing"),
        ("proto_version 1", "22023", "\"publication_names\" missing"),
        ("proto_version x", "22023", "invalid proto_version"),
        ("proto_version -1", "22023", "out of range"),
        ("proto_version 5 publication_names p", "0A000", "protocol 4 or lower"),
        ("proto_version 1 proto_version 1", "42601", "redundant"),
        ("publication_names p,,q", "42602", "invalid publication_names syntax"),
        ("proto_version 1 publication_names p streaming on", "22023", "need 2 or higher"),
        ("proto_version 2 publication_names p two_phase on", "22023", "need 3 or higher"),
        ("proto_version 3 publication_names p streaming parallel", "22023", "need 4 or higher"),
        ("binary maybe", "42601", "binary requires a Boolean"),
        ("origin elsewhere", "22023", "unrecognized origin value"),
        ("colour red", "22023", "unrecognized pgoutput option: colour"),
    ] {
        let error = connection.query(&peek_query("pgoutput", options)).error.unwrap();
        assert_eq!(error.code, code, "{options}");
        assert_contains(&error.text, words);
    }
    let as_text = peek_query("pgoutput", PLAIN).replace("_binary", "");
    assert_eq!(connection.sqlstate(&as_text), "0A000");
}

#[test]
fn values_come_in_the_readers_time_zone_or_in_binary() {
    let (_primary, mut connection) = publisher();
    connection.sql("ALTER TABLE notes ADD COLUMN at timestamptz");
    connection.sql("INSERT INTO notes VALUES (1, 'a', '2000-01-01 00:00+00')");
    connection.sql("SET TimeZone = 'Asia/Tokyo'");
    assert_eq!(lines(&mut connection, PLAIN)[2], "I notes N(1,a,2000-01-01 09:00:00+09)");
    assert_eq!(
        lines(&mut connection, &format!("{PLAIN} binary true"))[2],
        format!(r"I notes N(binary \x00\x00\x00\x01,binary a,binary {})", r"\x00".repeat(8))
    );
}

#[test]
fn values_come_in_the_forms_that_the_reader_has_set() {
    let (_primary, mut connection) = publisher();
    connection.sql("ALTER TABLE notes ADD i interval, ADD b bytea, ADD f float8");
    connection.sql("INSERT INTO notes VALUES (1, 'a', '1 day 02:00', 'xy', 1.0 / 3)");
    connection.sql("SET IntervalStyle = iso_8601; SET bytea_output = escape");
    connection.sql("SET extra_float_digits = -12");
    assert_eq!(lines(&mut connection, PLAIN)[2], "I notes N(1,a,P1DT2H,xy,0.333)");
}

#[test]
fn messages_come_only_when_asked_for() {
    let (_primary, mut connection) = publisher();
    connection.sql(
        r"SELECT pg_logical_emit_message(true, 'in', 'a'),
            pg_logical_emit_message(false, 'out', '\x00ff'::bytea)",
    );
    assert!(lines(&mut connection, PLAIN).is_empty());
    assert_eq!(
        lines(&mut connection, &format!("{PLAIN} messages on")),
        [r"message 0 out \x00\xff", "begin", "message 1 in a", "commit"]
    );
}

#[test]
fn a_stream_has_its_own_descriptions_and_one_with_nothing_published_is_never_mentioned() {
    let (primary, mut connection) = publisher();
    let mut stream =
        Stream::start(&primary, "proto_version '4', publication_names 'p', streaming 'parallel'");
    connection.sql(&bulk("other", 1));
    primary.insert(1, "a");
    assert_eq!(stream.through("commit").0, ["begin", NOTES, "I notes N(1,a)", "commit"]);

    connection.sql(&format!("BEGIN; SAVEPOINT s; {}", bulk("notes", 100)));
    primary.insert(2, "overtakes");
    let (lines, _) = stream.through("commit");
    assert_eq!(lines[..2], ["first block", NOTES]);
    assert_eq!(lines[lines.len() - 4..], ["begin", NOTES, "I notes N(2,overtakes)", "commit"]);

    connection.sql("ROLLBACK TO s; INSERT INTO notes VALUES (3, 'kept'); COMMIT");
    stream.through("abort savepoint with its time");
    assert_eq!(
        stream.through("stream commit").0,
        ["block", NOTES, "I notes N(3,kept)", "end of block", "stream commit"]
    );
    primary.insert(4, "a");
    assert_eq!(stream.through("commit").0[1], NOTES);
}

#[test]
fn every_prepared_transaction_is_announced_before_its_outcome() {
    let (primary, mut connection) = publisher();
    let mut stream =
        Stream::start(&primary, "proto_version '3', publication_names 'p', streaming, two_phase");
    connection.sql(&format!("BEGIN; {}; PREPARE TRANSACTION 'unpublished'", bulk("other", 1)));
    assert_eq!(stream.through("prepare").0, ["begin prepare unpublished", "prepare unpublished"]);
    connection.sql(&format!("BEGIN; {}; PREPARE TRANSACTION 'large'", bulk("notes", 1)));
    let (lines, _) = stream.through("stream prepare large");
    assert_eq!(lines.iter().filter(|line| line.starts_with("I notes")).count(), 50);
    connection.sql("ROLLBACK PREPARED 'large'");
    connection.sql("COMMIT PREPARED 'unpublished'");
    assert_eq!(
        stream.through("commit").0,
        ["rollback prepared large", "commit prepared unpublished"]
    );
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn pg_recvlogical_receives_each_message() {
    let (primary, mut connection) = publisher();
    primary.insert(1, "a");
    let expected: Vec<u8> = peek(&mut connection, "pgoutput", PLAIN).join(&b'\n');
    let (file, end) = (primary.scratch.path().join("received"), primary.end_of_log().to_string());
    let mut receive = stock("pg_recvlogical", &primary.port, &["-d", "postgres", "-S", "pgoutput"]);
    receive.args(["--start", "--no-loop", "-o", "proto_version=1", "-o", "publication_names=p"]);
    Process::spawn(receive.args(["--endpos", &end, "-f"]).arg(&file)).succeeds();
    assert_eq!(std::fs::read(file).unwrap(), [&expected[..], b"\n"].concat());
}
