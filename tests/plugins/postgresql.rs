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

const SHAPED_ARRAYS: &str = r#"CREATE TABLE grids (id int[] PRIMARY KEY, words text[], amounts numeric[]);
INSERT INTO grids VALUES ('{1,2}', '{{a,"b c"},{NULL,"}"}}', '[-1:0]={1.50,NULL}');
INSERT INTO grids VALUES ('{{1,2}}', '[0:0][2:3]={{x,y}}', '{{{{{{1}}}}}}');
INSERT INTO grids VALUES ('[0:1]={1,2}', '{}', NULL);
UPDATE grids SET id[2] = 3, amounts[5] = 5 WHERE id = '[0:1]={1,2}';
DELETE FROM grids WHERE id = '{{1,2}}';
"#;

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn arrays_of_any_shape_are_decoded_as_by_postgresql() {
    assert_same_on_both(|connection| {
        connection.sql("CREATE PUBLICATION p FOR ALL TABLES");
        create_slot(connection, "pgoutput", false);
        create_slot(connection, "test_decoding", false);
        run_script(connection, SHAPED_ARRAYS);
        [
            published(connection, "proto_version 1 publication_names p"),
            published(connection, "proto_version 1 publication_names p binary on"),
            peek_text(connection, "test_decoding", "include-xids 0 skip-empty-xacts 1"),
        ]
        .concat()
    });
}
