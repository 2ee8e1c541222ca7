//! A change of role that fails leaves the node fenced, and is finished once the cause has gone.

use std::fs;

use crate::support::*;

const STILL_FENCED: &str = "takes no writes and follows nobody";
const WRITE: &str = "INSERT INTO notes VALUES (9, 'refused')";

#[test]
fn a_primary_that_cannot_record_its_step_down_takes_no_writes_and_follows_once_it_can() {
    let mut old = Node::primary();
    let new = old.standby();
    // The settings are replaced through a file of this name.
    let obstacle = old.directory.join("postgresql.auto.conf.tmp");
    fs::create_dir(&obstacle).unwrap();
    new.catch_up_with(&old);
    new.promote();
    old.process().wait_for_stderr(STILL_FENCED);
    assert_eq!(old.sqlstate(WRITE), "25006");
    assert_eq!(old.sqlstate("SELECT pg_promote()"), "58030");

    fs::remove_dir(obstacle).unwrap();
    new.insert(1, "on the new timeline");
    eventually("the old primary to follow", || {
        let ids = old.sql_as("", "SELECT id FROM notes");
        if ids.as_deref() == Ok("1") { Ok(()) } else { Err(ids) }
    });
    assert!(old.directory.join("standby.signal").exists());
}

#[test]
fn a_switchover_that_cannot_be_undone_at_once_is_undone_when_it_can_be() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    // A directory of this name can be neither created nor removed as a file.
    let obstacle = primary.directory.join("standby.signal");
    fs::create_dir(&obstacle).unwrap();
    let to = standby.port.conninfo();
    let report = Process::spawn(&mut primary.client("switchover", &["--to", &to])).fails_with(1);
    assert_contains(&report, "will take writes again as soon as it can");
    primary.process().wait_for_stderr(STILL_FENCED);
    assert_eq!(primary.sqlstate(WRITE), "25006");

    fs::remove_dir(obstacle).unwrap();
    primary.wait_for("SELECT pg_is_in_recovery()", "f");
    primary.insert(1, "on the same timeline");
    standby.catch_up_with(&primary);
    assert_eq!((primary.timeline(), standby.ids()), (1, "1".into()));
}
