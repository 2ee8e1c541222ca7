//! Deep, long and malformed statements get an answer or an error, and never a crash.

use fastrand::Rng;

use crate::harness::{Node, on_session_stack};

/// Ways to nest: what begins the statement, each level's opening, the core, each level's closing.
const SHAPES: &[[&str; 4]] = &[
    ["SELECT ", "(", "a", ")"],
    ["SELECT ", "abs(", "a", ")"],
    ["SELECT ", "coalesce(", "a", ", 1)"],
    ["SELECT ", "nullif(", "a", ", 1.5)"],
    ["SELECT ", "- ", "a", ""],
    ["SELECT ", "NOT ", "a = 1", ""],
    ["SELECT ", "", "a", " + a"],
    ["SELECT ", "", "a", " || ''"],
    ["SELECT ", "", "a", "::text::int"],
    ["SELECT ", "", "a", " IS NOT NULL"],
    ["SELECT ", "", "a = 1", " OR a = 2"],
    ["SELECT ", "", "a = 1", " OR a BETWEEN 2 AND 3"],
    ["SELECT ", "", "(a = 1)", " NOT IN (a = 1, true)"],
    ["SELECT ", "(", "a = 1", ") NOT BETWEEN false AND true"],
    ["SELECT ", "CASE WHEN a = 1 THEN ", "a", " END"],
    ["SELECT ", "CASE ", "a", " WHEN 1 THEN 1 END"],
    ["SELECT ", "CAST(", "a", " AS numeric)"],
    ["SELECT ", "(", "a", ") + 1 + 1 + 1 + 1 + 1 + 1 + 1 + 1"],
    ["SELECT ", "ARRAY[", "a", "]"],
    ["SELECT ", "", "a", ".b"],
    ["SELECT ", "", "a", "()"],
    ["SELECT ", "(SELECT ", "a", ")"],
    ["SELECT ", "", "1, 2", " UNION SELECT 1, 2"],
    ["SELECT ", "a FROM (SELECT ", "1 AS a", ") s"],
    ["SELECT 1 FROM ", "t JOIN ", "t", " ON true"],
    ["", "(", "SELECT 1", ")"],
    ["", "EXPLAIN ", "SELECT 1", ""],
    ["", "WITH w AS (", "SELECT 1", ") SELECT 1"],
    ["", "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; ", "SELECT 1", "; END"],
    ["CREATE FUNCTION f() RETURNS int LANGUAGE sql AS $$ SELECT ", "(", "1", ")"],
];

#[test]
fn the_deepest_statements_that_are_accepted_fit_the_stack() {
    on_session_stack(|| {
        let node = Node::start();
        let mut client = node.connect();
        client.run("CREATE TABLE t (a int); INSERT INTO t VALUES (1)");
        for [start, opening, core, closing] in SHAPES {
            let end = match *start {
                "SELECT " if !opening.contains("FROM") => " FROM t",
                _ if start.contains("$$") => "$$",
                _ => "",
            };
            let mut is_refused = |depth: usize| {
                let (openings, closings) = (opening.repeat(depth), closing.repeat(depth));
                client.ask(&format!("{start}{openings}{core}{closings}{end}")) == "54001"
            };
            // Bisection ends on the deepest that gets through.
            let (mut accepted, mut refused) = (50, 20_000);
            assert!(!is_refused(accepted), "{opening}{core}{closing}");
            assert!(is_refused(refused) || end == "$$", "{opening}{core}{closing}");
            while refused - accepted > accepted / 50 && end != "$$" {
                let middle = (accepted * refused).isqrt().max(accepted + 1);
                *if is_refused(middle) { &mut refused } else { &mut accepted } = middle;
            }
        }
    });
}

#[test]
fn long_flat_statements_work() {
    on_session_stack(|| {
        let node = Node::start();
        let mut client = node.connect();
        let list = |count, form: fn(usize) -> String, separator| {
            (1..=count).map(form).collect::<Vec<_>>().join(separator)
        };
        client.run("CREATE TABLE t (id int PRIMARY KEY)");
        client.run(&format!("INSERT INTO t VALUES {}", list(12_000, |n| format!("(-{n})"), ", ")));
        let members = list(5000, |n| format!("-{n}"), ", ");
        assert_eq!(client.ask(&format!("SELECT count(*) FROM t WHERE id IN ({members})")), "5000");
        let chain = list(1000, |n| format!("t.id = -{n}"), " OR ");
        assert_eq!(client.ask(&format!("SELECT count(*) FROM t WHERE {chain}")), "1000");
        assert_eq!(client.ask(&format!("SELECT {}", list(1665, |n| n.to_string(), ", "))), "54011");
    });
}

