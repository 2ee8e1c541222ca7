//! The planner reads few rows for a selective query, by the counts of `EXPLAIN ANALYZE`.

use crate::harness::{Client, Node, on_session_stack};

pub const SHOP: &str = "
    CREATE TABLE customers (id int PRIMARY KEY, email text UNIQUE, region int);
    CREATE TABLE orders (id int PRIMARY KEY, customer_id int, state int, total int);
    CREATE INDEX ON orders (customer_id);
    CREATE INDEX ON orders (state, id);
    INSERT INTO customers SELECT g, 'c' || g, g % 5 FROM generate_series(1, 2000) g;
    INSERT INTO orders SELECT g, 1 + g % 2000, g % 2, g FROM generate_series(1, 8000) g;
    CREATE VIEW spending AS SELECT customer_id, sum(total) AS total FROM orders GROUP BY customer_id;
    CREATE VIEW placed AS SELECT o.id, c.email FROM orders o JOIN customers c ON c.id = o.customer_id";

/// The rows that all the scans of `statement` pass or remove.
pub fn rows_read(client: &mut Client, statement: &str) -> u64 {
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
            "SELECT o.id FROM orders o FULL JOIN customers c ON c.id = o.customer_id WHERE c.email = 'c7'",
            "SELECT c.email FROM orders o FULL JOIN customers c ON c.id = o.customer_id WHERE o.id = 7",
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

pub const JOBS: &str = "
    CREATE TABLE jobs (id int PRIMARY KEY, owner int, priority int, done bool, name text, due timestamp,
                       finished date, parent int);
    INSERT INTO jobs SELECT g, g / 4, g % 3, g > 10, 'job' || g, '2020-01-01'::timestamp + g * interval '1 hour',
                            CASE WHEN g > 10 THEN '2020-01-01'::date + g END, g / 2 FROM generate_series(1, 6000) g;
    CREATE INDEX ON jobs (owner, priority); CREATE INDEX ON jobs (priority DESC, due); CREATE INDEX ON jobs (name);
    CREATE INDEX ON jobs (due); CREATE INDEX ON jobs (finished); CREATE INDEX ON jobs (upper(name));
    CREATE INDEX ON jobs (id) WHERE NOT done; CREATE INDEX ON jobs (id) WHERE parent IN (1, 2, 3);
    CREATE VIEW families AS SELECT j.id, p.name FROM jobs j LEFT JOIN jobs p ON p.id = j.id + 0 AND p.id = j.id";

#[track_caller]
pub fn assert_each_reads_under(rows: u64, statements: &[&str]) {
    let node = Node::start();
    let mut client = node.connect();
    client.run(JOBS);
    let read = statements.iter().map(|statement| (statement, rows_read(&mut client, statement)));
    let excessive: Vec<_> = read.filter(|(_, read)| *read >= rows).collect();
    assert!(excessive.is_empty(), "{excessive:#?}");
}

#[test]
fn keys_serve_conditions_in_the_forms_that_programs_write() {
    assert_each_reads_under(
        100,
        &[
            "SELECT id FROM jobs WHERE finished IS NULL",
            "SELECT id FROM jobs WHERE done = false",
            "SELECT id FROM jobs WHERE parent = 2",
            "SELECT id FROM jobs WHERE name LIKE 'job123' || '%'",
            "SELECT id FROM jobs WHERE id = ANY ('{1,2}'::int2[]::int8[])",
            "SELECT id FROM jobs WHERE id = ANY (ARRAY(SELECT id FROM jobs WHERE owner = 3))",
            "SELECT id FROM jobs WHERE (owner, priority) IN ((1, 2), (7, 1))",
            "SELECT id FROM jobs WHERE upper(name) IN (upper('job1'), upper('job2'))",
            "SELECT id FROM jobs WHERE due > now()",
            "SELECT id FROM jobs WHERE finished < timestamp '2020-02-01 12:00'",
            "SELECT id FROM jobs WHERE (7 IS NULL OR owner = 7) AND (NULL::text IS NULL OR name = NULL)",
            "SELECT id FROM jobs WHERE id = coalesce(7, id)",
            "SELECT id FROM jobs WHERE NOT id > 5",
            "SELECT id FROM jobs WHERE 1 = 0",
            "DELETE FROM jobs WHERE 1 = 0",
            "SELECT * FROM jobs a JOIN jobs b ON b.id IN (a.id * 2, a.id * 2 + 1) WHERE a.id = 9",
            "SELECT * FROM jobs a JOIN jobs b ON b.id = a.parent OR b.owner = a.id WHERE a.id = 9",
            "SELECT * FROM jobs a JOIN jobs b ON b.id = a.id AND b.done OR b.id = a.id AND a.done WHERE a.id < 9",
            "SELECT * FROM jobs WHERE id = 7 AND id IN (SELECT owner FROM jobs)",
            "SELECT * FROM jobs j WHERE id < 9 AND parent IN (SELECT id FROM jobs WHERE done = j.done)",
        ],
    );
}

#[test]
fn conditions_move_to_the_tables_within_a_query() {
    assert_each_reads_under(
        100,
        &[
            "WITH named AS (SELECT * FROM jobs) SELECT * FROM named WHERE id = 7",
            "WITH named AS (SELECT * FROM jobs) SELECT (SELECT count(*) FROM named WHERE owner = j.id) FROM jobs j WHERE id < 9",
            "SELECT * FROM (SELECT owner, rank() OVER (PARTITION BY owner ORDER BY id) FROM jobs) s WHERE owner = 7",
            "SELECT * FROM (SELECT DISTINCT ON (owner) * FROM jobs ORDER BY owner, id) s WHERE owner = 7",
            "SELECT * FROM (SELECT id FROM jobs UNION SELECT owner FROM jobs) s WHERE id = 7",
            "SELECT count(*) FROM jobs GROUP BY owner HAVING owner = 7",
            "SELECT * FROM jobs a JOIN jobs b ON b.id = a.owner WHERE b.id = 5 AND a.done OR b.id = 6",
            "SELECT * FROM jobs j LEFT JOIN (SELECT owner, rank() OVER (PARTITION BY owner) FROM jobs) s
             ON s.owner = j.id WHERE j.id IN (7, 8)",
            "SELECT * FROM (SELECT 'a' AS kind FROM jobs UNION ALL SELECT 'b') s WHERE kind = 'b'",
            "SELECT * FROM families WHERE upper(name) = 'JOB7'",
            "WITH params AS (SELECT now() - interval '1 day' t) SELECT * FROM params, jobs a JOIN jobs b USING (owner)
             WHERE a.due > t ORDER BY a.id LIMIT 9",
            "SELECT min(due), max(due) FROM (SELECT * FROM jobs WHERE name <> '') s",
            "SELECT * FROM families WHERE id IN (SELECT id FROM jobs WHERE owner = 7)",
        ],
    );
}

#[test]
fn a_limit_stops_the_scan_early_if_a_key_gives_the_start_of_the_order() {
    assert_each_reads_under(
        100,
        &[
            "SELECT id FROM jobs ORDER BY due DESC, id DESC LIMIT 9",
            "SELECT id FROM jobs ORDER BY owner, name LIMIT 9",
            "SELECT id FROM jobs ORDER BY priority DESC, due LIMIT 1 FOR UPDATE SKIP LOCKED",
            "SELECT id FROM jobs ORDER BY finished DESC NULLS LAST LIMIT 9",
            "SELECT id FROM jobs WHERE owner > 900 OR owner = 900 AND id > 3601 ORDER BY owner, id LIMIT 9",
            "SELECT min(id), max(id), max(finished) FROM jobs",
            "SELECT lead(name, 3) OVER (ORDER BY id), sum(id) OVER (ORDER BY id) FROM jobs ORDER BY id LIMIT 9",
            "SELECT count(*) OVER (PARTITION BY owner) FROM jobs LIMIT 9",
            "SELECT a.id, count(b.id) FROM jobs a LEFT JOIN jobs b ON b.owner = a.id GROUP BY 1 ORDER BY 1 LIMIT 9",
            "SELECT a.id, b.id FROM jobs a JOIN jobs b ON b.owner = a.id ORDER BY 1, 2 LIMIT 9",
            "SELECT id FROM jobs UNION ALL SELECT owner FROM jobs ORDER BY 1 DESC LIMIT 9",
            "SELECT * FROM (SELECT * FROM jobs ORDER BY due DESC) s LIMIT 9",
            "SELECT * FROM (SELECT row_number() OVER (ORDER BY due) n FROM jobs) s WHERE n BETWEEN 11 AND 20",
        ],
    );
}

#[test]
fn no_subquery_reads_a_whole_table_for_each_row() {
    assert_each_reads_under(
        100_000,
        &[
            "SELECT id FROM jobs a WHERE NOT EXISTS (SELECT FROM jobs b WHERE b.parent = a.parent AND b.name > a.name || '')",
            "SELECT (SELECT count(*) FROM jobs b WHERE b.parent = a.id) FROM jobs a",
            "SELECT (SELECT max(id) FROM jobs b WHERE b.parent = a.id) FROM jobs a",
            "SELECT (SELECT count(*) FROM jobs b WHERE b.parent > a.id) FROM jobs a ORDER BY parent LIMIT 3",
            "SELECT count(*) FROM (SELECT (SELECT count(*) FROM jobs b WHERE b.parent > a.id) FROM jobs a) s",
            "WITH kept AS MATERIALIZED (SELECT parent FROM jobs) SELECT id FROM jobs WHERE EXISTS (SELECT FROM kept WHERE parent = id)",
            "SELECT id FROM jobs WHERE NOT EXISTS (SELECT FROM generate_series(1, 5000) g WHERE g = id)",
            "DELETE FROM jobs a USING jobs b WHERE a.parent = b.parent AND a.id < b.id",
        ],
    );
}

#[test]
fn a_volatile_with_query_runs_once_and_for_all_its_rows() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    client.run("CREATE SEQUENCE numbers");
    let numbered = "WITH numbered AS (SELECT id, nextval('numbers') n FROM customers)";
    assert_eq!(client.ask(&format!("{numbered} SELECT n FROM numbered WHERE id = 7")), "7");
    let twice = "SELECT (SELECT n FROM numbered WHERE id = c.id) FROM customers c WHERE id < 3";
    assert_eq!(client.ask(&format!("{numbered} {twice}")), "2001; 2002");
    assert_eq!(client.ask("SELECT currval('numbers')"), "4000");
    let sorted = "SELECT (SELECT nextval('numbers') WHERE id > 0) FROM customers ORDER BY region, id LIMIT 1";
    assert_eq!(client.ask(sorted), "4005");
}

