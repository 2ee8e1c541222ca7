//! `wakeline stream`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use serde_json::Value;

use crate::support::*;

const SLOT: &[&str] = &["--slot", "feed", "--create-slot"];

/// Returns once the slot exists.
fn start_stream(node: &Node) -> Process {
    let mut stream = Process::spawn(&mut node.client("stream", SLOT));
    stream.wait_for_stderr("Streaming");
    stream
}

/// Runs a stream to the present end of the log, and returns what it printed.
fn drain(primary: &Node) -> String {
    let end = primary.end_of_log().to_string();
    Process::spawn(primary.client("stream", SLOT).args(["--endpos", &end])).succeeds()
}

/// Each line's `op`, or for an insert the new row's id.
fn outline(output: &str) -> String {
    let word = |line: Value| match line["op"].as_str().unwrap() {
        "insert" => line["new"]["id"].to_string(),
        op => op.to_owned(),
    };
    let words: Vec<_> = output.lines().map(|line| word(line.parse().unwrap())).collect();
    words.join(" ")
}

fn insert_many(node: &Node, rows: u32) {
    node.sql(&format!(
        "INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series(1, {rows}) g"
    ));
}

#[test]
fn values_keep_their_types_and_every_digit() {
    let primary = Node::primary();
    primary.sql(
        "CREATE TABLE kinds (id bigint PRIMARY KEY, flag bool, amount numeric, label text, \
         raw bytea, at timestamptz)",
    );
    assert_eq!(drain(&primary), "");
    primary.sql(
        r#"INSERT INTO kinds VALUES (9223372036854775807, true, 123456789012345678901234567890.10,
           E'"é"\n', '\x00ff', '2024-02-29 12:00:00.5+01');
           UPDATE kinds SET id = 2, flag = NULL, amount = -1, label = '', raw = NULL, at = NULL;
           DELETE FROM kinds; TRUNCATE kinds"#,
    );
    let output = drain(&primary);
    assert_eq!(outline(&output), "begin 9223372036854775807 update delete truncate commit");
    for wanted in [
        r#""flag":true,"amount":123456789012345678901234567890.10,"label":"\"é\"\n","#,
        r#""raw":"\\x00ff","at":"2024-02-29T11:00:00.5Z"}"#,
        r#""old":{"id":9223372036854775807},"new":{"id":2,"flag":null,"amount":-1,"label":"","#,
        r#""table":"kinds","old":{"id":2}}"#,
        r#""tables":[{"schema":"public","table":"kinds"}]"#,
    ] {
        assert_contains(&output, wanted);
    }
}

#[test]
fn an_end_position_splits_the_stream_between_runs() {
    let primary = Node::primary();
    drain(&primary);
    primary.insert(1, "a");
    let middle = primary.end_of_log().to_string();
    primary.insert(2, "b");
    let first =
        Process::spawn(primary.client("stream", SLOT).args(["--endpos", &middle])).succeeds();
    assert_eq!(outline(&first), "begin 1 commit");
    assert_eq!(outline(&drain(&primary)), "begin 2 commit");
    assert_eq!(drain(&primary), "");
}

#[test]
fn a_signal_ends_it_after_a_last_acknowledgement() {
    let primary = Node::primary();
    let mut stream = start_stream(&primary);
    primary.insert(1, "a");
    stream.wait_for_stdout("commit");
    stream.signal(Signal::TERM);
    stream.succeeds();
    primary.insert(2, "b");
    assert_eq!(outline(&drain(&primary)), "begin 2 commit");
}

#[test]
fn it_outlives_crashes_of_its_server_without_a_gap_or_a_repeat() {
    let primary = Node::primary();
    let mut standby = primary.standby();
    let mut stream = start_stream(&standby);
    for id in 1..=3 {
        primary.insert(id, "a");
        stream.wait_for_stdout(&format!("\"id\":{id}"));
        standby.kill();
        standby.start();
    }
    primary.insert(4, "a");
    wait_until("the last commit", || stream.stdout().matches("\"commit\"").count() >= 4);
    assert_eq!(
        outline(&stream.stdout()),
        "begin 1 commit begin 2 commit begin 3 commit begin 4 commit"
    );
}

#[test]
fn a_crash_in_the_middle_of_a_transaction_repeats_none_of_its_lines() {
    const ROWS: u32 = 30_000;
    let mut primary = Node::primary();
    drain(&primary);
    insert_many(&primary, ROWS);
    let end = primary.end_of_log().to_string();
    let (mut stream, pipe) =
        Process::spawn_piped(primary.client("stream", SLOT).args(["--endpos", &end]));
    let mut lines = BufReader::new(pipe).lines().map(Result::unwrap);
    // The rest is far more than pipes and sockets hold, so the server dies before it is all sent.
    let mut output: Vec<_> = lines.by_ref().take(100).collect();
    primary.kill();
    primary.start();
    output.extend(lines);
    stream.succeeds();
    let ids: Vec<_> = (1..=ROWS).map(|id| id.to_string()).collect();
    assert!(outline(&output.join("\n")) == format!("begin {} commit", ids.join(" ")));
}

