//! `wakeline status`.

use serde_json::{Value, json};

use crate::support::*;

const WARNED: i32 = 5;

/// Waits until the status from `node` holds all of `wanted` and has this exit status.
#[track_caller]
fn status(node: &Node, code: i32, wanted: &[&str]) -> String {
    eventually(&format!("{wanted:?}"), || {
        let mut process = Process::spawn(&mut node.client("status", &[]));
        let (ended, text) = (process.wait(), process.stdout());
        match ended == Some(code) && wanted.iter().all(|part| text.contains(part)) {
            true => Ok(text),
            false => Err((ended, text, process.stderr())),
        }
    })
}

fn document(conninfo: &str) -> Value {
    let mut process = Process::spawn(&mut wakeline(&["status", "--json", "-d", conninfo]));
    process.wait();
    serde_json::from_str(&process.stdout()).unwrap()
}

fn at(node: &Node) -> String {
    format!("localhost:{}", node.port)
}

#[test]
fn any_node_of_a_cascade_shows_the_same_tree() {
    let primary = Node::primary();
    let middle = primary.standby_named("middle");
    let leaf = middle.standby_named("leaf");
    primary.create_slot("feed");
    leaf.catch_up_with(&primary);
    let _consumer = leaf.consume("feed");
    for node in [&primary, &middle, &leaf] {
        let text = status(node, 0, &["would lose nothing", "Nobody is holding back"]);
        let tree = [at(&primary), format!("└─ {}", at(&middle)), format!("   └─ {}", at(&leaf))];
        assert!(text.lines().skip(1).zip(tree).all(|(line, it)| line.starts_with(&it)), "{text}");
        let feed: Vec<_> = text.lines().filter(|line| line.starts_with("feed")).collect();
        assert!(feed.len() == 1 && feed[0].contains(&at(&leaf)), "{text}");
    }
    // One node, by two of its addresses.
    let cluster =
        document(&format!("postgresql://postgres@127.0.0.1:{0},localhost:{0}", leaf.port));
    let nodes = cluster["nodes"].as_array().unwrap().iter();
    let nodes: Vec<_> =
        nodes.map(|it| json!([it["report"]["role"], it["sender"]["name"]])).collect();
    assert_eq!(
        json!(nodes),
        json!([["primary", null], ["standby", "middle"], ["standby", "leaf"]])
    );
    assert_eq!(cluster["failover"]["candidate"]["port"], middle.port.number);

    let mut by_environment = wakeline(&["status"]);
    by_environment.env("PGHOST", "localhost").env("PGPORT", middle.port.to_string());
    assert_contains(&Process::spawn(&mut by_environment).succeeds(), &at(&leaf));
}

#[test]
fn the_verdict_on_a_failover_follows_what_the_standby_has() {
    let primary = Node::primary();
    let wait_for_loss =
        |loss: &str| wait_until(loss, || primary.report()["failover"]["loss"] == loss);
    status(&primary, 0, &["nothing to fail over to"]);
    let mut standby = primary.standby_named("b");
    wait_for_loss("nothing_yet");

    standby.process().signal(Signal::STOP);
    primary.insert(1, "at risk");
    let cluster = document(&format!("{} connect_timeout=2", primary.port.conninfo()));
    assert_eq!(cluster["failover"]["loss"], "commits");
    let frozen = &cluster["nodes"][1];
    assert!(frozen["error"].is_string() && frozen["sender"]["lag"]["bytes"] != 0, "{frozen}");

    // Being named does not give it what it lacks.
    primary.set("synchronous_standby_names", "b");
    assert_eq!(primary.report()["failover"]["loss"], "commits");
    status(&primary, WARNED, &["NO STATUS"]);
    standby.process().signal(Signal::CONT);
    wait_for_loss("nothing");
    primary.set("synchronous_commit", "local");
    wait_for_loss("nothing_yet");
}

#[test]
fn with_the_primary_lost_it_names_the_standby_with_the_most_log() {
    let mut primary = Node::primary();
    let (ahead, mut behind) = (primary.standby_named("ahead"), primary.standby_named("behind"));
    primary.set("synchronous_standby_names", "ahead");
    // A standby learns from the log that commits wait, and this one must know before it stops.
    let verdict = || behind.report()["failover"]["summary"].to_string();
    wait_until("the setting to arrive", || verdict().contains("is refused otherwise"));
    behind.stop();
    primary.insert(1, "safe");
    wait_until("it to be told", || ahead.report()["failover"]["loss"] == "nothing");
    primary.kill();
    behind.start();

    let tree = format!("└─ {}", at(&behind));
    status(&behind, WARNED, &[&tree, "NO STATUS", "NOT STREAMING", "is refused otherwise"]);
    let ports = format!("{},{},{}", primary.port, behind.port, ahead.port);
    let mut by_flags = wakeline(&["status", "-h", "localhost,localhost,localhost", "-p", &ports]);
    Process::spawn(&mut by_flags).fails_with(WARNED);
    let cluster = document(&format!("host=localhost,localhost,localhost port={ports}"));
    assert_eq!(cluster["failover"]["candidate"]["port"], ahead.port.number);
    assert_eq!(cluster["failover"]["loss"], "nothing");
    assert_contains(&Process::spawn(&mut primary.client("status", &[])).fails_with(3), "connect");
}

