//! Promotion, and how standbys, consumers, backups and clients get across the fork that it makes.

use std::fs;

use crate::support::*;

const PROMOTION_ID: &str = "00000000000000ab";

fn pair() -> (Node, Node) {
    let primary = Node::primary();
    primary.create_slot("feed");
    primary.insert(1, "old");
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    (primary, standby)
}

fn both_ports(first: &Node, second: &Node) -> String {
    format!("host=localhost,localhost port={},{} user=postgres", first.port, second.port)
}

#[test]
fn a_promoted_standby_writes_on_a_new_timeline_and_remembers_where_it_stood() {
    let (mut primary, mut standby) = pair();
    assert_eq!(primary.sqlstate("SELECT pg_promote()"), "55000");
    let mut session = standby.connect();
    let fork = standby.take_over_from(&mut primary);

    session.sql("INSERT INTO notes VALUES (2, 'new')");
    assert_eq!(session.parameters["in_hot_standby"], "off");
    let positions = "SELECT pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()";
    assert_eq!(session.sql(positions), format!("{fork}|{fork}"));
    assert_contains(&standby.replication().sql("TIMELINE_HISTORY 2"), &format!("1\t{fork}\t"));
    let old = standby.segment_file(1, fork);
    assert!(!old.exists() && old.with_extension("partial").exists());

    standby.kill();
    standby.start();
    assert_eq!((standby.timeline(), standby.ids()), (2, "1 2".into()));
    assert_eq!(standby.sql(positions), "null|null");
}

#[test]
fn a_lagging_slot_decodes_across_two_forks_in_one_segment() {
    let (mut first, mut second) = pair();
    let third = second.standby();
    let first_fork = second.take_over_from(&mut first);
    second.insert(2, "middle");
    let second_fork = third.take_over_from(&mut second);
    third.insert(3, "new");

    assert_eq!((third.timeline(), first_fork.0 / MB), (3, second_fork.0 / MB));
    let all = [inserted(1, "old"), inserted(2, "middle"), inserted(3, "new")];
    assert_eq!(third.pending_changes("feed"), all);
    let mut consumer = third.consume("feed");
    all.into_iter().for_each(|line| assert_eq!(consumer.next_transaction(), [line]));
}

#[test]
fn a_fork_on_a_segment_boundary_leaves_no_partial_segment() {
    let (mut primary, mut standby) = pair();
    // The primary may log something of its own just after the switch.
    let boundary = eventually("a log that ends with a segment", || {
        standby.attach_as(&primary, "heir");
        primary.sql("SELECT pg_switch_wal()");
        standby.catch_up_with(&primary);
        Some(standby.detach()).filter(|end| end.0 % MB == 0).ok_or("more log")
    });
    primary.kill();
    assert_eq!(standby.promote(), boundary);
    standby.insert(2, "new");

    assert!(standby.segment_file(1, boundary.back(1)).exists());
    assert_eq!(standby.sql("SELECT name FROM pg_ls_waldir() WHERE name LIKE '%.partial'"), "");
    standby.kill();
    standby.start();
    assert_eq!(standby.pending_changes("feed"), [inserted(1, "old"), inserted(2, "new")]);
}

#[test]
fn a_large_transaction_that_is_open_at_the_fork_never_happened() {
    let (mut primary, standby) = pair();
    let (before, mut open) = (primary.end_of_log(), primary.connect());
    open.sql("BEGIN; INSERT INTO notes SELECT n, repeat('x', 8000) FROM generate_series(2, 500) n");
    // This commit flushes the chunks before it.
    primary.insert(1000, "between");
    assert!(standby.take_over_from(&mut primary) > before + 2 * MB);

    standby.insert(2, "new");
    assert_eq!(standby.ids(), "1 2 1000");
    let all = [inserted(1, "old"), inserted(1000, "between"), inserted(2, "new")];
    assert_eq!(standby.pending_changes("feed"), all);
    let end = standby.end_of_log();
    standby.sql(&format!("SELECT pg_replication_slot_advance('feed', '{end}')"));
    standby.wait_for_slot("feed", &format!("restart_lsn > '{}'", before + 2 * MB), "t");
}

/// A stopped standby as a crash leaves it once promotion has copied the fork's segment.
fn half_promoted() -> (Node, Node, Lsn) {
    let (primary, mut standby) = pair();
    let fork = standby.detach();
    standby.stop();
    fs::write(standby.directory.join("wakeline.promoting"), format!("{PROMOTION_ID}\n")).unwrap();
    fs::copy(standby.segment_file(1, fork), standby.segment_file(2, fork)).unwrap();
    (primary, standby, fork)
}