#[test]
fn what_could_not_be_written_is_not_acknowledged() {
    let primary = Node::primary();
    let (mut stream, pipe) = Process::spawn_piped(&mut primary.client("stream", SLOT));
    stream.wait_for_stderr("Streaming");
    drop(pipe);
    primary.insert(1, "a");
    stream.fails_with(141);
    assert_eq!(outline(&drain(&primary)), "begin 1 commit");
}

#[test]
fn a_signal_ends_it_even_when_nobody_reads_its_output() {
    let primary = Node::primary();
    let (mut stream, pipe) = Process::spawn_piped(&mut primary.client("stream", SLOT));
    stream.wait_for_stderr("Streaming");
    insert_many(&primary, 2000);
    let mut pipe = BufReader::new(pipe);
    pipe.read_line(&mut String::new()).unwrap();
    stream.signal(Signal::TERM);
    stream.wait();
    assert_eq!(drain(&primary).lines().count(), 2002);
}

#[test]
fn a_slot_that_vanished_is_an_error_and_is_not_made_again() {
    let mut primary = Node::primary();
    let mut stream = start_stream(&primary);
    stream.signal(Signal::STOP);
    primary.kill();
    primary.start();
    primary.sql("SELECT pg_drop_replication_slot('feed')");
    stream.signal(Signal::CONT);
    assert_contains(&stream.fails_with(1), "42704");
    assert_eq!(primary.slot("feed", "count(*)"), "0");
}

#[test]
fn errors_that_waiting_cannot_mend_end_it() {
    let primary = Node::primary();
    let elsewhere = format!("{} dbname=absent", primary.port.conninfo());
    for (mut command, code) in [
        (primary.client("stream", &["--slot", "absent"]), "42704"),
        (primary.client("stream", &["--slot", "Bad Name", "--create-slot"]), "42602"),
        (wakeline(&["stream", "-d", &elsewhere, "--slot", "s", "--create-slot"]), "3D000"),
    ] {
        assert_contains(&Process::spawn(&mut command).fails_with(1), code);
    }
}

fn last_token(output: &str) -> String {
    let line: Value = output.lines().last().unwrap().parse().unwrap();
    line["resume"].as_str().unwrap().to_owned()
}

#[test]
fn the_last_token_resumes_and_an_older_one_is_a_gap() {
    let primary = Node::primary();
    drain(&primary);
    primary.insert(1, "a");
    primary.sql("CREATE TABLE unprinted (id int)");
    let token = last_token(&drain(&primary));
    primary.insert(2, "b");
    let end = primary.end_of_log().to_string();
    let resume = || {
        Process::spawn(primary.client("stream", SLOT).args(["--resume", &token, "--endpos", &end]))
    };
    assert_eq!(outline(&resume().succeeds()), "begin 2 commit");
    assert_contains(&resume().fails_with(1), "55000");
}

#[test]
fn it_leaves_a_server_that_has_frozen() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    let mut stream =
        stream_from(&format!("{}?connect_timeout=2", all_hosts(&[&primary, &standby])));
    primary.insert(1, "a");
    stream.wait_for_stdout("commit");
    standby.catch_up_with(&primary);
    primary.process().signal(Signal::STOP);
    Process::spawn(&mut standby.client("promote", &[])).succeeds();
    standby.insert(2, "b");
    wait_until("the second commit", || stream.stdout().matches("\"commit\"").count() == 2);
    assert_eq!(outline(&stream.stdout()), "begin 1 commit begin 2 commit");
}

#[test]
fn it_stops_when_a_failover_takes_back_what_it_printed() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    let mut stream = stream_from(&all_hosts(&[&primary, &standby]));
    standby.catch_up_with(&primary);
    standby.stop();
    primary.insert(1, "lost");
    stream.wait_for_stdout("commit");
    primary.kill();
    standby.start();
    Process::spawn(&mut standby.client("promote", &[])).succeeds();
    assert_contains(&stream.fails_with(1), "55000");
}

/// A stream whose standard output is read by the test, and which is killed when dropped.
struct Piped(Child);

impl Drop for Piped {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

impl Piped {
    fn start(node: &Node, flags: &[&str], writer: OwnedFd) -> Piped {
        let mut command = node.client("stream", SLOT);
        Piped(command.args(flags).stdout(writer).stderr(Stdio::null()).spawn().unwrap())
    }

