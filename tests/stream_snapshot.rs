//! `wakeline stream --snapshot`: the rows, and then the changes, with no gap and no overlap.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::Value;

use crate::support::*;

const ROWS: u64 = 10_000;

fn fill(primary: &Node) {
    primary.sql(&format!(
        "INSERT INTO notes SELECT g, repeat('x', 200) FROM generate_series(1, {ROWS}) g"
    ));
}

fn stream(node: &Node, flags: &[&str]) -> Command {
    let mut command = node.client("stream", &["--slot", "feed", "--create-slot", "--snapshot"]);
    command.args(flags);
    command
}

/// Kills a stream at its third token within the snapshot. Returns the lines so far, and that token.
fn interrupt(command: &mut Command) -> (String, String) {
    let (_stream, pipe) = Process::spawn_piped(command);
    let (mut output, mut tokens) = (String::new(), 0);
    for line in BufReader::new(pipe).lines().map(Result::unwrap) {
        output.extend([&line, "\n"]);
        tokens += usize::from(line.contains("snapshot_progress"));
        if tokens == 3 {
            let line: Value = line.parse().unwrap();
            return (output, line["resume"].as_str().unwrap().to_owned());
        }
    }
    panic!("the stream ended early");
}

fn finish(node: &Node, primary: &Node, flags: &[&str]) -> Process {
    Process::spawn(stream(node, flags).args(["--endpos", &primary.end_of_log().to_string()]))
}

/// Applies `output` to an empty `notes`, where any line that is repeated or out of place fails.
#[track_caller]
fn assert_rebuilds(output: &str, primary: &Node) {
    let (mut rows, mut ended) = (BTreeMap::new(), false);
    assert_eq!(output.matches("snapshot_begin").count(), 1);
    for line in output.lines().map(|line| line.parse::<Value>().unwrap()) {
        let op = line["op"].as_str().unwrap();
        ended |= op == "snapshot_end";
        if line["table"] != "notes" {
            continue;
        }
        assert_eq!(op == "read", !ended, "{line}");
        let [old, new] = ["old", "new"].map(|row| line[row]["id"].as_u64());
        if matches!(op, "update" | "delete") {
            assert!(rows.remove(&old.or(new).unwrap()).is_some(), "no row for {line}");
        }
        if let Some(id) = new {
            let body = line["new"]["body"].as_str().unwrap().to_owned();
            assert!(rows.insert(id, body).is_none(), "a second row for {line}");
        }
    }
    let rebuilt: Vec<_> = rows.iter().map(|(id, body)| format!("{id}|{body}")).collect();
    assert!(rebuilt.join("\n") == primary.sql("SELECT id, body FROM notes ORDER BY id"));
}

/// Ends the writers even if the test fails.
struct Stopper<'a>(&'a AtomicBool);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[test]
fn a_file_gets_each_row_and_change_once_through_kills_under_load() {
    let primary = Node::primary();
    fill(&primary);
    let standby = primary.standby();
    let path = primary.scratch.path().join("changes.jsonl");
    let flags = ["--output", path.to_str().unwrap()];
    let (stopping, mut writer) = (AtomicBool::new(false), primary.connect());
    let mut kills_within = 0;
    thread::scope(|scope| {
        let _stopper = Stopper(&stopping);
        scope.spawn(|| {
            for fresh in (ROWS + 1..).step_by(2).take_while(|_| !stopping.load(Ordering::SeqCst)) {
                let [a, b, c] = [(); 3].map(|()| fastrand::u64(1..=ROWS));
                writer.sql(&format!(
                    "UPDATE notes SET body = 'u{fresh}' WHERE id = {a};
                     DELETE FROM notes WHERE id = {b};
                     UPDATE notes SET id = {fresh} WHERE id = {c};
                     INSERT INTO notes VALUES ({fresh} + 1, 'new')"
                ));
            }
        });
        let mut kills_after = 0;
        for node in [&primary, &standby].into_iter().cycle() {
            let length = || fs::metadata(&path).map_or(0, |file| file.len());
            let ended = || fs::read_to_string(&path).unwrap().contains("snapshot_end");
            let goal = length() + if kills_after > 0 { 2000 } else { fastrand::u64(..200_000) + 1 };
            let mut running = Process::spawn(&mut stream(node, &flags));
            running.wait_for_stderr("Streaming");
            wait_until("the file to grow", || length() >= goal);
            drop(running);
            *(if ended() { &mut kills_after } else { &mut kills_within }) += 1;
            primary.sql("VACUUM");
            if kills_after == 5 {
                break;
            }
        }
    });
    assert!(kills_within > 0);
    finish(&primary, &primary, &flags).succeeds();
    assert_rebuilds(&fs::read_to_string(&path).unwrap(), &primary);
    primary.wait_for_slot("feed", "xmin IS NULL", "t");
}

#[test]
fn it_resumes_in_mid_table_after_clean_up_a_crash_and_a_failover() {
    let mut primary = Node::primary();
    fill(&primary);
    let standby = primary.standby();
    let (first, token) = interrupt(&mut stream(&standby, &[]));
    primary.wait_for_slot("feed", "active, xmin IS NULL", "f|f");

    primary.sql("UPDATE notes SET body = 'second' WHERE id % 2 = 0");
    primary.sql("VACUUM");
    primary.kill();
    primary.start();
    primary.sql("VACUUM");
    let (second, token) = interrupt(&mut stream(&primary, &["--resume", &token]));

    primary.sql("DELETE FROM notes WHERE id % 3 = 0");
    standby.take_over_from(&mut primary);
    standby.sql("ALTER TABLE notes ALTER id TYPE bigint");
    standby.sql("VACUUM");
    let rest = finish(&standby, &standby, &["--resume", &token]).succeeds();
    assert_rebuilds(&[first, second, rest].concat(), &standby);
    assert_eq!(standby.slot("feed", "xmin IS NULL"), "t");
}

