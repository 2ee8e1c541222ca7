//! Keys narrow a scan even where no condition compares their first column with a constant.

use crate::harness::Node;
use crate::planner::{JOBS, SHOP, assert_each_reads_under, rows_read};

#[test]
fn a_key_serves_a_condition_on_a_later_column_if_the_first_has_few_values() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(
        "CREATE TYPE stage AS ENUM ('new', 'done');
         CREATE TABLE tickets (tenant text, id int, stage stage, day date, owner uuid, n int8, PRIMARY KEY (tenant, id));
         CREATE INDEX ON tickets (stage, day); CREATE INDEX ON tickets (owner, stage, n);
         INSERT INTO tickets SELECT 't' || g % 7, g, CASE WHEN g % 3 > 0 THEN 'done'::stage END, '2020-01-01'::date + g,
                                    md5((g % 2)::text)::uuid, -g FROM generate_series(1, 9000) g",
    );
    for _ in 0..2 {
        for (condition, ids) in [
            ("id = 5000", "5000"),
            ("id IN (9, 8000)", "9; 8000"),
            ("day < '2020-01-05'", "1; 2; 3"),
            ("n = -6", "6"),
            ("owner = md5('1')::uuid AND n > -4", "1; 3"),
            ("tenant > 't2' AND id BETWEEN 12 AND 17", "12; 13; 17"),
        ] {
            let query = format!("SELECT id FROM tickets WHERE {condition} ORDER BY id");
            assert_eq!(client.ask(&query), ids, "{condition}");
            assert!(rows_read(&mut client, &query) < 10, "{condition}");
        }
        let common = client.ask("EXPLAIN SELECT * FROM tickets WHERE day > '2020-01-05'");
        assert!(common.starts_with("Seq Scan"), "{common}");
        client.run("CHECKPOINT");
    }
    client.run("PREPARE bump AS UPDATE tickets SET id = id + 9000 WHERE id = $1 RETURNING id");
    for id in [1, 2, 9002, 3] {
        assert_eq!(client.ask(&format!("EXECUTE bump({id})")), (id + 9000).to_string());
    }
}

#[test]
fn a_long_list_of_ranges_is_read_by_a_key() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    let ranges: Vec<_> = (1..=60).map(|it| format!("id BETWEEN {it}00 AND {it}01")).collect();
    let query = format!("SELECT count(*) FROM orders WHERE {}", ranges.join(" OR "));
    assert_eq!(client.ask(&query), "120");
    assert!(rows_read(&mut client, &query) <= 120);
}

#[test]
fn a_few_joined_rows_narrow_the_scan_whatever_they_are_compared_by() {
    let two = "(VALUES (7, 'job90'), (900, 'job5')) v (id, name)";
    assert_each_reads_under(
        100,
        &[
            "WITH cut AS (SELECT max(due) - interval '9 hours' t FROM jobs) SELECT name FROM jobs, cut WHERE due > t",
            "SELECT name FROM jobs, (SELECT 1 n WHERE false) s WHERE due > now() - n * interval '30 years'",
            "SELECT name FROM jobs, (SELECT ARRAY[1, 2] ids) s WHERE id = ANY (ids)",
            &format!(
                "SELECT jobs.name FROM jobs, {two} WHERE due < timestamp '2020-01-01' + v.id * interval '1 min'"
            ),
        ],
    );
    let node = Node::start();
    let mut client = node.connect();
    client.run(JOBS);
    client.run("CREATE SEQUENCE tested");
    // The row's own condition counts the rows that the scan reads.
    for (condition, changed) in [
        ("j.id BETWEEN v.id AND v.id + 1", "7; 8; 900; 901"),
        ("j.id = v.id OR j.name = v.name", "5; 7; 90; 900"),
        ("j.owner = v.id AND j.priority = v.id % 3 - 1", "30"),
        ("v.id <> 7 AND j.id = 8930 / (v.id - 7)", "10"),
    ] {
        let update = format!(
            "WITH changed AS (UPDATE jobs j SET done = true FROM {two}
                              WHERE ({condition}) AND (SELECT nextval('tested') WHERE j.id > 0) > 0 RETURNING j.id)
             SELECT id FROM changed ORDER BY id"
        );
        assert_eq!(client.ask(&update), changed, "{condition}");
        assert_eq!(client.ask("SELECT currval('tested') < 100"), "t", "{condition}");
    }
}

const TENANTS: &str = "
    CREATE TABLE boards (tenant int, id int, PRIMARY KEY (tenant, id));
    CREATE TABLE cards (tenant int, id int, board serial, rank int, PRIMARY KEY (tenant, id),
                        FOREIGN KEY (tenant, board) REFERENCES boards ON DELETE SET DEFAULT (board));
    CREATE INDEX ON cards (board, rank);
    INSERT INTO boards SELECT 1, generate_series(1, 3000);
    INSERT INTO cards SELECT 1, g, 3001 - g, -g FROM generate_series(1, 3000) g";

#[test]
fn a_subquery_of_rows_is_looked_up_by_all_the_columns_of_a_key() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TENANTS);
    for query in [
        "SELECT board FROM cards WHERE (id, tenant) IN (VALUES (1, 1), (2, 1), (3, NULL), (4, 2))",
        "SELECT board FROM cards c WHERE EXISTS (SELECT FROM boards WHERE tenant = c.tenant AND id = c.id AND id < 3)",
    ] {
        assert_eq!(client.ask(query), "3000; 2999");
        assert!(rows_read(&mut client, query) < 20, "{query}");
    }
}

#[test]
fn a_foreign_key_finds_children_by_the_more_selective_of_two_keys_that_fit_in_part() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TENANTS);
    client.run("UPDATE cards SET board = 3000 WHERE id = 2; DELETE FROM boards WHERE id = 3000");
    // The default numbers the children as they are found, and only the index has the second card first.
    assert_eq!(client.ask("SELECT board FROM cards WHERE id < 3 ORDER BY id"), "2; 1");
}

#[test]
fn an_array_that_is_computed_from_constants_is_searched_as_a_list() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(SHOP);
    let query = "SELECT count(*) FROM orders WHERE total::numeric = ANY (string_to_array('3,1,2', ',')::int2[]::int[])";
    assert_eq!(client.ask(query), "3");
    let plan = client.ask(&format!("EXPLAIN {query}"));
    assert!(plan.contains("IN (1, 2, 3)"), "{plan}");
}

#[test]
fn a_value_that_a_join_would_not_compute_causes_no_error() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(JOBS);
    let update = "UPDATE jobs SET done = true FROM (VALUES (7), (8)) v (n)
                  WHERE id BETWEEN n AND n AND (id > 0 OR name = repeat('x', n * 200000000)) RETURNING id";
    assert_eq!(client.ask(update), "7; 8");
}
