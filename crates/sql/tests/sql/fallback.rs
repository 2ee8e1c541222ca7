//! A scan in the wanted order falls back on a sort if few rows pass its filter.

use crate::harness::Node;
use crate::planner::rows_read;

const TASKS: &str = "
    CREATE TABLE tasks (id int PRIMARY KEY, due int, kind int, note text);
    CREATE INDEX ON tasks (due);
    INSERT INTO tasks SELECT g, nullif((6000 - g) / 7, 400), g % 1000, g::text FROM generate_series(1, 6000) g";

#[test]
fn an_ordered_scan_that_finds_few_rows_stops_following_its_index() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TASKS);
    for condition in ["kind = -1", "kind = 7", "note = '3'"] {
        let query = format!("SELECT * FROM tasks WHERE {condition} ORDER BY due LIMIT 10");
        let plan = client.ask(&format!("EXPLAIN {query}"));
        assert!(plan.contains("tasks_due_idx"), "{plan}");
        let read = rows_read(&mut client, &query);
        assert!(read < 1500, "{query} read {read} rows by its index");
    }
}

#[test]
fn an_ordered_scan_that_falls_back_returns_each_row_once_and_in_order() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TASKS);
    // The last condition passes too many rows to sort, and all of them late.
    for condition in ["kind = 7", "kind % 97 = 0", "note BETWEEN '77' AND '78'", "id + 0 < 3000"] {
        for order in ["due, id", "due DESC, id DESC", "due DESC, id", "due NULLS FIRST, note"] {
            for ending in ["LIMIT 40", "LIMIT 5 OFFSET 30", "LIMIT 40 FOR UPDATE"] {
                let query = |order: &str| {
                    format!(
                        "SELECT id, note FROM tasks WHERE {condition} ORDER BY {order} {ending}"
                    )
                };
                let sorted = client.ask(&query(&order.replace("due", "due + 0")));
                assert_eq!(client.ask(&query(order)), sorted, "{}", query(order));
            }
        }
    }
}

#[test]
fn a_fallback_raises_no_error_for_a_row_that_the_limit_leaves_unread() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TASKS);
    for failing in ["1 / (id - 1) = 0", "repeat('x', (id = 1)::int * 2000000000) = ''"] {
        let query =
            format!("SELECT id FROM tasks WHERE {failing} AND id + 0 = 2000 ORDER BY due LIMIT 1");
        assert_eq!(client.ask(&query), "2000");
    }
}

#[test]
fn an_ordered_scan_does_not_fall_back_for_a_costly_filter_or_for_wide_rows() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TASKS);
    assert_eq!(
        rows_read(&mut client, "SELECT * FROM tasks WHERE note ILIKE '%x%' ORDER BY due LIMIT 9"),
        6000
    );
    client.run("DROP TABLE tasks");
    client.run(&TASKS.replace("g::text", "repeat('x', 2000)"));
    assert_eq!(
        rows_read(&mut client, "SELECT * FROM tasks WHERE kind = -1 ORDER BY due LIMIT 9"),
        6000
    );
}

#[test]
fn a_prepared_statement_falls_back_with_its_current_arguments() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TASKS);
    client
        .run("PREPARE next AS SELECT id FROM tasks WHERE kind = $1 ORDER BY due LIMIT 1 OFFSET 5");
    for kind in 1..20 {
        assert_eq!(client.ask(&format!("EXECUTE next({kind})")), kind.to_string());
    }
}
