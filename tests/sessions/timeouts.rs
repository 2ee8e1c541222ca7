//! The timeouts that end the connection of a forgotten session or transaction.

use crate::support::*;

const IDLE_IN_TRANSACTION: &str = "idle_in_transaction_session_timeout";
const TRANSACTION: &str = "transaction_timeout";

/// Reads on until the server hangs up, and returns the severity and SQLSTATE of its reason.
#[track_caller]
fn ending(connection: &mut Connection) -> String {
    loop {
        let answer = connection.answer();
        if answer.closed {
            return answer.failure();
        }
    }
}

/// Returns once a timeout of 50 ms that began before this call would have passed.
fn outlast_a_timeout(node: &Node) {
    let mut witness = node.connect_with(&[("idle_session_timeout", "150ms")]);
    assert_eq!(ending(&mut witness), "FATAL 57P05");
}

#[test]
fn a_forgotten_transaction_is_rolled_back_and_frees_its_locks() {
    let primary = Node::primary();
    for (setting, reason) in [(IDLE_IN_TRANSACTION, "FATAL 25P03"), (TRANSACTION, "FATAL 25P04")] {
        // What failed after a savepoint is undone, but the work before it still holds its locks.
        for then in ["SELECT 1", "SAVEPOINT s; SELECT 1 / 0"] {
            let mut forgotten = primary.connect();
            forgotten.sql("BEGIN; INSERT INTO notes VALUES (1, 'forgotten'); LOCK notes");
            forgotten.submit(&format!("SET {setting} = '50ms'; {then}"));
            assert_eq!(ending(&mut forgotten), reason);
            assert_eq!(primary.sql("BEGIN; LOCK notes NOWAIT; SELECT count(*) FROM notes"), "0");
        }
    }
}

#[test]
fn each_timeout_counts_only_in_its_own_state() {
    let primary = Node::primary();
    let mut outside = primary.connect_with(&[(IDLE_IN_TRANSACTION, "50"), (TRANSACTION, "50")]);
    let mut inside = primary.connect();
    inside.sql("SET idle_session_timeout = 50; BEGIN");
    let mut busy = primary.connect();
    busy.submit(&format!("SET {IDLE_IN_TRANSACTION} = 50; BEGIN; COPY notes FROM STDIN"));
    assert!(busy.answer().copying);
    outlast_a_timeout(&primary);

    outside.sql("");
    busy.send(b'c', b"");
    assert_eq!(busy.answer().tags, ["COPY 0"]);
    assert_eq!(ending(&mut busy), "FATAL 25P03");
    inside.sql("COMMIT");
    assert_eq!(ending(&mut inside), "FATAL 57P05");
}

#[test]
fn transaction_timeout_ends_any_wait() {
    let primary = Node::primary();
    let mut holder = primary.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    for wait in ["SELECT pg_sleep(600)", "SELECT pg_advisory_lock(1)", "COPY notes FROM STDIN"] {
        let mut waiter = primary.connect_with(&[(TRANSACTION, "50"), ("statement_timeout", "50")]);
        waiter.submit(wait);
        assert_eq!(ending(&mut waiter), "FATAL 25P04", "{wait}");
    }

    // A pipeline is a transaction until its Sync.
    let mut pipeline = primary.connect_with(&[(TRANSACTION, "50")]);
    pipeline.send(b'P', b"\0INSERT INTO notes VALUES (1, 'unsynced')\0\0\0");
    pipeline.send(b'B', &[0; 8]);
    pipeline.send(b'E', &[0; 5]);
    assert_eq!(ending(&mut pipeline), "FATAL 25P04");
    assert_eq!(primary.sql("SELECT count(*) FROM notes"), "0");
}

#[test]
fn statement_timeout_ends_a_copy_whose_client_is_silent() {
    let primary = Node::primary();
    let mut session = primary.connect();
    assert!(session.query("SET statement_timeout = '1s'; COPY notes FROM STDIN").copying);
    assert_eq!(session.answer().failure(), "ERROR 57014");
}

#[test]
fn transaction_timeout_can_be_turned_off_within_the_transaction() {
    let primary = Node::primary();
    let mut session = primary.connect();
    session.sql("BEGIN; SET transaction_timeout = '1s'; SET LOCAL transaction_timeout = 0");
    session.sql("SELECT pg_sleep(1.1)");
    session.submit("COMMIT AND CHAIN");
    assert_eq!(ending(&mut session), "FATAL 25P04");
}

#[test]
fn a_commit_waits_for_its_standby_beyond_transaction_timeout() {
    let primary = Node::primary();
    primary.set("synchronous_standby_names", "late");
    let mut writer = primary.connect();
    writer.sql("BEGIN; INSERT INTO notes VALUES (1, 'waiting')");
    writer.submit("SET transaction_timeout = '1s'; COMMIT");
    primary.wait_for_waiters("SyncRep", 1);
    primary.sql("SELECT pg_sleep(1.1)");
    primary.wait_for_waiters("SyncRep", 1);
    primary.set("synchronous_standby_names", "");
    assert_eq!(writer.answer().tags, ["SET", "COMMIT"]);
}

#[test]
fn a_timed_out_commit_of_a_prepared_transaction_is_no_success() {
    let primary = Node::primary();
    let mut writer = primary.connect();
    writer.sql("BEGIN; INSERT INTO notes VALUES (1, 'prepared'); PREPARE TRANSACTION 'p'");
    primary.set("synchronous_standby_names", "absent");
    writer.sql("SET transaction_timeout = '1s'");
    writer.submit("COMMIT PREPARED 'p'");
    assert_eq!(ending(&mut writer), "FATAL 08007");
}

#[test]
fn a_replication_connection_is_timed_between_commands_and_not_in_a_stream() {
    let primary = Node::primary();
    primary.create_slot("feed");
    let connect = |setting| primary.connect_with(&[("replication", "database"), (setting, "1s")]);
    let mut consumer = Consumer::start(connect("idle_session_timeout"), "feed");
    assert_eq!(ending(&mut connect("idle_session_timeout")), "FATAL 57P05");

    // An exported snapshot holds back clean-up as a transaction does.
    for (setting, reason) in [(IDLE_IN_TRANSACTION, "FATAL 25P03"), (TRANSACTION, "FATAL 25P04")] {
        let mut exporter = connect(setting);
        exporter.submit("CREATE_REPLICATION_SLOT s TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
        assert_eq!(ending(&mut exporter), reason);
    }
    primary.insert(1, "still streaming");
    assert_eq!(consumer.next_transaction(), [inserted(1, "still streaming")]);
}
