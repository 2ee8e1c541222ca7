use super::*;

const BRIEF: &str = "include-xids 0 skip-empty-xacts 1";

fn decoding(two_phase: bool) -> (Node, Connection) {
    let primary = Node::primary();
    let mut connection = primary.connect();
    create_slot(&mut connection, "test_decoding", two_phase);
    (primary, connection)
}

#[track_caller]
fn lines(connection: &mut Connection, options: &str) -> Vec<String> {
    peek_text(connection, "test_decoding", options)
}

#[test]
fn a_two_phase_slot_prints_a_transaction_when_it_is_prepared() {
    let (_primary, mut connection) = decoding(true);
    connection.sql("BEGIN; INSERT INTO notes VALUES (1, 'a')");
    let xid = connection.sql("SELECT pg_current_xact_id()");
    connection.sql("SELECT pg_logical_emit_message(true, 'p', 'hi'); PREPARE TRANSACTION 'it''s'");
    connection.sql("COMMIT PREPARED 'it''s'");
    assert_eq!(
        lines(&mut connection, ""),
        [
            format!("BEGIN {xid}"),
            inserted(1, "a"),
            "message: transactional: 1 prefix: p, sz: 2 content:hi".into(),
            format!("PREPARE TRANSACTION 'it''s', txid {xid}"),
            format!("COMMIT PREPARED 'it''s', txid {xid}"),
        ]
    );
}

#[test]
fn a_streamed_transaction_is_printed_in_blocks_without_its_values() {
    let (primary, mut writer) = decoding(false);
    let (mut reader, options) = (primary.connect(), format!("{BRIEF} stream-changes 1"));
    writer.sql(&format!(
        "BEGIN; {}; SELECT pg_logical_emit_message(true, 'p', 'hi')",
        bulk("notes", 1)
    ));
    let block = [
        "opening a streamed block for transaction",
        "streaming change for transaction",
        "closing a streamed block for transaction",
    ];
    let mut early = lines(&mut reader, &options);
    early.dedup();
    assert_eq!(early[..3], block);

    writer.sql("TRUNCATE notes; COMMIT");
    let mut all = lines(&mut reader, &options);
    assert_eq!(all.iter().filter(|line| *line == block[1]).count(), 50);
    let ending = [
        "streaming message: transactional: 1 prefix: p, sz: 2",
        "streaming truncate for transaction",
        "committing streamed transaction",
    ];
    all.retain(|line| !block.contains(&line.as_str()));
    assert_eq!(all, ending);
}

#[test]
fn the_rows_of_a_rewrite_are_printed_only_on_request() {
    let (primary, mut connection) = decoding(false);
    connection.sql("CREATE INDEX ON notes (body)");
    primary.insert(1, "a");
    connection.sql("ALTER TABLE notes ALTER id TYPE bigint");
    assert_eq!(lines(&mut connection, BRIEF).len(), 3);
    assert_eq!(
        lines(&mut connection, &format!("{BRIEF} include-rewrites 1"))[3..],
        ["BEGIN", "table public.notes: INSERT: id[bigint]:1 body[text]:'a'", "COMMIT"]
    );
}

#[test]
fn a_rewrite_of_many_chunks_is_printed_whole() {
    let (_primary, mut connection) = decoding(false);
    connection.sql(&bulk("notes", 1));
    connection.sql("ALTER TABLE notes ALTER id TYPE bigint");
    let query = peek_query("test_decoding", "include-rewrites 1").replace("_binary", "");
    let count = format!("SELECT count(*) FROM ({query}) AS q WHERE data LIKE '%id[bigint]%'");
    assert_eq!(connection.sql(&count), "50");
}

#[test]
fn decoding_stops_within_a_record_for_a_consumer_that_does_not_read() {
    let (primary, mut connection) = decoding(false);
    // A row of 1 kB is a line of 80 kB.
    let columns: String = (0..1000).map(|number| format!(", c{number:060} int")).collect();
    connection.sql(&format!("CREATE TABLE wide (id int{columns})"));
    connection.sql("INSERT INTO wide (id) SELECT generate_series(1, 400)");
    let mut consumer = primary.consume("test_decoding");
    primary.wait_for_waiters("WalSenderWriteData", 1);
    let sent: Lsn = connection.sql("SELECT sent_lsn FROM pg_stat_replication").parse().unwrap();

    let rows = consumer.next_transaction();
    assert!(sent < consumer.last_commit);
    assert_eq!(rows.len(), 400);
    for (row, id) in rows.iter().zip(1..) {
        assert!(row.starts_with(&format!("table public.wide: INSERT: id[integer]:{id} ")));
    }
}

#[test]
fn bad_options_and_forced_binary_output_read_as_text_are_refused() {
    let (_primary, mut connection) = decoding(false);
    for (options, code) in
        [("colour red", "22023"), ("only-local maybe", "22023"), ("force-binary on", "0A000")]
    {
        let query = peek_query("test_decoding", options).replace("_binary", "");
        assert_eq!(connection.sqlstate(&query), code, "{options}");
    }
}
