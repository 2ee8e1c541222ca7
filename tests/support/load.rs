//! Writers that follow the primary from node to node, and the audit of a stream against them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;

use super::{Connection, Lsn, Node, Process, wait_until, wakeline};

const WRITERS: u64 = 3;

/// One connection string for all of `nodes`.
pub fn all_hosts(nodes: &[&Node]) -> String {
    let addresses: Vec<_> = nodes.iter().map(|node| format!("localhost:{}", node.port)).collect();
    format!("postgresql://postgres@{}/postgres", addresses.join(","))
}

/// A `wakeline stream` of the slot `feed`, which exists by the time that this returns.
pub fn stream_from(hosts: &str) -> Process {
    let arguments = ["stream", "-d", hosts, "--slot", "feed", "--create-slot"];
    let mut stream = Process::spawn(&mut wakeline(&arguments));
    stream.wait_for_stderr("Streaming");
    stream
}

#[derive(Default)]
struct Shared {
    stopping: AtomicBool,
    acknowledged: Mutex<Vec<u64>>,
}

/// Each writer inserts rising ids into `notes`, and never tries one twice.
pub struct Load {
    shared: Arc<Shared>,
    writers: Vec<JoinHandle<()>>,
}

impl Load {
    pub fn start(nodes: &[&Node]) -> Load {
        let shared = Arc::<Shared>::default();
        let writer = |first_id| {
            let ports: Vec<_> = nodes.iter().map(|node| node.port.number).collect();
            let shared = shared.clone();
            thread::spawn(move || write(&ports, first_id, &shared))
        };
        Load { writers: (0..WRITERS).map(writer).collect(), shared }
    }

    #[track_caller]
    pub fn wait_for_commits(&self, more: usize) {
        let count = || self.shared.acknowledged.lock().unwrap().len();
        let goal = count() + more;
        wait_until("more commits to be acknowledged", || count() >= goal);
    }

    /// Stops writing, and returns the ids whose commits were acknowledged.
    pub fn stop(&mut self) -> Vec<u64> {
        self.shared.stopping.store(true, Ordering::SeqCst);
        self.writers.drain(..).for_each(|writer| writer.join().unwrap());
        self.shared.acknowledged.lock().unwrap().clone()
    }

    /// Stops writing, and checks that the stream has just what `primary` has, once and in order,
    /// and that this includes every acknowledged commit.
    pub fn audit(mut self, primary: &Node, stream: &mut Process) {
        let any = self.stop()[0];
        primary.sql(&format!("UPDATE notes SET body = 'last' WHERE id = {any}"));
        stream.wait_for_stdout(r#""body":"last""#);

        let (mut streamed, mut positions) = (Vec::new(), Vec::<Lsn>::new());
        for line in stream.stdout().lines().take_while(|line| !line.contains("last")) {
            let line: Value = line.parse().unwrap();
            match line["op"].as_str().unwrap() {
                "insert" => streamed.push(line["new"]["id"].as_u64().unwrap()),
                "commit" => positions.push(line["lsn"].as_str().unwrap().parse().unwrap()),
                _ => {}
            }
        }
        assert!(positions.is_sorted_by(|a, b| a < b), "a commit is repeated or out of order");
        for writer in 0..WRITERS {
            let own = streamed.iter().filter(|id| *id % WRITERS == writer);
            assert!(own.is_sorted_by(|a, b| a < b), "a row is repeated or out of order");
        }
        let streamed = BTreeSet::from_iter(streamed);
        let stored = primary.ids().split(' ').map(|id| id.parse().unwrap()).collect();
        let acknowledged = self.shared.acknowledged.lock().unwrap().iter().copied().collect();
        let beyond = |a: &BTreeSet<u64>, b| a.difference(b).copied().collect::<Vec<_>>();
        assert_eq!(beyond(&acknowledged, &streamed), [0; 0], "acknowledged, but not streamed");
        assert_eq!(beyond(&streamed, &stored), [0; 0], "streamed, but not in the table");
        assert_eq!(beyond(&stored, &streamed), [0; 0], "in the table, but not streamed");
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::SeqCst);
    }
}

fn write(ports: &[u16], mut id: u64, shared: &Shared) {
    // Leaves the machine to the servers, both between commits and between tries.
    const PACE: Duration = Duration::from_millis(2);
    let goes_on = || {
        thread::sleep(PACE);
        !shared.stopping.load(Ordering::SeqCst)
    };
    for port in ports.iter().cycle().take_while(|_| goes_on()) {
        let Ok(mut connection) = Connection::open_number(*port, &[]) else { continue };
        while connection.parameters["in_hot_standby"] == "off" && goes_on() {
            id += WRITERS;
            let answer = connection.query(&format!("INSERT INTO notes VALUES ({id}, 'load')"));
            if answer.error.is_some() || answer.closed {
                break;
            }
            shared.acknowledged.lock().unwrap().push(id);
        }
    }
}
