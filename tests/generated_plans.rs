//! Seeded random joins and subqueries, on tables that are large enough for plans to differ and to spill.
//! Wakeline and PostgreSQL must give the same rows. `GENERATOR_SEEDS=500` makes a longer run.

use fastrand::Rng;

use crate::support::*;

/// Every relation has the columns `id`, `a`, `b` and `t`, and `id` is unique in each.
const SCHEMA: &str = "
    CREATE TABLE big (id int PRIMARY KEY, a int, b int2, t text);
    CREATE TABLE mid (id bigint PRIMARY KEY, a int, b int, t varchar(9));
    CREATE TABLE few (id int, a int, b int, t text);
    CREATE INDEX ON big (a); CREATE INDEX ON big (b, a); CREATE INDEX ON big (t) WHERE b > 3;
    CREATE UNIQUE INDEX ON mid (t); CREATE INDEX ON mid (a, id);
    INSERT INTO big SELECT g, nullif(g * 37 % 701, 3), nullif(g % 9, 8), 'w' || g % 800 FROM generate_series(1, 2500) g;
    INSERT INTO mid SELECT g * 2, nullif(g * 11 % 300, 7), g % 40, nullif('w' || g, 'w9') FROM generate_series(1, 600) g;
    INSERT INTO few SELECT g, nullif(g % 7, 2), g * g, 'w' || g * 3 FROM generate_series(1, 12) g;
    CREATE VIEW grouped AS SELECT a AS id, count(*) AS a, max(b) AS b, min(t) AS t FROM big WHERE a > 0 GROUP BY a;
    CREATE VIEW joined AS SELECT big.id, mid.a, coalesce(mid.b, 5) AS b, big.t FROM big LEFT JOIN mid ON mid.id = big.a;
    CREATE VIEW stacked AS SELECT * FROM mid UNION ALL SELECT -id, b, a, t FROM few;
    CREATE VIEW newest AS SELECT * FROM big ORDER BY id DESC LIMIT 700";

/// Every query begins so.
const WITH: &str =
    "WITH plain AS (SELECT * FROM mid WHERE a <> 11), kept AS MATERIALIZED (SELECT * FROM mid),
                         limited AS (SELECT * FROM big ORDER BY a, id LIMIT 400),
                         single (id, a, b, t) AS (SELECT 6, 3 + 4, NULL::int, 'w' || 3)";

const RELATIONS: [&str; 14] = [
    "big", "big", "mid", "mid", "few", "few", "plain", "kept", "limited", "grouped", "joined",
    "stacked", "newest", "single",
];

struct Generator<'r>(&'r mut Rng);

