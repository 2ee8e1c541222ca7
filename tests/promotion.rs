//! One primary, whoever is promoted: promises, fetching, and telling the old primary.

use std::fs;

use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::peers_client::PeersClient;
use wakeline_proto::{IdentifyRequest, Lineage, PeerMessage, PromoteRequest};

use crate::support::*;

const PROMOTE: &str = "SELECT pg_promote()";

/// A primary whose commits wait as `setting` says, with the standbys `b` and `c`.
fn trio(setting: &str) -> [Node; 3] {
    let a = Node::primary();
    let (b, c) = (a.standby_named("b"), a.standby_named("c"));
    a.set("synchronous_standby_names", setting);
    a.insert(1, "on all three");
    b.catch_up_with(&a);
    c.catch_up_with(&a);
    [a, b, c]
}

fn promote(node: &Node, flags: &[&str]) -> Process {
    Process::spawn(&mut node.client("promote", flags))
}

/// Has a promotion of `candidate` hang between taking the promise of `promiser` and its fork, which
/// is when it looks in the archive for the last time.
fn hang_once_promised(candidate: &Node, promiser: &Node) {
    let promise = promiser.directory.join("wakeline.node");
    let (promise, server) = (promise.display(), candidate.directory.join("postmaster.pid"));
    let command = format!(
        "while grep -q candidate {promise} && kill -0 $(cat {}); do sleep 0.1; done; exit 1",
        server.display()
    );
    candidate.set("restore_command", &command);
}

/// The old primary restarts in order to rejoin, which ends any connection to it.
#[track_caller]
fn wait_until_standby_of(node: &Node, primary: &Node) {
    eventually("the node to follow", || {
        let answer = node.sql_as("", "SELECT sender_port FROM pg_stat_wal_receiver");
        if answer == Ok(primary.port.to_string()) { Ok(()) } else { Err(answer) }
    });
}

#[test]
fn a_promotion_that_cannot_take_the_quorum_names_who_is_missing_and_changes_nothing() {
    let [a, b, mut c] = trio("ANY 1 (b, c)");
    c.kill();
    let refusal = b.connect().query(PROMOTE).error.unwrap();
    assert_eq!(refusal.code, "55000");
    assert_contains(&refusal.text, "no promise from c at ");
    assert_contains(&promote(&b, &[]).fails_with(1), "--force");
    a.insert(2, "b still confirms");
    assert_eq!(b.timeline(), 1);
}

#[test]
fn a_standby_that_has_promised_confirms_nothing_more_even_after_a_restart() {
    let [mut a, mut b, mut c] = trio("ANY 1 (b, c)");
    a.kill();
    b.promote();
    b.kill();
    c.kill();
    c.start();
    a.launch(&[]);
    // The old primary stays one only if c has not heard that the promotion went through.
    wait_until("c to refuse the old primary, or to tell it", || {
        c.process().stderr().contains("which this node has promised to")
            || a.process().stderr().contains("takes no more writes")
    });
    assert_eq!(c.sql("SELECT count(*) FROM pg_stat_wal_receiver"), "0");
    assert_eq!(c.sqlstate(PROMOTE), "55000");
}

#[test]
fn the_standby_that_is_behind_fetches_what_only_the_other_has() {
    let [mut a, mut b, c] = trio("ANY 1 (b, c)");
    b.stop();
    a.write_log(3 * MB);
    a.insert(2, "only c confirmed this");
    a.kill();
    b.start();
    b.promote();
    assert_eq!(b.ids(), "1 2");
    assert_contains(&fs::read_to_string(b.history_file(2)).unwrap(), "all that was released");
    c.attach_as(&b, "c");
}

#[test]
fn a_setting_that_the_candidate_missed_is_learnt_from_the_log_that_it_fetches() {
    let [mut a, mut b, c] = trio("");
    let mut d = a.standby_named("d");
    b.stop();
    a.set("synchronous_standby_names", "d");
    c.catch_up_with(&a);
    c.detach();
    a.insert(2, "only d has this");
    a.kill();
    d.kill();
    b.start();
    assert_contains(&promote(&b, &[]).fails_with(1), "no promise from d");
    d.start();
    b.promote();
    assert_eq!(b.ids(), "1 2");
}

