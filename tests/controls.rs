//! What an operator can do to a running standby or session.

use std::time::{Duration, Instant};

use crate::support::*;

const SENDERS: &str = "SELECT count(*) FROM pg_stat_replication";

fn wait_until_received(standby: &Node, primary: &Node) {
    let end = primary.end_of_log();
    standby.wait_for(&format!("SELECT pg_last_wal_receive_lsn() >= '{end}'"), "t");
}

#[test]
fn an_apply_delay_holds_commits_back_and_can_be_lifted() {
    let primary = Node::primary();
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    standby.set("recovery_min_apply_delay", "500ms");
    let began = Instant::now();
    primary.insert(1, "a");
    standby.wait_for("SELECT id FROM notes", "1");
    assert!(began.elapsed() >= Duration::from_millis(500));

    standby.set("recovery_min_apply_delay", "1h");
    primary.insert(2, "b");
    wait_until_received(&standby, &primary);
    assert_eq!(standby.ids(), "1");
    standby.set("recovery_min_apply_delay", "0");
    standby.wait_for("SELECT count(*) FROM notes", "2");
}

#[test]
fn a_paused_standby_receives_but_does_not_replay() {
    let primary = Node::primary();
    let mut standby = primary.standby();
    assert_eq!(primary.sqlstate("SELECT pg_wal_replay_pause()"), "55000");
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.insert(1, "a");
    wait_until_received(&standby, &primary);
    assert_eq!(standby.ids(), "");
    standby.sql("SELECT pg_wal_replay_resume()");
    standby.wait_for("SELECT id FROM notes", "1");

    standby.sql("SELECT pg_wal_replay_pause()");
    primary.insert(2, "b");
    standby.stop();
}

#[test]
fn a_frozen_standby_is_dropped_and_comes_back() {
    let primary = Node::primary();
    let mut standby = primary.standby();
    primary.set("wal_sender_timeout", "1s");
    standby.process().signal(Signal::STOP);
    primary.wait_for(SENDERS, "0");
    primary.insert(1, "a");
    standby.process().signal(Signal::CONT);
    standby.wait_for("SELECT id FROM notes", "1");
}

#[test]
fn a_frozen_primary_is_given_up_on_and_found_again() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    standby.set("wal_receiver_timeout", "1s");
    primary.process().signal(Signal::STOP);
    standby.wait_for("SELECT count(*) FROM pg_stat_wal_receiver WHERE status = 'streaming'", "0");
    primary.process().signal(Signal::CONT);
    primary.insert(1, "a");
    standby.wait_for("SELECT id FROM notes", "1");
}

#[test]
fn a_silent_consumer_is_asked_and_then_dropped() {
    let primary = Node::primary();
    primary.set("wal_sender_timeout", "2s");
    primary.create_slot("s");
    let mut consumer = primary.consume("s");
    let mut frames = std::iter::from_fn(|| consumer.connection.next_frame().ok());
    assert!(frames.any(|frame| matches!(frame, Frame::Keepalive { wants_reply: true, .. })));
    primary.wait_for_slot("s", "active", "f");
}

#[test]
fn a_reload_moves_a_standby_to_another_upstream() {
    let primary = Node::primary();
    let (sibling, mover) = (primary.standby(), primary.standby());
    let old_slot = mover.upstream_slot();
    sibling.sql("SELECT pg_create_physical_replication_slot('moved', true)");
    let conninfo = format!("{} application_name=mover password=secret", sibling.port.conninfo());
    mover.sql("ALTER SYSTEM SET primary_slot_name = 'moved'");
    mover.set("primary_conninfo", &conninfo);

    sibling.wait_for("SELECT application_name, state FROM pg_stat_replication", "mover|streaming");
    primary.wait_for_slot(&old_slot, "active", "f");
    primary.insert(1, "a");
    mover.wait_for("SELECT id FROM notes", "1");
    let receiver = mover.sql("SELECT slot_name, sender_port FROM pg_stat_wal_receiver");
    assert_eq!(receiver, format!("moved|{}", sibling.port));
    assert!(!mover.sql("SELECT conninfo FROM pg_stat_wal_receiver").contains("secret"));
}

#[test]
fn a_sender_reports_how_far_its_standby_has_come_and_can_be_terminated() {
    let primary = Node::primary();
    let standby = primary.standby();
    primary.insert(1, "a");
    let end = primary.end_of_log();
    let progress =
        format!("SELECT flush_lsn >= '{end}', replay_lsn >= '{end}' FROM pg_stat_replication");
    primary.wait_for(&progress, "t|t");

    let pid = primary.sql("SELECT pid FROM pg_stat_replication");
    assert_eq!(primary.sql(&format!("SELECT pg_terminate_backend({pid})")), "t");
    primary.wait_for(&format!("{SENDERS} WHERE pid <> {pid}"), "1");
    primary.insert(2, "b");
    standby.wait_for("SELECT count(*) FROM notes", "2");
}

#[test]
fn a_waiting_statement_can_be_seen_cancelled_and_terminated() {
    let primary = Node::primary();
    primary.insert(1, "a");
    let (mut holder, mut waiter) = (primary.connect(), primary.connect());
    holder.sql("BEGIN; UPDATE notes SET body = 'held'");
    let pid = waiter.sql("SELECT pg_backend_pid()");
    let block = |waiter: &mut Connection| {
        waiter.submit("UPDATE notes SET body = 'wanted'");
        let activity =
            format!("SELECT state, wait_event_type FROM pg_stat_activity WHERE pid = {pid}");
        primary.wait_for(&activity, "active|Lock");
    };

    block(&mut waiter);
    primary.sql(&format!("SELECT pg_cancel_backend({pid})"));
    assert_eq!(waiter.answer().failure(), "ERROR 57014");
    block(&mut waiter);
    Connection::cancel(&primary.port, &waiter.key);
    assert_eq!(waiter.answer().failure(), "ERROR 57014");

    block(&mut waiter);
    let mut wrong_key = waiter.key.clone();
    *wrong_key.last_mut().unwrap() ^= 1;
    Connection::cancel(&primary.port, &wrong_key);
    let holder_pid = holder.sql("SELECT pg_backend_pid()");
    primary.sql(&format!("SELECT pg_terminate_backend({holder_pid})"));
    assert_eq!(holder.answer().failure(), "FATAL 57P01");
    assert_eq!(waiter.answer().tags, ["UPDATE 1"]);
}

#[test]
fn timeouts_end_statements_that_wait_too_long() {
    let primary = Node::primary();
    let mut holder = primary.connect();
    holder.sql("BEGIN; INSERT INTO notes VALUES (1, 'held')");
    for (setting, code) in [("lock_timeout", "55P03"), ("statement_timeout", "57014")] {
        let mut waiter = primary.connect_with(&[(setting, "50ms")]);
        assert_eq!(waiter.sqlstate("INSERT INTO notes VALUES (1, 'wanted')"), code);
    }
}
