//! Damaged files are named, by `wakeline check` and by the server, and are never served as data.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::support::*;

const MANIFEST: &str = "base/manifest";
const SLOTS: &str = "pg_replslot/slots";
const DAMAGED: i32 = 4;

fn segment_name(position: Lsn) -> String {
    format!("pg_wal/0000000100000000{:08X}", position.0 / MB)
}

fn open(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

/// Doing it again mends the file.
fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (open(path), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 0x10], offset).unwrap();
}

/// Damages each copy of `text` in the file, and returns where they are.
fn flip_text(path: &Path, text: &str) -> Vec<u64> {
    let bytes = fs::read(path).unwrap();
    let places = bytes.windows(text.len()).zip(0..).filter(|(found, _)| *found == text.as_bytes());
    let places: Vec<_> = places.map(|(_, offset)| offset).collect();
    places.iter().for_each(|offset| flip(path, *offset));
    assert!(!places.is_empty(), "no {text:?} in {path:?}");
    places
}

fn cut(path: &Path, length: u64) {
    open(path).set_len(length).unwrap();
}

#[track_caller]
fn check_passes(node: &Node) -> String {
    Process::spawn(&mut node.check_command()).succeeds()
}

#[track_caller]
fn check_finds(node: &Node) -> String {
    let mut check = Process::spawn(node.check_command().arg("--quiet"));
    check.fails_with(DAMAGED);
    check.stdout()
}

#[track_caller]
fn start_fails(node: &Node) -> String {
    Process::spawn(&mut node.start_command(&[])).fails_with(1)
}

fn snapshot(directory: &Path) -> BTreeMap<PathBuf, (SystemTime, Vec<u8>)> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let modified = path.metadata().unwrap().modified().unwrap();
        if path.is_dir() {
            files.extend(snapshot(&path));
        }
        files.insert(path.clone(), (modified, fs::read(path).unwrap_or_default()));
    }
    files
}

/// Returns the node, and the file that has its rows.
fn stopped_with_rows() -> (Node, String) {
    let mut node = Node::primary();
    node.sql("INSERT INTO notes SELECT g, md5(g::text) FROM generate_series(1, 2000) g");
    node.stop();
    let file = largest_store_file(&node);
    (node, file)
}

fn largest_store_file(node: &Node) -> String {
    let files = node.store_files().into_iter().filter(|(name, _)| name != MANIFEST);
    files.max_by_key(|(_, bytes)| *bytes).unwrap().0
}

fn flip_middle(path: &Path) {
    flip(path, path.metadata().unwrap().len() / 2);
}

/// Commits a row whose body is `marker`, and returns the log file that has it.
fn log_marker(node: &Node, id: u32, marker: &str) -> String {
    node.sql("SELECT pg_switch_wal()");
    node.insert(id, marker);
    let file = segment_name(node.end_of_log());
    node.insert(id + 1, "after");
    file
}

#[test]
fn a_check_refuses_a_running_server_and_changes_nothing_of_a_crashed_one() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    standby.create_slot("s");
    primary.write_log(2 * MB);
    standby.catch_up_with(&primary);
    let refusal = Process::spawn(&mut primary.check_command()).fails_with(1);
    assert_contains(
        &refusal,
        &format!("in use by the server with PID {}", primary.process().pid()),
    );

    primary.kill();
    Process::spawn(&mut standby.client("promote", &[])).succeeds();
    standby.insert(1, "a");
    standby.kill();
    fs::write(standby.directory.join("pg_wal/staged.Zeros"), "what a start would remove").unwrap();
    for (node, timeline) in [(&primary, "timeline 1"), (&standby, "timeline 2")] {
        let before = snapshot(&node.directory);
        assert_contains(&check_passes(node), timeline);
        assert!(snapshot(&node.directory) == before);
    }

    fs::write(standby.directory.join("pg_wal/00000002.history"), "1\tnowhere\n").unwrap();
    assert_contains(&check_finds(&standby), "line 1 in history file \"00000002.history\"");
    assert_contains(&start_fails(&standby), "00000002.history");
}

