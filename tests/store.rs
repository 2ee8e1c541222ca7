//! What rows cost on the disk and in memory.

use crate::support::*;

/// An expression for 128 bytes that differ for each `g`, and do not compress.
const NOISE: &str = "sha512(g::text::bytea) || sha512((-g)::text::bytea)";

fn with_noise(rows: u64) -> Node {
    let node = Node::primary();
    node.sql("CREATE TABLE noise (id bigint PRIMARY KEY, v bytea)");
    node.sql(&format!("INSERT INTO noise SELECT g, {NOISE} FROM generate_series(1, {rows}) g"));
    node.sql("CHECKPOINT");
    node
}

#[test]
fn rows_take_little_more_than_their_size_and_far_less_if_they_compress() {
    let node = with_noise(20_000);
    let noisy = node.store_bytes();
    assert!(noisy < 20_000 * (136 * 11 / 10 + 30), "{noisy}");
    node.sql("INSERT INTO notes SELECT g, repeat('plain ', 100) FROM generate_series(1, 20000) g");
    node.sql("CHECKPOINT");
    assert!(node.store_bytes() - noisy < 20_000 * 600 / 10, "{}", node.store_bytes());
}

#[test]
fn room_comes_back_on_both_nodes_after_a_delete_a_truncate_or_a_drop_with_no_command() {
    for command in ["DELETE FROM noise WHERE id > 100", "TRUNCATE noise", "DROP TABLE noise"] {
        let primary = with_noise(20_000);
        let standby = primary.standby();
        primary.set("autovacuum_naptime", "1s");
        primary.sql(command);
        for node in [&primary, &standby] {
            wait_until(command, || node.store_bytes() < 100 << 10);
        }
    }
}

#[test]
fn a_vacuum_of_one_table_leaves_the_others_alone() {
    let node = with_noise(20_000);
    node.insert(1, "a");
    node.sql("DELETE FROM noise WHERE id = 1; DELETE FROM notes");
    let dead = "SELECT relname, n_dead_tup FROM pg_stat_user_tables ORDER BY 1";
    node.sql("VACUUM notes");
    assert_eq!(node.sql(dead), "noise|1\nnotes|0");
    node.sql("VACUUM");
    assert_eq!(node.sql(dead), "noise|0\nnotes|0");
}

#[test]
fn keys_of_32_kilobytes_are_stored_found_and_replicated() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    primary.sql("CREATE TABLE urls (url text PRIMARY KEY, n int); CREATE INDEX ON urls (n, url)");
    primary.sql("INSERT INTO urls SELECT repeat('a', 32768) || g, g FROM generate_series(1, 9) g");
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    primary.restart();
    for node in [&primary, &standby] {
        let later = "SELECT n FROM urls WHERE url > repeat('a', 32768) || 7 ORDER BY url DESC";
        assert_eq!(node.sql(later), "9\n8");
        assert_eq!(node.sql("SELECT length(url) FROM urls WHERE n = 3"), "32769");
    }
    assert_eq!(primary.sqlstate("INSERT INTO urls VALUES (repeat('a', 32768) || 1)"), "23505");
}

#[test]
fn open_transactions_that_exceed_the_budget_together_spill_and_then_commit() {
    let mut primary = Node::primary();
    primary.stop();
    primary.start_with(&["-c", "memory_budget=16MB"]);
    let standby = primary.standby();
    let mut client = primary.connect();
    for number in 0..20 {
        client.sql(&format!(
            "BEGIN;
             INSERT INTO notes SELECT g * 20 + {number}, repeat('x', 1000) FROM generate_series(1, 2000) g;
             PREPARE TRANSACTION 'g{number}'"
        ));
    }
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", primary.process().pid())).unwrap();
    assert_contains(&maps, ".spill (deleted)");
    for number in 0..20 {
        client.sql(&format!("COMMIT PREPARED 'g{number}'"));
    }
    standby.catch_up_with(&primary);
    for node in [&primary, &standby] {
        assert_eq!(node.sql("SELECT count(*), sum(length(body)) FROM notes"), "40000|40000000");
    }
}
