//! Reading by the primary key must give what reading everything gives, and must read less.

use fastrand::Rng;

use crate::harness::Node;

fn condition(rng: &mut Rng) -> String {
    let column = ["a", "b", "c"][rng.usize(..3)];
    let value = |rng: &mut Rng| {
        let choices: &[&str] = match column {
            "b" => &["''", "'a'", "'aa'", "'ab'", "'b'", "NULL"],
            _ => &["-32768", "-1", "0", "1", "2", "1.5", "32767", "40000", "-5000000000", "NULL"],
        };
        choices[rng.usize(..choices.len())]
    };
    let operator = ["=", "=", "<", "<=", ">", ">=", "<>"][rng.usize(..7)];
    match rng.u8(..6) {
        0 => format!("{column} IN ({}, {}, {})", value(rng), value(rng), value(rng)),
        1 => format!("({column} = {} OR {column} = {})", value(rng), value(rng)),
        2 => format!("{column} BETWEEN {} AND {}", value(rng), value(rng)),
        3 => format!("{} {operator} {column}", value(rng)),
        _ => format!("{column} {operator} {}", value(rng)),
    }
}

#[test]
fn a_keyed_table_answers_as_one_without_a_key() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("CREATE TABLE keyed (a int2, b text, c int4, PRIMARY KEY (a, b, c))");
    client.run("CREATE TABLE plain (a int2, b text, c int4)");
    for a in [1, -32768, 32767, 0] {
        for b in ["ab", "", "a", "b"] {
            client.run(&format!("INSERT INTO plain SELECT {a}, '{b}', generate_series(2, -1, -1)"));
        }
    }
    client.run("INSERT INTO keyed SELECT * FROM plain");

    let mut rng = Rng::with_seed(5);
    for _ in 0..600 {
        let conditions: Vec<_> = (0..rng.usize(1..4)).map(|_| condition(&mut rng)).collect();
        let order =
            ["a, b, c", "a DESC, b DESC, c DESC", "b, c, a", "a, b DESC, c"][rng.usize(..4)];
        let filter = conditions.join(" AND ");
        for query in [
            format!("SELECT * FROM TABLE_NAME WHERE {filter} ORDER BY {order} LIMIT 20"),
            format!("SELECT max({}) FROM TABLE_NAME WHERE {filter}", ["a", "b"][rng.usize(..2)]),
        ] {
            let [keyed, plain] = ["keyed", "plain"]
                .map(|table| client.transcript(&query.replace("TABLE_NAME", table)));
            assert_eq!((keyed.error, keyed.rows), (None, plain.rows), "{query}");
        }
    }
}

/// A sequence counts the rows that reach the filter.
#[test]
fn the_key_spares_rows_from_being_read() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE probe (n serial)");
    client.run("INSERT INTO t SELECT generate_series(1, 1000)");
    for (query, rows_read) in [
        ("SELECT * FROM t WHERE COUNTED AND id = 7::int8", 1),
        ("SELECT * FROM t WHERE COUNTED AND id IN (3, 900, 3, 2000)", 2),
        ("SELECT * FROM t WHERE COUNTED AND id > 10 AND id <= 5 + 10", 5),
        ("SELECT * FROM t WHERE COUNTED ORDER BY id DESC LIMIT 3", 3),
        ("SELECT max(id) FROM t WHERE COUNTED", 1),
        ("UPDATE t SET id = id WHERE COUNTED AND id BETWEEN 1 AND 4", 4),
        ("DELETE FROM t WHERE COUNTED AND (id = 1 OR id = 9)", 2),
    ] {
        let before: i64 = client.ask("SELECT nextval('probe_n_seq')").parse().unwrap();
        client.run(&query.replace("COUNTED", "nextval('probe_n_seq') > 0"));
        let after: i64 = client.ask("SELECT currval('probe_n_seq')").parse().unwrap();
        assert_eq!(after - before, rows_read, "{query}");
    }
}

#[test]
fn a_load_in_key_order_meets_its_own_rows_and_those_committed_meanwhile() {
    let node = Node::start();
    let (mut loader, mut other) = (node.connect(), node.connect());
    loader.run("CREATE TABLE loaded (id int PRIMARY KEY)");
    loader.run("BEGIN; INSERT INTO loaded SELECT generate_series(1, 1000); SAVEPOINT s");
    assert_eq!(loader.ask("INSERT INTO loaded VALUES (1000)"), "23505");
    loader.run("ROLLBACK TO s");
    other.run("INSERT INTO loaded VALUES (1003)");
    assert_eq!(loader.ask("INSERT INTO loaded SELECT generate_series(1001, 1005)"), "23505");
}

/// Coalescing each alternative with a null keeps its value, and hides it from the search.
#[test]
fn a_long_list_of_alternatives_has_the_value_that_testing_each_gives() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(
        "CREATE TABLE pairs AS SELECT nullif(g % 23, 3) AS a, nullif(g % 29, 4)::text AS b
         FROM generate_series(1, 23 * 29) g",
    );
    let mut rng = Rng::with_seed(1);
    for turn in 0..40 {
        let alternatives: Vec<_> = (0..rng.usize(10..200))
            .map(|_| match (rng.u8(..40), rng.u8(..=turn % 25), rng.u8(..25)) {
                (0, _, b) => format!("(a, b) = (NULL, '{b}')"),
                (1, a, _) => format!("(a, b) = ({a}, NULL)"),
                (2, a, _) if turn % 2 == 0 => format!("a = {a}"),
                (3, _, b) => format!("b = '{b}'"),
                (_, a, b) => format!("(a, b) = ({a}, '{b}')"),
            })
            .collect();
        let hidden: Vec<_> =
            alternatives.iter().map(|it| format!("coalesce({it}, NULL)")).collect();
        let (searched, tested) = (alternatives.join(" OR "), hidden.join(" OR "));
        let query =
            format!("SELECT count(*) FROM pairs WHERE ({searched}) IS DISTINCT FROM ({tested})");
        assert_eq!(client.ask(&query), "0", "{searched}");
    }
}

#[test]
fn long_lists_of_alternatives_within_each_other_take_no_time() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("CREATE TABLE nested AS SELECT g AS id, 1 AS k FROM generate_series(0, 200) g");
    let others: String = (1..20).map(|id| format!(" OR id = {id} AND k > 1")).collect();
    let nested =
        (0..30).fold("k > 0".to_owned(), |inner, _| format!("id = 0 AND ({inner}){others}"));
    assert_eq!(client.ask(&format!("SELECT count(*) FROM nested WHERE {nested}")), "1");
}
