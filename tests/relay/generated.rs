//! Seeded random histories on a real source. The relay's stream and first copies must be the source's.
//! `tests/relay-seeds` makes a long run.

use fastrand::Rng;

use super::pair::Pair;
use crate::support::*;

const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('ok', 'sad');
    CREATE DOMAIN cents AS bigint;
    CREATE TABLE a (id int PRIMARY KEY, n int, v text, big text);
    ALTER TABLE a ALTER big SET STORAGE EXTERNAL;
    CREATE TABLE b (id int NOT NULL, n numeric, v text, x mood DEFAULT 'ok');
    ALTER TABLE b REPLICA IDENTITY FULL;
    CREATE TABLE c (id int PRIMARY KEY, n int, v varchar(20)) PARTITION BY RANGE (id);
    CREATE TABLE c1 PARTITION OF c FOR VALUES FROM (0) TO (8);
    CREATE TABLE c2 PARTITION OF c FOR VALUES FROM (8) TO (30);
    INSERT INTO a SELECT g, g, 'v', repeat('x', 3000) || g FROM generate_series(1, 4) g;
    INSERT INTO b SELECT g / 2, 1.0, 'v' FROM generate_series(1, 6) g;
    INSERT INTO c SELECT g, g, 'v' FROM generate_series(5, 10) g;
    SELECT pg_replication_origin_create(current_database());";

const PUBLICATIONS: [&str; 4] = [
    "CREATE PUBLICATION p FOR ALL TABLES",
    "CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)",
    "CREATE PUBLICATION p FOR TABLE a, b, c",
    "CREATE PUBLICATION p FOR TABLE a WHERE (id < 9), b, c WITH (publish_via_partition_root)",
];

/// `$t` and `$u` stand for tables, `$c` and `$d` for columns, `$T` for a type, and `$1` and `$2` for small
/// numbers. The source refuses many of the statements, which are then no part of the history.
const CHANGES: &[&str] = &[
    "INSERT INTO $t (id) VALUES ($1)",
    "INSERT INTO $t (id, n, v) VALUES ($1, $2, 'it''s'), ($1 + 7, NULL, E'\\t\\\\')",
    "INSERT INTO a (id, big) VALUES ($1, repeat('y', 3000) || $2)",
    "UPDATE $t SET n = $2 WHERE id <= $1",
    "UPDATE $t SET $c = NULL WHERE id = $1",
    "UPDATE $t SET $c = '$2' WHERE id > $1",
    "UPDATE $t SET id = id + $2 WHERE id = $1",
    "UPDATE $t SET id = id",
    "DELETE FROM $t WHERE id = $1",
    "SELECT pg_logical_emit_message($1 > 5, 'outbox', 'paid $2')",
];

const MIGRATIONS: &[&str] = &[
    "ALTER TABLE $t ADD $c $T",
    "ALTER TABLE $t ADD $c $T DEFAULT '$1'",
    "ALTER TABLE $t ADD $c int DEFAULT (random() * 100)::int",
    "ALTER TABLE $t ADD $c int GENERATED ALWAYS AS (id * 2) STORED",
    "ALTER TABLE $t DROP $c",
    "ALTER TABLE $t DROP $c, ADD $c int DEFAULT $1",
    "ALTER TABLE $t RENAME $c TO $d",
    "ALTER TABLE $t RENAME $c TO z; ALTER TABLE $t RENAME $d TO $c; ALTER TABLE $t RENAME z TO $d",
    "ALTER TABLE $t ALTER $c TYPE $T USING (id + $1)::text::$T",
    "ALTER TABLE $t ALTER $c TYPE text",
    "ALTER TABLE $t ALTER $c SET NOT NULL",
    "ALTER TABLE $t REPLICA IDENTITY FULL",
    "ALTER TABLE $t REPLICA IDENTITY DEFAULT",
    "CREATE UNIQUE INDEX by_id_$1 ON $t (id); ALTER TABLE $t REPLICA IDENTITY USING INDEX by_id_$1",
    "ALTER TABLE $t DROP CONSTRAINT $t_pkey; ALTER TABLE $t REPLICA IDENTITY FULL",
    "ALTER TABLE $t ADD PRIMARY KEY (id)",
    "ALTER TABLE $t RENAME TO $u",
    "ALTER TABLE $t RENAME TO z; ALTER TABLE $u RENAME TO $t; ALTER TABLE z RENAME TO $u",
    "CREATE TABLE $t (id int PRIMARY KEY, n int, v text); INSERT INTO $t VALUES ($1, $2)",
    "DROP TABLE $t; CREATE TABLE $t (id int PRIMARY KEY, v text, n int); INSERT INTO $t VALUES ($1)",
    "TRUNCATE $t",
    "TRUNCATE $t, $u RESTART IDENTITY CASCADE",
    "VACUUM FULL $t",
    "ANALYZE $t",
    "ALTER TABLE c DETACH PARTITION c2",
    "ALTER TABLE c ATTACH PARTITION c2 FOR VALUES FROM (8) TO (30)",
    "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
    "ALTER TYPE mood RENAME VALUE 'fine' TO 'ok'",
    "ALTER TYPE mood ADD VALUE '$1'",
    "ALTER PUBLICATION p ADD TABLE $t",
    "ALTER PUBLICATION p DROP TABLE $t",
    "ALTER PUBLICATION p SET TABLE a (id, n), b WHERE (id > $1), c",
    "ALTER PUBLICATION p SET (publish = 'insert, delete')",
    "ALTER PUBLICATION p SET (publish = 'insert, update, delete, truncate')",
    "ALTER PUBLICATION p SET (publish_via_partition_root = false)",
    "ALTER PUBLICATION p SET (publish_via_partition_root = true)",
];

