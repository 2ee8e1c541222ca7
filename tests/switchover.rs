//! `wakeline switchover` and `wakeline promote`.

use crate::support::*;

fn switchover(hosts: &str, flags: &[&str]) -> Process {
    Process::spawn(wakeline(&["switchover", "-d", hosts]).args(flags))
}

fn promote(standby: &Node) -> Process {
    Process::spawn(&mut standby.client("promote", &[]))
}

#[track_caller]
fn wait_until_following(standby: &Node, primary: &Node) {
    let (query, port) = ("SELECT sender_port FROM pg_stat_wal_receiver", primary.port.to_string());
    standby.wait_for(query, &port);
}

fn there_and_back(synchronous_standby_names: &str) {
    let first = Node::primary();
    let (second, third) = (first.standby(), first.standby());
    let nodes = [&first, &second, &third];
    for node in nodes {
        node.set("synchronous_standby_names", synchronous_standby_names);
    }
    let hosts = all_hosts(&nodes);
    let (mut stream, load) = (stream_from(&hosts), Load::start(&nodes));

    for (timeline, old, new) in [(2, &first, &second), (3, &second, &first)] {
        load.wait_for_commits(30);
        let report = switchover(&hosts, &["--to", &new.port.conninfo()]).succeeds();
        assert_contains(&report, &format!("{} is now the primary: timeline {timeline}", new.port));
        assert_contains(&report, "Writes paused for");
        assert_contains(&report, &format!(":{}.", third.port));
        wait_until_following(old, new);
        wait_until_following(&third, new);
    }

    load.wait_for_commits(30);
    load.audit(&first, &mut stream);
    for standby in [&second, &third] {
        standby.catch_up_with(&first);
        assert!(standby.ids() == first.ids());
    }
}

#[test]
fn there_and_back_under_load_loses_nothing() {
    there_and_back("");
}

#[test]
fn there_and_back_with_synchronous_commit_loses_nothing() {
    there_and_back("walreceiver");
}

#[test]
fn both_nodes_of_a_switchover_can_later_follow_a_third() {
    let first = Node::primary();
    let (mut second, third) = (first.standby(), first.standby());
    switchover(&first.port.conninfo(), &["--to", &second.port.conninfo()]).succeeds();
    first.catch_up_with(&second);
    third.take_over_from(&mut second);

    first.set("primary_conninfo", &third.port.conninfo());
    second.start_with(&["--follow", &third.port.conninfo()]);
    wait_until_following(&first, &third);
    wait_until_following(&second, &third);
    assert_ne!(first.upstream_slot(), second.upstream_slot());
}

#[test]
fn two_hosts_swap_with_no_more_said_and_one_host_is_not_enough() {
    let first = Node::primary();
    let second = first.standby();
    assert_contains(&switchover(&first.port.conninfo(), &[]).fails_with(2), "--to");
    for (old, new) in [(&first, &second), (&second, &first)] {
        switchover(&all_hosts(&[&first, &second]), &[]).succeeds();
        wait_until_following(old, new);
    }
}

#[test]
fn a_standby_that_is_paused_or_dead_is_refused_and_the_primary_goes_on() {
    let primary = Node::primary();
    let mut standby = primary.standby();
    let hosts = all_hosts(&[&primary, &standby]);
    let outcome = format!("port {} is still the primary", primary.port);

    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.insert(1, "not replayed");
    assert_contains(&switchover(&hosts, &[]).fails_with(1), &outcome);
    primary.insert(2, "taken");

    standby.kill();
    assert_contains(&switchover(&hosts, &[]).fails_with(1), &outcome);
    primary.insert(3, "taken");
}

