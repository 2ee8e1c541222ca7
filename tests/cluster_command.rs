//! `wakeline cluster`.

use std::fs::{self, File};
use std::process::Command;

use crate::support::*;

fn up(flags: &[&str]) -> (Rig, String) {
    let rig = Rig::vacant();
    let printed = rig.run(&[&["up"], flags].concat()).succeeds();
    let url = rig.run(&["url"]).succeeds().trim().to_owned();
    assert_contains(&printed, &url);
    (rig, url)
}

#[track_caller]
fn sql(url: &str, query: &str) -> String {
    Process::spawn(&mut wakeline(&["sql", "-qAt", "-d", url.trim(), "-c", query])).succeeds()
}

fn roles(rig: &Rig) -> String {
    let listed = rig.run(&["list"]).succeeds();
    Vec::from_iter(listed.lines().filter_map(|line| line.split('|').nth(1)).map(str::trim))
        .join(" ")
}

#[test]
fn a_group_says_when_it_has_no_majority_and_leaves_nothing_behind() {
    let (rig, url) = up(&["--members", "3"]);
    assert_eq!(roles(&rig), "primary standby standby");
    assert_contains(&rig.run(&["failover"]).succeeds(), "has been elected: timeline");
    rig.run(&["pause", "node2"]).succeeds();
    let mut partition = rig.run(&["partition", "node3"]);
    partition.succeeds();
    assert_contains(&partition.stderr(), "No majority");
    assert_eq!(roles(&rig), "standby paused partitioned");
    assert_contains(&rig.run(&["kill", "primary"]).fails_with(1), "the group has no majority");
    rig.run(&["heal"]).succeeds();
    rig.run(&["resume"]).succeeds();
    rig.run(&["url", "primary"]).succeeds();
    sql(&url, CREATE_NOTES);
    rig.run(&["down"]).succeeds();
    assert!(!rig.directory().exists());
}

#[test]
fn only_a_group_can_be_partitioned() {
    let (rig, _) = up(&[]);
    assert_contains(&rig.run(&["partition", "node1"]).fails_with(1), "--members 3");
}

#[test]
fn a_consumer_gets_each_commit_through_failover_after_failover() {
    let (rig, url) = up(&["--standbys", "2", "--sync", "-c", "work_mem=7MB"]);
    assert_eq!(roles(&rig), "primary standby standby");
    sql(&url, CREATE_NOTES);
    let mut stream =
        Process::spawn(&mut wakeline(&["stream", "-d", &url, "-S", "s", "--create-slot"]));
    stream.wait_for_stderr("Streaming");
    for timeline in 2..5 {
        sql(&url, &format!("INSERT INTO notes VALUES ({timeline}, 'before')"));
        assert_contains(&rig.run(&["failover"]).succeeds(), &format!("timeline {timeline} begins"));
    }
    sql(&url, "INSERT INTO notes VALUES (5, 'last')");
    stream.wait_for_stdout("last");
    assert_eq!(stream.stdout().matches(r#""op":"insert""#).count(), 4);
    let standbys = "SELECT count(*), current_setting('work_mem') FROM pg_stat_replication \
        WHERE sync_state = 'quorum'";
    assert_eq!(sql(&url, "SELECT count(*) FROM pg_replication_slots WHERE plugin IS NULL"), "2\n");
    wait_until("a whole cluster", || sql(&url, standbys) == "2|7MB\n");

    rig.run(&["down"]).succeeds();
    assert!(!rig.directory().exists());
    Process::spawn(&mut wakeline(&["sql", "--wait=0", "-d", &url, "-c", ""])).fails_with(3);
}

#[test]
fn killed_nodes_come_back_in_the_roles_that_are_theirs_by_then() {
    let (rig, url) = up(&[]);
    sql(&url, CREATE_NOTES);
    rig.run(&["kill", "node2"]).succeeds();
    assert_contains(&rig.run(&["failover"]).fails_with(1), "no standby is running");
    sql(&url, "INSERT INTO notes VALUES (1, 'taken back')");
    rig.run(&["kill", "primary"]).succeeds();
    assert_eq!(roles(&rig), "down down");
    rig.run(&["start", "node2"]).succeeds();
    rig.run(&["failover", "--leave-down"]).succeeds();
    assert_eq!(roles(&rig), "down primary");

    rig.run(&["kill", "node2"]).succeeds();
    assert_contains(&rig.run(&["start", "node1"]).fails_with(1), "Start node2 first");
    rig.run(&["start"]).succeeds();
    assert_eq!(roles(&rig), "standby primary");
    assert_eq!(fs::read_dir(rig.directory().join("node1/lost")).unwrap().count(), 1);
    Process::spawn(&mut wakeline(&["switchover", "-d", &url])).succeeds();
    assert_eq!(roles(&rig), "primary standby");
}

#[test]
fn a_synchronous_cluster_refuses_a_failover_that_could_lose_a_commit() {
    let (rig, url) = up(&["--standbys", "2", "--sync"]);
    rig.run(&["kill", "node3"]).succeeds();
    sql(&url, CREATE_NOTES);
    rig.run(&["kill", "node1"]).succeeds();
    rig.run(&["kill", "node2"]).succeeds();
    rig.run(&["start", "node3"]).succeeds();
    assert_contains(&rig.run(&["failover"]).fails_with(1), "node2 is down, and may have commits");
    rig.run(&["start", "node2"]).succeeds();
    assert_contains(&rig.run(&["failover"]).succeeds(), "node2 is now the primary");
    assert_eq!(sql(&url, "SELECT count(*) FROM notes"), "0\n");
}

#[test]
fn a_process_that_has_a_dead_nodes_pid_is_left_alone() {
    let (rig, _) = up(&["--standbys", "0"]);
    rig.run(&["kill", "node1"]).succeeds();
    // It even has the node's directory open.
    let node = rig.directory().join("node1");
    let mut bystander =
        Process::spawn(Command::new("sleep").arg("600").stdin(File::open(&node).unwrap()));
    fs::write(node.join("postmaster.pid"), format!("{}\n", bystander.pid())).unwrap();
    fs::write(rig.directory().join("letter"), "mine").unwrap();
    assert_eq!(rig.run(&["kill", "node1"]).succeeds(), "node1 is down already.\n");
    rig.run(&["down"]).succeeds();
    assert!(bystander.is_running());
    assert_eq!(fs::read_dir(rig.directory()).unwrap().count(), 1);
    assert_contains(&rig.run(&["up"]).fails_with(1), "is not empty");
}

#[test]
fn what_cannot_work_is_refused_and_leaves_nothing() {
    let (rig, other) = (Rig::vacant(), Node::primary());
    assert_contains(&rig.run(&["down"]).fails_with(1), "there is no cluster");
    rig.run(&["up", "--standbys", "0", "--sync"]).fails_with(2);
    assert_contains(&rig.run(&["up", "-c", "wal_levl=logical"]).fails_with(2), "wal_levl");
    assert_contains(&rig.run(&["up", "-p", &other.port.to_string()]).fails_with(1), "is not free");
    assert_contains(&rig.run(&["up", "-c", "ssl=on"]).fails_with(1), "server.crt");
    assert!(!rig.directory().exists());

    rig.run(&["up"]).succeeds();
    assert_contains(&rig.run(&["up"]).fails_with(1), "already");
    assert_contains(&rig.run(&["kill", "node9"]).fails_with(2), "node1, node2 or primary");
    assert_eq!(roles(&rig), "primary standby");
}
