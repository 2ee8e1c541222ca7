//! Every operation, over every protocol, as every kind of role.

use tokio_stream::once;
use wakeline_proto::changes_client::ChangesClient;
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::monitor_client::MonitorClient;
use wakeline_proto::replication_client::ReplicationClient;
use wakeline_proto::*;

use crate::support::*;

const DENIED: &str = "42501";
const IDLE_SUBSCRIPTION: &str = "CREATE SUBSCRIPTION idle CONNECTION 'password=private'
    PUBLICATION news WITH (connect = false, slot_name = NONE)";

/// Each role's letter in the tables below, its name, and what it is given.
const ROLES: [(char, &str, &str); 9] = [
    ('-', "plain", ""),
    ('r', "reader", "; GRANT SELECT ON notes TO reader"),
    ('w', "writer", "; GRANT INSERT, UPDATE, DELETE, TRUNCATE ON notes TO writer"),
    (
        'o',
        "keeper",
        "; ALTER TABLE notes OWNER TO keeper; GRANT CREATE ON DATABASE postgres TO keeper",
    ),
    ('P', "feed", "REPLICATION"),
    ('D', "founder", "CREATEDB"),
    ('R', "registrar", "CREATEROLE"),
    ('m', "watcher", "IN ROLE pg_monitor"),
    ('S', "chief", "SUPERUSER"),
];

/// Each statement, with the roles that may run it. `@` stands for the role's name.
#[rustfmt::skip]
const STATEMENTS: &[(&str, &str)] = &[
    ("SELECT count(*) FROM pg_class, pg_replication_slots, pg_roles", "-rwoPDRmS"),
    ("SELECT pg_current_wal_lsn()", "-rwoPDRmS"),
    ("ALTER ROLE @ PASSWORD 'own'", "-rwoPDRmS"),
    ("SELECT * FROM notes", "roS"),
    ("COPY notes TO STDOUT", "roS"),
    ("COPY (SELECT (SELECT max(id) FROM notes)) TO STDOUT", "roS"),
    ("SELECT * FROM notes FOR UPDATE", "oS"),
    ("INSERT INTO notes VALUES (1, 'a') ON CONFLICT DO NOTHING", "woS"),
    ("COPY notes FROM STDIN", "woS"),
    ("UPDATE notes SET body = 'b'", "woS"),
    ("UPDATE notes SET body = 'b' WHERE id = 1", "oS"),
    ("DELETE FROM notes", "woS"),
    ("TRUNCATE notes", "woS"),
    ("BEGIN; LOCK notes", "woS"),
    ("BEGIN; ALTER TABLE notes ADD n int", "oS"),
    ("BEGIN; DROP TABLE notes", "oS"),
    ("BEGIN; CREATE INDEX ON notes (body)", "S"),
    ("BEGIN; CREATE TABLE mine ()", "S"),
    ("BEGIN; CREATE SCHEMA mine", "oS"),
    ("BEGIN; CREATE PUBLICATION everything FOR ALL TABLES", "S"),
    ("BEGIN; CREATE PUBLICATION few FOR TABLE notes", "oS"),
    ("BEGIN; CREATE PUBLICATION many FOR TABLES IN SCHEMA public", "S"),
    ("BEGIN; ALTER PUBLICATION news SET (publish = 'insert')", "S"),
    ("BEGIN; DROP PUBLICATION news", "S"),
    ("BEGIN; CREATE SUBSCRIPTION s CONNECTION '' PUBLICATION p WITH (connect = false)", "S"),
    ("BEGIN; ALTER SUBSCRIPTION idle RENAME TO busy", "S"),
    ("BEGIN; DROP SUBSCRIPTION idle", "S"),
    ("SELECT pg_replication_origin_create('of_@')", "S"),
    ("SELECT * FROM pg_replication_origin_status", "S"),
    ("BEGIN; PREPARE TRANSACTION 'of_@'", "-rwoPDRmS"),
    ("COMMIT PREPARED 'of_@'", "-rwoPDRmS"),
    ("ROLLBACK PREPARED 'theirs'", "S"),
    ("BEGIN; CREATE ROLE recruit", "RS"),
    ("BEGIN; CREATE ROLE recruit SUPERUSER", "S"),
    ("BEGIN; ALTER ROLE @ SUPERUSER", "S"),
    ("BEGIN; GRANT pg_read_all_data TO @", "S"),
    ("CREATE DATABASE of_@", "DS"),
    ("DROP DATABASE spare", "S"),
    ("SET ROLE postgres", "S"),
    ("SET SESSION AUTHORIZATION postgres", "S"),
    ("ALTER SYSTEM SET work_mem = '1MB'", "S"),
    ("CHECKPOINT", "S"),
    ("SHOW primary_conninfo", "S"),
    ("SHOW data_directory", "mS"),
    ("SELECT * FROM pg_shadow", "S"),
    ("SELECT * FROM pg_hba_file_rules", "S"),
    ("SELECT * FROM pg_ls_waldir()", "mS"),
    ("SELECT pg_reload_conf()", "S"),
    ("SELECT pg_promote()", "S"),
    ("SELECT pg_switch_wal()", "S"),
    ("SELECT pg_create_restore_point('p')", "S"),
    ("SELECT pg_wal_replay_pause()", "S"),
    ("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE usename = 'postgres'", "S"),
    ("SELECT pg_create_physical_replication_slot('of_@')", "PS"),
    ("SELECT pg_create_logical_replication_slot('log_@', 'test_decoding')", "PS"),
    ("SELECT pg_copy_logical_replication_slot('s', 'copy_@')", "PS"),
    ("SELECT * FROM pg_logical_slot_get_changes('s', NULL, NULL)", "PS"),
    ("SELECT pg_replication_slot_advance('s', pg_current_wal_lsn())", "PS"),
    ("SELECT pg_drop_replication_slot('of_@')", "PS"),
];

