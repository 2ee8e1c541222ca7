//! Sessions that meet: waits, signals, and what each sees of the other.

use std::thread;

use wakeline_engine::testing::wait_until;
use wakeline_sql::TransactionStatus;

use crate::harness::{Client, Node};

/// Starts `query` in a new session, lets it get as far as a wait, and then runs `meanwhile`.
pub fn while_waiting(node: &Node, query: &str, meanwhile: impl FnOnce(&str)) -> String {
    thread::scope(|scope| {
        let waiter = scope.spawn(|| node.connect().ask(query));
        let mut watcher = node.connect();
        let waiting = "SELECT pid FROM pg_stat_activity
                       WHERE backend_type = 'client backend'
                       AND wait_event_type IN ('Lock', 'Timeout')";
        let pid = loop {
            match watcher.ask(waiting) {
                nobody if nobody.is_empty() => {
                    assert!(!waiter.is_finished(), "{query} did not wait")
                }
                pid => break pid,
            }
        };
        meanwhile(&pid);
        waiter.join().unwrap()
    })
}

fn with_table(node: &Node) -> Client {
    let mut client = node.connect();
    client.run("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0)");
    client
}

#[test]
fn an_update_that_waited_looks_at_the_newer_row() {
    let node = Node::start();
    let mut first = with_table(&node);
    first.run("BEGIN; UPDATE t SET n = id * 10");
    let update = "UPDATE t SET n = n + 1 WHERE n < 15 RETURNING *";
    assert_eq!(while_waiting(&node, update, |_| first.run("COMMIT")), "1 | 11");

    first.run("BEGIN; UPDATE t SET n = 0");
    let delete = "BEGIN ISOLATION LEVEL REPEATABLE READ; DELETE FROM t";
    assert_eq!(while_waiting(&node, delete, |_| first.run("COMMIT")), "40001");
}

#[test]
fn a_query_that_waited_for_a_lock_sees_what_the_holder_did() {
    let node = Node::start();
    let mut first = with_table(&node);
    first.run("BEGIN; LOCK t; INSERT INTO t VALUES (3, 0)");
    assert_eq!(node.connect().ask("BEGIN; LOCK t IN SHARE MODE NOWAIT"), "55P03");
    assert_eq!(node.connect().ask("SET lock_timeout = 1; TABLE t"), "55P03");
    assert_eq!(while_waiting(&node, "SELECT count(*) FROM t", |_| first.run("COMMIT")), "3");
}

#[test]
fn a_failed_transaction_lets_go_of_its_locks_before_it_ends() {
    let node = Node::start();
    let mut first = with_table(&node);
    first.run("BEGIN; DELETE FROM t");
    first.session.fail_transaction();
    assert_eq!(first.session.status(), TransactionStatus::Failed);
    let mut second = node.connect();
    assert_eq!(second.ask("DELETE FROM t RETURNING id"), "1; 2");
    let state = format!("SELECT state FROM pg_stat_activity WHERE pid = {}", first.backend.pid);
    assert_eq!(second.ask(&state), "idle in transaction (aborted)");
}

#[test]
fn signals_end_a_sleep() {
    let node = Node::start();
    for (call, code) in
        [("pg_cancel_backend(PID)", "57014"), ("pg_terminate_backend(PID, 9000)", "57P01")]
    {
        let signal = |pid: &str| {
            assert_eq!(node.connect().ask(&format!("SELECT {}", call.replace("PID", pid))), "t");
        };
        assert_eq!(while_waiting(&node, "SELECT pg_sleep('infinity')", signal), code);
    }
}

#[test]
fn a_temporary_slot_ends_with_its_session() {
    let node = Node::start();
    let (mut owner, mut other) = (node.connect(), node.connect());
    owner.run("SELECT pg_create_physical_replication_slot('p', temporary => true)");
    assert_eq!(other.ask("SELECT pg_drop_replication_slot('p')"), "55006");
    drop(owner);
    assert_eq!(other.ask("SELECT count(*) FROM pg_replication_slots"), "0");
}

#[test]
fn a_physical_replication_connection_can_only_show() {
    let node = Node::start();
    let mut client = node.connect_to(None);
    assert_eq!(client.ask("SHOW data_directory_mode"), "0700");
    assert_eq!([client.ask("SELECT 1"), client.ask("BEGIN")], ["0A000", "0A000"]);
    assert_eq!(client.session.status(), TransactionStatus::Idle);
}

#[test]
fn a_locked_row_is_skipped_refused_or_waited_for() {
    let node = Node::start();
    let mut first = with_table(&node);
    let next = "SELECT id, n FROM t ORDER BY n, id LIMIT 1 FOR UPDATE";
    first.run("BEGIN");
    assert_eq!(first.ask(next), "1 | 0");
    assert_eq!(node.connect().ask(&format!("{next} SKIP LOCKED")), "2 | 0");
    assert_eq!(node.connect().ask(&format!("{next} NOWAIT")), "55P03");
    assert_eq!(while_waiting(&node, next, |_| first.run("UPDATE t SET n = 7; COMMIT")), "1 | 7");
}

