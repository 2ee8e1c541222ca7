//! The same work on Wakeline and on PostgreSQL 18, decoded by each.

use super::reader::Reader;
use super::*;

#[track_caller]
fn assert_same_on_both(observe: impl Fn(&mut Connection) -> Vec<String>) {
    let (postgresql, mut wakeline) = (PostgreSql::start(), Node::initialised());
    wakeline.start();
    let [expected, actual] = [&postgresql.port, &wakeline.port]
        .map(|port| observe(&mut Connection::open(port, &[]).unwrap()));
    for (expected, actual) in expected.iter().zip(&actual) {
        assert_eq!(actual, expected);
    }
    assert_eq!(actual, expected);
    assert!(actual.len() > 10, "{actual:?}");
}

/// A server may describe a table as often as it likes, so each change shows the one in force.
fn published(connection: &mut Connection, options: &str) -> Vec<String> {
    let mut lines = Reader::verbose().lines(&peek(connection, "pgoutput", options));
    lines.retain(|line| !line.starts_with("relation"));
    lines
}

const PREPARED: &str = "BEGIN;
INSERT INTO notes VALUES (10);
PREPARE TRANSACTION 'it''s \\ kept';
BEGIN;
INSERT INTO notes VALUES (11);
PREPARE TRANSACTION 'undone';
INSERT INTO notes VALUES (12);
ROLLBACK PREPARED 'undone';
COMMIT PREPARED 'it''s \\ kept';
";

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn every_type_identity_and_event_is_decoded_as_by_postgresql() {
    assert_same_on_both(|connection| {
        connection.sql("CREATE PUBLICATION p FOR ALL TABLES");
        create_slot(connection, "pgoutput", true);
        create_slot(connection, "test_decoding", true);
        run_script(connection, include_str!("workload.sql"));
        run_script(connection, PREPARED);
        connection.sql("SET TimeZone = 'Asia/Kolkata'");
        let mut lines = [
            published(connection, "proto_version 3 publication_names p"),
            published(connection, "proto_version 4 publication_names p binary on messages on"),
            peek_text(connection, "test_decoding", "include-xids 0 skip-empty-xacts 1"),
        ]
        .concat();
        // PostgreSQL leaves out the changes of a prepared transaction that it knows to be undone.
        lines.retain(|line| {
            !line.contains("(11,7)") && !line.contains(r"\x0b,") && !line.contains(":11 ")
        });
        lines
    });
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn publications_select_what_they_select_in_postgresql() {
    assert_same_on_both(|connection| {
        create_slot(connection, "pgoutput", false);
        run_script(connection, include_str!("publications.sql"));
        let names = ["low", "high", "low,high", "low,inserts", "narrow", "shop", "low,shop"];
        let options = |names| format!("proto_version 1 publication_names {names}");
        names.iter().flat_map(|names| published(connection, &options(names))).collect()
    });
}