#[test]
fn a_condition_with_a_side_effect_runs_only_for_rows_that_meet_the_others() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    client.run("SELECT id FROM orders WHERE pg_try_advisory_lock(id) AND total = 7");
    assert_eq!(client.ask("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"), "1");
}

#[test]
fn an_outer_join_that_changes_nothing_is_left_out() {
    assert_each_reads_under(6001, &["SELECT count(*) FROM families"]);
}

#[test]
fn a_queue_is_polled_by_its_partial_index_even_if_many_jobs_wait() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("CREATE TABLE outbox (id int PRIMARY KEY, sent date); CREATE INDEX ON outbox (id) WHERE sent IS NULL");
    client.run("INSERT INTO outbox SELECT g, CASE WHEN g < 20000 THEN current_date END FROM generate_series(1, 25000) g");
    assert_eq!(
        rows_read(&mut client, "SELECT * FROM outbox WHERE sent IS NULL ORDER BY id LIMIT 9"),
        9
    );
}

#[test]
fn explain_takes_analyze_and_verbose_without_brackets() {
    let node = Node::start();
    let mut client = node.connect();
    for (options, has_run) in [("ANALYZE", true), ("ANALYSE VERBOSE", true), ("VERBOSE", false)] {
        let plan = client.ask(&format!("EXPLAIN {options} SELECT 1"));
        assert!(plan.starts_with("Result") && plan.contains("actual") == has_run, "{plan}");
    }
}

