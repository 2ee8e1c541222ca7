//! Publishers whose log does not continue the subscription's, and those whose log forks beneath it.

use super::*;
use crate::support::{Process, all_hosts, assert_contains};

const IDS: &str = "SELECT string_agg(id::text, ',' ORDER BY id) FROM notes";
const ERRORS: &str = "SELECT apply_error_count + sync_error_count FROM pg_stat_subscription_stats";
const MAKE_SLOT: &str = "SELECT pg_create_logical_replication_slot('s', 'pgoutput')";

fn point_at(subscriber: &Node, conninfo: &str) {
    subscriber.sql(&format!("ALTER SUBSCRIPTION s CONNECTION '{conninfo}'"));
}

/// Does what the hint in a refusal says.
#[track_caller]
fn go_on_regardless(subscriber: &Node, refusal: &str) {
    let call = refusal.split("call ").nth(1).and_then(|rest| rest.split(", and enable").next());
    subscriber.sql("ALTER SUBSCRIPTION s DISABLE");
    subscriber.sql(&format!("SELECT {}", call.unwrap()));
    subscriber.sql("ALTER SUBSCRIPTION s ENABLE");
}

#[test]
fn a_failover_that_took_back_applied_commits_is_refused_until_the_position_is_set() {
    let mut old = publishing_node();
    let (new, mut subscriber) = (old.standby(), Node::primary());
    subscribe(&subscriber, &old.port.conninfo(), "");
    wait_until_ready(&subscriber);
    new.catch_up_with(&old);
    new.detach();
    old.sql(&fill_notes(1, 1));
    subscriber.wait_for(IDS, "1");
    old.kill();
    let fork = new.promote();
    new.sql(&fill_notes(2, 2));

    subscriber.restart();
    point_at(&subscriber, &new.port.conninfo());
    let refusal = wait_for_warning(&subscriber, "is on a lost branch");
    assert_contains(&refusal, &format!("timeline 2 left at {fork}"));
    assert_eq!(subscriber.sql(IDS), "1");
    go_on_regardless(&subscriber, &refusal);
    subscriber.wait_for(IDS, "1,2");
    wait_for_health(&subscriber);
}

#[test]
fn a_replaced_primary_is_refused_or_else_passed_over_for_its_successor() {
    let old = publishing_node();
    let (new, subscriber) = (old.standby(), Node::primary());
    subscribe(&subscriber, &old.port.conninfo(), "");
    wait_until_ready(&subscriber);
    subscriber.sql("ALTER SUBSCRIPTION s DISABLE");
    new.catch_up_with(&old);
    // This standby stays on the first timeline, with the slot.
    let stale = old.standby();
    stale.catch_up_with(&old);
    stale.detach();
    new.take_over_from(&mut { old });
    point_at(&subscriber, &new.port.conninfo());
    subscriber.sql("ALTER SUBSCRIPTION s ENABLE");
    new.sql(&fill_notes(1, 1));
    subscriber.wait_for(IDS, "1");

    point_at(&subscriber, &stale.port.conninfo());
    wait_for_warning(&subscriber, "on timeline 1, but this subscription has followed timeline 2");
    point_at(&subscriber, &all_hosts(&[&stale, &new]));
    new.sql(&fill_notes(2, 2));
    subscriber.wait_for(IDS, "1,2");
}

#[test]
fn a_copy_is_followed_only_when_it_is_the_one_host() {
    let mut original = publishing_node();
    let (copy, subscriber) = (original.standby(), Node::primary());
    subscribe(&subscriber, &original.port.conninfo(), "");
    wait_until_ready(&subscriber);
    subscriber.sql("ALTER SUBSCRIPTION s DISABLE");
    copy.catch_up_with(&original);
    Process::spawn(&mut copy.client("promote", &["--detach"])).succeeds();
    copy.sql(&fill_notes(1, 1));
    original.kill();

    point_at(&subscriber, &all_hosts(&[&copy, &original]));
    subscriber.sql("ALTER SUBSCRIPTION s ENABLE");
    wait_for_warning(&subscriber, "the publisher is a copy");
    point_at(&subscriber, &copy.port.conninfo());
    subscriber.wait_for(IDS, "1");
}

with_either_publisher!(another_cluster_is_refused_until_the_position_is_forgotten);

