//! What a new user does first.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, kill_process};

use crate::support::*;

#[test]
fn four_commands_stream_an_insert_from_a_standby() {
    let (mut primary, mut standby) = (Node::vacant(), Node::vacant());
    // In the worst order: each is started before the server that it needs.
    let mut stream =
        Process::spawn(&mut standby.client("stream", &["--slot", "s", "--create-slot"]));
    standby.launch(&["--follow", &primary.port.conninfo()]);
    primary.launch(&[]);
    stream.wait_for_stderr("Streaming");

    let sql = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'hello')";
    let tags = Process::spawn(&mut wakeline(&["sql", "-p", &primary.port.to_string(), "-c", sql]))
        .succeeds();
    assert_eq!(tags, "CREATE TABLE\nINSERT 0 1\n");
    stream.wait_for_stdout(r#""schema":"public","table":"t","new":{"id":1,"v":"hello"}}"#);

    stream.signal(Signal::INT);
    stream.succeeds();
    for node in [&mut standby, &mut primary] {
        node.process().signal(Signal::INT);
        node.process().succeeds();
    }
}

fn demo(temporary: &Path, flags: &[&str]) -> Process {
    Process::spawn(wakeline(&["demo"]).args(flags).env("TMPDIR", temporary))
}

/// The numbers that follow `label` in the demo's narration.
fn numbers_after<'a>(output: &'a str, label: &'a str) -> impl Iterator<Item = &'a str> {
    let rests = output.split(label).skip(1);
    rests.map(|rest| rest.split(|next: char| !next.is_ascii_digit()).next().unwrap())
}

fn assert_nothing_is_left(temporary: &Path, output: &str) {
    assert_eq!(fs::read_dir(temporary).unwrap().count(), 0);
    for port in numbers_after(output, "on port ") {
        let arguments = ["sql", "-p", port, "--wait", "0", "-c", "SELECT 1"];
        Process::spawn(&mut wakeline(&arguments)).fails_with(3);
    }
}

#[test]
fn the_demo_survives_its_failover_and_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let output = demo(temporary.path(), &[]).succeeds();
    for wanted in [r#""op":"insert""#, r#""op":"update""#, r#""op":"delete""#, r#":"compass""#] {
        assert_contains(&output, wanted);
    }
    assert_contains(&output, "the other two have elected");
    assert_contains(&output, " 0 lost, 0 repeated.");
    assert_nothing_is_left(temporary.path(), &output);
}

#[test]
fn an_interrupted_demo_cleans_up_too() {
    let temporary = tempfile::tempdir().unwrap();
    let mut demo = demo(temporary.path(), &[]);
    demo.wait_for_stdout("Starting a standby");
    demo.signal(Signal::INT);
    assert!(matches!(demo.wait(), Some(130 | 0)), "it is interrupted, unless it won the race");
    assert_nothing_is_left(temporary.path(), &demo.stdout());
}

#[test]
fn a_kept_demo_leaves_servers_that_answer() {
    let temporary = tempfile::tempdir().unwrap();
    let output = demo(temporary.path(), &["--keep"]).succeeds();
    let ask = |port| {
        let query = "SELECT pg_is_in_recovery(), count(*) FROM orders";
        wakeline(&["sql", "-p", port, "-At", "-c", query]).output().unwrap().stdout
    };
    let answers: Vec<u8> = numbers_after(&output, "sql -p ").flat_map(ask).collect();
    for pid in output.split_once("kill ").unwrap().1.split_whitespace().take(3) {
        kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    }
    assert_eq!(String::from_utf8_lossy(&answers), "f|2\nt|2\n");
}
