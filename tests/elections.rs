//! Groups: joining, electing a primary with nobody at the keyboard, and changing the list.

use std::fs;

use crate::support::*;

const VOTERS: &str = "SELECT string_agg(name, ' ' ORDER BY name) FROM wakeline_members WHERE voter";

fn join_as(name: &str, hosts: &str) -> Node {
    let mut node = Node::vacant();
    node.start_with(&["--join", hosts, "-c", &format!("cluster_name={name}")]);
    node
}

fn first_member() -> Node {
    let mut a = Node::initialised();
    a.start_with(&["-c", "cluster_name=a"]);
    a.sql(CREATE_NOTES);
    a
}

/// The members `a`, `b` and `c`, which all have the list. `a` is the primary.
fn group() -> [Node; 3] {
    let a = first_member();
    let b = join_as("b", &a.port.conninfo());
    let c = join_as("c", &a.port.conninfo());
    [&a, &b, &c].iter().for_each(|node| node.wait_for(VOTERS, "a b c"));
    [a, b, c]
}

/// Like [`Node::wait_for`], through a restart of the node.
#[track_caller]
fn await_answer(node: &Node, query: &str, expected: &str) {
    eventually(query, || {
        let answer = node.sql_as("", query);
        if answer.as_deref() == Ok(expected) { Ok(()) } else { Err(answer) }
    });
}

#[track_caller]
fn await_ids(node: &Node, expected: &str) {
    await_answer(node, "SELECT string_agg(id::text, ' ' ORDER BY id) FROM notes", expected);
}

#[track_caller]
fn elected<'a>(nodes: &[&'a Node]) -> &'a Node {
    let is_primary =
        |node: &&&Node| node.sql_as("", "SELECT pg_is_in_recovery()") == Ok("f".into());
    eventually("a primary", || nodes.iter().find(is_primary).copied().ok_or("none"))
}

fn member(node: &Node, arguments: &[&str]) -> Process {
    Process::spawn(&mut node.client("member", arguments))
}

fn refusal_to_join(node: &mut Node, group: &Node, settings: &[&str]) -> String {
    let hosts = group.port.conninfo();
    let settings = settings.iter().flat_map(|setting| ["-c", setting]);
    node.launch(&["--join", &hosts].into_iter().chain(settings).collect::<Vec<_>>());
    node.process().fails_with(1)
}

#[test]
fn writers_and_a_stream_that_was_given_one_member_outlive_that_member() {
    let [mut a, b, c] = group();
    let mut stream = Process::spawn(&mut a.client("stream", &["--slot", "feed", "--create-slot"]));
    stream.wait_for_stderr("Streaming");
    a.insert(1, "before");
    a.kill();
    let primary = elected(&[&b, &c]);
    primary.insert(2, "after");
    wait_until("the stream to go on", || stream.stdout().contains("\"after\""));
    assert_eq!(stream.stdout().matches("\"before\"").count(), 1);
    assert_contains(
        &fs::read_to_string(primary.history_file(primary.timeline())).unwrap(),
        "all that was released",
    );
}

#[test]
fn a_restarted_member_shows_its_first_client_what_it_had_before() {
    let [a, _b, mut c] = group();
    a.sql("CREATE TABLE recent (id int)");
    c.catch_up_with(&a);
    c.kill();
    c.start();
    assert_eq!(c.sql("SELECT count(*) FROM recent"), "0");
}

#[test]
fn a_recovery_target_does_not_hold_a_member_back() {
    let [a, mut b, _c] = group();
    b.sql("ALTER SYSTEM SET recovery_target_name = 'x'");
    b.restart();
    a.sql("SELECT pg_create_restore_point('x')");
    a.insert(1, "after the target");
    await_ids(&b, "1");
    Process::spawn(&mut b.client("promote", &[])).succeeds();
    assert_eq!(b.ids(), "1");
}

#[test]
fn a_joiner_does_not_inherit_the_address_of_the_primary() {
    let a = first_member();
    a.set("advertised_address", &format!("127.0.0.1:{}", a.port));
    let b = join_as("b", &a.port.conninfo());
    a.wait_for(VOTERS, "a b");
    let address = a.sql("SELECT address FROM wakeline_members WHERE name = 'b'");
    assert_eq!(address, format!("127.0.0.1:{}", b.port));
    assert_eq!(b.sql("SHOW advertised_address"), "");
}

#[test]
fn a_member_that_was_removed_while_it_ran_joins_again_and_leaves_no_slot_behind() {
    let [a, _b, mut c] = group();
    member(&a, &["remove", "c"]).succeeds();
    c.stop();
    a.wait_for("SELECT count(*) FROM pg_replication_slots WHERE active", "1");
    c.start_with(&["--join", &a.port.conninfo()]);
    a.wait_for(VOTERS, "a b c");
    assert_eq!(a.sql("SELECT count(*) FROM pg_replication_slots"), "2");
}