#[test]
fn a_row_that_a_query_would_not_look_at_causes_no_error() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(JOBS);
    let some = "SELECT count(*) FROM jobs j WHERE id < 50 AND";
    let guarded = "j.priority <> 0 AND owner = 10 / j.priority";
    for (query, answer) in [
        (
            format!(
                "{some} (SELECT count(*) FROM jobs WHERE parent = j.id AND 1 / (id - 900) = 0) = 2"
            ),
            "49",
        ),
        (
            format!(
                "{some} EXISTS (SELECT FROM (SELECT owner FROM jobs UNION SELECT 1) s WHERE {guarded})"
            ),
            "33",
        ),
        (format!("{some} EXISTS (SELECT FROM jobs GROUP BY owner HAVING {guarded})"), "33"),
        (format!("{some} (id > 0 OR id = ANY ((SELECT ARRAY[id] FROM jobs)::int[]))"), "49"),
        ("DELETE FROM jobs WHERE (SELECT 0) <> 0 AND id = 1 / (SELECT 0) RETURNING id".into(), ""),
    ] {
        assert_eq!(client.ask(&query), answer, "{query}");
    }
}

#[test]
fn a_with_query_that_no_key_serves_runs_once_for_all_the_rows_that_read_it() {
    assert_each_reads_under(
        7000,
        &[
            "WITH mean AS (SELECT avg(owner) FROM jobs)
             SELECT id FROM jobs WHERE id < 99 AND EXISTS (SELECT FROM mean WHERE avg > id)",
            "WITH sizes AS (SELECT parent % 9 AS class, count(*) FROM jobs GROUP BY 1)
             SELECT * FROM jobs, LATERAL (SELECT count FROM sizes WHERE class = id) s WHERE id < 99",
        ],
    );
}