#[test]
fn a_forced_promotion_warns_the_operator_and_the_consumers() {
    let [mut a, b, mut c] = trio("ANY 1 (b, c)");
    a.create_slot("feed");
    b.catch_up_with(&a);
    a.kill();
    c.kill();
    let mut command = promote(&b, &["--force"]);
    assert_contains(&command.succeeds(), "is now the primary: timeline 2");
    assert_contains(&command.stderr(), "may have lost acknowledged commits");
    let answer = b.connect().query("SELECT * FROM pg_logical_slot_get_changes('feed', NULL, NULL)");
    assert_contains(&answer.notices[0], "a failover ended timeline 1");
}

#[test]
fn a_second_promotion_is_refused_whether_or_not_the_first_primary_still_answers() {
    let [mut a, mut b, mut c] = trio("");
    a.kill();
    c.stop();
    b.promote();
    b.insert(2, "on timeline 2");
    c.start();
    assert_contains(&promote(&c, &[]).fails_with(1), "is already the primary, on timeline 2");
    eventually("c to be told", || {
        let saved = fs::read_to_string(c.directory.join("wakeline.node")).unwrap();
        if saved.contains("\"timeline\":2") { Ok(()) } else { Err(saved) }
    });
    b.kill();
    assert_contains(&promote(&c, &[]).fails_with(1), "timeline 2 has begun");
    assert_contains(&promote(&c, &["--force"]).succeeds(), "timeline 3 begins");
}

#[test]
fn a_running_old_primary_becomes_a_standby_with_a_slot_of_its_own() {
    let old = Node::primary();
    let new = old.standby();
    new.detach();
    old.insert(1, "never reached the standby");
    new.promote();
    new.insert(2, "on the new timeline");
    wait_until_standby_of(&old, &new);
    old.wait_for("SELECT id FROM notes", "2");
    new.wait_for_slot(&old.upstream_slot(), "active", "t");
}

#[test]
fn an_old_primary_that_is_restarted_asks_before_it_takes_a_write() {
    let mut old = Node::primary();
    let new = old.standby();
    new.take_over_from(&mut old);
    // Only the old primary's own question can tell it, since the new one tries another address.
    old.port = Port::claim();
    old.start();
    assert_eq!(old.sqlstate("INSERT INTO notes VALUES (1, 'refused')"), "25006");
    wait_until_standby_of(&old, &new);
}

#[test]
fn an_old_primary_that_was_frozen_is_told_when_it_wakes() {
    let mut old = Node::primary();
    let new = old.standby();
    new.catch_up_with(&old);
    old.process().signal(Signal::STOP);
    new.promote();
    old.process().signal(Signal::CONT);
    wait_until_standby_of(&old, &new);
}

#[test]
fn under_the_wildcard_a_new_standby_counts_only_once_the_absent_one_is_unlisted() {
    let a = Node::primary();
    let mut b = a.standby_named("b");
    a.set("synchronous_standby_names", "*");
    let slot = b.upstream_slot();
    b.kill();
    let _c = a.standby_named("c");
    let admissions = "SELECT name, admission FROM wakeline_peers WHERE role = 'standby'";
    assert_eq!(a.sql(admissions), "b|admitted\nc|pending");
    let mut writer = a.connect();
    writer.submit("INSERT INTO notes VALUES (1, 'b could be promoted without this')");
    a.wait_for_waiters("SyncRep", 1);
    a.wait_for_slot(&slot, "active", "f");
    let mut status = Process::spawn(&mut a.client("status", &[]));
    status.wait();
    assert_contains(&status.stdout(), &format!("pg_drop_replication_slot('{slot}')"));
    a.sql(&format!("SELECT pg_drop_replication_slot('{slot}')"));
    assert!(writer.answer().error.is_none());
    assert_eq!(a.sql(admissions), "c|admitted");
}

#[test]
fn a_standby_that_is_gone_can_be_dropped_from_the_roster_so_that_no_promotion_needs_it() {
    let [mut a, b, mut c] = trio("*");
    let drop_c = "SELECT wakeline_drop_peer(address) FROM wakeline_peers WHERE name = 'c'";
    assert_eq!(a.sqlstate(drop_c), "55006");
    assert_eq!(b.sqlstate(drop_c), "55000");
    assert_eq!(a.sqlstate("SELECT wakeline_drop_peer('nobody')"), "42704");
    c.kill();
    a.wait_for("SELECT count(*) FROM pg_stat_replication", "1");
    a.sql(drop_c);
    b.take_over_from(&mut a);
}

