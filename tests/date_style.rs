//! A node whose `DateStyle`, `IntervalStyle` and `TimeZone` are not the usual ones.

use crate::support::Node;

const CREATE_VISITS: &str =
    "CREATE TABLE visits (id int PRIMARY KEY, day date, at timestamptz, stay interval)";

/// It writes the day first, and calls its zone `IST`, which elsewhere means Israel's time.
fn node_in_india() -> Node {
    let node = Node::primary();
    node.set("DateStyle", "SQL, DMY");
    node.set("IntervalStyle", "sql_standard");
    node.set("TimeZone", "Asia/Kolkata");
    node
}

#[test]
fn a_client_that_asks_only_for_iso_dates_keeps_the_order_of_the_node() {
    let node = node_in_india();
    assert_eq!(node.sql("SELECT date '5/3/2024'"), "05/03/2024");
    let mut client = node.connect_with(&[("DateStyle", "ISO")]);
    assert_eq!(client.sql("SELECT date '5/3/2024'"), "2024-03-05");
}

#[test]
fn a_subscriber_gets_the_values_and_the_row_filter_that_the_publisher_meant() {
    let publisher = node_in_india();
    publisher.sql(CREATE_VISITS);
    publisher.sql("CREATE PUBLICATION recent FOR TABLE visits WHERE (day > '1/2/2024')");
    let insert_one_recent_and_one_old = |id: u32| {
        publisher.sql(&format!(
            "INSERT INTO visits VALUES
               ({id}, '5/3/2024', '5/3/2024 14:00 IST', '-1 2:00'), (-{id}, '15/1/2024', NULL, NULL)"
        ))
    };
    insert_one_recent_and_one_old(1);

    let subscriber = Node::primary();
    subscriber.sql(CREATE_VISITS);
    let source = publisher.port.conninfo();
    subscriber.sql(&format!("CREATE SUBSCRIPTION s CONNECTION '{source}' PUBLICATION recent"));
    subscriber.wait_for("SELECT srsubstate FROM pg_subscription_rel", "r");
    insert_one_recent_and_one_old(2);

    subscriber.wait_for("SELECT string_agg(id::text, ',' ORDER BY id) FROM visits", "1,2");
    assert_eq!(
        subscriber.sql("SELECT DISTINCT concat_ws(', ', day, at, stay) FROM visits"),
        "2024-03-05, 2024-03-05 08:30:00+00, -1 days -02:00:00"
    );
}
