//! `LISTEN` and `NOTIFY` between sessions.

use crate::support::{Connection, Node};

/// Waits for a NotificationResponse, and returns its channel and its payload.
fn next_notification(listener: &mut Connection) -> String {
    let (tag, body) = listener.receive().unwrap();
    assert_eq!(tag, b'A');
    let after_pid = &body[4..];
    String::from_utf8_lossy(after_pid).trim_end_matches('\0').replace('\0', ": ")
}

#[test]
fn an_idle_listener_hears_only_what_is_committed_and_in_order() {
    let node = Node::primary();
    let mut listener = node.connect();
    listener.sql("LISTEN jobs");
    node.sql("BEGIN; NOTIFY jobs, 'rolled back'; ROLLBACK; NOTIFY other, 'unheard'");
    node.sql(
        "BEGIN; NOTIFY jobs, 'one'; NOTIFY jobs, 'one';
         SAVEPOINT s; NOTIFY jobs, 'undone'; ROLLBACK TO s; SELECT pg_notify('jobs', 'two'); COMMIT",
    );
    assert_eq!(next_notification(&mut listener), "jobs: one");
    assert_eq!(next_notification(&mut listener), "jobs: two");
}

#[test]
fn a_listener_in_a_transaction_hears_when_that_ends() {
    let node = Node::primary();
    let mut listener = node.connect();
    listener.sql("LISTEN jobs");
    listener.sql("BEGIN");
    node.sql("NOTIFY jobs, 'later'");
    listener.sql("SELECT 1");
    listener.submit("COMMIT");
    assert_eq!(listener.receive().unwrap().0, b'C');
    assert_eq!(next_notification(&mut listener), "jobs: later");
}

#[test]
fn a_standby_refuses_to_listen() {
    let primary = Node::primary();
    assert_eq!(primary.standby().sqlstate("LISTEN jobs"), "25006");
}
