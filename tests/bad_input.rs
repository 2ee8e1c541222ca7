//! Mistakes get a clear error, and cost nothing.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};

use crate::support::*;

#[test]
fn wrong_usage_is_named_and_touches_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    for (arguments, wanted) in [
        (&["strat"][..], "start"),
        (&["start"], "--pgdata"),
        (&["start", "-D", "d", "-p", "70000"], "70000"),
        (&["start", "-D", "d", "-c", "port"], "wal_keep_size=1GB"),
        (&["start", "-D", "d", "--follow", "localhost:5433"], "host=localhost"),
        (&["start", "-D", "d", "--follow", "gssencmode=require"], "gssencmode=require"),
        (&["init", "-D", "d", "--wal-segsize", "3"], "power of two"),
        (&["stream"], "--slot"),
        (&["stream", "--slot", "s", "--endpos", "12"], "0/16B3748"),
        (&["sql", "-d", "hots=localhost"], "hots"),
    ] {
        let error = Process::spawn(wakeline(arguments).current_dir(&scratch)).fails_with(2);
        assert_contains(&error, wanted);
    }
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
}

#[test]
fn a_wrong_setting_stops_the_start_and_says_how_to_mend_it() {
    let node = Node::initialised();
    for (setting, wanted) in [
        ("max_conections=5", "Did you mean \"max_connections\"?"),
        ("wal_keep_size=5 parsecs", "kB, MB, GB"),
        ("wal_level=minimal", "replica, logical"),
        ("listen_addresses=10.0.0.0/8", "names or addresses"),
    ] {
        let error = Process::spawn(&mut node.start_command(&["-c", setting])).fails_with(1);
        assert_contains(&error, wanted);
    }
}

#[test]
fn a_port_in_use_is_named() {
    let mut node = Node::vacant();
    let squatter = TcpListener::bind((Ipv4Addr::LOCALHOST, node.port.number)).unwrap();
    let error = Process::spawn(&mut node.start_command(&[])).fails_with(1);
    assert_contains(&error, &node.port.to_string());
    drop(squatter);
    node.start();
}

#[test]
fn a_directory_has_one_server() {
    let mut primary = Node::primary();
    let mut twin = Node::vacant();
    twin.directory = primary.directory.clone();
    let error = Process::spawn(&mut twin.start_command(&[])).fails_with(1);
    assert_contains(&error, &primary.process().pid().to_string());
    primary.insert(1, "a");
    primary.kill();
    twin.start();
    assert_eq!(twin.ids(), "1");
}

#[test]
fn a_directory_of_other_things_is_left_alone() {
    let node = Node::vacant();
    fs::create_dir(&node.directory).unwrap();
    fs::write(node.directory.join("thesis.tex"), "precious").unwrap();
    let directory = node.directory.to_str().unwrap();
    for mut command in [wakeline(&["init", "-D", directory]), node.start_command(&[])] {
        assert_contains(&Process::spawn(&mut command).fails_with(1), directory);
    }
    assert_eq!(wakeline_types::disk::list_directory(&node.directory).unwrap(), ["thesis.tex"]);
}

#[test]
fn init_spares_an_existing_cluster() {
    let mut primary = Node::primary();
    primary.insert(1, "a");
    primary.stop();
    Process::spawn(wakeline(&["init", "-D"]).arg(&primary.directory)).fails_with(1);
    primary.start();
    primary.insert(2, "b");
    assert_eq!(primary.ids(), "1 2");
}

#[test]
fn a_directory_of_another_format_version_is_refused_unchanged() {
    let mut node = Node::initialised();
    let path = node.directory.join("wakeline.control");
    let original = fs::read_to_string(&path).unwrap();
    let mut words: Vec<_> = original.splitn(4, ' ').collect();
    words[2] = "999";
    fs::write(&path, words.join(" ")).unwrap();
    assert_contains(&Process::spawn(&mut node.start_command(&[])).fails_with(1), "version 999");
    assert_eq!(fs::read_to_string(&path).unwrap(), words.join(" "));
    fs::write(&path, original).unwrap();
    node.start();
}