#[test]
fn a_promotion_interrupted_before_its_history_file_is_forgotten() {
    let (mut primary, mut standby, fork) = half_promoted();
    standby.start();
    assert_eq!((standby.sql("SELECT pg_is_in_recovery()"), standby.timeline()), ("t".into(), 1));

    // The stray copy lacks this row, so the next promotion must not use it.
    primary.insert(2, "later");
    standby.attach_as(&primary, "heir");
    assert!(standby.take_over_from(&mut primary) > fork);
    assert_eq!(standby.pending_changes("feed"), [inserted(1, "old"), inserted(2, "later")]);
}

#[test]
fn a_promotion_interrupted_after_its_history_file_is_finished() {
    let (_primary, mut standby, fork) = half_promoted();
    fs::write(standby.history_file(2), format!("1\t{fork}\tpromoted, id {PROMOTION_ID}\n"))
        .unwrap();
    standby.start();
    standby.insert(2, "new");

    assert_eq!(standby.timeline(), 2);
    assert!(standby.segment_file(1, fork).with_extension("partial").exists());
    for marker in ["standby.signal", "wakeline.promoting"] {
        assert!(!standby.directory.join(marker).exists(), "{marker} is left");
    }
    assert_eq!(standby.pending_changes("feed"), [inserted(1, "old"), inserted(2, "new")]);
}

#[test]
fn consumers_stay_connected_when_the_middle_of_a_cascade_is_promoted() {
    let (mut primary, middle) = pair();
    let leaf = middle.standby();
    let mut consumers = [&middle, &leaf].map(|node| {
        node.create_slot("local");
        node.consume("local")
    });
    primary.insert(2, "before");
    let fork = middle.take_over_from(&mut primary);
    middle.insert(3, "after");

    for consumer in &mut consumers {
        assert_eq!(consumer.next_transaction(), [inserted(2, "before")]);
        assert_eq!(consumer.next_transaction(), [inserted(3, "after")]);
    }
    leaf.wait_for("SELECT received_tli FROM pg_stat_wal_receiver", "2");
    assert!(leaf.segment_file(1, fork).with_extension("partial").exists());
}

#[test]
fn a_lagging_sibling_with_two_hosts_finds_the_new_primary() {
    let (mut primary, heir) = pair();
    let mut sibling = primary.standby();
    sibling.set("primary_conninfo", &both_ports(&primary, &heir));
    sibling.stop();
    primary.insert(2, "missed");
    primary.write_log(2 * MB);
    heir.take_over_from(&mut primary);
    heir.insert(3, "new");

    sibling.start();
    sibling.catch_up_with(&heir);
    assert_eq!((sibling.timeline(), sibling.ids()), (2, "1 2 3".into()));
    heir.wait_for_slot(&sibling.upstream_slot(), "active", "t");
}

#[test]
fn two_promotions_that_chose_the_same_timeline_are_told_apart() {
    let (mut primary, mut left) = pair();
    let (mut right, follower) = (primary.standby(), left.standby());
    // Each is promoted while the other is down.
    right.stop();
    left.take_over_from(&mut primary);
    left.insert(2, "left");
    follower.catch_up_with(&left);
    left.stop();
    right.start();
    right.promote();
    assert_eq!((follower.timeline(), right.timeline()), (2, 2));
    right.insert(3, "right");

    follower.sql(&format!("ALTER SYSTEM SET primary_conninfo = '{}'", right.port.conninfo()));
    follower.sql("SELECT pg_reload_conf()");
    eventually("the follower to change branches", || {
        let mut connection = Connection::open(&follower.port, &[]).map_err(|error| error.text)?;
        let ids = connection.query("SELECT id FROM notes ORDER BY id").text();
        if ids == "1\n3" { Ok(()) } else { Err(ids) }
    });
}

#[test]
fn a_primary_that_hears_of_a_newer_timeline_stops_taking_writes() {
    let (mut old, new) = pair();
    let mut open = old.connect();
    open.sql("BEGIN; INSERT INTO notes VALUES (2, 'doomed')");
    new.catch_up_with(&old);
    new.promote();

    old.wait_for("SELECT pg_is_in_recovery()", "t");
    assert_eq!(open.sqlstate("COMMIT"), "25006");
    new.insert(3, "new");
    old.catch_up_with(&new);
    assert_eq!(old.ids(), "1 3");
    old.stop();
    assert!(old.directory.join("standby.signal").exists());
}