fn chain_of(links: usize, body: &str) -> String {
    let link = |number: usize| {
        format!(", c{} AS ({})", number + 1, body.replace("previous", &format!("c{number}")))
    };
    format!(
        "WITH c0 AS (SELECT 1 id, 5 k){} SELECT id FROM c{links} WHERE k = 5",
        (0..links).map(link).collect::<String>()
    )
}

#[test]
fn a_long_chain_of_with_queries_is_answered_or_refused() {
    on_session_stack(|| {
        let node = Node::start();
        let mut client = node.connect();
        let doubling = "SELECT id, CASE WHEN k < 0 THEN -k ELSE k END k FROM previous";
        assert_eq!(client.ask(&chain_of(40, doubling)), "1");
        let deep = chain_of(
            700,
            "SELECT DISTINCT ON (1) id, k FROM previous GROUP BY 1, 2 ORDER BY 1, 2 LIMIT 9",
        );
        for statement in [format!("EXPLAIN {deep}"), format!("EXPLAIN ANALYZE {deep}"), deep] {
            let answer = client.ask(&statement);
            assert!(answer == "54001" || answer == "1" || answer.contains("Unique"), "{answer}");
        }
    });
}

#[test]
fn a_join_of_many_tables_begins_with_the_one_that_is_filtered() {
    let details: String =
        (0..14).map(|it| format!(" LEFT JOIN jobs d{it} ON d{it}.id = j.id + {it}")).collect();
    let query = format!(
        "SELECT * FROM jobs j JOIN jobs o ON o.id = j.owner{details} WHERE o.name = 'job7'"
    );
    assert_each_reads_under(100, &[&query]);
}

