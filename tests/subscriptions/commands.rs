//! Creating, altering and dropping subscriptions that connect. The SQL scripts have the rest.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};

use super::*;

with_either_publisher!(
    publications_come_and_go_with_their_tables,
    a_drop_in_mid_copy_leaves_nothing_on_either_side,
    failover_is_the_publishers_default_unless_it_is_given,
);

fn publications_come_and_go_with_their_tables(publisher: &Publisher) {
    let subscriber = publisher.subscriber("");
    publisher.sql(&format!("{CREATE_LEDGER}; CREATE PUBLICATION books FOR TABLE ledger"));
    assert_eq!(subscriber.sqlstate("ALTER SUBSCRIPTION s ADD PUBLICATION books"), "42P01");
    subscriber.sql(CREATE_LEDGER);
    publisher.sql("INSERT INTO ledger VALUES (1)");
    subscriber.sql("ALTER SUBSCRIPTION s ADD PUBLICATION books");
    subscriber.sql("ALTER SUBSCRIPTION s DROP PUBLICATION everything");
    publisher.sql("INSERT INTO ledger VALUES (2); INSERT INTO notes VALUES (1, 'unwanted')");
    subscriber.wait_for(LEDGER_DIGEST, "2|3");
    assert_eq!(
        subscriber
            .sql("SELECT srrelid::regclass, (SELECT count(*) FROM notes) FROM pg_subscription_rel"),
        "ledger|0"
    );

    subscriber.sql("BEGIN; ALTER SUBSCRIPTION s DISABLE; ROLLBACK");
    subscriber.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_subscription");
    publisher.sql("INSERT INTO ledger VALUES (3)");
    subscriber.wait_for(LEDGER_DIGEST, "3|6");
}

fn a_drop_in_mid_copy_leaves_nothing_on_either_side(publisher: &Publisher) {
    let subscriber = Node::primary();
    let _obstacle = stuck_in_mid_copy(publisher.port(), &subscriber, &publisher.port().conninfo());
    subscriber.sql("DROP SUBSCRIPTION s");
    publisher.wait_for(SLOTS, "");
    for view in ["notes", "pg_subscription_rel", "pg_replication_origin", "pg_stat_subscription"] {
        assert_eq!(subscriber.sql(&format!("SELECT count(*) FROM {view}")), "0");
    }
}

fn failover_is_the_publishers_default_unless_it_is_given(publisher: &Publisher) {
    let (subscriber, failover) = (
        publisher.subscriber(""),
        "SELECT failover FROM pg_replication_slots WHERE slot_name = 's'",
    );
    if publisher.version() < 17 {
        subscriber.sql("ALTER SUBSCRIPTION s DISABLE");
        return assert_eq!(subscriber.sqlstate("ALTER SUBSCRIPTION s SET (failover)"), "0A000");
    }
    let by_default = matches!(publisher, Publisher::Wakeline(_));
    assert_eq!(publisher.sql(failover) == "t", by_default);
    let mut session = subscriber.connect();
    for wanted in [!by_default, by_default].repeat(3) {
        publisher.wait_for("SELECT active FROM pg_replication_slots WHERE slot_name = 's'", "t");
        session.sql("ALTER SUBSCRIPTION s DISABLE");
        session.sql(&format!("ALTER SUBSCRIPTION s SET (failover = {wanted})"));
        assert_eq!(publisher.sql(failover) == "t", wanted);
        session.sql("ALTER SUBSCRIPTION s ENABLE");
    }
}

#[test]
fn a_slot_is_altered_once_its_last_reader_has_let_go() {
    let (publisher, subscriber) = (publishing_node(), Node::primary());
    subscribe(&subscriber, &publisher.port.conninfo(), "enabled = false");
    let mut reader = publisher.replication();
    reader.query(
        "START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'everything')",
    );
    let mut session = subscriber.connect();
    session.submit("ALTER SUBSCRIPTION s SET (failover = false)");
    subscriber.wait_for_waiters("ReplicationSlotDrop", 1);
    drop(reader);
    assert!(session.answer().error.is_none());
    assert_eq!(publisher.slot("s", "failover"), "f");
}

#[test]
fn the_workers_have_ended_when_disable_returns() {
    let (publisher, subscriber) = (Publisher::wakeline(), Node::primary());
    let _obstacle = stuck_in_mid_copy(publisher.port(), &subscriber, &publisher.port().conninfo());
    let mut session = subscriber.connect();
    session.sql("ALTER SUBSCRIPTION s DISABLE");
    assert_eq!(session.sql("SELECT count(pid) FROM pg_stat_subscription"), "0");
}

