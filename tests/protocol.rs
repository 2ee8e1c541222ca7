//! The exact replies to replication commands, on which stock clients depend.

use std::fs;

use crate::support::*;

const PHYSICAL: &[(&str, &str)] = &[("replication", "true"), ("database", "replication")];
const LOGICAL: &[(&str, &str)] = &[("replication", "database")];

#[test]
fn a_new_connection_is_told_what_drivers_look_for() {
    let primary = Node::primary();
    let standby = primary.standby();
    let mut connection = standby.connect_with(&[("client_encoding", "'utf-8'")]);
    for (name, value) in [
        ("integer_datetimes", "on"),
        ("standard_conforming_strings", "on"),
        ("client_encoding", "UTF8"),
        ("DateStyle", "ISO, MDY"),
        ("in_hot_standby", "on"),
    ] {
        assert_eq!(connection.parameters[name], value);
    }
    assert!(connection.parameters["server_version"].starts_with("18.0 "));
    connection.sql("SET application_name = 'renamed'");
    assert_eq!(connection.parameters["application_name"], "renamed");
}

#[test]
fn a_physical_connection_identifies_the_cluster_and_refuses_sql() {
    let primary = Node::primary();
    let mut physical = primary.connect_with(PHYSICAL);
    let answer = physical.query("IDENTIFY_SYSTEM");
    assert_eq!(answer.columns, ["systemid:25", "timeline:20", "xlogpos:25", "dbname:25"]);
    assert_eq!(answer.tags, ["IDENTIFY_SYSTEM"]);
    let (system, end) = (answer.rows[0][0].clone().unwrap(), primary.end_of_log());
    assert_eq!(answer.text(), format!("{system}|1|{end}|null"));
    assert_eq!(physical.sql("SHOW wal_segment_size"), "1MB");
    assert_eq!(physical.sql("SHOW data_directory_mode"), "0700");
    assert_eq!(physical.sqlstate("SELECT 1"), "0A000");

    let mut logical = primary.connect_with(LOGICAL);
    assert_eq!(logical.sql("IDENTIFY_SYSTEM;"), format!("{system}|1|{end}|postgres"));
    assert_eq!(logical.sql("SELECT count(*) FROM notes"), "0");
}

#[test]
fn a_physical_slot_is_created_read_and_dropped() {
    let primary = Node::primary();
    let mut link = primary.connect_with(PHYSICAL);
    let created = link.query("CREATE_REPLICATION_SLOT \"lazy\" PHYSICAL");
    let columns = ["slot_name:25", "consistent_point:25", "snapshot_name:25", "output_plugin:25"];
    assert_eq!(created.columns, columns);
    assert_eq!(created.text(), "lazy|0/0|null|null");
    assert_eq!(link.sqlstate("CREATE_REPLICATION_SLOT lazy PHYSICAL"), "42710");

    let read = link.query("READ_REPLICATION_SLOT lazy");
    assert_eq!(read.columns, ["slot_type:25", "restart_lsn:25", "restart_tli:20"]);
    assert_eq!(read.text(), "physical|null|null");
    link.sql("CREATE_REPLICATION_SLOT eager PHYSICAL ( RESERVE_WAL)");
    let restart = primary.slot("eager", "restart_lsn");
    assert_eq!(link.sql("READ_REPLICATION_SLOT eager"), format!("physical|{restart}|1"));

    let dropped = link.query("DROP_REPLICATION_SLOT lazy");
    assert_eq!((dropped.columns, dropped.tags), (vec![], vec!["DROP_REPLICATION_SLOT".into()]));
    assert_eq!(link.sql("READ_REPLICATION_SLOT lazy"), "null|null|null");
    assert_eq!(link.sqlstate("DROP_REPLICATION_SLOT lazy"), "42704");
}

#[test]
fn a_physical_stream_is_the_bytes_of_the_log_and_ends_with_two_tags() {
    let primary = Node::primary();
    let end = primary.end_of_log();
    let mut link = primary.connect_with(PHYSICAL);
    assert!(link.query("START_REPLICATION 0/00100000 TIMELINE 1").copying);
    let mut received = Vec::new();
    while Lsn(MB) + (received.len() as u64) < end {
        if let Frame::Data { position, payload } = link.next_frame().unwrap() {
            assert_eq!(position, Lsn(MB) + received.len() as u64);
            received.extend(payload);
        }
    }
    let segment = fs::read(primary.directory.join("pg_wal/000000010000000000000001")).unwrap();
    assert!(segment.starts_with(&received));
    link.send(b'c', b"");
    assert_eq!(link.answer().tags, ["START_STREAMING", "START_REPLICATION"]);
    link.sql("IDENTIFY_SYSTEM");
}