fn staffed() -> Node {
    let primary = Node::primary();
    for (_, name, given) in ROLES {
        primary.sql(&format!("CREATE ROLE {name} LOGIN {given}"));
    }
    primary.create_slot("s");
    primary
}

/// The letters of the roles that are not denied. They may still fail for another reason.
fn allowed(mut attempt: impl FnMut(&str) -> String) -> String {
    let outcomes = ROLES.into_iter().map(|(letter, name, _)| (letter, attempt(name)));
    let outcomes = outcomes.inspect(|(_, code)| {
        assert!(!code.starts_with(['0', '2', '4']) || code == DENIED, "{code}")
    });
    outcomes.filter(|(_, code)| code != DENIED).map(|(letter, _)| letter).collect()
}

#[test]
fn each_statement_is_for_the_roles_that_may_run_it() {
    let primary = staffed();
    primary.sql("CREATE DATABASE spare");
    primary.sql("CREATE PUBLICATION news");
    primary.sql("BEGIN; PREPARE TRANSACTION 'theirs'");
    primary.sql(IDLE_SUBSCRIPTION);
    let _bystander = primary.connect();
    for (statement, expected) in STATEMENTS {
        let run = |role: &str| {
            let answer =
                primary.connect_with(&[("user", role)]).query(&statement.replace('@', role));
            answer.error.map_or(ALLOWED.to_owned(), |error| error.code)
        };
        assert_eq!(allowed(run), *expected, "{statement}");
    }
}

#[test]
fn replication_is_for_the_same_roles_over_either_protocol() {
    let primary = staffed();
    for mode in ["true", "database"] {
        let open = |role: &str| {
            let opened = Connection::open(&primary.port, &[("user", role), ("replication", mode)]);
            opened.map_or_else(|error| error.code, |_| ALLOWED.to_owned())
        };
        assert_eq!(allowed(open), "PS");
    }
    macro_rules! check {
        ($expected:literal, $service:ident.$method:ident(|$client:ident| $request:expr)) => {
            let call = |role: &str| {
                primary.call_as(&format!("user={role}"), async |channel, $client| {
                    $service::new(channel).$method($request).await
                })
            };
            assert_eq!(allowed(call), $expected, stringify!($method));
        };
    }
    let (database, slot) = (|| "postgres".to_owned(), || "s".to_owned());
    let changes =
        |client| StartChanges { client, database: database(), slot: slot(), ..<_>::default() };
    let lineage = || Some(Lineage { timeline: 1, ..<_>::default() });
    check!("PS", ClusterClient.identify(|client| IdentifyRequest { client, peer: None }));
    check!("PS", ClusterClient.identify(|client| IdentifyRequest { client, peer: lineage() }));
    check!("PS", ClusterClient.await_replay(|client| AwaitReplayRequest { client, position: 1 }));
    check!("PmS", MonitorClient.describe(|client| DescribeRequest { client }));
    check!("S", ClusterClient.promote(|client| PromoteRequest { client, ..Default::default() }));
    let (host, port) = (|| "localhost".to_owned(), primary.port.number.into());
    check!("S", ClusterClient.follow(|client| FollowRequest { client, host: host(), port }));
    check!(
        "S",
        ClusterClient
            .switchover(|client| SwitchoverRequest { client, to: primary.port.conninfo() })
    );
    check!("PS", ChangesClient.peek_changes(|client| changes(client)));
    check!(
        "PS",
        ChangesClient.stream_changes(|client| once(ChangesRequest {
            request: Some(changes_request::Request::Start(changes(client)))
        }))
    );
    check!(
        "PS",
        ChangesClient.create_slot(|client| {
            let slot = client.clone().unwrap().user;
            CreateSlotRequest { client, database: database(), slot, ..<_>::default() }
        })
    );
    check!(
        "PS",
        ReplicationClient.base_backup(|client| BaseBackupRequest { client, ..<_>::default() })
    );
    check!(
        "PS",
        ReplicationClient.command_slot(|client| {
            SlotCommand { slot: client.clone().unwrap().user, client, ..<_>::default() }
        })
    );
    check!(
        "PS",
        ReplicationClient.stream_log(|client| once(LogRequest {
            request: Some(log_request::Request::Start(StartLog {
                client,
                lineage: lineage(),
                ..<_>::default()
            }))
        }))
    );
    check!(
        "PS",
        ReplicationClient.use_slot(|client| once(UseSlotRequest {
            request: Some(use_slot_request::Request::Start(StartSlotUse {
                client,
                slot: slot(),
                lineage: lineage()
            }))
        }))
    );
}