#[test]
fn a_table_that_a_refresh_and_the_stream_find_at_once_is_copied() {
    let publisher = Publisher::wakeline();
    let subscriber = publisher.subscriber("create_tables");
    publisher.sql("CREATE TABLE late (n int)");
    // The refresh waits for this name, and the supervisor then waits for the refresh.
    let (mut obstacle, mut session) = (subscriber.connect(), subscriber.connect());
    obstacle.sql("BEGIN; CREATE TABLE late ()");
    session.submit("ALTER SUBSCRIPTION s REFRESH PUBLICATION");
    subscriber
        .wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    publisher.sql(&format!("INSERT INTO late VALUES (1); {}", fill_notes(1, 1)));
    subscriber.wait_for("SELECT id FROM notes", "1");
    drop(obstacle);
    assert!(session.answer().error.is_none());
    subscriber.wait_for("SELECT n FROM late", "1");
}

#[test]
fn workers_act_for_the_subscriptions_owner_and_lend_nothing_to_a_tables() {
    let (publisher, subscriber) = (Publisher::wakeline(), Node::primary());
    subscriber.sql(
        "CREATE ROLE boss SUPERUSER; CREATE ROLE clerk;
         ALTER TABLE notes ADD writer text DEFAULT current_user, OWNER TO clerk",
    );
    subscribe(&subscriber, &publisher.port().conninfo(), "");
    assert_eq!(subscriber.sqlstate("ALTER SUBSCRIPTION s OWNER TO clerk"), "42501");
    publisher.sql(&fill_notes(1, 1));
    let writers = "SELECT writer FROM notes ORDER BY id";
    subscriber.wait_for(writers, "clerk");
    wait_until_ready(&subscriber);
    subscriber.sql("ALTER SUBSCRIPTION s OWNER TO boss; ALTER SUBSCRIPTION s SET (run_as_owner)");
    publisher.sql(&fill_notes(2, 2));
    subscriber.wait_for(writers, "clerk\nboss");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_position_beyond_the_publishers_log_is_refused() {
    let publisher = Publisher::postgresql();
    let mut subscriber = Node::primary();
    subscribe(&subscriber, &publisher.port().conninfo(), "enabled = false");
    subscriber
        .sql("SELECT pg_replication_origin_advance(roname, 'A/0') FROM pg_replication_origin");
    subscriber.sql("ALTER SUBSCRIPTION s ENABLE");
    subscriber.process().wait_for_stderr("this subscription is at A/0");
}

#[test]
fn a_creation_that_fails_leaves_no_slot() {
    let (publisher, subscriber) = (Publisher::wakeline(), Node::primary());
    publisher.sql(CREATE_LEDGER);
    let conninfo = publisher.port().conninfo();
    assert_eq!(
        subscriber.sqlstate(&format!(
            "CREATE SUBSCRIPTION s CONNECTION '{conninfo}' PUBLICATION everything"
        )),
        "42P01"
    );
    assert_eq!(publisher.sql(SLOTS), "");
}

#[test]
fn a_server_that_is_silent_or_speaks_nonsense_gives_an_error() {
    let (subscriber, port) = (Node::primary(), Port::claim());
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number)).unwrap();
    let conninfo = format!("host=127.0.0.1 port={port} sslmode=disable password=hunter2");
    let create = format!("CREATE SUBSCRIPTION s CONNECTION '{conninfo}' PUBLICATION p");
    let replies: [&[u8]; 4] = [
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
        b"R\0\0\0\0",
        b"R\0\0\0\x08\0\0\0\0K\0\0\0\x05\0",
        b"E\0\0\0\x06Mx",
    ];
    let mut session = subscriber.connect();
    for reply in replies {
        session.submit(&create);
        let (mut socket, _) = listener.accept().unwrap();
        assert!(socket.read(&mut [0; 1024]).unwrap() > 0);
        socket.write_all(reply).unwrap();
        let error = session.answer().error.unwrap();
        assert_eq!((&*error.code, error.text.contains("hunter2")), ("08006", false), "{error:?}");
    }
    session.sql("SET statement_timeout = 100");
    assert_eq!(session.sqlstate(&create), "57014");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn it_logs_in_with_scram_and_never_shows_the_password() {
    let (publisher, mut subscriber) = (Publisher::postgresql(), Node::primary());
    publisher.sql(
        "CREATE ROLE feed LOGIN REPLICATION PASSWORD 'hunter2'; GRANT SELECT ON notes TO feed",
    );
    let rules = "host all feed all scram-sha-256\nhost all postgres all trust\n";
    std::fs::write(publisher.sql("SHOW hba_file"), rules).unwrap();
    publisher.sql(&format!("SELECT pg_reload_conf(); {}", fill_notes(1, 1)));
    let as_feed =
        |password: &str| format!("{} user=feed password={password}", publisher.port().conninfo());
    subscribe(&subscriber, &as_feed("hunter2"), "");
    subscriber.wait_for("SELECT id FROM notes", "1");
    subscriber.sql(&format!("ALTER SUBSCRIPTION s CONNECTION '{}'", as_feed("hunter3")));
    subscriber.process().wait_for_stderr("password authentication failed");
    assert!(!subscriber.process().stderr().contains("hunter"));
}
