//! Real members under real partitions, pauses and kills, with a check of the recorded history.
//! `tests/partition` runs many more rounds.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::*;

const ROUNDS_VARIABLE: &str = "WAKELINE_PARTITION_ROUNDS";
const RECONNECT_PAUSE: Duration = Duration::from_millis(20);

/// Each fault, and the command that ends it.
const FAULTS: [(&[&str], &str); 6] = [
    (&["partition", "primary"], "heal"),
    (&["pause", "primary"], "resume"),
    (&["kill", "primary"], "start"),
    (&["partition", "node2"], "heal"),
    (&["pause", "node3"], "resume"),
    (&["kill", "node1"], "start"),
];

/// An insert that was acknowledged.
struct Commit {
    id: u64,
    sent: Instant,
    acknowledged: Instant,
}

#[derive(Default)]
struct Workload {
    next_id: AtomicU64,
    acknowledged: AtomicU64,
    is_over: AtomicBool,
}

impl Workload {
    /// Writes to one node only, so that a deposed primary always has a client that it could mislead.
    fn write_to(&self, port: u16) -> Vec<Commit> {
        let mut commits = Vec::new();
        while !self.is_over.load(Ordering::SeqCst) {
            if let Ok(mut session) = Connection::open_number(port, &[]) {
                commits.extend(std::iter::from_fn(|| self.insert(&mut session)));
            }
            thread::sleep(RECONNECT_PAUSE);
        }
        commits
    }

    /// Returns `None` if the insert is not acknowledged, or the test is over.
    fn insert(&self, session: &mut Connection) -> Option<Commit> {
        let (id, sent) = (self.next_id.fetch_add(1, Ordering::SeqCst), Instant::now());
        let answer = session.query(&format!("INSERT INTO ticks VALUES ({id})"));
        if answer.error.is_some() || answer.closed || self.is_over.load(Ordering::SeqCst) {
            return None;
        }
        self.acknowledged.fetch_add(1, Ordering::SeqCst);
        Some(Commit { id, sent, acknowledged: Instant::now() })
    }

    fn await_more_commits(&self) {
        let wanted = self.acknowledged.load(Ordering::SeqCst) + 20;
        wait_until("writes to go on", || self.acknowledged.load(Ordering::SeqCst) >= wanted);
    }
}

/// Ends the writers when the test ends, even by a panic.
struct Ender<'a>(&'a Workload);

impl Drop for Ender<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::SeqCst);
    }
}

fn port_of(rig: &Rig, node: &str) -> u16 {
    let url = rig.run(&["url", node]).succeeds();
    url.rsplit(':').next().unwrap().split('/').next().unwrap().parse().unwrap()
}

/// Checks that a commit which was acknowledged before another was sent comes first in the stream.
fn assert_in_real_time_order(commits: &[Commit], streamed: &[u64]) {
    let by_id: HashMap<u64, &Commit> = commits.iter().map(|commit| (commit.id, commit)).collect();
    let mut latest_sent = None;
    for commit in streamed.iter().filter_map(|id| by_id.get(id)) {
        assert!(latest_sent <= Some(commit.acknowledged), "{} is out of order", commit.id);
        latest_sent = latest_sent.max(Some(commit.sent));
    }
}

#[test]
fn the_stream_is_the_history_of_commits_through_partitions_pauses_and_kills() {
    let rounds = std::env::var(ROUNDS_VARIABLE).map_or(FAULTS.len(), |it| it.parse().unwrap());
    let rig = Rig::vacant();
    rig.run(&["up", "--members", "3"]).succeeds();
    let url = rig.run(&["url"]).succeeds().trim().to_owned();
    let sql =
        |query| Process::spawn(&mut wakeline(&["sql", "-qAt", "-d", &url, "-c", query])).succeeds();
    sql("CREATE TABLE ticks (id bigint PRIMARY KEY)");
    let mut stream =
        Process::spawn(&mut wakeline(&["stream", "-d", &url, "-S", "s", "--create-slot"]));
    stream.wait_for_stderr("Streaming");

    let ports = ["node1", "node2", "node3"].map(|node| port_of(&rig, node));
    let workload = &Workload::default();
    let commits: Vec<Commit> = thread::scope(|scope| {
        let writers =
            ports.repeat(2).into_iter().map(|it| scope.spawn(move || workload.write_to(it)));
        let writers = Vec::from_iter(writers);
        let ender = Ender(workload);
        for (fault, cure) in FAULTS.into_iter().cycle().take(rounds) {
            rig.run(fault).succeeds();
            workload.await_more_commits();
            rig.run(&[cure]).succeeds();
            workload.await_more_commits();
        }
        drop(ender);
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });

    sql("INSERT INTO ticks VALUES (-1)");
    stream.wait_for_stdout(r#""id":-1"#);
    let id_of = |line: &str| line.parse::<serde_json::Value>().ok()?["new"]["id"].as_u64();
    let streamed = Vec::from_iter(stream.stdout().lines().filter_map(id_of));
    let stored = sql("SELECT id FROM ticks WHERE id >= 0");
    let stored = BTreeSet::from_iter(stored.lines().map(|id| id.parse::<u64>().unwrap()));
    assert!(commits.iter().all(|commit| stored.contains(&commit.id)), "a commit was lost");
    assert!(BTreeSet::from_iter(streamed.iter().copied()) == stored, "the stream differs");
    assert_eq!(streamed.len(), stored.len(), "a commit was repeated");
    assert_in_real_time_order(&commits, &streamed);
    println!(
        "{rounds} rounds: {} commits acknowledged, {} streamed",
        commits.len(),
        streamed.len()
    );
}