#[test]
fn a_primary_is_forced_past_a_promise_to_a_candidate_that_is_gone() {
    let [mut a, mut b, mut c] = trio("ANY 1 (b, c)");
    assert_contains(&promote(&a, &["--force"]).fails_with(1), "already the primary");
    a.stop();
    hang_once_promised(&b, &c);
    b.sql("SELECT pg_promote(false)");
    c.process().wait_for_stderr("promised timeline 2");
    b.kill();

    a.start();
    a.process().wait_for_stderr("has promised timeline 2");
    assert_contains(&promote(&a, &["--force"]).succeeds(), "timeline 3 begins");
    a.insert(2, "c confirms again");
}

#[test]
fn a_promise_is_taken_back_when_its_candidate_starts_again_as_a_standby() {
    let [mut a, mut b, mut c] = trio("ANY 1 (b, c)");
    a.stop();
    hang_once_promised(&b, &c);
    b.sql("SELECT pg_promote(false)");
    c.process().wait_for_stderr("promised timeline 2");
    b.kill();
    b.start_with(&["-c", "restore_command="]);
    c.process().wait_for_stderr("has given up its promotion");
    b.kill();
    a.start();
    a.insert(2, "c confirms again");
}

#[test]
fn neither_a_replication_role_nor_a_wrong_key_can_depose_a_primary() {
    let primary = Node::primary();
    primary.sql("CREATE ROLE feed LOGIN REPLICATION");
    let system = primary.replication().sql("IDENTIFY_SYSTEM");
    let system_id = system.split('|').next().unwrap().parse().unwrap();
    let claim = Lineage { system_id, timeline: 2, history: "1\t0/100000\tpromoted\n".into() };
    let identified = primary.call_as("user=feed", async |channel, client| {
        ClusterClient::new(channel).identify(IdentifyRequest { client, peer: Some(claim) }).await
    });
    assert_eq!(identified, ALLOWED);

    let conversed = primary.call_as("user=feed", async |channel, _| {
        let request = PeerMessage { nonce: vec![0; 16], proof: vec![0; 32], ..Default::default() };
        let call = PeersClient::new(channel).converse(tokio_stream::once(request)).await?;
        let mut answers = call.into_inner();
        answers.message().await?;
        answers.message().await
    });
    assert_eq!(conversed, "28000");
    primary.insert(1, "still the primary");
}

#[test]
fn peers_need_no_password_and_no_rule_for_each_other() {
    let mut old = Node::primary();
    old.sql("CREATE ROLE feed LOGIN REPLICATION PASSWORD 'secret'");
    let authority = old.serve_tls();
    let rules =
        "hostssl replication feed localhost scram-sha-256\nhost all postgres localhost trust\n";
    fs::write(old.directory.join("pg_hba.conf"), rules).unwrap();
    old.sql("SELECT pg_reload_conf()");
    let upstream = format!(
        "host=localhost port={} user=feed password=secret sslmode=verify-full sslrootcert={}",
        old.port,
        authority.display()
    );
    let mut standbys = [Node::vacant(), Node::vacant()];
    for standby in &mut standbys {
        standby.start_with(&["--follow", &upstream]);
    }
    old.wait_for("SELECT count(*) FROM wakeline_peers WHERE admission = 'admitted'", "2");
    old.set("synchronous_standby_names", "ANY 1 (*)");
    standbys.iter().for_each(|standby| standby.catch_up_with(&old));
    assert_eq!(standbys[0].sql(PROMOTE), "t");
    old.process().wait_for_stderr("takes no more writes");
}

#[test]
fn a_directory_that_was_copied_file_by_file_is_a_peer_of_its_own() {
    let primary = Node::primary();
    let mut first = primary.standby();
    first.stop();
    let mut second = Node::vacant();
    Process::spawn(isolated("cp").arg("-a").arg(&first.directory).arg(&second.directory))
        .succeeds();
    first.start();
    second.start_with(&["-c", "primary_slot_name=second"]);
    primary.wait_for("SELECT count(DISTINCT id) FROM wakeline_peers", "3");
}

#[test]
fn a_standby_is_listed_at_the_address_that_it_advertises() {
    let primary = Node::primary();
    let mut standby = Node::vacant();
    let advertised = format!("advertised_address=localhost:{}", standby.port);
    standby.start_with(&["--follow", &primary.port.conninfo(), "-c", &advertised]);
    let listed = format!("localhost:{}\nlocalhost:{}", primary.port, standby.port);
    standby.wait_for("SELECT address FROM wakeline_peers", &listed);
}

