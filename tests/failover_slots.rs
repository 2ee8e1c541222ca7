//! Slots that live in the log: one slot, on every node, which outlasts its primary.

use crate::support::*;

const SLOTS: &str = "SELECT slot_name FROM pg_replication_slots WHERE slot_type = 'logical'";

fn cascade() -> [Node; 3] {
    let primary = Node::primary();
    let middle = primary.standby();
    let leaf = middle.standby();
    [primary, middle, leaf]
}

fn create(name: &str, more_arguments: &str) -> String {
    format!("SELECT pg_create_logical_replication_slot('{name}', 'test_decoding'{more_arguments})")
}

fn start_at(node: &Node, position: Lsn) -> Answer {
    node.wait_for_slot("feed", "active", "f");
    node.replication().query(&format!("START_REPLICATION SLOT feed LOGICAL {position}"))
}

#[track_caller]
fn wait_until_confirmed(nodes: &[Node], position: Lsn) {
    let reached = format!("confirmed_flush_lsn >= '{position}'");
    nodes.iter().for_each(|node| node.wait_for_slot("feed", &reached, "t"));
}

#[test]
fn arguments_and_the_default_decide_whether_a_slot_fails_over() {
    let primary = Node::primary();
    let mut session = primary.connect();
    let kind = |session: &mut Connection, arguments: &str| {
        session.sql(&create("s", arguments));
        let kind = primary.slot("s", "temporary, failover");
        session.sql("SELECT pg_drop_replication_slot('s')");
        kind
    };
    for (arguments, expected) in [
        ("", "f|t"),
        (", false, false", "f|t"),
        (", false, false, false", "f|f"),
        (", failover => false", "f|f"),
        (", failover => true", "f|t"),
        (", true", "t|f"),
        (", temporary => true", "t|f"),
        (", failover => false, temporary => true", "t|f"),
    ] {
        assert_eq!(kind(&mut session, arguments), expected, "with {arguments}");
    }
    assert_eq!(session.sqlstate(&create("s", ", true, failover => true")), "0A000");
    session.sql("SET default_slot_failover = off");
    assert_eq!(kind(&mut session, ""), "f|f");
    assert_eq!(kind(&mut session, ", false, false, true"), "f|t");
}

#[test]
fn a_transaction_that_has_written_cannot_create_a_logical_slot() {
    let primary = Node::primary();
    let mut session = primary.replication();
    session.sql(&format!("BEGIN; SELECT * FROM notes; {}; COMMIT", create("first", "")));
    for creation in [
        &create("s", ""),
        "SELECT pg_copy_logical_replication_slot('first', 's')",
        "CREATE_REPLICATION_SLOT s LOGICAL test_decoding (SNAPSHOT 'nothing')",
    ] {
        session.sql("BEGIN; INSERT INTO notes VALUES (1, 'x')");
        assert_eq!(session.sqlstate(creation), "25001");
        session.sql("ROLLBACK");
    }
    assert_eq!(primary.sql(SLOTS), "first");
}

#[test]
fn a_slot_is_created_read_advanced_and_dropped_from_the_end_of_a_cascade() {
    let nodes = cascade();
    let [primary, _, leaf] = &nodes;
    leaf.sql(&create("feed", ", failover => true"));
    let kinds = nodes.each_ref().map(|node| node.slot("feed", "failover, synced"));
    assert_eq!(kinds, ["t|f", "t|t", "t|t"]);
    leaf.sql("SELECT pg_sync_replication_slots()");

    primary.insert(1, "streamed");
    let mut consumer = leaf.consume("feed");
    assert_eq!(consumer.next_transaction(), [inserted(1, "streamed")]);
    consumer.acknowledge();
    wait_until_confirmed(&nodes, consumer.last_commit);
    drop(consumer);

    primary.insert(2, "skipped");
    let end = primary.end_of_log();
    primary.insert(3, "kept");
    leaf.catch_up_with(primary);
    nodes.iter().for_each(|node| node.wait_for_slot("feed", "active", "f"));
    leaf.sql(&format!("SELECT pg_replication_slot_advance('feed', '{end}')"));
    wait_until_confirmed(&nodes, end);
    assert_eq!(primary.pending_changes("feed"), [inserted(3, "kept")]);

    leaf.replication().sql("DROP_REPLICATION_SLOT feed WAIT");
    nodes.iter().for_each(|node| assert_eq!(node.sql(SLOTS), ""));
}

