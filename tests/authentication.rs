//! `pg_hba.conf`, passwords and TLS, coming in and going out.

mod certificates;
mod options;

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::replication_client::ReplicationClient;
use wakeline_proto::{BaseBackupRequest, IdentifyRequest};

use crate::support::*;

const PASSWORD: &str = "open-sesame";
const FEED: &str = "user=feed password=open-sesame";
const BY_PASSWORD: &str = "host all,replication all localhost scram-sha-256";

fn with_feed(rules: &str) -> Node {
    let primary = Node::primary();
    primary.sql(&format!("CREATE ROLE feed LOGIN REPLICATION PASSWORD '{PASSWORD}'"));
    primary.set_rules(rules);
    primary
}

fn identify(node: &Node, options: &str) -> String {
    node.call_as(options, async |channel, client| {
        ClusterClient::new(channel).identify(IdentifyRequest { client, peer: None }).await
    })
}

/// Checks that a connection fares the same over both protocols.
#[track_caller]
fn assert_outcome(node: &Node, options: &str, expected: &str) {
    assert_eq!(identify(node, options), expected, "gRPC, with {options}");
    match node.sql_as(options, "SELECT 'ok'") {
        Ok(answer) => assert_eq!(answer, expected, "SQL, with {options}"),
        Err(error) => assert!(error.contains(expected), "SQL, with {options}: {error}"),
    }
}

fn any_file_holds(path: &Path, text: &str) -> bool {
    match fs::read_dir(path) {
        Ok(mut all) => all.any(|entry| any_file_holds(&entry.unwrap().path(), text)),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text),
    }
}

#[test]
fn only_the_right_password_of_a_role_that_may_log_in_is_accepted() {
    let mut primary = with_feed(BY_PASSWORD);
    primary.sql("CREATE ROLE shut REPLICATION PASSWORD 'p'; CREATE USER bare REPLICATION");
    primary.sql("CREATE USER late REPLICATION PASSWORD 'p' VALID UNTIL '2001-01-01'");
    for (options, expected) in [
        (FEED, ALLOWED),
        ("user=postgres password=unasked", ALLOWED),
        ("user=feed password=wrong", "28P01"),
        ("user=feed passfile=/nonexistent", "28P01"),
        ("user=stranger password=p", "28P01"),
        ("user=bare password=p", "28P01"),
        ("user=late password=p", "28P01"),
        ("user=shut password=p", "28000"),
        ("user=postgres require_auth=scram-sha-256", "28000"),
    ] {
        assert_outcome(&primary, options, expected);
    }
    assert!(!primary.process().stderr().contains(PASSWORD));
    assert!(!any_file_holds(&primary.directory, PASSWORD));
}

#[test]
fn a_login_serves_only_its_own_role_and_what_the_rules_open_to_it() {
    let primary = with_feed("host postgres all localhost scram-sha-256");
    primary.sql("CREATE USER other SUPERUSER PASSWORD 'p'");
    let as_other = primary.call_as(FEED, async |channel, mut client| {
        client.as_mut().unwrap().user = "other".into();
        ClusterClient::new(channel).identify(IdentifyRequest { client, peer: None }).await
    });
    let backup = primary.call_as(FEED, async |channel, client| {
        let request = BaseBackupRequest { client, slot: String::new() };
        ReplicationClient::new(channel).base_backup(request).await
    });
    assert_eq!([identify(&primary, FEED), as_other, backup], [ALLOWED, "28P01", "28000"]);
    let physical = Connection::open(&primary.port, &[("user", "feed"), ("replication", "true")]);
    assert_contains(&physical.unwrap_err().text, "no pg_hba.conf entry for replication");
}

#[test]
fn sslmode_decides_what_is_encrypted_and_what_is_verified() {
    let primary = with_feed("hostssl all,replication all localhost scram-sha-256");
    assert_outcome(&primary, &format!("{FEED} sslmode=require"), "08001");
    let (replaced, root) = (primary.serve_tls(), primary.serve_tls());
    let (replaced, root) = (replaced.display(), root.display());
    for (options, expected) in [
        ("sslmode=disable".to_owned(), "28000"),
        ("sslmode=allow".to_owned(), ALLOWED),
        ("sslmode=prefer channel_binding=require".to_owned(), ALLOWED),
        ("sslmode=require sslnegotiation=direct".to_owned(), ALLOWED),
        ("sslmode=require ssl_max_protocol_version=TLSv1.2".to_owned(), ALLOWED),
        (format!("sslmode=verify-full sslrootcert={root}"), ALLOWED),
        (format!("sslmode=verify-ca sslrootcert={root} host=127.0.0.1"), ALLOWED),
        (format!("sslmode=verify-full sslrootcert={root} host=127.0.0.1"), "08001"),
        (format!("sslmode=verify-full sslrootcert={root} hostaddr=127.0.0.1"), ALLOWED),
        (format!("sslmode=require sslrootcert={replaced}"), "08001"),
        ("sslmode=verify-ca sslrootcert=/nonexistent".to_owned(), "58P01"),
    ] {
        assert_outcome(&primary, &format!("{FEED} {options}"), expected);
    }
    let large = format!("SELECT '{}' || repeat('y', 5000000)", "x".repeat(100_000));
    assert_eq!(primary.sql_as(FEED, &large).unwrap().len(), 5_100_000);
    let own = "SELECT ssl, version FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    assert_eq!(primary.sql_as(FEED, own).unwrap(), "t|TLSv1.3");

    primary.set_rules("hostnossl all all localhost scram-sha-256");
    assert_outcome(&primary, &format!("{FEED} sslmode=prefer"), ALLOWED);
    let mut meddled = Connection::raw(&primary.port).unwrap();
    meddled.send_bytes(b"\0\0\0\x08\x04\xd2\x16\x2f\0\0\0\x08");
    assert_eq!(meddled.answer().failure(), "FATAL 08P01");
}