#[test]
fn each_http_path_is_for_the_same_roles_whether_trusted_or_with_a_password() {
    let primary = staffed();
    primary.serve_tls();
    primary.set_rules("hostnossl all all localhost trust\nhostssl all all localhost scram-sha-256");
    ROLES
        .iter()
        .for_each(|(_, name, _)| drop(primary.sql(&format!("ALTER ROLE {name} PASSWORD 'p'"))));
    let outcome = |status: u16, body: String| match status {
        403 if body.contains(DENIED) => DENIED.to_owned(),
        200 | 503 => ALLOWED.to_owned(),
        _ => panic!("{status} {body}"),
    };
    for (paths, expected) in [
        (["/page/style.css", "/page/main.js", "/status.json", "/metrics"], "PmS"),
        (["/health", "/", "/replica?lag=1MB", "/read-only"], "-rwoPDRmS"),
    ] {
        for (path, tls) in paths.into_iter().flat_map(|path| [(path, false), (path, true)]) {
            let get = |role: &str| {
                let reply = match tls {
                    true => primary.get_with_tls(path, Some((role, "p"))),
                    false => primary.get_as(path, role, ""),
                };
                outcome(reply.status, reply.body)
            };
            assert_eq!(allowed(get), expected, "{path}");
        }
    }
}

#[test]
fn a_snapshot_over_grpc_needs_what_a_select_needs() {
    let primary = staffed();
    primary.insert(1, "private");
    let snapshot = |slot: &str| {
        primary.create_slot(slot);
        primary.call_as("user=feed", async |channel, client| {
            let (database, slot) = ("postgres".into(), slot.into());
            let start = StartChanges { client, database, slot, snapshot: true, ..<_>::default() };
            let mut responses = ChangesClient::new(channel).peek_changes(start).await?.into_inner();
            while !format!("{:?}", responses.message().await?.unwrap()).contains("private") {}
            Ok(())
        })
    };
    assert_eq!(snapshot("before"), DENIED);
    primary.sql("GRANT SELECT ON notes TO feed");
    assert_eq!(snapshot("granted"), ALLOWED);
    primary.sql("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC");
    assert_eq!(snapshot("shut_out"), DENIED);
    assert_eq!(Connection::open(&primary.port, &[("user", "feed")]).unwrap_err().code, DENIED);
}

#[test]
fn grants_and_the_first_superusers_password_outlive_a_crash_and_reach_a_standby() {
    let mut primary = staffed();
    primary.sql("ALTER ROLE postgres PASSWORD 'a'; GRANT CREATE ON SCHEMA public TO plain");
    primary.sql("VACUUM");
    primary.sql("ALTER ROLE postgres PASSWORD 'b'; GRANT CREATE ON DATABASE postgres TO plain");
    let state = "SELECT rolpassword FROM pg_authid WHERE oid = 10; SELECT datacl FROM pg_database;
        SELECT nspacl FROM pg_namespace; SELECT relacl FROM pg_class WHERE relname = 'notes'";
    let (before, standby) = (primary.sql(state), primary.standby());
    primary.kill();
    primary.start();
    standby.catch_up_with(&primary);
    assert_eq!([primary.sql(state), standby.sql(state)], [&*before; 2]);

    let mut reader = standby.connect_with(&[("user", "reader")]);
    reader.sql("PREPARE look AS SELECT * FROM notes; EXECUTE look");
    primary.sql("REVOKE SELECT ON notes FROM reader");
    standby.catch_up_with(&primary);
    assert_eq!(reader.sqlstate("EXECUTE look"), DENIED);
}