impl Generator<'_> {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.0.usize(..choices.len())]
    }

    fn constant(&mut self) -> String {
        match self.0.u8(..12) {
            0 => "NULL::int".into(),
            1 => "70000".into(),
            2..8 => self.0.u8(..12).to_string(),
            _ => self.0.u16(..800).to_string(),
        }
    }

    fn column(&mut self, aliases: &[&str]) -> String {
        format!("{}.{}", self.pick(aliases), self.pick(&["id", "a", "b"]))
    }

    /// An equality that gives each row few matches.
    fn link(&mut self, left: &[&str], right: &str) -> String {
        let left = self.pick(left);
        let [ours, theirs] =
            [["id", "id"], ["a", "id"], ["id", "a"], ["t", "t"], ["b", "id"]][self.0.usize(..5)];
        format!("{left}.{ours} = {right}.{theirs}")
    }

    fn condition(&mut self, aliases: &[&str], depth: u8) -> String {
        let alias = self.pick(aliases);
        let operator = self.pick(&["=", "=", "<", "<=", ">", ">=", "<>"]);
        let not = self.pick(&["", "", "NOT"]);
        let inner = depth.saturating_sub(1);
        match self.0.u8(..if depth == 0 { 7 } else { 16 }) {
            0..3 => format!("{} {operator} {}", self.column(aliases), self.constant()),
            3 => format!(
                "{} {not} IN ({}, {})",
                self.column(aliases),
                self.constant(),
                self.constant()
            ),
            4 => format!("{} IS {not} NULL", self.column(aliases)),
            5 => format!("{alias}.t {operator} 'w{}'", self.0.u8(..40)),
            6 => {
                let [first, second] = [["b", "a"], ["a", "id"], ["id", "b"]][self.0.usize(..3)];
                let values = format!("{}, {}", self.constant(), self.constant());
                format!("({alias}.{first}, {alias}.{second}) {operator} ({values})")
            }
            7 => format!("{} {operator} {}", self.column(aliases), self.column(aliases)),
            8 | 9 => format!(
                "({} OR {})",
                self.condition(aliases, inner),
                self.condition(aliases, inner)
            ),
            10 => {
                let (link, filter) = (self.link(aliases, "s"), self.condition(&["s"], 0));
                let relation = self.pick(&RELATIONS[..9]);
                format!("{not} EXISTS (SELECT FROM {relation} s WHERE {link} AND {filter})")
            }
            kind @ 13.. => {
                let (link, relation) = (self.link(aliases, "s"), self.pick(&RELATIONS));
                let [ours, theirs] = [self.column(aliases), self.column(&["s"])];
                let body =
                    format!("FROM {relation} s WHERE {link} AND {}", self.condition(&["s"], 0));
                match kind {
                    13 => format!("{not} EXISTS (SELECT {body} AND {theirs} {operator} {ours})"),
                    14 => format!("{ours} {not} IN (SELECT {theirs} {body})"),
                    _ => format!("{ours} {operator} (SELECT max({theirs}) {body})"),
                }
            }
            kind => {
                let (sought, members) = match kind {
                    11 => (self.column(aliases), self.column(&["s"])),
                    _ => (format!("({alias}.a, {alias}.b)"), "s.id, s.b".into()),
                };
                let (relation, filter) = (self.pick(&RELATIONS), self.condition(&["s"], 0));
                format!("{sought} {not} IN (SELECT {members} FROM {relation} s WHERE {filter})")
            }
        }
    }

    fn joins(&mut self, aliases: &[&str]) -> String {
        if let [only] = aliases {
            return format!("{} {only}", self.pick(&RELATIONS));
        }
        let (left, right) = aliases.split_at(self.0.usize(1..aliases.len()));
        let kind = self.pick(&["", "", "", "LEFT", "LEFT", "RIGHT", "FULL"]);
        let linked = self.pick(right);
        let mut on = self.link(left, linked);
        if kind != "FULL" && left.len() + right.len() == 2 && self.0.u8(..6) == 0 {
            on = format!("({on} OR {}) AND {}.id < 90", self.link(left, linked), left[0]);
        }
        if kind.is_empty() && left.len() + right.len() == 2 && self.0.u8(..6) == 0 {
            let [ours, theirs] = [self.column(left), self.column(right)];
            on = format!("{ours} BETWEEN {theirs} AND {theirs} + 1 AND {linked}.id < 9");
        }
        if self.0.u8(..3) == 0 {
            on += &format!(" AND {}", self.condition(aliases, 0));
        }
        format!("({} {kind} JOIN {} ON {on})", self.joins(left), self.joins(right))
    }

    fn query(&mut self) -> String {
        let aliases = &["w", "x", "y", "z"][..self.0.usize(1..=4)];
        let from = self.joins(aliases);
        let conditions =
            (0..self.0.usize(..3)).map(|_| format!(" AND {}", self.condition(aliases, 1)));
        let body = format!("FROM {from} WHERE true{}", conditions.collect::<String>());
        let ids = aliases.iter().map(|alias| format!("{alias}.id")).collect::<Vec<_>>().join(", ");
        let (one, other) = (self.column(aliases), self.column(aliases));
        let direction = self.pick(&["", "DESC"]);
        let digest = |rows: String| {
            format!(
                "SELECT count(*), md5(string_agg(r::text, '' ORDER BY r::text)) FROM ({rows}) r"
            )
        };
        match self.0.u8(..9) {
            0 | 1 => format!("SELECT {one} {body} ORDER BY 1 {direction} LIMIT 15"),
            2 => format!(
                "SELECT DISTINCT {one}, {other} + 0 {body} ORDER BY 1 {direction}, 2 LIMIT 30"
            ),
            3 => digest(format!(
                "SELECT {one}, count(DISTINCT {other}), sum({other}) {body} GROUP BY 1"
            )),
            4 => digest(format!(
                "SELECT {ids}, rank() OVER (PARTITION BY {one} ORDER BY {other}) {body}"
            )),
            5 => format!("SELECT {one}, {other} {body} ORDER BY 1 {direction}, 2 LIMIT 15"),
            6 => format!(
                "SELECT {one}, sum({other}) {body} GROUP BY 1 ORDER BY 1 {direction} LIMIT 15"
            ),
            _ => digest(format!("SELECT {ids}, {one} {body}")),
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn generated_joins_give_postgresqls_rows_however_they_are_planned() {
    let ours = format!("{SCHEMA}; SET statement_timeout = '20s'");
    compare_generated_queries([&ours, SCHEMA], 25, |random| {
        format!("{WITH} {}", Generator(random).query())
    });
}