#[test]
fn a_password_in_a_header_needs_tls() {
    let primary = with_feed(BY_PASSWORD);
    primary.serve_tls();
    let call = |sslmode: &str, pair: &str| {
        primary.call_as(&format!("user=feed sslmode={sslmode}"), async |channel, client| {
            let mut request = tonic::Request::new(IdentifyRequest { client, peer: None });
            request
                .metadata_mut()
                .insert("authorization", format!("Basic {pair}").parse().unwrap());
            ClusterClient::new(channel).identify(request).await
        })
    };
    let (right, wrong) = ("ZmVlZDpvcGVuLXNlc2FtZQ==", "ZmVlZDp3cm9uZw==");
    let outcomes = [call("require", right), call("require", wrong), call("disable", right)];
    assert_eq!(outcomes, [ALLOWED, "28P01", "28000"]);
}

/// Relays to `node`. Returns its port, and all that passes in either direction.
fn recording_relay(node: &Node) -> (u16, Arc<Mutex<Vec<u8>>>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (port, behind) = (listener.local_addr().unwrap().port(), node.port.number);
    let record = Arc::<Mutex<Vec<u8>>>::default();
    let kept = record.clone();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect((Ipv4Addr::LOCALHOST, behind)) else { return };
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                let (record, mut buffer) = (record.clone(), vec![0; 64 << 10]);
                std::thread::spawn(move || {
                    while let Ok(count @ 1..) = from.read(&mut buffer) {
                        record.lock().unwrap().extend(&buffer[..count]);
                        drop(to.write_all(&buffer[..count]));
                    }
                    to.shutdown(std::net::Shutdown::Both)
                });
            }
        }
    });
    (port, kept)
}

#[test]
fn standbys_and_streams_log_in_without_a_password_crossing_the_network() {
    let primary = with_feed(BY_PASSWORD);
    let mut first = Node::vacant();
    first.start_with(&["--follow", &format!("{} {FEED}", primary.port.conninfo())]);
    // The second is made from the first, whose settings hold the password.
    let ((port, record), mut second) = (recording_relay(&first), Node::vacant());
    let passfile = second.scratch.path().join("pgpass");
    write_private(&passfile, &format!("127.0.0.1:{port}:replication:feed:{PASSWORD}\n"));
    let upstream = format!("host=127.0.0.1 port={port} user=feed passfile={}", passfile.display());
    second.start_with(&["--follow", &upstream]);

    // A failover slot is made, and taken, through both of them.
    second
        .replication()
        .sql("CREATE_REPLICATION_SLOT s LOGICAL test_decoding (FAILOVER, SNAPSHOT 'nothing')");
    primary.insert(1, "relayed");
    assert_eq!(second.consume("s").next_transaction(), [inserted(1, "relayed")]);
    let target = format!("{} user=feed", primary.port.conninfo());
    let mut command = wakeline(&["stream", "--slot", "t", "--create-slot", "-d", &target]);
    let mut stream = Process::spawn(command.env("PGPASSWORD", PASSWORD));
    primary.wait_for_slot("t", "active", "t");
    primary.insert(2, "streamed");
    stream.wait_for_stdout("streamed");

    let record = String::from_utf8_lossy(&record.lock().unwrap()).into_owned();
    assert!(record.contains("primary_conninfo") && !record.contains(PASSWORD));
    assert!(!first.sql("SELECT conninfo FROM pg_stat_wal_receiver").contains(PASSWORD));
    assert!(!first.process().stderr().contains(PASSWORD));
}

