//! Connections that share a thread while they commit. A commit that finds another one waiting for its
//! standby always joins the pool, and these tests begin with that.

use std::thread;

use crate::support::*;

const NAMES: &str = "synchronous_standby_names";

/// Has `count` clients insert a row each, and wait for a standby that is absent. The first waits on a
/// thread of its own.
fn waiting_writers(node: &Node, count: usize) -> Vec<Connection> {
    node.set(NAMES, "absent");
    let mut writers: Vec<_> = (0..count).map(|_| node.connect()).collect();
    for (id, writer) in writers.iter_mut().enumerate() {
        writer.submit(&format!("INSERT INTO notes VALUES ({id}, 'x')"));
        node.wait_for_waiters("SyncRep", id + 1);
    }
    writers
}

/// Clients whose commits have just succeeded in the pool.
fn pooled_clients<const COUNT: usize>(node: &Node) -> [Connection; COUNT] {
    let mut writers = waiting_writers(node, COUNT + 1);
    node.set(NAMES, "");
    writers.iter_mut().for_each(|writer| assert_eq!(writer.answer().tags, ["INSERT 0 1"]));
    std::array::from_fn(|_| writers.pop().unwrap())
}

#[test]
fn a_commit_that_waits_shows_as_active_and_reports_no_success_if_it_is_cancelled() {
    let node = Node::primary();
    let mut writers = waiting_writers(&node, 3);
    let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let shown = "count(*) FILTER (WHERE state = 'active'), count(backend_xid), count(xact_start)";
    assert_eq!(node.sql(&format!("SELECT {shown} {waiting}")), "3|3|3");
    node.sql(&format!("SELECT pg_cancel_backend(pid) {waiting} AND query LIKE '%(1, %'"));
    let answer = writers.remove(1).answer();
    assert_eq!((answer.failure().as_str(), answer.tags.len()), ("FATAL 08007", 0));
    assert_eq!(node.ids(), "");

    node.set(NAMES, "");
    writers.iter_mut().for_each(|writer| assert_eq!(writer.answer().tags, ["INSERT 0 1"]));
    node.wait_for(
        "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle' AND query LIKE 'INS%'",
        "2",
    );
}

#[test]
fn a_statement_that_is_sent_behind_a_commit_waits_for_it_and_sees_it() {
    let node = Node::primary();
    let _first = waiting_writers(&node, 1);
    let mut client = node.connect();
    client.sql("BEGIN; INSERT INTO notes VALUES (7, 'x')");
    let mut pipeline = Vec::new();
    for query in ["COMMIT", "SELECT count(*) FROM notes WHERE id = 7"] {
        let parse = format!("\0{query}\0\0\0");
        for (tag, body) in [(b'P', parse.as_bytes()), (b'B', &[0; 8]), (b'E', &[0; 5])] {
            pipeline.extend([&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat());
        }
    }
    client.send_bytes(&pipeline);
    client.send(b'S', b"");
    node.wait_for_waiters("SyncRep", 2);
    node.set(NAMES, "");
    assert_eq!(client.answer().text(), "1");
}

#[test]
fn a_statement_that_waits_or_never_ends_holds_up_no_other_connection() {
    let node = Node::primary();
    let [mut holder, mut blocked, mut endless, mut quick] = pooled_clients(&node);
    holder.sql("BEGIN; UPDATE notes SET body = 'held' WHERE id = 0");
    blocked.submit("UPDATE notes SET body = 'next' WHERE id = 0 RETURNING body");
    endless.submit("SELECT count(*) FROM generate_series(1, 1e15::int8)");
    node.wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    assert_eq!(quick.sql("INSERT INTO notes VALUES (9, 'x') RETURNING id"), "9");
    holder.sql("COMMIT");
    assert_eq!(blocked.answer().text(), "next");
    node.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'SELECT count(*) FROM gen%'");
    assert_eq!(endless.answer().failure(), "ERROR 57014");
}

#[test]
fn an_idle_connection_still_times_out_is_notified_and_can_be_terminated() {
    let node = Node::primary();
    let [mut limited, mut listener, mut terminated, mut gone] = pooled_clients(&node);
    limited.sql("SET idle_session_timeout = 10");
    listener.sql("LISTEN news");
    gone.sql("BEGIN; UPDATE notes SET body = 'lost' WHERE id = 0");
    drop(gone);
    let pid = terminated.sql("SELECT pg_backend_pid()");
    node.sql(&format!("SELECT pg_terminate_backend({pid}); NOTIFY news"));
    assert_eq!(limited.answer().failure(), "FATAL 57P05");
    assert_eq!(listener.receive().map(|(tag, _)| tag), Some(b'A'));
    assert_eq!(terminated.answer().failure(), "FATAL 57P01");
    assert_eq!(node.sql("SELECT body FROM notes WHERE id = 0 FOR UPDATE"), "x");
}

#[test]
fn under_load_each_client_sees_its_commits_and_an_advisory_lock_outlasts_its_own() {
    const CLIENTS: usize = 30;
    const TURNS: usize = 40;
    let node = Node::primary();
    node.sql("CREATE TABLE counter (n int); INSERT INTO counter VALUES (0)");
    let clients: [_; CLIENTS] = pooled_clients(&node);
    thread::scope(|scope| {
        for (number, mut client) in clients.into_iter().enumerate() {
            scope.spawn(move || {
                for id in (1..=TURNS).map(|turn| turn * 100 + number) {
                    client.sql(&format!("INSERT INTO notes VALUES ({id}, 'x')"));
                    assert_eq!(client.sql(&format!("SELECT body FROM notes WHERE id = {id}")), "x");
                    if id / 100 % 10 == 0 {
                        client.sql("BEGIN; SELECT pg_advisory_xact_lock(1)");
                        let seen = client.sql("SELECT n FROM counter");
                        client.sql(&format!("UPDATE counter SET n = {seen} + 1"));
                        client.sql("COMMIT");
                    }
                }
            });
        }
    });
    assert_eq!(node.sql("SELECT n FROM counter"), (CLIENTS * TURNS / 10).to_string());
}