#[test]
fn a_role_learns_nothing_from_errors_or_views_and_holds_nobody_up() {
    let primary = staffed();
    primary.sql("INSERT INTO notes VALUES (1, 'private'); ALTER TABLE notes ADD CHECK (id > 0)");
    let mut writer = primary.connect_with(&[("user", "writer")]);
    let error = writer.query("UPDATE notes SET id = 0").error.unwrap();
    assert!(error.code == "23514" && !error.text.contains("private"), "{error:?}");

    primary.sql(IDLE_SUBSCRIPTION);
    assert_eq!(writer.sql("SELECT subname, subconninfo FROM pg_subscription"), "idle|null");

    let mut administrator = primary.connect();
    administrator.sql("BEGIN; SELECT * FROM notes; ALTER ROLE feed PASSWORD 'private'");
    let look = "SELECT query FROM pg_stat_activity WHERE usename = 'postgres' AND query <> ''";
    assert_contains(&writer.sql(look), "<insufficient privilege>");
    assert_contains(&primary.connect_with(&[("user", "watcher")]).sql(look), "PASSWORD '***'");
    // It would wait for the administrator's lock, if it were allowed to ask for one.
    assert_eq!(writer.sqlstate("DROP TABLE notes"), DENIED);
}

#[test]
fn a_subscription_evaluates_a_tables_defaults_as_its_owner() {
    let (publisher, subscriber) = (Node::primary(), staffed());
    publisher.sql("CREATE USER feed REPLICATION PASSWORD 'p'; GRANT SELECT ON notes TO feed");
    publisher.sql("CREATE PUBLICATION news FOR TABLE notes");
    publisher.set_rules("hostssl all all localhost scram-sha-256");
    publisher.serve_tls();
    publisher.insert(1, "copied");
    subscriber.sql("ALTER TABLE notes ADD author text; ALTER TABLE notes ALTER author SET DEFAULT current_user");
    let source = format!("{} user=feed password=p sslmode=require", publisher.port.conninfo());
    subscriber.sql(&format!("CREATE SUBSCRIPTION news CONNECTION '{source}' PUBLICATION news"));
    publisher.insert(2, "streamed");
    subscriber.wait_for("SELECT author FROM notes", "keeper\nkeeper");
}

#[test]
fn a_check_from_the_publisher_cannot_borrow_the_subscribers_superuser() {
    let (publisher, mut subscriber) = (Node::primary(), Node::primary());
    let calls = [
        "pg_reload_conf()",
        "pg_cancel_backend(pg_backend_pid())",
        "current_setting('primary_conninfo') = ''",
    ];
    publisher.sql("CREATE USER author; GRANT CREATE ON SCHEMA public TO author");
    let mut author = publisher.connect_with(&[("user", "author")]);
    for (n, call) in calls.iter().enumerate() {
        author.sql(&format!(
            "CREATE TABLE t{n} (id int PRIMARY KEY CHECK (current_user = 'author' OR {call}))"
        ));
        publisher.sql(&format!("CREATE PUBLICATION p{n} FOR TABLE t{n}"));
        subscriber.sql(&format!(
            "CREATE SUBSCRIPTION s{n} CONNECTION '{} dbname=postgres' PUBLICATION p{n}
                WITH (ddl, disable_on_error)",
            publisher.port.conninfo()
        ));
        author.sql(&format!("INSERT INTO t{n} VALUES (1)"));
    }
    subscriber.wait_for("SELECT count(*) FROM pg_subscription WHERE subenabled", "0");
    let log = subscriber.process().stderr();
    for refusal in ["for function pg_reload_conf", "to cancel", "to examine"] {
        assert_contains(&log, &format!("permission denied {refusal}"));
    }
}

#[test]
fn objects_that_were_stored_before_privileges_have_the_default_ones() {
    let decode = |json: &str| wakeline_catalog::Object::decode(json.as_bytes()).unwrap();
    for json in [
        r#"{"database":{"id":5,"name":"postgres","owner":10}}"#,
        r#"{"schema":{"id":16384,"database":5,"name":"shop"}}"#,
    ] {
        let protection = decode(json).protection().unwrap();
        assert_eq!((protection.owner, protection.acl), (wakeline_catalog::SUPERUSER_ID, None));
    }
    let role =
        decode(r#"{"role":{"id":16385,"name":"r","flags":["login"],"connection_limit":-1}}"#);
    assert_eq!(role.into_role().unwrap().verifier, None);
}
