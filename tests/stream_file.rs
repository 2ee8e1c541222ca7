//! `wakeline stream --output`: what it makes of the file that it finds.

use std::fs;
use std::path::Path;

use crate::support::*;

fn start(node: &Node, path: &Path, flags: &[&str]) -> Process {
    let mut command = node.client("stream", &["--slot", "feed", "--create-slot", "--output"]);
    Process::spawn(command.arg(path).args(flags))
}

fn drain(node: &Node, path: &Path) -> Process {
    start(node, path, &["--endpos", &node.end_of_log().to_string()])
}

#[test]
fn a_torn_end_is_cut_off_and_written_again() {
    let primary = Node::primary();
    let path = primary.scratch.path().join("out");
    drain(&primary, &path).succeeds();
    let anchored = fs::read(&path).unwrap().len();
    // A slot that has had no acknowledgement, as after a crash.
    let copy = |to| primary.sql(&format!("SELECT pg_copy_logical_replication_slot({to})"));
    copy("'feed', 'before'");
    (1..=2).for_each(|id| primary.insert(id, "a"));
    drain(&primary, &path).succeeds();
    let whole = fs::read_to_string(&path).unwrap();
    assert_eq!(whole.matches("insert").count(), 2);

    for length in (anchored..whole.len()).step_by(97).chain([whole.len() - 1, whole.len()]) {
        primary.wait_for_slot("feed", "active", "f");
        primary.sql("SELECT pg_drop_replication_slot('feed')");
        copy("'before', 'feed'");
        fs::write(&path, &whole[..length]).unwrap();
        drain(&primary, &path).succeeds();
        assert_eq!(fs::read_to_string(&path).unwrap(), whole);
    }
}

#[test]
fn a_file_that_has_lost_what_was_acknowledged_is_a_gap() {
    let primary = Node::primary();
    let path = primary.scratch.path().join("out");
    drain(&primary, &path).succeeds();
    primary.insert(1, "a");
    drain(&primary, &path).succeeds();
    let whole = fs::read(&path).unwrap();
    let damaged = &whole[..whole.len() - 5];
    fs::write(&path, damaged).unwrap();
    assert_contains(&drain(&primary, &path).fails_with(1), "beyond the resume token");
    assert_eq!(fs::read(&path).unwrap(), damaged, "what cannot be fetched again stays");
}

#[test]
fn a_second_writer_is_refused_until_the_first_is_gone() {
    let primary = Node::primary();
    let path = primary.scratch.path().join("out");
    let mut first = start(&primary, &path, &[]);
    first.wait_for_stderr("Streaming");
    assert_contains(&drain(&primary, &path).fails_with(1), "another process is writing");
    primary.insert(1, "a");
    drop(first);
    drain(&primary, &path).succeeds();
    assert_eq!(fs::read_to_string(&path).unwrap().matches("insert").count(), 1);
}

#[test]
fn a_file_of_anything_else_is_refused_and_left_alone() {
    let (primary, stranger) = (Node::primary(), Node::primary());
    let path = primary.scratch.path().join("out");
    drain(&primary, &path).succeeds();
    let before = fs::read(&path).unwrap();
    assert_contains(&drain(&stranger, &path).fails_with(1), "another cluster");
    assert_contains(&start(&primary, &path, &["--snapshot"]).fails_with(1), "without a snapshot");
    let elsewhere = ["stream", "-d", "shop", "-p", &primary.port.to_string(), "-S", "feed", "-o"];
    assert_contains(&Process::spawn(wakeline(&elsewhere).arg(&path)).fails_with(1), "\"postgres\"");
    assert_eq!(fs::read(&path).unwrap(), before);

    fs::write(&path, "my notes\n").unwrap();
    assert_contains(&drain(&primary, &path).fails_with(1), "not the output of wakeline stream");
    assert_eq!(fs::read(&path).unwrap(), b"my notes\n");
    assert_contains(&drain(&primary, primary.scratch.path()).fails_with(1), "not a regular file");
}

#[test]
fn the_same_command_outlives_a_table_but_none_can_join_its_snapshot() {
    let primary = Node::primary();
    let path = primary.scratch.path().join("out");
    let run = |flags: &[&str]| {
        let end = primary.end_of_log().to_string();
        start(&primary, &path, &[flags, &["--snapshot", "-t", "brief", "--endpos", &end]].concat())
    };
    primary.sql("CREATE TABLE brief (id int)");
    run(&[]).succeeds();
    assert_contains(&run(&["-t", "notes"]).fails_with(1), "a snapshot of brief only");
    primary.sql("INSERT INTO brief VALUES (1); DROP TABLE brief");
    for _ in 0..2 {
        run(&[]).succeeds();
    }
    assert_eq!(fs::read_to_string(&path).unwrap().matches("insert").count(), 1);
}
