//! Moving a consumer between a source and its relay, and a relay from the last release to this one.

use super::pair::Pair;
use crate::support::*;

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_subscription_moves_to_the_relay_and_back_as_the_manual_says() {
    const CREATE: &str = "CREATE TABLE t (id int PRIMARY KEY)";
    const NEW_SLOT: &str = "SELECT pg_create_logical_replication_slot('audit', 'pgoutput')";
    let (source, consumer) = (PostgreSql::start(), PostgreSql::start());
    let pair = Pair::start(&source, &format!("{CREATE}; CREATE PUBLICATION p FOR ALL TABLES"), "p");
    let address = |port: &Port| format!("{} dbname={}", port.conninfo(), pair.database);
    let await_ids = |ids| {
        consumer.wait_for("SELECT string_agg(id::text, ' ' ORDER BY id) FROM t", ids);
    };
    let point_at = |port: &Port| {
        consumer.sql("ALTER SUBSCRIPTION audit DISABLE");
        let clear =
            "SELECT pg_replication_origin_advance('pg_' || oid, '0/0') FROM pg_subscription";
        wait_until("the worker to let go of its origin", || {
            Connection::open(&consumer.port, &[]).unwrap().query(clear).error.is_none()
        });
        consumer.sql(&format!("ALTER SUBSCRIPTION audit CONNECTION '{}'", address(port)));
        consumer.sql("ALTER SUBSCRIPTION audit ENABLE");
    };
    consumer.sql(CREATE);
    consumer.sql(&format!(
        "CREATE SUBSCRIPTION audit CONNECTION '{}' PUBLICATION p",
        address(&source.port)
    ));
    pair.write(&["INSERT INTO t VALUES (1)"]);
    await_ids("1");

    pair.on_relay().sql(NEW_SLOT);
    point_at(&pair.relay.port);
    pair.write(&["INSERT INTO t VALUES (2)"]);
    await_ids("1 2");
    source.sql("SELECT pg_drop_replication_slot('audit')");

    pair.on_source().sql(NEW_SLOT);
    point_at(&source.port);
    pair.write(&["INSERT INTO t VALUES (3)"]);
    await_ids("1 2 3");
    consumer.sql("DROP SUBSCRIPTION audit");
}

#[test]
fn a_relay_of_the_last_release_goes_on_with_its_slots_and_mends_its_copy() {
    let mut relay = crate::compatibility::unpack("format-1-relay.tar.gz");
    let mut source = Node::vacant();
    std::fs::rename(relay.scratch.path().join("source"), &source.directory).unwrap();
    source.start();
    relay.start_with(&super::flags(&source.port.conninfo(), "everything"));
    source.sql("UPDATE orders SET item = 'after the upgrade' WHERE id = 1");

    wait_until("the last change", || relay.pending_changes("audit").len() == 4);
    assert_eq!(
        relay.pending_changes("audit"),
        [
            "table public.orders: INSERT: id[integer]:2 item[text]:'relayed'",
            "table public.orders: INSERT: id[integer]:9 item[text]:'written on the relay'",
            "table public.orders: INSERT: id[integer]:3 item[text]:'not yet relayed'",
            "table public.orders: UPDATE: id[integer]:1 item[text]:'after the upgrade'",
        ]
    );
    let rows = "SELECT * FROM orders ORDER BY id";
    wait_until("a new copy", || relay.connect().query(rows).text() == source.sql(rows));
    assert_eq!(relay.sqlstate("DELETE FROM orders"), "42809");
    assert_eq!(relay.sql("SELECT tablename FROM pg_publication_tables"), "orders");
}