#[test]
fn a_standby_that_has_frozen_is_not_offered_for_promotion() {
    let primary = Node::primary();
    let mut standbys = ["a", "b"].map(|name| primary.standby_named(name));
    primary.set("synchronous_standby_names", "ANY 1 (a, b)");
    let verdict_once_frozen = |standby: &mut Node| {
        standby.process().signal(Signal::STOP);
        document(&format!("{} connect_timeout=2", primary.port.conninfo()))["failover"].take()
    };
    standbys.iter().for_each(|standby| standby.catch_up_with(&primary));
    let favourite = eventually("both to be level", || {
        let report = primary.report();
        let is_level = |at: usize| report["senders"][at]["replayed"] == report["log"]["flushed"];
        match is_level(0) && is_level(1) && report["failover"]["loss"] == "nothing" {
            true => Ok(report["failover"]["candidate"]["port"].clone()),
            false => Err(report),
        }
    });
    standbys.sort_by_key(|standby| favourite != standby.port.number);
    let verdict = verdict_once_frozen(&mut standbys[0]);
    assert_eq!(verdict["loss"], "nothing");
    assert_eq!(verdict["candidate"]["port"], standbys[1].port.number);
    assert_eq!(verdict_once_frozen(&mut standbys[1])["loss"], "unknown");
    standbys.iter_mut().for_each(|standby| standby.process().signal(Signal::CONT));
}

#[test]
fn a_primary_that_refuses_its_status_is_not_taken_for_dead() {
    let primary = Node::primary();
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    let (mut open, rules) = (primary.connect(), primary.directory.join("pg_hba.conf"));
    std::fs::write(rules, "host all,replication all localhost scram-sha-256").unwrap();
    open.sql("SELECT pg_reload_conf()");
    let text = status(&standby, WARNED, &["still streams from", "It is running"]);
    assert!(!text.contains("Promoting"), "{text}");
}

#[test]
fn the_verdict_names_the_slots_that_a_failover_would_lose() {
    let primary = Node::primary();
    let standby = primary.standby();
    standby.set("max_slot_wal_keep_size", "1MB");
    primary.create_slot("audit");
    primary
        .sql("SELECT pg_create_logical_replication_slot('own', 'pgoutput', false, false, false)");
    for id in 0..5 {
        primary.insert(id, "x");
        primary.sql("SELECT pg_switch_wal()");
    }
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    let wanted =
        ["not survive it, though: \"audit\", \"own\"", "copy of slot \"audit\" is invalid"];
    let text = status(&primary, WARNED, &wanted);
    assert!(!text.contains("needs a new slot"), "{text}");
}

#[test]
fn it_names_who_holds_back_clean_up_and_its_advice_works() {
    let primary = Node::primary();
    let mut standby = primary.standby();
    let mut report = standby.connect_with(&[("application_name", "nightly")]);
    let pid = report.sql("SELECT pg_backend_pid()");
    report.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM notes");
    primary.insert(1, "new");
    let (culprit, cure) = (
        format!("NOTE on {}, holding back clean-up", at(&standby)),
        format!("SELECT pg_terminate_backend({pid})"),
    );
    status(&primary, 0, &[&culprit, "(\"nightly\")", &cure, "Feedback through slot"]);
    standby.sql(&cure);
    status(&primary, 0, &["Nobody is holding back"]);

    standby.sql("SELECT pg_wal_replay_pause()");
    status(&primary, WARNED, &["PAUSED", "pg_wal_replay_resume()"]);

    let cure = format!("SELECT pg_drop_replication_slot('{}')", standby.upstream_slot());
    standby.stop();
    primary.insert(2, "newer");
    status(&primary, WARNED, &["holding back old log and clean-up", &cure]);
    primary.sql(&cure);
    status(&primary, 0, &["Nobody is holding back"]);
}