#[test]
fn the_cluster_has_one_reader_of_a_slot_and_none_without_a_primary() {
    let [mut primary, middle, leaf] = cascade();
    leaf.sql(&create("feed", ", failover => true"));
    let consumer = leaf.consume("feed");
    for node in [&primary, &middle] {
        let refusal = node.replication().sqlstate("START_REPLICATION SLOT feed LOGICAL 0/0");
        assert_eq!(refusal, "55006");
        assert_eq!(node.sqlstate("SELECT pg_drop_replication_slot('feed')"), "55006");
    }
    drop(consumer);
    leaf.wait_for_slot("feed", "active", "f");
    primary.kill();
    assert_eq!(start_at(&middle, Lsn::ZERO).failure(), "ERROR 57P03");
}

#[test]
fn altering_a_slot_adds_it_to_the_standbys_or_takes_it_from_them() {
    let [primary, middle, leaf] = cascade();
    let alter = |failover: bool| format!("ALTER_REPLICATION_SLOT feed (FAILOVER {failover})");
    primary
        .replication()
        .sql("CREATE_REPLICATION_SLOT feed LOGICAL test_decoding (FAILOVER false)");
    primary.insert(1, "x");
    leaf.catch_up_with(&primary);
    assert_eq!(leaf.sql(SLOTS), "");

    primary.replication().sql(&alter(true));
    assert_eq!(leaf.pending_changes("feed"), [inserted(1, "x")]);
    assert_eq!(middle.replication().sqlstate(&alter(false)), "55000");
    primary.replication().sql(&alter(false));
    leaf.wait_for(SLOTS, "");
    assert_eq!(primary.pending_changes("feed"), [inserted(1, "x")]);
}

#[test]
fn a_later_standby_gets_an_idle_slot_with_its_old_log_and_catalog() {
    let mut primary = Node::primary();
    primary.create_slot("feed");
    primary.insert(1, "long ago");
    primary.sql("DROP TABLE notes");
    primary.write_log(3 * MB);
    primary.sql("VACUUM");
    primary.sql("CHECKPOINT");

    let mut standby = primary.standby();
    standby.sql("CHECKPOINT");
    standby.restart();
    standby.take_over_from(&mut primary);
    assert_eq!(standby.consume("feed").next_transaction(), [inserted(1, "long ago")]);
}

#[test]
fn a_failover_slot_displaces_a_local_one_of_its_name() {
    let primary = Node::primary();
    let mut standby = primary.standby();
    standby.create_slot("feed");
    assert_eq!(standby.slot("feed", "failover"), "f");
    let mut consumer = standby.consume("feed");

    primary.create_slot("feed");
    assert_contains(&consumer.ending().text, "a failover slot has taken its name");
    standby.restart();
    standby.wait_for_slot("feed", "failover", "t");
}

#[test]
fn a_consumer_resumes_after_a_failover_where_it_left_off() {
    let mut nodes = cascade();
    nodes[0].create_slot("feed");
    let mut consumer = nodes[0].consume("feed");
    nodes[0].insert(1, "acknowledged");
    consumer.next_transaction();
    consumer.acknowledge();
    wait_until_confirmed(&nodes, consumer.last_commit);

    let [primary, middle, leaf] = &mut nodes;
    primary.insert(2, "unread");
    middle.take_over_from(primary);
    middle.insert(3, "new");
    leaf.catch_up_with(middle);
    let mut consumer = leaf.consume("feed");
    assert_eq!(consumer.next_transaction(), [inserted(2, "unread")]);
    assert_eq!(consumer.next_transaction(), [inserted(3, "new")]);
}

#[test]
fn a_consumer_of_a_lost_branch_is_refused_or_warned() {
    let mut primary = Node::primary();
    primary.create_slot("feed");
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    standby.detach();
    primary.insert(1, "lost");
    let mut consumer = primary.consume("feed");
    consumer.next_transaction();
    primary.kill();
    let fork = standby.promote();
    // The lost position now exists on the new timeline too.
    standby.insert(2, &"new".repeat(1000));

    let refusal = start_at(&standby, consumer.last_commit).error.unwrap();
    assert_eq!(refusal.code, "55000");
    assert_contains(&refusal.text, &format!("lost branch: timeline 1 ended at {fork}"));
    let answer = start_at(&standby, Lsn::ZERO);
    assert!(answer.copying);
    assert_contains(&answer.notices.concat(), &format!("ended timeline 1 at {fork}"));
}