#[test]
fn a_check_makes_no_directory_and_judges_no_foreign_one() {
    let node = Node::vacant();
    assert_contains(&Process::spawn(&mut node.check_command()).fails_with(1), "58P01");
    fs::create_dir(&node.directory).unwrap();
    fs::write(node.directory.join("base.tar"), "").unwrap();
    assert_contains(&Process::spawn(&mut node.check_command()).fails_with(1), "Unpack base.tar");
}

#[test]
fn one_check_names_every_damaged_file() {
    let mut node = Node::primary();
    node.create_slot("s");
    node.insert(1, "in the store");
    let old = log_marker(&node, 2, "for the slot");
    node.sql("CHECKPOINT");
    let new = [log_marker(&node, 4, "first"), log_marker(&node, 6, "second")];
    node.kill();
    for (file, text) in [(&*old, "for the slot"), (&new[0], "first"), (&new[1], "second")] {
        flip_text(&node.directory.join(file), text);
    }
    let rows = largest_store_file(&node);
    flip_middle(&node.directory.join(&rows));
    let findings = check_finds(&node);
    assert_eq!(findings.lines().count(), 4, "{findings}");
    assert_contains(&findings, &format!("\"{rows}\" is damaged: in the block at byte "));
    for file in [&old, &new[0], &new[1]] {
        assert_contains(&findings, &format!("\"{file}\" is damaged in the record at 0/"));
    }
}

#[test]
fn a_damaged_control_file_slots_file_or_manifest_stops_the_start() {
    let mut node = Node::primary();
    node.sql("SELECT pg_create_physical_replication_slot('s', true)");
    node.stop();
    for file in ["wakeline.control", SLOTS, MANIFEST] {
        let path = node.directory.join(file);
        let sound = fs::read(&path).unwrap();
        let length = sound.len() as u64;
        for harm in [flip as fn(&Path, u64), cut, |path, _| cut(path, 0)] {
            harm(&path, length - 5);
            assert_contains(&check_finds(&node), &format!("{file}\" is damaged"));
            assert_contains(&start_fails(&node), &format!("{file}\" is damaged"));
            fs::write(&path, &sound).unwrap();
        }
    }
    node.start();
    assert_eq!(node.slot("s", "wal_status"), "reserved");
}

#[test]
fn a_damaged_row_is_an_error_and_the_others_can_be_read() {
    let (mut node, file) = stopped_with_rows();
    flip_middle(&node.directory.join(&file));
    assert_contains(&check_finds(&node), "It holds rows of database 5");
    node.start();
    for query in ["SELECT count(*) FROM notes", "UPDATE notes SET body = ''"] {
        let error = node.connect().query(query).error.unwrap();
        assert_eq!(error.code, "XX001");
        assert_contains(&error.text, &file);
    }
    assert_eq!(node.sql("SELECT count(*) FROM notes WHERE id > 1500"), "500");
}

#[test]
fn damage_stops_neither_the_server_nor_the_compaction_of_other_tables() {
    let (mut node, file) = stopped_with_rows();
    flip_middle(&node.directory.join(&file));
    node.start();
    node.sql("CREATE TABLE other AS SELECT 1 AS n; DELETE FROM notes WHERE id = 1");
    node.sql("UPDATE other SET n = 2");
    assert_eq!(node.sqlstate("VACUUM notes"), "XX001");
    node.sql("VACUUM other");
    node.sql("TRUNCATE notes");
    node.sql("VACUUM");
    node.stop();
    check_passes(&node);
}

#[test]
fn a_base_backup_does_not_pass_damage_on() {
    let (mut node, file) = stopped_with_rows();
    flip_middle(&node.directory.join(&file));
    node.start();
    let copy = Node::vacant();
    let mut backup = node.client("basebackup", &["-D", copy.directory.to_str().unwrap()]);
    assert_contains(&Process::spawn(&mut backup).fails_with(1), &format!("\"{file}\" is damaged"));
    assert!(!copy.directory.join("wakeline.control").exists());
}

