//! Seeded random conditions, orders and limits on a table with many kinds of index. Wakeline and PostgreSQL
//! must give the same rows. `GENERATOR_SEEDS=500` makes a longer run.

use fastrand::Rng;

use crate::support::*;

/// The times span the hour that Berlin's clocks skipped on 31 March 2024, and the one that they repeated on 27
/// October.
const SCHEMA: &str = "
    SET TimeZone = 'Europe/Berlin';
    CREATE TABLE things (k int, id int, a int, b int2, done bool, t text COLLATE \"C\", at timestamp, day date,
                         price numeric, PRIMARY KEY (k, id));
    INSERT INTO things SELECT g % 4, g, nullif(g * 37 % 41, 3), nullif(g % 9, 8), nullif(g % 50, 1) = 0,
        nullif(translate((g * 7 % 900)::text, '89', '%é'), '7'),
        CASE WHEN g % 11 > 0 THEN (ARRAY['2024-03-31', '2024-10-27'])[1 + g % 2]::timestamp + g % 300 * interval '1 min' END,
        '2024-03-01'::date + nullif(g % 400, 5), round(nullif(g % 70, 9) / 7.0, g % 3)
    FROM generate_series(1, 3000) g;
    CREATE INDEX ON things (a, b DESC); CREATE INDEX ON things (b); CREATE INDEX ON things (t);
    CREATE INDEX ON things (done, a); CREATE INDEX ON things (at); CREATE INDEX ON things (day, price);
    CREATE UNIQUE INDEX ON things (id); CREATE INDEX ON things ((a + b));
    CREATE INDEX ON things (id) WHERE done; CREATE INDEX ON things (id) WHERE a IS NULL;
    CREATE INDEX ON things (t) WHERE a IN (1, 2, 5); CREATE INDEX ON things (id) WHERE a > 38;
    CREATE INDEX ON things (id) WHERE a <= 1; CREATE INDEX ON things (price) WHERE b NOT IN (0, 1, 2, 3, 4, 5);
    CREATE TABLE skipped (k int, id int, a int, b int2, done bool, t text COLLATE \"C\", at timestamp, day date,
                          price numeric, PRIMARY KEY (k, id));
    INSERT INTO skipped SELECT * FROM things;
    CREATE INDEX ON skipped (b, a); CREATE INDEX ON skipped (done, k, t); CREATE INDEX ON skipped (left(t, 1), at);
    CREATE INDEX ON skipped (k, done, day, b);
    CREATE VIEW halves AS SELECT * FROM things WHERE k < 2 UNION ALL SELECT * FROM things WHERE k >= 2;
    CREATE VIEW united AS SELECT * FROM things WHERE k < 3 UNION SELECT * FROM things WHERE k > 0;
    CREATE VIEW paired AS SELECT x.* FROM things y LEFT JOIN things x ON x.id = y.id AND x.k > 0 WHERE y.k < 3";

const RELATIONS: [&str; 10] = [
    "things", "things", "things", "things", "skipped", "skipped", "skipped", "halves", "united",
    "paired",
];
const NUMBERS: [&str; 6] = ["k", "id", "a", "a", "b", "a + b"];
const SORTED: [&str; 11] = ["k", "id", "a", "a", "b", "b", "done", "t", "at", "day", "a + b"];

struct Generator<'r>(&'r mut Rng);