#[test]
fn promoting_the_synchronous_standby_warns_of_nothing() {
    let mut primary = Node::primary();
    primary.create_slot("feed");
    let standby = primary.standby_named("a");
    primary.set("synchronous_standby_names", "a");
    // The second cannot overtake the word that this standby is waited for.
    [1, 2].into_iter().for_each(|id| primary.insert(id, "x"));
    standby.take_over_from(&mut primary);
    let answer = start_at(&standby, Lsn::ZERO);
    assert!(answer.copying && answer.notices.is_empty(), "{answer:?}");
}

#[test]
fn a_standby_that_another_could_replace_is_promoted_only_by_force_and_with_a_warning() {
    let mut primary = Node::primary();
    primary.create_slot("feed");
    let standby = primary.standby_named("a");
    primary.set("synchronous_standby_names", "FIRST 1 (a, b)");
    [1, 2].into_iter().for_each(|id| primary.insert(id, "x"));
    standby.catch_up_with(&primary);
    primary.kill();
    assert_eq!(standby.sqlstate("SELECT pg_promote()"), "55000");
    Process::spawn(&mut standby.client("promote", &["--force"])).succeeds();
    let notices = start_at(&standby, Lsn::ZERO).notices.concat();
    assert_contains(&notices, "a failover ended timeline 1 at");
}

#[test]
fn a_standby_that_saw_its_primary_stop_cannot_know_that_it_stayed_down() {
    let mut primary = Node::primary();
    primary.create_slot("feed");
    let mut standby = primary.standby();
    standby.catch_up_with(&primary);
    primary.stop();
    standby.wait_for("SELECT count(*) FROM pg_stat_wal_receiver WHERE status = 'streaming'", "0");
    standby.process().signal(Signal::STOP);
    primary.start();
    primary.insert(1, "lost");
    primary.consume("feed").next_transaction();
    primary.kill();
    standby.process().signal(Signal::CONT);
    let fork = standby.promote();
    let notices = start_at(&standby, Lsn::ZERO).notices.concat();
    assert_contains(&notices, &format!("ended timeline 1 at {fork}"));
}

#[test]
fn a_second_reader_also_waits_at_a_fork_until_no_failover_can_forget_its_passing() {
    let mut first = Node::primary();
    first.create_slot("feed");
    let second = first.standby();
    let fork = second.take_over_from(&mut first);
    let third = second.standby_named("c");
    second.set("synchronous_standby_names", "c");
    second.insert(1, "released");
    third.detach();
    for _ in 0..2 {
        let reader = second.consume("feed");
        second.wait_for_waiters("WaitForStandbyConfirmation", 1);
        let sent = format!("SELECT bool_and(sent_lsn <= '{fork}') FROM pg_stat_replication");
        assert_eq!(second.sql(&sent), "t");
        drop(reader);
        second.wait_for_slot("feed", "active", "f");
    }
    third.attach_as(&second, "c");
    assert_contains(&second.consume("feed").next_transaction().concat(), "released");
}

#[test]
fn a_position_that_a_standby_never_reached_does_not_outlive_its_promotion() {
    let mut primary = Node::primary();
    primary.create_slot("feed");
    let middle = primary.standby();
    let leaf = middle.standby();
    leaf.catch_up_with(&primary);
    // The leaf can still reach the primary through the middle, but gets no log from it.
    middle.create_slot("logical");
    leaf.detach();
    leaf.set("primary_slot_name", "logical");
    leaf.set("primary_conninfo", &middle.port.conninfo());
    primary.insert(1, &"lost".repeat(200));
    primary.sql("SELECT pg_replication_slot_advance('feed', pg_current_wal_lsn())");
    leaf.sql("SELECT * FROM pg_logical_slot_get_changes('feed', NULL, NULL)");
    primary.kill();

    let fork = leaf.promote();
    assert_eq!(leaf.slot("feed", &format!("confirmed_flush_lsn <= '{fork}'")), "t");
    leaf.insert(2, "new");
    assert_eq!(leaf.consume("feed").next_transaction(), [inserted(2, "new")]);
}

#[test]
fn a_drop_on_a_lagging_standby_spares_a_newer_slot_of_that_name() {
    let primary = Node::primary();
    primary.create_slot("feed");
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    let mut dropper = standby.connect();
    dropper.submit("SELECT pg_drop_replication_slot('feed')");
    primary.wait_for(SLOTS, "");
    primary.create_slot("feed");
    standby.sql("SELECT pg_wal_replay_resume()");
    assert!(dropper.answer().error.is_none());
    assert_eq!(primary.sql(SLOTS), "feed");
}

