//! The status page, in a real browser.

use serde_json::{Value, json};

use crate::support::*;

const HOSTILE: &str = "</b><img src=x onerror=alert(1)><script>alert(2)</script>";

fn browse(node: &Node) -> Browser {
    let mut browser = Browser::start();
    browser.open(&format!("http://localhost:{}/", node.port));
    browser.wait_for_text("#pulse", "live");
    browser
}

/// Nothing was refused, thrown, or asked of another server.
#[track_caller]
fn assert_clean(browser: &Browser, node: &Node) {
    for complaint in ["Log.entryAdded", "Runtime.exceptionThrown"] {
        assert_eq!(browser.events(complaint), [] as [&Value; 0]);
    }
    let (requests, own) =
        (browser.events("Network.requestWillBeSent"), format!("http://localhost:{}/", node.port));
    let mut urls = requests.iter().map(|request| request["request"]["url"].as_str().unwrap());
    assert!(requests.len() > 2 && urls.all(|url| url.starts_with(&own)), "{requests:?}");
}

#[test]
#[ignore = "needs Chromium; tests/run runs it"]
fn the_page_follows_a_standby_through_a_conflict_a_promotion_and_its_end() {
    let mut primary = Node::primary();
    primary.create_slot("early");
    let mut standby = primary.standby();
    let mut browser = browse(&standby);
    browser.wait_for_text("#topology a", &format!("localhost:{}", primary.port));

    standby.sql("SELECT pg_create_logical_replication_slot('doomed', 'test_decoding')");
    standby.set("hot_standby_feedback", "off");
    standby.set("max_standby_streaming_delay", "0");
    primary.wait_for_slot(&standby.upstream_slot(), "catalog_xmin IS NULL AND xmin IS NULL", "t");
    let mut reader = standby.connect();
    reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM notes");
    primary.sql("INSERT INTO notes VALUES (1, 'a'); ALTER TABLE notes ADD n int");
    primary.sql("DELETE FROM notes");
    primary.sql("SELECT pg_replication_slot_advance('early', pg_current_wal_lsn())");
    eventually("the slot to be invalidated", || {
        primary.sql("VACUUM");
        Some(standby.slot("doomed", "conflicting")).filter(|it| it == "t").ok_or("it valid")
    });
    browser.wait_for_text("#events", "Slot \"doomed\" was invalidated: rows_removed.");
    browser.wait_for_text("#events", "was cancelled");
    browser.wait_for_text("#concerns", "pg_drop_replication_slot('doomed')");

    primary.insert(2, "unread");
    let fork = standby.take_over_from(&mut primary);
    standby.create_slot("late");
    browser.wait_for_text("#identity", "primary");
    browser.wait_for_text("#timelines", &format!("forked at {fork}"));
    browser.wait_for_text("#timelines", "late is at");
    let lanes_of_slots = "[...document.querySelectorAll('.slot')].map(slot =>
        [...document.querySelectorAll('.timeline circle')].reverse().findIndex(end =>
            end.cy.baseVal.value === slot.querySelector('circle').cy.baseVal.value))";
    assert_eq!(browser.evaluate(lanes_of_slots), json!([0, 1]));

    let _never_acknowledging = standby.consume("late");
    browser.wait_for_text("#lag-bytes", "late");
    standby.write_log(MB);
    for plot in ["#throughput", "#lag-bytes", "#lag-seconds"] {
        let rises = format!("document.querySelector('{plot} .series')?.getBBox().height > 10");
        wait_until(&rises, || browser.evaluate(&rises) == true);
    }
    assert_clean(&browser, &standby);

    standby.stop();
    browser.wait_for_text("#pulse", "does not answer");
    standby.start();
    browser.wait_for_text("#pulse", "live");
}

#[test]
#[ignore = "needs Chromium; tests/run runs it"]
fn hostile_names_stay_text_and_inside_the_page_in_either_theme() {
    let mut node = Node::initialised();
    node.start_with(&["-c", &format!("cluster_name={HOSTILE}")]);
    node.sql(&format!("CREATE DATABASE \"{HOSTILE}\""));
    let named = [("database", HOSTILE), ("application_name", HOSTILE), ("replication", "database")];
    let mut connection = node.connect_with(&named);
    connection.sql("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    connection.sql(&format!(
        "CREATE SUBSCRIPTION \"{HOSTILE}\" CONNECTION '' PUBLICATION p WITH (connect = false)"
    ));
    let _consumer = Consumer::start(connection, "s");

    let mut browser = browse(&node);
    for place in ["title", "#identity", "#topology .self", "#topology li", "#slots", "#concerns"] {
        browser.wait_for_text(place, HOSTILE);
    }
    assert_eq!(browser.evaluate("document.querySelectorAll('img, script').length"), 2);

    let backgrounds = [("light", 1280), ("dark", 400)].map(|(theme, width)| {
        let features = json!([{ "name": "prefers-color-scheme", "value": theme }]);
        browser.call("Emulation.setEmulatedMedia", json!({ "features": features }));
        let screen =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
        browser.call("Emulation.setDeviceMetricsOverride", screen);
        let fits = format!("document.documentElement.scrollWidth <= {width}");
        wait_until(&fits, || browser.evaluate(&fits) == true);
        browser.evaluate("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(backgrounds[0], backgrounds[1]);
    assert_clean(&browser, &node);
}

#[test]
#[ignore = "needs Chromium; tests/run runs it"]
fn a_browser_gets_in_by_a_password_under_tls_and_not_by_a_rebound_name() {
    let (node, mut browser) = (Node::primary(), Browser::start());
    browser.open(&format!("http://rebound.test:{}/", node.port));
    browser.wait_for_text("body", "the request's host is not this server's");

    node.sql("CREATE USER watcher PASSWORD 'secret' IN ROLE pg_monitor");
    node.serve_tls();
    let rules = "hostssl all all localhost scram-sha-256";
    std::fs::write(node.directory.join("pg_hba.conf"), rules).unwrap();
    node.sql("SELECT pg_reload_conf()");
    browser.open(&format!("https://watcher:secret@localhost:{}/", node.port));
    browser.wait_for_text("#identity", "primary");
    assert_eq!(browser.evaluate("performance.getEntries()[0].nextHopProtocol"), "h2");
    assert_eq!(browser.evaluate("document.documentElement.outerHTML.includes('secret')"), false);
}