#[test]
fn one_run_carries_it_across_a_switchover_and_a_restart() {
    let mut primary = Node::primary();
    // Far more than pipes and sockets hold, so each server stops before it has sent them all.
    primary.sql("INSERT INTO notes SELECT g, repeat('x', 8000) FROM generate_series(1, 4000) g");
    let mut standby = primary.standby();
    let hosts = all_hosts(&[&primary, &standby]);
    let flags = ["stream", "-d", &hosts, "-S", "feed", "--create-slot", "--snapshot"];
    let (running, pipe) = Process::spawn_piped(&mut wakeline(&flags));
    let mut lines = BufReader::new(pipe).lines().map(Result::unwrap);
    let mut output: Vec<_> = lines.by_ref().take(100).collect();

    Process::spawn(&mut wakeline(&["switchover", "-d", &hosts])).succeeds();
    primary.kill();
    standby.sql("DELETE FROM notes WHERE id % 2 = 0");
    standby.sql("VACUUM");
    while running.stderr().matches("Streaming").count() < 2 {
        output.extend(lines.next());
    }
    standby.kill();
    standby.start();
    standby.insert(0, "last");
    output.extend(lines.by_ref().take_while(|line| !line.contains("\"last\"")));
    standby.sql("DELETE FROM notes WHERE id = 0");
    assert_rebuilds(&output.join("\n"), &standby);
}

#[test]
fn one_begun_after_a_failover_resumes_on_a_slot_from_before_it() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    primary.create_slot("feed");
    standby.take_over_from(&mut primary);
    fill(&standby);
    let (first, token) = interrupt(&mut stream(&standby, &[]));
    standby.insert(0, "later");
    let rest = finish(&standby, &standby, &["--resume", &token]).succeeds();
    assert_rebuilds(&(first + &rest), &standby);
}

#[test]
fn an_abandoned_one_lets_its_rows_go_and_then_cannot_be_resumed() {
    let primary = Node::primary();
    fill(&primary);
    let (_, token) = interrupt(&mut stream(&primary, &[]));
    primary.sql("UPDATE notes SET body = 'second'");
    primary.set("idle_snapshot_timeout", "1s");
    primary.wait_for_slot("feed", "xmin IS NULL, invalidation_reason IS NULL", "t|t");
    primary.sql("VACUUM");
    assert_contains(&finish(&primary, &primary, &["--resume", &token]).fails_with(1), "72000");
    assert_rebuilds(&finish(&primary, &primary, &[]).succeeds(), &primary);
}

#[test]
fn a_token_that_would_skip_rows_is_refused_and_leaving_it_out_is_warned_of() {
    let primary = Node::primary();
    primary.sql("CREATE TABLE other (id int)");
    fill(&primary);
    let (_, token) = interrupt(&mut stream(&primary, &["-t", "notes"]));
    let refusal = |token| finish(&primary, &primary, &["--resume", token]).fails_with(1);
    assert_contains(&refusal(&token), "begun with other tables");
    assert_contains(&refusal(&token[..token.len() - 2]), "damaged");
    let mut plain = Process::spawn(&mut primary.client("stream", &["--slot", "feed"]));
    plain.wait_for_stderr("was not finished");
    primary.insert(0, "moves the slot on");
    primary.wait_for_slot("feed", "xmin IS NULL", "t");
}

#[test]
fn it_has_nothing_that_a_failover_could_take_back() {
    let primary = Node::primary();
    let standby = primary.standby_named("spare");
    primary.create_slot("feed");
    primary.set("synchronous_standby_names", "spare");
    standby.detach();
    primary.sql("SET synchronous_commit = local; INSERT INTO notes VALUES (1, 'unreleased')");
    let mut waiting = finish(&primary, &primary, &[]);
    primary.wait_for_waiters("WaitForStandbyConfirmation", 1);
    assert_eq!(waiting.stdout(), "");
    standby.attach_as(&primary, "spare");
    assert_rebuilds(&waiting.succeeds(), &primary);
}

#[test]
fn what_the_snapshot_had_is_not_sent_again_by_its_slot() {
    let primary = Node::primary();
    primary.create_slot("feed");
    primary.sql(
        "CREATE TABLE keyless (n serial, v text); INSERT INTO keyless (v) VALUES ('a'), ('a')",
    );
    let mut open = primary.connect();
    open.sql(
        "BEGIN; INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series(1, 2000) g",
    );
    let output = finish(&primary, &primary, &["--include", "schema,sequences"]).succeeds();
    let op = |line: &str| line.parse::<Value>().unwrap()["op"].as_str().unwrap().to_owned();
    let mut ops: Vec<_> = output.lines().map(op).collect();
    ops.sort();
    assert_eq!(ops.join(" "), "create create read read sequence snapshot_begin snapshot_end");

    open.sql("COMMIT");
    let flags = ["--slot", "feed", "--endpos", &primary.end_of_log().to_string()];
    let changes = Process::spawn(&mut primary.client("stream", &flags)).succeeds();
    assert_eq!((changes.lines().count(), changes.contains("keyless")), (2002, false));
}
