//! Scripts: each unindented line is a query, and the indented lines under it are its answer.
//!
//! The answers in `scripts/common` are PostgreSQL 18's. Those in `scripts/own` are where we differ.
//! With `ORACLE_PORT` set, the common scripts run against the PostgreSQL on that local port. With
//! `REWRITE` set, the answers are written to the files rather than compared.

use std::path::Path;

use crate::harness::{Node, Transcript};
use crate::oracle::Oracle;

const INDENT: &str = "    ";

fn run_script(path: &Path, mut answer: impl FnMut(&str) -> Transcript) -> Vec<String> {
    let script = std::fs::read_to_string(path).unwrap();
    let (mut rewritten, mut mismatches) = (String::new(), Vec::new());
    let mut lines = script.lines().enumerate().peekable();
    while let Some((index, line)) = lines.next() {
        rewritten.extend([line, "\n"]);
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let expected = std::iter::from_fn(|| lines.next_if(|(_, line)| line.starts_with(INDENT)));
        let expected: Vec<_> = expected.map(|(_, line)| &line[INDENT.len()..]).collect();
        let Transcript { lines: actual, error, .. } = answer(line);
        rewritten.extend(actual.iter().flat_map(|line| [INDENT, line, "\n"]));
        if actual != expected {
            let (place, error) = (path.display(), error.map(|error| error.to_string()));
            mismatches.push(format!(
                "{place}:{}: {line}\n  expected {expected:?}\n  but got  {actual:?} {}",
                index + 1,
                error.unwrap_or_default(),
            ));
        }
    }
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(path, rewritten).unwrap();
        mismatches.clear();
    }
    mismatches
}

fn run_directory(name: &str, oracle_port: Option<u16>) {
    let mut mismatches = Vec::new();
    for entry in Path::new("tests/scripts").join(name).read_dir().unwrap() {
        let path = entry.unwrap().path();
        mismatches.extend(if let Some(port) = oracle_port {
            let mut oracle = Oracle::fresh(port);
            run_script(&path, |query| oracle.transcript(query))
        } else {
            let node = Node::start();
            let mut client = node.connect();
            run_script(&path, |query| client.transcript(query))
        });
    }
    assert!(mismatches.is_empty(), "\n{}", mismatches.join("\n"));
}

#[test]
fn common_scripts_give_postgresqls_answers() {
    run_directory("common", std::env::var("ORACLE_PORT").ok().map(|port| port.parse().unwrap()));
}

#[test]
fn own_scripts_give_the_recorded_answers() {
    run_directory("own", None);
}