    fn status(&mut self) -> Option<i32> {
        eventually("the stream to end", || self.0.try_wait().unwrap().ok_or(())).code()
    }
}

/// The reading and the writing end of a pipe, and of a socket.
fn channels() -> [(File, OwnedFd); 2] {
    let (pipe, socket) = (std::io::pipe().unwrap(), UnixStream::pair().unwrap());
    let ends: [(OwnedFd, OwnedFd); 2] =
        [(pipe.0.into(), pipe.1.into()), (socket.0.into(), socket.1.into())];
    ends.map(|(reader, writer)| (reader.into(), writer))
}

/// Takes the three lines of one transaction, and not a byte more.
fn take_transaction(reader: &mut File) -> String {
    let mut lines = BufReader::with_capacity(1, reader).lines().map(Result::unwrap);
    outline(&lines.by_ref().take(3).collect::<Vec<_>>().join("\n"))
}

fn wait_for_unread_lines(reader: &File) {
    wait_until("lines to read", || rustix::io::ioctl_fionread(reader).unwrap() > 0);
}

fn wait_for_acknowledgement(primary: &Node, end: Lsn) {
    primary.wait_for_slot("feed", &format!("confirmed_flush_lsn >= '{end}'"), "t");
}

/// Inserts a row, and returns where its commit ends.
fn commit(primary: &Node, id: u32) -> Lsn {
    let query = "SELECT max(lsn) FROM pg_logical_slot_peek_changes('witness', NULL, NULL)";
    primary.insert(id, "a");
    primary.sql(query).parse().unwrap()
}

#[test]
fn lines_that_a_dead_reader_had_not_taken_come_again() {
    for (mut reader, writer) in channels() {
        let mut primary = Node::primary();
        primary.create_slot("witness");
        drain(&primary);
        let mut stream = Piped::start(&primary, &[], writer);
        let first = commit(&primary, 1);
        assert_eq!(take_transaction(&mut reader), "begin 1 commit");
        wait_for_acknowledgement(&primary, first);
        // This saves the slot's position before the crash below.
        primary.sql("CHECKPOINT");
        primary.insert(2, "unread");
        wait_for_unread_lines(&reader);
        // Going on from a line after a lost connection does not acknowledge it either.
        primary.kill();
        primary.start();
        primary.wait_for_slot("feed", "active", "t");
        drop(reader);
        assert_eq!(stream.status(), Some(141));
        assert_eq!(outline(&drain(&primary)), "begin 2 commit");
    }
}

#[test]
fn at_its_end_position_it_waits_for_the_reader_to_take_the_last_lines() {
    let primary = Node::primary();
    drain(&primary);
    for ((dying, first_writer), (mut reader, second_writer)) in
        channels().into_iter().zip(channels())
    {
        primary.sql("DELETE FROM notes");
        drain(&primary);
        primary.insert(1, "a");
        let end = primary.end_of_log().to_string();
        let mut stream = Piped::start(&primary, &["--endpos", &end], first_writer);
        wait_for_unread_lines(&dying);
        drop(dying);
        assert_eq!(stream.status(), Some(141));

        let mut stream = Piped::start(&primary, &["--endpos", &end], second_writer);
        wait_for_unread_lines(&reader);
        let mut output = String::new();
        reader.read_to_string(&mut output).unwrap();
        assert_eq!((outline(&output), stream.status()), ("begin 1 commit".into(), Some(0)));
        assert_eq!(drain(&primary), "");
    }
}

#[test]
fn a_signal_does_not_acknowledge_what_is_still_in_the_pipe() {
    let primary = Node::primary();
    let (mut stream, pipe) = Process::spawn_piped(&mut primary.client("stream", SLOT));
    stream.wait_for_stderr("Streaming");
    primary.insert(1, "a");
    let pipe = File::from(OwnedFd::from(pipe));
    wait_for_unread_lines(&pipe);
    stream.signal(Signal::TERM);
    stream.succeeds();
    assert_contains(&stream.stderr(), "the next run prints them again");
    assert_eq!(outline(&drain(&primary)), "begin 1 commit");
}

#[test]
fn a_token_that_a_lagging_standby_has_accepted_is_refused_when_the_fork_arrives() {
    let mut old = Node::primary();
    let new = old.standby();
    let lagging = old.standby();
    drain(&old);
    for standby in [&new, &lagging] {
        standby.catch_up_with(&old);
    }
    lagging.detach();
    new.detach();
    old.insert(1, "lost with the old primary");
    let token = last_token(&drain(&old));
    old.kill();
    new.promote();
    drain(&new);

    // Naming a logical slot keeps the standby from streaming, but lets it lease the consumer's.
    new.create_slot("obstacle");
    lagging.set("primary_slot_name", "obstacle");
    lagging.set("primary_conninfo", &new.port.conninfo());
    let mut stream = Process::spawn(lagging.client("stream", SLOT).args(["--resume", &token]));
    stream.wait_for_stderr("Streaming");
    lagging.set("primary_slot_name", "lagging");
    assert_contains(&stream.fails_with(1), "is on a lost branch");
}