#[test]
fn a_switchover_works_with_passwords_and_verified_tls() {
    let primary = with_feed("hostssl all,replication all localhost scram-sha-256");
    primary.sql("CREATE USER chief SUPERUSER PASSWORD 'p'");
    let secure = format!("sslmode=verify-full sslrootcert={}", primary.serve_tls().display());
    let mut standby = Node::vacant();
    standby.start_with(&["--follow", &format!("{} {FEED} {secure}", primary.port.conninfo())]);
    standby.catch_up_with(&primary);
    let [from, to] = [&primary, &standby]
        .map(|node| format!("{} user=chief password=p {secure}", node.port.conninfo()));
    Process::spawn(&mut wakeline(&["switchover", "-d", &from, "--to", &to])).succeeds();
    standby.insert(1, "a");
    primary.catch_up_with(&standby);
    let senders = "SELECT usename, ssl FROM pg_stat_replication JOIN pg_stat_ssl USING (pid)";
    assert_eq!(standby.sql(senders), "chief|t");
}

#[test]
fn faulty_or_lost_rules_change_nothing_at_a_reload_and_stop_a_start() {
    let mut primary =
        with_feed("\u{feff}host\tall  all ::0/0 reject # why\r\nhost all all all reject");
    let path = primary.directory.join("pg_hba.conf");
    assert_outcome(&primary, FEED, "28000");
    primary.set_rules("host all all 127.0.0.1/32 trust\nhost all all 127.0.0.1 trust");
    primary.process().wait_for_stderr("pg_hba.conf\" line 3");
    let rules = "SELECT line_number, netmask, error IS NULL FROM pg_hba_file_rules";
    assert_eq!(primary.sql(rules), "1|null|t\n2|255.255.255.255|t\n3|null|f");
    assert_outcome(&primary, FEED, "28000");

    let faulty = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    primary.sql("SELECT pg_reload_conf()");
    assert_outcome(&primary, FEED, "28000");
    primary.stop();
    // As for a cluster from before there was such a file.
    primary.start();
    assert_outcome(&primary, "user=feed", ALLOWED);
    primary.stop();
    fs::write(&path, faulty).unwrap();
    assert_contains(&Process::spawn(&mut primary.start_command(&[])).fails_with(1), "line 3");
}

#[test]
fn files_are_private_and_a_key_that_is_not_is_refused() {
    fn check(path: &Path) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        fs::read_dir(path).into_iter().flatten().for_each(|entry| check(&entry.unwrap().path()));
    }
    let (primary, mut standby) = (Node::primary(), Node::vacant());
    primary.serve_tls();
    primary.create_slot("s");
    fs::create_dir(&standby.directory).unwrap();
    fs::set_permissions(&standby.directory, fs::Permissions::from_mode(0o777)).unwrap();
    standby.start_with(&["--follow", &primary.port.conninfo()]);
    for mut node in [standby, primary] {
        node.stop();
        check(&node.directory);
        let key = node.directory.join("server.key");
        fs::set_permissions(key, fs::Permissions::from_mode(0o644)).unwrap();
        assert_contains(&Process::spawn(&mut node.start_command(&[])).fails_with(1), "chmod 600");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18's programs"]
fn stock_tools_log_in_over_tls_and_psql_lists_the_privileges() {
    let primary = with_feed("hostssl all,replication all localhost scram-sha-256");
    let root = primary.serve_tls();
    let run = |program, arguments: &[&str]| {
        let mut command = stock(program, &primary.port, arguments);
        command.envs([("PGUSER", "feed"), ("PGPASSWORD", PASSWORD), ("PGDATABASE", "postgres")]);
        command.envs([("PGSSLMODE", "verify-full"), ("PGCHANNELBINDING", "require")]);
        Process::spawn(command.env("PGSSLROOTCERT", &root)).succeeds()
    };
    primary.sql("GRANT SELECT ON notes TO feed; GRANT pg_monitor TO feed");
    primary.sql("ALTER DEFAULT PRIVILEGES GRANT INSERT ON TABLES TO feed");
    for (command, wanted) in [
        (r"\du", "feed|Replication"),
        (r"\drg", "feed|pg_monitor|INHERIT, SET|postgres"),
        (r"\dp", "feed=r/postgres"),
        (r"\ddp", "feed=a/postgres"),
        (r"\dn+", "=U/pg_database_owner"),
    ] {
        assert_contains(
            &run("psql", &["-XAt", "-d", "sslnegotiation=direct", "-c", command]),
            wanted,
        );
    }
    primary.create_slot("s");
    primary.sql("INSERT INTO notes SELECT n, repeat('x', 1000) FROM generate_series(1, 5000) n");
    let end = primary.end_of_log().to_string();
    let stream = ["-d", "postgres", "-S", "s", "-f", "-", "--start", "-E", &end];
    assert_eq!(run("pg_recvlogical", &stream).matches("INSERT").count(), 5000);
    let mut standby = Node::vacant();
    run("pg_basebackup", &["-D", standby.directory.to_str().unwrap(), "-R", "-c", "fast"]);
    standby.start();
    standby.wait_for("SELECT status FROM pg_stat_wal_receiver", "streaming");
}
