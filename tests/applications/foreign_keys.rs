//! Foreign keys between concurrent transactions.

use std::thread;

use super::wait_for_one_lock_waiter;
use crate::support::Node;

const ORPHANS: &str = "SELECT count(*) FROM child WHERE parent NOT IN (SELECT id FROM parent)";

fn family(action: &str) -> Node {
    let node = Node::primary();
    node.sql(&format!(
        "CREATE TABLE parent (id int PRIMARY KEY, name text); INSERT INTO parent VALUES (1, 'a');
         CREATE TABLE child (id serial PRIMARY KEY, parent int REFERENCES parent {action})"
    ));
    node
}

/// Runs `second` while the transaction of `first` is open, and returns how it ends once that commits.
fn second_outcome(node: &Node, first: &str, second: &str) -> Option<String> {
    let (mut holder, mut waiter) = (node.connect(), node.connect());
    holder.sql(&format!("BEGIN; {first}"));
    waiter.submit(second);
    wait_for_one_lock_waiter(node);
    holder.sql("COMMIT");
    waiter.answer().error.map(|error| error.code)
}

const ADD_CHILD: &str = "INSERT INTO child (parent) VALUES (1)";
const DELETE_PARENT: &str = "DELETE FROM parent";

#[test]
fn a_parent_cannot_go_while_a_child_is_being_added() {
    assert_eq!(second_outcome(&family(""), ADD_CHILD, DELETE_PARENT).unwrap(), "23503");
}

#[test]
fn a_child_cannot_be_added_while_its_parent_goes() {
    assert_eq!(second_outcome(&family(""), DELETE_PARENT, ADD_CHILD).unwrap(), "23503");
}

#[test]
fn a_cascade_takes_the_child_that_it_waited_for() {
    let node = family("ON DELETE CASCADE");
    assert_eq!(second_outcome(&node, ADD_CHILD, DELETE_PARENT), None);
    assert_eq!(node.sql("SELECT count(*) FROM child"), "0");
}

#[test]
fn a_cascade_fails_on_a_child_that_its_snapshot_lacks() {
    let node = family("ON DELETE CASCADE");
    let mut deleter = node.connect();
    deleter.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM child");
    node.sql(ADD_CHILD);
    assert_eq!(deleter.sqlstate(DELETE_PARENT), "40001");
}

#[test]
fn a_new_child_does_not_block_a_change_to_its_parents_other_columns() {
    let node = family("");
    let mut adder = node.connect();
    adder.sql(&format!("BEGIN; {ADD_CHILD}"));
    assert_eq!(node.sql("UPDATE parent SET name = 'b' RETURNING name"), "b");
    assert_eq!(node.sqlstate("SELECT FROM parent FOR UPDATE NOWAIT"), "55P03");
}

#[test]
fn a_prepared_child_protects_its_parent_across_a_crash() {
    let mut node = family("");
    node.sql(&format!("BEGIN; {ADD_CHILD}; PREPARE TRANSACTION 'child'"));
    node.kill();
    node.start();
    assert_eq!(node.sqlstate(&format!("SET lock_timeout = 1; {DELETE_PARENT}")), "55P03");
    node.sql("COMMIT PREPARED 'child'");
    assert_eq!(node.sqlstate(DELETE_PARENT), "23503");
}

#[test]
fn racing_writers_leave_no_orphan() {
    let node = family("ON DELETE CASCADE ON UPDATE CASCADE");
    let race = |statement: &str| {
        let mut connection = node.connect();
        for turn in 0..300 {
            let answer = connection.query(&statement.replace('?', &(turn % 3).to_string()));
            let code = answer.error.map(|error| error.code);
            assert!(matches!(code.as_deref(), None | Some("23503" | "23505" | "40P01" | "40001")));
            assert_eq!(connection.sql(ORPHANS), "0");
        }
    };
    thread::scope(|scope| {
        for statement in [
            "INSERT INTO parent VALUES (?)",
            "INSERT INTO child (parent) VALUES (?)",
            "DELETE FROM parent WHERE id = ?",
            "UPDATE parent SET id = (id + 1) % 3 WHERE id = ?",
        ] {
            scope.spawn(move || race(statement));
        }
    });
}

#[test]
fn a_large_cascade_is_streamed_row_by_row() {
    let node = family("ON DELETE CASCADE");
    node.sql("INSERT INTO child (parent) SELECT 1 FROM generate_series(1, 100000)");
    node.create_slot("s");
    node.sql(DELETE_PARENT);
    let deletes = "SELECT count(*) FROM pg_logical_slot_peek_changes('s', NULL, NULL)
                   WHERE data LIKE 'table public.child: DELETE%'";
    assert_eq!(node.sql(deletes), "100000");
}