#[test]
fn a_file_of_the_store_that_is_cut_short_or_missing_stops_the_start() {
    let (node, file) = stopped_with_rows();
    let path = node.directory.join(&file);
    for harm in [|path: &Path| cut(path, 4096), |path: &Path| fs::remove_file(path).unwrap()] {
        harm(&path);
        assert_contains(&check_finds(&node), &file);
        assert_contains(&start_fails(&node), &file);
    }
}

#[test]
fn a_file_that_is_cut_under_a_running_server_is_an_error() {
    let (mut node, file) = stopped_with_rows();
    node.start();
    cut(&node.directory.join(&file), 4096);
    let error = node.connect().query("SELECT count(*) FROM notes").error.unwrap();
    assert_contains(&error.text, &format!("\"{file}\" is damaged: it has been cut short"));
    node.insert(5000, "the server goes on");
}

#[test]
fn a_log_file_that_recovery_needs_is_damaged_cut_or_missing() {
    let mut node = Node::primary();
    let file = log_marker(&node, 1, "needle");
    log_marker(&node, 3, "later");
    node.kill();
    let path = node.directory.join(&file);
    let sound = fs::read(&path).unwrap();
    let harms: [&dyn Fn(); 4] = [
        &|| drop(flip_text(&path, "needle")),
        &|| fs::write(&path, vec![0; sound.len()]).unwrap(),
        &|| cut(&path, MB / 2),
        &|| fs::remove_file(&path).unwrap(),
    ];
    for harm in harms {
        harm();
        assert_contains(&check_finds(&node), &file);
        assert_contains(&start_fails(&node), &file["pg_wal/".len()..]);
        fs::write(&path, &sound).unwrap();
    }
    node.start();
    assert_eq!(node.ids(), "1 2 3 4");
}

#[test]
fn old_log_that_is_damaged_reaches_neither_a_consumer_nor_a_standby() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    primary.create_slot("s");
    standby.stop();
    let file = log_marker(&primary, 1, "needle");
    primary.sql("SELECT pg_switch_wal()");
    primary.stop();
    let places = flip_text(&primary.directory.join(&file), "needle");
    assert_contains(&check_finds(&primary), &file);

    primary.start();
    let changes = primary.connect().query("SELECT pg_logical_slot_get_changes('s', NULL, NULL)");
    assert_contains(&changes.error.unwrap().text, &file["pg_wal/".len()..]);
    standby.start();
    standby.process().wait_for_stderr("log is damaged");
    assert_eq!(standby.ids(), "");

    flip(&primary.directory.join(&file), places[0]);
    standby.catch_up_with(&primary);
    assert_eq!(primary.pending_changes("s"), [inserted(1, "needle"), inserted(2, "after")]);
}

#[test]
fn a_standby_fetches_again_what_is_damaged_after_its_checkpoint() {
    let primary = Node::primary();
    primary.set("wal_keep_size", "64MB");
    let mut standby = primary.standby();
    let file = log_marker(&primary, 1, "needle");
    standby.catch_up_with(&primary);
    standby.kill();
    flip_text(&standby.directory.join(&file), "needle");
    assert_contains(&check_passes(&standby), &format!("\"{file}\" is damaged"));
    standby.start();
    standby.catch_up_with(&primary);
    assert_eq!(standby.sql("SELECT body FROM notes ORDER BY id"), "needle\nafter");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_base_backup_is_held_to_its_manifest_until_it_is_started() {
    let (primary, mut copy) = (Node::primary(), Node::vacant());
    primary.insert(1, "a");
    Process::spawn(stock("pg_basebackup", &primary.port, &["-R", "-D"]).arg(&copy.directory))
        .succeeds();
    assert_contains(&check_passes(&copy), "files, and log up to");
    for file in ["postgresql.conf", "backup_manifest"] {
        flip(&copy.directory.join(file), 60);
        assert_contains(&check_finds(&copy), &format!("\"{file}\" is damaged"));
        flip(&copy.directory.join(file), 60);
    }
    copy.start();
    copy.stop();
    assert_contains(&check_passes(&copy), "manifest: not used");
}
