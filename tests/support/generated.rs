//! Puts the same random queries to Wakeline and to PostgreSQL.

use fastrand::Rng;

use super::{Connection, Node, PostgreSql};

/// Runs one set-up on each server, Wakeline's first, and then asserts that every query gives the same rows on both.
/// Every other seed forces spills, and the later seeds read the tables from disk.
pub fn compare_generated_queries(
    [our_setup, their_setup]: [&str; 2],
    queries_per_seed: usize,
    generate: impl Fn(&mut Rng) -> String,
) {
    let (wakeline, postgresql) = (Node::primary(), PostgreSql::start());
    let [mut ours, mut theirs] =
        [&wakeline.port, &postgresql.port].map(|port| Connection::open(port, &[]).unwrap());
    ours.sql(our_setup);
    theirs.sql(&format!("{their_setup}; ANALYZE; SET jit = off"));
    let seeds = std::env::var("GENERATOR_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        ours.sql(if seed % 2 == 0 { "SET work_mem = '64kB'" } else { "RESET work_mem" });
        if seed == seeds / 2 {
            ours.sql("CHECKPOINT");
        }
        let mut random = Rng::with_seed(seed);
        for query in std::iter::repeat_with(|| generate(&mut random)).take(queries_per_seed) {
            let rows = theirs.sql(&query);
            assert_eq!(ours.sql(&query), rows, "seed {seed}: {query}");
            if seed % 4 == 1 {
                // The second run of a prepared statement is the first to use a plan that was made without its values.
                let general = query.replace("70000", "$1").replace("NULL::int", "$2");
                ours.sql(&format!(
                    "DEALLOCATE ALL; PREPARE it (int, int) AS {general}; EXECUTE it(70000, NULL)"
                ));
                assert_eq!(ours.sql("EXECUTE it(70000, NULL)"), rows, "seed {seed}: {general}");
            }
        }
    }
}
