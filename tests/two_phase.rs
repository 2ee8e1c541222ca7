//! Prepared transactions: they keep their work and their locks whatever becomes of the node.

use crate::support::*;

const PREPARED: &str = "SELECT gid FROM pg_prepared_xacts ORDER BY gid";

/// Prepares `kept` and `dropped`, which between them hold a lock of every kind.
fn prepare_two(primary: &Node) {
    primary.sql(
        "CREATE TABLE account (id int PRIMARY KEY, name text UNIQUE);
         INSERT INTO account VALUES (1, 'one'), (2, 'two'), (3, 'three')",
    );
    let mut session = primary.connect();
    session.sql(
        "BEGIN; UPDATE account SET name = 'first' WHERE id = 1;
         SELECT FROM account WHERE id = 2 FOR UPDATE; SELECT pg_advisory_xact_lock(7);
         CREATE TABLE made (id serial PRIMARY KEY, filler text);
         INSERT INTO made (filler) SELECT repeat('x', 1000) FROM generate_series(1, 3000);
         SAVEPOINT s; DELETE FROM account WHERE id = 3; ROLLBACK TO s;
         PREPARE TRANSACTION 'kept'",
    );
    session.sql("BEGIN; INSERT INTO account VALUES (4, 'four'); PREPARE TRANSACTION 'dropped'");
}

fn check_locks_and_finish(primary: &Node) {
    assert_eq!(primary.sql(PREPARED), "dropped\nkept");
    let mut session = primary.connect();
    session.sql("SET lock_timeout = '20ms'");
    for blocked in [
        "UPDATE account SET name = 'x' WHERE id = 1",
        "DELETE FROM account WHERE id = 2",
        "INSERT INTO account VALUES (5, 'first')",
        "INSERT INTO account VALUES (4, 'again')",
        "SELECT pg_advisory_lock(7)",
        "DROP TABLE account",
        "CREATE TABLE made ()",
    ] {
        assert_eq!(session.sqlstate(blocked), "55P03", "{blocked}");
    }
    session.sql("UPDATE account SET name = 'third' WHERE id = 3; CREATE TABLE later (id serial)");
    session.sql("COMMIT PREPARED 'kept'");
    session.sql("ROLLBACK PREPARED 'dropped'");
    session.sql("SELECT pg_advisory_lock(7); DELETE FROM account WHERE id = 2");
    assert!(
        session.sql("INSERT INTO made DEFAULT VALUES RETURNING id").parse::<u32>().unwrap() > 3000
    );
    check_outcome(primary);
}

fn check_outcome(node: &Node) {
    assert_eq!(node.sql(PREPARED), "");
    assert_eq!(node.sql("SELECT * FROM account ORDER BY id"), "1|first\n3|third");
    assert_eq!(node.sql("SELECT count(*) FROM made"), "3001");
    assert_eq!(node.sql("SELECT count(*) FROM later"), "0");
}

#[test]
fn a_prepared_transaction_outlasts_checkpoints_and_crashes() {
    let mut primary = Node::primary();
    prepare_two(&primary);
    primary.kill();
    primary.start();
    primary.write_log(4 << 20);
    primary.sql("CHECKPOINT");
    primary.restart();
    check_locks_and_finish(&primary);
    primary.kill();
    primary.start();
    check_outcome(&primary);
}

#[test]
fn a_promoted_standby_finishes_what_its_primary_prepared() {
    let mut primary = Node::primary();
    prepare_two(&primary);
    let middle = primary.standby();
    let leaf = middle.standby();
    middle.catch_up_with(&primary);
    assert_eq!(middle.sqlstate("COMMIT PREPARED 'kept'"), "25006");
    middle.take_over_from(&mut primary);
    check_locks_and_finish(&middle);
    leaf.catch_up_with(&middle);
    check_outcome(&leaf);
}

#[test]
fn a_switchover_hands_prepared_transactions_to_the_new_primary() {
    let primary = Node::primary();
    let standby = primary.standby();
    prepare_two(&primary);
    Process::spawn(&mut primary.client("switchover", &["--to", &standby.port.conninfo()]))
        .succeeds();
    check_locks_and_finish(&standby);
    primary.catch_up_with(&standby);
    check_outcome(&primary);
}

#[test]
fn a_prepare_waits_for_the_synchronous_standby() {
    let primary = Node::primary();
    let standby = primary.standby_named("one");
    primary.set("synchronous_standby_names", "one");
    primary.wait_for_sender("one", "sync_state", "sync");
    standby.detach();
    let mut session = primary.connect();
    session.submit("BEGIN; CREATE TABLE made (); PREPARE TRANSACTION 'waits'");
    primary.wait_for_waiters("SyncRep", 1);
    assert_eq!(primary.sqlstate("COMMIT PREPARED 'waits'"), "55000");
    standby.attach_as(&primary, "one");
    assert_eq!(session.answer().text(), "");
    standby.wait_for(PREPARED, "waits");
    primary.sql("COMMIT PREPARED 'waits'");
}

#[test]
fn a_two_phase_slot_decodes_on_a_standby_and_stays_one_after_a_failover() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    primary.sql("CREATE TABLE n (id int PRIMARY KEY)");
    standby
        .sql("SELECT pg_create_logical_replication_slot('s', 'test_decoding', false, true, true)");
    primary.sql("BEGIN; INSERT INTO n VALUES (1); PREPARE TRANSACTION 'g'");
    standby.catch_up_with(&primary);
    let take =
        "SELECT data FROM pg_logical_slot_get_changes('s', NULL, NULL, 'include-xids', 'off')";
    let prepared = "BEGIN\ntable public.n: INSERT: id[integer]:1\nPREPARE TRANSACTION 'g'";
    assert_eq!(standby.sql(take), prepared);
    standby.catch_up_with(&primary);
    standby.take_over_from(&mut primary);
    assert_eq!(standby.slot("s", "two_phase, two_phase_at IS NOT NULL"), "t|t");
    standby.sql("COMMIT PREPARED 'g'");
    assert_eq!(standby.sql(take), "COMMIT PREPARED 'g'");
}
