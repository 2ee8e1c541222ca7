//! Clients that stop reading or speaking must not hold the server's resources for ever.

use wakeline_proto::replication_client::ReplicationClient;
use wakeline_proto::{BaseBackupRequest, Client};
use wakeline_settings::ConnInfo;

use crate::support::*;

const SENDERS: &str = "SELECT count(*) FROM pg_stat_replication";

/// A primary whose backup is more than the buffers on the way can take.
fn large_primary() -> Node {
    let primary = Node::primary();
    primary.sql(&format!(
        "INSERT INTO notes SELECT id, body
         FROM generate_series(1, 600) id, (SELECT {NOISY_BODY} AS body FROM generate_series(1, 1) g) b"
    ));
    primary
}

fn start_backup(node: &Node, options: &str, parameters: &[(&str, &str)]) -> Connection {
    let mut connection = node.connect_with(&[&[("replication", "true")], parameters].concat());
    let answer = connection.query(&format!("BASE_BACKUP ({options})"));
    assert!(answer.copying, "{answer:?}");
    connection
}

#[test]
fn statement_timeout_ends_a_query_whose_rows_are_not_read() {
    let primary = Node::primary();
    let mut deaf = primary.connect();
    deaf.sql("SET statement_timeout = '1s'; BEGIN; INSERT INTO notes VALUES (1, 'held')");
    deaf.submit("SELECT repeat('x', 1000000) FROM generate_series(1, 100000)");
    // This waits for the row's lock, which goes with the failed transaction.
    primary.insert(1, "free");
    assert_eq!(deaf.answer().failure(), "ERROR 57014");
}

#[test]
fn a_connection_can_have_its_own_wal_sender_timeout() {
    let primary = Node::primary();
    ["a", "b", "c"].into_iter().for_each(|slot| primary.create_slot(slot));
    let with = |options| primary.connect_with(&[("replication", "database"), ("options", options)]);
    let mut patient = Consumer::start(with("-c wal_sender_timeout=0"), "a");
    let mut by_set = primary.replication();
    by_set.sql("SET wal_sender_timeout = 200");
    for (connection, slot) in [(with("-c wal_sender_timeout=200"), "b"), (by_set, "c")] {
        let mut hasty = Consumer::start(connection, slot);
        assert_contains(&hasty.ending().text, "replication timeout");
    }

    primary.set("wal_sender_timeout", "200ms");
    primary.wait_for_slot("b", "active", "f");
    primary.consume("b").ending();
    primary.insert(1, "x");
    assert_eq!(patient.next_transaction(), [inserted(1, "x")]);
}

#[test]
fn a_base_backup_that_is_not_read_is_ended_over_both_protocols() {
    let primary = large_primary();
    let mut deaf = start_backup(&primary, "WAL", &[("wal_sender_timeout", "300ms")]);
    primary.wait_for(SENDERS, "0");
    assert!(deaf.answer().closed);

    primary.set("wal_sender_timeout", "300ms");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let target = ConnInfo::parse(&primary.port.conninfo()).unwrap();
    let mut responses = runtime.block_on(async {
        let mut client = ReplicationClient::new(wakeline_proto::connect(&target).await.unwrap());
        let request =
            BaseBackupRequest { client: Some(Client::new(&target, "")), slot: String::new() };
        let mut responses = client.base_backup(request).await.unwrap().into_inner();
        responses.message().await.unwrap();
        responses
    });
    primary.wait_for(SENDERS, "0");
    let ending = loop {
        match runtime.block_on(responses.message()) {
            Ok(part) => assert!(part.is_some(), "the backup was completed"),
            Err(status) => break status,
        }
    };
    assert_contains(ending.message(), "replication timeout");
}

#[test]
fn a_base_backup_that_holds_too_much_log_is_ended() {
    let primary = Node::primary();
    primary.set("max_slot_wal_keep_size", "1MB");
    let mut slow = start_backup(&primary, "WAL, MAX_RATE 32", &[]);
    primary.write_log(4 * MB);
    primary.sql("CHECKPOINT");
    assert_contains(&slow.answer().error.unwrap().text, "held too much log");
}