impl Generator<'_> {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.0.usize(..choices.len())]
    }

    fn number(&mut self) -> String {
        match self.0.u8(..16) {
            0 => "NULL::int".into(),
            1 => "70000".into(),
            2..5 => self.0.u8(36..42).to_string(),
            _ => self.0.u8(..8).to_string(),
        }
    }

    fn list(&mut self, item: impl Fn(&mut Self) -> String) -> String {
        let length = [1, 2, 3, 20][self.0.usize(..4)];
        (0..length).map(|_| item(self)).collect::<Vec<_>>().join(", ")
    }

    fn instant(&mut self) -> String {
        let day = self.pick(&["2024-03-30 22:00+00", "2024-10-26 22:00+00"]);
        format!("timestamptz '{day}' + interval '{} min'", self.0.u8(..30) as u32 * 10)
    }

    fn condition(&mut self, depth: u8) -> String {
        let column = self.pick(&NUMBERS);
        let operator = self.pick(&["=", "=", "<", "<=", ">", ">=", "<>"]);
        let not = self.pick(&["", "", "", "NOT"]);
        let [first, second] = [["k", "id"], ["a", "b"], ["b", "a"], ["a", "id"]][self.0.usize(..4)];
        let (one, other) = (self.number(), self.number());
        match self.0.u8(..if depth == 0 { 16 } else { 20 }) {
            0..3 => format!("{not} {column} {operator} {one}"),
            3 => format!("{column} {not} IN ({})", self.list(Generator::number)),
            4 => format!("{} IS {not} NULL", self.pick(&SORTED)),
            5 => self
                .pick(&["done", "NOT done", "done IS TRUE", "done = true", "done IS NOT FALSE"])
                .into(),
            6 => {
                let pattern = ["1%", "12%", "1_", "1\\%%", "é%", "1é", "%1", "", "7%"];
                format!("t {not} LIKE '{}' {}", self.pick(&pattern), self.pick(&["", "|| '%'"]))
            }
            7 => format!("{column} = ANY (ARRAY[{}])", self.list(Generator::number)),
            8 => {
                let pairs = self.list(|it| format!("({}, {})", it.number(), it.number()));
                format!("({first}, {second}) {not} IN ({pairs})")
            }
            9 => {
                let side = self.pick(&["<", ">"]);
                format!("({first} {side} {one} OR {first} = {one} AND {second} {side} {other})")
            }
            10 => format!("{} {operator} {}", self.pick(&["at", "at", "day"]), self.instant()),
            11 => {
                format!("day {operator} timestamp '2024-03-03 {}'", self.pick(&["00:00", "12:00"]))
            }
            12 => format!("({one} IS NULL OR {column} = coalesce({one}, {column}))"),
            13 => format!("{column} BETWEEN {one} AND {other}"),
            14 => format!("{column} IS NOT DISTINCT FROM {one}"),
            15 => format!("({first}, {second}) {operator} ({one}, {other})"),
            16 => format!("({} OR {})", self.condition(0), self.condition(depth - 1)),
            17 => {
                let [shared, left, right] = [(); 3].map(|()| self.condition(0));
                format!("({shared} AND {left} OR {right} AND {shared})")
            }
            18 => format!("id = ANY (ARRAY(SELECT a FROM things WHERE {}))", self.condition(0)),
            _ => format!("{column} {not} IN (SELECT b FROM things WHERE {})", self.condition(0)),
        }
    }

    fn sort_key(&mut self, column: &str) -> String {
        let nulls = self.pick(&["", "", "", "NULLS FIRST", "NULLS LAST"]);
        format!("{column} {} {nulls}", self.pick(&["", "DESC"]))
    }

    /// An order in which no two rows tie, unless they are all null.
    fn order(&mut self) -> String {
        let mut columns = match self.0.u8(..5) {
            0 => vec!["a", "b"],
            1 => vec![self.pick(&SORTED), "k"],
            count => (2..count).map(|_| self.pick(&SORTED)).collect(),
        };
        columns.push("id");
        columns.into_iter().map(|it| self.sort_key(it)).collect::<Vec<_>>().join(", ")
    }

    fn frame(&mut self) -> String {
        let start =
            self.pick(&["UNBOUNDED PRECEDING", "7 PRECEDING", "2 PRECEDING", "CURRENT ROW"]);
        let end = self.pick(&["CURRENT ROW", "1 FOLLOWING", "9 FOLLOWING"]);
        let function =
            self.pick(&["sum(a)", "sum(price)", "avg(price)", "count(b)", "min(a)", "max(price)"]);
        format!(
            "{function} FILTER (WHERE b <> 2) OVER (PARTITION BY a ORDER BY id ROWS BETWEEN {start} AND {end})"
        )
    }

    fn query(&mut self) -> String {
        let relation = self.pick(&RELATIONS);
        let conditions: String =
            (0..self.0.usize(..3)).map(|_| format!(" AND {}", self.condition(1))).collect();
        let body = format!("FROM {relation} WHERE true{conditions}");
        let limit = self.pick(&["LIMIT 1", "LIMIT 7", "LIMIT 90 OFFSET 5"]);
        let column = self.pick(&SORTED);
        let (key, order, outer) = (self.sort_key(column), self.order(), self.condition(0));
        match self.0.u8(..17) {
            0..4 => format!("SELECT id {body} ORDER BY {order} {limit}"),
            4 | 5 => format!("SELECT count(*), sum(id) {body}"),
            6 => format!(
                "SELECT min({}), max({}) {body}",
                self.pick(&NUMBERS),
                self.pick(&SORTED[7..])
            ),
            7 => format!(
                "SELECT {column}, b, count(*) {body} GROUP BY 1, 2 HAVING b IS NULL OR b > 1 ORDER BY {key}, 2 {limit}"
            ),
            8 => format!("SELECT DISTINCT ON ({column}) id {body} ORDER BY {key}, {order} {limit}"),
            9 => format!("SELECT DISTINCT {column}, k + 0 {body} ORDER BY {key}, 2 {limit}"),
            10 => format!(
                "WITH w AS (SELECT * {body}) SELECT id FROM w WHERE {outer} ORDER BY {order} {limit}"
            ),
            11 => format!(
                "SELECT id, f FROM (SELECT *, {} AS f {body}) s WHERE {outer} ORDER BY id, f {limit}",
                self.frame()
            ),
            12 => format!(
                "SELECT count(*), sum(id) FROM (SELECT DISTINCT ON (a) * {body} ORDER BY a, {order}) s WHERE {outer}"
            ),
            13 | 14 => {
                let window = format!(
                    "WINDOW w AS ({} ORDER BY {order})",
                    self.pick(&["", "", "PARTITION BY b"])
                );
                let call = self.pick(&[
                    "rank() OVER w",
                    "lead(a, 3) OVER w",
                    "lag(a, -2) OVER w",
                    "ntile(9) OVER w",
                    "sum(a) OVER w",
                    "sum(a) OVER (w ROWS BETWEEN 1 PRECEDING AND 4 FOLLOWING)",
                ]);
                let partition = if window.contains("PARTITION") { "b," } else { "" };
                match self.0.bool() {
                    true => format!(
                        "SELECT id, {call} {body} {window} ORDER BY {partition} {order} {limit}"
                    ),
                    false => format!(
                        "SELECT id, rank() OVER v, sum(k) OVER v {body} WINDOW v AS (ORDER BY {key}) ORDER BY {key}, id {limit}"
                    ),
                }
            }
            15 => format!(
                "SELECT * FROM (SELECT id, row_number() OVER ({} ORDER BY {order}) n, count(*) OVER ({}) {body}) s
                 WHERE n {} {} ORDER BY id, n LIMIT 99",
                self.pick(&["", "", "PARTITION BY b"]),
                self.pick(&["", "ORDER BY a", &format!("ORDER BY {order}")]),
                self.pick(&["<", "<=", "=", ">", "BETWEEN 3 AND"]),
                self.number()
            ),
            _ => format!("SELECT id FROM things WHERE {outer} ORDER BY {order} {limit} FOR UPDATE"),
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn generated_conditions_and_orders_give_postgresqls_rows_whichever_key_is_read() {
    // PostgreSQL's own index misses some of the times that follow a skipped hour.
    let theirs = format!("{SCHEMA}; SET enable_indexscan = off; SET enable_bitmapscan = off");
    compare_generated_queries([SCHEMA, &theirs], 60, |random| Generator(random).query());
}
