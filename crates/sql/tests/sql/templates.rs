//! A prepared statement keeps its plan from its second run on, and that must never show.

use crate::concurrency::while_waiting;
use crate::harness::{Client, Node};

const READ: &str = "PREPARE read (int) AS SELECT v FROM t WHERE id = $1";

/// A table `t`, and a session that has run `read` often enough to have kept its plan.
fn reader(node: &Node) -> Client {
    let mut client = node.connect();
    client.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')",
    );
    client.run(READ);
    assert_eq!(
        [1, 2, 1, 3].map(|id| client.ask(&format!("EXECUTE read({id})"))),
        ["a", "b", "a", ""]
    );
    client
}

#[test]
fn every_kind_of_statement_takes_the_values_of_each_run() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("CREATE TABLE t (id bigint PRIMARY KEY, n int DEFAULT 7 CHECK (n < 100))");
    for (statement, answers) in [
        ("INSERT INTO t VALUES ($1) RETURNING id + $1, n", ["2 | 7", "4 | 7", "6 | 7"]),
        ("UPDATE t SET n = $1 * 40 WHERE id = $1 RETURNING n", ["40", "80", "23514"]),
        ("SELECT id FROM t WHERE id > $1 - 1 ORDER BY id DESC LIMIT $1", ["3", "3; 2", "3"]),
        ("SELECT n FROM t WHERE id BETWEEN $1 AND $1 FOR UPDATE", ["40", "80", "7"]),
        ("SELECT id FROM t WHERE id IN ($1, $1 + 2)", ["1; 3", "2", "3"]),
        (
            "SELECT b.n + $1 FROM t a JOIN t b ON b.id = a.id + 1 AND b.n > $1 WHERE a.id = $1",
            ["81", "9", ""],
        ),
        (
            "SELECT x FROM t a, LATERAL (SELECT b.id * $1 + a.id x FROM t b WHERE b.id > a.id LIMIT 1) s WHERE a.id = 1",
            ["3", "5", "7"],
        ),
        (
            "SELECT DISTINCT id / $1, string_agg(n || '', '+' ORDER BY id % $1, id) FILTER (WHERE id <> $1) FROM t GROUP BY 1 ORDER BY 1 LIMIT 1 OFFSET $1 - 1",
            ["1 | NULL", "1 | 7", ""],
        ),
        ("SELECT (SELECT n FROM t WHERE id = $1)", ["40", "80", "7"]),
        (
            "INSERT INTO t VALUES ($1) ON CONFLICT (id) DO UPDATE SET n = $1 WHERE $1 <> 2 RETURNING n",
            ["1", "", "3"],
        ),
        ("DELETE FROM t WHERE id = $1 RETURNING n", ["1", "80", "3"]),
    ] {
        client.run(&format!("DEALLOCATE ALL; PREPARE it (int) AS {statement}"));
        assert_eq!(
            [1, 2, 3].map(|n| client.ask(&format!("EXECUTE it({n})"))),
            answers,
            "{statement}"
        );
    }
}

#[test]
fn a_kept_plan_follows_the_catalog_whoever_changes_it() {
    let node = Node::start();
    let mut client = reader(&node);
    node.connect().run("TRUNCATE t; INSERT INTO t VALUES (1, 'new')");
    assert_eq!(client.ask("EXECUTE read(1)"), "new");
    client.run("BEGIN; TRUNCATE t; INSERT INTO t VALUES (1, 'own')");
    assert_eq!(client.ask("EXECUTE read(1)"), "own");
    client.run("ROLLBACK");
    assert_eq!(client.ask("EXECUTE read(1)"), "new");
}

#[test]
fn a_kept_plan_follows_the_search_path_and_the_role() {
    let node = Node::start();
    let mut client = reader(&node);
    client.run("CREATE ROLE guest; CREATE SCHEMA other; CREATE TABLE other.t (id int, v text)");
    assert_eq!(client.ask("EXECUTE read(1)"), "a");
    assert_eq!(client.ask("SET search_path = other; EXECUTE read(1)"), "");
    assert_eq!(client.ask("RESET search_path; EXECUTE read(1)"), "a");
    assert_eq!(client.ask("SET ROLE guest; EXECUTE read(1)"), "42501");
}

#[test]
fn a_kept_plan_waits_for_its_lock_and_then_reads_the_table_as_it_has_become() {
    let node = Node::start();
    let mut first = reader(&node);
    let warm_then_wait = format!(
        "{READ}; EXECUTE read(0); EXECUTE read(0); COMMIT; SELECT pg_advisory_lock(1); EXECUTE read(1)"
    );
    first.run("SELECT pg_advisory_lock(1)");
    let answer = while_waiting(&node, &warm_then_wait, |pid| {
        first.run(
            "BEGIN; TRUNCATE t; INSERT INTO t VALUES (1, 'new'); SELECT pg_advisory_unlock(1)",
        );
        let event = format!("SELECT wait_event FROM pg_stat_activity WHERE pid = {pid}");
        let mut watcher = node.connect();
        while watcher.ask(&event) != "relation" {}
        first.run("COMMIT");
    });
    assert!(answer.ends_with("; new"), "{answer}");
}

#[test]
fn a_kept_plan_takes_the_locks_that_a_new_one_would() {
    let node = Node::start();
    let (mut client, mut rival) = (node.connect(), node.connect());
    client.run("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY); CREATE VIEW v AS TABLE t");
    rival.run("SET lock_timeout = 1");
    for (query, blocked) in [
        ("SELECT id FROM v", "DROP VIEW v"),
        ("SELECT t.id FROM t LEFT JOIN u USING (id)", "DROP TABLE u"),
        ("SELECT id FROM t FOR UPDATE", "BEGIN; LOCK t IN EXCLUSIVE MODE"),
    ] {
        client.run(&format!("DEALLOCATE ALL; PREPARE it AS {query}; EXECUTE it; EXECUTE it"));
        client.run("BEGIN; EXECUTE it");
        assert_eq!(rival.ask(blocked), "55P03", "{query}");
        client.run("COMMIT");
    }
}

#[test]
fn a_kept_plan_is_given_up_once_a_value_has_made_it_read_far_more_than_expected() {
    let node = Node::start();
    let mut client = node.connect();
    // Either index has one row for nearly every value, and they give the rows 1 and 2 in opposite orders.
    client.run(
        "CREATE TABLE t (id int PRIMARY KEY, a int, b int, rank int); CREATE INDEX ON t (a, id); CREATE INDEX ON t (b, rank);
         INSERT INTO t SELECT g, CASE WHEN g < 900 THEN 0 ELSE g END, CASE WHEN g < 3 THEN 0 ELSE g END, -g
         FROM generate_series(1, 9000) g;
         PREPARE pair (int, int) AS SELECT id FROM t WHERE a = $1 AND b = $2",
    );
    let [planned, kept] = ["2; 1", "1; 2"];
    assert_eq!(
        [(); 4].map(|()| client.ask("EXECUTE pair(0, 0)")),
        [planned, kept, planned, planned]
    );
}