#[test]
fn members_that_all_lost_power_start_with_their_directories_alone() {
    let mut nodes = group();
    nodes[0].insert(1, "acknowledged");
    nodes.iter_mut().for_each(Node::kill);
    let start = |node: &Node| Process::spawn(wakeline(&["start", "-D"]).arg(&node.directory));
    let _running: Vec<_> = nodes.iter().rev().map(start).collect();
    elected(&nodes.each_ref()).insert(2, "after");
    nodes.iter().for_each(|node| await_ids(node, "1 2"));
    assert_eq!(nodes[1].sql("SHOW cluster_name"), "b");
}

#[test]
fn a_commit_at_any_level_but_off_waits_for_the_majority_and_its_primary_steps_down_without_one() {
    let [mut a, mut b, mut c] = group();
    let mut writer = a.connect();
    writer.sql("SET synchronous_commit = local");
    b.process().signal(Signal::STOP);
    c.process().signal(Signal::STOP);
    assert!(writer.query("INSERT INTO notes VALUES (1, 'unconfirmed')").error.is_some());
    // Stepping down ends every connection, so a query could not be used to wait for it.
    a.process().wait_for_stderr("stepped down");
    assert_eq!(a.sql("SELECT pg_is_in_recovery()"), "t");
    assert_eq!(a.ids(), "", "no reader sees what an election may cut");
    assert_contains(&a.get("/status.json").body, "The group has no primary");
    b.process().signal(Signal::CONT);
    c.process().signal(Signal::CONT);
    elected(&[&a, &b, &c]);
}

/// Leaves a commit in the log of `a` alone, and has the others elect a primary without it.
fn strand_a_commit(a: &mut Node, b: &mut Node, c: &mut Node) {
    let mut writer = a.connect();
    writer.sql("SET synchronous_commit = off");
    a.set("election_timeout", "1min");
    b.kill();
    c.kill();
    writer.sql("INSERT INTO notes VALUES (666, 'on one member only')");
    a.wait_for("SELECT pg_current_wal_flush_lsn() = pg_current_wal_insert_lsn()", "t");
    a.process().signal(Signal::STOP);
    b.start();
    c.start();
    elected(&[b, c]).insert(1, "on the majority");
}

#[test]
fn a_member_that_comes_back_with_a_losing_tail_cuts_it_without_a_restart() {
    let [mut a, mut b, mut c] = group();
    strand_a_commit(&mut a, &mut b, &mut c);
    a.kill();
    a.start_with(&["-c", "election_timeout=500ms"]);
    await_ids(&a, "1");
    let log = a.process().stderr();
    assert!(log.contains("that no majority had") && !log.contains("shutting down"), "{log}");
}

#[test]
fn a_deposed_primary_that_had_applied_its_losing_tail_needs_no_base_backup() {
    let [mut a, mut b, mut c] = group();
    strand_a_commit(&mut a, &mut b, &mut c);
    a.process().signal(Signal::CONT);
    await_ids(&a, "1");
    assert_contains(&a.process().stderr(), "rejoined: cut the log");
}

#[test]
fn a_member_whose_log_the_primary_has_given_up_takes_a_backup_by_itself() {
    let [a, _b, mut c] = group();
    c.stop();
    a.set("max_slot_wal_keep_size", "1MB");
    a.write_log(6 * MB);
    let lost = "SELECT count(*) FROM pg_replication_slots WHERE wal_status = 'lost'";
    eventually("the slot to be given up", || {
        a.sql("CHECKPOINT");
        Some(a.sql(lost)).filter(|count| count != "1").map_or(Ok(()), Err)
    });
    a.set("max_slot_wal_keep_size", "-1");
    a.insert(1, "after the gap");
    c.launch(&[]);
    await_ids(&c, "1");
    a.wait_for(VOTERS, "a b c");
}

#[test]
fn a_join_is_refused_for_a_taken_name_another_cluster_an_unreachable_address_or_a_lesser_role() {
    let [a, b, _c] = group();
    let refusal = refusal_to_join(&mut Node::vacant(), &b, &["cluster_name=C"]);
    assert_contains(&refusal, "already has a member named \"c\"");
    let refusal = refusal_to_join(&mut Node::initialised(), &a, &["cluster_name=d"]);
    assert_contains(&refusal, "belongs to another cluster");
    let closed = Port::claim();
    let advertised = format!("advertised_address=localhost:{closed}");
    assert_contains(
        &refusal_to_join(&mut Node::vacant(), &a, &[&advertised]),
        "cannot reach this server",
    );

    a.sql("CREATE ROLE feed LOGIN REPLICATION");
    let as_feed = format!("{} user=feed", a.port.conninfo());
    assert_contains(
        &Process::spawn(&mut Node::vacant().start_command(&["--join", &as_feed])).fails_with(1),
        "42501",
    );
    assert_contains(
        &Process::spawn(&mut wakeline(&["member", "remove", "c", "-d", &as_feed])).fails_with(1),
        "42501",
    );
    assert_eq!(a.sql("SELECT count(*) FROM wakeline_members"), "3");
}