#[test]
fn a_recursion_that_keeps_its_rows_is_held_to_the_nodes_budget_and_not_to_work_mem() {
    let node = Node::with_memory_budget(16 << 20);
    let mut client = node.connect();
    client.run("SET work_mem = '64kB'");
    let long = "WITH RECURSIVE r (a, b, c, d, e, f) AS (SELECT g, 1, 1, 1, 1, 1 FROM generate_series(1, 100) g
                UNION SELECT a + 100, b, c, d, e, f FROM r WHERE a <= 99900) SELECT count(*) FROM r";
    assert_eq!(client.ask(long), "100000");
    let endless =
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT n + 1 FROM r) SELECT count(*) FROM r";
    assert_eq!(client.ask(endless), "53200");
}

#[test]
fn the_rows_of_one_step_of_a_recursion_spill() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("SET work_mem = '64kB'");
    let wide = "WITH RECURSIVE r(n, step) AS (SELECT g, 1 FROM generate_series(1, 5000) g
                UNION ALL SELECT n, step + 1 FROM r WHERE step < 3) SELECT count(*), sum(n * step) FROM r";
    assert_eq!(client.ask(wide), "15000 | 75015000");
}

#[test]
fn a_row_of_many_large_values_is_refused() {
    let query = format!("SELECT {}1", "length(repeat('x', 100000000)), ".repeat(11));
    assert_eq!(Node::start().connect().ask(&query), "54000");
}

#[test]
fn a_refusal_names_what_it_refuses() {
    let node = Node::start();
    for (query, feature) in [
        ("CREATE POLICY p ON t", "CREATE POLICY"),
        ("CREATE EXTENSION hstore", "the extension \"hstore\""),
        ("SELECT 1::bit(3)", "the type bit(3)"),
    ] {
        let error = node.connect().transcript(query).error.unwrap();
        assert_eq!(error.message, format!("{feature} is not supported"));
    }
}

#[test]
fn an_error_points_at_a_character_not_a_byte() {
    let node = Node::start();
    let error = node.connect().transcript("SELECT 'éé', nothing").error.unwrap();
    assert_eq!(error.position, Some(14));
}

/// Statements from the scripts, with words dropped, repeated and swapped.
#[test]
fn mangled_statements_cause_no_panic_and_no_internal_error() {
    let scripts = ["expressions", "queries", "tables"]
        .map(|name| std::fs::read_to_string(format!("tests/scripts/common/{name}.txt")).unwrap());
    let lines = scripts.iter().flat_map(|script| script.lines());
    let statements: Vec<Vec<_>> = lines
        .filter(|line| line.starts_with(char::is_uppercase))
        .map(|line| line.split_inclusive([' ', '(', ')', ',']).collect())
        .collect();
    let node = Node::start();
    let (mut client, mut rng) = (node.connect(), Rng::with_seed(6));
    for original in statements.iter().flat_map(|words| std::iter::repeat_n(words, 12)) {
        let mut words = original.clone();
        let place = rng.usize(..words.len());
        let other = rng.choice(&statements).and_then(|other| rng.choice(other)).unwrap();
        match rng.u8(..4) {
            0 => drop(words.remove(place)),
            1 => words.insert(place, other),
            2 => words[place] = other,
            _ => words.truncate(place),
        }
        let statement = words.concat();
        client.run("BEGIN; SET LOCAL statement_timeout = 200");
        assert_ne!(client.ask(&statement), "XX000", "{statement}");
        client.run("ROLLBACK");
        if rng.u8(..6) == 0 {
            client.ask(&original.concat());
            client.run("ROLLBACK");
        }
    }
}

#[test]
fn long_lists_of_joins_and_with_queries_fit_the_stack() {
    fn joins(count: usize) -> String {
        let others: String = (0..count).map(|n| format!(", t t{n}")).collect();
        format!("SELECT t.a FROM t{others}")
    }
    fn chain(count: usize) -> String {
        let link = |n| format!(", w{} AS (SELECT (SELECT max(a) FROM w{n}) AS a)", n + 1);
        format!("WITH w0 AS (TABLE t){} TABLE w{count}", (0..count).map(link).collect::<String>())
    }
    on_session_stack(|| {
        let node = Node::start();
        let mut client = node.connect();
        client.run("CREATE TABLE t (a int); INSERT INTO t VALUES (1)");
        client.run(&joins(500));
        client.run(&chain(300));
        for query in [joins(501), chain(1000)] {
            assert_eq!(client.transcript(&query).lines, ["ERROR 54001"]);
        }
    });
}
