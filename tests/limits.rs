//! Each limit refuses quickly and harms nobody, even when the server's memory is capped.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use crate::support::*;

fn start_capped(node: &Node) -> Process {
    let (start, mut capped) = (node.start_command(&[]), Command::new("sh"));
    capped.args(["-c", "ulimit -d 400000 && exec \"$@\"", "sh"]).arg(start.get_program());
    Process::spawn(capped.args(start.get_args()))
}

#[test]
fn what_is_too_large_for_a_limit_or_for_the_memory_is_refused() {
    let node = Node::initialised();
    let _server = start_capped(&node);
    let mut bystander = eventually("the server", || Connection::open(&node.port, &[]));
    bystander.sql("CREATE TABLE t (k text PRIMARY KEY)");
    bystander.sql("BEGIN; INSERT INTO t VALUES ('kept')");

    for (statement, code) in [
        ("SELECT repeat('x', 1000000000)".to_owned(), "54000"),
        ("SELECT repeat('x', 250000000)".to_owned(), "53200"),
        ("INSERT INTO t VALUES (repeat('x', 140000))".to_owned(), "54000"),
        (format!("SELECT {}1{}", "(".repeat(100_000), ")".repeat(100_000)), "54001"),
        (format!("SELECT 1 IN (1{})", ",1".repeat(900_000)), "53200"),
        (format!("CREATE ROLE r PASSWORD '{}'", "x".repeat(2000)), "54000"),
    ] {
        assert_eq!(node.sqlstate(&statement), code, "{statement:.60}");
    }
    for (megabytes, failure) in [(300_u32, "FATAL 08P01"), (200, "FATAL 53200")] {
        let mut connection = node.connect();
        connection.send_bytes(&[&b"Q"[..], &(megabytes << 20).to_be_bytes()].concat());
        assert_eq!(connection.answer().failure(), failure);
    }
    let mut crowd = Vec::new();
    let refusal = loop {
        match Connection::open(&node.port, &[]) {
            Ok(connection) => crowd.push(connection),
            Err(refusal) => break refusal,
        }
    };
    assert_eq!(refusal.code, "53200");
    assert_eq!(bystander.sql("COMMIT; SELECT * FROM t"), "kept");
}

#[test]
fn large_queries_do_not_count_on_the_same_memory() {
    let node = Node::initialised();
    let _server = start_capped(&node);
    let mut first = eventually("the server", || Connection::open(&node.port, &[]));
    let large = "SELECT octet_length(repeat('x', 45000000))";
    let mut second = node.connect();
    second.sql("SELECT pg_advisory_lock(1)");
    first.submit(&format!("{large}; SELECT pg_advisory_lock(1)"));
    node.wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    assert_eq!(second.sqlstate(large), "53200");
    second.sql("SELECT pg_advisory_unlock(1)");
    assert!(first.answer().error.is_none());
    assert_eq!(second.sql(large), "45000000");

    second.sql("SET work_mem = '10GB'");
    let sort = "SELECT repeat('x', 100000) || n AS long FROM generate_series(1, 5000) n ORDER BY 1";
    assert_eq!(second.sql(&format!("SELECT count(long) FROM ({sort}) spilled")), "5000");
}

#[test]
fn a_crowd_that_never_logs_in_gets_others_a_refusal_and_not_a_wait() {
    let mut primary = Node::initialised();
    primary.start_with(&["-c", "max_connections=4", "-c", "max_wal_senders=1"]);
    let stranger = |_| {
        let mut connection = Connection::raw(&primary.port).unwrap();
        connection.send_bytes(b"\0");
        connection
    };
    let crowd: Vec<_> = (0..150).map(stranger).collect();
    let refusal = eventually("a refusal", || Connection::open(&primary.port, &[]).err().ok_or(()));
    assert_eq!(refusal.code, "53300");
    drop(crowd);
    eventually("room", || Connection::open(&primary.port, &[]));
}

#[test]
fn sessions_keep_out_neither_a_superuser_nor_a_standby() {
    let mut primary = Node::initialised();
    primary.start_with(&["-c", "max_connections=3", "-c", "superuser_reserved_connections=1"]);
    let mut administrator = primary.connect();
    administrator.sql("CREATE USER app; CREATE USER barred CONNECTION LIMIT 0");
    let open = |user| Connection::open(&primary.port, &[("user", user)]);
    assert_eq!(open("barred").unwrap_err().code, "53300");
    let _app = eventually("the last open place", || open("app"));
    assert_contains(&open("app").unwrap_err().text, "reserved");
    let _last = eventually("the reserved place", || open("postgres"));
    assert_eq!(open("postgres").unwrap_err().code, "53300");
    primary.standby();
}

#[test]
fn a_client_that_does_not_authenticate_in_time_is_dropped_whatever_it_speaks() {
    let primary = Node::primary();
    primary.serve_tls();
    primary.set_rules("host all all localhost scram-sha-256");
    primary.set("authentication_timeout", "1s");
    let beginnings: [&[u8]; 4] = [
        b"\0\0\0\x10\0\x03\0\0user\0a\0\0",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"\x16\x03\x01",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0",
    ];
    let sockets = beginnings.map(|beginning| {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, primary.port.number)).unwrap();
        // Less than it takes unanswered pings to end a gRPC connection.
        socket.set_read_timeout(Some(PATIENCE / 5)).unwrap();
        socket.write_all(beginning).unwrap();
        socket
    });
    for mut socket in sockets {
        let ending = socket.read_to_end(&mut Vec::new()).map_err(|cause| cause.kind());
        assert_ne!(ending, Err(std::io::ErrorKind::WouldBlock));
    }
}

#[test]
fn a_file_from_postgresql_starts_the_server_with_one_notice() {
    let mut node = Node::initialised();
    let path = node.directory.join("postgresql.conf");
    let stock = "max_connections = 100\nShared_Buffers = 128MB\ndatestyle = 'iso, mdy'\n\
        autovacuum_worker_slots = 16\nunix_socket_directories = '/tmp'\narray_nulls = on\n";
    fs::write(&path, stock).unwrap();
    node.start();
    assert_eq!(node.sql("SHOW max_connections"), "100");
    let names = "array_nulls, autovacuum_worker_slots, shared_buffers, unix_socket_directories\n";
    assert_eq!(node.process().stderr().matches(names).count(), 1);
    node.stop();
    for line in ["array_nulls = off", "autovacuum_naptme = 1"] {
        fs::write(&path, format!("{stock}{line}")).unwrap();
        assert_contains(&Process::spawn(&mut node.start_command(&[])).fails_with(1), "line 7");
    }
}