#[test]
fn a_logical_stream_places_each_message_and_ends_with_two_tags() {
    let primary = Node::primary();
    let mut link = primary.connect_with(LOGICAL);
    let created = link.sql("CREATE_REPLICATION_SLOT s LOGICAL test_decoding (SNAPSHOT 'nothing')");
    let start = primary.slot("s", "confirmed_flush_lsn");
    assert_eq!(created, format!("s|{start}|null|test_decoding"));
    assert!(link.query("START_REPLICATION SLOT s LOGICAL 0/0").copying);
    assert!(matches!(link.next_frame().unwrap(), Frame::Keepalive { .. }));

    primary.sql("INSERT INTO notes VALUES (1, 'a'), (2, 'b')");
    let mut positions = Vec::new();
    let mut highest_keepalive = Lsn::ZERO;
    while positions.len() < 4 {
        match link.next_frame().unwrap() {
            Frame::Data { position, .. } => positions.push(position),
            Frame::Keepalive { position, .. } => highest_keepalive = position,
        }
    }
    let [begin, first, second, commit] = positions[..] else { unreachable!() };
    assert!(begin == first && first < second && second < commit, "{positions:?}");
    assert!(highest_keepalive < commit && commit <= primary.end_of_log());

    link.acknowledge(commit);
    link.send(b'c', b"");
    assert_eq!(link.answer().tags, ["COPY 0", "START_REPLICATION"]);
    assert_eq!(primary.pending_changes("s"), [""; 0]);
}

#[test]
fn a_temporary_slot_begins_at_its_creation_and_ends_with_its_connection() {
    let primary = Node::primary();
    primary.insert(1, "before");
    let mut link = primary.connect_with(LOGICAL);
    link.sql("CREATE_REPLICATION_SLOT s TEMPORARY LOGICAL test_decoding (SNAPSHOT 'nothing')");
    primary.insert(2, "after");
    assert_eq!(Consumer::start(link, "s").next_transaction(), [inserted(2, "after")]);
    primary.wait_for_slot("s", "count(*)", "0");
}

#[test]
fn a_wrong_command_gets_its_sqlstate_and_spares_the_connection() {
    let primary = Node::primary();
    primary.create_slot("logical");
    let mut link = primary.connect_with(LOGICAL);
    link.sql("CREATE_REPLICATION_SLOT \"physical\" PHYSICAL");
    for (command, code) in [
        ("START_REPLICATION", "42601"),
        ("START_REPLICATION SLOT absent LOGICAL 0/0", "42704"),
        ("START_REPLICATION SLOT \"physical\" LOGICAL 0/0", "55000"),
        ("START_REPLICATION SLOT \"logical\" LOGICAL 0/0 (nonsense '1')", "22023"),
        ("READ_REPLICATION_SLOT \"logical\"", "0A000"),
        ("CREATE_REPLICATION_SLOT \"../up\" PHYSICAL", "42602"),
        ("CREATE_REPLICATION_SLOT s LOGICAL test_decoding (SNAPSHOT 'other')", "22023"),
        ("BASE_BACKUP (NONSENSE)", "42601"),
    ] {
        let mut answer = link.query(command);
        if answer.copying {
            answer = link.answer();
        }
        assert_eq!(answer.failure(), format!("ERROR {code}"), "{command}");
    }
    link.sql("IDENTIFY_SYSTEM");
}

#[test]
fn a_slot_has_one_reader_and_is_free_as_soon_as_that_one_leaves() {
    let primary = Node::primary();
    primary.create_slot("s");
    let consumer = primary.consume("s");
    let mut rival = primary.connect_with(LOGICAL);
    assert_eq!(rival.sqlstate("START_REPLICATION SLOT s LOGICAL 0/0"), "55006");
    assert_eq!(rival.sqlstate("DROP_REPLICATION_SLOT s"), "55006");
    rival.submit("DROP_REPLICATION_SLOT s WAIT");
    drop(consumer);
    assert_eq!(rival.answer().tags, ["DROP_REPLICATION_SLOT"]);
}

#[test]
fn a_consumer_that_never_answers_cannot_hold_up_a_shutdown() {
    let mut primary = Node::primary();
    primary.create_slot("s");
    let _silent = primary.consume("s");
    primary.write_log(8 * MB);
    primary.stop();
}
