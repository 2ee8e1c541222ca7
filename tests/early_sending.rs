//! A lone primary sends log to its synchronous standby before it has synced that log, and so may lose log
//! that the standby has.

use std::fs;

use wakeline_types::Lsn;

use crate::support::*;

const LIST_FILE: &str = "wakeline.early_standbys";
const IN_RECOVERY: &str = "SELECT pg_is_in_recovery()";

/// A primary with note 1, and the standby `b` to which it sends log early.
fn pair() -> (Node, Node) {
    let primary = Node::primary();
    let standby = primary.standby_named("b");
    primary.set("synchronous_standby_names", "b");
    primary.insert(1, "on both");
    wait_until("the standby to be listed", || primary.directory.join(LIST_FILE).exists());
    (primary, standby)
}

/// Gets note 2 to the standby, and leaves the primary as if it had lost power before syncing that note.
fn lose_power_during_commit(primary: &mut Node) {
    let synced = primary.end_of_log();
    primary.insert(2, "only on the standby");
    primary.kill();
    blank_log_from(primary, synced);
    fs::write(primary.directory.join("wakeline.mount"), "before the restart").unwrap();
}

fn blank_log_from(node: &Node, position: Lsn) {
    let path = node.segment_file(1, position);
    let mut segment = fs::read(&path).unwrap();
    let offset = position.0 as usize % segment.len();
    segment[offset..].fill(0);
    fs::write(path, segment).unwrap();
}

#[test]
fn a_primary_fetches_back_what_only_its_standby_has_and_stays_on_its_timeline() {
    let (mut primary, standby) = pair();
    primary.create_slot("s");
    lose_power_during_commit(&mut primary);
    primary.start();
    primary.wait_for(IN_RECOVERY, "f");
    primary.insert(3, "after the restart");
    standby.catch_up_with(&primary);
    assert_eq!([primary.ids(), standby.ids()], ["1 2 3"; 2]);
    assert_eq!(primary.timeline(), 1);
    assert!(primary.pending_changes("s").contains(&inserted(2, "only on the standby")));
}

#[test]
fn after_a_power_loss_a_primary_only_reads_until_its_standby_is_back() {
    let (mut primary, mut standby) = pair();
    lose_power_during_commit(&mut primary);
    standby.kill();
    primary.start();
    primary.process().wait_for_stderr("may have log that this primary lost");
    // A restart must not end the wait, although the machine has stayed up this time.
    primary.restart();
    assert_eq!(primary.ids(), "1");
    assert_eq!(primary.sqlstate("INSERT INTO notes VALUES (9, 'too early')"), "25006");
    assert_contains(&Process::spawn(&mut primary.client("promote", &[])).fails_with(1), "--force");
    assert_contains(&primary.report()["concerns"].to_string(), "Start that standby");

    standby.start();
    primary.wait_for(IN_RECOVERY, "f");
    primary.insert(3, "after the wait");
    assert_eq!((primary.ids().as_str(), primary.timeline()), ("1 2 3", 1));
}

#[test]
fn a_primary_that_is_forced_on_without_its_standby_forks_and_that_standby_can_rejoin() {
    let (mut primary, mut standby) = pair();
    lose_power_during_commit(&mut primary);
    standby.kill();
    primary.start();
    Process::spawn(&mut primary.client("promote", &["--force"])).succeeds();
    primary.set("synchronous_standby_names", "");
    primary.insert(3, "on the new timeline");
    assert_eq!(primary.timeline(), 2);

    standby.launch(&[]);
    eventually("the standby to rejoin", || {
        let ids = standby.sql_as("", "SELECT sum(id) FROM notes");
        if ids == Ok("4".into()) { Ok(()) } else { Err(ids) }
    });
}

#[test]
fn a_primary_that_waits_for_its_standby_follows_it_if_that_has_been_promoted() {
    let (mut primary, mut standby) = pair();
    lose_power_during_commit(&mut primary);
    standby.promote();
    standby.set("synchronous_standby_names", "");
    standby.insert(3, "on the new timeline");
    standby.stop();
    primary.start();
    assert_eq!(primary.sql(IN_RECOVERY), "t");

    standby.start();
    primary.wait_for("SELECT count(*) FROM notes", "3");
}

#[test]
fn a_standby_that_comes_back_at_another_address_is_found_there() {
    let (mut primary, mut standby) = pair();
    lose_power_during_commit(&mut primary);
    standby.kill();
    primary.start();
    standby.port = Port::claim();
    standby.start();
    primary.wait_for(IN_RECOVERY, "f");
    assert_eq!((primary.ids().as_str(), primary.timeline()), ("1 2", 1));
}

#[test]
fn a_relay_that_is_asked_of_a_waiting_primary_is_set_up_when_the_wait_ends() {
    let (mut primary, mut standby) = pair();
    let source = Node::primary();
    source
        .sql("CREATE TABLE orders (id int PRIMARY KEY); CREATE PUBLICATION shop FOR TABLE orders");
    lose_power_during_commit(&mut primary);
    standby.kill();
    primary.start_with(&["--relay", &source.port.conninfo(), "--publication", "shop"]);
    standby.start();
    primary.wait_for("SELECT count(*) FROM pg_subscription", "1");
}

#[test]
fn a_primary_whose_commits_wait_for_no_standby_sends_nothing_early() {
    let (primary, _standby) = pair();
    primary.set("synchronous_commit", "local");
    wait_until("the standby to be unlisted", || !primary.directory.join(LIST_FILE).exists());
}

#[cfg(target_os = "linux")]
#[test]
fn a_primary_whose_process_alone_has_died_waits_for_no_standby() {
    let (mut primary, mut standby) = pair();
    primary.kill();
    standby.kill();
    primary.start();
    assert_eq!(primary.sql(IN_RECOVERY), "f");
}

#[test]
fn a_standby_is_unlisted_when_it_leaves_and_when_its_primary_stops() {
    let (mut primary, mut standby) = pair();
    let list = primary.directory.join(LIST_FILE);
    standby.stop();
    wait_until("the standby to be unlisted", || !list.exists());
    standby.start();
    wait_until("the standby to be listed again", || list.exists());
    primary.stop();
    assert!(!list.exists());
}