#[test]
fn a_member_that_has_lost_its_node_file_returns_only_after_its_old_self_is_removed() {
    let [a, b, mut c] = group();
    c.stop();
    fs::remove_file(c.directory.join("wakeline.node")).unwrap();
    assert_contains(&refusal_to_join(&mut c, &a, &["cluster_name=c"]), "wakeline member remove c");
    assert_contains(&member(&a, &["remove", "a"]).fails_with(1), "is the primary");
    assert_contains(
        &member(&a, &["remove", "b"]).fails_with(1),
        "too few members would be running",
    );
    assert_contains(&member(&b, &["remove", "c"]).succeeds(), "The group has 2 voters");
    assert_eq!(a.sql("SELECT count(*) FROM pg_replication_slots"), "1");

    c.start_with(&["--join", &b.port.conninfo(), "-c", "cluster_name=c"]);
    a.wait_for(VOTERS, "a b c");
    assert_contains(
        &member(&c, &["list", "--plain"]).succeeds(),
        &format!("a|127.0.0.1:{}|primary|yes", a.port),
    );
}

#[test]
fn a_switchover_and_a_promotion_move_the_primary_under_load_and_lose_nothing() {
    let [a, b, c] = group();
    let mut load = Load::start(&[&a, &b, &c]);
    load.wait_for_commits(20);
    let report =
        Process::spawn(&mut a.client("switchover", &["--to", &b.port.conninfo()])).succeeds();
    assert_contains(&report, "is now the primary: timeline 2");
    load.wait_for_commits(20);
    assert_contains(&Process::spawn(&mut c.client("promote", &[])).succeeds(), "timeline 3");
    load.wait_for_commits(20);
    let acknowledged = load.stop();
    let ids = c.ids();
    assert!(acknowledged.iter().all(|id| ids.split(' ').any(|it| it == id.to_string())));
    let status = Process::spawn(&mut a.client("status", &[])).succeeds();
    assert_contains(&status, "an operator asked for it");
    assert_contains(&status, "can take 1 more failure");
}

#[test]
fn a_standby_that_only_follows_finds_the_new_primary_and_cannot_be_promoted() {
    let [mut a, b, c] = group();
    let follower = a.standby();
    a.kill();
    elected(&[&b, &c]).insert(1, "after the election");
    await_ids(&follower, "1");
    assert_eq!(follower.sqlstate("SELECT pg_promote()"), "55000");
    let forced = Process::spawn(&mut follower.client("promote", &["--force"])).fails_with(1);
    assert_contains(&forced, "a majority of the members is running");
}

#[test]
fn with_the_majority_gone_force_makes_a_group_of_one_that_others_can_join() {
    let [mut a, mut b, c] = group();
    a.insert(1, "acknowledged");
    c.catch_up_with(&a);
    b.kill();
    a.kill();
    assert_contains(
        &Process::spawn(&mut c.client("promote", &[])).fails_with(1),
        "lost the election",
    );
    Process::spawn(&mut c.client("promote", &["--force"])).succeeds();
    c.insert(2, "alone");
    assert_eq!(c.sql(VOTERS), "c");
    assert_eq!(c.sql("SELECT count(*) FROM pg_replication_slots"), "0");

    let d = join_as("d", &c.port.conninfo());
    d.wait_for(VOTERS, "c d");
    a.start();
    await_ids(&a, "1 2");
    assert_eq!(a.sql("SELECT pg_is_in_recovery()"), "t");
}

#[test]
fn a_backup_of_a_group_and_a_detached_member_are_clusters_of_their_own() {
    let [a, _b, c] = group();
    let mut copy = Node::vacant();
    Process::spawn(a.client("basebackup", &["-q", "-D"]).arg(&copy.directory)).succeeds();
    copy.start();
    Process::spawn(&mut c.client("promote", &["--detach"])).succeeds();
    for alone in [&copy, &c] {
        alone.insert(1, "needs no majority");
        assert_eq!(alone.sql("SELECT count(*) FROM wakeline_members"), "0");
    }
    a.insert(2, "the original goes on");
}