#[test]
fn slot_creations_that_wait_on_a_dead_primary_finish_after_a_promotion() {
    let (mut primary, middle) = pair();
    let leaf = middle.standby();
    primary.kill();
    let mut waiting = Vec::new();
    for (node, place) in [(&middle, "middle"), (&leaf, "leaf")] {
        for failover in [false, true] {
            let (name, mut connection) = (format!("{place}_{failover}"), node.connect());
            connection.submit(&format!(
                "SELECT slot_name FROM pg_create_logical_replication_slot('{name}', \
                 'test_decoding', failover => {failover})"
            ));
            waiting.push((node, name, connection));
        }
        let creators = "SELECT count(*) FROM pg_stat_activity
            WHERE state = 'active' AND query LIKE 'SELECT slot_name%'";
        node.wait_for(creators, "2");
    }
    middle.promote();

    for (_, name, connection) in &mut waiting {
        let answer = connection.answer();
        assert_eq!(answer.text(), *name, "{answer:?}");
    }
    middle.insert(2, "new");
    leaf.catch_up_with(&middle);
    for (node, name, _) in waiting {
        assert_eq!(node.pending_changes(&name), [inserted(2, "new")]);
    }
}

#[test]
fn a_standby_made_after_a_fork_decodes_from_before_it() {
    let (mut primary, heir) = pair();
    primary.write_log(2 * MB);
    heir.take_over_from(&mut primary);
    heir.insert(2, "new");
    heir.write_log(2 * MB);

    let late = heir.standby();
    late.catch_up_with(&heir);
    assert_eq!(fs::read(late.history_file(2)).unwrap(), fs::read(heir.history_file(2)).unwrap());
    let mut changes = late.pending_changes("feed");
    changes.retain(|line| line.contains("public.notes"));
    assert_eq!(changes, [inserted(1, "old"), inserted(2, "new")]);
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn pg_basebackup_copies_a_promoted_node() {
    let (mut primary, heir) = pair();
    heir.take_over_from(&mut primary);
    heir.insert(2, "new");
    for method in ["stream", "fetch"] {
        let mut copy = Node::vacant();
        let flags = ["-D", copy.directory.to_str().unwrap(), "-c", "fast", "-X", method];
        Process::spawn(&mut stock("pg_basebackup", &heir.port, &flags)).succeeds();
        copy.start();
        assert_eq!((copy.timeline(), copy.ids()), (3, "1 2".into()));
        assert_eq!(copy.pending_changes("feed"), [inserted(1, "old"), inserted(2, "new")]);
    }
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn pg_receivewal_follows_a_promotion_without_reconnecting() {
    let (mut primary, heir) = pair();
    let archive = tempfile::tempdir().unwrap();
    let flags = ["-D", archive.path().to_str().unwrap(), "--no-loop"];
    let mut receiver = Process::spawn(&mut stock("pg_receivewal", &heir.port, &flags));
    heir.wait_for_sender("pg_receivewal", "state", "streaming");
    let fork = heir.take_over_from(&mut primary);
    heir.write_log(2 * MB);

    let copy_of = |file: &std::path::Path| archive.path().join(file.file_name().unwrap());
    for original in [heir.segment_file(2, fork), heir.history_file(2)] {
        let copy = eventually("a finished file", || fs::read(copy_of(&original)));
        assert!(copy == fs::read(&original).unwrap(), "{original:?} differs");
    }
    assert!(copy_of(&heir.segment_file(1, fork).with_extension("partial")).exists());
    assert!(receiver.is_running());
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn libpq_picks_a_node_by_its_role() {
    let (mut primary, standby) = pair();
    let hosts = both_ports(&standby, &primary);
    let chosen = |wanted: &str| {
        let target = format!("{hosts} target_session_attrs={wanted}");
        let flags = ["-XAt", "-d", &target, "-c", "SHOW port"];
        Process::spawn(&mut stock("psql", &standby.port, &flags))
    };
    for wanted in ["read-write", "primary"] {
        assert_eq!(chosen(wanted).succeeds().trim(), primary.port.to_string());
    }
    for wanted in ["read-only", "standby", "prefer-standby"] {
        assert_eq!(chosen(wanted).succeeds().trim(), standby.port.to_string());
    }
    standby.take_over_from(&mut primary);
    assert_eq!(chosen("read-write").succeeds().trim(), standby.port.to_string());
    assert_contains(&chosen("standby").fails_with(2), "not in hot standby mode");
}