#[test]
fn explain_execute_shows_the_plan_for_the_given_values() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    client.run("PREPARE find (int) AS SELECT * FROM customers WHERE $1 IS NULL OR id = $1");
    assert_eq!(rows_read(&mut client, "EXECUTE find (7)"), 1);
    assert_eq!(rows_read(&mut client, "EXECUTE find (NULL)"), 2000);
}

/// 6,000 tasks, of which seven share each `due`. It is null for some, and falls as the id rises.
#[test]
fn system_views_are_looked_up_by_the_name_of_a_relation_in_any_schema() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    client.run(
        "CREATE SCHEMA old; CREATE TEMPORARY TABLE orders (note text UNIQUE);
         CREATE TABLE old.orders (id serial PRIMARY KEY, customer_id int REFERENCES customers,
                                  home text DEFAULT 'old'::regnamespace::text, code text UNIQUE CHECK (code <> ''))",
    );
    for (view, column) in [
        ("pg_class", "relname"),
        ("pg_tables", "tablename"),
        ("pg_indexes", "tablename"),
        ("information_schema.tables", "table_name"),
        ("information_schema.columns", "table_name"),
        ("information_schema.table_constraints", "table_name"),
        ("information_schema.key_column_usage", "table_name"),
    ] {
        for value in ["'orders'", "'orders'::text", "'orders'::varchar"] {
            let plan = client.ask(&format!("EXPLAIN SELECT FROM {view} WHERE {column} = {value}"));
            assert!(plan.contains("View Lookup"), "{view} by {value}: {plan}");
        }
        for name in client
            .ask("SELECT relname FROM pg_class WHERE oid >= 16384 OR relname = 'pg_am'")
            .split("; ")
        {
            let found = client.ask(&format!("SELECT * FROM {view} WHERE {column} = '{name}'"));
            let filtered =
                client.ask(&format!("SELECT * FROM {view} WHERE {column} || '' = '{name}'"));
            assert_eq!(found, filtered, "{name} in {view}");
        }
    }
}

#[test]
fn lookups_in_a_system_view_with_fixed_and_changing_keys_get_their_own_rows() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    let query =
        "SELECT (SELECT count(*) FROM pg_class WHERE relname = 'orders' AND relkind = c.relkind),
                (SELECT relname FROM pg_class WHERE oid = c.oid)
         FROM pg_class c WHERE relname IN ('customers', 'placed') ORDER BY 2";
    assert_eq!(client.ask(query), "1 | customers; 0 | placed");
}

#[test]
fn a_moving_frame_computes_the_argument_of_each_row_once() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("CREATE SEQUENCE computed");
    let query = "SELECT min(nextval('computed')) OVER (ROWS BETWEEN 1 FOLLOWING AND 2 FOLLOWING) FROM generate_series(1, 5)";
    assert_eq!(client.ask(query), "1; 2; 3; 4; NULL");
}

#[test]
fn a_long_moving_frame_gives_each_row_its_own_members() {
    let node = Node::start();
    let mut client = node.connect();
    let query = "SELECT bool_and(low = greatest(g - 5, 1) AND total = least(g, 6) * (low + g) / 2)
                 FROM (SELECT g, min(g) OVER w AS low, sum(g) OVER w AS total FROM generate_series(1, 900) g
                       WINDOW w AS (ROWS 5 PRECEDING)) s";
    assert_eq!(client.ask(query), "t");
}

#[test]
fn a_filter_computes_its_fixed_values_ahead_but_raises_no_error_for_one_that_no_row_needs() {
    let node = Node::start();
    let mut client = node.connect();
    let query = "SELECT count(*) FROM generate_series(1, 99) g
                 WHERE g > length(current_user) OR g < 0 AND current_setting('no.such') = ''";
    assert_eq!(client.ask(query), "91");
}
