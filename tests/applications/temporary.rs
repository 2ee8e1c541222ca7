//! Temporary tables.

use crate::support::Node;

const CREATE: &str =
    "CREATE TEMP TABLE scratch (n int PRIMARY KEY); INSERT INTO scratch VALUES (1)";
const COUNT: &str = "SELECT count(*) FROM pg_class WHERE relname = 'scratch'";

#[test]
fn a_temporary_table_is_private_unstreamed_and_goes_with_its_session() {
    let node = Node::primary();
    node.create_slot("s");
    let mut owner = node.connect();
    owner.sql(CREATE);
    assert_eq!(node.sqlstate("SELECT * FROM scratch"), "42P01");
    assert_eq!(node.pending_changes("s"), [""; 0]);
    drop(owner);
    node.wait_for(COUNT, "0");
}

#[test]
fn a_temporary_table_does_not_outlive_a_crash() {
    let mut node = Node::primary();
    let mut owner = node.connect();
    owner.sql(CREATE);
    node.kill();
    node.start();
    node.wait_for(COUNT, "0");
}

#[test]
fn a_temporary_table_does_not_outlive_a_failover() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    let mut owner = primary.connect();
    owner.sql(CREATE);
    standby.catch_up_with(&primary);
    standby.take_over_from(&mut primary);
    standby.wait_for(COUNT, "0");
}
