//! The README's commands, read from the README and run by a shell.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

const README: &str = include_str!("../README.md");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The lines of each block of code in this language.
fn blocks(language: &str) -> Vec<Vec<&'static str>> {
    let blocks = README.split("```").skip(1).step_by(2).map(|block| Vec::from_iter(block.lines()));
    blocks.filter(|lines| lines[0] == language).map(|lines| lines[1..].to_vec()).collect()
}

fn block_with(words: &str) -> Vec<&'static str> {
    blocks("sh").into_iter().find(|block| block.concat().contains(words)).expect(words)
}

/// The program that is being tested stands in for the one that Cargo would build.
fn shell(directory: &Path, line: &str) -> Process {
    let programs = Path::new(env!("CARGO_BIN_EXE_wakeline")).parent().unwrap();
    let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
    let line = format!("exec {}", line.replace("cargo run --release --", "wakeline"));
    let mut shell = isolated("sh");
    shell.args(["-c", &line]).env("PATH", path).env_remove("WAKELINE_CLUSTER");
    Process::spawn(shell.current_dir(directory))
}

#[test]
fn the_first_command_shows_a_failover_and_the_second_is_the_tests() {
    let [main, tests] = blocks("sh")[0][..] else { panic!("there are two") };
    let directory = tempfile::tempdir().unwrap();
    let output = shell(directory.path(), main).succeeds();
    assert_contains(&output, " 0 lost, 0 repeated.");
    assert!(Path::new(ROOT).join(tests.split(' ').next().unwrap()).is_file());
}

#[test]
fn five_commands_take_a_consumer_through_a_failover() {
    let rig = Rig::vacant();
    let run = |line| shell(rig.0.path(), line);
    let [install, up, stream, kill, write] = block_with("cluster up")[..] else {
        panic!("there are five")
    };
    // `packaging/check` installs it.
    assert!(install.starts_with("cargo install --locked --path ."));
    run(up).succeeds();
    let mut consumer = run(stream);
    consumer.wait_for_stderr("Streaming");
    assert_contains(&run(kill).succeeds(), "Killed node1.");
    run(write).succeeds();
    consumer.wait_for_stdout(blocks("json")[0][0]);

    run(README.split('`').find(|code| code.ends_with("cluster down")).unwrap()).succeeds();
    assert!(!rig.directory().exists());
}

#[test]
fn the_relay_copies_its_source() {
    let (source, relay) = (Node::primary(), Node::vacant());
    source.sql("CREATE ROLE cdc LOGIN SUPERUSER");
    source.sql("CREATE DATABASE shop");
    let shop = [("database", "shop")];
    source.connect_with(&shop).sql(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7); \
         CREATE PUBLICATION orders FOR TABLE t",
    );
    let mut line = block_with("--relay").concat();
    let (host, port) = (format!("host=localhost port={}", source.port), relay.port.to_string());
    for (theirs, ours) in [("5435", port), ("host=db", host)] {
        assert_contains(&line, theirs);
        line = line.replace(theirs, &ours);
    }
    let _relay = shell(relay.scratch.path(), &line);
    let mut session = eventually("the relay", || Connection::open(&relay.port, &shop));
    wait_until("the copy", || {
        session.query("SELECT id FROM t").error.is_none() && session.sql("SELECT id FROM t") == "7"
    });
}

#[test]
fn the_replay_reads_from_a_past_time_and_rewinds_a_slot() {
    let node = Node::vacant();
    let scratch = node.scratch.path();
    let ours = |line: &str| {
        line.replace("5436", &node.port.to_string()).replace("/var", &scratch.to_string_lossy())
    };
    let [start, stream, rewind] = block_with("--since")[..] else { panic!("there are three") };
    let _server = shell(scratch, &ours(start));
    eventually("the server", || Connection::open(&node.port, &[]));
    let then = node.moment();
    node.sql(&format!("{CREATE_NOTES}; INSERT INTO notes VALUES (1, 'hello')"));
    node.create_slot("audit");
    let run = |line| shell(scratch, &ours(line).replace("10 minutes ago", &then));
    run(stream).wait_for_stdout("hello");
    run(rewind).succeeds();
    assert_eq!(node.pending_changes("audit"), [inserted(1, "hello")]);
}

fn pages() -> Vec<PathBuf> {
    let files = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|it| it.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|it| it == "md")).collect()
}

#[test]
fn the_index_has_every_page() {
    for page in pages() {
        let name = page.file_name().unwrap().display();
        assert_contains(README, &format!("| [{name}](docs/{name}) |"));
    }
}

/// What a link to this heading has after its `#`.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect()
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let top = ["README.md", "CONTRIBUTING.md"].map(|name| Path::new(ROOT).join(name));
    for page in pages().into_iter().chain(top) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |text: String| {
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            let leads_somewhere = match wanted {
                "" => target.exists(),
                _ => fs::read_to_string(&target).is_ok_and(has_heading),
            };
            assert!(leads_somewhere, "{link} in {page:?}");
        }
    }
}

#[test]
fn each_name_in_the_guides_is_defined_in_the_file_that_it_links_to() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    for guide in ["guide-commit.md", "guide-failover.md"] {
        let text = fs::read_to_string(docs.join(guide)).unwrap();
        let links = text.split("[`").skip(1).filter_map(|rest| rest.split_once("`]("));
        let links: Vec<_> = links.collect();
        assert!(links.len() > 20, "the links of {guide} have been found");
        for (path, rest) in links {
            let name = path.rsplit("::").next().unwrap();
            let file = rest.split(')').next().unwrap();
            let source = fs::read_to_string(docs.join(file)).unwrap();
            let words: Vec<_> = source.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
            let kinds = ["fn", "struct", "enum", "trait"];
            let is_defined = words.windows(2).any(|it| kinds.contains(&it[0]) && it[1] == name);
            assert!(is_defined, "{guide} names {path}, which {file} does not define");
        }
    }
}
