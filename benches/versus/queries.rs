//! Twenty queries of the kinds that applications and their ORMs send, on a million rows.

use std::sync::OnceLock;
use std::time::Duration;

use crate::Figure;
use crate::rig::{Rig, timed};

const SHOP: [&str; 7] = [
    "CREATE TABLE customers (id int PRIMARY KEY, email text UNIQUE, region int)",
    "CREATE TABLE orders (id int PRIMARY KEY, customer_id int, state int, total int, ref text)",
    "INSERT INTO customers SELECT g, 'c' || g, g % 50 FROM generate_series(1, 50000) g",
    "INSERT INTO orders SELECT g, 1 + g::int8 * 7919 % 50000, g % 7, g % 997, md5(g::text)
     FROM generate_series(1, 1000000) g",
    "CREATE INDEX ON orders (customer_id); CREATE INDEX ON orders (state, id)",
    "CREATE VIEW spending AS SELECT customer_id, sum(total) AS total FROM orders GROUP BY 1",
    "VACUUM ANALYZE",
];

#[rustfmt::skip]
const QUERIES: [(&str, &str); 20] = [
    ("A join, filtered on its second table",
     "SELECT sum(total) FROM orders o JOIN customers c ON c.id = o.customer_id WHERE c.email = 'c7'"),
    ("Three tables, filtered on the last",
     "SELECT count(*) FROM orders a JOIN customers c ON c.id = a.customer_id
      JOIN orders b ON b.customer_id = c.id WHERE b.id = 77"),
    ("The newest 20, with a left join",
     "SELECT email FROM orders o LEFT JOIN customers c ON c.id = customer_id ORDER BY o.id DESC LIMIT 20"),
    ("`IN` a subquery",
     "SELECT sum(total) FROM orders WHERE customer_id IN (SELECT id FROM customers WHERE id < 20)"),
    ("`EXISTS`",
     "SELECT sum(total) FROM orders WHERE EXISTS (SELECT FROM customers c WHERE c.id = customer_id AND email = 'c7')"),
    ("`NOT EXISTS`, with no index",
     "SELECT count(*) FROM customers c WHERE NOT EXISTS (SELECT FROM orders WHERE total = c.id)"),
    ("The next page, by a row comparison",
     "SELECT id FROM orders WHERE (state, id) > (3, 500000) ORDER BY state, id LIMIT 20"),
    ("`OR` across two indexes",
     "SELECT sum(total) FROM orders WHERE id = 5 OR customer_id = 7"),
    ("A join to a grouped view",
     "SELECT s.total FROM customers c JOIN spending s ON s.customer_id = c.id WHERE c.id = 7"),
    ("A lateral top 3",
     "SELECT sum(o.total) FROM customers c, LATERAL
      (SELECT total FROM orders WHERE customer_id = c.id ORDER BY total DESC LIMIT 3) o WHERE c.id < 50"),
    ("A count for each of 100 rows",
     "SELECT (SELECT count(*) FROM orders WHERE customer_id = c.id) FROM customers c ORDER BY id LIMIT 100"),
    ("A range of 10,000 keys",
     "SELECT sum(total) FROM orders WHERE id BETWEEN 400001 AND 410000"),
    ("The top 10 of a scan",
     "SELECT id FROM orders ORDER BY total DESC, id LIMIT 10"),
    ("A sort of every row",
     "SELECT id FROM orders ORDER BY ref OFFSET 999999"),
    ("1,000 groups",
     "SELECT max(n) FROM (SELECT count(*) AS n FROM orders GROUP BY total) g"),
    ("A million groups",
     "SELECT count(*) FROM (SELECT ref FROM orders GROUP BY ref HAVING count(*) = 1) g"),
    ("`count(DISTINCT)`",
     "SELECT count(DISTINCT total * 1000 + state) FROM orders"),
    ("A join of every row to its customer",
     "SELECT sum(total) FROM orders o JOIN customers c ON c.id = o.customer_id WHERE region < 25"),
    ("A join of a million rows to a million",
     "SELECT count(*) FROM orders a JOIN orders b USING (ref)"),
    ("A window over every row",
     "SELECT sum(n) FROM (SELECT rank() OVER (PARTITION BY customer_id ORDER BY total) AS n FROM orders) w"),
];

/// A quick query is repeated for this long, and its median time is taken.
const MEASURED_TIME: Duration = Duration::from_millis(200);

pub fn twenty(rig: &Rig) -> Vec<Figure> {
    static FIRST_ANSWERS: [OnceLock<String>; QUERIES.len()] = [const { OnceLock::new() }; _];
    let server = rig.primary();
    let mut client = server.connect();
    for statement in SHOP.into_iter().chain(["CHECKPOINT", "SET work_mem = '64MB'"]) {
        client.query(statement);
    }
    let mut figures = Vec::new();
    for ((name, query), first_answer) in QUERIES.into_iter().zip(&FIRST_ANSWERS) {
        let mut times = Vec::new();
        while times.iter().sum::<Duration>() < MEASURED_TIME {
            times.push(timed(|| {
                let answer = client.query(query);
                assert_eq!(*first_answer.get_or_init(|| answer.clone()), answer, "{query}");
            }));
        }
        times.sort();
        figures.push(Figure::cost(name, "ms", times[times.len() / 2].as_secs_f64() * 1000.0));
    }
    let logarithms: f64 = figures.iter().map(|figure| figure.value.ln()).sum();
    let mean = (logarithms / figures.len() as f64).exp();
    figures.push(Figure::cost("Twenty queries, geometric mean", "ms", mean).with_target(1.0));
    figures
}
