//! `wakeline basebackup`.

use std::fs;

use crate::support::*;

fn back_up(source: &Node, into: &Node, flags: &[&str]) -> Process {
    Process::spawn(source.client("basebackup", flags).arg("-D").arg(&into.directory))
}

#[test]
fn a_copy_is_sound_starts_as_a_primary_and_leaves_no_slot() {
    let (primary, mut copy) = (Node::primary(), Node::vacant());
    primary.insert(1, "copied");
    back_up(&primary, &copy, &[]).succeeds();
    primary.insert(2, "too late");
    assert_eq!(primary.sql("SELECT count(*) FROM pg_replication_slots"), "0");
    Process::spawn(&mut copy.check_command()).succeeds();
    copy.start();
    copy.insert(3, "its own");
    assert_eq!(copy.ids(), "1 3");
}

#[test]
fn a_standby_is_kept_its_log_until_it_starts() {
    let (primary, mut standby) = (Node::primary(), Node::vacant());
    back_up(&primary, &standby, &["-R", "--slot", "later"]).succeeds();
    primary.insert(1, "after the backup");
    primary.write_log(3 * MB);
    primary.sql("CHECKPOINT");
    standby.start();
    standby.catch_up_with(&primary);
    assert_eq!((standby.ids(), standby.upstream_slot()), ("1".into(), "later".into()));
}

#[test]
fn nothing_is_overwritten_and_a_failure_leaves_nothing() {
    let (primary, other, vacant) = (Node::primary(), Node::initialised(), Node::vacant());
    assert_contains(&back_up(&primary, &other, &[]).fails_with(1), "already holds a cluster");
    back_up(&vacant, &vacant, &[]).fails_with(3);
    back_up(&primary, &vacant, &["-R", "--slot", "Not A Name"]).fails_with(2);
    primary.create_slot("taken");
    assert_contains(&back_up(&primary, &vacant, &["-RS", "taken"]).fails_with(1), "a logical slot");
    assert!(!vacant.directory.exists());
    fs::create_dir(&vacant.directory).unwrap();
    fs::write(vacant.directory.join("letter"), "mine").unwrap();
    assert_contains(&back_up(&primary, &vacant, &[]).fails_with(1), "not empty");
    assert_eq!(fs::read_dir(&vacant.directory).unwrap().count(), 1);
}
