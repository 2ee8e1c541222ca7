//! The objects of a schema on standbys, in copies of a database, and in the stream.

use super::SHOP;
use crate::support::{Connection, Node};

/// Checks that each rule of [`SHOP`] holds.
fn assert_rules_hold(connection: &mut Connection) {
    for (statement, code) in [
        ("INSERT INTO shop.orders (user_id) VALUES (99)", "23503"),
        ("INSERT INTO shop.orders (user_id, status) VALUES (1, 'lost')", "22P02"),
        ("INSERT INTO shop.orders (user_id, quantity) VALUES (1, 0)", "23514"),
        (r#"INSERT INTO "Users" ("e mail", name) VALUES ('c@d', E'A\tB')"#, "23505"),
        ("DROP TYPE shop.status", "2BP01"),
    ] {
        assert_eq!(connection.sqlstate(statement), code, "{statement}");
    }
    assert_eq!(connection.sql("UPDATE shop.orders SET quantity = 4 RETURNING total"), "14.00");
    assert_eq!(connection.sql("SELECT total FROM shop.spent"), "14.00");
    connection.sql(r#"DELETE FROM "Users""#);
    assert_eq!(connection.sql("SELECT count(*) FROM shop.orders"), "0");
}

#[test]
fn a_schema_holds_after_a_failover_and_a_crash() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    primary.sql(SHOP);
    standby.catch_up_with(&primary);
    assert_eq!(standby.sql("SELECT total FROM shop.spent"), "7.00");
    standby.take_over_from(&mut primary);
    standby.sql("CHECKPOINT");
    standby.kill();
    standby.start();
    assert_rules_hold(&mut standby.connect());
}

#[test]
fn a_copy_of_a_template_has_its_rules_and_none_of_its_fate() {
    let node = Node::primary();
    node.sql("CREATE DATABASE original");
    node.connect_with(&[("database", "original")]).sql(SHOP);
    node.sql("CREATE DATABASE copy TEMPLATE original");
    node.sql("DROP DATABASE original");
    assert_rules_hold(&mut node.connect_with(&[("database", "copy")]));
}

#[test]
fn a_lagging_slot_sees_each_label_as_it_was() {
    let node = Node::primary();
    node.sql("CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE t (m mood)");
    node.create_slot("s");
    node.sql("INSERT INTO t VALUES ('sad')");
    node.sql("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'; ALTER TYPE mood RENAME TO feeling");
    node.sql("INSERT INTO t VALUES ('blue')");
    node.sql("DROP TYPE feeling CASCADE");
    node.sql("VACUUM");
    assert_eq!(
        node.pending_changes("s"),
        ["table public.t: INSERT: m[mood]:'sad'", "table public.t: INSERT: m[feeling]:'blue'"]
    );
}
