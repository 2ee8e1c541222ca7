//! The planner reads few rows for a selective query, by the counts of `EXPLAIN ANALYZE`.

use crate::harness::{Client, Node};

const SHOP: &str = "
    CREATE TABLE customers (id int PRIMARY KEY, email text UNIQUE, region int);
    CREATE TABLE orders (id int PRIMARY KEY, customer_id int, state int, total int);
    CREATE INDEX ON orders (customer_id);
    CREATE INDEX ON orders (state, id);
    INSERT INTO customers SELECT g, 'c' || g, g % 5 FROM generate_series(1, 2000) g;
    INSERT INTO orders SELECT g, 1 + g % 2000, g % 2, g FROM generate_series(1, 8000) g;
    CREATE VIEW spending AS SELECT customer_id, sum(total) AS total FROM orders GROUP BY customer_id;
    CREATE VIEW placed AS SELECT o.id, c.email FROM orders o JOIN customers c ON c.id = o.customer_id";

/// The rows that all the scans of `statement` pass or remove.
fn rows_read(client: &mut Client, statement: &str) -> u64 {
    let plan = client.ask(&format!("EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF) {statement}"));
    assert!(plan.contains("Execution Time"), "{statement}: {plan}");
    let number_after = |line: &str, label| -> Option<u64> {
        line.split_once(label)?.1.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
    };
    let counts = plan.split("; ").filter_map(|line| match line.contains(" on ") {
        true => number_after(line, "actual rows="),
        false => number_after(line, "Removed by Filter: "),
    });
    counts.sum()
}

#[test]
fn selective_queries_read_few_rows_in_memory_and_on_disk() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    for _ in 0..2 {
        for statement in [
            "SELECT o.id FROM orders o JOIN customers c ON c.id = o.customer_id WHERE c.email = 'c7'",
            "SELECT o.id FROM orders o LEFT JOIN customers c ON c.id = o.customer_id WHERE c.email = 'c7'",
            "SELECT * FROM orders o LEFT JOIN customers c ON c.id = customer_id ORDER BY o.id DESC LIMIT 9",
            "SELECT * FROM customers c JOIN orders o ON c.id = customer_id ORDER BY o.id LIMIT 9",
            "SELECT id FROM orders WHERE customer_id IN (SELECT id FROM customers WHERE id < 5)",
            "SELECT id FROM orders WHERE EXISTS (SELECT FROM customers WHERE id = customer_id AND email = 'c7')",
            "SELECT id FROM orders WHERE (state, id) > (0, 7000) ORDER BY state, id LIMIT 9",
            "SELECT id FROM orders WHERE id = 5 OR customer_id = 7",
            "SELECT id FROM orders WHERE state = 1 AND customer_id = 8",
            "SELECT * FROM placed WHERE email = 'c7'",
            "SELECT * FROM placed ORDER BY id DESC LIMIT 9",
            "SELECT * FROM customers c LEFT JOIN spending s ON s.customer_id = c.id WHERE c.id = 7",
            "SELECT * FROM (SELECT id FROM orders UNION ALL SELECT id FROM customers) both_ WHERE id = 7",
            "SELECT attname FROM pg_class c JOIN pg_attribute ON attrelid = c.oid WHERE c.oid = 'orders'::regclass",
            "UPDATE orders SET total = 0 FROM customers c WHERE c.id = customer_id AND email = 'c7'",
            "DELETE FROM orders WHERE id IN (SELECT id FROM orders ORDER BY id LIMIT 3 FOR UPDATE SKIP LOCKED)",
        ] {
            let read = rows_read(&mut client, statement);
            assert!((1..100).contains(&read), "{statement} read {read} rows");
        }
        client.run("CHECKPOINT");
    }
}

#[test]
fn a_subquery_with_no_index_to_use_is_not_run_for_every_row() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    let query =
        "SELECT id FROM customers c WHERE NOT EXISTS (SELECT FROM orders WHERE total = -c.id)";
    assert!(rows_read(&mut client, query) < 200_000);
}

#[test]
fn a_condition_that_can_fail_sees_no_row_that_a_view_hides() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("CREATE TABLE notes (id int, body text); INSERT INTO notes VALUES (NULL, 'secret'), (1, '1')");
    client.run(
        "CREATE VIEW shown AS SELECT n.body FROM notes n, (VALUES (1)) v (id) WHERE n.id = v.id",
    );
    assert_eq!(client.ask("SELECT body FROM shown WHERE body::int = 1"), "1");
}

#[test]
fn a_large_subquery_does_not_replace_a_narrow_range() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    let query = "SELECT count(*) FROM customers c JOIN orders o ON o.id BETWEEN c.id AND c.id + 2
                 WHERE o.id IN (SELECT id FROM orders) AND c.id < 50";
    assert!(rows_read(&mut client, query) < 10_000);
}

#[test]
fn what_can_fail_or_vary_is_computed_where_it_is_written() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    client.run("CREATE SEQUENCE numbers; CREATE TABLE notes (id int PRIMARY KEY, body text)");
    client.run("INSERT INTO notes VALUES (1, '7'), (2, 'x')");
    let odd_notes = "orders o JOIN notes n ON n.id = o.total AND o.state + 0 = 1";
    for (query, answer) in [
        (format!("SELECT email FROM {odd_notes} JOIN customers c ON c.id = body::int"), "c7"),
        (format!("SELECT count(*) FROM {odd_notes}, generate_series(1, body::int)"), "7"),
        ("SELECT count((SELECT id FROM orders WHERE body <> 'x' AND id = body::int)) FROM notes".into(), "1"),
        ("SELECT n FROM (SELECT id, nextval('numbers') n FROM customers) s ORDER BY id DESC LIMIT 1".into(), "2000"),
        (
            "SELECT DISTINCT count(*) FROM customers a JOIN customers b ON a.id = b.id AND random() < 0.5
             CROSS JOIN notes GROUP BY a.id".into(),
            "2",
        ),
    ] {
        assert_eq!(client.ask(&query), answer, "{query}");
    }
}
