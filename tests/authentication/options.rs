//! Every client completes its connection string in the same way, and heeds what it says.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::{BY_PASSWORD, PASSWORD, with_feed};
use crate::support::*;

/// Writes a file in which the service `source` leads to `node`.
fn service_file(node: &Node, more: &str) -> PathBuf {
    let path = node.scratch.path().join("pg_service.conf");
    let text = format!("[source]\r\nhost=127.0.0.1\r\nport={}\r\nuser=feed\r\n{more}", node.port);
    write_private(&path, &text);
    path
}

#[test]
fn a_command_takes_its_service_and_its_session_from_the_environment() {
    let primary = with_feed(BY_PASSWORD);
    service_file(&primary, &format!("dbname=postgres\npassword={PASSWORD}"));
    let run = |variables: &[(&str, &str)], query: &str| {
        let mut command = wakeline(&["sql", "-At", "-c", query]);
        command.env("PGSYSCONFDIR", primary.scratch.path()).env("PGSERVICE", "source");
        Process::spawn(command.envs(variables.iter().copied()))
    };
    let variables =
        [("PGTZ", "Asia/Tokyo"), ("PGOPTIONS", "-c search_path=x"), ("PGUSER", "other")];
    let query =
        "SELECT current_user, current_setting('search_path'), timestamptz '2024-01-01 00:00Z'";
    assert_eq!(run(&variables, query).succeeds(), "feed|x|2024-01-01 09:00:00+09\n");
    for (variable, value, complaint) in [
        ("PGSERVICE", "sauce", "definition of service \"sauce\" not found"),
        ("PGCLIENTENCODING", "LATIN1", "client_encoding=LATIN1"),
        ("PGSSLCERTMODE", "require", "PGSSLCERTMODE"),
    ] {
        assert_contains(&run(&[(variable, value)], "SELECT").fails_with(2), complaint);
    }
}

#[test]
fn a_password_file_that_does_not_serve_is_named() {
    let primary = with_feed(BY_PASSWORD);
    let path = primary.scratch.path().join("pgpass");
    let options = format!("user=feed passfile={}", path.display());
    write_private(&path, &format!("*:*:*:feed:{PASSWORD} \n"));
    let error = primary.sql_as(&options, "SELECT").unwrap_err();
    assert_contains(&error, &format!("came from the file \"{}\"", path.display()));
    assert_contains(&error, "Spaces at the end");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    assert_contains(&primary.sql_as(&options, "SELECT").unwrap_err(), "mode 0600");
}

#[test]
fn a_relay_heeds_the_environment_for_tls_as_for_its_password() {
    let (source, mut relay) = (with_feed(BY_PASSWORD), Node::vacant());
    source.sql("CREATE PUBLICATION p FOR ALL TABLES; GRANT SELECT ON notes TO feed");
    source.insert(1, "relayed");
    let mut command = relay.start_command(&["--relay", "service=source", "--publication", "p"]);
    command.env("PGSERVICEFILE", service_file(&source, "dbname=postgres"));
    command.envs([("PGPASSWORD", PASSWORD), ("PGSSLMODE", "require")]);
    let mut refused = Process::spawn(&mut command);
    assert_ne!(refused.wait(), Some(0));
    assert_contains(&refused.stderr(), "the server has it off");

    source.serve_tls();
    relay.start_as(&mut command);
    relay.wait_for("SELECT srsubstate FROM pg_subscription_rel", "r");
    assert_eq!(relay.ids(), "1");
    assert_eq!(relay.sql("SELECT subconninfo FROM pg_subscription"), "service=source");
}

#[test]
fn random_balancing_reaches_every_host_and_otherwise_the_first_is_taken() {
    let (first, second) = (Node::primary(), Node::primary());
    let hosts = format!("host=localhost,localhost port={},{}", first.port, second.port);
    let port_with =
        |options: &str| first.sql_as(&format!("{hosts} {options}"), "SHOW port").unwrap();
    let mut reached = BTreeSet::new();
    wait_until("both servers to be chosen", || {
        assert_eq!(port_with(""), first.port.to_string());
        reached.insert(port_with("load_balance_hosts=random"));
        reached.len() == 2
    });
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_password_of_many_iterations_with_a_question_mark_opens_postgresql() {
    let server = PostgreSql::start();
    server.sql("SET scram_iterations = 100001; CREATE USER feed PASSWORD 'a?ﬁ'");
    fs::write(
        server.sql("SHOW hba_file"),
        "host all feed all scram-sha-256\nhost all all all trust",
    )
    .unwrap();
    server.sql("SELECT pg_reload_conf()");
    let url = format!("postgres://feed:a?ﬁ@localhost:{}/postgres?connect_timeout=60", server.port);
    eventually("the new rules to ask for the password", || {
        let mut client =
            Process::spawn(&mut wakeline(&["sql", "-At", "-d", &url, "-c", "SELECT system_user"]));
        Some(client.succeeds()).filter(|user| user == "scram-sha-256:feed\n").ok_or("trust")
    });
}

#[test]
fn a_standby_follows_a_service_with_the_environments_password_and_stores_neither() {
    let (primary, mut standby) = (with_feed(BY_PASSWORD), Node::vacant());
    let mut command = standby.start_command(&["--follow", "service=source"]);
    command.env("PGSERVICEFILE", service_file(&primary, ""));
    command.envs([("PGPASSWORD", PASSWORD), ("PGAPPNAME", "named")]);
    standby.start_as(&mut command);
    primary.wait_for("SELECT usename, application_name FROM pg_stat_replication", "feed|named");
    assert_eq!(standby.sql("SHOW primary_conninfo"), "service=source");
}
