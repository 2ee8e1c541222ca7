//! Copies of a cluster: a restored backup and a detached standby. Neither harms its original, and
//! neither passes itself off as the original to a consumer or a standby.

use std::fs;

use crate::support::*;

/// A base backup of `source` that has not been started.
fn backup_of(source: &Node) -> Node {
    let copy = Node::vacant();
    Process::spawn(source.client("basebackup", &["-q", "-D"]).arg(&copy.directory)).succeeds();
    copy
}

fn peer_count(node: &Node) -> String {
    node.sql("SELECT count(*) FROM wakeline_peers")
}

#[test]
fn a_restored_backup_begins_a_timeline_and_refuses_the_originals_later_positions() {
    let original = Node::primary();
    original.create_slot("feed");
    let mut copy = backup_of(&original);
    original.insert(1, "only the original has this");
    let later = original.end_of_log();

    copy.start();
    copy.write_log(MB);
    assert_contains(&fs::read_to_string(copy.history_file(2)).unwrap(), "copied");
    let start = format!("START_REPLICATION SLOT feed LOGICAL {later}");
    let refusal = copy.replication().query(&start).error.unwrap();
    assert_contains(&refusal.text, "is on a lost branch");
    copy.restart();
    assert_eq!(copy.timeline(), 2, "it becomes a copy only once");
}

#[test]
fn a_promotion_within_a_copy_leaves_the_original_and_its_standby_alone() {
    let original = Node::primary();
    let standby = original.standby();
    original.set("synchronous_standby_names", "*");
    let mut copy = backup_of(&original);
    copy.start_with(&["-c", "synchronous_standby_names="]);
    assert_eq!((peer_count(&original), peer_count(&copy)), ("2".into(), "1".into()));
    copy.standby().take_over_from(&mut copy);

    original.insert(1, "still confirmed");
    assert_eq!((original.timeline(), standby.timeline()), (1, 1));
}

#[test]
fn a_detached_standby_takes_writes_beside_its_original_which_stays_the_primary() {
    let mut original = Node::primary();
    let detached = original.standby();
    let follower = original.standby();
    follower.set("primary_conninfo", &all_hosts(&[&detached, &original]));
    original.set("synchronous_standby_names", "ANY 1 (*)");
    detached.catch_up_with(&original);
    let report = Process::spawn(&mut detached.client("promote", &["--detach"])).succeeds();
    assert_contains(&report, "a cluster of its own: timeline 2");
    detached.insert(1, "in the copy");

    // At its start the original asks both, and its standby then picks between the two primaries.
    original.restart();
    original.insert(2, "in the original");
    follower.catch_up_with(&original);
    assert_eq!((follower.ids(), detached.ids()), ("2".into(), "1".into()));
}

#[test]
fn a_standby_keeps_its_commits_when_an_old_backup_is_started_in_the_place_of_its_primary() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    let backup = backup_of(&primary);
    primary.insert(1, "newer than the backup");
    standby.catch_up_with(&primary);
    primary.kill();
    primary.directory = backup.directory.clone();
    primary.start();

    standby.process().wait_for_stderr("the upstream server is a copy");
    standby.promote();
    assert_eq!(standby.ids(), "1");
}

#[test]
fn a_standby_whose_signal_file_was_removed_starts_as_a_copy() {
    let primary = Node::primary();
    let mut standby = primary.standby();
    standby.stop();
    fs::remove_file(standby.directory.join("standby.signal")).unwrap();
    standby.start();
    assert_eq!(standby.timeline(), 2);
    primary.insert(1, "still the primary");
}

/// Copies the directory of a node that is stopped, as a cold backup does.
fn cold_copy_of(source: &Node) -> Node {
    let copy = Node::vacant();
    Process::spawn(isolated("cp").arg("-a").arg(&source.directory).arg(&copy.directory)).succeeds();
    copy
}

#[test]
fn a_cold_backup_refuses_the_originals_later_positions_too() {
    let mut original = Node::primary();
    original.create_slot("feed");
    original.stop();
    let mut copy = cold_copy_of(&original);
    original.start();
    original.insert(1, "only the original has this");
    let start = format!("START_REPLICATION SLOT feed LOGICAL {}", original.end_of_log());

    copy.start();
    copy.write_log(MB);
    assert_contains(&copy.replication().query(&start).error.unwrap().text, "is on a lost branch");
    copy.restart();
    assert_eq!((original.timeline(), copy.timeline()), (1, 2));
}

#[test]
fn a_directory_that_was_moved_keeps_its_timeline_if_its_node_file_is_deleted() {
    let mut original = Node::primary();
    original.stop();
    let mut moved = cold_copy_of(&original);
    fs::remove_file(moved.directory.join("wakeline.node")).unwrap();
    moved.start();
    assert_eq!(moved.timeline(), 1);
}

#[test]
fn a_restored_backup_that_is_promoted_as_a_standby_of_nobody_does_not_depose_the_primary() {
    let original = Node::primary();
    original.standby().stop();
    let mut copy = backup_of(&original);
    original.insert(1, "newer than the backup");
    fs::write(copy.directory.join("standby.signal"), "").unwrap();
    copy.start();
    copy.promote();
    assert_contains(&fs::read_to_string(copy.history_file(2)).unwrap(), "copied");
    original.insert(2, "still the primary");
}