#[test]
fn a_switchover_that_is_cut_off_says_what_each_server_is() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.insert(1, "not replayed");
    let mut command = switchover(&all_hosts(&[&primary, &standby]), &[]);
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'WaitForWalReplay'";
    standby.wait_for(waiting, "1");
    primary.kill();
    let (old, new) = (&primary.port, &standby.port);
    let roles = format!("localhost:{old} does not answer, and localhost:{new} is a standby");
    assert_contains(&command.fails_with(3), &roles);
}

#[test]
fn promote_takes_one_standby_and_names_its_new_timeline() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    let both = all_hosts(&[&primary, &standby]);
    Process::spawn(&mut wakeline(&["promote", "-d", &both])).fails_with(2);
    assert_contains(&promote(&primary).fails_with(1), "already a primary");
    primary.kill();
    promote(&primary).fails_with(3);
    assert_contains(&promote(&standby).succeeds(), "is now the primary: timeline 2 begins at 0/");
    standby.insert(1, "taken");
}

#[test]
fn a_promoted_node_is_not_demoted_by_its_old_command_line() {
    let (mut old, stranger) = (Node::primary(), Node::primary());
    let mut new = old.standby();
    old.stop();
    promote(&new).succeeds();
    new.stop();

    new.launch(&["--follow", &old.port.conninfo()]);
    new.process().wait_for_stderr("start it without --follow");
    old.start();
    assert_contains(&new.process().fails_with(1), "older timeline");
    new.launch(&["--follow", &stranger.port.conninfo()]);
    assert_contains(&new.process().fails_with(1), "another cluster");

    new.start();
    new.insert(1, "still the primary");
}

#[test]
fn a_new_standby_that_names_several_hosts_follows_the_primary() {
    let primary = Node::primary();
    let (standby, absent, mut newcomer) = (primary.standby(), Node::vacant(), Node::vacant());
    newcomer.start_with(&["--follow", &all_hosts(&[&absent, &standby, &primary])]);
    wait_until_following(&newcomer, &primary);
}

#[test]
fn the_heir_is_handed_the_synchronous_settings_with_the_old_primary_in_its_own_place() {
    let mut old = Node::primary();
    let new = old.standby_named("b");
    old.sql("ALTER SYSTEM SET cluster_name = 'a'");
    old.restart();
    old.set("synchronous_standby_names", "b");
    old.set("synchronized_standby_slots", &new.upstream_slot());
    switchover(&old.port.conninfo(), &["--to", &new.port.conninfo()]).succeeds();

    assert_eq!(new.sql("SHOW synchronous_standby_names"), "FIRST 1 (a)");
    assert_eq!(new.sql("SHOW synchronized_standby_slots"), old.upstream_slot());
    new.wait_for_sender("a", "sync_state", "sync");
    new.insert(1, "confirmed by the old primary");
}

#[test]
fn a_switchover_is_refused_unless_the_heir_would_let_the_old_primary_stream() {
    let mut old = Node::primary();
    old.sql("CREATE ROLE feed LOGIN REPLICATION PASSWORD 'secret'");
    let rules =
        "host all postgres localhost trust\nhost replication feed localhost scram-sha-256\n";
    std::fs::write(old.directory.join("pg_hba.conf"), rules).unwrap();
    old.sql("SELECT pg_reload_conf()");
    let mut new = Node::vacant();
    new.start_with(&["--follow", &format!("{} user=feed password=secret", old.port.conninfo())]);
    let hosts = all_hosts(&[&old, &new]);
    let refusal = switchover(&hosts, &[]).fails_with(1);
    assert_contains(&refusal, "would not let this server in as a standby");
    old.insert(1, "still the primary");

    // With the password at hand, the old primary streams as the role that its heir used.
    let passwords = old.scratch.path().join("pgpass");
    write_private(&passwords, "*:*:*:feed:secret\n");
    old.stop();
    let mut start = old.start_command(&[]);
    old.start_as(start.env("PGPASSFILE", &passwords));
    switchover(&hosts, &[]).succeeds();
    new.wait_for("SELECT usename FROM pg_stat_replication", "feed");
}