#[test]
fn a_group_needs_only_the_superusers_password_under_tls() {
    let mut a = first_member();
    a.sql("ALTER ROLE postgres PASSWORD 'secret'");
    let authority = a.serve_tls();
    let mut session = a.connect();
    fs::write(a.directory.join("pg_hba.conf"), "hostssl all all localhost scram-sha-256\n")
        .unwrap();
    session.sql("SELECT pg_reload_conf()");
    let login = format!("password=secret sslmode=verify-full sslrootcert={}", authority.display());
    let hosts = format!("{} {login}", a.port.conninfo());
    let mut others = [Node::vacant(), Node::vacant()];
    for (node, name) in others.iter_mut().zip(["cluster_name=b", "cluster_name=c"]) {
        node.launch(&["--join", &hosts, "-c", name]);
    }
    wait_until("the votes", || session.sql(VOTERS) == "a b c");
    a.kill();
    let insert = |node: &Node| node.sql_as(&login, "INSERT INTO notes VALUES (1, 'after')").is_ok();
    wait_until("a new primary", || others.iter().any(insert));

    let claim =
        format!("user=pg_wakeline_member password=guess sslrootcert={}", authority.display());
    let identified = others[0].call_as(&claim, async |channel, client| {
        let request = wakeline_proto::IdentifyRequest { client, peer: None };
        wakeline_proto::cluster_client::ClusterClient::new(channel).identify(request).await
    });
    assert_eq!(identified, "28000");
}

#[test]
fn a_relay_that_is_a_group_goes_on_from_its_new_primary_with_each_change_once() {
    let source = Node::primary();
    source.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    let mut a = Node::vacant();
    a.start_with(&[
        "--relay",
        &source.port.conninfo(),
        "--publication",
        "everything",
        "-c",
        "cluster_name=a",
    ]);
    let b = join_as("b", &a.port.conninfo());
    let c = join_as("c", &a.port.conninfo());
    a.wait_for(VOTERS, "a b c");
    source.insert(1, "before");
    await_ids(&b, "1");
    source.insert(2, "during");
    a.kill();
    source.insert(3, "after");
    [&b, &c].iter().for_each(|node| await_ids(node, "1 2 3"));
}

#[test]
fn recovery_from_the_archive_finds_a_timeline_beyond_those_that_lost_elections_skipped() {
    let mut a = first_member();
    let archive = a.scratch.path().join("archive");
    fs::create_dir(&archive).unwrap();
    a.sql("ALTER SYSTEM SET archive_mode = on");
    a.set("archive_command", &format!("cp %p {}/%f", archive.display()));
    a.restart();
    let mut b = join_as("b", &a.port.conninfo());
    a.wait_for("SELECT count(*) FROM wakeline_members WHERE voter", "2");
    let mut copy = Node::vacant();
    Process::spawn(a.client("basebackup", &["-q", "-D"]).arg(&copy.directory)).succeeds();

    b.set("election_timeout", "50ms");
    a.kill();
    for _ in 0..6 {
        Process::spawn(&mut b.client("promote", &[])).fails_with(1);
    }
    b.set("election_timeout", "500ms");
    a.start();
    let primary = elected(&[&a, &b]);
    assert!(primary.timeline() > 6);
    primary.insert(1, "after the gap");
    let segment = primary.sql("SELECT pg_walfile_name(pg_switch_wal())");
    wait_until("the segment to be archived", || archive.join(&segment).exists());
    b.stop();

    fs::write(copy.directory.join("recovery.signal"), "").unwrap();
    let restore = format!("restore_command=cp {}/%f %p", archive.display());
    copy.start_with(&["-c", &restore, "-c", "archive_mode=off"]);
    await_ids(&copy, "1");
}

/// So many writers make the primary space out the log for the slower standby.
#[test]
fn a_busy_group_goes_on_committing_while_either_standby_stalls() {
    const WRITERS: usize = 8;
    let [a, mut b, mut c] = group();
    let mut writers: Vec<_> = (0..WRITERS).map(|_| a.connect()).collect();
    let mut last_id = 0;
    let mut commit_in_crowds = || {
        for _ in 0..30 {
            for writer in &mut writers {
                last_id += 1;
                writer.submit(&format!("INSERT INTO notes VALUES ({last_id}, 'x')"));
            }
            writers.iter_mut().for_each(|writer| assert_eq!(writer.answer().tags, ["INSERT 0 1"]));
        }
        last_id
    };
    for standby in [&mut b, &mut c] {
        commit_in_crowds();
        standby.process().signal(Signal::STOP);
        commit_in_crowds();
        standby.process().signal(Signal::CONT);
    }
    let rows = commit_in_crowds().to_string();
    [&b, &c].iter().for_each(|node| node.wait_for("SELECT count(*) FROM notes", &rows));
}
