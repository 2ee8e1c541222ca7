//! Seeded random statements, put to Wakeline and to PostgreSQL, whose answers must be the same.
//! `GENERATOR_SEEDS=500` makes a longer run.

use fastrand::Rng;

use crate::support::*;

const SCHEMA: &str = "
    CREATE TABLE a (id int PRIMARY KEY, n int CHECK (n < 90), t text, d numeric(6, 2));
    CREATE TABLE b (id bigint PRIMARY KEY, n int2, t varchar(8) UNIQUE, d numeric);
    CREATE INDEX ON a (n, t);
    CREATE INDEX ON b (d)";

struct Generator(Rng);

impl Generator {
    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.0.usize(..choices.len())]
    }

    fn integer(&mut self) -> String {
        if self.0.u8(..8) == 0 { "NULL::int".into() } else { format!("({})", self.0.i32(-3..12)) }
    }

    fn word(&mut self) -> &'static str {
        self.pick(&["''", "'a'", "'ab'", "'B'", "'é'", "'a b'", "'10'", "'z%'", "NULL::text"])
    }

    /// `rows` are the aliases in scope.
    fn number(&mut self, rows: &[&'static str], depth: u8) -> String {
        let inner = depth.saturating_sub(1);
        match self.0.u8(..if depth == 0 { 3 } else { 9 }) {
            0 => self.integer(),
            1 | 2 => format!("{}.{}", self.pick(rows), self.pick(&["id", "n", "d"])),
            3 | 4 => format!(
                "({} {} {})",
                self.number(rows, inner),
                self.pick(&["+", "-", "*"]),
                self.number(rows, inner)
            ),
            5 => format!(
                "{}({}, {})",
                self.pick(&["coalesce", "nullif", "greatest"]),
                self.number(rows, inner),
                self.number(rows, inner)
            ),
            6 => format!("length({})", self.text(rows, inner)),
            7 => format!(
                "CASE WHEN {} THEN {} END",
                self.condition(rows, inner),
                self.number(rows, inner)
            ),
            _ => format!(
                "(SELECT {}(s.id) FROM b s WHERE s.n <= {}.n)",
                self.pick(&["count", "max", "sum"]),
                self.pick(rows)
            ),
        }
    }

    fn text(&mut self, rows: &[&'static str], depth: u8) -> String {
        let inner = depth.saturating_sub(1);
        match self.0.u8(..if depth == 0 { 3 } else { 5 }) {
            0 => self.word().into(),
            1 | 2 => format!("{}.t", self.pick(rows)),
            3 => format!("({} || {})", self.text(rows, inner), self.text(rows, inner)),
            _ => {
                format!("{}({})", self.pick(&["upper", "reverse", "trim"]), self.text(rows, inner))
            }
        }
    }

    fn condition(&mut self, rows: &[&'static str], depth: u8) -> String {
        let (inner, not) = (depth.saturating_sub(1), self.pick(&["", "NOT"]));
        let operator = self.pick(&["=", "=", "<", ">=", "<>", "IS DISTINCT FROM"]);
        let condition = match self.0.u8(..if depth == 0 { 5 } else { 9 }) {
            0 | 1 => {
                format!("{} {operator} {}", self.number(rows, inner), self.number(rows, inner))
            }
            2 => format!("{} {operator} {}", self.text(rows, inner), self.text(rows, inner)),
            3 => format!("{} IS {not} NULL", self.number(rows, inner)),
            4 => format!(
                "{} {not} IN ({}, {})",
                self.number(rows, inner),
                self.integer(),
                self.integer()
            ),
            5 | 6 => format!(
                "{} {} {not} {}",
                self.condition(rows, inner),
                self.pick(&["AND", "OR"]),
                self.condition(rows, inner)
            ),
            7 => format!(
                "{} {not} IN (SELECT s.n FROM a s WHERE {})",
                self.number(rows, inner),
                self.condition(&["s"], 0)
            ),
            _ => format!(
                "{not} EXISTS (SELECT FROM b s WHERE s.id = {}.n AND {})",
                self.pick(rows),
                self.condition(&["s"], 0)
            ),
        };
        format!("({condition})")
    }

    fn query(&mut self) -> String {
        let (mut from, mut rows) = (format!("{} x", self.pick(&["a", "b"])), vec!["x"]);
        for alias in &["y", "z"][..self.0.usize(..3)] {
            let (kind, table) =
                (self.pick(&["INNER", "LEFT", "RIGHT", "FULL"]), self.pick(&["a", "b"]));
            let key = format!(
                "{alias}.{} = {}.{}",
                self.pick(&["id", "n"]),
                self.pick(&rows),
                self.pick(&["id", "n", "d"])
            );
            rows.push(alias);
            from +=
                &format!(" {kind} JOIN {table} {alias} ON {key} AND {}", self.condition(&rows, 0));
        }
        let rest = format!("FROM {from} WHERE {}", self.condition(&rows, 2));
        // Equal numerics can print differently, and which of them a group keeps is not defined.
        let (number, text) =
            (format!("({})::numeric(30, 4)", self.number(&rows, 2)), self.text(&rows, 1));
        let body = match self.0.u8(..5) {
            0 => {
                format!("SELECT {text}::text, sum({number}) {rest} GROUP BY 1 HAVING count(*) < 9")
            }
            1 => format!("SELECT DISTINCT {text}, {number} {rest}"),
            2 => format!("SELECT {text}, rank() OVER (PARTITION BY x.n ORDER BY {number}) {rest}"),
            3 => format!(
                "SELECT {text}::text, x.n {rest} {} SELECT t, n FROM a",
                self.pick(&["UNION", "EXCEPT ALL", "INTERSECT"])
            ),
            _ => format!("SELECT {text}, {number} {rest}"),
        };
        format!("{body} ORDER BY 1 {}, 2 LIMIT 40", self.pick(&["", "DESC", "NULLS FIRST"]))
    }

    fn change(&mut self) -> String {
        let (table, id) = (self.pick(&["a", "b"]), self.0.u8(..14));
        let insert = format!(
            "INSERT INTO {table} AS x VALUES ({id}, {}, {}, {})",
            self.integer(),
            self.word(),
            self.integer()
        );
        match self.0.u8(..8) {
            0..=3 => insert,
            4 => format!(
                "{insert} ON CONFLICT (id) DO UPDATE SET d = {}",
                self.number(&["x", "excluded"], 0)
            ),
            5 => format!("{insert} ON CONFLICT DO NOTHING"),
            6 => format!(
                "UPDATE {table} x SET n = {} WHERE {}",
                self.number(&["x"], 0),
                self.condition(&["x"], 1)
            ),
            _ => format!(
                "DELETE FROM {table} x WHERE x.id < {id} AND x.n > 5 AND {}",
                self.condition(&["x"], 1)
            ),
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn random_statements_get_postgresqls_answers() {
    let (postgresql, wakeline) = (PostgreSql::start(), Node::primary());
    let mut both =
        [&postgresql.port, &wakeline.port].map(|port| Connection::open(port, &[]).unwrap());
    let seeds = std::env::var("GENERATOR_SEEDS").map_or(10, |seeds| seeds.parse().unwrap());
    let mut rows_compared = 0;
    for seed in 0..seeds {
        let mut generator = Generator(Rng::with_seed(seed));
        for connection in &mut both {
            connection
                .sql(&format!("SET synchronous_commit = off; DROP TABLE IF EXISTS a, b; {SCHEMA}"));
        }
        for step in 0..200 {
            let statement =
                if step < 40 || step % 4 == 0 { generator.change() } else { generator.query() };
            let [expected, actual] = both.each_mut().map(|connection| {
                let answer = connection.query(&statement);
                (answer.error.map(|error| error.code), answer.columns, answer.rows, answer.tags)
            });
            assert_eq!(actual, expected, "seed {seed}: {statement}");
            rows_compared += expected.2.len();
        }
    }
    assert!(rows_compared > 1000, "only {rows_compared} rows were compared");
}