fn another_cluster_is_refused_until_the_position_is_forgotten(publisher: &Publisher) {
    // The table is copied at a position that the other cluster's log will not reach.
    publisher.sql(&format!("{}; DELETE FROM notes WHERE id > 1", fill_notes(1, 20_000)));
    let subscriber = publisher.subscriber("");
    let stranger = Publisher::wakeline();
    stranger.sql(MAKE_SLOT);
    stranger.sql(&fill_notes(2, 2));
    point_at(&subscriber, &stranger.port().conninfo());
    let refusal = wait_for_warning(&subscriber, "the publisher is another cluster");
    assert_eq!(subscriber.sql(IDS), "1");
    go_on_regardless(&subscriber, &refusal);
    subscriber.wait_for(IDS, "1,2");
}

#[test]
fn a_stream_from_a_standby_follows_its_promotion() {
    let mut old = publishing_node();
    let (new, mut subscriber) = (old.standby(), Node::primary());
    subscribe(&subscriber, &new.port.conninfo(), "");
    old.sql(&fill_notes(1, 1));
    subscriber.wait_for(IDS, "1");
    new.take_over_from(&mut old);
    new.sql(&fill_notes(2, 2));
    subscriber.wait_for(IDS, "1,2");
    assert_eq!(subscriber.sql(ERRORS), "0");
    // The position that it has kept is past the fork, and is known to be on the new timeline.
    subscriber.restart();
    new.sql(&fill_notes(3, 3));
    subscriber.wait_for(IDS, "1,2,3");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_postgresql_that_was_promoted_without_applied_commits_is_refused() {
    let old = Publisher::postgresql();
    let subscriber = old.subscriber("");
    let new = old.server().standby();
    new.sql("SELECT pg_promote()");
    new.sql(MAKE_SLOT);
    old.sql(&fill_notes(1, 1));
    old.sql("SELECT pg_switch_wal()");
    old.sql(&fill_notes(2, 2));
    subscriber.wait_for(IDS, "1,2");
    // Its log is now the longer one, so the position alone would seem right.
    for id in 3..=6 {
        new.sql(&format!("{}; SELECT pg_switch_wal()", fill_notes(id, id)));
    }
    point_at(&subscriber, &new.port.conninfo());
    wait_for_warning(&subscriber, "is on a lost branch");
    assert_eq!(subscriber.sql(IDS), "1,2");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_stream_from_a_postgresql_standby_follows_its_promotion_and_never_goes_back() {
    let old = Publisher::postgresql();
    old.sql(MAKE_SLOT);
    let (new, mut subscriber) = (old.server().standby(), Node::primary());
    std::thread::scope(|scope| {
        let setup = scope.spawn(|| {
            subscribe(&subscriber, &new.port.conninfo(), "");
            wait_until_ready(&subscriber);
        });
        // A standby makes a slot only once the primary has logged its running transactions.
        wait_until("the copy", || {
            old.sql("SELECT pg_log_standby_snapshot()");
            setup.is_finished()
        });
    });
    old.sql(&fill_notes(1, 1));
    subscriber.wait_for(IDS, "1");
    new.sql("SELECT pg_promote()");
    new.sql(&fill_notes(2, 2));
    subscriber.wait_for(IDS, "1,2");
    assert_eq!(subscriber.sql(ERRORS), "0");
    subscriber.restart();
    new.sql(&fill_notes(3, 3));
    subscriber.wait_for(IDS, "1,2,3");

    old.sql(&fill_notes(10, 5000));
    point_at(&subscriber, &old.port().conninfo());
    wait_for_warning(&subscriber, "on timeline 1, but this subscription has followed timeline 2");
    assert_eq!(subscriber.sql(IDS), "1,2,3");
}

#[test]
fn a_subscription_of_the_first_format_learns_its_publishers_log_when_it_connects() {
    let (publisher, mut subscriber) = (publishing_node(), crate::compatibility::format_1());
    subscriber.start();
    subscriber.sql(CREATE_NOTES);
    publisher.sql("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
    subscriber.sql(
        "ALTER SUBSCRIPTION idle RENAME TO s; ALTER SUBSCRIPTION s SET (slot_name = 's');
         ALTER SUBSCRIPTION s SET PUBLICATION everything WITH (refresh = false)",
    );
    point_at(&subscriber, &publisher.port.conninfo());
    subscriber.sql("ALTER SUBSCRIPTION s ENABLE");
    subscriber.sql("ALTER SUBSCRIPTION s REFRESH PUBLICATION");
    publisher.sql(&fill_notes(1, 1));
    subscriber.wait_for(IDS, "1");
    let stranger = publishing_node();
    point_at(&subscriber, &stranger.port.conninfo());
    wait_for_warning(&subscriber, "the publisher is another cluster");
}
