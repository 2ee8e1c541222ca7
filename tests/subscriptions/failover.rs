//! Changes of primary, on either side of a subscription.

use super::*;
use crate::support::Signal;

/// For the primary among `nodes`.
fn primary_of(nodes: [&Node; 2]) -> String {
    format!("{}?target_session_attrs=read-write", crate::support::all_hosts(&nodes))
}

#[test]
fn a_copy_finishes_against_the_publishers_new_primary() {
    let (mut old, subscriber) = (publishing_node(), Node::primary());
    let new = old.standby();
    let obstacle = stuck_in_mid_copy(&old.port, &subscriber, &primary_of([&new, &old]));
    old.sql("INSERT INTO ledger VALUES (0); DELETE FROM notes WHERE id < 100");
    agree(&old.port, &subscriber, LEDGER_DIGEST);
    new.take_over_from(&mut old);
    let trading = Trading::start(&new.port);
    subscriber.wait_for("SELECT count(*) > 10 FROM ledger", "t");
    drop(obstacle);
    wait_until_ready(&subscriber);
    trading.audit(&new.port, &subscriber);
    new.wait_for(SLOTS, "s");
}

with_either_publisher!(a_promoted_standby_takes_over_the_copy_and_the_stream);

fn a_promoted_standby_takes_over_the_copy_and_the_stream(publisher: &Publisher) {
    let mut first = Node::primary();
    let mut second = first.standby();
    let _obstacle = stuck_in_mid_copy(publisher.port(), &first, &publisher.port().conninfo());
    let trading = Trading::start(publisher.port());
    second.wait_for("SELECT count(*) > 10 FROM ledger", "t");
    assert_eq!(second.sql("SELECT pid IS NULL FROM pg_stat_subscription"), "t");
    first.kill();
    second.promote();
    wait_until_ready(&second);

    let third = second.standby();
    let applied = third.sql("SELECT count(*) FROM ledger");
    third.wait_for(&format!("SELECT count(*) > {applied} + 10 FROM ledger"), "t");
    second.kill();
    third.promote();
    trading.audit(publisher.port(), &third);
    publisher.wait_for(SLOTS, "s");
}

#[test]
fn nothing_is_acknowledged_that_a_streaming_standby_lacks() {
    let publisher = Publisher::wakeline();
    let subscriber = publisher.subscriber("");
    let mut standby = subscriber.standby();
    standby.catch_up_with(&subscriber);
    standby.process().signal(Signal::STOP);
    publisher.sql(&fill_notes(1, 1));
    subscriber.wait_for("SELECT id FROM notes", "1");
    let applied = subscriber
        .sql("SELECT pg_replication_origin_progress(roname, true) FROM pg_replication_origin");
    let reported = format!(
        "SELECT replay_lsn >= '{applied}', flush_lsn >= '{applied}' IS TRUE FROM pg_stat_replication"
    );
    publisher.wait_for(&reported, "t|f");
    standby.process().signal(Signal::CONT);
    publisher.wait_for(&reported, "t|t");
}

#[test]
fn a_switchover_moves_the_workers_to_the_new_primary() {
    let publisher = Publisher::wakeline();
    publisher.sql(CREATE_LEDGER);
    let old = publisher.subscriber("create_tables");
    let (new, trading) = (old.standby(), Trading::start(publisher.port()));
    trading.wait_for_turns(10);
    Process::spawn(&mut old.client("switchover", &["--to", &new.port.conninfo()])).succeeds();
    trading.wait_for_turns(10);
    trading.audit(publisher.port(), &old);
    assert_eq!(new.sql("SELECT worker_type FROM pg_stat_subscription"), "apply");
    assert_eq!(old.sql("SELECT pid IS NULL FROM pg_stat_subscription"), "t");
}

#[test]
fn a_detached_copy_of_a_subscriber_leaves_the_slot_to_the_original() {
    let publisher = Publisher::wakeline();
    let mut original = publisher.subscriber("");
    let copy = original.standby();
    copy.catch_up_with(&original);
    original.stop();
    let mut detach = Process::spawn(&mut copy.client("promote", &["--detach"]));
    detach.succeeds();
    assert!(detach.stderr().contains("subscription \"s\" has been disabled"));
    assert_eq!(copy.sql("SELECT subenabled FROM pg_subscription"), "f");

    publisher.sql("INSERT INTO notes VALUES (1, 'for the original')");
    original.start();
    original.wait_for("SELECT id FROM notes", "1");
    assert_eq!(copy.ids(), "");
}
