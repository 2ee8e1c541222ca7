//! `wakeline slot`.

use crate::support::*;

fn slot(node: &Node, arguments: &[&str]) -> Process {
    let mut command = wakeline(&["slot"]);
    Process::spawn(command.args(arguments).env("PGPORT", node.port.to_string()))
}

#[test]
fn slots_of_each_kind_are_made_listed_and_dropped() {
    let primary = Node::primary();
    let standby = primary.standby();
    let url = format!("postgresql://postgres@localhost:{}/postgres", standby.port);
    assert_contains(&slot(&primary, &["create", "a", "-d", &url]).succeeds(), "Created the slot a");
    slot(&primary, &["create", "b", "--local", "--two-phase", "-P", "test_decoding"]).succeeds();
    slot(&primary, &["create", "c", "--physical"]).succeeds();
    assert_eq!(primary.slot("b", "two_phase"), "t");
    primary.sql("CREATE ROLE feed LOGIN REPLICATION");
    let listed = slot(&primary, &["list", "--plain", "-U", "feed"]).succeeds();
    for start in
        ["a|failover|postgres|pgoutput|no|0/", "b|local|postgres|test_", "c|physical|||no|0/"]
    {
        assert!(listed.lines().any(|line| line.starts_with(start)), "{start} in {listed}");
    }
    assert_contains(&slot(&standby, &["list"]).succeeds(), " bytes | reserved\n(1 row)");

    assert_contains(&slot(&primary, &["create", "a"]).fails_with(1), "42710");
    slot(&primary, &["create", "a", "--if-not-exists"]).succeeds();
    let other_type = slot(&primary, &["create", "c", "--if-not-exists"]).fails_with(1);
    assert_contains(&other_type, "It is a physical slot");
    slot(&primary, &["drop", "a"]).succeeds();
    assert_contains(&slot(&primary, &["drop", "a"]).fails_with(1), "42704");
    slot(&primary, &["drop", "a", "--if-exists"]).succeeds();
    assert_contains(&slot(&primary, &["drop", "b'); --"]).fails_with(2), "42602");
    assert_contains(&slot(&primary, &["create", "d", "-P", "it's"]).fails_with(1), "it's");
    slot(&Node::vacant(), &["list"]).fails_with(3);
}

#[test]
fn an_advance_skips_changes_in_the_slots_own_database() {
    let primary = Node::primary();
    primary.sql("CREATE DATABASE other");
    primary.create_slot("s");
    primary.insert(1, "skipped");
    let between = primary.end_of_log().to_string();
    primary.insert(2, "kept");
    let moved = slot(&primary, &["advance", "s", "--to", &between, "-d", "other"]).succeeds();
    assert_eq!(moved, format!("The slot s is at {between}.\n"));
    assert_eq!(primary.pending_changes("s"), [inserted(2, "kept")]);
    slot(&primary, &["advance", "s", "--to", "end"]).succeeds();
    assert_eq!(primary.pending_changes("s"), [""; 0]);
    assert_contains(&slot(&primary, &["advance", "s", "--to", "0/1"]).fails_with(1), "minimum is");
    slot(&primary, &["advance", "s"]).fails_with(2);
}

#[test]
fn a_drop_waits_for_the_reader_if_asked_and_ctrl_c_calls_it_off() {
    let primary = Node::primary();
    primary.create_slot("s");
    let reader = primary.consume("s");
    assert_contains(&slot(&primary, &["drop", "s"]).fails_with(1), "--wait");
    let mut interrupted = slot(&primary, &["drop", "s", "--wait"]);
    primary.wait_for_waiters("ReplicationSlotDrop", 1);
    interrupted.signal(Signal::INT);
    interrupted.fails_with(130);
    primary.wait_for_waiters("ReplicationSlotDrop", 0);

    let mut patient = slot(&primary, &["drop", "s", "--wait"]);
    primary.wait_for_waiters("ReplicationSlotDrop", 1);
    drop(reader);
    assert_eq!(patient.succeeds(), "Dropped the slot s.\n");
}