#[test]
fn a_waiter_that_leaves_a_row_alone_does_not_hold_up_those_behind_it() {
    let node = Node::start();
    let mut first = with_table(&node);
    first.run("BEGIN; UPDATE t SET n = 1 WHERE id = 1");
    let waiting = || node.connect().ask("SELECT count(*) FROM pg_locks WHERE NOT granted");
    let (finished, wait_for_finish) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let node = &node;
        scope.spawn(move || {
            let mut choosy = node.connect();
            choosy.run("BEGIN; UPDATE t SET n = -1 WHERE id = 1 AND n = 0");
            wait_for_finish.recv().unwrap();
        });
        wait_until("the first waiter", || waiting() == "1");
        let increment = || node.connect().run("UPDATE t SET n = n + 1 WHERE id = 1");
        let others: Vec<_> = (0..5).map(|_| scope.spawn(increment)).collect();
        wait_until("the other waiters", || waiting() == "6");
        first.run("COMMIT");
        others.into_iter().for_each(|other| other.join().unwrap());
        finished.send(()).unwrap();
    });
    assert_eq!(first.ask("SELECT n FROM t WHERE id = 1"), "6");
}

#[test]
fn a_waiter_that_already_shares_a_row_goes_before_one_that_waits_for_it() {
    let node = Node::start();
    let mut first = with_table(&node);
    first.run("BEGIN; UPDATE t SET n = 1 WHERE id = 1");
    let waiting = || node.connect().ask("SELECT count(*) FROM pg_locks WHERE NOT granted");
    thread::scope(|scope| {
        let locker = scope.spawn(|| node.connect().ask("SELECT n FROM t WHERE id = 1 FOR UPDATE"));
        wait_until("the first waiter", || waiting() == "1");
        let sharing =
            "SELECT FROM t WHERE id = 1 FOR KEY SHARE; UPDATE t SET n = n + 1 WHERE id = 1";
        scope.spawn(|| node.connect().run(sharing));
        wait_until("the second waiter", || waiting() == "2");
        first.run("COMMIT");
        assert_eq!(locker.join().unwrap(), "2");
    });
}

#[test]
fn a_unique_value_waits_for_the_fate_of_its_first_writer() {
    let node = Node::start();
    let mut first = node.connect();
    first.run("CREATE TABLE t (id int PRIMARY KEY, code text UNIQUE)");
    first.run("BEGIN; INSERT INTO t VALUES (1, 'a')");
    let second = "INSERT INTO t VALUES (2, 'a') RETURNING id";
    assert_eq!(while_waiting(&node, second, |_| first.run("COMMIT")), "23505");
    first.run("BEGIN; DELETE FROM t");
    assert_eq!(while_waiting(&node, second, |_| first.run("COMMIT")), "2");
}

#[test]
fn upserts_that_race_lose_no_increment() {
    let node = Node::start();
    let mut first = node.connect();
    first.run("CREATE TABLE t (id serial PRIMARY KEY, word int UNIQUE, n int)");
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut client = node.connect();
                for round in 0..100 {
                    client.run(&format!(
                        "INSERT INTO t (word, n) VALUES ({}, 1)
                         ON CONFLICT (word) DO UPDATE SET n = t.n + 1",
                        round / 4
                    ));
                }
            });
        }
    });
    assert_eq!(first.ask("SELECT count(*), sum(n) FROM t"), "25 | 400");
}

#[test]
fn a_kept_snapshot_does_not_read_through_a_newer_index() {
    let node = Node::start();
    let (mut first, mut reader) = (with_table(&node), node.connect());
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    first.run("UPDATE t SET n = 5; CREATE INDEX ON t (n)");
    assert_eq!(reader.ask("SELECT count(*) FROM t WHERE n = 0"), "2");
}

#[test]
fn a_kept_snapshot_cannot_insert_a_key_that_it_still_sees() {
    let node = Node::start();
    let (mut first, mut late) = (with_table(&node), node.connect());
    late.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    first.run("DELETE FROM t WHERE id = 1");
    late.run("DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (2, 5)");
    assert_eq!(late.ask("INSERT INTO t VALUES (1, 5)"), "40001");
}

#[test]
fn doing_nothing_about_a_conflict_does_not_wait_for_a_row_that_is_only_locked() {
    let node = Node::start();
    let mut first = with_table(&node);
    first.run("BEGIN; SELECT * FROM t FOR UPDATE");
    let insert = "SET lock_timeout = '5s'; INSERT INTO t VALUES (1, 9), (3, 9) ON CONFLICT DO NOTHING RETURNING id";
    assert_eq!(node.connect().ask(insert), "3");
}

#[test]
fn locking_a_view_locks_the_tables_under_it() {
    let node = Node::start();
    let (mut holder, mut reader) = (node.connect(), node.connect());
    holder.run("CREATE TABLE t (n int); CREATE VIEW inner_view AS TABLE t; CREATE VIEW outer_view AS TABLE inner_view");
    holder.run("BEGIN; LOCK outer_view");
    assert_eq!(reader.ask("SET lock_timeout = 1; TABLE t"), "55P03");
}
