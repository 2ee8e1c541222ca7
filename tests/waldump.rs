//! `wakeline waldump`.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::support::*;

const FILL_CHUNKS: &str =
    "INSERT INTO notes SELECT n, repeat('x', 8000) FROM generate_series(100, 399) n";

fn dump(node: &Node, flags: &[&str]) -> Process {
    Process::spawn(&mut node.client("waldump", flags))
}

fn dump_directory(node: &Node, flags: &[&str]) -> Process {
    Process::spawn(wakeline(&["waldump", "-D"]).arg(&node.directory).args(flags))
}

/// A record's kind, or a change's verb and subject, for each line.
fn outline(output: &str) -> Vec<String> {
    let words = |line: &str| {
        let words = line.split_whitespace().skip(1).take_while(|word| !word.contains('='));
        Vec::from_iter(words).join(" ")
    };
    output.lines().map(words).collect()
}

#[test]
fn records_are_chosen_by_position_xid_or_table() {
    let primary = Node::primary();
    primary.sql("CREATE TABLE other (id int UNIQUE)");
    // Neither table is then defined in what is read, and one has left its first space.
    primary.sql("TRUNCATE notes");
    let start = primary.end_of_log();
    primary.sql("INSERT INTO notes VALUES (1, 'a'); INSERT INTO other VALUES (1)");
    let middle = primary.end_of_log().to_string();
    let xid = primary.sql("DELETE FROM notes RETURNING pg_current_xact_id()");
    let from = |start: Lsn, flags: &[&str]| {
        outline(&dump(&primary, &[&["--start", &start.to_string()], flags].concat()).succeeds())
    };
    let first =
        ["Commit", "insert public.notes", "insert public.other", "write public.other_id_key"];
    let second = ["Commit", "delete public.notes"];
    assert_eq!(from(start, &[]), [&first[..], &second].concat());
    assert_eq!(from(start, &["--end", &middle]), first);
    assert_eq!(from(start, &["--limit", "1"]), first);
    assert_eq!(from(start + 1, &[]), second);
    assert_eq!(from(start, &["--xid", &xid]), second);
    assert_eq!(from(start, &["--table", "public.other"]), [first[0], first[2], first[3]]);
    assert_eq!(from(primary.end_of_log(), &[]), [""; 0]);

    assert_contains(&dump(&primary, &["--table", "nots"]).fails_with(1), "has a table nots");
    assert_contains(&dump(&primary, &["--start", "FF/0"]).fails_with(1), "Give a --start from");
    dump(&primary, &["--start", "0/2", "--end", "0/1"]).fails_with(2);
    assert_contains(&dump_directory(&primary, &[]).fails_with(1), "is in use");
}

#[test]
fn a_tables_chunks_come_with_their_fate_and_are_counted() {
    let primary = Node::primary();
    let start = primary.end_of_log().to_string();
    primary.sql(&format!("BEGIN; {FILL_CHUNKS}; ROLLBACK"));
    primary.sql("CREATE TABLE other (id int)");
    let mut lines = outline(&dump(&primary, &["-s", &start, "-t", "notes"]).succeeds());
    let inserts = lines.extract_if(.., |line| line == "insert public.notes").count();
    assert_eq!(lines, ["Chunk", "Chunk", "Abort"]);
    let statistics = dump(&primary, &["--stats"]).succeeds().replace(' ', "");
    assert_contains(&statistics, "\nChunk|2|");
    assert_contains(&statistics, &format!("\npublic.notes|{inserts}|"));
}

#[test]
fn following_goes_on_through_a_promotion_and_no_commit_waits_for_it() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    let mut follower = dump(&standby, &["--follow"]);
    follower.wait_for_stderr("Following");
    primary.insert(1, "before");
    follower.wait_for_stdout("key=80000001");
    standby.take_over_from(&mut primary);
    standby.insert(2, "after");
    follower.wait_for_stdout("key=80000002");
    standby.set("synchronous_standby_names", "*");
    standby.wait_for_sender("wakeline waldump", "sync_state", "async");
    follower.signal(Signal::INT);
    assert_eq!(follower.succeeds().matches(" insert ").count(), 2);
}

#[test]
fn a_directory_reads_as_its_server_did_and_damage_is_named() {
    let mut primary = Node::primary();
    primary.write_log(2 * MB);
    primary.sql("CHECKPOINT");
    primary.sql("CREATE ROLE r PASSWORD 'secret'; CREATE TABLE \"a\x1b[2J\nb\" (id int)");
    let victim = primary.end_of_log();
    (1..=3).for_each(|id| primary.insert(id, "row"));
    let served = dump(&primary, &[]).succeeds();
    assert_contains(&served, "create table public.\"a\\u{1b}[2J\\nb\"\n");
    assert!(!served.contains("SCRAM"));
    primary.kill();
    assert!(dump_directory(&primary, &[]).succeeds().starts_with(&served));

    let file = fs::File::options().write(true).open(primary.segment_file(1, victim)).unwrap();
    file.write_all_at(b"harm", victim.0 % MB).unwrap();
    let mut damaged = dump_directory(&primary, &[]);
    assert_contains(&damaged.fails_with(4), &format!("damaged in the record at {victim}"));
    assert_contains(&damaged.stdout(), "create role r");
}

#[test]
fn the_first_formats_log_is_shown_across_its_fork() {
    let output = dump_directory(&crate::compatibility::format_1(), &[]).succeeds();
    for wanted in ["gid=\"waiting\"", "update shop.orders", "message prefix=\"audit\""] {
        assert_contains(&output, wanted);
    }
}