#[test]
fn a_standby_takes_nothing_from_a_foreign_cluster() {
    let (primary, foreign) = (Node::primary(), Node::primary());
    let mut standby = primary.standby();
    let slot = standby.upstream_slot();
    foreign.sql(&format!("SELECT pg_create_physical_replication_slot('{slot}')"));
    foreign.insert(13, "foreign");
    foreign.write_log(MB);
    standby.set("primary_conninfo", &foreign.port.conninfo());
    standby.process().wait_for_stderr("system identifier");

    primary.insert(1, "a");
    standby.set("primary_conninfo", &primary.port.conninfo());
    standby.catch_up_with(&primary);
    assert_eq!(standby.ids(), "1");
}

#[test]
fn a_connection_that_asks_for_the_impossible_is_told_why() {
    let primary = Node::primary();
    for (parameter, code) in [
        (("database", "absent"), "3D000"),
        (("user", "absent"), "28000"),
        (("replication", "perhaps"), "22023"),
        (("client_encoding", "SJIS"), "0A000"),
        (("options", "-c port=1"), "55P02"),
    ] {
        let error = Connection::open(&primary.port, &[parameter]).unwrap_err();
        assert_eq!((error.severity.as_str(), error.code.as_str()), ("FATAL", code));
    }
}

#[test]
fn malformed_greetings_are_hung_up_on() {
    let primary = Node::primary();
    let greetings: [&[u8]; 5] = [
        b"\0\0\0\0\0\0\0\0",
        b"\x7f\xff\xff\xff\0\x03\0\0",
        b"\0\0\0\x09\0\x02\0\0\0",
        b"\0\0\0\x0c\0\x03\0\0user",
        b"SSH-2.0-client with a long enough name\r\n",
    ];
    for greeting in greetings {
        let mut connection = Connection::raw(&primary.port).unwrap();
        connection.send_bytes(greeting);
        assert!(connection.answer().closed, "{greeting:?}");
    }
    primary.insert(1, "still here");
}

#[test]
fn a_malformed_message_ends_its_own_transaction_and_no_more() {
    let primary = Node::primary();
    let messages: [&[u8]; 4] =
        [b"?\0\0\0\x04", b"Q\0\0\0\x02", b"Q\xff\xff\xff\xff", b"Q\0\0\0\x08abcd"];
    for message in messages {
        let mut connection = primary.connect();
        connection.sql("BEGIN; INSERT INTO notes VALUES (1, 'undone')");
        connection.send_bytes(message);
        assert_eq!(connection.answer().error.unwrap().code, "08P01", "{message:?}");
    }
    let mut connection = primary.connect();
    connection.send(b'Q', b"SELECT '\xff'\0");
    assert_eq!(connection.answer().failure(), "ERROR 22021");
    connection.sql("INSERT INTO notes VALUES (1, 'kept')");
}

#[test]
fn a_malformed_acknowledgement_frees_the_slot_and_moves_nothing() {
    let primary = Node::primary();
    primary.create_slot("s");
    primary.insert(1, "a");
    for body in [&b""[..], b"r\xff\xff", b"?"] {
        let mut consumer = primary.consume("s");
        consumer.next_transaction();
        consumer.connection.send(b'd', body);
        assert_eq!(consumer.ending().code, "08P01", "{body:?}");
        assert_eq!(primary.pending_changes("s"), [inserted(1, "a")]);
    }
}

#[test]
fn a_statement_nested_beyond_reason_is_refused() {
    let primary = Node::primary();
    let nested = format!("SELECT {}1{}", "(".repeat(100_000), ")".repeat(100_000));
    assert_eq!(primary.connect().query(&nested).failure(), "ERROR 54001");
    let chained = format!("SELECT 1{}", " + 1".repeat(100_000));
    assert_eq!(primary.connect().query(&chained).failure(), "ERROR 54001");
}

#[test]
fn a_silent_connection_is_dropped_and_one_too_many_is_refused() {
    let mut node = Node::initialised();
    node.start_with(&["-c", "authentication_timeout=1s", "-c", "max_connections=1"]);
    let only = eventually("the connection", || Connection::open(&node.port, &[]));
    assert_eq!(Connection::open(&node.port, &[]).unwrap_err().code, "53300");
    assert!(Connection::raw(&node.port).unwrap().answer().closed);
    drop(only);
    eventually("the freed connection", || Connection::open(&node.port, &[]));
}