#[test]
fn it_names_who_holds_back_release() {
    let primary = Node::primary();
    primary.set("synchronized_standby_slots", "absent");
    status(&primary, WARNED, &["holding back release", "\"absent\" of synchronized_standby_slots"]);
    primary.set("synchronized_standby_slots", "");

    let mut standby = primary.standby_named("b");
    primary.set("synchronous_standby_names", "ANY 2 (b, c)");
    status(
        &primary,
        WARNED,
        &["holding back release", "needs 2 standbys, and has 1", "COMMITS WAIT"],
    );
    primary.set("synchronous_standby_names", "b");
    status(&primary, 0, &["streaming, sync"]);

    standby.process().signal(Signal::STOP);
    primary.sql("SET synchronous_commit = local; INSERT INTO notes VALUES (1, 'held')");
    wait_until("a warning", || primary.metric("wakeline_held_back{what=\"release\"}") == 1.0);
    assert_contains(primary.report()["concerns"][0]["problem"].as_str().unwrap(), "for \"b\" at");
}

#[test]
fn two_primaries_are_a_warning_and_another_cluster_is_left_out() {
    let (mut old, stranger) = (Node::primary(), Node::primary());
    let (mut new, copy) = (old.standby(), old.standby());
    Process::spawn(&mut copy.client("promote", &["--detach"])).succeeds();
    old.stop();
    new.promote();
    new.stop();
    // On new ports the two cannot find each other, so the old primary does not step down.
    let _vacated = [&mut old, &mut new].map(|node| {
        let vacated = std::mem::replace(&mut node.port, Port::claim());
        node.start();
        vacated
    });

    let ports = format!("{},{},{},{}", old.port, new.port, stranger.port, copy.port);
    let cluster = document(&format!("host={} port={ports}", ["localhost"; 4].join(",")));
    let concerns = cluster["concerns"].as_array().unwrap();
    for (node, problem) in
        [(&old, "newer timeline"), (&stranger, "another cluster"), (&copy, "began as a copy")]
    {
        let mut own = concerns.iter().filter(|it| it["node"]["port"] == node.port.number);
        assert!(own.any(|it| it["problem"].as_str().unwrap().contains(problem)), "{concerns:?}");
    }
}

#[test]
fn a_name_cannot_drive_the_terminal_or_break_out_of_the_advice() {
    let primary = Node::primary();
    primary.sql("BEGIN; PREPARE TRANSACTION 'it''s\x1b[2J\nWARNING'");
    let text = status(&primary, 0, &[r"ROLLBACK PREPARED 'it''s\u{1b}[2J\nWARNING'"]);
    assert!(!text.contains('\x1b') && !text.contains("\nWARNING"), "{text}");
}

#[test]
fn a_role_that_may_not_watch_is_refused_and_a_password_needs_no_tls() {
    let primary = Node::primary();
    primary
        .sql("CREATE USER app PASSWORD 'p'; CREATE USER watcher PASSWORD 'p' IN ROLE pg_monitor");
    primary.set_rules("host all all localhost scram-sha-256");
    let run = |user: &str, password: &str| {
        let mut command = wakeline(&["status", "-U", user, "-p", &primary.port.to_string()]);
        Process::spawn(command.env("PGPASSWORD", password))
    };
    assert_contains(&run("watcher", "p").succeeds(), "primary");
    assert_contains(&run("watcher", "wrong").fails_with(1), "28P01");
    assert_contains(&run("app", "p").fails_with(1), "pg_monitor");
}

#[test]
fn an_idle_or_prepared_transaction_that_keeps_the_log_is_named() {
    let primary = Node::primary();
    let standby = primary.standby();
    [&primary, &standby].into_iter().for_each(|node| node.set("max_wal_size", "4MB"));
    let mut idle = primary.connect();
    let pid = idle.sql("SELECT pg_backend_pid()");
    idle.sql(
        "BEGIN; INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series(1, 1200) g",
    );
    primary.write_log(5 * MB);
    let warning = format!("WARNING on {}, holding back old log:", at(&primary));
    let session = format!("{warning}\n  Session {pid} of \"postgres\" has been in a transaction");
    let advice = format!("pg_terminate_backend({pid})");
    status(&primary, WARNED, &[&session, "now idle", "MB of log", &advice, "open on the primary"]);

    idle.sql("PREPARE TRANSACTION 'forgotten'");
    let text = status(&primary, WARNED, &[&format!("{warning}\n  Transaction 'forgotten'")]);
    assert!(!text.contains("Session"), "{text}");
    idle.sql("ROLLBACK PREPARED 'forgotten'");
    status(&primary, 0, &["Nobody is holding back"]);
}