#[test]
fn a_promotion_beside_a_running_primary_that_is_ahead_says_where_its_commits_go() {
    let old = Node::primary();
    let new = old.standby();
    new.detach();
    old.insert(1, "never reached the standby");
    let mut command = promote(&new, &[]);
    command.succeeds();
    assert_contains(&command.stderr(), "was still the primary");
}

#[test]
fn a_replaced_primary_whose_successor_has_died_still_starts_and_gives_its_promise() {
    let [mut a, mut b, c] = trio("ANY 1 (b, c)");
    b.set("synchronous_standby_names", "ANY 1 (a, c)");
    b.take_over_from(&mut a);
    c.attach_as(&b, "c");
    b.insert(2, "only b and c have this");
    b.kill();

    a.start_with(&["-c", "cluster_name=a"]);
    a.process().wait_for_stderr("with no upstream to compare with");
    c.promote();
    assert_eq!((c.timeline(), c.ids()), (3, "1 2".into()));
}

#[test]
fn a_promoted_node_that_is_started_with_its_old_command_line_stays_the_primary() {
    let mut old = Node::primary();
    let mut new = old.standby();
    new.catch_up_with(&old);
    new.promote();
    wait_until_standby_of(&old, &new);
    wait_until("the old primary to follow the fork", || old.timeline() == 2);
    new.stop();
    new.start_with(&["--follow", &old.port.conninfo()]);
    new.insert(1, "still the primary");
    old.stop();
}

#[test]
fn a_switchover_that_hands_over_no_settings_is_refused_if_it_would_end_synchronous_commit() {
    let mut old = Node::primary();
    let new = old.standby_named("b");
    old.set("synchronous_standby_names", "b");
    old.insert(1, "confirmed");
    old.stop();
    let planned_at = new.detach().0;
    let switch_over = || {
        new.call_as("", async |channel, client| {
            let request = PromoteRequest { client, planned_at, ..Default::default() };
            ClusterClient::new(channel).promote(request).await
        })
    };
    assert_eq!(switch_over(), "55000");
    new.set("synchronous_standby_names", "a");
    assert_eq!(switch_over(), ALLOWED);
}

#[test]
fn a_consumers_role_cannot_get_the_cluster_key_through_a_logical_connection() {
    let primary = Node::primary();
    primary.sql("CREATE ROLE feed LOGIN REPLICATION");
    let stream = format!("START_REPLICATION PHYSICAL {}", primary.end_of_log());
    let refusals = || {
        let mut feed = primary.connect_with(&[("user", "feed"), ("replication", "database")]);
        [feed.sqlstate("BASE_BACKUP"), feed.sqlstate(&stream)]
    };
    primary.set_rules("host all feed localhost trust\n");
    assert_eq!(refusals(), ["28000", "28000"]);
    primary.set_rules("host all feed localhost trust\nhost replication feed all scram-sha-256\n");
    assert_eq!(refusals(), ["28000", "28000"], "it has given no password");
}

#[test]
fn a_peer_that_only_a_replication_line_lets_in_can_fetch_log() {
    let [mut a, mut b, c] = trio("ANY 1 (b, c)");
    b.stop();
    a.insert(2, "only c confirmed this");
    a.kill();
    let mut session = c.connect();
    let rules = "host all all all reject\nhost replication all localhost trust\n";
    fs::write(c.directory.join("pg_hba.conf"), rules).unwrap();
    session.sql("SELECT pg_reload_conf()");
    b.start();
    b.promote();
    assert_eq!(b.ids(), "1 2");
}

#[test]
fn a_primary_finds_out_that_a_standby_which_never_knew_of_it_has_been_promoted() {
    let mut primary = Node::primary();
    let (middle, mut sibling) = (primary.standby(), primary.standby());
    let mut unlisted = middle.standby();
    unlisted.catch_up_with(&primary);
    primary.kill();
    unlisted.promote();
    unlisted.insert(1, "on the second timeline");

    unlisted.process().signal(Signal::STOP);
    promote(&sibling, &["--force"]).succeeds();
    sibling.restart();
    unlisted.process().signal(Signal::CONT);
    wait_until_standby_of(&unlisted, &sibling);
}
