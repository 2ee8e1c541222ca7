//! What a node tells Prometheus, and its log.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::*;

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|next: char| !next.is_ascii_alphanumeric() && next != '_');
    words.filter(|word| word.starts_with("wakeline_")).collect()
}

#[test]
fn lag_is_the_age_of_the_first_commit_that_a_reader_lacks() {
    let primary = Node::primary();
    let mut standby = primary.standby_named("b");
    primary.create_slot("s");
    let lags = || {
        ["wakeline_standby_lag_seconds{name=\"b\"", "wakeline_slot_lag_seconds{slot=\"s\""]
            .map(|series| primary.metric(series))
    };
    standby.catch_up_with(&primary);
    wait_until("no lag", || lags() == [0.0; 2]);
    assert_eq!(primary.metric("wakeline_failover_lossless"), 1.0);

    // A frozen standby reports nothing, and its lag must grow all the same.
    standby.process().signal(Signal::STOP);
    primary.insert(1, "late");
    wait_until("lag to grow", || lags().iter().all(|lag| (1.0..100.0).contains(lag)));
    assert!(primary.metric("wakeline_standby_lag_bytes") > 0.0);
    assert_eq!(primary.metric("wakeline_failover_lossless"), 0.0);

    standby.process().signal(Signal::CONT);
    primary.sql("SELECT count(*) FROM pg_logical_slot_get_changes('s', NULL, NULL)");
    wait_until("no lag", || lags() == [0.0; 2]);
    assert_eq!([&primary, &standby].map(|node| node.metric("wakeline_primary")), [1.0, 0.0]);
}

#[test]
fn a_name_stays_inside_its_label() {
    let primary = Node::primary();
    primary.sql(
        "CREATE SUBSCRIPTION \"a\"\"} 1\nforged \\\" CONNECTION '' PUBLICATION p WITH (connect = false)",
    );
    let series = r#"wakeline_subscription_errors_total{subscription="a\"} 1\nforged \\","#;
    assert_eq!(primary.metric(series), 0.0);
}

#[test]
fn the_manual_lists_every_metric_and_the_alerts_use_no_other() {
    let text = Node::primary().get("/metrics").body;
    assert_eq!(metric_names(include_str!("../docs/monitoring.md")), metric_names(&text));
    let alerts = metric_names(include_str!("../examples/alerts.yml"));
    assert!(!alerts.is_empty() && alerts.is_subset(&metric_names(&text)), "{alerts:?}");
}

#[test]
fn watching_a_node_makes_it_write_and_log_nothing() {
    let mut primary = Node::primary();
    primary.process().wait_for_stderr("is ready");
    let before = (primary.end_of_log(), primary.process().stderr());
    for path in ["/", "/status.json", "/metrics", "/health", "/replica", "/absent"] {
        primary.get(path);
    }
    Process::spawn(&mut primary.client("status", &[])).succeeds();
    assert_eq!((primary.end_of_log(), primary.process().stderr()), before);
}

#[test]
fn the_log_is_json_from_its_first_line_until_a_reload_makes_it_text() {
    let mut node = Node::initialised();
    std::fs::write(node.directory.join("postgresql.conf"), "log_destination = jsonlog").unwrap();
    node.start();
    Connection::open(&node.port, &[("user", "a\"\nb")]).unwrap_err();
    node.process().wait_for_stderr("does not exist");
    node.process().wait_for_stderr("is ready");
    let log = node.process().stderr();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let refusal = lines.iter().find(|line| line["level"] == "WARN").unwrap();
    assert_contains(refusal["message"].as_str().unwrap(), "does not exist (28000)");
    assert!(refusal["client"].is_string() && refusal["timestamp"].is_string(), "{refusal}");

    assert_eq!(node.sqlstate("ALTER SYSTEM SET log_destination = syslog"), "22023");
    node.set("log_destination", "stderr");
    node.sql("SELECT pg_reload_conf()");
    node.process().wait_for_stderr(" INFO reloading the configuration\n");
}

#[test]
fn a_place_that_only_postgresql_logs_to_is_passed_over() {
    let mut node = Node::initialised();
    let file = node.directory.join("postgresql.conf");
    std::fs::write(file, "log_destination = 'stderr,csvlog'").unwrap();
    node.start();
    node.process().wait_for_stderr("are ignored: log_destination");
}