#[test]
fn a_creation_that_waited_for_the_primary_still_hears_of_a_duplicate() {
    let mut primary = Node::primary();
    primary.sql("SELECT pg_create_physical_replication_slot('feed')");
    let standby = primary.standby();
    primary.stop();
    let mut creator = standby.connect();
    creator.submit(&create("feed", ", failover => true"));
    standby.wait_for_waiters("SlotUpstream", 1);
    primary.start();
    assert_eq!(creator.answer().failure(), "ERROR 42710");
}

#[test]
fn a_reader_that_lost_its_lease_gets_nothing_while_a_rival_has_the_slot() {
    let mut primary = Node::primary();
    primary.create_slot("feed");
    let (heir, sibling) = (primary.standby(), primary.standby());
    sibling.catch_up_with(&primary);
    let _first = sibling.consume("feed");
    let fork = heir.take_over_from(&mut primary);
    let mut rival = heir.consume("feed");
    sibling.attach_as(&heir, "sibling");
    heir.insert(1, "once");
    assert_eq!(rival.next_transaction(), [inserted(1, "once")]);
    rival.acknowledge();
    wait_until_confirmed(std::slice::from_ref(&sibling), rival.last_commit);
    assert_eq!(sibling.sql(&format!("SELECT sent_lsn <= '{fork}' FROM pg_stat_replication")), "t");
}

/// A promoted standby, and a position of the old primary that lies beyond the fork. Both branches
/// have more log than that.
fn after_lossy_failover() -> (Node, Lsn, Lsn) {
    let mut primary = Node::primary();
    let standby = primary.standby();
    primary.create_slot("feed");
    standby.catch_up_with(&primary);
    standby.detach();
    primary.insert(1, "taken back");
    let lost = primary.end_of_log();
    primary.kill();
    let fork = standby.promote();
    standby.insert(2, "on the new timeline");
    (standby, fork, lost)
}

fn advance(position: Lsn) -> String {
    format!("SELECT pg_replication_slot_advance('feed', '{position}')")
}

#[test]
fn the_get_functions_warn_of_a_fork_until_they_have_passed_it() {
    let (node, fork, _) = after_lossy_failover();
    let warnings = |function: &str| {
        let answer = node.connect().query(&format!("SELECT * FROM {function}('feed', NULL, NULL)"));
        answer.notices.into_iter().collect::<String>()
    };
    assert_contains(&warnings("pg_logical_slot_peek_changes"), &fork.to_string());
    assert_contains(&warnings("pg_logical_slot_get_changes"), &fork.to_string());
    assert_eq!(warnings("pg_logical_slot_get_changes"), "");
}

#[test]
fn an_advance_past_a_fork_is_refused_until_the_slot_has_been_advanced_to_it() {
    let (node, fork, lost) = after_lossy_failover();
    assert_eq!(node.pending_changes("feed"), [inserted(2, "on the new timeline")]);
    assert_eq!(node.sqlstate(&advance(lost)), "55000", "a peek does not excuse a lost position");
    node.sql(&advance(fork));
    node.sql(&advance(node.end_of_log()));
    assert_eq!(node.pending_changes("feed"), [""; 0]);
}

#[test]
fn an_advance_to_a_commit_that_a_peek_has_shown_passes_the_fork() {
    let (node, ..) = after_lossy_failover();
    let peeked = node.sql("SELECT max(lsn) FROM pg_logical_slot_peek_changes('feed', NULL, NULL)");
    node.sql(&advance(peeked.parse().unwrap()));
    assert_eq!(node.pending_changes("feed"), [""; 0]);
}

#[test]
fn a_slot_that_passed_one_fork_by_a_get_function_is_still_guarded_at_the_next() {
    let (mut second, ..) = after_lossy_failover();
    second.sql("SELECT count(*) FROM pg_logical_slot_get_changes('feed', NULL, NULL)");
    let third = second.standby();
    third.catch_up_with(&second);
    third.detach();
    second.insert(3, "taken back by the second failover");
    let lost = second.end_of_log();
    second.kill();
    third.promote();
    third.write_log(MB);
    let start = format!("START_REPLICATION SLOT feed LOGICAL {lost}");
    assert_contains(&third.replication().query(&start).error.unwrap().text, "timeline 2 ended");
}