/// PostgreSQL does not describe a root anew when only the root has changed, unless the reader connects
/// again. Touching the partitions makes its stream the same for every reader.
const TOUCH_PARTITIONS: &str = "DO $$ DECLARE part regclass; BEGIN
    FOR part IN SELECT inhrelid FROM pg_inherits JOIN pg_class ON oid = inhrelid WHERE relkind = 'r'
    LOOP EXECUTE format('ALTER TABLE %s RESET (fillfactor)', part); END LOOP; END $$";

fn statement(rng: &mut Rng, templates: &[&str]) -> String {
    let tables = ["a", "a", "b", "b", "c", "c", "c1", "c2", "d"];
    let columns = ["n", "v", "x", "y"];
    let types =
        ["int", "bigint", "numeric(6,1)", "text", "varchar(30)", "cents", "money", "interval(2)"];
    let mut text = templates[rng.usize(..templates.len())].to_owned();
    for (mark, choices) in
        [("$t", &tables[..]), ("$u", &tables), ("$c", &columns), ("$d", &columns), ("$T", &types)]
    {
        text = text.replace(mark, choices[rng.usize(..choices.len())]);
    }
    text.replace("$1", &rng.u8(..12).to_string()).replace("$2", &rng.u8(..12).to_string())
}

fn run(source: &PostgreSql, seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let setup = format!("{SCHEMA} {}", PUBLICATIONS[rng.usize(..PUBLICATIONS.len())]);
    let mut pair = Pair::start(source, &setup, "p");
    println!("seed {seed} is {}: {}", pair.database, setup.lines().last().unwrap_or_default());
    let (mut own, mut replicated) = (pair.on_source(), pair.on_source());
    replicated.sql("SELECT pg_replication_origin_session_setup(current_database())");
    let mut is_up = true;
    for _ in 0..80 {
        let sql = match rng.u8(..100) {
            0..55 => statement(rng, CHANGES),
            55..80 => statement(rng, MIGRATIONS),
            80..93 => [CHANGES, MIGRATIONS, CHANGES].map(|it| statement(rng, it)).join("; "),
            93..96 if is_up => {
                pair.write(&[]).assert_same_first_copy();
                continue;
            }
            _ => {
                println!("  the relay {}", if is_up { "ends" } else { "starts" });
                match is_up {
                    true if rng.bool() => pair.relay.kill(),
                    true => pair.relay.stop(),
                    false => pair.start_relay(),
                }
                is_up = !is_up;
                continue;
            }
        };
        let is_replicated = rng.u8(..10) == 0 && !sql.contains("emit_message");
        let session = if is_replicated { &mut replicated } else { &mut own };
        let may_change_root = sql.contains("RENAME TO") || sql.contains("IDENTITY");
        let touch = if may_change_root { TOUCH_PARTITIONS } else { "" };
        let script: String = sql.split("; ").map(|step| format!("{step}; {touch};")).collect();
        if session.query(&script).error.is_none() {
            println!("  {sql};");
        }
    }
    if !is_up {
        pair.start_relay();
    }
    pair.write(&[]).assert_same_changes("publication_names p").assert_same_first_copy();
    replicated.sql("SELECT pg_replication_origin_session_reset()");
    own.sql("SELECT pg_replication_origin_drop(current_database())");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn random_histories_come_through_the_relay_as_the_source_has_them() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let first = number("RELAY_FIRST_SEED", 0);
    let source = PostgreSql::start();
    (first..first + number("RELAY_SEEDS", 6)).for_each(|seed| run(&source, seed));
}
